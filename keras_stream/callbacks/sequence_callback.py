"""What the callbacks about a sequence share."""

import copy
from typing import Any, Self

import keras

from keras_stream.errors import ArgumentTypeError
from keras_stream.loader.parent.loader import loader_of
from keras_stream.sequences.stream import StreamSequence


class SequenceCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """A callback about the sequence that `fit` trains on."""

    def __init__(self, seq: StreamSequence) -> None:
        super().__init__()
        if not isinstance(seq, StreamSequence):
            raise ArgumentTypeError(
                "`seq` must be the keras_stream sequence that `fit` trains on. "
                f"Received a {type(seq).__name__}."
            )
        self._seq = seq
        self._ks_loader = loader_of(seq)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy that shares the data, for KerasTuner's trials. `fit` resets all the rest."""
        return copy.copy(self)
