"""All use of private names: those of Keras, KerasHub and tf.data.

Each is checked before it is used. Without the names of Keras's adapter, Keras asks a feed for its
batches by index, which gives the same ones. What cannot be right without a name refuses to run.
"""

import contextlib
import functools
import importlib
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import keras

from keras_stream._registration import after_import
from keras_stream.errors import BackendError

CHECKPOINT_COUNTERS = ("_batches_seen_since_last_saving", "_last_batch_seen")
"""What `ModelCheckpoint` counts when it saves every few steps."""
_BUILD_METHODS = ("_symbolic_build", "_maybe_symbolic_build")
_STEP_FUNCTIONS = {
    "fit": "train_function",
    "evaluate": "test_function",
    "predict": "predict_function",
}
_BACKENDS = "keras.src.backend."
_HUB_PIPELINE = "keras_hub.src.utils.pipeline_model"

_lacking: set[str] = set()


def install(feed_class: type) -> None:
    """Have Keras take its iterators from a feed, so that the feed may end one early."""
    epochs = _private("trainers.epoch_iterator", "EpochIterator")
    if not epochs:
        return
    construct = epochs.__init__

    @functools.wraps(construct)
    def __init__(self: Any, *arguments: Any, **keywords: Any) -> None:
        construct(self, *arguments, **keywords)
        adapter = self.data_adapter if _has(self, "data_adapter") else self
        feed = _dataset_of(adapter)
        if isinstance(feed, feed_class) and _has(adapter, "_get_iterator", "get_tf_dataset"):
            _hook(adapter, feed)
            if _has(self, "_get_iterator", "steps_per_execution"):
                _offer_direct_way(self, feed)

    epochs.__init__ = __init__


def _hook(adapter: Any, feed: Any) -> None:
    """Have an adapter take its batches from the feed."""
    # TensorFlow keeps the adapter's methods long after the call, so they hold only weakly.
    weak_adapter = weakref.ref(adapter)
    weak_feed = weakref.proxy(feed)
    usual = type(adapter)
    adapter._get_iterator = lambda: weak_feed.batches()
    adapter.get_tf_dataset = lambda: weak_feed.tf_dataset(usual.get_tf_dataset(weak_adapter()))


class Stepping(NamedTuple):
    """The loop of Keras's own that is about to read an epoch."""

    model: Any
    takes_any_iterator: bool
    """True if it would run its steps in the same way with a plain iterator."""
    traced_by_signature: Callable[..., Any] | None = None
    """The step's function, if tf.data would have it traced with open axes, and not by a batch."""


def _offer_direct_way(epochs: Any, feed: Any) -> None:
    """Have each epoch take its iterator from the feed itself, unless the feed declines."""
    weak_epochs = weakref.ref(epochs)
    weak_feed = weakref.proxy(feed)
    usual = type(epochs)._get_iterator

    def get_iterator() -> Any:
        stepping = _stepping(weak_epochs())
        direct = None if stepping is None else weak_feed.direct_batches(stepping)
        return usual(weak_epochs()) if direct is None else direct

    epochs._get_iterator = get_iterator


def _stepping(epochs: Any) -> Stepping | None:
    """`None` if the batches go anywhere but into one of the loops that we know."""
    for frame, model in itertools.islice(_calling(keras.Model), 1):
        method = frame.f_code.co_name
        if method in _STEP_FUNCTIONS and frame.f_globals["__name__"].startswith(_BACKENDS):
            return _stepping_of(model, method, epochs.steps_per_execution)
    return None


def _stepping_of(model: Any, method: str, steps_per_execution: int) -> Stepping:
    is_tensorflow = keras.backend.backend() == "tensorflow"
    if is_tensorflow and method == "predict":
        return Stepping(model, True)  # That loop takes the batches out itself.
    function: Any = getattr(model, _STEP_FUNCTIONS[method], None)
    is_stock = isinstance(function, FunctionType) and function.__module__.startswith(_BACKENDS)
    # Keras stacks the batches of several steps, or compiles a loop over tf.data.
    if not is_stock or steps_per_execution > 1:
        return Stepping(model, False)
    # In older versions of Keras, this function leaves tf.data to a graph.
    is_in_graph = is_tensorflow and "get_next_as_optional" not in function.__code__.co_names
    return Stepping(model, True, function if is_in_graph and not model.run_eagerly else None)


def _dataset_of(adapter: Any) -> Any:
    held = vars(adapter).values()
    return next((value for value in held if isinstance(value, keras.utils.PyDataset)), None)


def is_validating(arguments: Mapping[str, Any]) -> bool:
    """True for the arguments with which `fit` calls `evaluate`."""
    return bool(arguments.get("_use_cached_eval_dataset"))


