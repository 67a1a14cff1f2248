"""Forecasts from tables of several series, against pandas and scikit-learn."""

import datetime
import json
import pickle

import keras
import numpy as np
import pandas as pd
import pytest
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import StandardScaler

import keras_stream as ks
from keras_stream.sources.series import layout
from tests.support.helpers import as_bytes
from tests.support.tables import whole, write

IDS, AT = ["store", "item"], "2024-02-01"
LENGTH, HORIZON = 4, 2


def sales(first="2024-01-10", last="2024-02-09"):
    """Two whole series, a constant one, one that starts just before `AT`, and one after it."""
    starts = {(1, "tea"): first, (1, "jam"): first, (2, "tea"): first}
    starts |= {(2, "jam"): max(first, "2024-01-29"), (10, "tea"): max(first, "2024-02-02")}
    rng, frames = np.random.default_rng(0), []
    for (store, item), start in starts.items():
        days = pd.date_range(start, last)
        sold = rng.integers(0, 50, len(days)) * store if (store, item) != (2, "tea") else 7
        columns = {"date": days.strftime("%Y-%m-%d"), "store": store, "item": item, "sold": sold}
        frames.append(pd.DataFrame(columns | {"promo": rng.random(len(days)).round(3)}))
    frame = pd.concat(frames).sort_values("date", kind="stable", ignore_index=True)
    return frame.assign(id=frame.index)


def later_rows():
    return sales("2024-02-10", "2024-02-11").drop(columns="sold").sample(frac=1, random_state=0)


def windows(data, targets="sold", **options):
    usual = {"series": IDS, "times": "date", "horizon": HORIZON, "workers": 0}
    if "columns" not in options:
        usual["exclude"] = ["id"]
    return ks.WindowSequence(data, targets, LENGTH, **usual | options)


def by_hand(frame, keep=lambda rows: True):
    """The rows of each window with its horizon."""
    span = LENGTH + HORIZON
    groups = (rows for _, rows in frame.groupby(IDS))
    cut = (rows[at : at + span] for rows in groups for at in range(len(rows) - span + 1))
    return [rows for rows in cut if keep(rows)]


def stacked(cut, columns, steps):
    return np.stack([rows[columns].to_numpy()[steps] for rows in cut])


PAST, AHEAD = slice(LENGTH), slice(LENGTH, None)


def validates(rows):
    return rows.date.iloc[LENGTH] >= AT


def scaled(frame, fitted_on, columns=("sold", "promo")):
    frame, columns = frame.astype(dict.fromkeys(columns, float)), list(columns)
    for (store, item), rows in frame.groupby(IDS):
        own = fitted_on[(fitted_on.store == store) & (fitted_on.item == item)]
        scaler = StandardScaler().fit((own if len(own) else fitted_on)[columns])
        frame.loc[rows.index, columns] = scaler.transform(rows[columns])
    return frame


class Repeats(keras.Model):
    """Forecasts that the first column stays as it was last."""

    def call(self, x):
        past = x["past"] if isinstance(x, dict) else x
        return keras.ops.repeat(past[:, -1:, 0], HORIZON, axis=1)


@pytest.mark.parametrize("kind", ["csv", "parquet", "jsonl", "frame"])
def test_a_whole_job(tmp_path, kind):
    frame = sales()
    data = frame if kind == "frame" else write(tmp_path / f"a.{kind}", frame)
    seq = windows(data, categorical=IDS, future=["promo", "date.weekday"], cast="float32")
    assert seq.vocabularies == {"store": ["1", "2", "10"], "item": ["jam", "tea"]}
    assert (seq.columns["past"], seq.columns["item"]) == (["sold", "promo"], ["item"])
    frame["weekday"] = pd.to_datetime(frame.date).dt.day_of_week
    sides = (lambda rows: rows.date.iloc[-1] < AT, validates)
    for view, keep in zip(seq.split(at=AT), sides, strict=True):
        (x, y), cut = whole(view), by_hand(frame, keep)
        assert (x["past"].dtype, x["future"].dtype, x["item"].dtype) == ("f4", "f4", "i4")
        np.testing.assert_allclose(x["past"], stacked(cut, ["sold", "promo"], PAST), 1e-6)
        np.testing.assert_allclose(x["future"], stacked(cut, ["promo", "weekday"], AHEAD), 1e-6)
        assert y.tolist() == stacked(cut, "sold", AHEAD).tolist()
        for name, values in seq.vocabularies.items():
            assert [values[code] for code in x[name]] == [str(it[name].iloc[0]) for it in cut]


