"""Finds the files below a folder that look like data, but that its sequence would not read."""

import os
from collections import Counter
from collections.abc import Iterable

import numpy as np

from keras_stream.errors import BAD_FILE
from keras_stream.formats.dicom.slices import INDEX
from keras_stream.sources.detect.files import FoundFiles
from keras_stream.sources.detect.found import Found, Layout
from keras_stream.sources.detect.layouts import KINDS
from keras_stream.sources.volumes.scans import is_whole_file
from keras_stream.storage.listing import Listing
from keras_stream.storage.local import Storage
from keras_stream.storage.odd_files import FileKind

_SNIFFS_PER_EXTENSION = 3


def files_left_out(folder: str, sets: Iterable[Found]) -> list[str]:
    """The files that are in none of the sets that were found in the folder."""
    included: set[str] = set()
    kinds: set[FileKind] = set()
    for found in sets:
        if isinstance(found, FoundFiles) and found.layout is Layout.FOLDER:
            kinds.add(found.sample_kind.files)
            included.update(found.whole.source.files_read())
    if not kinds:
        return []
    endings = {ending for kind in KINDS for ending in kind.files.extensions}
    endings.update(ending for kind in kinds for ending in kind.unsupported + kind.rare)
    files = Listing(folder, FileKind("file", ("",)), skips=True).flat(any_splits=True)
    left_out, misses = [], Counter[str]()
    for path in files.spelled(np.arange(len(files))):
        if path in included or os.path.basename(path).upper() == INDEX:
            continue
        extension = os.path.splitext(path)[1].lower()
        is_worth_a_look = misses[extension] < _SNIFFS_PER_EXTENSION
        is_named = extension in endings or is_whole_file(path)
        if is_named or (is_worth_a_look and _holds_data(files.storage, path, kinds)):
            left_out.append(path)
        else:
            misses[extension] += 1
    return left_out


def _holds_data(storage: Storage, path: str, kinds: Iterable[FileKind]) -> bool:
    try:
        with storage.open(path) as file:
            head = file.read(64)
    except BAD_FILE:
        return False
    return any(kind.recognise and kind.recognise(head) for kind in kinds)
