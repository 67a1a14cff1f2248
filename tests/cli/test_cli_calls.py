"""The line of Python that a command prints gives the samples that the command has read."""

import re
import subprocess

import numpy as np
import pytest
import soundfile
import tifffile

import keras_stream as ks
from keras_stream.loader.parent.loader import Loader
from keras_stream.loader.parent.options import Options
from keras_stream.sources.detect.found import Found
from tests.cli import test_cli_rows
from tests.support import shapes
from tests.support.clips import write_video
from tests.support.helpers import image_folder, photo, save_image
from tests.support.records import tf_write
from tests.support.tables import archived, encoded, write

# A name that breaks whatever is pasted into Python or a shell without quoting.
ODD = 'it\'s "$x" `é`'


def images(folder):
    for number, size in enumerate([(9, 12), (12, 9), (9, 9)]):
        save_image(folder / "ab"[number % 2] / f"{number}.png", photo(*size, seed=number))
    return [folder]


def bands(folder):
    for number in range(2):
        pixels = np.full((4, 4, 6), number, np.uint16)
        path = folder / f"{number}.tif"
        tifffile.imwrite(path, pixels, photometric="minisblack", planarconfig="contig")
    return [folder]


def pairs(folder):
    for number in range(3):
        save_image(folder / f"images/{number}.png", photo(8, 8, number))
        save_image(folder / f"masks/{number}_mask.png", np.full((8, 8), number, np.uint8))
    save_image(folder / "images/alone.png", photo(8, 8))
    return [folder]


