"""A source for each kind of data, each with an opener that needs no Keras."""
