"""One Example per sample."""

import contextlib
import copy
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.digest import row_identities
from keras_stream._util.dtypes import as_dtype, convert
from keras_stream._util.signatures import VERSION_1, Signature
from keras_stream._util.trees import Array, Path, Shape, Tree, leaves, leaves_with_paths, map_leaves
from keras_stream.data.images.masks import MaskReader
from keras_stream.data.images.options import IMAGE_OPTION_NAMES
from keras_stream.data.images.reader import LIBRARIES, ImageReader
from keras_stream.data.images.together import BegunImages, DecodesJpegs
from keras_stream.data.tfrecord import framing
from keras_stream.data.tfrecord.decoder import FeatureDecoder
from keras_stream.data.tfrecord.example_table import PADDING, ExampleTable
from keras_stream.data.tfrecord.feature import as_features
from keras_stream.data.tfrecord.layouts import Layouts
from keras_stream.data.tfrecord.messages import Bytes, Example, parse_example
from keras_stream.data.tfrecord.scan import is_small
from keras_stream.data.tfrecord.selection import (
    Selection,
    choose_names,
    fixed_options,
    plan_feature,
)
from keras_stream.data.tfrecord.shard_set import ShardSet
from keras_stream.errors import ArgumentError, DataError
from keras_stream.source import (
    Allocate,
    Cached,
    CacheSpace,
    Decodes,
    Labelled,
    LoadsBatches,
    Part,
    Reading,
    Role,
    Sample,
    Stored,
    Surveyed,
    Y,
)
from keras_stream.storage.paths import content_signature, files_signature

LENGTH_SUFFIX = "_length"


