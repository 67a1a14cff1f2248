"""Opens whatever a PATH argument names."""

import argparse
import contextlib
import io

from keras_stream._util.checks import some_of
from keras_stream.cli.file_data import FileData
from keras_stream.cli.shard_data import Choices, ShardData
from keras_stream.data.detect import KINDS, find_splits, kind_of, open_folder, open_table
from keras_stream.errors import ArgumentError, warn
from keras_stream.storage.local import storage_for
from keras_stream.storage.paths import PathTable

Data = FileData | ShardData

_FLAGS_FOR = {
    "a table": ("path_column", "label_column", "directory"),
    "shards": ("x", "y", "mask", "feature", "default"),
}
# A file that holds many samples, and how Python opens it.
_STORES = {
    (".npy",): "{!r}",
    (".npz",): "np.load({!r})[NAME]",
    (".h5", ".hdf5"): "h5py.File({!r})[NAME]",
    (".zarr",): "zarr.open({!r})",
}


def open_one(options: argparse.Namespace) -> Data:
    """Open PATH, or its training split."""
    path, size = options.path, getattr(options, "size", None)
    if splits := find_splits(path):
        warn(
            f"The folders in {path!r} are splits, not classes: {some_of(splits)}. "
            f"This is about {splits[0]!r} only."
        )
        path = splits[0]
    data = open_data(path, options)
    check_flags(options, [data])
    if size and not data.batch_options(size):
        raise ArgumentError(
            f"--size resizes encoded images, but the {data.kind} in {path!r} have none. "
            "Leave it out."
        )
    return data


def check_flags(options: argparse.Namespace, opened: list[Data]) -> None:
    """Each flag must apply to one of the sets."""
    natures = list(map(_nature, opened))
    for nature, names in _FLAGS_FOR.items():
        given = [f"--{name.replace('_', '-')}" for name in names if getattr(options, name)]
        if given and nature not in natures:
            raise ArgumentError(
                f"Leave out {', '.join(given)}: that is for {nature}, but {opened[0].path!r} "
                f"is read as {natures[0]}."
            )


def _nature(data: Data) -> str:
    if isinstance(data, ShardData):
        return "shards"
    return (
        "a table" if data.columns else f"a {'folder' if data.is_folder else 'list'} of {data.kind}"
    )


def open_data(path: str, options: argparse.Namespace, tolerant: bool = True) -> Data:
    """With `tolerant`, damaged or missing samples fail only when they are read."""
    if path.lower().endswith((".csv", ".tsv")):
        if options.path_column is None:
            raise ArgumentError(
                f"{path!r} is a table. Name its column of files with `--path-column NAME`, and "
                "its labels with `--label-column NAME`."
            )
        columns = (options.path_column, options.label_column, options.directory)
        return FileData.of(open_table(path, *columns, tolerant), path, columns=columns)
    # The progress bar is wanted, but "Found ..." would spoil the JSON.
    with contextlib.redirect_stdout(io.StringIO()):
        found = open_folder(path, verbose=True, tolerant=tolerant)
    if found is not None:
        return FileData.of(found, path, is_folder=True)
    choices = Choices(options.x, options.y, options.mask, options.feature, options.default)
    return _open_files(path) or ShardData(path, choices, options.workers, tolerant)


def _open_files(path: str) -> FileData | None:
    """One file or a pattern of files, unless they are shards."""
    storage = storage_for(path)
    is_file, is_folder = storage.is_file(path), storage.is_folder(path)
    for endings, opening in _STORES.items():
        if (is_file or is_folder) and path.lower().rstrip("/").endswith(endings):
            raise ArgumentError(
                f"{path!r} is a store of arrays, but the commands read shards, or a file per "
                f"sample. In Python, `ks.ArraySequence({opening.format(path)})` reads its rows, "
                "and `ks.pack` takes that sequence."
            )
    is_pattern = not (is_file or is_folder) and bool(set("*?[") & set(path))
    matches = sorted(storage.glob(path)) if is_pattern else [path] * is_file
    if (kind := kind_of(matches)) is None:
        return None
    if others := [name for name in matches if not name.lower().endswith(KINDS[kind].extensions)]:
        raise ArgumentError(
            f"{path!r} matches {KINDS[kind].noun}s, but also {some_of(others)}. "
            "Narrow the pattern, or name the folder."
        )
    return FileData(kind, PathTable.from_list(storage, matches), None, path, verbose=True)
