"""Using a trained model: prompting it as it was trained, talking to it, and writing it for Ollama."""
