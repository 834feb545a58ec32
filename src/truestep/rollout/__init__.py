"""Sampling completions from the policy, and calling the functions that reward them."""
