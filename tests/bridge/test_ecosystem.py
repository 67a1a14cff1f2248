"""KerasHub and KerasTuner."""

import os

import keras
import keras_tuner
import pytest

import keras_stream as ks
from tests.support.helpers import image_folder, run_script
from tests.support.manual import KERAS_HUB

TRAIN_A_TASK = """
import sys

sys.modules["grain"] = None
import keras, keras_hub, numpy as np, keras_stream as ks

data = ks.ImageFolderSequence("photos", image_size=24, batch_size=4, workers=1)
train, validation = data.split(0.25)
backbone = keras_hub.models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block")
converter = keras_hub.layers.ResNetImageConverter(image_size=(16, 16), scale=1 / 255)
preprocessor = keras_hub.models.ResNetImageClassifierPreprocessor(converter)
task = keras_hub.models.ImageClassifier(backbone, 2, preprocessor=preprocessor)
resume = ks.callbacks.Resume(train, "backup", save_freq=1)
history = task.fit(train, validation_data=validation, epochs=2, callbacks=[resume], verbose=0)
print(np.isfinite(history.history["val_loss"]).sum(), int(task.optimizer.iterations.numpy()))
pixels, labels = (np.concatenate(part) for part in zip(*data.ordered()))
expected = task.predict(pixels, verbose=0)
for found in (task.predict(data, verbose=0), ks.predict(task, data, verbose=False).values):
    print(np.allclose(found, expected, atol=1e-5))
scores = (task.evaluate(data, verbose=0), task.evaluate(pixels, labels, verbose=0))
print(np.allclose(*scores, atol=1e-5))
"""


@pytest.mark.skipif(not KERAS_HUB.exists(), reason="needs KerasHub, as `.ci/run` installs it")
def test_a_keras_hub_task_takes_a_sequence(tmp_path):
    image_folder(tmp_path / "photos", {"a": 8, "b": 8})
    path = os.pathsep.join([str(KERAS_HUB), os.environ.get("PYTHONPATH", "")])
    lines = run_script(tmp_path, TRAIN_A_TASK, env={"PYTHONPATH": path}).splitlines()
    assert lines[-4:] == ["2 6", "True", "True", "True"]


def test_keras_tuner_runs_a_search(tmp_path):
    def build(choices):
        layers = [keras.layers.Flatten(), keras.layers.Dense(choices.Choice("units", [2, 3]))]
        model = keras.Sequential([keras.Input((8, 8, 3)), *layers])
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(True))
        return model

    folder = image_folder(tmp_path / "photos", {"a": 8, "b": 8})
    with ks.ImageFolderSequence(folder, image_size=8, workers=1) as data:
        train, validation = data.folds(4)[0]
        tuner = keras_tuner.GridSearch(build, "val_loss", directory=tmp_path)
        resume = ks.callbacks.Resume(train, tmp_path / "backup")
        tuner.search(train, validation_data=validation, epochs=2, callbacks=[resume], verbose=0)
    assert [trial.status for trial in tuner.oracle.trials.values()] == ["COMPLETED"] * 2
