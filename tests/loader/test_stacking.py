"""The quick ways into a batch give what reading and checking each sample would."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import keras_stream as ks
from keras_stream.errors import DataError
from keras_stream.source import ReadContext

COLUMNS = {
    "age": np.arange(50, dtype="int16"),
    "height": np.linspace(1, 2, 50, dtype="float32"),
    "pair": np.arange(100, dtype="float32").reshape(50, 2),
    "label": np.arange(50) % 3,
}
IN_ORDER = {"batch_size": 16, "shuffle": False, "workers": 0}


def table(folder, **options):
    columns = {name: list(it) if it.ndim > 1 else it for name, it in COLUMNS.items()}
    pq.write_table(pa.table(columns), folder / "rows.parquet")
    inputs = ["age", "height", "pair"]
    return ks.TableSequence(folder / "rows.parquet", inputs, "label", verbose=False, **options)


def arrays(_, **options):
    inputs = {name: COLUMNS[name] for name in ("age", "height", "pair")}
    return ks.ArraySequence(inputs, COLUMNS["label"], **options)


@pytest.mark.parametrize("make", [table, arrays])
def test_a_transform_gets_each_row_as_if_it_were_read_alone(tmp_path, make):
    seen = set()

    def older(x, y):
        seen.add(tuple((type(it), it.dtype, it.shape) for it in (*x.values(), y)))
        x["pair"] += 1
        return {**x, "age": x["age"] + np.int16(1)}, y

    data = make(tmp_path, transform=older, **IN_ORDER)
    for _ in range(2):
        x, y = zip(*data, strict=True)
        for name, added in {"age": 1, "height": 0, "pair": 1}.items():
            found = np.concatenate([batch[name] for batch in x])
            np.testing.assert_array_equal(found, COLUMNS[name] + added, strict=True)
        np.testing.assert_array_equal(np.concatenate(y), COLUMNS["label"])
    assert len(seen) == 1  # The first row of each batch is read alone.


def test_a_row_that_a_transform_refuses_is_the_only_one_skipped(tmp_path):
    def failing(x, y):
        return (x, y) if x["age"] != 5 else ({**x, "pair": [[1], [2, 3]]}, y)

    data = table(tmp_path, transform=failing, on_error="skip", **IN_ORDER)
    with pytest.warns(ks.KerasStreamWarning, match="Skipped 1"):
        batches = [x for x, _ in data]
    for name in ("age", "pair"):
        found = np.concatenate([x[name] for x in batches])
        np.testing.assert_array_equal(found, np.delete(COLUMNS[name], 5, axis=0))


@pytest.mark.parametrize(
    ("usual", "odd", "what"),
    [
        (np.float32(1), np.float64(1), "dtype"),
        (1, 1.5, "dtype"),
        (1, 2**63, "dtype"),
        (np.zeros(2, "int32"), np.zeros(2, "int64"), "dtype"),
        (np.zeros(2), np.zeros(1), "shape"),
        ({"a": 1}, {"b": 1}, "parts"),
        ({"a": 1}, {"a": 1, "b": 1}, "parts"),
        ((1, None), (1, 2), "parts"),
        ("text", 1, "dtype"),
    ],
)
def test_a_late_sample_that_differs_is_refused(usual, odd, what):
    def change(x, y):
        return odd if x == 5 else usual, y

    with pytest.raises(DataError, match=f"differ in the {what}"):
        ks.ArraySequence(np.arange(8), transform=change, **IN_ORDER)[0]


def test_samples_that_begin_to_differ_in_length_are_padded():
    def repeat(x, y):
        return {"number": x, "run": np.full(max(2, x), x)}, y

    data = ks.ArraySequence(np.arange(5), transform=repeat, pad_to_largest=True, **IN_ORDER)
    (batch,) = data[0]
    assert batch["number"].tolist() == [0, 1, 2, 3, 4]
    assert batch["run"][:, :4].tolist() == [
        [number] * max(2, number) + [0] * (4 - max(2, number)) for number in range(5)
    ]


@pytest.mark.parametrize("seed", [0, 7, 2**32, 2**48 - 5, 2**64 - 1, 2**64, 2**130])
@pytest.mark.parametrize("index", [0, 12, 2**32])
def test_a_sample_draws_what_its_spawn_key_gives(seed, index):
    ours = ReadContext(seed, pass_number=3, repeat=2).rng(index, stream=1)
    expected = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(1, 3, index, 2)))
    assert ours.random(4).tolist() == expected.random(4).tolist()
    assert ours.spawn(2)[1].random() == expected.spawn(2)[1].random()
