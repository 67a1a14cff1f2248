"""What is stored for each sample of whatever was given to `pack`."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.trees import leaves_with_paths
from keras_stream.data.boxes.dataset import AsRecords, has_annotations
from keras_stream.data.boxes.source import Detection
from keras_stream.data.datasets.base import MASK_FEATURE, RATE_FEATURE, Dataset
from keras_stream.data.datasets.detect import find_splits, open_folder, open_rows
from keras_stream.data.tfrecord.source import RecordSource
from keras_stream.data.user import UserSource
from keras_stream.errors import ArgumentError, DataError, warn
from keras_stream.loader.loader import HasLoader, Loader, changes_batches, loader_of
from keras_stream.loader.options import Options
from keras_stream.loader.pipeline import Pipeline
from keras_stream.loader.reader import Reader
from keras_stream.order.samplers import Samples
from keras_stream.source import BoxRole, Role, Source, X, Y
from keras_stream.storage.choice import storage_for
from keras_stream.storage.listing import as_path, check_folder

_FEATURE_OF: dict[object, str] = {Role.IMAGE: "image", Role.AUDIO: "audio", Role.MASK: MASK_FEATURE}


@dataclasses.dataclass
class Records:
    """Sample number to the dict that is stored."""

    pipeline: Pipeline
    names: tuple[str, str, str] = ("x", "y", "weight")
    kept_files: Callable[[int], dict[str, Any]] | None = None
    """Gives the features that are stored as their files' own bytes."""
    known_classes: Mapping[str, list[str]] | None = None
    """The class names by feature, where a path is packed."""

    def __call__(self, reader: Reader, position: int) -> dict[str, Any] | None:
        """`None` for a sample that is skipped."""
        source, index = self.pipeline.source, int(reader.draws.indices[position])
        if (sample := reader.sample(position, finished=True)) is None:
            return None
        record = {}
        for (part, *keys), value in leaves_with_paths(sample):
            named = keys and isinstance(keys[0], str)
            name = "/".join(map(str, keys if named else [self.names[int(part)], *keys]))
            if name in record:
                raise ArgumentError(f"Both x and y have a part named {name!r}. Rename one.")
            record[name] = value
        options = source.decode_options()
        if options and RATE_FEATURE in options and self.pipeline.transform is None:
            record[RATE_FEATURE] = np.int32(options[RATE_FEATURE])
        # Kept files have now proved that they decode.
        return record | self.kept_files(index) if self.kept_files else record

    def class_names(self) -> dict[str, list[str]]:
        """The source's names, where they are sure to describe the stored labels."""
        if self.known_classes is not None:
            return dict(self.known_classes)
        source, label = self.pipeline.source, self.names[1]
        names = source.class_names
        if names and self.pipeline.changes_samples(random=False):
            warn(
                f"The class names {some_of(names)} are not stored, since `transform` may change "
                f"the labels. Pass `class_names={{{label!r}: [...]}}` to store names, or "
                "`class_names={}` for none."
            )
            return {}
        return dict(names) if isinstance(names, dict) else {label: names} if names else {}

    def check_not_read_from(self, directory: str) -> None:
        for path in _shard_paths(self.pipeline):
            # Either the link or the file that it leads to could be replaced.
            folders = (os.path.dirname(path), os.path.dirname(os.path.realpath(path)))
            if os.path.realpath(directory) in map(os.path.realpath, folders):
                raise ArgumentError(
                    f"{directory!r} holds the shards that are being read, such as {path!r}. "
                    "Choose another folder."
                )


def _shard_paths(pipeline: Pipeline) -> Iterator[str]:
    for source in (own.source for own in pipeline.all()):
        source = source.boxes if isinstance(source, AsRecords) else source
        if isinstance(source, RecordSource):
            yield from source.shards.paths
        elif isinstance(source, UserSource) and isinstance(source.samples, HasLoader):
            yield from _shard_paths(loader_of(source.samples).pipeline)


