"""The layers and `fit` on a GPU. It needs no TensorFlow."""

import statistics
import tempfile
import time

import keras
import numpy as np
from keras import ops

import keras_stream as ks
from tests.benchmarks import peers, photos
from tests.benchmarks.measure import (
    OneBatch,
    alone,
    fit_rate,
    installed,
    medians,
    ratio_rows,
    warmed,
)

BATCH = 128
MEAN, STD = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])


def ours(settings, **options):
    return photos.ours(photos.photo_folder(settings, 200 * BATCH), batch_size=BATCH, **options)


def cached(settings, **options):
    return warmed(ours(settings, cache=settings.scratch / "cache", **options))


def compiled(inputs, features, loss="sparse_categorical_crossentropy"):
    model = keras.Model(inputs, keras.layers.Dense(10, "softmax", dtype="float32")(features))
    model.compile("sgd", loss)
    return model


def averaging(inputs, pixels):
    """It reads every value, so that the compiler cannot leave the layer's work out."""
    return compiled(inputs, ops.mean(pixels, axis=(1, 2)))


def normalize_layer(settings):
    def on_device():
        pixels = keras.Input((*photos.SIZE, 3), dtype="uint8")
        model = averaging(pixels, ks.layers.Normalize.from_preset("imagenet")(pixels))
        return fit_rate(cached(settings), BATCH, model, epochs=2)

    def on_workers():
        pixels = keras.Input((*photos.SIZE, 3))
        data = cached(settings, transform=lambda x, y: ((x - MEAN) / STD, y))
        return fit_rate(data, BATCH, averaging(pixels, pixels))

    peer = "scaling to float32 on the workers"
    rates = medians({"ours": on_device, peer: on_workers}, settings.rounds)
    yield from ratio_rows("Cached, `Normalize` in the model", rates, {peer: None})


def record_layer(settings):
    folder, rng = settings.scratch / "float_records", np.random.default_rng(0)
    if not folder.exists():
        samples = (
            {"x": rng.random((64, 64, 8), np.float32), "y": n % 10} for n in range(100 * BATCH)
        )
        ks.write_tfrecords(samples, folder, verbose=False)
    options = {"y": "y", "batch_size": BATCH, "verbose": False}

    def on_device():
        layer = ks.TFRecordLayer.from_files(folder, "x")
        records = layer.make_input()
        return fit_rate(
            layer.read(folder, **options), BATCH, averaging(records, layer(records)), epochs=6
        )

    def on_workers():
        values = keras.Input((64, 64, 8))
        return fit_rate(
            ks.TFRecordSequence(folder, "x", **options), BATCH, averaging(values, values), epochs=6
        )

    peer = "our `TFRecordSequence`"
    rates = medians({"ours": on_device, peer: on_workers}, settings.rounds)
    yield from ratio_rows("128 KB float32 records, `TFRecordLayer`", rates, {peer: None})


def layer_times(settings):
    def milliseconds(layer, batch):
        import jax

        layer.build(batch.shape)
        call, batch, seconds = jax.jit(layer), jax.device_put(batch), []
        for _ in range(7):
            start = time.perf_counter()
            for _ in range(100):
                out = call(batch)
            out.block_until_ready()
            seconds.append((time.perf_counter() - start) / 100)
        return 1000 * statistics.median(seconds)

    def run():
        pixels = np.random.default_rng(0).integers(0, 256, (BATCH, *photos.SIZE, 3), np.uint8)
        data = pixels.reshape(BATCH, -1)
        cases = {
            "`Normalize`": (ks.layers.Normalize.from_preset("imagenet"), pixels),
            "`DecodeRaw`, float32": (ks.layers.DecodeRaw("float32"), data),
            "`DecodeRaw`, float64": (ks.layers.DecodeRaw("float64"), data),
        }
        return {name: milliseconds(*case) for name, case in cases.items()}

    if keras.backend.backend() == "jax":
        for name, taken in alone(run).items():
            yield f"{name}, 19 MB on the device", f"{taken:.3f} ms", "", "", "", ""


def resnet_model(**options):
    keras.config.set_dtype_policy("mixed_bfloat16")
    pixels = keras.Input((*photos.SIZE, 3), dtype="uint8")
    network = keras.applications.ResNet50(False, None, pooling="avg")
    return compiled(pixels, network(ks.layers.Normalize.from_preset("caffe")(pixels)), **options)


def resnet(settings):
    def rate(data):
        return fit_rate(data, BATCH, resnet_model())

    contenders = {
        "ours": lambda: rate(ours(settings)),
        "cached": lambda: rate(cached(settings)),
        "one constant batch": lambda: rate(OneBatch(ours(settings, workers=0)[0], 200)),
    }
    if installed("torch"):
        files = photos.files_and_labels(photos.photo_folder(settings, 200 * BATCH))
        contenders["torch, simplejpeg"] = lambda: rate(peers.with_torch(*files, BATCH))
    rates = medians(contenders, settings.rounds)
    yield from ratio_rows("ResNet-50 from JPEG", rates, dict.fromkeys(list(rates)[2:]))
    yield from ratio_rows("ResNet-50, cached", rates, {"one constant batch": 0.95}, ours="cached")


def with_recipe(settings, **options):
    steps = ks.augment
    augment = [
        steps.RandomResizedCrop(photos.SIZE),
        steps.RandomFlip(),
        steps.RandAugment(),
        steps.RandomErasing(),
    ]
    options |= {"image_size": None, "label_mode": "categorical"}
    return ours(settings, augment=augment, batch_augment=steps.MixUp(0.2), **options)


def resnet_recipe(settings):
    def rate(data, callbacks=()):
        model = resnet_model(loss="categorical_crossentropy")
        return fit_rate(data, BATCH, model, callbacks=callbacks)

    def resumable():
        data = with_recipe(settings)
        with tempfile.TemporaryDirectory(dir=settings.scratch) as folder:
            return rate(data, [ks.callbacks.Resume(data, folder)])

    constant, work = "one constant batch", "ResNet-50 with the whole recipe"
    contenders = {
        "ours": lambda: rate(with_recipe(settings)),
        "resumable": resumable,
        constant: lambda: rate(OneBatch(with_recipe(settings, workers=0)[0], 200)),
    }
    rates = medians(contenders, settings.rounds)
    yield from ratio_rows(work, rates, {constant: 0.95})
    yield from ratio_rows(f"{work} and `Resume`", rates, {constant: 0.95}, ours="resumable")


CASES = [layer_times, normalize_layer, record_layer, resnet, resnet_recipe]
