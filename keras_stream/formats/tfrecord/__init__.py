"""TFRecord shards: reading, indexing and writing."""
