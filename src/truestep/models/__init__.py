"""Loading a model, and choosing its device and precision."""
