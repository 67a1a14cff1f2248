"""Which files the strings of a request may name."""

import pickle
from pathlib import Path

import fsspec
import pandas as pd
import pytest
from PIL import Image

import keras_stream as ks


@pytest.fixture(params=["list", "table"])
def seq(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("open/a.png", "opened/a.png"):
        Path(name).parent.mkdir()
        Image.new("RGB", (4, 4)).save(name)
    options = {"image_size": 4, "workers": 0}
    if request.param == "list":
        table = pd.DataFrame({"file": ["open/a.png"], "label": [0]})
        return ks.ImageListSequence.from_table(table, "file", "label", **options)
    table = pd.DataFrame({"file": [Path("open/a.png").read_bytes()]})
    return ks.TableSequence(table, "file", **options)


def test_a_string_in_a_row_and_a_url_are_not_opened(seq):
    preprocessor = seq.preprocessor()
    for request in ("open/a.png", Path("open/a.png"), {"file": Path("open/a.png")}):
        assert preprocessor(request).shape == (1, 4, 4, 3)
    for request in ({"file": "open/a.png"}, {"file": {"path": "open/a.png"}}):
        with pytest.raises(ks.KerasStreamError, match="not opened as a file"):
            preprocessor(request)
    for url in ("memory://open/a.png", "zip://a.png::memory://a.zip"):
        with pytest.raises(ks.KerasStreamError, match="not fetched unasked"):
            preprocessor(url)


def test_strings_stay_in_the_directory(seq, tmp_path):
    seq.preprocessor().save("model.json")
    preprocessor = pickle.loads(pickle.dumps(ks.load_preprocessor("model.json", directory="open")))
    for name in ("a.png", str(tmp_path / "open/a.png")):
        assert preprocessor({"file": name}).shape == (1, 4, 4, 3)
    for name in ("../opened/a.png", str(tmp_path / "opened/a.png"), "memory://open/a.png"):
        for request in (name, {"file": name}):
            with pytest.raises(ks.KerasStreamError, match="lies outside"):
                preprocessor(request)


def test_the_directory_may_be_a_url(seq):
    fsspec.filesystem("memory").pipe("/served/a.png", Path("open/a.png").read_bytes())
    preprocessor = seq.preprocessor(directory="memory://served")
    for name in ("a.png", "memory://served/a.png"):
        assert preprocessor({"file": name}).shape == (1, 4, 4, 3)
    for name in ("../a.png", "%2e%2e/a.png", "memory://served2/a.png"):
        with pytest.raises(ks.KerasStreamError, match="lies outside"):
            preprocessor({"file": name})
