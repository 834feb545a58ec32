"""The model card, and uploads to the Hugging Face Hub."""
