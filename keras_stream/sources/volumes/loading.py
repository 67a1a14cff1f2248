"""Reads one scan as a `VolumeSequence` does. It needs no Keras."""

import contextlib
import io
import os
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentTypeError, located, warn
from keras_stream.formats.dicom.finding import is_dicom
from keras_stream.media.image.signatures import HEAD_BYTES
from keras_stream.media.loading import File
from keras_stream.media.volume.grids import checked_spacing, sample_grid
from keras_stream.media.volume.volume import Grid
from keras_stream.sources.volumes.reader import VolumeReader, note_nan
from keras_stream.sources.volumes.scans import Scan
from keras_stream.storage.choice import storage_for
from keras_stream.storage.listing import as_path
from keras_stream.storage.local import Storage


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
        contents = {}
        for number, content in enumerate(map(_content, files)):
            own_ending = ending or (".dcm" if is_dicom(content[:HEAD_BYTES]) else ".nii")
            contents[f"{number}{own_ending}"] = content
        storage, scans = _InMemory(contents), (Scan(name, (name,)) for name in contents)
    with contextlib.closing(storage):
        voxels, own = reader.image(storage, list(scans))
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
        path: A NIfTI file or the folder of a DICOM series, as a path or URL; a file's content, or
            a file that is open for reading; or a list of such, which become the channels.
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
