"""TFRecord shards, by iteration: through `fit`, Keras's own step would be all that is measured."""

import functools
import itertools
import os
import statistics
import time
from pathlib import Path

import numpy as np
import tensorflow as tf

import keras_stream as ks
from keras_stream.formats.tfrecord.framing import frame
from tests.benchmarks import photos, tf_peers
from tests.benchmarks.measure import (
    NO_KERNEL,
    iteration_rate,
    limit_row,
    medians,
    ratio_rows,
    tf_data_settings,
    with_and_without_kernel,
)
from tests.support.records import tf_example, tf_write

SHARDS = 8


def for_tensorflow(value):
    if not isinstance(value, np.ndarray):
        return value
    return value.tolist() if value.dtype.name in ("float32", "int64") else value.tobytes()


def shards(settings, name, make_samples, count, compression):
    """The same samples, written once by TensorFlow and once by us."""
    folder = settings.scratch / name
    if not folder.exists():
        (folder / "TensorFlow").mkdir(parents=True)
        samples = make_samples()
        for shard in range(SHARDS):
            part = list(itertools.islice(samples, count // SHARDS))
            plain = ({key: for_tensorflow(value) for key, value in one.items()} for one in part)
            tf_write(folder / "TensorFlow" / f"{shard}.tfrecord", plain, compression)
            ks.write_tfrecords(part, folder / "us", compression, prefix=str(shard), verbose=False)
    return {
        writer: sorted(map(str, (folder / writer).iterdir())) for writer in ("TensorFlow", "us")
    }


def tuned_tf_data(paths, parallel, parse, batch_size, buffer, compression, each):
    data = tf.data.TFRecordDataset(paths, compression, 1 << 20, num_parallel_reads=parallel)
    data = data.shuffle(buffer)
    if each:
        data = data.map(parse, parallel, deterministic=False).batch(batch_size)
    else:
        data = data.batch(batch_size).map(parse, parallel, deterministic=False)
    return data.prefetch(parallel)


def compare(
    settings, work, sets, parse, target, batch_size, buffer, compression=None, each=False, **options
):
    contenders = tf_data_settings(
        "tuned tf.data",
        lambda parallel: iteration_rate(
            tuned_tf_data(
                sets["TensorFlow"], parallel, parse, batch_size, buffer, compression, each
            ),
            batch_size,
            passes=2,
        ),
    )

    def ours(paths):
        data = ks.TFRecordSequence(paths, batch_size=batch_size, verbose=False, **options)
        return iteration_rate(data, batch_size, passes=2)

    contenders |= {writer: functools.partial(ours, paths) for writer, paths in sets.items()}
    if "image_size" in options:
        contenders |= with_and_without_kernel(contenders["us"], "us")
    rates = medians(contenders, settings.rounds)
    for writer in reversed(sets):
        label = f"{work}, batch {batch_size}, written by {writer}"
        yield from ratio_rows(label, rates, {"tuned tf.data": target}, ours=writer)
        rates.pop(NO_KERNEL, None)


def raw_case(settings, work, shape, count, batch_sizes, buffer):
    def samples(rng=np.random.default_rng(0)):  # noqa: B008
        while True:
            yield {"x": rng.integers(0, 256, shape, np.uint8), "y": int(rng.integers(1000))}

    def parse(records):
        spec = {"x": tf.io.FixedLenFeature([], tf.string), "y": tf.io.FixedLenFeature([], tf.int64)}
        parsed = tf.io.parse_example(records, spec)
        return tf.reshape(tf.io.decode_raw(parsed["x"], tf.uint8), (-1, *shape)), parsed["y"]

    sets = shards(settings, work.replace(" ", "_"), samples, count, None)
    options = {"x": "x", "y": "y", "features": {"x": ks.Feature("uint8", shape)}}
    for batch_size in batch_sizes:
        yield from compare(settings, work, sets, parse, 3, batch_size, buffer, **options)


def small_raw(settings):
    yield from raw_case(settings, "3 KB raw records", (32, 32, 3), 102_400, (256, 32), 10_000)


def large_raw(settings):
    yield from raw_case(settings, "3 MB raw records", (1024, 1024, 3), 512, (8,), 32)


def zlib_audio(settings):
    def samples(rng=np.random.default_rng(0)):  # noqa: B008
        while True:
            tone = np.sin(np.arange(176_400) * rng.uniform(0.01, 0.2)) * 8000
            wave = np.round(tone + rng.normal(0, 300, 176_400)) / 32768
            yield {"x": wave.astype("float32"), "y": rng.integers(0, 80, rng.integers(1, 6))}

    def parse(records):
        spec = {
            "x": tf.io.FixedLenFeature([176_400], tf.float32),
            "y": tf.io.VarLenFeature(tf.int64),
        }
        parsed = tf.io.parse_example(records, spec)
        return parsed["x"], tf.sparse.to_dense(parsed["y"], -1)

    sets = shards(settings, "audio_records", samples, 768, "ZLIB")
    yield from compare(
        settings, "ZLIB audio records", sets, parse, 1.5, 16, 32, "ZLIB", x="x", y="y"
    )


def jpeg_records(settings):
    def samples():
        for number, path in enumerate(itertools.cycle(photos.originals(settings))):
            yield {"x": path.read_bytes(), "y": number % 10}

    def parse(record):
        spec = {"x": tf.io.FixedLenFeature([], tf.string), "y": tf.io.FixedLenFeature([], tf.int64)}
        parsed = tf.io.parse_single_example(record, spec)
        return tf_peers.decode_whole_and_resize(parsed["x"]), parsed["y"]

    sets = shards(settings, "jpeg_records", samples, 2048, None)
    options = {"x": "x", "y": "y", "image_size": photos.SIZE}
    yield from compare(settings, "JPEG records", sets, parse, 1.7, 32, 512, each=True, **options)


def tabular(settings):
    def samples(rng=np.random.default_rng(0)):  # noqa: B008
        while True:
            yield {
                **{f"count_{n}": int(rng.integers(10 ** (n + 1))) for n in range(6)},
                **{f"amount_{n}": rng.random(1, np.float32) for n in range(6)},
                "tags": rng.integers(0, 5000, rng.integers(1, 9)),
                "company": b"name" * int(rng.integers(1, 6)),
            }

    def parse(records):
        spec = {
            **{f"count_{n}": tf.io.FixedLenFeature([], tf.int64) for n in range(6)},
            **{f"amount_{n}": tf.io.FixedLenFeature([], tf.float32) for n in range(6)},
            "tags": tf.io.VarLenFeature(tf.int64),
            "company": tf.io.FixedLenFeature([], tf.string),
        }
        parsed = tf.io.parse_example(records, spec)
        return {**parsed, "tags": tf.sparse.to_dense(parsed["tags"])}

    sets = shards(settings, "tabular_records", samples, 102_400, None)
    yield from compare(settings, "Tabular records, 14 features", sets, parse, None, 256, 10_000)


def index_size_and_reopening(settings):
    folder = settings.scratch / "ten_million"
    if not folder.exists():
        folder.mkdir()
        for shard in range(100):
            (folder / f"{shard}.tfrecord").write_bytes(
                b"".join(frame(tf_example({"n": shard}))) * 100_000
            )
    cache, seconds = Path(os.environ["KERAS_STREAM_CACHE"]), []
    before = set(cache.rglob("*.facts"))
    for _ in range(1 + settings.rounds):
        start = time.perf_counter()
        with ks.TFRecordSequence(folder, "n", verbose=False) as data:
            next(iter(data))
            seconds.append(time.perf_counter() - start)
    size = sum(path.stat().st_size for path in set(cache.rglob("*.facts")) - before)
    yield limit_row("Index per record", size / 1e7, 24, "bytes")
    yield "Indexing 10,000,000 tiny records", f"{seconds[0]:.1f} s", "", "", "", ""
    yield limit_row("Reopening them, to the first batch", statistics.median(seconds[1:]), 2, "s")


CASES = [small_raw, large_raw, zlib_audio, jpeg_records, tabular, index_size_and_reopening]
