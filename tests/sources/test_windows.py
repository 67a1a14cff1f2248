"""Time series, against `timeseries_dataset_from_array` and plain slices."""

import datetime
import tracemalloc

import h5py
import keras
import numpy as np
import pandas as pd
import pytest
import zarr

import keras_stream as ks
from tests.support.helpers import as_bytes
from tests.support.models import pooling_model
from tests.support.tables import whole, write

ROWS = np.arange(120, dtype="float32").reshape(60, 2)
COUNT = np.arange(100)
HOURS = pd.date_range("2024-03-01", periods=12, freq="h").delete([5, 6])


def windows(*arguments, **options):
    return ks.WindowSequence(*arguments, **{"workers": 0, **options})


def rows_in(seq):
    return {int(it) for part in whole(seq.ordered()) for it in part.ravel()}


@pytest.mark.parametrize("seed", range(12))
def test_the_windows_are_those_of_keras(seed):
    length, stride, rate, start, cut = np.random.default_rng(seed).integers(1, 6, 5).tolist()
    targets = [None, ROWS[:, 0], ROWS[25:]][seed % 3]
    bounds = {"start_index": start, "end_index": 38 - cut} if seed > 5 else {}
    targets = ROWS if bounds and seed % 3 == 2 else targets
    arguments = ROWS, targets, length, stride, rate, 7
    theirs = keras.utils.timeseries_dataset_from_array(*arguments, **bounds).as_numpy_iterator()
    assert as_bytes(windows(*arguments, **bounds)) == as_bytes(theirs)


@pytest.mark.parametrize("kind", ["npy", "hdf5", "chunks", "zarr", "frame", "parquet", "list"])
def test_all_that_holds_rows(tmp_path, kind):
    np.save(tmp_path / "a.npy", ROWS)
    file, columns = h5py.File(tmp_path / "a.h5", "w"), {"a": ROWS[:, 0], "b": ROWS[:, 1]}
    data = {
        "npy": lambda: tmp_path / "a.npy",
        "hdf5": lambda: file.create_dataset("a", data=ROWS),
        "chunks": lambda: file.create_dataset("a", data=ROWS, chunks=(7, 2)),
        "zarr": lambda: zarr.create_array(tmp_path / "a.zarr", data=ROWS, chunks=(7, 2)),
        "frame": lambda: pd.DataFrame(columns),
        "parquet": lambda: write(tmp_path / "a.parquet", columns),
        "list": lambda: list(ROWS),
    }[kind]()
    options = {"sampling_rate": 2, "horizon": 2, "shuffle": True, "seed": 0, "batch_size": 9}
    with windows(data, None, 4, workers=1, **options) as seq:
        assert as_bytes(seq) == as_bytes(windows(ROWS, None, 4, **options))


def test_the_horizon_lies_after_the_window():
    x, y = whole(windows(COUNT, None, 3, sampling_rate=2, horizon=2))
    assert (x[0].tolist(), y[0].tolist(), y[-1].tolist()) == ([0, 2, 4], [6, 8], [97, 99])
    seq = windows({"a": COUNT}, -COUNT, 3, horizon=[0, 24])
    assert whole(seq)[1][0].tolist() == seq.labels[0].tolist() == [-2, -26]
    with pytest.raises(ValueError, match="no shift"):
        windows(COUNT, COUNT[3:], 3, horizon=1)


@pytest.mark.parametrize(
    "ids", [list("aaaabbbccc"), list("abcabcabca"), [2, 2, 1, 1, 1, 0, 0, 0, 2, 2]]
)
def test_no_window_crosses_between_series(ids):
    x, y = whole(windows(COUNT[:10], None, 2, horizon=1, series=ids))
    own = [np.flatnonzero(np.array(ids) == it).tolist() for it in set(ids)]
    expected = sorted(rows[at : at + 3] for rows in own for at in range(len(rows) - 2))
    assert sorted(np.hstack([x, y]).tolist()) == expected


