"""Segments of an hour's recording, against files of their length."""

import time

import av
import numpy as np
import soundfile

import keras_stream as ks
from tests.benchmarks.in_place import made
from tests.benchmarks.measure import limit_row
from tests.support.clips import repeated, write_sound
from tests.support.helpers import photo

SECONDS, HOUR, SEGMENTS = 5, 3600, 40
# The rate, the codec, and its options. libsndfile writes those without a codec.
SOUNDS = {
    "16k.wav": (16000, None, {}),
    "16k.flac": (16000, None, {}),
    "vorbis.ogg": (16000, None, {}),
    "opus.opus": (48000, "libopus", {}),
    "cbr.mp3": (44100, "libmp3lame", {"b": "64k"}),
    "vbr.mp3": (44100, "libmp3lame", {"flags": "+qscale", "global_quality": "590"}),
    "aac.m4a": (44100, "aac", {}),
    "opus.webm": (48000, "libopus", {}),
}


def write_recording(path, name, repeats):
    rate, codec, options = SOUNDS[name]
    times = np.arange(SECONDS * rate)[:, None] / rate
    noise = np.random.default_rng(0).normal(0, 0.02, times.shape)
    samples = (0.3 * np.sin(2000 * times**1.2) + noise).astype(np.float32)
    if codec:
        write_sound(path, samples, rate, codec, repeats, **options)
        return
    with soundfile.SoundFile(path, "w", rate, 1) as file:
        for _ in range(repeats):
            file.write(samples)


def write_film(path, name, repeats):
    """With the size of Kinetics at 256 pixels, and a key frame every two and a half seconds."""
    pixels = photo(400, 640)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, {"g": "75", "preset": "veryfast"})
        stream.height, stream.width = 256, 340
        packets = []
        for at in range(30 * SECONDS):
            part = pixels[at // 3 : at // 3 + 256, at : at + 340].copy()
            packets += stream.encode(av.VideoFrame.from_ndarray(part, "rgb24"))
        container.mux(repeated(packets + stream.encode(), repeats, stream))


def cost_of_a_segment(scratch, name, kind, write):
    """The CPU time of a segment over that of a file, once each recording has been gone through."""

    def write_both(folder):
        folder.mkdir()
        write(folder / f"short {name}", name, 1)
        write(folder / f"long {name}", name, HOUR // SECONDS)

    def seconds(seq):
        began = time.process_time()
        for _ in seq:
            pass
        return time.process_time() - began

    folder = made(scratch / f"recording {name}", write_both)
    starts = np.random.default_rng(0).uniform(0, 0.95 * HOUR, SEGMENTS)
    rows = [f"long {name},{start:.3f},{start + SECONDS:.3f}\n" for start in starts]
    (table := folder / "segments.csv").write_text("".join(["file,start,end\n", *rows]))
    options = {"workers": 0, "batch_size": 4}
    segments = kind.from_table(table, "file", start="start", end="end", **options)
    files = kind([folder / f"short {name}"] * SEGMENTS, **options)
    best = np.min([[seconds(segments), seconds(files)] for _ in range(3)], axis=0)
    return best[0] / best[1]


def _rows(settings, names, kind, write):
    for name in names:
        cost = cost_of_a_segment(settings.scratch, name, kind, write)
        yield limit_row(f"{SECONDS} s of an hour's {name}", cost, 2, "times a file's CPU time")


def audio_segments(settings):
    yield from _rows(settings, SOUNDS, ks.AudioListSequence, write_recording)


def video_segments(settings):
    yield from _rows(settings, ("h264.mp4", "h264.mkv"), ks.VideoListSequence, write_film)


CASES = [audio_segments, video_segments]
