"""A folder for each kind of data, with its formats and its source."""
