"""Reads a shard once from front to back: where its records are, and what they hold."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, BinaryIO

import numpy as np
from isal import isal_zlib

from keras_stream._util.contents import stand_in
from keras_stream._util.trees import Array
from keras_stream.errors import DataError
from keras_stream.formats.tfrecord import framing
from keras_stream.formats.tfrecord.example_table import PADDING, ExampleTable
from keras_stream.formats.tfrecord.framing import (
    FOOTER,
    HEADER,
    Damage,
    RecordRun,
    split_records,
    starts_record,
)
from keras_stream.formats.tfrecord.messages import Example, WireError, parse_example
from keras_stream.formats.tfrecord.stats import Survey
from keras_stream.storage.compression import is_compressed
from keras_stream.storage.derived import Copy, NoRoomError

# Copying this much costs about what it does to parse a record, or a feature, by itself.
_SMALL_RECORD_BYTES, _SMALL_FEATURE_BYTES = 1 << 15, 1 << 11
# A run has a fixed cost for each feature, so it must not hold fewer records as features are added.
_RUN_BYTES_PER_FEATURE = 1 << 10
_GIVE_UP_AFTER = 1000
_MOST_FEATURES = 20_000
_GROUP_BYTES = 1 << 20


def is_small(mean_record_bytes: float, feature_count: int) -> bool:
    """True if such records are parsed faster many at a time, which copies their bytes."""
    return mean_record_bytes < _SMALL_RECORD_BYTES + _SMALL_FEATURE_BYTES * (feature_count - 1)


@dataclasses.dataclass
class ShardIndex:
    """Where the records of a shard are, and what they hold.

    A damaged stretch counts as one record, which fails when it is read.
    """

    compression: str | None = None
    offsets: Array = dataclasses.field(default_factory=lambda: np.zeros(1, np.int64))
    """Where each record starts in the inflated stream, and where the last ends."""
    blocks: Array = dataclasses.field(default_factory=lambda: np.zeros((2, 0), np.int64))
    """For our compressed shards: each block's offset in the file and in the inflated stream."""
    problems: list[tuple[int, str]] = dataclasses.field(default_factory=list)
    examples: int = 0
    features: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    schema: str | None = None
    unusable: str | None = None
    """Why the file is no shard of Examples at all."""


class _NoBlocks(Exception):
    """The stream is not from our writer."""


def scan_shard(
    file: BinaryIO, check_crc: bool, new_copy: Callable[[], AbstractContextManager[Copy]]
) -> ShardIndex:
    """Index a shard. A foreign compressed one is also inflated into a copy, if there is room."""
    head = file.read(HEADER)
    kind = framing.detect_compression(head)
    file.seek(0)
    if kind is None:
        return _Scan(None, check_crc).run(iter(lambda: file.read(framing.CHUNK), b""))
    by_block = None
    if head.startswith(framing.OUR_HEADERS[kind]):
        by_block = _scan_blocks(file, kind, check_crc)
        if by_block is not None and not by_block.problems:
            return by_block
    index = None
    with contextlib.suppress(NoRoomError), new_copy() as copy:
        index = _Scan(kind, check_crc).run(_copied(_inflated(file, kind), copy))
    index = index or _Scan(kind, check_crc).run(_inflated(file, kind))
    # Either one of ours is damaged, or it was compressed again and only looks like ours.
    return by_block if by_block is not None and by_block.examples >= index.examples else index


def _copied(chunks: Iterable[bytes], copy: Copy) -> Iterator[bytes]:
    for chunk in chunks:
        copy.write(chunk)
        yield chunk


def _inflated(file: BinaryIO, kind: str) -> Iterator[bytes]:
    inflater = framing.Inflater(kind)
    try:
        while chunk := inflater.read(file, _GROUP_BYTES):
            yield chunk
    except DataError:
        # What was inflated in the failing call is lost with it; creep up to the damage instead.
        careful = framing.Inflater(kind, copyable=True)
        while careful.produced < inflater.produced:
            if not careful.read(file, min(_GROUP_BYTES, inflater.produced - careful.produced)):
                raise
        while chunk := careful.read(file, 16):
            yield chunk


def _scan_blocks(file: BinaryIO, kind: str, check_crc: bool) -> ShardIndex | None:
    """Inflate each block alone, as reads will. Returns `None` for a stream that has no blocks."""
    blocks: list[tuple[int, int]] = []

    def chunks() -> Iterator[bytes]:
        produced, group = 0, bytearray()
        for start, content in _blocks(file, len(framing.OUR_HEADERS[kind])):
            blocks.append((start, produced))
            produced += len(content)
            group += content
            if len(group) >= _GROUP_BYTES:
                yield bytes(group)
                group.clear()
        yield bytes(group)

    try:
        index = _Scan(kind, check_crc).run(chunks())
    except _NoBlocks:
        return None
    index.blocks = np.array([*blocks, (file.tell(), index.offsets[-1])], np.int64).T
    return index if index.schema else None


def _blocks(file: BinaryIO, start: int) -> Iterator[tuple[int, bytes]]:
    """Yield each block's offset and records. A damaged block ends in a header that is wrong."""
    file.seek(start)
    block, position, any_good = _Block(), start, False
    for piece in framing.pieces_up_to_block_ends(file):
        position += len(piece)
        block.add(piece)
        at_flush = piece.endswith(framing.BLOCK_END)
        if block.damaged and not (at_flush or any_good):
            raise _NoBlocks
        if block.damaged or (at_flush and block.whole == len(block.content)):
            wrong_header = b"\xff" * HEADER if block.damaged else b""
            yield start, bytes(block.content[: block.whole]) + wrong_header
            block, start, any_good = _Block(), position, any_good or not block.damaged
    if block.content or not block.state.eof:
        # The file is cut off. Where that fell between two records, one more byte shows it.
        stub = b"\0" if block.whole == len(block.content) else b""
        yield start, bytes(block.content) + stub


