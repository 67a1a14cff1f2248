"""The TensorFlow and Keras pipelines that read photo folders."""

import functools

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from tests.benchmarks.measure import fit_rate, tf_data_settings
from tests.benchmarks.photos import SIZE, files_and_labels


def stock_keras(folder):
    return keras.utils.image_dataset_from_directory(folder, image_size=SIZE, verbose=False)


QUICKLY = {"channels": 3, "dct_method": "INTEGER_FAST", "fancy_upscaling": False}


def resized(image):
    return tf.cast(tf.image.resize(image, SIZE), tf.uint8)


def decode_and_resize(content):
    """At the smallest scale that leaves enough pixels, as we do."""
    spare = tf.reduce_min(tf.io.extract_jpeg_shape(content)[:2] // SIZE)
    branches = [
        functools.partial(tf.io.decode_jpeg, content, ratio=n, **QUICKLY) for n in (1, 2, 4, 8)
    ]
    return resized(tf.switch_case(tf.reduce_sum(tf.cast(spare >= [2, 4, 8], tf.int32)), branches))


def decode_whole_and_resize(content):
    return resized(tf.io.decode_jpeg(content, **QUICKLY))


def tuned_pairs(images, masks, parallel):
    def read(image, mask):
        mask = tf.io.decode_png(tf.io.read_file(mask), 1)
        return decode_whole_and_resize(tf.io.read_file(image)), tf.image.resize(
            mask, SIZE, "nearest"
        )

    paths = tuple(sorted(map(str, folder.rglob("*.*"))) for folder in (images, masks))
    data = tf.data.Dataset.from_tensor_slices(paths).shuffle(len(paths[0]))
    return data.map(read, parallel, deterministic=False).batch(32).prefetch(parallel)


def tuned_tf_data(folder, parallel, decode=decode_and_resize, cache=False):
    """As TensorFlow's performance guide has it, with any order allowed and uint8 batches."""
    paths, labels = files_and_labels(folder)
    data = tf.data.Dataset.from_tensor_slices((paths, labels))
    data = data if cache else data.shuffle(len(paths))
    data = data.map(
        lambda path, label: (decode(tf.io.read_file(path)), label),
        num_parallel_calls=parallel,
        deterministic=False,
    )
    data = data.cache().shuffle(len(paths)) if cache else data
    return data.batch(32).prefetch(parallel)


def tuned(folder, rate=fit_rate, name="tuned tf.data", **options):
    return tf_data_settings(name, lambda n: rate(tuned_tf_data(folder, n, **options)))


def tuned_for_photos(folder, rate=fit_rate):
    """Choosing a scale has a cost of its own, so decoding every photo whole also runs."""
    whole = tuned(folder, rate, "tuned tf.data/whole", decode=decode_whole_and_resize)
    return tuned(folder, rate) | whole


def random_window(shape):
    start, size, _ = tf.image.sample_distorted_bounding_box(
        shape,
        tf.zeros((0, 0, 4)),
        min_object_covered=0,
        area_range=(0.08, 1),
        aspect_ratio_range=(3 / 4, 4 / 3),
        max_attempts=10,
        use_image_if_no_bounding_boxes=True,
    )
    return start, size


def crop(content):
    start, size = random_window(tf.io.extract_jpeg_shape(content))
    window = tf.concat([start[:2], size[:2]], axis=0)
    image = tf.io.decode_and_crop_jpeg(content, window, **QUICKLY)
    return resized(image)


def crop_and_flip(content):
    return tf.image.random_flip_left_right(crop(content))


class PillowDataset(keras.utils.PyDataset):
    """The class from Keras's documentation."""

    def __init__(self, folder, **options):
        super().__init__(**options)
        self.paths, self.labels = files_and_labels(folder)

    def __len__(self):
        return len(self.paths) // 32

    def __getitem__(self, index):
        rows = slice(32 * index, 32 * index + 32)
        images = [Image.open(path).convert("RGB") for path in self.paths[rows]]
        images = [image.resize(SIZE, Image.Resampling.BILINEAR) for image in images]
        return np.stack(images), self.labels[rows]
