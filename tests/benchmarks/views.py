"""Views, joined sequences, and the standard recipe for images."""

import tensorflow as tf

import keras_stream as ks
from tests.benchmarks import photos, tf_peers
from tests.benchmarks.measure import (
    fit_rate,
    in_turns,
    medians,
    ratio_rows,
    tf_data_settings,
    warmed,
)


def joined(settings):
    for work, cache, count in (("JPEG", None, 1280), ("Cached", settings.scratch / "cache", 8000)):
        files = photos.originals(settings)
        halves = [
            photos.linked(settings.scratch / f"half{n}of{count}", files, count // 2) for n in "12"
        ]
        sides = [photos.ours(half, cache=cache) for half in halves]
        whole = photos.ours(photos.photo_folder(settings, count), cache=cache)
        contenders = {
            "our plain sequence": whole,
            "a view": whole.subset(range(count)).with_options(on_error="skip"),
            "`concat`": ks.concat(*sides),
            "`mix`": ks.mix(sides, [1, 1]),
        }
        rates = in_turns(contenders, 4 * settings.rounds)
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
