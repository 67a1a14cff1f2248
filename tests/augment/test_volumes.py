"""Steps in three dimensions, against NumPy."""

import itertools

import numpy as np
import pytest

import keras_stream as ks
from keras_stream.errors import ArgumentError, SampleError

A = ks.augment
ROLES = {"x": "volume", "y": "volume_mask"}


def numbered(shape, count=1):
    """Volumes whose voxels each hold their own number, and masks that hold the same."""
    numbers = np.arange(np.prod(shape), dtype=np.int32).reshape(1, *shape, 1).repeat(count, 0)
    return numbers.astype(np.float32), numbers


def drawn(augment, shape, count=40, **options):
    """Samples after the steps, in which the mask and the weights still lie on the volume."""
    x, y = numbered(shape, count)
    options = {"batch_size": count, "roles": ROLES, "workers": 0, "seed": 1, **options}
    seq = ks.ArraySequence(x, y, sample_weight=x[..., 0] + 1, augment=augment, **options)
    x, y, weights = seq[0]
    is_real = y >= 0
    np.testing.assert_array_equal(x[is_real], y[is_real])
    np.testing.assert_array_equal(weights, y[..., 0] + 1)
    return y[..., 0]


def as_set(volumes):
    return {(volume.shape, volume.tobytes()) for volume in volumes}


def whole(shape):
    return numbered(shape)[1][0, ..., 0]


@pytest.mark.parametrize(
    ("step", "axes"),
    [
        (A.RandomFlip(), (0,)),
        (A.RandomFlip("horizontal_and_vertical"), (0, 1)),
        (A.RandomFlip(axes=2), (2,)),
        (A.RandomFlip(axes=(0, 1, 2)), (0, 1, 2)),
    ],
)
def test_flips_mirror_along_the_named_axes(step, axes):
    subsets = [own for count in range(4) for own in itertools.combinations(axes, count)]
    expected = [np.flip(whole((3, 4, 5)), own) for own in subsets]
    assert as_set(drawn(step, (3, 4, 5), 80)) == as_set(expected)


@pytest.mark.parametrize("shape", [(3, 3, 3), (3, 3, 2), (2, 3, 4)])
@pytest.mark.parametrize("axes", [(0, 1), (1, 2), (0, 1, 2)])
def test_turns_are_all_those_that_keep_the_shape(shape, axes):
    turned = [whole(shape)]
    for plane in list(itertools.combinations(axes, 2)) * 2:
        every = (np.rot90(own, count, plane) for own in turned for count in range(4))
        turned = list({(own.shape, own.tobytes()): own for own in every}.values())
    expected = as_set(own for own in turned if own.shape == shape)
    assert as_set(drawn(A.RandomRotate90(axes), shape, 200)) == expected


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_crops_reach_every_place_in_the_padded_volume(mode):
    crop = A.RandomCrop((3, 3, 2), padding=(1, 0, 2), padding_mode=mode)
    fill = {"constant_values": -1} if mode == "constant" else {}
    padded = np.pad(whole((2, 4, 2)), [(1, 1), (0, 0), (2, 2)], mode, **fill)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3, 2)).reshape(-1, 3, 3, 2)
    assert as_set(drawn(crop, (2, 4, 2), 200)) == as_set(windows)


def test_one_side_is_a_cube_and_a_small_volume_needs_padding():
    windows = np.lib.stride_tricks.sliding_window_view(whole((4, 3, 4)), (3, 3, 3))
    assert as_set(drawn(A.RandomCrop(3), (4, 3, 4))) == as_set(windows.reshape(-1, 3, 3, 3))
    assert (drawn(A.RandomCrop(3, pad_if_needed=True), (4, 3, 2)) < 0).sum() == 40 * 9
    with pytest.raises(SampleError, match=r"4 x 3 x 2, smaller than.*3 x 3 x 3.*pad_if_needed"):
        drawn(A.RandomCrop(3), (4, 3, 2))


def test_resizing_is_linear_along_each_axis_and_never_blends_masks():
    x, y = numbered((4, 6, 5))
    seq = ks.ArraySequence(x, y, roles=ROLES, transform=A.Resize((8, 2, 5)), workers=0)
    volume, mask = (part[0, ..., 0] for part in seq[0])
    across = np.interp((np.arange(8) + 0.5) / 2 - 0.5, range(4), range(4))
    expected = 30 * across[:, None, None] + 5 * np.array([1, 4])[:, None] + np.arange(5)
    np.testing.assert_allclose(volume, expected, atol=1e-4)
    np.testing.assert_array_equal(mask, whole((4, 6, 5)).repeat(2, 0)[:, 1::3])


def test_a_resized_crop_has_its_share_of_the_voxels():
    crop = A.RandomResizedCrop(20, scale=(0.2, 0.3), interpolation="nearest")
    shares = [len(np.unique(own)) / 20**3 for own in drawn(crop, (20, 20, 20), 10)]
    assert 0.17 < min(shares) < max(shares) < 0.34


