"""`pad_value`, and batches that padding makes too large."""

import keras
import numpy as np
import pytest
import soundfile

import keras_stream as ks
from tests.support.helpers import ORDERED, read, save_image

SAMPLES = [(np.ones(n, np.float32), np.ones(n, np.int32), np.ones(n)) for n in (1, 2)]


def padded(samples=SAMPLES, **options):
    return ks.StreamSequence(samples, pad_to_largest=True, **ORDERED, **options)


def fills(batch):
    return [leaf[0].flat[-1] for leaf in keras.tree.flatten(batch)]


@pytest.mark.parametrize(
    ("pad_value", "expected"),
    [(None, [0, -1, 0]), (7, [7, 7, 0]), ({"y": 0}, [0, 0, 0]), ({"x": -0.5}, [-0.5, -1, 0])],
)
def test_a_value_for_all_or_by_part(pad_value, expected):
    assert fills(padded(pad_value=pad_value)[0]) == expected
    assert fills(ks.ZipSequence(padded(pad_value=pad_value), padded())[0]) == [*expected, 0, -1, 0]
    assert fills(ks.ZipSequence(padded(), padded(), pad_value=pad_value)[0]) == expected * 2


def test_a_zip_adds_its_values_to_those_of_its_sides():
    data = ks.ZipSequence(padded(pad_value={"y": 0}), padded(), pad_value={"x": 5})
    assert fills(data[0]) == [5, 0, 0, 5, -1, 0]


def test_every_kind_of_sequence_takes_it(tmp_path):
    for n in (1, 2):
        soundfile.write(tmp_path / f"{n}.wav", np.zeros(n), 8000)
        np.savez(tmp_path / f"{n}.npz", a=np.zeros(n), b=np.zeros(n, int))
        save_image(tmp_path / f"images/{n}.png", np.zeros((n, n, 3), np.uint8))
        save_image(tmp_path / f"masks/{n}.png", np.zeros((n, n), np.uint8))
    shards = ks.write_tfrecords([{"a": x, "b": y} for x, y, _ in SAMPLES], tmp_path / "shards")
    pairs, options = (tmp_path / "images", tmp_path / "masks", None), {**ORDERED, "pad_value": 1}
    sequences = [
        ks.AudioFolderSequence(tmp_path, labels=None, **options),
        ks.AudioListSequence([tmp_path / "1.wav"], output_sequence_length=4, **options),
        ks.ArrayFilesSequence(tmp_path / "*.npz", "a", "b", **options),
        ks.ImageFolderSequence(pairs[0], None, image_size=None, pad_to_largest=True, **options),
        ks.SegmentationSequence(*pairs, pad_to_largest=True, **options),
    ]
    assert {fill for data in sequences for fill in fills(data[0])} == {1}
    ignoring = ks.SegmentationSequence(*pairs, ignore_index=255, pad_to_largest=True, **options)
    assert fills(ignoring[0]) == [1, 255, 0]
    for transform in (None, lambda x, y: (x, y)):  # Records are padded in two places.
        assert fills(read(shards, "a", "b", pad_value=5, transform=transform)[0]) == [5, 5]
        assert fills(read(shards, "a", "b", pad_value={"b": 5}, transform=transform)[0]) == [0, 5]
    own = {"b": ks.Feature("int32", (None,), pad_value=9)}
    assert fills(read(shards, "a", "b", own, pad_value=5)[0]) == [5, 9]


@pytest.mark.parametrize(
    ("pad_value", "message"),
    [
        (0.5, "y cannot be padded: the value 0.5 does not fit in int32"),
        ({"labels": 0}, "names 'labels', but the parts"),
        ([0, 0], "must be a number"),
        ("x", "all parts are numbers"),
    ],
)
def test_values_that_cannot_work_are_refused(pad_value, message):
    with pytest.raises(ValueError, match=message):
        padded(pad_value=pad_value, on_error="skip")[0]


def test_a_batch_too_large_for_memory_names_the_sample(monkeypatch):
    monkeypatch.setattr("keras_stream.loader.worker.collate.usable_memory", lambda: 1 << 20)
    for at in (0, 5):
        samples = [(np.zeros(30_000 if n == at else 1),) for n in range(8)]
        with pytest.raises(MemoryError, match=rf"1\.9 MB, because sample '{at}' has shape"):
            padded(samples, on_error="skip")[0]
