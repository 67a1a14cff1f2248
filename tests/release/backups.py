"""Backups of runs that were stopped in mid-epoch, with callbacks that remember something."""

import contextlib
import tempfile
from functools import partial
from pathlib import Path

import keras
import numpy as np

import keras_stream as ks
from tests.release.inputs import FIXTURES
from tests.release.programs import as_json
from tests.release.stored import BACKEND, Stopped, labelled

# A pass has five batches. Each run is stopped in this step, so its backup is of the one before.
RUNS = {"steps": (3, 8), "steps-first-pass": (3, 5), "callbacks": (None, 23)}


def path_of(name):
    return FIXTURES / f"backup-{name}-{BACKEND}"


class Counter(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.steps = np.zeros(1, np.int64)

    def on_train_batch_end(self, batch, logs=None):
        self.steps = self.steps + 1

    def get_state(self):
        return {"steps": self.steps, "note": ("plain", 1.5)}

    def set_state(self, state):
        self.steps = state["steps"]


def run(name, backup, stop_at=None, start=0.1):
    """For each step: the epoch, the samples, and the weights and the callbacks' state before it."""
    epochs, steps = [], []

    class Model(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            self.samples.assign(keras.ops.sum(keras.ops.power(2.0, x)))
            return super().compute_loss(x, y, y_pred, sample_weight, training)

    constant = keras.initializers.Constant(start)
    model = Model([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer=constant)])
    model._tracker.unlock()
    model.samples = model.add_weight(shape=(), initializer="zeros", trainable=False)
    model.compile(keras.optimizers.Adam(0.05), "mse")
    watching = {"monitor": "loss", "mode": "max"}
    counter = Counter()
    early = keras.callbacks.EarlyStopping(**watching, patience=9, restore_best_weights=True)
    plateau = keras.callbacks.ReduceLROnPlateau(**watching, patience=1, factor=0.5)
    best_file = Path(tempfile.mkdtemp(dir="."), "best.weights.h5")
    best = keras.callbacks.ModelCheckpoint(
        best_file, **watching, save_best_only=True, save_weights_only=True
    )

    def before(batch, logs):
        if hasattr(model, "jax_state_sync"):
            model.jax_state_sync()
        steps.append(
            {
                "epoch": epochs[-1],
                "weights": [variable.numpy() for variable in model.trainable_weights],
                "rate": model.optimizer.learning_rate.numpy(),
                "counted": counter.steps,
                "best": [float(early.best or 0), float(plateau.best or 0), float(best.best or 0)],
                "wait": early.wait,
            }
        )

    def after(batch, logs):
        if hasattr(model, "jax_state_sync"):
            model.jax_state_sync()
        bits = round(float(model.samples.numpy()))
        steps[-1]["samples"] = [n for n in range(18) if bits >> n & 1]
        if len(steps) == stop_at:
            raise Stopped

    watch = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, logs: epochs.append(epoch),
        on_train_batch_begin=before,
        on_train_batch_end=after,
    )
    seq = labelled(18)
    callbacks = [
        ks.callbacks.Resume(seq, backup, save_freq=1),
        counter,
        early,
        plateau,
        best,
        watch,
    ]
    with contextlib.suppress(Stopped):
        model.fit(seq, epochs=9, steps_per_epoch=RUNS[name][0], callbacks=callbacks, verbose=0)
    return as_json(steps)


def write_backup(name):
    """Returns the step that a run from the backup must begin with."""
    return run(name, path_of(name), RUNS[name][1])[-1]


MAKERS = {f"{name} on {BACKEND}": partial(write_backup, name) for name in RUNS}
