"""Writes a model in the form that Ollama imports."""
