"""`stack`, `exclude` and `impute` in every container and view, against scikit-learn."""

import json
import pickle

import keras
import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from sklearn.impute import SimpleImputer

import keras_stream as ks
from tests.support.records import tf_write
from tests.support.tables import tar

PLAIN = {"shuffle": False, "workers": 0, "batch_size": 500, "verbose": False}
NUMBERS = ["area", "rooms", "year"]
HOUSES = {"y": "price", "exclude": ["id"], "stack": True, "impute": "median", **PLAIN}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def houses(count=60, seed=0):
    """The price is the number of the row. `year` has no gaps."""
    rng = np.random.default_rng(seed)

    def with_gaps(values):
        return [None if at % 7 == 3 or rng.random() < 0.2 else v for at, v in enumerate(values)]

    return {
        "id": list(range(100, 100 + count)),
        "area": with_gaps((rng.integers(80, 900, count) / 4).tolist()),
        "zone": with_gaps(rng.choice(["west", "east", "north"], count, p=[0.6, 0.2, 0.2]).tolist()),
        "rooms": with_gaps(rng.integers(1, 30, count).tolist()),
        "year": rng.integers(1900, 2020, count).tolist(),
        "price": [float(row) for row in range(count)],
    }


def records(columns):
    rows = pa.table(columns).to_pylist()
    return [{name: cell for name, cell in row.items() if cell is not None} for row in rows]


def as_csv(columns, name="train"):
    pd.DataFrame(columns, dtype=object).to_csv(f"{name}.csv", index=False)
    return f"{name}.csv"


