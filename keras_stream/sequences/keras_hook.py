"""The one hook into Keras, and all use of its private names.

`PyDataset` does not say where a pass begins: Keras probes batches, calls the epoch hooks in the
middle of a pass, and on TensorFlow leaves abandoned prefetch threads reading. So `install` wraps
each iterator that Keras makes over a `PyDataset`, and while one is at work, `current_read` says
which. Data sets that are not ours, and hold none of ours, do not notice.

Each private name is checked before it is used. Without one, a sequence falls back on plain
`seq[i]`, which is exact but slower, and warns. `Resume` refuses to run.
"""

import contextlib
import contextvars
import dataclasses
import functools
import importlib
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import keras

from keras_stream.errors import BackendError
from keras_stream.loader.loader import HasLoader, Loader
from keras_stream.loader.passes import Cursor
from keras_stream.sequences.model_checks import ModelChecks

CHECKPOINT_COUNTERS = ("_batches_seen_since_last_saving", "_last_batch_seen")
"""What `ModelCheckpoint` counts when it saves every few steps."""
_BUILD_METHODS = ("_symbolic_build", "_maybe_symbolic_build")
_PREFETCHED_BATCHES = 2

_END = object()
_lacking: set[str] = set()


@dataclasses.dataclass(eq=False)
class Read:
    """One reader's way through a data set, which may be a wrapper around several sequences."""

    dataset: Any
    for_model: bool = True
    probes_shapes: bool = False
    is_between_passes: bool = False
    model: Callable[[], Any] = lambda: None
    generator: Callable[[], Any] = lambda: None
    """Weak references, because TensorFlow keeps what it is given in cycles."""
    cursors: dict[Loader, Cursor] = dataclasses.field(default_factory=dict)
    only_own: bool = False
    """Whether other sequences that are read meanwhile stay out of it."""

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        token = current_read.set(self)
        try:
            return function(*arguments)
        finally:
            current_read.reset(token)

    def order(self, steps: int) -> Sequence[int] | None:
        """The indices that Keras will ask for, if it has shuffled them. Only a hint."""
        frame = getattr(self.generator(), "gi_frame", None)
        indices = frame and frame.f_locals.get("indices")
        if not isinstance(indices, list) or len(indices) != steps:
            return None
        return None if all(index == at for at, index in enumerate(indices)) else indices


current_read: contextvars.ContextVar[Read | None] = contextvars.ContextVar("read", default=None)


def install() -> None:
    iterate = keras.utils.PyDataset.__iter__
    if getattr(iterate, "__module__", "") == __name__:
        return

    def __iter__(self: Any) -> Iterator[Any]:
        return _as_read(Read(self, for_model=False), iterate(self))

    keras.utils.PyDataset.__iter__ = __iter__
    if epochs := _private("trainers.epoch_iterator", "EpochIterator"):
        construct = epochs.__init__

        @functools.wraps(construct)
        def __init__(self: Any, *arguments: Any, **keywords: Any) -> None:
            for given in (*arguments, *keywords.values()):
                if isinstance(check := getattr(given, "keras_stream_check", None), ModelChecks):
                    check.watch(calling_model())
            construct(self, *arguments, **keywords)
            adapter = self.data_adapter if _has(self, "data_adapter") else self
            names = ("_get_iterator", "get_tf_dataset", "on_epoch_begin")
            if _dataset_of(adapter) is not None and _has(adapter, *names):
                weakref.finalize(self, _Hook(adapter).passes.clear)

        epochs.__init__ = __init__


