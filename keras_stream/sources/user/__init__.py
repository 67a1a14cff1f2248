"""A source of the user's own."""