def restored_epoch(model: Any) -> int | None:
    """The epoch at which a callback such as `BackupAndRestore` has told `fit` to begin."""
    return getattr(model, "_initial_epoch", None)


def layers_of(model: Any) -> list[Any]:
    """The layers of a model, and those within them."""
    return list(model._flatten_layers() if _has(model, "_flatten_layers") else model.layers)


def attributes_of(store: Any) -> Any:
    """The HDF5 attributes beside a layer's own variables; `None` for any other store."""
    return getattr(getattr(store, "_h5_entry_group", None), "attrs", None)


def given_metrics(model: Any) -> list[Any]:
    """The `metrics` and `weighted_metrics` of `compile`, as they were passed."""
    compiled = getattr(model, "_compile_metrics", None)
    given = [getattr(compiled, name, None) for name in ("_user_metrics", "_user_weighted_metrics")]
    return list(keras.tree.flatten(given))


def function_of(metric: Any) -> "functools.partial[Any] | None":
    """The function that a plain `MeanMetricWrapper` averages; `None` for any other metric."""
    if type(metric) is not keras.metrics.MeanMetricWrapper or not _has(metric, "_fn", "_fn_kwargs"):
        return None
    return functools.partial(metric._fn, **metric._fn_kwargs)


def mask_of(tensor: Any) -> Any:
    """The mask that a layer or a loss has attached to its result, if any."""
    return _needed("backend.common.masking", "get_keras_mask")(tensor)


