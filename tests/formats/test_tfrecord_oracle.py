"""Our parsers and writer against TensorFlow's, on random and on public records."""

import json
import struct

import numpy as np
import pytest
import tensorflow as tf

import keras_stream as ks
from keras_stream.formats.tfrecord.messages import varint
from tests.support.helpers import mean_difference, read
from tests.support.records import both_ways, tf_example, tf_read, tf_write

NAMES = {"i": tf.int64, "f": tf.float32, "b": tf.string, "a/much/longer/\u00e9" * 9: tf.int64}
SPEC = {name: tf.io.VarLenFeature(dtype) for name, dtype in NAMES.items()}


def random_values(rng, dtype, most):
    count = rng.integers(0, most + 1)
    if dtype == tf.int64:
        return (rng.integers(-(2**63), 2**63, count) >> rng.integers(0, 64, count)).tolist()
    if dtype == tf.float32:
        return rng.normal(size=count).astype("float32").tolist()
    return [rng.bytes(rng.integers(0, 200)) for _ in range(min(count, 1 if most < 50 else 3))]


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def oddly_encoded(rng, sample):
    """Valid but rare protobuf: unpacked and split lists, any order, unknown fields."""

    def shuffled(parts):
        unknown = [
            b"\x78\x05",
            field(9, b"xyz"),
            b"\x7d" + bytes(4),
            b"\x79" + bytes(8),
            b"\x7b\x08\x01\x7c",
        ]
        parts = [*parts, *(unknown[n] for n in rng.integers(0, 5, rng.integers(0, 2)))]
        return b"".join(parts[n] for n in rng.permutation(len(parts)))

    def item(kind, value):
        if kind == 1:
            return field(1, value)
        content = struct.pack("<f", value) if kind == 2 else varint(value % 2**64)
        return (
            field(1, content)
            if rng.random() < 0.5
            else (b"\x0d" if kind == 2 else b"\x08") + content
        )

    entries = []
    for name, values in sample.items():
        kind = {tf.string: 1, tf.float32: 2, tf.int64: 3}[NAMES[name]]
        feature = shuffled([field(kind, b"".join(item(kind, value) for value in values))])
        pair = [field(1, name.encode()), field(2, feature)]
        entries.append(field(1, b"".join(pair[:: rng.choice([1, -1])])))
    return shuffled([field(1, shuffled(entries[:2])), field(1, shuffled(entries[2:]))])


def by_tensorflow(records):
    canonical = [tf.train.Example.FromString(record) for record in records]
    for example in canonical:
        example.DiscardUnknownFields()
    parsed = tf.io.parse_example([example.SerializeToString() for example in canonical], SPEC)
    return {name: tf.sparse.to_dense(value).numpy().tolist() for name, value in parsed.items()}


@pytest.mark.parametrize("seed", range(12))
def test_we_read_what_tensorflow_reads(tmp_path, seed):
    rng = np.random.default_rng(seed)
    records = []
    for _ in range(40):
        names = [name for name in NAMES if rng.random() < 0.9]
        sample = {name: random_values(rng, NAMES[name], (1, 4, 300)[seed % 3]) for name in names}
        odd = seed >= 6 and rng.random() < 0.5
        records.append(
            oddly_encoded(rng, sample)
            if odd
            else tf_example({n: v for n, v in sample.items() if v})
        )
    (x,) = both_ways(tf_write(tmp_path / "a", records), features=SPEC, batch_size=40)
    assert {name: value.tolist() for name, value in x.items()} == by_tensorflow(records)


@pytest.mark.parametrize("seed", range(4))
def test_tensorflow_reads_what_we_write(tmp_path, seed):
    rng = np.random.default_rng(seed)
    samples = [
        {name: random_values(rng, dtype, 60) for name, dtype in NAMES.items()} for _ in range(30)
    ]
    features = {name: ks.Feature(dtype, (None,)) for name, dtype in NAMES.items()}
    records = tf_read(ks.write_tfrecords(samples, tmp_path, features=features))
    for record, sample in zip(records, samples, strict=True):
        parsed = tf.io.parse_single_example(record, SPEC)
        assert {name: value.values.numpy().tolist() for name, value in parsed.items()} == sample


def test_ordinary_small_records_take_the_columnar_path(tmp_path, monkeypatch):
    samples = [{"n": 3**n, "v": [0.5] * n or [1.5], "t": b"x" * (n + 1)} for n in range(30)]
    data = read(tf_write(tmp_path / "a", samples))
    monkeypatch.setattr("keras_stream.formats.tfrecord.rows.parse_example", None)
    assert data[0][0]["n"].tolist() == [3**n for n in range(30)]