class _Hook:
    """Stands in for three methods of one adapter. TensorFlow keeps it, so it holds only weakly."""

    def __init__(self, adapter: Any) -> None:
        model = calling_model()
        self._adapter, self._kind, self._check = (
            weakref.ref(adapter),
            type(adapter),
            ModelChecks(model),
        )
        self._model = (lambda: None) if model is None else weakref.ref(model)
        self.feed: Callable[[], Callable[[], Iterator[Any]] | None] = lambda: None
        """A weak reference to what replaces Keras's own order of indices."""
        self.passes: dict[int, Iterator[Any]] = {}
        self._has_begun = self._is_used = False
        adapter._get_iterator, adapter.get_tf_dataset = self._iterator, self._tf_dataset
        adapter.on_epoch_begin, adapter.keras_stream_hook = self._on_epoch_begin, self

    def _read(self, **how: Any) -> Read:
        return Read(_dataset_of(self._adapter()), model=self._model, **how)

    def _iterator(self) -> Iterator[Any]:
        self._is_used = True
        if (feed := self.feed()) is not None:
            return map(self._check, feed())
        read = self._read()
        batches = _as_read(read, self._kind._get_iterator(self._adapter()))
        return (self._check(batch) if read.cursors else batch for batch in batches)

    def _on_epoch_begin(self) -> None:
        """An earlier epoch must have asked us for an iterator, or Keras has a way round it."""
        adapter, bypassed, self._has_begun = (
            self._adapter(),
            self._has_begun and not self._is_used,
            True,
        )
        if bypassed:
            self._kind.on_epoch_begin(adapter)
        else:
            self._read(is_between_passes=True).call(self._kind.on_epoch_begin, adapter)

    def _tf_dataset(self) -> Any:
        import tensorflow as tf

        from keras_stream.sequences.tf_bridge import dataset_from

        read = self._read(probes_shapes=True)
        tuned = read.call(self._kind.get_tf_dataset, self._adapter())
        if not isinstance(read.dataset, HasLoader):
            return tuned
        # The autotuner's buffer ignores bytes, and its thread can hold up an epoch's end for long.
        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        batches = dataset_from(self._iterator, tuned.element_spec, self.passes)
        self._is_used = True
        return batches.prefetch(_PREFETCHED_BATCHES).with_options(options)


def _as_read(read: Read, batches: Iterator[Any]) -> Iterator[Any]:
    with contextlib.suppress(TypeError):
        read.generator = weakref.ref(batches)
    while (batch := read.call(next, batches, _END)) is not _END:
        yield batch


def _dataset_of(adapter: Any) -> Any:
    return next(
        (it for it in vars(adapter).values() if isinstance(it, keras.utils.PyDataset)), None
    )


def _private(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(f"keras.src.{module}"), name)
    except (ImportError, AttributeError):
        _lacking.add(f"{module}.{name}")
        return None


def _has(owner: Any, *names: str) -> bool:
    lacking = {f"{type(owner).__name__}.{name}" for name in names if not hasattr(owner, name)}
    _lacking.update(lacking)
    return not lacking


def unknown_keras() -> str:
    names = f" (it lacks {', '.join(sorted(_lacking))})" if _lacking else ""
    return f"keras_stream does not know the training loop of Keras {keras.__version__}{names}"


def _callers(frame: FrameType | None = None) -> Iterator[FrameType]:
    frame = frame or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _calling(kind: type) -> Iterator[tuple[FrameType, Any]]:
    """The methods of this class that are on the stack, innermost first, with their objects."""
    for frame in _callers():
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(
            own := frame.f_locals.get("self"), kind
        ):
            yield frame, own


def calling_model() -> Any:
    return next((model for _, model in _calling(keras.Model)), None)


def calls_epoch_hook() -> bool:
    """Whether Keras, and not the user's own loop, has called the epoch hook that is running."""
    return any(
        frame.f_code.co_name in ("on_epoch_begin", "on_epoch_end")
        and frame.f_back is not None
        and frame.f_back.f_globals.get("__name__", "").startswith("keras.")
        for frame, _ in _calling(keras.utils.PyDataset)
    )


def refuse_keras_hub() -> None:
    """KerasHub's tasks make one array of all that is not tf.data or Grain."""
    passing = (
        "keras_stream.",
        "numpy.",
        "tensorflow.",
        "optree.",
        "keras.src.tree",
        "keras.src.backend",
        "keras.src.ops",
    )
    modules = (str(frame.f_globals.get("__name__")) for frame in _callers())
    caller = next((name for name in modules if not name.startswith(passing)), "")
    if caller.startswith("keras_hub.") and current_read.get() is None:
        raise BackendError(
            "A KerasHub task takes no PyDataset, and would read all of this one into memory. Write "
            "`task.fit(train.to_tf_dataset(), validation_data=validation.to_tf_dataset())`, and "
            "`ks.predict(task, seq)` to predict."
        )


def builds_model() -> bool:
    """Whether Keras wants a batch only for its shapes. If we miss that, it uses up a pass."""
    return any(frame.f_code.co_name in _BUILD_METHODS for frame, _ in _calling(keras.Model))


