"""Workers, memory and descriptors go away, however a run ends."""

import gc
import os
import signal
import sys
import threading
import time
import types
from pathlib import Path

import keras
import numpy as np
import psutil
import pytest

import keras_stream as ks
from keras_stream.workers import memory
from tests.support.helpers import (
    LIGHT,
    Numbered,
    children,
    eventually,
    ids,
    is_alive,
    run_script,
    start_script,
)
from tests.support.models import IS_OLDEST_KERAS, recording_model

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def resources():
    gc.collect()
    segments = Path("/proc/self/maps").read_text().count("memfd:keras_stream")
    threads = [thread for thread in threading.enumerate() if "keras_stream" in thread.name]
    return children(), psutil.Process().num_fds(), segments, threads


@linux_only
@pytest.mark.parametrize("ending", ["close", "drop"])
def test_nothing_is_left_behind(ending, any_workers):
    before = resources()
    data = ks.StreamSequence(Numbered(40, 20_000), batch_size=4, **any_workers)
    next(iter(data.ordered()))
    next(iter(data))
    gc.disable()
    try:
        if ending == "close":
            data.close()
        else:
            del data
        assert children() == before[0]
    finally:
        gc.enable()
    assert eventually(lambda: resources() == before)


@pytest.mark.backends
@pytest.mark.parametrize("ending", ["close", "drop"])
def test_nothing_is_left_behind_after_an_interrupted_fit(ending):
    gc.collect()
    before = children()
    data = ks.StreamSequence(Numbered(300), batch_size=2, workers=2)
    model, _ = recording_model()
    model.fit(data, steps_per_epoch=2, verbose=0)
    assert len(children() - before) == 2
    if ending == "close":
        data.close()
        time.sleep(0.3)  # Long enough for a prefetch thread to start new workers, if it could.
    else:
        del data
    assert eventually(lambda: gc.collect() >= 0 and children() == before)


@pytest.mark.backends
@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_workers_of_finished_trials_do_not_pile_up(in_a_cycle):
    def trial():
        train, validation = ks.StreamSequence(Numbered(16), batch_size=4, workers=1).split(0.25)
        train.itself = train if in_a_cycle else None
        recording_model()[0].fit(train, validation_data=validation, verbose=0)
        return len(children() - before)

    gc.collect()
    before = children()
    gc.disable()
    try:
        keras_makes_a_cycle = IS_OLDEST_KERAS and keras.backend.backend() == "jax"
        assert max(trial() for _ in range(5)) <= 1 + (in_a_cycle or keras_makes_a_cycle)
    finally:
        gc.enable()


@pytest.mark.parametrize("use_multiprocessing", [True, False])
def test_closing_while_another_thread_reads_ends_its_pass_and_all_workers(use_multiprocessing):
    def read(batches, errors):
        try:
            list(batches)
        except Exception as error:
            errors.append(str(error))

    before = resources()
    data = ks.ArraySequence(
        np.zeros((10**6, 1)),
        batch_size=1,
        workers=1,
        use_multiprocessing=use_multiprocessing,
        transform=lambda x, y: (x, y),
    )
    for delay in np.linspace(0, 0.3 * use_multiprocessing + 0.01, 12):
        reader = threading.Thread(target=read, args=(iter(data), errors := []))
        reader.start()
        time.sleep(delay)
        data.close()
        reader.join()
        assert errors == ["The sequence was closed in the middle of this pass."]
        assert children() == before[0]
    assert eventually(lambda: resources()[3] == before[3])


def test_two_sequences_of_14_workers_fit_into_256_descriptors(tmp_path):
    code = """
        import resource
        import keras_stream as ks
        from tests.support.helpers import Numbered, ids
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        both = [ks.StreamSequence(Numbered(400, 20_000), batch_size=1, workers=14) for _ in "ab"]
        print(*(sorted(ids(list(data))) == list(range(400)) for data in both))
    """
    env = {**LIGHT, "KERAS_STREAM_PORTABLE": "1"}
    assert run_script(tmp_path, code, env=env).split() == ["True"] * 2


