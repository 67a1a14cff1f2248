"""Sequences of image files."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, cast

import keras

from keras_stream._util.checks import check_choice, check_kind, some_of
from keras_stream.data.files import index_folder
from keras_stream.data.images.like import source_like
from keras_stream.data.images.options import IMAGE_OPTION_NAMES, ImageOptions, UsualSize
from keras_stream.data.images.pair_folders import find_pair_splits, images_and_masks_in
from keras_stream.data.images.pairing import pair_by_stem
from keras_stream.data.images.pairs import PairSource, SegmentationSource
from keras_stream.data.images.reader import ImageReader
from keras_stream.data.images.source import IMAGE_FILES, ImageSource, sample_headers
from keras_stream.data.lists.file_lists import resolve_files
from keras_stream.data.lists.like import FileRecipe
from keras_stream.data.lists.listed import Listed, ListOptions
from keras_stream.errors import ArgumentError
from keras_stream.loader.options import Options
from keras_stream.sequences.batch_layers import checked_options
from keras_stream.sequences.files import FileSequence
from keras_stream.sequences.listed import ListSequence
from keras_stream.sequences.stream import StreamSequence
from keras_stream.source import Source
from keras_stream.storage.listing import Listing
from keras_stream.storage.paths import PathTable

_USUAL_SIZE = UsualSize((256, 256))


def take_image_options(keywords: dict[str, Any]) -> dict[str, Any]:
    """Remove the image options from `keywords`; the data format defaults to Keras's setting."""
    taken = {name: keywords.pop(name) for name in IMAGE_OPTION_NAMES if name in keywords}
    return {**taken, "data_format": taken.get("data_format") or keras.config.image_data_format()}


def split_image_options(owner: object, keywords: dict[str, Any]) -> dict[str, Any]:
    """Take the image options, and check the others before any slow listing."""
    taken = take_image_options(keywords)
    if taken.get("shorter_side") is not None and isinstance(taken.get("image_size"), UsualSize):
        taken["image_size"] = None
    checked_options(owner, keywords, *IMAGE_OPTION_NAMES)
    return taken


def _images_like(original: Source, listed: Listed, target_options: Any = None) -> ImageSource:
    assert isinstance(original, ImageSource)
    options = original.reader.options
    if not isinstance(targets := listed.labels, PathTable):
        return source_like(original, ImageSource(listed.paths, options, targets, listed.weights))
    reader = ImageReader(options.changed(target_options or {}), sample_headers(targets))
    pairs = PairSource(listed.paths, targets, options, reader, listed.weights, target_options)
    return source_like(original, pairs)


