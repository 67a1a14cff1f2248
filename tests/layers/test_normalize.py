import sys

import keras
import numpy as np
import pytest

import keras_stream as ks
from tests.support.helpers import Numbered, ids, run_script

pytestmark = pytest.mark.backends

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 4, 5, 3), np.uint8)


def apply(layer, x):
    return keras.ops.convert_to_numpy(layer(x))


def test_defaults_change_only_the_dtype():
    np.testing.assert_array_equal(
        apply(ks.layers.Normalize(), PIXELS), PIXELS.astype("float32"), strict=True
    )


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.parametrize(
    ("preset", "mode"),
    [("symmetric", "tf"), ("imagenet", "torch"), ("caffe", "caffe"), ("unit", None)],
)
def test_presets_match_keras_applications_and_invert(preset, mode, data_format):
    x = PIXELS if data_format == "channels_last" else np.moveaxis(PIXELS, -1, 1).copy()
    preprocess = keras.applications.imagenet_utils.preprocess_input
    expected = preprocess(x.astype("float32"), data_format, mode) if mode else x / 255
    out = apply(ks.layers.Normalize.from_preset(preset, data_format=data_format), x)
    np.testing.assert_allclose(out, expected, atol=1e-4)
    inverse = ks.layers.Normalize.from_preset(preset, data_format=data_format, invert=True)
    np.testing.assert_allclose(apply(inverse, out), x, atol=1e-3)


def test_every_model_of_keras_applications_is_a_preset():
    models = {n: v for n, v in vars(keras.applications).items() if callable(v) and n[0] != "_"}
    modules = {n: v for n, v in vars(keras.applications).items() if hasattr(v, "preprocess_input")}
    del modules["imagenet_utils"]
    assert len(models) >= 38 and len(modules) >= 16
    homes = {name: sys.modules[model.__module__] for name, model in models.items()}
    for name, home in (homes | modules).items():
        expected = home.preprocess_input(PIXELS.astype("float32"))
        found = keras.ops.convert_to_numpy(ks.layers.Normalize.from_preset(name)(PIXELS))
        np.testing.assert_allclose(found, expected, atol=1e-4, err_msg=name)
    with pytest.raises(ValueError, match="Did you mean 'ResNet50'"):
        ks.layers.Normalize.from_preset("ResNet500")


def test_adapt_ignores_nan_and_copes_with_constant_and_offset_channels():
    x = np.random.default_rng(0).normal(size=(50, 7, 3)) * [2, 0, 1] + [5, 0.1, 1e8]
    x[::3, 2, 0] = np.nan
    layer = ks.layers.Normalize(scale=0.5)
    layer.adapt(ks.StreamSequence(x, batch_size=8, drop_remainder=True, workers=0))
    np.testing.assert_allclose(layer.mean, np.nanmean(x, axis=(0, 1)) / 2, rtol=1e-12)
    expected = np.nanstd(x, axis=(0, 1)) / 2
    np.testing.assert_allclose(layer.std, [expected[0], 1, expected[2]], rtol=1e-7)
    np.testing.assert_allclose(apply(layer, x.astype("float32"))[..., 1], 0, atol=1e-7)


def test_adapt_takes_arrays_and_iterables_and_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr("keras_stream._util.progress._DELAY_SECONDS", 0)
    first = np.moveaxis(PIXELS, -1, 1)
    for data in (first, [(first[:2], None), (first[2:], None)], iter([first])):
        layer = ks.layers.Normalize(data_format="channels_first")
        layer.adapt(data)
        np.testing.assert_allclose(layer.std, PIXELS.std(axis=(0, 1, 2)))
    assert "Adapting" in capsys.readouterr().err
    with pytest.raises(ValueError, match="no finite value"):
        layer.adapt(np.full((2, 3), np.nan))
    with pytest.raises(ValueError, match="needs one input"):
        layer.adapt([({"a": first, "b": first},)])


