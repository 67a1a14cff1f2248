"""The one rule that says what a column of labels becomes."""
