"""Turns a source into batches, without Keras."""
