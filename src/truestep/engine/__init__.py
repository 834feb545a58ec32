"""The one step and the one loop. The engine knows no objective by name."""
