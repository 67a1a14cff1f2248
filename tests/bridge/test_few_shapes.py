"""A model that is compiled for each shape gets few of them, and the results of an eager one."""

import keras
import numpy as np
import pandas as pd
import pytest
import soundfile
from keras import layers, ops

import keras_stream as ks
from keras_stream.bridge.handover import Handover
from keras_stream.bridge.shapes import rungs_up_to

SPARSE = "sparse_categorical_crossentropy"
RNG = np.random.default_rng(0)
LENGTHS = RNG.permutation(np.arange(17, 41))
TEXTS = ["".join(RNG.choice(list("abcdefg"), length)) for length in LENGTHS]


def letters(text):
    return [ord(letter) - 96 for letter in text]


def texts(y="label", texts=TEXTS, **options):
    frame = pd.DataFrame({"text": texts, "label": np.arange(len(texts)) % 2})
    frame["tags"] = [np.int32(letters(text)) % 2 for text in texts]
    frame["words"] = [np.int32(letters(text[::3])) for text in texts]
    options = {"tokenizer": letters, "batch_size": 2, "shuffle": False, **options}
    return ks.TableSequence(frame, "text", y, workers=0, verbose=False, **options)


def padded_on(side):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: n for n, c in enumerate("_abcdefg")}, [])
    )
    tokenizer.enable_padding(direction=side)
    return tokenizer


@pytest.fixture
def handed(monkeypatch):
    """The length of the first input in each batch that a model gets."""
    lengths, hand_out = [], Handover.hand_out

    def noting(handover, ready):
        lengths.append(keras.tree.flatten(ready.batch)[0].shape[1])
        return hand_out(handover, ready)

    monkeypatch.setattr(Handover, "hand_out", noting)
    return lengths


def compiled(model, loss=SPARSE, rate=0.0, **options):
    model.compile(keras.optimizers.SGD(rate), loss, **{"jit_compile": True, **options})
    return model


def network(*middle, masks=True, width=2, shape=(None,)):
    first = [keras.Input(shape, dtype="int32")] if shape else []
    embedding = layers.Embedding(8, 4, "glorot_normal", mask_zero=masks)
    return keras.Sequential([*first, embedding, *middle, layers.Dense(width, "softmax")])


def classifier(*middle, **options):
    return network(*middle, layers.GlobalAveragePooling1D(), **options)


def lengths_of(data):
    return [keras.tree.flatten(batch)[0].shape[1] for batch in data]


def assert_scores_stay(model, data, handed, loss=SPARSE, **options):
    """The model gets few shapes, and the scores that it gets uncompiled, on the plain batches."""
    plain = compiled(model, loss, jit_compile=False, **options).evaluate(data, verbose=0)
    assert handed == lengths_of(data)
    handed.clear()
    scores = compiled(model, loss, **options).evaluate(data, verbose=0)
    assert len(set(handed)) <= 4 < len(set(lengths_of(data)))
    assert scores == pytest.approx(plain, rel=1e-4)


def test_the_ladder_wastes_at_most_a_quarter():
    rungs = np.array(rungs_up_to(500_000))
    assert rungs[:11].tolist() == [8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112]
    assert (rungs[4:] / rungs[3:-1]).max() == 1.25


@pytest.mark.backends
@pytest.mark.skipif(keras.backend.backend() != "jax", reason="only JAX traces for each shape")
def test_training_traces_a_few_times():
    traced = []

    class Counting(layers.Layer):
        def call(self, x, training=False):
            traced.extend([x.shape[1]] * bool(training))
            return x

    data = texts(shuffle=True, seed=0)
    model = compiled(classifier(Counting(), masks=False, shape=None))
    model.fit(data, epochs=3, verbose=0)
    assert set(traced) <= {24, 32, 40} and len(traced) <= 4
    assert set(lengths_of(data)) - {24, 32, 40}


@pytest.mark.parametrize("batch_size", [1, 2])
def test_a_masking_model_learns_and_predicts_the_same(batch_size, handed):
    data, model = texts(texts=TEXTS[: 4 * batch_size], batch_size=batch_size), classifier()
    start, results = model.get_weights(), []
    for jit_compile in (False, True):
        handed.clear()
        model.set_weights(start)
        compiled(model, rate=0.5, jit_compile=jit_compile).fit(data, shuffle=False, verbose=0)
        results.append([*model.get_weights(), model.predict(data, verbose=0)])
    assert set(handed) <= {24, 32, LENGTHS[: 4 * batch_size].max()}
    for plain, rounded in zip(*results, strict=True):
        np.testing.assert_allclose(rounded, plain, atol=1e-5)


