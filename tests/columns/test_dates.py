"""Dates and their parts, in every container, against pandas."""

import datetime
import io
import json
import tarfile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import keras_stream as ks
from keras_stream.columns.dates.parts import PARTS
from keras_stream.columns.dates.reading import read_column, read_date
from tests.support.records import tf_write

NAMES = [f"date.{part}" for part in PARTS]
PANDAS_NAMES = {"weekday": "day_of_week", "dayofweek": "day_of_week", "dayofyear": "day_of_year"}
SECONDS = np.random.default_rng(0).integers(-(10**9), 2 * 10**9, 60)
NEW_YEARS = pd.to_datetime(
    [f"{year}-{day}" for year in (1968, 2020, 2021) for day in ("01-01", "12-31")]
)
MOMENTS = pd.Series(pd.to_datetime(SECONDS, unit="s").append(NEW_YEARS))
TEXT_CONTAINERS = ["csv", "jsonl", "json", "tar", "tfrecord"]
CONTAINERS = [*TEXT_CONTAINERS, "parquet", "arrow", "pandas", "objects", "polars"]


def opened(container, dates, path, x, **options):
    """A sequence over a column `date`, or with `like`, that sequence's view of it."""
    path.mkdir(exist_ok=True)
    frame = pd.DataFrame({"date": dates, "n": range(len(dates))})
    data, kind = path / f"a.{container}", ks.TableSequence
    rows = [
        {"n": n} | ({} if pd.isna(date) else {"date": date if isinstance(date, int) else str(date)})
        for n, date in enumerate(frame["date"].tolist())
    ]
    if container == "csv":
        frame.to_csv(data, index=False)
    elif container == "jsonl":
        data.write_text("\n".join(map(json.dumps, rows)))
    elif container == "json":
        data.write_text(json.dumps({name: [row.get(name) for row in rows] for name in frame}))
    elif container == "tar":
        kind, x = ks.WebDatasetSequence, {name: f"json.{name}" for name in x}
        for option in ("default", "categorical"):
            if own := options.get(option):
                own = own if isinstance(own, dict) else dict.fromkeys(own)
                options[option] = {f"json.{name}": value for name, value in own.items()}
        with tarfile.open(data, "w") as archive:
            for row in rows:
                member, content = tarfile.TarInfo(f"{row['n']}.json"), json.dumps(row).encode()
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    elif container == "tfrecord":
        kind, data = ks.TFRecordSequence, path / "*.tfrecord"
        tf_write(path / "a.tfrecord", [_encoded(row) for row in rows])
    elif container in ("parquet", "arrow"):
        (frame.to_parquet if container == "parquet" else frame.to_feather)(data)
    elif container == "polars":
        data = pl.from_pandas(frame)
    else:
        data = frame.astype(object) if container == "objects" else frame
    if like := options.get("like"):
        return like.like(data)
    return kind(data, x, batch_size=1000, shuffle=False, workers=0, verbose=False, **options)


def _encoded(row):
    return {name: own.encode() if isinstance(own, str) else own for name, own in row.items()}


def x_of(seq):
    batch = seq[0]
    return batch[0] if isinstance(batch, tuple) else batch


def expected(dates, part):
    part = PANDAS_NAMES.get(part, part)
    return (dates.dt.isocalendar().week if part == "week" else getattr(dates.dt, part)).tolist()


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("zone", [None, "America/St_Johns"])
def test_parts_equal_those_of_pandas(tmp_path, container, zone):
    dates = MOMENTS if zone is None else MOMENTS.dt.tz_localize("UTC").dt.tz_convert(zone)
    x = x_of(opened(container, dates, tmp_path, NAMES))
    for part in PARTS:
        assert x[f"date.{part}"].tolist() == expected(dates, part), part
        assert x[f"date.{part}"].dtype == np.int32


@pytest.mark.parametrize(
    "kind", [pa.date32(), pa.date64(), pa.timestamp("s"), pa.timestamp("ns", "-03:30")]
)
def test_arrows_types(tmp_path, kind):
    column = pa.array(MOMENTS.dt.normalize()).cast(kind)
    pq.write_table(pa.table({"date": column}), path := tmp_path / "a.parquet")
    x = x_of(ks.TableSequence(path, [*NAMES, "date"], batch_size=99, shuffle=False, workers=0))
    dates = column.to_pandas(date_as_object=False)
    for part in PARTS:
        assert x[f"date.{part}"].tolist() == expected(dates, part), part


