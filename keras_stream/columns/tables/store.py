"""The wanted columns of a table, by row number. It needs none of the formats' libraries."""

import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from keras_stream._util.checks import counted, some_of
from keras_stream._util.digest import digest_of, hash_names, row_identities
from keras_stream._util.dtypes import as_dtype
from keras_stream._util.signatures import as_bytes, rows_to_compare
from keras_stream._util.trees import Array, in_blocks
from keras_stream.columns.conventions import Conventions
from keras_stream.columns.dates.reading import GIVE_FORMAT
from keras_stream.columns.listed.table import Name
from keras_stream.columns.rows import Rows, Store
from keras_stream.columns.tables.cells import NUMBERS, TEXT, ColumnRequests, ColumnType
from keras_stream.columns.tables.scan import TEXT_END, Scan, find_forms
from keras_stream.columns.tables.table import Table
from keras_stream.errors import DataError, Fix, warn
from keras_stream.storage.derived import Facts
from keras_stream.storage.extent import Extent, Held
from keras_stream.storage.paths import files_signature
from keras_stream.storage.space import Space

_DIGEST_BLOCK_BYTES = 8 << 20
_SCAN_VERSION = 3
"""It rises when a scan gives other facts, so that kept ones are made anew."""


def _kept(table: Table, what: object, build: Callable[[], Facts]) -> Facts:
    return table.copies.facts(digest_of((what, table.version)), build) if table.copies else build()


def columns_of(table: Table) -> list[Any]:
    return list(_kept(table, "columns", lambda: {"all": table.parts[0].columns()})["all"])


def forms_of(table: Table, wants: ColumnRequests) -> dict[Name, ColumnType]:
    def find() -> Facts:
        forms = find_forms(table, wants)
        return {"forms": [forms[name] for name in wants]}

    found = _kept(table, ("forms", dict(wants)), find)["forms"]
    return dict(zip(wants, map(ColumnType.from_json, found), strict=True))


def _scanned(table: Table, wants: ColumnRequests, verbose: bool) -> tuple[Facts, Extent]:
    if table.copies is None:
        facts = Scan(table, wants, held := io.BytesIO()).run(verbose)
        content = digest_of((np.frombuffer(held.getbuffer(), np.uint8), facts["codes"]))
        return facts | {"content": content}, Held(held.getbuffer())
    what = digest_of((_SCAN_VERSION, dict(wants), table.version))
    facts, extent = table.copies.load(("facts", what)), table.copies.extent(what)  # type: ignore[assignment]
    while facts is None or extent is None or extent.size != facts["size"]:
        with table.copies.writing(what) as copy:
            facts = Scan(table, wants, copy).run(verbose) | {"size": copy.tell()}
        # Now, since the files may have changed by the time that resume state asks for it.
        facts["signature"] = files_signature(table.storage, table.paths)
        table.copies.save(("facts", what), facts)
        extent = table.copies.extent(what)
    return facts, extent