@pytest.mark.parametrize("kind", ["numbers", "index", "zone", "text", "frame", "parquet", "csv"])
def test_no_window_crosses_a_gap(tmp_path, kind):
    data, gap = COUNT[:10, None], datetime.timedelta(hours=3)
    times = {"index": HOURS, "zone": pd.Series(HOURS.tz_localize("CET")), "text": HOURS.astype(str)}
    times = times.get(kind, "when")
    if kind == "numbers":
        times, gap = HOURS.hour, 3
    elif isinstance(times, str):
        data = {"n": COUNT[:10], "when": HOURS}
        data = pd.DataFrame(data) if kind == "frame" else write(tmp_path / f"a.{kind}", data)
    with pytest.warns(ks.KerasStreamWarning, match="43% of the windows .* 1 gap"):
        assert whole(windows(data, None, 4, times=times))[0][:, 0, 0].tolist() == [0, 1, 5, 6]
    assert windows(data, None, 4, times=times, max_gap=gap).num_samples == 7
    with pytest.raises(ValueError, match=r"longest stretch of rows has 5.*max_gap"):
        windows(data, None, 6, times=times)


def test_gaps_are_judged_by_the_rate_of_their_series():
    series, times = [0] * 10 + [1] * 40, np.r_[0:5, 9:14, np.arange(40) * 10]
    seq = windows(COUNT[:50], None, 3, series=series, times=times)
    assert starts(seq) == [0, 1, 2, 5, 6, 7, *range(10, 48)]
    assert windows(COUNT, None, 3, times=COUNT / 10, max_gap=0.1).num_samples == 98
    months, most = np.arange("2020-01", "2020-10", dtype="M8[M]"), datetime.timedelta(31)
    assert windows(COUNT[:9], None, 3, times=months, max_gap=most).num_samples == 7
    frame = pd.DataFrame({"n": COUNT[:9], "month": pd.period_range("2020-01", periods=9, freq="M")})
    assert windows(frame, None, 3, times="month").num_samples == 7


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_the_columns_that_make_a_window_unasked(tmp_path, kind):
    path = write(tmp_path / f"a.{kind}", {"when": HOURS[:5], "n": COUNT[:5], "y": -COUNT[:5]})
    times = "When" if kind == "csv" else "when"
    assert windows(path, "y", 2, horizon=[0], times=times)[0][0][1].tolist() == [[1], [2]]
    assert windows(path, "y", 2, horizon=1, times=times)[0][0][1].tolist() == [[1, -1], [2, -2]]
    with pytest.raises(ValueError, match=r"dates or text in 'when'.*times="):
        windows(path, "y", 2, horizon=1)


def test_series_in_files_and_ids_that_look_like_numbers(tmp_path):
    for at in (1, 2):
        (tmp_path / f"m{at}.csv").write_text(f"id,n\n1.1,{at}0\n1.1,{at}1\n1.10,5\n1.10,6\n")
    x = whole(windows(tmp_path, None, 4, series="__file__", columns=["n"]))[0]
    assert x[..., 0].tolist() == [[10, 11, 5, 6], [20, 21, 5, 6]]
    seq = windows(tmp_path / "m1.csv", None, 2, series="id", columns=["n"])
    assert seq.preview().keys == ["rows 0 to 1 of series 1.1", "rows 2 to 3 of series 1.10"]
    assert whole(windows(tmp_path / "m1.csv", None, 2, series="id"))[0][:, 0, 0].tolist() == [10, 5]


def starts(seq):
    return whole(seq)[0][:, 0].ravel().tolist()


def test_files_are_joined_only_in_an_order_that_is_known(tmp_path):
    days = (1, 2, 10)
    paths = [tmp_path / f"day{day}.csv" for day in days]
    for at, path in enumerate(paths):
        path.write_text(f"shop,t,n\na,{2 * at},{2 * at}\na,{2 * at + 1},{2 * at + 1}\n")
    for series in (None, "shop"):
        options = {"columns": ["n"], "series": series}
        with pytest.raises(ValueError, match=r"as a list.*times=.*series="):
            windows(tmp_path, None, 3, **options)
        assert starts(windows(paths, None, 3, **options)) == [0, 1, 2, 3]
        seq = windows(tmp_path, "n", 3, horizon=1, times="t", start_index=1, **options)
        assert (starts(seq), seq.labels.tolist()) == ([1, 2], [[4], [5]])
    paths[2].write_text("shop,t,n\nb,1,4\nb,2,5\n")
    with pytest.raises(ValueError, match=r"must rise.*series="):
        windows(tmp_path, None, 2, columns=["n"], times="t")
    paths[1].unlink()
    assert starts(windows(tmp_path, None, 2, columns=["n"], series="shop")) == [0, 4]


def count_windows(times, length=4, **options):
    return windows(np.arange(len(times)), None, length, times=times, **options).num_samples


