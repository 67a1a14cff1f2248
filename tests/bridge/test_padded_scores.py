"""Padding counts in no loss or metric. NumPy over the real positions is the oracle."""

import keras
import numpy as np
import pandas as pd
import pytest

import keras_stream as ks
from tests.support.helpers import save_image

on_each_backend = pytest.mark.backends
HERE = {"workers": 0, "verbose": False}
SPARSE = "sparse_categorical_crossentropy"
RNG = np.random.default_rng(0)
LENGTHS = [1, 7, 3, 2, 5]
CHANCES = [RNG.dirichlet([1, 1, 1], length).astype("float32") for length in LENGTHS]
TAGS = [RNG.integers(0, 3, length).astype("int32") for length in LENGTHS]
ALL_CHANCES, ALL_TAGS = np.concatenate(CHANCES), np.concatenate(TAGS)
ENTROPY = -np.log(ALL_CHANCES[np.arange(len(ALL_TAGS)), ALL_TAGS]).mean()
ACCURACY = (ALL_CHANCES.argmax(axis=1) == ALL_TAGS).mean()


def passing(shape, loss, kind=keras.Model, **options):
    """Gives its input back, and has a weight that training leaves as it is."""
    inputs = keras.Input(shape)
    scale = keras.layers.PReLU("ones", shared_axes=list(range(1, len(shape) + 1)))
    model = kind(inputs, scale(inputs))
    model.compile(keras.optimizers.SGD(0.0), loss, **options)
    return model


def tagged(labels=TAGS, inputs=CHANCES, **options):
    options = {"batch_size": 2, "pad_to_largest": True, "pad_value": {"x": 0.3}, **options}
    return ks.StreamSequence(list(zip(inputs, labels, strict=True)), workers=0, **options)


@on_each_backend
@pytest.mark.parametrize(
    ("loss", "labels", "pad_value"),
    [
        (SPARSE, TAGS, None),
        (SPARSE, TAGS, 0),
        (keras.losses.SparseCategoricalCrossentropy(ignore_class=255), TAGS, None),
        ("categorical_crossentropy", [np.eye(3, dtype="float32")[tags] for tags in TAGS], None),
    ],
    ids=["default", "0 is a class too", "ignore_class", "one-hot"],
)
def test_token_labels(loss, labels, pad_value):
    model = passing((None, 3), loss, metrics=["accuracy"])
    data = tagged(labels, pad_value=pad_value)  # By default the padded chances are 0, and give NaN.
    assert model.evaluate(data, verbose=0) == pytest.approx([ENTROPY, ACCURACY], rel=1e-5)
    if pad_value is None and loss is SPARSE:
        history = model.fit(tagged(), verbose=0).history
        assert history["loss"] + history["accuracy"] == pytest.approx([ENTROPY, ACCURACY], rel=1e-5)


@on_each_backend
def test_padding_gives_no_gradient():
    def trained(data):
        model = keras.Sequential([keras.Input((None, 3)), keras.layers.Dense(3, "softmax")])
        model.set_weights([np.eye(3), np.zeros(3)])
        model.compile(keras.optimizers.SGD(1.0), SPARSE)
        model.fit(*data, verbose=0)
        return model.get_weights()[0]

    unpadded = trained([ALL_CHANCES[None], ALL_TAGS[None]])
    np.testing.assert_allclose(trained([tagged(batch_size=5)]), unpadded, atol=1e-6)


@on_each_backend
def test_series_of_numbers():
    inputs = [chances[:, 0] for chances in CHANCES]
    labels = [tags.astype("float32") for tags in TAGS]
    errors = np.concatenate(inputs) - ALL_TAGS
    model = passing((None,), "mse", metrics=["mae", keras.metrics.RootMeanSquaredError()])
    expected = [np.mean(errors**2), np.abs(errors).mean(), np.mean(errors**2) ** 0.5]
    assert model.evaluate(tagged(labels, inputs), verbose=0) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("pad_value", [None, 0])
