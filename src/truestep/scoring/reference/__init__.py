"""DPO's reference: which model it is, and its scores, computed once."""
