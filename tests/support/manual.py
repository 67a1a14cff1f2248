"""The pages of the manual, and what their examples need."""

import atexit
import contextlib
import functools
import json
import re
import shutil
import sys
import tempfile
import textwrap
from pathlib import Path

import keras
import numpy as np
import soundfile

import keras_stream as ks
from tests.support.clips import write_video
from tests.support.helpers import ROOT, photo, save_image
from tests.support.models import pooling_model
from tests.support.scans import save_scan
from tests.support.tables import archived, encoded, tar

# KerasHub does not import on every Keras, so `.ci/run` puts it here, with a Keras that suits it.
KERAS_HUB = Path(sys.prefix, "keras_hub_and_its_keras")
PATHS = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
PAGES = {path.name: path.read_text("utf-8") for path in PATHS}


def blocks(text):
    return [textwrap.dedent(code) for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL)]


def sections(text, marks="#+"):
    """The text under each heading."""
    parts = re.split(rf"^{marks} (.*)\n", text, flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def make_workspace(folder):
    """The files and names that the examples take for granted. `folder` is the current one."""
    shutil.copytree(_template(), folder, dirs_exist_ok=True)
    model = pooling_model((32, 32, 3), "uint8", 2, keras.losses.SparseCategoricalCrossentropy(True))
    seq = ks.ImageFolderSequence("photos", image_size=32, batch_size=4, workers=0)
    return {"keras": keras, "ks": ks, "np": np, "model": model, "seq": seq, "__name__": "__main__"}


@functools.cache
def _template():
    folder = Path(tempfile.mkdtemp(prefix="workspace-"))
    atexit.register(shutil.rmtree, folder)
    with contextlib.chdir(folder):
        _write_files(folder)
    return folder


def _write_files(folder):
    (folder / "scans").mkdir()
    for number in range(5):
        for animal, pitch in (("cat", "low"), ("dog", "high")):
            save_image(folder / f"photos/{animal}/{number}.jpg", photo(seed=number))
            (folder / "sounds" / pitch).mkdir(parents=True, exist_ok=True)
            soundfile.write(f"sounds/{pitch}/{number}.wav", np.zeros(3000 + number), 8000)
            for split in ("train", "val") if number < 2 else ("train",):
                save_image(folder / f"data/{split}/{animal}/{number}.jpg", photo(seed=number))
        save_image(folder / f"data/test/{number}.jpg", photo(seed=number))
        save_image(folder / f"pairs/images/{number}.jpg", photo())
        save_image(folder / f"pairs/masks/{number}.png", photo()[..., 0] // 128)
        voxels = np.arange(20 * 18 * 16, dtype=np.int16).reshape(20, 18, 16)
        for split in ("Tr", "Ts"):
            save_scan(folder / f"task/images{split}/case_{number}_0000.nii.gz", voxels)
        save_scan(folder / f"task/labelsTr/case_{number}.nii.gz", np.uint8(voxels > 4000))
        np.savez(f"scans/{number}.npz", rad=np.zeros((3, 4)))
    for name in ("up", "down"):
        (folder / "clips" / name).mkdir(parents=True)
        write_video(folder / f"clips/{name}/0.mp4")
        (folder / "reviews" / name).mkdir(parents=True)
        for number in range(3):
            (folder / f"reviews/{name}/{number}.txt").write_text(f"Thumbs {name}. " * 40)
    images = [{"id": 1, "file_name": "cat/0.jpg"}]
    boxes = [{"id": 1, "image_id": 1, "category_id": 5, "bbox": [2, 3, 20, 12]}]
    coco = {"images": images, "annotations": boxes, "categories": [{"id": 5, "name": "cat"}]}
    (folder / "boxes.json").write_text(json.dumps(coco))
    months = np.datetime64("2020-01") + np.arange(60)
    rows = [f"{shop},{month}-01,{at},1" for shop in "ab" for at, month in enumerate(months)]
    (folder / "sales.csv").write_text("\n".join(["shop,month,sold,price", *rows]))
    (folder / "labels.csv").write_text("file,animal,weight,age\ncat/0,cat,4.5,2\ndog/1,dog,9,3\n")
    (folder / "houses").mkdir()
    (folder / "houses/train.csv").write_text("town,rooms,price\nAsh,3,2.5\nElm,4,3.5\n")
    (folder / "houses/test.csv").write_text("town,rooms\nElm,2\n")
    archived(folder / "photos", "zip")
    (folder / "tars").mkdir()
    for number in range(2):
        tar(
            f"tars/train-{number}.tar", {"a.jpg": encoded(photo(), "JPEG"), "a.cls": b"%d" % number}
        )
    ks.write_tfrecords([{"image": photo(32, 32), "label": 1}] * 4, "shards")
