"""`keras-stream bench`: where the time goes on the user's data, and the setting to use."""

import argparse
import contextlib
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_stream._util.checks import counted, in_bytes
from keras_stream._util.machine import automatic_workers
from keras_stream._util.progress import progress_bar
from keras_stream._util.trees import Array, Tree, leaves
from keras_stream.cli.output import emit, table
from keras_stream.cli.paths import find_one
from keras_stream.errors import DataError
from keras_stream.loader.parent.loader import Loader
from keras_stream.loader.parent.options import Options
from keras_stream.loads import LoadsTogether
from keras_stream.media.image import kernel
from keras_stream.source import ReadContext, Source
from keras_stream.sources.detect.stored import media_paths
from keras_stream.sources.files.source import FileSource
from keras_stream.sources.images.source import ImageSource
from keras_stream.sources.volumes.source import VolumeSource

_MOST_STAGED = 256
_MOST_SAMPLES = 1 << 16
_MOST_CACHED_BYTES = 256 << 20
# A setting must beat the default by more than noise; a cache must also be worth its disk.
_WORTH_CHANGING, _WORTH_CACHING = 1.15, 1.5


def bench(options: argparse.Namespace) -> None:
    found = find_one(options)
    opened = found.open(options.size or found.usual_size)
    source = opened.source
    count = min(len(source), _MOST_SAMPLES)
    samples = np.random.default_rng(0).choice(len(source), count, replace=False)
    stages, sample_bytes = _stages(source, samples[:_MOST_STAGED], options.seconds)
    # Every setting gets the same samples: few enough to cache, and to read in about the time given.
    cores = automatic_workers()
    affordable = min(
        _MOST_CACHED_BYTES // sample_bytes, int(cores * options.seconds / sum(stages.values()))
    )
    samples = samples[: max(affordable, 4 * options.batch_size)]
    trials = _trials(source, samples, options)
    best = recommend(trials)
    report = {
        "samples": len(source),
        "samples_used": len(samples),
        "cores": cores,
        "jpeg_decoder": kernel.describe() if _has_images(source) else None,
        "seconds_per_sample": stages,
        "trials": trials,
        "recommended": best,
        "cache_bytes": sample_bytes * len(source),
        "python": opened.call.with_options(**best).python(),
    }
    emit(options, report, _lines(report))


def _has_images(source: Source) -> bool:
    return isinstance(source, LoadsTogether) and source.has_work


def _time_stages(source: Source, index: int) -> tuple[dict[str, float], Tree]:
    """The seconds that one sample takes in each stage, and the sample."""
    clock, reading = time.perf_counter, ReadContext()
    started = clock()
    is_encoded = isinstance(source, FileSource) or media_paths(source)
    if not is_encoded or isinstance(source, VolumeSource):  # These are read in one step.
        loaded = source.load(index, reading)
        return {"read and decode": clock() - started}, loaded
    content: Any = source.paths.read(index) if isinstance(source, FileSource) else source.raw(index)
    read = clock()
    # Only our own decoding of lone images can be told from their resizing.
    if type(source) is not ImageSource or source.contents.user_reader:
        loaded = source.load(index, reading)  # It reads again, but from the system's file cache.
        return {"read": read - started, "decode": clock() - read}, loaded
    decoded = source.reader.decode_upright(content)
    ready = clock()
    loaded = source.reader.fit(decoded, reading.notices, str)
    return {"read": read - started, "decode": ready - read, "resize": clock() - ready}, loaded


