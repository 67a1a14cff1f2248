"""Start-up time, memory and listing. Linux only."""

import ctypes
import gc
import os
import statistics
import time

import keras
import psutil

from tests.benchmarks import photos
from tests.benchmarks.measure import held_megabytes, limit_row, medians, tiny_model


def settled_megabytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return held_megabytes()


def first_batch(settings):
    folder, seconds = photos.photo_folder(settings), []
    others = set(psutil.Process().children())  # Earlier suites leave a server that holds Keras.
    for _ in range(settings.rounds):
        start = time.perf_counter()
        with photos.ours(folder) as data:
            batches = iter(data)
            next(batches)
            seconds.append(time.perf_counter() - start)
            for _ in range(40):
                next(batches)
            workers = set(psutil.Process().children()) - others
            private = max(worker.memory_full_info().uss for worker in workers)
    yield limit_row("Construction to first batch", statistics.median(seconds), 1.5, "s")
    yield limit_row("Private memory of a worker", private / 1e6, 150, "MB")


def memory_over_epochs(settings):
    marks = []
    watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: marks.append(held_megabytes()))
    with photos.ours(photos.photo_folder(settings, 320)) as data:
        tiny_model().fit(data, epochs=50, callbacks=[watch], verbose=0)
    growth = statistics.median(marks[-10:]) - statistics.median(marks[5:15])
    yield limit_row("Memory growth from epoch 10 to 50", growth, 20, "MB")


def million_files(settings):
    """Hard links to a few files: a million of anything else takes gigabytes."""
    folder = settings.scratch / "million"
    if not folder.exists():
        content = min(photos.originals(settings), key=os.path.getsize).read_bytes()
        for group in range(1000):
            first = folder / f"class{group:04}" / f"n{group:08}_0.JPEG"
            first.parent.mkdir(parents=True)
            first.write_bytes(content)
            for number in range(1, 1000):
                os.link(first, f"{first.parent}/n{group:08}_{number}.JPEG")
    return folder


def memory_per_file(settings):
    folder, held = million_files(settings), []
    for classes in (100, 1000):
        before = settled_megabytes()
        with photos.ours(folder, class_names=sorted(os.listdir(folder))[:classes]) as data:
            for _ in zip(range(60), data, strict=False):
                pass
            time.sleep(1)
            held.append(settled_megabytes() - before)
        del data
    yield limit_row(
        "Memory per file, 100,000 to 1,000,000", (held[1] - held[0]) / 0.9, 150, "bytes"
    )


def listing(settings):
    def walk(folder):
        found = []
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir():
                    found += walk(entry.path)
                else:
                    found.append(entry.path)
        return found

    def timed(function):
        def run():
            start = time.perf_counter()
            function(million_files(settings))
            return time.perf_counter() - start

        return run

    million_files(settings)
    took = medians({"ours": timed(photos.ours), "walk": timed(walk)}, settings.rounds)
    ratio = took["ours"] / took["walk"]
    figures = f"{took['ours']:.2f} s", "bare `os.scandir` walk", f"{took['walk']:.2f} s"
    verdict = "at most 2x the time" + ("" if ratio <= 2 else ", missed")
    yield "Listing 1,000,000 files", *figures, f"{ratio:.2f}x the time", verdict


CASES = [first_batch, memory_over_epochs, memory_per_file, listing]
