"""The parts of KTO, which trains on answers that are each labelled good or bad."""
