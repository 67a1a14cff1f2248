"""Views: other options, subsets, folds and splits."""

import copy
import os
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import soundfile

import keras_stream as ks
from keras_stream.loader.parent.loader import loader_of
from tests.support.helpers import as_bytes, children, image_folder, photo, save_image, stacked


class Numbers:
    def __init__(self, count=60):
        self.labels = np.arange(count) % 6 // 4

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return np.int64(index), self.labels[index]


def numbers(count=60, **options):
    return ks.StreamSequence(Numbers(count), **{"workers": 0, "batch_size": 8, **options})


def members(view):
    return stacked(view.ordered()).tolist()


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for n in range(12):
        save_image(tmp_path / f"photos/{'ab'[n % 2]}/{n}.jpg", photo(40 + 9 * n, 150 - 7 * n, n))
        save_image(tmp_path / f"masks/{n}.png", photo(40 + 9 * n, 150 - 7 * n, n)[..., 0] // 64)
    ks.pack("photos", "shards", workers=0, verbose=False)
    files = sorted(map(str, tmp_path.glob("photos/*/*")))
    return {
        "folder": lambda **it: ks.ImageFolderSequence("photos", **it),
        "targets": lambda **it: ks.ImageListSequence(files, files, **it),
        "masks": lambda **it: ks.SegmentationSequence("photos", "masks", ignore_index=3, **it),
        "records": lambda **it: ks.TFRecordSequence("shards", "image", "label", **it),
        "zip": lambda **it: ks.ZipSequence(*[ks.ImageFolderSequence("photos", **it)] * 2),
        "concat": lambda **it: ks.concat(*[ks.ImageFolderSequence("photos", **it)] * 2),
    }


@pytest.mark.parametrize("kind", ["folder", "targets", "masks", "records", "zip", "concat"])
def test_other_decoding_gives_what_the_constructor_would(photos, kind):
    usual = {"seed": 1, "batch_size": 4, "cache": True}
    with photos[kind](image_size=16, workers=2, **usual) as data:
        before, processes = as_bytes(data.with_options(seed=2)), {it.pid for it in children()}
        for changes in (
            {"image_size": (8, 12), "color_mode": "grayscale", "data_format": "channels_first"},
            {"shorter_side": 20, "dtype": "float32", "pad_to_largest": True},
        ):
            expected = as_bytes(photos[kind](workers=0, **usual, **changes))
            assert as_bytes(data.with_options(**changes)) == expected
        assert as_bytes(data.with_options(seed=2)) == before
        assert {it.pid for it in children()} == processes


def test_views_with_functions_share_workers_and_cache(photos, any_workers):
    def pid(x, y):
        return x, np.int64(os.getpid())

    with photos["folder"](shorter_side=20, cache=True, batch_size=2, **any_workers) as data:
        crop, hits, pids = ks.augment.CenterCrop(16), [], set()
        stacked(data.with_options(transform=crop))
        for _ in range(40):
            view = data.with_options(transform=ks.augment.Chain(crop, pid))
            loader_of(view).observers.append(lambda delivery: hits.append(delivery.cache_hits))
            pids |= set(stacked(view, 1).tolist())
        assert sum(hits) == 40 * 12
        assert len(pids) <= max(1, data.num_workers)


def test_each_view_keeps_its_own_options(any_workers):
    with numbers(seed=0, **any_workers) as data:
        doubled = data.with_options(transform=lambda x, y: (2 * x, y), batch_size=5)
        plain = doubled.with_options(transform=None, shuffle=False)
        for mixed in zip(doubled.ordered(), data.ordered(), strict=False):
            assert mixed[0][0][1] % 2 == 0
        assert (members(doubled), members(data)) == (list(range(0, 120, 2)), list(range(60)))
        assert [x.tolist() for x, _ in plain][1] == [5, 6, 7, 8, 9]
        assert as_bytes(data.with_options(seed=3)) == as_bytes(numbers(seed=3))
        with copy.deepcopy(doubled) as twin:
            assert members(twin) == members(doubled)


class Scale:
    factor = 1

    def __call__(self, x, y):
        return x * self.factor, y


def test_a_view_follows_changes_to_its_function_and_its_source(any_workers):
    source, scale = Numbers(8), Scale()
    with ks.StreamSequence(source, **any_workers) as data:
        view = data.with_options(transform=scale).ordered()
        assert stacked(view).sum() == 28
        scale.factor, source.labels = 2, np.ones(8, int)
        assert (stacked(view).sum(), stacked(view, 1).sum()) == (56, 8)


def test_a_view_may_skip_or_have_other_workers_or_a_cache(photos):
    (open("photos/a/0.jpg", "w")).close()
    data = photos["folder"](image_size=8, workers=0)
    with data.with_options(on_error="skip", workers=1, cache="kept") as view:
        with pytest.warns(ks.KerasStreamWarning, match="Skipped 1"):
            assert len(stacked(view)) == 11
        assert (view.num_workers, len(ks.caches.list_caches("kept"))) == (1, 1)
    with pytest.raises(ValueError, match="empty"):
        list(data)


def test_audio_options_of_a_view(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.sin(np.arange(800.0)) / 2, 8000)
    changes = {"sampling_rate": 4000, "output_sequence_length": 500, "channel_axis": False}
    view = ks.AudioListSequence([tmp_path / "a.wav"], workers=0).with_options(**changes)
    assert as_bytes(view) == as_bytes(ks.AudioListSequence([tmp_path / "a.wav"], **changes))
    assert view[0][0].shape == (1, 500)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image_size": 8}, "no argument `image_size`"),
        ({"label_mode": "int"}, "Pass that to the constructor"),
        ({"transform": ks.augment.RandomFlip()}, "pass it as `augment`"),
        ({"batch_size": 0}, "`batch_size` must be"),
    ],
)
def test_options_that_a_view_refuses(options, message):
    with pytest.raises(ks.KerasStreamError, match=message):
        numbers().with_options(**options)