def test_labels_for_each_token(handed):
    model = network(masks=False, shape=None)
    assert_scores_stay(model, texts("tags"), handed, metrics=["accuracy"])
    weighed = [
        compiled(model, jit_compile=jit).fit(texts("tags"), class_weight={1: 3}, verbose=0)
        for jit in (False, True)
    ]
    assert weighed[1].history["loss"] == pytest.approx(weighed[0].history["loss"], rel=1e-4)


@pytest.mark.parametrize("side", ["right", "left"])
def test_next_tokens_that_a_function_takes_from_the_batch(side, handed):
    tokenizer = padded_on(side)
    data = texts(
        None, tokenizer=tokenizer, batch_size=3, batch_transform=lambda x, _: (x[:, :-1], x[:, 1:])
    )
    assert_scores_stay(network(masks=False, width=8), data, handed, metrics=["accuracy"])


def test_a_padding_mask_is_lengthened_with_its_ids(handed):
    inputs = {name: keras.Input((None,), name=name) for name in ("padding_mask", "token_ids")}
    embedded = layers.Embedding(8, 4, "glorot_normal")(inputs["token_ids"])
    pooled = ops.sum(embedded * inputs["padding_mask"][..., None], axis=1)
    model = keras.Model(inputs, layers.Dense(2, "softmax")(pooled))
    assert_scores_stay(model, texts(padding_mask=True, pad_value=3), handed)


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@pytest.mark.parametrize(
    "make",
    [
        lambda: classifier(masks=False),
        lambda: network(layers.Conv1D(4, 3), layers.GlobalMaxPooling1D()),
    ],
    ids=["no mask", "a mask that is lost"],
)
def test_a_model_that_sees_padding_is_scored_without_more(make, handed):
    data, model = texts(texts=TEXTS[:8]), compiled(make())
    model.evaluate(data, verbose=0)
    assert handed == lengths_of(data)


@pytest.mark.parametrize(
    "options",
    [
        {"texts": TEXTS[:4], "batch_size": 1},
        {"texts": [text for text in TEXTS[:4] for _ in range(2)]},
        {"tokenizer": lambda text: (letters(text) + [0] * 43)[:43]},
    ],
    ids=["single rows", "equal rows", "one length"],
)
def test_no_padding_is_added_that_an_unmasked_model_would_learn_from(options, handed):
    data = texts(**options)
    compiled(classifier(masks=False)).fit(data, shuffle=False, verbose=0)
    assert handed == lengths_of(data)


@pytest.mark.backends
@pytest.mark.skipif(keras.backend.backend() == "torch", reason="compiling takes too long")
def test_a_position_table_is_never_passed(handed):
    class Positions(layers.Layer):
        def build(self, shape):
            self.table = self.add_weight((39, 4))

        def call(self, x):  # As in RoBERTa, the first rows are not used.
            return x + self.table[2:][: ops.shape(x)[1]]

        def compute_output_shape(self, shape):
            return shape

    # The sample that settles the lengths misses the longest text.
    data = texts(texts=["ab" * 8, "a" * 35, *["abc" * 11, "b" * 20] * 70])
    compiled(classifier(Positions(), masks=False)).fit(data, verbose=0)
    assert set(handed) == {33, 37}


def test_a_model_without_an_input_is_built_to_be_tried(handed):
    data = texts(None, TEXTS[:12], batch_size=3, batch_transform=lambda x, _: (x[:, :-1], x[:, 1:]))
    model = compiled(network(masks=False, width=8, shape=None))
    history = model.fit(data, validation_data=data, verbose=0).history
    assert history["loss"] == pytest.approx(history["val_loss"], rel=1e-4)
    assert set(handed) <= {24, 32, LENGTHS[:12].max() - 1}


