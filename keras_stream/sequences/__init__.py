"""Each sequence has a `Loader`, and speaks to Keras for it. Each kind of data is a thin class."""

# Loading Keras loads our layers, which need these modules; none may be half loaded by then.
import keras  # noqa: F401