def global_seed_state(create: bool) -> Any:
    """The variable behind `keras.random` calls that have no seed; `None` before the first one."""
    attribute = _private("backend.common.global_state", "get_global_attribute")
    generator = _private("random.seed_generator", "global_seed_generator")
    if not (attribute and generator):
        raise FitLoop.refusal()
    return generator().state if create or attribute("global_seed_generator") is not None else None


class FitLoop:
    """Steers the `fit` that is calling `on_train_begin`, which cannot start in mid-epoch itself.

    A name that is there may still have lost its meaning, so `check_step` checks the outcome.
    """

    def __init__(self, model: Any) -> None:
        values = (value for frame, _ in _calling(keras.Model) for value in frame.f_locals.values())
        kind = _private("trainers.epoch_iterator", "EpochIterator") or ()
        self._epochs: Any = next((value for value in values if isinstance(value, kind)), None)
        self._model = model
        names = ("data_adapter", "_enumerate_iterator", "_steps_seen", "steps_per_epoch")
        if self._epochs is None or not (
            _has(self._epochs, *names, "steps_per_execution")
            and _has(model, "_initial_epoch", "_symbolic_build")
        ):
            raise self.refusal()
        self._adapter = self._epochs.data_adapter
        self.dataset = _dataset_of(self._adapter)
        if self.dataset is not None and not (
            hasattr(self._adapter, "keras_stream_hook")
            and _has(self._adapter, "_standardize_batch")
        ):
            raise self.refusal()
        self.steps_per_epoch: int | None = self._epochs.steps_per_epoch
        self.steps_per_execution: int = self._epochs.steps_per_execution
        self._has_fed = self._has_stepped = False

    @staticmethod
    def refusal() -> BackendError:
        return BackendError(
            f"{unknown_keras()} or of this model, so Resume could not be exact. Upgrade "
            "keras_stream, or use `get_state` in a loop of your own."
        )

    @staticmethod
    def callbacks() -> list[Any]:
        """The very list that is being called, or the outermost of nested ones."""
        lists = [own for _, own in _calling(keras.callbacks.CallbackList)]
        if not (lists and _has(lists[-1], "callbacks")):
            raise FitLoop.refusal()
        for each in lists:  # Given a callback without a list, Keras would call it on other threads.
            each._async_train = False
        return lists[-1].callbacks  # type: ignore[no-any-return]

    def runs(self, frame: FrameType | None = None) -> bool:
        """Whether `frame` is inside this `fit`, and not after it or in a later one."""
        methods = (it for it in _callers(frame) if isinstance(it.f_locals.get("self"), keras.Model))
        return any(value is self._epochs for it in methods for value in it.f_locals.values())

    def feed_from(self, next_pass: Callable[[], Iterator[Any]]) -> None:
        """Replace Keras's own order of indices. A pass starts when its first batch is pulled."""
        self._next_pass = next_pass
        self._adapter.keras_stream_hook.feed = weakref.WeakMethod(self._batches)

    def _batches(self) -> Iterator[Any]:
        for batch in self._next_pass():
            self._has_fed = True
            yield self._adapter._standardize_batch(batch)

    def start_at(
        self, epoch: int | None, done: int, pass_steps_before: int, before: Callable[[], None]
    ) -> None:
        """Pass over `done` steps of the first epoch. `before` runs before each epoch's steps."""
        epochs, whole_epoch = self._epochs, self._epochs._enumerate_iterator
        self._model._initial_epoch = epoch
        skipping = [(done, pass_steps_before)]

        def rest_of_epoch() -> Iterator[Any]:
            self.forget_start()  # `fit` has read it by now.
            skip, seen = skipping.pop() if skipping else (0, 0)
            for number, step in enumerate(whole_epoch()):
                if not number:  # Only now has torch made its iterator, which draws a random number.
                    before()
                epochs._steps_seen, seen = epochs._steps_seen + seen, 0
                if number * self.steps_per_execution >= skip:
                    self._has_stepped = True
                    yield step

        epochs._enumerate_iterator = rest_of_epoch

    def check_step(self) -> None:
        if not (self._has_fed and self._has_stepped):
            raise self.refusal()

    def forget_start(self) -> None:
        self._model._initial_epoch = None

    def build(self, batch: Any) -> None:
        """Create the variables that the TensorFlow backend would create in the first step."""
        strategy = getattr(self._model, "distribute_strategy", None)
        with strategy.scope() if strategy else contextlib.nullcontext():
            self._model._symbolic_build(data_batch=self._adapter._standardize_batch(batch))
