"""Runs both sides of each difference that docs/migration.md states."""

import os
from pathlib import Path

import cv2
import keras
import numpy as np
import pandas as pd
import pytest
import skimage.data
import tensorflow as tf
from PIL import Image
from tensorflow.keras.preprocessing.image import ImageDataGenerator

import keras_stream as ks
from tests.support.helpers import (
    ORDERED,
    Numbered,
    ids,
    image_folder,
    mean_difference,
    photo,
    read,
    save_image,
    stacked,
)
from tests.support.models import recording_model


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def numbered():
    """Two classes of 20 images, each full of its number."""
    return image_folder(Path("numbered"), {"a": 20, "b": 20}, size=(2, 2))


@pytest.fixture
def astronaut():
    pixels = skimage.data.astronaut()[:384]
    save_image(Path("png/a/0.png"), pixels)
    save_image(Path("jpeg/a/0.jpg"), pixels, quality=90)


def dataset(folder, size=224, **options):
    return keras.utils.image_dataset_from_directory(
        folder, image_size=size, **{"shuffle": False, **options}
    )


def generator(folder, size=224, **options):
    return ImageDataGenerator().flow_from_directory(
        folder, (size, size), **{"shuffle": False, **options}
    )


def ours(folder, size=224, **options):
    return ks.ImageFolderSequence(folder, image_size=size, **{**ORDERED, **options})


def first(batches, part=0):
    return np.asarray(next(iter(batches))[part])


def numbers(batches):
    return stacked(batches)[:, 0, 0, 0].astype(int).tolist()


def stems(paths):
    return [int(Path(path).stem) for path in paths]


def test_the_order_in_fit_is_fixed_only_if_neither_side_shuffles():
    keras.utils.set_random_seed(0)
    for own, by_fit in [(False, False), (False, True), (True, False)]:
        model, recorder = recording_model()
        seq = ks.StreamSequence(Numbered(40), batch_size=2, shuffle=own, workers=0)
        model.fit(seq, shuffle=by_fit, verbose=0)
        assert (recorder.seen() == list(range(40))) == (not own and not by_fit)


def test_a_repeated_dataset_gives_epochs_of_a_set_length():
    model, recorder = recording_model()
    endless = ks.StreamSequence(Numbered(6), batch_size=2, workers=0).to_tf_dataset().repeat()
    model.fit(endless, steps_per_epoch=2, epochs=3, shuffle=False, verbose=0)
    assert sorted(recorder.seen()) == sorted([*range(6)] * 2)


def test_a_batch_without_labels_is_a_tuple(numbered):
    assert tf.is_tensor(next(iter(dataset(numbered, labels=None))))
    assert [len(batch) for batch in ours(numbered, labels=None)] == [1, 1]


def test_resized_pixels_against_keras(astronaut):
    theirs, own = first(dataset("png")), first(ours("png"))
    assert (theirs.dtype, own.dtype) == (np.float32, np.uint8)
    assert np.abs(theirs - own).max() < 1
    np.testing.assert_allclose(first(ours("png", dtype="float32")), theirs, atol=0.05)
    theirs, own = (first(load("png", interpolation="nearest")) for load in (dataset, ours))
    np.testing.assert_array_equal(theirs, own, strict=True)
    for kernel in ("bicubic", "lanczos3"):
        theirs, own = (first(load("png", interpolation=kernel)) for load in (dataset, ours))
        assert theirs.min() < 0 and theirs.max() > 255
        assert np.abs(theirs.clip(0, 255) - own).max() < 1


@pytest.mark.parametrize(
    ("size", "reduced", "levels"), [(224, True, 1), (96, True, 5), (96, False, 1)]
)
def test_jpeg_pixels_against_keras(astronaut, size, reduced, levels):
    own = first(ours("jpeg", size, reduced_decode=reduced))
    assert round(mean_difference(first(dataset("jpeg", size)), own)) == levels


