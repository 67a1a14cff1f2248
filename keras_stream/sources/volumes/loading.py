"""Reads one scan as a `VolumeSequence` does. It needs no Keras."""

import contextlib
import io
import os
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

from keras_stream._util.checks import in_bytes, some_of
from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentTypeError, DataError, located, warn
from keras_stream.formats import nifti
from keras_stream.formats.dicom.finding import is_dicom
from keras_stream.formats.dicom.slices import read_member
from keras_stream.media.image.signatures import DICOM_ENDINGS, HEAD_BYTES
from keras_stream.media.loading import File
from keras_stream.media.volume.grids import checked_spacing, sample_grid
from keras_stream.media.volume.volume import Grid
from keras_stream.sources.volumes.reader import VolumeReader, note_nan
from keras_stream.sources.volumes.scans import Scan, is_nifti
from keras_stream.storage.archive import MAX_INFLATED_BYTES, read_whole
from keras_stream.storage.choice import storage_for
from keras_stream.storage.extent import Held
from keras_stream.storage.listing import as_path
from keras_stream.storage.local import Storage
from keras_stream.storage.members import FOLDER, zip_members
from keras_stream.storage.odd_files import is_litter


class _InMemory(Storage):
    """Files that were given as their bytes."""

    is_remote = True  # No path leads to them.

    def __init__(self, contents: Mapping[str, bytes]) -> None:
        super().__init__()
        self._contents = contents

    def read(self, path: str) -> bytes:
        return self._contents[path]

    def open(self, path: str) -> BinaryIO:
        return io.BytesIO(self._contents[path])

    def stamp(self, path: str) -> tuple[int, ...]:
        return (len(self._contents[path]),)


def _content(file: Any) -> bytes:
    is_binary = hasattr(file, "read") and not isinstance(file, io.TextIOBase)
    content = file.read() if is_binary else file
    if not isinstance(content, bytes | bytearray | memoryview):
        raise ArgumentTypeError(
            "A scan must be a path, bytes, or a file that is open in binary mode, and its channels "
            f"must be all paths or all contents. Received a {type(file).__name__}."
        )
    return bytes(content)


def _files_of(content: bytes, name: str) -> dict[str, bytes]:
    """The files of the scan that some bytes hold, under names that tell their format."""
    if is_dicom(content[:HEAD_BYTES]):
        return {f"{name}.dcm": content}
    if content.startswith((b"PK\3\4", b"PK\5\6")):
        return _dicom_files_in_zip(content, f"{name}.zip")
    try:
        nifti.read_layout(io.BytesIO(content))
    except DataError as error:
        raise DataError(
            "its bytes are no DICOM file and no zip of a DICOM series, and cannot be read as NIfTI "
            f"either: {error.problem}"
        ) from None
    return {f"{name}.nii": content}


def _dicom_files_in_zip(content: bytes, name: str) -> dict[str, bytes]:
    held = Held(content)
    members = [
        member
        for member in zip_members(held, name, None, [])
        if member.method != FOLDER and not is_litter(os.path.basename(member.name))
    ]
    if (size := sum(member.size for member in members)) > MAX_INFLATED_BYTES:
        raise DataError(
            f"the zip would inflate to {in_bytes(size)}, past the limit of "
            f"{in_bytes(MAX_INFLATED_BYTES)} for one that is given as bytes. Pass its path."
        )
    files = {}
    for member in members:
        with located(f"{member.name!r} in the zip cannot be read: "):
            own = read_whole(held, member)
        if member.name.lower().endswith(DICOM_ENDINGS) or is_dicom(own[:HEAD_BYTES]):
            files[f"{name}/{member.name}"] = own
    if not files:
        names = some_of([member.name for member in members]) or "nothing"
        raise DataError(f"the zip holds no DICOM files, but {names}. Send other scans unzipped.")
    return files


def _with_slices_joined(reader: VolumeReader, storage: Storage, scans: list[Scan]) -> list[Scan]:
    """Files of one slice each are one scan, and not channels, if some are of the same series."""
    paths = [scan.path for scan in scans]
    are_files = len(scans) > 1 and all(scan.files == (scan.path,) for scan in scans)
    if not are_files or any(is_nifti(path) or reader.own_format.takes(path) for path in paths):
        return scans
    members = [read_member(storage, path) for path in paths]
    is_shared = len({member.series for member in members}) < len(members)
    if is_shared and all(len(member.slices) <= 1 for member in members):
        return [Scan(paths[0], tuple(paths))]
    return scans


def read_sample(
    reader: VolumeReader, files: Sequence[Any], storage_options: Any = None, ending: str = ""
) -> tuple[Array, Grid]:
    """The voxels of paths or contents that are one sample's channels, and their grid.

    `ending` names the format of contents, if the user's function reads them.
    """
    if all(isinstance(file, str | os.PathLike) for file in files):
        paths = [as_path("path", file) for file in files]
        storage = storage_for(paths[0], storage_options, paths)
        scans = (reader.own_format.scan_at(storage, path) for path in paths)
    else:
        each = [
            {f"{number}{ending}": content} if ending else _files_of(content, str(number))
            for number, content in enumerate(map(_content, files))
        ]
        storage = _InMemory({name: content for own in each for name, content in own.items()})
        scans = (Scan(min(own), tuple(own)) for own in each)
    with contextlib.closing(storage):
        voxels, own = reader.image(storage, _with_slices_joined(reader, storage, list(scans)))
    return voxels, sample_grid(own, reader.spacing)


def load_volume(
    path: File | Sequence[File],
    spacing: float | Sequence[float | None] | None = None,
    *,
    return_affine: bool = False,
    storage_options: dict[str, Any] | None = None,
) -> Any:
    """Read one scan as a `VolumeSequence` does, to float32 (x, y, z, channels).

    It needs the `medical` extra.

    Args:
        path: A NIfTI file or the folder of a DICOM series, as a path or URL; the content of a
            file or of a zipped series, or such a file that is open for reading; or a list of such,
            which become the channels unless they are the slices of a series.
        spacing: As for `VolumeSequence`. `seq.decode_options` has that of a sequence.
        return_affine: Also return the 4 x 4 matrix from a voxel's indices to RAS millimetres.
        storage_options: For fsspec, where `path` is a URL.

    Example:

    ```python
    voxels = ks.load_volume("task/imagesTr/case_0_0000.nii.gz", spacing=2)
    ```
    """
    reader = VolumeReader(checked_spacing(spacing))
    files: list[Any] = list(path) if isinstance(path, list | tuple) and path else [path]
    is_path = isinstance(files[0], str | os.PathLike)
    name = os.fspath(files[0]) if is_path else str(getattr(files[0], "name", "the given bytes"))
    with located(f"Could not read {name!r}: "):
        voxels, grid = read_sample(reader, files, storage_options)
    notices: dict[str, str] = {}
    note_nan(voxels, notices, lambda: name)
    for message in notices.values():
        warn(message)
    return (voxels, grid.affine) if return_affine else voxels
