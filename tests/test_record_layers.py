import keras
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import keras_stream as ks
from keras_stream.sequences.backends import narrows_64_bits
from tests.helpers import mean_difference, photo, run_script, save_image, stacked
from tests.models import pooling_model
from tests.records import read, tf_example, tf_read, tf_sequence_example, tf_write

pytestmark = pytest.mark.backends
ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
tensorflow_only = pytest.mark.skipif(not ON_TENSORFLOW, reason="needs string tensors")
ORDERED = {"shuffle": False, "workers": 0}


def as_numpy(tensor):
    if keras.backend.backend() == "torch" and "bfloat16" not in str(tensor.dtype):
        return tensor.numpy()
    return keras.ops.convert_to_numpy(tensor)


def layer_model(layer, **options):
    records = layer.make_input(**options)
    return keras.Model(records, layer(records))


@pytest.fixture
def shards(tmp_path):
    rng = np.random.default_rng(0)
    samples = [
        {
            "flag": bool(n % 2),
            "image": rng.integers(-500, 500, (4, 5, 3)).astype("int16"),
            "depth/m": rng.normal(size=(2, 3)),
            "count": -n,
            "wave": rng.random(3 + (n > 8) * n, np.float32),
            "label": n % 2,
        }
        for n in range(12)
    ]
    ks.write_tfrecords(samples, tmp_path / "shards")
    return tmp_path / "shards"


@pytest.mark.parametrize(
    "dtype",
    [
        *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "int64", "uint64"),
        *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    ],
)
@pytest.mark.parametrize("byte_order", ["little", "big"])
def test_decode_raw(dtype, byte_order):
    if "int64" in dtype and narrows_64_bits():
        with pytest.raises(ValueError, match="without 64-bit integers"):
            ks.layers.DecodeRaw(dtype, (2, 3))
        return
    kind = np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    values = (np.arange(12).reshape(2, 2, 3) * 9 - 3).astype(kind)
    if kind.kind == "c":
        values += 2j
    stored = values.view("uint16") if dtype == "bfloat16" else values
    data = (stored.byteswap() if byte_order == "big" else stored).view("uint8").reshape(2, -1)
    layer = ks.layers.DecodeRaw(dtype, (None, 3), byte_order)
    assert layer(keras.Input(data.shape[1:], dtype="uint8")).shape == (None, 2, 3)
    np.testing.assert_array_equal(as_numpy(layer(data)), values)


def test_float64_is_kept_or_rounded_exactly_as_numpy_does():
    rng = np.random.default_rng(0)
    special = [0, -0.0, np.inf, -np.inf, np.nan, 1e300, 1e-300, 1e-40, 1e-45, 7e-46, 3.4028235e38]
    ties = [1 + 2**-24, 1 + 3 * 2**-24, 1 + 2**-24 + 2**-52, 2 - 2**-25, 2**-126 - 2**-150]
    values = np.array(
        [*special, *ties, *(rng.normal(size=3000) * 10 ** rng.uniform(-48, 42, 3000))]
    )
    out = as_numpy(ks.layers.DecodeRaw("float64")(values.view("uint8")[None]))[0]
    with np.errstate(over="ignore"):
        assert out.tobytes() == values.astype(out.dtype).tobytes()


def test_decode_raw_explains_a_wrong_byte_count():
    with pytest.raises(ValueError, match=r"twice what float32 \(4,\) needs.*float64 fits"):
        ks.layers.DecodeRaw("float32", (4,))(keras.Input((32,), dtype="uint8"))
    with pytest.raises(ValueError, match="uint8 bytes"):
        ks.layers.DecodeRaw("float32", (4,))(keras.Input((16,)))


@pytest.mark.parametrize(
    "x", ["image", "wave", ["flag", "image", "depth/m", "count"], ["wave", "count"]], ids=str
)
def test_the_layer_gives_what_the_sequence_gives(shards, x):
    layer = ks.TFRecordLayer.from_files(shards, x)
    assert {tensor.dtype for tensor in keras.tree.flatten(layer.make_input())} == {"uint8"}
    out = layer_model(layer).predict(layer.read(shards, **ORDERED), verbose=0)
    for ours, expected in zip(*map(keras.tree.flatten, (out, read(shards, x)[0][0])), strict=True):
        assert ours.dtype.kind == expected.dtype.kind
        np.testing.assert_array_equal(ours, expected.astype(ours.dtype), strict=True)


@pytest.mark.parametrize(
    ("x", "shape"), [("image", (4, 5, 3)), ("depth/m", (2, 3)), ("wave", (None,))]
)
def test_fit_save_and_load(shards, tmp_path, x, shape):
    layer = ks.TFRecordLayer.from_files(shards / "*.tfrecord", x=x)
    records = layer.make_input()
    values = keras.ops.cast(layer(records), "float32")
    assert values.shape[1:] == shape
    head = keras.layers.Dense(1)(
        keras.ops.sum(values, axis=tuple(range(1, len(shape) + 1)))[:, None]
    )
    model = keras.Model(records, head)
    model.compile("adam", "mse", jit_compile=keras.backend.backend() != "torch")
    data = layer.read(shards, y="label", batch_size=3, shuffle=False, workers=1)
    assert np.isfinite(model.fit(data, verbose=0).history["loss"]).all()
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    again = loaded.layers[1].read(shards, batch_size=3, **ORDERED)
    np.testing.assert_allclose(
        loaded.predict(again, verbose=0), model.predict(data, verbose=0), rtol=1e-5
    )


