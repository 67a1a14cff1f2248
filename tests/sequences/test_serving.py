"""Sizes, more inputs and outputs, one file at a time, and predictions."""

import io
import json
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import soundfile
import tensorflow as tf
from PIL import Image

import keras_stream as ks
from tests.support.helpers import (
    image_folder,
    mean_difference,
    photo,
    run_script,
    save_image,
    stacked,
)

HERE = {"workers": 0, "shuffle": False}


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("size", [(333, 1001), (1001, 333), (30, 17), (64, 64)])
@pytest.mark.parametrize("turn", [1, 6])
def test_shorter_side_keeps_the_aspect_ratio_of_image_and_mask(size, turn):
    exif, pixels = Image.Exif(), photo(*size)
    exif[274] = turn
    save_image(Path("images/a.jpg"), pixels, exif=exif, quality=95)
    upright = np.rot90(pixels, -(turn == 6))
    save_image(Path("masks/a.png"), upright[..., 0] // 128)
    options = {"shorter_side": 40, "exif_transpose": True, **HERE}
    x, mask = ks.SegmentationSequence("images", "masks", **options)[0]
    expected = tuple(int(40 * side / min(size)) for side in upright.shape[:2])
    assert x.shape[1:3] == mask.shape[1:3] == expected
    assert mean_difference(x[0], tf.image.resize(upright, expected, antialias=True).numpy()) < 8


def test_shorter_side_goes_with_no_other_size():
    save_image(Path("a.png"), photo())
    with pytest.raises(ValueError, match="goes with none of"):
        ks.ImageListSequence(["a.png"], shorter_side=8, image_size=(256, 256))


def test_center_crop_and_resize_equal_keras():
    pixels, mask = photo(41, 56), photo(41, 56)[..., :1] // 64
    steps = ks.augment.Chain(ks.augment.Resize(shorter_side=20), ks.augment.CenterCrop((15, 16)))
    x, y = ks.StreamSequence([(pixels, mask)], transform=steps, **HERE)[0]
    for found, whole, method in ((x, pixels, "bilinear"), (y, mask, "nearest")):
        expected = keras.layers.CenterCrop(15, 16)(tf.image.resize(whole, (20, 27), method))
        np.testing.assert_allclose(found[0], expected, atol=method == "bilinear")


@pytest.fixture(params=["file", "frame"])
def table(request):
    files = sorted(map(str, image_folder(Path("photos"), {"a": 8}).glob("*/*")))
    frame = pd.DataFrame({"file": files, "age": np.arange(8) / 2, "visits": 2**40 + np.arange(8)})
    frame = frame.assign(site=list("nnnnssss"), sick=["no"] * 6 + ["yes"] * 2, x0=1, x1=2.5)
    frame.to_csv("t.csv")
    return lambda *labels, **options: ks.ImageListSequence.from_table(
        frame if request.param == "frame" else "t.csv",
        "file",
        *labels,
        image_size=8,
        **HERE | options,
    )


def test_input_columns(table):
    x, _ = table("sick", input_columns=["age", "visits", "site"], augment=ks.augment.RandomCrop(6))[
        0
    ]
    assert (x["image"].shape, x["site"].tolist()) == ((8, 6, 6, 3), list("nnnnssss"))
    np.testing.assert_array_equal(x["age"], np.arange(8, dtype=np.float32) / 2, strict=True)
    np.testing.assert_array_equal(x["visits"], 2**40 + np.arange(8), strict=True)
    (x,) = table(input_columns={"row": ["x0", "x1"]}).with_options(data_format="channels_first")[0]
    assert (x["image"].shape, x["row"][7].tolist()) == ((8, 3, 8, 8), [1, 2.5])


def test_several_outputs(table):
    outputs = {"ill": "sick", "where": "site", "box": ["x0", "x1"]}
    data = table(outputs, label_mode={"where": "categorical"}, class_names={"ill": ["yes", "no"]})
    assert data.class_names == {"ill": ["yes", "no"], "where": ["n", "s"]}
    y = data[0][1]
    assert (y["ill"].tolist(), y["where"].shape, y["box"].shape) == (
        [1] * 6 + [0] * 2,
        (8, 2),
        (8, 2),
    )
    assert data.labels["where"].tolist() == [0] * 4 + [1] * 4
    assert data.class_weights("ill") == {0: 2, 1: 8 / 12}
    assert [fold.labels["ill"].sum() for _, fold in data.folds(2, stratify="ill")] == [3, 3]
    assert data.with_options(shuffle=True, balance="ill")[0][1]["ill"].sum() == 4
    assert data.preview().labels[0].startswith("ill: no")
    assert "2 for 'ill'" in repr(data)
    with pytest.raises(ValueError, match="name one"):
        data.class_weights()


@pytest.mark.backends
def test_a_model_with_two_inputs_and_two_outputs_trains(table):
    data = table({"ill": "sick", "years": "age"}, input_columns=["x1"])
    inputs = {"image": keras.Input((8, 8, 3), name="image"), "x1": keras.Input((1,), name="x1")}
    both = keras.layers.Concatenate()([keras.layers.Flatten()(inputs["image"]), inputs["x1"]])
    model = keras.Model(
        inputs, {"ill": keras.layers.Dense(2)(both), "years": keras.layers.Dense(1)(both)}
    )
    model.compile("adam", {"ill": keras.losses.SparseCategoricalCrossentropy(True), "years": "mse"})
    assert np.isfinite(model.fit(data, verbose=0).history["loss"])
    assert ks.predict(model, data).labels["years"].tolist() == [n / 2 for n in range(8)]


def test_a_test_folder_may_lack_a_class():
    image_folder(Path("test"), {"cat": 1, "fox": 1})
    assert ks.ImageFolderSequence("test", class_names=["cat", "dog", "fox"]).labels.tolist() == [
        0,
        2,
    ]
    with pytest.raises(ValueError, match="Not found: 'Fox'"):
        ks.ImageFolderSequence("test", class_names=["cat", "Fox"])
    with pytest.warns(ks.KerasStreamWarning, match="no folder for the classes 'dog'"):
        ks.ImageFolderSequence("test", class_names=["cat", "dog"])


@pytest.mark.parametrize(
    "options",
    [
        {"image_size": (9, 12), "crop_to_aspect_ratio": True, "data_format": "channels_first"},
        {
            "shorter_side": 10,
            "color_mode": "grayscale",
            "interpolation": "bicubic",
            "antialias": True,
        },
        {"image_size": None, "dtype": "float32"},
    ],
)
def test_load_image_gives_what_training_saw(options):
    save_image(Path("a.jpg"), photo())
    data = ks.ImageListSequence(["a.jpg"], **HERE, **options)
    saved, content = json.loads(json.dumps(data.decode_options)), Path("a.jpg").read_bytes()
    for file in ("a.jpg", Path("a.jpg"), content, io.BytesIO(content)):
        np.testing.assert_array_equal(ks.load_image(file, **saved), data[0][0][0], strict=True)


def test_load_audio_brings_an_upload_to_the_form_of_training():
    wave = np.sin(np.arange(1600) / 9) / 2
    soundfile.write("a.wav", wave[::2], 8000)
    soundfile.write("upload.flac", np.stack([wave, wave], 1), 16000)
    options = {"output_sequence_length": 900, "pad_value": 0.5, "channel_axis": False}
    data = ks.AudioListSequence(["a.wav"], **HERE, **options)
    saved, (seen,) = json.loads(json.dumps(data.decode_options)), data[0]
    np.testing.assert_array_equal(ks.load_audio("a.wav", **saved), seen[0], strict=True)
    np.testing.assert_allclose(ks.load_audio("upload.flac", **saved), seen[0], atol=0.1)
    assert keras.layers.MelSpectrogram(fft_length=64, num_mel_bins=8)(seen).shape[:2] == (1, 8)
    assert len(data.preview().keys) == 1
    with pytest.raises(ValueError, match="mono=True"):
        ks.AudioListSequence(["upload.flac"], channel_axis=False)


def test_loading_one_file_needs_no_keras_and_names_its_faults(tmp_path):
    save_image(Path("a.png"), photo())
    code = "import sys, keras_stream as k; print(k.load_image('a.png').ndim,'keras' in sys.modules)"
    assert run_script(tmp_path, code).strip() == "3 False"
    with pytest.raises(FileNotFoundError, match=r"'b\.png'"):
        ks.load_image("b.png")
    with pytest.raises(ValueError, match=r"the given bytes.*HTML"):
        ks.load_audio(b"<html>")
    with pytest.raises(TypeError, match="Did you mean 'image_size'"):
        ks.load_image("a.png", imagesize=3)


def identity(*shape):
    return keras.Sequential([keras.Input(shape), keras.layers.Identity()])


@pytest.mark.backends
@pytest.mark.parametrize("listed", [True, False])
def test_labels_and_indices_line_up_whatever_was_skipped(listed):
    def fragile(x, y):
        assert x[0] != 6
        return x, y

    x, options = (
        np.arange(10.0, dtype="f4")[:, None],
        {"on_error": "skip", "transform": fragile, "workers": 0},
    )
    whole = ks.ArraySequence(x, np.arange(10) * 2, **options)
    whole = whole if listed else ks.StreamSequence([(row, 2 * int(row[0])) for row in x], **options)
    with pytest.warns(ks.KerasStreamWarning, match="Skipped"):
        found = ks.predict(identity(1), whole.subset([8, 6, 1, 3]).with_options(batch_size=2))
    assert found.values.ravel().tolist() == [8, 1, 3]
    assert (found.labels.tolist(), found.indices.tolist()) == ([16, 2, 6], [0, 2, 3])


@pytest.mark.backends
def test_test_time_augmentation_averages_its_passes():
    def jitter(x, y, rng):
        return x + np.float32(rng.integers(2)), y

    data = ks.ArraySequence(np.zeros((50, 1), "f4"), seed=0, workers=0).ordered()
    found = ks.predict(identity(1), data, "out.npy", augment=jitter, passes=4).values
    assert set(found.ravel()) == {0, 0.25, 0.5, 0.75, 1}
    np.testing.assert_array_equal(
        ks.predict(identity(1), data, augment=jitter, passes=4).values, found
    )
    assert not stacked(data).any()
    pictures = ks.ArraySequence(np.zeros((2, 4, 4, 1), "f4"), workers=0)
    with pytest.raises(ValueError, match="moves the pixels"):
        ks.predict(identity(4, 4, 1), pictures, augment=ks.augment.RandomFlip(), passes=2)


def test_a_gap_does_not_turn_an_input_column_into_text():
    save_image(Path("a.png"), photo())
    Path("t.csv").write_text("file,age\na.png,3.5\na.png,NA\n")
    with pytest.raises(ValueError, match="line 3"):
        ks.ImageListSequence.from_table("t.csv", "file", input_columns=["age"])
