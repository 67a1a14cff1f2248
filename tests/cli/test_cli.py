import argparse
import glob
import io
import re
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from PIL import Image

import keras_stream as ks
from keras_stream.cli.bench import recommend
from keras_stream.cli.demo import draw_shapes
from keras_stream.cli.main import main
from keras_stream.cli.output import explain
from keras_stream.errors import DataError, Fix
from tests.support.helpers import image_folder, photo, run_script, save_image, stacked
from tests.support.records import tf_write


def test_the_demo_learns_its_own_images():
    line = [sys.executable, "-m", "keras_stream", "demo", "--epochs", "2"]
    result = subprocess.run(line, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"accuracy: ([\d.]+)%", result.stdout)[1]) > 80
    assert re.search(r"[\d,]+ images/s", result.stdout)


@pytest.mark.backends
def test_the_demo_on_a_folder(tmp_path, capsys):
    draw_shapes(tmp_path, per_class=10)
    assert main(["demo", str(tmp_path), "--epochs", "1", "--size", "16"]) == 0
    assert "Found 30 files belonging to 3 classes" in capsys.readouterr().out


def test_a_failure_is_a_plain_message(tmp_path, capsys):
    assert main(["demo", str(tmp_path / "missing")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("keras-stream: ") and "does not exist" in line


@pytest.fixture
def photos(tmp_path):
    return image_folder(tmp_path / "photos", {"cat": 3, "dog": 2})


def png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


@pytest.fixture
def foreign(tmp_path):
    samples = [
        {
            "image": png(photo(seed=n)),
            "depth": np.full((2, 3), n + 0.1, np.float32).tobytes(),
            "name": b"n%d" % n,
            "tags": list(range(n)),
            "label": n % 2,
        }
        for n in range(4)
    ]
    return tf_write(tmp_path / "foreign.gz", samples, "GZIP")


def loaded(text):
    """Run the line of Python that ends the output."""
    line = text.splitlines()[-1].removeprefix("seq = ")
    return eval(line[:-1] + ", workers=0)", {"ks": ks, "glob": glob}).ordered()


def test_inspect_a_folder(cli, photos):
    report = cli("inspect", photos, "--json")
    assert report["classes"] == {"cat": 3, "dog": 2}
    assert (report["formats"], report["sizes"]) == ({"PNG": 5}, {"12x12": 5})
    assert report["bytes"] == sum(path.stat().st_size for path in photos.rglob("*.png"))
    x, y = loaded(cli("inspect", photos))[0]
    assert (x.shape, y.tolist()) == ((5, 12, 12, 3), [0, 0, 0, 1, 1])
    assert len(loaded(cli("inspect", photos / "cat"))[0]) == 1


def test_mixed_audio_is_inspected_checked_and_packed(cli, tmp_path):
    (folder := tmp_path / "audio" / "yes").mkdir(parents=True)
    for n, rate in enumerate([8000, 8000, 16000]):
        soundfile.write(folder / f"{n}.wav", np.sin(np.arange(rate) / (n + 9)) / 2, rate)
    assert loaded(cli("inspect", folder.parent))[0][0].shape == (3, 8000, 1)
    (odd,) = cli("check", folder.parent, "--json", status=1)["odd"]
    assert (odd["found"], odd["usual"]) == ("16000 Hz, mono", "8000 Hz, mono")
    assert "Pass `--sampling-rate`" in cli("pack", folder.parent, tmp_path / "out", status=1)
    packed = cli("pack", folder.parent, tmp_path / "out", "--sampling-rate", 8000)
    assert loaded(packed)[0][0].shape == (3, 8000, 1)


def test_array_files(cli, tmp_path):
    (folder := tmp_path / "arrays" / "a").mkdir(parents=True)
    for n in range(3):
        np.save(folder / f"{n}.npy", np.full((2, 2), n, np.int16))
    assert cli("inspect", folder.parent, "--json")["arrays"] == {"int16 (2, 2)": 3}
    assert loaded(cli("inspect", folder.parent))[0][0][:, 0, 0].tolist() == [0, 1, 2]
    np.save(folder / "3.npy", np.zeros((2, 2)))
    assert "float64" in cli("check", folder.parent, status=1)


def test_inspect_offers_dtypes_and_never_guesses(cli, foreign):
    report = cli("inspect", foreign, "--json")
    assert (report["samples"], report["compression"]) == (4, {"GZIP": 1})
    depth = report["features"]["depth"]
    assert (depth["dtype"], depth["candidates"]["float32"]) == (None, [6])
    assert report["features"]["label"]["kind"] == "int64_list"
    assert loaded(cli("inspect", foreign))[0][0].shape == (4, 40, 56, 3)
    assert loaded(cli("inspect", foreign, "--x", "depth"))[0][0].dtype == object
    x, _ = loaded(cli("inspect", foreign, "--x", "depth", "--feature", "depth=float32:2,3"))[0]
    assert x[2, 1, 2] == np.float32(2.1)


def test_check_finds_each_kind_of_problem_and_changes_nothing(cli, photos):
    assert cli("check", photos).strip() == "Checked 5 samples: no problems."
    (photos / "cat/bad.png").write_bytes(b"<html>")
    (photos / "dog/copy.png").write_bytes((photos / "cat/000.png").read_bytes())
    (photos / "cat/twin.png").write_bytes((photos / "cat/001.png").read_bytes())
    save_image(photos / "dog/deep.png", np.full((4, 4), 999, np.uint16))
    before = {path: path.stat().st_mtime_ns for path in photos.rglob("*")}
    report = cli("check", photos, "--json", "--workers", 2, status=1)
    assert [it["key"] for it in report["bad"]] == [str(photos / "cat/bad.png")]
    assert report["odd"] == [
        {"key": str(photos / "dog/deep.png"), "found": "uint16", "usual": "uint8"}
    ]
    assert [[it["label"] for it in group] for group in report["conflicts"]] == [["cat", "dog"]]
    assert (report["repeats"], [len(it) for it in report["copies"]]) == (1, [2])
    assert "Checked 9 samples: 3 problems." in cli("check", photos, status=1)
    assert before == {path: path.stat().st_mtime_ns for path in photos.rglob("*")}


def test_check_finds_a_leak_between_a_folder_and_shards(cli, photos, tmp_path):
    cli("pack", photos, tmp_path / "train", "--no-shuffle")
    save_image(tmp_path / "test/new.png", photo())
    (tmp_path / "test/old.png").write_bytes((photos / "dog/003.png").read_bytes())
    (leak,) = cli("check", tmp_path / "train", tmp_path / "test", "--json", status=1)["leaks"]
    assert leak["first"][0].endswith("#3")
    assert leak["second"] == [str(tmp_path / "test/old.png")]


def test_a_damaged_record(cli, photos, tmp_path):
    cli("pack", photos, tmp_path / "out")
    (shard,) = (tmp_path / "out").iterdir()
    shard.write_bytes(shard.read_bytes()[:-9])
    (bad,) = cli("check", shard, "--json", status=1)["bad"]
    assert bad["key"] == f"{shard}#4"
    assert "on_error='skip'" in cli("inspect", shard)
    assert "--skip-bad" in cli("pack", shard, tmp_path / "again", status=1)
    assert cli("pack", shard, tmp_path / "again", "--skip-bad", "--json")["samples"] == 4


def test_pack_a_folder(cli, photos, tmp_path):
    out = tmp_path / "out"
    seq = loaded(cli("pack", photos, out, "--size", "4x6", "--shards", 2, "--compression", "ZLIB"))
    x, y = seq[0]
    assert (x.shape, seq.class_names) == ((5, 4, 6, 3), ["cat", "dog"])
    assert sorted(zip(x[:, 0, 0, 0], y, strict=True)) == [(0, 0), (1, 0), (2, 0), (3, 1), (4, 1)]
    assert "--overwrite" in cli("pack", photos, out, status=1)
    assert "Choose another folder" in cli("pack", out, out, "--overwrite", status=1)
    assert loaded(cli("pack", photos, out, "--prefix", "more")).num_samples == 5
    assert loaded(cli("pack", out / "more*", tmp_path / "again")).class_names == ["cat", "dog"]


def test_a_table(cli, photos, tmp_path):
    table = photos / "labels.csv"
    table.write_text("file,kind\ncat/000.png,old\ndog/004.png,young\n")
    assert "--path-column" in cli("inspect", table)
    columns = ("--path-column", "file", "--label-column", "kind")
    for line in (("inspect", table), ("pack", table, tmp_path / "out", "--no-shuffle")):
        seq = loaded(cli(*line, *columns))
        assert (stacked(seq)[:, 0, 0, 0].tolist(), seq.class_names) == ([0, 4], ["old", "young"])


def test_pack_rewrites_foreign_shards_and_keeps_encoded_images(cli, foreign, tmp_path):
    out = tmp_path / "out"
    flags = ("--feature", "depth=float32:2,3", "--no-shuffle", "--shards", 2, "--workers", 2)
    paths = cli("pack", foreign, out, *flags, "--json")["paths"]
    with open(paths[0], "rb") as shard:
        assert png(photo(seed=1)) in shard.read()
    (x,) = ks.TFRecordSequence(out, shuffle=False, workers=0)[0]
    assert np.array_equal(x["image"][3], photo(seed=3))
    assert (x["depth"].shape, x["depth"][3, 0, 0]) == ((4, 2, 3), np.float32(3.1))
    assert (x["name"][2], x["tags"][3].tolist()) == ("n2", [0, 1, 2])
    assert loaded(cli("pack", foreign, tmp_path / "small", "--size", 8, "--x", "image"))[0][
        0
    ].shape == (4, 8, 8, 3)
    cli("pack", foreign, tmp_path / "bytes")
    assert cli("inspect", tmp_path / "bytes", "--json")["features"]["depth"]["bytes"] == [24, 24]


def test_a_default_fills_in_a_missing_feature(cli, tmp_path):
    shard = tf_write(tmp_path / "a.tfrecord", [{"age": 7, "label": 1}, {"label": 0}])
    assert cli("check", shard, "--json", status=1)["bad"][0]["key"] == f"{shard}#1"
    assert "--default age=VALUE" in cli("pack", shard, tmp_path / "out", status=1)
    assert "holds int values" in cli("inspect", shard, "--default", "age=old", status=1)
    for line in (("inspect", shard), ("pack", shard, tmp_path / "out", "--no-shuffle")):
        assert loaded(cli(*line, "--default", "age=-1"))[0][0].tolist() == [7, -1]


def test_preview(cli, photos, foreign, tmp_path):
    sheet = tmp_path / "sheet.png"
    assert cli("preview", photos, "-o", sheet, "--json")["labels"] == ["cat"] * 3 + ["dog"] * 2
    assert cli("preview", foreign, "-o", sheet, "--json")["labels"] == ["0", "1", "0", "1"]
    with Image.open(sheet) as image:
        assert image.format == "PNG"
    assert "must end in a format" in cli("preview", photos, "-o", tmp_path / "sheet", status=1)


def test_bench_tries_each_setting_and_leaves_no_cache(cli, photos, foreign):
    report = cli("bench", photos, "--seconds", 0.01, "--size", 8, "--workers", 1, "--json")
    assert list(report["seconds_per_sample"]) == ["read", "decode", "resize"]
    assert (len(report["trials"]), report["cache_bytes"]) == (4, 5 * 8 * 8 * 3)
    assert ks.caches.list_caches() == []
    assert "samples/s" in cli("bench", foreign, "--seconds", 0.01)


@pytest.mark.parametrize(
    ("rates", "best"), [((100, 110, 140), 0), ((100, 130, 180), 1), ((100, 50, 160), 2)]
)
def test_bench_changes_a_setting_only_for_a_clear_gain(rates, best):
    settings = [{}, {"workers": 0}, {"cache": True}]
    trials = [{"setting": s, "samples_per_second": r} for s, r in zip(settings, rates, strict=True)]
    assert recommend(trials) == settings[best]


def test_cache_lists_and_clears(cli, photos):
    with ks.ImageFolderSequence(photos, image_size=8, cache=True, workers=0) as seq:
        list(seq)
    assert str(photos) in cli("cache")
    assert cli("cache", "clear", "--matching", "no such data", "--json")["caches"] == []
    assert "Cleared 1 cache" in cli("cache", "clear")
    assert ks.caches.list_caches() == []


def test_names_cannot_steer_the_terminal(cli, tmp_path):
    folder = image_folder(tmp_path / "photos", {"a\x1b[2J\nb": 1})
    (folder / "a\x1b[2J\nb" / "bad.png").write_bytes(b"")
    for text in (cli("inspect", folder), cli("check", folder, status=1)):
        assert "a\\x1b[2J\\nb" in text
        assert "\x1b" not in text


@pytest.mark.parametrize(
    ("fix", "spelled"),
    [
        (Fix("on_error", '"skip"', "to go on"), "Pass `--skip-bad` to go on."),
        (Fix("default", "{'a b': ...}", name="a b"), "Pass `--default 'a b=VALUE'`."),
        (Fix("features", "{'a': ...}", name="a"), "Pass `--feature a=DTYPE:SHAPE`."),
        (Fix("features"), "Pass `--feature NAME=DTYPE:SHAPE`."),
        (Fix("label_mode", '"tags"'), 'Pass `--label-mode "tags"`.'),
        (Fix("workers", "0"), "Pass `--workers 0`."),
        (Fix("mono", "True"), "In Python, give the sequence `mono=True`."),
        (Fix("overwrite", "True"), "In Python, give the sequence `overwrite=True`."),
    ],
)
def test_a_fix_is_a_flag_where_the_command_has_it(fix, spelled):
    flags = argparse.Namespace(
        skip_bad=False, default=[], feature=[], label_mode=None, workers="auto"
    )
    assert explain(DataError("Bad.", fix), flags) == f"Bad. {spelled}"


def test_a_name_in_an_error_is_not_rewritten(cli, tmp_path):
    name = "pass `overwrite=True`"
    assert name in cli("inspect", tmp_path / name, status=1)


def test_bench_says_why_nothing_can_be_read(cli, tmp_path):
    (tmp_path / "a.png").write_bytes(b"<html>")
    assert "None of the samples tried can be read" in cli("bench", tmp_path, status=1)


@pytest.mark.parametrize("name", ["inspect", "check", "preview", "bench"])
def test_a_missing_path_is_named(cli, tmp_path, name):
    assert "missing" in cli(name, tmp_path / "missing", status=1)


def test_only_the_demo_loads_a_framework(photos, tmp_path):
    code = """
import sys
from keras_stream.cli.main import main
assert "numpy" not in sys.modules
photos, out = sys.argv[1:]
lines = [["inspect"], ["check"], ["pack", out], ["preview", "-o", out + ".png"]]
for line in [*lines, ["bench", "--seconds", ".01"]]:
    assert main([line[0], photos, *line[1:], "--workers", "0"]) == 0
main(["cache"])
print({"keras", "tensorflow", "jax", "torch"} & sys.modules.keys())
"""
    assert run_script(tmp_path, code, photos, tmp_path / "out").splitlines()[-1] == "set()"
