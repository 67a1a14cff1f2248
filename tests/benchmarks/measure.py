"""Timing that treats every loader alike."""

import contextlib
import functools
import importlib.util
import multiprocessing
import os
import statistics
import sys
import time

import cloudpickle
import keras
import psutil
from keras import ops

from keras_stream._util.machine import usable_cores

# The clock starts after these batches, when start-up is over and any head start is used up.
WARM_BATCHES = 16
MOST_STOLEN_SHARE, MOST_TRIES = 0.05, 3
NO_KERNEL = "without the kernel"


def alone(run):
    """Call `run` in a new process, so that no contender inherits another's heap or threads."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # Importing Keras takes longer than most runs.
    ours, theirs = context.Pipe()
    process = context.Process(target=_report, args=(cloudpickle.dumps(run), theirs))
    process.start()
    theirs.close()
    try:
        return ours.recv()
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            started = psutil.Process(process.pid)
            for member in [*started.children(recursive=True), started]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        process.join()


def _report(pickled, connection):
    multiprocessing.set_start_method("fork", force=True)  # What the peers use on Linux.
    os.dup2(2, 1)  # The table alone goes to standard output.
    connection.send(cloudpickle.loads(pickled)())
    connection.recv()  # Stays until it is killed together with its workers.


def undisturbed(run):
    """On a virtual machine, measure again if the host gave our cores to others meanwhile."""
    tries = []
    while len(tries) < MOST_TRIES and (not tries or tries[-1][0] > MOST_STOLEN_SHARE):
        before, figure, after = psutil.cpu_times(), alone(run), psutil.cpu_times()
        stolen = getattr(after, "steal", 0) - getattr(before, "steal", 0)
        tries.append((stolen / (sum(after) - sum(before)), figure))
    return min(tries)[1]


def medians(contenders, rounds):
    """Run the contenders in turn, `rounds` times, and return the median figure of each."""
    figures = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            figures[name].append(undisturbed(run))
    for name, values in figures.items():
        print(f"  {name}: {', '.join(f'{value:,.6g}' for value in values)}", file=sys.stderr)
    best = {}
    for name, values in figures.items():  # A peer is judged by the best of its "name/setting"s.
        peer = name.split("/")[0]
        best[peer] = max(best.get(peer, 0), statistics.median(values))
    return best


def in_turns(sequences, turns):
    """Sequences of ours are nearly level, so they take many short turns in one process."""
    figures = {name: [] for name in sequences}
    for _ in range(2 + turns):
        for name, data in sequences.items():
            figures[name].append(iteration_rate(data))
            time.sleep(0.15)  # Its workers read ahead into the next pass.
    for data in sequences.values():
        data.close()
    return {name: statistics.median(own[2:]) for name, own in figures.items()}


def tf_data_settings(name, run):
    """AUTOTUNE does not always win on few cores, so a fixed parallelism also runs."""
    return {f"{name}/{n}": functools.partial(run, n) for n in (-1, 2 * usable_cores())}


def with_and_without_kernel(run, name="ours"):
    def without():
        os.environ["KERAS_STREAM_KERNEL"] = "0"
        return run()

    return {name: run, NO_KERNEL: without}


def ratio_rows(work, rates, targets, ours="ours"):
    """A row for each peer in `targets`, which maps its name to the wanted ratio or `None`."""
    for peer, target in targets.items():
        ratio = rates[ours] / rates[peer]
        verdict = "" if target is None else f"{target}x" + ("" if ratio >= target else ", missed")
        yield work, f"{rates[ours]:,.0f}/s", peer, f"{rates[peer]:,.0f}/s", f"{ratio:.2f}x", verdict
    if NO_KERNEL in rates and ours != NO_KERNEL:
        yield from ratio_rows(f"{work}, {NO_KERNEL}", rates, {next(iter(targets)): None}, NO_KERNEL)


def limit_row(work, value, limit, unit):
    verdict = f"under {limit:,} {unit}" + ("" if value <= limit else ", missed")
    return work, f"{value:,.{2 if abs(value) < 10 else 0}f} {unit}", "", "", "", verdict


def tiny_model():
    """Too small to matter: it looks at one value of each sample."""

    class FirstValue(keras.Model):
        def __init__(self):
            super().__init__(autocast=False)
            self.dense = keras.layers.Dense(1)

        def call(self, x):
            x = keras.tree.flatten(x)[0]
            first = x[(slice(None), *[0] * (len(x.shape) - 2), slice(1))]
            return self.dense(ops.cast(first, "float32") / 255)

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return ops.mean(ops.square(y_pred))

    model = FirstValue()
    model.compile(keras.optimizers.SGD(1e-6))
    return model


class Clock(keras.callbacks.Callback):
    """Notes when each step's result is there. As in a plain `fit`, no step waits for that."""

    async_safe = True

    def on_train_begin(self, logs=None):
        self.ticks = []

    def on_train_batch_end(self, batch, logs=None):
        self.ticks.append(time.perf_counter())


def batches_per_second(ticks, warm=WARM_BATCHES):
    ticks, warm = sorted(ticks), min(warm, len(ticks) // 2)
    return (len(ticks) - 1 - warm) / (ticks[-1] - ticks[warm])


def fit_rate(data, batch_size=32, model=None, warm=WARM_BATCHES, callbacks=(), **fit_options):
    """Samples per second through `model.fit`, after `warm` batches."""
    clock, model = Clock(), model or tiny_model()
    shuffle = isinstance(data, keras.utils.PyDataset)  # The other loaders shuffle by themselves.
    model.fit(data, verbose=0, callbacks=[clock, *callbacks], shuffle=shuffle, **fit_options)
    return batches_per_second(clock.ticks, warm) * batch_size


def iteration_rate(data, batch_size=32, passes=1):
    ticks = [time.perf_counter() for _ in range(passes) for _ in data]
    return batches_per_second(ticks) * batch_size


def warmed(data):
    """After one pass, caches are full and workers are running."""
    for _ in data:
        pass
    return data


class OneBatch(keras.utils.PyDataset):
    """The rate of a model that never waits for data."""

    def __init__(self, batch, steps):
        super().__init__()
        self.batch, self.steps = batch, steps

    def __len__(self):
        return self.steps

    def __getitem__(self, index):
        return self.batch


def held_megabytes(processes=None):
    """Anonymous and shared memory, which the system cannot reclaim; shared pages count once."""
    total = 0
    for process in processes or [psutil.Process(), *psutil.Process().children()]:
        with open(f"/proc/{process.pid}/smaps_rollup") as file:
            total += sum(
                int(line.split()[1]) for line in file if line.startswith(("Pss_Anon", "Pss_Shmem"))
            )
    return total * 1024 / 1e6


def installed(package):
    if importlib.util.find_spec(package.partition(".")[0]) and importlib.util.find_spec(package):
        return True
    print(f"{package} is not installed, so it is left out.", file=sys.stderr)
    return False
