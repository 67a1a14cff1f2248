"""Permutations, plans and splits."""

import tracemalloc
from collections import Counter

import numpy as np
import pytest

import keras_stream as ks
from keras_stream._util.machine import automatic_workers, usable_cores
from keras_stream.order.samplers import Permutation, derive_key
from tests.support.helpers import Numbered, ids, stacked


def labelled(labels, **options):
    source = Numbered(len(labels))
    source.labels = np.asarray(labels)
    return ks.StreamSequence(source, workers=0, **options)


@pytest.mark.parametrize("size", [1, 2, 1000, 2**18 + 1, 2**19, 700_001])
def test_permutations_are_exact_in_any_pieces(size):
    permutation = Permutation(size, derive_key(1, 2))
    whole = permutation[np.arange(size)]
    np.testing.assert_array_equal(np.sort(whole), np.arange(size))
    fresh = Permutation(size, derive_key(1, 2))
    for start in np.random.default_rng(0).integers(0, size, 5):
        places = np.arange(start, min(size, start + 33))
        np.testing.assert_array_equal(fresh[places], whole[places])


def test_small_permutations_are_uniform():
    counts = Counter(tuple(Permutation(4, derive_key(0, key))[np.arange(4)]) for key in range(4800))
    assert len(counts) == 24
    assert sum((count - 200) ** 2 / 200 for count in counts.values()) < 55  # p = 0.0002


def test_huge_permutations_mix_the_whole_range():
    head = Permutation(10**8, derive_key(0, 0))[np.arange(20_000)]
    counts = np.bincount(head // 10**7)
    assert ((counts - 2000) ** 2 / 2000).sum() < 32
    assert abs(np.corrcoef(head[:-1], head[1:])[0, 1]) < 0.03


def test_the_order_for_a_seed_is_fixed():
    """Saved positions rely on it."""
    assert ids(labelled([0] * 8, seed=0)) == [0, 7, 4, 3, 1, 2, 5, 6]
    assert Permutation(10**6, 1)[np.arange(3)].tolist() == [173649, 810967, 332097]


def test_split_is_stratified_disjoint_and_independent_of_the_order():
    labels = [0] * 50 + [1] * 30 + [2] * 10
    train, validation = labelled(labels, seed=1).split(0.2)
    assert Counter(validation.labels.tolist()) == {0: 10, 1: 6, 2: 2}
    assert sorted(ids(train) + ids(validation)) == list(range(90))
    assert ids(validation) == sorted(ids(validation))
    assert stacked(validation, 1).tolist() == validation.labels.tolist()
    assert ids(labelled(labels, seed=2, shuffle=False).split(0.2)[1]) == ids(validation)
    assert ids(labelled(labels).split(0.2, seed=1)[1]) != ids(validation)


def test_split_sizes_for_random_class_counts():
    rng = np.random.default_rng(0)
    for _ in range(200):
        labels = rng.integers(0, rng.integers(1, 12), rng.integers(2, 80))
        fraction = rng.uniform(0.02, 0.98)
        train, validation = labelled(labels).split(fraction)
        assert validation.num_samples == max(1, int(len(labels) * fraction))
        assert train.num_samples + validation.num_samples == len(labels)
        held = np.bincount(validation.labels, minlength=12)
        assert np.abs(held - np.bincount(labels, minlength=12) * fraction).max() < 2


def test_a_split_can_be_split_again():
    rest, test = labelled([0, 1] * 50).split(0.2)
    train, validation = rest.split(0.25)
    assert [part.num_samples for part in (train, validation, test)] == [60, 20, 20]
    assert sorted(ids(train) + ids(validation) + ids(test)) == list(range(100))


@pytest.mark.parametrize("fraction", [0, 1, 20, "0.2", float("nan")])
def test_bad_fractions(fraction):
    with pytest.raises(ValueError, match="between 0 and 1"):
        labelled([0, 1]).split(fraction)


@pytest.mark.parametrize(
    ("files", "limited"),
    [
        ({"cpu.max": "50000 100000"}, True),
        ({"cpu.max": "max 100000"}, False),
        ({"job/cpu.max": "100000 100000", "job/step/cpu.max": "max 100000"}, True),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, True),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, False),
    ],
)
def test_cgroup_quotas_limit_the_cores(tmp_path, monkeypatch, files, limited):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": "0::/job/step\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == (1 if limited else 8)


@pytest.mark.parametrize(("cores", "neighbours", "workers"), [(2, 1, 2), (16, 1, 14), (64, 8, 7)])
def test_larger_machines_leave_cores_to_the_trainer(monkeypatch, cores, neighbours, workers):
    monkeypatch.setattr("keras_stream._util.machine.usable_cores", lambda: cores)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(neighbours))
    assert automatic_workers() == workers


def test_a_split_does_not_load_large_targets(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((2000, 2000), np.float32))
    data = ks.ArraySequence(tmp_path / "x.npy", tmp_path / "x.npy", workers=0)
    tracemalloc.start()
    validation, peak = data.split(0.2)[1], tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (validation.num_samples, peak < 4e6) == (400, True)
