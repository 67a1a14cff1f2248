"""The public sequences. Each calls an opener, and speaks to Keras for the loader of the result."""

# Loading Keras loads our layers, which need these modules; none may be half loaded by then.
import keras  # noqa: F401
