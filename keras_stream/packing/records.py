"""What is stored for each sample of whatever was given to `pack`."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.trees import TreePath, leaves_with_paths
from keras_stream.errors import ArgumentError, DataError, Fix, warn
from keras_stream.loader.parent.loader import HasLoader, Loader, changes_batches, loader_of
from keras_stream.loader.parent.options import Options
from keras_stream.loader.parent.views import each_once
from keras_stream.loader.worker.pipeline import Pipeline
from keras_stream.loader.worker.reader import Reader
from keras_stream.media.audio.clips import AudioOptions
from keras_stream.order.samples import Samples
from keras_stream.packing.boxes import BoxRecords
from keras_stream.parts import Part, Role, X, Y
from keras_stream.source import Source
from keras_stream.sources.boxes.source import Detection
from keras_stream.sources.detect import detect_rows
from keras_stream.sources.detect.annotations import has_annotations
from keras_stream.sources.detect.call import RunOptions
from keras_stream.sources.detect.files import detect_folder
from keras_stream.sources.detect.found import MASK_FEATURE, RATE_FEATURE, Found, Hints, Layout, Size
from keras_stream.sources.detect.layouts import VIDEO, find_splits
from keras_stream.sources.detect.stored import image_paths, raw_parts
from keras_stream.sources.records.source import RecordSource
from keras_stream.sources.user.source import UserSource
from keras_stream.storage.choice import storage_for
from keras_stream.storage.listing import as_path, check_folder

_FEATURE_OF: dict[object, str] = {Role.IMAGE: "image", Role.AUDIO: "audio", Role.MASK: MASK_FEATURE}
# What differs among clips that need each option, and what the option does.
_OF_SOUND = {
    "sampling_rate": ("sample rates", Fix("sampling_rate", "", "to store all clips at one rate")),
    "mono": ("channel counts", Fix("mono", "True", "to store all clips with one channel")),
}
# An image's own file would not hold what these make of it.
_OF_PIXELS = (
    *("dtype", "color_mode", "exif_transpose", "first_frame"),
    *("colors", "mask_threshold", "ignore_index"),
)


@dataclasses.dataclass
class Records:
    """Makes of each sample the dict that is stored."""

    pipeline: Pipeline
    names: tuple[str, str, str] = ("x", "y", "weight")
    """The features for the parts of x, y and the weights that have no name of their own."""
    kept_files: Sequence[TreePath] = ()
    """The parts that are stored as the bytes of their image files."""
    known_classes: Mapping[str, list[str]] | None = None
    """The class names by feature, where a path is packed."""

    def __call__(self, reader: Reader, position: int) -> dict[str, Any] | None:
        """The record, or `None` for a sample that is skipped."""
        source, index = self.pipeline.source, int(reader.plan.indices[position])
        if (sample := reader.sample(position, finished=True)) is None:
            return None
        record = {}
        for path, value in leaves_with_paths(sample):
            name = _feature_name(path, self.names)
            if name in record:
                raise ArgumentError(f"Both x and y have a part named {name!r}. Rename one.")
            record[name] = value
        options = source.decode_options()
        if options and RATE_FEATURE in options and self.pipeline.transform is None:
            record[RATE_FEATURE] = np.int32(options[RATE_FEATURE])
        if self.kept_files:  # They have now proved that they decode.
            stored = raw_parts(source, index)
            for path in self.kept_files:
                files = stored[path]
                name = _feature_name(path, self.names)
                record[name] = np.array(files, object) if isinstance(files, list) else files
        return record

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
        if isinstance(names, dict):
            return dict(names)
        return {label: names} if names else {}

    def check_not_read_from(self, directory: str) -> None:
        for path in _shard_paths(self.pipeline):
            # Either the link or the file that it leads to could be replaced.
            folders = (os.path.dirname(path), os.path.dirname(os.path.realpath(path)))
            if os.path.realpath(directory) in map(os.path.realpath, folders):
                raise ArgumentError(
                    f"{directory!r} holds the shards that are being read, such as {path!r}. "
                    "Choose another folder."
                )


def _feature_name(path: TreePath, names: tuple[str, str, str]) -> str:
    side, *keys = path
    is_named = keys and isinstance(keys[0], str)
    return "/".join(map(str, keys if is_named else [names[int(side)], *keys]))


def _shard_paths(pipeline: Pipeline) -> Iterator[str]:
    for source in (own.source for own in pipeline.all()):
        source = source.boxes if isinstance(source, BoxRecords) else source
        if isinstance(source, RecordSource):
            yield from source.shards.paths
        elif isinstance(source, UserSource) and isinstance(source.samples, HasLoader):
            yield from _shard_paths(loader_of(source.samples).pipeline)


def as_records(
    source: Any, image_size: Size | None, sound: AudioOptions, options: RunOptions
) -> tuple[Loader, Records]:
    """A loader that says which samples there are, and how each is stored."""
    skip = options.tolerant
    if isinstance(source, str | os.PathLike):
        source = _detect(as_path("source", source), options)
    elif options.storage_options is not None:
        raise ArgumentError(
            "`storage_options` is for a source that is a URL. Give it to the sequence instead."
        )
    chosen = {name: value for name in _OF_SOUND if (value := getattr(sound, name))}
    parts = source.whole.source.parts.values() if isinstance(source, Found) else ()
    if chosen and all(part.role is not Role.AUDIO for part in parts):
        raise ArgumentError(
            f"`{next(iter(chosen))}` is for the path of data with audio. Leave it out, or give it "
            "to the sequence."
        )
    if isinstance(source, Found):
        return _of_path(source, image_size, chosen, skip)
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
            return _of_boxes(loader.source, skip, loader.samples)
        if any(part.role is Role.BOX_CLASSES for part in loader.source.parts.values()):
            warn(
                "These boxes are stored as plain numbers, which no augmentation will move. For "
                "shards that DetectionSequence reads, pack each sequence alone and without "
                "`transform`."
            )
    else:
        source = source if isinstance(source, Source) else UserSource(source, has_epochs=False)
        loader = Loader(source, Options(seed=0, workers=0))
    # Shards outlast any cache, so nothing is taken from one.
    return each_once(loader, False), Records(loader.pipeline.copy(skip=skip, cache=None))


def _of_boxes(
    boxes: Detection, skip: bool, samples: Samples | None = None
) -> tuple[Loader, Records]:
    """Records of boxes, which hold each image's own file."""
    whole = {"image_size": None, "crop_to_aspect_ratio": False, "pad_to_aspect_ratio": False}
    source = BoxRecords(boxes.with_decoding(whole))
    loader = Loader(source, Options(seed=0, workers=0))
    if samples is not None:
        loader = loader.view(samples)
    records = Records(loader.pipeline.copy(skip=skip), known_classes=source.names)
    return each_once(loader, False), records