@pytest.mark.parametrize("kind", ["table", "records"])
def test_sources_that_pad_whole_batches(tmp_path, kind, pad_value):
    rows = [{"x": x[:, 0].copy(), "y": y} for x, y in zip(CHANCES, TAGS, strict=True)]
    options = {"batch_size": 2, "pad_value": pad_value, **HERE}
    if kind == "table":
        data = ks.TableSequence(pd.DataFrame(rows), "x", "y", **options)
    else:
        data = ks.TFRecordSequence(
            ks.write_tfrecords(rows, tmp_path, verbose=False), "x", "y", **options
        )
    expected = np.abs(ALL_CHANCES[:, 0] - ALL_TAGS).mean()
    assert passing((None,), "mae").evaluate(data, verbose=0) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("options", [{}, {"sequence_length": 9}], ids=["to the longest", "fixed"])
def test_tokenised_labels_that_a_function_shifts(options):
    frame = pd.DataFrame({"n": [1, 2, 3], "text": ["aab", "abcabca", "ac"]})
    data = ks.TableSequence(
        frame,
        "n",
        "text",
        tokenizer=lambda text: [ord(letter) - 96 for letter in text],
        pad_value=0,
        batch_transform=lambda x, y: (y[:, :-1].astype("float32"), y[:, 1:]),
        **options,
        **HERE,
    )
    steps = np.concatenate([np.diff(list(text.encode())) for text in frame.text])
    assert passing((None,), "mae").evaluate(data, verbose=0) == pytest.approx(np.abs(steps).mean())


def test_a_users_own_loss_metrics_and_step():
    def squared(y_true, y_pred):
        return keras.ops.square(keras.ops.cast(y_true, "float32") - y_pred[..., 0])

    def longest(y_true, y_pred):
        return keras.ops.max(keras.ops.sum(keras.ops.cast(y_true >= 0, "float32"), axis=1))

    class Stepping(keras.Model):
        def test_step(self, *arguments):
            _, _ = arguments[-1]
            return super().test_step(*arguments)

    model = passing((None, 3), squared, Stepping, metrics=[squared, longest])
    scores = model.evaluate(tagged(batch_size=5), verbose=0, return_dict=True)
    expected = np.mean((ALL_TAGS - ALL_CHANCES[:, 0]) ** 2)
    assert scores == pytest.approx({"loss": expected, "squared": expected, "longest": 7}, rel=1e-5)


def flat_entropy(y_true, y_pred):
    labels, chances = keras.ops.reshape(y_true, (-1,)), keras.ops.reshape(y_pred, (-1, 3))
    return keras.losses.sparse_categorical_crossentropy(labels, chances)


def nested_entropy(y_true, y_pred):
    return keras.losses.SparseCategoricalCrossentropy()(y_true, y_pred)


def self_masking_entropy(y_true, y_pred):
    real = keras.ops.cast(y_true >= 0, "float32")
    each = keras.losses.sparse_categorical_crossentropy(keras.ops.maximum(y_true, 0), y_pred)
    return keras.ops.sum(each * real) / keras.ops.sum(real)


@on_each_backend
@pytest.mark.parametrize("function", [flat_entropy, nested_entropy, self_masking_entropy])
def test_a_users_function_may_flatten_call_keras_or_mask_by_itself(function):
    model = passing((None, 3), function, metrics=[function])
    data = tagged(batch_size=2 if function is flat_entropy else 5)  # Sizes that vary, or one.
    assert model.evaluate(data, verbose=0) == pytest.approx([ENTROPY] * 2, rel=1e-5)


def test_a_step_that_updates_metrics_of_its_own():
    class Scoring(keras.Model):
        def __init__(self):
            super().__init__()
            self.hits = keras.metrics.SparseCategoricalAccuracy(name="hits")

        def call(self, x):
            return x

        def test_step(self, data):
            x, y = data
            self.hits.update_state(y, self(x))
            return {"hits": self.hits.result()}

    model = Scoring()
    model.compile()
    hits = model.evaluate(tagged(), verbose=0, return_dict=True)["hits"]
    assert float(hits) == pytest.approx(ACCURACY)


