"""What only scripts and recipes written for transformers and TRL need. The engine never imports it."""