def stored_values(feature):
    kind = feature.WhichOneof("kind")
    return list(getattr(feature, kind).value) if kind else []


def assert_same(ours, stored):
    """`ours` is one unpadded sample of a feature, and `stored` its values in the record."""
    if ours.dtype == object:
        assert [v.encode() if isinstance(v, str) else v for v in ours.flat] == stored
    elif stored and isinstance(stored[0], bytes) and ours.ndim >= 3:
        images = [tf.io.decode_image(content, ours.shape[-1]) for content in stored]
        assert mean_difference(ours.ravel(), np.ravel(images)) < 2.5
    elif stored and isinstance(stored[0], bytes):
        assert ours.tobytes() == b"".join(stored)
    else:
        np.testing.assert_array_equal(ours.ravel(), stored)


def test_public_shards(public_data):
    folder = public_data / "tfrecord"
    facts = json.loads((folder / "FACTS.json").read_text())
    assert len(facts) >= 16
    for name, fact in facts.items():
        if "Example" not in fact["message_type"] or "ListWithContext" in fact["message_type"]:
            with pytest.raises(ValueError, match="holds no Examples"):
                read(folder / name)
            continue
        described = {
            **fact.get("features", {}),
            **fact.get("context", {}),
            **fact.get("feature_lists", {}),
        }
        features = {
            key: ks.Feature("uint8", (None, None) if "steps_min_max" in about else (None,))
            for key, about in described.items()
            if "raw" in about.get("content_guess", ())
        }
        names = [
            key for key, about in described.items() if set(about["kinds"]) - {None, "none", "None"}
        ]
        data = read(folder / name, names, features=features, default=0, batch_size=1)
        records = tf_read(folder / name, fact["compression"].replace("NONE", ""))
        assert data.num_samples == fact["records"] == len(records)
        for (x,), record in zip(data, records, strict=True):
            example = tf.train.SequenceExample.FromString(record)
            for key, ours in x.items():
                if key not in example.feature_lists.feature_list:
                    if stored := stored_values(example.context.feature[key]):
                        assert_same(ours[0, ...], stored)
                    else:
                        assert not any(ours.flat)
                    continue
                for at, step in enumerate(example.feature_lists.feature_list[key].feature):
                    stored, row = stored_values(step), ours[0, at, ...].ravel()
                    if stored:
                        assert_same(row if key in features else row[: len(stored)], stored)


def test_records_of_a_few_layouts_are_sliced_in_joined_batches(tmp_path, monkeypatch, any_workers):
    rng = np.random.default_rng(0)
    # Both lists take three bytes, so records of one size still differ in layout.
    pairs = [[[1, 300], [300, 1], [-1, 2]][n] for n in rng.integers(0, 3, 500)]
    samples = [{"n": pair, "f": [float(n)], "raw": rng.bytes(6)} for n, pair in enumerate(pairs)]
    features = {
        "n": ks.Feature("int16", (2,)),
        "f": ks.Feature("float32"),
        "raw": ks.Feature("uint16", (3,)),
    }
    data = read(
        tf_write(tmp_path / "a", samples),
        features=features,
        batch_size=7,
        shuffle=True,
        **any_workers,
    )
    for name in ("parse_example", "ExampleTable"):
        monkeypatch.setattr(f"keras_stream.formats.tfrecord.rows.{name}", None)
    batches = [x for (x,) in data]
    assert [len(x["f"]) for x in batches] == [7] * 71 + [3]
    rows = [row for x in batches for row in zip(x["f"].astype(int), x["n"], x["raw"], strict=True)]
    assert sorted(number for number, _, _ in rows) == list(range(500))
    assert all(
        (n.tolist(), raw.tobytes()) == (pairs[at], samples[at]["raw"]) for at, n, raw in rows
    )


def test_a_bad_record_in_joined_batches_costs_only_itself(tmp_path):
    path = tf_write(tmp_path / "a", [{"n": 300 if n == 150 else n % 200} for n in range(400)])
    options = {"cast": {"n": "uint8"}, "batch_size": 4, "workers": 1}
    with pytest.warns(ks.KerasStreamWarning, match="Skipped 1"):
        assert [len(x) for (x,) in read(path, "n", on_error="skip", **options)] == [4] * 37 + [
            3
        ] + [4] * 62
    seen = []
    with pytest.raises(ValueError, match="record 150"):
        seen.extend(read(path, "n", **options))
    assert len(seen) == 37