def test_the_moment_in_any_spelling():
    frame = sales()
    frame["date"] = pd.to_datetime(frame.date).dt.strftime("%m|%d|%y")
    seq = windows(frame, date_format="%m|%d|%y")
    expected = len(by_hand(sales(), validates))
    moments = [AT, "02|01|24", datetime.date(2024, 2, 1), np.datetime64(AT), pd.Timestamp(AT)]
    for at in (*moments, pd.Timestamp("2024-02-01 01:00", tz="CET"), "2024-01-31 12:00"):
        assert seq.split(at=at)[1].num_samples == expected
    for at, problem in [(5, "a date"), ("soon", "a date"), ("2030-01-01", "2024-02-08")]:
        with pytest.raises(ValueError, match=problem):
            seq.split(at=at)
    with pytest.raises(ValueError, match="either"):
        seq.split(0.2, at=AT)
    steps = ks.WindowSequence(np.arange(20), None, 3, horizon=1, times=np.arange(20), workers=0)
    training, validation = steps.split(at=15, gap=1)
    assert (training.labels.max(), validation.labels.min()) == (13, 15)
    with pytest.raises(ValueError, match="times="):
        ks.WindowSequence(np.arange(20), None, 3).split(at=15)


@pytest.mark.parametrize("kind", ["array", "typed", "text"])
def test_a_moment_among_local_times_needs_a_zone(kind):
    days = pd.date_range("2024-01-25", periods=12, tz="CET")
    frame = pd.DataFrame({"day": days.day, "when": days.astype(str) if kind == "text" else days})
    times = days if kind == "array" else "when"
    seq = ks.WindowSequence(frame, "day", 2, horizon=1, times=times, columns=["day"], workers=0)
    with pytest.raises(ValueError, match="time zone"):
        seq.split(at=AT)
    for at in (pd.Timestamp(AT, tz="CET"), f"{AT} 00:00+01:00"):
        assert seq.split(at=at)[1].labels[0].tolist() == [1]


def test_the_scale_knows_only_what_was_before_the_split(monkeypatch):
    monkeypatch.setattr(layout, "_VALUES_AT_ONCE", 14)
    frame = sales()
    seq = windows(frame, scale="series", future="promo")
    training, validation = seq.split(at=AT)
    oracle = scaled(frame, frame[frame.date < AT])
    cases = [
        (validation, by_hand(oracle, validates)),
        (training, by_hand(oracle, lambda rows: rows.date.iloc[-1] < AT)),
        (training.like(frame[frame.store > 1]), by_hand(oracle[frame.store > 1])),
        (pickle.loads(pickle.dumps(validation)), by_hand(oracle, validates)),
        (seq, by_hand(scaled(frame, frame))),
    ]
    for view, cut in cases:
        x, y = whole(view)
        np.testing.assert_allclose(x["past"], stacked(cut, ["sold", "promo"], PAST), atol=1e-5)
        np.testing.assert_allclose(x["future"], stacked(cut, "promo", AHEAD), atol=1e-5)
        np.testing.assert_allclose(y, stacked(cut, "sold", AHEAD), atol=1e-5)


def test_folds_and_groups_have_scales_of_their_own():
    frame = sales()
    seq = windows(frame, scale="series")
    dates = windows(frame.assign(day=pd.to_datetime(frame.date).dt.day_of_year), "day")
    for (_, validation), (_, days) in zip(seq.folds(2), dates.folds(2), strict=True):
        first, last = (
            str(np.datetime64("2023-12-31") + day) for day in np.sort(days.labels[:, 0])[[0, -1]]
        )
        oracle = scaled(frame, frame[frame.date < first])
        cut = by_hand(oracle, lambda rows: first <= rows.date.iloc[LENGTH] <= last)  # noqa: B023
        np.testing.assert_allclose(whole(validation)[1], stacked(cut, "sold", AHEAD), atol=1e-5)
    validation = seq.split(0.5, groups="item")[1]
    keys = ks.predict(Repeats(), validation, verbose=False).keys
    (held_out,) = {key.split(", ")[-1] for key in keys}
    oracle = scaled(frame, frame[frame.item != held_out])[frame.item == held_out]
    expected = stacked(by_hand(oracle), "sold", AHEAD)
    np.testing.assert_allclose(whole(validation)[1], expected, atol=1e-5)


