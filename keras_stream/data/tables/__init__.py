"""Tables whose rows are the samples: Parquet, Arrow, CSV, JSON Lines and WebDataset."""
