"""`--option` passes on the arguments that have no flag, and messages name it."""

import re
import shlex

import numpy as np
import pytest
import tifffile
from PIL import Image

from keras_stream.cli.flags import OPTIONS
from keras_stream.cli.main import main
from keras_stream.sources.arguments import argument_types
from keras_stream.sources.kinds import KINDS
from tests.cli.test_cli import loaded
from tests.support.helpers import image_folder, photo, save_image, stacked


def advised(text, number=0):
    """An `--option` that a message names, as a shell would split it."""
    return shlex.split(re.findall(r"`(--option [^`]+)`", text)[number])


def test_each_option_is_an_argument_of_a_sequence():
    assert set(OPTIONS) <= {name for kind in KINDS.values() for name in argument_types(kind.open)}


def test_following_the_advice_packs_float_images_with_the_others(cli, tmp_path):
    photos = image_folder(tmp_path / "photos", {"cat": 2, "dog": 1})
    tifffile.imwrite(photos / "cat/float.tif", np.full((12, 12), 0.25, np.float32))
    advice = advised(cli("pack", photos, tmp_path / "out", status=1))
    assert advice == ["--option", "dtype=float32"]
    for line in (["pack", photos, tmp_path / "out"], ["inspect", photos]):
        assert sorted(stacked(loaded(cli(*line, *advice)))[:, 0, 0, 0]) == [0, 0.25, 1, 2]


def test_following_the_advice_checks_animations(cli, tmp_path):
    frames = [Image.fromarray(photo(8, 8, seed)) for seed in range(2)]
    save_image(tmp_path / "a.png", photo(8, 8))
    save_image(tmp_path / "b.gif", frames[0], save_all=True, append_images=frames[1:])
    advice = advised(cli("check", tmp_path, status=1), -1)
    assert "no problems" in cli("check", tmp_path, *advice)


def test_following_the_advice_reads_dates(cli, tmp_path):
    rows = "".join(f"0{day}/02/2020,{day}\n" for day in range(1, 7))
    (table := tmp_path / "t.csv").write_text(f"day,sales\n{rows}")
    line = ["inspect", table, "--sequence-length", 2, "--times", "day", "--x", "sales"]
    text = cli(*line, *advised(cli(*line, status=1)))
    assert "date_format='day first'" in text


@pytest.mark.parametrize("command", ["inspect", "pack"])
def test_a_table_is_parsed_by_the_options(cli, tmp_path, command):
    (table := tmp_path / "t.csv").write_bytes("größe!label\n1,5!0\n2,5!1\n".encode("cp850"))
    options = ["--option", "encoding=cp850", "--option", "delimiter=!", "--option", "decimal=,"]
    text = cli(command, table, *[tmp_path / "out"] * (command == "pack"), *options)
    assert "größe" in text
    assert sorted(stacked(loaded(text)).ravel()) == [1.5, 2.5]


def test_a_table_of_files_is_parsed_by_the_options(cli, tmp_path):
    image_folder(tmp_path, {"a": 2})
    (table := tmp_path / "t.csv").write_text("file!kind\na/000.png!x\na/001.png!y\n")
    columns = ["--path-column", "file", "--label-column", "kind"]
    text = cli("inspect", table, *columns, "--option", "delimiter=!")
    assert loaded(text).class_names == ["x", "y"]


def test_packed_masks_hold_the_classes_of_their_colours(cli, tmp_path):
    mask = np.zeros((8, 8, 3), np.uint8)
    mask[:2] = 200, 10, 10
    save_image(tmp_path / "set/images/0.png", photo(8, 8))
    save_image(tmp_path / "set/masks/0.png", mask)
    colours = "colors=[(0, 0, 0), (200, 10, 10)]"
    text = cli("pack", tmp_path / "set", tmp_path / "out", "--option", colours)
    assert np.array_equal(stacked(loaded(text), 1).reshape(8, 8), mask.any(axis=2))


def test_a_warning_names_the_flag(tmp_path, capsys):
    rows = "".join(f"Größere Änderung für Köln,{number}\n" for number in range(20))
    (table := tmp_path / "t.csv").write_bytes(f"text,label\n{rows}".encode("cp1252"))
    line = ["inspect", str(table), "--workers", "0"]
    assert main(line) == 0
    assert advised(capsys.readouterr().err) == ["--option", "encoding=VALUE"]
    assert main([*line, "--option", "encoding=cp1252"]) == 0
    assert "warning" not in capsys.readouterr().err


def test_an_option_that_would_do_nothing_is_refused(cli, tmp_path):
    photos = image_folder(tmp_path, {"cat": 1, "dog": 1})
    text = cli("inspect", photos, "--option", "fps=2", status=1)
    assert "Leave out `--option fps`" in text and "ImageFolderSequence" in text


@pytest.mark.parametrize("option", ["shuffle=False", "encoding", "colors=lambda rgba: 0"])
def test_only_known_names_and_plain_values_are_taken(tmp_path, capsys, option):
    with pytest.raises(SystemExit, match="2"):
        main(["inspect", str(tmp_path), "--option", option])
    assert "expected" in capsys.readouterr().err
