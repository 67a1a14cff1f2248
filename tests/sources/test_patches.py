"""Views of patches, against NumPy's own slices of whole scenes."""

import json
import pickle

import keras
import numpy as np
import pytest
import tifffile

import keras_stream as ks
from keras_stream.loader.parent.views import for_scores
from keras_stream.scene import ArrayRaster
from keras_stream.sources.patches import foreground
from tests.support.helpers import as_bytes, save_image, stacked
from tests.support.scans import noise, save_scan

SIZES = [(20, 31), (16, 16), (33, 18), (24, 24)]
WITH_SMALL = [*SIZES[:3], (5, 11)]


def numbered(number, size):
    """An image whose pixels say which scene, row and column they are in, counted from 1."""
    rows, columns = np.indices(size) + 1
    return np.stack([np.full(size, number + 1), rows, columns], -1).astype(np.uint8)


def classes_of(x):
    return (x[..., 1:2] // 3 + x[..., 2:] // 5) % 3


def pairs(folder, sizes=SIZES, first=0, **options):
    for number, size in enumerate(sizes, first):
        image = numbered(number, size)
        save_image(folder / f"images/{number}.png", image)
        save_image(folder / f"masks/{number}.png", classes_of(image)[..., 0])
    options = {"workers": 0, "seed": 1, "verbose": False, **options}
    return ks.SegmentationSequence(folder / "images", folder / "masks", **options)


def scenes_in(patches):
    return set(stacked(patches)[:, 0, 0, 0].tolist())


def counted_pixels(patches):
    """The scene, row and column of each pixel with a weight, in rising order."""
    batches = list(patches)
    return sorted(map(tuple, stacked(batches)[stacked(batches, 2) > 0].tolist()))


def all_pixels(sizes):
    scenes = (numbered(number, size).reshape(-1, 3) for number, size in enumerate(sizes))
    return sorted(map(tuple, np.concatenate(list(scenes)).tolist()))


def pointwise(axes, channels, outputs, loss, metrics):
    """A model for which a pixel's neighbours do not matter, so that patches change nothing."""
    keras.utils.set_random_seed(0)
    layers = [keras.Input((*[None] * axes, channels)), keras.layers.Rescaling(0.1)]
    model = keras.Sequential([*layers, keras.layers.Dense(outputs)])
    model.compile(keras.optimizers.SGD(0.0), loss, metrics=metrics)
    return model


def segmenter(axes=2, channels=3):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return pointwise(axes, channels, 3, loss, ["sparse_categorical_accuracy"])


def outputs_of(model, x):
    kernel, bias = model.get_weights()
    return 0.1 * x.reshape(-1, len(kernel)) @ kernel + bias


def whole_scores(model, x, y):
    logits, y = outputs_of(model, x), y.reshape(-1)
    losses = np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(y)), y]
    return pytest.approx([losses.mean(), (logits.argmax(-1) == y).mean()], rel=1e-4)


def test_patches_are_windows_of_the_stored_scenes(tmp_path):
    patches = pairs(tmp_path).patches((8, 6), per_sample=40)
    batches = list(patches)
    x, y = stacked(batches), stacked(batches, 1)
    assert (patches.num_samples, len(batches[0]), y.dtype) == (160, 2, np.uint8)
    for patch in x:
        scene, top, left = patch[0, 0] - 1
        assert np.array_equal(patch, numbered(scene, SIZES[scene])[top : top + 8, left : left + 6])
    assert np.array_equal(y, classes_of(x))
    assert np.bincount(x[:, 0, 0, 0]).tolist() == [0, 40, 40, 40, 40]
    assert len(set(x[:12, 0, 0, 0])) > 2
    assert not np.array_equal(np.sort(x, None), np.sort(stacked(patches), None))


def test_every_place_is_drawn():
    scenes = ks.ArraySequence(numbered(0, (6, 7))[None], workers=0)
    corners = stacked(scenes.patches(4, per_sample=200))[:, 0, 0, 1:]
    assert np.array_equal(np.unique(corners, axis=0), np.argwhere(np.ones((3, 4))) + 1)


