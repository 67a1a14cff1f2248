"""NIfTI-1 and NIfTI-2. nibabel reads the header, and the voxels come through our storage.

Of a header, only the numbers of the grid are used. Its texts may name the patient.
"""

import contextlib
import math
import os
import re
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from isal import igzip

from keras_stream._util.contents import stand_in
from keras_stream._util.files import atomic_file
from keras_stream._util.trees import Array
from keras_stream.errors import DataError
from keras_stream.media.volume.grids import library
from keras_stream.media.volume.resampling import copy_into, regrid
from keras_stream.media.volume.volume import Grid, Header, check_affine, check_size, spelled
from keras_stream.storage.compression import COMPRESSED_ENDING, decompressed

EXTENSIONS = tuple(
    own + packed
    for own in (".nii", ".hdr", ".img")
    for packed in ("", ".gz", ".bz2", ".xz", ".zst")
)
ENDING = re.compile(rf"\.(nii|hdr|img)({COMPRESSED_ENDING})?$", re.IGNORECASE)
WRITER = b"keras_stream"
"""The description in the files that we write."""

_HEADER_BYTES = {1: 348, 2: 540}
_MILLIMETRES = {"unknown": 1.0, "meter": 1000.0, "mm": 1.0, "micron": 0.001}
"""For each unit, in the order of their codes."""
_MOST_OTHER_BYTES = 64 << 20
"""The limit for extensions before the voxels, and for whatever a compressed file has after them."""
_CHUNK_BYTES = 1 << 20
_SLAB_BYTES = 32 << 20
_LONGEST_IN_NIFTI_1 = 32767


class Layout(NamedTuple):
    """How the voxels of a file are stored: with x running fastest, and the channels slowest."""

    grid: Grid
    volumes: int
    stored: np.dtype[Any]
    colours: int
    """The number of values that lie together in each voxel."""
    offset: int
    scaling: tuple[float, float] | None
    is_pair: bool
    """True if the voxels are in a file of their own."""

    @property
    def header(self) -> Header:
        dtype = np.dtype(np.float32) if self.scaling else self.stored.newbyteorder("=")
        return Header(self.grid, self.volumes * self.colours, dtype)

    @property
    def size(self) -> int:
        return math.prod(self.grid.shape) * self.header.channels * self.stored.itemsize

    def scaled(self, values: Array) -> Array:
        """Stored values as what they stand for, in the same memory order."""
        if self.scaling is None:
            return values.astype(self.header.dtype, copy=False)
        slope, intercept = self.scaling
        out = np.empty_like(values, np.float32)
        # In float64, since the intercept may cancel most of the product. The iterator buffers that.
        runs = np.nditer(
            [values, out],
            ["external_loop", "buffered"],
            [["readonly"], ["writeonly"]],
            ["f8", "f8"],
            casting="unsafe",
        )
        with np.errstate(all="ignore"), runs:
            for run, result in runs:
                result[...] = run * slope + intercept
        return out

    def check_fits(self, file_size: int) -> None:
        if file_size < self.offset + self.size:
            raise DataError(
                f"it is cut short: its header promises {spelled(self.grid.shape)} voxels in "
                f"{self.offset + self.size:,} bytes, but it has {file_size:,}. Copy it again."
            )


def _version(head: bytes) -> int | None:
    if head[344:348] in (b"n+1\0", b"ni1\0"):
        return 1
    return 2 if head[4:8] in (b"n+2\0", b"ni2\0") and len(head) >= _HEADER_BYTES[2] else None


