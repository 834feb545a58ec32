"""From a batch's outputs to what `compute_metrics` and `predict` get: keeping, gathering, arrays, metrics."""
