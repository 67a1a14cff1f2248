"""Converts a folder or any indexed source to shards, a task per shard."""

from keras_stream.packing.run import pack

__all__ = ["pack"]
