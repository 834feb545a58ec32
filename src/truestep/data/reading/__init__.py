"""Bytes to rows: finding files, and reading each kind."""
