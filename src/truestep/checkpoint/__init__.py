"""Writes models and checkpoints to disk without losing what is there, and reads them back."""
