"""Parquet and Arrow files, and Hugging Face data sets."""

import contextlib
import io
import json
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from keras_stream._util.mapping import map_to_read
from keras_stream.columns.tables.cells import BYTES, CHUNK_BYTES, Cells, ColumnRequests
from keras_stream.columns.tables.python_cells import field_of
from keras_stream.columns.tables.table import Chunk, TablePart, root_of
from keras_stream.errors import DataError, KerasStreamError
from keras_stream.formats.arrow.cells import Locate, column_of, features_of, from_arrow, nowhere
from keras_stream.storage.extent import Extent

_MOST_ROWS, _LEAST_ROWS = 1 << 16, 16
_MOST_DECLARED_ROWS = 1 << 31
# Smaller values cost less to copy than to find and to fetch one by one.
_WORTH_FINDING = 256
_MOST_BETWEEN_VALUES, _READ_AHEAD = 1 << 16, 8 << 20


@contextlib.contextmanager
def as_damage(name: str) -> Iterator[None]:
    try:
        yield
    except KerasStreamError:
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        is_absurd = re.search(r"alloc of size \d{13}", str(error))  # A terabyte or more.
        if (isinstance(error, MemoryError) and not is_absurd) or getattr(error, "errno", None):
            raise
        if isinstance(error, NotImplementedError):
            raise DataError(f"{name!r} cannot be read by pyarrow ({error}).") from None
        raise DataError(f"{name!r} is cut short or damaged ({error}). Copy it again.") from None


