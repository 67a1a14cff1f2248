"""Keras layers in `batch_augment` are judged by what they do, whoever has written them."""

import types

import keras
import numpy as np
import pytest
from keras import ops

import keras_stream as ks
from keras_stream.bridge import slow_layers
from tests.support.models import IS_OLDEST_KERAS

layers = keras.layers
HERE = {"workers": 0, "seed": 0, "shuffle": False}
CORNERS = np.array([[10, 8, 22, 18], [14, 12, 24, 22], [9, 11, 19, 23], [12, 9, 23, 20]])
needs_mosaic = pytest.mark.skipif(not hasattr(layers, "Mosaic"), reason="this Keras has no Mosaic")


def spots():
    """Images with a bright rectangle each in red. Blue and green tell each pixel's x and y."""
    x = np.zeros((4, 32, 32, 3), np.uint8)
    x[..., 1:] = np.indices((32, 32)).transpose(1, 2, 0) * 8
    for image, (left, top, right, bottom) in zip(x, CORNERS, strict=True):
        image[top:bottom, left:right, 0] = 255
    return x


def lit(image):
    rows, columns = np.nonzero(image[..., 0] > 127)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def with_targets(layer, *names):
    x = spots()
    centres = (CORNERS[:, None, :2] + CORNERS[:, None, 2:] - 1) / 2
    y = {"mask": x[..., 0] // 255, "boxes": CORNERS[:, None] * 1.0, "keypoints": centres}
    y = {name: y[name] for name in names}
    return ks.ArraySequence(x, y, roles={name: name for name in y}, batch_augment=layer, **HERE)


class Drawing(layers.Layer):
    """A user's layer, which knows only images."""

    def __init__(self, function, **options):
        super().__init__(**options)
        self.function, self.seeds = function, keras.random.SeedGenerator(0)

    def get_config(self):
        return {"function": self.function}

    def call(self, x):
        return self.function(x, keras.random.uniform((), seed=self.seeds))


class Sometimes(layers.Layer):
    """A user's layer around another."""

    def __init__(self, inner, **options):
        super().__init__(**options)
        self.inner, self.seeds = inner, keras.random.SeedGenerator(0)

    def build(self, shape):
        self.inner.build(shape)

    def call(self, x):
        return self.inner(x) if float(keras.random.uniform((), seed=self.seeds)) < 0.8 else x


def shift(x, draw):
    return ops.roll(x, 1 + int(float(draw) * 6), axis=2) * 0.9


def blend(x, draw):
    return draw * x + (1 - draw) * ops.flip(x, axis=0)


@pytest.mark.backends
@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.RandomShear(0.3, 0.3, fill_mode="constant"),
        lambda: layers.RandomElasticTransform(scale=(1, 1), fill_mode="constant"),
        lambda: Drawing(shift),
        lambda: Sometimes(layers.RandomFlip()),
        lambda: layers.ZeroPadding2D(((1, 3), (4, 0))),
    ],
    ids=["shear", "elastic", "own", "nested", "padding"],
)
def test_masks_boxes_and_keypoints_end_where_the_pixels_go(make):
    data = with_targets(layer := make(), "mask", "boxes", "keypoints")
    batches = [batch for _ in range(4 if isinstance(layer, Sometimes) else 1) for batch in data]
    assert any(x.shape != spots().shape or (x != spots()).any() for x, _ in batches)
    for x, y in batches:
        is_clear = np.abs(x[..., 0] - 127) > 90
        np.testing.assert_array_equal(y["mask"][is_clear] == 1, x[..., 0][is_clear] > 127)
        np.testing.assert_allclose(y["boxes"][:, 0], list(map(lit, x)), atol=1.6)
        columns, rows = np.rint(y["keypoints"][:, 0]).astype(int).T
        found = x[range(4), rows, columns].astype(float)
        origins = found[:, :0:-1] / found[:, :1] * 255 / 8
        np.testing.assert_allclose(origins, (CORNERS[:, :2] + CORNERS[:, 2:] - 1) / 2, atol=1.6)


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.GaussianNoise(0.9),
        lambda: layers.RandomErasing(),
        lambda: layers.RandomGrayscale(),
        lambda: Drawing(lambda x, draw: ops.sqrt(x + draw)),
        lambda: Drawing(lambda x, _: x * np.random.default_rng().uniform(0.5, 1)),
    ],
)
def test_a_layer_that_moves_no_pixel_leaves_all_targets(make):
    names = ("mask", "boxes", "keypoints")
    changed, plain = with_targets(make(), *names)[0][1], with_targets(None, *names)[0][1]
    for name in names:
        np.testing.assert_array_equal(changed[name], plain[name])


