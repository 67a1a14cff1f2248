"""Hosts keep the weights of a mix, and agree on their shares however they list the files."""

import numpy as np
import pytest

import keras_stream as ks
from tests.support import tables

HERE = {"workers": 0, "verbose": False}


def drawn(sizes, weights, hosts, passes):
    """For each pass, the samples of all hosts. Those of side n count from 10,000 n."""
    sides = [
        ks.ArraySequence(np.arange(size, dtype=np.int32) + 10_000 * side, workers=0)
        for side, size in enumerate(sizes)
    ]
    shares = [
        ks.mix(sides, weights, num_shards=hosts, shard_index=host, batch_size=500, seed=0)
        for host in range(hosts)
    ]
    return [np.concatenate([x for seq in shares for (x,) in seq]) for _ in range(passes)]


@pytest.mark.parametrize(
    ("sizes", "weights", "hosts"),
    [
        ((160, 3), (1, 1), 8),
        ((160, 40), (985, 15), 8),
        ((160, 40), (93, 7), 8),
        ((10, 10), (99, 1), 1),
        ((20, 2, 10, 5), (90, 1, 2.5, 0), 3),
    ],
)
def test_a_mix_keeps_its_weights(sizes, weights, hosts):
    passes = drawn(sizes, weights, hosts, 40)
    assert {len(samples) for samples in passes} == {sum(sizes)}
    counts = np.cumsum([np.bincount(it // 10_000, minlength=len(sizes)) for it in passes], axis=0)
    expected = np.outer(np.arange(1, 41), weights) * sum(sizes) / sum(weights)
    assert np.abs(counts - expected).max() <= max(1, hosts / 2)
    assert counts[-1] == pytest.approx(expected[-1], rel=0.1)


def test_each_sample_of_a_side_smaller_than_the_hosts_comes_equally_often():
    samples = np.concatenate(drawn((157, 3), (1, 1), 8, 3))
    assert np.bincount(samples[samples >= 10_000] - 10_000).tolist() == [80, 80, 80]


def test_a_mix_with_a_tiny_side_resumes():
    def make():
        sides = [ks.ArraySequence(np.arange(10, dtype=np.int32) + n, workers=0) for n in (0, 100)]
        return ks.mix(sides, [97, 3], seed=1)

    whole, resumed = make(), make()
    for _ in range(3):
        list(whole)
    resumed.set_state(whole.get_state())
    for _ in range(4):
        assert [x.tolist() for (x,) in whole] == [x.tolist() for (x,) in resumed]


def windows(paths, **options):
    return ks.WindowSequence(paths, None, 3, columns=["id"], series="__file__", **options)


KINDS = {
    "tokens": (".bin", lambda paths, **o: ks.TokenSequence(iter(paths), 4, "uint16", **o)),
    "text": (
        ".txt",
        lambda paths, **o: ks.TokenSequence(
            paths, 4, tokenizer=lambda text: list(map(int, text.split())), end_token=False, **o
        ),
    ),
    "windows": (".csv", windows),
    "sample of windows": (".csv", lambda paths, **o: windows(paths, **o).sample(20)),
    "split of windows": (".csv", lambda p, **o: windows(p, **o).split(0.3, groups="series")[0]),
    "concat": (".csv", lambda paths, **o: ks.concat(ks.TableSequence(paths, "id", **HERE), **o)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_order_of_a_hosts_list_does_not_matter(tmp_path, kind):
    for first, count in ((100, 23), (200, 18), (300, 21)):
        numbers = np.arange(first, first + count, dtype="uint16")
        numbers.tofile(tmp_path / f"{first}.bin")
        (tmp_path / f"{first}.txt").write_text(" ".join(map(str, numbers)))
        tables.write(tmp_path / f"{first}.csv", {"id": numbers})
    ending, make = KINDS[kind]

    def share(order):
        paths = [tmp_path / f"{first}{ending}" for first in order]
        seq = make(paths, num_shards=2, shard_index=1, workers=0)
        return {row.tobytes() for batch in seq for row in batch[0]}

    assert share((100, 200, 300)) == share((300, 100, 200)) == share((200, 100, 300))


def test_unsorted_tokens_are_not_shared_out_afterwards(tmp_path):
    paths = [tmp_path / "b.bin", tmp_path / "a.bin"]
    for path in paths:
        np.arange(40, dtype="uint16").tofile(path)
    with pytest.raises(ks.KerasStreamError, match=r"sorted\(files\)"):
        ks.TokenSequence(paths, 4, "uint16", **HERE).with_options(num_shards=2, shard_index=0)
