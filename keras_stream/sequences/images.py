"""Sequences of image files."""

from collections.abc import Sequence
from typing import Any, Self, Unpack

from keras_stream.bridge.caller import keras_caller
from keras_stream.loader.parent.options import Augment, Cache, OnError, Options, Transform, Workers
from keras_stream.media.image.options import ImageOptions
from keras_stream.sequences.files import FileSequence
from keras_stream.sequences.listed import ListSequence
from keras_stream.sequences.option_groups import EVERY, FILE, FOLDER, IMAGE, LIST, TEXT
from keras_stream.sequences.signatures import shows_options
from keras_stream.sequences.stream import StreamSequence
from keras_stream.sources.arguments import FORMAT, FileOptions
from keras_stream.sources.files.listed import ListOptions
from keras_stream.sources.files.opener import FolderOptions
from keras_stream.sources.images.opener import (
    IMAGE_SIZE,
    ImageFiles,
    MoreImageListKeywords,
    MorePictureKeywords,
    find_segmentation_splits,
    open_image_folder,
    open_image_list,
    open_segmentation,
)
from keras_stream.sources.keywords import (
    ClassNames,
    Folder,
    LabelMode,
    LabelSeparator,
    MoreKeywords,
    Size,
    UserRead,
)


@shows_options(FOLDER, IMAGE, FILE, EVERY)
class ImageFolderSequence(FileSequence):
    """Reads a folder with one subfolder of images per class.

    It takes the arguments of `keras.utils.image_dataset_from_directory`, with the same class order
    and label shapes. Batches keep the files' dtype, usually uint8: scale them in the model with
    `ks.layers.Normalize`. It reads JPEG, PNG, TIFF, WebP, AVIF, BMP, GIF and PPM.

    Args:
        directory: The folder.
        format: It has no effect, and is accepted so that Keras's calls work unchanged.
        reader: For any other format, a function from a local path to an array of shape (height,
            width) or (height, width, bands). A dict from endings to functions chooses the files.
        **options: The folder options, image options, file options and options of every sequence.

    Example:

    ```python
    train, validation = ks.ImageFolderSequence("photos", image_size=(32, 32)).split(0.2)
    model.fit(train, validation_data=validation, epochs=2)
    ```
    """

    _find_splits = staticmethod(ImageFiles.find_splits)

    def __init__(
        self,
        directory: Folder,
        labels: Any = FolderOptions.labels,
        label_mode: str | None = FolderOptions.label_mode,
        class_names: Sequence[str] | None = None,
        color_mode: str | None = ImageOptions.color_mode,
        batch_size: int | None = Options.batch_size,
        image_size: Size = IMAGE_SIZE,
        shuffle: bool = Options.shuffle,
        seed: int | None = None,
        validation_split: float | None = None,
        subset: str | None = None,
        interpolation: str = ImageOptions.interpolation,
        follow_links: bool = FolderOptions.follow_links,
        crop_to_aspect_ratio: bool = ImageOptions.crop_to_aspect_ratio,
        pad_to_aspect_ratio: bool = ImageOptions.pad_to_aspect_ratio,
        data_format: str | None = None,
        format: str = FORMAT,
        verbose: bool = FileOptions.verbose,
        *,
        shorter_side: int | None = None,
        antialias: bool = ImageOptions.antialias,
        dtype: Any = None,
        reduced_decode: bool = ImageOptions.reduced_decode,
        exif_transpose: bool = ImageOptions.exif_transpose,
        first_frame: bool = ImageOptions.first_frame,
        max_pixels: int = ImageOptions.max_pixels,
        reader: UserRead | None = None,
        storage_options: dict[str, Any] | None = None,
        workers: Workers = Options.workers,
        cache: Cache = None,
        transform: Transform | None = None,
        augment: Augment | None = None,
        on_error: OnError = Options.on_error,
        **options: Unpack[MoreKeywords],
    ) -> None:
        opened = open_image_folder(
            directory,
            labels=labels,
            label_mode=label_mode,
            class_names=class_names,
            color_mode=color_mode,
            batch_size=batch_size,
            image_size=image_size,
            shuffle=shuffle,
            seed=seed,
            validation_split=validation_split,
            subset=subset,
            interpolation=interpolation,
            follow_links=follow_links,
            crop_to_aspect_ratio=crop_to_aspect_ratio,
            pad_to_aspect_ratio=pad_to_aspect_ratio,
            data_format=data_format,
            format=format,
            verbose=verbose,
            shorter_side=shorter_side,
            antialias=antialias,
            dtype=dtype,
            reduced_decode=reduced_decode,
            exif_transpose=exif_transpose,
            first_frame=first_frame,
            max_pixels=max_pixels,
            reader=reader,
            storage_options=storage_options,
            workers=workers,
            cache=cache,
            transform=transform,
            augment=augment,
            on_error=on_error,
            caller=keras_caller(self),
            **options,
        )
        self._start(opened)