@pytest.mark.parametrize(
    "times",
    [
        pd.bdate_range("2024-01-01", periods=100),
        pd.bdate_range("2024-01-04", periods=5),
        pd.bdate_range("2024-03-01", periods=60, tz="Europe/London"),
        pd.bdate_range("2024-01-01", periods=60, tz="Asia/Tokyo"),
        pd.bdate_range("2024-01-01", periods=40, freq="C", weekmask="Tue Wed Thu Fri Sat Sun"),
        pd.date_range("2020-01-01", periods=30, freq="BME"),
        pd.date_range("2020-01-01", periods=30, freq="QS"),
    ],
)
def test_weekends_and_the_lengths_of_months_are_no_gaps(times):
    assert count_windows(times) == len(times) - 3


def trading_minutes():
    days = pd.bdate_range("2024-03-01", periods=12)
    minutes = pd.timedelta_range("9:30:00", periods=390, freq="min")
    return pd.DatetimeIndex(np.add.outer(days.values, minutes.values).ravel())


@pytest.mark.parametrize(
    ("times", "why"),
    [
        (pd.bdate_range("2024-01-01", periods=200).delete(10), "holidays"),
        (trading_minutes(), "recur"),
        (trading_minutes()[390:1170], "nights"),
        (pd.date_range("2024-01-01", periods=288, freq="h").delete(range(120, 168)), "weekends"),
        (trading_minutes().delete([7, 500, 510, 1400, 2000, 3100, 3333]), "recur"),
        (trading_minutes().values.astype("M8[s]").astype(int), "recur"),
        (np.flatnonzero(np.arange(700) % 100 < 98), "recur"),
        (np.random.default_rng(0).exponential(size=300).cumsum(), "gaps"),
    ],
)
def test_pauses_that_may_be_no_gaps_need_max_gap(times, why):
    with pytest.raises(ValueError, match=why) as caught:
        count_windows(times)
    across, apart = (eval(fix.value) for fix in caught.value.fixes if fix.argument == "max_gap")
    assert count_windows(times, max_gap=across) == len(times) - 3
    assert count_windows(times, 1, max_gap=apart) == count_windows(times, 1) == len(times)


def test_outages_are_gaps_unasked():
    hours = pd.date_range("2024-01-01", periods=2000, freq="h")
    hours = hours.delete(np.r_[100, 340:350, 700, 1500:1600, 1650])
    assert count_windows(hours) == len(hours) - 6 * 3


@pytest.mark.parametrize(
    ("spelling", "step"),
    [
        *[("%Y%m%d", "D"), ("%Y%m", "MS"), ("%Y%m%d%H", "h"), ("%Y%m%d%H%M%S", "10min")],
        *[("%Y-%m", "MS"), ("%Y/%m/%d", "D"), ("%m/%d/%Y", "D"), ("%d/%m/%Y %H:%M", "h")],
        *[("%d.%m.%Y %H:%M:%S", "10min"), ("%m/%d/%Y %I:%M %p", "h"), ("%d-%b-%Y", "D")],
    ],
)
def test_dates_as_people_write_them(tmp_path, spelling, step):
    dates = pd.date_range("2023-12-31 20:00", periods=70, freq=step).delete(50)
    frame = pd.DataFrame({"when": dates.strftime(spelling), "n": np.delete(COUNT[:70], 50)})
    frame.to_csv(path := tmp_path / "a.csv", index=False)
    for table in (frame, path):
        assert starts(windows(table, None, 3, times="when")) == [*range(48), *range(51, 68)]