def as_json(columns, name):
    with open(f"{name}.jsonl", "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in pa.table(columns).to_pylist())
    return f"{name}.jsonl"


def as_parquet(columns, name):
    pq.write_table(pa.table(columns), f"{name}.parquet")
    return f"{name}.parquet"


def as_arrow(columns, name):
    pa.feather.write_feather(pa.table(columns), f"{name}.arrow", "uncompressed", chunksize=3)
    return f"{name}.arrow"


def as_shard(columns, name):
    rows = enumerate(records(columns))
    tar(f"{name}.tar", {f"{at:03}.json": json.dumps(row).encode() for at, row in rows})
    return f"{name}.tar"


def as_records(columns, name):
    rows = [
        {key: cell.encode() if isinstance(cell, str) else cell for key, cell in row.items()}
        for row in records(columns)
    ]
    tf_write(f"{name}.tfrecord", rows)
    return f"{name}.tfrecord"


CONTAINERS = {
    "CSV": (ks.TableSequence, as_csv),
    "JSON": (ks.TableSequence, as_json),
    "Parquet": (ks.TableSequence, as_parquet),
    "Arrow": (ks.TableSequence, as_arrow),
    "pandas": (ks.TableSequence, lambda columns, name: pd.DataFrame(columns)),
    "Polars": (ks.TableSequence, lambda columns, name: polars.DataFrame(columns, strict=False)),
    "WebDataset": (ks.WebDatasetSequence, as_shard),
    "TFRecord": (ks.TFRecordSequence, as_records),
}


def x_of(seq):
    return np.concatenate([batch[0] for batch in seq.ordered()])


def rows_of(seq):
    return np.concatenate([batch[1] for batch in seq.ordered()]).ravel().astype(int)


def expected(fitted_on, applied_to, seq, strategy="median"):
    """What scikit-learn makes of some rows, in the order of `seq.columns`."""
    first, second = pd.DataFrame(fitted_on).copy(), pd.DataFrame(applied_to).copy()
    imputer = SimpleImputer(strategy=strategy).fit(first[NUMBERS].astype(float))
    second[NUMBERS] = imputer.transform(second[NUMBERS].astype(float))
    (zones,) = seq.vocabularies.values()
    filled = second["zone"].fillna(first["zone"].mode()[0])
    second["zone"] = [zones.index(zone) if zone in zones else len(zones) for zone in filled]
    return second[[name.removeprefix("json.") for name in seq.columns]].to_numpy(np.float32)


def echo(width=4):
    """A model that predicts its input."""
    model = keras.Sequential([keras.Input((width,)), keras.layers.Dense(width)])
    model.set_weights([np.eye(width), np.zeros(width)])
    model.compile(keras.optimizers.SGD(0.0), lambda y, out: keras.ops.sum(out, axis=-1))
    return model


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container(container):
    kind, save = CONTAINERS[container]
    table, test = houses(), houses(20, seed=1)
    del test["price"]
    test["year"][2] = None
    test["zone"][0] = "south"
    if kind is not ks.TFRecordSequence:  # There a feature has one type.
        test["year"][5] = 1999.5
    options = HOUSES
    if kind is ks.WebDatasetSequence:
        options = HOUSES | {"x": "json", "y": "json.price", "exclude": ["json.id", "json.price"]}
    train, validation = kind(save(table, "train"), **options).split(0.3)
    frame = pd.DataFrame(table)
    seen = frame.iloc[rows_of(train)]
    for view in train, validation:
        assert x_of(view).dtype == np.float32
        np.testing.assert_array_equal(x_of(view), expected(seen, frame.iloc[rows_of(view)], train))
    with pytest.warns(ks.KerasStreamWarning, match="south"):
        unseen = train.like(save(test, "test"))
    np.testing.assert_array_equal(x_of(unseen), expected(seen, test, train))
    assert unseen.columns == train.columns
    assert json.loads(json.dumps(unseen.imputed)) == train.imputed


@pytest.mark.parametrize("container", ["CSV", "Parquet", "TFRecord"])
def test_without_stack_each_column_is_filled_by_its_own_strategy(container):
    kind, save = CONTAINERS[container]
    frame = pd.DataFrame(table := houses())
    impute = {"area": "mean", "rooms": "most_frequent", "zone": "most_frequent"}
    x = {"area": "area", "row": ["year", "rooms"], "zone": "zone"}
    for categorical in [], ["zone"]:
        seq = kind(save(table, "t"), x, "price", impute=impute, categorical=categorical, **PLAIN)
        assert seq.columns == ["area", "year", "rooms", "zone"]
        for view in seq, seq.with_options(transform=lambda x, y: (x, y)):
            found = view[0][0]
            np.testing.assert_allclose(found["area"], frame.area.fillna(frame.area.mean()), 1e-6)
            assert found["row"][:, 1].tolist() == frame.rooms.fillna(frame.rooms.mode()[0]).tolist()
            zones = found["zone"]
            zones = np.array(seq.vocabularies["zone"])[zones] if categorical else zones
            assert zones.tolist() == frame.zone.fillna("west").tolist()


@pytest.mark.parametrize("container", ["CSV", "JSON", "Parquet", "pandas"])
def test_truth_values_numbered_categories_and_empty_columns(container):
    table = {
        "pool": [True, None, False, True],
        "floor": [10, 2, None, 7],
        "notes": [None] * 4,
        "count": [2**24 + 1, 1, 2, None],
    }
    data = CONTAINERS[container][1](table, "t")
    seq = ks.TableSequence(data, stack=True, impute="median", categorical=["floor"], **PLAIN)
    with pytest.warns(ks.KerasStreamWarning, match="No training row has a value in 'notes'"):
        assert x_of(seq).tolist() == [[1, 2, 0, 2**24], [1, 0, 0, 1], [0, 0, 0, 2], [1, 1, 0, 2]]
    assert seq.imputed == {"pool": 1, "floor": "2", "notes": 0, "count": 2}
    apart = ks.TableSequence(data, ["pool"], impute="most_frequent", **PLAIN)
    assert apart[0][0]["pool"].tolist() == [1, 1, 0, 1]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_large_batch_keeps_every_bit_of_the_numbers_that_it_has(dtype):
    rng = np.random.default_rng(0)
    table = (rng.normal(size=(20_000, 3)) * 10.0 ** rng.integers(-40, 30, (20_000, 3))).astype(
        dtype
    )
    table[rng.random(table.shape) < 0.3] = np.nan
    frame, options = pd.DataFrame(table, columns=NUMBERS), PLAIN | {"batch_size": len(table)}
    seq = ks.TableSequence(frame, {"row": NUMBERS}, impute="median", **options)
    medians = np.nanmedian(table.astype(float), axis=0).astype(dtype)
    np.testing.assert_array_equal(seq[0][0]["row"], np.where(np.isnan(table), medians, table))


def test_na_is_a_null_among_numbers_and_a_category_among_text():
    path = as_csv({"alley": ["NA", "paved", "NA"], "front": [3, "NA", 5]})
    seq = ks.TableSequence(path, stack=True, impute="mean", **PLAIN)
    assert x_of(seq).tolist() == [[0, 3], [1, 4], [0, 5]]
    seq = ks.TableSequence(path, stack=True, impute="mean", na_values=["NA"], **PLAIN)
    assert seq.imputed == {"alley": "paved", "front": 4}


def test_every_kind_of_view_is_fitted_on_its_training_rows():
    frame = pd.DataFrame(table := houses())
    seq = ks.TableSequence(as_csv(table), **HOUSES | {"impute": "mean"}, cache=True)
    x_of(seq)  # The cache now has all rows.
    outer, held_out = seq.split(0.2)
    few = seq.subset(range(20))
    pairs = [*seq.folds(3), outer.split(0.4), (few, few), (seq, seq), (outer, held_out)]
    pairs += [(outer, part) for part in (*held_out.split(0.5), held_out.sample(5))]
    pairs += [(outer, held_out.with_options(batch_size=7, transform=lambda x, y: (x, y)))]
    pairs += [(outer, pickle.loads(pickle.dumps(view))) for view in seq.split(0.2)]
    pairs += [(outer, held_out.with_options(num_shards=2, shard_index=1))]
    for train, other in pairs:
        wanted = expected(frame.iloc[rows_of(train)], frame.iloc[rows_of(other)], seq, "mean")
        np.testing.assert_allclose(x_of(other), wanted, 1e-6)


def test_a_split_fits_once_and_never_on_all_rows(monkeypatch):
    seq = ks.TableSequence(as_csv(houses()), **HOUSES | {"workers": 1})
    source, sizes = type(seq._ks_loader.source), []
    fit = source.fit
    monkeypatch.setattr(
        source, "fit", lambda *given: sizes.append(len(given[1][0][1])) or fit(*given)
    )
    with seq:
        train, validation = seq.split(0.25)
        frame = pd.DataFrame(houses())
        seen = frame.iloc[rows_of(train)]
        wanted = expected(seen, frame.iloc[rows_of(validation)], seq)
        np.testing.assert_array_equal(x_of(validation), wanted)
        assert sizes == [45]
        np.testing.assert_array_equal(x_of(seq), expected(frame, frame, seq))
        assert sizes == [45, 60]


def test_joined_tables_are_fitted_together():
    frame = pd.DataFrame(houses()).astype(object)
    halves = [ks.TableSequence(as_csv(frame[at : at + 30], at), **HOUSES) for at in (0, 30)]
    joined = ks.concat(halves)
    np.testing.assert_array_equal(x_of(joined), expected(frame, frame, halves[0]))
    for whole in joined, ks.mix(halves, [1, 3]):
        train, validation = whole.split(0.3)
        wanted = expected(frame.iloc[rows_of(train)], frame.iloc[rows_of(validation)], halves[0])
        np.testing.assert_array_equal(x_of(validation), wanted)
    zipped = ks.ZipSequence(*halves)
    assert np.isfinite(keras.tree.flatten(zipped[0])[0]).all()


def test_splits_normalize_preview_and_resume():
    table, test = houses(), houses(30, seed=2)
    as_csv(table), as_csv(test, "test")
    sets = ks.TableSequence.splits(".", **HOUSES)
    np.testing.assert_array_equal(x_of(sets["test"]), expected(table, test, sets["train"]))
    layer = ks.layers.Normalize()
    layer.adapt(sets["train"])
    scaled = keras.ops.convert_to_numpy(layer(x_of(sets["train"])))
    np.testing.assert_allclose(scaled.mean(axis=0), 0, atol=1e-3)
    sets["train"].preview("sheet.png")
    state = sets["train"].get_state()
    ks.TableSequence("train.csv", **HOUSES).set_state(state)
    with pytest.raises(ValueError, match="data has changed"):
        ks.TableSequence("train.csv", **HOUSES | {"impute": "mean"}).set_state(state)


@pytest.mark.backends
def test_a_model_gets_the_values_of_its_training_rows():
    frame, test = pd.DataFrame(table := houses()), houses(30, seed=3)
    test["zone"] = [None, "east", "north"] * 10  # It lacks the most frequent one.
    seq = ks.TableSequence(as_csv(table), **HOUSES)
    train, validation, model = seq.subset(range(40)), seq.subset(range(40, 60)), echo()
    history = model.fit(train, validation_data=validation, verbose=0).history
    wanted = expected(frame[:40], frame[40:], seq)
    assert history["val_loss"][0] == pytest.approx(wanted.sum(axis=1).mean(), rel=1e-5)
    alone = ks.TableSequence(as_csv(test, "test"), **HOUSES)
    for data in alone, seq.like("test.csv"):
        np.testing.assert_allclose(model.predict(data, verbose=0), expected(frame[:40], test, seq))
    with pytest.raises(ValueError, match=r"'mean'.*was trained with.*like"):
        model.predict(ks.TableSequence("test.csv", **HOUSES | {"impute": "mean"}), verbose=0)
    with pytest.raises(ValueError, match="has another place"):
        model.predict(ks.TableSequence("test.csv", seq.columns[::-1], **HOUSES), verbose=0)
    with pytest.warns(ks.KerasStreamWarning, match="fitted on its own rows"):
        echo().predict(alone, verbose=0)


def test_labels_and_weights_are_never_imputed():
    path = as_csv(houses())
    for target in {"y": "area"}, {"sample_weight": "area", "y": "price"}:
        with pytest.raises(ks.KerasStreamError, match="'area' is null"):
            ks.TableSequence(path, **HOUSES | target)
    seq = ks.TableSequence(path, **HOUSES | {"y": "area", "on_error": "skip"})
    assert seq.imputed["year"] == pd.DataFrame(houses()).dropna(subset="area").year.median()


def test_a_default_by_name_comes_before_impute():
    seq = ks.TableSequence(as_csv(houses()), **HOUSES, default={"area": -1})
    assert "area" not in seq.imputed
    assert x_of(seq)[3, 0] == -1


def test_like_refuses_a_table_that_lacks_an_imputed_column():
    seq = ks.TableSequence(as_csv(table := houses()), **HOUSES)
    del table["rooms"]
    with pytest.raises(ValueError, match="no column 'rooms'"):
        seq.like(as_csv(table, "test"))


def test_exclude_and_the_order_of_a_stack():
    table = {"Row Id": [1, 2], "b": [[1, 2], [3, 4]], "meta": [{"u": 5, "v": 6}] * 2, "a": [7, 8]}
    seq = ks.TableSequence(
        as_parquet(table, "t"), exclude=["Row Id", "meta.u"], stack=True, **PLAIN
    )
    assert seq.columns == ["b[0]", "b[1]", "meta.v", "a"]
    assert x_of(seq).tolist() == [[1, 2, 6, 7], [3, 4, 6, 8]]
    assert ks.TableSequence("t.parquet", "a", stack=True, **PLAIN)[0][0].shape == (2, 1)
    path = as_csv({"Row Id": [1, 2], "a": [3, 4], "b": [5, 6]})
    for name in "Row Id", "row_id", 0:
        assert list(ks.TableSequence(path, y="b", exclude=[name], **PLAIN)[0][0]) == ["a"]


def test_stacked_text_that_is_no_category_gets_a_warning():
    path = as_csv({"name": [f"n{at}" for at in range(60)]})
    with pytest.warns(ks.KerasStreamWarning, match=r"'name'.*`exclude`"):
        ks.TableSequence(path, stack=True, **PLAIN)
    assert ks.TableSequence(path, stack=True, categorical=["name"], **PLAIN).columns == ["name"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": ["idd"]}, "no such column.*'id'"),
        ({"x": "id"}, "leaves no column"),
        ({"x": {"row": NUMBERS}}, "one matrix"),
        ({"impute": "previous"}, "WindowSequence"),
        ({"impute": {"area": 0}}, "default"),
        ({"impute": {"zone": "mean"}}, "have no mean"),
        ({"impute": {"price": "mean"}}, "fills only inputs"),
        ({"impute": {"area": "mean"}}, "'rooms' is null"),
        ({"impute": {"area": "mean"}, "default": {"area": 0}}, "both name 'area'"),
        ({"impute": {"rooms": "mean"}, "cast": {"rooms": "int8"}}, "`cast` makes it int8"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ks.KerasStreamError, match=message):
        ks.TableSequence(as_csv(houses()), **HOUSES | options)


@pytest.mark.parametrize(
    ("cells", "message"),
    [([1.0, 1e40], r"1e\+40"), (pd.to_datetime(["2024-01-01"] * 2), "a.month"), ([b"1"], "bytes")],
)
def test_what_float32_cannot_hold_is_refused(cells, message):
    with pytest.raises(ks.KerasStreamError, match=message):
        ks.TableSequence(pd.DataFrame({"a": cells}), stack=True, **PLAIN)


def test_from_a_raw_table_to_a_submission():
    test = houses(20, seed=4)
    del test["price"]
    as_csv(houses()), as_csv(test, "test")
    seq = ks.TableSequence("train.csv", y="price", exclude=["id"], stack=True, impute="median")
    with seq:
        train, validation = seq.split(0.2)
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("adam", "mse")
        model.fit(train, validation_data=validation, verbose=0)
        with train.like("test.csv") as unseen:
            ks.predict(model, unseen).to_csv("submission.csv", keep=["id"])
        wanted = model(expected(pd.DataFrame(houses()).iloc[rows_of(train)], test, train))
    written = pd.read_csv("submission.csv")
    assert written["id"].tolist() == test["id"]
    np.testing.assert_allclose(written.iloc[:, 1:], keras.ops.convert_to_numpy(wanted), 1e-4)


@pytest.mark.parametrize(
    "dates", [["2024-01-31", "2024-02-01"], ["01/02/2024", "01/31/2024"], ["20 Dec 2024", "NA"]]
)
def test_dates_as_text_are_not_stacked_as_categories(dates):
    path = as_csv({"day": dates, "room": ["2024-01", "A7"]})
    with pytest.raises(ValueError, match=r"'day' holds dates.*day.month.*exclude.*categorical"):
        ks.TableSequence(path, stack=True, **PLAIN)
    assert ks.TableSequence(path, stack=True, exclude=["day"], **PLAIN).columns == ["room"]
    coded = ks.TableSequence(path, stack=True, categorical=["day"], **PLAIN)
    assert sorted(coded.vocabularies["day"]) == sorted(dates)


def test_a_word_for_gaps_reads_the_same_through_pandas_and_in_a_request():
    path = as_csv({"alley": ["paved", "NA", "paved"], "front": [3, 4, 5]})
    seq = ks.TableSequence(path, stack=True, impute="median", **PLAIN)
    assert x_of(seq.like(pd.read_csv(path))).tolist() == x_of(seq).tolist()
    assert seq.preprocessor()({"alley": None, "front": 4}).tolist() == [[0, 4]]
    seq = ks.TableSequence(path, stack=True, impute="median", na_values=[], **PLAIN)
    assert seq.imputed["alley"] == "paved"


def test_an_unknown_model_refuses_unlabelled_rows_that_are_fitted_on_themselves():
    train = ks.TableSequence(as_csv(houses()), **HOUSES)
    test = as_csv({name: own for name, own in houses(9, 3).items() if name != "price"}, "test")
    with pytest.raises(ValueError, match=r"own rows.*no labels.*train.like"):
        echo().predict(ks.TableSequence(test, **HOUSES | {"y": None}), verbose=0)
    whole = as_csv({"zone": ["west", "north"], "year": [1990, 2000]}, "whole")
    with pytest.raises(ValueError, match=r"codes for 'zone'.*own rows.*train.like"):
        echo().predict(ks.TableSequence(whole, stack=True, **PLAIN), verbose=0)
    row = {"row": ["zone", "year"]}
    with pytest.raises(ValueError, match=r"codes for 'zone'.*`vocabularies` as `categorical`"):
        echo().predict(ks.TableSequence(whole, row, categorical=["zone"], **PLAIN), verbose=0)
    told = ks.TableSequence(whole, stack=True, categorical={"zone": ["west", "north"]}, **PLAIN)
    assert echo(2).predict(told, verbose=0).tolist() == [[0, 1990], [1, 2000]]
    assert echo().predict(train.like(test), verbose=0).tolist() == x_of(train.like(test)).tolist()
