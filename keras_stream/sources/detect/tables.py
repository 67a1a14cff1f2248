"""The call for a table or for WebDataset shards, with a guess at which columns are x and y."""

import dataclasses
import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keras_stream.columns.listed.cells import as_number
from keras_stream.columns.tables.cells import NUMBERS, RECORDS, TEXT, ColumnRequest, ColumnType
from keras_stream.columns.tables.store import columns_of, forms_of
from keras_stream.columns.tables.table import Table
from keras_stream.errors import ArgumentError, DataError
from keras_stream.formats import table_files, tables
from keras_stream.formats.arrays.named import LABEL_NAME
from keras_stream.sources.arguments import argument_types
from keras_stream.sources.detect.call import Call, OpenCall, RunOptions
from keras_stream.sources.detect.found import (
    USUAL_IMAGE_SIZE,
    Choice,
    Found,
    Hints,
    Layout,
    given,
    one_or_list,
    run_with_guessed_labels,
)
from keras_stream.sources.detect.stored import (
    decoding_for,
    image_paths,
    media_paths,
    run_with_any_clips,
)
from keras_stream.storage.choice import with_archives
from keras_stream.storage.local import WILDCARD

TABLE, WEBDATASET = "table", "webdataset"
_SEQUENCES = {TABLE: "TableSequence", WEBDATASET: "WebDatasetSequence"}
_FILES_LOOKED_AT = 200
_NO_DATA = re.compile(r"\.(json|md|txt|py|ya?ml|crc)$|license$|[/\\]_[^/\\]*$", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class FoundTable(Found):
    """A table, or WebDataset shards."""

    table: Table
    forms: Mapping[str, ColumnType]
    """What each column that can be read holds."""


def kind_of_rows(path: str, storage_options: Any = None) -> str | None:
    """`TABLE` or `WEBDATASET`, or `None` if the path leads to neither."""
    storage = with_archives(path, storage_options)
    storage.tars_are_files = True
    named = table_files.format_by_name(path) or table_files.format_by_name(
        path.removesuffix(".zip")
    )
    if named == table_files.TAR and storage.is_file(path):
        shard: Any = tables.open_shards(path, storage_options).parts[0]
        return WEBDATASET if shard.stored.is_webdataset() else None
    if not named and storage.is_file(path):
        return TABLE if table_files.format_of(storage, path) != table_files.CSV else None
    if storage.is_folder(path):
        files = itertools.islice(table_files.files_below(storage, path), _FILES_LOOKED_AT)
        votes = Counter(
            table_files.format_by_name(file) for file in files if not _NO_DATA.search(file)
        )
        named = max(votes, key=lambda kind: (votes[kind], kind is None), default=None)
    elif not named and WILDCARD.search(path):
        named = next(map(table_files.format_by_name, storage.glob(path)), None)
    if named is None:
        return None
    return WEBDATASET if named == table_files.TAR else TABLE


def detect_table(path: str, kind: str, hints: Hints, options: RunOptions) -> FoundTable:
    columns = _Columns(path, kind, hints, options)
    whole, y = _read_everything(columns, hints, options)

    media = {place[-1] for place in media_paths(whole.source)}
    rest = [name for name in columns.forms if name not in y]
    x = hints.x or [name for name in rest if name in media] or rest
    choice = Choice(columns.with_fields(x), columns.with_fields(y), hints.leave_labels_open)
    x_and_y = {*choice.x, *choice.y}
    images = [place for place in image_paths(whole.source) if place[-1] in x_and_y]
    vary_in_size = any(whole.source.parts[place].varying for place in images)
    decoding = decoding_for(whole, x_and_y)
    return FoundTable(
        path,
        kind,
        Layout.ROWS,
        options,
        whole.with_decoding(**decoding),
        columns.table,
        columns.forms,
        chosen=columns.call(x, y).with_options(**decoding),
        choice=choice,
        usual_size=USUAL_IMAGE_SIZE if vary_in_size else None,
        faults=columns.faults,
    )


def _read_everything(
    columns: "_Columns", hints: Hints, options: RunOptions
) -> tuple[OpenCall, Sequence[str]]:
    """The call that reads all columns, and the names of y.

    Only classes go through the rule for labels, so that numbers keep their stored type.
    """
    y = hints.y or columns.guess_y()
    forms = {
        name: columns.forms[name] for name in y if name in columns.forms and name not in hints.x
    }
    classes = [name for name, form in forms.items() if hints.label_mode or _has_names(form)]
    others = [name for name in columns.forms if name not in y]
    others += [name for name in columns.with_fields(y) if name not in classes]
    if not others:
        raise ArgumentError(f"No column of {columns.table.name} is left for `x`.")
    call = columns.call(others, classes, as_dicts=True)
    if not hints.leave_labels_open:
        return run_with_any_clips(call, options), y
    unlabelled = columns.call(list(columns.forms), [], as_dicts=True)
    whole = run_with_guessed_labels(call, unlabelled, options)
    return whole, [] if classes and "y" not in whole.call.keywords else y


def _has_names(form: ColumnType) -> bool:
    return form.kind == TEXT or bool(form.class_names)


class _Columns:
    """What each column of a table holds. A field of a record counts as a column."""

    def __init__(self, path: str, kind: str, hints: Hints, options: RunOptions) -> None:
        self._path, self._kind, self._hints = path, kind, hints
        self._are_numbered = False
        named = [*hints.x, *hints.y]
        if kind == WEBDATASET:
            self.table = tables.open_shards(path, options.storage_options)
        else:
            self.table = self._open_table(named, options)
        self.forms: dict[str, ColumnType] = {}
        self.faults: dict[str, DataError] = {}
        wanted = named if hints.x else [*map(str, columns_of(self.table)), *hints.y]
        self._find_forms(list(dict.fromkeys(wanted)))
        if not self.forms or self.faults.keys() & set(named):
            faults = [self.faults[name] for name in [*named, *self.faults] if name in self.faults]
            raise faults[0] if faults else DataError(f"{path!r} has no columns.")
        self._defaults = {name: self._typed(name, text) for name, text in hints.default}

    def _open_table(self, named: list[str], options: RunOptions) -> Table:
        keywords = options.keywords_among(argument_types(tables.open_table))
        open_table = functools.partial(
            tables.open_table, self._path, options.storage_options, **keywords
        )
        # Flags are text, so digits are the numbers of columns only where no header has them.
        table = open_table(named=named)
        if named and all(map(str.isdecimal, named)):
            try:
                columns_of(table)
            except ArgumentError:
                self._are_numbered = True
                return open_table(named=list(map(int, named)))
        return table

    def _find_forms(self, names: list[str]) -> None:
        try:
            forms = forms_of(self.table, dict.fromkeys(names, ColumnRequest()))
        except DataError as error:
            if len(names) == 1:
                self.faults[names[0]] = error
            else:  # Halving finds a few bad columns among many in a few steps.
                self._find_forms(names[: len(names) // 2])
                self._find_forms(names[len(names) // 2 :])
            return
        for name, form in forms.items():
            if form.kind == RECORDS:
                self._find_forms([f"{name}.{field}" for field in form.fields])
            else:
                self.forms[str(name)] = form

    def _typed(self, name: str, text: str) -> Any:
        """The text of `--default`, as the kind of value that the column holds."""
        if name not in self.forms or self.forms[name].kind != NUMBERS:
            return text
        try:
            return as_number(text)
        except ValueError:
            raise ArgumentError(
                f"Column {name!r} holds numbers, so `--default` needs one. Received: {text!r}."
            ) from None

    def guess_y(self) -> list[str]:
        """The mask, else a column with class names, else one that is named like a label."""
        if len(self.forms) < 2:
            return []
        with_classes = [name for name, form in self.forms.items() if form.class_names]
        named = [name for name in self.forms if LABEL_NAME.fullmatch(name)]
        candidates = self._hints.mask or with_classes or named
        return [name for name in candidates if name not in self._hints.x][:1]

    def with_fields(self, names: Sequence[str]) -> list[str]:
        """The names, with the fields of each column of records in its place."""
        columns = []
        for name in names:
            if name in self.forms:
                columns.append(name)
            else:
                columns += [field for field in self.forms if field.startswith(f"{name}.")]
        return columns

    def call(self, x: Sequence[str], y: Sequence[str], as_dicts: bool = False) -> Call:
        """The call that reads these columns. With `as_dicts`, also a lone one is in a dict."""
        as_argument: Callable[[list[Any]], Any] = list if as_dicts else one_or_list
        unused = self.forms.keys() - {*self.with_fields(x), *self.with_fields(y)}
        defaults = self._defaults.items()
        keywords = given(
            x=as_argument([self._key(name) for name in x]),
            y=as_argument([self._key(name) for name in y]),
            label_mode=self._hints.label_mode,
            default={self._key(name): value for name, value in defaults if name not in unused},
            masks=[name for name in self._hints.mask if name not in unused],
            directory=self._hints.directory,
        )
        return Call.of(_SEQUENCES[self._kind], self._path, **keywords)

    def _key(self, name: str) -> str | int:
        return int(name) if self._are_numbered and name.isdecimal() else name