def as_records(
    source: Any, image_size: Any, skip: bool, storage_options: Any
) -> tuple[Loader, Records]:
    """A loader that says which samples there are, and how each is stored."""
    if isinstance(source, str | os.PathLike):
        source = _open(as_path("source", source), skip, storage_options)
    elif storage_options is not None:
        raise ArgumentError(
            "`storage_options` is for a source that is a URL. Give it to the sequence instead."
        )
    if isinstance(source, Dataset):
        return _of_dataset(source, image_size, skip)
    if image_size is not None:
        raise ArgumentError("`image_size` is for a folder or table of images. Leave it out.")
    if isinstance(source, HasLoader):
        if changes_batches(source):
            raise ArgumentError(
                f"{type(source).__name__} changes batches in `__getitem__`, which `pack` would not "
                "call. Move that into `transform`."
            )
        loader = loader_of(source)
        if loader.options.batch_transform is not None:
            raise ArgumentError(
                "`pack` stores single samples, so it cannot run `batch_transform`. Pack "
                "`seq.with_options(batch_transform=None)`."
            )
        if isinstance(loader.source, Detection) and loader.options.transform is None:
            return _of_boxes(loader.source, loader.samples, skip)
        if any(isinstance(part.role, BoxRole) for part in loader.source.parts.values()):
            warn(
                "These boxes are stored as plain numbers, which no augmentation will move. For "
                "shards that DetectionSequence reads, pack each sequence alone and without "
                "`transform`."
            )
    else:
        source = source if isinstance(source, Source) else UserSource(source, has_epochs=False)
        loader = Loader(source, Options(seed=0, workers=0))
    # Shards outlast any cache, so nothing is taken from one.
    return loader.each_once(False), Records(loader.pipeline.copy(skip=skip, cache=None))


def _of_boxes(boxes: Detection, samples: Samples, skip: bool) -> tuple[Loader, Records]:
    """Such records hold each image's own file."""
    whole = {"image_size": None, "crop_to_aspect_ratio": False, "pad_to_aspect_ratio": False}
    source = AsRecords(boxes.with_decoding(whole))
    loader = Loader(source, Options(seed=0, workers=0)).view(samples)
    records = Records(loader.pipeline.copy(skip=skip), known_classes=source.names)
    return loader.each_once(False), records


def _open(path: str, skip: bool, storage_options: Any) -> Dataset:
    if rows := open_rows(path, storage_options):
        for fault in rows.faults.values():
            raise DataError(f"{fault.problem} To pack the other columns, pass a sequence of them.")
        return rows
    if not has_annotations(path, storage_options):
        check_folder(storage_for(path, storage_options), path)
    check_not_split(path, storage_options)
    if (files := open_folder(path, skip, storage_options=storage_options)) is None:
        raise ArgumentError(f"{path!r} holds no images, audio, video, text or array files to pack.")
    return files


def check_not_split(path: str, storage_options: Any = None) -> None:
    if splits := find_splits(path, storage_options):
        raise ArgumentError(
            f"The parts of {path!r} are splits: {some_of(splits)}. Pack each one "
            f"by itself, starting with {splits[0]!r}."
        )


def _of_dataset(dataset: Dataset, image_size: Any, skip: bool) -> tuple[Loader, Records]:
    source = dataset.source(image_size, whole=True)
    roles = {path: part.role for path, part in source.parts.items()}
    if image_size is not None and not {Role.IMAGE, Role.MASK} & {*roles.values()}:
        raise ArgumentError(
            f"A size is for a folder or table of images, but {dataset.path!r} is {dataset.layout}. "
            "Leave it out."
        )
    if rate := dataset.needed.get("sampling_rate"):
        warn(f"The sample rates are mixed, so all clips are stored at the most common, {rate} Hz.")
    if dataset.needed.get("mono"):
        warn("The channel counts are mixed, so all clips are stored as mono.")
    x = _FEATURE_OF.get(roles.get(X, Role.UNKNOWN), "x")
    y = _FEATURE_OF.get(roles.get(Y, Role.UNKNOWN), "label")
    kept = dataset.image_files if image_size is None else None
    loader = Loader(source, Options(seed=0, workers=0))
    records = Records(loader.pipeline.copy(skip=skip), (x, y, "weight"), kept, dataset.class_names)
    return loader.each_once(False), records
