"""`keras-stream demo`: trains a small network on a folder of images."""

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

import keras_stream as ks
from keras_stream.errors import ArgumentError, warn
from keras_stream.sources.detect.layouts import find_splits
from keras_stream.sources.images.pair_folders import as_images_and_masks
from keras_stream.storage.choice import storage_for
from keras_stream.storage.listing import check_folder

_CORNERS = {"circle": 64, "square": 4, "triangle": 3}
_SIDE = 96


def demo(options: argparse.Namespace) -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    if options.folder is not None:
        # Before the seconds that Keras takes to load.
        check_folder(storage_for(options.folder), options.folder)
        _train(_class_folder(options.folder), options)
        return
    with tempfile.TemporaryDirectory(prefix="keras_stream_demo_") as folder:
        draw_shapes(Path(folder), per_class=600)
        _train(folder, options)


def _class_folder(folder: str) -> str:
    is_paired = as_images_and_masks(storage_for(folder).names_in(folder))
    if not is_paired and (splits := find_splits(folder)):
        warn(f"The folders in {folder!r} are splits, not classes. The demo uses {splits[0]!r}.")
        folder = splits[0]
    if pair := as_images_and_masks(storage_for(folder).names_in(folder)):
        raise ArgumentError(
            f"The demo needs a folder per class, but {folder!r} holds images and masks: {pair}. "
            "`keras-stream inspect` shows how to load them."
        )
    return folder


def draw_shapes(folder: Path, per_class: int) -> None:
    """Write JPEGs of bright shapes on dark noise, a folder per shape."""
    rng = np.random.default_rng(0)
    for shape, corners in _CORNERS.items():
        (folder / shape).mkdir(parents=True)
        for number in range(per_class):
            image = Image.fromarray(rng.integers(0, 80, (_SIDE, _SIDE, 3), np.uint8))
            radius = float(rng.uniform(0.2, 0.35) * _SIDE)
            x, y = rng.uniform(radius, _SIDE - radius, 2).tolist()
            colour = tuple(rng.integers(130, 256, 3).tolist())
            ImageDraw.Draw(image).regular_polygon((x, y, radius), corners, fill=colour)
            image.save(folder / shape / f"{number:04}.jpg", quality=90)


def _train(folder: str, options: argparse.Namespace) -> None:
    import keras

    keras.utils.set_random_seed(0)
    with ks.ImageFolderSequence(folder, image_size=options.size, on_error="skip") as images:
        classes = images.class_names or []
        if len(classes) < 2:
            raise ArgumentError(f"The demo needs at least 2 class folders. Found {classes}.")
        train, validation = images.split(0.2)
        sample = train[0][0]
        normalize = ks.layers.Normalize()
        normalize.adapt(train, steps=8)
        model = _network(keras.Input(sample.shape[1:], dtype=sample.dtype.name), normalize, classes)
        marks: list[float] = []
        clock = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_: marks.append(time.perf_counter()),
            on_test_begin=lambda *_: marks.append(time.perf_counter()),
        )
        history = model.fit(
            train, validation_data=validation, epochs=options.epochs, callbacks=[clock], verbose=2
        )
        rate = train.num_samples / (marks[-1] - marks[-2])
        print(f"Validation accuracy: {history.history['val_accuracy'][-1]:.1%}")
        print(
            f"Training speed: {rate:,.0f} images/s in the last epoch, "
            f"on {keras.backend.backend()} with {train.num_workers} workers"
        )


def _network(inputs: Any, normalize: Any, classes: list[str]) -> Any:
    import keras

    layers = [inputs, normalize]
    for filters in (16, 32, 64):
        layers.append(keras.layers.Conv2D(filters, 3, strides=2, padding="same", activation="relu"))
    layers += [keras.layers.GlobalMaxPooling2D(), keras.layers.Dense(len(classes))]
    model = keras.Sequential(layers)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(3e-3), loss, metrics=["accuracy"])
    return model
