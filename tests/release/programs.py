"""Named programs whose results must stay the same. They run in the folder of `write_inputs`."""

import gzip
import hashlib
import json
import os
import shutil
import struct
import tempfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np

import keras_stream as ks
from tests.release import inputs, stored
from tests.release.inputs import FIXTURES, NAMES, PHOTOS, SCANS, X, Y, draw
from tests.release.stored import (
    SHARDS,
    array_files,
    arrays,
    folder,
    labelled,
    listed,
    pairs,
    plain,
    records,
    sounds,
    stream,
)
from tests.support.models import recording_model


class Program(NamedTuple):
    run: Callable
    tolerance: float = 0
    backends: bool = False
    """Whether the backend has a part in the result, which is the same on all."""
    tensorflow_only: bool = False

    def result(self):
        return as_json(self.run())


PROGRAMS = {}


def program(**settings):
    def add(function):
        PROGRAMS[function.__name__.replace("_", " ")] = Program(function, **settings)
        return function

    return add


def family(title, observe, makers):
    """A program for each maker, which gives `observe(maker())`."""
    for name, make in makers.items():
        PROGRAMS[f"{title}: {name}"] = Program(lambda make=make: observe(make()))


def as_json(value):
    def plainly(leaf):
        return leaf.hex() if isinstance(leaf, bytes) else leaf.tolist()

    return json.loads(json.dumps(value, default=plainly))


def each_leaf(function, tree):
    if isinstance(tree, dict):
        return {name: each_leaf(function, part) for name, part in tree.items()}
    if isinstance(tree, tuple | list):
        return [each_leaf(function, part) for part in tree]
    return function(np.asarray(tree))


def digest(content):
    return hashlib.sha256(content).hexdigest()[:10]


def summary(array):
    content = digest(json.dumps(as_json(array)).encode())
    dtype = "string" if array.dtype.kind in "OSUT" else array.dtype
    return f"{dtype}{list(array.shape)} {content}"


def summaries(seq, passes=1):
    """The dtype, shape and digest of each array of each batch."""
    return each_leaf(summary, [list(seq) for _ in range(passes)])


def values(seq, passes=3):
    """The whole numbers in each batch of each pass."""
    with seq:
        return each_leaf(lambda a: a.astype(int).squeeze(), [list(seq) for _ in range(passes)])


def keys(seq):
    """The samples of a view, in the order of `ordered()`, and then one pass."""
    names = [Path(path).name for path in seq.file_paths or []]
    return [names, seq.labels, summaries(seq)]


# Stored files


def rest_of_run(seq, batches):
    """What `batches` has left of its pass, and the pass after it."""
    return each_leaf(summary, [list(batches), list(seq)])


def read_shards(path):
    seq = records(path, y="label", shuffle=False, batch_size=10)
    single = records(path, ["grid", "wave", "text", "blob"], shuffle=False, batch_size=None)
    return [seq.class_names, seq.labels, summaries(seq), list(single)[:6]]


def write_shards(compression):
    inflate = {None: bytes, "GZIP": gzip.decompress, "ZLIB": zlib.decompress}[compression]
    paths = map(Path, stored.write_shards(compression, tempfile.mkdtemp(dir=".")))
    return {path.name: digest(inflate(path.read_bytes())) for path in paths}


for name, compression in stored.COMPRESSIONS.items():
    PROGRAMS[f"stored shards: {name}"] = Program(partial(read_shards, FIXTURES / f"shards-{name}"))
    PROGRAMS[f"written shards: {name}"] = Program(partial(write_shards, compression))


@program()
def stored_blocks_are_read_in_place():
    read = partial(records, x="x", batch_size=150, inflate_limit=0)
    return [summaries(read(FIXTURES / f"blocks-{name}")) for name in ("gzip", "zlib")]


def typed(tensors):
    found = keras.tree.map_structure(keras.ops.convert_to_numpy, tensors)
    return each_leaf(lambda array: [array.dtype.name, array.shape, array.ravel()], found)