def clips():
    for number, rate in enumerate([8000, 8000, 16000]):
        yield f"{number}.wav", np.sin(np.arange(rate // 10) / (number + 9)) / 2, rate


def audio(folder):
    (folder / "yes").mkdir()
    for name, samples, rate in clips():
        soundfile.write(folder / "yes" / name, samples, rate)
    return [folder]


def audio_column(folder):
    contents = [path.read_bytes() for path in sorted(audio(folder)[0].rglob("*.wav"))]
    return [write(folder / "t.parquet", {"clip": contents, "label": ["a", "b", "a"]})]


def video(folder):
    (folder / "a").mkdir()
    write_video(folder / "a/0.mp4", count=4)
    return [folder]


def texts(folder):
    for number in range(4):
        (folder / "ab"[number % 2]).mkdir(exist_ok=True)
        (folder / "ab"[number % 2] / f"{number}.txt").write_text(f"Text {number}.")
    return [folder]


def array_files(folder):
    (folder / "a").mkdir()
    for number in range(3):
        np.savez(folder / f"a/{number}.npz", u=np.arange(number + 1), v=np.float32(number))
    return [folder]


def table_of(files):
    def make(folder):
        paths = sorted(path for path in files(folder)[0].rglob("*") if path.is_file())
        stems = [str(path.relative_to(folder).with_suffix("")) for path in paths]
        table = write(folder / "t.csv", {ODD: stems, "kind": ["old", "new", "old"]})
        return [table, "--path-column", ODD, "--label-column", "kind"]

    return make


def table_with_nulls(folder):
    columns = {ODD: [1.5, None, 3], "b": [1, 2, None], "label": ["x", "y", "x"]}
    return [write(folder / "t.parquet", columns), "--default", f"{ODD}=0"]


def records(folder):
    samples = [
        {"image": encoded(photo(8 + number, 8)), ODD: np.float32([number, 2]).tobytes(), "label": 1}
        for number in range(3)
    ]
    samples[1]["weight"] = 0.5
    path = tf_write(folder / "a.tfrecord", samples)
    inputs = ["--x", "image", "--x", ODD, "--x", "weight"]
    return [path, *inputs, "--feature", f"{ODD}=float32:2", "--default", "weight=inf"]


def tokens(folder):
    np.arange(50, dtype=np.uint16).tofile(folder / "a.bin")
    return [folder / "a.bin", "--sequence-length", 8, "--dtype", "uint16"]


def windows(folder):
    path = write(folder / "a.csv", {"id": ["a"] * 6 + ["b"] * 6, ODD: np.arange(12.0)})
    return [path, "--sequence-length", 4, "--series", "id", "--y", ODD]


def prices(folder):
    """Working days, without a holiday."""
    days = np.arange("2024-01-01", "2024-03-01", dtype="datetime64[D]")
    days = days[np.is_busday(days, holidays=["2024-01-15", "2024-02-19"])]
    path = write(folder / "a.parquet", {"day": days, "price": np.arange(len(days)) / 2})
    return [path, "--sequence-length", 3, "--times", "day", "--max-gap", "4d"]


def of_kind(kind):
    return lambda folder: [test_cli_rows.make(kind, folder)]


def boxes(writer):
    return lambda folder: [writer(folder / "set", list(shapes.scenes(seed=1)))]


KINDS = {
    **{make.__name__: make for make in (images, bands, pairs, audio, video, texts, array_files)},
    **{make.__name__: make for make in (audio_column, table_with_nulls, records, tokens, windows)},
    "prices": prices,
    "one image": lambda folder: [images(folder)[0] / "a/0.png"],
    "pattern": lambda folder: [images(folder)[0] / "*/*.png"],
    "table of images": table_of(images),
    "table of audio": table_of(audio),
    **{
        kind: of_kind(kind) for kind in ("parquet", "csv", "tar", "zip", "npy", "npz", "h5", "zarr")
    },
    **{f"{own.__name__} boxes": boxes(own) for own in (shapes.coco, shapes.yolo, shapes.records)},
}


@pytest.fixture
def used(monkeypatch):
    """Collects the sources that commands read."""
    sources, open_found = [], Found.open

    def noting(found, image_size=None):
        opened = open_found(found, image_size)
        sources.append(opened.source)
        return opened

    monkeypatch.setattr(Found, "open", noting)
    return sources


def run_as_printed(text):
    """Execute the import and the call that end the output of `inspect`."""
    *_, hint, call = text.splitlines()
    names = {}
    exec(re.search("`(import .*)`", hint)[1] + "\n" + call, names)
    return names["seq"]


@pytest.mark.filterwarnings("ignore::keras_stream.KerasStreamWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_the_printed_line_gives_the_samples_that_inspect_read(cli, used, tmp_path, kind):
    (folder := tmp_path / ODD).mkdir()
    text = cli("inspect", *KINDS[kind](folder))
    (source,) = used
    loader = Loader(source, Options(64, shuffle=False, workers=0, on_error="skip"))
    expected = tuple(part for part in next(iter(loader)).values if part is not None)
    seq = run_as_printed(text).with_options(batch_size=64, workers=0).ordered()
    assert seq.num_samples == len(source)
    np.testing.assert_equal(tuple(seq[0]), expected)
    assert seq.class_names == source.class_names


def test_bench_prints_the_call_that_it_timed(cli, used, tmp_path):
    report = cli("bench", *images(tmp_path), "--size", "4x6", "--seconds", 0.01, "--json")
    seq = eval(report["python"], {"ks": ks}).with_options(workers=0, cache=False).ordered()
    loader = Loader(used[0], Options(shuffle=False, workers=0))
    assert seq[0][0].shape == (3, 4, 6, 3)
    assert np.array_equal(seq[0][0], next(iter(loader)).values[0])


def test_data_that_no_short_line_loads_gets_none(cli, tmp_path):
    archive = archived(image_folder(tmp_path / "photos", {"a": 2}), "zip")
    (tmp_path / "arrays").mkdir()
    for arguments in ([f"{archive}/photos/a/*.png"], table_of(array_files)(tmp_path / "arrays")):
        assert cli("inspect", *arguments, "--json")["python"] is None
        packed = cli(
            "pack", arguments[0], tmp_path / "out", *arguments[1:], "--overwrite", "--json"
        )
        assert eval(packed["python"], {"ks": ks}).num_samples == packed["samples"] > 1


def words_of(text):
    """The arguments that a real shell makes of a text."""
    line = f"printf '%s\\0' {text}"
    return subprocess.run(["sh", "-c", line], capture_output=True).stdout.decode().split("\0")[:-1]


@pytest.mark.parametrize("name", [ODD.replace("`", ""), "-a b"])
def test_a_suggested_flag_can_be_pasted_into_a_shell(cli, tmp_path, name):
    def suggested(text, flag):
        return words_of(re.search(f"({flag}[ =][^`\n]*)", text)[1])

    save_image(tmp_path / "a.png", photo())
    table = write(tmp_path / "t.csv", {name: ["a.png"], "n": [1]})
    flags = suggested(cli("inspect", table), "--path-column")
    assert cli("inspect", table, *flags, "--json")["kind"] == "images"

    shard = tf_write(tmp_path / "a.tfrecord", [{name: np.float32([0.1, 2]).tobytes()}])
    flags = suggested(cli("inspect", shard), "--feature")
    flags[-1] = flags[-1].replace("DTYPE:SHAPE", "float32:2")
    assert cli("inspect", shard, *flags, "--json")["features"][name]["dtype"] == "float32"

    shard = tf_write(tmp_path / "b.tfrecord", [{name: 7, "n": 1}, {"n": 2}])
    table = write(tmp_path / "t.parquet", {name: [7, None], "n": [1, 2]})
    for path in (shard, table):
        flags = suggested(cli("pack", path, tmp_path / "out", status=1), "--default")
        flags[-1] = flags[-1].replace("VALUE", "-1")
        assert cli("check", path, *flags, "--json")["ok"]


def test_a_suggested_gap_lets_windows_cross_holidays(cli, tmp_path):
    *arguments, _, _ = prices(tmp_path)
    flags = re.search("`(--max-gap [^`]*)`", cli("inspect", *arguments, status=1))[1].split()
    assert cli("inspect", *arguments, *flags, "--json")["samples"] == 42 - 2


def test_windows_take_a_target_of_text(cli, tmp_path):
    table = write(tmp_path / "t.csv", {"v": range(6), "k": list("ababab")})
    line = cli("inspect", table, "--sequence-length", 3, "--y", "k", "--json")["python"]
    assert eval(line, {"ks": ks}).class_names == ["a", "b"]


@pytest.mark.parametrize("kind", ["tfrecord", "parquet"])
@pytest.mark.parametrize("mode", ["categorical", "binary", "tags"])
@pytest.mark.parametrize("name", ["label", "kind"])
def test_packed_labels_are_those_of_the_source(cli, tmp_path, kind, mode, name):
    labels = [["b"], ["a", "b"], ["a"]] if mode == "tags" else ["b", "a", "b"]
    if kind == "parquet":
        path = write(tmp_path / "t.parquet", {"a": [0.5, 1.5, 2.5], name: labels})
    else:
        rows = [{"a": at + 0.5, name: np.array(own, object)} for at, own in enumerate(labels)]
        (path,) = ks.write_tfrecords(rows, tmp_path / "source")
    flags = ["--y", name, "--label-mode", mode, "--json"]
    reports = (
        cli("inspect", path, *flags),
        cli("pack", path, tmp_path / "o", "--no-shuffle", *flags),
    )
    source, packed = (eval(report["python"], {"ks": ks}) for report in reports)
    assert packed.class_names == source.class_names == ["a", "b"]
    expected, found = (seq.with_options(workers=0).ordered()[0][1] for seq in (source, packed))
    np.testing.assert_array_equal(found, expected, strict=True)
