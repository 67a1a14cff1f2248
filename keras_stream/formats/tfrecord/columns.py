"""The features of some shards, as columns with a form."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.dtypes import STRING
from keras_stream.columns.dates.parts import PART_DTYPE, split_part
from keras_stream.columns.dates.patterns import DateFormat, format_for
from keras_stream.columns.defaults import as_cell, default_cell, is_empty_list, needs_floats
from keras_stream.columns.listed.table import Name
from keras_stream.columns.rows import Columns, Declared, StoredImages
from keras_stream.columns.tables.cells import (
    AUDIO,
    BYTES,
    IMAGE,
    NUMBERS,
    TEXT,
    ColumnRequest,
    ColumnRequests,
    ColumnType,
)
from keras_stream.errors import ArgumentError, DataError, Fix
from keras_stream.formats.tfrecord.dates import NO_NUMBER, DatePart, settle_format
from keras_stream.formats.tfrecord.decoder import PLAIN, FeatureDecoder, list_kind
from keras_stream.formats.tfrecord.feature import Feature, Packing, as_features
from keras_stream.formats.tfrecord.messages import INT
from keras_stream.formats.tfrecord.shard_set import ShardSet
from keras_stream.formats.tfrecord.stats import IMAGE_HEADERS
from keras_stream.formats.tfrecord.store import RecordColumn, RecordStore
from keras_stream.media.image.decoding import DecodedImage, ImageInfo, decode_file
from keras_stream.media.image.options import ImageOptions, mode_for
from keras_stream.media.image.reader import ImageReader
from keras_stream.parts import NO_CLASS, Role
from keras_stream.source import ParallelMap


def _one_by_one(function: Callable[[Any], Any], items: Sequence[Any], sizes: Any) -> list[Any]:
    return list(map(function, items))


class RecordColumns(Columns):
    """Shards whose features are typed by what they store and by the user's `features`.

    Args:
        run: Makes the passes that find text classes and categories.
        like: The features of other shards, which these are to be read as.
    """

    is_columnar = False

    def __init__(
        self,
        opened: ShardSet,
        features: Any = None,
        run: ParallelMap = _one_by_one,
        like: Mapping[str, Feature] | None = None,
        date_format: DateFormat = None,
    ) -> None:
        self._date_format = date_format
        self.opened, self._catalog, self._run = opened, opened.catalog, run
        paths = opened.shards.paths
        self.name = repr(paths[0]) if len(paths) == 1 else f"{paths[0]!r} and the other shards"
        self._declared, self._like = as_features(features or {}), like or {}
        self._resolved: dict[str, tuple[Feature, Any]] = {}
        """Each feature that `forms` has typed, with its default."""

    def inputs_beside(self, taken: Sequence[Name]) -> list[Name]:
        names, used = self._catalog.names, set(taken)
        for known in (self._declared, names):
            if inputs := [name for name in known if name not in used]:
                return list(inputs)
        raise ArgumentError(f"No feature is left for `x`: the records have only {some_of(names)}.")

    def has_values(self, columns: Sequence[Name]) -> bool:
        present = set(self._catalog.names)
        names = (self._dates_of(str(name)) or str(name) for name in columns)
        return any(name in present and not self._is_unlabelled(name) for name in names)

    def _is_unlabelled(self, name: str) -> bool:
        """True where every record has the class -1, as in the test sets of TFDS."""
        stats = self._catalog.stats.get(name)
        return name in self.opened.class_names and bool(stats and stats.bounds == [NO_CLASS] * 2)

    # Types.

    def forms(self, hints: ColumnRequests, for_all: Mapping[Name, Any]) -> dict[Name, ColumnType]:
        forms = {}
        for column, hint in hints.items():
            name, default = str(column), hint.default
            if dates := self._dates_of(name):
                kind = ColumnType(TEXT) if hint.cast == STRING else ColumnType(NUMBERS, PART_DTYPE)
                forms[column] = kind._replace(date=self._settled_format(dates))
                continue
            if default is None:
                default = self._where_needed(name, for_all.get(column))
            elif is_empty_list(default) and hint.cast == STRING and self._is_one_text(name):
                default = ""  # The text may hold several tags.
            feature, default = self._resolved[name] = self._resolve(
                name, default, hint.is_one_label
            )
            form = self._form(name, feature, as_text=hint.cast == STRING)
            if form.kind == NUMBERS and not hint.cast and needs_floats(default, form.dtype):
                form = form._replace(dtype="float64")
            forms[column] = form
        return forms

    def _is_one_text(self, name: str) -> bool:
        """True if no record has more than one string for it, and no schema makes it a list."""
        stats = self._catalog.stats.get(name)
        known = self._given(name) or self._catalog.stored.get(name)
        if stats is None or stats.steps or (known is not None and known.shape):
            return False
        return bool(stats.sizes) and max(stats.counts) == 1

    def _where_needed(self, name: str, default: Any) -> Any:
        """One default for all features, as it is for this one. A list is just empty without it."""
        stats, known = self._catalog.stats.get(name), self._given(name)
        if default is None or stats is None or is_empty_list(default):
            return default
        known = known or self._catalog.stored.get(name)
        if known is not None:
            varies = known.shape[:1] == (None,)
        else:
            varies = bool(stats.steps) or (len(stats.counts) > 1 and max(stats.counts) > 1)
        if varies or not (stats.missing_at or stats.counts.keys() == {0, 1}):
            return None
        is_string = isinstance(default, str | bytes)
        if stats.sizes:
            return default if is_string or "raw" in stats.contents else ""
        return None if is_string and stats.kinds else default

    def _given(self, name: str) -> Feature | None:
        """The feature as the user has declared it, or as these shards must follow other ones."""
        if name in self._declared:
            return self._declared[name]
        first, catalog = self._like.get(name), self._catalog
        if first is None or first.encoding == "image":
            return None
        stats, stored = catalog.stats.get(name), catalog.stored.get(name)
        if stored is None:
            is_other_kind = stats and stats.kinds and list_kind(first) not in stats.kinds
            return None if is_other_kind else first
        # A few records may all have one length by chance.
        varies = None in first.shape and name not in catalog.packings
        return first if varies and stored.dtype == first.dtype else None

    def _resolve(self, name: str, default: Any, is_one_label: bool = False) -> tuple[Feature, Any]:
        """The feature, and the value for the records that lack it."""
        catalog, given = self._catalog, self._given(name)
        stats = catalog.stats.get(name)
        if stats and INT in stats.kinds and needs_floats(default, "int64"):
            # It suits only the type that the feature is converted to.
            feature = catalog.resolve(name, given, default=0)
            return dataclasses.replace(feature, default=None), default
        feature = catalog.resolve(name, given, default, is_one_label)
        return feature, feature.default

    def _form(self, name: str, feature: Feature, as_text: bool = False) -> ColumnType:
        names = self.opened.class_names.get(name)
        if feature.encoding == "image":
            return ColumnType(BYTES, shape=feature.shape[:-3], media=IMAGE, class_names=names)
        if feature.encoding == "text" or as_text:
            return ColumnType(TEXT, shape=feature.shape)
        if feature.dtype != STRING:
            return ColumnType(NUMBERS, feature.dtype, feature.shape, class_names=names)
        stats = self._catalog.stats.get(name)
        is_audio = stats and stats.is_audio and not feature.shape and name not in self._declared
        return ColumnType(BYTES, shape=feature.shape, media=AUDIO if is_audio else "")

    # Parts of dates.

    def _dates_of(self, name: str) -> str | None:
        """The feature of which a name such as `date.month` means a part, unless it is a feature."""
        split, names = split_part(name), self._catalog.names
        is_part = split and name not in names and name not in self._declared and split[0] in names
        return split[0] if split and is_part else None

    def _whole_dates(self, name: str) -> RecordColumn:
        stats = self._catalog.stats.get(name)
        absent = NO_NUMBER if stats and INT in stats.kinds else ""
        feature, default = self._resolve(name, self._where_needed(name, absent))
        if feature.shape not in ((), (1,)):
            raise ArgumentError(f"Feature {name!r} must have one date in each record.")
        feature = dataclasses.replace(feature, shape=())
        decoder = FeatureDecoder(name, feature, None, default)
        return RecordColumn(feature, decoder, ColumnType(BYTES), Declared())

    def _settled_format(self, name: str) -> str:
        column, given = self._whole_dates(name), format_for(self._date_format, name)

        def find() -> dict[str, Any]:
            store = RecordStore(self.name, self.opened, {name: column}, self._run)
            try:
                return {"format": settle_format(store, name, given)}
            except DataError as error:
                problem = f"Feature {name!r} of {self.name} {error.problem}."
                raise DataError(problem, *error.fixes) from None

        return str(self.opened.copies.facts(("dates", name, given), find)["format"])

    def _date_part(self, name: str, dates: str, want: ColumnRequest) -> RecordColumn:
        form = want.form
        assert form is not None
        if form.kind == NUMBERS and want.cast not in (None, STRING):
            form = form._replace(dtype=str(want.cast))
        date_format = form.date or self._settled_format(dates)
        derive = DatePart(name, date_format, form.dtype or STRING, want.default)
        return self._whole_dates(dates)._replace(form=form, is_coded=want.is_coded, derive=derive)

    # The store.

    def store(self, wants: ColumnRequests, targets: Collection[Name] = ()) -> RecordStore:
        columns = {
            str(name): self._column(str(name), want, name in targets)
            for name, want in wants.items()
        }
        return RecordStore(self.name, self.opened, columns, self._run)

    def _column(self, name: str, want: ColumnRequest, is_target: bool) -> RecordColumn:
        assert want.form is not None
        if dates := self._dates_of(name):
            return self._date_part(name, dates, want)
        feature, default = self._resolved.get(name) or self._resolve(
            name, self._where_needed(name, want.default)
        )
        own = self._form(name, feature, as_text=want.form.kind == TEXT)
        if (own.kind, own.media == IMAGE) != (want.form.kind, want.form.media == IMAGE):
            raise DataError(
                f"Feature {name!r} of {self.name} holds {own}, but the original sequence has "
                f"{want.form}."
            )
        if want.is_coded and None in own.shape[1:]:
            raise ArgumentError(
                f"Feature {name!r} holds lists of lists, which can be no classes or categories.",
                Fix("label_mode", '"text"', "to keep labels as text"),
            )
        packing = self._packing(name, feature)
        declared = Declared(name in self._declared, stays_bytes=True, role=Role.UNKNOWN)
        if feature.pad_value is not None:
            padding = as_cell(feature.pad_value, feature.dtype, feature.encoding == "text")
            declared = declared._replace(pad_value=padding[()])
        own = own._replace(class_names=want.form.class_names)
        if feature.encoding == "image":
            files = Feature(STRING, own.shape)
            no_file = None if feature.default is None else b""
            decoder = FeatureDecoder(name, files, default=no_file, pad_value=None, packing=packing)
            images = self._images(name, feature, packing)
            return RecordColumn(feature, decoder, own, declared._replace(images=images))
        cast = None
        if own.kind == NUMBERS:
            dtype = want.cast if want.cast not in (None, STRING) else want.form.dtype
            own = own._replace(dtype=dtype)
            cast = None if dtype == feature.dtype else dtype
        decoder = FeatureDecoder(name, feature, cast, default, packing=packing)
        for_nan = want.default if default is None else default
        return RecordColumn(feature, decoder, own, declared, want.is_coded, is_target, for_nan)

    def _packing(self, name: str, feature: Feature) -> Packing:
        packing, stored = self._catalog.packings.get(name, PLAIN), self._catalog.stored.get(name)
        if stored and packing.content != "mask" and feature.dtype != stored.dtype:
            return packing._replace(content="")  # The user asks for it as it is stored.
        return packing

    def _images(self, name: str, feature: Feature, packing: Packing) -> StoredImages:
        catalog = self._catalog
        found = catalog.stats[name].images if name in catalog.stats else []
        some = found[:: max(1, len(found) // IMAGE_HEADERS)][:IMAGE_HEADERS]
        headers = [
            ImageInfo(kind, height, width, np.dtype(dtype), orientation)
            for kind, height, width, dtype, orientation in some
        ]
        usual: dict[str, Any] = {"color_mode": mode_for(feature.shape[-1:])}
        if name in self._declared or name in catalog.packings:
            usual["dtype"] = feature.dtype
        if name in catalog.packings:  # TFDS does not turn images, and its boxes rely on that.
            usual["exif_transpose"] = False
        are_masks, default = packing.content == "mask", None
        if feature.default is not None:
            default = default_cell(feature.default, feature.dtype, feature.shape[-3:])
        return StoredImages(
            headers,
            usual,
            {"interpolation": "nearest"} if are_masks else {},
            feature.shape[-3:-1],
            are_masks,
            _PackedFloatReader if packing.content == "floats" else ImageReader,
            default,
        )


class _PackedFloatReader(ImageReader):
    """Reads the float images of TFDS, which keeps the bytes of each in an RGBA pixel of a PNG."""

    def __init__(self, options: ImageOptions, headers: Sequence[ImageInfo]) -> None:
        floats = [header._replace(dtype=np.dtype(np.float32)) for header in headers]
        super().__init__(options, floats)

    def job_for(self, data: Any) -> Any:
        return data

    def decode_upright(self, data: Any) -> DecodedImage:
        pixels = decode_file(data, self.options.max_pixels).pixels
        if pixels.shape[2] != 4 or pixels.dtype != np.uint8:
            raise DataError("it is no RGBA image, so it holds no floats.")
        return DecodedImage(pixels.view("<f4"))
