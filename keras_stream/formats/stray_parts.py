"""Finds the parts of a table that their endings would leave out of its folder."""

import os
import re
from collections import Counter

from keras_stream._util.checks import some_of
from keras_stream.errors import DataError
from keras_stream.storage.compression import COMPRESSED_ENDING, without_endings
from keras_stream.storage.local import Storage, unless_outage
from keras_stream.storage.odd_files import NO_DATA_ENDING

_NO_PART = re.compile(rf"{NO_DATA_ENDING}|\.(log|crc|md5|sha\d*|lock|png|jpe?g|pdf|html)$", re.I)
_MAY_BE_TABLE = re.compile(
    rf"(\.(txt|dat|data|tab|psv|json|xls\w?|ods|orc|avro|\d+)|{COMPRESSED_ENDING})?", re.IGNORECASE
)
_HEAD_BYTES = 512
_MOST_LOOKS = 20
"""For each extension, since a table may lie beside a million media files."""


def check_no_strays(storage: Storage, folder: str, parts: list[str], files: list[str]) -> None:
    """Refuse the other `files` that are numbered like the parts, or start with the same line.

    One that has the name of a part is its copy or its side file.
    """
    taken, stems = set(parts), set(map(without_endings, parts))
    series = {_series(stem) for stem in stems} - {None}
    strays, looks, header = [], Counter[str](), None
    for path in files:
        stem, extension = without_endings(path), os.path.splitext(path)[1]
        # `a.csv.1` is what a second download of that name is called.
        is_twin = (stem in stems or stem in taken) and not extension[1:].isdecimal()
        if path in taken or is_twin or _NO_PART.search(path):
            continue
        if _MAY_BE_TABLE.fullmatch(extension) and _series(stem) in series:
            strays.append(path)
        elif looks[extension] < _MOST_LOOKS:
            looks[extension] += 1
            header = _header(storage, parts[0]) if header is None else header
            if header and _header(storage, path) == header:
                strays.append(path)
    if strays:
        raise DataError(
            f"{folder!r} holds {some_of(strays)}, which look like further parts of the table "
            f"in {parts[0]!r} but have another ending. Give them its format and ending, or name "
            "the files to read with a pattern or a list."
        )


def _series(stem: str) -> str | None:
    """What the numbered files of one folder have in common."""
    name = os.path.basename(stem)
    masked, numbers = re.subn(r"\d+", "0", name)
    return stem.removesuffix(name) + masked if numbers else None


def _header(storage: Storage, path: str) -> bytes:
    """The first line, if it has a word in it, as the bracket that opens a JSON file has not."""
    with unless_outage(path), storage.open(path) as file:
        line = file.read(_HEAD_BYTES).removeprefix(b"\xef\xbb\xbf").partition(b"\n")[0].strip()
        return line if re.search(rb"\w", line) else b""
    return b""
