"""Small models, one of which writes down what it really receives."""

import keras
import pytest
from keras import ops

CAPACITY = 400


class Recorder(keras.layers.Layer):
    """Logs the first value of each row into a variable, so that it works on every backend."""

    def build(self, shape):
        fixed = {"initializer": "zeros", "trainable": False}
        self.logs = [self.add_weight((CAPACITY,), **fixed) for _ in range(2)]
        self.counts = [self.add_weight((), **fixed) for _ in range(2)]
        self.bias = self.add_weight((), "zeros")

    def compute_output_shape(self, shape):
        return (shape[0], 1)

    def call(self, x, training=False):
        values = ops.cast(x[:, 0], "float32")
        log, count = self.logs[bool(training)], self.counts[bool(training)]
        ones = ops.ones_like(values)
        places = ops.one_hot(ops.cast(count + ops.cumsum(ones) - 1, "int32"), CAPACITY)
        log.assign_add(ops.sum(places * values[:, None], axis=0))
        count.assign_add(ops.sum(ones))
        return values[:, None] + 0 * self.bias

    def seen(self, training=True):
        count = int(self.counts[training].numpy())
        return [int(value) for value in self.logs[training].numpy()[:count]]


def recording_model(built=True, **compile_options):
    recorder = Recorder()
    model = keras.Sequential([keras.Input((1,)), recorder] if built else [recorder])
    compile_or_skip(model, "sgd", "mse", **compile_options)
    return model, recorder


def compile_or_skip(model, *arguments, **options):
    model.compile(*arguments, **options)
    try:
        if keras.backend.backend() == "torch":
            model.make_train_function()
    except ValueError as error:
        if "must be 1 with the PyTorch backend" in str(error):
            pytest.skip("this Keras has no `steps_per_execution` on PyTorch")
        raise


def echo(dtype="float32"):
    """Gives its input back, so that its loss is the distance from the labels."""
    model = keras.Sequential([keras.Input((1,), dtype=dtype), keras.layers.Identity()])
    model.compile("sgd", "mae")
    return model


def pooling_model(shape, dtype="float32", outputs=1, loss="mse"):
    """Averages all but the last axis, so it takes any size."""
    inputs = keras.Input(shape, dtype=dtype)
    x = ops.cast(inputs, "float32")
    if len(shape) > 1:
        x = ops.mean(x, axis=tuple(range(1, len(shape))))
    model = keras.Model(inputs, keras.layers.Dense(outputs)(x / 255))
    model.compile(keras.optimizers.SGD(1e-3), loss)
    return model


IS_OLDEST_KERAS = keras.__version__.startswith("3.12.")
