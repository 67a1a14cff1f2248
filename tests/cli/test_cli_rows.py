"""The commands on tables, WebDataset shards, archives and files of arrays."""

import json

import h5py
import numpy as np
import pytest
import zarr

import keras_stream as ks
from keras_stream.cli.main import main
from tests.support.helpers import image_folder, photo, read
from tests.support.tables import archived, encoded, tar, whole, write

PIXELS = np.stack([photo(12, 12, seed) for seed in range(6)])
LABELS = np.arange(6) % 2


def make(kind, folder):
    images = list(map(encoded, PIXELS))
    if kind in ("parquet", "arrow"):
        return write(folder / f"t.{kind}", {"image": images, "label": LABELS})
    if kind in ("csv", "jsonl"):
        return write(folder / f"t.{kind}", {"a": range(6), "label": LABELS})
    if kind == "tar":
        pairs = ([(f"{n}.png", it), (f"{n}.cls", b"%d" % (n % 2))] for n, it in enumerate(images))
        return tar(folder / "t.tar", [member for pair in pairs for member in pair])
    if kind == "zip":
        return archived(image_folder(folder / "t", {"a": 3, "b": 3}), "zip") + "/t"
    path = folder / f"t.{kind}"
    if kind == "npy":
        np.save(path, PIXELS)
    elif kind == "npz":
        np.savez_compressed(path, x_train=PIXELS, y_train=LABELS, x_test=PIXELS[:2])
    elif kind == "h5":
        with h5py.File(path, "w") as file:
            file["train/images"], file["train/labels"] = PIXELS, LABELS
    else:
        zarr.save_group(path, images=PIXELS, labels=LABELS)
    return path


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0, workers=0):
        assert main(list(map(str, [*arguments, "--json", "--workers", workers]))) == status
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    "kind", ["parquet", "arrow", "csv", "jsonl", "tar", "zip", "npy", "npz", "h5", "zarr"]
)
def test_inspect_gives_a_line_that_loads(tmp_path, run, kind):
    path = make(kind, tmp_path)
    line = run("inspect", path)["python"]
    with eval(line, {"ks": ks, "h5py": h5py, "zarr": zarr}) as seq:
        x, *y = whole(seq.with_options(workers=0).ordered())
    assert len(x) == 6
    assert kind == "npy" or sorted(y[0]) == sorted(LABELS)
    assert main(["inspect", str(path)]) == 0


@pytest.mark.parametrize("kind", ["parquet", "csv", "tar", "zip", "npy", "npz", "h5", "zarr"])
def test_check_preview_bench_and_pack(tmp_path, run, kind):
    path, out = make(kind, tmp_path), tmp_path / "out"
    assert run("check", path, workers=2)["samples"] == 6
    assert len(run("preview", path, "-o", tmp_path / "p.png")["keys"]) == 6
    assert run("bench", path, "--seconds", 0.01)["samples"] == 6
    assert run("pack", path, out, "--no-shuffle")["samples"] == 6
    if kind not in ("csv", "zip"):
        assert any(np.array_equal(it, PIXELS) for it in whole(read(out))[0].values())
    assert len(run("check", path, out, status=1)["leaks"]) == 6
    assert len(ks.pack(path, tmp_path / "again", workers=0)) == 1


def test_check_names_nulls_and_fails_where_it_cannot_compare(tmp_path, run):
    table = write(tmp_path / "n.parquet", {"a": [1, None, 3], "label": ["x", "y", "x"]})
    assert [it["key"] for it in run("check", table, status=1)["bad"]] == [f"{table}#1"]
    assert run("check", table, "--default", "a=0")["ok"]
    assert run("check", make("npy", tmp_path), make("csv", tmp_path), status=1)["compared"] is False


def test_a_guessed_label_that_is_none_is_left_out(tmp_path, capsys, run):
    table = write(tmp_path / "t.csv", {"a": range(4), "label": ["1.5", "2.5", "3.5", "x"]})
    assert main(["inspect", str(table)]) == 0
    out, err = capsys.readouterr()
    assert "read without labels" in err and "y=" not in out.splitlines()[-1]
    assert main(["inspect", str(table), "--y", "label"]) == 1
    assert '`--label-mode "int"`' in capsys.readouterr().err
    line = run("inspect", table, "--label-mode", "int")["python"]
    assert eval(line, {"ks": ks}).class_names == ["1.5", "2.5", "3.5", "x"]


def test_pack_keeps_the_type_of_a_label(tmp_path, run):
    table = write(tmp_path / "t.parquet", {"a": [1, 2], "target": [0.1, 2.0**60]})
    run("pack", table, tmp_path / "out", "--no-shuffle")
    assert whole(read(tmp_path / "out", "target"))[0].tolist() == [0.1, 2.0**60]
