"""Prompts and answers, packed into the windows of a language model."""

import itertools

import keras
import numpy as np
import pandas as pd
import pytest
import transformers

import keras_stream as ks
from tests.support.helpers import ORDERED, as_bytes
from tests.support.tables import write

COLUMNS = ("prompt", "answer")
START, END, PAD = 1, 2, 3


def with_start(text):
    return [START, *text.encode()]


def made_up(count):
    rng = np.random.default_rng(0)
    return {
        "prompt": [f"{number}{'?' * rng.integers(1, 12)}" for number in range(count)],
        "answer": ["".join(rng.choice(list("abc"), rng.integers(1, 12))) for _ in range(count)],
    }


def packed(table, length=40, **options):
    options = {"tokenizer": with_start, "end_token": END, "pad_value": PAD, **ORDERED, **options}
    table = pd.DataFrame(table) if isinstance(table, dict) else table
    return ks.TokenSequence(table, length, column=COLUMNS, **options)


def examples_in(seq):
    """Each prompt with its answer, which only the weights tell apart."""
    found = []
    for batch in seq:
        for x, y, weights in zip(*batch, strict=True):
            assert (x[1:] == y[:-1]).all()
            ids, counts = np.append(x[0], y), np.append(0, weights)
            assert not counts[ids == PAD].any()
            for places in np.split(np.flatnonzero(ids != PAD), np.flatnonzero(ids == START)[1:]):
                prompt, answer = (ids[places][counts[places] == it].tolist() for it in (0, 1))
                assert (prompt[0], answer[-1]) == (START, END)
                found.append((bytes(prompt[1:]).decode(), bytes(answer[:-1]).decode()))
    return found


def test_each_example_comes_once_and_whole_on_one_side_of_a_split(tmp_path):
    table = made_up(600)
    path = write(tmp_path / "data.jsonl", table)
    seq = packed(path, workers=1)
    train, validation = seq.split(0.25)
    expected = sorted(zip(*table.values(), strict=True))
    assert sorted(examples_in(train) + examples_in(validation)) == expected
    assert np.mean(np.concatenate([y != PAD for _, y, _ in seq])) > 0.9
    assert as_bytes(seq) == as_bytes(packed(path)) == as_bytes(seq.like(pd.DataFrame(table)))
    assert as_bytes(seq) == as_bytes(packed(table, transform=lambda *sample: sample))


def test_special_tokens_come_once_and_no_token_spans_the_boundary():
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "a", "b", "ab"]
    tokenizer = transformers.RobertaTokenizer(
        {it: at for at, it in enumerate(pieces)}, [("a", "b")]
    )
    assert tokenizer("aba" + "bab")["input_ids"] == [0, 7, 7, 7, 2]
    for prompt, answer in [("aba", "bab"), ("<s>aba", "bab</s>")]:
        table = {"prompt": [prompt], "answer": [answer]}
        x, y, weights = packed(table, 7, tokenizer=tokenizer, end_token=None, pad_value=None)[0]
        assert x.tolist() == [[0, 7, 5, 6, 7, 2, 1]]
        assert (y.tolist(), weights.tolist()) == ([[7, 5, 6, 7, 2, 1, 1]], [[0, 0, 1, 1, 1, 0, 0]])


def test_examples_that_are_too_long_or_have_no_answer_are_refused_or_counted(tmp_path):
    table = {"prompt": ["a", "b" * 9, "c"], "answer": ["x", "y", "z"]}
    with pytest.raises(ks.KerasStreamError, match=r"(?s)in row 1, has 12 tokens.*length=11"):
        packed(table, 10)
    assert len(examples_in(packed(table, 11))) == 3
    path = write(tmp_path / "data.jsonl", table | {"answer": ["x", "y", None]})
    with pytest.raises(ks.KerasStreamError, match=r"Row 2 of .* has no answer"):
        packed(path, 11)
    for _ in range(2):  # The second time, the windows are already stored.
        with pytest.warns(ks.KerasStreamWarning, match="Left out 2 examples"):
            assert examples_in(packed(path, 10, on_error="skip")) == [("a", "x")]
    with pytest.raises(ks.KerasStreamError, match="has no examples"):
        packed(path, 2, on_error="skip")
    with pytest.raises(ks.KerasStreamError, match="end_token"):
        packed(table, end_token=None)
    with pytest.raises(ks.KerasStreamError, match="two names"):
        ks.TokenSequence(path, 8, tokenizer=with_start, column=(*COLUMNS, "more"))


@pytest.mark.backends
@pytest.mark.parametrize("is_joined", [False, True])
def test_scores_are_means_over_the_tokens_of_answers(is_joined):
    table = made_up(20)
    seq = packed(table, batch_size=4)
    if is_joined:
        seq = ks.concat([seq, packed(table, batch_size=4)])
    logits = np.random.default_rng(0).normal(size=(128, 128))
    logits[:, ord("a")] += 3
    model = keras.Sequential([keras.Input((40,), dtype="int32"), keras.layers.Embedding(128, 128)])
    model.set_weights([logits])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.0), loss, metrics=["acc"])
    steps = []
    for prompt, answer in zip(*table.values(), strict=True):
        ids = [*(prompt[-1] + answer).encode(), END]
        steps += itertools.pairwise(ids)
    before, after = np.transpose(steps)
    losses = np.log(np.exp(logits).sum(axis=1))[before] - logits[before, after]
    expected = pytest.approx([losses.mean(), (logits.argmax(axis=1)[before] == after).mean()], 1e-4)
    assert model.evaluate(seq, verbose=0) == expected
    history = model.fit(seq, verbose=0).history
    assert history["loss"] + history["acc"] == expected