def test_ctc_gets_longer_labels_but_no_more_frames_to_score(handed):
    data = texts("words", TEXTS[:8])
    model = network(masks=False, width=8)
    plain = compiled(model, "ctc", jit_compile=False).evaluate(data, verbose=0)
    assert compiled(model, "ctc").evaluate(data, verbose=0) == pytest.approx(plain, rel=1e-4)
    assert handed == 2 * lengths_of(data)


def test_predictions_for_each_token_keep_their_lengths():
    data, model = texts(texts=TEXTS[:8]), compiled(network())
    predictions = ks.predict(model, data, verbose=False)
    assert [len(row) for row in predictions.values] == LENGTHS[:8].tolist()


def test_audio_has_the_same_few_lengths_wherever_training_begins(tmp_path, handed):
    for number, length in enumerate(LENGTHS * 10 + 1):
        (tmp_path / f"class{number % 2}").mkdir(exist_ok=True)
        soundfile.write(tmp_path / f"class{number % 2}/{number}.wav", RNG.random(length), 8000)
    for first_epoch in (0, 1):
        data = ks.AudioFolderSequence(tmp_path, batch_size=3, seed=1, workers=0, verbose=False)
        front = [keras.Input((None, 1)), layers.Conv1D(2, 9, 4), layers.GlobalMaxPooling1D()]
        model = compiled(keras.Sequential([*front, layers.Dense(2, "softmax")]))
        model.fit(data, epochs=2, initial_epoch=first_epoch, verbose=0)
    assert set(handed) <= {224, 256, 320, 384, 401}
    assert handed[8:16] == handed[16:]


def first_position(ids):
    return (ids > 0).argmax(axis=1)


@pytest.mark.parametrize(
    ("side", "option", "measure", "is_rounded"),
    [
        ("left", "batch_transform", first_position, False),
        ("left", "batch_augment", first_position, False),
        ("right", "batch_transform", lambda ids: (ids > 0).mean(axis=1), False),
        ("right", "batch_augment", lambda ids: (ids > 0).mean(axis=1), False),
        ("left", "batch_transform", lambda ids: (ids > 0).sum(axis=1), True),
        ("left", "batch_transform", lambda ids: np.arange(len(ids)), True),
    ],
    ids=["position", "drawn position", "share", "drawn share", "length", "row"],
)
def test_what_a_function_has_measured_in_a_batch_stays_true(
    side, option, measure, is_rounded, monkeypatch
):
    batches, hand_out = [], Handover.hand_out
    monkeypatch.setattr(
        Handover, "hand_out", lambda own, ready: batches.append(ready.batch) or hand_out(own, ready)
    )
    function = {option: lambda x, y, rng=None: (x, measure(x))}
    data = texts(texts=TEXTS[:12], tokenizer=padded_on(side), batch_size=3, **function)
    compiled(classifier(), lambda y, p: ops.square(y - p[:, 0])).fit(data, shuffle=False, verbose=0)
    for ids, measured, *_ in batches:
        np.testing.assert_allclose(measured, measure(ids), rtol=1e-6)
    assert (lengths_of(batches) != lengths_of(data)) == is_rounded


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
def test_a_maximum_does_not_hide_that_the_model_sees_padding():
    model = compiled(network(layers.Lambda(lambda x: ops.max(x, axis=1), output_shape=(4,))))
    table, *others = model.get_weights()
    table[0], table[7] = table[1:7].min(axis=0), -1  # Padding shows only beside nothing but "g".
    model.set_weights([table, *others])
    data = texts(texts=["gabcdef" * 4 + "gabc", *["g" * 9, "g" * 11] * 4])
    plain = [ops.convert_to_numpy(model(x)) for x, _ in data]
    np.testing.assert_allclose(model.predict(data, verbose=0), np.concatenate(plain), atol=1e-6)


def test_batch_augment_that_leaves_the_other_parts_is_rounded(monkeypatch):
    batches, hand_out = [], Handover.hand_out
    monkeypatch.setattr(
        Handover, "hand_out", lambda own, ready: batches.append(ready.batch) or hand_out(own, ready)
    )
    data = texts(texts=TEXTS[:12], batch_size=3, batch_augment=lambda x, y, rng: (x, y))
    compiled(classifier()).fit(data, shuffle=False, verbose=0)
    assert lengths_of(batches) != lengths_of(data)
