"""Everything that relies on Keras beyond its public API. `tests/test_keras_internals.py` holds it.

`PyDataset` does not say where a pass begins: Keras probes batches, calls the epoch hooks in the
middle of a pass, and on TensorFlow leaves abandoned prefetch threads reading. What does mark a
pass is the generator that makes the requests, so we find it on the call stack. If a later Keras
hides it, reads count as plain `seq[i]`, which is still once per sample but has no look-ahead.
"""

import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import keras

_ADAPTER_FILE = "py_dataset_adapter.py"
_PASS_FUNCTIONS = ("_finite_generator", "_infinite_generator", "__iter__")
_SHAPE_PROBE_FUNCTION = "get_tf_dataset"
_BUILD_FUNCTION = "_symbolic_build"
_NOTES = "<keras_stream>"


class KerasCall(NamedTuple):
    """The place in Keras from which a sequence was called."""

    frame: FrameType
    wrapped: bool
    """Whether other code, such as a subclass, gets the batch before Keras does."""

    @property
    def reads_pass(self) -> bool:
        return self.frame.f_code.co_name in _PASS_FUNCTIONS

    @property
    def probes_shapes(self) -> bool:
        return self.frame.f_code.co_name == _SHAPE_PROBE_FUNCTION

    @property
    def feeds_model(self) -> bool:
        return not self.wrapped and self.frame.f_code.co_name != "__iter__"

    def builds_model(self) -> bool:
        return any(frame.f_code.co_name == _BUILD_FUNCTION for frame in _outwards(self.frame))

    def notes(self) -> dict[Any, Any]:
        """A dict that lives exactly as long as this pass's generator."""
        notes: dict[Any, Any] = self.frame.f_locals.setdefault(_NOTES, {})
        return notes

    def order(self, steps: int) -> Sequence[int] | None:
        """The indices that Keras will ask for, if it has shuffled them. Only a hint."""
        indices = self.frame.f_locals.get("indices")
        if not isinstance(indices, list) or len(indices) != steps:
            return None
        return None if all(index == at for at, index in enumerate(indices)) else indices

    def model(self) -> Any:
        owners = (frame.f_locals.get("self") for frame in _outwards(self.frame))
        return next((owner for owner in owners if isinstance(owner, keras.Model)), None)


def find_keras_call() -> KerasCall | None:
    """Call this directly from a method that Keras may have called."""
    for depth, frame in enumerate(_outwards(sys._getframe(2))):
        code = frame.f_code
        if code.co_filename.endswith(_ADAPTER_FILE):
            if code.co_name == "<listcomp>" and frame.f_back is not None:  # Python 3.11.
                frame = frame.f_back
            return KerasCall(frame, wrapped=depth > 0)
    return None


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
