"""What the commands make of layouts, patterns and pairs of sets."""

import shutil

import numpy as np
import pytest
import soundfile
import tifffile
from PIL import Image

import keras_stream as ks
from keras_stream.cli.main import main
from tests.cli import test_cli
from tests.cli.test_cli import loaded
from tests.support.helpers import image_folder, photo, save_image, stacked

photos, foreign = test_cli.photos, test_cli.foreign


@pytest.fixture
def warnings_of(capsys):
    def run(*arguments):
        capsys.readouterr()
        main(list(map(str, [*arguments, "--workers", 0])))
        return capsys.readouterr().err

    return run


def one_rate(kind):
    return ["--sampling-rate", 8000, "--mono"] if kind == "mixed" else []


def fill(folder, kind):
    (folder / "a").mkdir(parents=True)
    for n in range(3):
        values, path = np.random.default_rng(n).uniform(-0.5, 0.5, 800), folder / "a" / str(n)
        if kind == "npy":
            np.save(path, values)
        elif kind == "npz":
            np.savez(path, b=values, a=values[::-1], label=n)
        elif kind == "jpg":
            save_image(path.with_suffix(".jpg"), photo(seed=n))
        else:
            mixed = kind == "mixed" and n == 2
            values = values.reshape(-1, 1 + mixed)
            soundfile.write(path.with_suffix(".wav"), values, 16000 if mixed else 8000)
    return folder


@pytest.mark.parametrize("kind", ["npy", "npz", "wav", "mixed", "jpg"])
def test_every_leak_between_a_folder_and_its_shards_is_found(cli, tmp_path, kind):
    folder, out = fill(tmp_path / "data", kind), tmp_path / "out"
    if kind == "npz":  # Its own "label" would clash with that of the class folder.
        folder /= "a"
    cli(
        "pack",
        folder,
        out,
        "--no-shuffle",
        *(["--size", "8x12"] if kind == "jpg" else one_rate(kind)),
    )
    files = sorted(map(str, folder.rglob("*.*")))
    for one, other, order in ((folder, out, 1), (out, folder, -1)):
        leaks = cli("check", one, other, "--json", status=1)["leaks"]
        pairs = sorted((it["first"] + it["second"])[::order] for it in leaks)
        assert [(file, key[-2:]) for file, key in pairs] == [(files[n], f"#{n}") for n in range(3)]


@pytest.mark.parametrize("kind", ["npz", "mixed", "jpg"])
def test_workers_pack_and_check_alike(cli, tmp_path, kind):
    folder, reports = fill(tmp_path / "data", kind) / "a", []
    for workers in (0, 2):
        flags = ("--workers", workers, "--json")
        packed = cli(
            "pack", folder, tmp_path / "out", "--shards", 2, "--overwrite", *flags, *one_rate(kind)
        )
        checked = cli("check", folder, tmp_path / "out", *flags, status=1)
        reports.append((packed, checked))
    assert reports[0] == reports[1]
    assert len(reports[0][1]["leaks"]) == 3


def test_a_clip_in_another_format_is_a_leak(cli, tmp_path):
    folder = fill(tmp_path / "wav", "wav")
    (tmp_path / "flac").mkdir()
    soundfile.write(tmp_path / "flac/x.flac", *soundfile.read(folder / "a/1.wav", dtype="int16"))
    (leak,) = cli("check", folder, tmp_path / "flac", "--json", status=1)["leaks"]
    assert leak["first"] == [str(folder / "a/1.wav")]


def test_sets_that_cannot_be_compared_are_not_called_clean(cli, warnings_of, photos, tmp_path):
    for size in (4, 6):
        cli("pack", photos, tmp_path / str(size), "--size", size)
    for pair in ((tmp_path / "4", tmp_path / "6"), (photos, fill(tmp_path / "wav", "wav"))):
        assert "cannot be compared" in warnings_of("check", *pair)
        assert "could not be looked for" in cli("check", *pair, status=1)
        assert cli("check", *pair, "--json", status=1)["compared"] is False


def test_nan_and_infinity_are_odd_even_in_the_majority(cli, tmp_path):
    (folder := tmp_path / "arrays").mkdir()
    for n, value in enumerate([np.nan, 1, np.inf]):
        np.save(folder / f"{n}.npy", np.float32([value, 2]))
    cli("pack", folder, tmp_path / "out", "--no-shuffle")
    for path, ends in ((folder, ["0.npy", "2.npy"]), (tmp_path / "out", ["#0", "#2"])):
        odd = cli("check", path, "--json", status=1)["odd"]
        assert [it["key"][-len(ends[0]) :] for it in odd] == ends


