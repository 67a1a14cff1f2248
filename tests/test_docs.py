"""Runs the Python in the README, the manual and the docstrings."""

import inspect
import re
import textwrap

import keras
import numpy as np
import pytest
import soundfile

import keras_stream as ks
from tests.helpers import ROOT, photo, save_image
from tests.models import pooling_model

PAGES = {
    path.name: path.read_text() for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
}


def public_objects():
    for name in ks.__all__:
        value = getattr(ks, name)
        yield value
        if inspect.ismodule(value):
            yield from (getattr(value, inner) for inner in value.__all__)


def docstrings():
    found = {}
    for value in public_objects():
        found[value.__name__] = value.__doc__
        owners = [
            base
            for base in getattr(value, "__mro__", ())
            if base.__module__.startswith("keras_stream")
        ]
        for owner in owners:
            for name in vars(owner):
                text = getattr(owner, name).__doc__ if name[0] != "_" else None
                if text and "```python" in text:
                    found[f"{owner.__name__}.{name}"] = text
    return found


def blocks(text):
    return [textwrap.dedent(code) for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL)]


TEXTS = {
    name: text for name, text in sorted({**PAGES, **docstrings()}.items()) if blocks(text or "")
}


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The files and names that the examples take for granted."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scans").mkdir()
    for number in range(5):
        for animal, pitch in (("cat", "low"), ("dog", "high")):
            save_image(tmp_path / f"photos/{animal}/{number}.jpg", photo(seed=number))
            (tmp_path / "sounds" / pitch).mkdir(parents=True, exist_ok=True)
            soundfile.write(f"sounds/{pitch}/{number}.wav", np.zeros(3000 + number), 8000)
        save_image(tmp_path / f"pairs/images/{number}.jpg", photo())
        save_image(tmp_path / f"pairs/masks/{number}.png", photo()[..., 0] // 128)
        np.savez(f"scans/{number}.npz", rad=np.zeros((3, 4)))
    (tmp_path / "labels.csv").write_text("file,animal\ncat/0,cat\ndog/1,dog\n")
    ks.write_tfrecords([{"image": photo(32, 32), "label": 1}] * 4, "shards")
    model = pooling_model((32, 32, 3), "uint8", 2, keras.losses.SparseCategoricalCrossentropy(True))
    seq = ks.ImageFolderSequence("photos", image_size=32, batch_size=4, workers=0)
    return {"keras": keras, "ks": ks, "np": np, "model": model, "seq": seq, "__name__": "__main__"}


@pytest.mark.filterwarnings("ignore:Training waited for data")
@pytest.mark.parametrize("name", TEXTS)
def test_examples_run(name, workspace):
    for code in blocks(TEXTS[name]):
        exec(code, workspace)
    for value in workspace.values():
        if isinstance(value, ks.StreamSequence):
            with value:
                assert len(value[0]) in (1, 2, 3)


def test_each_public_name_has_an_example_and_is_in_the_manual():
    for value in public_objects():
        name = value.__name__.rpartition(".")[2]
        assert blocks(value.__doc__), name
        assert name in PAGES["sequences.md"] or name == "CacheInfo", name


def test_links_lead_somewhere():
    for name, text in PAGES.items():
        for target in re.findall(r"\]\(([^)#]+)", text):
            assert (ROOT / ("" if name == "README.md" else "docs") / target).exists(), target
