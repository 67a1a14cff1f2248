"""What a set of shards holds. The flags and some guesses say what to read."""

import contextlib
import functools
import io
from typing import Any

import numpy as np

from keras_stream._util.checks import some_of, suggestion
from keras_stream._util.dtypes import STRING
from keras_stream._util.trees import Shape, exact_array
from keras_stream.data.boxes.records import has_boxes
from keras_stream.data.boxes.source import BoxOptions, of_records
from keras_stream.data.datasets.base import (
    LABEL_NAME,
    MASK_FEATURE,
    RATE_FEATURE,
    USUAL_IMAGE_SIZE,
    Dataset,
    Size,
    StoredSample,
    mostly_bands,
    one_or_list,
    sized,
    some_samples,
    spell_call,
    tally,
)
from keras_stream.data.images.formats import describe
from keras_stream.data.tfrecord.feature import Feature
from keras_stream.data.tfrecord.messages import BYTES, INT, KIND_NAMES
from keras_stream.data.tfrecord.selection import Selection
from keras_stream.data.tfrecord.shard_set import ShardSet
from keras_stream.data.tfrecord.source import RecordSource
from keras_stream.errors import ArgumentError, DataError, UntypedBytesError
from keras_stream.source import ParallelMap, Reading, Source

_LARGE_VALUES, _LARGE_BYTES = 16, 64


