"""Content to examples: chat templates, tokens, truncation, packing and the token cache."""