def test_a_saved_model_is_portable(shards, tmp_path):
    features = {
        "count": ks.Feature("int64", default=-7),
        "unused": ks.Feature("string", default=b"x"),
    }
    layer = ks.TFRecordLayer.from_files(shards, ["depth/m", "count"], features)
    records = layer.make_input()
    values = layer(records)
    scaled = ks.layers.Normalize(2)(values["depth/m"])
    keras.Model(records, [scaled, ks.layers.Normalize()(values["count"])]).save(
        tmp_path / "model.keras"
    )
    code = """
        import keras_stream, keras, numpy as np
        model = keras.saving.load_model("model.keras")
        assert model.layers[1].features["unused"].default == b"x"
        np.savez("out", *model.predict(model.layers[1].read("shards", shuffle=False), verbose=0))
    """
    run_script(tmp_path, code, env={"KERAS_BACKEND": "jax" if ON_TENSORFLOW else "tensorflow"})
    depth, count = np.load(tmp_path / "out.npz").values()
    np.testing.assert_allclose(depth, 2 * read(shards, "depth/m")[0][0], rtol=1e-6)
    assert count.tolist() == [-n for n in range(12)]


def test_the_layer_has_the_checks_of_the_sequence(shards, tmp_path):
    with pytest.raises(ValueError, match="float64 fits"):
        ks.TFRecordLayer({"depth/m": ks.Feature("float32", (2, 3))}).read(shards)
    large = tf_write(tmp_path / "large", [{"n": 2**40}])
    layer = ks.TFRecordLayer.from_files(large, "n")
    if narrows_64_bits():
        with pytest.raises(ValueError, match="does not fit in int32"):
            layer.read(large, **ORDERED)[0]
    else:
        assert layer_model(layer).predict(layer.read(large, **ORDERED), verbose=0) == [2**40]


def test_encoded_images_are_decoded_on_the_workers(tmp_path):
    png = save_image(tmp_path / "p.png", photo()).read_bytes()
    path = tf_write(tmp_path / "a", [{"image": png}] * 2)
    for options in ({}, {"image_size": (8, 6), "data_format": "channels_first"}):
        layer = ks.TFRecordLayer.from_files(path, "image", **options)
        expected = read(path, "image", **options)[0][0]
        np.testing.assert_array_equal(as_numpy(layer(layer.read(path, **ORDERED)[0][0])), expected)
        if ON_TENSORFLOW:
            assert mean_difference(layer(tf.constant(tf_read(path))), expected) < 1


def test_variable_lengths_through_fit_whatever_the_first_batches(shards):
    data = read(shards, "wave", "label", batch_size=2, transform=lambda x, y: (x[:, None], y))
    assert np.isfinite(pooling_model((None, 1)).fit(data, verbose=0).history["loss"]).all()


@pytest.mark.skipif(ON_TENSORFLOW, reason="TensorFlow has strings")
def test_strings_get_a_clear_error_elsewhere(shards):
    with pytest.raises(NotImplementedError, match="KERAS_BACKEND=tensorflow"):
        ks.layers.DecodeImage((8, 8))
    with pytest.raises(NotImplementedError, match="needs string tensors"):
        ks.TFRecordLayer.from_files(shards).make_input(serialized=True)


@tensorflow_only
def test_serialized_examples_in_tf_data(shards):
    layer = ks.TFRecordLayer.from_files(shards)
    records = tf.data.TFRecordDataset([str(path) for path in shards.iterdir()])
    for name, expected in read(shards)[0][0].items():
        np.testing.assert_array_equal(
            next(iter(records.batch(12).map(layer)))[name], expected, strict=True
        )
    assert next(iter(records.map(layer)))["image"].shape == (4, 5, 3)


@tensorflow_only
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


@tensorflow_only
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


@tensorflow_only
def test_fit_on_serialized_examples_then_export_and_serve(shards, tmp_path):
    layer = ks.TFRecordLayer.from_files(shards, "image")
    records, head = layer.make_input(serialized=True), pooling_model((4, 5, 3), "int16")
    model = keras.Model(records, head(layer(records)))
    model.compile("adam", "mse")
    assert not layer.supports_jit
    raw = tf_read(list(shards.iterdir()))
    model.fit(
        tf.data.Dataset.from_tensor_slices((raw, np.zeros(12))).batch(4), shuffle=False, verbose=0
    )
    model.export(tmp_path / "served", verbose=False)
    loaded = tf.saved_model.load(tmp_path / "served")
    served = loaded.serve(tf.constant(raw))
    np.testing.assert_allclose(served, head.predict(read(shards, "image"), verbose=0), atol=1e-5)


@tensorflow_only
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
    keras.saving.load_model(tmp_path / "m.keras").export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(tmp_path / "served").serve(
        list(map(tf.io.read_file, data.file_paths))
    )
    assert served.dtype == tf.uint8
    assert max(map(mean_difference, served, stacked(data))) < 1.5


@tensorflow_only
def test_decode_image_on_public_photos(public_data):
    for folder in ("photos", "images/exif"):
        data = ks.ImageFolderSequence(public_data / folder, labels=None, image_size=224, **ORDERED)
        served = tf.function(ks.layers.DecodeImage(224))(
            tf.stack(list(map(tf.io.read_file, data.file_paths)))
        )
        assert max(map(mean_difference, served, stacked(data))) < 2.5


@tensorflow_only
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


@tensorflow_only
def test_decode_image_keeps_16_bit_values_as_floats(tmp_path):
    content = save_image(tmp_path / "a.png", np.full((2, 2), 1000, "uint16")).read_bytes()
    assert (ks.layers.DecodeImage(2, dtype="float32")(tf.constant([content])).numpy() == 1000).all()