def read_layout(file: BinaryIO) -> Layout:
    """Read the header of a `.nii` or `.hdr` file, which may be compressed."""
    nibabel = library()
    head = decompressed(file, None).read(_HEADER_BYTES[2])
    if (version := _version(head)) is None:
        raise _no_nifti(head)
    length = _HEADER_BYTES[version]
    order = {length.to_bytes(4, "little"): "<", length.to_bytes(4, "big"): ">"}.get(head[:4])
    if order is None:
        raise _damaged("its own length is wrong")
    kind = nibabel.Nifti1Header if version == 1 else nibabel.Nifti2Header
    try:
        with np.errstate(all="ignore"):
            return _layout_of(kind(head[:length], order, check=False), length)
    except DataError:
        raise
    except (nibabel.spatialimages.HeaderDataError, ValueError, OverflowError) as error:
        raise _damaged(error) from None


def _no_nifti(head: bytes) -> DataError:
    if what := stand_in(head):
        return DataError(f"the file is {what}.")
    if len(head) >= 348 and head[:4] in (b"\x5c\x01\0\0", b"\0\0\x01\x5c"):
        return DataError(
            "it is damaged or an Analyze 7.5 file, which does not tell left from right. Convert it "
            "to NIfTI with the right orientation."
        )
    return DataError("it is no NIfTI file, or its header is cut short or damaged.")


def _damaged(cause: object) -> DataError:
    return DataError(f"its NIfTI header is damaged ({cause}). Copy it again.")


def _layout_of(header: Any, length: int) -> Layout:
    if not 1 <= header["dim"][0] <= 7 or min(sizes := header.get_data_shape()) < 1:
        raise _damaged(f"the sizes are {header['dim'].tolist()}")
    try:
        stored = header.get_data_dtype()
    except KeyError:
        raise _damaged(f"there is no data type {header['datatype']}") from None
    colours = len(stored.names or [None])
    if stored.names:
        stored = np.dtype(np.uint8)
    elif stored.kind not in "iuf" or stored.itemsize > 8:
        raise DataError(
            f"its voxels are of the type {header.get_value_label('datatype')}, but only real "
            "numbers of up to 64 bits and colours are read. Convert it."
        )
    is_pair = header["magic"].item().startswith(b"ni")
    least = 0 if is_pair else length + 4
    offset = int(header["vox_offset"]) or least
    if not least <= offset <= _MOST_OTHER_BYTES:
        raise _damaged(f"the voxels start at byte {offset:,}; the limit is {_MOST_OTHER_BYTES:,}")
    scaling: Any = header.get_slope_inter() if colours == 1 else (None, None)
    scaling = None if scaling in ((None, None), (1, 0)) else scaling
    grid = _grid_of(header, (*sizes, 1, 1)[:3])
    return Layout(grid, math.prod(sizes[3:]), stored, colours, offset, scaling, is_pair)


def _grid_of(header: Any, shape: tuple[int, ...]) -> Grid:
    """The sform counts before the qform, as in nibabel. Without either, the axes are as stored."""
    steps = np.abs(header["pixdim"][1:4])
    header["pixdim"][1:4] = np.where(steps == 0, 1, steps)
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1
    if 1 <= (space := int(header["sform_code"])) <= 5:
        affine = header.get_sform()
    elif 1 <= (space := int(header["qform_code"])) <= 5:
        affine = header.get_qform()
    else:
        space, affine = 0, np.diag([*header["pixdim"][1:4].tolist(), 1.0])
    unit = dict(enumerate(_MILLIMETRES)).get(int(header["xyzt_units"]) & 7, "unknown")
    affine[:3] *= _MILLIMETRES[unit]
    check_affine(affine)
    return Grid(shape, affine, space, unit)


