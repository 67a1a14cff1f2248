"""Time series, against `timeseries_dataset_from_array` and plain slices."""

import datetime

import h5py
import keras
import numpy as np
import pandas as pd
import pytest
import zarr

import keras_stream as ks
from tests.helpers import as_bytes
from tests.models import pooling_model
from tests.tables import whole, write
from tests.test_cli import cli  # noqa: F401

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
    starts = whole(windows(COUNT[:50], None, 3, series=series, times=times))[0][:, 0]
    assert starts.tolist() == [0, 1, 2, 5, 6, 7, *range(10, 48)]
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
    with pytest.warns(ks.KerasStreamWarning, match="read as one series"):
        assert windows(tmp_path, None, 2).num_samples == 7
    x = whole(windows(tmp_path, None, 4, series="__file__", columns=["n"]))[0]
    assert x[..., 0].tolist() == [[10, 11, 5, 6], [20, 21, 5, 6]]
    seq = windows(tmp_path / "m1.csv", None, 2, series="id", columns=["n"])
    assert seq.preview().keys == ["rows 0 to 1 of series 1.1", "rows 2 to 3 of series 1.10"]
    assert whole(windows(tmp_path / "m1.csv", None, 2, series="id"))[0][:, 0, 0].tolist() == [10, 5]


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


def test_the_command_line(tmp_path, cli):  # noqa: F811
    path = write(tmp_path / "a.csv", {"id": ["a"] * 6 + ["b"] * 6, "v": np.arange(12.0)})
    flags = path, "--sequence-length", 4, "--series", "id", "--y", "v", "--json"
    assert eval(cli("inspect", *flags)["python"]).num_samples == 4
    assert cli("preview", *flags, "-o", tmp_path / "a.png")["labels"] == ["4", "5", "10", "11"]
    assert cli("check", *flags)["ok"]
    assert cli("pack", path, tmp_path / "shards", *flags[1:])["samples"] == 4
