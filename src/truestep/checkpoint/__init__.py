"""Writing models to disk without losing what is there."""