def wrap_metric_updates(update: Callable[[Any, Any, Any, Any], None]) -> None:
    """Have `update(metric, y_true, y_pred, weights)` make each update of a compiled metric."""
    metrics_list = _needed("trainers.compile_utils", "MetricsList")

    def update_state(self: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        for metric in self.metrics:
            update(metric, y_true, y_pred, sample_weight)

    metrics_list.update_state = update_state


def _needed(module: str, name: str) -> Any:
    found = _private(module, name)
    if found is None:
        raise BackendError(
            f"{unknown_keras()}, so padding and filler would count in the scores. Upgrade "
            "keras_stream."
        )
    return found


def tf_datasets_behind(dataset: Any) -> Iterator[Any]:
    """The data sets that a `tf.data.Dataset` is made of, however many steps back."""
    tf = sys.modules.get("tensorflow")
    waiting = [dataset] if tf and isinstance(dataset, tf.data.Dataset) else []
    while waiting and _has(waiting[-1], "_inputs"):
        inputs = waiting.pop()._inputs()
        waiting += inputs
        yield from inputs


def before_prefetch(dataset: Any) -> Any:
    """The data set that this one only reads ahead in; `None` if it does anything else."""
    is_prefetch = type(dataset).__name__.endswith("PrefetchDataset")
    return next(tf_datasets_behind(dataset), None) if is_prefetch else None


def open_keras_hub(is_ours: Callable[[Any], bool]) -> None:
    """Have KerasHub's tasks let our data through.

    They would make one array of all that is not tf.data or Grain.
    """

    def let_through(module: ModuleType) -> None:
        if not _has(module, "_build_dataset"):
            return
        build = module._build_dataset

        def build_dataset(x: Any, *arguments: Any, **keywords: Any) -> Any:
            return x if is_ours(x) else build(x, *arguments, **keywords)

        module._build_dataset = build_dataset  # type: ignore[attr-defined]

    after_import(_HUB_PIPELINE, let_through)


def is_hub_task(model: Any) -> bool:
    return isinstance(model, getattr(sys.modules.get(_HUB_PIPELINE), "PipelineModel", ()))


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
        if frame.f_code.co_varnames[:1] == ("self",):
            instance = frame.f_locals.get("self")
            if isinstance(instance, kind):
                yield frame, instance


def is_asked_by_keras() -> bool:
    """True if one of Keras's adapters is reading a `PyDataset` that leads here."""
    names = (str(frame.f_globals.get("__name__")) for frame in _callers())
    return any(name.endswith(".py_dataset_adapter") for name in names)


def refuse_keras_hub() -> None:
    """Raise if the caller is a KerasHub whose tasks `open_keras_hub` could not reach."""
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
    if caller.startswith("keras_hub."):
        raise BackendError(
            "This KerasHub takes no PyDataset, and would read all of this one into memory. Write "
            "`task.fit(train.to_tf_dataset(), validation_data=validation.to_tf_dataset())`, and "
            "`ks.predict(task, seq)` to predict."
        )


def builds_model() -> bool:
    """True if Keras wants a batch only for its shapes. If we miss that, it uses up a pass."""
    return any(frame.f_code.co_name in _BUILD_METHODS for frame, _ in _calling(keras.Model))


def global_seed_state(create: bool) -> Any:
    """The variable behind `keras.random` calls that have no seed; `None` before the first one."""
    attribute = _private("backend.common.global_state", "get_global_attribute")
    generator = _private("random.seed_generator", "global_seed_generator")
    if not (attribute and generator):
        raise FitLoop.refusal()
    return generator().state if create or attribute("global_seed_generator") is not None else None


def _is_bound(callback: Any) -> bool:
    """True if a callback must get the end of each step on the training thread."""
    is_free = getattr(callback, "async_safe", isinstance(callback, keras.callbacks.ProgbarLogger))
    return not is_free and any(
        getattr(type(callback), name) is not getattr(keras.callbacks.Callback, name)
        for name in ("on_batch_end", "on_train_batch_end")
    )


class FitLoop:
    """Steers the `fit` that is calling `on_train_begin`, which cannot start in mid-epoch itself.

    A name that is there may still have lost its meaning, so `check_step` checks the outcome.
    """

    def __init__(self, model: Any) -> None:
        values = (value for frame, _ in _calling(keras.Model) for value in frame.f_locals.values())
        kind = _private("trainers.epoch_iterator", "EpochIterator") or ()
        self._epochs: Any = next((value for value in values if isinstance(value, kind)), None)
        self._model = model
        names = ("data_adapter", "_enumerate_iterator", "steps_per_execution")
        if self._epochs is None or not (
            _has(self._epochs, *names) and _has(model, "_initial_epoch", "_symbolic_build")
        ):
            raise self.refusal()
        self.dataset = _dataset_of(self._epochs.data_adapter)
        self.steps_per_execution: int = self._epochs.steps_per_execution
        self._has_stepped = False
        self._wait: Callable[[], None] = lambda: None

    @staticmethod
    def refusal() -> BackendError:
        return BackendError(
            f"{unknown_keras()} or of this model, so Resume could not be exact. Upgrade "
            "keras_stream, or use `get_state` in a loop of your own."
        )

    @staticmethod
    def callbacks() -> list[Any]:
        """The very list that is being called, or the outermost of nested ones."""
        lists = [found for _, found in _calling(keras.callbacks.CallbackList)]
        if not (lists and _has(lists[-1], "callbacks")):
            raise FitLoop.refusal()
        return lists[-1].callbacks  # type: ignore[no-any-return]

    def after_each_step(self, count: Callable[[], None]) -> None:
        """Call `count` on the training thread, once the callbacks have been sent a step's logs.

        A callback's own `on_train_batch_end` would make each step wait until its logs are there.
        """
        *nested, outermost = (found for _, found in _calling(keras.callbacks.CallbackList))
        # Given a callback without a list, Keras would call it on other threads unasked.
        if _has(outermost, "_flush_futures") and not any(map(_is_bound, outermost.callbacks)):
            self._wait = outermost._flush_futures
        else:
            nested.append(outermost)
        for callback_list in nested:
            callback_list._async_train = False

        def on_train_batch_end(batch: int, logs: Any = None) -> None:
            type(outermost).on_train_batch_end(outermost, batch, logs)
            count()

        outermost.on_train_batch_end = on_train_batch_end

    def wait_for_callbacks(self) -> None:
        """Return once the callbacks that Keras runs on other threads have seen every step."""
        self._wait()

    def runs(self, frame: FrameType | None = None) -> bool:
        """True if `frame` is inside this `fit`, and not after it or in a later one."""
        for caller in _callers(frame):
            is_method = isinstance(caller.f_locals.get("self"), keras.Model)
            if is_method and any(value is self._epochs for value in caller.f_locals.values()):
                return True
        return False

    def start_at(self, epoch: int | None, done: int, before: Callable[[], None]) -> None:
        """Pass over `done` steps of the first epoch. `before` runs before each epoch's steps."""
        whole_epoch = self._epochs._enumerate_iterator
        self._model._initial_epoch = epoch

        def rest_of_epoch() -> Iterator[Any]:
            nonlocal done
            self.forget_start()  # `fit` has read it by now.
            skip = done
            done = 0  # Later epochs are whole.
            for number, step in enumerate(whole_epoch()):
                if not number:  # Only now has torch made its iterator, which draws a random number.
                    before()
                if number * self.steps_per_execution >= skip:
                    self._has_stepped = True
                    yield step

        self._epochs._enumerate_iterator = rest_of_epoch

    def check_step(self) -> None:
        if not self._has_stepped:
            raise self.refusal()

    def forget_start(self) -> None:
        self._model._initial_epoch = None

    def build(self, batch: Any) -> None:
        """Create the variables that the TensorFlow backend would create in the first step."""
        strategy = getattr(self._model, "distribute_strategy", None)
        with strategy.scope() if strategy else contextlib.nullcontext():
            self._model._symbolic_build(data_batch=batch)
