"""Describes the readers of images and audio by their public options, and makes them again."""

import dataclasses
from pathlib import PurePath
from typing import Any

import numpy as np

from keras_stream._util.dtypes import as_dtype
from keras_stream._util.trees import Array
from keras_stream.media.audio.clips import AudioOptions, Clip
from keras_stream.media.audio.reader import AudioReader
from keras_stream.media.image.decoding import ImageInfo
from keras_stream.media.image.masks import MaskReader
from keras_stream.media.image.options import DTYPES, ImageOptions
from keras_stream.media.image.reader import ImageReader
from keras_stream.serving.file_format import Description, Unsavable


def describe_images(reader: ImageReader | MaskReader) -> Description:
    """The options, and the depth of the files, on which the conversion of others depends."""
    stored = reader.dtype if isinstance(reader, MaskReader) else reader.usual_dtype
    if stored == np.float32:  # Signed files come as floats too, but have another scale.
        others = [header.dtype for header in reader.headers if header.dtype not in DTYPES]
        has_floats = any(header.dtype.kind == "f" for header in reader.headers)
        stored = stored if has_floats or not others else others[0]
    return {"options": dataclasses.asdict(reader.options), "stored_dtype": stored.name}


def headers_of(description: Description) -> list[ImageInfo]:
    return [ImageInfo("", 0, 0, np.dtype(description["stored_dtype"]), 1)]


def image_reader(description: Description) -> ImageReader:
    return ImageReader(ImageOptions(**description["options"]), headers_of(description))


def mask_reader(description: Description) -> MaskReader:
    return MaskReader(ImageOptions(**description["options"]), headers_of(description))


def describe_audio(reader: AudioReader) -> Description:
    options = reader.public_options()
    return {"options": options, "channels": 1 if options["mono"] else reader.channels}


def audio_reader(description: Description) -> AudioReader:
    options = dict(description["options"])
    pad_value = options.pop("pad_value", None)
    unread: Any = None
    usual = Clip(options["sampling_rate"], description["channels"], 0, unread)
    return AudioReader(AudioOptions(**options), {"the training data": usual}, pad_value)


def describe_user_reader(source: Any, reader: Any, usual: str) -> Description:
    """The user's `reader`, if there is one. `usual` is a format that needs none."""
    if reader is None:
        return {}
    ending = "".join(PurePath(source.paths[0]).suffixes)
    advice = f"Convert the files to {usual}, or make the preprocessor anew where it is used."
    return {"reader": Unsavable((reader, ending), reader.given, "reader", advice)}


def array_of(description: Description) -> Array:
    return np.array(description["values"], as_dtype(description["dtype"]))