@pytest.mark.backends
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: layers.Mosaic(), marks=needs_mosaic),
        lambda: Drawing(blend),
        lambda: Sometimes(layers.MixUp(4.0)),
    ],
    ids=["mosaic", "own", "nested"],
)
def test_labels_get_the_shares_that_the_pixels_have(make):
    shades = np.uint8([0, 60, 120, 240])
    x = np.broadcast_to(shades.reshape(4, 1, 1, 1), (4, 32, 32, 3))
    data = ks.ArraySequence(x, np.arange(4), batch_augment=make(), **HERE)
    batches = [batch for _ in range(4) for batch in data]
    assert any(y.max(axis=1).min() < 0.95 for _, y in batches)
    for x, y in batches:
        np.testing.assert_allclose(x.mean(axis=(1, 2, 3)), y @ shades, atol=0.05)
    np.testing.assert_array_equal(data.ordered()[0][1], np.eye(4))


def test_a_layer_that_mixes_rows_of_a_table_mixes_their_labels():
    x = np.arange(8, dtype="f4")[:, None]
    x, y = ks.ArraySequence(x, x * 2, batch_augment=Drawing(blend), **HERE)[0]
    assert (x % 1).any()
    np.testing.assert_allclose(y, x * 2, atol=1e-4)


@pytest.mark.long
@pytest.mark.skipif(IS_OLDEST_KERAS, reason="its RandAugment takes no masks")
def test_a_policy_that_uses_the_histogram_of_the_batch_mixes_nothing_and_moves_masks():
    x = spots()[:2]
    y = {"mask": x[..., 0] // 255, "class": np.arange(2)}
    data = ks.ArraySequence(x, y, batch_augment=layers.RandAugment(), **HERE)
    changed = data[0][1]
    assert changed["class"].tolist() == [0, 1] and set(changed["mask"].flat) == {0, 1}


def unseeded_shift(x, _):
    return ops.roll(x, int(np.random.default_rng().integers(1, 31)), axis=2)


@pytest.mark.parametrize(
    ("make", "target", "message"),
    [
        (lambda: layers.RandomTranslation(0, (0.3, 0.3)), "boxes", "RandomTranslation.*fill_mode"),
        (lambda: layers.RandomRotation(0.2), "keypoints", "RandomRotation.*fill_mode"),
        (lambda: Drawing(blend), "mask", "Drawing.*blends samples. Use CutMix"),
        (layers.CutMix, "keypoints", "CutMix.*cannot mix the keypoints"),
        (lambda: Drawing(unseeded_shift), "mask", "Drawing.*SeedGenerator"),
    ],
)
def test_what_cannot_be_made_right_is_refused_with_the_fix(make, target, message):
    with pytest.raises(ks.KerasStreamError, match=message):
        with_targets(make(), target)[0]


def test_an_undeclared_part_is_refused_only_where_pixels_move():
    data = ks.ArraySequence(spots(), CORNERS.reshape(4, 2, 2) * 1.0, **HERE)
    for step in (layers.RandomFlip(), layers.MixUp(), ks.augment.MixUp()):
        with pytest.raises(ks.KerasStreamError, match="roles"):
            data.with_options(batch_augment=step)[0]
    brighter = data.with_options(batch_augment=layers.RandomBrightness(0.2))
    np.testing.assert_array_equal(brighter[0][1], data[0][1])


def test_labels_that_one_step_has_mixed_are_not_taken_for_points():
    tags = np.float32([[1, 1, 0, 0], [0, 1, 1, 1], [1, 0, 0, 0], [0, 0, 1, 1]])
    steps = [ks.augment.MixUp(9), ks.augment.CutMix(), layers.RandomFlip()]
    assert ks.ArraySequence(spots(), tags, batch_augment=steps, **HERE)[0][1].shape == (4, 4)


@pytest.mark.parametrize(("in_layers", "in_model", "warns"), [(1, 0.1, True), (1, 2, False)])
def test_layers_that_training_waits_for_are_named_once(
    monkeypatch, recwarn, in_layers, in_model, warns
):
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(slow_layers, "time", clock)

    class SlowFlip(layers.RandomFlip):
        def call(self, data, training=True):
            clock.now += in_layers / 2
            return data

    def slow(x, _):
        clock.now += in_layers / 2
        return x

    data = ks.ArraySequence(spots(), batch_augment=[SlowFlip(), Drawing(slow)], **HERE)
    for number in range(70):
        data[0]
        clock.now += in_model
        assert number > 20 or not any(it.category is ks.KerasStreamWarning for it in recwarn)
    said = [str(it.message) for it in recwarn if it.category is ks.KerasStreamWarning]
    assert len(said) == warns
    for message in said:
        assert "For SlowFlip, use `ks.augment.RandomFlip` as `augment`" in message
        assert "For Drawing, use a function of your own" in message
