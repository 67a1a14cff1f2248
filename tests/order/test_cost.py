"""Joins cost no more than their sides, and a short pass no more than its samples."""

import numpy as np
import pytest

import keras_stream as ks
from keras_stream.bridge.overlap import check_apart
from keras_stream.loader.parent.loader import loader_of
from keras_stream.order import samplers, splits
from keras_stream.order.groups import Groups, Run
from tests.support.caps import calls_of, capped

HERE = {"workers": 0, "batch_size": 4}


class Numbers:
    def __init__(self, first):
        self.first = first

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return np.float32(self.first + index)


def arrays(number):
    return ks.ArraySequence(np.arange(8) + 8 * number, np.arange(8) % 2, **HERE)


def changed(number):
    return arrays(number).with_options(transform=lambda x, y: (x, y))


def mix(sides):
    return ks.mix(sides, [1] * len(sides))


@pytest.mark.parametrize(
    ("join", "side"), [(ks.concat, arrays), (ks.concat, changed), (mix, arrays)]
)
def test_a_join_is_linear_to_open_and_its_batches_do_not_grow(join, side):
    def work(count):
        sides, joined = list(map(side, range(count))), []
        opening = calls_of(lambda: joined.append(join(sides)))
        batches = iter(joined[0])
        next(batches)
        return opening, calls_of(lambda: [next(batches) for _ in range(20)])

    work(11)
    (opening, reading), (more_opening, more_reading) = work(30), work(120)
    assert more_opening < 4.2 * opening and more_reading < 1.1 * reading


def test_a_change_to_any_side_of_a_large_join_is_taken_up_within_the_pass():
    sources = [Numbers(0) for _ in range(70)]
    sides = [ks.StreamSequence(source, shuffle=False, **HERE) for source in sources]
    batches = iter(ks.concat(sides, workers=1, use_multiprocessing=False, max_queue_size=200))
    next(batches)
    sources[-1].first = 100
    assert np.ravel(list(batches)[-1]).tolist() == [104, 105, 106, 107]


def test_a_zip_is_linear_in_its_sides():
    one = arrays(0)
    few, many = (calls_of(lambda n=n: ks.ZipSequence(*[one] * n)[0]) for n in (20, 160))
    assert many < 9 * few


def test_training_samples_are_looked_for_only_in_sides_that_may_have_them():
    def halves(count):
        series = [np.arange(30.0)[:, None] + 100 * number for number in range(count)]
        pairs = [ks.WindowSequence(rows, None, 3, **HERE).split(0.3) for rows in series]
        return [ks.concat(sides) for sides in zip(*pairs, strict=True)]

    few, many = (list(map(loader_of, halves(count))) for count in (5, 40))
    assert calls_of(lambda: check_apart(*many)) < 9 * calls_of(lambda: check_apart(*few))
    again = ks.WindowSequence(np.arange(30.0)[:, None] + 200, None, 3, **HERE)
    with pytest.raises(ValueError, match="are training samples too"):
        check_apart(few[0], loader_of(again))


def tokens(path, count):
    with path.open("wb") as file:
        file.truncate(count * 16 + 2)  # It is sparse.
    return ks.TokenSequence(path, 8, "uint16", **HERE)


@pytest.mark.parametrize("hosts", [{}, {"num_shards": 3, "shard_index": 1}])
@pytest.mark.parametrize("count", [4_000_000, 2**32])
def test_a_short_pass_of_a_mix_needs_little_memory(tmp_path, count, hosts):
    sides = [tokens(tmp_path / f"{name}.bin", count) for name in "ab"]
    with capped(5):
        inner = ks.mix(sides, [1, 2], num_samples=300)
        assert len(ks.mix([inner, sides[0]], [1, 1e-3], num_samples=48, **hosts)[0][0]) == 4


def test_a_few_samples_of_very_many_need_little_memory(tmp_path):
    many = tokens(tmp_path / "a.bin", 4_000_000)
    with capped(25):
        assert many.sample(10).num_samples == many.subset(slice(10)).num_samples == 10


def test_samples_that_are_chosen_in_blocks_are_those_chosen_at_once(monkeypatch):
    data = ks.ArraySequence(np.arange(500), np.arange(500) % 7 // 3, **HERE)
    at_once = loader_of(data.sample(11)).samples
    monkeypatch.setattr(splits, "BLOCK", 1)
    assert loader_of(data.sample(11)).samples.tolist() == at_once.tolist()


@pytest.mark.parametrize("span", [(0, 0), (0, 50), (40_000, 40_001), (69_990, 140_020)])
def test_a_part_of_a_large_shuffle_is_that_of_the_whole(span):
    hashes = samplers.scramble(np.arange(210_000), 5).reshape(3, -1)
    whole = np.argsort(hashes, axis=1).ravel()
    assert samplers._cycle_evenly(70_000, 5, *span).tolist() == whole[slice(*span)].tolist()


def test_a_vast_group_also_gives_each_sample_once_before_any_again(monkeypatch):
    monkeypatch.setattr(samplers, "LARGEST_SORTED_GROUP", 0)
    spans = [(0, 100), (100, 70_100), (70_100, 140_000)]
    run = np.concatenate([samplers._cycle_evenly(70_000, 5, *span) for span in spans]).reshape(
        2, -1
    )
    assert (np.sort(run) == np.arange(70_000)).all() and (run[0] != run[1]).any()


def test_runs_of_groups_act_as_their_array():
    listed = np.array([2, 1, 2, 2, 1], "int32")
    groups = Groups([Run(4, np.int32([0])), Run(5, listed), Run(1, np.int32([3]))])
    whole = np.int32([0, 0, 0, 0, *listed, 3])
    for samples in (range(10), range(1, 10, 3), range(5, 7), range(9, 2, -2), np.array([9, 0, 5])):
        own, expected = groups.of(samples), whole[list(samples)]
        assert own.at(np.arange(len(own))).tolist() == expected.tolist()
        members = [np.flatnonzero(expected == group).tolist() for group in np.unique(expected)]
        assert list(map(list, own.members())) == members
