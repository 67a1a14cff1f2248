"""Sequences of image files."""

import os
from collections.abc import Sequence
from typing import Any

import keras

from keras_stream.checks import check_choice
from keras_stream.engine.options import Options
from keras_stream.formats.image import IMAGE_OPTION_NAMES, ImageOptions
from keras_stream.sequences.stream import StreamSequence
from keras_stream.sources.files import index_folder
from keras_stream.sources.images import IMAGE_FILES, ImageSource


def take_image_options(keywords: dict[str, Any]) -> dict[str, Any]:
    """Remove the image options from `keywords`; the data format defaults to Keras's setting."""
    taken = {name: keywords.pop(name) for name in IMAGE_OPTION_NAMES if name in keywords}
    return {**taken, "data_format": taken.get("data_format") or keras.config.image_data_format()}


def split_image_options(owner: object, keywords: dict[str, Any]) -> dict[str, Any]:
    """Take the image options, and check the others before any slow listing."""
    taken = take_image_options(keywords)
    Options.from_keywords(type(owner).__name__, keywords, also_known=IMAGE_OPTION_NAMES)
    return taken


class ImageFolderSequence(StreamSequence):
    """Reads a folder with one subfolder of images per class.

    It takes the arguments of `keras.utils.image_dataset_from_directory`, with the same class order
    and label shapes. Batches keep the files' dtype, usually uint8: scale them in the model with
    `ks.layers.Normalize`. It reads JPEG, PNG, TIFF, WebP, AVIF, BMP, GIF and PPM.

    Every read is shuffled unless `shuffle=False`; for predictions use `ordered()` or `ks.predict`.

    Args:
        directory: The folder.
        labels: `"inferred"` from the subfolders, `None`, or one integer per file in sorted order.
        label_mode: `"int"`, `"categorical"`, `"binary"` or `None`.
        class_names: The subfolders to read, in class order.
        color_mode: `"grayscale"`, `"rgb"`, `"rgba"`, or `None` for the bands as stored.
        image_size: `(height, width)`, or `None` to keep the stored size.
        validation_split: With `subset`, keep one half of `split(validation_split)`.
        subset: `"training"` or `"validation"`. For both, call `split`.
        interpolation: `"bilinear"`, `"nearest"`, `"bicubic"`, `"area"`, `"lanczos3"`,
            `"lanczos5"`, `"gaussian"` or `"mitchellcubic"`.
        follow_links: Also read linked folders inside the class folders.
        crop_to_aspect_ratio: Cut the edges off rather than stretch.
        pad_to_aspect_ratio: Add black bars rather than stretch.
        data_format: The layout of batches. `transform` and `augment` always see channels last.
        format: Accepted so that Keras's calls work unchanged; batches are NumPy arrays.
        verbose: Print the file count, and show progress for long listings.
        **options: The image options below, and the options of `StreamSequence`.

    Image options:
        dtype: `"uint8"`, `"uint16"` or `"float32"`. By default, the commonest among 64 files.
        antialias: Filter when shrinking. Off by default, as in Keras.
        reduced_decode: Decode large JPEGs at 1/2, 1/4 or 1/8 size, never below `image_size`.
        exif_transpose: Apply the EXIF orientation. On by default.
        max_pixels: Refuse larger images from their header. 2**28 (268 million) by default.

    Example:

    ```python
    train, validation = ks.ImageFolderSequence("photos", image_size=(32, 32)).split(0.2)
    model.fit(train, validation_data=validation, epochs=2)
    ```
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        labels: Any = "inferred",
        label_mode: str | None = "int",
        class_names: Sequence[str] | None = None,
        color_mode: str | None = "rgb",
        batch_size: int | None = Options.batch_size,
        image_size: tuple[int, int] | int | None = (256, 256),
        shuffle: bool = Options.shuffle,
        seed: int | None = None,
        validation_split: float | None = None,
        subset: str | None = None,
        interpolation: str = ImageOptions.interpolation,
        follow_links: bool = False,
        crop_to_aspect_ratio: bool = False,
        pad_to_aspect_ratio: bool = False,
        data_format: str | None = None,
        format: str = "tf",
        verbose: bool = True,
        **options: Any,
    ) -> None:
        check_choice("format", format, ("tf", "grain"))
        options.update(batch_size=batch_size, shuffle=shuffle, seed=seed)
        options.update(color_mode=color_mode, image_size=image_size, interpolation=interpolation)
        options.update(crop_to_aspect_ratio=crop_to_aspect_ratio, data_format=data_format)
        options.update(pad_to_aspect_ratio=pad_to_aspect_ratio)
        storage_options = options.pop("storage_options", None)
        image_options = ImageOptions(**split_image_options(self, options))
        paths, found = index_folder(
            directory,
            IMAGE_FILES,
            labels,
            label_mode,
            class_names,
            follow_links,
            verbose,
            storage_options,
        )
        super().__init__(ImageSource(paths, image_options, found), **options)
        self._keep_subset(validation_split, subset)