def test_on_windows_the_memory_of_a_dead_worker_is_not_read_as_zeros(monkeypatch):
    named = {}

    def windows_mmap(descriptor, size, tagname, access=None):
        return named.setdefault(tagname, bytearray(size))

    with monkeypatch.context() as patch:
        patch.setattr(memory, "sys", types.SimpleNamespace(platform="win32"))
        patch.setattr(memory.mmap, "mmap", windows_mmap)
        segment = memory.Segment.shared(16)
        segment.as_array()[:] = 7
        assert memory.Segment.attach(segment.handle, None).as_array().tolist() == [7] * 16
        named.clear()
        with pytest.raises(EOFError):  # Which has the pool replace the worker and redo its batch.
            memory.Segment.attach(segment.handle, None)


def test_a_closed_sequence_can_be_read_again_but_an_open_pass_ends():
    with ks.StreamSequence(Numbered(8), batch_size=2, workers=1) as data:
        batches = iter(data)
        next(batches)
    with pytest.raises(RuntimeError, match="closed in the middle"):
        next(batches)
    assert sorted(ids(data)) == list(range(8))


def test_closing_one_view_lets_another_finish_its_pass():
    train, validation = ks.StreamSequence(Numbered(40), batch_size=2, workers=1).split(0.5)
    batches = iter(train)
    seen = [next(batches)]
    validation.close()
    assert sorted(ids([*seen, *batches]) + ids(validation)) == list(range(40))


@linux_only
def test_keeping_many_batches_does_not_use_up_file_descriptors():
    before = psutil.Process().num_fds()
    kept = list(ks.StreamSequence(Numbered(400, 10_000), batch_size=1, workers=2))
    assert psutil.Process().num_fds() - before < 70
    assert sorted(ids(kept)) == list(range(400))


STUCK = """
    import re, sys, time
    import numpy as np
    import keras_stream as ks
    class Source:
        def __len__(self): return 8
        def __getitem__(self, i):
            if i == 1:
                print("stuck", flush=True)
                re.match("(a+)+b", "a" * 99) if sys.argv[1] == "spin" else time.sleep(600)
            return np.zeros(20_000), 0
    data = ks.StreamSequence(Source(), batch_size=1, shuffle=False, workers=2)
    try:
        list(data)
    except KeyboardInterrupt:
        print("after", data[3][0].shape)
"""


@pytest.mark.parametrize(
    ("how", "stuck", "portable"),
    [
        pytest.param("SIGKILL", "spin", "", marks=linux_only),
        ("SIGKILL", "sleep", "1"),
        ("SIGINT", "sleep", ""),
    ],
)
def test_workers_die_with_their_parent(tmp_path, how, stuck, portable):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    env = {**LIGHT, "KERAS_STREAM_PORTABLE": portable, "TMPDIR": str(temporary)}
    parent = start_script(tmp_path, STUCK, stuck, env=env, start_new_session=True)
    try:
        assert parent.stdout.readline().startswith("stuck")
        workers = children(parent.pid)
        os.killpg(parent.pid, signal.Signals[how])  # As a terminal does.
        output, errors = parent.communicate(timeout=60)
    finally:
        parent.kill()
    assert len(workers) == 2
    assert eventually(lambda: not any(map(is_alive, workers)))
    assert not list(temporary.iterdir())
    assert "Traceback" not in errors
    assert ("after (1, 20000)" in output) == (how == "SIGINT")


def test_a_forked_child_gets_workers_of_its_own(tmp_path):
    code = """
        import os
        import keras_stream as ks
        from tests.support.helpers import Numbered, ids
        data = ks.StreamSequence(Numbered(40), batch_size=2, workers=1)
        batches = iter(data)
        first = next(batches)
        if not os.fork():
            os._exit(sorted(ids(data)) != list(range(40)))
        print(os.wait()[1], sorted(ids([first, *batches])) == list(range(40)))
    """
    assert run_script(tmp_path, code, env=LIGHT).split() == ["0", "True"]
