"""Scoring a finished model on a file, row by row and beside a baseline: `truestep eval`."""
