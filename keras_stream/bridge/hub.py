"""Lets a KerasHub task take a sequence as it is."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_stream._util.trees import Tree, map_leaves
from keras_stream.bridge import keras_hook
from keras_stream.bridge.backends import is_text


def preprocessing_of(model: Any) -> Callable[[tuple[Tree, ...]], Any] | None:
    """What a task would have mapped over its data set; `None` for any other model."""
    if not keras_hook.is_hub_task(model):
        return None

    def preprocess(batch: tuple[Tree, ...]) -> Any:
        parts = map_leaves(lambda leaf: leaf.tolist() if is_text(leaf) else leaf, batch)
        made = model.preprocess_samples(*parts)
        return keras.tree.map_structure(_as_array, made)

    return preprocess


def _as_array(tensor: Any) -> Any:
    """A result of a preprocessor as an array. It may be TensorFlow's tensor on any backend."""
    if tensor is None:
        return None
    return keras.ops.convert_to_numpy(tensor) if keras.ops.is_tensor(tensor) else np.asarray(tensor)
