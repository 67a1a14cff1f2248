"""Text, and the token ids that are made from it."""