@program(tolerance=1e-4, backends=True)
def stored_layers():
    model = keras.saving.load_model(FIXTURES / "layers.keras")
    (reader,) = (layer for layer in model.layers if isinstance(layer, ks.TFRecordLayer))
    (batch,) = reader.read(SHARDS, batch_size=2, shuffle=False, workers=0)[1]
    image = np.stack([inputs.pixels(n, 3, 4) for n in (3, 200)])
    raw = np.arange(120, 136, dtype=np.uint8).reshape(2, 8)
    return typed(model({"pixels": image, "raw": raw, **batch}))


@program(tensorflow_only=True)
def stored_string_layers():
    shard = min(SHARDS.iterdir()).read_bytes()
    example = shard[12 : 12 + struct.unpack_from("<Q", shard)[0]]
    strings = [Path(PHOTOS[5]).read_bytes(), example]
    model = keras.saving.load_model(FIXTURES / "served.keras")
    return typed(model([keras.ops.convert_to_tensor([one], "string") for one in strings]))


@program(tolerance=1e-3, backends=True)
def stored_backup():
    """From other first weights, so that only the backup can lead to the unbroken run's."""
    return stored.train(
        shutil.copytree(stored.BACKUP, Path(tempfile.mkdtemp(dir="."), "b")), None, 9
    )


# Orders

family(
    "order",
    values,
    {
        "seed 0": lambda: plain(10, seed=0),
        "seed 7": lambda: plain(10),
        "large seed": lambda: plain(10, seed=2**70 + 1),
        "no shuffle": lambda: plain(10, shuffle=False),
        "no batches": lambda: plain(5, batch_size=None),
        "drop_remainder": lambda: plain(10, drop_remainder=True),
        "balance": lambda: labelled(20, balance=True),
        "balance, drop_remainder": lambda: labelled(14, balance=True, drop_remainder=True),
        "balance of a split": lambda: labelled(20, balance=True).split(0.25)[0],
        "balance of records": lambda: records(SHARDS, "id", "label", balance=True),
        "records": lambda: records(SHARDS, "id"),
        "augment": lambda: plain(6, augment=draw),
        "augment, no shuffle": lambda: plain(6, augment=draw, shuffle=False),
        "augment, balance": lambda: labelled(augment=draw, balance=True),
        "augment of a split": lambda: plain(augment=draw).split(0.5)[0],
        "augment is not in ordered": lambda: plain(6, augment=draw).ordered(),
        "augment on threads": lambda: plain(6, augment=draw, workers=2, use_multiprocessing=False),
        "global generators of workers": lambda: labelled(
            transform=inputs.draw_globally, augment=draw, workers=2
        ),
        "global generators, balance": lambda: labelled(
            transform=inputs.draw_globally, balance=True, workers=1
        ),
    },
)


def long_order(count):
    seq = arrays(np.arange(count, dtype=np.int32), batch_size=50_000)
    orders = [np.concatenate([x for (x,) in seq]) for _ in range(2)]
    return [[order[:8], digest(order.astype("<i4").tobytes())] for order in orders]


for count in (1000, 262_144, 262_145, 600_000):
    PROGRAMS[f"order: {count} samples"] = Program(partial(long_order, count))


@program()
def order_by_index():
    seq = plain(10)
    before = [seq[2], seq[0], seq[0]]
    seq.on_epoch_end()
    return [before, seq[0]]


@program(backends=True)
def order_follows_the_seed_of_keras():
    keras.utils.set_random_seed(3)
    first, second = plain(seed=None, augment=draw), plain(seed=None)
    zipped = ks.ZipSequence(plain(seed=None), plain(5, seed=None))
    return [values(seq, 2) for seq in (first, second, zipped)]


@program(backends=True)
def order_in_fit():
    model, recorder = recording_model()
    train, validation = labelled(14).split(0.3)
    for epochs in (2, 1):
        model.fit(train, validation_data=validation, epochs=epochs, verbose=0)
    return [recorder.seen(), recorder.seen(training=False), values(train, 1)]