class RecordSource(LoadsBatches, DecodesJpegs, Labelled, Surveyed, Stored, Cached, Decodes):
    """Decodes the chosen features of each record."""

    pads = True

    def __init__(
        self, opened: ShardSet, selection: Selection, image_options: dict[str, Any]
    ) -> None:
        self.shards = opened.shards
        self.decoders: dict[str, FeatureDecoder] = {}
        self.readers: dict[str, ImageReader | MaskReader] = {}
        self.is_remote = self.shards.storage.is_remote
        self.order_may_differ = self.shards.paths != sorted(self.shards.paths)
        self._check_crc = opened.check_crc
        self._usual_shapes = opened.usual_shapes
        declared = as_features(selection.features or {})
        self._names = choose_names(opened.catalog.names, selection, declared)
        self._lengths: dict[str, str] = {}
        for name in leaves(self._names):
            self.decoders[name], reader = plan_feature(
                opened, name, selection, declared, image_options
            )
            self.readers.update({name: reader} if reader else {})
        self._check_unused(selection, image_options)
        self.has_work, self._pad_option = bool(self.readers), selection.pad_value
        if selection.lengths:
            self._add_lengths()
        label = self._names[1]
        if isinstance(label, str):
            self.class_names = opened.class_names.get(label)
        self._declare_parts()
        self._layouts = Layouts(self.decoders, self._check_crc)
        self._small = is_small(self.shards.total_bytes / len(self), len(opened.catalog.stats))
        self._small &= all(
            decoder.decodes_columns and not getattr(opened.catalog.stats.get(name), "steps", None)
            for name, decoder in self.decoders.items()
        )

    @property
    def decode_option_names(self) -> Sequence[str]:  # type: ignore[override]
        return IMAGE_OPTION_NAMES if self.readers else ()

    def _declare_parts(self) -> None:
        self._image_options = next((it.options for it in self.readers.values()), None)
        for name, reader in self.readers.items():
            sides = (size or 0 for size in self.shape_of(name)[-3:])
            self.decoders[name].resized = reader.options.least_size is not None
            self.decoders[name].empty_image = np.empty((0, *sides), reader.dtype)
        self.parts: dict[Path, Part] = {
            path: self._describe(path, name, self._pad_option)
            for path, name in leaves_with_paths(self._names)
            if name not in self._lengths
        }
        self.fixed_shapes = all(None not in self.shape_of(name) for name in self.decoders)
        self.surveys = set() if self.bucketed_feature is None else {"lengths"}
        if isinstance(label := self._names[1], str):
            if self.class_names and label not in self.readers:
                self.parts[Y] = self.parts[Y]._replace(role=Role.CLASS)
            if self.shape_of(label) in ((), (1,)) and self.dtype_of(label).kind in "biuf":
                self.surveys = self.surveys | {"labels"}

    def decode_options(self) -> dict[str, Any] | None:
        readers = (self.readers.get(name) for name in leaves(self._names[0]))
        return next((it.public_options() for it in readers if isinstance(it, ImageReader)), None)

    def with_decoding(self, changes: Mapping[str, Any]) -> Self:
        source = copy.copy(self)
        source.decoders = {name: copy.copy(decoder) for name, decoder in self.decoders.items()}
        source.readers = {
            name: reader.with_options({**changes, **fixed_options(self.decoders[name].packing)})
            for name, reader in self.readers.items()
        }
        source._declare_parts()
        return source

    def _check_unused(self, selection: Selection, image_options: dict[str, Any]) -> None:
        defaults = selection.default if isinstance(selection.default, Mapping) else ()
        for argument, names, known in (
            ("cast", selection.cast or (), self.decoders),
            ("default", defaults, self.decoders),
            ("masks", selection.masks, self.readers),
        ):
            if unknown := [name for name in names if name not in known]:
                raise ArgumentError(
                    f"`{argument}` names {some_of(unknown)}, but applies only to "
                    f"{some_of(known, limit=50) if known else 'encoded images'}."
                )
        if not self.readers and (unused := sorted(image_options.keys() - {"data_format"})):
            raise ArgumentError(
                f"{some_of(unused)} apply to encoded images, and none of {some_of(self.decoders)} "
                f"is one. Resize arrays in `transform` or in the model."
            )

    def _add_lengths(self) -> None:
        x, y, weight = self._names
        for name in self.decoders:
            if self.shape_of(name)[:1] == (None,):
                self._lengths[name + LENGTH_SUFFIX] = name
        if clash := self._lengths.keys() & self.decoders.keys():
            raise ArgumentError(f"`lengths=True` would replace the feature {some_of(clash)}.")
        x = x if isinstance(x, dict) else {x: x}
        self._names = ({**x, **{name: name for name in self._lengths}}, y, weight)

    def _describe(self, path: Path, name: str, pad_option: Any) -> Part:
        decoder, shape, dtype = self.decoders[name], self.shape_of(name), self.dtype_of(name)
        part = Part(varying=tuple(a for a, size in enumerate(shape) if size is None), name=name)
        if (reader := self.readers.get(name)) is not None:
            role = reader.options.target_role if path[0] else Role.IMAGE
            is_mask = isinstance(reader, MaskReader) or decoder.packing.content == "mask"
            listed = len(shape) - 3  # One more axis for a list of images.
            part = part._replace(
                role=Role.MASK if is_mask else role,
                varying=tuple(a for a in range(listed) if shape[a] is None)
                + tuple(listed + a for a in reader.varying_axes),
                pads=bool(listed),
                void=reader.void if isinstance(reader, MaskReader) else None,
                channels_first=len(shape) * (reader.options.data_format == "channels_first"),
            )
        if decoder.feature.pad_value is not None:
            fill = decoder.feature._as_array(decoder.feature.pad_value)
            part = part._replace(pad_value=convert(fill, dtype, may_round=True)[()])
        is_bytes = dtype.hasobject and decoder.feature.encoding != "text"
        usual = b"" if is_bytes else Part().fill((), path, dtype)
        part = part._replace(usual_pad_value=usual)
        # A value for all parts need not fit those that are never padded.
        decoder.pad_value = part.fill([pad_option] if part.varying else (), path, dtype)
        return part

    def shape_of(self, name: str) -> Shape:
        """The shape of one decoded sample, channels last."""
        shape = self.decoders[name].feature.shape
        if name not in self.readers:
            return shape
        reader = self.readers[name]
        stored = (None, None) if reader.options.shorter_side else shape[-3:-1]
        return (*shape[:-3], *(reader.options.image_size or stored), reader.channels)

    def dtype_of(self, name: str) -> np.dtype[Any]:
        decoder = self.decoders[name]
        if decoder.cast is not None:
            return as_dtype(decoder.cast)
        return self.readers[name].dtype if name in self.readers else decoder.dtype

    def __len__(self) -> int:
        return len(self.shards)

    def key(self, index: int) -> str:
        return self.shards.key(index)

    def identities(self, indices: Array) -> Array:
        shards = self.shards.shard_of(indices)
        return row_identities(self.shards.paths, shards, indices - self.shards.firsts[shards])

    def file_paths(self, indices: Array) -> list[str]:
        return [self.shards.paths[shard] for shard in self.shards.shard_of(indices).tolist()]

    def expect(self, indices: Array, reading: Reading) -> None:
        self.shards.storage.expect(lambda: self.shards.stored_ranges(indices))

    def cache_space(self) -> CacheSpace:
        folder = self.shards.storage.identify(os.path.dirname(self.shards.paths[0]))
        images = {name: reader.decoding() for name, reader in self.readers.items()}
        settings = self.decoders, self._lengths, images, self._check_crc
        return CacheSpace(folder, settings, LIBRARIES if images else None)

    def cache_keys(self, indices: Array, reading: Reading) -> list[bytes]:
        versions, shards = self._shard_versions, self.shards.shard_of(indices)
        places = zip(shards.tolist(), (indices - self.shards.firsts[shards]).tolist(), strict=True)
        return [b"%d %b" % (n, versions[at]) for at, n in places]

    @functools.cached_property
    def _shard_versions(self) -> list[bytes]:
        # The whole path, since shards in two folders may share their name, size and times.
        paths = map(self.shards.storage.identify, self.shards.paths)
        return [b"%a\0%a" % pair for pair in zip(paths, self.shards.stamps, strict=True)]

    def canonical_order(self, indices: Array) -> Array:
        ranks = np.argsort(np.argsort(self.shards.paths))
        return np.argsort(ranks[self.shards.shard_of(indices)], kind="stable")

    def signature(self) -> Signature:
        storage, paths = self.shards.storage, self.shards.paths
        has_labels = bool(leaves(self._names[1:]))
        return {
            "kind": "records",
            "files": files_signature(storage, paths),
            "features": self._names,
            "labels": content_signature(storage, paths) if has_labels else None,
            "class_names": self.class_names,
            VERSION_1: {"paths": paths},
        }

    def close(self) -> None:
        self.shards.close()

    def example(self, index: int) -> Example:
        (framed,) = self.shards.read(np.array([index]))
        return parse_example(framing.unframe(framed, self._check_crc))

    def begin(self, index: int, names: Any = None) -> BegunImages:
        names = names or self.decoders
        try:
            example = self.example(index)
        except DataError as error:
            raise self._placed(error, index) from None
        files = {
            id(part): reader.job_for(bytes(part))
            for name, reader in self.readers.items()
            for part in (example.features.get(name, (0, ()))[1] if name in names else ())
        }
        begun = BegunImages(
            list(files.values()), functools.partial(self._decode, index, names, example, files)
        )
        x = next(iter(files.values()), None) if self._x_is_one_image else None
        return begun.shaped(self._image_options, x)

    @functools.cached_property
    def _x_is_one_image(self) -> bool:
        x = self._names[0]
        is_alone = [x] == list(self.readers) and leaves(self._names).count(x) == 1
        return is_alone and len(self.shape_of(x)) == 3 and not self.decoders[x].cast

    def _decode(
        self, index: int, names: Any, example: Example, files: dict[int, Any], reading: Reading
    ) -> dict[str, Array]:
        usual, values = self._usual_shapes[self.shards.shard_of(index)], {}
        try:
            for name in names:

                def image(part: Bytes, name: str = name) -> Array:
                    file = files.get(id(part)) or bytes(part)
                    return self.readers[name].decode(file, reading.notices, lambda: self.key(index))

                values[name] = self._value(name, example, usual.get(name), image)
        except DataError as error:
            raise self._placed(error, index) from None
        for key, name in self._lengths.items():
            if name in values:
                values[key] = np.array(len(leaves(values[name])[0]), np.int32)
        return values

    def _value(self, name: str, example: Example, usual: Shape | None, image: Any) -> Tree:
        return self.decoders[name].decode(example, usual, image)

    def _placed(self, error: DataError, index: int) -> DataError:
        return DataError(f"{self.shards.place(index)}: {error.problem}.", *error.fixes)

    def load_batch(self, indices: Array, allocate: Allocate, reading: Reading) -> Tree | None:
        if not self._small:
            return None
        framed = self.shards.read(indices, may_map=reading.isolated)
        if (sliced := self._layouts.decode(framed, allocate)) is not None:
            return sliced
        try:
            columns = self._load_columns(framed, self.decoders)
        except DataError:  # The parser for single records reads the unusual, and explains the bad.
            return None
        values = {name: batch for name, (batch, _) in columns.items()}
        return values | {key: columns[n][1].astype(np.int32) for key, n in self._lengths.items()}

    def _load_columns(self, framed: Sequence[Bytes], names: Any) -> dict[str, tuple[Array, Array]]:
        sizes = np.fromiter(map(len, framed), np.int64, len(framed))
        buffer, ends = b"".join([*framed, PADDING]), sizes.cumsum()
        starts = ends - sizes
        if not framing.intact(buffer, starts, ends, self._check_crc).all():
            raise DataError("a record is damaged")
        table = ExampleTable(buffer, starts + framing.HEADER, ends - framing.FOOTER)
        columns = table.columns(names) if table.regular.all() else None
        if columns is None:
            raise DataError("a record has an unusual encoding")
        return {name: self.decoders[name].decode_column(table, columns.get(name)) for name in names}

    def assemble(self, index: int | Array, loaded: Tree) -> Sample:
        sample: Sample = map_leaves(loaded.__getitem__, self._names)
        return sample

    def survey(self, indices: Array, what: str) -> Array:
        """Labels, or the length of the first feature that varies."""
        name: Any = self._names[1] if what == "labels" else self.bucketed_feature
        with contextlib.suppress(DataError, UnicodeDecodeError):
            if self._small:
                values, lengths = self._load_columns(self.shards.read(indices), [name])[name]
                return lengths if what == "lengths" else values
        shape: Any = (len(indices), *(self.shape_of(name) if what == "labels" else ()))
        found: Array = np.ma.masked_all(
            shape, self.dtype_of(name) if what == "labels" else np.int64
        )
        for row, index in enumerate(indices.tolist()):
            with contextlib.suppress(DataError):
                value = self.begin(index, [name]).finish(Reading())[name]
                found[row] = value if what == "labels" else len(leaves(value)[0])
        return found

    @property
    def bucketed_feature(self) -> str | None:
        return next((part.name for part in self.parts.values() if 0 in part.varying), None)
