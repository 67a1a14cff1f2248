"""Files of token ids, and the windows in which a language model reads them."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from keras_stream._util.checks import check_integer, counted
from keras_stream._util.contents import stand_in
from keras_stream._util.dtypes import convert
from keras_stream._util.signatures import Signature, blocks_to_compare
from keras_stream._util.trees import Array, Tree, spread
from keras_stream.errors import ArgumentError, DataError, Fix, located, warn
from keras_stream.formats.arrays import npy
from keras_stream.formats.tables import is_frame, is_hub_dataset
from keras_stream.loads import LoadsBatches
from keras_stream.parts import Part, Role, X, Y
from keras_stream.source import Allocate, ReadContext, Sample
from keras_stream.storage.archived import ArchiveStorage
from keras_stream.storage.choice import with_archives
from keras_stream.storage.compression import COMPRESSED_ENDING
from keras_stream.storage.extent import Extent
from keras_stream.storage.listing import Listing
from keras_stream.storage.numbered import check_shards
from keras_stream.storage.odd_files import FileKind
from keras_stream.storage.patterns import as_patterns, expand

TOKEN_FILES = FileKind("token file", (".bin", ".npy"))
# The header of llm.c: a mark, a version and the count, in 256 integers.
_MARKS, _HEADER_BYTES = {20240520: "uint16", 20240801: "uint32"}, 1024
_INT32 = np.dtype(np.int32)
_LARGEST_LIKELY_ID = 1 << 20
_PACKED = rf"(?:\.npz|\.zip|{COMPRESSED_ENDING})$"
_PICKLE = re.compile(rb"\x80[\2-\5][\x95\]}(c]")
_SIGNATURE_WINDOWS = 64


@dataclasses.dataclass
class TokenFile:
    """A run of token ids in a file."""

    name: str
    extent: Extent
    dtype: np.dtype[Any]

    def __len__(self) -> int:
        return self.extent.size // self.dtype.itemsize

    def ranges(self, starts: Sequence[int], count: int) -> list[tuple[int, int]]:
        return [(start * self.dtype.itemsize, count * self.dtype.itemsize) for start in starts]

    def read(self, starts: Sequence[int], count: int) -> Array:
        """`count` ids from each start. It maps nothing, so memory does not grow with reading."""
        content = b"".join(self.extent.read_each(self.ranges(starts, count)))
        ids = np.frombuffer(content, self.dtype).reshape(len(starts), count)
        return ids if np.can_cast(self.dtype, _INT32) else convert(ids, _INT32)


def expand_files(files: Any, kind: FileKind, options: Any) -> tuple[ArchiveStorage, list[str]]:
    """The files that some paths, patterns or folders stand for, and their storage."""
    patterns = as_patterns(files)
    storage = with_archives(patterns[0], options)

    def in_folder(folder: str) -> list[str]:
        return Listing(folder, kind, storage_options=options).flat().all()

    paths = expand(storage, patterns, in_folder)
    check_shards(storage, patterns, paths)
    return storage, paths


def in_shared_order(files: Any, has_other_hosts: bool) -> tuple[Any, bool]:
    """The files in an order that all hosts agree on, and whether it is their sorted order.

    Windows run on from one file into the next, so the order decides what each sample is. A host on
    its own keeps the order that it was given.
    """
    is_table = is_frame(files) or isinstance(files, dict) or is_hub_dataset(files)
    if is_table or not np.iterable(files):
        return files, True
    patterns = as_patterns(files)
    if has_other_hosts:
        return sorted(patterns), True
    return patterns, patterns == sorted(patterns)


def open_token_files(files: Any, dtype: Any, storage_options: Any) -> list[TokenFile]:
    try:
        given = None if dtype is None else np.dtype(getattr(dtype, "as_numpy_dtype", dtype))
    except (TypeError, ValueError):
        given = np.dtype(object)
    if given is not None and given.kind not in "iu":
        raise ArgumentError(f'`dtype` must be an integer type such as "uint16". Found {dtype!r}.')
    storage, paths = expand_files(files, TOKEN_FILES, storage_options)
    opened = []
    for path in paths:
        with located(f"Could not read {path!r}: ", DataError, ArgumentError):
            opened.append(_open(path, storage.extent(path), given))
    return opened


def _open(path: str, extent: Extent, given: np.dtype[Any] | None) -> TokenFile:
    head = extent.read(0, 256)
    if what := stand_in(head):
        raise DataError(f"it is {what}.")
    if re.search(_PACKED, path.lower()) or head.startswith(b"PK\3\4"):
        raise DataError(
            "it is compressed or an archive. Unpack it, or name a file in a zip or npz, as in "
            '"tokens.npz/train.npy".'
        )
    if _PICKLE.match(head) and extent.read(extent.size - 1, 1) == b".":
        raise DataError("it is a pickle. Pickles are never read, because they can run any code.")
    # `np.memmap` writes no header, whatever the file is called.
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        shape, _, dtype = npy.read_header(file := extent.open())
        if len(shape) != 1 or dtype.kind not in "iu":
            raise DataError(
                f"it holds {dtype} {shape}, and not one run of integers. For rows that are samples "
                "already, use ArraySequence."
            )
        start, count = file.tell(), shape[0]
    elif (mark := int.from_bytes(head[:4], "little")) in _MARKS:
        dtype, start = np.dtype(_MARKS[mark]), _HEADER_BYTES
        count = int.from_bytes(head[8:12], "little")
    else:
        return _raw(path, extent, given)
    if given is not None and given != dtype:
        raise ArgumentError(f"it says that it holds {dtype}, but `dtype` is {given}.")
    if start + count * dtype.itemsize > extent.size:
        raise DataError(f"it is cut short: it should have {counted(count, 'token')}.")
    return TokenFile(repr(path), extent.part(start, count * dtype.itemsize), dtype)


def _raw(path: str, extent: Extent, dtype: np.dtype[Any] | None) -> TokenFile:
    as_text = Fix("tokenizer", purpose="if it is text")
    if dtype is None:
        raise ArgumentError(
            "it does not say what type its tokens have, and a wrong guess would go unnoticed.",
            Fix("dtype", purpose='with the one that it was written with, such as "uint16"'),
            as_text,
        )
    if dtype.itemsize > 1 and path.lower().endswith((".txt", ".jsonl", ".csv")):
        raise ArgumentError(f"by its name it is text, and not {dtype} tokens.", as_text)
    if extent.size % dtype.itemsize:
        raise DataError(f"its {extent.size:,} bytes are no whole number of {dtype} tokens.")
    some = np.frombuffer(extent.read(0, 4096), dtype)
    # Ids that are read at half their width alternate with their nearly empty upper halves.
    is_halved = len(some) >= 64 and some[1::2].max() <= 3 < 16 < some[::2].max()
    if some.min() < 0:
        raise DataError(
            f"as {dtype} it has the token {some.min()}, but no id is negative.",
            Fix("dtype", purpose="with the one that it was written with"),
        )
    if is_halved or some.max() > _LARGEST_LIKELY_ID:  # Unlikely, but such ids may be meant.
        warn(f"As {dtype}, {path!r} starts with {some[:8].tolist()}. Check `dtype`.")
    return TokenFile(repr(path), extent, dtype)


class TokenSource(LoadsBatches):
    """Windows over files that count as one run of tokens. Each ends where the next begins."""

    fixed_shapes = True
    parts = {X: Part(Role.TOKENS), Y: Part(Role.TOKENS)}  # noqa: RUF012

    def __init__(self, files: Sequence[TokenFile], length: int, is_sorted: bool = True) -> None:
        self.order_may_differ = not is_sorted
        self._files, self._length = files, check_integer("sequence_length", length, 1)
        self._starts = np.cumsum([0, *map(len, files)])
        self.tokens = int(self._starts[-1])
        self.is_remote = files[0].extent.storage.is_remote
        if len(self) < 1:
            others = " and the other files" if len(files) > 1 else ""
            raise ArgumentError(
                f"{files[0].name}{others}: {counted(self.tokens, 'token')} in all, but "
                f"`sequence_length={length}` needs at least {length + 1:,}."
            )

    @property
    def _stride(self) -> int:
        """The number of tokens from the start of one window to that of the next."""
        return self._length

    def __len__(self) -> int:
        return max(0, (self.tokens - self._length - 1) // self._stride + 1)

    def _places(self, indices: Array) -> tuple[Array, Array]:
        """The file in which each window begins, and where."""
        firsts = indices.astype(np.int64) * self._stride
        numbers = self._starts.searchsorted(firsts, "right") - 1
        return numbers, firsts - self._starts[numbers]

    def _whole(self, indices: Array) -> list[tuple[TokenFile, Array, list[int]]]:
        """For each file: the rows whose windows lie all in it, and where."""
        numbers, starts = self._places(indices)
        found = []
        for number in set(numbers.tolist()):
            file = self._files[number]
            rows = np.flatnonzero((numbers == number) & (starts + self._length < len(file)))
            found.append((file, rows, starts[rows].tolist()))
        return found

    def _across_files(self, index: Array) -> Array:
        number, start = map(int, self._places(index))
        parts, left = [], self._length + 1
        for file in self._files[number:]:
            if count := min(left, len(file) - start):
                parts.append(file.read([start], count)[0])
            left, start = left - count, 0
        return np.concatenate(parts)

    def load_batch(self, indices: Array, allocate: Allocate, reading: ReadContext) -> Tree:
        x, y = (allocate((len(indices), self._length), _INT32) for _ in range(2))
        is_left = np.ones(len(indices), bool)
        for file, rows, starts in self._whole(indices):
            ids = file.read(starts, self._length + 1)
            x[rows], y[rows], is_left[rows] = ids[:, :-1], ids[:, 1:], False
        for row in np.flatnonzero(is_left):
            ids = self._across_files(indices[row])
            x[row], y[row] = ids[:-1], ids[1:]
        return x, y

    def assemble(self, index: int | Array, loaded: Tree) -> Sample:
        return loaded[0], loaded[1], None

    def expect(self, indices: Array, reading: ReadContext) -> None:
        for file, _, starts in self._whole(indices):
            file.extent.expect(file.ranges(starts, self._length + 1))

    def key(self, index: int) -> str:
        number, start = map(int, self._places(np.array(index)))
        return f"token {start} of {self._files[number].name}"

    def canonical_order(self, indices: Array) -> Array:
        raise ArgumentError(
            "Hosts can share tokens out only if `files` is in one order on all of them, and this "
            "sequence was made before the hosts were known. Pass `sorted(files)`, or make it after "
            "setting the distribution, or give `num_shards` to the constructor."
        )

    def signature(self) -> Signature:
        some = self.load_batch(spread(len(self), _SIGNATURE_WINDOWS), np.empty, ReadContext())
        state = xxhash.xxh3_128()
        if not self.is_remote:
            extents = [file.extent for file in self._files]
            for number, offset, size in blocks_to_compare([extent.size for extent in extents]):
                state.update(extents[number].read(offset, size))
        return {
            "kind": "tokens",
            "starts": self._starts.tolist(),
            "windows": some,
            "labels": state.hexdigest(),
        }

    def close(self) -> None:
        for file in self._files:
            file.extent.storage.close()
