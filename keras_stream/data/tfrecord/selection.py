"""Which features a sequence reads, and with which decoders."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_stream._util.checks import as_names, check_kind, some_of
from keras_stream._util.dtypes import STRING, dtype_name
from keras_stream._util.trees import leaves
from keras_stream.data.images.formats import Decoded, ImageInfo, decode_file
from keras_stream.data.images.like import reader_like
from keras_stream.data.images.masks import MaskReader
from keras_stream.data.images.options import ImageOptions, mode_for
from keras_stream.data.images.reader import ImageReader
from keras_stream.data.tfrecord.decoder import PLAIN, FeatureDecoder, RenumberingDecoder
from keras_stream.data.tfrecord.feature import Feature, Packing
from keras_stream.data.tfrecord.shard_set import ShardSet
from keras_stream.data.tfrecord.stats import IMAGE_HEADERS
from keras_stream.errors import ArgumentError, DataError
from keras_stream.source import Sample


@dataclasses.dataclass
class Selection:
    """The arguments of `TFRecordSequence` that say what to read."""

    x: Any = None
    y: Any = None
    features: Any = None
    sample_weight: str | None = None
    default: Any = None
    cast: Mapping[str, Any] | None = None
    lengths: bool = False
    masks: Sequence[str] = ()
    pad_value: Any = None
    readers: Mapping[str, ImageReader | MaskReader] = dataclasses.field(default_factory=dict)
    """For some images, the reader of other shards to follow."""
    renumbering: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    """For some classes, the new number for each stored one."""

    def __post_init__(self) -> None:
        check_kind("cast", self.cast, Mapping | None, 'a dict such as {"depth": "float32"}')
        check_kind("masks", self.masks, Iterable, "a list of feature names")
        self.masks = [self.masks] if isinstance(self.masks, str) else list(map(str, self.masks))


def fixed_options(packing: Packing) -> dict[str, Any]:
    return {"interpolation": "nearest"} if packing.content == "mask" else {}


class _PackedFloatReader(ImageReader):
    """TFDS keeps the four bytes of each float in the channels of an RGBA PNG."""

    def __init__(self, options: ImageOptions, headers: Sequence[ImageInfo]) -> None:
        floats = [header._replace(dtype=np.dtype(np.float32)) for header in headers]
        super().__init__(options, floats)

    def job_for(self, data: bytes) -> bytes:
        return data

    def decode_upright(self, data: Any) -> Decoded:
        pixels = decode_file(data, self.options.max_pixels).pixels
        if pixels.shape[2] != 4 or pixels.dtype != np.uint8:
            raise DataError("it is no RGBA image, so it holds no floats.")
        return Decoded(pixels.view("<f4"))


def choose_names(found: list[str], selection: Selection, declared: Mapping[str, Feature]) -> Sample:
    x, y = as_names("x", selection.x), as_names("y", selection.y)
    weight = as_names("sample_weight", selection.sample_weight)
    if x is None:
        taken = leaves((y, weight))
        rest = [name for name in declared if name not in taken]
        x = {name: name for name in rest or found if name not in taken}
        if not x:
            raise ArgumentError(
                f"No feature is left for `x`: the records have only {some_of(found)}."
            )
    return x, y, weight


def plan_feature(
    opened: ShardSet,
    name: str,
    selection: Selection,
    declared: Mapping[str, Feature],
    image_options: dict[str, Any],
) -> tuple[FeatureDecoder, ImageReader | MaskReader | None]:
    catalog, default = opened.catalog, selection.default
    if isinstance(default, Mapping):
        default = default.get(name)
    elif default is not None and name in catalog.stats:
        # One default for all: only where something is missing, and as "" for text.
        stats = catalog.stats[name]
        if not stats.missing_at and stats.counts.keys() != {0, 1}:
            default = None
        elif stats.sizes and not isinstance(default, str | bytes) and "raw" not in stats.contents:
            default = ""
    feature = catalog.resolve(name, declared.get(name), default)
    cast = (selection.cast or {}).get(name)
    cast = None if cast is None else dtype_name(cast, f"cast[{name!r}]")
    if cast is not None and STRING in (cast, feature.dtype):
        raise ArgumentError(f"`cast` converts between number types; {name!r} is {feature.dtype}.")
    packing, stored = catalog.packings.get(name, PLAIN), catalog.stored.get(name)
    if stored and packing.content != "mask" and feature.dtype != stored.dtype:
        packing = packing._replace(content="")  # The user asks for it as it is stored.
    decoder = FeatureDecoder(name, feature, cast, packing=packing)
    if numbers := selection.renumbering.get(name):
        decoder = RenumberingDecoder(name, feature, cast, packing=packing, numbers=numbers)
    if feature.encoding == "image":
        found = catalog.stats[name].images if name in catalog.stats else []
        step = max(1, len(found) // IMAGE_HEADERS)
        headers = [
            ImageInfo(f, h, w, np.dtype(d), o) for f, h, w, d, o in found[::step][:IMAGE_HEADERS]
        ]
        if name in selection.readers:
            return decoder, reader_like(selection.readers[name], headers)
        usual: dict[str, Any] = {"color_mode": mode_for(feature.shape[-1:])}
        if name in declared or name in catalog.packings:
            usual["dtype"] = feature.dtype
        if name in catalog.packings:  # TFDS does not turn images, and its boxes rely on that.
            usual["exif_transpose"] = False
        options = ImageOptions(**{**usual, **image_options, **fixed_options(packing)})
        kind = _PackedFloatReader if packing.content == "floats" else ImageReader
        return decoder, (MaskReader if name in selection.masks else kind)(options, headers)
    return decoder, None
