"""Turns sequences into scores of their trained tokens, with every shared prefix computed once."""