def test_pixels_against_the_generator(astronaut):
    theirs = first(generator("png"))
    assert theirs.dtype == np.float32
    assert mean_difference(theirs, first(ours("png"))) == pytest.approx(2.5, abs=0.1)
    assert 0 < (theirs != first(ours("png", interpolation="nearest"))).mean() < 0.2
    alike = {"antialias": True, "reduced_decode": False}
    for old, new, levels in [
        ("bilinear", "bilinear", 0.25),
        ("bicubic", "bicubic", 0.25),
        ("lanczos", "lanczos3", 0.25),
    ]:
        own = first(ours("jpeg", interpolation=new, **alike))
        assert mean_difference(first(generator("jpeg", interpolation=old)), own) <= levels


@pytest.mark.parametrize("old", [dataset, generator])
def test_only_we_apply_the_exif_orientation(old):
    exif = Image.Exif()
    exif[0x0112] = 3  # Upside down.
    save_image(Path("turned/a/0.jpg"), photo(32, 32), exif=exif)
    theirs = first(old("turned", 32))
    assert mean_difference(theirs[:, ::-1, ::-1], first(ours("turned", 32))) < 2
    assert mean_difference(theirs, first(ours("turned", 32, exif_transpose=False))) < 2


def test_sixteen_bits():
    os.makedirs("deep/a")
    cv2.imwrite("deep/a/0.png", np.full((8, 8), 40_000, np.uint16))
    assert [first(load("deep", 8)).max() for load in (dataset, generator, ours)] == [
        156,
        255,
        40_000,
    ]
    with pytest.warns(ks.KerasStreamWarning, match="rescaled"):
        assert first(ours("deep", 8, dtype="uint8")).max() == 156


@pytest.mark.parametrize(
    ("name", "mode", "bands"), [("0.jpg", "rgba", 4), ("0.gif", "grayscale", 1)]
)
def test_colour_modes_that_keras_refuses(name, mode, bands):
    save_image(Path("one/a", name), photo())
    with pytest.raises(tf.errors.InvalidArgumentError):
        first(dataset("one", color_mode=mode))
    assert first(ours("one", color_mode=mode)).shape[-1] == bands


@pytest.mark.filterwarnings("ignore:Using .* files with multiple bands")
def test_which_files_and_classes_count():
    common = {"0.jpg", "0.jpeg", "0.png", "0.bmp"}
    hidden = {".0.jpg", ".folder/0.jpg"}
    pillow = {"0.ppm", "0.tif", "0.tiff"}
    more = {"0.webp", "0.avif", "0.pgm", "0.jfif", "0.jpe", "0.mpo", "0"}
    for name in {"0.gif"} | common | hidden | pillow | more:
        save_image(Path("mixed/cat", name), photo(), format="PNG")
    for name in ("__MACOSX", ".ipynb_checkpoints"):
        save_image(Path("mixed", name, "0.jpg"), photo())

    def cats(paths):
        return {path.partition("cat/")[2] for path in paths} - {""}

    assert cats(dataset("mixed").file_paths) == {"0.gif"} | common | hidden
    assert cats(generator("mixed").filepaths) == common | hidden | pillow
    assert cats(ours("mixed").file_paths) == {"0.gif"} | common | pillow | more
    assert dataset("mixed").class_names == ["__MACOSX", "cat"]
    assert list(generator("mixed").class_indices) == [".ipynb_checkpoints", "__MACOSX", "cat"]
    assert ours("mixed").class_names == ["cat"]


def test_loose_files_and_empty_classes_give_the_same_result(numbered):
    save_image(numbered / "loose.png", photo())
    (numbered / "empty").mkdir()
    with pytest.warns(ks.KerasStreamWarning):
        seq = ours(numbered)
    theirs = dataset(numbered)
    assert (seq.class_names, seq.file_paths) == (theirs.class_names, theirs.file_paths)


