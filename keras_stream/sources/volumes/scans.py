"""Finds scans. A scan is a NIfTI file, a header with its voxels, or the files of a DICOM series."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from keras_stream._util.checks import some_of
from keras_stream.errors import DataError, MissingFileError
from keras_stream.formats import dicom, nifti
from keras_stream.formats.dicom.finding import is_dicom_file
from keras_stream.storage.compression import without_endings
from keras_stream.storage.local import Storage
from keras_stream.storage.odd_files import FileKind, is_litter

SCAN_FILES = FileKind(
    "scan",
    extensions=(*nifti.EXTENSIONS, *dicom.DICOM_FILES.extensions),
    unsupported=(".nrrd", ".nhdr", ".mha", ".mhd", ".mgz", ".mgh", ".mnc"),
    recognise=dicom.DICOM_FILES.recognise,
)


class Scan(NamedTuple):
    """The files that hold one volume."""

    path: str
    """What the user knows it by: its first file, or a folder that holds nothing else."""
    files: tuple[str, ...]

    @property
    def stem(self) -> str:
        """Its name without folders and endings."""
        name = os.path.basename(self.path)
        if self.path not in self.files:
            return name
        return without_endings(name)

    @property
    def is_named(self) -> bool:
        """False for the slices of a series, whose names a scanner chose."""
        return is_nifti(self.path) or self.files == (self.path,)

    @property
    def as_file(self) -> str:
        """Its path with an ending, so that a dot in a folder's name does not count as one."""
        return self.path if self.path in self.files else self.path + ".dcm"


def is_nifti(path: str) -> bool:
    return nifti.ENDING.search(path) is not None


def is_whole_file(path: str) -> bool:
    """True if the name is that of a file which is a scan by itself."""
    return (ending := nifti.ENDING.search(path)) is not None and ending[1].lower() == "nii"


def scans_among(storage: Storage, paths: Sequence[str], verbose: bool) -> list[Scan]:
    """The scans that some files make up, in the order of their first files."""
    by_stem: dict[str, list[str]] = defaultdict(list)
    for path in dict.fromkeys(filter(is_nifti, paths)):
        by_stem[nifti.ENDING.sub("", path)].append(path)
    scans = [_nifti_scan(storage, own) for own in by_stem.values()]
    if others := [path for path in paths if not is_nifti(path)]:
        series = dicom.find_series(storage, others, verbose=verbose)
        folders = [os.path.dirname(files[0]) for files in series]
        crowds = Counter([*folders, *(os.path.dirname(scan.path) for scan in scans)])
        for folder, files in zip(folders, series, strict=True):
            is_alone = folder and crowds[folder] == 1
            scans.append(Scan(folder if is_alone else files[0], tuple(files)))
    places = {path: place for place, path in enumerate(paths)}
    return sorted(scans, key=lambda scan: min(places.get(own, len(paths)) for own in scan.files))


def scan_at(storage: Storage, path: str) -> Scan:
    """The one scan that a file or a folder holds."""
    if is_nifti(path):
        return _nifti_scan(storage, [path])
    path = path.rstrip("/" + os.sep) or path
    if storage.is_folder(path):
        names = [name for name in storage.names_in(path) if is_nifti(name) and not is_litter(name)]
        if names:
            raise DataError(f"it is a folder with the files {some_of(names)}. Name one of them.")
    elif not storage.is_file(path):
        raise MissingFileError("there is no such file or folder.")
    elif not is_dicom_file(storage, path):
        raise DataError(
            "it is neither NIfTI nor DICOM. Convert it, or give a function as `reader`."
        )
    return Scan(path, tuple(dicom.series_at(storage, path)))


def _nifti_scan(storage: Storage, paths: list[str]) -> Scan:
    """Files with one stem: a whole file, or either or both of a header and its voxels."""
    endings = [ending for path in paths if (ending := nifti.ENDING.search(path))]
    by_kind = {ending[1].lower(): ending.string for ending in endings}
    if len(by_kind) < len(paths) or ("nii" in by_kind and len(paths) > 1):
        raise DataError(
            f"{some_of(paths)} have one stem, so that the scan would be read twice. Remove one, or "
            "choose with a pattern that gives the ending."
        )
    if "nii" in by_kind:
        return Scan(paths[0], (paths[0],))
    ending = endings[0]
    for kind in {"hdr", "img"} - by_kind.keys():
        start = f"{paths[0][: ending.start()]}.{kind.upper() if ending[1].isupper() else kind}"
        spellings = [start + (ending[2] or ""), start, start + ".gz"]
        by_kind[kind] = next(filter(storage.has_optional, spellings), spellings[0])
    return Scan(by_kind["hdr"], (by_kind["hdr"], by_kind["img"]))
