"""What a table or a set of WebDataset shards holds, with a guess at which columns are x and y."""

import contextlib
import functools
import itertools
import os
import re
from collections import Counter
from typing import Any

import numpy as np

from keras_stream._util.dtypes import STRING
from keras_stream._util.trees import Shape, exact_array, leaves, leaves_with_paths
from keras_stream.data.audio.source import AUDIO_FILES
from keras_stream.data.datasets.base import (
    LABEL_NAME,
    USUAL_IMAGE_SIZE,
    Dataset,
    Size,
    StoredSample,
    audio_needs,
    one_or_list,
    sized,
    spell_call,
    stored_clip,
    stored_image,
    tally,
)
from keras_stream.data.images.source import IMAGE_FILES
from keras_stream.data.lists.cells import as_number
from keras_stream.data.tables import opening
from keras_stream.data.tables.cells import NUMBERS, RECORDS, TEXT, Form, Want
from keras_stream.data.tables.media import Audio, Decoded, Images
from keras_stream.data.tables.selection import Selection
from keras_stream.data.tables.source import RowSource
from keras_stream.data.tables.store import columns_of, forms_of
from keras_stream.data.tables.table import Table
from keras_stream.errors import ArgumentError, DataError
from keras_stream.storage.choice import with_archives
from keras_stream.storage.local import WILDCARD

TABLE, WEBDATASET = "table", "webdataset"
_FILES_LOOKED_AT = 200
_NO_DATA = re.compile(r"\.(json|md|txt|py|ya?ml|crc)$|license$", re.IGNORECASE)


def kind_of(path: str, storage_options: Any = None) -> str | None:
    """Whether a path leads to a table, to WebDataset shards, or to neither."""
    storage = with_archives(path, storage_options)
    storage.tars_are_files = True
    named = opening.format_by_name(path) or opening.format_by_name(path.removesuffix(".zip"))
    if named == opening.TAR and storage.is_file(path):
        shard: Any = opening.open_shards(path, storage_options).parts[0]
        return WEBDATASET if shard.is_webdataset() else None
    if not named and storage.is_file(path):
        return TABLE if opening.format_of(storage, path) != opening.CSV else None
    if not named and WILDCARD.search(path) and not storage.is_folder(path):
        named = next(map(opening.format_by_name, storage.glob(path)), None)
    elif storage.is_folder(path):
        below = itertools.islice(opening.files_below(storage, path), _FILES_LOOKED_AT)
        votes = Counter(opening.format_by_name(it) for it in below if not _NO_DATA.search(it))
        named = max(votes, key=lambda it: (votes[it], it is None), default=None)
    return named and (WEBDATASET if named == opening.TAR else TABLE)


