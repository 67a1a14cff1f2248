"""The bridge to `keras.utils.PyDataset`, and a thin class for each kind of data."""