@pytest.mark.parametrize("container", CONTAINERS)
def test_nulls_and_categories(tmp_path, container):
    dates = pd.Series(pd.to_datetime(["2024-12-31", None, "2024-02-01"]))
    with pytest.raises(ValueError, match="default"):
        x_of(opened(container, dates, tmp_path, ["date.month"]))
    options = {"default": {"date.month": 0, "date.day": -1}, "categorical": ["date.month"]}
    x = x_of(opened(container, dates, tmp_path / "b", ["date.month", "date.day"], **options))
    assert (x["date.month"].tolist(), x["date.day"].tolist()) == ([2, 0, 1], [31, -1, 1])


@pytest.mark.parametrize(
    "spelling",
    [
        *["%d.%m.%Y", "%d %b %Y", "%d-%b-%Y %H:%M", "%B %d, %Y", "%m/%d/%Y %I:%M:%S %p"],
        *["%d/%m/%Y %H:%M:%S.%f", "%Y/%m/%d", "%Y%m%d", "%Y%m%dT%H%M%SZ", "%Y-%m", "%b %Y"],
        *["%a, %d %b %Y %H:%M:%S +0530", "%Y-%m-%dT%H:%M:%S-08:00", "%d%b%Y", "%Y年%m月%d日"],
    ],
)
def test_spellings_that_read_one_way(spelling):
    texts = [moment.strftime(spelling) for moment in MOMENTS]
    oracle_format = spelling.replace("+0530", "%z").replace("-08:00", "%z")
    oracle = pd.to_datetime(texts, format=oracle_format)
    for date_format in ("", oracle_format):
        dates, _ = read_column(texts, date_format)
        assert (dates.local == oracle.tz_localize(None)).all()
        assert (dates.utc == (oracle.tz_convert(None) if oracle.tz else oracle)).all()


def test_what_is_no_date():
    texts = ["2023-02-29", "2024-13-01", "2024-01-01 24:00", "1 Jan 2024 13:00 PM", "31/12/24"]
    texts += ["20241301", "1700000000", "0 May 2024", "2024-01-01 12:00 EST", "2024", None]
    for text in texts:
        assert np.isnat(read_column([text])[0].local).all(), text


@pytest.mark.parametrize("container", TEXT_CONTAINERS)
def test_unclear_dates_need_a_format(tmp_path, container):
    for case, (dates, date_format) in enumerate(
        [
            (["01/02/2024", "03/04/2024"], "day first"),
            (["02.01.2024", "04.03.2024"], "%m.%d.%Y"),
            (["01/02/24", "03/04/24"], "%d/%m/%y"),
            ([1706745600000, 1712102400000], "unix_ms"),
            ([45323, 45385], "excel"),
        ]
    ):
        path = tmp_path / str(case)
        with pytest.raises(ValueError, match="date_format="):
            opened(container, dates, path, ["date.month"], on_error="skip")
        seq = opened(container, dates, path, ["date.month"], date_format=date_format)
        assert x_of(seq)["date.month"].tolist() == [2, 4]


@pytest.mark.parametrize("container", TEXT_CONTAINERS)
@pytest.mark.parametrize(("last", "month"), [("31/12/2024", 2), ("12/31/2024", 1)])
def test_like_keeps_the_order_that_the_last_row_showed(tmp_path, container, last, month):
    train = opened(container, ["01/02/2024"] * 300 + [last], tmp_path, ["date.month"])
    assert x_of(train)["date.month"].tolist() == [month] * 300 + [12]
    test = opened(container, ["01/02/2025"], tmp_path / "test", [], like=train)
    assert x_of(test)["date.month"].tolist() == [month]


def test_a_later_file_shows_the_order_and_none_may_disagree(tmp_path):
    for name, date in {"a": "2024-05-06", "b": "01/02/2024", "c": "13/02/2024"}.items():
        (tmp_path / f"{name}.csv").write_text(f"date,n\n{date},1\n")
    seq = ks.TableSequence(tmp_path, "date.month", shuffle=False, workers=0)
    assert x_of(seq).tolist() == [5, 2, 2]
    (tmp_path / "d.csv").write_text("date,n\n02/14/2024,1\n")
    with pytest.raises(ValueError, match=r"'02/14/2024'.*day first"):
        ks.TableSequence(tmp_path, "date.month", on_error="skip")


