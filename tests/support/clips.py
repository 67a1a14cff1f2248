"""Writes videos whose frames can be told apart, and decodes them whole as the oracle."""

from fractions import Fraction

import av
import numpy as np

from tests.support.helpers import photo


def write_video(path, count=30, codec="libx264", rate=10, stamps=None, size=(32, 48), **options):
    """`stamps` are in milliseconds, `settings` are the codec's, other options the encoder's."""
    path.parent.mkdir(parents=True, exist_ok=True)
    muxing, rotation = options.pop("muxing", {}), options.pop("rotation", None)
    format, settings = options.pop("format", None), options.pop("settings", {})
    with av.open(str(path), "w", format, options=muxing) as container:
        stream = container.add_stream(codec, rate, options={k: str(v) for k, v in options.items()})
        stream.height, stream.width = size
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        if rotation:
            stream.set_display_rotation(*rotation)
        if stamps is not None:
            stream.codec_context.time_base = stream.time_base = Fraction(1, 1000)
        for number in range(count):
            pixels = np.roll(photo(*size, seed=count), number, axis=1)
            pixels[:8, :8] = 7 * number % 256
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = number if stamps is None else stamps[number]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def all_frames(path, pick=None):
    with av.open(str(path)) as container:
        frames = list(container.decode(video=0))
    frames = frames if pick is None else [frames[at] for at in pick(len(frames))]
    return np.array(
        [np.rot90(frame.to_ndarray(format="rgb24"), frame.rotation // 90) for frame in frames]
    )
