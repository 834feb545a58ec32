"""The parts of GRPO and RLOO."""
