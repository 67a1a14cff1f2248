"""Hands batches to Keras, knowing why they are read and what the model expects of them."""
