"""Views, joined sequences, and the standard recipe for images."""

import tensorflow as tf

import keras_stream as ks
from tests.benchmarks import photos, tf_peers
from tests.benchmarks.measure import (
    fit_rate,
    iteration_rate,
    medians,
    ratio_rows,
    tf_data_settings,
    warmed,
)


def joined(settings):
    halves = [
        photos.linked(settings.scratch / f"half{n}", photos.originals(settings), 2000)
        for n in (0, 1)
    ]
    for work, cache, passes in (("JPEG", None, 1), ("Cached", settings.scratch / "cache", 16)):

        def sides(cache=cache):
            return [photos.ours(half, cache=cache) for half in halves]

        def rate(data, passes=passes):
            return iteration_rate(warmed(warmed(data)) if passes > 1 else data, passes=passes)

        def whole(cache=cache):
            return photos.ours(photos.photo_folder(settings), cache=cache)

        contenders = {
            "our plain sequence": lambda: rate(whole()),
            "a view": lambda: rate(whole().subset(range(4000)).with_options(on_error="skip")),
            "`concat`": lambda: rate(ks.concat(*sides())),
            "`mix`": lambda: rate(ks.mix(sides(), [1, 1])),
        }
        rates = medians(contenders, settings.rounds)
        for name in list(contenders)[1:]:
            yield from ratio_rows(f"{work}, {name}", rates, {"our plain sequence": 0.95}, name)


def resized_and_cached(folder, parallel):
    def shorter_side(path, label):
        image = tf.io.decode_jpeg(tf.io.read_file(path), **tf_peers.QUICKLY)
        sides = tf.shape(image)[:2]
        return tf.cast(tf.image.resize(image, sides * 256 // tf.reduce_min(sides)), tf.uint8), label

    def crop(image, label):
        start, size = tf_peers.random_window(tf.shape(image))
        return tf_peers.resized(tf.slice(image, start, size)), label

    data = tf.data.Dataset.from_tensor_slices(photos.files_and_labels(folder))
    data = data.map(shorter_side, parallel).cache().shuffle(4000)
    return data.map(crop, parallel, deterministic=False).batch(32).prefetch(parallel)


def recipe(settings):
    folder = photos.photo_folder(settings)

    def ours():
        data = photos.ours(
            folder, image_size=None, shorter_side=256, cache=settings.scratch / "cache"
        )
        return fit_rate(
            warmed(data.with_options(augment=ks.augment.RandomResizedCrop(224))), epochs=2
        )

    from_jpeg, from_cache = "tuned tf.data from JPEG", "tf.data, resized images in RAM"
    contenders = {"ours": ours, **tf_peers.tuned(folder, name=from_jpeg, decode=tf_peers.crop)}
    contenders |= tf_data_settings(
        from_cache, lambda n: fit_rate(warmed(resized_and_cached(folder, n)), epochs=2)
    )
    rates = medians(contenders, settings.rounds)
    work = "Cached at `shorter_side=256`, random resized crop, through `fit`"
    yield from ratio_rows(work, rates, {from_jpeg: 1.5, from_cache: 1.0})


CASES = [joined, recipe]
