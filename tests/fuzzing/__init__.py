"""Random input for truestep's own parsers. A case is a function of its seed, and raises where it finds a fault."""