@on_each_backend
def test_weights_of_rows_and_of_binary_classes():
    weights = np.arange(1, 6, dtype="float32")
    samples = list(zip(CHANCES, TAGS, weights, strict=True))
    data = ks.StreamSequence(samples, batch_size=2, pad_to_largest=True, pad_value=1, workers=0)
    each = -np.log(ALL_CHANCES[np.arange(len(ALL_TAGS)), ALL_TAGS])
    loss = passing((None, 3), SPARSE).fit(data, verbose=0).history["loss"][0]
    assert loss == pytest.approx(np.mean(each * weights.repeat(LENGTHS)), rel=1e-5)

    data = tagged([tags % 2 for tags in TAGS], [chances[:, :1] for chances in CHANCES])
    model, is_one = passing((None, 1), "binary_crossentropy"), ALL_TAGS == 1
    loss = model.fit(data, class_weight={1: 5}, verbose=0).history["loss"][0]
    each = -np.where(is_one, 5 * np.log(ALL_CHANCES[:, 0]), np.log(1 - ALL_CHANCES[:, 0]))
    assert loss == pytest.approx(each.mean(), rel=1e-5)


def test_a_wrapper_may_read_another_sequence_beside_the_padded_one():
    class Both(keras.utils.PyDataset):
        num_batches = 3

        def __getitem__(self, index):
            return [data[index] for data in self.parts][1]

    both = Both()
    other = ks.ArraySequence(np.zeros((5, 1)), batch_size=2, workers=0)
    both.parts = [other, tagged(pad_value=0), other]
    assert passing((None, 3), SPARSE).evaluate(both, verbose=0) == pytest.approx(ENTROPY, rel=1e-5)


@pytest.mark.parametrize("options", [{}, {"sequence_length": 9}], ids=["to the longest", "fixed"])
def test_next_tokens_that_a_function_takes_from_the_input(options):
    frame = pd.DataFrame({"text": ["abd", "abcdefg", "ac"]})
    data = ks.TableSequence(
        frame,
        "text",
        tokenizer=lambda text: [ord(letter) - 96 for letter in text],
        transform=lambda x, _: (x[:-1], x[1:]),
        **options,
        **HERE,
    )
    steps = np.concatenate([np.diff(list(text.encode())) for text in frame.text])
    assert passing((None,), "mae").evaluate(data, verbose=0) == pytest.approx(steps.mean())


def test_several_outputs_weights_and_other_data_afterwards():
    inputs = keras.Input((None, 3))
    model = keras.Model(inputs, {"tags": inputs * 1, "first": inputs[:, 0, :1]})
    model.compile("sgd", {"tags": SPARSE, "first": "mae"}, metrics={"tags": "accuracy"})
    labels = [{"tags": tags, "first": np.float32([0])} for tags in TAGS]
    scores = model.evaluate(tagged(labels, batch_size=5), verbose=0, return_dict=True)
    first = np.mean([chances[0, 0] for chances in CHANCES])
    expected = {"loss": ENTROPY + first, "first_loss": first, "tags_loss": ENTROPY}
    assert scores == pytest.approx({**expected, "tags_accuracy": ACCURACY}, rel=1e-5)
    arrays = {"tags": ALL_TAGS[None], "first": np.zeros((1, 1))}
    scores = model.evaluate(ALL_CHANCES[None], arrays, verbose=0, return_dict=True)
    assert scores["tags_loss"] == pytest.approx(ENTROPY, rel=1e-5)


@on_each_backend
def test_class_weights_weigh_each_token(tmp_path):
    model = passing((None, 3), SPARSE)
    loss = model.fit(tagged(), class_weight={1: 3.0}, verbose=0).history["loss"][0]
    each = -np.log(ALL_CHANCES[np.arange(len(ALL_TAGS)), ALL_TAGS])
    assert loss == pytest.approx(np.mean(each * np.where(ALL_TAGS == 1, 3, 1)), rel=1e-5)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.evaluate(tagged(), verbose=0) == pytest.approx(ENTROPY, rel=1e-5)


