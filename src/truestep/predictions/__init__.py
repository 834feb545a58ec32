"""Turns a model's outputs into what `compute_metrics` and `predict` get."""
