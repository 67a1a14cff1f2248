"""CSV and JSON Lines files, which are read from start to end."""

import contextlib
import io
import json
import lzma
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from keras_stream._util.checks import in_bytes
from keras_stream._util.contents import stand_in
from keras_stream._util.trees import Array
from keras_stream.data.lists import delimited
from keras_stream.data.lists.table import Name, loosely, place_of
from keras_stream.data.tables.arrow_files import as_damage
from keras_stream.data.tables.cells import CHUNK_BYTES, Problem, Wants
from keras_stream.data.tables.csv_cells import Spelling, from_text
from keras_stream.data.tables.python_cells import field_of, from_python
from keras_stream.data.tables.table import Chunk, TablePart
from keras_stream.errors import DataError, Fix
from keras_stream.storage import members
from keras_stream.storage.local import Storage

_CODECS = {b"\x1f\x8b": "gzip", b"BZh91AY&SY": "bz2", b"\x28\xb5\x2f\xfd": "zstd"}
_HEAD_BYTES, _BLOCK_BYTES = 1 << 20, 8 << 20
_JSON_ROWS = 10_000
_LONGEST_JSON = 1 << 30


class CsvOptions(NamedTuple):
    """See `TableSequence` for what each one means."""

    delimiter: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    na_values: Sequence[str] | None = None
    named: Sequence[Name] = ()
    """The columns that the user has named, by which the header is found."""


class _TextFile(TablePart):
    """It may be compressed."""

    def __init__(self, name: str, storage: Storage, options: CsvOptions) -> None:
        self.name, self._storage, self._options = name, storage, options

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            opened: Any = self._storage.open(self.name)
        except DataError as error:
            raise error.within(f"Could not read {self.name!r}: ") from None
        with opened as file, as_damage(self.name):
            head = file.read(256)
            file.seek(0)
            if what := stand_in(head):
                raise DataError(f"{self.name!r} is {what}.")
            if codec := next((it for start, it in _CODECS.items() if head.startswith(start)), None):
                yield io.BufferedReader(pa.input_stream(file, compression=codec))
            elif head.startswith(b"\xfd7zXZ"):
                with members.as_damage(self.name), lzma.open(file) as stream:
                    yield stream
            else:
                yield file if hasattr(file, "peek") else io.BufferedReader(file)


class JsonFile(_TextFile):
    """A record on each line, or one list of all records."""

    def _records(self) -> Iterator[list[Any]]:
        with self._open() as file:
            marked = file.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff")
            encoding = self._options.encoding or ("utf-16" if marked else "utf-8-sig")
            text = io.TextIOWrapper(file, encoding, "surrogateescape")
            records, size = list[Any](), 0
            for number, line in enumerate(iter(lambda: text.readline(_LONGEST_JSON), ""), 1):
                if not (records or size) and line.lstrip().startswith("["):
                    yield from self._listed(line + text.read(_LONGEST_JSON - len(line)))
                    return
                records += [_record(line, number)] if line.strip() else []
                size += len(line.strip())
                if len(records) == _JSON_ROWS or size > CHUNK_BYTES:
                    yield records
                    records, size = [], 1
            yield from [records] * bool(records)

    def _listed(self, text: str) -> Iterator[list[Any]]:
        try:
            records = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise DataError(
                f"{self.name!r} has neither a record on each line, nor one list of records within "
                f"the limit of {in_bytes(_LONGEST_JSON)} ({error})."
            ) from None
        for start in range(0, len(records), _JSON_ROWS):
            yield [_checked(it, "it") for it in records[start : start + _JSON_ROWS]]

    def columns(self) -> list[str]:
        records = next(self._records(), [])
        if records and all(isinstance(it, Problem) for it in records):
            raise DataError(f"{self.name!r} {records[0].text}. Save one record on each line.")
        return list({key: 0 for it in records if isinstance(it, dict) for key in it})

    def chunks(self, wants: Wants, warnings: list[str]) -> Iterator[Chunk]:
        for records in self._records():
            cells = {}
            for name, want in wants.items():
                values = [it if isinstance(it, Problem) else field_of(it, name) for it in records]
                with self.naming(name):
                    cells[name] = from_python(values, want)
            yield len(records), cells


def _record(line: str, number: int) -> Any:
    try:
        return _checked(json.loads(line.encode()), f"line {number:,}")
    except UnicodeError:
        return Problem(f"cannot be read: line {number:,} is not UTF-8", "encoding")
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        return Problem(f"cannot be read: line {number:,} is no whole JSON record ({cause})")


def _checked(record: Any, where: str) -> Any:
    if isinstance(record, dict):
        return record
    return Problem(f"cannot be read: {where} holds {record!r:.40}, which is no record")


