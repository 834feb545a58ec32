"""The parts of a task that trains a causal language model on token sequences."""
