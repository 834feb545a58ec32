"""Loading a model, its precision and its adapters, and temporary changes to its state."""