def test_predictions_have_the_units_of_the_data():
    frame = sales()
    cut = by_hand(frame, validates)
    last, sold = stacked(cut, "sold", [LENGTH - 1] * HORIZON), stacked(cut, "sold", AHEAD)
    validation = windows(frame, scale="series", batch_size=7).split(at=AT)[1]
    result = ks.predict(Repeats(), validation, verbose=False)
    np.testing.assert_allclose(result.values, last, atol=1e-3)
    assert result.labels.tolist() == sold.tolist()
    assert result.keys[0].endswith("of series 1, jam")
    joined = ks.predict(Repeats(), ks.concat([validation, validation]), verbose=False)
    np.testing.assert_allclose(joined.values, np.r_[last, last], atol=1e-3)
    frame["level"] = np.where(frame.sold > 20, "high", "low")
    two = windows(frame, {"sold": "sold", "level": "level"}, scale="series").split(at=AT)[1]
    past = keras.Input((LENGTH, 2))
    outputs = {"sold": past[:, -HORIZON:, 0], "level": keras.ops.ones_like(past[:, 0])}
    result = ks.predict(keras.Model(past, outputs), two, verbose=False)
    np.testing.assert_allclose(result.labels["sold"], sold, atol=1e-3)
    np.testing.assert_allclose(result.values["sold"][:, 1], last[:, 0], atol=1e-3)
    assert (result.values["level"] == 1).all()
    assert (result.labels["level"] == (sold <= 20)).all()
    with pytest.raises(ValueError, match="cannot be undone"):
        ks.predict(Repeats(), two, verbose=False)


def test_arrays_are_scaled_but_their_labels_are_not():
    rows = np.random.default_rng(0).normal(1e6, 3, (40, 2))
    oracle = StandardScaler().fit(rows[:30]).transform(rows)
    options = {"horizon": 1, "times": np.arange(40), "scale": "series", "workers": 0}
    x, y = whole(ks.WindowSequence(rows, None, 3, **options).split(at=30)[1])
    np.testing.assert_allclose(np.c_[x[:, -1], y[:, 0]], np.c_[oracle[29:-1], oracle[30:]], 0, 1e-8)
    for labels in (np.arange(40) % 3, np.arange(40.0) % 2):
        y = whole(ks.WindowSequence(rows, labels, 3, **options))[1]
        assert y[:, 0].tolist() == labels[3:].tolist()


def with_nulls():
    frame = sales()
    frame["promo"] = frame.promo.round(1).mask(np.random.default_rng(1).random(len(frame)) < 0.4)
    frame.loc[frame.groupby(IDS).head(1).index, "promo"] = 0.5
    return frame


@pytest.mark.parametrize("strategy", ["mean", "median", "most_frequent"])
def test_nulls_are_filled_from_the_training_rows(tmp_path, strategy):
    frame = with_nulls()
    path = write(tmp_path / "a.csv", frame)
    validation = windows(path, impute=strategy, future=["promo"]).split(at=AT)[1]
    imputer = SimpleImputer(strategy=strategy).fit(frame.loc[frame.date < AT, ["promo"]])
    assert validation.imputed["promo"] == pytest.approx(imputer.statistics_[0])
    cut = by_hand(frame.fillna(imputer.statistics_[0]), validates)
    np.testing.assert_allclose(whole(validation)[0]["future"], stacked(cut, ["promo"], AHEAD))
    with pytest.raises(ValueError, match="no column 'promo'"):
        validation.like(frame.drop(columns="promo"))


def test_the_previous_value_is_never_a_later_one_or_another_series(monkeypatch):
    monkeypatch.setattr(layout, "_VALUES_AT_ONCE", 10)
    frame = with_nulls()
    frame.loc[(frame.store == 2) & (frame.date < "2024-01-17"), "promo"] = np.nan
    with pytest.warns(ks.KerasStreamWarning, match="no value before it"):
        seq = windows(frame, impute={"promo": "previous"}, future=["promo"])
    filled = frame.assign(promo=frame.groupby(IDS).promo.ffill()).dropna()
    x, _ = whole(seq)
    assert x["past"].tolist() == stacked(by_hand(filled), ["sold", "promo"], PAST).tolist()
    assert x["future"].tolist() == stacked(by_hand(filled), ["promo"], AHEAD).tolist()
    ahead = whole(seq.forecast(later_rows().assign(promo=np.nan)))[0]["future"]
    assert ahead[:, 1, 0].tolist() == filled.groupby(IDS).promo.last().tolist()


