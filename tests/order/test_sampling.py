"""Balance, groups, buckets and zips."""

from collections import Counter

import keras
import numpy as np
import pytest
import soundfile

import keras_stream as ks
from tests.order.test_order import labelled
from tests.support.helpers import Numbered, as_bytes, ids, image_folder, stacked
from tests.support.models import pooling_model


def test_balance_draws_classes_equally_and_their_members_evenly():
    data = labelled(
        [0] * 50 + [1] * 9 + [2] * 2,
        balance=True,
        seed=0,
        augment=lambda x, y, rng: (x + rng.random() / 2, y),
    )
    passes = [list(data) for _ in range(3)]
    for batches in passes:
        assert sorted(np.bincount(stacked(batches, 1))) == [20, 20, 21]
        assert len(set(stacked(batches)[:, 0])) == 61  # A repeated sample is augmented anew.
    counts = np.bincount([number for batches in passes for number in ids(batches)])
    assert [np.ptp(counts[part]) for part in (slice(50), slice(50, 59), slice(59, 61))] == [1, 1, 1]
    assert ids(data.ordered()) == list(range(61))
    with pytest.raises(ValueError, match="one class per sample"):
        labelled([0.5, 0.25], balance=True)


@pytest.mark.parametrize("seed", range(8))
def test_no_group_is_on_both_sides(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(0, 40, 400)
    data = labelled(groups % 2 if seed % 2 else rng.integers(0, 2, 400))
    train, validation = data.split(0.25, groups=[f"patient {g}" for g in groups], seed=seed)
    assert not set(groups[ids(train)]) & set(groups[ids(validation)])
    assert np.abs(np.bincount(validation.labels) - np.bincount(data.labels) / 4).max() <= 10
    assert ids(
        data.split(0.25, groups=lambda key: f"patient {groups[int(key)]}", seed=seed)[1]
    ) == ids(validation)


def test_bad_groups():
    for groups, message in ((["a"] * 4, "at least 2 groups"), (["a"], "each of the 4 samples")):
        with pytest.raises(ValueError, match=message):
            labelled([0, 1] * 2).split(0.5, groups=groups)


LENGTHS = np.random.default_rng(0).integers(1, 200, 103)


def varying(folder, kind, **options):
    arrays = [np.full((length, 1), 0.5, "float32") for length in LENGTHS]
    if kind == "records":
        paths = ks.write_tfrecords(
            ({"x": x, "y": n} for n, x in enumerate(arrays)), folder, overwrite=True
        )
        return ks.TFRecordSequence(paths, "x", "y", **options)
    paths = [folder / f"{number}.{kind}" for number in range(len(arrays))]
    for path, array in zip(paths, arrays, strict=True):
        soundfile.write(path, array, 8000) if kind == "wav" else np.save(path, array)
    make = ks.AudioListSequence if kind == "wav" else ks.ArrayFilesSequence
    return make(paths, labels=range(len(paths)), **options)


@pytest.mark.parametrize("kind", ["wav", "npy", "records"])
def test_buckets_cut_padding_and_bound_the_shapes(tmp_path, kind):
    data = varying(tmp_path, kind, buckets=5, batch_size=8, seed=0, workers=1)
    first, second = list(data), list(data)
    assert [len(x) for x, _ in first] == [8] * 12 + [7]
    assert sorted(stacked(first, 1)) == list(range(103))
    assert stacked(first, 1).tolist() != stacked(second, 1).tolist()
    assert len({x.shape[1] for x, _ in first + second}) == 5
    assert all(((x[..., 0] != 0).sum(axis=1) == LENGTHS[y]).all() for x, y in first)
    assert sum(x.size for x, _ in first) < 0.8 * sum(
        x.size for x, _ in varying(tmp_path, kind, batch_size=8, seed=0, workers=0)
    )
    assert stacked(data.ordered(), 1).tolist() == list(range(103))


@pytest.mark.backends
def test_buckets_through_fit(tmp_path):
    data = varying(tmp_path, "npy", buckets=[50, 120], batch_size=8, seed=0, workers=0)
    assert {x.shape[1] for x, _ in data} == {50, 120, LENGTHS.max()}
    assert np.isfinite(pooling_model((None, 1)).fit(data, verbose=0).history["loss"]).all()
    with pytest.raises(ValueError, match="varying length"):
        ks.StreamSequence(Numbered(3), buckets=2)


def zipped(**options):
    sides = [ks.ArraySequence(np.arange(count), batch_size=4, seed=1) for count in (5, 23)]
    return ks.ZipSequence(*sides, **options)


def columns(data):
    return [np.concatenate(side).tolist() for side in zip(*(x for (x,) in data), strict=True)]


def test_a_zip_follows_the_longer_side_and_cycles_the_shorter_evenly(any_workers):
    data = zipped(**any_workers)
    (short, long), (next_short, next_long) = columns(data), columns(data)
    assert (len(data), sorted(long), sorted(next_long)) == (6, list(range(23)), list(range(23)))
    assert [sorted(short[at : at + 5]) for at in range(0, 20, 5)] == [list(range(5))] * 4
    assert sorted(Counter(short).values()) == [4, 4, 5, 5, 5]
    assert short[:5] != short[5:10]
    assert (short != next_short, long != next_long) == (True, True)
    assert columns(zipped(workers=0)) == [short, long]
    assert columns(data.ordered()) == [[n % 5 for n in range(23)], list(range(23))]


def test_zip_sides_keep_their_functions_labels_splits_and_errors():
    def fail(x, y):
        return x, 1 // (int(x[0]) != 3)

    left = ks.StreamSequence(Numbered(10), augment=lambda x, y, rng: (x + 100, None), workers=1)
    data = ks.ZipSequence(left, ks.StreamSequence(Numbered(6), transform=fail, on_error="skip"))
    with pytest.warns(ks.KerasStreamWarning, match="Skipped 1"):
        (((a, (b, labels)),),) = data
    assert (a.min() >= 100, 3 in b, labels.all(), data.skipped[0].key) == (True, False, True, "3")
    train, validation = zipped().split(0.4)
    assert all(
        not set(a) & set(b) for a, b in zip(columns(train), columns(validation), strict=True)
    )


@pytest.mark.backends
def test_style_transfer_on_two_unpaired_folders(tmp_path):
    image_folder(tmp_path, {"monet": 4, "photo": 19})
    sides = [
        ks.ImageFolderSequence(tmp_path / name, labels=None, image_size=8, batch_size=4, seed=0)
        for name in ("monet", "photo")
    ]

    class MatchBrightness(keras.Model):
        def __init__(self):
            super().__init__()
            self.scale = ks.layers.Normalize.from_preset("symmetric")
            self.shift = self.add_weight((), "zeros")

        def call(self, pair):
            monet, photo = map(self.scale, pair)
            return keras.ops.mean(photo + self.shift - monet, axis=(1, 2, 3))

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return keras.ops.mean(y_pred**2)

    model = MatchBrightness()
    model.compile(keras.optimizers.SGD(0.05))
    model.fit(ks.ZipSequence(*sides), epochs=8, verbose=0)
    assert model.shift.numpy() == pytest.approx((1.5 - 13) / 127.5, abs=0.01)
    assert as_bytes(ks.ZipSequence(*sides)) == as_bytes(ks.ZipSequence(*sides, workers=0))
