"""How the release made `fixtures`, and the sequences whose states it saved."""

from contextlib import suppress
from functools import partial

import h5py
import keras
import numpy as np
import zarr

import keras_stream as ks
from tests.release import inputs
from tests.release.inputs import FIXTURES, NAMES, NUMBERS, PHOTOS, SCANS, SOUNDS, X, Y

BACKEND = keras.backend.backend()
COMPRESSIONS = {"plain": None, "gzip": "GZIP", "zlib": "ZLIB"}
SHARDS = FIXTURES / "shards-plain"
BACKUP = FIXTURES / f"backup-{BACKEND}"
STEPS_BEFORE_BACKUP = 7


def seeded(kind):
    return partial(kind, batch_size=4, seed=7, workers=0)


stream, arrays = seeded(ks.StreamSequence), seeded(ks.ArraySequence)
array_files, records = seeded(ks.ArrayFilesSequence), seeded(ks.TFRecordSequence)
sounds, sound_list = seeded(ks.AudioFolderSequence), seeded(ks.AudioListSequence)
folder = partial(seeded(ks.ImageFolderSequence), image_size=None)
listed = partial(seeded(ks.ImageListSequence), image_size=None)
pairs = partial(seeded(ks.SegmentationSequence), image_size=None)
table = partial(seeded(ks.ImageListSequence.from_table), "photos.csv", "file", image_size=None)


def plain(count=12, first=0, **options):
    return stream(inputs.Plain(count, first), **options)


def labelled(count=12, first=0, **options):
    return stream(inputs.Labelled(count, first), **options)


TAGS = [["a", "bc"[n % 2]] for n in NUMBERS]
RESUMABLE = {
    "folder int": lambda: folder("photos"),
    "folder categorical": lambda: folder("photos", label_mode="categorical"),
    "folder binary": lambda: folder("photos", label_mode="binary"),
    "folder label_mode None": lambda: folder("photos", label_mode=None),
    "folder labels None": lambda: folder("photos", labels=None),
    "folder given labels": lambda: folder("photos", labels=[n % 3 for n in NUMBERS]),
    "folder class_names": lambda: folder("photos", class_names=["dog", "cat"]),
    "folder subset": lambda: folder("photos", validation_split=0.25, subset="training"),
    "folder of many": lambda: folder("many", labels=None, batch_size=100),
    "list unlabelled": lambda: listed(PHOTOS),
    "list names": lambda: listed(PHOTOS, NAMES),
    "list categorical": lambda: listed(PHOTOS, NAMES, label_mode="categorical"),
    "list binary": lambda: listed(PHOTOS, NAMES, label_mode="binary"),
    "list integers": lambda: listed(PHOTOS, [n % 3 for n in NUMBERS]),
    "list integers as floats": lambda: listed(PHOTOS, list(NUMBERS), label_mode="float"),
    "list floats": lambda: listed(PHOTOS, [n / 4 for n in NUMBERS]),
    "list rows": lambda: listed(PHOTOS, X),
    "list tags": lambda: listed(PHOTOS, TAGS),
    "list weights": lambda: listed(PHOTOS, NAMES, sample_weight=X[:, 1]),
    "list targets": lambda: listed(PHOTOS, inputs.TARGETS),
    "table unlabelled": table,
    "table names": lambda: table("name"),
    "table integers": lambda: table("number"),
    "table floats": lambda: table("real"),
    "table rows": lambda: table(["number", "real"]),
    "table tags": lambda: table("tags", label_separator=" "),
    "table weights": lambda: table("name", weight_column="weight"),
    "segmentation": lambda: pairs("images", "masks"),
    "segmentation lists": lambda: pairs(PHOTOS, inputs.MASKS),
    "segmentation weights": lambda: pairs("images", "masks", class_weight=[1, 3], ignore_index=2),
    "segmentation colors": lambda: pairs(
        "images", "colored", mask_suffix="_mask", colors=inputs.COLORS
    ),
    "audio folder": lambda: sounds("sounds"),
    "audio list": lambda: sound_list(SOUNDS, NAMES),
    "audio table": lambda: seeded(ks.AudioListSequence.from_table)("sounds.csv", "file", "name"),
    "audio bucket count": lambda: sounds("sounds", buckets=2),
    "audio bucket bounds": lambda: sounds("sounds", buckets=[30, 60]),
    "audio long windows": lambda: sounds(
        "long", labels=None, output_sequence_length=8, random_window=True
    ),
    "arrays x": lambda: arrays(X),
    "arrays weights": lambda: arrays(X, Y, X[:, 0]),
    "arrays nested": lambda: arrays({"b": X, "a": Y}, (Y, X)),
    "arrays npy": lambda: arrays("x.npy", "y.npy"),
    "arrays tall npy": lambda: arrays("tall.npy", batch_size=200),
    "arrays memmap": lambda: arrays(np.load("x.npy", mmap_mode="r"), Y),
    "arrays hdf5": lambda: arrays(*h5py.File("arrays.h5").values()),
    "arrays zarr": lambda: arrays(zarr.open_array("x.zarr", mode="r"), Y),
    "array files": lambda: array_files("scans"),
    "array files inferred": lambda: array_files("scans", labels="inferred"),
    "array files given labels": lambda: array_files(SCANS, labels=Y),
    "array files npz": lambda: array_files(FIXTURES / "npz", "scan", "label"),
    "array files npz dict": lambda: array_files(FIXTURES / "npz", y="label"),
    "records one x": lambda: records(SHARDS, "image", "label"),
    "records dict x": lambda: records(SHARDS, ["wave", "id"], ["label", "flag"], lengths=True),
    "records all": lambda: records(SHARDS, y="label", batch_size=10),
    "records weights": lambda: records(SHARDS, "id", "label", sample_weight="score"),
    "records gzip": lambda: records(FIXTURES / "shards-gzip", "depth"),
    "records layer": lambda: seeded(record_layer().read)(SHARDS, "label"),
    "source": plain,
    "source labels": labelled,
    "source file_paths": lambda: stream(inputs.Filed()),
    "source key": lambda: stream(inputs.Keyed()),
    "source version": lambda: stream(inputs.Versioned()),
    "source list": lambda: stream([(X[n], n % 2) for n in NUMBERS]),
    "source list of dicts": lambda: stream([{"x": X[n], "y": Y[n]} for n in NUMBERS]),
    "source array": lambda: stream(X),
    "no seed": lambda: plain(seed=None, augment=inputs.draw),
    "no shuffle": lambda: plain(shuffle=False),
    "no batches": lambda: plain(4, batch_size=None),
    "drop_remainder": lambda: plain(14, drop_remainder=True),
    "balance": lambda: labelled(balance=True, augment=inputs.draw),
    "host": lambda: listed(PHOTOS, NAMES, num_shards=2, shard_index=1),
    "zip": lambda: ks.ZipSequence(folder("photos"), plain(5)),
    "zip of zips": lambda: ks.ZipSequence(ks.ZipSequence(plain(), arrays(X)), labelled(5)),
    "zip split": lambda: ks.ZipSequence(folder("photos"), plain(8)).split(0.25)[0],
    "split training": lambda: folder("photos").split(0.25)[0],
    "split validation": lambda: records(SHARDS, "id", "label").split(0.5)[1],
    "ordered": lambda: labelled().ordered(),
}


