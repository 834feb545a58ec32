"""Turns rows into content: recognises a row's format by its columns, and reads it."""