@on_each_backend
@pytest.mark.parametrize("loss", [keras.losses.CTC(), "ctc"], ids=["class", "name"])
def test_ctc_gets_0_for_padding(loss):
    logits = RNG.normal(size=(2, 12, 6)).astype("float32")
    model = passing((12, 6), loss)
    expected = model.evaluate(logits, np.int32([[3, 0, 0, 0], [2, 5, 4, 1]]), verbose=0)
    data = tagged([np.int32([3]), np.int32([2, 5, 4, 1])], logits)
    assert model.evaluate(data.to_tf_dataset(), verbose=0) == pytest.approx(expected, rel=1e-4)
    with pytest.raises(ValueError, match="Number the classes from 1"):
        model.evaluate(tagged([np.int32([3]), np.int32([0, 5, 4])], logits), verbose=0)


def test_padding_behind_steps_of_tf_data_is_ignored_by_the_loss_or_refused():
    data = tagged(batch_size=5).to_tf_dataset().map(lambda x, y: (x, y))
    with pytest.raises(ValueError, match="Give the model the sequence itself"):
        passing((None, 3), SPARSE).evaluate(data, verbose=0)
    model = passing((None, 3), keras.losses.SparseCategoricalCrossentropy(ignore_class=-1))
    assert model.evaluate(data, verbose=0) == pytest.approx(ENTROPY, rel=1e-5)


def scenes(folder, **options):
    """Three quarters of each mask are class 1, and the others class 0 or what is given."""
    for name, shape in (("wide", (4, 16)), ("tall", (16, 4))):
        mask = np.ones(shape, np.uint8)
        mask.flat[:16] = options.get("ignore_index", 0)
        save_image(folder / "images" / f"{name}.png", np.full((*shape, 3), 200, np.uint8))
        save_image(folder / "masks" / f"{name}.png", mask)
    return ks.SegmentationSequence(folder / "images", folder / "masks", **options, **HERE)


def constant(chances, loss, data_format="channels_last", **options):
    shape = (None, None, 3) if data_format == "channels_last" else (3, None, None)
    layers = [keras.layers.Permute((2, 3, 1))] if data_format == "channels_first" else []
    model = keras.Sequential([keras.Input(shape), *layers, keras.layers.Dense(len(chances))])
    model.set_weights([np.zeros((3, len(chances))), np.float32(chances)])
    model.compile(keras.optimizers.SGD(0.0), loss, **options)
    return model


BARS = {"image_size": 16, "pad_to_aspect_ratio": True}
PADDINGS = {"bars": BARS, "batch": {"image_size": None, "pad_to_largest": True}}
PIXEL_ENTROPY = -(0.75 * np.log(0.9) + 0.25 * np.log(0.1))


@on_each_backend
@pytest.mark.parametrize("padding", PADDINGS)
def test_padded_masks(tmp_path, padding):
    overlap = keras.metrics.MeanIoU(2, sparse_y_pred=False)
    model = constant([0.1, 0.9], SPARSE, metrics=["accuracy", overlap])
    scores = model.evaluate(scenes(tmp_path, **PADDINGS[padding]), verbose=0)
    assert scores == pytest.approx([PIXEL_ENTROPY, 0.75, 0.75 / 2], rel=1e-5)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [("binary_crossentropy", PIXEL_ENTROPY), ("dice", 1 - 2 * 0.9 * 0.75 / (0.9 + 0.75))],
)
def test_binary_masks_with_bars(tmp_path, loss, expected):
    model = constant([0.9], loss, metrics=[keras.metrics.Precision()])
    assert model.evaluate(scenes(tmp_path, **BARS), verbose=0) == pytest.approx(
        [expected, 0.75], rel=1e-5
    )