def write_shards(compression, path):
    samples, names = map(inputs.record, range(20)), {"label": ["cat", "dog"]}
    return ks.write_tfrecords(samples, path, compression, shard_size=8000, class_names=names)


def write_blocks(compression, path):
    """One shard with several flushed blocks."""
    ks.write_tfrecords(({"x": np.full(80, n, np.int16)} for n in range(300)), path, compression)


def write_npz(path):
    path.mkdir()
    for n in range(6):
        np.savez(path / f"{n}.npz", scan=X[n:], extra=X[n], label=Y[n])


def record_layer():
    return ks.TFRecordLayer.from_files(SHARDS, ["depth", "wave", "image", "half", "flag"])


def write_layers(path):
    image = keras.Input((3, 4, 3), dtype="uint8", name="pixels")
    raw = keras.Input((8,), dtype="uint8", name="raw")
    adapted, reader = ks.layers.Normalize(), record_layer()
    adapted.adapt(np.stack([inputs.pixels(n, 3, 4) for n in NUMBERS]), verbose=False)
    stored = reader.make_input()
    outputs = {
        "adapted": adapted(image),
        "imagenet": ks.layers.Normalize.from_preset("imagenet")(image),
        "caffe": ks.layers.Normalize.from_preset("caffe")(image),
        "inverted": ks.layers.Normalize(0.5, 1.0, 2.0, invert=True)(image),
        "little": ks.layers.DecodeRaw("int16", (2, 2))(raw),
        "big": ks.layers.DecodeRaw("int32", byte_order="big")(raw),
        **reader(stored),
    }
    keras.Model({"pixels": image, "raw": raw, **stored}, outputs).save(path)


def write_served(path):
    files, examples = keras.Input((), dtype="string"), record_layer().make_input(serialized=True)
    decode = ks.layers.DecodeImage((2, 4), interpolation="nearest", crop_to_aspect_ratio=True)
    keras.Model([files, examples], [decode(files), record_layer()(examples)]).save(path)


class Stopped(Exception):
    pass


def train(backup=None, stop_after=None, start=0.1):
    """Three epochs of five steps. Returns the weights, the last losses and the steps run."""
    seq, steps = labelled(18, augment=inputs.draw), []

    def count(batch, logs):
        steps.append(batch)
        if len(steps) == stop_after:
            raise Stopped

    model = keras.Sequential(
        [
            keras.Input((2,)),
            ks.layers.Normalize(std=[10, 1000]),
            keras.layers.Dense(2, kernel_initializer=keras.initializers.Constant(start)),
            keras.layers.Dropout(1e-12, seed=0),  # It has a seed variable, but drops nothing.
            keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant([[1], [-2]])),
        ]
    )
    model.compile(keras.optimizers.Adam(0.05), "mse", metrics=["mae"])
    callbacks = [ks.callbacks.Resume(seq, backup, save_freq=1)] if backup else []
    callbacks.append(keras.callbacks.LambdaCallback(on_train_batch_end=count))
    history = model.fit(seq, epochs=3, callbacks=callbacks, verbose=0).history
    weights = [variable.numpy() for variable in model.trainable_weights]
    return {"weights": weights, "losses": history["loss"][-2:], "steps": len(steps)}


def write_backup(path):
    with suppress(Stopped):
        train(path, stop_after=STEPS_BEFORE_BACKUP)


WRITERS = {
    **{FIXTURES / f"shards-{k}": partial(write_shards, v) for k, v in COMPRESSIONS.items()},
    **{FIXTURES / f"blocks-{k}": partial(write_blocks, v) for k, v in COMPRESSIONS.items() if v},
    FIXTURES / "npz": write_npz,
    FIXTURES / "layers.keras": write_layers,
    **({FIXTURES / "served.keras": write_served} if BACKEND == "tensorflow" else {}),
    BACKUP: write_backup,
}
