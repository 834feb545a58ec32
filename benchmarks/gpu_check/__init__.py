"""Checks and times truestep on a GPU within minutes, with no install and no download: `make gpu-check`."""
