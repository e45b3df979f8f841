"""A language model's head and its cross-entropy, computed a chunk of tokens at a time."""
