"""The parts of a task that trains on a collator's batches, with a loss that truestep did not write."""