@shows_options(LIST, IMAGE, TEXT, FILE, EVERY)
class ImageListSequence(ListSequence):
    """Reads a list of image files. `from_table` takes the list from a CSV file or a DataFrame.

    Args:
        paths: The files. Missing ones are reported here, unless `on_error="skip"`.
        labels: One per file: class names, integers, numbers, rows of numbers, lists of tags,
            arrays of tokens, or the paths of target images or `.npy` files. A dict of such lists
            makes `y` a dict.
        target_options: For target images, the image options that differ from the inputs'.
        reader: As for `ImageFolderSequence`. It also opens targets of a format that is not read.
        **options: The list options, image options, file options and options of every sequence.
            For labels such as captions, also the text options.

    Example:

    ```python
    paths = ["photos/cat/0.jpg", "photos/dog/0.jpg"]
    seq = ks.ImageListSequence(paths, ["cat", "dog"], image_size=(32, 32))
    ```
    """

    _ks_medium = ImageFiles

    def __init__(
        self,
        paths: Any,
        labels: Any = None,
        *,
        image_size: Size = IMAGE_SIZE,
        target_options: dict[str, Any] | None = None,
        reader: UserRead | None = None,
        label_mode: LabelMode | None = ListOptions.label_mode,
        class_names: ClassNames = None,
        label_separator: LabelSeparator = None,
        sample_weight: Any = None,
        directory: Folder | None = None,
        batch_size: int | None = Options.batch_size,
        shuffle: bool = Options.shuffle,
        seed: int | None = None,
        workers: Workers = Options.workers,
        cache: Cache = None,
        transform: Transform | None = None,
        augment: Augment | None = None,
        on_error: OnError = Options.on_error,
        **options: Unpack[MoreImageListKeywords],
    ) -> None:
        opened = open_image_list(
            paths,
            labels,
            image_size=image_size,
            target_options=target_options,
            reader=reader,
            label_mode=label_mode,
            class_names=class_names,
            label_separator=label_separator,
            sample_weight=sample_weight,
            directory=directory,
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


@shows_options(IMAGE, FILE, EVERY)
class SegmentationSequence(StreamSequence):
    """Reads images with their masks, paired by file stem.

    Masks come as (height, width, 1) class numbers, resized by nearest neighbour. Palette masks keep
    their indices, 255 included.

    Args:
        images: A folder or a list of files.
        masks: Likewise; they may be `.npy` files. Files without a partner are an error, unless
            `on_error="skip"`.
        mask_suffix: What a mask's stem has after its image's, such as `"_mask"`. Other kinds of
            mask in the folder are then passed over.
        image_suffix: Likewise for images.
        colors: For masks in colour: each class's (red, green, blue), a dict from colours to class
            numbers, or a function from int32 pixels of shape (height, width, 4) to class numbers.
        mask_threshold: Pixels brighter than this become 1, and the others 0. For masks of 0 and
            255, pass 127. Pixels of `ignore_index` keep it, unless they are the white of such
            masks.
        class_weight: A weight per class, as a list or dict. Batches then have per-pixel weights of
            shape (height, width). Classes that are not listed weigh 1.
        ignore_index: Pixels with this number count in no loss or metric, and padding gets it.
            Batches then have per-pixel weights too. Without it, the bars of `pad_to_aspect_ratio`
            are -1, in int32 masks.
        reader: As for `ImageFolderSequence`. It also opens masks of a format that is not read.
        **options: The image options, file options and options of every sequence.

    Example:

    ```python
    seq = ks.SegmentationSequence("pairs/images", "pairs/masks", (32, 32), ignore_index=255)
    images, masks, weights = seq[0]
    ```
    """

    _find_splits = staticmethod(find_segmentation_splits)

    def __init__(
        self,
        images: Any,
        masks: Any,
        image_size: Size = IMAGE_SIZE,
        *,
        mask_suffix: str = "",
        image_suffix: str = "",
        colors: Any = None,
        mask_threshold: float | None = None,
        class_weight: Any = None,
        ignore_index: int | None = None,
        reader: UserRead | None = None,
        storage_options: dict[str, Any] | None = None,
        verbose: bool = FileOptions.verbose,
        batch_size: int | None = Options.batch_size,
        shuffle: bool = Options.shuffle,
        seed: int | None = None,
        workers: Workers = Options.workers,
        cache: Cache = None,
        transform: Transform | None = None,
        augment: Augment | None = None,
        on_error: OnError = Options.on_error,
        **options: Unpack[MorePictureKeywords],
    ) -> None:
        opened = open_segmentation(
            images,
            masks,
            image_size,
            mask_suffix=mask_suffix,
            image_suffix=image_suffix,
            colors=colors,
            mask_threshold=mask_threshold,
            class_weight=class_weight,
            ignore_index=ignore_index,
            reader=reader,
            storage_options=storage_options,
            verbose=verbose,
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

    def like(self, data: Any, masks: Any = None) -> Self:
        """Return an ordered view of other images, with this sequence's options.

        Args:
            data: A folder or a list of images, or a folder that holds their masks too.
            masks: A folder or a list of masks. Without any, there are no labels.
        """
        return self._like(data, masks)
