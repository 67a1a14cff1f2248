"""Reading from the cache, and filling it."""

import os
from pathlib import Path

import keras

import keras_stream as ks
from tests.benchmarks import peers, photos
from tests.benchmarks.images import tuned
from tests.benchmarks.measure import fit_rate, installed, iteration_rate, medians, ratio_rows


def filled(settings):
    data = photos.ours(photos.photo_folder(settings), cache=settings.scratch / "cache")
    for _ in data:
        pass
    os.sync()
    return data


def warmed(data, run):
    """The system may have dropped idle pages while a peer ran; a peer's own memory it cannot."""

    def warm_then_run():
        for _ in data:
            pass
        return run()

    return warm_then_run


def forget(paths):
    """Drop files from the page cache."""
    for path in paths:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def filling(settings):
    folder, place = photos.photo_folder(settings), settings.scratch / "filling"

    def run(cache):
        ks.caches.clear_caches(place)
        with photos.ours(folder, cache=cache) as data:
            return iteration_rate(data)()

    rates = medians(
        {"ours": lambda: run(place), "our uncached pass": lambda: run(None)}, settings.rounds
    )
    yield from ratio_rows("The pass that fills the cache", rates, {"our uncached pass": 0.9})


def cached_through_fit(settings):
    folder, backend = photos.photo_folder(settings), keras.backend.backend()
    in_ram = tuned(folder, lambda data: fit_rate(data, epochs=4), cache=True)
    in_ram = {
        name.replace("tuned tf.data", "tf.data, cache in RAM"): run for name, run in in_ram.items()
    }
    for run in in_ram.values():
        run()
    with filled(settings) as data:
        contenders, targets = (
            {"ours": warmed(data, fit_rate(data, epochs=4)), **in_ram},
            {"tf.data, cache in RAM": None},
        )
        if backend == "tensorflow":
            contenders["image_dataset_from_directory"] = fit_rate(photos.stock_keras(folder))
            targets = {"tf.data, cache in RAM": 2, "image_dataset_from_directory": 15}
        rates = medians(contenders, settings.rounds)
    yield from ratio_rows(f"Cached, through `fit`, {backend}", rates, targets)


def cached_iteration(settings):
    with filled(settings) as data:
        contenders = {"ours": warmed(data, iteration_rate(data, passes=8))}

        def cold():
            data.close()  # Mapped pages cannot be dropped.
            forget(
                Path(cache.path, "samples.bin")
                for cache in ks.caches.list_caches(settings.scratch / "cache")
            )
            return iteration_rate(data)()

        if installed("ffcv"):
            files = photos.files_and_labels(photos.photo_folder(settings))
            loader = peers.with_ffcv(*files, settings.scratch / "photos.beton")
            contenders["FFCV, raw"] = warmed(loader, iteration_rate(loader, passes=8))
        rates = medians(contenders, settings.rounds)
        if "FFCV, raw" in rates:
            yield from ratio_rows("Cached, iteration", rates, {"FFCV, raw": 1.0})
        rates = medians({"ours": cold, "our warm cache": contenders["ours"]}, settings.rounds)
        yield from ratio_rows("Cached, iteration, cold page cache", rates, {"our warm cache": None})


class OneBatch(keras.utils.PyDataset):
    def __init__(self, batch):
        super().__init__()
        self.batch = batch

    def __len__(self):
        return 125

    def __getitem__(self, index):
        return self.batch


def real_model(settings):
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
    with filled(settings) as data:
        sources = {"ours": data, "one constant batch": OneBatch(data[0])}
        runs = {
            name: fit_rate(source, model=model, steps_per_epoch=70)
            for name, source in sources.items()
        }
        rates = medians(runs, settings.rounds)
    yield from ratio_rows("A small CNN, cached", rates, {"one constant batch": 0.95})


CASES = [filling, cached_through_fit, cached_iteration, real_model]
