"""The parts of distillation: its teacher, the check of the vocabulary, and its objective."""