def test_times_that_cannot_be_known_are_refused():
    for times, message in [
        (["1/1/2024", "2/1/2024"], "day or the month"),
        (["2024-01-01", "2024-01-02", "soon"], "Found 'soon'"),
        (["2024-01-01", None], "no value.* row 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            count_windows(times, 1)
    with pytest.raises(ValueError, match=r"has dates.*timedelta"):
        count_windows([20240131, 20240201], 1, max_gap=1)
    assert count_windows(np.arange(202401, 202453), max_gap=1) == 49  # These are weeks.


def test_no_window_holds_its_own_answer_unasked():
    frame = pd.DataFrame({"sold": COUNT * 0.1, "price": -COUNT})
    rows, shop = frame.to_numpy("float32"), COUNT // 50
    for data, options in [
        (rows, {"series": shop}),
        ({"a": rows}, {"times": COUNT}),
        (frame, {"series": shop}),
        (frame, {"horizon": [0]}),
    ]:
        with pytest.raises(ValueError, match=r"own answer.*horizon=1"):
            windows(data, frame.sold.to_numpy(), 4, **options)
    assert windows(rows, shop, 4, series=shop).labels.tolist() == [0] * 47 + [1] * 47
    assert windows(rows, np.roll(rows[:, 0], -4), 4, times=COUNT).labels[0] == rows[4, 0]


@pytest.mark.parametrize("header", ["", "unit,cycle,n,y\n"])
def test_columns_by_number(tmp_path, header):
    lines = (f"{unit},{cycle},{cycle}.5,{-cycle}\n" for cycle in range(3) for unit in (7, 9))
    (path := tmp_path / "a.csv").write_text(header + "".join(lines))
    seq = windows(path, "y" if header else 3, 2, horizon=[0], series=0, times=1)
    x, y = whole(seq)
    assert (x.tolist(), y.tolist()) == ([[[0.5], [1.5]], [[1.5], [2.5]]] * 2, [[-1], [-2]] * 2)
    assert seq.split(0.5, groups=0)[1].num_samples == 2


def test_a_target_among_the_fields_of_records_is_no_input():
    frame = pd.DataFrame({"a": [{"p": 1.0, "q": 2.0}] * 3, "b": 3.0})
    assert windows(frame, "a.p", 1, horizon=[0])[0][0][0].tolist() == [[2, 3]]
    assert windows(frame, "a", 1, horizon=[0])[0][0][0].tolist() == [[3]]


def test_a_file_as_a_german_spreadsheet_saves_it(tmp_path):
    lines = [f"Köln;{day:02}.01.2024;{day},5" for day in range(1, 6)]
    text = "\r\n".join(["Ort;Tag;Wert", *lines, ";;", ""])
    for encoding in ("utf-8-sig", "utf-16"):
        (path := tmp_path / f"{encoding}.csv").write_bytes(text.encode(encoding))
        seq = windows(
            path, "Wert", 3, horizon=1, series="Ort", times="Tag", date_format="day first"
        )
        assert seq.labels.tolist() == [[4.5], [5.5]]
        assert seq.preview().keys[0] == "rows 0 to 3 of series Köln"


@pytest.mark.filterwarnings("ignore::keras_stream.KerasStreamWarning")
def test_one_cast_for_all_columns_is_one_for_each(tmp_path):
    lines = [f"2024-01-{day:02},{day}.5,{day}" for day in range(1, 9)]
    (path := tmp_path / "a.csv").write_text("\n".join(["Date,Close,Volume", ",ABC,ABC", *lines]))
    options = {"horizon": 1, "times": "Date", "on_error": "skip"}
    each = windows(path, "Close", 3, cast={"Close": "float32", "Volume": "float32"}, **options)
    once = windows(path, "Close", 3, cast="float32", **options)
    assert as_bytes(once) == as_bytes(each)
    assert whole(once)[1].ravel().tolist() == [4.5, 5.5, 6.5, 7.5, 8.5]
    path.write_text("day,n\nMonday,1\nTuesday,2\n")
    with pytest.raises(ValueError, match=r"dates or text in 'day'.*times="):
        windows(path, None, 1, cast="float32")


def test_one_default_for_all_columns_invents_no_target():
    frame = pd.DataFrame({"a": [0, 1, None, 3], "b": [None, 1, 2, 3]})
    assert windows(frame.fillna({"a": 2}), "a", 2, horizon=1, default=9)[0][0][0, 0, 1] == 9
    with pytest.raises(ValueError, match=r"default=\{'a'"):
        windows(frame, "a", 2, horizon=1, default=9)


def activities():
    return pd.DataFrame({"speed": COUNT[:40] // 20 * 2.0 - 1, "act": ["sit"] * 20 + ["run"] * 20})


def test_targets_of_text_are_classes_also_for_other_rows():
    frame = activities()
    seq = windows(frame, "act", 3, horizon=2, cast="float32")
    assert (seq.class_names, seq[0][0].shape) == (["run", "sit"], (36, 3, 1))
    assert seq[0][1][15:18].tolist() == seq.labels[15:18].tolist() == [[1, 1], [1, 0], [0, 0]]
    other = seq.like(frame[:5])
    assert (other.class_names, other[0][1].tolist()) == (["run", "sit"], [[1, 1]])
    assert len(seq.like(frame[["speed"]])[0]) == 1
    hot = windows(frame, "act", 3, horizon=[0], label_mode="categorical")
    assert (hot[0][1][0].tolist(), hot.labels[0].tolist()) == ([[0, 1]], [1])
    x, y = windows(frame, {"next": "speed", "doing": "act"}, 3, horizon=1)[0]
    assert (y["next"].dtype, y["doing"].dtype) == (x.dtype, np.int32)
    with pytest.raises(ValueError, match="need `targets` that name columns"):
        windows(frame[["speed"]], None, 3, label_mode="int")


@pytest.mark.backends
def test_a_classifier_of_windows_learns():
    seq = windows(activities(), "act", 3, horizon=[0], cast="float32", shuffle=True, batch_size=8)
    model = keras.Sequential([keras.Input((3, 1)), keras.layers.Flatten(), keras.layers.Dense(2)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.3), loss, metrics=["accuracy"])
    history = model.fit(seq, epochs=3, class_weight=seq.class_weights(), verbose=0).history
    assert history["accuracy"][-1] > 0.9


def test_names_of_series_cost_no_text_for_each_row(tmp_path):
    def peak(name, ids):
        frame = pd.DataFrame({"id": np.repeat(ids, 3000), "n": 0.0})
        frame.to_parquet(path := tmp_path / f"{name}.parquet")
        tracemalloc.start()
        try:
            windows(path, None, 4, series="id")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak("names", [f"{number:036}" for number in COUNT]) < 3 * peak("numbers", COUNT)


def test_a_blank_line_in_one_column_is_a_null(tmp_path):
    (path := tmp_path / "a.csv").write_text("n\r\n1\r\n2\r\n\r\n4\r\n\r\n")
    assert windows(path, None, 4, default=0)[0][0].tolist() == [[[1], [2], [0], [4]]]
    path.write_text("1,10\n2,20\n3,30\n")
    assert windows(path, 1, 2, horizon=1, columns=[0])[0][1].tolist() == [[30]]


def test_what_is_told():
    with pytest.raises(ValueError, match=r"row 2 .*Sort the rows.*series"):
        windows(COUNT[:4], None, 2, times=[1, 2, 2, 3])
    with pytest.warns(ks.KerasStreamWarning, match="Left out 1 row.*rows 3"):
        windows(COUNT[:4], None, 2, series=[1, 1, 1, 2])
    with pytest.raises(ValueError, match="`series` has no value"):
        windows(COUNT[:4], None, 2, series=["a", "a", None, "b"])
    with pytest.raises(ValueError, match="horizon=1"):
        windows(pd.DataFrame({"a": COUNT}), "a", 2)
    with pytest.raises(FileNotFoundError, match="`targets`"):
        windows(COUNT, "none.npy", 2)


def test_a_public_series(public_data):
    path = public_data / "csv/ambient_temperature_system_failure.csv"
    frame = pd.read_csv(path, parse_dates=["timestamp"])
    is_whole = frame.timestamp.shift(-24) - frame.timestamp == pd.Timedelta(hours=24)
    with pytest.warns(ks.KerasStreamWarning, match="shorter"):
        x, y = whole(windows(path, "value", 24, horizon=1, times="timestamp"))
    np.testing.assert_allclose(x[:, 0, 0], frame.value[is_whole], 1e-14)
    np.testing.assert_allclose(y[:, 0], frame.value.shift(-24)[is_whole], 1e-14)


def test_nulls_and_casts_in_a_table(tmp_path):
    path = write(tmp_path / "a.csv", {"a": [0, 1, None, 3, 4, 5], "b": [0.5] * 6})
    with pytest.raises(ValueError, match="row 2 "):
        windows(path, None, 2)
    x, y = whole(windows(path, "a", 2, horizon=1, cast="float32", default={"a": -1}))
    assert (x.dtype, y.dtype, y[:, 0].tolist()) == (np.float32, np.float32, [-1, 3, 4, 5])
    with pytest.warns(ks.KerasStreamWarning, match="Skipped 2"):
        assert whole(windows(path, None, 2, on_error="skip"))[0][:, 0, 0].tolist() == [0, 3, 4]


@pytest.mark.parametrize("series", [None, COUNT // 50, COUNT % 2])
def test_training_ends_before_the_targets_of_validation(series):
    seq = windows(COUNT, None, 4, horizon=2, series=series, shuffle=True)
    train, validation = seq.split(0.25)
    assert rows_in(train) | rows_in(validation) == set(COUNT)
    assert seq.split(0.25, gap=3)[0].num_samples == train.num_samples - 3
    each = [set(COUNT)] if series is None else [set(COUNT[series == it]) for it in (0, 1)]
    for earlier, later in [(train, validation), *seq.folds(3)]:
        for own in each:
            assert max(rows_in(earlier) & own) < min(set(later.labels.ravel()) & own)


def test_series_with_times_are_cut_at_one_moment():
    times = np.r_[0:60, 30:70]
    train, validation = windows(COUNT, None, 4, series=COUNT >= 60, times=times).split(0.2)
    assert times[list(rows_in(train))].max() < times[list(rows_in(validation))].min()


def test_splits_that_would_leak_are_refused():
    seq = windows(COUNT, None, 4, series=COUNT // 25)
    assert len({it // 25 for it in rows_in(seq.split(0.25, groups="series")[1])}) == 1
    with pytest.raises(ValueError, match="share rows"):
        seq.folds(2, groups=np.arange(seq.num_samples) % 2)
    with pytest.raises(ValueError, match="Split each sequence first"):
        ks.concat(seq, seq).split(0.2)


@pytest.mark.backends
def test_fit(any_workers):
    with ks.WindowSequence(ROWS, ROWS[:, 0], 5, horizon=1, batch_size=16, **any_workers) as seq:
        train, validation = seq.split(0.3)
        history = pooling_model((5, 2)).fit(train, validation_data=validation, epochs=2, verbose=0)
    assert history.history["loss"][1] < history.history["loss"][0]


def test_the_command_line(tmp_path, cli):
    path = write(tmp_path / "a.csv", {"id": ["a"] * 6 + ["b"] * 6, "v": np.arange(12.0)})
    flags = path, "--sequence-length", 4, "--series", "id", "--y", "v", "--json"
    assert eval(cli("inspect", *flags)["python"]).num_samples == 4
    assert cli("preview", *flags, "-o", tmp_path / "a.png")["labels"] == ["4", "5", "10", "11"]
    assert cli("check", *flags)["ok"]
    assert cli("pack", path, tmp_path / "shards", *flags[1:])["samples"] == 4


def like(training, other):
    seq = windows(np.arange(len(training)), None, 4, times=training)
    return seq.like(np.arange(len(other)), times=other).num_samples


def test_like_keeps_what_the_times_have_settled():
    days = pd.date_range("2024-01-01", periods=60)
    for spelling in ("%d/%m/%Y", "%m/%d/%Y"):
        assert like(days.strftime(spelling), days[31:40].strftime(spelling)) == 6
    with pytest.warns(ks.KerasStreamWarning, match="1 gap"):
        assert like(days, days[7:19].delete([5, 6])) == 4
    working = days[days.day_of_week < 5]
    assert like(working, working[3:8]) == 2
    hours = pd.date_range("2024-01-01", periods=400, freq="h")
    assert like(hours, hours[:40].delete(range(16, 24))) == 32 - 2 * 3
    for other, step in [(days[::7], "7 days"), (hours, "1:00:00")]:
        with pytest.raises(ValueError, match=f"steps of 1 day .* but of {step} here.*max_gap"):
            like(days, other)
    weeks = pd.date_range("2021-01-04", periods=120, freq="7D").strftime("%G%V")
    assert like(weeks[:104], weeks[104:112]) == like(weeks[:52], weeks[52:60]) == 5
    assert like(weeks[:40], weeks[40:]) == 77


@pytest.mark.parametrize(
    ("spelling", "step"),
    [("%G%V", "7D"), ("%Y%j", "D"), ("%y%m%d", "D"), ("%y%m%d", "7D"), ("%y%m%d", "MS")],
)
def test_a_new_month_or_year_in_digits_is_no_gap(spelling, step):
    dates = pd.date_range("2020-11-02", periods=100, freq=step)
    digits = dates.strftime(spelling).astype(int)
    assert count_windows(digits) == 97
    assert count_windows(digits.delete(50)) == 93
    if step == "D" or spelling == "%G%V":
        assert count_windows(digits.delete(50), max_gap=1) == 93


@pytest.mark.parametrize(
    "times", [np.r_[202001:202053, 202101:202153], np.r_[21001:21366, 22001:22100]]
)
def test_digits_of_an_unknown_calendar_need_max_gap(times):
    with pytest.raises(ValueError, match=r"digits start again.*max_gap"):
        count_windows(times)
    assert count_windows(times, max_gap=np.inf) == len(times) - 3


def test_a_change_of_the_clocks_makes_no_step_longer():
    days = pd.bdate_range("2024-10-01", periods=60, tz="America/New_York").delete(24)
    assert count_windows(days, max_gap=datetime.timedelta(days=4)) == 56
    assert count_windows(days, max_gap=datetime.timedelta(days=3)) == 53
