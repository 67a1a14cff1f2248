"""A saved model refuses data that is numbered in another way, and its file holds no data."""

import copy
import json
import zipfile

import h5py
import keras
import numpy as np
import pandas as pd
import pytest

import keras_stream as ks
from tests.support.helpers import LIGHT, run_script

TRAINING = {"city": list("abcabc"), "size": [1.0, 2, 3, 4, None, 5], "kind": list("xyzxyz")}
TEST = {"city": list("cbc"), "size": [None, 50.0, 70], "kind": list("zyz")}
TEST_ROWS = [[2, 3], [1, 50], [2, 70]]


def table(columns, **options):
    options = {"stack": True, "impute": "median", "workers": 0, "verbose": False} | options
    return ks.TableSequence(pd.DataFrame(columns), y="kind", **options)


def like_training():
    return table(TRAINING).like(pd.DataFrame(TEST))


def classifier():
    """Its outputs are the code of the city, the size and 0, and it never learns."""
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)])
    model.set_weights([np.eye(2, 3), np.zeros(3)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.0), loss)
    return model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("saved"), classifier()
    model.save(folder / "unknown.keras")
    model.fit(table(TRAINING), verbose=0)
    model.save(folder / "model.keras")
    model.save_weights(folder / "model.weights.h5")
    keras.Sequential([keras.Input((2,)), model]).save(folder / "wrapped.keras")
    return folder


@pytest.mark.backends
@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5", "wrapped.keras"])
def test_a_loaded_model_takes_only_data_with_the_numbers_of_training(saved, name):
    if name.endswith(".h5"):
        model = classifier()
        model.load_weights(saved / name)
    else:
        model = keras.saving.load_model(saved / name)
        model.compile("sgd", classifier().loss)
    with pytest.raises(ValueError, match=r"other values for `impute.*train\.like"):
        model.predict(table(TEST), verbose=0)
    result = ks.predict(model, like_training(), verbose=False)
    assert result.values[:, :2].tolist() == TEST_ROWS
    assert result.labels.tolist() == [2, 1, 2]
    wanted = classifier().evaluate(np.float32(TEST_ROWS), np.int32([2, 1, 2]), verbose=0)
    assert model.evaluate(like_training(), verbose=0) == pytest.approx(wanted)


def test_each_list_that_differs_is_named_with_its_fix(saved):
    model = keras.saving.load_model(saved / "model.keras")
    same = TRAINING | {"size": [3.0] * 6}
    with pytest.raises(ValueError, match=r"'city' has other categories.*`categorical=`"):
        model.predict(table(same | {"city": list("bcbcbc")}, impute=None), verbose=0)
    model.fit(table(same, impute=None), verbose=0)
    model = copy.deepcopy(model)
    with pytest.raises(ValueError, match="other names, places or kinds"):
        model.predict(table(same, x=["size", "city"], impute=None), verbose=0)
    fewer = table(same | {"kind": list("yzyzyz")}, impute=None)
    assert model.predict(fewer, verbose=0)[:, 0].tolist() == [0, 1, 2] * 2
    for score in model.evaluate, lambda data: ks.predict(model, data).to_csv(saved / "no.csv"):
        with pytest.raises(ValueError, match=r"other classes.*2 here.*3 in.*`class_names=`"):
            score(fewer)
    named = table(same | {"kind": list("yzyzyz")}, impute=None, class_names=list("xyz"))
    assert ks.predict(model, named, verbose=False).labels.tolist() == [1, 2] * 3
    rows = pd.DataFrame(same).drop(columns="kind")
    unlabelled = ks.TableSequence(rows, stack=True, workers=0, verbose=False)
    ks.predict(model, unlabelled, verbose=False).to_csv(saved / "unlabelled.csv")
    assert len(pd.read_csv(saved / "unlabelled.csv")) == 6


def test_the_file_holds_no_data_and_a_split_that_is_made_again_passes(tmp_path):
    def halves():
        columns = {
            "address": ["ann@a.example", "bob@b.example"] * 6,
            "salary": [54321.125] * 11 + [None],
            "kind": ["Ada Lovelace", "Alan Turing", "Grace Hopper"] * 4,
        }
        return table(columns).split(0.5, seed=1)

    model, (train, validation) = classifier(), halves()
    model.fit(train, verbose=0)
    model.save(tmp_path / "model.keras")
    with zipfile.ZipFile(tmp_path / "model.keras") as file:
        content = b"".join(map(file.read, file.namelist()))
    assert b'"vocabularies"' in content
    for secret in b".example", b"Lovelace", b"Turing", b"Hopper", b"54321.1", b"address", b"salary":
        assert secret not in content
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.evaluate(halves()[1], verbose=0) == model.evaluate(validation, verbose=0)


def test_a_model_that_loads_its_own_checkpoint_still_matches_by_name(tmp_path):
    model = classifier()
    stop = keras.callbacks.EarlyStopping("loss", restore_best_weights=True)
    model.fit(table(TRAINING), epochs=2, callbacks=[stop], verbose=0)
    model.save_weights(tmp_path / "own.weights.h5")
    model.load_weights(tmp_path / "own.weights.h5")
    assert model.predict(table(TEST), verbose=0)[:, :2].tolist() == TEST_ROWS


