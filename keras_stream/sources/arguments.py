"""Checks the arguments of an opener, and makes of them the options that its source takes."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any

from keras_stream._util.checks import check_choice, suggestion
from keras_stream.errors import ArgumentTypeError
from keras_stream.loader.parent.loader import FindHosts, named_hosts
from keras_stream.loader.parent.options import Options
from keras_stream.media.image.options import ImageOptions, UsualSize
from keras_stream.media.tokens.tokens import TextOptions
from keras_stream.source import ParallelMap
from keras_stream.sources.keywords import (
    FileKeywords,
    ImageKeywords,
    SequenceKeywords,
    TextKeywords,
    pick,
)
from keras_stream.workers.supervisor import index_in_parallel

FORMAT = "tf"
"""The default of `format`, which Keras's loaders take and which has no effect here."""

# What other loaders call things.
_ELSEWHERE = {
    "class_mode": " Use `label_mode`.",
    "target_size": " Use `image_size`.",
    "num_workers": " Use `workers`.",
    "sep": " Use `delimiter`.",
    "target": " Use `y`.",
    "header": " The header is found. For a file without one, give the columns by number.",
    "skiprows": " Titles above the header are passed over.",
    "drop_last": " Use `drop_remainder`.",
    "rescale": " Scale in the model, with `ks.layers.Normalize(scale=...)`.",
}
_NOT_FOR_USERS = ("self", "cls", "caller", "make_source", "open_list")


def argument_types(function: Callable[..., Any]) -> dict[str, Any]:
    """The type of each argument that `function` takes by name, those of `**options` included."""
    types: dict[str, Any] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            for group in typing.get_args(parameter.annotation):
                types.update(group.__annotations__)
        elif parameter.kind is not parameter.VAR_POSITIONAL and name not in _NOT_FOR_USERS:
            types[name] = parameter.annotation
    return types


def check_names(owner: str, given: Collection[str], known: Collection[str]) -> None:
    """Refuse an argument that `owner` lacks, and name the nearest that it has."""
    for name in given:
        if name not in known:
            hint = _ELSEWHERE.get(name) or suggestion(name, known)
            hint = hint or f" It takes: {', '.join(sorted(known))}."
            raise ArgumentTypeError(f"{owner} has no argument `{name}`.{hint}")


def check_format(format: str) -> None:
    check_choice("format", format, (FORMAT, "grain"))


@dataclasses.dataclass(frozen=True)
class Caller:
    """What an opener cannot know without Keras. A constructor passes its own."""

    name: str = ""
    """The class to name in errors."""
    data_format: str = ImageOptions.data_format
    find_hosts: FindHosts = named_hosts
    with_layer_steps: Callable[[Mapping[str, Any]], dict[str, Any]] = dict
    """Turns any Keras layers among the options into steps that a loader can run."""

    def check(self, opener: Callable[..., Any], options: Mapping[str, Any]) -> Options:
        """Refuse what `opener` does not take, and return the options of every sequence."""
        check_names(self.name or opener.__name__, options, argument_types(opener))
        return Options(**self.with_layer_steps(pick(options, SequenceKeywords)))

    def image_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The image options that were given, and the data format. A size of `None` is left out."""
        given = pick(options, ImageKeywords)
        given["data_format"] = given.get("data_format") or self.data_format
        size = given.pop("image_size", None)
        gives_way = isinstance(size, UsualSize) and given.get("shorter_side") is not None
        if size is not None and not gives_way:
            given["image_size"] = size
        return given


WITHOUT_KERAS = Caller()


@dataclasses.dataclass(frozen=True)
class FileOptions:
    """The file options, which say how files are reached and what is printed."""

    storage_options: dict[str, Any] | None = None
    verbose: bool = True


def file_options(options: Mapping[str, Any]) -> FileOptions:
    return FileOptions(**pick(options, FileKeywords))


def text_options(options: Mapping[str, Any], checked: Options) -> TextOptions:
    return TextOptions(**pick(options, TextKeywords), has_buckets=checked.buckets is not None)


def on_workers(options: Options, verbose: bool) -> ParallelMap:
    """Runs the indexing of files on as many workers as the sequence will have."""
    return functools.partial(
        index_in_parallel,
        workers=options.workers,
        processes=options.use_multiprocessing,
        verbose=verbose,
    )
