"""Everything that relies on Keras beyond its public API. `tests/test_keras_internals.py` holds it.

`PyDataset` does not say where a pass begins: Keras probes batches, calls the epoch hooks in the
middle of a pass, and on TensorFlow leaves abandoned prefetch threads reading. What does mark a
pass is the generator that makes the requests, so we find it on the call stack. If a later Keras
hides it, reads count as plain `seq[i]`, which is still once per sample but has no look-ahead.
"""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import keras

from keras_stream.errors import BackendError

_ADAPTER_FILE = "py_dataset_adapter.py"
_PASS_FUNCTIONS = ("_finite_generator", "_infinite_generator", "__iter__")
_SHAPE_PROBE_FUNCTION = "get_tf_dataset"
_BUILD_FUNCTIONS = ("_symbolic_build", "_maybe_symbolic_build")
_NOTES = "<keras_stream>"
_PREFETCHED_BATCHES = 2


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
        return any(frame.f_code.co_name in _BUILD_FUNCTIONS for frame in _outwards(self.frame))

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

    def steady_prefetching(self) -> None:
        """While Keras sets up its adapter, have it leave tf.data's autotuner out.

        The tuner's buffer grows by count and ignores bytes, and at the end of an epoch
        TensorFlow may wait for the tuner's thread to finish a sleep about as long as the epoch.
        """
        if self.frame.f_code.co_name != "__init__":
            return
        adapter = self.frame.f_locals["self"]
        find = weakref.ref(adapter)  # A cycle would keep the workers alive after `fit`.
        adapter.get_tf_dataset = lambda: _untuned_dataset(find())

    def model(self) -> Any:
        owners = (frame.f_locals.get("self") for frame in _outwards(self.frame))
        return next((owner for owner in owners if isinstance(owner, keras.Model)), None)


def _untuned_dataset(adapter: Any) -> Any:
    import tensorflow as tf

    tuned = type(adapter).get_tf_dataset(adapter)  # Also probes the shapes.
    if not (hasattr(adapter, "_get_iterator") and hasattr(adapter, "_output_signature")):
        return tuned
    batches = tf.data.Dataset.from_generator(
        adapter._get_iterator, output_signature=adapter._output_signature
    )
    options = tf.data.Options()
    options.autotune.enabled = False
    return batches.prefetch(_PREFETCHED_BATCHES).with_options(options)


def find_keras_call() -> KerasCall | None:
    """Call this directly from a method that Keras may have called."""
    for depth, frame in enumerate(_outwards(sys._getframe(2))):
        code = frame.f_code
        if code.co_filename.endswith(_ADAPTER_FILE):
            if code.co_name == "<listcomp>" and frame.f_back is not None:  # Python 3.11.
                frame = frame.f_back
            return KerasCall(frame, wrapped=depth > 0)
    return None


def global_seed_state(create: bool) -> Any:
    """The variable behind `keras.random` calls that have no seed; `None` before the first one."""
    from keras.src.backend.common import global_state
    from keras.src.random.seed_generator import global_seed_generator

    exists = global_state.get_global_attribute("global_seed_generator") is not None
    return global_seed_generator().state if exists or create else None


class FitLoop:
    """Steers the `fit` that is calling `on_train_begin`, which cannot start in mid-epoch itself."""

    def __init__(self, model: Any) -> None:
        fits = (outer for outer in _outwards(sys._getframe()) if outer.f_code.co_name == "fit")
        frame = next((outer for outer in fits if "epoch_iterator" in outer.f_locals), None)
        self._model = model
        self._iterator: Any = (frame.f_locals if frame else {}).get("epoch_iterator", object())
        names = ("_enumerate_iterator", "_steps_seen", "data_adapter")
        if not (
            all(hasattr(self._iterator, name) for name in names)
            and hasattr(model, "_initial_epoch")
        ):
            raise BackendError(
                f"Resume does not know the training loop of Keras {keras.__version__} or of this "
                "model. Upgrade keras_stream, or use `get_state` in a loop of your own."
            )
        self._adapter = self._iterator.data_adapter
        self.dataset = getattr(self._adapter, "py_dataset", None)
        self.steps_per_epoch: int | None = self._iterator.steps_per_epoch
        self.steps_per_execution: int = self._iterator.steps_per_execution

    def runs(self, frame: FrameType | None) -> bool:
        """Whether `frame` is inside this `fit`, and not after it or in a later one."""
        return any(
            outer.f_code.co_name == "fit" and outer.f_locals.get("epoch_iterator") is self._iterator
            for outer in _outwards(frame)
        )

    def feed_from(self, next_pass: Callable[[], Iterator[Any]]) -> None:
        """Replace Keras's own order of indices. A pass starts when its first batch is pulled."""
        standardize = self._adapter._standardize_batch

        def batches() -> Iterator[Any]:
            yield from map(standardize, next_pass())

        self._adapter._finite_generator = batches

    def start_at(
        self,
        epoch: int | None,
        done: int,
        pass_steps_before: int,
        before: Callable[[], None],
    ) -> None:
        """Pass over `done` steps of the first epoch. `before` runs before each epoch's steps."""
        iterator, whole_epoch = self._iterator, self._iterator._enumerate_iterator
        self._model._initial_epoch = epoch
        skipping = [(done, pass_steps_before)]

        def rest_of_epoch() -> Iterator[Any]:
            self.forget_start()  # `fit` has read it by now.
            skip, seen = skipping.pop() if skipping else (0, 0)
            for number, step in enumerate(whole_epoch()):
                if not number:  # Only now has torch made its iterator, which draws a random number.
                    before()
                iterator._steps_seen, seen = iterator._steps_seen + seen, 0
                if step[0] >= skip:
                    yield step

        iterator._enumerate_iterator = rest_of_epoch

    def forget_start(self) -> None:
        self._model._initial_epoch = None

    def build(self, batch: Any) -> None:
        """Create the variables that the TensorFlow backend would create in the first step."""
        with (
            self._model.distribute_strategy.scope()
            if hasattr(self._model, "distribute_strategy")
            else contextlib.nullcontext()
        ):
            self._model._symbolic_build(data_batch=self._adapter._standardize_batch(batch))


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
