"""Tells an opener what only Keras knows."""

from collections.abc import Iterator, Mapping
from typing import Any

import keras

from keras_stream.augment._albumentations import with_albumentations
from keras_stream.bridge.batch_layers import LayerStep
from keras_stream.bridge.hosts import find_hosts
from keras_stream.bridge.slow_layers import LayerClock
from keras_stream.errors import ArgumentError, ArgumentTypeError
from keras_stream.sources.arguments import Caller


def keras_caller(sequence: object) -> Caller:
    """What the constructor of `sequence` passes to its opener."""
    data_format = keras.config.image_data_format()
    return Caller(type(sequence).__name__, data_format, find_hosts, with_layer_steps)


def with_layer_steps(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The same options, with a step in place of each Keras layer or albumentations pipeline."""
    for name in ("transform", "augment"):
        given = keywords.get(name)
        steps = given if isinstance(given, list | tuple) else [given]
        if any(isinstance(step, keras.Layer) for step in steps):
            raise ArgumentTypeError(f"A Keras layer works on batches. Pass it as `batch_{name}`.")
    options, clock = dict(keywords), LayerClock()
    for name in options.keys() & {"transform", "augment"}:
        options[name] = with_albumentations(name, options[name])
    for name, is_random in (("batch_transform", False), ("batch_augment", True)):
        if options.get(name) is not None:
            options[name] = list(_steps(options[name], is_random, clock)) or None
    return options


def _steps(given: Any, is_random: bool, clock: LayerClock) -> Iterator[Any]:
    if isinstance(given, list | tuple | keras.Sequential | keras.layers.Pipeline):
        for step in given if isinstance(given, list | tuple) else given.layers:
            yield from _steps(step, is_random, clock)
    elif isinstance(given, type) and issubclass(given, keras.Layer):
        raise ArgumentError(f"Pass a layer, such as `{given.__name__}()`, and not its class.")
    else:
        yield LayerStep(given, is_random, clock) if isinstance(given, keras.Layer) else given
