"""Tells scans from other files, and DICOM series from single DICOM images."""

import contextlib
import itertools
import os
import re
from collections.abc import Sequence

from keras_stream.errors import BAD_FILE
from keras_stream.formats import nifti
from keras_stream.formats.dicom.finding import is_dicom
from keras_stream.formats.dicom.slices import read_member, sort_out
from keras_stream.media.image.signatures import DICOM_ENDINGS, HEAD_BYTES
from keras_stream.sources.volumes.scans import is_nifti, is_whole_file
from keras_stream.storage.local import Storage

_NO_ENDING = re.compile(r"[^.]*|.*\.\d+")
"""Scanners name their files by a count or a UID."""
_FILES_TRIED, _FOLDERS_TRIED = 8, 8


def nifti_among(storage: Storage, paths: Sequence[str]) -> list[str]:
    """The NIfTI files. Other formats share the endings of a header and its voxels."""
    headers = [path for path in paths if is_nifti(path) and ".hdr" in path[-8:].lower()]
    for path in headers[:_FILES_TRIED]:
        with contextlib.suppress(*BAD_FILE), storage.open(path) as file:
            nifti.read_layout(file)
            return list(filter(is_nifti, paths))
    return list(filter(is_whole_file, paths))


def dicom_among(storage: Storage, paths: Sequence[str]) -> list[str]:
    """The DICOM files. Those without an ending count if one of the first few is DICOM."""
    named = [path for path in paths if path.lower().endswith(DICOM_ENDINGS)]
    bare = [path for path in paths if _NO_ENDING.fullmatch(os.path.basename(path))]
    for path in bare[:_FILES_TRIED]:
        with contextlib.suppress(*BAD_FILE), storage.open(path) as file:
            if is_dicom(file.read(HEAD_BYTES)):
                return sorted(named + bare)
    return named


def are_slices(storage: Storage, dicom_files: Sequence[str]) -> bool:
    """True if, in one of the first folders, most of some files stack up to volumes."""
    folders = itertools.groupby(dicom_files, os.path.dirname)
    for _, files in itertools.islice(folders, _FOLDERS_TRIED):
        members = []
        for path in itertools.islice(files, _FILES_TRIED):
            with contextlib.suppress(*BAD_FILE):
                members.append(read_member(storage, path))
        stacks, others = sort_out(members)
        if sum(map(len, stacks)) > len(others):
            return True
    return False
