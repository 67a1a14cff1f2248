"""`concat` and `mix`."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

import keras_stream as ks
from keras_stream.loader.parent.loader import loader_of
from tests.support.helpers import as_bytes, image_folder, photo, save_image, stacked


def rows(start, stop, **options):
    x = np.arange(start, stop)
    return ks.ArraySequence(x, x % 2, **{"batch_size": 7, "workers": 0, "seed": 0, **options})


@pytest.fixture
def coloured(tmp_path):
    """Each image's value is the first letter of its class."""

    def make(name, classes, **options):
        for label in classes:
            for n in range(3):
                save_image(
                    tmp_path / name / label / f"{n}.png", np.full((4, 4, 3), ord(label[0]), "u1")
                )
        return ks.ImageFolderSequence(tmp_path / name, **{"image_size": 4, "workers": 0, **options})

    return make


def test_every_sample_once_with_each_sides_functions(any_workers):
    negated = rows(1, 30, transform=lambda x, y: (-x, y)).subset(range(20))
    with ks.concat(rows(100, 140), negated, **any_workers) as both:
        expected = [*range(100, 140), *range(-1, -21, -1)]
        assert stacked(both.ordered()).tolist() == expected
        assert both.labels.tolist() == [n % 2 for n in expected]
        first = as_bytes(both)
        assert sorted(stacked(both)) == sorted(expected)
        assert first == as_bytes(ks.concat([rows(100, 140), negated]))


@pytest.mark.parametrize("mode", ["int", "categorical"])
@pytest.mark.parametrize("options", [{}, {"cache": True}, {"augment": ks.augment.RandomFlip()}])
def test_classes_are_matched_by_name(coloured, mode, options):
    options = {"label_mode": mode, **options}
    inner = ks.concat(
        coloured("x", ["cat", "fox"], **options), coloured("y", ["dog", "fox"], **options)
    )
    both = ks.concat(inner, coloured("z", ["ant"], **options))
    assert both.class_names == ["ant", "cat", "dog", "fox"]
    letters = np.array(list(b"acdf"))
    for x, y in [*both, *both]:
        np.testing.assert_array_equal(x[:, 0, 0, 0], letters[y if mode == "int" else y.argmax(1)])
    np.testing.assert_array_equal(stacked(both.ordered())[:, 0, 0, 0], letters[both.labels])
    assert both.class_weights()[3] == 15 / 4 / 6


def test_files_with_records(coloured, tmp_path):
    files = coloured("x", ["cat", "fox"])
    ks.pack(coloured("y", ["fox"]), tmp_path / "shards", workers=0)
    both = ks.concat(files, ks.TFRecordSequence(tmp_path / "shards", "x", "y"), workers=0)
    assert Counter(stacked(both, 1).tolist()) == Counter(both.labels.tolist()) == {0: 3, 1: 6}


def test_the_sides_caches_serve_the_result(coloured):
    sides = [coloured(name, ["cat", name], cache=True) for name in "xy"]
    expected, hits = [stacked(side.ordered()) for side in sides], []
    both = ks.concat(*sides).ordered()
    loader_of(both).observers.append(lambda delivery: hits.append(delivery.cache_hits))
    np.testing.assert_array_equal(stacked(both), np.concatenate(expected))
    assert sum(hits) == 12


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"image_size": 8}, r"x as uint8 \(8, 8, 3\)"),
        ({"color_mode": "grayscale"}, r"\(4, 4, 1\)"),
        ({"dtype": "float32"}, "x as float32"),
        ({"label_mode": "categorical"}, "y as float32"),
        ({"label_mode": "binary"}, "same `class_names`"),
        ({"labels": None}, "matched by name"),
        ({"data_format": "channels_first"}, "differ in `data_format`"),
        ({"batch_size": 3}, "Pass `batch_size=` to concat"),
        ({"transform": lambda x, y: (x, 1 - y)}, "changes its labels"),
        ({"batch_transform": lambda x, y: (x, y)}, "differ in `batch_transform`"),
    ],
)
def test_other_differences_fail_in_the_constructor(coloured, other, message):
    with pytest.raises(ks.KerasStreamError, match=message):
        ks.concat(coloured("x", ["cat", "dog"]), coloured("y", ["cat", "fox"], **other))