def test_only_we_name_a_bad_file():
    path = save_image(Path("cut/a/culprit.jpg"), photo())
    path.write_bytes(path.read_bytes()[:-200])
    for load in (dataset, generator, ours):
        with pytest.raises((tf.errors.OpError, OSError, ks.KerasStreamError)) as caught:
            first(load("cut"))
        assert ("culprit" in str(caught.value)) == (load is ours)


def test_keras_shuffles_once_and_then_within_a_buffer(numbered):
    options = {"shuffle": True, "seed": 1, "batch_size": 1}
    theirs, seq = dataset(numbered, 2, **options), ours(numbered, 2, **options)
    listed = stems(theirs.file_paths)
    assert stems(seq.file_paths) == sorted(listed) != listed
    assert {numbers(theirs)[0] for _ in range(20)} <= set(listed[:8])
    assert len({numbers(seq)[0] for _ in range(20)}) > 8


def test_validation_members_and_order(numbered):
    half = {"validation_split": 0.2, "subset": "validation"}
    assert stems(dataset(numbered, **half).file_paths) == list(range(32, 40))
    one, other = (dataset(numbered, 2, shuffle=True, seed=seed, **half) for seed in (1, 2))
    assert set(one.file_paths) != set(other.file_paths)
    assert numbers(one) != numbers(one)

    flipping = ImageDataGenerator(validation_split=0.2, horizontal_flip=True)
    old = flipping.flow_from_directory(numbered, subset="validation")
    assert stems(old.filepaths) == [0, 1, 2, 3, 20, 21, 22, 23]
    assert old.shuffle and old.image_data_generator.horizontal_flip

    own = ours(numbered, 2, **half)
    assert np.bincount(own.labels).tolist() == [4, 4]
    assert numbers(own) == sorted(numbers(own)) != stems(old.filepaths)
    changed = ours(numbered, 2, shuffle=True, seed=2, augment=lambda x, y, rng: (x * 0, y), **half)
    assert numbers(changed) == numbers(own)


def test_one_hot_labels_that_skip_a_number(numbered):
    options = {"labels": [0, 2] * 20, "label_mode": "categorical"}
    assert first(dataset(numbered, **options), 1)[1].tolist() == [0, 0]
    with pytest.raises(ks.KerasStreamError, match="Renumber"):
        ours(numbered, **options)


@pytest.mark.parametrize(
    ("old", "new", "theirs", "own"),
    [
        ({}, {}, ("float32", (32, 2)), ("int32", (32,))),
        ({"class_mode": "sparse"}, {"label_mode": "int"}, ("float32", (32,)), ("int32", (32,))),
        (
            {"class_mode": "binary"},
            {"label_mode": "binary"},
            ("float32", (32,)),
            ("float32", (32, 1)),
        ),
    ],
)
def test_labels_against_the_generator(numbered, old, new, theirs, own):
    labels = first(generator(numbered, 2, **old), 1), first(ours(numbered, 2, **new), 1)
    assert [(y.dtype.name, y.shape) for y in labels] == [theirs, own]


def test_the_generator_casts_arrays_and_never_ends():
    x, y = np.zeros((4, 2, 2, 3), np.uint8), np.arange(4)
    flow, seq = ImageDataGenerator().flow(x, y), ks.ArraySequence(x, y, workers=0)
    assert (first(flow).dtype, first(seq).dtype) == (np.float32, np.uint8)
    assert [len(list(zip(range(5), one, strict=False))) for one in (flow, seq)] == [5, 1]


def test_rows_that_the_generator_drops(numbered):
    frame = pd.DataFrame({"file": ["a/000.png", "b/020.png", "a/gone.png"], "kind": list("aba")})
    flow, from_table = ImageDataGenerator().flow_from_dataframe, ks.ImageListSequence.from_table
    with pytest.warns(UserWarning, match="invalid image filename"):
        assert flow(frame, numbered, "file", "kind").samples == 2
    with pytest.raises(ks.KerasStreamError, match="missing"):
        from_table(frame, "file", "kind", numbered)
    assert flow(frame[:2], numbered, "file", "kind", classes=["a"]).samples == 1
    with pytest.raises(ks.KerasStreamError, match="lacks"):
        from_table(frame[:2], "file", "kind", numbered, class_names=["a"])


