"""Decoding image files, with no cache."""

import cv2
import keras
import numpy as np
import tensorflow as tf
from PIL import Image, ImageFilter

import keras_stream as ks
from keras_stream._util.machine import usable_cores
from tests.benchmarks import peers, photos, tf_peers
from tests.benchmarks.measure import (
    fit_rate,
    installed,
    iteration_rate,
    medians,
    ratio_rows,
    tf_data_settings,
    with_and_without_kernel,
)
from tests.benchmarks.tf_peers import tuned
from tests.support.helpers import stacked


def against_tf_data(settings, work, target, folder, decode=tf_peers.decode_and_resize, **options):
    contenders = with_and_without_kernel(lambda: fit_rate(photos.ours(folder, **options)))
    rates = medians(contenders | tuned(folder, decode=decode), settings.rounds)
    return ratio_rows(f"{work} through `fit`", rates, {"tuned tf.data": target})


def jpeg_through_fit(settings):
    folder, backend = photos.photo_folder(settings), keras.backend.backend()
    contenders = with_and_without_kernel(lambda: fit_rate(photos.ours(folder)))
    contenders |= tf_peers.tuned_for_photos(folder)
    targets = {"tuned tf.data": 2.2}
    if backend == "tensorflow":
        contenders["image_dataset_from_directory"] = lambda: fit_rate(tf_peers.stock_keras(folder))
        contenders["PyDataset, Pillow, processes"] = lambda: fit_rate(
            tf_peers.PillowDataset(folder, workers=usable_cores(), use_multiprocessing=True),
            steps_per_epoch=60,
        )
        targets |= {"image_dataset_from_directory": 1.0, "PyDataset, Pillow, processes": 4}
    rates = medians(contenders, settings.rounds)
    yield from ratio_rows(f"JPEG through `fit`, {backend}", rates, targets)


def jpeg_iteration(settings):
    folder = photos.photo_folder(settings)
    files = photos.files_and_labels(folder)
    contenders = {"ours": lambda: iteration_rate(photos.ours(folder))}
    contenders |= tf_peers.tuned_for_photos(folder, iteration_rate)
    if installed("grain"):
        contenders["Grain, simplejpeg/threads"] = lambda: iteration_rate(
            peers.with_grain(*files, False)
        )
        contenders["Grain, simplejpeg/processes"] = lambda: iteration_rate(
            peers.with_grain(*files, True)
        )
    if installed("torch"):
        contenders["torch, simplejpeg"] = lambda: iteration_rate(peers.with_torch(*files))
    if installed("nvidia.dali"):
        contenders["DALI on the CPU"] = lambda: iteration_rate(peers.WithDali(*files))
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
        for number, side in enumerate([3, 4, 5, 6, 7, 8] * 2):
            rows = [
                np.hstack([tiles[n] for n in rng.integers(len(tiles), size=side)])
                for _ in range(side)
            ]
            Image.fromarray(np.vstack(rows)).save(folder / f"{number}.jpg", quality=85)
    return sorted(folder.iterdir())


def large_photos(settings):
    folder = photos.linked(settings.scratch / "large", mosaics(settings), 768)
    yield from against_tf_data(settings, "Photos of 2 to 12 megapixels", 1.5, folder)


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
        theirs = [tf_peers.decode_and_resize(path.read_bytes()).numpy() for path in paths]
        figures = [
            f"{np.median(list(map(cv2.PSNR, exact, images))):.1f} dB" for images in (ours, theirs)
        ]
        yield f"{name}, median PSNR", figures[0], "tuned tf.data", figures[1], "", ""


def random_resized_crop(settings):
    folder = photos.photo_folder(settings)
    augment = ks.augment.Chain(ks.augment.RandomResizedCrop(photos.SIZE), ks.augment.RandomFlip())
    yield from against_tf_data(
        settings,
        "Random resized crop and flip",
        1.8,
        folder,
        tf_peers.crop_and_flip,
        image_size=None,
        augment=augment,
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
        return tf.ensure_shape(tf.io.decode_jpeg(content, **tf_peers.QUICKLY), (32, 32, 3))

    yield from against_tf_data(settings, "32x32 JPEG", 1.3, folder, decode, image_size=32)


def converted(settings, name, convert):
    folder = settings.scratch / name
    if not folder.exists():
        folder.mkdir()
        for number, path in enumerate(photos.originals(settings)[:200]):
            convert(Image.open(path).convert("RGB")).save(folder / f"{number:03}.png")
    return sorted(folder.iterdir())


def png_photos(settings):
    folder = photos.linked(
        settings.scratch / "png", converted(settings, "as_png", lambda it: it), 1600
    )

    def decode(content):
        return tf_peers.resized(tf.io.decode_png(content, 3))

    yield from against_tf_data(settings, "PNG photos", 2.0, folder, decode)


def pairs(settings):
    def regions(image):
        return image.convert("L").filter(ImageFilter.GaussianBlur(12)).point(lambda v: v // 48)

    images = photos.linked(settings.scratch / "paired", photos.originals(settings)[:200], 3200)
    masks = photos.linked(settings.scratch / "masks", converted(settings, "regions", regions), 3200)
    contenders = with_and_without_kernel(
        lambda: fit_rate(ks.SegmentationSequence(images, masks, photos.SIZE))
    )
    contenders |= tf_data_settings(
        "tuned tf.data", lambda n: fit_rate(tf_peers.tuned_pairs(images, masks, n))
    )
    rates = medians(contenders, settings.rounds)
    yield from ratio_rows("JPEG and PNG mask pairs through `fit`", rates, {"tuned tf.data": 1.0})


CASES = [
    *(jpeg_through_fit, jpeg_iteration, large_photos, quality, random_resized_crop),
    *(tiny_images, png_photos, pairs),
]