def test_adapt_leaves_the_order_alone_and_skips_augmentation():
    options = {"seed": 1, "workers": 0, "augment": lambda x, y, rng: (x + 100, y)}
    data, layer = ks.StreamSequence(Numbered(11), **options), ks.layers.Normalize()
    layer.adapt(data)
    assert layer.mean == 5
    assert ids(data) == ids(ks.StreamSequence(Numbered(11), **options))


@pytest.mark.parametrize("dtype", ["uint16", "int16", "float32"])
def test_sixteen_bit_data_under_mixed_float16_and_xla(dtype):
    low, high = (-32768, 32768) if dtype == "int16" else (0, 65536)
    x = np.random.default_rng(0).integers(low, high, (16, 4, 2)).astype(dtype)
    x[0, 0] = [low, high - 1]
    layer = ks.layers.Normalize(dtype="mixed_float16")
    layer.adapt(x)
    model = keras.Sequential([keras.Input((4, 2), dtype=dtype), layer])
    model.compile(jit_compile=keras.backend.backend() != "torch")
    out = model.predict(ks.StreamSequence(x, shuffle=False, workers=0), verbose=0)
    assert out.dtype == np.float16
    exact = x.astype("float64")
    np.testing.assert_allclose(out, (exact - exact.mean((0, 1))) / exact.std((0, 1)), atol=2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"std": [1, 0, 1]}, "must be positive"),
        ({"mean": [1, 2], "std": [1, 2, 3]}, "has 2 channels"),
        ({"mean": float("nan")}, "finite"),
        ({"scale": 0}, "other than 0"),
        ({"mean": [1, 2]}, "values for 2 channels"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        ks.layers.Normalize(**options)(PIXELS)


def adapted_model(adapt=True):
    layer = ks.layers.Normalize(scale=1 / 255)
    model = keras.Sequential([keras.Input((4, 5, 3), dtype="uint8"), layer])
    if adapt:
        layer.adapt(PIXELS)
    return model


def test_weights_files_carry_the_statistics(tmp_path):
    adapted_model().save_weights(tmp_path / "m.weights.h5")
    fresh = adapted_model(adapt=False)
    fresh.load_weights(tmp_path / "m.weights.h5")
    np.testing.assert_array_equal(apply(fresh, PIXELS), apply(adapted_model(), PIXELS))


def test_a_saved_model_loads_in_a_fresh_process_on_another_backend(tmp_path):
    model = adapted_model()
    model.save(tmp_path / "model.keras")
    np.save(tmp_path / "x.npy", PIXELS)
    other, imports = {
        "tensorflow": ("jax", "keras_stream, keras"),
        "jax": ("torch", "keras, keras_stream"),
        "torch": ("tensorflow", "keras_stream, keras"),
    }[keras.backend.backend()]
    code = f"""
        import {imports}
        import numpy as np
        model = keras.saving.load_model("model.keras")
        np.save("out.npy", model.predict(np.load("x.npy"), verbose=0))
    """
    run_script(tmp_path, code, env={"KERAS_BACKEND": other})
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), apply(model, PIXELS), atol=1e-5)


def test_the_statistics_are_weights_that_a_compiled_model_picks_up():
    fresh = adapted_model(adapt=False)
    fresh.predict(PIXELS, verbose=0)
    fresh.set_weights(adapted_model().get_weights())
    np.testing.assert_allclose(fresh.predict(PIXELS, verbose=0).std(axis=(0, 1, 2)), 1, atol=1e-4)
    np.testing.assert_allclose(fresh.layers[0].mean, PIXELS.mean(axis=(0, 1, 2)) / 255)


def test_adapt_does_not_count_padding():
    layer = ks.layers.Normalize()
    layer.adapt(
        ks.StreamSequence([np.full((n, 1), 10.0) for n in (1, 9)], pad_to_largest=True, workers=0)
    )
    assert (layer.mean, layer.std) == (10, 1)
