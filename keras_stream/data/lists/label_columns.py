"""See `class_names`."""

from keras_stream.data.lists.class_names import in_class_order

__all__ = ["in_class_order"]
