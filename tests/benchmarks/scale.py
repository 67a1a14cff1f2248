"""Faults, object storage and very many samples. Linux only."""

import os
import random
import resource
import subprocess
import sys
import threading
import time
import tracemalloc

import keras
import numpy as np
import psutil

import keras_stream as ks
from tests.benchmarks import photos
from tests.benchmarks.measure import held_megabytes, iteration_rate, limit_row, medians, ratio_rows
from tests.support import s3_server
from tests.support.helpers import ROOT, children, stacked


class Counter(keras.layers.Layer):
    """Counts in a variable how often the model has received each sample."""

    def build(self, shape):
        self.counts = self.add_weight((2000,), "zeros", trainable=False)
        self.bias = self.add_weight((), "zeros")

    def call(self, x):
        self.counts.assign_add(keras.ops.sum(keras.ops.one_hot(x[:, 0], 2000), axis=0))
        return keras.ops.cast(x[:, :1], "float32") * 0 + self.bias


class Slow:
    def __len__(self):
        return 2000

    def __getitem__(self, i):
        time.sleep(0.001)
        return np.full(40_000, i, np.int32), np.float32(0)


def soak(settings):
    """100 random kills during `fit`, with at most 256 file descriptors."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    counter, marks, kills, others = Counter(), [], [], children()
    model = keras.Sequential([keras.Input((40_000,), dtype="int32"), counter])
    model.compile("sgd", "mse")

    def kill_workers(rng=random.Random(0)):  # noqa: B008
        while len(kills) < 100:
            time.sleep(rng.uniform(0.05, 0.6))
            running = [w for w in children() - others if w.status() != psutil.STATUS_ZOMBIE]
            if marks and running:
                kills.append(rng.choice(running).kill())

    def check(epoch, logs):
        assert (counter.counts.numpy() == epoch + 1).all(), f"pass {epoch} was not exact"
        parent = psutil.Process()
        marks.append((held_megabytes([parent]), parent.num_fds(), len(children() - others)))
        model.stop_training = len(kills) == 100

    threading.Thread(target=kill_workers, daemon=True).start()
    with ks.StreamSequence(Slow(), workers=2) as data:
        model.fit(
            data,
            epochs=500,
            verbose=0,
            callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=check)],
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    half = len(marks) // 2
    growth = np.max(marks[half:], axis=0) - np.max(marks[:half], axis=0)
    shm = os.statvfs("/dev/shm")
    outcome = f"{len(marks)} exact passes; second half against first: {growth[0]:+.0f} MB, "
    outcome += f"{growth[1]:+.0f} descriptors, {growth[2]:+.0f} processes"
    yield (
        f"100 kills, /dev/shm of {shm.f_blocks * shm.f_frsize >> 20:,} MB",
        outcome,
        "",
        "",
        "",
        "",
    )


def object_storage(settings):
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    folder = photos.photo_folder(settings)
    command = [sys.executable, "-m", "tests.benchmarks.slow_s3", str(folder.parent.parent), "0.03"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as server:
        try:
            options = s3_server.options_for(int(server.stdout.readline()))
            url = f"s3://{folder.parent.name}/{folder.name}"
            contenders = {
                "ours": lambda: iteration_rate(photos.ours(url, storage_options=options)),
                "our local rate": lambda: iteration_rate(photos.ours(folder)),
            }
            rates = medians(contenders, settings.rounds)
        finally:
            server.kill()
    yield from ratio_rows("JPEG from S3 with 30 ms a request", rates, {"our local rate": 0.7})


class Virtual:
    def __init__(self, count=100_000_000, first=0):
        self.count, self.first = count, first

    def __len__(self):
        return self.count

    def __getitem__(self, i):
        return (np.int64(self.first + i),)


def many_hosts(settings):
    seconds, seen, peak, others = [], [], 0, children()
    for host in range(64):
        tracemalloc.start()
        start = time.perf_counter()
        with ks.StreamSequence(Virtual(), num_shards=64, shard_index=host, workers=1) as data:
            seen.append(next(iter(data)))
            seconds.append(time.perf_counter() - start)
            workers = held_megabytes(list(children() - others))
        peak = max(peak, tracemalloc.get_traced_memory()[1] / 1e6 + workers)
        tracemalloc.stop()
    assert len(set(stacked(seen))) == 64 * 32
    yield limit_row("100,000,000 samples on 64 hosts: slowest first batch", max(seconds), 5, "s")
    yield limit_row("The same: memory that a host adds", peak, 1000, "MB")


def virtual(kind, hosts, host):
    share = {"num_shards": hosts, "shard_index": host, "workers": 1}
    if kind == "plain":
        return ks.StreamSequence(Virtual(), **share)
    sides = [ks.StreamSequence(Virtual(50_000_000, first)) for first in (0, 50_000_000)]
    return ks.concat(*sides, **share) if kind == "concat" else ks.mix(sides, [1, 1], **share)


def other_hosts(settings):
    """The time is from the constructor to the first batch, a third of the way through a pass."""
    for kind in ("plain", "concat", "mix"):
        earlier = virtual(kind, 64, 0)
        state = {**earlier.get_state(), "step": len(earlier) // 3}
        seconds, seen = [], []
        for host in range(0, 48, 1 if kind == "plain" else 5):
            start = time.perf_counter()
            with virtual(kind, 48, host) as data:
                data.set_state(state)
                seen.append(next(iter(data)))
                seconds.append(time.perf_counter() - start)
        assert len(set(stacked(seen))) == len(seen) * 32
        work = f"100,000,000 samples from 64 hosts to 48, {kind}: slowest first batch"
        yield limit_row(work, max(seconds), 2, "s")


CASES = [soak, object_storage, many_hosts, other_hosts]
