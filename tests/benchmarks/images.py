"""Decoding JPEG files, with no cache."""

import cv2
import keras
import numpy as np
import tensorflow as tf
from PIL import Image

import keras_stream as ks
from tests.benchmarks import peers, photos
from tests.benchmarks.measure import (
    fit_rate,
    installed,
    iteration_rate,
    medians,
    ratio_rows,
    tf_data_settings,
)
from tests.helpers import stacked


def tuned(folder, rate=fit_rate, **options):
    return tf_data_settings(
        "tuned tf.data", lambda n: rate(photos.tuned_tf_data(folder, n, **options))
    )


def jpeg_through_fit(settings):
    folder = photos.photo_folder(settings)
    with photos.ours(folder) as data:
        pillow = photos.PillowDataset(folder, workers=data.num_workers, use_multiprocessing=True)
        contenders = {"ours": fit_rate(data), **tuned(folder)}
        targets = {"tuned tf.data": 1.2}
        if keras.backend.backend() == "tensorflow":
            contenders["image_dataset_from_directory"] = fit_rate(photos.stock_keras(folder))
            contenders["PyDataset, Pillow, processes"] = fit_rate(pillow, steps_per_epoch=60)
            targets |= {"image_dataset_from_directory": 1.0, "PyDataset, Pillow, processes": 4}
        rates = medians(contenders, settings.rounds)
    yield from ratio_rows(f"JPEG through `fit`, {keras.backend.backend()}", rates, targets)


def jpeg_iteration(settings):
    folder = photos.photo_folder(settings)
    files = photos.files_and_labels(folder)
    contenders = {"ours": iteration_rate(photos.ours(folder)), **tuned(folder, iteration_rate)}
    if installed("grain"):
        for processes in (False, True):
            contenders[f"Grain, OpenCV/{processes}"] = iteration_rate(
                peers.with_grain(*files, processes)
            )
    if installed("torch"):
        contenders["torch, OpenCV"] = iteration_rate(peers.with_torch(*files))
    if installed("nvidia.dali"):
        contenders["DALI on the CPU"] = iteration_rate(peers.WithDali(*files))
    rates = medians(contenders, settings.rounds)
    yield from ratio_rows("JPEG, iteration", rates, dict.fromkeys(list(rates)[1:], 1.0))


def mosaics(settings):
    """Photos of 2 to 12 megapixels, tiled from real ones so that they keep their detail."""
    folder, rng = settings.scratch / "mosaics", np.random.default_rng(0)
    if not folder.exists():
        folder.mkdir()
        tiles = [
            np.array(Image.open(p).convert("RGB").resize((500, 375)))
            for p in photos.originals(settings)[:200]
        ]
        for number, side in enumerate([4, 5, 6, 7, 8] * 2):
            rows = [
                np.hstack([tiles[n] for n in rng.integers(len(tiles), size=side)])
                for _ in range(side)
            ]
            Image.fromarray(np.vstack(rows)).save(folder / f"{number}.jpg", quality=85)
    return sorted(folder.iterdir())


def large_photos(settings):
    folder = photos.linked(settings.scratch / "large", mosaics(settings), 384)
    with photos.ours(folder, max_queue_size=2) as data:
        rates = medians({"ours": fit_rate(data), **tuned(folder)}, settings.rounds)
    yield from ratio_rows(
        "Photos of 3 to 12 megapixels through `fit`", rates, {"tuned tf.data": 1.8}
    )


def quality(settings):
    """PSNR against a full, accurate decode that is resized with antialiasing."""
    for name, paths in (
        ("Photos", photos.originals(settings)[:200]),
        ("Large photos", mosaics(settings)),
    ):
        exact = [
            np.array(Image.open(p).convert("RGB").resize(photos.SIZE, Image.Resampling.BILINEAR))
            for p in paths
        ]
        ours = stacked(ks.ImageListSequence(paths, image_size=photos.SIZE, shuffle=False))
        theirs = [photos.decode_and_resize(path.read_bytes()).numpy() for path in paths]
        figures = [
            f"{np.median(list(map(cv2.PSNR, exact, images))):.1f} dB" for images in (ours, theirs)
        ]
        yield f"{name}, median PSNR", figures[0], "tuned tf.data", figures[1], "", ""


def crop_and_flip(content):
    start, size, _ = tf.image.sample_distorted_bounding_box(
        tf.io.extract_jpeg_shape(content),
        tf.zeros((0, 0, 4)),
        min_object_covered=0,
        area_range=(0.08, 1),
        aspect_ratio_range=(3 / 4, 4 / 3),
        max_attempts=10,
        use_image_if_no_bounding_boxes=True,
    )
    window = tf.concat([start[:2], size[:2]], axis=0)
    image = tf.io.decode_and_crop_jpeg(content, window, channels=3, dct_method="INTEGER_FAST")
    return tf.image.random_flip_left_right(tf.cast(tf.image.resize(image, photos.SIZE), tf.uint8))


def random_resized_crop(settings):
    folder = photos.photo_folder(settings)
    augment = ks.augment.Chain(ks.augment.RandomResizedCrop(photos.SIZE), ks.augment.RandomFlip())
    with photos.ours(folder, image_size=None, augment=augment) as data:
        rates = medians(
            {"ours": fit_rate(data), **tuned(folder, decode=crop_and_flip)}, settings.rounds
        )
    yield from ratio_rows(
        "Random resized crop and flip through `fit`", rates, {"tuned tf.data": 1.1}
    )


def tiny_images(settings):
    small = settings.scratch / "thumbnails"
    if not small.exists():
        small.mkdir()
        for path in photos.originals(settings)[:200]:
            Image.open(path).convert("RGB").resize((32, 32)).save(
                small / f"{path.stem}.jpg", quality=90
            )
    folder = photos.linked(settings.scratch / "tiny", sorted(small.iterdir()), 32_000)

    def decode(content):
        return tf.ensure_shape(photos.decode_and_resize(content, size=None), (32, 32, 3))

    with photos.ours(folder, image_size=32) as data:
        rates = medians({"ours": fit_rate(data), **tuned(folder, decode=decode)}, settings.rounds)
    yield from ratio_rows("32x32 JPEG through `fit`", rates, {"tuned tf.data": 1.2})


CASES = [jpeg_through_fit, jpeg_iteration, large_photos, quality, random_resized_crop, tiny_images]