@on_each_backend
def test_ignored_pixels_need_no_ignore_class(tmp_path):
    model = constant([0.1, 0.9], SPARSE, metrics=["accuracy"])
    data = scenes(tmp_path, **BARS, ignore_index=255)
    assert model.evaluate(data, verbose=0) == pytest.approx([-np.log(0.9), 1], rel=1e-5)


def test_bars_in_a_mask_that_serves_two_outputs(tmp_path):
    inner = constant([0.1, 0.9], SPARSE)
    model = keras.Model(inner.inputs[0], [inner.outputs[0] * 1, inner.outputs[0] * 1])
    model.compile("sgd", [SPARSE, SPARSE])
    data = scenes(tmp_path, **BARS, transform=lambda x, y: (x, (y, y)))
    assert model.evaluate(data, verbose=0)[0] == pytest.approx(2 * PIXEL_ENTROPY, rel=1e-5)


def test_corners_that_a_rotation_fills(tmp_path):
    save_image(tmp_path / "images/a.png", np.full((16, 16, 3), 200, np.uint8))
    save_image(tmp_path / "masks/a.png", np.ones((16, 16), np.uint8))
    turn = keras.layers.RandomRotation((0.125, 0.125), fill_mode="constant")
    data = ks.SegmentationSequence(
        tmp_path / "images", tmp_path / "masks", 16, batch_augment=turn, **HERE
    )
    assert set(data[0][1].flat) == {-1, 1}
    history = constant([0.1, 0.9], SPARSE, metrics=["accuracy"]).fit(data, verbose=0).history
    assert history["loss"] + history["accuracy"] == pytest.approx([-np.log(0.9), 1], rel=1e-5)


@pytest.mark.parametrize("step", ["transform", "batch_transform"])
def test_a_function_may_not_make_a_class_of_the_bars(tmp_path, step):
    def one_hot(x, y):
        return x, np.eye(2, dtype="float32")[y[..., 0]]

    def keeping_bars(x, y):
        return x, np.where(y < 0, -1, one_hot(x, y)[1])

    with pytest.raises(ValueError, match="bars or corners of a mask"):
        scenes(tmp_path, **BARS, **{step: one_hot})[0]
    model = constant([0.1, 0.9], "categorical_crossentropy")
    score = model.evaluate(scenes(tmp_path, **BARS, **{step: keeping_bars}), verbose=0)
    assert score == pytest.approx(PIXEL_ENTROPY, rel=1e-5)


def own_dice(y_true, y_pred):
    labels = keras.ops.cast(y_true, "float32")
    return 1 - 2 * keras.ops.sum(labels * y_pred) / keras.ops.sum(labels + y_pred)


@on_each_backend
def test_a_users_function_that_would_pool_the_padding_is_refused(tmp_path):
    def of_keras(y_true, y_pred):
        return keras.losses.Dice()(y_true, y_pred)

    def mean_entropy(y_true, y_pred):
        return keras.ops.mean(keras.losses.sparse_categorical_crossentropy(y_true, y_pred))

    data, dice = scenes(tmp_path, **BARS), 1 - 2 * 0.9 * 0.75 / (0.9 + 0.75)
    for model in (constant([0.9], own_dice), constant([0.9], "dice", metrics=[own_dice])):
        with pytest.raises(ValueError, match="`own_dice` pools over positions"):
            model.fit(data, verbose=0)
    late = [1] * 6 + [0, 1]  # Only the last batch has padding.
    tags = tagged([TAGS[at] for at in late], [CHANCES[at] for at in late], pad_value=0)
    with pytest.raises(ValueError, match="`mean_entropy` pools over positions"):
        passing((None, 3), mean_entropy).evaluate(tags, verbose=0)
    model = constant([0.9], of_keras, metrics=[of_keras])
    assert model.evaluate(data, verbose=0) == pytest.approx([dice, dice], rel=1e-5)
    unpadded = scenes(tmp_path, image_size=None, batch_size=1)
    assert constant([0.9], own_dice).evaluate(unpadded, verbose=0) == pytest.approx(dice, rel=1e-5)
