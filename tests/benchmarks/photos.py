"""Photo folders for the benchmarks, and the TensorFlow and Keras pipelines that read them."""

import itertools

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

import keras_stream as ks

SIZE = (224, 224)


def originals(settings):
    paths = (p for p in sorted(settings.photos.rglob("*")) if p.suffix.lower() in (".jpg", ".jpeg"))
    return [path.resolve() for path in paths] or exit(
        f"No JPEGs in {settings.photos}: pass --photos."
    )


def linked(folder, files, count, classes=10):
    """`count` links to `files`, a folder per class."""
    if not folder.exists():
        for number, file in zip(range(count), itertools.cycle(files)):
            (folder / f"class{number % classes}").mkdir(parents=True, exist_ok=True)
            (folder / f"class{number % classes}" / f"photo_{number:07}{file.suffix}").symlink_to(
                file
            )
    return folder


def photo_folder(settings, count=4000):
    return linked(settings.scratch / f"photos{count}", originals(settings), count)


def ours(folder, **options):
    return ks.ImageFolderSequence(folder, verbose=False, **{"image_size": SIZE, **options})


def files_and_labels(folder):
    listing = ours(folder, workers=0)
    return listing.file_paths, listing.labels


def stock_keras(folder):
    return keras.utils.image_dataset_from_directory(folder, image_size=SIZE, verbose=False)


def decode_and_resize(content, size=SIZE):
    image = tf.io.decode_jpeg(content, channels=3, dct_method="INTEGER_FAST")
    return tf.cast(tf.image.resize(image, size), tf.uint8) if size else image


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
