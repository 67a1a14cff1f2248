"""Text, tokens, time series, boxes and video."""

import functools
import itertools
import json
import os
import time

import av
import cv2
import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import keras_stream as ks
from tests.benchmarks import photos
from tests.benchmarks.in_place import for_a_while, held_by, made, under_torch
from tests.benchmarks.measure import (
    OneBatch,
    alone,
    fit_rate,
    in_turns,
    iteration_rate,
    limit_row,
    medians,
    ratio_rows,
    tf_data_settings,
    warmed,
)

REVIEWS, TEXT_LENGTH, WINDOW = 16_000, 256, 1024


def reviews(settings, count=REVIEWS):
    """As long as IMDB's, with words as unevenly frequent."""

    def write(folder):
        rng = np.random.default_rng(0)
        letters = rng.choice(list("abcdefghijklmnoP,."), (50_000, 9))
        words = np.array(["".join(it[: 2 + at % 7]) for at, it in enumerate(letters)])
        for number in range(count):
            (place := folder / f"class{number % 2}").mkdir(parents=True, exist_ok=True)
            text = " ".join(words[rng.zipf(1.2, rng.integers(60, 400)) % len(words)])
            (place / f"{number}.txt").write_text(text)

    return made(settings.scratch / "reviews", write)


def text_folder(settings):
    folder = reviews(settings)

    def layer():
        vectorize = keras.layers.TextVectorization(20_000, output_sequence_length=TEXT_LENGTH)
        vectorize.adapt([it.read_text() for it in sorted(folder.glob("*/*"))[::20]])
        return vectorize

    def rate(data, cached):
        """A cached run is short, so its whole first epoch is left to warm up."""
        return fit_rate(data, warm=REVIEWS // 32, epochs=3) if cached else fit_rate(data, epochs=2)

    def ours(cache):
        data = ks.TextFolderSequence(folder, tokenizer=layer(), cache=cache, verbose=False)
        return rate(warmed(data) if cache else data, cache)

    def theirs(cached, parallel):
        vectorize, data = layer(), keras.utils.text_dataset_from_directory(folder, verbose=False)
        data = data.map(lambda x, y: (vectorize(x), y), parallel, deterministic=False)
        data = warmed(data.unbatch().cache()).shuffle(4096).batch(32) if cached else data
        return rate(data.prefetch(parallel), cached)

    def floor():
        data = ks.TextFolderSequence(folder, tokenizer=layer(), workers=0, verbose=False)
        return rate(OneBatch(data[0], len(data)), cached=True)

    peer, in_ram = "text_dataset_from_directory", "tf.data, cache in RAM"
    constant = "one constant batch"
    contenders = {
        "ours": functools.partial(ours, None),
        "cached": functools.partial(ours, True),
        **tf_data_settings(peer, functools.partial(theirs, False)),
        in_ram: functools.partial(theirs, True, 4),
        constant: floor,
    }
    rates, work = medians(contenders, settings.rounds), "Text files with a tokenizer through `fit`"
    yield from ratio_rows(work, rates, {peer: 1})
    yield from ratio_rows(
        f"{work}, cached", rates, {peer: 3, in_ram: 1.0, constant: None}, "cached"
    )


class Copied(keras.utils.PyDataset):
    """Gives the batches of a sequence as new arrays, whose lengths are therefore not rounded."""

    def __init__(self, data):
        super().__init__()
        self.data = data

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return tuple(part.copy() for part in self.data[index])


def word_lengths(text):
    return [len(word) for word in text.split()]


def padded_text(settings, steps=250):
    """The whole first epoch, with all its compiling, of a model that XLA compiles."""
    if keras.backend.backend() == "torch":
        return
    folder = reviews(settings)

    def rate(wrap=lambda data: data, **options):
        data = ks.TextFolderSequence(folder, tokenizer=word_lengths, verbose=False, **options)
        model = keras.Sequential(
            [
                keras.Input((None,), dtype="int32"),
                keras.layers.Embedding(16, 32, mask_zero=True),
                keras.layers.Dense(32, "relu"),
                keras.layers.GlobalAveragePooling1D(),
                keras.layers.Dense(2, "softmax"),
            ]
        )
        model.compile("adam", "sparse_categorical_crossentropy", jit_compile=True)
        start = time.perf_counter()
        model.fit(wrap(data), steps_per_epoch=steps, verbose=0)
        return 32 * steps / (time.perf_counter() - start)

    each, one = "a shape for each length", "one `sequence_length`"
    contenders = {
        "ours": rate,
        each: functools.partial(rate, Copied),
        one: functools.partial(rate, sequence_length=400),
    }
    work = "The first epoch of padded text under XLA"
    yield from ratio_rows(work, medians(contenders, settings.rounds), {each: 3, one: None})


def token_file(settings, gigabytes):
    """Past the first gigabyte it is a hole, which reads as zeros and takes no disk."""

    def write(path):
        np.random.default_rng(0).integers(0, 50_000, 500_000_000, "uint16").tofile(path)
        os.truncate(path, gigabytes * 10**9)

    return made(settings.scratch / f"tokens{gigabytes}.bin", write)


class Gather(keras.utils.PyDataset):
    """What nanoGPT does, with one gather for the whole batch."""

    def __init__(self, path, steps):
        super().__init__()
        ids = np.asarray(np.memmap(path, "uint16", "r"))
        self.windows = np.lib.stride_tricks.sliding_window_view(ids, WINDOW + 1)
        self.steps, self.rng = steps, np.random.default_rng(0)

    def __len__(self):
        return self.steps

    def __getitem__(self, index):
        ids = self.windows[self.rng.integers(len(self.windows), size=32)]
        return ids[:, :-1].astype("int32"), ids[:, 1:].astype("int32")


def token_windows(settings, steps=3000):
    path = token_file(settings, 1)

    def rate(make):
        path.read_bytes()  # Both find it in the page cache.
        return fit_rate(make(), steps_per_epoch=steps)

    peer, ours = "a NumPy gather from a memmap", functools.partial(ks.TokenSequence, dtype="uint16")
    contenders = {
        "ours": lambda: rate(lambda: ours(path, WINDOW)),
        peer: lambda: rate(lambda: Gather(path, 2 * steps)),
    }
    work = f"Windows of {WINDOW:,} tokens through `fit`"
    yield from ratio_rows(work, medians(contenders, settings.rounds), {peer: 1})


def token_memory(settings):
    for gigabytes in (1, 10):
        make = functools.partial(
            ks.TokenSequence, token_file(settings, gigabytes), WINDOW, "uint16"
        )
        yield limit_row(f"{gigabytes} GB of tokens: memory added", held_by(make, 900)[0], 600, "MB")


def series_windows(settings):
    """The sizes of Keras's weather example."""

    def rate(make):
        data = np.random.default_rng(0).random((420_000, 14), "float32")
        windows = make(data, data[:, 1], 120, sampling_rate=6, batch_size=256, shuffle=True)
        windows = windows.prefetch(-1) if hasattr(windows, "prefetch") else windows
        return iteration_rate(for_a_while(windows), 256)

    peer = "timeseries_dataset_from_array"
    contenders = {
        "ours": lambda: rate(ks.WindowSequence),
        peer: lambda: rate(keras.utils.timeseries_dataset_from_array),
    }
    work = "Windows of 120 rows of 14 numbers, batch 256"
    yield from ratio_rows(work, medians(contenders, settings.rounds), {peer: 5})


def scaled_windows(settings):
    """A table like Kaggle's Store Sales, against the same windows with nothing fitted."""

    def write(folder):
        folder.mkdir(parents=True, exist_ok=True)
        rng, (day, series) = np.random.default_rng(0), np.divmod(np.arange(1_000_000), 2000)
        columns = {"day": day, "store": series // 40, "item": series % 40}
        columns |= {"sold": rng.poisson(5, len(day)), "promo": rng.random(len(day))}
        pq.write_table(pa.table(columns), folder / "sales.parquet")

    path = made(settings.scratch / "sales", write) / "sales.parquet"
    usual = {"horizon": 16, "series": ["store", "item"], "times": "day", "future": ["promo"]}

    def rate(**options):
        options |= {"cast": "float32", "batch_size": 256, "shuffle": True}
        with ks.WindowSequence(path, "sold", 56, **usual, **options) as seq:
            return iteration_rate(for_a_while(seq.split(at=450)[0]), 256)

    peer = "ours without `scale`"
    contenders = {"ours": lambda: rate(scale="series"), peer: rate}
    work = "Windows of 2,000 series with `scale` and `future`, batch 256"
    yield from ratio_rows(work, medians(contenders, settings.rounds), {peer: 0.5})


def coco_file(settings, folder, boxes_each):
    """Each box has an outline of 24 points, as COCO's have on average."""
    size_of = functools.cache(lambda path: Image.open(path).size)

    def write(path):
        rng, images, boxes = np.random.default_rng(0), [], []
        outline = [rng.uniform(0, 400, 48).round(2).tolist()]
        for number, file in enumerate(sorted(folder.glob("*/*"))):
            width, height = size_of(file.resolve())
            name = str(file.relative_to(folder))
            images.append({"id": number, "file_name": name, "width": width, "height": height})
            for box in (rng.uniform(0.1, 0.5, (boxes_each, 4)) * (2 * [width, height])).round(2):
                ids = {"id": len(boxes), "image_id": number, "category_id": len(boxes) % 80}
                boxes.append({**ids, "bbox": box.tolist(), "segmentation": outline, "iscrowd": 0})
        classes = [{"id": at, "name": f"class{at}"} for at in range(80)]
        path.write_text(json.dumps({"images": images, "annotations": boxes, "categories": classes}))

    return made(settings.scratch / f"{folder.name}-{boxes_each}.json", write)


def detection(file, folder, **options):
    return ks.DetectionSequence(file, folder, verbose=False, **options)


def coco_rate(settings):
    folder, peer = photos.photo_folder(settings, 1280), "our rate on its images"
    contenders = {
        "ours": detection(coco_file(settings, folder, 8), folder),
        peer: photos.ours(folder, image_size=640),
    }
    rates = in_turns(contenders, 4 * settings.rounds)
    yield from ratio_rows("A COCO set at 640 x 640", rates, {peer: 0.9})


def million_boxes(settings):
    folder = photos.photo_folder(settings, 125_000)
    few, many = (coco_file(settings, folder, count) for count in (1, 8))

    def first_use():
        start = time.perf_counter()
        detection(many, folder)
        return time.perf_counter() - start

    work = "A COCO file of 1,000,000 boxes"
    yield limit_row(f"{work}: first use", alone(first_use), 15, "s")
    (less, _), (more, seconds) = (
        held_by(functools.partial(detection, it, folder, image_size=32), 20) for it in (few, many)
    )
    yield limit_row(f"{work}: reopened, to the first batch", seconds, 15, "s")
    yield limit_row(f"{work}: memory a box", (more - less) / 0.875, 100, "bytes")


def clip_folder(settings):
    """Pans over photos, with the size, length and key frames of Kinetics at 256 pixels."""

    def write(folder):
        folder.mkdir()
        for number, photo in enumerate(photos.originals(settings)[:8]):
            pixels = np.array(Image.open(photo).convert("RGB").resize((640, 400)))
            with av.open(str(folder / f"{number}.mp4"), "w") as container:
                stream = container.add_stream("libx264", 30, {"g": "60", "preset": "veryfast"})
                stream.height, stream.width = 256, 340
                for at in range(300):
                    part = pixels[at // 3 : at // 3 + 256, at : at + 340].copy()
                    container.mux(stream.encode(av.VideoFrame.from_ndarray(part, "rgb24")))
                container.mux(stream.encode())

    clips = sorted(made(settings.scratch / "clips", write).iterdir())
    return photos.linked(settings.scratch / "linked_clips", clips, 800)


class WithPyAv:
    """It trusts the header, seeks, and skips the frames that nothing depends on."""

    def __init__(self, paths, fps):
        self.paths, self.fps = paths, fps

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        cv2.setNumThreads(0)
        with av.open(str(self.paths[index])) as container:
            stream, frames = container.streams.video[0], []
            codec, ticks = stream.codec_context, 1 / (stream.average_rate * stream.time_base)
            codec.thread_count, numbers = 1, np.linspace(0, stream.frames - 1, 16)
            if self.fps:
                numbers = np.arange(16) * float(stream.average_rate / self.fps)
                numbers += np.random.randint(stream.frames - numbers[-1])
            wanted = [int(round(it) * ticks) for it in numbers]
            container.seek(wanted[0], stream=stream)
            converter = av.video.reformatter.VideoReformatter()
            for packet in container.demux(stream):
                codec.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
                for frame in (it for it in packet.decode() if it.pts in wanted):
                    pixels = converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
                    frames.append(cv2.resize(pixels, photos.SIZE))
                if len(frames) == 16:
                    return np.stack(frames), 0
        raise AssertionError(f"only {len(frames)} frames")


def video_clips(settings):
    folder, peer = clip_folder(settings), "PyAV under torch"

    def rate(data):
        return iteration_rate(itertools.islice(data, 60), 4)

    def ours(fps):
        options = {"fps": fps, "random_window": bool(fps), "batch_size": 4, "verbose": False}
        return rate(ks.VideoFolderSequence(folder, **options))

    def theirs(fps):
        return rate(under_torch(WithPyAv(sorted(folder.glob("*/*")), fps), 4, shuffle=True))

    for work, fps in (("spread over a clip", None), ("from a random place", 15)):
        contenders = {"ours": functools.partial(ours, fps), peer: functools.partial(theirs, fps)}
        rates = medians(contenders, settings.rounds)
        yield from ratio_rows(f"16 video frames {work}", rates, {peer: 1})


CASES = [text_folder, padded_text, token_windows, token_memory, series_windows, scaled_windows]
CASES += [coco_rate, million_boxes, video_clips]
