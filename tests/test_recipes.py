"""Runs each recipe of the manual by itself, and checks that it does what its text says."""

import os
import shutil
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest

import keras_stream as ks
from tests.support.helpers import photo, run_script, save_image
from tests.support.manual import KERAS_HUB, PAGES, blocks, make_workspace, sections

TEXTS = sections(PAGES["recipes.md"], "##")
RECIPES = {title: "\n".join(blocks(text)) for title, text in TEXTS.items()}


@pytest.fixture
def cook(tmp_path, monkeypatch):
    """Runs the recipe whose title starts so, and gives its variables."""
    monkeypatch.chdir(tmp_path)
    names = make_workspace(tmp_path)
    del names["seq"]

    def run(start, old="", new=""):
        (code,) = [code for title, code in RECIPES.items() if title.startswith(start)]
        assert old in code
        exec(code.replace(old, new), names)
        return names

    run.names = names
    yield run
    for value in names.values():
        if isinstance(value, ks.StreamSequence):
            value.close()


def steps(model):
    return int(keras.ops.convert_to_numpy(model.optimizer.iterations))


def test_each_recipe_has_a_test():
    source = Path(__file__).read_text("utf-8")
    assert RECIPES
    assert not [title for title in RECIPES if f'"{" ".join(title.split()[:2])}' not in source]


def test_transfer_learning(cook):
    names = cook("Transfer learning", '"imagenet"', "None")  # Tests download nothing.
    assert steps(names["model"]) == 2
    passing = keras.Sequential([keras.Input((None, None, 3)), keras.layers.Identity()])
    assert passing.predict(names["validation"], verbose=0).shape == (2, 224, 224, 3)


def test_cross_validation(cook):
    assert set(cook("Cross-validation")["predicted"]) <= {0, 1}


def test_mixup(cook):
    names = cook("MixUp")
    mixed, plain = (np.concatenate([y for _, y in names[it]]) for it in ("train", "validation"))
    assert ((mixed > 0) & (mixed < 1)).any()
    assert plain.tolist() == [[1, 0], [0, 1]]


def test_imbalance(cook):
    for number in range(5, 15):
        save_image(Path(f"photos/dog/{number}.jpg"), photo(seed=number))
    names = cook("Imbalanced classes")
    assert np.bincount(names["balanced"][0][1]).tolist() == [8, 8]
    assert np.bincount(names["validation"][0][1]).tolist() == [1, 3]
    assert names["train"].class_weights() == pytest.approx({0: 2, 1: 2 / 3})


@pytest.mark.filterwarnings("ignore:The source or one of your functions uses torch")
def test_albumentations(cook):
    pixels = np.zeros_like(photo())
    pixels[3:15, 2:22] = 255  # Where the box is.
    save_image(Path("photos/cat/0.jpg"), pixels)
    names = cook("albumentations with")
    for seq in names["masks"], names["boxes"]:
        with seq.with_options(workers=0) as inline:
            np.testing.assert_equal(seq[0], inline[0])
    seen = set()
    for _ in range(6):
        ((images, y),) = names["boxes"]
        rows, columns = np.nonzero(images[0, ..., 0] > 127)
        bright = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
        np.testing.assert_allclose(y["boxes"][0, 0], bright, atol=3)
        seen.add(images.tobytes())
    assert len(seen) > 3


def test_autoencoders(cook):
    names = cook("Autoencoders and")
    for view in (names["train"], names["validation"]):
        small, sharp = view[0]
        assert (small.shape[1:], sharp.shape[1:]) == ((16, 16, 3), (32, 32, 3))
        assert abs(small - sharp.reshape(-1, 16, 2, 16, 2, 3).mean(axis=(2, 4))).mean() < 5
    ((first, clean),), ((second, _),) = names["held_out"], names["held_out"]
    assert (first == second).all() and 23 < (first - clean).std() < 27
    assert 23 < np.subtract(*names["noisy"][0]).std() < 27


def test_two_views(cook):
    names = cook("Two views")
    assert names["first"].shape == names["second"].shape == (10, 32, 32, 3)
    assert (names["first"] != names["second"]).any(axis=(1, 2, 3)).all()


