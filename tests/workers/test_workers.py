"""Real worker processes: what they load and how they fail."""

import gc
import os
import signal
import sys
import threading
import time

import keras
import numpy as np
import pytest

import keras_stream as ks
from tests.support.helpers import LIGHT, Numbered, children, eventually, ids, run_script, stacked


def count_frameworks(x, y):
    """Defined in a module that imports Keras, as users' functions are."""
    return x, len({"keras", "tensorflow", "jax", "torch"} & sys.modules.keys())


def failing_at(*numbers):
    def transform(x, y):
        if x[0] in numbers:
            raise KeyError("bad luck")
        return x, y

    return transform


def test_workers_start_on_first_use_live_on_and_are_shared_by_views():
    gc.collect()
    before = children()
    data = ks.StreamSequence(
        Numbered(40), batch_size=2, workers=2, transform=lambda x, y: (x, os.getpid())
    )
    train, validation = data.split(0.5)
    assert children() == before
    pids = {pid for view in (train, validation) * 20 for pid in stacked(view, 1).tolist()}
    assert pids == {child.pid for child in children() - before}
    assert len(pids) == 2


def test_workers_import_no_framework():
    assert not stacked(ks.StreamSequence(Numbered(8), transform=count_frameworks), 1).any()


def test_a_function_that_needs_a_framework_works_with_a_warning(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    one_hot = keras.utils.to_categorical
    data = ks.StreamSequence(
        Numbered(3), shuffle=False, workers=1, transform=lambda x, y: (x, one_hot(y, 3))
    )
    with pytest.warns(ks.KerasStreamWarning, match="each worker loads"):
        np.testing.assert_array_equal(data[0][1], np.eye(3))


def test_an_unguarded_script_with_closures_prints_and_a_changed_directory(tmp_path):
    (tmp_path / "neighbour.py").write_text("def triple(x): return 3 * x\n")
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "json.py").write_text("raise SystemExit('shadowed')")
    code = """
        import os
        import numpy as np
        import keras_stream as ks
        from neighbour import triple
        print("started")
        class Source:
            def __len__(self): return 6
            def __getitem__(self, i):
                print("noise from a worker")
                return np.int32(i), 0
        offset = 10
        os.chdir("elsewhere")
        data = ks.StreamSequence(Source(), transform=lambda x, y: (triple(x) + offset, y))
        print("result", sorted(data[0][0].tolist()))
    """
    output = run_script(tmp_path, code, env=LIGHT)
    assert output.count("started") == 1
    assert "noise from a worker" in output
    assert "result [10, 13, 16, 19, 22, 25]" in output


def test_a_function_that_cannot_be_sent_is_explained_and_works_on_threads():
    lock = threading.Lock()

    def guarded(x, y):
        with lock:
            return x, y

    with pytest.raises(TypeError, match=r"`transform` cannot be sent.*`lock`.*use_multiprocessing"):
        ks.StreamSequence(Numbered(4), transform=guarded)
    assert (
        len(ids(ks.StreamSequence(Numbered(4), transform=guarded, use_multiprocessing=False))) == 4
    )


def test_a_source_that_cannot_be_loaded_is_explained():
    class Brittle(Numbered):
        def __setstate__(self, state):
            raise ImportError("no module named exotic")

    with pytest.raises(RuntimeError, match=r"(?s)could not load the source.*exotic"):
        ks.StreamSequence(Brittle(4))[0]


def test_workers_that_cannot_start_do_not_loop_forever(monkeypatch):
    monkeypatch.setenv("PYTHONHOME", "/nowhere")
    with pytest.raises(RuntimeError, match="died before reading anything"):
        ks.StreamSequence(Numbered(4))[0]


def test_idle_workers_use_no_cpu():
    before = children()
    data = ks.StreamSequence(Numbered(40), batch_size=4, workers=2)
    list(data)
    workers = children() - before

    def asleep():
        start = [worker.num_ctx_switches() for worker in workers]
        time.sleep(0.5)
        return start == [worker.num_ctx_switches() for worker in workers]

    assert len(workers) == 2
    assert eventually(asleep)


def test_look_ahead_is_bounded_in_batches_and_bytes(tmp_path):
    def count_reads(width, **options):
        log = tmp_path / f"log{width}"

        def note(x, y):
            with log.open("a") as file:
                file.write(".")
            return x, y

        source = Numbered(100, width)
        with ks.StreamSequence(source, batch_size=1, workers=1, transform=note, **options) as data:
            next(iter(data))
            expected = 1 + len(data._ks_loader.server.ahead.under_way)
            assert eventually(lambda: log.stat().st_size == expected)
            return expected

    assert count_reads(1, max_queue_size=5) == 6
    assert count_reads(16 << 20, max_queue_size=50) <= 4


def test_an_exception_names_the_sample_and_shows_where_it_happened(any_workers):
    data = ks.StreamSequence(
        Numbered(8), batch_size=4, shuffle=False, transform=failing_at(6), **any_workers
    )
    with pytest.raises(
        KeyError, match=r"(?s)sample '6'.*bad luck.*line \d+, in transform"
    ) as caught:
        data[1]
    assert isinstance(caught.value, ks.KerasStreamError)
    assert ids([data[0]]) == [0, 1, 2, 3]


