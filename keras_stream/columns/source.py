"""One row per sample, whether it lies in a table, in WebDataset shards or in a record."""

import abc
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.dtypes import STRING
from keras_stream._util.trees import (
    Array,
    Tree,
    TreePath,
    leaves,
    leaves_with_paths,
    map_leaves,
    map_with_paths,
)
from keras_stream.columns import imputing, row_labels
from keras_stream.columns.building import Builder
from keras_stream.columns.fields import Batched, Field, Numbers, Texts, TokenIds
from keras_stream.columns.filling import Filling
from keras_stream.columns.lengths import dtype_of, lengths_of, padded, read_lengths
from keras_stream.columns.listed.table import Name
from keras_stream.columns.media_fields import Audio, DecodedField, Images, Media
from keras_stream.columns.plan import Plan
from keras_stream.columns.rows import Ragged, Rows
from keras_stream.columns.tables.cells import TEXT
from keras_stream.columns.whole_column import coded_column
from keras_stream.errors import ArgumentError, DataError
from keras_stream.fitted import Fitted, TrainingRows, own_or_whole
from keras_stream.loads import LoadsBatches
from keras_stream.media.image.following import RESIZE_LATER, Follower, follower_of
from keras_stream.media.image.masks import MaskReader
from keras_stream.media.image.overlay import Overlay
from keras_stream.media.image.together import DecodesJpegs, PendingImages
from keras_stream.media.random_windows import RANDOM_WINDOWS
from keras_stream.parts import Role, Y, least_length, pads_left
from keras_stream.roles import DeclaredRoles
from keras_stream.source import Allocate, CacheSpace, ReadContext, Sample

LENGTH_SUFFIX = "_length"