@pytest.mark.parametrize("is_table", [True, False])
def test_targets_are_never_filled(is_table):
    values = np.arange(12.0)
    values[5] = np.nan
    data, targets = (pd.DataFrame({"n": values}), "n") if is_table else (values, None)
    options = {"horizon": 1, "impute": "previous", "workers": 0}
    with pytest.raises(ValueError, match=r"row 5.*on_error"):
        ks.WindowSequence(data, targets, 2, **options)
    with pytest.warns(ks.KerasStreamWarning):
        x, y = whole(ks.WindowSequence(data, targets, 2, on_error="skip", **options))
    assert y.ravel().tolist() == [2, 3, 4, 6, 7, 8, 9, 10, 11]
    assert x[3].ravel().tolist() == [4, 4]


def test_a_test_file_continues_the_series(tmp_path):
    frame, later = sales(), later_rows()
    write(tmp_path / "train.csv", frame), write(tmp_path / "test.csv", later)
    options = {"future": ["promo"], "categorical": IDS, "scale": {"sold": "series"}}
    training = windows(tmp_path / "train.csv", **options).split(at=AT)[0]
    test = training.like(tmp_path / "test.csv")
    assert as_bytes(test) == as_bytes(training.forecast(tmp_path / "test.csv"))
    result = ks.predict(Repeats(), test, verbose=False)
    result.to_csv(tmp_path / "out.csv", keep=["id", *IDS, "date"])
    written = pd.read_csv(tmp_path / "out.csv")
    expected = later.merge(frame.groupby(IDS).sold.last().reset_index()).set_index("id")
    expected = expected.loc[written.id]
    assert written[[*IDS, "date"]].to_numpy().tolist() == expected[[*IDS, "date"]].values.tolist()
    np.testing.assert_allclose(written.sold, expected.sold, atol=1e-3)
    assert whole(test)[0]["future"].ravel().tolist() == expected.promo.tolist()
    result.to_csv(tmp_path / "out.csv")
    assert list(pd.read_csv(tmp_path / "out.csv")) == [*IDS, "date", "step", "sold"]
    usual = {"series": IDS, "times": "date", "horizon": HORIZON, "exclude": "id", "workers": 0}
    sets = ks.WindowSequence.splits(tmp_path, targets="sold", sequence_length=4, **usual, **options)
    assert sets["test"].num_samples == 5


def test_validation_is_written_with_its_series_and_times(tmp_path):
    frame = sales()
    result = ks.predict(Repeats(), windows(frame, scale="series").split(at=AT)[1], verbose=False)
    result.to_csv(tmp_path / "out.csv")
    written, cut = pd.read_csv(tmp_path / "out.csv"), by_hand(frame, validates)
    for column in (*IDS, "date"):
        assert written[column].tolist() == stacked(cut, column, AHEAD).ravel().tolist()
    assert written.step.tolist() == [1, 2] * len(cut)


def test_steps_of_several_targets_and_of_arrays_are_written(tmp_path):
    frame, path = sales(), tmp_path / "out.csv"
    ends = windows(frame, ["sold", "promo"], scale="series").forecast()
    last_two = keras.Sequential([keras.layers.Cropping1D((2, 0)), keras.layers.Flatten()])
    ks.predict(last_two, ends, verbose=False).to_csv(path)
    written, expected = pd.read_csv(path), frame.sort_values([*IDS, "date"]).groupby(IDS).tail(2)
    assert list(written) == [*IDS, "step", "sold", "promo"]
    np.testing.assert_allclose(written[["sold", "promo"]], expected[["sold", "promo"]], atol=1e-3)
    seq = ks.WindowSequence(np.arange(7.0)[:, None], None, LENGTH, horizon=HORIZON, workers=0)
    ks.predict(Repeats(), seq, verbose=False).to_csv(path)
    assert pd.read_csv(path).to_numpy().tolist() == [[4, 1, 3], [5, 2, 3], [5, 1, 4], [6, 2, 4]]


def test_rows_that_do_not_continue_the_series_are_refused():
    seq, later = windows(sales(), future=["promo"]), later_rows()
    cases = {
        "2024-02-11.* comes after 2024-02-09": sales("2024-02-11", "2024-02-12"),
        "2024-02-09.* comes after 2024-02-09": sales("2024-02-09", "2024-02-10"),
        "reaches 2 rows .* has 3": sales("2024-02-10", "2024-02-12"),
        "no earlier rows: '11, tea'": later.replace({"store": {10: 11}}),
        "no column 'promo'": later.drop(columns="promo"),
        "needs the rows after the end": None,
    }
    for problem, data in cases.items():
        with pytest.raises(ValueError, match=problem):
            seq.forecast(data)
    with pytest.warns(ks.KerasStreamWarning, match="left out"):
        rest = seq.with_options(on_error="skip").forecast(later.replace({"store": {10: 11}}))
    assert rest.num_samples == 4