@program(backends=True)
def order_in_fit_with_steps_per_epoch():
    model, recorder = recording_model()
    model.fit(labelled(16), epochs=2, steps_per_epoch=2, verbose=0)
    return recorder.seen()


family(
    "batches",
    partial(summaries, passes=2),
    {
        "bucket count": lambda: sounds("sounds", buckets=3, batch_size=2),
        "bucket bounds": lambda: sounds("sounds", buckets=[30, 50], batch_size=5),
        "buckets, balance": lambda: sounds("sounds", buckets=2, balance=True),
        "buckets, no shuffle": lambda: array_files("scans", buckets=3, shuffle=False),
        "buckets of array files": lambda: array_files("scans", buckets=[4, 8], batch_size=3),
        "buckets of records": lambda: records(SHARDS, "wave", "id", buckets=3, lengths=True),
        "buckets, drop_remainder": lambda: records(
            SHARDS, "wave", buckets=2, batch_size=6, drop_remainder=True
        ),
        "buckets of a host": lambda: records(
            SHARDS, "wave", buckets=2, num_shards=2, shard_index=1
        ),
    },
)

windows = partial(sounds, "sounds", output_sequence_length=2, random_window=True, dtype="int16")
family(
    "audio windows",
    values,
    {
        "random": windows,
        "balance": lambda: windows(balance=True),
        "augment": lambda: windows(augment=draw),
        "ordered": lambda: windows().ordered(),
    },
)


@program()
def augment_generator():
    def draws(x, y, rng):
        return rng.bit_generator.random_raw(2), y

    seq = plain(3, augment=draws)
    return [list(seq), list(seq)]


# Splits and shares

