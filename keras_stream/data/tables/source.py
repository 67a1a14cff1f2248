"""One row of a table per sample."""

import contextlib
import copy
import functools
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.digest import digest_of
from keras_stream._util.signatures import VERSION_1, Signature
from keras_stream._util.trees import (
    Array,
    Path,
    Tree,
    leaves,
    leaves_with_paths,
    map_leaves,
    map_with_paths,
    pad_and_stack,
    spread,
)
from keras_stream.data.audio.reader import RANDOM_WINDOWS
from keras_stream.data.images.masks import MaskReader
from keras_stream.data.images.together import BegunImages, DecodesJpegs
from keras_stream.data.tables.building import Builder, good_blocks
from keras_stream.data.tables.cells import TEXT, Want
from keras_stream.data.tables.fields import Batched, Field, Numbers, Texts, TokenIds
from keras_stream.data.tables.media import Audio, Decoded, Images, Media
from keras_stream.data.tables.selection import Plan, Selection, columns_in
from keras_stream.data.tables.store import Picked, RowStore
from keras_stream.data.tables.table import Table
from keras_stream.data.tfrecord.source import LENGTH_SUFFIX
from keras_stream.errors import BAD_FILE, ArgumentError, DataError, MissingFileError
from keras_stream.source import (
    Allocate,
    Cached,
    CacheSpace,
    Decodes,
    Labelled,
    LoadsBatches,
    Reading,
    Role,
    Sample,
    Stored,
    Surveyed,
    classes_of,
)

_FIRST = operator.itemgetter(0)
_LABEL_BLOCK_VALUES = 1 << 18
_TOKENIZED_ROWS = 16


