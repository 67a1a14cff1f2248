"""`batch_transform` and `batch_augment`, with functions and with Keras's layers."""

import sys

import keras
import numpy as np
import pytest

import keras_stream as ks
from tests.support.helpers import as_bytes, save_image, stacked
from tests.support.models import pooling_model

layers = keras.layers
SHADES = np.uint8([0, 100, 200])


def shades(**options):
    """Each image is one shade, which tells its class."""
    y = np.arange(24) % 3
    x = np.broadcast_to(SHADES[y].reshape(-1, 1, 1, 1), (24, 8, 8, 3)).copy()
    return ks.ArraySequence(x, y, **{"batch_size": 6, "seed": 0, "workers": 0, **options})


def noise(x, y, rng):
    return x + rng.random(), y


def test_functions_run_in_their_views_and_repeat(any_workers):
    options = {"batch_transform": lambda x, y: (x / 2, y), "batch_augment": [noise, noise]}
    with shades(**options, **any_workers) as data:
        assert as_bytes(data) == as_bytes(shades(**options))
        added = [x[0, 0, 0, 0] - SHADES[y[0]] / 2 for _ in range(2) for x, y in data]
        assert len(set(added)) == 8 and all(0 < amount < 2 for amount in added)
        np.testing.assert_array_equal(stacked(data.ordered())[:, 0, 0, 0], SHADES[data.labels] / 2)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, y: x, r"must return \(x, y\)"),
        (lambda x, y: (x[:2], y), "one row for each sample"),
        (lambda x, y: 1 / 0, "`batch_transform` failed on the batch.*ZeroDivisionError"),
    ],
)
def test_a_failing_function_is_never_skipped(function, message):
    with pytest.raises(ks.KerasStreamError, match=message):
        shades(batch_transform=function, on_error="skip")[0]


@pytest.mark.backends
@pytest.mark.parametrize("kind", [layers.MixUp, layers.CutMix])
def test_labels_are_mixed_like_their_images_in_training_only(kind):
    train, validation = shades(batch_augment=kind(), batch_size=18).split(0.25)
    x, y = (
        np.concatenate([stacked(train.with_options(seed=n), part) for n in range(4)])
        for part in (0, 1)
    )
    np.testing.assert_allclose(
        x.mean(axis=(1, 2, 3)), y @ SHADES, atol=0.01 if kind is layers.MixUp else 75
    )
    assert ((y > 0.01) & (y < 0.99)).any()
    np.testing.assert_array_equal(stacked(validation, 1), np.eye(3)[validation.labels])
    model = pooling_model((8, 8, 3), "float32", 3, keras.losses.CategoricalCrossentropy(True))
    assert np.isfinite(model.fit(train, validation_data=validation, verbose=0).history["val_loss"])


@pytest.mark.backends
def test_layers_follow_seed_pass_and_step_and_stay_off_the_workers():
    def make(**options):
        steps = [
            layers.RandomColorJitter(brightness_factor=0.3, contrast_factor=0.3),
            noise,
            layers.MixUp(alpha=1.0),
        ]
        return shades(batch_size=12, batch_augment=steps, **options)

    def has_no_keras(x, y):
        assert "keras" not in sys.modules
        return x, y

    with make(workers=1, batch_transform=has_no_keras) as data:
        first, batches = as_bytes(data), iter(data)
        next(batches)
        state, rest = data.get_state(), as_bytes(batches)
    again = make()
    assert as_bytes(again) == first
    again.set_state(state)
    assert as_bytes(again) == rest != first[1:]


