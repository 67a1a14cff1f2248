"""The one rule for dates: how text is read as them, and their parts as columns."""
