"""The parts of a reward model's task."""