class TableStore(Store):
    """Some columns of a table, which it scans unless an earlier run has. `wants` have forms."""

    def __init__(self, table: Table, wants: ColumnRequests, verbose: bool = False) -> None:
        facts, copy = _scanned(table, wants, verbose)
        if not facts["counts"].sum():
            raise DataError(f"{table.name} has no rows.")
        self.name, self.storage, self.paths = table.name, table.storage, table.paths
        self.space = Space([*table.extents, copy])
        self._key_column = table.key_column
        self._columns = list(wants)
        self._coded = {name for name, want in wants.items() if want.is_coded}
        self._file_firsts = np.cumsum([0, *facts["counts"]])
        self._firsts = facts["firsts"]
        self._blocks = [np.dtype(list(map(tuple, block))) for block in facts["blocks"]]
        self._origins = []
        """The base address of each block and chunk: row r is at base + r * itemsize. Equal
        bases are stored once."""
        for block, addresses in zip(self._blocks, facts["addresses"], strict=True):
            origins = addresses - self._firsts * block.itemsize
            self._origins.append(origins[:1] if (origins == origins[0]).all() else origins)
        self._fields = {
            self._columns[int(field)]: (number, field)
            for number, block in enumerate(self._blocks)
            for field in block.names or ()
        }
        (self.bad, self._why), self._problems = facts["bad"], facts["problems"]
        self._bad_lines = facts["bad lines"]
        self.bad_counts = {self._columns[int(at)]: n for at, n in facts["bad counts"].items()}
        self.linked = [self._columns[at] for at in facts["linked"]]
        self.codes: dict[Name, list[str]] = dict(zip(wants, facts["codes"], strict=True))
        self.forms: dict[Name, ColumnType] = {}
        for (name, want), length in zip(wants.items(), facts["lengths"], strict=True):
            form = want.form
            assert form is not None
            if want.is_coded or form.kind == NUMBERS:
                dtype = "int32" if want.is_coded else want.cast or form.dtype
                shape = (length or None, *form.shape[1:]) if form.shape else ()
                form = form._replace(kind=NUMBERS, dtype=dtype, shape=shape)
            self.forms[name] = form
        marks = {name: mark for name, mark in zip(wants, facts["decimals"], strict=True) if mark}
        shown = Conventions(facts["delimiter"], marks, facts["encoding"], facts["usual mark"])
        self.conventions = table.options.earlier or shown
        """Those with which further rows are read."""
        self.warnings: list[str] = facts["warnings"]
        self.version: str = facts.get("content") or digest_of(table.version)
        self._signature = facts.get("content") or table.fingerprint or facts["signature"]
        self.is_in_memory = "content" in facts

    def __len__(self) -> int:
        return int(self._file_firsts[-1])

    def tell(self, tolerant: bool) -> None:
        for message in self.warnings:
            warn(message)
        if len(self.bad) and not tolerant:
            error, others = self.problem(first := int(self.bad[0])), list(self.bad_counts)[1:]
            more = f" The columns with such rows are {some_of(self.bad_counts)}." if others else ""
            raise DataError(
                f"{counted(len(self.bad), 'row')} of {self.name} cannot be read. In "
                f"{self.place(first)}, {error.problem}{more}",
                *error.fixes,
                Fix("on_error", '"skip"', "to leave those rows out"),
            )

    def problem(self, index: int) -> DataError:
        number, text, argument = self._problems[self._why[self.bad.searchsorted(index)]]
        column = self._columns[number]
        fixes = {
            "default": Fix("default", f"{{{column!r}: ...}}", "to fill such cells", str(column)),
            "cast": Fix("cast", f"{{{column!r}: ...}}", "with a type that holds all its values"),
            GIVE_FORMAT.argument: GIVE_FORMAT,
        }
        problem = f"column {column!r} {text}."
        return DataError(problem, fixes[argument]) if argument else DataError(problem)

    def are_bad(self, indices: Array) -> Array:
        if not len(self.bad):
            return np.zeros(len(indices), bool)
        return np.asarray(self.bad.take(self.bad.searchsorted(indices), mode="clip") == indices)

    def check(self, indices: Array) -> None:
        if len(self.bad) and (bad := indices[self.are_bad(indices)]).size:
            raise self.problem(int(bad[0]))

    def pick(self, indices: Array) -> "TableRows":
        return TableRows(self, indices)

    def expect(self, indices: Array, files: Sequence[Name]) -> None:
        rows = self.pick(indices)
        for column in files:
            spans = rows.cells(column)
            self.space.expect(spans[:, 0], np.abs(spans[:, 1]))

    def file_of(self, indices: Any) -> Any:
        return self._file_firsts.searchsorted(indices, "right") - 1

    def place(self, index: int) -> str:
        if self._key_column:
            return f"the sample {self.key(index)!r}"
        file = self.file_of(index)
        where = f" of {self.paths[file]!r}" if self.paths[1:] else ""
        line = ""
        if self.are_bad(np.array([index]))[0]:
            number = self._bad_lines[self.bad.searchsorted(index)]
            line = f", on line {number}" if number else ""
        return f"row {index - self._file_firsts[file]:,}{where} (counted from 0){line}"

    def key(self, index: int) -> str:
        if not self.paths:
            return str(index)
        path = self.paths[file := self.file_of(index)]
        if self._key_column:
            return f"{path}/{self.pick(np.array([index])).contents(self._key_column)[0].decode()}"
        return f"{path}#{index - self._file_firsts[file]}"

    def identities(self, indices: Array) -> Array:
        if not self.paths:
            return indices
        files = self.file_of(indices)
        return row_identities(self.paths, files, indices - self._file_firsts[files])

    def signature(self) -> object:
        return self._signature

    def column_digests(self, columns: Sequence[Name]) -> list[str]:
        """For each column, a digest of what its good cells hold, however they are stored."""
        if not columns:
            return []
        good = np.flatnonzero(~self.are_bad(np.arange(len(self))))
        states = {column: xxhash.xxh3_128() for column in columns}
        names = {
            column: hash_names(text.encode(errors="replace") for text in self.codes[column])
            for column in self._coded.intersection(columns)
        }
        forms = {column: self.forms[column] for column in columns}
        sizes = {name: 0 for name, form in forms.items() if form.kind != NUMBERS or form.shape}
        for rows in self._in_blocks(good):
            for column in columns:  # They share their records, which are read once.
                cells = rows.cells(column)
                if column in sizes:
                    sizes[column] += int(np.abs(cells[:, 1]).sum())
                else:
                    states[column].update(
                        as_bytes(names[column][cells] if column in names else cells)
                    )
        for column, size in sizes.items():
            compared = good[rows_to_compare(len(good), size)]
            for rows in self._in_blocks(compared, size // max(1, len(good))):
                for content in rows.contents(column):
                    if column in names:
                        content = names[column][np.frombuffer(content, np.int32)].tobytes()
                    states[column].update(b"%d %b" % (len(content), content))
        return [states[column].hexdigest() for column in columns]

    def _in_blocks(self, indices: Array, content_bytes: int = 0) -> Iterator["TableRows"]:
        row_bytes = content_bytes + sum(block.itemsize for block in self._blocks)
        step = max(1, _DIGEST_BLOCK_BYTES // row_bytes)
        return map(self.pick, in_blocks(indices, step))

    def close(self) -> None:
        self.space.close()
        self.storage.close()


class TableRows(Rows):
    """Some rows of a table. Each record of theirs is read once, when a column first needs it."""

    def __init__(self, store: TableStore, indices: Array) -> None:
        self._store, self.indices = store, indices
        self._records: dict[int, Array] = {}

    def cells(self, column: Name) -> Array:
        """Single numbers; for anything else, each address and size."""
        number, field = self._store._fields[column]
        return self._record(number)[field]

    def _record(self, number: int) -> Array:
        if number not in self._records:
            store, block = self._store, self._store._blocks[number]
            origins = store._origins[number]
            chunks = (
                store._firsts.searchsorted(self.indices, "right") - 1 if origins[1:].size else 0
            )
            addresses = origins[chunks] + self.indices.astype(np.int64) * block.itemsize
            self._records[number] = store.space.gather(addresses, block.itemsize).view(block)[:, 0]
        return self._records[number]

    def side_by_side(self, columns: Sequence[Name], dtype: np.dtype[Any]) -> Array | None:
        """Single numbers as rows, without a copy, if they are stored next to each other."""
        numbers, fields = zip(*map(self._store._fields.__getitem__, columns), strict=True)
        layout: Any = self._store._blocks[numbers[0]].fields
        start = layout[fields[0]][1]
        expected = [(dtype, start + at * dtype.itemsize) for at in range(len(fields))]
        if list(map(layout.get, fields)) != expected:
            return None
        record = self._record(numbers[0])
        rows = record[:, None].view(np.uint8)
        return rows[:, start : start + len(fields) * dtype.itemsize].view(dtype)

    def contents(self, column: Name) -> list[bytes]:
        spans = self.cells(column)
        return self._store.space.read_each(spans[:, 0], np.abs(spans[:, 1]))

    def file(self, column: Name) -> bytes:
        return self.contents(column)[0]

    def link(self, column: Name) -> str | None:
        return self.file(column).decode() if self.cells(column)[0, 1] < 0 else None

    def strings(self, column: Name) -> Any:
        form, contents = self._store.forms[column], self.contents(column)
        if form.shape:
            lists = (content.split(TEXT_END)[:-1] for content in contents)
            return [np.array(list(map(bytes.decode, texts)), object) for texts in lists]
        return np.fromiter(map(bytes.decode, contents) if form.kind == TEXT else contents, object)

    def numbers(self, column: Name) -> Any:
        form = self._store.forms[column]
        if not form.shape:
            return self.cells(column)
        dtype = as_dtype(form.dtype)
        inner: Any = form.shape[1:]
        if form.shape[0] is None:
            contents = self.contents(column)
            return [np.frombuffer(content, dtype).reshape(-1, *inner) for content in contents]
        shape: Any = form.shape
        width = int(np.prod(shape)) * dtype.itemsize
        rows = self._store.space.gather(self.cells(column)[:, 0], width)
        return rows.view(dtype).reshape(-1, *shape)