def test_windows_need_the_scale_of_training(tmp_path):
    def windows(values):
        frame = pd.DataFrame({"load": values})
        return ks.WindowSequence(
            frame, "load", 2, horizon=1, scale="series", workers=0, verbose=False
        )

    model = keras.Sequential([keras.Input((2, 1)), keras.layers.Conv1D(1, 2)])
    model.compile("sgd", "mae")
    model.fit(windows(np.arange(9.0)), verbose=0)
    model.save(tmp_path / "model.keras")
    loaded, later = keras.saving.load_model(tmp_path / "model.keras"), np.arange(50.0, 80, 5)
    with pytest.raises(ValueError, match=r"other values for .?scale='series'"):
        loaded.predict(windows(later), verbose=0)
    wanted = ks.predict(model, windows(later), verbose=False)
    like = windows(np.arange(9.0)).like(pd.DataFrame({"load": later}))
    found = ks.predict(loaded, like, verbose=False)
    assert found.values.tolist() == wanted.values.tolist()


def test_further_training_of_a_loaded_model_keeps_its_numbers(saved):
    model = keras.saving.load_model(saved / "model.keras")
    with pytest.raises(ValueError, match=r"3 classes, but y has only 2 \('y', 'z'\).*class_names"):
        model.fit(table(TEST), verbose=0)
    with pytest.raises(ValueError, match=r"'city' has other categories.*new ones at the end"):
        model.fit(table(TEST, class_names=list("xyz")), verbose=0)
    more = table(TEST, class_names=list("xyz"), categorical={"city": list("abcd")})
    model.fit(more, verbose=0)
    assert model.predict(table(TEST), verbose=0)[:, :2].tolist() == [[2, 60], [1, 50], [2, 70]]
    assert copy.deepcopy(model).predict(more, verbose=0)[0, 1] == 60


def test_a_loaded_model_with_a_new_head_or_around_its_layers_may_learn_fewer_classes(saved):
    fewer = table(TRAINING | {"kind": list("pqpqpq")})
    model = keras.saving.load_model(saved / "model.keras")
    around = keras.Model(model.inputs[0], model.outputs[0])
    model.add(keras.layers.Dense(2))
    for own, data in (model, fewer), (around, table(TEST)):
        own.compile("sgd", classifier().loss)
        assert own.fit(data, verbose=0).epoch == [0]


def test_a_loaded_model_may_learn_as_many_other_classes(saved):
    model, other = keras.saving.load_model(saved / "model.keras"), {"kind": list("pqrpqr")}
    model.fit(table(TRAINING | other), verbose=0)
    fewer = table(TEST | {"kind": list("rqr")})
    assert ks.predict(model, fewer, verbose=False).labels.tolist() == [2, 1, 2]


def test_a_backup_that_fit_restores_does_not_replace_the_memory(saved):
    model = classifier()
    restore = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: model.load_weights(saved / "model.weights.h5")
    )
    model.fit(table(TEST), callbacks=[restore], verbose=0)
    assert model.predict(table(TEST), verbose=0)[0, 1] == 60


def test_a_file_without_a_memory_takes_only_data_that_was_made_from_the_training_set(saved):
    model, train = keras.saving.load_model(saved / "unknown.keras"), table(TRAINING)
    for alone in table(TEST), table(TEST | {"size": [1.0, 2, 3]}, impute=None):
        with pytest.raises(ValueError, match=r"own rows.*file does not say.*train\.like"):
            model.evaluate(alone, verbose=0)
    assert model.predict(train.like(pd.DataFrame(TEST)), verbose=0)[:, :2].tolist() == TEST_ROWS
    assert model.evaluate(train.split(0.5)[1], verbose=0) > 0
    numbers = table(TEST | {"city": [2, 1, 2], "size": [1.0, 2, 3]}, impute=None)
    with pytest.warns(ks.KerasStreamWarning, match="2 classes, but the model has 3 outputs"):
        model.evaluate(numbers, verbose=0)


@pytest.mark.parametrize("text", [json.dumps({"version": 2}), "{", '{"version": 1}'])
def test_weights_load_whatever_their_memory_holds(saved, tmp_path, text):
    path = tmp_path / "later.weights.h5"
    path.write_bytes((saved / "model.weights.h5").read_bytes())
    with h5py.File(path, "r+") as file:
        assert json.loads(file["vars"].attrs["keras_stream"])["version"] == 1
        file["vars"].attrs["keras_stream"] = text
    model = classifier()
    model.load_weights(path)
    with pytest.raises(ValueError, match="file does not say"):
        model.predict(table(TEST), verbose=0)


def test_the_file_loads_without_this_package_and_before_any_sequence_is_made(saved):
    program = f"""
import sys, keras
keras.saving.load_model(sys.argv[1])
assert "keras_stream" not in sys.modules
import keras_stream as ks, pandas
model = keras.saving.load_model(sys.argv[1])
test = ks.TableSequence(pandas.DataFrame({TEST}), y="kind", stack=True, impute="median", workers=0)
try:
    model.predict(test, verbose=0)
except ValueError as error:
    assert "only a digest" in str(error)
else:
    raise AssertionError
"""
    run_script(saved, program, "model.keras", env=LIGHT)


def test_sharded_weights_and_a_copy_keep_the_memory(saved, tmp_path):
    model, sharded = keras.saving.load_model(saved / "model.keras"), classifier()
    model.save_weights(tmp_path / "model.weights.json", max_shard_size=3e-8)
    sharded.load_weights(tmp_path / "model.weights.json")
    for own in sharded, copy.deepcopy(model):
        assert own.predict(like_training(), verbose=0)[:, :2].tolist() == TEST_ROWS
        with pytest.raises(ValueError, match="only a digest"):
            own.predict(table(TEST), verbose=0)
