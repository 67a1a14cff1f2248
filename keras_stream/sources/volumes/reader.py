"""Turns the scans of a sample into voxels on one grid."""

import dataclasses
import importlib.metadata
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import DataError, MissingFileError, located
from keras_stream.formats import dicom, nifti
from keras_stream.media.volume.grids import Spacing, sample_grid, turn_onto
from keras_stream.media.volume.resampling import copy_into, regrid
from keras_stream.media.volume.volume import Grid, Header, Volume, check_size
from keras_stream.sources.volumes.own_format import OwnFormat
from keras_stream.sources.volumes.scans import Scan, is_nifti
from keras_stream.storage.local import Storage

NAN = "scans with NaN"
"""The topic of that warning."""


def naming(scan: Scan, role: str) -> AbstractContextManager[None]:
    """Errors name a scan if it has a `role`. A sample's first has none, since it is its key."""
    return located(f"its {role} {scan.path!r}: " if role else "")


def layout_of(storage: Storage, scan: Scan) -> nifti.Layout:
    with storage.open(scan.files[0]) as file:
        layout = nifti.read_layout(file)
    if layout.is_pair != (len(scan.files) == 2):
        kind = "`.hdr` file, whose voxels lie in an `.img`" if layout.is_pair else "`.nii` file"
        raise DataError(f"its header is that of a {kind}. Give it that ending.")
    return layout


def is_packed_name(path: str) -> bool:
    """Bare voxels may start with any bytes, so that only the name tells if they are compressed."""
    return not path.lower().endswith(".img")


@dataclasses.dataclass(frozen=True)
class VolumeReader:
    """Reads scans in the closest RAS orientation, and at a spacing if one is chosen."""

    spacing: Spacing = None
    channels: int | None = None
    """How many each sample must have."""
    own_format: OwnFormat = dataclasses.field(default_factory=OwnFormat)
    maker: tuple[str, ...] = ()
    """What the user's function is and what it made of some files, for the cache."""

    def of_masks(self) -> "VolumeReader":
        return dataclasses.replace(self, own_format=self.own_format.of_masks())

    def decoding(self) -> object:
        return self.spacing, self.channels, self.maker[:1]

    def libraries(self) -> object:
        """The first item rises when we read differently, so that caches are filled anew."""
        return 1, importlib.metadata.version("nibabel"), dicom.DECODING, self.maker[1:]

    def header(self, storage: Storage, scan: Scan) -> Header:
        if self.own_format.takes(scan.path):
            return self.volume(storage, scan).header
        if is_nifti(scan.files[0]):
            return layout_of(storage, scan).header
        series = dicom.open_series(storage, scan.files)
        return Header(Grid(series.shape[:3], series.affine), series.shape[3], series.dtype)

    def volume(self, storage: Storage, scan: Scan) -> Volume:
        if self.own_format.takes(scan.path):
            return self.own_format.read(storage, scan.path, self.spacing is not None)
        if not is_nifti(scan.files[0]):
            series = dicom.open_series(storage, scan.files)
            return Volume(series.read(), series.affine)
        layout, path = layout_of(storage, scan), scan.files[-1]
        if_missing = located(f"its voxels belong in {path!r}, but ", MissingFileError)
        with if_missing, storage.open(path) as file:
            voxels = nifti.read_voxels(layout, file, is_packed_name(path))
        return Volume(voxels, layout.grid.affine)

    def check_channels(self, count: int) -> None:
        if self.channels not in (None, count):
            raise DataError(
                f"it has {count} channels, but the other samples have {self.channels}. Move it "
                "out, or save it with the same channels."
            )

    def image(
        self, storage: Storage, scans: Sequence[Scan], is_narrow: bool = False
    ) -> tuple[Array, Grid]:
        """The float32 voxels of a sample, and the grid that its first scan is stored on.

        With `is_narrow`, they keep a smaller dtype where that holds the same values.
        """
        first = self.volume(storage, scans[0])
        own, grid = first.grid, sample_grid(first.grid, self.spacing)
        channels = [regrid(first.voxels, own, grid)]
        del first
        for scan in scans[1:]:
            with naming(scan, "channel"):
                channels.append(regrid(_laid_on(self.volume(storage, scan), own), own, grid))
                check_size((*grid.shape, sum(voxels.shape[3] for voxels in channels)), "all have")
        self.check_channels(sum(voxels.shape[3] for voxels in channels))
        dtype = np.result_type(*channels)
        is_kept = is_narrow and dtype.kind in "iu" and dtype.itemsize < 4
        return _joined(channels, dtype if is_kept else np.dtype(np.float32)), own

    def mask(
        self, storage: Storage, scan: Scan, own: Grid, dtype: np.dtype[Any], is_narrow: bool = False
    ) -> Array:
        """The class numbers of a mask whose image is stored on the grid `own`."""
        with naming(scan, "mask"):
            volume = self.of_masks().volume(storage, scan)
            check_one_channel(volume.voxels.shape[3])
            # All voxels are checked, so that `spacing` does not decide whether a mask is sound.
            volume = volume._replace(voxels=class_numbers(volume.voxels, dtype))
            voxels = regrid(_laid_on(volume, own), own, sample_grid(own, self.spacing), True)
        return _joined([voxels], voxels.dtype if is_narrow else dtype)


def _laid_on(volume: Volume, grid: Grid) -> Array:
    return turn_onto(volume.grid, grid).of_voxels(volume.voxels)


def _joined(channels: list[Array], dtype: np.dtype[Any]) -> Array:
    ends = np.cumsum([voxels.shape[3] for voxels in channels]).tolist()
    out = np.empty((*channels[0].shape[:3], ends[-1]), dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        for voxels, end in zip(channels, ends, strict=True):
            is_wide = voxels.itemsize > 4
            own = out[..., end - voxels.shape[3] : end]
            copy_into(own, voxels.astype(dtype) if is_wide else voxels)
    return out


def check_one_channel(count: int) -> None:
    if count != 1:
        raise DataError(
            f"it has {count} channels, but a mask has one class number for each voxel. Save it so."
        )


def class_numbers(values: Array, dtype: np.dtype[Any]) -> Array:
    """A mask as whole numbers that fit in `dtype`: uint8 where that holds them."""
    if values.dtype == np.uint8:
        return values
    low, high, limits = values.min(), values.max(), np.iinfo(dtype)
    if not limits.min <= float(low) <= float(high) <= limits.max:  # Also for NaN.
        fix = "Save all masks alike." if dtype == np.uint8 else "Save it as class numbers."
        odd = high if low >= limits.min else low
        raise DataError(f"it has the value {odd:g}, but the masks' classes are {dtype}. {fix}")
    narrow = np.uint8 if low >= 0 and high <= 255 else dtype
    if values.dtype.kind != "f":
        return values.astype(narrow, copy=False)
    numbers = np.rint(values)
    # Writers scale floats into 8 or 16 bits, after which a class is only near its number.
    errors = np.abs(values - numbers)
    if errors.max() > 0.01:
        raise DataError(
            f"it has the value {values[errors > 0.01][0]:g}, which is no class number. If it was "
            "resampled, do so by nearest neighbour; if it holds probabilities, threshold it."
        )
    return np.asarray(numbers.astype(narrow))


def note_nan(voxels: Array, notices: dict[str, str], name: Callable[[], str]) -> None:
    if voxels.dtype.kind == "f" and np.isnan(voxels.min()):
        notices.setdefault(
            NAN,
            f"{name()!r} has voxels that are NaN, which make a model's loss NaN. Replace them in "
            "`transform`, as `np.nan_to_num` does.",
        )
