"""The bridge to `keras.utils.PyDataset`, and a thin class for each kind of data."""

# Loading Keras loads our layers, which need these modules; none may be half loaded by then.
import keras  # noqa: F401
