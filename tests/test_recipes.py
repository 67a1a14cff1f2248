"""Runs each recipe of the manual by itself, and checks that it does what its text says."""

import json
import os
import shutil
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from keras import ops
from PIL import Image

import keras_stream as ks
from tests.support.helpers import photo, run_script, save_image
from tests.support.manual import KERAS_HUB, PAGES, blocks, make_workspace, sections

TEXTS = {
    title: text
    for name, page in PAGES.items()
    if name.startswith("recipes")
    for title, text in sections(page, "##").items()
}
RECIPES = {title: "\n".join(blocks(text)) for title, text in TEXTS.items() if blocks(text)}
HAS_LITERT = tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 13)
on_tensorflow = pytest.mark.skipif(
    keras.backend.backend() != "tensorflow", reason="the recipe is for TensorFlow"
)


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
    for value in [*names.values(), *names.get("sets", {}).values()]:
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
    assert passing.predict(names["sets"]["validation"], verbose=0).shape == (4, 224, 224, 3)


def test_cross_validation(cook):
    names = cook("Cross-validation")
    files = [path.resolve() for path in Path("photos").glob("*/*")]
    assert sorted(Path(key).resolve() for key in names["right"]) == sorted(files)
    assert names["accuracy"] == sum(names["right"].values()) / 10


def test_mixup(cook):
    names = cook("RandAugment and")
    mixed, plain = (np.concatenate([y for _, y in names[it]]) for it in ("train", "validation"))
    assert ((mixed > 0) & (mixed < 1)).any()
    assert plain.tolist() == [[1, 0], [0, 1]]
    assert steps(names["model"]) == 1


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
    np.testing.assert_equal(names["masks"][0], names["masks"].with_options(workers=0)[0])
    boxes = names["boxes"].with_options(workers=0)
    seen = set()
    for _ in range(6):
        ((images, y),) = boxes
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


def test_pairs(cook):
    for number in range(5):  # The brightness tells the class, and the file within it.
        for animal, level in ("cat", 20), ("dog", 150):
            save_image(Path(f"photos/{animal}/{number}.jpg"), photo() * 0 + level + 10 * number)
    names = cook("Pairs for")
    (left, right), same = names["pairs"][0]
    assert same.tolist() == ((left[:, 0, 0, 0] > 100) == (right[:, 0, 0, 0] > 100)).tolist()
    assert 0 < same.sum() < 10


