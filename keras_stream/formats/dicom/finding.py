"""Sorts DICOM files into series, by their headers."""

import glob
import os
from collections import defaultdict
from collections.abc import Sequence

from keras_stream._util.checks import some_of
from keras_stream._util.progress import progress_bar
from keras_stream._util.trees import spread
from keras_stream.errors import BAD_FILE, DataError, warn
from keras_stream.formats.dicom.slices import INDEX, Member, plane_of, read_member, sort_out, tally
from keras_stream.media.image.signatures import DICOM_ENDINGS, HEAD_BYTES, sniff
from keras_stream.storage.local import Storage
from keras_stream.storage.odd_files import FileKind

_MOST_READ_IN_FULL = 2000
"""Among more files than this, a folder whose sampled headers agree is taken for one series."""
_SAMPLED = 8


def is_dicom(head: bytes) -> bool:
    return sniff(head) == "DICOM"


DICOM_FILES = FileKind("DICOM file", DICOM_ENDINGS, recognise=is_dicom)


def find_series(storage: Storage, paths: Sequence[str], verbose: bool = True) -> list[list[str]]:
    """The files of each series. A warning tells of those that are in none."""
    folders: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        folders[os.path.dirname(path)].append(path)
    is_few = len(paths) <= _MOST_READ_IN_FULL and not storage.is_remote
    members: list[Member] = []
    unreadable: list[list[str]] = []
    with progress_bar("Reading headers", "files", len(paths), verbose) as bar:
        for folder, files in folders.items():
            found = None if is_few else _as_one_series(storage, files)
            found = found or [_member_or_none(storage, path) for path in files]
            # Without a UID, only the folder says what belongs together.
            members += [own._replace(series=own.series or folder) for own in found if own]
            unreadable.append([path for path, own in zip(files, found, strict=True) if not own])
            bar.update(len(files))
    stacks, others = sort_out(members)
    if others := [member for member in others if member.instead != INDEX]:
        warn(
            f"Left out DICOM files that are part of no volume ({tally(others)}): "
            f"{some_of(member.path for member in others)}."
        )
    series = [[member.path for member in stack] for stack in stacks]
    return sorted(map(sorted, _with_unreadable(series, unreadable)))


def _member_or_none(storage: Storage, path: str) -> Member | None:
    try:
        return read_member(storage, path)
    except BAD_FILE:
        return None


def _as_one_series(storage: Storage, files: list[str]) -> list[Member | None] | None:
    """A stand-in for each file, if some of them agree. `open_series` then reads every header."""
    if len(files) <= _SAMPLED:
        return None
    chosen = [files[index] for index in spread(len(files), _SAMPLED)]
    forms = set()
    for path in chosen:
        if not ((member := _member_or_none(storage, path)) and member.slices):
            return None
        forms.add((member.series, plane_of(member.slices[0])))
    assert member is not None
    return [member._replace(path=path) for path in files] if len(forms) == 1 else None


def _with_unreadable(series: list[list[str]], unreadable: list[list[str]]) -> list[list[str]]:
    """A damaged file may be a slice of any series in its folder, so it fails each of them."""
    by_folder = defaultdict(list)
    for files in series:
        for folder in set(map(os.path.dirname, files)):
            by_folder[folder].append(files)
    for damaged in filter(None, unreadable):
        owners = by_folder[os.path.dirname(damaged[0])]
        for files in owners:
            files.append(damaged[0])
        if not owners:
            series.append(damaged)
    return series


def series_at(storage: Storage, path: str) -> list[str]:
    """The files for `open_series`: a file alone, or those below a folder or beside a DICOMDIR."""
    if not storage.is_folder(path):
        if os.path.basename(path).upper() != INDEX:
            return [path]
        path = os.path.dirname(path) or os.curdir
    below = storage.glob(storage.join(glob.escape(path), "**"))
    if files := [file for file in below if is_dicom_file(storage, file)]:
        return files
    raise DataError(f"the folder holds no DICOM files, but {some_of(storage.names_in(path))}.")


def is_dicom_file(storage: Storage, path: str) -> bool:
    if path.lower().endswith(DICOM_ENDINGS):
        return True
    with storage.open(path) as file:
        return is_dicom(file.read(HEAD_BYTES))
