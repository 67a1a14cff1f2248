"""Tells an opener what only Keras knows."""

from collections.abc import Iterator, Mapping
from typing import Any

import keras

from keras_stream.errors import ArgumentError, ArgumentTypeError
from keras_stream.loader.options import Options
from keras_stream.sequences.batch_layers import LayerStep
from keras_stream.sequences.hosts import find_hosts
from keras_stream.sources.arguments import Caller, check_names
from keras_stream.sources.keywords import SequenceKeywords


def keras_caller(sequence: object) -> Caller:
    data_format = keras.config.image_data_format()
    return Caller(type(sequence).__name__, data_format, find_hosts, with_layer_steps)


def checked_options(owner: str, options: Mapping[str, Any]) -> Options:
    """The options of a sequence that joins others, and so has no opener."""
    check_names(owner, options, SequenceKeywords.__annotations__)
    return Options(**with_layer_steps(options))


def with_layer_steps(keywords: Mapping[str, Any]) -> dict[str, Any]:
    for name in ("transform", "augment"):
        if isinstance(keywords.get(name), keras.Layer):
            raise ArgumentTypeError(f"A Keras layer works on batches. Pass it as `batch_{name}`.")
    steps = {
        name: list(_steps(keywords[name], name == "batch_augment")) or None
        for name in ("batch_transform", "batch_augment")
        if keywords.get(name) is not None
    }
    return {**keywords, **steps}


def _steps(given: Any, is_random: bool) -> Iterator[Any]:
    if isinstance(given, list | tuple | keras.Sequential | keras.layers.Pipeline):
        for step in given if isinstance(given, list | tuple) else given.layers:
            yield from _steps(step, is_random)
    elif isinstance(given, type) and issubclass(given, keras.Layer):
        raise ArgumentError(f"Pass a layer, such as `{given.__name__}()`, and not its class.")
    else:
        yield LayerStep(given, is_random) if isinstance(given, keras.Layer) else given
