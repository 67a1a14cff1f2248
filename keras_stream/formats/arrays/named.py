"""The arrays in one `.npy`, `.npz`, HDF5 or Zarr file, by name."""

import os
import re
import zipfile
from collections.abc import Iterator
from typing import Any

from keras_stream._util.checks import extra
from keras_stream.errors import DataError
from keras_stream.storage.choice import storage_for
from keras_stream.storage.members import as_damage

NPY, NPZ, HDF5, ZARR = "npy", "npz", "HDF5", "Zarr"
LABEL_NAME = re.compile(r"(.*[/_])?(labels?|class|cls|target|y)", re.IGNORECASE)
"""What labels are usually called."""
_FORMATS = {".npy": NPY, ".npz": NPZ, ".h5": HDF5, ".hdf5": HDF5, ".zarr": ZARR}
_DEEPEST_GROUP = 16


def store_format(path: str) -> str | None:
    """The format of arrays that the path's ending stands for, if any."""
    return _FORMATS.get(os.path.splitext(path.lower().rstrip("/"))[1])


def is_store(path: str) -> bool:
    """True if the path leads to one file of arrays, or to a Zarr folder."""
    if store_format(path) is None:
        return False
    storage = storage_for(path)
    return storage.is_file(path) or storage.is_folder(path)


def arrays_in(path: str) -> dict[str, Any]:
    """Each array, or the path that leads to it, by name. A lone array has the name ""."""
    kind = store_format(path)
    if kind == NPY:
        return {"": path}
    if kind == NPZ:
        with storage_for(path).open(path) as file, as_damage(path):
            members = zipfile.ZipFile(file).namelist()
        return {member.removesuffix(".npy"): f"{path}/{member}" for member in members}
    try:
        if kind == HDF5:
            top = extra("h5py", "hdf5", "HDF5").File(path)
        else:
            top = extra("zarr", "zarr", "Zarr").open(path, mode="r")
    except (OSError, ValueError) as error:
        raise DataError(f"{path!r} cannot be opened: {error}.") from None
    return dict(_arrays_below(top, ""))


def _arrays_below(node: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if hasattr(node, "shape"):
        yield name, node
    elif hasattr(node, "keys") and depth < _DEEPEST_GROUP:
        for key in sorted(node.keys()):
            yield from _arrays_below(node.get(key), f"{name}/{key}".lstrip("/"), depth + 1)