def test_the_ends_of_series_and_of_arrays():
    frame = sales()
    (x,) = whole(windows(frame).forecast())
    assert x[..., 0].tolist() == [it.sold[-LENGTH:].tolist() for _, it in frame.groupby(IDS)]
    rows = np.arange(20.0)
    seq = ks.WindowSequence(rows, None, 3, sampling_rate=2, horizon=2, future=-rows, workers=0)
    assert seq[0][0]["future"][0].tolist() == [-6, -8]
    (x,) = seq.forecast(-np.arange(20.0, 24))[0]
    assert (x["past"].tolist(), x["future"].tolist()) == ([[15, 17, 19]], [[-21, -23]])


def test_no_window_holds_its_answer():
    frame = sales()
    cases = [
        ("among the `targets`", frame, {"future": ["promo", "sold"]}),
        ("a copy of the targets", frame.assign(units=frame.sold), {"future": ["units"]}),
        ("a copy of the targets", frame, {"future": ["promo"], "targets": None}),
        ("its own answer", frame, {"categorical": ["sold"], "horizon": [0]}),
        ("no column 'di'", frame, {"exclude": ["di"]}),
        ("`scale` names 'item'", frame, {"scale": {"item": "series"}, "categorical": ["item"]}),
    ]
    for problem, data, options in cases:
        with pytest.raises(ValueError, match=problem):
            windows(data, **options)


def test_categories_that_change_within_a_series():
    frame = sales()
    frame["level"] = np.where(frame.sold > 20, "high", "low")
    frame["day"] = np.where(frame.promo > 0.5, "holiday", "work")
    options = {"categorical": ["level", "day"], "future": ["promo", "day"], "scale": "series"}
    seq = windows(frame, "level", cast="float32", **options)
    (x, y), cut = whole(seq), by_hand(frame)
    assert (seq.class_names, x["future"].dtype) == (["high", "low"], np.float32)
    assert (y == (stacked(cut, "level", AHEAD) == "low")).all()
    assert (x["level"] == (stacked(cut, "level", PAST) == "low")).all()
    assert (x["future"][..., 1] == (stacked(cut, "day", AHEAD) == "work")).all()
    other = whole(seq.like(frame.assign(day="work")))[0]
    assert (other["day"] == 1).all()


@pytest.mark.parametrize(
    "holder", [np.array, list, pd.Series, lambda it: pd.Series(it, dtype="category")]
)
def test_an_array_of_text_becomes_classes(holder):
    rows, texts = np.arange(6.0), ["sit", "sit", "run", "run", "walk", "sit"]
    options = {"horizon": [0], "scale": "series", "workers": 0}
    seq = ks.WindowSequence(rows, holder(texts), 2, **options)
    assert (seq.class_names, seq[0][1].ravel().tolist()) == (
        ["run", "sit", "walk"],
        [1, 0, 0, 2, 1],
    )
    assert seq.like(rows[:2], holder(texts[4:]))[0][1].tolist() == [[1]]
    with pytest.raises(ValueError, match="'fly'"):
        seq.like(rows[:2], holder(["sit", "fly"]))
    hot = ks.WindowSequence(rows, holder(texts), 2, label_mode="categorical", **options)
    assert (hot[0][1][0].tolist(), hot.labels[0].tolist()) == ([[0, 1, 0]], [1])
    kept = ks.WindowSequence(rows, holder(texts), 2, label_mode="text", **options)
    assert kept[0][1].ravel().tolist() == texts[1:]


@pytest.mark.parametrize("strategy", ["previous", "median"])
def test_null_categories_are_filled(strategy):
    frame = pd.DataFrame({"n": np.arange(6.0), "day": ["b", "a", None, "b", None, "b"]})
    seq = ks.WindowSequence(frame, None, 6, categorical=["day"], impute=strategy, workers=0)
    assert seq[0][0]["day"].tolist() == [[1, 0, 0 if strategy == "previous" else 1, 1, 1, 1]]
    assert seq.imputed == ({} if strategy == "previous" else {"n": 2.5, "day": "b"})