def test_a_bad_sample_is_skipped_and_listed_by_views(coloured, tmp_path):
    both = ks.concat(coloured("x", ["cat"]), coloured("y", ["cat"]), on_error="skip")
    (tmp_path / "y/cat/1.png").write_bytes(b"")
    with pytest.warns(ks.KerasStreamWarning, match="Skipped 1"):
        assert len(stacked(both)) == 5
    assert [skip.key for skip in both.subset([4]).skipped] == [both.file_paths[4]]
    assert not both.subset([0, 1, 3]).skipped


def test_masks_get_their_weights_after_the_results_augment(tmp_path):
    save_image(tmp_path / "images/a.png", photo())
    save_image(tmp_path / "masks/a.png", photo()[..., 0] // 128)
    side = ks.SegmentationSequence(tmp_path / "images", tmp_path / "masks", class_weight=[1, 5])
    _, masks, weights = ks.concat(side, side, augment=ks.augment.RandomCrop(9), workers=0)[0]
    np.testing.assert_array_equal(weights, 1 + 4 * masks[..., 0])


def test_varying_lengths_are_padded_and_bucketed(tmp_path):
    for n in range(1, 9):
        np.save(tmp_path / f"{'ab'[n % 2]}{n}.npy", np.ones(n, np.float32))
    sides = [ks.ArrayFilesSequence(tmp_path / f"{name}*", workers=0, batch_size=4) for name in "ab"]
    assert sorted(x.shape[1] for (x,) in ks.concat(*sides, buckets=[4, 8])) == [4, 8]


def test_mix_has_exact_quotas_and_cycles_without_repeats(any_workers):
    with ks.mix([rows(0, 10), rows(100, 200)], [0.3, 0.7], 50, **any_workers) as mixed:
        passes = [stacked(mixed) for _ in range(20)]
        assert (mixed.num_samples, len(mixed)) == (50, 8)
        assert {int((values < 100).sum()) for values in passes} == {15}
        for count in range(1, 21):
            seen = np.bincount(np.concatenate(passes[:count]), minlength=200)
            assert np.ptp(seen[:10]) <= 1 and np.ptp(seen[100:]) <= 1
        assert stacked(mixed.ordered()).tolist() == [*range(10), *range(100, 200)]


def test_mixes_compose():
    def sides(view):
        return np.bincount(stacked(view) // 100).tolist()

    mixed = ks.mix([rows(0, 10), rows(0, 190).subset(range(100, 190))], [1, 1])
    train, validation = mixed.split(0.2, stratify=[0] * 10 + [1] * 90)
    assert (sides(train), sides(validation)) == ([40, 40], [2, 18])
    assert not set(stacked(train)) & set(stacked(validation))
    assert sides(ks.concat(mixed, rows(200, 207))) == [50, 50, 7]
    assert sides(ks.mix([mixed, rows(200, 207)], [4, 1], 50)) == [20, 20, 10]
    hosts = [mixed.with_options(num_shards=2, shard_index=n) for n in range(2)]
    assert sides(hosts[0]) == sides(hosts[1]) == [25, 25]
    assert not set(stacked(hosts[0])) & set(stacked(hosts[1]))
    ((pair, _),) = ks.ZipSequence(ks.concat(rows(0, 3), rows(5, 9)), rows(0, 7))[0]
    assert sorted(pair[0]) == [0, 1, 2, 5, 6, 7, 8]


def test_a_balanced_side_stays_balanced(tmp_path):
    side = ks.ImageFolderSequence(image_folder(tmp_path, {"a": 9, "b": 1}), balance=True, workers=0)
    assert np.bincount(stacked(ks.concat(side, side.ordered()), 1)).tolist() == [14, 6]


def test_a_mix_resumes_but_not_with_other_weights():
    first, second, other = (ks.mix([rows(0, 9), rows(9, 40)], [1, n]) for n in (2, 2, 3))
    batches = iter(first)
    next(batches)
    second.set_state(first.get_state())
    assert as_bytes(second) == as_bytes(batches)
    with pytest.raises(ValueError, match="Cannot resume"):
        other.set_state(first.get_state())


def test_validation_views_make_a_validation_view():
    both = ks.concat(rows(0, 5).ordered(), rows(5, 9).ordered())
    assert (both.training, stacked(both).tolist()) == (False, list(range(9)))


@pytest.mark.parametrize("weights", [[1], [0, 0], [1, -1], [1, np.nan], 0.5, ["a", "b"]])
def test_wrong_weights(weights):
    with pytest.raises(ValueError, match="`weights` needs"):
        ks.mix([rows(0, 5), rows(5, 9)], weights)


def test_a_sample_that_comes_through_two_sides_never_leaks(coloured):
    array, folder = rows(0, 30), coloured("x", ["cat", "dog"])
    cats = ks.ImageListSequence(folder.file_paths[:3], ["cat"] * 3, image_size=4)
    for both in (
        ks.concat(array, array.with_options(transform=lambda x, y: (x, y)), rows(0, 9)),
        ks.concat(folder, cats),
        ks.concat(ks.concat(cats, cats), folder, coloured("y", ["cat"])),
    ):
        for halves in both.folds(3):
            train, validation = (set(half.file_paths or stacked(half)) for half in halves)
            assert not train & validation


def test_classes_that_differ_only_in_letter_case_need_one_side_to_have_both():
    def side(*names):
        return ks.TableSequence(
            pd.DataFrame({"x": range(len(names)), "y": names}), "x", "y", class_names=names
        )

    with pytest.raises(ValueError, match="only in letter case: 'Cat', 'cat'"):
        ks.concat(side("Cat", "dog"), side("cat", "dog"))
    assert ks.concat(side("A", "a"), side("a", "b")).class_names == ["A", "a", "b"]


def test_weights_and_samples_of_a_mix():
    even, odd = (rows(0, 40).subset(range(n, 40, 2)) for n in (0, 1))
    mixed = ks.mix([even, odd], [9, 1], num_samples=1000)
    assert mixed.class_weights() == pytest.approx({0: 5 / 9, 1: 5})
    assert mixed.sample(10).num_samples == 10
    augmented = ks.concat(even.ordered(), augment=lambda x, y, rng: (-x, y))
    assert stacked(augmented).min() == -38


@pytest.mark.parametrize("options", [{}, {"cache": True}])
def test_jpeg_records_of_several_sides_keep_their_classes(tmp_path, options):
    sides = []
    for name, classes in {"x": ["cat", "fox"], "y": ["ant", "dog", "fox"]}.items():
        for label in classes:
            for n in range(3):
                pixels = np.full((16, 16, 3), 8 * (ord(label[0]) - 96), "u1")
                save_image(tmp_path / name / label / f"{n}.jpg", pixels)
        shards = ks.pack(tmp_path / name, tmp_path / f"{name}_packed", workers=0)
        sides.append(ks.TFRecordSequence(shards, "image", "label", image_size=8, **options))
    both = ks.concat(*sides, workers=0)
    for x, y in [*both, *both]:
        np.testing.assert_allclose(x[:, 0, 0, 0], np.array([8, 24, 32, 48])[y], atol=1)


def test_a_split_of_joined_tables_goes_by_a_column_of_each():
    frames = [pd.DataFrame({"n": np.arange(12) + at, "shop": np.arange(12) % 4}) for at in (0, 12)]
    both = ks.concat([ks.TableSequence(frame, "n", workers=0) for frame in frames])
    train, validation = (set(stacked(half) % 4) for half in both.split(0.25, groups="shop"))
    assert (len(train), len(validation), len(train | validation)) == (3, 1, 4)


class OwnImages:
    class_names = ("cat", "fox")

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return np.zeros((4, 4, 3), "u1"), index % 2


def test_files_with_a_source_whose_classes_are_python_integers(coloured):
    both = ks.concat(coloured("x", ["cat", "fox"]), ks.StreamSequence(OwnImages()), workers=0)
    labels = stacked(both.ordered(), 1)
    assert (labels.tolist(), labels.dtype) == ([0, 0, 0, 1, 1, 1, 0, 1, 0, 1], np.int32)