class RowDataset(Dataset):
    """Nulls are bad samples here, so that they can be counted and named."""

    layout = "rows"

    def __init__(self, path: str, kind: str, storage_options: Any = None, **flags: Any) -> None:
        self.path, self.kind, self._storage_options = path, kind, storage_options
        x, y, self._masks = (list(flags.get(name, ())) for name in ("x", "y", "mask"))
        self._directory = flags.get("directory")
        self._is_numbered = False
        self._table = (
            opening.open_shards(path, storage_options)
            if kind == WEBDATASET
            else self._open_table([*x, *y])
        )
        self._forms: dict[str, Form] = {}
        self.faults: dict[str, DataError] = {}
        self._find_forms([*x, *y] if x else list(dict.fromkeys([*self._columns(), *y])))
        if not self._forms or self.faults.keys() & {*x, *y}:
            raise next(iter(self.faults.values()), DataError(f"{path!r} has no columns."))
        self._defaults = {name: self._typed(name, text) for name, text in flags.get("default", ())}
        classes = [name for name, form in self._forms.items() if form.class_names]
        guessed = self._masks or classes or list(filter(LABEL_NAME.fullmatch, self._forms))
        self._y = y or [it for it in guessed if it not in x][: len(self._forms) > 1]
        self._rest = [name for name in self._forms if name not in self._y]
        self._all = self._source(self._rest, self._y, {}, probing=True)
        self._fields = {str(path[1]): it for path, it in leaves_with_paths(self._all.layout)}
        media = [it for it in self._rest if isinstance(self._fields[it], Decoded)]
        self._x = x or media or self._rest
        self.class_names = self._all.class_names or {}

    def _open_table(self, named: list[str]) -> Table:
        """Flags are text, so digits are the numbers of columns only where no header has them."""
        table = opening.open_table(self.path, self._storage_options, named=named)
        if named and all(map(str.isdecimal, named)):
            try:
                columns_of(table)
            except ArgumentError:
                self._is_numbered, numbers = True, list(map(int, named))
                return opening.open_table(self.path, self._storage_options, named=numbers)
        return table

    def _columns(self) -> list[str]:
        return list(map(str, columns_of(self._table)))

    def _find_forms(self, columns: list[str]) -> None:
        try:
            forms = forms_of(self._table, dict.fromkeys(columns, Want()))
        except DataError as error:
            for column in columns if columns[1:] else ():
                self._find_forms([column])
            self.faults.update({} if columns[1:] else {columns[0]: error})
            return
        for name, form in forms.items():
            if form.kind == RECORDS:
                self._find_forms([f"{name}.{field}" for field in form.fields])
            else:
                self._forms[str(name)] = form

    def _typed(self, name: str, text: str) -> Any:
        try:
            return as_number(text) if self._forms.get(name, Form(TEXT)).kind == NUMBERS else text
        except ValueError:
            raise ArgumentError(
                f"Column {name!r} holds numbers, so `--default` needs one. Received: {text!r}."
            ) from None

    def _arguments(self, x: Any, y: Any) -> dict[str, Any]:
        used = leaves(tuple(tuple(it) if isinstance(it, list) else it for it in (x, y)))
        given = {
            "x": x,
            "y": y,
            "default": {
                n: it for n, it in self._defaults.items() if n in used or n not in self._forms
            },
            "masks": [name for name in self._masks if name in used or name not in self._forms],
            "directory": self._directory,
        }
        return {name: value for name, value in given.items() if value}

    def _source(self, x: Any, y: Any, decoding: dict[str, Any], probing: bool = False) -> RowSource:
        selection = Selection(**self._arguments(x, y), is_probing=probing)
        return RowSource(self._table, selection, decoding, True, True, self._storage_options)

    def _of_kind(self, kind: Any, names: Any) -> dict[str, Any]:
        return {name: it for name in names if isinstance(it := self._fields.get(name), kind)}

    def __len__(self) -> int:
        return len(self._all)

    @functools.cached_property
    def needed(self) -> dict[str, Any]:
        clips = self._of_kind(Audio, self._forms).values()
        return audio_needs([form for it in clips for form in it.reader.forms])

    def image_size(self, asked: Size = None) -> Size:
        images = self._of_kind(Images, [*self._x, *self._y]).values()
        varies = any(it.reader.varying_axes for it in images)
        return asked if asked and images else USUAL_IMAGE_SIZE if varies else None

    def source(self, size: Size = None, whole: bool = False) -> RowSource:
        if not whole:
            options = self.needed | sized(size)
            return self._source(one_or_list(self._x), one_or_list(self._y), options)
        # Images that stay encoded are decoded only as a test, which any number of bands passes.
        any_bands = {"color_mode": None} if self._of_kind(Images, self._forms) and not size else {}
        return self._source(self._rest, self._y, self.needed | sized(size) | any_bands)

    def python(self, size: Size = None, **options: Any) -> str | None:
        spell = int if self._is_numbered else str
        keywords = self._arguments(*(one_or_list([*map(spell, it)]) for it in (self._x, self._y)))
        if self._all.store.bad_counts.keys() & {*self._x, *self._y}:
            keywords["on_error"] = "skip"
        keywords |= sized(self.image_size(size)) | self.needed | options
        name = "TableSequence" if self.kind == TABLE else "WebDatasetSequence"
        return spell_call(name, self.path, **keywords)

    def key(self, index: int) -> str:
        return self._all.key(index)

    def close(self) -> None:
        self._all.close()

    def _files(self, index: int, kind: Any) -> dict[str, bytes]:
        self._all.store.check(indices := np.array([index]))
        row = self._all.store.pick(indices)
        return {name: it.files.read(row) for name, it in self._of_kind(kind, self._forms).items()}

    def read(self, index: int) -> bytes:
        return b"".join(self._files(index, Decoded).values())

    def image_files(self, index: int) -> dict[str, Any]:
        return self._files(index, Images)

    def stored(self, index: int) -> StoredSample:
        images, clips = self._files(index, Images), self._files(index, Audio)
        decoded = {name: stored_image(it) for name, it in images.items()}
        decoded |= {name: stored_clip(it) for name, it in clips.items()}
        values = {name: it[0] for name, it in decoded.items()}
        row = self._all.store.pick(np.array([index]))
        for name, field in self._fields.items():
            if name not in values:
                own = field.files.read(row) if hasattr(field, "files") else field.values(row)[0]
                values[name] = np.array(own, object) if isinstance(own, bytes) else exact_array(own)
        x: Any = {name: [images.get(name, values.get(name))] for name in sorted(self._inputs)}
        form = ", ".join(it[1] for it in decoded.values())
        return StoredSample(
            x, {it: values[it] for it in self._y if it in values}, values.values(), form
        )

    @property
    def _inputs(self) -> list[str]:
        return [name for name in self._x if name in self._forms] or self._rest

    @property
    def input_types(self) -> dict[str, tuple[str, Shape]]:
        return {name: self._type(name) for name in sorted(self._inputs)}

    def _type(self, name: str) -> tuple[str, Shape]:
        field, form = self._fields[name], self._all.store.forms[name]
        if isinstance(field, Decoded):
            return "images" if isinstance(field, Images) else "audio", ()
        return form.dtype or STRING, form.shape

    def describe(self) -> dict[str, Any]:
        table, columns = self._table, {}
        for name, form in self._forms.items():
            dtype, shape = self._type(name)
            field = self._fields[name]
            headers = field.reader.headers if isinstance(field, Images) else ()
            columns[name] = {
                "dtype": form.kind
                if form.kind != NUMBERS and dtype not in ("images", "audio")
                else dtype,
                "shape": shape,
                "images": tally(f"{it.format} {it.height}x{it.width} {it.dtype}" for it in headers),
                "class_names": field.class_names or form.class_names,
                "missing": self._all.store.bad_counts.get(name, 0),
            }
        return {
            "samples": len(self),
            "files": len(table.paths),
            "bytes": sum(table.storage.stamp(path)[0] for path in table.paths),
            "columns": columns,
            "unread": list(self.faults.values()),
            "notes": list(self._notes()),
        }

    def _notes(self) -> Any:
        for name, form in self._forms.items():
            if form == Form(TEXT) and name not in self._y:
                with contextlib.suppress(DataError):
                    first = self._fields[name].values(self._all.store.pick(np.array([0])))[0]
                    if os.path.splitext(first)[1].lower() in _MEDIA_ENDINGS:
                        yield f"To read the files that {name!r} names: --path-column {name}"


_MEDIA_ENDINGS = IMAGE_FILES.extensions + AUDIO_FILES.extensions
