"""What a run would take in steps, tokens, memory and time, worked out before it is started."""