@pytest.mark.parametrize("error", [StopIteration, SystemExit])
def test_exceptions_that_end_loops_do_not_end_the_pass(error):
    def transform(x, y):
        raise error

    with pytest.raises(ks.KerasStreamError, match=error.__name__):
        list(ks.StreamSequence(Numbered(4), transform=transform, workers=1))


def test_skipping_lists_each_sample_once_and_warns_once(any_workers):
    data = ks.StreamSequence(
        Numbered(20), batch_size=5, transform=failing_at(3, 11), on_error="skip", **any_workers
    )
    with pytest.warns(ks.KerasStreamWarning, match="Skipped 2 bad samples") as caught:
        batches = list(data) + list(data)
    assert len(caught) == 1
    assert sorted(ids(batches)) == sorted(2 * [i for i in range(20) if i not in (3, 11)])
    assert [i % 3 for i in ids(batches)] == stacked(batches, 1).tolist()
    assert data.skipped == [("3", "KeyError: 'bad luck'"), ("11", "KeyError: 'bad luck'")]
    assert sum(len(half.skipped) for half in data.split(0.5)) == 2


def test_a_wholly_bad_batch_is_left_out_unless_hosts_wait_and_a_wholly_bad_set_raises():
    options = {"batch_size": 2, "shuffle": False, "on_error": "skip", "workers": 1}
    data = ks.StreamSequence(Numbered(8), transform=failing_at(0, 1, 2), **options)
    with pytest.warns(ks.KerasStreamWarning, match="Skipped 3"):
        assert ids(data) == [3, 4, 5, 6, 7]
    with pytest.warns(ks.KerasStreamWarning, match="a good sample is repeated"):
        assert ids(data.with_options(num_shards=2, shard_index=0)) == [3, 4, 6]
    with pytest.raises(ValueError, match="None of the 2 samples can be read"):
        ks.StreamSequence(Numbered(2), transform=failing_at(0, 1), **options)[0]


def test_running_out_of_memory_is_not_skipped():
    def transform(x, y):
        raise MemoryError

    with pytest.raises(ks.KerasStreamError, match="MemoryError"):
        ks.StreamSequence(Numbered(4), transform=transform, on_error="skip", workers=0)[0]


@pytest.mark.parametrize("portable", ["", "1"])
def test_killed_workers_are_replaced_and_their_batches_redone(portable, monkeypatch):
    monkeypatch.setenv("KERAS_STREAM_PORTABLE", portable)
    before, batches = children(), []
    data = ks.StreamSequence(Numbered(120, 20_000), batch_size=4, seed=0, workers=2)
    for step, batch in enumerate(data):
        batches.append(batch)
        if step in (2, 15):
            for worker in list(children() - before)[: 1 + step % 2]:
                worker.kill()
    assert ids(batches) == ids(ks.StreamSequence(Numbered(120), batch_size=4, seed=0, workers=0))
    assert all((x == x[:, :1]).all() for x, _ in batches)
    assert len(children() - before) == 2


def test_a_sample_that_keeps_killing_workers_is_named():
    def crash(x, y):
        if x[0] == 5:
            os.kill(os.getpid(), signal.SIGKILL)
        return x, y

    options = {"batch_size": 4, "transform": crash, "workers": 2}
    with pytest.raises(ks.KerasStreamError, match=r"sample '5'.*killed 3 workers.*SIGKILL"):
        list(ks.StreamSequence(Numbered(12), **options))
    data = ks.StreamSequence(Numbered(12), on_error="skip", **options)
    with pytest.warns(ks.KerasStreamWarning, match="Skipped 1 bad sample"):
        assert sorted(ids(data) + ids(data)) == sorted(2 * [i for i in range(12) if i != 5])
    assert [skipped.key for skipped in data.skipped] == ["5"]


def stall(x, y):
    time.sleep(1.5 if x[0] == 2 else 0)
    return x, y


@pytest.mark.parametrize("use_multiprocessing", [True, False])
def test_a_stuck_read_is_named_and_a_timeout_makes_it_a_bad_sample(
    use_multiprocessing, monkeypatch
):
    def hang(x, y):
        time.sleep(600 if x[0] == 2 else 0)
        return x, y

    options = {"workers": 1, "use_multiprocessing": use_multiprocessing, "shuffle": False}
    with pytest.raises(TimeoutError, match=r"sample '2'.*timeout=1"):
        ks.StreamSequence(Numbered(4), transform=hang, timeout=1, **options)[0]
    with pytest.warns(ks.KerasStreamWarning, match="Skipped 1"):
        assert ids(
            ks.StreamSequence(Numbered(4), transform=hang, timeout=1, on_error="skip", **options)
        ) == [0, 1, 3]
    monkeypatch.setattr("keras_stream.workers.pool.STUCK_SECONDS", 0.8)
    with pytest.warns(ks.KerasStreamWarning, match="has been reading sample '2'"):
        assert ids(ks.StreamSequence(Numbered(4), transform=stall, **options)) == [0, 1, 2, 3]