class CsvFile(_TextFile):
    """Its start tells the encoding, the delimiter and the header. All cells are read as text."""

    def _layout(self, warnings: list[str]) -> delimited.Start:
        with self._open() as file:
            head = file.read(_HEAD_BYTES)
        delimiter, encoding, _, _, named = self._options
        is_whole = len(head) < _HEAD_BYTES
        return delimited.read_start(head, is_whole, self.name, named, delimiter, encoding, warnings)

    def columns(self) -> list[Any]:
        start = self._layout([])
        return [it for it in start.header if it] if start.header else list(range(start.width))

    def has(self, column: Name) -> bool:
        return isinstance(column, int) or loosely(column) in map(loosely, self.columns())

    def chunks(self, wants: Wants, warnings: list[str]) -> Iterator[Chunk]:
        start = self._layout(warnings)
        header, last = start.header or [], str(start.width - 1)
        places = {
            name: place_of(name, header, repr(self.name))
            if header and isinstance(name, str)
            else name
            for name in wants
        }
        used = sorted({*map(str, places.values()), "0", last})
        spelling = Spelling(start.delimiter, self._options.decimal, self._options.na_values)
        for rows in _samples_of(self._batches(start, used), header, start.width):
            self._check_quotes(rows, last, start, warnings)
            cells = {}
            for name, want in wants.items():
                with self.naming(name):
                    cells[name], doubt = from_text(rows.column(str(places[name])), want, spelling)
                warnings += [f"Column {name!r} {doubt}"] * bool(doubt)
            yield rows.num_rows, cells

    def _batches(self, start: delimited.Start, used: list[str]) -> Iterator[Any]:
        wrong = []

        def judge(row: Any) -> str:
            is_remark = row.text[:1] == "#" and (row.text[1:2] in " #" or row.actual_columns == 1)
            if is_remark or not row.text.strip(f" \t\r\0\x1a{start.delimiter}"):
                return "skip"
            wrong.append(row)
            return "error"

        names = list(map(str, range(start.width)))
        encoding = "utf8" if start.encoding == "utf_8" else start.encoding
        reading = pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=_BLOCK_BYTES,
            skip_rows=start.body_at,
            column_names=names,
            encoding=encoding,
        )
        parsing = pyarrow.csv.ParseOptions(
            delimiter=start.delimiter,
            quote_char=start.quote,
            newlines_in_values=True,
            ignore_empty_lines=start.width > 1,  # That is how one empty cell is saved.
            invalid_row_handler=judge,
        )
        converting = pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(used, pa.string()), include_columns=used
        )
        with self._open() as file:
            try:
                batches = pyarrow.csv.open_csv(file, reading, parsing, converting)
                yield from batches
            except (pa.ArrowInvalid, UnicodeError) as error:
                if wrong:
                    raise DataError(
                        f"Line {wrong[0].number} of {self.name!r} has {wrong[0].actual_columns} "
                        f"cells, but the others have {start.width}: {wrong[0].text!r:.200}. Put "
                        f"quotes around cells with {start.delimiter!r}, and close every quote.",
                        Fix("delimiter", purpose="if the cells are separated by something else"),
                    ) from None
                if isinstance(error, UnicodeError) or "UTF8" in str(error):
                    raise DataError(
                        f"{self.name!r} starts as {start.encoding} text, but goes on otherwise.",
                        Fix("encoding", purpose="with the one that it has"),
                    ) from None
                if start.has_rows:
                    raise

    def _check_quotes(
        self, rows: Any, last: str, start: delimited.Start, warnings: list[str]
    ) -> None:
        """One quote that never closes shows in the last column; two stray ones, in any."""
        mark, more = re.escape(start.delimiter), min(start.width - 1, 999)
        row = rf"\n([^\n{mark}]*{mark}){{{more}}}[^\n]*"
        # Prose has commas by chance, but no tabs.
        patterns = dict.fromkeys(rows.schema.names * (start.delimiter == "\t"), r"\t[^\n]*\n")
        for name, pattern in (patterns | {last: rf"\A[^\n]*({row})+\n?\z"}).items() if more else ():
            cells = rows.column(name)
            cells = cells.filter(pc.match_substring(cells, "\n"))
            warnings += [
                f"A quoted cell of {self.name!r} runs over lines that look like rows of their own: "
                f'{it!r:.200}. If a quote there is stray, write it as "" and quote its cell.'
                for it in cells.filter(pc.match_substring_regex(cells, pattern))[:1].to_pylist()
            ]


def _matching(rows: Any, expected: list[str]) -> Array:
    matches = np.full(rows.num_rows, True)
    for name in rows.schema.names:
        if matches.any():
            cells = pc.utf8_trim(rows.column(name), " \ufeff")
            matches &= np.asarray(pc.equal(cells, expected[int(name)]))
    return matches


def _samples_of(batches: Iterator[Any], header: list[str], width: int) -> Iterator[Any]:
    """Without the header where it comes again, and the empty rows that end a spreadsheet."""
    empty: list[Any] = []
    for rows in batches:
        if header[1:] and (repeated := _matching(rows, header)).any():
            rows = rows.filter(~repeated)
        if (filled := np.flatnonzero(~_matching(rows, [""] * width))).size:
            yield from (*filter(len, empty), rows.slice(0, filled[-1] + 1))
            empty, rows = [], rows.slice(filled[-1] + 1)
        empty.append(rows)
