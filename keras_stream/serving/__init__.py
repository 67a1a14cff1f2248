"""Turns one request into what a sequence gives its model, with no data set and no Keras."""
