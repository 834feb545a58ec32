"""Turns bytes into rows: finds files, and reads each kind."""
