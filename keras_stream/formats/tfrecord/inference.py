"""Settles each feature's type from what is stored, what was declared and what the bytes prove."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from keras_stream._util.checks import counted, some_of, suggestion
from keras_stream._util.dtypes import COMMON, STRING, as_dtype, is_float
from keras_stream._util.trees import Shape
from keras_stream.columns.defaults import is_empty_list
from keras_stream.errors import ArgumentError, DataError, Fix, UntypedBytesError, warn
from keras_stream.formats.tfrecord.feature import SHAPE_SUFFIX, Feature, Packing, known_size
from keras_stream.formats.tfrecord.messages import BYTES, FLOAT, INT, KIND_NAMES
from keras_stream.formats.tfrecord.stats import IMAGE_HEADERS, FeatureStats, Place

_RATIOS = {2: "twice", 4: "four times", 8: "eight times", 0.5: "half", 0.25: "a quarter of"}


def at(place: Place) -> str:
    return f"{place[0]!r}, record {place[1]}"


def common_shape(shapes: Iterable[Shape]) -> Shape:
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))


def _size(seen: Mapping[int, Place]) -> int | None:
    return next(iter(seen)) if len(seen) == 1 else None


def fitting_dtypes(size: int, values: int | None = None) -> list[str]:
    """The types of which `size` bytes are a whole number, or exactly `values`."""
    widths = {name: as_dtype(name).itemsize for name in COMMON}
    if values is None:
        return [name for name, width in widths.items() if not size % width]
    fitting = (name for name, width in widths.items() if size == values * width)
    return sorted(fitting, key=lambda name: "int" in name)


def explain_byte_count(size: int, feature: Feature) -> str | None:
    """Say why `size` raw bytes cannot be this feature, or return `None` if they can."""
    values = known_size(feature.shape)
    needed = values * as_dtype(feature.dtype).itemsize
    declared = f"{feature.dtype} {feature.shape}"
    if None in feature.shape:
        fits = not size % needed if needed else not size
        if fits:
            return None
        return f"{size:,} bytes is no multiple of the {needed:,} that {declared} needs"
    if size == needed:
        return None
    ratio = _RATIOS.get(size / needed) if needed else None
    text = f"{size:,} bytes is {ratio or 'not'} what {declared} needs ({needed:,} bytes)"
    if not (fits_instead := fitting_dtypes(size, values)):
        return f"{text}, and no dtype fits that shape"
    first, *others = fits_instead
    return f"{text}; {first} fits" + (f" (so would {' or '.join(others)})" if others else "")


@dataclasses.dataclass
class FeatureCatalog:
    """All that is known about the features of a set of shards."""

    stats: dict[str, FeatureStats]
    records: int
    stored: dict[str, Feature]
    stored_in: str = ""
    packings: Mapping[str, Packing] = dataclasses.field(default_factory=dict)
    by_our_writer: bool = False
    tolerant: bool = False
    """Whether records that do not fit will be skipped, so that some may."""

    @property
    def names(self) -> list[str]:
        parts = {name + SHAPE_SUFFIX for name in self.stored}
        for name, packing in self.packings.items():
            if self.stored[name].encoding == "raw":
                parts |= {packing.values, packing.shape}
        typed = (name for name, stats in self.stats.items() if stats.kinds)
        found = sorted(name for name in typed if name not in parts)
        known = set(found)
        stored = (name for name in self.stored if name in known or self._may_be_absent(name))
        return list(dict.fromkeys([*stored, *found]))

    def _may_be_absent(self, name: str) -> bool:
        """For a feature of TFDS, which writes nothing for some empty values."""
        stored = self.stored[name] if name in self.packings else None
        return stored is not None and (stored.default is not None or _may_be_empty(stored))

    def resolve(
        self,
        name: str,
        declared: Feature | None = None,
        default: Any = None,
        is_one_label: bool = False,
    ) -> Feature:
        """Return the feature with its encoding made explicit, or raise what is wrong.

        An empty list as `default` says that a record without the feature has an empty list.
        With `is_one_label`, an empty list among single values is a gap.
        """
        stats, is_list = self.stats.get(name), is_empty_list(default)
        if is_list:
            default = None
        if stats is None or not stats.kinds:
            return self._without_values(name, declared, default, is_list)
        if len(stats.kinds) > 1:
            kinds = [f"a {KIND_NAMES[kind]} in {at(place)}" for kind, place in stats.kinds.items()]
            raise DataError(
                f"Feature {name!r} is {' but '.join(kinds)}. Read these files apart, or leave it "
                f"out."
            )
        if declared is not None:
            feature = self._check(name, declared, stats)
        elif name in self.packings:
            feature = self._with_default(name, default, missing=bool(stats.missing_at))
        elif name in self.stored:
            feature = self._as_stored(name, stats)
        elif is_one_label and not (is_list or stats.steps) and stats.counts.keys() == {0, 1}:
            if default is None:
                self._refuse_empty(name, stats)
            feature = self._infer(name, stats, ignore_empty=True)
        else:
            feature = self._infer(name, stats, ignore_empty=default is not None)
            if stats.missing_at and default is None and (is_list or _is_list_of_items(feature)):
                feature = _as_list(feature, stats)
        if default is not None and feature.default is None and feature.encoding != "image":
            feature = dataclasses.replace(feature, default=default)
        if stats.missing_at and feature.default is None and not _may_be_empty(feature):
            self._refuse_missing(name, feature, stats)
        return feature

    def _without_values(
        self, name: str, declared: Feature | None, default: Any, is_list: bool
    ) -> Feature:
        """A feature that no record has a value of."""
        is_named = name in self.stats
        if self._may_be_absent(name):
            return declared or self._with_default(name, default, missing=True)
        if declared is not None and declared.default is None and default is not None:
            declared = dataclasses.replace(declared, default=default)
        if declared is not None and is_named:
            return declared
        if declared is not None and (declared.default is not None or None in declared.shape[:1]):
            warn(
                f"No record has the feature {name!r}, so it is always its default or "
                f"empty.{suggestion(name, self.names)}"
            )
            return declared
        if not is_named:
            raise ArgumentError(
                f"The records have no feature {name!r}.{suggestion(name, self.names)} "
                f"They have: {some_of(self.names, limit=100)}."
            )
        if default is None:
            return Feature("float32", (None,) if is_list else (0,))
        dtype = np.asarray(default).dtype
        return Feature(STRING if dtype.kind in "SU" else dtype, np.shape(default), default=default)

    def _refuse_missing(self, name: str, feature: Feature, stats: FeatureStats) -> None:
        if self.tolerant:
            return
        assert stats.missing_at is not None
        fixes = [Fix("x", purpose="to read only other features")]
        if feature.encoding != "image":
            purpose = "to fill it in (with `[]` if it is a list that was left out when empty)"
            fixes.append(Fix("default", f"{{{name!r}: ...}}", purpose, name))
        raise DataError(
            f"Feature {name!r} is missing in {self.records - stats.present:,} of "
            f"{counted(self.records, 'record')}, first in {at(stats.missing_at)}.",
            *fixes,
            Fix("on_error", '"skip"', "to drop those records"),
        )

    def _refuse_empty(self, name: str, stats: FeatureStats) -> None:
        if self.tolerant:
            return
        raise DataError(
            f"Feature {name!r} is one label in some records, but is empty in "
            f"{at(stats.counts[0])}.",
            Fix("default", f"{{{name!r}: ...}}", "to fill it in (with `[]` if it is a list)", name),
            Fix("on_error", '"skip"', "to drop those records"),
        )

    def _with_default(self, name: str, default: Any, missing: bool) -> Feature:
        """A feature of TFDS, whose own stand-in for a number would spoil any model."""
        feature = self.stored[name]
        if feature.default is not None and default is not None:
            return dataclasses.replace(feature, default=default)
        if not missing or feature.default in (None, b""):
            return feature
        if self.tolerant:
            return dataclasses.replace(feature, default=None)
        raise DataError(
            f"Some records lack the optional feature {name!r}, for which TFDS gives "
            f"{feature.default!r}.",
            Fix("default", f"{{{name!r}: ...}}", "to choose a value", name),
            Fix("x", purpose="to read only other features"),
            Fix("on_error", '"skip"', "to drop those records"),
        )

    def _as_stored(self, name: str, stats: FeatureStats) -> Feature:
        feature = self.stored[name]
        if not self.by_our_writer or not feature.shape or feature.encoding == "image":
            return feature
        # The writer knew only the first sample's shape; the scan saw them all.
        first, *rest = feature.shape
        if (other := self.stats.get(name + SHAPE_SUFFIX)) and other.shape:
            first, *rest = common_shape([feature.shape, tuple(other.shape)])
        amounts = stats.sizes if feature.encoding == "raw" else stats.counts
        first = first if len(amounts) == 1 else None
        return dataclasses.replace(feature, shape=(first, *rest))

    def _infer(self, name: str, stats: FeatureStats, ignore_empty: bool) -> Feature:
        counts = {
            count: place for count, place in stats.counts.items() if count or not ignore_empty
        }
        shape: Shape = () if counts.keys() == {1} else (_size(counts),)
        shape = (_size(stats.steps), *shape) if stats.steps else shape
        if BYTES not in stats.kinds:
            return Feature("int64" if INT in stats.kinds else "float32", shape)
        contents = sorted(stats.contents) or ["text"]
        # A few values may start like an image by chance; among many images, others are bad samples.
        if len(contents) > 1 and 2 * len(stats.images) < min(stats.present, IMAGE_HEADERS):
            contents = ["raw" if content == "image" else content for content in contents]
        if contents == ["text"]:
            return Feature(STRING, shape, "text")
        if "image" in contents and len(shape) <= 1:
            return Feature("uint8", (*shape, None, None, None), "image")
        if len(contents) == 1 and contents[0].startswith("tensor"):
            return Feature(contents[0].split()[1], (*shape, *(stats.shape or ())), "tensor")
        if all(content.startswith("tensor") for content in contents):
            found = " and ".join(
                f"{content} in {at(stats.contents[content])}" for content in contents
            )
            raise DataError(f"Feature {name!r} holds tensors of different type or rank: {found}.")
        if stats.is_audio:
            return Feature(STRING, shape)
        raise self._untyped(name, stats, shape)

    def candidates(self, name: str) -> dict[str, Shape]:
        """The dtypes that untyped bytes could be, each with the shape that it would have."""
        stats = self.stats[name]
        size = _size(stats.sizes)
        sibling = self.stats.get(name.removesuffix("/encoded").removesuffix("_raw") + "/shape")
        if size and sibling and sibling.shape and None not in sibling.shape:
            shape = tuple(sibling.shape)
            if fitting := fitting_dtypes(size, known_size(shape)):
                return dict.fromkeys(fitting, shape)
        return {
            dtype: (size and size // as_dtype(dtype).itemsize,)
            for dtype in fitting_dtypes(stats.size_divisor)
        }

    def _untyped(self, name: str, stats: FeatureStats, outer: Shape) -> UntypedBytesError:
        low, high = min(stats.sizes), max(stats.sizes)
        size = f"{low:,}" if low == high else f"{low:,} to {high:,}"
        fitting = (f"{dtype} {(*outer, *shape)}" for dtype, shape in self.candidates(name).items())
        place = stats.contents.get("raw") or stats.sizes[high]
        return UntypedBytesError(
            f"Feature {name!r} holds {size} bytes of unknown dtype (see {at(place)}), which is "
            f"never guessed. These fit: {', '.join(fitting)}.",
            Fix(
                "features",
                f"{{{name!r}: ks.Feature(dtype, shape)}}",
                'to say which; the dtype "string" keeps the bytes',
                name,
            ),
        )

    def _check(self, name: str, declared: Feature, stats: FeatureStats) -> Feature:
        ((kind, place),) = stats.kinds.items()

        def refuse(problem: str, where: str = at(place)) -> DataError:
            return DataError(
                f"Feature {name!r} in {where} does not match its declaration as {declared.dtype} "
                f"{declared.shape}: {problem}. `Feature` describes what is stored.",
                Fix("cast", purpose="to convert it"),
            )

        stored = self._as_stored(name, stats) if name in self.stored else None
        as_bytes = declared.dtype == STRING and declared.encoding is None and kind == BYTES
        as_list = declared.encoding is None and (kind, declared.dtype) in (
            (INT, "int64"),
            (FLOAT, "float32"),
        )
        if stored is not None and not as_bytes:
            if problem := _contradiction(declared, stored, as_list, stats):
                raise refuse(problem, repr(self.stored_in))
            if declared.encoding is None:
                declared = dataclasses.replace(declared, encoding=stored.encoding)
        if kind != BYTES:
            dtype = as_dtype(declared.dtype)
            if declared.encoding or dtype.hasobject or is_float(dtype) != (kind == FLOAT):
                raise refuse(f"it is stored as a {KIND_NAMES[kind]}")
        elif declared.encoding is None and declared.dtype != STRING:
            declared = dataclasses.replace(declared, encoding="raw")
        if declared.encoding == "image":
            return dataclasses.replace(declared, shape=declared.shape or (None, None, None))
        is_plain = self.packings.get(name, Packing()).is_plain
        if is_plain and name + SHAPE_SUFFIX not in self.stats:
            misfits = list(_misfits(declared, stats, proven=stored is not None))
            amounts = stats.sizes if declared.encoding == "raw" else stats.counts
            if misfits and not (self.tolerant and len(misfits) < len(amounts)):
                raise refuse(misfits[0][0], at(misfits[0][1]))
        return declared


def _is_list_of_items(feature: Feature) -> bool:
    """True for several ids, words or images. Several floats are more likely one measurement."""
    rank = len(feature.shape) - (3 if feature.encoding == "image" else 0)
    return rank > 0 and feature.encoding != "tensor" and feature.dtype != "float32"


def _as_list(feature: Feature, stats: FeatureStats) -> Feature:
    """The feature with a first axis that varies."""
    has_list_axis = stats.steps or stats.counts.keys() != {1}
    inner = feature.shape[1:] if has_list_axis else feature.shape
    return dataclasses.replace(feature, shape=(None, *inner))


def _may_be_empty(feature: Feature) -> bool:
    return feature.shape[:1] == (None,) and (feature.encoding != "image" or len(feature.shape) > 3)


def _contradiction(declared: Feature, stored: Feature, as_list: bool, stats: FeatureStats) -> str:
    stored_as = f"the schema says {stored.dtype} {stored.shape}"
    if declared.encoding not in (None, stored.encoding) and stored.dtype != STRING:
        return f"{stored_as} with encoding={stored.encoding!r}"
    if stored.encoding == "image":
        return ""
    if declared.dtype != stored.dtype and not as_list and stored.dtype != STRING:
        count = explain_byte_count(max(stats.sizes), declared) if stored.encoding == "raw" else None
        return f"{stored_as}; {count}" if count else stored_as
    if len(declared.shape) == len(stored.shape):
        for axis, (size, found) in enumerate(zip(declared.shape, stored.shape, strict=True)):
            # The first axis is checked by byte count; a count cannot tell (2, 3) from (3, 2).
            if size not in (None, found) and (axis or found is not None):
                return stored_as
    return ""


def _misfits(feature: Feature, stats: FeatureStats, proven: bool) -> Iterable[tuple[str, Place]]:
    """What the scan saw that cannot be this feature."""
    shape = feature.shape
    if stats.steps:
        for steps, place in stats.steps.items():
            if not shape or shape[0] not in (None, steps):
                yield f"it is a feature list of {steps} steps, which is the first axis", place
        shape = shape[1:]
    if feature.encoding == "tensor":
        for content, place in stats.contents.items():
            if content.split()[:2] != ["tensor", feature.dtype]:
                yield f"it holds {' '.join(content.split()[:2])} bytes", place
    elif feature.encoding == "raw":
        encoded = [content for content in stats.contents if content not in ("raw", "text")]
        if not proven and encoded and len(encoded) == len(stats.contents):
            encoding = encoded[0].split()[0]
            yield (
                f'it holds an encoded {encoding}; pass encoding="{encoding}"',
                stats.contents[encoded[0]],
            )
        item = Feature(feature.dtype, shape[1:] if max(stats.counts) > 1 else shape)
        for size, place in stats.sizes.items():
            if problem := explain_byte_count(size, item):
                yield problem, place
    else:
        needed = known_size(shape)
        for count, place in stats.counts.items():
            fits = (count % needed if needed else count) == 0 if None in shape else count == needed
            if not fits and (count or feature.default is None):
                yield (
                    f"it has {counted(count, 'value')} there; use None for an axis that varies",
                    place,
                )
