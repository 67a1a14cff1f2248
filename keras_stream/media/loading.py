"""Our decoders for one file, for serving and for sources of your own. They need no Keras."""

import contextlib
import io
import numbers
import os
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from keras_stream._util.checks import check_choice, check_kind, suggestion
from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentTypeError, DataError, MissingFileError, warn
from keras_stream.media.audio.clips import AudioOptions, open_clip
from keras_stream.media.audio.reader import AUDIO_OPTION_NAMES, decode_clip
from keras_stream.media.image.decoding import ImageInfo, describe
from keras_stream.media.image.options import IMAGE_OPTION_NAMES, ImageOptions
from keras_stream.media.image.reader import ImageReader
from keras_stream.media.segments import Remember, Segment, keep_nothing, memory_of
from keras_stream.media.video.options import FRAME_SIZE, VIDEO_OPTION_NAMES, VideoOptions
from keras_stream.media.video.reader import VideoReader
from keras_stream.parts import Part, X
from keras_stream.storage.choice import storage_for
from keras_stream.storage.listing import as_path

File = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO


def load_image(path_or_bytes: File, **options: Any) -> Array:
    """Decode one image as our sequences do, to (height, width, channels).

    Args:
        path_or_bytes: A path or URL, the file's content, or a file that is open for reading.
        **options: The image options, and `storage_options`. `seq.decode_options` has those of a
            sequence. With `dtype="float32"`, `usual_dtype` sets the range: `"uint8"` gives values
            up to 255, and `"uint16"` up to 65,535.

    Example:

    ```python
    image = ks.load_image("photos/cat/0.jpg", **seq.decode_options)
    model.predict(image[None])
    ```
    """
    options["data_format"] = options.get("data_format") or "channels_last"
    usual = options.pop("usual_dtype", None)
    check_choice("usual_dtype", usual, (None, "uint8", "uint16", "float32"))
    storage_options = _take_storage_options("load_image", options, IMAGE_OPTION_NAMES)
    chosen = ImageOptions(**options)
    with _opened(path_or_bytes, storage_options) as (file, name, notices, _):
        content = file.read()
        header = ImageInfo("", 0, 0, np.dtype(usual), 1) if usual else describe(io.BytesIO(content))
        pixels = ImageReader(chosen, [header]).decode(content, notices, lambda: name)
    is_first = chosen.data_format == "channels_first"
    return np.require(pixels.transpose(2, 0, 1) if is_first else pixels, requirements=["C", "W"])


def load_audio(
    path_or_bytes: File, *, start: float | None = None, end: float | None = None, **options: Any
) -> Array:
    """Decode one clip as our sequences do, to (samples, channels).

    Args:
        path_or_bytes: As for `load_image`.
        start, end: Read only the samples between these seconds.
        **options: The audio options but `random_window`, and `pad_value` and `storage_options`.
            Without `sampling_rate`, the clip keeps its own.

    Example:

    ```python
    clip = ks.load_audio("sounds/low/0.wav", sampling_rate=16000, mono=True)
    ```
    """
    names = [name for name in AUDIO_OPTION_NAMES if name != "random_window"]
    pad_value = options.pop("pad_value", None)
    check_kind("pad_value", pad_value, numbers.Real | None, "a number")
    storage_options = _take_storage_options("load_audio", options, names)
    chosen = AudioOptions(**options)
    fill = Part().fill([pad_value], X, np.dtype(chosen.dtype))
    segment = Segment.of(start, end)
    with _opened(path_or_bytes, storage_options, bool(segment), segment) as opened:
        file, name, notices, remember = opened
        clip = open_clip(file, remember)
        samples = decode_clip(clip, chosen, fill, notices, lambda: name, segment=segment)
    return np.require(samples, requirements=["C", "W"])


def load_video(
    path_or_bytes: File, *, start: float | None = None, end: float | None = None, **options: Any
) -> Array:
    """Decode one clip as a validation view does, to (frames, height, width, channels).

    It needs the `video` extra.

    Args:
        path_or_bytes: As for `load_image`.
        start, end: Read only the frames between these seconds.
        **options: `frames`, `fps`, the image options that `VideoFolderSequence` takes, and
            `storage_options`. `seq.decode_options` has those of a sequence.

    Example:

    ```python
    clip = ks.load_video("clips/up/0.mp4", frames=4, image_size=32)
    ```
    """
    names = [name for name in VIDEO_OPTION_NAMES if name != "random_window"]
    storage_options = _take_storage_options("load_video", options, names)
    options["data_format"] = options.get("data_format") or "channels_last"
    if options.get("shorter_side") is None:
        options.setdefault("image_size", FRAME_SIZE)
    chosen, segment = VideoOptions().changed(options), Segment.of(start, end)
    with _opened(path_or_bytes, storage_options, True, segment) as (file, _, _, remember):
        frames, _ = VideoReader(chosen).decode(file, remember, segment)
    is_first = chosen.image.data_format == "channels_first"
    return np.ascontiguousarray(frames.transpose(0, 3, 1, 2) if is_first else frames)


def _take_storage_options(owner: str, options: dict[str, Any], known: Sequence[str]) -> Any:
    storage_options = options.pop("storage_options", None)
    if unknown := options.keys() - set(known):
        name = min(unknown)
        raise ArgumentTypeError(
            f"{owner} has no argument `{name}`.{suggestion(name, known)} Its options are: "
            f"{', '.join(known)}."
        )
    return storage_options


@contextlib.contextmanager
def _opened(
    file: Any, storage_options: Any, seeks: bool = False, segment: Segment | None = None
) -> Iterator[tuple[BinaryIO, str, dict[str, str], Remember | None]]:
    """The open file, its name, where to put warnings, and where to keep facts about it.

    Errors get the name. Unless the reader `seeks`, the file is fetched whole.
    """
    is_path = isinstance(file, str | os.PathLike)
    name = as_path("", file) if is_path else str(getattr(file, "name", "the given bytes"))
    is_binary = hasattr(file, "read") and not isinstance(file, io.TextIOBase)
    notices: dict[str, str] = {}
    try:
        if is_path:
            with (
                contextlib.closing(storage_for(name, storage_options)) as storage,
                storage.open(name) if seeks else io.BytesIO(storage.read(name)) as opened,
            ):
                size = opened.seek(0, os.SEEK_END)
                opened.seek(0)
                yield opened, name, notices, memory_of(storage, name, size, bool(segment))
        else:
            content = file.read() if is_binary else file
            if not isinstance(content, bytes | bytearray | memoryview):
                raise ArgumentTypeError(
                    "`path_or_bytes` must be a path, bytes, or a file that is open in binary mode. "
                    f"Received a {type(file).__name__}."
                )
            yield io.BytesIO(bytes(content)), name, notices, keep_nothing if segment else None
    except IsADirectoryError:
        raise DataError(f"Could not read {name!r}: it is a folder.") from None
    except (DataError, MissingFileError) as error:
        raise error.within(f"Could not read {name!r}: ") from None
    for message in notices.values():
        warn(message)
