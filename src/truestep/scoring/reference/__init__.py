"""The frozen reference: which model it is, and its scores, computed once."""