def read_voxels(layout: Layout, file: BinaryIO, may_be_compressed: bool = True) -> Array:
    """The scaled (x, y, z, channels) voxels in their stored orientation."""
    check_size((*layout.grid.shape, layout.header.channels))
    file_size = file.seek(0, os.SEEK_END)
    file.seek(0)
    stream = decompressed(file, None) if may_be_compressed else file
    if stream is file:
        layout.check_fits(file_size)
    position, content = stream.seek(layout.offset), bytearray()
    # It grows as the bytes arrive, so that a false size in the header costs no memory.
    while part := stream.read(min(_CHUNK_BYTES, layout.size - len(content))):
        content += part
    layout.check_fits(position + len(content))
    if stream is not file:
        _read_to_checksum(stream)
    shape = (layout.colours, *layout.grid.shape, layout.volumes)
    values = np.frombuffer(content, layout.stored).reshape(shape, order="F")
    voxels = np.moveaxis(values, 0, -1).reshape(*layout.grid.shape, -1)
    return layout.scaled(voxels)


def _read_to_checksum(stream: BinaryIO) -> None:
    rest = 0
    while part := stream.read(_CHUNK_BYTES):
        if (rest := rest + len(part)) > _MOST_OTHER_BYTES:
            raise DataError(
                f"it inflates to more than {_MOST_OTHER_BYTES:,} bytes beyond the voxels that its "
                "header declares. Write it anew."
            )


def was_written_here(path: str) -> bool:
    """True if a local file is one that `write_on_own_grid` has made."""
    with contextlib.suppress(DataError), open(path, "rb") as file:
        head = decompressed(file, None).read(_HEADER_BYTES[2])
        start = {1: 148, 2: 240, None: len(head)}[_version(head)]
        return head[start:].startswith(WRITER + b"\0")
    return False


def write_on_own_grid(
    path: str,
    voxels: Array,
    grid: Grid,
    own_grid: Grid,
    nearest: bool,
    after_channel: Callable[[], None] = lambda: None,
) -> None:
    """Write (x, y, z, channels) voxels that lie on `grid` as a file on a scan's `own_grid`.

    They may be a map of a file, of which a slab is read at a time. `after_channel` may then let
    go of its pages. The file appears whole or not at all.
    """

    def slab(start: int, stop: int, channel: int) -> Array:
        affine = own_grid.affine.copy()
        affine[:, 3] += start * affine[:, 2]
        part = Grid((*own_grid.shape[:2], stop - start), affine)
        return regrid(voxels[..., channel : channel + 1], grid, part, nearest)

    count, depth = voxels.shape[3], own_grid.shape[2]
    dtype = _storable(voxels.dtype if nearest else np.dtype("f4"))
    plane_bytes = 4 * math.prod(own_grid.shape[:2])
    thickness = max(1, _SLAB_BYTES // plane_bytes)
    with (
        atomic_file(path) as plain,
        igzip.open(plain, "wb", 1)
        if path.endswith(".gz")
        else contextlib.nullcontext(plain) as file,
    ):
        file.write(_header_for(own_grid, count, dtype))
        for channel in range(count):
            for start in range(0, depth, thickness):
                stop = min(start + thickness, depth)
                values = slab(start, stop, channel)
                stored = np.empty(values.shape[::-1], dtype)
                copy_into(stored.T, values)
                file.write(stored.data.cast("B"))
            after_channel()


def _storable(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind in "iu" or dtype == np.float64:
        return dtype
    return np.dtype(np.uint8 if dtype.kind == "b" else np.float32)


def _header_for(grid: Grid, channels: int, dtype: np.dtype[Any]) -> bytes:
    nibabel = library()
    shape = (*grid.shape, channels) if channels > 1 else grid.shape
    is_long = max(shape) > _LONGEST_IN_NIFTI_1
    header = nibabel.Nifti2Header() if is_long else nibabel.Nifti1Header()
    header.set_data_shape(shape)
    header.set_data_dtype(dtype)
    header.set_xyzt_units(grid.unit)
    affine = grid.affine.copy()
    affine[:3] /= _MILLIMETRES[grid.unit]
    header.set_qform(affine, grid.space)  # Tools differ on which of the two they read.
    header.set_sform(affine, grid.space)
    header["descrip"], header["vox_offset"] = WRITER, header.single_vox_offset
    return bytes(header.binaryblock) + bytes(4)
