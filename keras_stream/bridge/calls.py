"""Wraps `fit`, `evaluate` and `predict`, which is how a sequence learns why it is read.

Data that holds none of our sequences reaches Keras as it was given.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from types import GeneratorType
from typing import Any

import keras
import numpy as np

from keras_stream._util.trees import leaves_with_paths, spell_path
from keras_stream.bridge import earlier_fits, keras_hook, memory, trained
from keras_stream.bridge.feed import Feed, Schedule
from keras_stream.bridge.finding import may_hold_sequences
from keras_stream.bridge.handover import Handover
from keras_stream.bridge.outlets import outlet_of, outlets_behind
from keras_stream.bridge.overlap import check_apart
from keras_stream.bridge.reading import KerasIteration, Purpose, current_read, is_left_out, pass_on
from keras_stream.errors import ArgumentError, KerasStreamError, SampleError
from keras_stream.loader.parent.loader import HasLoader, Loader, changes_batches
from keras_stream.loader.parent.views import for_scores, with_one_draw

Arguments = dict[str, Any]
_END = object()


@functools.cache
def install() -> None:
    """Wrap the methods of Keras that read data. Only the first call does anything."""
    for name, wrapper in (("fit", _fit), ("evaluate", _evaluate), ("predict", _predict)):
        setattr(keras.Model, name, _wrapped(getattr(keras.Model, name), wrapper))
    keras.utils.PyDataset.__iter__ = _as_one_pass(keras.utils.PyDataset.__iter__)
    keras_hook.install(Feed)
    keras_hook.open_keras_hub(
        lambda data: isinstance(data, keras.utils.PyDataset) and may_hold_sequences(data)
    )


def _as_one_pass(iterate: Callable[[Any], Iterator[Any]]) -> Callable[[Any], Iterator[Any]]:
    """Wrap `PyDataset.__iter__`, so that a loop over a wrapper is a new pass of its sequences."""

    @functools.wraps(iterate)
    def __iter__(self: Any) -> Iterator[Any]:
        batches = iterate(self)
        read = KerasIteration.within(current_read.get())
        while True:
            batch, origins = read.collect(next, batches, _END)
            pass_on(origins)
            if batch is _END:
                return
            if not is_left_out(origins):
                yield batch

    return __iter__


def _wrapped(method: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    names = list(inspect.signature(method).parameters)[1:]

    @functools.wraps(method)
    def call(self: Any, *positional: Any, **keywords: Any) -> Any:
        arguments = dict(zip(names, positional, strict=False))
        if len(arguments) < len(positional) or arguments.keys() & keywords.keys():
            return method(self, *positional, **keywords)  # Python says what is wrong.
        with contextlib.ExitStack() as stack:
            return wrapper(_Call(self, method, stack), arguments | keywords)

    return call


class _Call:
    """One call of a model's method, with all that must end when it does."""

    def __init__(self, model: Any, method: Callable[..., Any], stack: contextlib.ExitStack) -> None:
        self.model = model
        self._method = method
        self._stack = stack
        self._feeds: list[Feed] = []
        self.handovers: list[Handover] = []

    def opened(
        self,
        data: Any,
        purpose: Purpose,
        schedule: Schedule | None = None,
        *,
        steps: int | None = None,
        class_weight: Mapping[int, float] | None = None,
    ) -> Any:
        """What Keras is given in place of `data`."""
        outlet = outlet_of(data)
        dataset = data if outlet is None else outlet.sequence
        if isinstance(dataset, GeneratorType):
            return _handed_over(dataset, functools.cache(lambda: self._handover(purpose)))
        if isinstance(dataset, Feed) or not isinstance(dataset, keras.utils.PyDataset):
            for behind in outlets_behind(data):
                self._stack.enter_context(behind.read_by(self._handover(purpose)))
            return data
        if not may_hold_sequences(dataset):
            return data
        handover = self._handover(purpose, class_weight)
        if outlet is not None:
            handover.needs_full_batches |= outlet.has_full_batches
            if schedule is not None:
                schedule = dataclasses.replace(schedule, shuffle=False)
        if steps and purpose is Purpose.EVALUATION:
            is_part = steps < (Feed.count_steps(dataset, handover) or 0)
            # A user's `__getitem__` may pair a batch with other data by its index.
            if isinstance(dataset, HasLoader) and not changes_batches(dataset):
                handover.in_random_order = is_part
                handover.views.clear()
            else:
                schedule = Schedule(shuffle=is_part)
        with self.explaining():
            feed = Feed(dataset, handover, schedule)
        if not handover.views:
            return data
        self._feeds.append(feed)
        self._stack.callback(feed.close)
        return feed

    def _handover(
        self, purpose: Purpose, class_weight: Mapping[int, float] | None = None
    ) -> Handover:
        self.handovers.append(Handover(self.model, purpose, class_weight))
        return self.handovers[-1]

    def run(self, arguments: Arguments) -> Any:
        """Call Keras's method. An error of ours that TensorFlow has wrapped is raised as it was."""
        with self.explaining():
            try:
                return self._method(self.model, **arguments)
            except Exception as error:
                cause = next((feed.error for feed in self._feeds if feed.error), error)
                if cause is error or str(cause)[:50] not in str(error):
                    raise
                raise cause from None

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Say so if the model fails on lengths that differ, or for lack of `augment`."""
        try:
            yield
        except Exception as error:
            for handover in () if isinstance(error, KerasStreamError) else self.handovers:
                if unequal := handover.lengths.refusal(
                    error, handover.purpose is Purpose.PREDICTION
                ):
                    raise unequal from error
            is_training = any(feed.handover.purpose is Purpose.TRAINING for feed in self._feeds)
            if isinstance(error, SampleError) or (is_training and len(self._feeds) > 1):
                raise
            for handover in self.handovers:
                if handover.purpose is Purpose.TRAINING:
                    continue
                for loader in handover.views:
                    if refusal := _refusal_without_augment(loader):
                        raise refusal from error
            raise


def _handed_over(generator: Iterator[Any], handover_of: Callable[[], Handover]) -> Iterator[Any]:
    """A user's generator, whose loops over our sequences know why they are read."""
    read = KerasIteration(
        lambda loader: handover_of().view_of(loader), for_model=True, is_between_passes=True
    )
    while True:
        batch, origins = read.collect(next, generator, _END)
        if origins:
            handover_of().check_lined_up(origins)
        if batch is _END:
            return
        if not origins:
            yield batch
        elif not is_left_out(origins[-1:]):
            yield handover_of().hand_out(handover_of().prepare(batch, origins[-1:]))