def _stages(source: Source, samples: Array, seconds: float) -> tuple[dict[str, float], int]:
    """Mean seconds per sample in each stage on one core, and the mean decoded size."""
    loader = Loader(source, Options(workers=0, on_error="skip"))
    timings, sizes, deadline = [], [], time.perf_counter() + seconds
    for index in samples.tolist():
        try:
            stages, loaded = _time_stages(source, index)
        except Exception as error:
            # The loader raises where the sample is not to blame.
            failure = next(loader.read_here(np.array([index]))).failure
            example = failure.error if failure else DataError(error)
            continue
        timings.append(stages)
        sizes.append(sum(map(_size, leaves(loaded))))
        if time.perf_counter() > deadline:
            break
    if not timings:
        key = source.key(index)
        raise example.within(f"None of the samples tried can be read. For example {key!r}: ")
    means = {name: statistics.fmean(timing[name] for timing in timings) for name in timings[0]}
    return means, max(1, sum(sizes) // len(sizes))


def _size(leaf: Array | str | bytes) -> int:
    if isinstance(leaf, str | bytes):
        return len(leaf)
    return sum(map(len, leaf.flat)) if leaf.dtype.hasobject else leaf.nbytes


def _trials(source: Source, samples: Array, options: argparse.Namespace) -> list[dict[str, Any]]:
    default: dict[str, Any] = {} if options.workers == "auto" else {"workers": options.workers}
    settings = [default, {**default, "use_multiprocessing": False}, {"workers": 0}]
    settings = settings[:1] if options.workers == 0 else settings
    trials: list[dict[str, Any]] = []
    with (
        progress_bar("Measuring", "settings", len(settings) + 1) as bar,
        tempfile.TemporaryDirectory(prefix="keras_stream_bench_") as folder,
    ):
        for setting in settings:
            rate = _rate(source, samples, options, **setting)
            trials.append({"setting": setting, "samples_per_second": rate})
            bar.update(1)
        setting = recommend(trials)
        rate = _rate(source, samples, options, **setting, cache=folder)
    return [*trials, {"setting": {**setting, "cache": True}, "samples_per_second": rate}]


def _rate(source: Source, samples: Array, options: argparse.Namespace, **setting: Any) -> float:
    """Samples per second, after a pass that starts the workers and fills any cache."""
    chosen = Options(options.batch_size, seed=0, on_error="skip", **setting)
    with contextlib.closing(Loader(source, chosen)) as loader:
        view = loader.view(samples)
        ends: list[float] = []
        while not ends or ends[-1] - ends[0] < options.seconds:
            for _ in view:
                pass
            ends.append(time.perf_counter())
    return (len(ends) - 1) * len(samples) / (ends[-1] - ends[0])


def recommend(trials: list[dict[str, Any]]) -> dict[str, Any]:
    """The first trial's setting, unless a later one is clearly faster."""
    best = trials[0]
    for trial in trials[1:]:
        margin = _WORTH_CACHING if "cache" in trial["setting"] else _WORTH_CHANGING
        if trial["samples_per_second"] > margin * best["samples_per_second"]:
            best = trial
    return dict(best["setting"])


def _spell(setting: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in setting.items()) or "the defaults"


def _lines(report: dict[str, Any]) -> Iterator[str]:
    stages, best = report["seconds_per_sample"], report["recommended"]
    yield "One sample at a time, on one core:"
    yield from table(
        (name, f"{1000 * spent:8.3f} ms", f"{spent / sum(stages.values()):4.0%}")
        for name, spent in stages.items()
    )
    yield ""
    yield (
        f"{report['samples_used']:,} samples read again and again in batches, with "
        f"{counted(report['cores'], 'core')} and no model:"
    )
    yield from table(
        (_spell(trial["setting"]), f"{trial['samples_per_second']:11,.0f} samples/s")
        for trial in report["trials"]
    )
    yield ""
    if report["jpeg_decoder"]:
        yield f"In batches, JPEGs are decoded by {report['jpeg_decoder']}."
    if stages.get("read", 0) > sum(stages.values()) / 2:
        yield "Storage takes most of the time. Try a local disk or `keras-stream pack`."
    disk = f" The cache takes about {in_bytes(report['cache_bytes'])}." if "cache" in best else ""
    yield f"Use {_spell(best)}.{disk}"
    if report["python"]:
        yield f"seq = {report['python']}"