class ImageFolderSequence(FileSequence):
    """Reads a folder with one subfolder of images per class.

    It takes the arguments of `keras.utils.image_dataset_from_directory`, with the same class order
    and label shapes. Batches keep the files' dtype, usually uint8: scale them in the model with
    `ks.layers.Normalize`. It reads JPEG, PNG, TIFF, WebP, AVIF, BMP, GIF and PPM.

    Args:
        directory: The folder.
        format: It has no effect, and is accepted so that Keras's calls work unchanged.
        **options: The folder options, image options, file options and options of every sequence.

    Folder options:
        labels: `"inferred"` from the subfolders, `None`, or one integer per file in sorted order.
        label_mode: `"int"`, `"categorical"`, `"binary"` or `None`.
        class_names: The classes, in order. Other subfolders are not read, and a class may lack one.
        validation_split: With `subset`, keep one half of `split(validation_split)`.
        subset: `"training"` or `"validation"`. For both, call `split`.
        follow_links: Also read linked folders inside the class folders.

    Image options:
        image_size: `(height, width)`, one side for a square, or `None` to keep the stored size.
            Where the signature gives no size, as for records and tables, the stored size is kept.
        shorter_side: In place of `image_size`: resize so that the shorter side has this length.
            The layers do not take it.
        color_mode: Or `"grayscale"`, `"rgba"`, or `None` for the bands as stored.
        interpolation: Or `"nearest"`, `"bicubic"`, `"area"`, `"lanczos3"`, `"lanczos5"`,
            `"gaussian"` or `"mitchellcubic"`.
        antialias: Filter when shrinking.
        crop_to_aspect_ratio: Cut the edges off rather than stretch.
        pad_to_aspect_ratio: Add black bars rather than stretch.
        data_format: The layout of batches. `transform` and `augment` always see channels last.
        dtype: `"uint8"`, `"uint16"` or `"float32"`. By default, the commonest among 64 files.
        reduced_decode: Decode large JPEGs at 1/2, 1/4 or 1/8 size, never below `image_size`.
        exif_transpose: Apply the EXIF orientation.
        max_pixels: Refuse larger images from their header.

    File options:
        storage_options: Settings for URLs, such as credentials, in the form that fsspec takes.
        verbose: Print what was found, and show progress for long work.

    Example:

    ```python
    train, validation = ks.ImageFolderSequence("photos", image_size=(32, 32)).split(0.2)
    model.fit(train, validation_data=validation, epochs=2)
    ```
    """

    _ks_kind = IMAGE_FILES

    def __init__(
        self,
        directory: str | os.PathLike[str],
        labels: Any = "inferred",
        label_mode: str | None = "int",
        class_names: Sequence[str] | None = None,
        color_mode: str | None = "rgb",
        batch_size: int | None = Options.batch_size,
        image_size: tuple[int, int] | int | None = _USUAL_SIZE,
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
        self._ks_recipe = FileRecipe.of_folder(
            IMAGE_FILES, found, labels, class_names, follow_links, verbose, storage_options
        )
        self._keep_subset(validation_split, subset)

    def _source_like(self, listed: Listed) -> Source:
        return _images_like(self._ks_loader.source, listed)


class ImageListSequence(ListSequence):
    """Reads a list of image files. `from_table` takes the list from a CSV file or a DataFrame.

    Args:
        paths: The files. Missing ones are reported here, unless `on_error="skip"`.
        labels: One per file: class names, integers, numbers, rows of numbers, lists of tags,
            arrays of tokens, or the paths of target images. A dict of such lists makes `y` a dict.
        target_options: For target images, the image options that differ from the inputs'.
        **options: The list options, image options, file options and options of every sequence.
            For labels such as captions, also the text options.

    List options:
        label_mode: `"auto"` gives class numbers for names and integers, and float32 for other
            numbers. Or `"int"`, `"categorical"`, `"binary"`, `"float"`, `"tags"` for multi-hot
            rows, `"sequence"` for padded tokens, `"image"` or `None`.
        class_names: The classes, in order. By default they are sorted.
        label_separator: Splits each label into tags, which give multi-hot rows.
        sample_weight: One weight per file.
        directory: Where relative paths start. By default it is the current folder, or the table's.

    Example:

    ```python
    paths = ["photos/cat/0.jpg", "photos/dog/0.jpg"]
    seq = ks.ImageListSequence(paths, ["cat", "dog"], image_size=(32, 32))
    ```
    """

    _ks_kind = IMAGE_FILES

    def __init__(
        self,
        paths: Any,
        labels: Any = None,
        *,
        image_size: tuple[int, int] | int | None = _USUAL_SIZE,
        target_options: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        check_kind("target_options", target_options, dict | None, "a dict of image options")
        listed = ListOptions.take(options)
        options["image_size"] = image_size
        chosen = split_image_options(self, options)
        read = listed.read(paths, labels, IMAGE_FILES, targets=True)
        table, found, weights, inputs, columns = read
        source: ImageSource
        if isinstance(found, PathTable):
            if unknown := (target_options or {}).keys() - set(IMAGE_OPTION_NAMES):
                raise ArgumentError(
                    f"`target_options` takes image options, not {some_of(unknown)}."
                )
            reader = ImageReader(
                ImageOptions(**chosen).changed(target_options or {}), sample_headers(found)
            )
            source = PairSource(
                table, found, ImageOptions(**chosen), reader, weights, target_options
            )
        elif target_options:
            raise ArgumentError('`target_options` needs images as labels: `label_mode="image"`.')
        else:
            source = ImageSource(table, ImageOptions(**chosen), found, weights)
        source.add_inputs("image", inputs)
        super().__init__(source, **options)
        self._ks_loader.columns = columns
        self._ks_recipe = FileRecipe.of_list(IMAGE_FILES, listed, read)
        self._ks_target_options = target_options

    def _source_like(self, listed: Listed) -> Source:
        source = _images_like(self._ks_loader.source, listed, self._ks_target_options)
        return self._with_inputs(source, "image", listed.inputs)


class _Pairing(NamedTuple):
    """How the images and masks of a `SegmentationSequence` are found."""

    image_suffix: str
    mask_suffix: str
    storage_options: dict[str, Any] | None
    verbose: bool

    def files(self, argument: str, files: Any, skip: bool) -> PathTable:
        if isinstance(files, str | os.PathLike):
            return Listing(files, IMAGE_FILES, False, self.verbose, self.storage_options).flat()
        return resolve_files(files, IMAGE_FILES, skip, self.storage_options, argument)

    def pair(self, images: Any, masks: Any, skip: bool) -> tuple[PathTable, PathTable]:
        sides = self.files("images", images, skip), self.files("masks", masks, skip)
        return pair_by_stem(*sides, self.image_suffix, self.mask_suffix, skip)


class SegmentationSequence(StreamSequence):
    """Reads images with their masks, paired by file stem.

    Masks come as (height, width, 1) class numbers, resized by nearest neighbour. Palette masks keep
    their indices, 255 included.

    Args:
        images: A folder or a list of files.
        masks: Likewise. Files without a partner are an error, unless `on_error="skip"`.
        mask_suffix: What a mask's stem has after its image's, such as `"_mask"`. Other kinds of
            mask in the folder are then passed over.
        image_suffix: Likewise for images.
        colors: For masks in colour: each class's (red, green, blue), a dict from colours to class
            numbers, or a function from int32 pixels of shape (height, width, 4) to class numbers.
        mask_threshold: Pixels brighter than this become 1, and the others 0. For masks of 0 and
            255, pass 127.
        class_weight: A weight per class, as a list or dict. Batches then have per-pixel weights of
            shape (height, width). Classes that are not listed weigh 1.
        ignore_index: Pixels with this number count in no loss or metric, and padding gets it.
            Without it, the bars of `pad_to_aspect_ratio` are -1, in int32 masks.
        **options: The image options, file options and options of every sequence.

    Example:

    ```python
    seq = ks.SegmentationSequence("pairs/images", "pairs/masks", (32, 32), ignore_index=255)
    images, masks, weights = seq[0]
    ```
    """

    def __init__(
        self,
        images: Any,
        masks: Any,
        image_size: tuple[int, int] | int | None = _USUAL_SIZE,
        *,
        mask_suffix: str = "",
        image_suffix: str = "",
        colors: Any = None,
        class_weight: Any = None,
        ignore_index: int | None = None,
        storage_options: dict[str, Any] | None = None,
        mask_threshold: float | None = None,
        verbose: bool = True,
        **options: Any,
    ) -> None:
        options["image_size"] = image_size
        chosen = ImageOptions(**split_image_options(self, options))
        self._ks_pairing = _Pairing(image_suffix, mask_suffix, storage_options, verbose)
        self._ks_mask_options = colors, class_weight, ignore_index, mask_threshold
        paired = self._ks_pairing.pair(images, masks, options.get("on_error") == "skip")
        super().__init__(SegmentationSource(*paired, chosen, *self._ks_mask_options), **options)

    def like(self, data: Any, masks: Any = None) -> Self:
        """Return an ordered view of other images, with this sequence's options.

        Args:
            data: A folder or a list of images, or a folder that holds their masks too.
            masks: A folder or a list of masks. Without any, there are no labels.
        """
        original, pairing = cast(ImageSource, self._ks_loader.source), self._ks_pairing
        options, skip = original.reader.options, self._ks_loader.options.on_error == "skip"
        if masks is None and isinstance(data, str | os.PathLike):
            data, masks = images_and_masks_in(data, pairing.mask_suffix, pairing.storage_options)
        source: ImageSource
        if masks is None:
            source = ImageSource(pairing.files("data", data, skip), options)
        else:
            paired = pairing.pair(data, masks, skip)
            source = SegmentationSource(*paired, options, *self._ks_mask_options)
        return self._view_of_other(source_like(original, source))

    @classmethod
    def _find_splits(cls, root: Any, options: dict[str, Any]) -> dict[str, Any]:
        masks, suffix = options.pop("masks", None), options.get("mask_suffix", "")
        return find_pair_splits(root, masks, suffix, options.get("storage_options"))
