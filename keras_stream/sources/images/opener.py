"""Opens image files: in class folders, in a list, or paired with masks."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from typing import Any, Unpack

from keras_stream._util.checks import check_kind, some_of
from keras_stream.errors import ArgumentError, MissingFileError
from keras_stream.loader.parent.options import Options
from keras_stream.media.image.files import IMAGE_FILES
from keras_stream.media.image.like import reader_like
from keras_stream.media.image.options import IMAGE_OPTION_NAMES, ImageOptions, UsualSize
from keras_stream.media.image.reader import ImageReader
from keras_stream.sources.arguments import FORMAT, WITHOUT_KERAS, Caller, FileOptions, check_format
from keras_stream.sources.files.finding import resolve_files
from keras_stream.sources.files.list_opener import open_list
from keras_stream.sources.files.listed import Listed
from keras_stream.sources.files.opener import FilesRecipe, Medium, open_folder
from keras_stream.sources.images.array_targets import (
    AS_STORED,
    ArrayTargetSource,
    are_arrays,
    lie_on_images,
)
from keras_stream.sources.images.contents import Contents, PixelReader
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
    ReaderKeywords,
    SequenceKeywords,
    Size,
    TextKeywords,
    UserRead,
)
from keras_stream.sources.opened import Opened
from keras_stream.sources.splits import Splits
from keras_stream.storage.listing import Listing
from keras_stream.storage.odd_files import FileKind
from keras_stream.storage.paths import PathTable

IMAGE_SIZE = UsualSize((256, 256))
_ARRAYS = FileKind("array", (".npy",))


class ImageFolderKeywords(
    FolderKeywords, ReaderKeywords, MoreImageKeywords, FileKeywords, SequenceKeywords
):
    """The `**options` of `open_image_folder`."""


class MoreImageListKeywords(MoreImageKeywords, TextKeywords, FileKeywords, MoreKeywords):
    """The `**options` of `ImageListSequence`."""


class ImageListKeywords(MoreImageListKeywords, ReaderKeywords, ListKeywords, CommonKeywords):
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
    reader_class = PixelReader

    options: ImageOptions
    target_options: dict[str, Any] | None = None
    is_turn_chosen: bool = False
    user_reader: PixelReader | None = None
    wants_pictures: bool = False
    """True if the user has said that the targets are pictures, whatever their size."""

    def __post_init__(self) -> None:
        check_kind("target_options", self.target_options, dict | None, "a dict of image options")
        if unknown := (self.target_options or {}).keys() - set(IMAGE_OPTION_NAMES):
            raise ArgumentError(f"`target_options` takes image options, not {some_of(unknown)}.")

    def source(self, listed: Listed) -> ImageSource:
        if self.target_options and not isinstance(listed.labels, PathTable):
            raise ArgumentError('`target_options` needs images as labels: `label_mode="image"`.')
        targets, is_chosen = listed.labels, self.wants_pictures or bool(self.target_options)
        is_as_stored = isinstance(targets, PathTable) and are_arrays(targets) and not is_chosen
        is_as_stored = is_as_stored and not lie_on_images(listed.paths, targets, self.user_reader)
        return self._source(listed, self.options, is_as_stored)

    def source_like(self, original: ImageSource, listed: Listed) -> ImageSource:
        is_as_stored = isinstance(original, ArrayTargetSource)
        return _decoding_like(original, self._source(listed, original.reader.options, is_as_stored))

    def _source(self, listed: Listed, options: ImageOptions, is_as_stored: bool) -> ImageSource:
        """With `is_as_stored`, targets are arrays that are not treated as pictures."""
        inputs = Contents(self.user_reader)
        if not isinstance(targets := listed.labels, PathTable):
            return ImageSource(listed.paths, options, listed.labels, listed.weights, inputs)
        if is_as_stored:
            return ArrayTargetSource(listed.paths, targets, options, listed.weights, inputs)
        own = (AS_STORED if are_arrays(targets) else {}) | (self.target_options or {})
        contents = Contents(self.user_reader, are_targets=True)
        reader = ImageReader(options.changed(own), contents.headers(targets))
        source = PairSource(listed.paths, targets, options, reader, listed.weights, own, contents)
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
    decoding = ImageOptions(**sized_options(caller, image_size, options))
    images = ImageFiles(decoding, user_reader=PixelReader.of(options.get("reader")))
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
    images = ImageFiles(
        decoding,
        target_options,
        "exif_transpose" in options,
        PixelReader.of(options.get("reader")),
        wants_pictures=options.get("label_mode") == "image",
    )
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
    user_reader: PixelReader | None = None

    def source(
        self, images: Any, masks: Any, options: ImageOptions, skips: bool
    ) -> SegmentationSource:
        image_paths, mask_paths = pair_by_stem(
            self._images("images", images, skips),
            self._masks(masks, skips),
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
            self.user_reader,
        )

    def like(
        self, original: ImageSource, options: Options, data: Any, masks: Any = None
    ) -> "Opened[MaskRecipe]":
        if masks is None and isinstance(data, str | os.PathLike):
            data, masks = images_and_masks_in(data, self.mask_suffix, self.files.storage_options)
        decoding = original.reader.options
        if masks is None:
            paths = self._images("data", data, options.skips)
            source = ImageSource(paths, decoding, contents=Contents(self.user_reader))
        else:
            source = self.source(data, masks, decoding, options.skips)
        source.verbose = original.verbose
        return Opened(_decoding_like(original, source), options, self)

    def _images(self, argument: str, images: Any, skips: bool) -> PathTable:
        """A folder's images or, if it has none, its arrays."""
        try:
            return self._paths(argument, images, skips)
        except MissingFileError:
            if self.user_reader is None:
                with contextlib.suppress(MissingFileError):
                    return self._paths(argument, images, skips, _ARRAYS)
            raise

    def _masks(self, masks: Any, skips: bool) -> PathTable:
        """A folder's images or, if it has none, its arrays or else the files of `reader`."""
        try:
            return self._paths("masks", masks, skips, IMAGE_FILES)
        except MissingFileError:
            for kind in (_ARRAYS, *([self.user_reader.kind] if self.user_reader else [])):
                with contextlib.suppress(MissingFileError):
                    return self._paths("masks", masks, skips, kind)
            raise

    def _paths(
        self, argument: str, files: Any, skips: bool, kind: FileKind | None = None
    ) -> PathTable:
        storage_options = self.files.storage_options
        if kind is None:
            kind = self.user_reader.kind if self.user_reader else IMAGE_FILES
        if isinstance(files, str | os.PathLike):
            return Listing(files, kind, True, self.files.verbose, storage_options, skips).flat()
        return resolve_files(files, kind, skips, storage_options, argument)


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
    reader: UserRead | None = None,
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
        user_reader=PixelReader.of(reader),
    )
    source = recipe.source(images, masks, decoding, checked.skips)
    source.is_turn_chosen = "exif_transpose" in options
    source.verbose = verbose
    return Opened(source, checked, recipe)


def find_segmentation_splits(root: Any, options: Mapping[str, Any]) -> Splits:
    kind = ImageFiles.kind_for(options)
    places = find_pair_splits(
        root,
        options.get("masks"),
        options.get("mask_suffix", ""),
        options.get("storage_options"),
        dataclasses.replace(kind, rare=kind.rare + kind.targets),
    )
    return Splits(places, used=("masks",))
