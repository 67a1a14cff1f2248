"""Records of TFRecord shards."""