def _rows_per_chunk(rows: int, size: int) -> int:
    if not 0 <= rows <= _MOST_DECLARED_ROWS:  # Nulls take no room, so a tiny file can have any.
        raise pa.ArrowInvalid(
            f"it declares {rows:,} rows at once; the limit is {_MOST_DECLARED_ROWS:,}"
        )
    return max(_LEAST_ROWS, min(_MOST_ROWS, CHUNK_BYTES * rows // max(1, size)))


class _ArrowPart(TablePart):
    """A part that has its rows in Arrow's arrays."""

    def _chunk(
        self, rows: Any, wants: ColumnRequests, features: dict[str, Any], locate: Locate
    ) -> Chunk:
        cells, counts = {}, Counter(rows.schema.names)
        for name, want in wants.items():
            if (root := root_of(name, counts)) is None:
                cells[name] = Cells.absent(rows.num_rows)
                continue
            with self.naming(name):
                if counts[root] > 1:
                    raise DataError("is there more than once. Rename all but one")
                steps = str(name)[len(str(root)) :].split(".")[1:]
                feature = field_of(features, name)
                cells[name] = from_arrow(column_of(rows, str(root)), steps, want, feature, locate)
        return rows.num_rows, cells


def _roots(wants: ColumnRequests, columns: Sequence[str]) -> list[str]:
    """The stored columns that are wanted, or that have a wanted field."""
    known = set(columns)
    return sorted({str(root) for name in wants if (root := root_of(name, known)) is not None})


class ParquetFile(_ArrowPart):
    """A Parquet file. Images and audio in a column that is not compressed are read in place."""

    def __init__(self, name: str, extent: Extent, address: int) -> None:
        self.name, self._extent, self._address = name, extent, address

    def _open(self) -> Any:
        file = self._extent.open()
        return pq.ParquetFile(
            file,
            buffer_size=_READ_AHEAD,
            pre_buffer=False,
            page_checksum_verification=True,
            # In nanoseconds, Spark's times would wrap around after the year 2262.
            coerce_int96_timestamp_unit="us",
        )

    def columns(self) -> list[str]:
        with as_damage(self.name):
            return list(self._open().schema_arrow.names)

    def chunks(self, wants: ColumnRequests, warnings: list[str]) -> Iterator[Chunk]:
        with as_damage(self.name):
            file = self._open()
            schema = file.schema_arrow
            features, roots = features_of(schema), _roots(wants, schema.names)
            wanted, paths = set(roots), (column.path for column in file.schema)
            stored = [at for at, path in enumerate(paths) if root_of(path, wanted)]
            for number in range(file.num_row_groups):
                group, finders, done = file.metadata.row_group(number), None, 0
                if not group.num_rows:
                    continue
                step = _rows_per_chunk(group.num_rows, group.total_byte_size)
                for rows in file.iter_batches(step, [number], roots, use_threads=False):
                    # On damage, reading a column raises, but asking about it ends the process.
                    finders = self._finders(group, stored) if finders is None else finders
                    count, cells = self._chunk(rows, wants, features, nowhere)
                    for name in finders.keys() & cells.keys():
                        finders[name].place(cells[name], self._address)
                    done += count
                    yield count, cells
                if done != group.num_rows:
                    raise pa.ArrowInvalid(f"a group of {group.num_rows:,} rows has {done:,}")

    def _finders(self, group: Any, stored: list[int]) -> dict[str, "_Finder"]:
        return {
            column.path_in_schema.removesuffix(".bytes"): _Finder(self._extent, column)
            for column in map(group.column, stored)
            if column.compression == "UNCOMPRESSED"
            and column.total_uncompressed_size >= _WORTH_FINDING * group.num_rows
        }


class _Finder:
    """Looks for values, in their order, in the stored bytes of one column of a row group."""

    def __init__(self, extent: Extent, column: Any) -> None:
        self._start = min(filter(None, (column.dictionary_page_offset, column.data_page_offset)))
        self._extent, self._end = extent, self._start + column.total_compressed_size
        self._window, self._at = b"", 0
        self._seen: dict[bytes, int] = {}

    def place(self, cells: Cells, address: int) -> None:
        if cells.form and cells.form.kind == BYTES and cells.places is not None:
            for row, value in enumerate(cells.values):
                if isinstance(value, bytes) and (offset := self._find(value)) >= 0:
                    cells.places[row] = address + offset

    def _find(self, value: bytes) -> int:
        digest = xxhash.xxh3_128_digest(value)  # A dictionary holds a value only once.
        reach = len(value) + _MOST_BETWEEN_VALUES
        if self._at + reach > len(self._window) and self._start + len(self._window) < self._end:
            self._start, self._at = self._start + self._at, 0
            size = min(reach + _READ_AHEAD, self._end - self._start)
            self._window = self._extent.read(self._start, size)
        if digest not in self._seen:
            if (found := self._window.find(value, self._at, self._at + reach)) < 0:
                return -1
            self._seen[digest], self._at = self._start + found, found + len(value)
        elif self._window.startswith(value, self._at + 4):  # After its length, it is there again.
            self._at += 4 + len(value)
        return self._seen[digest]


class _Remembering(io.RawIOBase):
    """A file that keeps its last reads, so that a buffer's place in memory tells its offset."""

    def __init__(self, extent: Extent) -> None:
        self._file = extent.open()
        self.reads: deque[tuple[int, Any]] = deque(maxlen=2)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        offset, content = self._file.tell(), self._file.read(size)
        self.reads.append((offset, pa.py_buffer(content)))
        return content


class ArrowFile(_ArrowPart):
    """An Arrow file or stream. What is not compressed is read in place."""

    def __init__(self, name: str, extent: Extent, address: int) -> None:
        self.name, self._extent, self._address = name, extent, address

    def _open(self) -> tuple[Any, Sequence[tuple[int, Any]]]:
        """A reader, and the buffers that hold the file's bytes, each with its offset."""
        extent = self._extent
        if extent.storage.is_remote:
            file: Any = _Remembering(extent)
            reads = file.reads
        else:  # Only the pages of the wanted columns are touched.
            with extent.storage.open(extent.path) as pinned:
                pinned.read(1)  # It raises if the name leads to another version by now.
                memory = map_to_read(pinned.fileno(), extent.start + extent.size)
            file = pa.py_buffer(memory[extent.start :])
            reads = [(0, file)]
        is_stream = extent.read(0, 6) != b"ARROW1"
        try:
            return (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(file), reads
        except (TypeError, KeyError, json.JSONDecodeError) as error:  # From another library's type.
            raise DataError(
                f"{self.name!r} has a column whose type its own library cannot read back "
                f"({error}). The bins of `pandas.cut` are such: save them with `.astype(str)`."
            ) from None

    def columns(self) -> list[str]:
        with as_damage(self.name):
            return list(self._open()[0].schema.names)

    def chunks(self, wants: ColumnRequests, warnings: list[str]) -> Iterator[Chunk]:
        def locate(buffer: Any) -> int | None:
            for offset, read in reads:
                if read.address <= buffer.address < read.address + read.size:
                    return int(self._address + offset + buffer.address - read.address)
            return None

        with as_damage(self.name):
            reader, reads = self._open()
            features, batches = features_of(reader.schema), reader
            if hasattr(reader, "get_batch"):
                batches = map(reader.get_batch, range(reader.num_record_batches))
            for batch in batches:
                step = _rows_per_chunk(batch.num_rows, batch.nbytes)
                for start in range(0, batch.num_rows, step):
                    chunk = self._chunk(batch.slice(start, step), wants, features, locate)
                    self._extent.storage.check_pinned([self._extent.path])
                    yield chunk


class HubDataset(_ArrowPart):
    """A `datasets.Dataset`, in its own order. What lies in its files is read there."""

    def __init__(self, name: str, dataset: Any, extents: list[Extent]) -> None:
        self.name, self._dataset, self._extents = name, dataset, extents
        self._known: dict[int, int | None] = {}

    def columns(self) -> list[str]:
        return list(self._dataset.column_names)

    def order(self) -> str:
        """A digest of the rows that a filter or a shuffle has chosen, in their order."""
        state = xxhash.xxh3_128()
        if (chosen := self._dataset._indices) is not None:
            for chunk in chosen.column(0).chunks:
                state.update(chunk.to_numpy().tobytes())
        return str(state.hexdigest())

    def chunks(self, wants: ColumnRequests, warnings: list[str]) -> Iterator[Chunk]:
        dataset = self._dataset
        features = features_of(dataset.features.arrow_schema)
        roots = _roots(wants, self.columns())
        for rows in dataset.with_format("arrow", columns=roots).iter(1000):
            pieces = rows.to_batches()
            for piece in pieces if len(pieces) <= 2 else [rows]:
                yield self._chunk(piece, wants, features, self._locate)

    def _locate(self, buffer: Any) -> int | None:
        whole = buffer
        while whole.parent is not None:
            whole = whole.parent
        if whole is buffer:
            return None
        if whole.address not in self._known:
            self._known[whole.address] = self._address_of(whole)
        start = self._known[whole.address]
        return None if start is None else int(start + buffer.address - whole.address)

    def _address_of(self, whole: Any) -> int | None:
        """The address of the file whose map this is. Only their bytes tell which that is."""
        memory, address = np.frombuffer(whole, np.uint8), 0
        for extent in self._extents:
            if extent.size == whole.size and all(
                extent.read(at, _READ_AHEAD) == memory[at : at + _READ_AHEAD].tobytes()
                for at in range(0, extent.size, _READ_AHEAD)
            ):
                return address
            address += extent.size
        return None
