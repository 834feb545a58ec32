"""Loading a model, its precision and its adapters, and states that it is put in for a while."""
