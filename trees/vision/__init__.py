"""Models that see: how an image becomes tokens, and what the language model reads in their place."""