@pytest.mark.parametrize(
    ("crop", "expected"),
    [
        (A.RandomCrop(2), lambda x: x[:, 1:3, 2:4, 1:3]),
        (A.RandomCrop((2, 4, 3)), lambda x: x[:, 1:3, 1:5, 1:4]),
        (
            A.RandomCrop((4, 6, 8), pad_if_needed=True),
            lambda x: np.pad(x, [(0, 0), (0, 0), (0, 0), (1, 2), (0, 0)]),
        ),
    ],
)
def test_predictions_and_the_saved_preprocessor_get_the_middle(crop, expected, tmp_path):
    import keras

    x, y = numbered((4, 6, 5), 2)
    seq = ks.ArraySequence(x, y, roles=ROLES, augment=[crop, A.RandomFlip()], workers=0)
    model = keras.Sequential([keras.Input(expected(x).shape[1:]), keras.layers.Identity()])
    np.testing.assert_array_equal(model.predict(seq, verbose=0), expected(x))
    seq.preprocessor().save(tmp_path / "steps.json")
    np.testing.assert_array_equal(
        ks.load_preprocessor(tmp_path / "steps.json").batch(x), expected(x)
    )


def test_the_padding_of_a_volume_counts_in_no_score():
    import keras

    masks = np.random.default_rng(0).integers(2, size=(4, 4, 4, 2, 1), dtype=np.uint8)
    guesses = np.eye(2, dtype=np.float32)[masks[..., 0] | (np.arange(2) == 1)]
    steps = [A.RandomCrop(4, pad_if_needed=True), A.RandomRotate90((0, 1, 2))]
    seq = ks.ArraySequence(guesses, masks, batch_size=2, roles=ROLES, augment=steps, workers=1)
    model = keras.Sequential([keras.Input((4, 4, 4, 2)), keras.layers.Softmax()])
    model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"])
    expected = (guesses.argmax(axis=-1) == masks[..., 0]).mean()
    assert model.evaluate(seq, verbose=0)[1] == pytest.approx(expected)


def test_the_role_decides_between_a_clip_and_a_volume():
    x, _ = numbered((4, 5, 6))
    flip = A.RandomFlip(p=1)
    for role, axis in (("image", 3), ("volume", 1)):
        seq = ks.ArraySequence(x, augment=flip, roles={"x": role}, workers=0)
        np.testing.assert_array_equal(seq[0][0], np.flip(x, axis))
    with pytest.raises(SampleError, match="volume"):
        ks.ArraySequence(x, augment=flip, workers=0)[0]


def test_volumes_without_channels_and_finer_targets():
    x = numbered((4, 5, 6))[0][..., 0]
    fine = x.repeat(2, 3)
    steps = [A.RandomCrop(3), A.RandomFlip(axes=(0, 2))]
    seq = ks.ArraySequence(x, fine, augment=steps, roles={"x": "volume", "y": "volume"}, workers=0)
    x, y = seq[0]
    assert x.shape == (1, 3, 3, 3)
    np.testing.assert_array_equal(y, x.repeat(2, 3))


def test_a_function_may_call_steps_on_volumes():
    flip = A.RandomFlip(axes=2, p=1)
    x, y = numbered((4, 5, 6))

    def shortened(x, y, rng):
        return flip(x[1:], y[1:], rng)

    batch = ks.ArraySequence(x, y, roles=ROLES, augment=shortened, workers=0)[0]
    np.testing.assert_array_equal(batch, [x[:, 1:, :, ::-1]] * 2)


@pytest.mark.parametrize(
    "step",
    [
        A.RandomAffine(10),
        A.ColorJitter(0.2),
        A.RandomBlur(),
        A.RandomErasing(),
        A.RandomGrayscale(),
        A.RandAugment(),
    ],
    ids=lambda step: type(step).__name__,
)
@pytest.mark.parametrize("shape", [(1, 8, 8, 8, 1), (1, 8, 8, 3)])
def test_steps_for_flat_images_refuse_volumes(step, shape):
    with pytest.raises(SampleError, match=f"{type(step).__name__} is for flat images"):
        ks.ArraySequence(np.zeros(shape), augment=step, roles={"x": "volume"}, workers=0)[0]


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (None, {"augment": A.RandomCrop((2, 2))}, r"\(x, y, z\)"),
        (None, {"augment": A.RandomCrop(2, padding=(1, 2))}, "padding"),
        (None, {"augment": A.Resize(2, "bicubic")}, "bilinear"),
        (np.array([[2.5, 3.0, 1.0]] * 2), {"augment": A.RandomFlip()}, "cannot move y"),
        (np.zeros((2, 4, 4)), {"augment": A.RandomFlip()}, "cannot move y"),
        (np.eye(2), {"batch_augment": A.CutMix()}, "CutMix needs images"),
        (np.zeros((2, 4, 4, 4)), {"batch_augment": A.MixUp(), "roles": ROLES}, "cannot blend"),
    ],
)
def test_what_cannot_be_right_is_refused(y, options, message):
    options = {"roles": {"x": "volume"}, "workers": 0, **options}
    with pytest.raises((ArgumentError, SampleError), match=message):
        ks.ArraySequence(np.zeros((2, 4, 4, 4, 1)), y, **options)[0]


@pytest.mark.parametrize(
    "step", [A.RandomCrop((4, 4, 3)), A.RandomFlip(axes=2), A.RandomRotate90((0, 2))]
)
def test_three_axes_are_refused_for_images(step):
    with pytest.raises(ArgumentError, match="volume"):
        step(np.zeros((8, 8, 3)), None, np.random.default_rng(0))