class ShardDataset(Dataset):
    """Shards, with a type for each feature and a guess at which are x and y."""

    kind = layout = "shards"

    def __init__(self, path: str, run: ParallelMap, tolerant: bool, **flags: list[Any]) -> None:
        names = ("x", "y", "mask", "feature", "default")
        x, y, masks, features, defaults = (flags.get(name, []) for name in names)
        self.path, self._opened = path, ShardSet(path, run, tolerate_damage=tolerant)
        self._has_boxes = has_boxes(self._opened) and not any(flags.values())
        self._catalog = self._opened.catalog
        self._declared = {name: Feature(dtype, shape) for name, dtype, shape in features}
        self._defaults = {name: self._as_stored(name, text) for name, text in defaults}
        self._features: dict[str, Feature] = {}
        self.untyped: list[str] = []
        self.faults: dict[str, DataError] = {}
        for name in dict.fromkeys([*self._catalog.names, *self._declared, *self._defaults, *x, *y]):
            self._resolve(name)
        self._masks = self._find_masks(masks)
        self._y = y or [name for name in self._guess_y() if name not in x]
        self._x = x or self._guess_x()
        self._whole = [*self._x, *self._y] if x else list(self._features)  # --x narrows it.
        self.class_names = {n: it for n, it in self._opened.class_names.items() if n in self._whole}

    def _as_stored(self, name: str, text: str) -> Any:
        stats = self._catalog.stats.get(name)
        if stats is None or BYTES in stats.kinds:
            return text
        kind = int if INT in stats.kinds else float
        try:
            return kind(text)
        except ValueError:
            raise ArgumentError(
                f"Feature {name!r} holds {kind.__name__} values, so `--default` needs one. "
                f"Received: {text!r}."
            ) from None

    def _resolve(self, name: str) -> None:
        declared, default = self._declared.get(name), self._defaults.get(name)
        try:
            self._features[name] = self._catalog.resolve(name, declared, default)
        except UntypedBytesError:
            stats = self._catalog.stats[name]
            shape = (None,) * bool(stats.steps) + (None,) * (stats.counts.keys() != {1})
            self._declared[name] = self._features[name] = Feature(STRING, shape)
            self.untyped.append(name)
        except DataError as error:
            if declared:
                raise
            self.faults[name] = error

    def _find_masks(self, named: list[str]) -> list[str]:
        images = self._images(list(self._features))
        for name in named:
            if name not in images:
                raise ArgumentError(
                    f"`--mask` must name an encoded image, and {name!r} is none."
                    f"{suggestion(name, images)} The images in {self.path!r}: {some_of(images)}."
                )
        return named or self._images(self._packed_masks())

    def _packed_masks(self) -> list[str]:
        """The mask, if these are what `pack` makes of a folder of images and masks."""
        pairs = self._catalog.by_our_writer and self._features.keys() == {"image", MASK_FEATURE}
        return [MASK_FEATURE] if pairs else []

    def _guess_y(self) -> list[str]:
        named = [name for name in self._features if LABEL_NAME.fullmatch(name)]
        labelled = [name for name in self._opened.class_names if name in self._features]
        found = self._masks or self._packed_masks() or labelled or named
        return found[:1] if len(self._features) > 1 else []

    def _guess_x(self) -> list[str]:
        """Ids and file names are left out where there is anything larger."""
        rest = [name for name in self._features if name not in self._y]
        rest = [name for name in rest if name != RATE_FEATURE] or rest
        return self._images(rest) or list(filter(self._is_large, rest)) or rest

    def _is_large(self, name: str) -> bool:
        if (stats := self._catalog.stats.get(name)) is None:
            return False
        values = max(stats.counts, default=0) * max(stats.steps, default=1)
        size = 0 if self._features[name].encoding == "text" else max(stats.sizes, default=0)
        return name in self.untyped or values >= _LARGE_VALUES or size >= _LARGE_BYTES

    def _images(self, names: list[str]) -> list[str]:
        return [n for n in names if n in self._features and self._features[n].encoding == "image"]

    @functools.cached_property
    def needed(self) -> dict[str, Any]:
        for name in self._images(self._x):
            if {info[0] for info in self._catalog.stats[name].images} == {"TIFF"}:
                with contextlib.suppress(DataError):
                    if mostly_bands(self._files(0)[name]):
                        return {"color_mode": None}
        return {}

    def __len__(self) -> int:
        return len(self._opened.shards)

    def _selection(self, x: list[str], y: list[str]) -> dict[str, Any]:
        """The arguments of `TFRecordSequence` that read these features."""
        used = [*x, *y]
        return {
            "x": one_or_list(x),
            "y": one_or_list(y),
            "features": {name: it for name, it in self._declared.items() if name in used},
            "default": {name: it for name, it in self._defaults.items() if name in used},
            "masks": [name for name in self._masks if name in used],
        }

    def source(self, size: Size = None, whole: bool = False) -> Source:
        if self._has_boxes and not whole:
            return of_records(self._opened, BoxOptions(tolerant=True), sized(size))
        return self._source(size, whole)

    def _source(self, size: Size, whole: bool) -> RecordSource:
        if whole:
            selection = self._selection(self._whole, [])
            selection["x"] = self._whole or None  # A dict of features, even of one.
        elif self._x:
            selection = self._selection(self._x, self._y)
        else:
            raise next(iter(self.faults.values()), DataError(f"{self.path!r} has no features."))
        # Images that stay encoded are decoded only as a test, which any number of bands passes.
        any_bands = whole and not size and self._images(self._whole)
        options = {"color_mode": None} if any_bands else self.needed | sized(size)
        return RecordSource(self._opened, Selection(**selection), options)

    def python(self, size: Size = None, **options: Any) -> str | None:
        if self._has_boxes:
            return spell_call("DetectionSequence", self.path, **sized(size), **options)
        keywords = {key: it for key, it in self._selection(self._x, self._y).items() if it}
        for name, feature in keywords.get("features", {}).items():
            keywords["features"][name] = spell_call("Feature", feature.dtype, feature.shape)
        if self._opened.shards.problems or any(map(self._is_lacking, [*self._x, *self._y])):
            options = {"on_error": "skip", **options}
        keywords |= {**sized(self.image_size(size)), **self.needed, **options}
        return spell_call("TFRecordSequence", self.path, **keywords) if self._x else None

    def _is_lacking(self, name: str) -> bool:
        """Whether some records have no value for it, and nothing stands in."""
        stats, feature = self._catalog.stats.get(name), self._features.get(name)
        if not (stats and stats.missing_at and feature):
            return False
        filled = name in self._defaults or feature.shape[:1] == (None,)
        return feature.encoding == "image" or not filled

    def image_size(self, asked: Size = None) -> Size:
        stats = [self._catalog.stats[name] for name in self._images([*self._x, *self._y])]
        varies = any(len({tuple(info[1:3]) for info in it.images}) > 1 for it in stats)
        return asked if asked and stats else USUAL_IMAGE_SIZE if varies else None

    def key(self, index: int) -> str:
        return self._opened.shards.key(index)

    def close(self) -> None:
        self._opened.shards.close()

    def read(self, index: int) -> bytes:
        return bytes(self._opened.shards.read(np.array([index]))[0])

    @functools.cached_property
    def _records(self) -> RecordSource:
        return self._source(None, whole=True)

    def _files(self, index: int) -> dict[str, list[bytes]]:
        if not (names := self._images(self._whole)):
            return {}
        example, files = self._records.example(index), {}
        for name in names:
            values = example.steps.get(name) or [example.features.get(name, (0, []))]
            files[name] = [bytes(part) for _, parts in values for part in parts]
        return files

    def image_files(self, index: int) -> dict[str, Any]:
        return {
            name: np.array(files, object) if len(self._features[name].shape) == 4 else files[0]
            for name, files in self._files(index).items()
        }

    def stored(self, index: int) -> StoredSample:
        values, files = self._records.load(index, Reading()), self._files(index)
        arrays = {name: exact_array(value) for name, value in values.items()}
        x: dict[str, Any] = {name: files.get(name, [arrays[name]]) for name in sorted(self._x)}
        form = ", ".join(describe(io.BytesIO(it[0])).dtype.name for it in files.values() if it)
        return StoredSample(x, {name: values[name] for name in self._y}, arrays.values(), form)

    @property
    def input_types(self) -> dict[str, tuple[str, Shape]]:
        inputs = {name: self._features[name] for name in sorted(self._x) if name in self._features}
        if [(it.dtype, it.encoding) for it in inputs.values()] == [(STRING, None)]:
            return dict.fromkeys(inputs, ("bytes", ()))
        types = {name: (it.dtype, it.shape) for name, it in inputs.items()}
        return types | dict.fromkeys(self._images(list(inputs)), ("images", ()))

    @functools.cached_property
    def sampling_rate(self) -> int | None:
        if RATE_FEATURE not in self._features:
            return None
        rates = RecordSource(self._opened, Selection(**self._selection([RATE_FEATURE], [])), {})
        rate = next(filter(None, some_samples(rates)), {}).get(RATE_FEATURE, np.empty(0))
        return int(rate.item()) if rate.size == 1 else None

    def describe(self) -> dict[str, Any]:
        shards = self._opened.shards
        return {
            "shards": len(shards.paths),
            "compression": tally(kind or "none" for kind in shards.compressions),
            "samples": self._catalog.records,
            "damaged": len(shards.problems),
            "bytes": shards.total_bytes,
            "types_stored_in": self._catalog.stored_in or None,
            "features": {name: self._describe_feature(name) for name in self._catalog.names},
        }

    def _describe_feature(self, name: str) -> dict[str, Any]:
        stats, untyped = self._catalog.stats[name], name in self.untyped
        feature = None if untyped else self._features.get(name)
        images = tally(f"{info[0]} {info[1]}x{info[2]} {info[3]}" for info in stats.images)
        return {
            "kind": " and ".join(KIND_NAMES[kind] for kind in stats.kinds),
            "dtype": feature and feature.dtype,
            "shape": feature and feature.shape,
            "encoding": feature and feature.encoding,
            "missing": self._catalog.records - stats.present if stats.missing_at else 0,
            "bytes": [min(stats.sizes), max(stats.sizes)] if stats.sizes else None,
            "candidates": self._catalog.candidates(name) if untyped else None,
            "images": images if self._images([name]) else None,
            "class_names": self._opened.class_names.get(name),
            "problem": self.faults.get(name),
        }
