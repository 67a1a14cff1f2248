"""A model with known weights gets its known score from every kind of sequence.

Each kind holds samples whose values are all one number. The model gives that number back.
"""

import json
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import soundfile
from keras import ops

import keras_stream as ks
from tests.support.clips import all_frames, write_video
from tests.support.helpers import Numbered, image_folder, save_image
from tests.support.tables import encoded, tar

NUMBERS = np.arange(7)
CLASSES = np.int32([0, 0, 0, 0, 0, 1, 1])
PATHS = [f"photos/{'ab'[label]}/{number:03}.png" for number, label in enumerate(CLASSES)]


def spoil(x, y, rng):
    return x * 0 + 99, y


TRAINING = {
    "batch_size": 3,
    "drop_remainder": True,
    "shuffle": True,
    "augment": spoil,
    "workers": 0,
}


def photos():
    return image_folder(Path("photos"), {"a": 5, "b": 2}, (4, 4))


def files(suffix, write):
    paths = [
        Path("files", "ab"[label], f"{number}{suffix}") for number, label in enumerate(CLASSES)
    ]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path, number)
    return paths


def sounds():
    return files(".wav", lambda path, n: soundfile.write(path, np.full(8, n, "int16"), 8000))


def image_folders():
    return ks.ImageFolderSequence(photos(), image_size=4, balance=True, **TRAINING)


def image_lists():
    photos()
    return ks.ImageListSequence(PATHS, CLASSES, image_size=4, **TRAINING)


def segmentation():
    for number, label in enumerate(CLASSES):
        save_image(Path(f"masks/{number:03}.png"), np.full((4, 4), label, np.uint8))
    photos()
    return ks.SegmentationSequence(PATHS, "masks", 4, **TRAINING)


def detection():
    images = [{"id": n, "file_name": path} for n, path in enumerate(PATHS)]
    boxes = [
        {"id": n, "image_id": n, "category_id": label, "bbox": [0, 0, 2, 2]}
        for n, label in enumerate(CLASSES.tolist())
    ]
    names = [{"id": 0, "name": "a"}, {"id": 1, "name": "b"}]
    Path("boxes.json").write_text(
        json.dumps({"images": images, "annotations": boxes, "categories": names})
    )
    photos()
    return ks.DetectionSequence("boxes.json", ".", 4, **TRAINING)


def audio_folders():
    sounds()
    return ks.AudioFolderSequence("files", dtype="int16", **TRAINING)


def audio_lists():
    return ks.AudioListSequence(sounds(), CLASSES, dtype="int16", **TRAINING)


def text_folders():
    files(".txt", lambda path, number: path.write_text(f"{number} {number}"))
    return ks.TextFolderSequence(
        "files", tokenizer=lambda text: list(map(int, text.split())), **TRAINING
    )


def arrays():
    return ks.ArraySequence(np.float32(NUMBERS)[:, None], CLASSES, **TRAINING)


def array_files():
    files(".npy", lambda path, number: np.save(path, np.full(3, number, "float32")))
    return ks.ArrayFilesSequence("files", labels="inferred", **TRAINING)


def tables():
    pd.DataFrame({"n": NUMBERS, "kind": np.array(["a", "b"])[CLASSES]}).to_csv(
        "rows.csv", index=False
    )
    return ks.TableSequence("rows.csv", "n", "kind", **TRAINING)


def windows():
    return ks.WindowSequence(np.float32(NUMBERS)[:, None], CLASSES, 1, **TRAINING)


def records():
    rows = ({"n": int(n), "kind": int(label)} for n, label in enumerate(CLASSES))
    return ks.TFRecordSequence(ks.write_tfrecords(rows, "shards"), "n", "kind", **TRAINING)


def web_dataset():
    members = {}
    for number, label in enumerate(CLASSES):
        members[f"{number}.png"] = encoded(np.full((4, 4, 3), number, np.uint8), "PNG")
        members[f"{number}.cls"] = b"%d" % label
    tar("shard.tar", members)
    return ks.WebDatasetSequence("shard.tar", "png", "cls", **TRAINING)


def own_source():
    source = Numbered(7)
    source.labels = CLASSES
    return ks.StreamSequence(source, **TRAINING)


def concatenated():
    return ks.concat(arrays().subset(range(3)), own_source().subset(range(3, 7)))


def mixed():
    return ks.mix([arrays().subset(range(3)), arrays().subset(range(3, 7))], [9, 1], 30)


def zipped():
    return ks.ZipSequence(
        arrays(), own_source(), transform=lambda sides, _: (sides[0][0], sides[1][1])
    )


def means(values):
    values = ops.cast(values, "float32")
    return ops.mean(ops.reshape(values, (ops.shape(values)[0], -1)), axis=1)


class Distance(keras.Model):
    def call(self, x):
        return means(x)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return ops.mean(ops.abs(y_pred - means(y["labels"] if isinstance(y, dict) else y)))


def check(data, values, labels):
    model = Distance()
    model.compile(run_eagerly=True)
    assert model.predict(data, verbose=0) == pytest.approx(values, abs=1e-3)
    assert model.evaluate(data, verbose=0) == pytest.approx(
        np.abs(values - labels).mean(), abs=1e-3
    )


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


KINDS = [
    *(image_folders, image_lists, segmentation, detection, audio_folders, audio_lists),
    *(text_folders, arrays, array_files, tables, windows, records, web_dataset, own_source),
    *(concatenated, mixed, zipped),
]


@pytest.mark.backends
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind(kind):
    check(kind(), NUMBERS, CLASSES)


def test_tokens():
    np.arange(8, dtype="uint16").tofile("ids.bin")
    check(ks.TokenSequence("ids.bin", 1, "uint16", **TRAINING), NUMBERS, NUMBERS + 1)


def test_video():
    paths = files(".mp4", lambda path, number: write_video(path, count=number + 1))
    values = np.array([all_frames(path)[0].mean() for path in paths])
    options = {"frames": 1, "fps": 10, "random_window": True, "image_size": None, **TRAINING}
    check(ks.VideoFolderSequence("files", **options), values, CLASSES)
    check(ks.VideoListSequence(paths, CLASSES, **options), values, CLASSES)
