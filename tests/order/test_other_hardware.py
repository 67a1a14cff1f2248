"""A pass goes on with another number of hosts or batch size, and still has each sample once."""

import json
import random
import warnings
from collections import Counter

import numpy as np
import pytest

import keras_stream as ks
from keras_stream.loader.parent import state as state_format
from keras_stream.loader.parent.loader import loader_of
from keras_stream.order.shares import Hosts
from tests.support.caps import calls_of, capped

pytestmark = pytest.mark.filterwarnings("ignore:.*samples are left out")


def numbers(first, count, **options):
    values = np.arange(first, first + count, dtype=np.int32)
    return ks.ArraySequence(values, values % 7 // 3, workers=0, **options)


class Named:
    """Its keys run against its numbers, so hosts share it out by name."""

    def __len__(self):
        return 97

    def __getitem__(self, index):
        return np.int32(index)

    def key(self, index):
        return f"{(index * 31) % 97:03}"


def with_draw(x, y, rng):
    return np.int32(x + 1000 * rng.integers(1, 1000)), y


KINDS = {
    "shuffled": lambda **o: numbers(0, 101, **o),
    "unshuffled": lambda **o: numbers(0, 101, shuffle=False, **o),
    "by name": lambda **o: ks.StreamSequence(Named(), workers=0, **o),
    "split": lambda **o: numbers(0, 130, **o).split(0.2)[0],
    "concat": lambda **o: ks.concat(numbers(0, 60), numbers(200, 43), **o),
    "mix": lambda **o: ks.mix([numbers(0, 90), numbers(200, 13)], [2, 1], **o),
    "mix with a tiny side": lambda **o: ks.mix([numbers(0, 90), numbers(200, 2)], [19, 1], **o),
    "balance": lambda **o: numbers(0, 101, balance=True, augment=with_draw, **o),
    "zip": lambda **o: ks.ZipSequence(numbers(0, 101), numbers(200, 17), **o),
}


def rows(batch):
    if isinstance(batch[0], tuple):
        return list(zip(*map(rows, batch[0]), strict=True))
    return list(batch[0])


def on(make, hosts, batch_size, state=None, **options):
    made = [
        make(num_shards=hosts, shard_index=host, batch_size=batch_size, **options)
        for host in range(hosts)
    ]
    for seq in made if state else ():
        seq.set_state(json.loads(json.dumps(state)))
    return made


def take_steps(hosts, steps=None):
    """The samples of some steps of all hosts, or of all that their pass has left."""
    taken = []
    for seq in hosts:
        loop = iter(seq)
        taken.append(list(loop) if steps is None else [next(loop) for _ in range(steps)])
    assert len({len(batches) for batches in taken}) == 1
    return [row for step in zip(*taken, strict=True) for batch in step for row in rows(batch)]


def steps_left(seq):
    return len(seq) - loader_of(seq).passes.upcoming.step


@pytest.mark.parametrize("seed", [None, 5])
@pytest.mark.parametrize("kind", KINDS)
def test_a_pass_keeps_its_samples_through_any_changes(kind, seed):
    make, rng = KINDS[kind], random.Random(f"{kind}{seed}")
    for _ in range(6):
        hosts = on(make, rng.randint(1, 5), rng.randint(2, 6), seed=seed)
        take_steps(hosts)
        start = hosts[0].get_state()
        unbroken = take_steps(on(make, len(hosts), hosts[0].batch_size, start, seed=seed))
        seen = []
        while steps_left(hosts[0]) > 1 and len(unbroken) - len(seen) > 40:
            seen += take_steps(hosts, 1)
            state = rng.choice(hosts).get_state()
            hosts = on(make, rng.randint(1, 5), rng.randint(2, 6), state, seed=seed)
        seen += take_steps(hosts)
        if kind == "balance" or kind == "zip":
            assert len(set(unbroken)) > 95  # So the draws of `augment`, or the pairs, count too.
        assert Counter(seen) == Counter(unbroken)
        after = hosts[0].get_state()
        assert (after["pass"], after["step"], after["earlier"]) == (2, 0, [])
        assert len(take_steps(hosts)) == len(unbroken)


def test_a_run_on_unchanged_hardware_keeps_its_order_also_after_a_change():
    make = KINDS["shuffled"]
    first = on(make, 2, 4)
    take_steps(first, 3)
    second = on(make, 3, 5, first[0].get_state())
    whole_rest = take_steps(on(make, 3, 5, first[0].get_state()))
    seen = take_steps(second, 2)
    assert seen + take_steps(on(make, 3, 5, second[1].get_state())) == whole_rest
    # Hardware that has taken no step leaves no trace.
    idle = on(make, 7, 2, first[0].get_state())
    assert on(make, 2, 4, idle[0].get_state())[0].get_state() == first[0].get_state()


def test_unshuffled_data_stays_in_order():
    hosts = on(KINDS["unshuffled"], 3, 4)
    take_steps(hosts, 2)
    assert take_steps(on(KINDS["unshuffled"], 1, 7, hosts[0].get_state())) == list(range(24, 101))


def test_a_new_host_takes_from_all_of_its_old_ones_in_turn():
    hosts = on(KINDS["shuffled"], 2, 4)  # One has the even samples, and one the odd.
    take_steps(hosts, 1)
    rest = take_steps(on(KINDS["shuffled"], 1, 4, hosts[0].get_state()))
    assert [row % 2 for row in rest[:80]] == [0, 1] * 40


def test_another_batch_size_alone_leaves_each_host_its_samples():
    hosts = on(KINDS["shuffled"], 3, 4)
    take_steps(hosts, 2)
    for host, seq in enumerate(on(KINDS["shuffled"], 3, 9, hosts[0].get_state())):
        assert {row % 3 for batch in seq for row in rows(batch)} == {host}


def test_drop_remainder_drops_only_the_last_remainder():
    hosts = on(KINDS["shuffled"], 2, 20, drop_remainder=True)  # It would have dropped 21.
    seen = take_steps(hosts, 1)
    seen += take_steps(on(KINDS["shuffled"], 3, 2, hosts[0].get_state(), drop_remainder=True))
    assert len(set(seen)) == len(seen) == 100


@pytest.mark.filterwarnings("ignore:.*left out of each pass")
def test_a_remainder_is_reported():
    def on_devices(total, state=None):
        loader = loader_of(numbers(0, 101, batch_size=4, seed=0))
        views = [loader.view(hosts=Hosts(total, n, "a test", True, 2)) for n in range(total)]
        for view in views if state else ():
            view.set_state(state)
        return views

    state = {**on_devices(2)[0].get_state(), "step": 5}
    rest = [np.concatenate([batch.rows for batch in view]) for view in on_devices(3, state)]
    assert [len(own) for own in rest] == [20] * 3 and len(np.unique(rest)) == 60

    hosts = on(KINDS["shuffled"], 1, 10)
    take_steps(hosts, 9)
    with pytest.warns(ks.KerasStreamWarning, match="2 of 101 samples are left out of the resumed"):
        assert len(take_steps(on(KINDS["shuffled"], 3, 1, hosts[0].get_state()))) == 9


def test_fewer_samples_than_hosts_end_the_pass():
    hosts = on(KINDS["shuffled"], 1, 10)
    take_steps(hosts, 10)
    with pytest.warns(ks.KerasStreamWarning, match="1 of 101 samples are left out of the resumed"):
        later = on(KINDS["shuffled"], 2, 10, hosts[0].get_state())
    assert later[0].get_state()["pass"] == 1 and len(take_steps(later)) == 101


def test_a_rest_as_long_as_a_pass():
    hosts = on(KINDS["shuffled"], 1, 2)
    seen = take_steps(hosts, 1)
    (later,) = on(KINDS["shuffled"], 1, 500, hosts[0].get_state())
    assert sorted(rows(later[0])) == list(range(101))  # A look uses nothing up.
    assert sorted(seen + take_steps([later])) == list(range(101))


def clips(folder):
    folder.mkdir(exist_ok=True)
    for number in range(120):
        np.save(folder / f"{number:03}.npy", np.full(1 + number % 3 * 20, number, np.int32))
    return ks.ArrayFilesSequence(folder, labels=None, buckets=[1, 21], workers=0, verbose=False)


def test_buckets_stay_together(tmp_path):
    make = clips(tmp_path / "clips").with_options
    hosts, seen = on(make, 2, 4), []
    for count, size in ((3, 3), (1, 5)):
        seen += take_steps(hosts, 3)
        hosts = on(make, count, size, hosts[0].get_state())
    batches = [x for (x,) in hosts[0]]
    assert sorted(row[0] for row in [*seen, *(row for x in batches for row in x)]) == [*range(120)]
    assert sum(len(set(x[:, 0] % 3)) > 1 for x in batches) <= 3 < len(batches) - 10


@pytest.mark.parametrize("options", [{}, {"per_class": 1}], ids=["plain", "rearranged"])
def test_very_many_changes_in_one_pass(options, monkeypatch):
    values = np.arange(2000)
    seq = ks.ArraySequence(values, values % 50, batch_size=2, seed=1, workers=0, **options)
    state = seq.get_state()
    legs = [{**state, "batch_size": 2 + 2 * (number % 2), "step": 1} for number in range(300)]
    seq.set_state({**state, "earlier": legs})
    rest = take_steps([seq], 5)
    assert steps_left(seq) == len(seq) and len(set(rest)) == 10
    assert seq.get_state()["step"] == 5
    monkeypatch.setattr(state_format, "MOST_LEGS", 300)
    with pytest.raises(ValueError, match="changed 300 times within one pass"):
        seq.set_state({**state, "earlier": legs})


def test_a_state_that_knows_the_seed_of_each_host():
    def seeded(total, state=None):
        hosts = [numbers(0, 101, num_shards=total, shard_index=n, seed=n) for n in range(total)]
        for seq in hosts if state else ():
            seq.set_state(state)
        return hosts

    hosts = seeded(2)
    seen = take_steps(hosts, 1)
    state = {**hosts[0].get_state(), "seeds": [0, 1]}
    for total in (1, 2, 3):
        assert sorted(seen + take_steps(seeded(total, state))) == list(range(101))
    with pytest.raises(ValueError, match="`seed` was 0 and is now 1"):
        seeded(3, hosts[0].get_state())


def test_hosts_that_have_not_told_their_seeds_are_refused_under_any_engine():
    first = numbers(0, 101, num_shards=2, shard_index=0, seed=0)
    take_steps([first], 1)
    later = numbers(0, 101, seed=1)
    loader_of(later).find_hosts = lambda _: Hosts(3, 1, "a test")
    with pytest.raises(ValueError, match="`seed` was 0 and is now 1"):
        later.set_state(first.get_state())


def test_one_host_hands_its_pass_to_hosts_with_seeds_of_their_own():
    first = numbers(0, 101, seed=0)
    seen = take_steps([first], 1)
    later = [numbers(0, 101, num_shards=2, shard_index=n, seed=n) for n in range(2)]
    for seq in later:
        seq.set_state(first.get_state())
    later[1].set_state(later[0].get_state())
    assert sorted(seen + take_steps(later)) == list(range(101))


def test_a_state_that_is_set_before_the_hosts_are_known():
    hosts = on(KINDS["shuffled"], 2, 4)
    take_steps(hosts, 3)
    state = hosts[1].get_state()
    for total in (2, 3):
        early = numbers(0, 101, batch_size=4)
        early.set_state(state)
        loader_of(early).find_hosts = lambda _, total=total: Hosts(total, 1, "a test")
        assert take_steps([early]) == take_steps(on(KINDS["shuffled"], total, 4, state)[1:2])


def test_workers_that_read_ahead_in_runs_agree():
    values = np.arange(5000, dtype=np.int32)
    first = ks.ArraySequence(values, batch_size=7, seed=2, workers=0)
    seen = take_steps([first], 101)
    with ks.ArraySequence(values, batch_size=4, seed=2, workers=1) as later:
        later.set_state(first.get_state())
        assert sorted(seen + take_steps([later])) == sorted(take_steps([later])) == values.tolist()


@pytest.mark.parametrize(
    "change",
    [{"step": 13}, {"num_shards": 0}, {"seeds": [1, 2, 3]}, {"earlier": 1}, {"devices": 9}],
)
def test_a_damaged_state_is_refused(change):
    state = {**on(KINDS["shuffled"], 2, 4)[0].get_state(), "step": 1, **change}
    with pytest.raises(ValueError, match="damaged"):
        on(KINDS["shuffled"], 3, 4, state)


class Virtual:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return np.int64(index)


def test_the_cost_does_not_grow_with_the_samples():
    def first_batch(count, host=17):
        def make(hosts):
            return ks.StreamSequence(Virtual(count), num_shards=hosts, shard_index=host, workers=0)

        state = {**make(64).get_state(), "step": count // 64 // 32 // 3}
        assert len(json.dumps(state)) < 400
        later = make(48)
        later.set_state(state)
        return rows(next(iter(later)))

    with capped(15), warnings.catch_warnings(action="error"):
        assert len({row for host in (0, 17, 47) for row in first_batch(10**8, host)}) == 96
    assert calls_of(lambda: first_batch(10**10)) < 2 * calls_of(lambda: first_batch(10**8))
