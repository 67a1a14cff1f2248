"""Draws samples as a labelled grid. It needs no Keras, so the command line shares it."""
