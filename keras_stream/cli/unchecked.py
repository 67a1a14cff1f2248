"""Finds the files below a folder that look like data, but that no set includes."""

import os
from collections import Counter
from collections.abc import Iterable

from keras_stream.cli.file_data import FileData
from keras_stream.data.detect import ANY_FILE, KINDS
from keras_stream.errors import BAD_FILE
from keras_stream.storage.listing import FileKind, Listing
from keras_stream.storage.local import Storage

_EVERY_FILE = FileKind("file", ("",))
_SNIFFS_PER_EXTENSION = 3


def unchecked_files(folder: str, sets: Iterable[FileData]) -> list[str]:
    included: set[str] = set()
    kinds = set()
    for data in sets:
        kinds.add(KINDS[data.kind])
        for table in filter(None, (data.paths, data.masks)):
            included.update(table[at] for at in range(len(table)))
    endings = ANY_FILE.extensions + tuple(it for kind in kinds for it in kind.unsupported)
    files = Listing(folder, _EVERY_FILE, follow_links=True).flat()
    found, misses = [], Counter[str]()
    for path in (files[at] for at in range(len(files)) if files[at] not in included):
        extension = os.path.splitext(path)[1].lower()
        if extension in endings or (
            misses[extension] < _SNIFFS_PER_EXTENSION and _holds_data(files.storage, path, kinds)
        ):
            found.append(path)
        else:
            misses[extension] += 1
    return found


def _holds_data(storage: Storage, path: str, kinds: Iterable[FileKind]) -> bool:
    try:
        with storage.open(path) as file:
            head = file.read(64)
    except BAD_FILE:
        return False
    return any(kind.recognise and kind.recognise(head) for kind in kinds)
