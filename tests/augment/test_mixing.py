"""`MixUp`, `CutMix` and the choice between them."""

import keras
import numpy as np
import pytest

import keras_stream as ks
from tests.support.helpers import as_bytes, save_image, stacked
from tests.support.models import pooling_model

A = ks.augment
KINDS = [A.MixUp, A.CutMix, A.MixUpOrCutMix]
HERE = {"workers": 0, "seed": 0, "shuffle": False}
SHADES = np.uint8([0, 100, 200])


def shades(count=24, size=8, **options):
    """Each image is one shade, which tells its class."""
    y = np.arange(count) % 3
    x = np.broadcast_to(SHADES[y].reshape(-1, 1, 1, 1), (count, size, size, 3)).copy()
    return ks.ArraySequence(x, y, **{"batch_size": 6, "seed": 0, "workers": 0, **options})


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "i4", "f2", "f4"])
@pytest.mark.parametrize("shape", [(9, 7), (9, 7, 1), (9, 7, 3), (9, 7, 13), (2, 9, 7, 3)])
def test_images_are_mixed_with_the_one_before_by_the_share_in_the_labels(dtype, shape):
    rng = np.random.default_rng(1)
    x, y = rng.integers(0, 256, (4, *shape)).astype(dtype), np.eye(4, dtype="f4")
    before = np.roll(x, 1, axis=0)
    mixed, rows = A.MixUp(4)(x, y, rng)
    share = float(rows[0, 0])
    np.testing.assert_allclose(rows, share * y + (1 - share) * np.roll(y, 1, axis=0), atol=1e-6)
    exact = share * x.astype(float) + (1 - share) * before.astype(float)
    assert mixed.dtype == dtype and np.abs(mixed - exact).max() <= 0.501

    x = (x % 2 + 2 * np.arange(4).reshape(-1, *[1] * len(shape))).astype(dtype)
    cut, rows = A.CutMix(4)(x, y, rng)
    is_pasted = cut != x
    assert cut.dtype == dtype and (cut == np.roll(x, 1, axis=0))[is_pasted].all()
    assert 0 < is_pasted.mean() == pytest.approx(1 - rows[0, 0], abs=1e-6)
    assert (is_pasted == is_pasted[0]).all()
    assert len(shape) < 4 or (is_pasted[:, 0] == is_pasted[:, 1]).all()


def test_the_draws_follow_alpha_and_the_probabilities():
    x, y = np.float32([0, 1]).reshape(2, 1, 1, 1) * np.ones((16, 16, 1), "f4"), np.float32([0, 1])
    rng = np.random.default_rng(0)
    shares = [A.MixUp(0.2)(x, y, rng)[1][0] for _ in range(1000)]
    assert np.var(shares) == pytest.approx(1 / (4 * (2 * 0.2 + 1)), rel=0.1)
    either = A.MixUpOrCutMix(20, 20, p=0.8, cutmix_p=0.25)
    images = [either(x, y, rng)[0][0] for _ in range(1000)]
    assert np.mean([not image.any() for image in images]) == pytest.approx(0.2, abs=0.04)
    assert np.mean([image.max() == 1 for image in images]) == pytest.approx(0.2, abs=0.04)


@pytest.mark.parametrize("kind", KINDS)
def test_class_numbers_become_rows_in_both_views(kind):
    train, validation = shades(25, batch_augment=kind(4)).split(0.24)
    x, y = stacked(train), stacked(train.with_options(seed=0), 1)
    assert x.dtype == np.uint8 and len(train[len(train) - 1][0]) == 1
    np.testing.assert_allclose(x.mean(axis=(1, 2, 3)), y @ SHADES, atol=0.501)
    assert ((y > 0.01) & (y < 0.99)).any()
    np.testing.assert_array_equal(stacked(validation, 1), np.eye(3)[validation.labels])
    assert shades(batch_augment=kind(p=0, num_classes=5))[0][1].shape == (6, 5)


def test_a_model_trains_on_mixed_batches():
    train, validation = shades(batch_augment=A.MixUp(0.2)).split(0.25)
    model = pooling_model((8, 8, 3), "uint8", 3, keras.losses.CategoricalCrossentropy(True))
    assert np.isfinite(model.fit(train, validation_data=validation, verbose=0).history["val_loss"])


def test_workers_give_the_same_batches_and_resume(any_workers):
    options = {"size": 64, "batch_augment": A.MixUpOrCutMix()}
    with shades(**options, **any_workers) as data:
        first, batches = as_bytes(data), iter(data)
        next(batches)
        state, rest = data.get_state(), as_bytes(batches)
    again = shades(**options)
    assert as_bytes(again) == first
    again.set_state(state)
    assert as_bytes(again) == rest != first[1:]


