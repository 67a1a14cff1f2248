"""Opens other images, with or without boxes, as those of one detection set were opened."""

import dataclasses
import os
from typing import Any

from keras_stream.errors import MissingFileError
from keras_stream.media.image.files import IMAGE_FILES
from keras_stream.media.image.like import reader_like
from keras_stream.source import ParallelMap, Source
from keras_stream.sources.boxes.box_files import NoBoxesError
from keras_stream.sources.boxes.options import BoxOptions
from keras_stream.sources.boxes.source import Detection, open_detection
from keras_stream.sources.boxes.splits import has_only_images
from keras_stream.sources.files.like import ListingRecipe
from keras_stream.sources.files.listed import ListOptions
from keras_stream.sources.images.source import ImageSource
from keras_stream.storage.listing import as_path
from keras_stream.storage.split_names import split_of


def open_like(
    original: Any, data: Any, options: BoxOptions, room: int, usual_images: Any, run: ParallelMap
) -> Source:
    """A source of `data` that decodes as `original` does.

    `room` is the number of boxes that the original pads to, and `usual_images` its `images`.
    """
    reader = original.reader
    source = _open(data, options, reader, usual_images, run)
    if isinstance(source, Detection):
        source.padded_size = max(source.padded_size, room)
        source.is_turn_chosen = isinstance(original, Detection) and original.is_turn_chosen
    # Of records, it is the field of x that has the reader.
    images = source if isinstance(source, ImageSource) else source.fields[0]
    images.reader = reader_like(reader, images.reader.headers)
    decoding: Source = source.with_decoding({})
    return decoding


def _open(data: Any, options: BoxOptions, reader: Any, usual_images: Any, run: ParallelMap) -> Any:
    if options.images is None and has_only_images(data, options.storage_options):
        return _without_boxes(data, options, reader)
    try:
        return open_detection(data, options, {}, run)
    except NoBoxesError as error:
        return _without_boxes(error.images, options, reader)
    except MissingFileError:
        if options.images is not None or usual_images is None or _is_one_split(usual_images):
            raise
    return _open(data, dataclasses.replace(options, images=usual_images), reader, None, run)


def _is_one_split(folder: Any) -> bool:
    """True if it is named as one split, so that others may have other images by its names."""
    names = as_path("images", folder).replace(os.sep, "/").rstrip("/").split("/")
    if names[-1].lower() == "images" and len(names) > 1:
        names.pop()
    return bool(split_of(names[-1]))


def _without_boxes(files: Any, options: BoxOptions, reader: Any) -> ImageSource:
    listing = ListOptions(storage_options=options.storage_options, verbose=options.verbose)
    recipe = ListingRecipe(IMAGE_FILES, listing)
    listed = recipe.read(files, None, None, None, options.tolerant)
    return ImageSource(listed.paths, reader.options)
