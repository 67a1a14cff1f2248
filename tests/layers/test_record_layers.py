"""The layers that run on every backend. This file needs no TensorFlow."""

import importlib.util

import keras
import ml_dtypes
import numpy as np
import pytest

import keras_stream as ks
from keras_stream.bridge.backends import narrows_64_bits
from tests.support.helpers import ORDERED, photo, read, run_script, save_image
from tests.support.models import pooling_model

pytestmark = pytest.mark.backends
ON_TENSORFLOW = keras.backend.backend() == "tensorflow"


def as_numpy(tensor):
    if keras.backend.backend() == "torch" and "bfloat16" not in str(tensor.dtype):
        return tensor.numpy()
    return keras.ops.convert_to_numpy(tensor)


def layer_model(layer, **options):
    records = layer.make_input(**options)
    return keras.Model(records, layer(records))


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
def test_the_layer_gives_what_the_sequence_gives(mixed_shards, x):
    layer = ks.TFRecordLayer.from_files(mixed_shards, x)
    assert {tensor.dtype for tensor in keras.tree.flatten(layer.make_input())} == {"uint8"}
    out = layer_model(layer).predict(layer.read(mixed_shards, **ORDERED), verbose=0)
    for ours, expected in zip(
        *map(keras.tree.flatten, (out, read(mixed_shards, x)[0][0])), strict=True
    ):
        assert ours.dtype.kind == expected.dtype.kind
        np.testing.assert_array_equal(ours, expected.astype(ours.dtype), strict=True)


@pytest.mark.parametrize(
    ("x", "shape"), [("image", (4, 5, 3)), ("depth/m", (2, 3)), ("wave", (None,))]
)
def test_fit_save_and_load(mixed_shards, tmp_path, x, shape):
    layer = ks.TFRecordLayer.from_files(mixed_shards / "*.tfrecord", x=x)
    records = layer.make_input()
    values = keras.ops.cast(layer(records), "float32")
    assert values.shape[1:] == shape
    head = keras.layers.Dense(1)(
        keras.ops.sum(values, axis=tuple(range(1, len(shape) + 1)))[:, None]
    )
    model = keras.Model(records, head)
    model.compile("adam", "mse", jit_compile=keras.backend.backend() != "torch")
    data = layer.read(mixed_shards, y="label", batch_size=3, shuffle=False, workers=1)
    assert np.isfinite(model.fit(data, verbose=0).history["loss"]).all()
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    again = loaded.layers[1].read(mixed_shards, batch_size=3, **ORDERED)
    np.testing.assert_allclose(
        loaded.predict(again, verbose=0), model.predict(data, verbose=0), rtol=1e-5
    )


def test_a_saved_model_is_portable(mixed_shards, tmp_path):
    features = {
        "count": ks.Feature("int64", default=-7),
        "unused": ks.Feature("string", default=b"x"),
    }
    layer = ks.TFRecordLayer.from_files(mixed_shards, ["depth/m", "count"], features)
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
    others = sorted({"jax", "tensorflow", "torch"} - {keras.backend.backend()})
    other = next(filter(importlib.util.find_spec, others))
    run_script(tmp_path, code, env={"KERAS_BACKEND": other})
    depth, count = np.load(tmp_path / "out.npz").values()
    np.testing.assert_allclose(depth, 2 * read(mixed_shards, "depth/m")[0][0], rtol=1e-6)
    assert count.tolist() == [-n for n in range(12)]


def test_the_layer_has_the_checks_of_the_sequence(mixed_shards, tmp_path):
    with pytest.raises(ValueError, match="float64 fits"):
        ks.TFRecordLayer({"depth/m": ks.Feature("float32", (2, 3))}).read(mixed_shards)
    large = ks.write_tfrecords([{"n": 2**40}], tmp_path / "large")
    layer = ks.TFRecordLayer.from_files(large, "n")
    if narrows_64_bits():
        with pytest.raises(ValueError, match="does not fit in int32"):
            layer.read(large, **ORDERED)[0]
    else:
        assert layer_model(layer).predict(layer.read(large, **ORDERED), verbose=0) == [2**40]


def test_encoded_images_are_decoded_on_the_workers(tmp_path):
    png = save_image(tmp_path / "p.png", photo()).read_bytes()
    path = ks.write_tfrecords([{"image": png}] * 2, tmp_path / "a")
    for options in ({}, {"image_size": (8, 6), "data_format": "channels_first"}):
        layer = ks.TFRecordLayer.from_files(path, "image", **options)
        expected = read(path, "image", **options)[0][0]
        np.testing.assert_array_equal(as_numpy(layer(layer.read(path, **ORDERED)[0][0])), expected)


def test_variable_lengths_through_fit_whatever_the_first_batches(mixed_shards):
    data = read(mixed_shards, "wave", "label", batch_size=2, transform=lambda x, y: (x[:, None], y))
    assert np.isfinite(pooling_model((None, 1)).fit(data, verbose=0).history["loss"]).all()


@pytest.mark.skipif(ON_TENSORFLOW, reason="TensorFlow has strings")
def test_strings_get_a_clear_error_elsewhere(mixed_shards):
    with pytest.raises(NotImplementedError, match="KERAS_BACKEND=tensorflow"):
        ks.layers.DecodeImage((8, 8))
    with pytest.raises(NotImplementedError, match="needs string tensors"):
        ks.TFRecordLayer.from_files(mixed_shards).make_input(serialized=True)
