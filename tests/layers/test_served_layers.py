"""Serialized Examples and encoded images inside a model, which need TensorFlow's strings."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import keras_stream as ks
from tests.support.helpers import ORDERED, mean_difference, photo, read, save_image, stacked
from tests.support.models import pooling_model
from tests.support.records import tf_example, tf_read, tf_sequence_example, tf_write

pytestmark = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="needs strings")


def test_serialized_examples_in_tf_data(mixed_shards):
    layer = ks.TFRecordLayer.from_files(mixed_shards)
    records = tf.data.TFRecordDataset([str(path) for path in mixed_shards.iterdir()])
    (parsed,) = records.batch(12).map(layer)
    for name, expected in read(mixed_shards)[0][0].items():
        np.testing.assert_array_equal(parsed[name], expected, strict=True)
    of_images = ks.TFRecordLayer(layer.features, "image")
    assert next(iter(records.map(of_images))).shape == (4, 5, 3)


def test_serialized_defaults_text_tensors_and_feature_lists():
    features = {
        "m": ks.Feature("int32", (2,), default=-1),
        "v": ks.Feature("float32", (None,), default=[9], pad_value=-2),
        "t": ks.Feature("string", (), "text"),
        "tensor": ks.Feature("int16", (2,), "tensor"),
        "steps": ks.Feature("uint8", (None, 2), "raw"),
    }
    both = {"t": b"a", "tensor": tf.io.serialize_tensor(np.int16([5, 6])).numpy()}
    records = [
        tf_sequence_example(both, {"steps": [b"\1\2", b"\3\4"]}),
        tf_example({**both, "m": [1, 2], "v": [0.5, 1.5]}),
    ]
    out = ks.TFRecordLayer(features)(tf.constant(records))
    assert {name: value.numpy().tolist() for name, value in out.items()} == {
        "m": [[-1, -1], [1, 2]],
        "v": [[9, -2], [0.5, 1.5]],
        "t": [b"a", b"a"],
        "tensor": [[5, 6], [5, 6]],
        "steps": [[[1, 2], [3, 4]], [[0, 0], [0, 0]]],
    }


@pytest.mark.parametrize(
    ("feature", "value", "message"),
    [
        (ks.Feature("float32", (4,), "raw"), bytes(32), "twice what float32.*float64 fits"),
        (ks.Feature("float32", (4,)), bytes(32), "twice what float32.*float64 fits"),
        (ks.Feature("uint8"), 300, "does not fit in uint8"),
        (ks.Feature("int64", (2,)), 1, "does not fill"),
    ],
)
def test_serialized_examples_are_checked(feature, value, message):
    with pytest.raises(Exception, match=message):
        ks.TFRecordLayer({"a": feature})(tf.constant([tf_example({"a": value})]))


def test_fit_on_serialized_examples_then_export_and_serve(mixed_shards, tmp_path):
    layer = ks.TFRecordLayer.from_files(mixed_shards, "image")
    records, head = layer.make_input(serialized=True), pooling_model((4, 5, 3), "int16")
    model = keras.Model(records, head(layer(records)))
    model.compile("adam", "mse")
    assert not layer.supports_jit
    raw = tf_read(list(mixed_shards.iterdir()))
    model.fit(
        tf.data.Dataset.from_tensor_slices((raw, np.zeros(12))).batch(4), shuffle=False, verbose=0
    )
    model.export(tmp_path / "served", verbose=False)
    loaded = tf.saved_model.load(tmp_path / "served")
    served = loaded.serve(tf.constant(raw))
    np.testing.assert_allclose(
        served, head.predict(read(mixed_shards, "image"), verbose=0), atol=1e-5
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"crop_to_aspect_ratio": True},
        {"pad_to_aspect_ratio": True},
        {"color_mode": "grayscale"},
        {"color_mode": "rgba", "data_format": "channels_first"},
    ],
    ids=str,
)
def test_decode_image_matches_training(tmp_path, options):
    noise = np.random.default_rng(0).integers(0, 64, (300, 420, 1), np.uint8)
    for number in range(10):
        exif = Image.Exif()
        exif[274] = number
        suffix = ".png" if number == 7 else ".jpg"
        save_image(
            tmp_path / "images" / f"{number}{suffix}", photo(300, 420) // 2 + noise, exif=exif
        )
    for suffix in (".gif", ".bmp", ".png"):
        save_image(tmp_path / "images" / f"x{suffix}", photo())
    data = ks.ImageFolderSequence(
        tmp_path / "images", labels=None, image_size=(32, 48), **ORDERED, **options
    )
    files = keras.Input((), dtype="string")
    keras.Model(files, ks.layers.DecodeImage((32, 48), **options)(files)).save(tmp_path / "m.keras")
    serve = keras.saving.load_model(tmp_path / "m.keras")
    if "data_format" in options:  # An export takes seconds, and is the same for all options.
        serve.export(tmp_path / "served", verbose=False)
        exported = tf.saved_model.load(tmp_path / "served")
        serve = exported.serve
    served = serve(tf.stack(list(map(tf.io.read_file, data.file_paths))))
    assert served.dtype == tf.uint8
    assert max(map(mean_difference, served, stacked(data))) < 1.5


def test_decode_image_on_public_photos(public_data):
    for folder in ("photos", "images/exif"):
        data = ks.ImageFolderSequence(public_data / folder, labels=None, image_size=224, **ORDERED)
        served = tf.function(ks.layers.DecodeImage(224))(
            tf.stack(list(map(tf.io.read_file, data.file_paths)))
        )
        assert max(map(mean_difference, served, stacked(data))) < 2.5


def test_serialized_examples_are_held_to_the_stored_schema(tmp_path):
    records = tf.constant(
        tf_read(
            ks.write_tfrecords([{"a": np.ones(s, "int32")} for s in ((2, 3), (3, 2))], tmp_path)
        )
    )
    with pytest.raises(Exception, match="declared as float32, but the stored schema"):
        ks.TFRecordLayer({"a": ks.Feature("float32", (2, 3))})(records[:1])
    with pytest.raises(Exception, match="declared with shape"):
        ks.TFRecordLayer({"a": ks.Feature("int32", (2, 3))})(records)


def test_decode_image_keeps_16_bit_values_as_floats(tmp_path):
    content = save_image(tmp_path / "a.png", np.full((2, 2), 1000, "uint16")).read_bytes()
    assert (ks.layers.DecodeImage(2, dtype="float32")(tf.constant([content])).numpy() == 1000).all()


def test_serialized_images_match_what_the_workers_decode(tmp_path):
    path = tf_write(
        tmp_path / "a", [{"image": save_image(tmp_path / "p.png", photo()).read_bytes()}] * 2
    )
    for options in ({}, {"image_size": (8, 6), "data_format": "channels_first"}):
        served = ks.TFRecordLayer.from_files(path, "image", **options)(tf.constant(tf_read(path)))
        assert mean_difference(served, read(path, "image", **options)[0][0]) < 1
