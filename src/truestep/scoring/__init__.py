"""From sequences to the log-probs of their trained tokens, with every shared prefix computed once."""
