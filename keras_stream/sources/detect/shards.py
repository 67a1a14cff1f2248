"""The call for TFRecord shards, with a type for each feature and a guess at x and y."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from keras_stream._util.checks import some_of, suggestion
from keras_stream._util.dtypes import STRING
from keras_stream.errors import ArgumentError, DataError, UntypedBytesError
from keras_stream.formats.arrays.named import LABEL_NAME
from keras_stream.formats.tfrecord.feature import Feature
from keras_stream.formats.tfrecord.inference import FeatureCatalog
from keras_stream.formats.tfrecord.messages import BYTES, INT
from keras_stream.formats.tfrecord.shard_set import ShardSet
from keras_stream.sources.boxes.records import has_boxes
from keras_stream.sources.boxes.source import USUAL_SIZE
from keras_stream.sources.detect.call import Call, Expression, RunOptions
from keras_stream.sources.detect.found import (
    MASK_FEATURE,
    RATE_FEATURE,
    USUAL_IMAGE_SIZE,
    Choice,
    Found,
    Hints,
    Layout,
    Size,
    given,
    one_or_list,
)
from keras_stream.sources.detect.stored import decoding_for, run_with_any_clips
from keras_stream.workers.supervisor import index_in_parallel

_LARGE_VALUES, _LARGE_BYTES = 16, 64


@dataclasses.dataclass(frozen=True)
class FoundShards(Found):
    """A set of TFRecord shards."""

    shards: ShardSet
    features: Mapping[str, Feature]
    """The type of each feature that can be read."""


def detect_shards(path: str, hints: Hints, options: RunOptions) -> FoundShards:
    index = functools.partial(index_in_parallel, workers=options.workers)
    shards = ShardSet(
        path, index, tolerate_damage=options.tolerant, storage_options=options.storage_options
    )
    features = _Features(path, shards, hints)
    y = hints.y or [name for name in features.guess_y() if name not in hints.x]
    x = hints.x or features.guess_x(y)
    if not x:
        raise next(iter(features.faults.values()), DataError(f"{path!r} has no features for x."))

    everything = [*x, *y] if hints.x else list(features.types)
    call = features.call(everything, []).with_options(x=everything)  # A dict, even of one.
    whole = run_with_any_clips(call, options)

    size: Size | None
    are_boxes = has_boxes(shards) and hints == Hints()
    if are_boxes:
        chosen, size = Call.of("DetectionSequence", path, image_size=None), USUAL_SIZE
    else:
        decoding = decoding_for(whole, {*x, *y})
        chosen = features.call(x, y).with_options(**given(label_mode=hints.label_mode), **decoding)
        whole = whole.with_decoding(**decoding)
        size = USUAL_IMAGE_SIZE if features.vary_in_size([*x, *y]) else None
    return FoundShards(
        path,
        "shards",
        Layout.SHARDS,
        options,
        whole,
        shards,
        features.types,
        chosen=chosen,
        choice=Choice(x, y, is_y_guessed=hints.leave_labels_open and not are_boxes),
        usual_size=size,
        untyped=features.untyped,
        faults=features.faults,
        stored_classes={
            name: own for name, own in shards.class_names.items() if name in everything
        },
    )


class _Features:
    """The type of each feature, from the catalog of the shards and from the flags."""

    def __init__(self, path: str, shards: ShardSet, hints: Hints) -> None:
        self._path, self._catalog, self._class_names = path, shards.catalog, shards.class_names
        self._declared = {name: Feature(dtype, shape) for name, dtype, shape in hints.feature}
        self._defaults = {name: _typed(shards.catalog, name, text) for name, text in hints.default}
        self.types: dict[str, Feature] = {}
        self.untyped: list[str] = []
        self.faults: dict[str, DataError] = {}
        named = [*self._declared, *self._defaults, *hints.x, *hints.y]
        for name in dict.fromkeys([*self._catalog.names, *named]):
            self._resolve(name)
        self._masks = self._checked_masks(hints.mask) or self.images_among(self._packed_masks())

    def _resolve(self, name: str) -> None:
        declared, default = self._declared.get(name), self._defaults.get(name)
        try:
            self.types[name] = self._catalog.resolve(name, declared, default)
        except UntypedBytesError:
            stats = self._catalog.stats[name]
            shape: tuple[None, ...] = (None,) if stats.steps else ()
            if stats.counts.keys() != {1}:
                shape = (*shape, None)
            self._declared[name] = self.types[name] = Feature(STRING, shape)
            self.untyped.append(name)
        except DataError as error:
            if declared:
                raise
            self.faults[name] = error

    def _checked_masks(self, named: Sequence[str]) -> list[str]:
        images = self.images_among(list(self.types))
        for name in named:
            if name not in images:
                raise ArgumentError(
                    f"`--mask` must name an encoded image, and {name!r} is none."
                    f"{suggestion(name, images)} The images in {self._path!r}: {some_of(images)}."
                )
        return list(named)

    def _packed_masks(self) -> list[str]:
        """The mask, if these are what `pack` makes of a folder of images and masks."""
        are_pairs = self._catalog.by_our_writer and self.types.keys() == {"image", MASK_FEATURE}
        return [MASK_FEATURE] if are_pairs else []

    def images_among(self, names: Sequence[str]) -> list[str]:
        known = [name for name in names if name in self.types]
        return [name for name in known if self.types[name].encoding == "image"]

    def guess_y(self) -> list[str]:
        """The mask, else a feature with class names, else one that is named like a label."""
        if len(self.types) < 2:
            return []
        with_classes = [name for name in self._class_names if name in self.types]
        named = [name for name in self.types if LABEL_NAME.fullmatch(name)]
        return (self._masks or self._packed_masks() or with_classes or named)[:1]

    def guess_x(self, y: Sequence[str]) -> list[str]:
        """The images, else the large arrays, else all. That leaves out ids and file names."""
        rest = [name for name in self.types if name not in y]
        rest = [name for name in rest if name != RATE_FEATURE] or rest
        return self.images_among(rest) or list(filter(self._is_large, rest)) or rest

    def _is_large(self, name: str) -> bool:
        if (stats := self._catalog.stats.get(name)) is None:
            return False
        values = max(stats.counts, default=0) * max(stats.steps, default=1)
        size = 0 if self.types[name].encoding == "text" else max(stats.sizes, default=0)
        return name in self.untyped or values >= _LARGE_VALUES or size >= _LARGE_BYTES

    def vary_in_size(self, names: Sequence[str]) -> bool:
        """True if the images of one of these features have several sizes."""
        for name in self.images_among(names):
            headers = self._catalog.stats[name].images
            if len({(height, width) for _, height, width, *_ in headers}) > 1:
                return True
        return False

    def call(self, x: Sequence[str], y: Sequence[str]) -> Call:
        """The call that reads these features."""
        used = {*x, *y}
        declared = {name: _spelled(own) for name, own in self._declared.items() if name in used}
        keywords = given(
            x=one_or_list(x),
            y=one_or_list(y),
            features=declared,
            default={name: value for name, value in self._defaults.items() if name in used},
            masks=[name for name in self._masks if name in used],
        )
        return Call.of("TFRecordSequence", self._path, **keywords)


def _spelled(feature: Feature) -> Expression:
    return Expression(feature, f"ks.Feature({feature.dtype!r}, {feature.shape!r})")


def _typed(catalog: FeatureCatalog, name: str, text: str) -> str | int | float:
    """The text of `--default`, as the kind of value that the feature holds."""
    stats = catalog.stats.get(name)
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
