"""The source for tables and WebDataset shards, which are scanned into a `TableStore`."""

import contextlib
import os
import pickle
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.digest import digest_of
from keras_stream._util.signatures import VERSION_1, Signature
from keras_stream._util.trees import Array, Tree, leaves, spread
from keras_stream.columns.fields import TokenIds
from keras_stream.columns.listed.table import Name
from keras_stream.columns.plan import Plan
from keras_stream.columns.rows import Columns
from keras_stream.columns.selection import Selection, columns_in
from keras_stream.columns.source import RowSource
from keras_stream.columns.tables.cells import TEXT, Cells, ColumnRequest, ColumnRequests, ColumnType
from keras_stream.columns.tables.scan import check_columns
from keras_stream.columns.tables.store import TableStore, columns_of, forms_of
from keras_stream.columns.tables.table import Table
from keras_stream.columns.tables.written import written_cells
from keras_stream.errors import ArgumentError
from keras_stream.parts import NO_CLASS
from keras_stream.source import CacheSpace

_TOKENIZED_ROWS = 16


class TableColumns(Columns):
    """The columns of a table.

    Workers never need the table, so a pickle has it as bytes, or not at all if it is in memory.
    """

    def __init__(self, table: Table, verbose: bool = False) -> None:
        self.name, self.has_na_values = table.name, table.has_na_values
        self._verbose = verbose
        self._table: Table | bytes | None = table

    def __getstate__(self) -> dict[str, Any]:
        table = self._table
        if isinstance(table, Table):
            table = None if table.copies is None else pickle.dumps(table)
        return {**vars(self), "_table": table}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @property
    def table(self) -> Table:
        if self._table is None:
            raise ArgumentError(
                f"A sequence that was pickled has only the columns of {self.name} that it reads. "
                "Pass the values themselves in place of a column's name."
            )
        if isinstance(self._table, bytes):
            self._table = pickle.loads(self._table)
        assert isinstance(self._table, Table)
        return self._table

    def inputs_beside(self, taken: Sequence[Name]) -> list[Name]:
        # A name may have alternatives, or be that of a field.
        names = {name for column in taken for name in str(column).split(";")}
        names |= {name[:at] for name in names for at, letter in enumerate(name) if letter == "."}
        known = columns_of(self.table)
        if not (inputs := [column for column in known if str(column) not in names]):
            raise ArgumentError(f"No column is left for `x`: there are only {some_of(known)}.")
        return inputs

    def forms(self, hints: ColumnRequests, for_all: Mapping[Name, Any]) -> dict[Name, ColumnType]:
        filled = {column: hints[column]._replace(default=for_all[column]) for column in for_all}
        return forms_of(self.table, {**hints, **filled})

    def check(self, wants: ColumnRequests) -> None:
        check_columns(self.table, wants)

    def has_values(self, columns: Sequence[Name]) -> bool:
        for part in self.table.parts:
            wants = {column: ColumnRequest() for column in columns if part.has(column)}
            if not wants:
                continue
            with contextlib.closing(part.chunks(wants, [])) as chunks:  # type: ignore[type-var]
                if any(_has_value(cells) for _, chunk in chunks for cells in chunk.values()):
                    return True
        return False

    def with_key(self, wants: ColumnRequests) -> dict[Name, ColumnRequest]:
        """These columns, and the one that names the rows."""
        wants = dict(wants)
        if self.table.key_column:
            wants.setdefault(self.table.key_column, ColumnRequest(ColumnType(TEXT)))
        return wants

    def store(self, wants: ColumnRequests, targets: Collection[Name] = ()) -> TableStore:
        return TableStore(self.table, self.with_key(wants), self._verbose)


def _has_value(cells: Cells) -> bool:
    absent = cells.nulls
    if cells.form and cells.form.class_names and not cells.form.shape:
        absent = absent | (np.asarray(cells.values) == NO_CLASS)
    return bool(cells.problems) or not absent.all()


class TableSource(RowSource):
    """The rows of a table."""

    store: TableStore

    def __init__(
        self,
        table: Table,
        selection: Selection,
        decoding: dict[str, Any],
        tolerant: bool = False,
        verbose: bool = False,
        storage_options: Any = None,
    ) -> None:
        columns = TableColumns(table, verbose)
        plan = Plan(columns, selection)
        super().__init__(plan, decoding, tolerant, verbose, storage_options)
        self._label_mode = selection.label_mode
        self.read_options = table.options
        self.has_members = table.key_column is not None
        """True for WebDataset shards."""
        self._wants = columns.with_key(plan.wants)
        self._first_version_wants = self._wants | _first_version_targets(plan)

    def signature(self) -> Signature:
        store = self.store
        content = store.signature()
        old_wants = {name: _plain_want(want) for name, want in self._first_version_wants.items()}
        return {
            "kind": "table",
            "content": self.values_digest(0) if store.is_in_memory else content,
            "columns": self.tree,
            "filling": {name: [want.cast, want.default] for name, want in self._wants.items()},
            **({"impute": self.fitting()} if self.fitting() else {}),
            "vocabularies": self.vocabularies,
            "labels": [self.values_digest(1), self.values_digest(2)],
            "label tokens": self._some_label_tokens(),
            "label_mode": self._label_mode,
            "class_names": self.class_names,
            VERSION_1: {"paths": store.paths, "content": content, "wants": old_wants},
        }

    def written_cells(self, names: Sequence[Name], indices: Array) -> list[Array]:
        assert isinstance(self.all_columns, TableColumns)
        return written_cells(self.all_columns.table, names, indices)

    def values_digest(self, side: int) -> list[str]:
        """A digest of each column of x, y or the weights."""
        return self.store.column_digests(columns_in(self.tree[side]))

    def _some_label_tokens(self) -> list[Tree]:
        """What the tokenizers of the labels make of a few rows."""
        rows = self.store.pick_good(spread(len(self), _TOKENIZED_ROWS), ())
        if not rows.indices.size:
            return []
        return [
            field.values(rows) for field in leaves(self.fields[1]) if isinstance(field, TokenIds)
        ]

    def _stored_space(self) -> CacheSpace:
        store = self.store
        places = list(map(store.storage.identify, store.paths))
        if len(places) > 1:
            data = os.path.dirname(places[0])
        else:
            data = places[0] if places else store.name
        settings = digest_of(("" if places else store.version, self._wants))
        return CacheSpace(data, settings, store.version, files=tuple(places))

    def _stored_keys(self, indices: Array) -> list[bytes]:
        return [b"%d\0" % index for index in indices.tolist()]


def _first_version_targets(plan: Plan) -> dict[Name, ColumnRequest]:
    """Labels and weights as resume state of version 1 describes them: like any other column."""
    selection, wants = plan.selection, {}
    for column in columns_in(plan.tree[1:]):
        want, form = plan.wants[column], plan.form(column)
        if column not in selection.cast and column not in selection.categorical:
            want = want._replace(cast=None)
        if column not in selection.named_defaults:
            default = plan.default_for_all(form._replace(dtype=want.cast or form.dtype))
            want = want._replace(default=default)
        wants[column] = want
    return wants


def _plain_want(want: ColumnRequest) -> dict[str, Any]:
    assert want.form is not None
    return {
        **{name: value for name, value in want.form._asdict().items() if name != "date"},
        "cast": want.cast,
        "default": want.default,
        "is_coded": want.is_coded,
    }
