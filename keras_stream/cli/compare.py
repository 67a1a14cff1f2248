"""Finds a form in which the samples of two sets are equal if they are the same sample."""

import io
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from keras_stream._util.trees import Array
from keras_stream.data.audio.clips import AudioOptions, decode, open_clip
from keras_stream.data.datasets import Dataset, StoredSample
from keras_stream.data.images.reader import ImageOptions, ImageReader, mode_for
from keras_stream.data.tfrecord.feature import Shape
from keras_stream.errors import DataError, warn

Convert = Callable[[Dataset, int, StoredSample], Sequence[bytes | Array]]
"""Gives the content of a sample, to be compared with that of others."""

Types = dict[str, tuple[str, Shape]]
_WHOLE_FILES = ("images", "audio", "bytes")


def as_stored(
    dataset: Dataset, index: int, sample: StoredSample, names: Sequence[str] = ()
) -> list[Any]:
    return [part for name in names or sample.x for part in sample.x[name]]


def _as_file(dataset: Dataset, index: int, sample: StoredSample) -> list[bytes]:
    return [dataset.read(index)]


def _as_audio(
    dataset: Dataset, index: int, sample: StoredSample, options: AudioOptions
) -> list[Array]:
    return [decode(open_clip(io.BytesIO(dataset.read(index))), options, None, lambda peak: None)]


def _as_pixels(
    dataset: Dataset, index: int, sample: StoredSample, options: ImageOptions
) -> list[Any]:
    files = as_stored(dataset, index, sample)
    try:
        return [ImageReader(options, []).decode(file, {}, str) for file in files]
    except DataError:  # It is a good image, but cannot be like those of the other set.
        return files


def _only_dtype(types: Types) -> str | None:
    return next(iter(types.values()))[0] if len(types) == 1 else None


def _holds(dataset: Dataset) -> str:
    types, rate = dataset.input_types.values(), dataset.sampling_rate
    parts = [it if it in _WHOLE_FILES else f"{it} {shape}" for it, shape in types]
    held = ", ".join(dict.fromkeys(parts)) + f" in {len(parts)} parts" * (len(parts) > 1)
    return f"{dataset.path!r} holds {held or 'nothing'}" + f" at {rate} Hz" * bool(rate)


def _may_be_equal(one: Types, other: Types) -> bool:
    return len(one) == len(other) and all(
        (dtype, len(shape)) == (other_dtype, len(other_shape))
        and all(a == b or None in (a, b) for a, b in zip(shape, other_shape, strict=True))
        for (dtype, shape), (other_dtype, other_shape) in zip(
            one.values(), other.values(), strict=True
        )
    )


def _converter(dataset: Dataset, target: Dataset) -> Convert | None:
    """How to turn a set's samples into those of `target`, as `pack` would."""

    def only_finds(what: str) -> None:
        warn(f"{_holds(target)}, so a sample of {dataset.path!r} is found only {what}.")

    own, wanted, is_files = dataset.input_types, target.input_types, dataset.kind != "shards"
    if _only_dtype(wanted) == "bytes" and (is_files or _only_dtype(own) == "images"):
        only_finds("if those are the bytes of its file")
        return _as_file if is_files else as_stored
    if is_files and wanted and wanted.keys() < own.keys():  # Some arrays of each npz file.
        fits = _may_be_equal({name: own[name] for name in wanted}, wanted)
        return partial(as_stored, names=list(wanted)) if fits else None
    if len(wanted) != 1:
        return None
    ((dtype, shape),) = wanted.values()
    if _only_dtype(own) == "audio" and dtype in ("float32", "int16") and len(shape) == 2:
        if target.sampling_rate is None:
            only_finds("if it was stored whole, at its own rate")
        options = AudioOptions(target.sampling_rate, mono=shape[1] == 1, dtype=dtype)
        return partial(_as_audio, options=options)
    if _only_dtype(own) == "images" and dtype in ("uint8", "uint16", "float32") and len(shape) == 3:
        only_finds("if it was decoded and resized with the default options, as by `pack --size`")
        size: Any = None if None in shape[:2] else shape[:2]
        return partial(_as_pixels, options=ImageOptions(size, mode_for(shape[2:]), dtype=dtype))
    return None


def converters(first: Dataset, second: Dataset) -> tuple[Convert, Convert] | None:
    """`None`, with a warning, where no sample of one could be recognised in the other."""
    rates = {first.sampling_rate, second.sampling_rate} - {None}
    if len(rates) < 2 and _may_be_equal(first.input_types, second.input_types):
        return as_stored, as_stored
    if convert := _converter(first, second):
        return convert, as_stored
    if convert := _converter(second, first):
        return as_stored, convert
    warn(
        f"{_holds(first)} and {_holds(second)}, so they cannot be compared for leaks. "
        "Check the data that they were made from."
    )
    return None