def test_workers_hosts_and_resume(tmp_path):
    path = write(tmp_path / "a.parquet", with_nulls())
    options = {"scale": "series", "impute": "previous", "future": ["promo"], "categorical": IDS}
    options |= {"batch_size": 8, "shuffle": True, "seed": 0}
    here = windows(path, **options).split(at=AT)
    with windows(path, **options | {"workers": 1}) as seq:
        assert list(map(as_bytes, seq.split(at=AT))) == list(map(as_bytes, here))
        later = write(tmp_path / "later.csv", later_rows())
        with seq.forecast(later) as ends:
            assert as_bytes(ends) == as_bytes(windows(path, **options).forecast(later))
    resumed = windows(path, **options).split(at=AT)[0]
    resumed.set_state(state := json.loads(json.dumps(here[0].get_state())))
    assert as_bytes(resumed) == as_bytes(here[0])
    with pytest.raises(ValueError, match="data has changed"):
        windows(path, **options | {"scale": None}).split(at=AT)[0].set_state(state)
    hosts = [windows(path, num_shards=2, shard_index=at, **options) for at in range(2)]
    seen = {tuple(y) for host in hosts for y in whole(host.split(at=AT)[1])[1].tolist()}
    assert seen == set(map(tuple, whole(here[1])[1].tolist()))


@pytest.mark.backends
def test_a_model_learns_from_what_is_known_ahead():
    frame = sales()
    frame["sold"] = frame.promo * 100.0 * frame.store + 1000 + np.arange(len(frame)) % 2 / 100
    options = {"future": ["promo"], "categorical": ["item"], "scale": "series", "batch_size": 64}
    training, validation = windows(frame[frame.store == 1], **options).split(at=AT)
    inputs = {
        "past": keras.Input((LENGTH, 2), name="past"),
        "future": keras.Input((HORIZON, 1), name="future"),
        "item": keras.Input((), dtype="int32", name="item"),
    }
    features = [inputs["past"][:, 0, :1] * 0, keras.layers.Embedding(3, 1)(inputs["item"]) * 0]
    output = keras.layers.Dense(1)(inputs["future"])[..., 0] + features[0] + features[1]
    model = keras.Model(inputs, output)
    model.compile(keras.optimizers.SGD(0.4), "mse")
    model.fit(training, epochs=8, verbose=0)
    result = ks.predict(model, validation, verbose=False)
    np.testing.assert_allclose(result.values, result.labels, atol=2)
    assert result.labels.min() >= 1000


def test_counts_that_are_no_input_are_scaled_only_by_name():
    frame = sales().assign(sold=lambda rows: rows.sold % 3)
    cut = by_hand(frame)
    y = whole(windows(frame, columns=["promo"], scale="series"))[1]
    assert y.tolist() == stacked(cut, "sold", AHEAD).tolist()
    y = whole(windows(frame, columns=["promo"], scale={"sold": "series"}))[1]
    np.testing.assert_allclose(y, stacked(by_hand(scaled(frame, frame)), "sold", AHEAD), atol=1e-5)


@pytest.mark.parametrize("series", ["shop", None])
def test_a_table_with_its_newest_row_first_gives_the_same_forecasts(tmp_path, series):
    days = pd.date_range("2024-01-15", periods=30).strftime("%Y-%m-%d")
    table = pd.DataFrame({"day": days.repeat(2), "shop": ["a", "b"] * 30, "sold": np.arange(60.0)})
    table["price"] = table.sold.where(table.index % 7 != 5) ** 2
    table = table if series else table[::2].drop(columns="shop")
    options = {"series": series, "times": "day", "workers": 0, "verbose": False}
    fitted = {"scale": "series", "impute": "previous", "horizon": 2}
    model = keras.Sequential([keras.Input((4, 2)), keras.layers.Flatten(), keras.layers.Dense(2)])
    written = []
    for rows in table, table[::-1]:
        train, validation = ks.WindowSequence(rows, "sold", 4, **options, **fitted).split(at=AT)
        for view in validation, train.forecast():
            ks.predict(model, view).to_csv(tmp_path / "out.csv")
            lines = pd.read_csv(tmp_path / "out.csv")
            written.append(lines.sort_values(list(lines)[:-1], ignore_index=True))
    for rising, falling in zip(written[:2], written[2:], strict=True):
        pd.testing.assert_frame_equal(rising, falling, rtol=1e-4)
    with pytest.raises(ValueError, match="must rise"):
        ks.WindowSequence(table[::-1], None, 4, columns=["sold"], **options)
