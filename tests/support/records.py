"""Shards written and read by stock TensorFlow."""

import numpy as np
import tensorflow as tf

from tests.support.helpers import read


def tf_feature(value):
    values = value if isinstance(value, list) else [value]
    if isinstance(value, tf.train.Feature):
        return value
    if values and isinstance(values[0], bytes):
        return tf.train.Feature(bytes_list=tf.train.BytesList(value=values))
    if values and isinstance(values[0], float):
        return tf.train.Feature(float_list=tf.train.FloatList(value=values))
    return tf.train.Feature(int64_list=tf.train.Int64List(value=values))


def tf_example(sample):
    features = tf.train.Features(feature={name: tf_feature(v) for name, v in sample.items()})
    return tf.train.Example(features=features).SerializeToString()


def tf_sequence_example(context, lists):
    example = tf.train.SequenceExample()
    for name, value in context.items():
        example.context.feature[name].CopyFrom(tf_feature(value))
    for name, steps in lists.items():
        example.feature_lists.feature_list[name].feature.extend(map(tf_feature, steps))
    return example.SerializeToString()


def tf_write(path, samples, compression=""):
    with tf.io.TFRecordWriter(str(path), compression or "") as writer:
        for sample in samples:
            writer.write(sample if isinstance(sample, bytes) else tf_example(sample))
    return path


def tf_read(paths, compression=""):
    paths = [str(path) for path in (paths if isinstance(paths, list) else [paths])]
    return list(tf.data.TFRecordDataset(paths, compression or "").as_numpy_iterator())


def both_ways(files, *arguments, **options):
    """The first batch, after checking that the columnar and the record-by-record path agree."""
    fast = read(files, *arguments, **options)[0]
    slow = read(files, *arguments, transform=lambda x, y: (x, y), **options)[0]
    for a, b in zip(*map(tf.nest.flatten, (fast, slow)), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert a.tolist() == b.tolist() if a.dtype == object else a.tobytes() == b.tobytes()
    return fast


def numbered(count, size=4):
    rng = np.random.default_rng(0)
    return [{"id": number, "data": rng.random(size).tolist()} for number in range(count)]