class RowSource(LoadsBatches, DecodesJpegs, Labelled, Surveyed, Stored, Cached, Decodes):
    """What it loads is the sample, without the parts that it lacks."""

    pads = True

    def __init__(
        self,
        table: Table,
        selection: Selection,
        decoding: dict[str, Any],
        tolerant: bool = False,
        verbose: bool = False,
        storage_options: Any = None,
    ) -> None:
        plan = Plan(table, selection)
        self.store = store = RowStore(table, plan.wants, verbose)
        store.tell(tolerant)
        built = Builder(store, plan, selection, decoding, storage_options)
        self.vocabularies, self.verbose = built.vocabularies, verbose
        self.is_remote, self.order_may_differ = (
            store.storage.is_remote,
            store.paths != sorted(store.paths),
        )
        self._pad_option, self._has_lengths = selection.pad_value, selection.lengths
        self._chosen = digest_of((plan.tree, plan.wants))
        self._columns, self._label_mode = plan.tree, selection.label_mode
        self._wants = {name: _plain_want(want) for name, want in plan.wants.items()}
        y = built.layout[1]
        names = {path[-1]: it.class_names for path, it in leaves_with_paths(y, (1,))}
        named = {output: own for output, own in names.items() if own}
        self.class_names = (named or None) if isinstance(y, dict) else names.get(1)
        self._use(built.layout)

    def _use(self, layout: Sample) -> None:
        self.layout = layout
        self._present = tuple(it for it in layout if it is not None)
        fields = leaves(layout)
        self._media: list[Media] = [it for it in fields if isinstance(it, Media)]
        self._images = [it for it in fields if isinstance(it, Images)]
        self._audio = [it for it in fields if isinstance(it, Audio)]
        self.has_work = bool(self._images)
        self.parts = {path: part for it in fields for path, part in it.parts.items()}
        self.stays_here = any(it.tokens.stays_here for it in fields if isinstance(it, TokenIds))
        self.fixed_shapes = not any(part.varying for part in self.parts.values()) and all(
            it.has_fixed_shape for it in fields if isinstance(it, Decoded)
        )
        self._padded = [
            (path, field)
            for field in fields
            for path, part in field.parts.items()
            if part.varying and not isinstance(field, Images) and part.role is not Role.PRESENCE
        ]
        self.surveys = {"lengths"} if self._padded else set()
        self._lengths = {self.parts[path].name + LENGTH_SUFFIX: path for path, _ in self._padded}
        self._lengths = self._lengths if self._has_lengths else {}
        if clash := self._lengths and self._lengths.keys() & layout[0].keys():
            raise ArgumentError(f"`lengths=True` would replace the column {some_of(clash)}.")

    def __len__(self) -> int:
        return len(self.store)

    # Samples.

    def begin(self, index: int) -> BegunImages:
        self.store.check(indices := np.array([index]))
        row, files = self.store.pick(indices), {}
        for field in self._media:
            with _naming(field):
                files[field] = field.begin(row)
        begun = BegunImages(list(files.values()), functools.partial(self._finish, row, files))
        options = self._images[0].reader.options if self._images else None
        x_is_alone = self._media == [self.layout[0]]
        return begun.shaped(options, files[self.layout[0]] if x_is_alone else None)

    def _finish(self, row: Picked, files: dict[Media, Any], reading: Reading) -> Tree:
        index = row.indices.item()

        def value(field: Any) -> Tree:
            if field not in files:
                return map_leaves(_FIRST, field.values(row))
            with _naming(field):
                return field.decode(files[field], index, reading, lambda: self.key(index))

        return self._with_lengths(map_leaves(value, self._present), len)

    def load_batch(self, indices: Array, allocate: Allocate, reading: Reading) -> Tree | None:
        if self._media or self.store.are_bad(indices).any():
            return None
        rows = self.store.pick(indices)
        loaded = map_leaves(lambda field: field.values(rows), self._present)
        loaded = self._with_lengths(loaded, lambda arrays: list(map(len, arrays)))

        def stacked(path: Path, values: Any) -> Array:
            if not isinstance(values, list):
                batch = values if values.dtype.hasobject else allocate(values.shape, values.dtype)
                batch[...] = values
                return batch
            path = self._in_sample(path)
            part, first = self.parts[path], values[0]
            fill = part.fill([self._pad_option] if part.varying else (), path, first.dtype)
            room = np.empty if first.dtype.hasobject else allocate
            return pad_and_stack(values, (max(map(len, values)), *first.shape[1:]), fill, room)

        return map_with_paths(stacked, loaded)

    def _in_sample(self, path: Path) -> Path:
        return (2,) if path[0] == 1 and self.layout[1] is None else path

    def _with_lengths(self, loaded: Tree, measure: Any) -> Tree:
        if self._lengths:
            values = dict(leaves_with_paths(loaded))
            for name, path in self._lengths.items():
                loaded[0][name] = np.array(measure(values[path]), np.int32)
        return loaded

    def assemble(self, index: int | Array, loaded: Tree) -> Sample:
        _, y, weight = self.layout
        return loaded[0], None if y is None else loaded[1], None if weight is None else loaded[-1]

    def expect(self, indices: Array, reading: Reading) -> None:
        rows = self.store.pick(indices[~self.store.are_bad(indices)])
        for field in self._media:
            field.files.expect(rows)

    # Labels and lengths.

    def _label_blocks(self, field: Numbers) -> Iterator[Array]:
        width = int(np.prod(field.shape))  # type: ignore[arg-type]
        for indices, good in good_blocks(self.store, max(1, _LABEL_BLOCK_VALUES // width)):
            labels = field.labels(self.store.pick(indices[good])) if good.any() else None
            if labels is not None and good.all():
                yield np.array(labels)
            else:
                dtype = field.dtype if labels is None else labels.dtype
                block: Array = np.ma.masked_all((len(good), *field.shape), dtype)
                block[good] = 0 if labels is None else labels
                yield block

    def labels(self) -> Tree:
        def of(field: Field) -> Array | None:
            if not _is_label(field):
                return None
            assert isinstance(field, Numbers)
            labels = np.ma.concatenate(list(self._label_blocks(field)))
            return labels if np.ma.is_masked(labels) else np.asarray(labels)

        labels = map_leaves(of, self.layout[1])
        if isinstance(labels, dict):
            return {name: it for name, it in labels.items() if isinstance(it, np.ndarray)} or None
        return labels

    def classes(self) -> Array | None:
        """Labels may be as large as the inputs, so they are looked at a block at a time."""
        fields = leaves(self.layout[1])
        fields = [it for it in fields if it.class_names] if fields[1:] else fields
        if len(fields) != 1 or not _is_label(fields[0]):
            return None
        blocks = []
        for block in map(classes_of, self._label_blocks(fields[0])):
            if block is None:
                return None
            blocks.append(block)
        return np.concatenate(blocks)

    def strata(self) -> Array | None:
        """The texts that would be classes but for `label_mode="text"`, unless most are unique."""
        field = self.layout[1]
        if not isinstance(field, Texts):
            return None
        if (form := self.store.forms[self._columns[1]]).kind != TEXT or form.shape:
            return None
        names = np.full(len(self), "", object)
        for indices, good in good_blocks(self.store):
            names[indices[good]] = field.values(self.store.pick(indices[good]))
        return names.astype(str) if 2 * len(set(names)) <= len(names) else None

    def survey(self, indices: Array, what: str) -> Array:
        """The length of the first part that varies."""
        (path, field), good = self._padded[0], np.flatnonzero(~self.store.are_bad(indices))
        lengths: Array = np.ma.masked_all(len(indices), np.int64)
        if isinstance(field, Audio):
            for at in good.tolist():
                with contextlib.suppress(*BAD_FILE):
                    lengths[at] = field.length(self.store.pick(indices[at : at + 1]))
        elif len(good):
            values = field.values(self.store.pick(indices[good]))
            lengths[good] = list(map(len, values[path[-1]] if isinstance(values, dict) else values))
        return lengths

    # Decoding.

    @property
    def decode_option_names(self) -> Sequence[str]:  # type: ignore[override]
        return [name for it in self._media for name in it.option_names]

    def decode_options(self) -> dict[str, Any] | None:
        readers = (it.reader for it in leaves(self.layout[0]) if isinstance(it, Decoded))
        return next((it.public_options() for it in readers if not isinstance(it, MaskReader)), None)

    def with_decoding(self, changes: Mapping[str, Any]) -> Self:
        def changed(field: Field) -> Field:
            return field.with_options(changes) if isinstance(field, Decoded) else field

        source = copy.copy(self)
        source._use(map_leaves(changed, self.layout))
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

    def signature(self) -> Signature:
        store = self.store
        content = store.signature()
        return {
            "kind": "table",
            "content": self.values_digest(0) if store.is_in_memory else content,
            "columns": self._columns,
            "filling": {
                name: [want["cast"], want["default"]] for name, want in self._wants.items()
            },
            "vocabularies": self.vocabularies,
            "labels": [self.values_digest(1), self.values_digest(2)],
            "label tokens": self._some_label_tokens(),
            "label_mode": self._label_mode,
            "class_names": self.class_names,
            VERSION_1: {"paths": store.paths, "content": content, "wants": self._wants},
        }

    def values_digest(self, side: int) -> list[str]:
        """A digest of each column of x, y or the weights."""
        return self.store.column_digests(columns_in(self._columns[side]))

    def _some_label_tokens(self) -> list[Tree]:
        """What the tokenizers of the labels make of a few rows."""
        indices = spread(len(self), _TOKENIZED_ROWS)
        if not (indices := indices[~self.store.are_bad(indices)]).size:
            return []
        fields = (field for field in leaves(self.layout[1]) if isinstance(field, TokenIds))
        return [field.values(self.store.pick(indices)) for field in fields]

    def cache_space(self) -> CacheSpace:
        store = self.store
        places = list(map(store.storage.identify, store.paths))
        chosen, code = zip(*(field.decoding() for field in leaves(self.layout)), strict=True)
        settings = digest_of((places or store.version, self._chosen, chosen, self._has_lengths))
        caveat = RANDOM_WINDOWS * any(it.reader.options.random_window for it in self._audio)
        data = os.path.dirname(places[0]) if places[1:] else next(iter(places), store.name)
        return CacheSpace(data, settings, (code, store.version), caveat)

    def cache_keys(self, indices: Array, reading: Reading) -> Sequence[bytes | None]:
        if any(it.reader.is_random(reading) for it in self._audio):
            return [None] * len(indices)
        keys: list[bytes | None] = [b"%d\0" % index for index in indices.tolist()]
        for files in (it.files for it in self._media if it.files.has_paths):
            versions = (files.version(self.store.pick(it)) for it in indices[:, None])
            pairs = zip(keys, versions, strict=True)
            keys = [None if key is None or own is None else key + own for key, own in pairs]
        return keys

    def close(self) -> None:
        self.store.close()
        for field in self._media:
            field.files.close()


def _plain_want(want: Want) -> dict[str, Any]:
    form = want.form
    assert form is not None
    return {
        "kind": form.kind,
        "dtype": form.dtype,
        "shape": form.shape,
        "media": form.media,
        "class_names": form.class_names,
        "rate": form.rate,
        "unit": form.unit,
        "fields": form.fields,
        "cast": want.cast,
        "default": want.default,
        "is_coded": want.is_coded,
    }


def _is_label(field: Field) -> bool:
    return isinstance(field, Numbers) and len(field.shape) < 2 and None not in field.shape


@contextlib.contextmanager
def _naming(field: Media) -> Iterator[None]:
    try:
        yield
    except (DataError, MissingFileError) as error:
        raise error.within(f"column {field.files.column!r}: ") from None


def column_of(
    table: Table, default: Any, verbose: bool, name: Any, tolerant: bool = True, cast: Any = None
) -> Array:
    """One small column for each row. Those that lack it count as 0, or as empty text."""
    own = {name: default[name]} if isinstance(default, Mapping) and name in default else None
    selection = Selection(name, cast=cast, default=own if isinstance(default, Mapping) else default)
    with contextlib.closing(RowSource(table, selection, {}, tolerant, verbose)) as source:
        store, field = source.store, source.layout[0]
        if not isinstance(field, Batched) or store.forms[name].shape:
            raise ArgumentError(f"Column {name!r} must have one number or text in each row.")
        return np.concatenate(
            [np.array(field.values(store.pick(indices))) for indices, _ in good_blocks(store)]
        )