def test_pairs_and_triplets(cook):
    for number in range(5):  # The brightness tells the class, and the file within it.
        for animal, level in ("cat", 20), ("dog", 150):
            save_image(Path(f"photos/{animal}/{number}.jpg"), photo() * 0 + level + 10 * number)
    names = cook("Pairs and")
    (left, right), same = names["pairs"][0]
    assert same.tolist() == ((left[:, 0, 0, 0] > 100) == (right[:, 0, 0, 0] > 100)).tolist()
    assert 0 < same.sum() < 10
    passes = []
    for epoch in range(2):
        ((images,),) = names["triplets"].ordered()
        anchor, positive, negative = (part[:, 0, 0, 0] for part in images)
        assert (((anchor > 100) == (positive > 100)) & (anchor != positive)).all()
        assert ((anchor > 100) != (negative > 100)).all()
        passes.append(negative.tolist())
        names["redraw"].on_epoch_end(epoch, {})
    assert passes[0] != passes[1]


@pytest.mark.backends
def test_speech(cook):
    Path("speech.csv").write_text("file,words\nsounds/low/0.wav,a bc\nsounds/high/1.wav,hi\n")
    names = cook("Speech with")
    labels = [row[row > 0].tolist() for _, y in names["speech"].ordered() for row in y]
    assert labels == [[1, 27, 2, 3], [8, 9]]
    assert 0 < names["history"].history["loss"][0] < 1000


def test_a_competition(cook):
    shutil.copytree("photos/cat", "contest/train")
    for name in ("007", "12"):
        save_image(Path(f"contest/test/{name}.jpg"), photo())
    Path("contest/train.csv").write_text("id,label\n0,cat\n1,dog\n2,cat\n")
    shutil.make_archive("contest", "zip", "contest")
    shutil.rmtree("contest")
    cook("A competition,")
    submission = pd.read_csv("submission.csv", dtype=str)
    assert submission["id"].tolist() == ["007", "12"]
    assert set(submission["label"]) <= {"cat", "dog"}


def test_a_hub_data_set(cook, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("hub").resolve())
    kinds = {"image": datasets.Image(), "labels": datasets.ClassLabel(names=["rust", "healthy"])}
    rows = {"image": [{"bytes": Path("photos/cat/0.jpg").read_bytes()}] * 3, "labels": [1, 0, 1]}
    data = datasets.Dataset.from_dict(rows, datasets.Features(kinds))
    for split in ("train", "validation"):  # A folder of that name stands in for the Hub.
        data.to_parquet(f"AI-Lab-Makerere/beans/{split}.parquet")
    names = cook("A Hugging")
    assert names["train"].class_names == ["rust", "healthy"]
    assert names["validation"][0][1].tolist() == [1, 0, 1]


SAVE_A_PRESET = """
import keras, keras_hub, numpy as np, keras_stream as ks

backbone = keras_hub.models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block")
converter = keras_hub.layers.ResNetImageConverter(image_size=(16, 16), scale=1 / 255)
preprocessor = keras_hub.models.ResNetImageClassifierPreprocessor(converter)
keras_hub.models.ImageClassifier(backbone, 5, preprocessor=preprocessor).save_to_preset("preset")
"""


@pytest.mark.skipif(not KERAS_HUB.exists(), reason="needs KerasHub, as `.ci/run` installs it")
def test_keras_hub(cook, tmp_path):
    recipe = RECIPES["KerasHub"].replace("resnet_18_imagenet", "./preset")
    path = os.pathsep.join([str(KERAS_HUB), os.environ.get("PYTHONPATH", "")])
    script = f"{SAVE_A_PRESET}{recipe}print(result.values.shape)"
    assert run_script(tmp_path, script, env={"PYTHONPATH": path}).splitlines()[-1] == "(2, 2)"


def test_keras_tuner(cook):
    trials = cook("KerasTuner")["tuner"].oracle.trials.values()
    assert [trial.status for trial in trials] == ["COMPLETED"] * 2


def test_stopping_and_resuming(cook):
    def stop(batch, logs):
        if steps(cook.names["model"]) == 7:
            raise KeyboardInterrupt

    cook.names["model"].save("start.keras")
    unbroken = cook("Stopping and")["model"].get_weights()
    cook.names["stop"] = keras.callbacks.LambdaCallback(on_train_batch_end=stop)
    cook.names["model"] = keras.saving.load_model("start.keras")
    with pytest.raises(KeyboardInterrupt):
        cook("Stopping and", "callbacks=callbacks", "callbacks=[*callbacks, stop]")
    assert any(Path("backup").iterdir())
    cook.names["model"] = keras.saving.load_model("start.keras")
    np.testing.assert_equal(cook("Stopping and")["model"].get_weights(), unbroken)
    assert Path("best.keras").exists()