def test_a_triplet_loss(cook):
    for person in range(12):
        for number in range(10):  # The light on each photo outweighs the face.
            light = np.random.default_rng([person, number]).integers(0, 190, 3, np.uint8)
            save_image(Path(f"people/{person}/{number}.png"), photo(seed=person) // 4 + light)
    keras.utils.set_random_seed(0)
    names = cook("A triplet")
    assert np.unique(names["train"][0][1], return_counts=True)[1].tolist() == [4] * 8
    losses = names["history"].history["val_loss"]
    assert losses[-1] < losses[0] / 2
    assert names["accuracy"] > 0.9


@pytest.mark.backends
def test_speech(cook):
    Path("speech.csv").write_text("file,words\nsounds/low/0.wav,a bc\nsounds/high/1.wav,hi\n")
    names = cook("Speech with")
    labels = [row[row > 0].tolist() for _, y in names["speech"].ordered() for row in y]
    assert labels == [[1, 27, 2, 3], [8, 9]]
    assert 0 < names["history"].history["loss"][0] < 1000
    tone = np.sin(np.arange(800, dtype=np.float32) / 3)
    clips = np.stack([tone / 1000, tone])
    alone, together = (names["model"].predict_on_batch(own)[0] for own in (clips[:1], clips))
    np.testing.assert_allclose(alone, together, atol=0.05)


def test_a_competition(cook):
    shutil.copytree("photos/cat", "contest/train")
    for name in ("007", "12"):
        save_image(Path(f"contest/test/{name}.jpg"), photo())
    Path("contest/train.csv").write_text("id,label\n0,cat\n1,dog\n2,cat\n")
    shutil.make_archive("contest", "zip", "contest")
    shutil.rmtree("contest")
    guesses = cook("A competition,")["result"].values.argmax(axis=1)
    submission = pd.read_csv("submission.csv", dtype=str)
    assert submission["id"].tolist() == ["007", "12"]
    assert submission["label"].tolist() == [("cat", "dog")[guess] for guess in guesses]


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


def test_a_generator(cook):
    names = cook("A generator")
    rows = list(names["readings"]())
    x, y = names["stored"].with_options(batch_size=100, workers=0).ordered()[0]
    np.testing.assert_array_equal(x, [row["sensors"] for row in rows])
    assert y.tolist() == [row["alarm"] for row in rows]

    def frequencies(name):
        return {float(value) for _, y in names[name] for value in y}

    names["waves"] = names["waves"].with_options(workers=0)
    assert frequencies("waves") == frequencies("waves") and len(frequencies("waves")) == 100
    held_out = frequencies("held_out")
    assert held_out == frequencies("held_out")
    assert len(held_out | frequencies("endless") | frequencies("endless")) == 300


def bright_box(number, height, width):
    """Dark pixels with one bright rectangle, and its left, top, width and height."""
    rng = np.random.default_rng(number)
    size = rng.integers(30, 50, 2)
    left, top = corner = rng.integers(0, (width, height) - size)
    pixels = photo(height, width, number) // 4
    pixels[top : top + size[1], left : left + size[0]] += 190
    return pixels, [*corner.tolist(), *size.tolist()]


def test_patches(cook):
    for number in range(5):
        pixels, _ = bright_box(number, 70 + number, 100)
        save_image(Path(f"scenes/images/{number}.png"), pixels)
        save_image(Path(f"scenes/masks/{number}.png"), pixels[..., 0] // 128)
    keras.utils.set_random_seed(0)
    names = cook("Segment scenes")
    (scene,), (path,) = names["result"].keys, names["result"].paths
    truth = np.array(Image.open(scene))[..., 0] // 128
    assert np.load(path).shape == truth.shape
    assert (np.load(path) == truth).mean() > 0.98
    assert names["history"].history["val_iou"][-1] > 0.9


class BrightBoxFinder(keras.Model):
    """Gives the box around the bright pixels, moved by an error that training must remove."""

    def build(self, shape):
        self.error = self.add_weight((), keras.initializers.Constant(20))

    def call(self, images):
        is_bright = ops.cast(images[..., 0] > 127, "float32")
        lines = ops.max(is_bright, axis=1), ops.max(is_bright, axis=2)
        starts = [ops.cast(ops.argmax(line, axis=1), "float32") for line in lines]
        ends = [start + ops.sum(line, axis=1) for start, line in zip(starts, lines, strict=True)]
        boxes = ops.stack([*starts, *ends], axis=1)[:, None] + self.error
        ones = ops.ones_like(boxes[..., 0])
        return {"boxes": boxes, "labels": ops.zeros_like(ones, "int32"), "confidence": ones}

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return ops.mean(ops.square(y["boxes"] - y_pred["boxes"]))


def test_detection(cook):
    Path("coco/annotations").mkdir(parents=True)
    for split, numbers in ("train", range(4)), ("val", range(10, 14)):
        coco = {"images": [], "annotations": [], "categories": [{"id": 7, "name": "lamp"}]}
        for number in numbers:
            pixels, box = bright_box(number, *((80, 128) if number % 2 else (128, 80)))
            save_image(Path(f"coco/{split}/{number}.png"), pixels)
            coco["images"].append({"id": number, "file_name": f"{number}.png"})
            facts = {"category_id": 7, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
            coco["annotations"].append({"id": number + 1, "image_id": number, **facts})
        Path(f"coco/annotations/instances_{split}.json").write_text(json.dumps(coco))
    cook.names["detector"] = BrightBoxFinder()
    cook.names["detector"].compile(keras.optimizers.SGD(0.25))
    assert cook("Detection to")["mean_ap"] > 0.8


@on_tensorflow
def test_a_gan(cook):
    keras.utils.set_random_seed(0)
    names = cook("A GAN")
    keras.utils.set_random_seed(0)
    start, end = names["GAN"]().trainable_weights, names["gan"].trainable_weights
    assert [(a.numpy() != b.numpy()).any() for a, b in zip(start, end, strict=True)] == [True] * 6
    assert [int(optimizer.iterations.numpy()) for optimizer in names["gan"].optimizers] == [6, 6]
    pictures = names["pictures"].numpy()
    assert pictures.shape == (4, 16, 16, 3) and 0 <= pictures.min() < 127 < pictures.max() <= 255


@pytest.mark.long
@on_tensorflow
def test_a_gan_resumes(cook):
    def stop(batch, logs):
        if cook.names["gan"].optimizers[0].iterations.numpy() == 4:
            raise KeyboardInterrupt

    def run(old="", new=""):
        keras.utils.set_random_seed(0)
        return cook("A GAN", old, new)["gan"]

    cook.names["stop"] = keras.callbacks.LambdaCallback(on_train_batch_end=stop)
    with pytest.raises(KeyboardInterrupt):
        run("callbacks=[", "callbacks=[stop, ")
    resumed, unbroken = run(), run()
    assert (resumed.history.epoch, unbroken.history.epoch) == ([1], [0, 1])
    np.testing.assert_equal(resumed.get_weights(), unbroken.get_weights())


SERVE_ALONE = """
import sys, pathlib, numpy as np
np.save("alone.npy", probabilities([pathlib.Path(sys.argv[1]).read_bytes()]))
assert not {"keras", "tensorflow", "jax", "torch"} & sys.modules.keys()
"""


@on_tensorflow
def test_exports(cook, tmp_path):
    cook("Train and")
    for title in ["Export to ONNX", "Export to LiteRT"] if HAS_LITERT else ["Export to ONNX"]:
        cook(title)
        names = cook("Check the")  # It compares with `model.predict`.
        served = names["served"]
        assert served.shape == (5, 2) and np.ptp(served[:, 0]) > 1e-3
        _, server = blocks(TEXTS[title])
        run_script(tmp_path, server + SERVE_ALONE, names["test"].file_paths[3])
        np.testing.assert_allclose(np.load("alone.npy")[0], served[3], atol=1e-6)


@pytest.mark.long
@on_tensorflow
@pytest.mark.parametrize(
    ("make_layer", "x", "has_onnx"),
    [
        (lambda: ks.layers.Normalize.from_preset("caffe"), photo(4, 4)[None], True),
        (
            lambda: ks.layers.Normalize.from_preset("imagenet", invert=True),
            np.float32([[-1, 0, 2]]),
            True,
        ),
        (lambda: ks.layers.Normalize(1 / 65535, 0.5), np.uint16([[0, 40_000]]), True),
        (
            lambda: ks.layers.DecodeRaw("float32", (2,)),
            np.float32([[1.5, -2]]).view("uint8"),
            False,
        ),
        (
            lambda: ks.TFRecordLayer({"v": ks.Feature("uint8", (2,))}, "v"),
            np.uint8([[3, 200]]),
            False,
        ),
    ],
)
def test_which_layers_export(tmp_path, make_layer, x, has_onnx):
    import onnxruntime
    from ai_edge_litert.interpreter import Interpreter

    inputs = keras.Input(x.shape[1:], dtype=x.dtype.name, name="x")
    model = keras.Model(inputs, make_layer()(inputs))
    expected = model(x).numpy()
    model.export(tmp_path / "m.onnx", format="onnx")
    if has_onnx:
        (found,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": x})
        np.testing.assert_allclose(found, expected, atol=1e-4)
    else:
        with pytest.raises(Exception, match="Bitcast"):
            onnxruntime.InferenceSession(tmp_path / "m.onnx")
    if HAS_LITERT:
        model.export(tmp_path / "m.tflite", format="litert")
        (found,) = Interpreter(str(tmp_path / "m.tflite")).get_signature_runner()(x=x).values()
        np.testing.assert_allclose(found, expected, atol=1e-4)
