"""The volume that the files of one DICOM series make."""

import math
from collections import defaultdict
from collections.abc import Sequence

import imagecodecs
import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.trees import Array
from keras_stream.errors import DataError, located
from keras_stream.formats.dicom.slices import Slice, read_member, sort_out, tally
from keras_stream.formats.dicom.stacking import stack
from keras_stream.media.dicom.frames import DicomFile
from keras_stream.media.dicom.header import MOST_FRAMES
from keras_stream.media.dicom.values import Meaning
from keras_stream.storage.local import Storage

DECODING = (1, imagecodecs.__version__)
"""Its first item rises when we decode differently, so that caches are filled anew."""
_MOST_VALUES = 1 << 31


class Series:
    """A volume whose headers have been read.

    `shape` is (columns, rows, slices, channels), and `affine` takes such an index to millimetres in
    RAS. Several volumes at the same positions are channels.
    """

    def __init__(self, storage: Storage, slices: Sequence[Slice]) -> None:
        self._storage = storage
        self._places, self.affine = stack(slices)
        rows, columns, samples = slices[0].shape
        self.shape = (columns, rows, len(self._places), samples * len(self._places[0]))
        dtype = np.result_type(*{one.dtype for one in slices})
        self.dtype = np.dtype(np.float32) if dtype.kind == "f" else dtype
        if math.prod(self.shape) > _MOST_VALUES:
            raise DataError(
                f"the series has the shape {self.shape}, over the limit of {_MOST_VALUES:,} values."
            )

    def read(self) -> Array:
        """The values, with the scaling of each slice."""
        columns, rows, depth, _ = self.shape
        samples = self._places[0][0].shape[2]
        voxels = np.empty((depth, rows, columns, len(self._places[0]), samples), self.dtype)
        targets: dict[str, dict[int, Array]] = defaultdict(dict)
        for height, place in enumerate(self._places):
            for volume, one in enumerate(place):
                targets[one.path][one.frame] = voxels[height, :, :, volume]
        self._storage.expect(lambda: list(targets))
        for path, frames in targets.items():
            with located(f"in {path!r}, "):
                _decode_into(DicomFile(self._storage.read(path)), frames)
        return voxels.reshape(depth, rows, columns, -1).transpose(2, 1, 0, 3)


def _decode_into(file: DicomFile, targets: dict[int, Array]) -> None:
    header = file.header
    changed = DataError("the file changed while it was read.")
    if header.frame_count != len(targets):
        raise changed
    for index, stored in enumerate(file.frames()):
        values = Meaning(header.layout, header.frame(index)).apply(stored)
        if values.shape != targets[index].shape:
            raise changed
        targets[index][...] = values


def open_series(storage: Storage, paths: Sequence[str]) -> Series:
    """The one series among these files, from their headers. Scouts and reports are passed over."""
    if len(paths) > MOST_FRAMES:
        raise DataError(f"it has {len(paths):,} files, over the limit of {MOST_FRAMES:,} a series.")
    stacks, others = sort_out(read_member(storage, path) for path in paths)
    if not stacks:
        raise DataError(
            f"it holds no stack of slices, but {tally(others)}. Pass the folder of a whole series, "
            "or read single images with `ks.load_image` or an image sequence."
        )
    if len(stacks) > 1:
        raise DataError(
            f"it holds {len(stacks):,} series, which start with "
            f"{some_of(members[0].path for members in stacks)}. Put each in a folder of its own."
        )
    if any(member.is_mosaic for member in stacks[0]):
        raise DataError(
            "its files are mosaics of many slices, which are not read. Convert the series to "
            "NIfTI, as dcm2niix does."
        )
    return Series(storage, [one for member in stacks[0] for one in member.slices])
