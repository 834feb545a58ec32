"""Typed settings. Nothing here imports torch."""