@pytest.mark.backends
@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.parametrize(
    "make",
    [
        layers.CutMix,
        layers.RandomFlip,
        lambda: layers.Pipeline([layers.RandomRotation(0.3, interpolation="nearest")]),
        lambda: layers.RandomCrop(6, 6),
    ],
)
def test_masks_and_their_weights_move_with_the_image(tmp_path, make, data_format):
    for n, mask in enumerate(np.random.default_rng(0).integers(0, 3, (4, 8, 8), np.uint8)):
        save_image(tmp_path / f"images/{n}.png", SHADES[mask])
        save_image(tmp_path / f"masks/{n}.png", mask)
    options = {"class_weight": [1, 2, 3], "data_format": data_format, "workers": 0, "seed": 0}
    data = ks.SegmentationSequence(tmp_path / "images", tmp_path / "masks", 8, **options)
    x, masks, weights = data.with_options(batch_augment=make())[0]
    assert masks.dtype == np.uint8 and masks.size == weights.size == x.size // 3
    np.testing.assert_array_equal(x, np.broadcast_to(SHADES[masks], x.shape))
    np.testing.assert_array_equal(weights.ravel(), masks.ravel() + 1)
    assert masks.tobytes() != data[0][1].tobytes()
    with pytest.raises(ValueError, match="Use CutMix"):
        data.with_options(batch_augment=layers.MixUp())[0]


@pytest.mark.backends
def test_every_output_weight_and_other_input_is_mixed():
    value = np.arange(8, dtype=np.float32)
    x = {"image": value.reshape(8, 1, 1, 1) * np.ones((4, 4, 1), "f4"), "age": value}
    y = {"score": value, "parity": np.arange(8) % 2}
    x, y, weights = ks.ArraySequence(x, y, value, batch_augment=layers.MixUp(5.0), workers=0)[0]
    for part in (x["age"], y["score"], weights):
        np.testing.assert_allclose(part, x["image"][:, 0, 0, 0], atol=1e-5)
    assert y["parity"].shape == (8, 2)


@pytest.mark.backends
def test_a_layer_as_batch_transform_runs_in_every_view():
    view = shades(batch_transform=layers.Rescaling(0.01)).ordered()
    np.testing.assert_allclose(stacked(view)[:, 0, 0, 0], view.labels, atol=1e-6)


def test_preview_shows_the_mixed_batch(tmp_path):
    for n in range(6):
        save_image(tmp_path / f"{('cat', 'dog')[n % 2]}/{n}.png", np.full((8, 8), n, np.uint8))
    data = ks.ImageFolderSequence(tmp_path, batch_augment=layers.MixUp(5.0), seed=0, workers=0)
    labels, y = data.preview().labels, data[0][1]
    assert any("%" in label for label in labels)
    for label, row in zip(labels, y, strict=True):
        assert "%" not in label or f"{row[0]:.0%} cat" in label


@pytest.mark.backends
def test_mixed_precision_rounds_no_label():
    layer = layers.MixUp(dtype="mixed_float16")
    x, y = np.zeros((8, 4, 4, 1), np.uint8), np.full(8, 250000.5, np.float32)
    np.testing.assert_allclose(ks.ArraySequence(x, y, batch_augment=layer)[0][1], y, rtol=1e-6)


@pytest.mark.backends
def test_a_constant_border_is_ignored_in_the_mask(tmp_path):
    save_image(tmp_path / "images/a.png", np.zeros((8, 8), np.uint8))
    save_image(tmp_path / "masks/a.png", np.ones((8, 8), np.uint8))
    shift = layers.RandomTranslation((0.5, 0.5), 0, fill_mode="constant", fill_value=128)
    options = {"ignore_index": 255, "batch_augment": shift, "workers": 0}
    data = ks.SegmentationSequence(tmp_path / "images", tmp_path / "masks", 8, **options)
    x, masks, weights = data[0]
    assert masks[0, :, 0, 0].tolist() == [255] * 4 + [1] * 4
    assert (x[0, 0, 0, 0], weights.sum()) == (128, 32)
    padded = data.with_options(batch_augment=layers.ZeroPadding2D(2))[0][1]
    assert padded[0, :, 5, 0].tolist() == [255] * 2 + [1] * 8 + [255] * 2