def test_splits_are_not_classes(cli, warnings_of, tmp_path):
    root = tmp_path / "root"
    image_folder(root / "train", {"cat": 3, "dog": 2})
    image_folder(root / "test", {"cat": 1})
    assert "are splits, not classes" in warnings_of("inspect", root)
    seq = loaded(cli("inspect", root))
    assert (seq.class_names, seq.num_samples) == (["cat", "dog"], 5)
    report = cli("check", root, "--json", status=1)
    leak = {"first": [str(root / "train/cat/000.png")], "second": [str(root / "test/cat/000.png")]}
    assert (report["samples"], report["leaks"], report["unchecked"]) == (6, [leak], [])
    assert "Pack each one" in cli("pack", root, tmp_path / "out", status=1)
    with pytest.raises(ValueError, match="are splits"):
        ks.pack(root, tmp_path / "out")
    vehicles = image_folder(tmp_path / "vehicles", {"bus": 1, "train": 1})
    assert loaded(cli("inspect", vehicles)).class_names == ["bus", "train"]


@pytest.mark.parametrize("layout", ["classes", "inside", "masks", "yolo", "table", "shards"])
def test_inspect_prints_the_line_that_loads_all_splits(cli, tmp_path, layout):
    root = tmp_path / "root"
    for split, numbers in (("train", (0, 1, 2)), ("val", (3, 4))):
        for n in numbers:
            pixels, name = np.full((16, 16, 3), n, np.uint8), "ab"[n % 2]
            if layout in ("classes", "inside"):
                folders = (split, name) if layout == "classes" else (name, split)
                save_image(root.joinpath(*folders, f"{n}.png"), pixels)
            elif layout in ("masks", "yolo"):
                save_image(root / f"images/{split}/{n}.png", pixels)
                (root / "labels" / split).mkdir(parents=True, exist_ok=True)
                if layout == "masks":
                    save_image(root / f"labels/{split}/{n}.png", pixels[..., 0])
                else:
                    (root / f"labels/{split}/{n}.txt").write_text("0 .5 .5 .5 .5")
        if layout == "table":
            root.mkdir(exist_ok=True)
            (root / f"{split}.csv").write_text("n,label\n" + "".join(f"{n},1\n" for n in numbers))
        if layout == "shards":
            for n in numbers:
                ks.write_tfrecords([{"n": n, "label": 1}], root, prefix=f"{split}{n}")
    report = cli("inspect", root, "--json")
    sets = eval(report["splits"], {"ks": ks})
    assert {name: own.num_samples for name, own in sets.items()} == {"train": 3, "validation": 2}
    assert eval(report["python"], {"ks": ks}).num_samples == 3
    assert f"sets = {report['splits']}" in cli("inspect", root)
    assert cli("check", root, "--json", "--workers", "0")["samples"] == 5
    assert "Pack each one" in cli("pack", root, tmp_path / "out", status=1)


@pytest.mark.parametrize("suffix", ["", "_mask"])
def test_images_and_masks_are_not_classes(cli, warnings_of, tmp_path, suffix):
    root, mask = tmp_path / "root", np.zeros((16, 16), np.uint8)
    mask[:, 8:] = 2
    for n in range(3):
        save_image(root / f"images/{n}.png", np.full((16, 16, 3), n, np.uint8))
        save_image(root / f"masks/{n}{suffix}.png", mask)
    assert "images and masks, not classes" in warnings_of("inspect", root)
    assert "no problems" in cli("check", root)
    packing = ("pack", root, tmp_path / "out", "--no-shuffle", "--overwrite")
    for line in (("inspect", root), packing, (*packing, "--size", 16)):
        x, y = loaded(cli(*line))[0]
        assert x[:, 0, 0, 0].tolist() == [0, 1, 2]
        assert np.array_equal(y[1, ..., 0], mask)
    assert len(cli("preview", root, "-o", tmp_path / "sheet.png", "--json")["keys"]) == 3
    with Image.open(tmp_path / "sheet.png") as sheet:
        assert sheet.getpixel((30, 90)) == (0, 0, 0) != sheet.getpixel((150, 90))
    save_image(root / "images/alone.png", photo())
    assert cli("check", root, "--json", status=1)["unchecked"] == [str(root / "images/alone.png")]
    text = cli("inspect", root)
    with pytest.warns(ks.KerasStreamWarning, match="No mask for 1 image"):
        assert loaded(text).num_samples == 3


def test_the_majority_decides_whether_subfolders_are_classes(cli, tmp_path):
    folder = image_folder(tmp_path / "loose", {"": 17, "thumbs": 1})
    assert cli("check", folder).strip() == "Checked 18 samples: no problems."
    assert cli("pack", folder, tmp_path / "out", "--json")["samples"] == 18
    assert cli("inspect", folder, "--json")["classes"] == {}


