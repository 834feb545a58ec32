"""Rows to content: telling a row's format by its columns, and reading it as that."""
