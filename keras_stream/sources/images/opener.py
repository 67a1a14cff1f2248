"""Opens image files: in class folders, in a list, or paired with masks."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, Unpack

from keras_stream._util.checks import check_kind, some_of
from keras_stream.errors import ArgumentError
from keras_stream.loader.parent.options import Options
from keras_stream.media.image.files import IMAGE_FILES, sample_headers
from keras_stream.media.image.like import reader_like
from keras_stream.media.image.options import IMAGE_OPTION_NAMES, ImageOptions, UsualSize
from keras_stream.media.image.reader import ImageReader
from keras_stream.sources.arguments import FORMAT, WITHOUT_KERAS, Caller, FileOptions, check_format
from keras_stream.sources.files.finding import resolve_files
from keras_stream.sources.files.list_opener import open_list
from keras_stream.sources.files.listed import Listed
from keras_stream.sources.files.opener import FilesRecipe, Medium, open_folder
from keras_stream.sources.images.pair_folders import find_pair_splits, images_and_masks_in
from keras_stream.sources.images.pairing import pair_by_stem
from keras_stream.sources.images.pairs import PairSource, SegmentationSource
from keras_stream.sources.images.source import ImageSource
from keras_stream.sources.keywords import (
    CommonKeywords,
    FileKeywords,
    Folder,
    FolderKeywords,
    ListKeywords,
    MoreImageKeywords,
    MoreKeywords,
    SequenceKeywords,
    Size,
    TextKeywords,
)
from keras_stream.sources.opened import Opened
from keras_stream.sources.splits import Splits
from keras_stream.storage.listing import Listing
from keras_stream.storage.paths import PathTable

IMAGE_SIZE = UsualSize((256, 256))


class ImageFolderKeywords(FolderKeywords, MoreImageKeywords, FileKeywords, SequenceKeywords):
    """The `**options` of `open_image_folder`."""


class MoreImageListKeywords(MoreImageKeywords, TextKeywords, FileKeywords, MoreKeywords):
    """The `**options` of `ImageListSequence`."""


class ImageListKeywords(MoreImageListKeywords, ListKeywords, CommonKeywords):
    """The `**options` of its opener."""


class MorePictureKeywords(MoreImageKeywords, MoreKeywords):
    """The `**options` of `SegmentationSequence` and `DetectionSequence`."""


class PictureKeywords(MorePictureKeywords, CommonKeywords):
    """The `**options` of their openers."""


def sized_options(caller: Caller, image_size: Size, options: Mapping[str, Any]) -> dict[str, Any]:
    """The image options of a sequence that has a default `image_size` of its own."""
    return caller.image_options({"image_size": image_size, **options})


def _decoding_like(original: ImageSource, source: ImageSource) -> ImageSource:
    """`source`, decoding its images and their targets as `original` does."""
    source.reader = reader_like(original.reader, source.reader.headers)
    if isinstance(source, PairSource) and isinstance(original, PairSource):
        source._target_reader = reader_like(original._target_reader, source._target_reader.headers)
        source.is_turn_chosen = original.is_turn_chosen
    return source.with_decoding({})


@dataclasses.dataclass(frozen=True)
class ImageFiles(Medium):
    """Image files, and how to decode them and any target images."""

    kind = IMAGE_FILES
    input_name = "image"
    takes_targets = True

    options: ImageOptions
    target_options: dict[str, Any] | None = None
    is_turn_chosen: bool = False

    def __post_init__(self) -> None:
        check_kind("target_options", self.target_options, dict | None, "a dict of image options")
        if unknown := (self.target_options or {}).keys() - set(IMAGE_OPTION_NAMES):
            raise ArgumentError(f"`target_options` takes image options, not {some_of(unknown)}.")

    def source(self, listed: Listed) -> ImageSource:
        if self.target_options and not isinstance(listed.labels, PathTable):
            raise ArgumentError('`target_options` needs images as labels: `label_mode="image"`.')
        return self._source(listed, self.options)

    def source_like(self, original: ImageSource, listed: Listed) -> ImageSource:
        return _decoding_like(original, self._source(listed, original.reader.options))

    def _source(self, listed: Listed, options: ImageOptions) -> ImageSource:
        if not isinstance(targets := listed.labels, PathTable):
            return ImageSource(listed.paths, options, listed.labels, listed.weights)
        reader = ImageReader(options.changed(self.target_options or {}), sample_headers(targets))
        source = PairSource(
            listed.paths, targets, options, reader, listed.weights, self.target_options
        )
        source.is_turn_chosen = self.is_turn_chosen
        return source


def open_image_folder(
    directory: Folder,
    *,
    image_size: Size = IMAGE_SIZE,
    format: str = FORMAT,
    caller: Caller = WITHOUT_KERAS,
    **options: Unpack[ImageFolderKeywords],
) -> Opened[FilesRecipe]:
    """Open what `ImageFolderSequence` reads."""
    checked = caller.check(open_image_folder, options)
    check_format(format)
    images = ImageFiles(ImageOptions(**sized_options(caller, image_size, options)))
    return open_folder(images, directory, caller, options, checked)


def open_image_list(
    paths: Any,
    labels: Any = None,
    *,
    image_size: Size = IMAGE_SIZE,
    target_options: dict[str, Any] | None = None,
    caller: Caller = WITHOUT_KERAS,
    **options: Unpack[ImageListKeywords],
) -> Opened[FilesRecipe]:
    """Open what `ImageListSequence` reads."""
    checked = caller.check(open_image_list, options)
    decoding = ImageOptions(**sized_options(caller, image_size, options))
    images = ImageFiles(decoding, target_options, "exif_transpose" in options)
    return open_list(images, paths, labels, options, checked)


@dataclasses.dataclass(frozen=True)
class MaskRecipe:
    """How the images and masks of a `SegmentationSequence` are found and read."""

    image_suffix: str
    mask_suffix: str
    colors: Any
    class_weight: Any
    ignore_index: int | None
    mask_threshold: float | None
    files: FileOptions

    def source(
        self, images: Any, masks: Any, options: ImageOptions, skips: bool
    ) -> SegmentationSource:
        image_paths, mask_paths = pair_by_stem(
            self._paths("images", images, skips),
            self._paths("masks", masks, skips),
            self.image_suffix,
            self.mask_suffix,
            skips,
        )
        return SegmentationSource(
            image_paths,
            mask_paths,
            options,
            self.colors,
            self.class_weight,
            self.ignore_index,
            self.mask_threshold,
        )

    def like(
        self, original: ImageSource, options: Options, data: Any, masks: Any = None
    ) -> "Opened[MaskRecipe]":
        if masks is None and isinstance(data, str | os.PathLike):
            data, masks = images_and_masks_in(data, self.mask_suffix, self.files.storage_options)
        decoding = original.reader.options
        if masks is None:
            source = ImageSource(self._paths("data", data, options.skips), decoding)
        else:
            source = self.source(data, masks, decoding, options.skips)
        return Opened(_decoding_like(original, source), options, self)

    def _paths(self, argument: str, files: Any, skips: bool) -> PathTable:
        storage_options = self.files.storage_options
        if isinstance(files, str | os.PathLike):
            return Listing(
                files, IMAGE_FILES, True, self.files.verbose, storage_options, skips
            ).flat()
        return resolve_files(files, IMAGE_FILES, skips, storage_options, argument)


def open_segmentation(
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
    storage_options: dict[str, Any] | None = None,
    verbose: bool = FileOptions.verbose,
    caller: Caller = WITHOUT_KERAS,
    **options: Unpack[PictureKeywords],
) -> Opened[MaskRecipe]:
    """Open what `SegmentationSequence` reads."""
    checked = caller.check(open_segmentation, options)
    decoding = ImageOptions(**sized_options(caller, image_size, options))
    recipe = MaskRecipe(
        image_suffix=image_suffix,
        mask_suffix=mask_suffix,
        colors=colors,
        class_weight=class_weight,
        ignore_index=ignore_index,
        mask_threshold=mask_threshold,
        files=FileOptions(storage_options, verbose),
    )
    source = recipe.source(images, masks, decoding, checked.skips)
    source.is_turn_chosen = "exif_transpose" in options
    return Opened(source, checked, recipe)


def find_segmentation_splits(root: Any, options: Mapping[str, Any]) -> Splits:
    places = find_pair_splits(
        root, options.get("masks"), options.get("mask_suffix", ""), options.get("storage_options")
    )
    return Splits(places, used=("masks",))