def _detect(path: str, options: RunOptions) -> Found:
    storage_options = options.storage_options
    if rows := detect_rows(path, Hints(), options):
        if fault := next(iter(rows.faults.values()), None):
            raise DataError(f"{fault.problem} To pack the other columns, pass a sequence of them.")
        return rows
    if not has_annotations(path, storage_options):
        check_folder(storage_for(path, storage_options), path)
    check_not_split(path, storage_options)
    if (files := detect_folder(path, Hints(), options)) is None:
        raise ArgumentError(f"{path!r} holds no images, audio, video, text or array files to pack.")
    return files


def check_not_split(path: str, storage_options: Any = None) -> None:
    if splits := find_splits(path, storage_options):
        raise ArgumentError(
            f"The parts of {path!r} are splits: {some_of(splits)}. Pack each one "
            f"by itself, starting with {splits[0]!r}."
        )


def _of_path(
    found: Found, image_size: Size | None, sound: Mapping[str, Any], skip: bool
) -> tuple[Loader, Records]:
    source, images = found.whole.source, image_paths(found.whole.source)
    of_pixels = found.run_options.keywords_among(_OF_PIXELS)
    if isinstance(source, Detection):
        of_pixels.pop("exif_transpose", None)  # The records say so.
        if image_size is not None or of_pixels:
            what = f"`{next(iter(of_pixels))}`" if of_pixels else "the size"
            raise ArgumentError(f"Records of boxes keep each image's own file. Leave {what} out.")
        return _of_boxes(source, skip)
    if image_size is not None:
        if not images:
            raise ArgumentError(
                f"A size is for a folder or table of images, but {found.path!r} has none. "
                "Leave it out."
            )
        source = source.with_decoding({"image_size": image_size})
    elif images and not of_pixels and found.layout in (Layout.ROWS, Layout.SHARDS):
        # These stay encoded and are decoded only as a test, which any number of bands passes.
        source = source.with_decoding({"color_mode": None})
    for name, (what, fix) in _OF_SOUND.items():
        # To look at the clips, detection has brought them together in some way of its own.
        if found.whole.call.keywords.get(name) and name not in sound:
            raise ArgumentError(f"The {what} are mixed in {found.path!r}.", fix)
    if sound:
        source = source.with_decoding(sound)
    x_role, y_role = (source.parts.get(path, Part()).role for path in (X, Y))
    y_name = "target" if y_role is Role.IMAGE else _FEATURE_OF.get(y_role, "label")
    names = (_FEATURE_OF.get(x_role, "x"), y_name, "weight")
    keeps_files = image_size is None and not of_pixels and found.kind != VIDEO.name
    classes = {_feature_name(path, names): own for path, own in found.class_names.items()}
    loader = Loader(source, Options(seed=0, workers=0))
    records = Records(
        loader.pipeline.copy(skip=skip), names, images if keeps_files else (), classes
    )
    return each_once(loader, False), records