class _Block:
    """Inflates one block, and never more than our writer would have put into it."""

    def __init__(self) -> None:
        self.state: Any = isal_zlib.decompressobj(-15)
        self.content = bytearray()
        self.whole = 0
        self.damaged = False

    def add(self, piece: bytes) -> None:
        try:
            while not self.damaged and (more := self.state.decompress(piece, _GROUP_BYTES)):
                self.content += more
                self._pass_whole_records()
                piece = self.state.unconsumed_tail
        except framing.INFLATE_ERRORS:
            self.damaged = True

    def _pass_whole_records(self) -> None:
        content = self.content
        while self.whole < framing.BLOCK_BYTES and self.whole + HEADER <= len(content):
            end = self.whole + int.from_bytes(content[self.whole : self.whole + 8], "little")
            if end + HEADER + FOOTER > len(content):
                self.damaged = not starts_record(content, self.whole)
                return
            self.whole = end + HEADER + FOOTER
        self.damaged = framing.BLOCK_BYTES <= self.whole < len(content)


class _Scan:
    """Builds the index of one stream of records."""

    def __init__(self, kind: str | None, check_crc: bool) -> None:
        self._index = ShardIndex(kind)
        self._check_crc = check_crc
        self._survey = Survey()
        self._offsets: list[Array] = []
        self._count = 0
        self._size = 0
        self._head = b""
        self._framed = 0
        self._stream_error: str | None = None
        self._why_no_example: str | None = None

    def run(self, chunks: Iterable[bytes]) -> ShardIndex:
        index, cut_off = self._index, False
        for found in split_records(self._watched(chunks), self._check_crc, self._least_run):
            if isinstance(found, Damage):
                cut_off = found.is_cut_off
                self._add_damage(found.offset, found.reason)
            else:
                cut_off = False
                self._add_run(found)
            if len(index.problems) > _GIVE_UP_AFTER and not self._survey.records:
                break
            if len(self._survey.features) > _MOST_FEATURES:
                index.unusable = f"has over {_MOST_FEATURES:,} feature names, which is the limit"
                return index
        if self._stream_error and cut_off:
            index.problems[-1] = (index.problems[-1][0], self._stream_error)
        elif self._stream_error:
            self._add_damage(self._size, self._stream_error)
        index.offsets = np.concatenate([*self._offsets, [self._size]]).astype(np.int64)
        index.examples = self._survey.records
        index.features = {name: vars(stats) for name, stats in self._survey.features.items()}
        if self._framed and not index.examples:
            index.unusable = (
                "is a TFRecord file, but holds no Examples "
                f"(record 0, offset 0: {self._why_no_example})"
            )
        elif self._head and not self._framed and not starts_record(self._head):
            inside = f"{index.compression} content" if index.compression else "content"
            index.unusable = f"is not a TFRecord file: its {inside} starts with {self._head[:16]!r}"
            if what := stand_in(self._head):
                index.unusable += f". It is {what}"
            elif is_compressed(self._head):
                index.unusable += ". It is compressed, but not as TFRecord's one GZIP or ZLIB layer"
        return index

    def _least_run(self) -> int:
        return len(self._survey.features) * _RUN_BYTES_PER_FEATURE

    def _suits_a_table(self, buffer: bytes, starts: Array, ends: Array) -> bool:
        if len(starts) <= 16:
            return False
        features = len(self._survey.features)
        if not features:
            with contextlib.suppress(WireError):
                features = len(parse_example(memoryview(buffer)[starts[0] : ends[0]]).features)
        return is_small((ends[-1] - starts[0]) / len(starts), features)

    def _watched(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        try:
            for chunk in chunks:
                self._head += chunk[: 64 - len(self._head)]
                self._size += len(chunk)
                yield chunk
                if not self._framed and self._size > 64 << 20 and not starts_record(self._head):
                    return  # Some other kind of large file.
        except DataError as error:
            self._stream_error = str(error)

    def _add_damage(self, offset: int, reason: str) -> None:
        self._offsets.append(np.array([offset]))
        self._index.problems.append((self._count, reason))
        self._count += 1

    def _add_run(self, run: RecordRun) -> None:
        starts, ends = run.bounds[:-1] + HEADER, run.bounds[1:] - FOOTER
        numbers = self._count + np.arange(len(starts))
        alone = np.ones(len(starts), bool)
        if self._suits_a_table(run.buffer, starts, ends):
            alone = self._add_table(ExampleTable(run.buffer + PADDING, starts, ends), numbers)
        examples: list[tuple[int, Example]] = []
        for row in np.flatnonzero(alone).tolist():
            try:
                example = parse_example(memoryview(run.buffer)[starts[row] : ends[row]])
            except WireError as error:
                reason = f"it is no tf.train.Example: {error}"
                self._index.problems.append((int(numbers[row]), reason))
                self._why_no_example = self._why_no_example or reason
                continue
            examples.append((int(numbers[row]), example))
            if example.schema is not None:
                self._index.schema = self._index.schema or example.schema.decode(errors="replace")
        self._survey.add_examples(examples)
        self._offsets.append(run.bounds[:-1] + run.offset)
        self._count += len(starts)
        self._framed += len(starts)

    def _add_table(self, table: ExampleTable, numbers: Array) -> Array:
        """Survey the plain records of a table, and return which others are left."""
        table.regular[table.with_schema] = False
        table.leave_out_lists_of_strings()
        columns = table.columns()
        if columns is None:
            return np.ones(table.count, bool)
        self._survey.add_table(table, columns, numbers)
        return ~table.regular