def test_a_patch_depends_only_on_seed_pass_and_index(tmp_path):
    def passes(**options):
        with pairs(tmp_path, WITH_SMALL, **options).patches(8, 6, 0.5) as patches:
            return [list(patches) for _ in range(2)]

    expected = passes(batch_size=5)
    on_workers = passes(batch_size=5, workers=2, cache=True)
    one_by_one = passes(batch_size=7, transform=lambda x, y: (x, y))
    for own, parallel, single in zip(expected, on_workers, one_by_one, strict=True):
        assert as_bytes(parallel) == as_bytes(own)
        assert all(np.array_equal(stacked(single, at), stacked(own, at)) for at in range(3))


def test_resuming_and_pickling(tmp_path):
    patches = pairs(tmp_path, batch_size=5).patches(8)
    list(patches)
    batches = iter(patches)
    next(batches)
    state = json.loads(json.dumps(patches.get_state()))
    other = pickle.loads(pickle.dumps(pairs(tmp_path, batch_size=5).patches(8)))
    other.set_state(state)
    assert as_bytes(other) == as_bytes(batches)
    with pytest.raises(ValueError, match="data has changed"):
        pairs(tmp_path, batch_size=5).patches(9).set_state(state)


def test_hosts_share_the_patches_and_the_tiles(tmp_path):
    hosts = [pairs(tmp_path, num_shards=2, shard_index=n).patches(8) for n in range(2)]
    shared = [patch.tobytes() for host in hosts for patch in stacked(host)]
    assert sorted(shared) == sorted(map(np.ndarray.tobytes, stacked(pairs(tmp_path).patches(8))))
    tiles = [batch for host in hosts for batch in host.ordered()]
    assert counted_pixels(tiles) == all_pixels(SIZES)


@pytest.mark.parametrize("size", [8, (7, 40), 64])
def test_an_ordered_view_counts_each_pixel_once(tmp_path, size):
    scenes = pairs(tmp_path, WITH_SMALL)
    patches = scenes.patches(size)
    for grid in (patches.ordered(), patches.ordered(seed=3), scenes.ordered().patches(size)):
        assert counted_pixels(grid) == all_pixels(WITH_SMALL)
        assert np.array_equal(stacked(grid, 1)[..., 0] >= 0, stacked(grid, 2) == 1)


def test_a_small_scene_is_padded(tmp_path):
    ((x, y, weights),) = pairs(tmp_path, [(5, 8)], pad_value={"x": 9}).patches(8, per_sample=2)
    assert np.array_equal(x[0, :5], numbered(0, (5, 8))) and (x[:, 5:] == 9).all()
    assert (y[:, 5:] == -1).all() and (weights[:, 5:] == 0).all() and (weights[:, :5] == 1).all()


def test_weights_follow_a_function_and_join_those_of_classes(tmp_path):
    options = {"class_weight": [1, 2, 3], "augment": lambda x, y, rng: (x[::-1], y[::-1])}
    ((x, _, weights),) = pairs(tmp_path, [(5, 8)], **options).patches(8, per_sample=2)
    assert np.array_equal(weights, (classes_of(x)[..., 0] + 1) * (x[..., 0] > 0))


@pytest.mark.parametrize(
    "recode", [lambda y: y > 0, lambda y: (y == 2).astype(y.dtype), lambda y: np.eye(3)[y[..., 0]]]
)
def test_a_function_of_the_classes_makes_no_pixel_count_again(tmp_path, recode):
    grid = pairs(tmp_path, WITH_SMALL, transform=lambda x, y: (x, recode(y))).patches(8).ordered()
    assert counted_pixels(grid) == all_pixels(WITH_SMALL)
    x, y, weights = (stacked(grid, part) for part in range(3))
    assert np.array_equal(y[weights > 0], recode(classes_of(x))[weights > 0])


def test_a_function_that_moves_and_loses_the_padding_is_refused(tmp_path):
    scenes = pairs(tmp_path, [(5, 8)], transform=lambda x, y: (x[::-1], np.maximum(y[::-1], 0)))
    with pytest.raises(ValueError, match="that do not count"):
        list(scenes.patches(8))


@pytest.mark.backends
def test_fit_scores_as_on_whole_scenes(tmp_path):
    model, pixels = segmenter(), np.array(all_pixels(WITH_SMALL))
    expected = whole_scores(model, pixels, classes_of(pixels))
    patches = pairs(tmp_path, WITH_SMALL, batch_size=16).patches(8, 4, foreground=0.33)
    logs = model.fit(patches, validation_data=patches, verbose=0).history
    assert [*logs["val_loss"], *logs["val_sparse_categorical_accuracy"]] == expected