@pytest.mark.parametrize("kind", KINDS)
def test_the_batch_is_mixed_where_it_lies_and_nothing_else_changes(kind):
    x = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8)
    original, seen = x.copy(), []

    def note(x, y):
        seen.append(x)
        return x, y

    batch = ks.ArraySequence(x, batch_transform=note, batch_augment=kind(), **HERE)[0]
    np.testing.assert_array_equal(batch[0], seen[0])
    plain = ks.ArraySequence(x, batch_augment=kind(9), **HERE)[0][0]
    for function in (lambda *_: (x, None), lambda x, _: ((x, x), None)):
        mixed = ks.ArraySequence(x, batch_transform=function, batch_augment=kind(9), **HERE)[0][0]
        assert (np.asarray(mixed) == plain).all()
    np.testing.assert_array_equal(x, original)


@pytest.mark.parametrize("kind", KINDS)
def test_every_output_weight_and_other_input_is_mixed(kind):
    value = np.arange(8, dtype=np.float32)
    x = {"image": value.reshape(8, 1, 1, 1) * np.ones((8, 8, 1), "f4"), "age": value}
    y = {"score": value, "parity": np.arange(8) % 2, "tags": np.eye(8, dtype="i4")}
    x, y, weights = ks.ArraySequence(x, y, value, batch_augment=kind(9), **HERE)[0]
    for part in (x["age"], y["score"], y["tags"] @ value, weights):
        np.testing.assert_allclose(part, x["image"].mean(axis=(1, 2, 3)), atol=1e-5)
    assert y["parity"].shape == (8, 2) and (y["score"] != value).all()


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_cutmix_pastes_masks_and_mixup_refuses_them(tmp_path, data_format):
    for n, mask in enumerate(np.random.default_rng(0).integers(0, 3, (4, 8, 8), np.uint8)):
        save_image(tmp_path / f"images/{n}.png", SHADES[mask])
        save_image(tmp_path / f"masks/{n}.png", mask)
    options = {"class_weight": [1, 2, 3], "data_format": data_format, **HERE}
    data = ks.SegmentationSequence(tmp_path / "images", tmp_path / "masks", 8, **options)
    x, masks, weights = data.with_options(batch_augment=A.CutMix(9))[0]
    np.testing.assert_array_equal(x, np.broadcast_to(SHADES[masks], x.shape))
    np.testing.assert_array_equal(weights.ravel(), masks.ravel() + 1)
    assert masks.dtype == np.uint8 and (masks != data[0][1]).any()
    with pytest.raises(ValueError, match=r"cannot blend the mask y\. Use CutMix"):
        data.with_options(batch_augment=A.MixUp())[0]


IMAGE = np.zeros((4, 4, 3), np.uint8)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([((IMAGE, "a cat"), 0.0)] * 2, r"x\[1\] is text"),
        ([((IMAGE, 7), 0.0)] * 2, r"x\[1\] must be classes or rows of floats"),
        ([(IMAGE, np.ones(n, "f4")) for n in (1, 2)], "y is padded"),
        ([(IMAGE[:n], 0.0) for n in (3, 4)], "x is padded"),
    ],
)
@pytest.mark.parametrize("kind", KINDS)
def test_what_cannot_be_mixed_is_refused_by_name(kind, samples, message):
    with pytest.raises(ks.KerasStreamError, match=message):
        ks.StreamSequence(samples, batch_augment=kind(p=0), pad_to_largest=True, **HERE)[0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: A.MixUp(0), "`alpha` must be a number above 0"),
        (lambda: A.CutMix(p=2), "`p` must be"),
        (lambda: A.MixUpOrCutMix(num_classes=1), "`num_classes`"),
        (lambda: shades(augment=A.MixUp()), "Pass it as `batch_augment`"),
        (lambda: A.Chain(A.RandomFlip(), A.CutMix()), "Pass it as `batch_augment`"),
        (lambda: shades(batch_transform=A.MixUp()), "Pass it as `batch_augment`"),
        (lambda: shades(batch_augment=A.RandomFlip()), "Pass it as `augment`"),
        (lambda: ks.ArraySequence(np.ones((4, 3)), batch_augment=A.CutMix(), **HERE)[0], "MixUp"),
    ],
)
def test_wrong_use_is_explained(make, message):
    with pytest.raises(ks.KerasStreamError, match=message):
        make()