def test_parts_wherever_a_column_is_named(tmp_path):
    days = pd.date_range("2024-01-01", periods=120)
    path = tmp_path / "a.csv"
    path.write_text("Sales report\n\nDate;n\n" + "".join(f"{day:%d.%m.%Y};1\n" for day in days))
    x = {"text": "date", "row": ["date.day", "n"]}
    seq = ks.TableSequence(path, x, "date.weekday", batch_size=120, shuffle=False, workers=1)
    x, y = seq[0]
    assert x["text"][0] == "01.01.2024"
    assert (x["row"][:, 0].tolist(), y.tolist()) == (days.day.tolist(), days.day_of_week.tolist())
    sides = seq.split(0.25, groups="date.month")
    months = [{text[3:5] for text in side[0][0]["text"]} for side in sides]
    assert (len(months[0]), len(months[1]), months[0] & months[1]) == (3, 1, set())


def test_real_columns_and_fields_come_first(tmp_path):
    frame = pd.DataFrame({"a": ["2024-05-06"], "a.month": [77], "b": [{"month": 88}]})
    x = x_of(ks.TableSequence(frame, ["a.month", "a.day", "b.month"], workers=0))
    assert {name: own.item() for name, own in x.items()} == {
        "a.month": 77,
        "a.day": 6,
        "b.month": 88,
    }
    (path := tmp_path / "a.csv").write_text("2024-05-06,1\n2024-07-06,2\n")
    assert x_of(ks.TableSequence(path, "0.month", 1, shuffle=False, workers=0)).tolist() == [5, 7]


def test_a_bad_date_is_a_bad_row(tmp_path):
    dates = ["2024-01-31", "soon", "2024-03-01"]
    with pytest.raises(ValueError, match=r"line 3.*'soon'.*date_format="):
        opened("csv", dates, tmp_path, ["date.month"])
    for wrong in ("%Q", "dd/mm/yyyy", "%d %d", 5):
        with pytest.raises(ValueError, match="date_format"):
            opened("csv", dates, tmp_path, ["date.month"], date_format=wrong)


def test_a_table_that_lists_files(tmp_path):
    Image.new("RGB", (2, 2)).save(tmp_path / "a.png")
    (train := tmp_path / "train.csv").write_text("file,date\na.png,31/12/2024\n")
    (test := tmp_path / "test.csv").write_text("file,date\na.png,01/02/2024\n")
    options = {"input_columns": ["date.month"], "image_size": 2, "workers": 0, "verbose": False}
    seq = ks.ImageListSequence.from_table(train, "file", **options)
    assert x_of(seq.like(test))["date.month"].tolist() == [2]
    served = seq.preprocessor()({"file": tmp_path / "a.png", "date": "01/02/2024"})
    assert served["date.month"].item() == 2
    seq = ks.ImageListSequence.from_table(test, "file", date_format="month first", **options)
    assert x_of(seq)["date.month"].tolist() == [1]


def test_one_value_of_any_type():
    assert str(read_date(45657.54166666666, "excel").local[0]) == "2024-12-31T13:00:00.000000"
    day = datetime.date(2024, 2, 1)
    for value in (
        day,
        pd.Timestamp(day, tz="Asia/Tokyo"),
        np.datetime64(day),
        "1/2/2024",
        20240201,
    ):
        assert read_date(value, "day first").local[0] == np.datetime64(day)


@pytest.mark.parametrize("mark", "./-")
def test_the_times_of_windows_follow_the_same_rule(mark):
    # These are in order if the day is first, and run backwards if the month is.
    times = [mark.join(parts) for parts in [("03", "01", "2024"), ("02", "02", "2024")]]
    frame = pd.DataFrame({"when": times, "n": [1.0, 2.0]})

    def window(**options):
        seq = ks.WindowSequence(frame, None, 2, times="when", workers=0, **options)
        return seq[0][0].ravel().tolist()

    with pytest.raises(ValueError, match=r"`times`.*day or the month.*date_format"):
        window()
    assert window(date_format="day first") == [1, 2]
    with pytest.raises(ValueError, match=r"must rise.*2024-02-02.*after 2024-03-01"):
        window(date_format="month first")
