"""`reader=` for audio and video. Its result is wrapped, uncompressed, as a file of ours."""

import io
import math
from fractions import Fraction
from typing import Any

import numpy as np

from keras_stream._util.checks import is_real
from keras_stream._util.trees import Array
from keras_stream.errors import DataError
from keras_stream.media.video.frames import library
from keras_stream.sources.files.user_reader import UserReader

_MOST_CHANNELS = 1024
_MOST_RATE = 2**31 - 1


class SoundReader(UserReader):
    """A user's function from a path to `(samples, rate)`."""

    noun = "audio file"

    @staticmethod
    def convert(result: Any) -> bytes:
        import soundfile

        samples, rate = _with_rate(result, "(samples, sampling_rate)")
        name = "float32" if samples.dtype.kind == "f" else samples.dtype.name
        subtype = {"float32": "FLOAT", "int16": "PCM_16", "int32": "PCM_32"}.get(name)
        channels = math.prod(samples.shape[1:])
        is_sound = samples.ndim in (1, 2) and 0 < channels <= min(len(samples), _MOST_CHANNELS)
        if not (subtype and is_sound and rate == int(rate)):
            raise DataError(
                f"`reader` gave {samples.dtype} {samples.shape} at {rate} Hz; expected floats, "
                "int16 or int32 of the shape (samples,) or (samples, channels), at a whole rate."
            )
        file = io.BytesIO()
        soundfile.write(file, samples.astype(name, copy=False), int(rate), subtype, format="WAV")
        return file.getvalue()


class FrameReader(UserReader):
    """A user's function from a path to `(frames, fps)`."""

    noun = "video"

    @staticmethod
    def convert(result: Any) -> bytes:
        frames, fps = _with_rate(result, "(frames, fps)")
        is_video = frames.ndim >= 3 and frames.shape[3:] in ((), (1,), (3,)) and frames.size
        if frames.dtype != np.uint8 or not is_video:
            raise DataError(
                f"`reader` gave {frames.dtype} {frames.shape}; expected uint8 of the shape "
                "(frames, height, width, 3), or without the last axis for grey."
            )
        av, file = library(), io.BytesIO()
        with av.open(file, "w", format="avi") as container:
            stream = container.add_stream("rawvideo", rate=Fraction(fps).limit_denominator(1001))
            stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], "bgr24"
            for frame in frames:
                rgb = np.broadcast_to(np.atleast_3d(frame), (*frame.shape[:2], 3))
                picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), "rgb24")
                container.mux(stream.encode(picture))
            container.mux(stream.encode())
        return file.getvalue()


def _with_rate(result: Any, expected: str) -> tuple[Array, float]:
    is_pair = isinstance(result, tuple) and len(result) == 2
    rate: Any = np.asarray(result[1])[()] if is_pair else None
    if not (is_real(rate) and 0.001 <= float(rate) <= _MOST_RATE):
        raise DataError(
            f"`reader` must give a tuple {expected} with a positive rate, in that order, but gave "
            f"{result!r:.100}."
        )
    return np.asarray(result[0]), float(rate)
