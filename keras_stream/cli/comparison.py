"""Finds a form in which the samples of two sets are equal if they are the same sample."""

import contextlib
import dataclasses
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.dtypes import STRING
from keras_stream.cli.data import Data
from keras_stream.cli.file_data import FileData
from keras_stream.cli.shard_data import ShardData
from keras_stream.data.images.reader import mode_for
from keras_stream.data.tfrecord.feature import Shape
from keras_stream.data.tfrecord.source import RecordSource
from keras_stream.errors import DataError, warn
from keras_stream.loader.pipeline import Pipeline, readable
from keras_stream.packing.records import RATE_FEATURE
from keras_stream.source import Reading, Source

_TRIED = 16


@dataclasses.dataclass
class Likeness:
    """How a set is read to be like the other. By default, as it is for its own duplicates."""

    file_bytes: bool = False
    decoding: dict[str, Any] | None = None
    """The options of the image or audio decoder."""
    names: list[str] | None = None
    """The arrays of an npz file that count."""


class _Content(NamedTuple):
    """What the x of a set is: "images", "audio" or "bytes" as files, or else "values"."""

    kind: str
    arrays: dict[str, tuple[str, Shape]]
    rate: int | None = None

    def __str__(self) -> str:
        arrays = ", ".join(f"{dtype} {shape}" for dtype, shape in self.arrays.values())
        rate = f" at {self.rate} Hz" if self.rate else ""
        return f"{arrays} values{rate}" if self.kind == "values" else self.kind


def _first(source: Source) -> dict[str, Any]:
    indices = np.linspace(0, len(source) - 1, _TRIED).astype(int).tolist()
    with contextlib.suppress(DataError):  # Bad samples are reported when all are read.
        pipeline = Pipeline(source, skip=True)
        return dict(next(readable(pipeline, indices, lambda at: source.load(at, Reading()))))
    return {}


def _content(data: Data) -> _Content:
    if isinstance(data, FileData):
        if data.kind != "arrays":
            return _Content(data.kind, {})
        arrays = sorted(_first(data.source()).items())
        return _Content(
            "values", {n: (it.dtype.name, (None, *it.shape[1:])[: it.ndim]) for n, it in arrays}
        )
    features = {name: data.features[name] for name in sorted(data.x) if name in data.features}
    if features and all(it.encoding == "image" for it in features.values()):
        return _Content("images" if len(features) == 1 else f"{len(features)} images a record", {})
    if [(it.dtype, it.encoding) for it in features.values()] == [(STRING, None)]:
        return _Content("bytes", {})
    rate = None
    if RATE_FEATURE in data.features:
        found = _first(RecordSource(data.opened, data.selection([RATE_FEATURE]), {}))
        rate = (
            int(found[RATE_FEATURE].item()) if np.size(found.get(RATE_FEATURE, ())) == 1 else None
        )
    return _Content("values", {name: (it.dtype, it.shape) for name, it in features.items()}, rate)


def _may_be_equal(one: _Content, other: _Content) -> bool:
    if (one.kind, len(one.arrays)) != (other.kind, len(other.arrays)):
        return False
    return (one.rate == other.rate or None in (one.rate, other.rate)) and all(
        (dtype, len(shape)) == (other_dtype, len(other_shape))
        and all(a == b or None in (a, b) for a, b in zip(shape, other_shape, strict=True))
        for (dtype, shape), (other_dtype, other_shape) in zip(
            one.arrays.values(), other.arrays.values(), strict=True
        )
    )


def _adapted(data: Data, own: _Content, other: _Content, other_path: str) -> Likeness | None:
    """How to turn this set's samples into the other's, as `pack` would."""

    def only_finds(what: str) -> None:
        warn(f"{other_path!r} holds {other}, so a sample of {data.path!r} is found only {what}.")

    if other.kind == "bytes" and (isinstance(data, FileData) or own.kind == "images"):
        only_finds("if those are the bytes of its file")
        return Likeness(file_bytes=True)
    if not isinstance(data, ShardData) and other.arrays.keys() < own.arrays.keys():
        shared = own._replace(arrays={name: own.arrays[name] for name in other.arrays})
        return Likeness(names=list(other.arrays)) if _may_be_equal(shared, other) else None
    if len(other.arrays) != 1:
        return None
    ((dtype, shape),) = other.arrays.values()
    if own.kind == "audio" and dtype in ("float32", "int16") and len(shape) == 2:
        if other.rate is None:
            only_finds("if it was stored whole, at its own rate")
        mono = shape[1] == 1
        return Likeness(decoding={"sampling_rate": other.rate, "mono": mono, "dtype": dtype})
    if own.kind == "images" and dtype in ("uint8", "uint16", "float32") and len(shape) == 3:
        only_finds("if it was decoded and resized with the default options, as by `pack --size`")
        size = None if None in shape[:2] else shape[:2]
        return Likeness(
            decoding={"image_size": size, "color_mode": mode_for(shape[2:]), "dtype": dtype}
        )
    return None


def likenesses(first: Data, second: Data) -> tuple[Likeness, Likeness] | None:
    """`None`, with a warning, where no sample of one could be recognised in the other."""
    one, other = _content(first), _content(second)
    if _may_be_equal(one, other):
        return Likeness(), Likeness()
    if (found := _adapted(first, one, other, second.path)) is not None:
        return found, Likeness()
    if (found := _adapted(second, other, one, first.path)) is not None:
        return Likeness(), found
    warn(
        f"{first.path!r} holds {one} and {second.path!r} holds {other}, so they cannot be "
        "compared for leaks. Check the data that they were made from."
    )
    return None