family(
    "split",
    lambda halves: [values(half, 1) for half in halves],
    {
        "unlabelled": lambda: plain(20).split(0.3),
        "stratified": lambda: labelled(23).split(0.3),
        "not stratified": lambda: labelled(23).split(0.3, stratify=False),
        "seed": lambda: labelled(23).split(0.3, seed=5),
        "tiny": lambda: labelled(4).split(0.1),
        "twice": lambda: labelled(23).split(0.3)[0].split(0.3),
        "groups": lambda: labelled(23).split(0.3, groups=[n // 3 for n in range(23)]),
        "groups, seed": lambda: plain(20).split(0.3, groups=np.arange(20) % 7, seed=2),
        "keys": lambda: stream(inputs.Keyed(20)).split(0.3),
        "groups of keys": lambda: stream(inputs.Keyed(20)).split(0.4, groups=os.path.dirname),
        "file_paths": lambda: stream(inputs.Filed()).split(0.3),
        "arrays": lambda: arrays(X, Y).split(0.3),
        "one-hot": lambda: arrays(X, np.eye(2, dtype=np.float32)[Y]).split(0.3),
        "binary column": lambda: arrays(X, np.float32(Y)[:, None]).split(0.3),
        "regression": lambda: arrays(X, X[:, 1]).split(0.3),
        "records": lambda: records(SHARDS, "id", "label").split(0.3),
        "unlabelled records": lambda: records(FIXTURES / "shards-gzip", "id").split(0.3),
    },
)


def subsets(make):
    return [make(validation_split=0.3, subset=name) for name in ("training", "validation")]


def hosts(make, count=3):
    return [make(num_shards=count, shard_index=index) for index in range(count)]


family(
    "files",
    lambda views: [keys(view) for view in views],
    {
        "split of a folder": lambda: folder("photos").split(0.3),
        "split of a moved folder": lambda: folder(
            shutil.copytree("photos", Path(tempfile.mkdtemp(dir="."), "moved"))
        ).split(0.3),
        "split of a list": lambda: listed(PHOTOS[::-1], NAMES[::-1]).split(0.3),
        "split with a file twice": lambda: listed(PHOTOS + PHOTOS[:6]).split(0.4),
        "split by name": lambda: folder("photos").split(0.3, groups=lambda key: key[-5]),
        "split of tags": lambda: listed(PHOTOS, stored.TAGS).split(0.3),
        "split of pairs": lambda: pairs("images", "masks").split(0.3),
        "split of arrays": lambda: array_files("scans", labels="inferred").split(0.3),
        "subsets of images": lambda: subsets(partial(folder, "photos")),
        "subsets of audio": lambda: subsets(partial(sounds, "sounds")),
        "shares of a folder": lambda: hosts(partial(folder, "photos")),
        "shares of a list": lambda: hosts(partial(listed, PHOTOS)),
        "shares of a reversed list": lambda: hosts(partial(listed, PHOTOS[::-1])),
        "shares of arrays": lambda: hosts(partial(array_files, SCANS[5:] + SCANS[:5])),
    },
)

family(
    "shares",
    lambda make: [values(share, 2) for share in hosts(make)],
    {
        "even": lambda: plain,
        "one short": lambda: partial(plain, 13),
        "drop_remainder": lambda: partial(plain, 17, drop_remainder=True),
        "no seed": lambda: partial(plain, seed=None),
        "no shuffle": lambda: partial(plain, 14, shuffle=False),
        "balance": lambda: partial(labelled, 25, balance=True, augment=draw),
        "keys": lambda: partial(stream, inputs.Keyed(14)),
        "records": lambda: partial(records, SHARDS, "id"),
        "split": lambda: lambda **host: labelled(20, **host).split(0.3)[0],
        "zip": lambda: partial(ks.ZipSequence, plain(), plain(5, 100)),
    },
)


# Zips


def zipped(first=None, second=None, **options):
    return ks.ZipSequence(first or plain(7), second or plain(3, 100), **options)


def draw_for_both(x, y, rng):
    return tuple(draw(side, y, rng)[0] for side in x), y


family(
    "zip",
    values,
    {
        "unequal": zipped,
        "equal": lambda: zipped(second=plain(7, 100)),
        "shorter first": lambda: zipped(plain(2)),
        "three sides": lambda: ks.ZipSequence(plain(5), plain(9, 100), plain(2, 200)),
        "seed given": lambda: zipped(seed=1),
        "seeds differ": lambda: zipped(plain(7, seed=1)),
        "one seed": lambda: zipped(plain(7, seed=None)),
        "one side in order": lambda: zipped(plain(7, shuffle=False)),
        "no shuffle": lambda: zipped(plain(7, augment=draw), shuffle=False),
        "batch options": lambda: zipped(plain(7, drop_remainder=True), batch_size=3),
        "balanced side": lambda: zipped(plain(14), labelled(6, balance=True, augment=draw)),
        "labels and augment": lambda: zipped(labelled(7, augment=draw), plain(3, augment=draw)),
        "weights": lambda: zipped(arrays(X, Y, X[:, 1])),
        "transform and augment": lambda: zipped(
            plain(7, augment=draw), transform=lambda x, y: (x[::-1], x[1]), augment=draw_for_both
        ),
        "of zips": lambda: zipped(zipped(plain(7, augment=draw)), zipped(plain(5, 200))),
        "audio windows": lambda: zipped(windows()),
        "ordered": lambda: zipped(plain(7, augment=draw)).ordered(),
        "training": lambda: zipped(labelled(), plain(8, 100), seed=2).split(0.3, seed=1)[0],
        "validation": lambda: zipped(labelled(), plain(8, 100)).split(0.3)[1],
        "on workers": lambda: zipped(plain(7, transform=inputs.draw_globally), workers=1),
    },
)


# Augmentation


def augmented(operation):
    options = {"augment": operation, "batch_size": 12}
    return {
        "images": summaries(folder("photos", **options), 2),
        "oblong": summaries(stream([inputs.pixels(n, 6, 16) for n in range(12)], **options)),
        "masks": summaries(pairs("images", "masks", class_weight=[1, 2, 3], **options)),
        "targets": summaries(listed(PHOTOS, inputs.TARGETS, **options)),
    }


def brighten(x, y, rng):
    return x + np.uint8(rng.integers(20)), y


family(
    "augment",
    augmented,
    {
        "RandomCrop": lambda: ks.augment.RandomCrop((5, 4)),
        "RandomResizedCrop": lambda: ks.augment.RandomResizedCrop(5, interpolation="nearest"),
        "RandomResizedCrop, ranges": lambda: ks.augment.RandomResizedCrop(
            (3, 5), (0.7, 0.9), (0.5, 1.0), "nearest"
        ),
        "RandomFlip": lambda: ks.augment.RandomFlip(),
        "RandomFlip, vertical": lambda: ks.augment.RandomFlip("vertical"),
        "RandomFlip, both": lambda: ks.augment.RandomFlip("horizontal_and_vertical"),
        "RandomRotate90": lambda: ks.augment.RandomRotate90(),
        "Chain": lambda: ks.augment.Chain(
            ks.augment.RandomCrop(5),
            brighten,
            ks.augment.Chain(ks.augment.RandomFlip(), ks.augment.RandomRotate90()),
        ),
    },
)


@program(tolerance=1)
def augment_blends_images_and_targets():
    seq = listed(PHOTOS, inputs.TARGETS, augment=ks.augment.RandomResizedCrop(3), batch_size=3)
    return [part.ravel().astype(float) for part in seq[0]]


# Packing


def packed(source, **options):
    paths = ks.pack(source, tempfile.mkdtemp(dir="."), workers=0, **options)
    read = partial(records, shuffle=False, batch_size=50)
    return {Path(path).name: [read(path).class_names, first_values(read(path))] for path in paths}


def first_values(seq):
    """Enough of each feature to tell the records apart."""
    ((features,),) = seq
    return {k: [summary(v), v.reshape(len(v), -1)[:, :3]] for k, v in features.items()}


family(
    "pack",
    lambda result: result,
    {
        "default seed": lambda: packed(inputs.Labelled(14)),
        "seed": lambda: packed(inputs.Labelled(14), seed=5, num_shards=3, compression="ZLIB"),
        "no shuffle": lambda: packed(inputs.Labelled(14), shuffle=False, num_shards=3),
        "images": lambda: packed("photos", seed=1, num_shards=2),
        "audio": lambda: packed("sounds", prefix="clips"),
        "a view": lambda: packed(labelled(14).split(0.3)[0], seed=2, num_shards=2),
    },
)


# Members and defaults that no signature shows


def failure(action):
    """The public classes of the error that `action` raises."""
    try:
        action()
    except ks.KerasStreamError as error:
        return sorted(k.__name__ for k in type(error).__mro__ if k.__module__ == "builtins")
    return None


@program()
def defaults_of_options():
    ragged = [np.zeros(n + 1) for n in range(4)]
    with plain(workers=1, transform=lambda x, y: (np.int64(os.getpid()), y)) as seq:
        settings = [seq.num_workers, seq.max_queue_size, seq.workers, seq.use_multiprocessing]
        in_this_process = seq[0][0][0] == os.getpid()
    return {
        "settings": [*settings, in_this_process],
        "images": ks.ImageListSequence(PHOTOS, workers=0)[0][0].shape,
        "bad sample": failure(lambda: list(plain(transform=lambda x, y: (x[1], y)))),
        "other shapes": failure(lambda: list(stream(ragged))),
        "no such option": failure(lambda: plain(colour=1)),
        "no such folder": failure(lambda: folder("absent")),
    }


@program(backends=True)
def members_of_results():
    seq = folder("photos")
    sheet = seq.preview(count=2)
    sheet.save("sheet.png")
    model = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
    predictions = ks.predict(model, stream(inputs.Keyed(3)), verbose=False)
    with ks.TFRecordWriter(tempfile.mkdtemp(dir=".")) as writer:
        writer.write({"n": 1})
    return {
        "sequence": [seq.num_batches, seq.num_samples, seq.batch_size, seq.class_weights()],
        "preview": [[Path(key).name for key in sheet.keys], sheet.labels, np.ndim(sheet.image)],
        "predictions": [list(predictions.keys), predictions.values],
        "writer": [Path(path).name for path in writer.paths],
    }
