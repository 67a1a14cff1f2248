"""Text files, and the tokens of a language model."""
