"""The names and types of the options that several sequences share.

Their defaults are those of the class that checks them, such as `Options` and `ImageOptions`.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from keras_stream.columns.dates.patterns import DateFormat
from keras_stream.loader.parent.options import Augment, Cache, OnError, Transform, Workers

Folder = str | os.PathLike[str]
Size = tuple[int, int] | int | None
UserRead = Callable[[str], Any] | Mapping[str, Callable[[str], Any]]
Impute = str | Mapping[Any, str] | None
# For several outputs, each of these may be a dict by output.
LabelMode = str | Mapping[str, str | None]
ClassNames = Sequence[str] | Mapping[str, Any] | None
LabelSeparator = str | Mapping[str, str | None] | None


class CommonKeywords(TypedDict, total=False):
    """The options of every sequence that each constructor names in its signature."""

    batch_size: int | None
    shuffle: bool
    seed: int | None
    workers: Workers
    cache: Cache
    transform: Transform | None
    augment: Augment | None
    on_error: OnError


class MoreViewKeywords(TypedDict, total=False):
    """The other options of every sequence that a view can change."""

    drop_remainder: bool
    use_multiprocessing: bool
    max_queue_size: int | None
    batch_transform: Any
    batch_augment: Any
    timeout: float | None
    pad_to_largest: bool
    roles: Mapping[str, str] | None
    buckets: int | Sequence[int] | None
    balance: bool | str
    per_class: int | Mapping[str, int] | None
    cache_limit: int | float | None
    num_shards: int | None
    shard_index: int | None


class MoreKeywords(MoreViewKeywords, total=False):
    """The options of every sequence that a constructor takes as `**options`."""

    pad_value: float | str | bytes | Mapping[str, Any] | None


class SequenceKeywords(CommonKeywords, MoreKeywords, total=False):
    """The options of every sequence."""


class FileKeywords(TypedDict, total=False):
    """The file options."""

    storage_options: dict[str, Any] | None
    verbose: bool


class ReaderKeywords(TypedDict, total=False):
    """The option that opens other formats."""

    reader: UserRead | None


class FolderKeywords(TypedDict, total=False):
    """The folder options."""

    labels: Any
    label_mode: str | None
    class_names: Sequence[str] | None
    validation_split: float | None
    subset: str | None
    follow_links: bool


class LabelKeywords(TypedDict, total=False):
    """The list options, but for `directory`, which `from_table` names itself."""

    label_mode: LabelMode | None
    class_names: ClassNames
    label_separator: LabelSeparator
    sample_weight: Any


class ListKeywords(LabelKeywords, total=False):
    """The list options."""

    directory: Folder | None


class ColumnKeywords(TypedDict, total=False):
    """The column options."""

    stack: bool
    exclude: Sequence[str | int] | str
    impute: Impute
    sample_weight: Any
    default: Any
    cast: Mapping[Any, Any] | None
    lengths: bool
    masks: Sequence[str]
    categorical: Sequence[str | int] | Mapping[Any, Any]
    class_names: ClassNames
    label_mode: LabelMode
    label_separator: LabelSeparator
    date_format: DateFormat
    directory: Folder | None


class FrameKeywords(TypedDict, total=False):
    """The image options that apply to the frames of a video too, but for `image_size`."""

    shorter_side: int | None
    color_mode: str | None
    interpolation: str
    antialias: bool
    crop_to_aspect_ratio: bool
    pad_to_aspect_ratio: bool
    data_format: str | None
    max_pixels: int


class MoreImageKeywords(FrameKeywords, total=False):
    """The image options, but for `image_size`, whose default differs between sequences."""

    dtype: Any
    reduced_decode: bool
    exif_transpose: bool
    first_frame: bool


class ImageKeywords(MoreImageKeywords, total=False):
    """The image options."""

    image_size: Size


class AudioKeywords(TypedDict, total=False):
    """The audio options."""

    sampling_rate: int | None
    output_sequence_length: int | None
    random_window: bool
    mono: bool
    dtype: Any
    channel_axis: bool


class VideoKeywords(TypedDict, total=False):
    """The video options."""

    frames: int
    fps: float | None
    random_window: bool


class TextKeywords(TypedDict, total=False):
    """The text options."""

    tokenizer: Any
    sequence_length: int | None
    padding_mask: bool


def pick(options: Mapping[str, Any], group: type) -> dict[str, Any]:
    """Those of `options` that belong to a group, which is one of the classes above."""
    return {name: value for name, value in options.items() if name in group.__annotations__}
