"""The parts of the sampler: keyed draws, the rules of sampling, and the ways of running the model."""
