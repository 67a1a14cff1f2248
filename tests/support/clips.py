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


def write_sound(path, samples, rate, codec, repeats=1, muxing=None, **options):
    """Encode (samples, channels) with FFmpeg. `repeats` stores the same packets again and again."""
    path.parent.mkdir(parents=True, exist_ok=True)
    layout = "mono" if samples.shape[1] == 1 else "stereo"
    with av.open(str(path), "w", options=muxing or {}) as container:
        stream = container.add_stream(codec, rate, options, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples.T), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        packets = [*stream.encode(frame), *stream.encode()]
        container.mux(packets if repeats == 1 else repeated(packets[:-2], repeats, stream))
    return path


def repeated(packets, repeats, stream):
    """Copies of evenly spaced packets, with a clock that runs on."""
    stamps = sorted(packet.pts for packet in packets)
    step = stamps[-1] - stamps[-2]
    copies = []
    for number in range(repeats):
        shift = number * step * len(packets)
        for packet in packets:
            copy = av.Packet(bytes(packet))
            copy.pts, copy.dts, copy.duration = packet.pts + shift, packet.dts + shift, step
            copy.stream, copy.time_base = stream, packet.time_base
            copy.is_keyframe = packet.is_keyframe
            copies.append(copy)
    return copies


def all_samples(path):
    """FFmpeg's decode of the whole sound. For Opus, it uses the reference decoder."""
    with av.open(str(path)) as container:
        stream, planar = container.streams.audio[0], av.AudioResampler("fltp")
        decoder = stream.codec_context
        if decoder.name == "opus":
            decoder = av.CodecContext.create("libopus", "r")
            decoder.extradata, decoder.layout = stream.codec_context.extradata, stream.layout
            decoder.options = {"request_sample_fmt": "flt"}
        frames = [frame for packet in container.demux(stream) for frame in decoder.decode(packet)]
    parts = [own.to_ndarray().T for frame in frames for own in planar.resample(frame)]
    return np.concatenate(parts).clip(-1, 1)