def test_augment_in_a_validation_view_is_pointed_out():
    with pytest.warns(ks.KerasStreamWarning, match="no effect"):
        numbers().ordered().with_options(augment=lambda x, y, rng: (x, y))


def test_subsets_count_in_the_order_of_their_view():
    odd = numbers().subset(np.arange(60) % 2 == 1)
    assert members(odd.subset([4, 0, -1])) == [9, 1, 59]
    assert members(odd.subset(slice(2, 4))) == [5, 7]
    assert odd.subset(pd.Series([2, 1], index=[7, 8])).labels.tolist() == [1, 0]
    assert sorted(stacked(odd)) == list(range(1, 60, 2))


@pytest.mark.parametrize(
    ("selection", "message"),
    [([], "no samples"), ([60], "60 samples"), ([0, 1, 1], "more than once"), ([True], "each of")],
)
def test_selections_that_are_refused(selection, message):
    with pytest.raises(ValueError, match=message):
        numbers().subset(selection)


def test_a_sample_is_exact_and_stratified():
    for count in range(1, 62):
        labels = numbers().sample(count).labels
        assert len(labels) == min(count, 60)
        assert abs(labels.sum() - len(labels) / 3) < 1
    assert members(numbers().sample(9)) == members(numbers().sample(9, 0))
    assert members(numbers().sample(9)) != members(numbers().sample(9, 1))


