"""Reading from the cache, and filling it."""

import os
from pathlib import Path

import keras

import keras_stream as ks
from tests.benchmarks import peers, photos, tf_peers
from tests.benchmarks.measure import (
    OneBatch,
    fit_rate,
    installed,
    iteration_rate,
    medians,
    ratio_rows,
    warmed,
)


def filled(settings):
    data = warmed(photos.ours(photos.photo_folder(settings), cache=settings.scratch / "cache"))
    os.sync()
    return data


def cold(settings):
    """A full cache that is on the disk alone."""
    with filled(settings) as data:  # Mapped pages cannot be dropped, so the workers must go.
        pass
    for cache in ks.caches.list_caches(settings.scratch / "cache"):
        with Path(cache.path, "samples.bin").open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return data


def filling(settings):
    folder, place = photos.photo_folder(settings), settings.scratch / "filling"

    def run(cache):
        ks.caches.clear_caches(place)
        return iteration_rate(photos.ours(folder, cache=cache))

    rates = medians(
        {"ours": lambda: run(place), "our uncached pass": lambda: run(None)}, settings.rounds
    )
    yield from ratio_rows("The pass that fills the cache", rates, {"our uncached pass": 0.9})


def cached_through_fit(settings):
    folder, backend = photos.photo_folder(settings), keras.backend.backend()
    in_ram, stock = "tf.data, cache in RAM", "image_dataset_from_directory"
    constant = "one constant batch"

    def rate(data):
        """The first epoch is left out, with all that was read ahead while the model compiled."""
        return fit_rate(data, warm=len(data), epochs=8)

    contenders = {
        "ours": lambda: rate(filled(settings)),
        constant: lambda: rate(OneBatch(photos.ours(folder, workers=0)[0], 125)),
        **tf_peers.tuned(folder, lambda data: rate(warmed(data)), in_ram, cache=True),
    }
    targets = {in_ram: 1.1, constant: None}
    if backend == "tensorflow":
        contenders["cold"] = lambda: fit_rate(cold(settings))
        contenders[stock] = lambda: fit_rate(tf_peers.stock_keras(folder))
        targets[stock] = None
    rates, work = medians(contenders, settings.rounds), f"Cached, through `fit`, {backend}"
    yield from ratio_rows(work, rates, targets)
    if "cold" in rates:
        yield from ratio_rows(f"{work}, cold page cache", rates, {in_ram: None}, ours="cold")


def cached_iteration(settings):
    contenders = {
        "ours": lambda: iteration_rate(warmed(warmed(filled(settings))), passes=16),
        "cold": lambda: iteration_rate(cold(settings)),
    }
    if installed("ffcv"):
        files = photos.files_and_labels(photos.photo_folder(settings))
        contenders["FFCV, raw"] = lambda: iteration_rate(
            warmed(warmed(peers.with_ffcv(*files, settings.scratch / "photos.beton"))), passes=16
        )
    rates = medians(contenders, settings.rounds)
    if "FFCV, raw" in rates:
        yield from ratio_rows("Cached, iteration", rates, {"FFCV, raw": 1.0})
    rates["our warm cache"] = rates["ours"]
    yield from ratio_rows(
        "Cached, iteration, cold page cache", rates, {"our warm cache": None}, ours="cold"
    )


def small_cnn():
    layers = [keras.layers.Conv2D(filters, 3, 2, activation="relu") for filters in (8, 16, 32, 64)]
    model = keras.Sequential(
        [
            keras.Input((*photos.SIZE, 3), dtype="uint8"),
            ks.layers.Normalize.from_preset("imagenet"),
            *layers,
            keras.layers.GlobalAveragePooling2D(),
            keras.layers.Dense(10, "softmax"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def real_model(settings):
    def rate(data):
        return fit_rate(data, model=small_cnn(), steps_per_epoch=60)

    contenders = {
        "ours": lambda: rate(filled(settings)),
        "one constant batch": lambda: rate(
            OneBatch(photos.ours(photos.photo_folder(settings), workers=0)[0], 125)
        ),
    }
    rates = medians(contenders, settings.rounds)
    yield from ratio_rows("A small CNN, cached", rates, {"one constant batch": 0.95})


CASES = [filling, cached_through_fit, cached_iteration, real_model]
