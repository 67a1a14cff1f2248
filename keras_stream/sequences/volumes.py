"""The sequence of scans."""

from collections.abc import Sequence
from typing import Any, Self, Unpack

from keras_stream.bridge.caller import keras_caller
from keras_stream.loader.parent.options import Augment, Cache, OnError, Options, Transform, Workers
from keras_stream.sequences.option_groups import EVERY, FILE, LIST
from keras_stream.sequences.signatures import shows_options
from keras_stream.sequences.stream import StreamSequence
from keras_stream.sources.files.like import INFERRED
from keras_stream.sources.keywords import UserRead
from keras_stream.sources.volumes.opener import MoreVolumeKeywords, find_volume_splits, open_volumes


@shows_options(LIST, FILE, EVERY)
class VolumeSequence(StreamSequence):
    """Reads NIfTI files and DICOM series, with masks or labels. It needs the `medical` extra.

    Scans come as float32 (x, y, z, channels), in the closest RAS orientation and with the stored
    scaling applied. Masks come as (x, y, z, 1) class numbers, and must lie on their image's grid.

    Args:
        images: A folder, a pattern, or a list of files or of the folders of series. An entry that
            is a list itself has the channels of one sample.
        masks: A folder, a pattern or a list. They are paired with the images by stem; a list
            follows lists of channels by position. A `dataset.json` beside `labelsTr` names the
            classes.
        labels: In place of masks, one label for each sample, or `"inferred"` for class folders.
        spacing: The millimetres between voxels to resample to: one number, or three for x, y and
            z, of which `None` keeps an axis as it is. Masks take the nearest voxel.
        channel_suffixes: How the stems of one sample's channels end, such as `["_t1", "_t2"]`.
            Other scans are passed over. nnU-Net's `_0000` and `_0001` are found without it.
        image_suffix: The same for images with one channel.
        mask_suffix: What a mask's stem has after the sample's name, such as `"_seg"`.
        class_weight: A weight per class, as a list or dict. Batches then have weights of shape
            (x, y, z). Classes that are not listed weigh 1.
        ignore_index: Voxels with this number count in no loss or metric, and padding gets it.
        reader: For any other format, a function from a local path to (x, y, z) or (x, y, z,
            channels) voxels, or to a tuple of those and their affine in RAS millimetres. A dict
            from endings to functions chooses the files.
        **options: The list options, file options and options of every sequence.

    Example:

    ```python
    scans = ks.VolumeSequence("task/imagesTr", "task/labelsTr", spacing=2, batch_size=1)
    voxels, masks = scans[0]
    ```
    """

    _find_splits = staticmethod(find_volume_splits)

    def __init__(
        self,
        images: Any,
        masks: Any = None,
        labels: Any = None,
        spacing: float | Sequence[float | None] | None = None,
        *,
        channel_suffixes: Sequence[str] | None = None,
        image_suffix: str = "",
        mask_suffix: str = "",
        class_weight: Any = None,
        ignore_index: int | None = None,
        reader: UserRead | None = None,
        batch_size: int | None = Options.batch_size,
        shuffle: bool = Options.shuffle,
        seed: int | None = None,
        workers: Workers = Options.workers,
        cache: Cache = None,
        transform: Transform | None = None,
        augment: Augment | None = None,
        on_error: OnError = Options.on_error,
        **options: Unpack[MoreVolumeKeywords],
    ) -> None:
        opened = open_volumes(
            images,
            masks,
            labels,
            spacing,
            channel_suffixes=channel_suffixes,
            image_suffix=image_suffix,
            mask_suffix=mask_suffix,
            class_weight=class_weight,
            ignore_index=ignore_index,
            reader=reader,
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            workers=workers,
            cache=cache,
            transform=transform,
            augment=augment,
            on_error=on_error,
            caller=keras_caller(self),
            **options,
        )
        self._start(opened)

    def like(
        self, data: Any, masks: Any = None, labels: Any = INFERRED, *, sample_weight: Any = None
    ) -> Self:
        """Return an ordered view of other scans, with this sequence's options and classes.

        Args:
            data: As `images`, or a folder that holds their masks too.
            masks: As for the constructor. Without any, there are no masks.
            labels: One for each sample, or `None` for none. By default they are those that the
                class folders give, if any.
            sample_weight: One weight for each sample.
        """
        return self._like(data, masks, labels, sample_weight=sample_weight)