@pytest.mark.parametrize("count", [2, 5, 7])
@pytest.mark.parametrize("groups", [None, np.arange(61) // 3, lambda key: int(key) ** 2 % 17])
def test_folds_validate_each_sample_once(count, groups):
    pairs = numbers(61).folds(count, groups=groups)
    assert sorted(n for _, validation in pairs for n in members(validation)) == list(range(61))
    for train, validation in pairs:
        assert sorted(members(train) + members(validation)) == list(range(61))
        assert (train.training, validation.training) == (True, False)
        if groups is None:
            assert abs(validation.num_samples - 61 / count) < 1
            assert abs(validation.labels.sum() - 20 / count) < 1
        else:
            of = groups if callable(groups) else groups.__getitem__
            assert not set(map(of, members(train))) & set(map(of, members(validation)))
            assert abs(validation.num_samples - 61 / count) < 8


def test_stratifying_by_values():
    sites = ["north"] * 50 + ["south"] * 10
    for _, validation in [
        *numbers().folds(5, stratify=sites),
        numbers().split(0.2, stratify=sites),
    ]:
        assert Counter(sites[n] for n in members(validation)) == {"north": 10, "south": 2}
    with pytest.raises(ValueError, match="occur only once"):
        numbers().split(0.2, stratify=np.linspace(0, 1, 60))


def test_a_split_that_keeps_the_end():
    train, validation = numbers().split(0.25, shuffle=False, gap=5)
    assert (members(train), members(validation)) == (list(range(40)), list(range(45, 60)))
    for wrong in ({"gap": 1}, {"shuffle": False, "gap": 45}, {"shuffle": False, "groups": str}):
        with pytest.raises(ValueError, match=r"gap|groups"):
            numbers().split(0.25, **wrong)


@pytest.mark.parametrize("holder", ["file", "frame", "records", "concat"])
def test_groups_may_name_a_column(tmp_path, holder):
    files = sorted(map(str, image_folder(tmp_path, {"a": 12}).glob("*/*")))
    table = pd.DataFrame(
        {"file": files, "y": [0, 1] * 6, "patient": [f"p{n // 3}" for n in range(12)]}
    )
    table.to_csv(tmp_path / "t.csv")
    data = ks.ImageListSequence.from_table(
        table if holder == "frame" else tmp_path / "t.csv", "file", "y", workers=0
    )
    if holder == "records":
        ks.write_tfrecords(table.to_dict("records"), tmp_path / "shards")
        data = ks.TFRecordSequence(tmp_path / "shards", "file", "y", workers=0)
    data = (
        ks.concat(data.subset(range(5)), data.subset(range(5, 12))) if holder == "concat" else data
    )
    found = [
        it.file_paths if holder != "records" else members(it)
        for _, it in data.folds(4, groups="patient")
    ]
    assert sorted(found) == [files[n : n + 3] for n in range(0, 12, 3)]
    with pytest.raises(ValueError, match="'patient'"):
        data.split(0.5, stratify="patients")


def test_views_resume_and_are_shared_out_to_hosts():
    def view(**options):
        train, _ = numbers(seed=0, **options).sample(50).folds(3)[1]
        return train.with_options(augment=lambda x, y, rng: (x + rng.random(), y), batch_size=4)

    first, second = view(), view()
    batches = iter(first)
    next(batches)
    second.set_state(first.get_state())
    assert as_bytes(second) == as_bytes(batches)
    shares = [members(view(num_shards=2, shard_index=n)) for n in range(2)]
    assert sorted(shares[0] + shares[1]) == members(view())


def test_a_subclass_may_have_a_training_attribute_of_its_own():
    class Own(ks.StreamSequence):
        def __init__(self):
            super().__init__(Numbers())
            self.training = "mine"

    assert Own().ordered().training == "mine"


def test_a_zip_of_a_view_with_itself():
    _, validation = ks.ZipSequence(numbers(), numbers()).split(0.5)
    _, own = numbers().split(0.5)
    (((left, _), (right, _)),) = ks.ZipSequence(own, own, shuffle=False)[0]
    assert left.tolist() == right.tolist()
    seq = numbers()
    for fixed in (
        ks.ZipSequence(own, own),
        ks.ZipSequence(seq, seq).split(0.5)[1],
        ks.ZipSequence(own, own.ordered(seed=0)),
        validation.ordered(seed=0),
    ):
        pairs = np.concatenate([np.stack([a[0], b[0]], 1) for ((a, b),) in fixed])
        assert sorted(pairs[:, 0]) == sorted(pairs[:, 1]) == members(own)
        assert (pairs[:, 0] == pairs[:, 1]).mean() < 0.3
        assert as_bytes(fixed) == as_bytes(fixed)
    assert [it.num_samples for it in ks.ZipSequence(numbers(), numbers(30)).folds(3)[0]] == [40, 20]


@pytest.mark.parametrize("repeats", [1, 3])
def test_amounts_are_not_split_by_their_size(repeats):
    prices = np.arange(600) // repeats * 1000
    seq = ks.ArraySequence(np.zeros((600, 1)), prices, workers=0)
    for seed in range(3):
        train, validation = seq.split(0.2, seed=seed)
        assert validation.labels.mean() == pytest.approx(train.labels.mean(), rel=0.2)