def test_a_source_is_a_copy_with_its_own_global_generator():
    class Noisy:
        reads = 0

        def __len__(self):
            return 2

        def __getitem__(self, i):
            self.reads += 1
            return np.random.rand(1), 0

    source, draws = Noisy(), []
    *on_workers, here = (
        ks.StreamSequence(source, batch_size=1, seed=1, workers=n) for n in (1, 2, 0)
    )
    for seq in on_workers:
        with seq:
            draws.append([x.item() for _ in range(2) for x, _ in seq])
    assert draws[0] == draws[1] and len(set(draws[0])) == 4 and source.reads == 0
    recording_model()[0].fit(here, epochs=2, verbose=0)
    assert source.reads


def test_other_loaders_arguments_point_to_ours():
    with pytest.raises(TypeError, match=r"`class_mode`\. Use `label_mode`"):
        ks.ArraySequence(np.zeros(3), class_mode="binary")


def test_python_numbers_become_64_bit():
    x, y = ks.StreamSequence([(1.5, 1)], workers=0)[0]
    assert (x.dtype, y.dtype) == (np.float64, np.int64)


def test_a_subclass_can_change_whole_batches():
    class Shifted(ks.StreamSequence):
        def __getitem__(self, i):
            x, y = super().__getitem__(i)
            return x + 10, y

    model, recorder = recording_model()
    model.fit(Shifted(Numbered(4), workers=0), verbose=0)
    assert sorted(recorder.seen()) == [10, 11, 12, 13]


def test_records_against_tf_data():
    with tf.io.TFRecordWriter("shard") as writer:
        for count in (1, 2):
            example = tf.train.Example()
            example.features.feature["one"].int64_list.value.append(7)
            example.features.feature["tags"].int64_list.value.extend([5] * count)
            example.features.feature["text"].bytes_list.value.append(b"word")
            writer.write(example.SerializeToString())
    spec = {
        "one": tf.io.FixedLenFeature((1,), tf.int64),
        "tags": tf.io.VarLenFeature(tf.int64),
        "text": tf.io.FixedLenFeature((), tf.string),
    }
    theirs = tf.io.parse_example(next(iter(tf.data.TFRecordDataset("shard").batch(2))), spec)
    assert theirs["one"].shape == (2, 1)
    assert tf.sparse.to_dense(theirs["tags"]).numpy().tolist() == [[5, 0], [5, 5]]
    assert theirs["text"].numpy()[0] == b"word"

    x, y = read("shard", y="tags")[0]
    assert (x["one"].shape, x["text"][0], y.tolist()) == ((2,), "word", [[5, -1], [5, 5]])
    x, y = read("shard", y="tags", features=spec)[0]
    assert (x["one"].shape, y.tolist()) == ((2, 1), [[5, -1], [5, 5]])


def test_a_glob_that_matches_nothing():
    files = tf.io.gfile.glob("*.tfrecord")
    assert list(tf.data.TFRecordDataset(files)) == []
    with pytest.raises(ks.KerasStreamError, match="matched nothing"):
        read(files)


def test_a_zip_follows_the_longer_side():
    assert len(tf.data.Dataset.zip(tf.data.Dataset.range(2), tf.data.Dataset.range(4))) == 2
    sides = (ks.ArraySequence(np.arange(count)[:, None], **ORDERED) for count in (2, 4))
    ((short, long),) = ks.ZipSequence(*sides, **ORDERED)[0]
    assert (ids([[short]]), ids([[long]])) == ([0, 1, 0, 1], [0, 1, 2, 3])