def test_padding_counts_in_no_training_loss(tmp_path):
    model, pixels = segmenter(), np.array(all_pixels([(5, 7)]))
    patches = pairs(tmp_path, [(5, 7)]).patches(8, 2)
    logs = model.fit(patches, class_weight=dict.fromkeys(range(3), 2), verbose=0).history
    scores = [logs["loss"][0] / 2, *logs["sparse_categorical_accuracy"]]
    assert scores == whole_scores(model, pixels, classes_of(pixels))


@pytest.mark.parametrize("mask_shape", [(), (1,)])
def test_volumes_score_as_a_whole(mask_shape):
    rng, model = np.random.default_rng(0), segmenter(3, 2)
    x, y = rng.normal(0, 9, (2, 9, 3, 7, 2)), rng.integers(0, 3, (2, 9, 3, 7, *mask_shape))
    patches = ks.ArraySequence(x, y, workers=0).patches(4)
    assert model.evaluate(patches, verbose=0) == whole_scores(model, x, y)


def test_scans_train_and_score_as_a_whole(tmp_path):
    for number, shape in enumerate([(9, 6, 5), (3, 8, 7), (6, 6, 9), (5, 3, 4)]):
        save_scan(tmp_path / f"x/{number}.nii.gz", voxels := noise(shape, number, top=30))
        save_scan(tmp_path / f"y/{number}.nii.gz", (voxels // 10).astype(np.uint8))
    options = {"spacing": (1.5, 1.5, 0.5), "cache": True, "workers": 0, "verbose": False}
    scans = ks.VolumeSequence(tmp_path / "x", tmp_path / "y", **options)
    train, validation = scans.with_options(augment=ks.augment.RandomFlip()).split(0.5)
    model, patches = segmenter(3, 1), train.patches(4, per_sample=16, foreground=0.33)
    logs = model.fit(patches, validation_data=validation.patches(4), verbose=0).history
    whole = list(validation.with_options(batch_size=1))
    x, y = (np.concatenate([batch[part].ravel() for batch in whole]) for part in range(2))
    scores = [*logs["val_loss"], *logs["val_sparse_categorical_accuracy"]]
    assert scores == whole_scores(model, x, y)


def test_a_declared_mask_of_a_volume_stays_one():
    x = np.random.default_rng(0).integers(0, 9, (1, 5, 6, 7, 1)).astype(np.float32)
    options = {"roles": {"y": "mask"}, "augment": ks.augment.RandomFlip(), "workers": 0}
    ((x, y, weights),) = ks.ArraySequence(x, x, **options).patches(6)
    assert np.array_equal(np.where(weights[..., None], x, -1), y) and (y < 0).any()


@pytest.mark.parametrize("made_of_x", [False, True])
def test_target_images_score_as_a_whole(made_of_x):
    x, model = np.random.default_rng(0).random((2, 11, 5, 3)), pointwise(2, 3, 3, "mse", ["mae"])
    if made_of_x:
        scenes = ks.ArraySequence(x, workers=0, transform=lambda x, y: (x, 2 * x))
    else:
        scenes = ks.ArraySequence(x, 2 * x, workers=0)
    errors = outputs_of(model, x) - 2 * x.reshape(-1, 3)
    expected = pytest.approx([np.square(errors).mean(), np.abs(errors).mean()], rel=1e-4)
    assert model.evaluate(scenes.patches((4, 8)), verbose=0) == expected


@pytest.mark.parametrize("change", [np.flipud, lambda values: values[::2]])
def test_a_target_image_must_not_leave_its_weights_behind(change):
    x = np.random.default_rng(0).random((1, 5, 8, 3))
    scenes = ks.ArraySequence(x, x, workers=0, transform=lambda x, y: (change(x), change(y)))
    with pytest.raises(ValueError, match="without the weights"):
        list(scenes.patches(8))


def test_our_steps_take_the_weights_of_a_target_image_along():
    x = 1 + np.random.default_rng(0).random((1, 5, 6, 3))
    steps = [ks.augment.RandomFlip(), ks.augment.RandomRotate90()]
    ((x, y, weights),) = ks.ArraySequence(x, x, workers=0, augment=steps).patches(8)
    assert np.array_equal(x, y) and np.array_equal(weights == 1, x[..., 0] > 0)


def test_channels_first(tmp_path):
    first = pairs(tmp_path, WITH_SMALL, data_format="channels_first").patches(8).ordered()
    (x, y, weights), expected = first[1], pairs(tmp_path, WITH_SMALL).patches(8).ordered()[1]
    assert as_bytes([(np.moveaxis(x, 1, -1), np.moveaxis(y, 1, -1), weights)]) == as_bytes(
        [expected]
    )


def test_tiles_have_the_size_that_augment_crops_to(tmp_path):
    patches = pairs(tmp_path, augment=ks.augment.RandomCrop(8)).patches(12)
    assert patches[0][0].shape[1:] == patches.ordered()[0][0].shape[1:] == (8, 8, 3)
    later = pairs(tmp_path).patches(12).with_options(augment=ks.augment.RandomCrop(8))
    by_layer = pairs(tmp_path, batch_augment=keras.layers.RandomCrop(8, 8)).patches(12)
    assert by_layer.ordered()[0][0].shape[1:] == (8, 8, 3)
    for view in (patches, later, by_layer):
        scored = for_scores(view._ks_loader)
        assert counted_pixels(batch.values for batch in scored) == all_pixels(SIZES)


def rare_classes(folder, **options):
    """A scene with one pixel of class 1, four of class 2 and many that are ignored."""
    mask = np.zeros((100, 120), np.uint8)
    mask[30, 40], mask[70:72, 80:82], mask[:10] = 1, 2, 255
    save_image(folder / "images/0.png", numbered(0, mask.shape))
    save_image(folder / "masks/0.png", mask)
    return pairs(folder, [], ignore_index=255, **options)


def test_foreground_centres_a_share_on_each_class(tmp_path):
    centres = stacked(rare_classes(tmp_path).patches(5, 900, foreground=1 / 3), 1)[:, 2, 2, 0]
    assert np.bincount(centres)[1:3] == pytest.approx([150, 150], abs=40)
    centres = stacked(rare_classes(tmp_path).patches(5, 100, foreground=1), 1)[:, 2, 2, 0]
    assert set(centres) == {1, 2}


def test_positions_are_found_once_for_each_version_of_a_mask(tmp_path, monkeypatch):
    find, calls = foreground.find_positions, []
    monkeypatch.setattr(foreground, "find_positions", lambda *a: calls.append(a) or find(*a))
    rare_classes(tmp_path)
    for _ in range(2):
        list(pairs(tmp_path, []).patches(5, foreground=1))
    assert len(calls) == 1
    save_image(tmp_path / "masks/0.png", np.eye(100, 120, dtype=np.uint8) * 7)
    assert (stacked(pairs(tmp_path, []).patches(5, foreground=1), 1).max(axis=(1, 2)) == 7).all()


def test_positions_are_a_bounded_fair_sample_whatever_the_slabs(monkeypatch):
    mask = np.ones((30, 40, 50, 1), np.int16)
    mask[3, 4, 5], mask[9] = 4, -1
    found = foreground.find_positions(ArrayRaster(mask), 3, -1)
    assert found["starts"].tolist() == [0, 10_000, 10_001]
    assert mask.ravel()[found["places"]].tolist() == [1] * 10_000 + [4]
    assert found["places"].mean() == pytest.approx(np.flatnonzero(mask > 0).mean(), rel=0.02)
    monkeypatch.setattr(foreground, "_SLAB_PIXELS", 700)
    in_slabs = foreground.find_positions(ArrayRaster(mask), 3, -1)
    assert np.array_equal(in_slabs["places"], found["places"])


def test_a_scene_without_classes_gets_patches_anywhere():
    scenes = ks.ArraySequence(numbered(0, (20, 20))[None], np.zeros((1, 20, 20), int), workers=0)
    assert len(np.unique(stacked(scenes.patches(4, foreground=1)), axis=0)) > 8


@pytest.mark.parametrize("kind", ["NaN", "void", "nodata"])
def test_a_patch_without_data_is_drawn_again(tmp_path, kind):
    x, y = np.ones((1, 40, 40, 1), np.float32), np.zeros((1, 40, 40), int)
    if kind == "nodata":
        x[0, :25] = -99
        tifffile.imwrite(tmp_path / "a.tif", x[0, ..., 0], extratags=[(42113, "s", 0, "-99")])
        scenes = ks.ImageListSequence([tmp_path / "a.tif"], color_mode="grayscale", workers=0)
    else:
        x[0, :25], y[0, :25] = (np.nan, 0) if kind == "NaN" else (0, -1)
        scenes = ks.ArraySequence(x, y, workers=0)
    assert (stacked(scenes.patches(4, 50)) == 1).any(axis=(1, 2, 3)).all()


def test_a_split_keeps_each_scene_on_one_side(tmp_path):
    patches = pairs(tmp_path).patches(8)
    for view in (patches, patches.ordered()):
        splits = [view.split(0.5), view.split(0.3, shuffle=False), *view.folds(2)]
        for train, validation in (*splits, view.split(0.5, groups=lambda key: key)):
            assert scenes_in(train) == {1, 2, 3, 4} - scenes_in(validation) != set()
            assert counted_pixels([*train.ordered(), *validation]) == all_pixels(SIZES)
    single = pairs(tmp_path).subset([0]).patches(8)
    for options in ({}, {"shuffle": False}, {"groups": range(16)}):
        with pytest.raises(ValueError, match="of one scene"):
            single.split(0.5, **options)


def test_fit_refuses_a_scene_on_both_sides(tmp_path):
    scenes, arrays = (
        pairs(tmp_path),
        ks.ArraySequence(np.ones((4, 8, 8, 3)), np.ones((4, 8, 8), int)),
    )
    for first, second in ((scenes, pairs(tmp_path)), (arrays, arrays)):
        train, validation = first.subset([0, 1]).patches(8), second.subset([1, 2]).patches(4)
        with pytest.raises(ValueError, match="1 of the 2 validation samples"):
            segmenter().fit(train, validation_data=validation, verbose=0)


def test_patches_have_the_labels_of_their_scenes(tmp_path):
    for number, size in enumerate(WITH_SMALL):
        save_image(tmp_path / f"{'ab'[number > 0]}/{number}.png", numbered(number, size))
    patches = ks.ImageFolderSequence(tmp_path, workers=0, verbose=False).patches(8, 5)
    for view in (patches, patches.ordered(), patches.with_options(balance=True)):
        batches = list(view)
        assert np.array_equal(stacked(batches, 1), stacked(batches)[:, 0, 0, 0] > 1)
        assert len(batches[0]) == 2
    assert np.array_equal(patches.ordered().labels, stacked(patches.ordered(), 1))
    assert patches.class_names == ["a", "b"]
    assert patches.class_weights() == pytest.approx({0: 2, 1: 2 / 3})


def test_predictions_are_named_by_scene_and_place(tmp_path):
    save_image(tmp_path / "a.png", scene := numbered(0, (8, 13)))
    patches = ks.ImageListSequence([tmp_path / "a.png"], workers=0).patches(8)
    result = ks.predict(model := segmenter(), patches, verbose=0)
    assert list(result.keys) == [f"{tmp_path}/a.png[0:8, {part}]" for part in ("0:8", "5:13")]
    assert result.values[1].reshape(-1, 3) == pytest.approx(
        outputs_of(model, scene[:, 5:]), abs=1e-5
    )


def test_joined_patches(tmp_path):
    sides = [pairs(tmp_path / "a", SIZES[1:2]), pairs(tmp_path / "b", WITH_SMALL[2:], first=1)]
    sides = [side.patches(8, 4) for side in sides]
    expected = all_pixels([SIZES[1], *WITH_SMALL[2:]])
    both, mixed = ks.concat(*sides), ks.mix(sides, [3, 1], num_samples=40)
    assert both.num_samples == len(stacked(both)) == 12
    assert (stacked(mixed)[:, 0, 0, 0] == 1).sum() == 30
    for view in (both, mixed, ks.concat(ks.concat(sides[0]), sides[1].ordered())):
        assert counted_pixels(view.ordered()) == expected
    train, validation = both.split(0.34)
    assert scenes_in(train) == {1, 2, 3} - scenes_in(validation)
    assert len(next(iter(ks.ZipSequence(*sides)))[0]) == 2


def test_like_gives_the_grid_of_other_scenes(tmp_path):
    patches = pairs(tmp_path / "a").patches(8, foreground=0.5).with_options(batch_size=3)
    pairs(tmp_path / "b", WITH_SMALL)
    other = patches.like(tmp_path / "b/images", tmp_path / "b/masks")
    assert other.batch_size == 3 and counted_pixels(other) == all_pixels(WITH_SMALL)
    assert [len(batch) for batch in patches.like(tmp_path / "b/images")] == [1] * len(other)


def test_the_default_batch_suits_the_size_of_a_patch():
    def batch_size(size, **options):
        return ks.ArraySequence(np.zeros((1, 4, 4, 4, 1)), **options).patches(size).batch_size

    assert [batch_size(8), batch_size(64), batch_size(96), batch_size(200)] == [32, 8, 2, 2]
    assert [batch_size(96, batch_size=32), batch_size(96, batch_size=None)] == [32, None]


def test_a_bad_scene(tmp_path):
    pairs(tmp_path)
    (tmp_path / "images/2.png").write_bytes(b"no image")
    with pytest.raises(ValueError, match=r"2\.png"):
        pairs(tmp_path, []).patches(8)
    patches = pairs(tmp_path, [], on_error="skip").patches(8, 2)
    with pytest.warns(UserWarning, match="Skipped"):
        assert scenes_in(patches) == scenes_in(patches.ordered()) == {1, 2, 4}
    assert [bad.key.rpartition("/")[2] for bad in patches.skipped] == [
        "2.png[patch 0]",
        "2.png[patch 1]",
        "2.png[0:8, 0:8]",
    ]


def test_an_edited_array_is_read_anew():
    x, y = np.zeros((1, 30, 30, 1)), np.zeros((1, 30, 30), int)
    y[0, 5, 5] = 1
    patches = ks.ArraySequence(x, y, workers=0).patches(3, foreground=1)
    list(patches)
    x += 1
    y[0, 5, 5], y[0, 20, 20] = 0, 2
    ((x, y),) = patches
    assert (x == 1).all() and (y[:, 1, 1] == 2).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda seq: seq.patches(0), "`size` must be"),
        (lambda seq: seq.patches((4, 4, 4)), "each of the 2 axes"),
        (lambda seq: seq.patches(10**7), "half of the memory"),
        (lambda seq: seq.patches(4, per_sample=0), "`per_sample` must be"),
        (lambda seq: seq.patches(4, per_sample=10**30), "at most"),
        (lambda seq: seq.patches(4, foreground=33), "share from 0 to 1"),
        (lambda seq: seq.patches(4).patches(2), "patches already"),
        (lambda seq: ks.concat(seq, seq).patches(4), "on each of those"),
        (lambda seq: seq.patches(4).with_options(image_size=8), "before `patches`"),
        (lambda seq: seq.patches(4).preprocessor(), "tile="),
        (lambda seq: ks.ArraySequence(np.zeros((4, 3))).patches(2), "other samples"),
        (lambda seq: ks.ArraySequence(np.zeros((1, 4, 4, 1))).patches(2, 1, 0.5), "no masks"),
    ],
)
def test_refusals(tmp_path, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(pairs(tmp_path, SIZES[:1], image_size=16))


@pytest.mark.parametrize("verbose", [False, True])
@pytest.mark.parametrize("kind", ["pairs", "folder", "list", "scans"])
def test_progress_follows_verbose(tmp_path, monkeypatch, capsys, kind, verbose):
    monkeypatch.setattr("keras_stream._util.progress._DELAY_SECONDS", 0)
    seq, images = pairs(tmp_path, verbose=verbose), tmp_path / "images"
    options = {"workers": 0, "verbose": verbose}
    if kind == "folder":
        seq = ks.ImageFolderSequence(images, labels=None, **options)
    elif kind == "list":
        seq = ks.ImageListSequence(sorted(images.iterdir()), **options)
    elif kind == "scans":
        save_scan(tmp_path / "scans/a.nii.gz", noise((9, 9, 9)))
        seq = ks.VolumeSequence(tmp_path / "scans", **options)
    seq.patches(8)[0]
    assert ("scenes" in capsys.readouterr().err) == verbose