def test_check_names_the_files_that_it_left_out(cli, photos, tmp_path):
    left_out = [photos / name for name in ("loose.png", "cat/b.heic")]
    for path in (*left_out, photos / "cat/read.dat"):
        shutil.copy(photos / "cat/000.png", path)
    (photos / "dog/linked").symlink_to(image_folder(tmp_path / "more", {"": 1}))
    (photos / "notes.txt").write_text("not data")
    found = cli("check", photos, "--json", status=1)["unchecked"]
    assert found == list(map(str, left_out))


def test_a_table_with_a_missing_file(cli, photos, tmp_path):
    (table := photos / "t.csv").write_text("f\ncat/001.png\ngone.png\ndog/004.png\n")
    packing = ("pack", table, tmp_path / "out", "--path-column", "f", "--no-shuffle")
    assert "Pass `--directory` to look elsewhere, or pass `--skip-bad`" in cli(*packing, status=1)
    assert stacked(loaded(cli(*packing, "--skip-bad")))[:, 0, 0, 0].tolist() == [1, 4]
    text = cli("inspect", table, "--path-column", "f")
    with pytest.warns(ks.KerasStreamWarning):
        assert stacked(loaded(text))[:, 0, 0, 0].tolist() == [1, 4]
    (bad,) = cli("check", table, "--path-column", "f", "--json", status=1)["bad"]
    assert bad["key"] == str(photos / "gone.png")


def test_pack_beside_a_prefix_that_starts_alike(cli, photos, tmp_path):
    cli("pack", fill(tmp_path / "wav", "wav"), tmp_path / "out", "--prefix", "data-1")
    assert loaded(cli("pack", photos, tmp_path / "out")).num_samples == 5


def test_a_pattern_or_one_file(cli, tmp_path):
    folder = image_folder(tmp_path / "photos", {"": 3}, suffix=".JPEG")
    assert loaded(cli("inspect", folder / "*.JPEG")).num_samples == 3
    assert loaded(cli("inspect", folder / "001.JPEG")).num_samples == 1
    for kind in ("wav", "npy"):
        assert loaded(cli("inspect", fill(tmp_path / kind, kind) / f"*/*.{kind}")).num_samples == 3
    (folder / "notes.h5").touch()
    assert "Narrow the pattern" in cli("check", folder / "*", status=1)
    assert "cannot be opened" in cli("inspect", folder / "notes.h5", status=1)
    assert "ks.ArraySequence('" in cli("inspect", tmp_path / "npy/a/0.npy")


def test_the_printed_line_reads_a_mixed_folder_to_its_end(cli, photos, tmp_path):
    tifffile.imwrite(photos / "cat/float.tif", np.zeros((12, 12), np.float32))
    arrays = fill(tmp_path / "arrays", "npy")
    np.save(arrays / "a/3.npy", np.zeros((2, 2)))
    for folder, good in ((photos, 5), (arrays, 3)):
        text = cli("inspect", folder)
        assert "do not load with the rest" in text
        with pytest.warns(ks.KerasStreamWarning):
            assert len(stacked(loaded(text))) == good


def test_many_bands_load_after_packing(cli, tmp_path):
    (folder := tmp_path / "tiles").mkdir()
    pixels = np.arange(4 * 4 * 6, dtype=np.uint16).reshape(4, 4, 6)
    tifffile.imwrite(folder / "a.tif", pixels, photometric="minisblack", planarconfig="contig")
    assert np.array_equal(loaded(cli("pack", folder, tmp_path / "out"))[0][0][0], pixels)


def test_no_flag_is_ignored(cli, photos, foreign, tmp_path):
    assert "'nope' is none" in cli("inspect", foreign, "--mask", "nope", status=1)
    for path in (photos, foreign):
        assert "Leave out --label-column" in cli("check", path, "--label-column", "a", status=1)
    assert "Leave out --x" in cli("inspect", photos, "--x", "image", status=1)
    assert cli("check", foreign, photos, "--x", "image", "--json")["compared"]
    audio = fill(tmp_path / "wav", "wav")
    for name in ("preview", "bench"):
        assert "--size resizes encoded images" in cli(name, audio, "--size", 20, status=1)


def test_a_table_of_target_images_is_packed_as_it_is_read(cli, photos, tmp_path):
    (table := photos / "t.csv").write_text("noisy,clean\ncat/001.png,dog/004.png\n")
    columns = ("--path-column", "noisy", "--label-column", "clean")
    for line in (("inspect", table), ("pack", table, tmp_path / "out")):
        x, y = loaded(cli(*line, *columns))[0]
        assert (x[0, 0, 0, 0], y[0, 0, 0, 0]) == (1, 4)