def _forms(batch: Any) -> dict[str, tuple[int, ...]]:
    return {spell_path(path): np.shape(leaf)[1:] for path, leaf in leaves_with_paths(batch)}


def _refusal_without_augment(loader: Loader) -> ArgumentError | None:
    """The error to give if this loader's samples have other shapes without augmentation."""
    augments = any(pipeline.augment is not None for pipeline in loader.pipeline.all())
    if loader.keeps_one_draw or not (augments or loader.options.batch_augment):
        return None
    try:
        plain = _forms(for_scores(loader).peek(1)[0].values)
        drawn = _forms(for_scores(with_one_draw(loader)).peek(1)[0].values)
    except Exception:  # The error that led here says more.
        return None
    if plain == drawn:
        return None
    return ArgumentError(
        f"Scores and predictions are made without augmentation, which gives samples of {plain}. "
        f"The model cannot take those; with augmentation they are {drawn}. To keep one fixed draw "
        "of it, pass `seq.ordered(augment=True)`."
    )


def _fit(call: _Call, arguments: Arguments) -> Any:
    steps = arguments.get("steps_per_epoch")
    schedule = Schedule(
        shuffle=bool(arguments.get("shuffle", True)),
        steps_per_epoch=steps if steps and steps > 0 else None,
        initial_epoch=arguments.get("initial_epoch", 0),
    )
    class_weight = arguments.get("class_weight")
    training = call.opened(
        arguments.get("x"), Purpose.TRAINING, schedule, class_weight=class_weight
    )
    arguments["x"] = training
    if isinstance(training, Feed):
        arguments.update(shuffle=False, class_weight=None, steps_per_epoch=None)
    elif not outlets_behind(training):
        trained.doubt(call.model)
    validation = arguments.get("validation_data")
    if isinstance(validation, tuple | list) and len(validation) == 1:
        (validation,) = validation
    # Steps of tf.data are told their purpose by each call of `evaluate`.
    if validation is not None and (outlet_of(validation) or not outlets_behind(validation)):
        opened = call.opened(
            validation, Purpose.EVALUATION, steps=arguments.get("validation_steps")
        )
        if opened is not validation:
            arguments["validation_data"] = opened
        if isinstance(opened, Feed):
            _limit_steps(arguments, "validation_steps", opened)
            if isinstance(training, Feed):
                _check_validation(training, opened)
    loaders = training.loaders if isinstance(training, Feed) else []
    with memory.in_fit(call.model), earlier_fits.noting(call.model, loaders):
        return call.run(arguments)


def _check_validation(training: Feed, validation: Feed) -> None:
    """Refuse a validation set for faults that would show only after the first epoch, or never."""
    for loader in validation.handover.views:
        for other in training.loaders:
            check_apart(other, loader)
        earlier_fits.check_never_trained_on(training.handover.model, loader, training.loaders)
    ranks = [
        {name: len(shape) for name, shape in _forms(origin.batch.values).items()}
        for feed in (training, validation)
        for origin in feed.probes[0].origins[-1:]
    ]
    if len(ranks) == 2 and ranks[0] != ranks[1]:
        for loader in validation.handover.views:
            if refusal := _refusal_without_augment(loader):
                raise refusal


def _limit_steps(arguments: Arguments, name: str, feed: Feed) -> None:
    """Drop a number of steps that covers the whole pass, so that no sample is scored twice."""
    if feed.steps is not None and (arguments.get(name) or 0) >= feed.steps:
        arguments[name] = None


def _evaluate(call: _Call, arguments: Arguments) -> Any:
    data = arguments.get("x")
    if not (isinstance(data, GeneratorType) and keras_hook.is_validating(arguments)):
        arguments["x"] = call.opened(data, Purpose.EVALUATION, steps=arguments.get("steps"))
    if isinstance(arguments["x"], Feed):
        _limit_steps(arguments, "steps", arguments["x"])
        for loader in arguments["x"].handover.views:
            earlier_fits.check_never_trained_on(call.model, loader)
    return call.run(arguments)


def _predict(call: _Call, arguments: Arguments) -> Any:
    if "x" not in arguments:
        return call.run(arguments)
    feed = call.opened(arguments["x"], Purpose.PREDICTION)
    arguments["x"] = feed
    if isinstance(feed, Feed):
        _limit_steps(arguments, "steps", feed)
    outputs = call.run(arguments)
    return _without_filler(
        outputs, [sizes for handover in call.handovers for sizes in handover.handed]
    )


def _without_filler(outputs: Any, handed: list[tuple[int, int]]) -> Any:
    """The predictions of real samples. `handed` has each batch's number of samples and of rows."""
    if all(rows == size for rows, size in handed):
        return outputs
    is_sample = np.concatenate([np.arange(size) < rows for rows, size in handed])
    return keras.tree.map_structure(lambda rows: rows[is_sample[: len(rows)]], outputs)