class RowSource(LoadsBatches, DecodesJpegs):
    """Makes samples from the rows of a store. It loads a sample without the parts that it lacks.

    A subclass says what tells its data from other data, for resume state and for the cache.
    """

    pads = True
    _filling: Filling | None = None
    _follower: Follower | None = None
    _leading: Sequence[Images] = ()
    """The images whose resizing the declared coordinates follow."""

    def __init__(
        self,
        plan: Plan,
        decoding: dict[str, Any],
        tolerant: bool,
        verbose: bool,
        storage_options: Any = None,
    ) -> None:
        self.store = store = plan.open_store()
        store.tell(tolerant)
        built = Builder(store, plan, decoding, storage_options)
        self.vocabularies, self.verbose = built.vocabularies, verbose
        self.coded_by_itself = built.coded_by_itself
        self.is_remote = store.storage.is_remote
        self.order_may_differ = store.paths != sorted(store.paths)
        self.tree, self.wants, self.all_columns = plan.tree, plan.wants, plan.columns
        selection = plan.selection
        self.pad_option, self.has_lengths = selection.pad_value, selection.lengths
        self._default, self._imputed = selection.default, plan.imputed
        y = built.fields[1]
        names = {path[-1]: field.class_names for path, field in leaves_with_paths(y, Y)}
        if isinstance(y, dict):
            self.class_names = {output: own for output, own in names.items() if own} or None
        else:
            self.class_names = names.get(1)
        self._is_turn_chosen = "exif_transpose" in decoding
        self._use(built.fields)

    def _use(self, fields: Sample) -> None:
        self.fields = fields
        self._present = tuple(branch for branch in fields if branch is not None)
        each: list[Field] = leaves(fields)
        self._media = [field for field in each if isinstance(field, Media)]
        self._audio = [field for field in each if isinstance(field, Audio)]
        images = [field for field in each if isinstance(field, Images)]
        self.readers = {str(field.column): field.reader for field in images}
        """The reader of each column of images."""
        self._image_options = images[0].reader.options if images else None
        self._masks = [field for field in images if isinstance(field.reader, MaskReader)]
        x = fields[0]
        self._x_is_one_image = self._media == images == [x] and not (x.list_shape or x.cast)
        self.has_work = bool(images)
        self.parts = {path: part for field in each for path, part in field.parts.items()}
        self.needs_threads = any(
            field.tokens.needs_threads for field in each if isinstance(field, TokenIds)
        )
        varies = any(part.varying for part in self.parts.values())
        self.fixed_shapes = not varies and all(field.has_fixed_shape for field in self._media)
        self._padded = [
            (path, field)
            for field in each
            for path, part in field.parts.items()
            if 0 in part.varying and part.pads is not False and part.role is not Role.PRESENCE
        ]
        self._fills: dict[TreePath, Any] = {}
        for path, field in self._padded:
            if isinstance(field, Numbers):  # A `pad_value` that does not fit fails now.
                self._fill(path, field.dtype)
        self.surveys = self._surveys()
        self._lengths = self._length_names() if self.has_lengths else {}

    def _surveys(self) -> set[str]:
        surveys = {"lengths"} if self._padded else set()
        if not self.all_columns.is_columnar and row_labels.fit_in_memory(
            self.store, self.fields[1]
        ):
            surveys.add("labels")
        return surveys

    def _length_names(self) -> dict[str, TreePath]:
        """What `lengths=True` adds to x, with the part that each measures."""
        names = {self.parts[path].name + LENGTH_SUFFIX: path for path, _ in self._padded}
        if clash := names.keys() & self.fields[0].keys():
            raise ArgumentError(f"`lengths=True` would replace the column {some_of(clash)}.")
        return names

    def __len__(self) -> int:
        return len(self.store)

    # Single samples.

    def load(self, index: int, reading: ReadContext) -> Tree:
        if self._media:
            return self.begin(index).finish(reading)
        row = self.store.row(index)
        return self._with_lengths(map_leaves(lambda field: field.first(row), self._present), len)

    def begin(self, index: int) -> PendingImages:
        row = self.store.row(index)
        files: dict[Media, Any] = {}
        jobs: list[Any] = []
        for field in self._media:
            files[field] = field.begin(row)
            jobs += field.each_file(files[field])
        pending = PendingImages(jobs, functools.partial(self._decode, index, row, files))
        return pending.shaped(self._image_options, jobs[0] if self._x_is_one_image else None)

    def _decode(self, index: int, row: Rows, files: dict[Media, Any], reading: ReadContext) -> Tree:
        sizes: list[Array] = []
        overlay = None
        if self._masks:
            overlay = Overlay(self._masks[0].reader.options.exif_transpose, self._is_turn_chosen)

        def value(field: Any) -> Tree:
            if field not in files:
                return field.first(row)
            try:
                if isinstance(field, Images):
                    own_sizes = sizes if field in self._leading else None
                    return field.decode(
                        files[field], index, reading, lambda: self.key(index), own_sizes, overlay
                    )
                return field.decode(files[field], index, reading, lambda: self.key(index))
            except DataError as error:
                raise self.store.cell_error(index, field.column, error) from None

        loaded = self._with_lengths(map_leaves(value, self._present), len)
        if self._follower is None:
            return loaded
        if len({tuple(size[:2]) for size in sizes}) > 1:
            raise DataError(
                "its images are stored in different sizes, so it is not known in which of them "
                "the coordinates lie.",
                RESIZE_LATER,
            )
        sample = self._follower.followed(self._as_sample(loaded), sizes[0] if sizes else None)
        return tuple(part for part in sample if part is not None)

    def raw(self, index: int) -> Sample:
        row = self.store.row(index)

        def value(field: Media | Batched) -> Tree:
            return field.raw(row) if isinstance(field, Media) else field.first(row)

        return self.assemble(index, self._with_lengths(map_leaves(value, self._present), len))

    def assemble(self, index: int | Array, loaded: Tree) -> Sample:
        if not self._imputed:
            return self._as_sample(loaded)
        if self._filling is None:
            self._filling = Filling(self.fields[0], own_or_whole(self).values)
        x, y, weight = self._as_sample(loaded)
        # A batch is a copy, but the cache may still have to store a single sample.
        return self._filling(x, in_place=isinstance(index, np.ndarray)), y, weight

    def _as_sample(self, loaded: Tree) -> Sample:
        _, y, weight = self.fields
        return loaded[0], None if y is None else loaded[1], None if weight is None else loaded[-1]

    def _in_sample(self, path: TreePath) -> TreePath:
        """The path in a sample for one in what was loaded."""
        return (2, *path[1:]) if path[0] == 1 and self.fields[1] is None else path

    def _with_lengths(self, loaded: Tree, measure: Callable[[Any], Any]) -> Tree:
        if self._lengths:
            values = {self._in_sample(path): value for path, value in leaves_with_paths(loaded)}
            for name, path in self._lengths.items():
                loaded[0][name] = np.array(measure(values[path]), np.int32)
        return loaded

    # Batches.

    def load_batch(self, indices: Array, allocate: Allocate, reading: ReadContext) -> Tree | None:
        if self._media or (rows := self.store.pick_batch(indices, allocate, reading)) is None:
            return None
        loaded = map_leaves(lambda field: field.batch(rows), self._present)

        def stacked(path: TreePath, values: Array | Ragged | list[Array]) -> Array:
            if not isinstance(values, np.ndarray):
                path = self._in_sample(path)
                fill = self._fill(path, dtype_of(values))
                left, least = pads_left(self.parts, path), least_length(self.parts)
                return padded(values, fill, left, least, allocate)
            if rows.are_final or values.dtype.hasobject:
                return values
            batch = allocate(values.shape, values.dtype)
            batch[...] = values
            return batch

        return map_with_paths(stacked, self._with_lengths(loaded, lengths_of))

    def _fill(self, path: TreePath, dtype: np.dtype[Any]) -> Any:
        if path not in self._fills:
            part = self.parts[path]
            # A value for all parts need not fit those that are never padded.
            self._fills[path] = part.fill([self.pad_option] if part.varying else (), path, dtype)
        return self._fills[path]

    def expect(self, indices: Array, reading: ReadContext) -> None:
        indices = indices[~self.store.are_bad(indices)]
        self.store.expect(indices, [field.column for field in self._media])
        for field in self._media:
            field.files.expect_paths(indices)

    # Labels, lengths and other columns.

    def labels(self) -> Tree:
        if not self.all_columns.is_columnar:
            return None
        return row_labels.all_labels(self.store, self.fields[1])

    def classes(self) -> Array | None:
        if not self.all_columns.is_columnar:
            return None
        return row_labels.all_classes(self.store, self.fields[1])

    def outputs(self) -> Mapping[str, Array]:
        y = self.fields[1]
        return (row_labels.all_labels(self.store, y) or {}) if isinstance(y, dict) else {}

    def strata(self) -> Array | None:
        """The texts that would be classes but for `label_mode="text"`, unless most are unique."""
        field = self.fields[1]
        if not (isinstance(field, Texts) and self.all_columns.is_columnar):
            return None
        form = self.store.forms[field.column]
        if form.kind != TEXT or form.shape:
            return None
        return row_labels.texts_as_classes(self.store, field)

    def column(self, name: Name) -> Array:
        default = self._default
        if isinstance(default, Mapping):
            default = {name: default[name]} if name in default else None
        return coded_column(self.all_columns, name, tolerant=True, default=default).decoded()

    def written_cells(self, names: Sequence[Name], indices: Array) -> list[Array]:
        columns = (coded_column(self.all_columns, name, True, {name: STRING}) for name in names)
        return [column.decoded()[indices] for column in columns]

    def survey(self, indices: Array, what: str) -> Array:
        """The labels, or the length of the first part that is padded."""
        if what == "labels":
            return row_labels.read_labels(self.store, self.fields[1], indices)
        path, field = self._padded[0]
        return read_lengths(self.store, path, field, indices)

    # Imputing.

    def fitting(self) -> str:
        return imputing.describe(self._imputed)

    def fit(self, rows: TrainingRows) -> Mapping[str, Any]:
        texts = [column for column in self._imputed if self.store.codes[column]]
        stores = [(own.store, at) for own, at in rows]
        has_na_values = bool(self.all_columns.has_na_values)
        return imputing.fit_values(self._imputed, texts, stores, has_na_values)

    def with_fitted(self, fitted: Fitted) -> Self:
        source = super().with_fitted(fitted)
        source._filling = None
        return source

    # Decoding.

    @property
    def decode_option_names(self) -> Sequence[str]:  # type: ignore[override]
        return [name for field in self._media for name in field.option_names]

    def decode_options(self) -> dict[str, Any] | None:
        for field in leaves(self.fields[0]):
            if isinstance(field, DecodedField) and not isinstance(field.reader, MaskReader):
                return dict(field.reader.public_options())
        return None

    def image_options(self) -> Mapping[TreePath, Any]:
        fields = leaves_with_paths(self.fields)
        return {path: field.reader.options for path, field in fields if isinstance(field, Images)}

    def with_roles(self, declared: DeclaredRoles) -> Self:
        source = super().with_roles(declared)
        if source is not self:
            source._follower = follower = follower_of(source.parts, source.image_options())
            source._leading = source._input_images() if follower and follower.needs_sizes else ()
        return source

    def _input_images(self) -> list[Images]:
        inputs = (field for field in leaves(self.fields[0]) if isinstance(field, Images))
        if images := [field for field in inputs if not isinstance(field.reader, MaskReader)]:
            return images
        raise ArgumentError(
            "Keypoints and boxes follow the resizing of an image in `x`, but it has none.",
            RESIZE_LATER,
        )

    def with_decoding(self, changes: Mapping[str, Any]) -> Self:
        def changed(field: Field) -> Field:
            return field.with_options(changes) if isinstance(field, DecodedField) else field

        source = copy.copy(self)
        source._is_turn_chosen |= "exif_transpose" in changes
        source._use(map_leaves(changed, self.fields))
        return source

    # What tells samples apart.

    def key(self, index: int) -> str:
        return self.store.key(index)

    def identities(self, indices: Array) -> Array:
        return self.store.identities(indices)

    def file_paths(self, indices: Array) -> list[str] | None:
        paths = self.store.paths
        return [paths[file] for file in self.store.file_of(indices).tolist()] if paths else None

    def canonical_order(self, indices: Array) -> Array:
        ranks = np.argsort(np.argsort(self.store.paths))
        return np.argsort(ranks[self.store.file_of(indices)], kind="stable")

    @abc.abstractmethod
    def _stored_space(self) -> CacheSpace:
        """The cache's name for the data, and all that decides the cells that the store gives."""

    @abc.abstractmethod
    def _stored_keys(self, indices: Array) -> list[bytes]:
        """The cache's key for each of these rows, apart from the files that they link to."""

    def cache_space(self) -> CacheSpace:
        space = self._stored_space()
        chosen, code = zip(*(field.decoding() for field in leaves(self.fields)), strict=True)
        is_random = any(field.reader.options.random_window for field in self._audio)
        if self._masks:
            chosen += (self._is_turn_chosen,)
        if self._follower is not None:
            chosen += ([(path, role.value) for path, role in self._follower.roles.items()],)
        return space._replace(
            settings=(space.settings, self.tree, chosen, self.has_lengths),
            maker=(code, space.maker),
            caveat=RANDOM_WINDOWS if is_random else "",
        )

    def cache_keys(self, indices: Array, reading: ReadContext) -> Sequence[bytes | None]:
        if any(field.reader.is_random(reading) for field in self._audio):
            return [None] * len(indices)
        keys: Sequence[bytes | None] = self._stored_keys(indices)
        for field in self._media:
            if field.files.has_paths:
                versions = (field.files.version(self.store.pick(row)) for row in indices[:, None])
                keys = [
                    None if key is None or version is None else key + version
                    for key, version in zip(keys, versions, strict=True)
                ]
        return keys

    def close(self) -> None:
        self.store.close()
        for field in self._media:
            field.files.close()
