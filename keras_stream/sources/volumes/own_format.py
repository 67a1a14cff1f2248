"""Scans that a user's function reads."""

import dataclasses
import functools
from typing import Any

import numpy as np

from keras_stream.errors import DataError
from keras_stream.media.volume.volume import Volume, check_affine, check_size
from keras_stream.sources.files.user_reader import UserReader
from keras_stream.sources.volumes.scans import SCAN_FILES, Scan, is_nifti, scan_at
from keras_stream.storage.local import Storage
from keras_stream.storage.odd_files import FileKind


@dataclasses.dataclass(frozen=True)
class OwnFormat:
    """The option `reader`, for the images or for the masks."""

    reader: UserReader | None = None
    for_masks: bool = False

    def of_masks(self) -> "OwnFormat":
        return OwnFormat(self.reader, for_masks=True)

    @property
    def kind(self) -> FileKind:
        """The files that a folder has."""
        if self.reader is None:
            return SCAN_FILES
        kind = self.reader.kind
        ours = SCAN_FILES.extensions if self.for_masks and kind.extensions else ()
        return dataclasses.replace(kind, noun=SCAN_FILES.noun, extensions=kind.extensions + ours)

    def takes(self, path: str) -> bool:
        """True if the function opens a file. Masks in NIfTI are left to us."""
        if self.reader is None or (self.for_masks and is_nifti(path)):
            return False
        return self.reader.function_for(path) is not None

    def scan_at(self, storage: Storage, path: str) -> Scan:
        return Scan(path, (path,)) if self.takes(path) else scan_at(storage, path)

    def read(self, storage: Storage, path: str, needs_affine: bool) -> Volume:
        assert self.reader is not None
        return self.reader.read_as(storage, path, functools.partial(_as_volume, needs_affine))


def _as_volume(needs_affine: bool, result: Any) -> Volume:
    has_affine = isinstance(result, tuple) and len(result) == 2
    if needs_affine and not has_affine:
        raise DataError(
            "`spacing` needs to know the stored one. Let `reader` give (voxels, affine)."
        )
    given, affine = result if has_affine else (result, np.eye(4))
    if np.ma.is_masked(given):
        raise DataError("`reader` gave a masked array. Choose a value with `.filled`.")
    voxels, affine = np.asarray(given), np.asarray(affine)
    if voxels.dtype.kind not in "biuf" or voxels.ndim not in (3, 4) or not voxels.size:
        raise DataError(
            f"`reader` gave {voxels.dtype} {voxels.shape}; expected numbers of the shape (x, y, z) "
            "or (x, y, z, channels), or a tuple of those and their affine."
        )
    if (
        affine.dtype.kind not in "iuf"
        or affine.shape != (4, 4)
        or (affine[3] != (0, 0, 0, 1)).any()
    ):
        raise DataError(
            f"`reader` gave an affine of {affine.dtype} {affine.shape}; expected a 4 x 4 matrix "
            "whose last row is 0, 0, 0, 1."
        )
    check_size(voxels.shape)
    check_affine(affine := affine.astype(np.float64))
    # It may be the function's own buffer, or a map of the file.
    voxels = np.array(voxels, np.uint8 if voxels.dtype == bool else voxels.dtype.newbyteorder("="))
    return Volume(voxels if voxels.ndim == 4 else voxels[..., None], affine)
