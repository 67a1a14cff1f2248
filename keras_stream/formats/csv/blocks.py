"""A block of a CSV file's text, cut into lines without a copy."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from keras_stream._util.trees import Array


class LineBlock:
    """Whole lines, and what is to become of each."""

    def __init__(self, text: str, first_number: int, is_last: bool) -> None:
        self.is_last, self.content = is_last, text.encode()
        self.offsets = _line_offsets(self.content)
        self.lines = cut_at(self.content, self.offsets)
        """Each with its end. A row of several lines may have been joined into one."""
        self.numbers = first_number + np.arange(len(self.offsets))
        self.quote_counts = self.count('"')
        self.end = len(self.lines)
        """The lines from here on wait for the next block."""
        self.are_kept = self.are_empty = np.zeros(0, bool)
        self.rewritten: dict[int, str] = {}

    def count(self, character: str) -> Array:
        """How often each line has this ASCII character."""
        if character.encode() not in self.content:
            return np.zeros(len(self.lines), np.int64)
        places = np.flatnonzero(np.frombuffer(self.content, np.uint8) == ord(character))
        return np.diff(places.searchsorted(self.offsets))

    def join(self, starts: Array) -> None:
        """Keep only these starts of lines, the last of which is the end of the block."""
        self.offsets, self.numbers = self.offsets[starts], self.numbers[starts]
        self.quote_counts = np.add.reduceat(self.quote_counts, starts[:-1])
        self.lines = cut_at(self.content, self.offsets)


def _line_offsets(content: bytes) -> Array:
    """Where each line starts, and where the last one ends."""
    characters = np.frombuffer(content, np.uint8)
    are_ends = characters == ord("\n")
    if b"\r" in content:
        returns = np.flatnonzero(characters == ord("\r"))
        are_ends[returns[characters.take(returns + 1, mode="clip") != ord("\n")]] = True
    return np.append(0, np.flatnonzero(are_ends) + 1).astype(np.int32)


def cut_at(content: bytes, offsets: Array) -> Any:
    """An Arrow array of texts, in the memory of `content`."""
    buffers = pa.py_buffer(offsets), pa.py_buffer(content)
    return pa.StringArray.from_buffers(len(offsets) - 1, *buffers)
