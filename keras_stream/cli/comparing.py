"""Says how the samples of two sets can be recognised in each other, if they can."""

import contextlib
import dataclasses
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.dtypes import STRING
from keras_stream._util.trees import Shape, TreePath
from keras_stream.cli.summaries import Comparison, compared_dtype
from keras_stream.errors import warn
from keras_stream.media.image.options import mode_for
from keras_stream.parts import Part, Role, X
from keras_stream.preview.overviews import is_huge
from keras_stream.sources.detect.call import Call
from keras_stream.sources.detect.found import RATE_FEATURE, Found
from keras_stream.sources.detect.layouts import ARRAYS, IMAGES
from keras_stream.sources.detect.shards import FoundShards
from keras_stream.sources.detect.stored import encoded_files, first_raw_sample

_IMAGES, _AUDIO, _BYTES = "images", "audio", "bytes"


class _Input(NamedTuple):
    """What one input of a set is."""

    dtype: str
    """For whole files, what they hold."""
    shape: Shape = ()

    def may_equal(self, other: "_Input") -> bool:
        if compared_dtype(self.dtype) != compared_dtype(other.dtype):
            return False
        if len(self.shape) != len(other.shape):
            return False
        sizes = zip(self.shape, other.shape, strict=True)
        return all(one == another or None in (one, another) for one, another in sizes)

    def __str__(self) -> str:
        is_file = self.dtype in (_IMAGES, _AUDIO, _BYTES)
        return self.dtype if is_file else f"{self.dtype} {self.shape}"


@dataclasses.dataclass(frozen=True)
class Inputs:
    """What the x of a set holds, by its first good sample."""

    path: str
    types: dict[TreePath, _Input]
    """In the order of their names."""
    sampling_rate: int | None
    """The rate that is stored with decoded audio."""

    def __str__(self) -> str:
        held = ", ".join(dict.fromkeys(map(str, self.types.values()))) or "nothing"
        if len(self.types) > 1:
            held += f" in {len(self.types)} parts"
        if self.sampling_rate:
            held += f" at {self.sampling_rate} Hz"
        return f"{self.path!r} holds {held}"


def inputs_of(found: Found) -> Inputs:
    source = found.whole.source
    if is_huge(source, 0):
        x = source.open_scene(0).x
        shape = (*[None] * source.scene_axes, x.shape[-1])
        kind = _Input(_IMAGES) if found.kind == IMAGES.name else _Input(x.dtype.name, shape)
        return Inputs(found.path, {X: kind}, None)
    sample = first_raw_sample(source)
    paths = found.choice.inputs_among(sample)
    types = {path: _type_of(found, path, sample[path]) for path in paths}
    return Inputs(found.path, types, _stored_rate(found))


def _type_of(found: Found, path: TreePath, value: Any) -> _Input:
    source = found.whole.source
    part = source.parts.get(path, Part())
    if encoded_files(source, path, value) is not None:
        return _Input(_AUDIO if part.role is Role.AUDIO else _IMAGES)
    if isinstance(value, bytes):
        return _Input(_BYTES)
    array = np.asarray(value)
    # Only some array files have been looked at, and the first axis of any other may differ.
    varying = (0,) if found.kind == ARRAYS.name else part.varying
    varying = (0, 1, 2) if part.role is Role.VOLUME else varying
    shape = tuple(None if axis in varying else size for axis, size in enumerate(array.shape))
    return _Input(STRING if array.dtype.kind in "OSU" else array.dtype.name, shape)


def _stored_rate(found: Found) -> int | None:
    if not isinstance(found, FoundShards) or RATE_FEATURE not in found.features:
        return None
    call = Call.of("TFRecordSequence", found.path, x=RATE_FEATURE)
    with contextlib.closing(call.run(found.run_options).source) as source:
        rate = np.asarray(first_raw_sample(source).get((0,), ()))
    return int(rate.item()) if rate.size == 1 else None


def comparisons(first: Inputs, second: Inputs) -> tuple[Comparison, Comparison] | None:
    """What to compare of each set. It warns and gives `None` where nothing would be recognised."""
    if len({first.sampling_rate, second.sampling_rate} - {None}) < 2:
        if comparison := _as_stored_in(first, second):
            return comparison, Comparison()
        if comparison := _as_stored_in(second, first):
            return Comparison(), comparison
    warn(
        f"{first} and {second}, so they cannot be compared for leaks. Check the data that they "
        "were made from."
    )
    return None


def _as_stored_in(own: Inputs, target: Inputs) -> Comparison | None:
    """What makes a set's inputs into those of `target`, as `pack` would."""
    paths, names = list(own.types), None
    if target.types.keys() < own.types.keys():  # Only the large features of shards are their x.
        paths = list(target.types)
        names = {path[-1] for path in paths}
    if not paths or len(paths) != len(target.types):
        return None
    pairs = list(zip(map(own.types.__getitem__, paths), target.types.values(), strict=True))
    if all(held.may_equal(wanted) for held, wanted in pairs):
        return Comparison(names)
    if len(pairs) > 1:
        return None

    def warn_that_found_only(when: str) -> None:
        warn(f"{target}, so a sample of {own.path!r} is found only {when}.")

    ((held, (dtype, shape)),) = pairs
    decoding: dict[str, Any]
    if held.dtype == _IMAGES and dtype == _BYTES:
        warn_that_found_only("if those are the bytes of its file")
        return Comparison(names)
    if held.dtype == _IMAGES and dtype in ("uint8", "uint16", "float32") and len(shape) == 3:
        warn_that_found_only("if it was decoded and resized with the defaults, as by `pack --size`")
        size = None if None in shape[:2] else shape[:2]
        decoding = {"image_size": size, "color_mode": mode_for(shape[2:]), "dtype": dtype}
        return Comparison(names, decoding)
    if held.dtype == _AUDIO and dtype in ("float32", "int16") and len(shape) == 2:
        decoding = {"dtype": dtype}
        if shape[1] == 1:
            decoding["mono"] = True
        if target.sampling_rate is None:
            warn_that_found_only("if it was stored whole, at the usual rate of its set")
        else:
            decoding["sampling_rate"] = target.sampling_rate
        return Comparison(names, decoding)
    return None
