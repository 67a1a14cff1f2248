"""What is stored for each sample of whatever was given to `pack`."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.trees import leaves_with_paths, map_leaves, map_with_paths
from keras_stream.data.audio.source import AudioSource
from keras_stream.data.detect import FileSet, find_splits, open_folder
from keras_stream.data.tfrecord.source import RecordSource
from keras_stream.data.user import UserSource
from keras_stream.errors import ArgumentError, warn
from keras_stream.loader.collate import as_leaf
from keras_stream.loader.options import Options
from keras_stream.loader.pipeline import Pipeline
from keras_stream.loader.zipped import ZipSource
from keras_stream.order.samplers import Samples
from keras_stream.source import Reading, Sample, Source
from keras_stream.storage.listing import as_path, check_folder
from keras_stream.storage.local import storage_for
from keras_stream.storage.paths import PathTable

RATE_FEATURE = "sampling_rate"
MASK_FEATURE = "mask"


@dataclasses.dataclass
class Records:
    """Sample number to the dict that is stored."""

    pipeline: Pipeline
    samples: Samples
    names: tuple[str, str, str] = ("x", "y", "weight")
    kept_files: tuple[PathTable, ...] = ()
    """The files whose own bytes are stored as x, and as y."""
    options: Options = dataclasses.field(default_factory=Options)
    """Those of the sequence that the samples come from."""

    def __call__(self, index: int) -> dict[str, Any]:
        source = self.pipeline.source
        sample = self._finished(self.pipeline.sample(index, Reading()))
        # Kept files have now proved that they decode.
        parts = (*(files.read(index) for files in self.kept_files), *sample[len(self.kept_files) :])
        record = {}
        for (part, *keys), value in leaves_with_paths(parts):
            named = keys and isinstance(keys[0], str)
            name = "/".join(map(str, keys if named else [self.names[int(part)], *keys]))
            if name in record:
                raise ArgumentError(f"Both x and y have a part named {name!r}. Rename one.")
            record[name] = value
        if isinstance(source, AudioSource) and self.pipeline.transform is None:
            record[RATE_FEATURE] = np.int32(source.options.sampling_rate or source.rate)
        return record

    def _finished(self, sample: Sample) -> Sample:
        """The layout and the pixel weights that the sample would have in a batch."""
        source = self.pipeline.source
        if type(source).finish is Source.finish and not source.channels_first:
            return sample
        batch = map_with_paths(lambda path, leaf: as_leaf(path, leaf)[None], sample)
        finished: Sample = map_leaves(lambda leaf: leaf[0], source.finish(batch, np.empty))
        return finished

    def class_names(self) -> dict[str, list[str]]:
        """The source's names, where they are sure to describe the stored labels."""
        names, label = self.pipeline.source.class_names, self.names[1]
        if names and self.pipeline.transform is not None:
            warn(
                f"The class names {some_of(names)} are not stored, since `transform` may change "
                f"the labels. Pass `class_names={{{label!r}: [...]}}` to store names, or "
                "`class_names={}` for none."
            )
            return {}
        return {label: names} if names else {}

    def check_not_read_from(self, directory: str) -> None:
        for path in _shard_paths(self.pipeline.source):
            # Either the link or the file that it leads to could be replaced.
            folders = (os.path.dirname(path), os.path.dirname(os.path.realpath(path)))
            if os.path.realpath(directory) in map(os.path.realpath, folders):
                raise ArgumentError(
                    f"{directory!r} holds the shards that are being read, such as {path!r}. "
                    "Choose another folder."
                )


def _shard_paths(source: Source) -> Iterator[str]:
    if isinstance(source, ZipSource):
        for side in source.sides:
            yield from _shard_paths(side.pipeline.source)
    elif isinstance(source, RecordSource):
        yield from source.shards.paths
    elif isinstance(source, UserSource) and hasattr(source.samples, "_crew"):
        yield from _shard_paths(source.samples._crew.pipeline.source)


def as_records(source: Any, image_size: Any, skip: bool, storage_options: Any) -> Records:
    if isinstance(source, str | os.PathLike):
        source = _open(as_path("source", source), skip, storage_options)
    elif storage_options is not None:
        raise ArgumentError(
            "`storage_options` is for a source that is a URL. Give it to the sequence instead."
        )
    if image_size is not None and not (isinstance(source, FileSet) and source.kind == "images"):
        raise ArgumentError("`image_size` is for a folder or table of images. Leave it out.")
    if isinstance(source, FileSet):
        records = _of_files(source, image_size)
    elif hasattr(source, "_crew"):
        _check_batches_unchanged(source)
        own = Options(
            use_multiprocessing=source._options.use_multiprocessing, timeout=source._options.timeout
        )
        records = Records(source._crew.pipeline, source._samples, options=own)
    else:
        data = source if isinstance(source, Source) else UserSource(source)
        records = Records(Pipeline(data), range(len(data)))
    records.pipeline = dataclasses.replace(records.pipeline, skip=skip)
    return records


def _open(path: str, skip: bool, storage_options: Any) -> FileSet:
    check_folder(storage_for(path, storage_options), path)
    check_not_split(path, storage_options)
    if (files := open_folder(path, False, storage_options, skip)) is None:
        raise ArgumentError(f"{path!r} holds no images, audio or array files to pack.")
    return files


def check_not_split(path: str, storage_options: Any = None) -> None:
    if splits := find_splits(path, storage_options):
        raise ArgumentError(
            f"The folders in {path!r} are splits, not classes: {some_of(splits)}. Pack each one "
            f"by itself, starting with {splits[0]!r}."
        )


def _of_files(files: FileSet, image_size: Any) -> Records:
    opened = files.source(**({} if image_size is None else {"image_size": image_size}))
    if rate := files.needed.get("sampling_rate"):
        warn(f"The sample rates are mixed, so all clips are stored at the most common, {rate} Hz.")
    if files.needed.get("mono"):
        warn("The channel counts are mixed, so all clips are stored as mono.")
    x = {"images": "image", "audio": "audio"}.get(files.kind, "x")
    y = "label" if files.masks is None else MASK_FEATURE
    tables = tuple(table for table in (files.paths, files.masks) if table is not None)
    kept = tables if files.kind == "images" and image_size is None else ()
    return Records(Pipeline(opened), range(len(opened)), (x, y, "weight"), kept)


def _check_batches_unchanged(sequence: Any) -> None:
    owner = next(kind for kind in type(sequence).__mro__ if "__getitem__" in vars(kind))
    if not owner.__module__.startswith("keras_stream."):
        raise ArgumentError(
            f"{owner.__name__} changes batches in `__getitem__`, which `pack` would not call. "
            "Move that into `transform`."
        )
