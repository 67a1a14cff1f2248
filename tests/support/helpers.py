"""Sources, files and processes for tests. Workers import this, so it imports no framework."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import keras_stream as ks
from keras_stream._util.trees import leaves

ROOT = Path(__file__).resolve().parents[2]
# For scripts that need no particular backend, and so need not load TensorFlow.
LIGHT = {"KERAS_BACKEND": "jax"}
ORDERED = {"shuffle": False, "workers": 0}


class Numbered:
    """Sample i is an array full of i, with the label i % classes."""

    def __init__(self, count, width=1, classes=3):
        self.count, self.width = count, width
        self.labels = np.arange(count, dtype=np.int32) % classes

    def __len__(self):
        return self.count

    def __getitem__(self, i):
        return np.full(self.width, i, np.float32), self.labels[i]


def read(files, *arguments, **options):
    return ks.TFRecordSequence(files, *arguments, **{**ORDERED, **options})


def ids(batches):
    """The sample numbers in batches of `Numbered`."""
    return [int(value) for batch in batches for value in batch[0][:, 0]]


def stacked(batches, part=0):
    return np.concatenate([batch[part] for batch in batches])


def as_bytes(batches):
    return [[(leaf.dtype, leaf.shape, leaf.tobytes()) for leaf in leaves(b)] for b in batches]


def photo(height=40, width=56, seed=0):
    """A smooth colour image with no symmetry."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return np.array(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def image_folder(folder, counts, size=(12, 12), suffix=".png"):
    """A folder per class. Every pixel of an image is its number among all the files."""
    number = 0
    for name, count in counts.items():
        for _ in range(count):
            save_image(
                folder / name / f"{number:03}{suffix}", np.full((*size, 3), number, np.uint8)
            )
            number += 1
    return folder


def mean_difference(a, b):
    return np.abs(np.asarray(a, np.float64) - np.asarray(b, np.float64)).mean()


def start_script(folder, code, *arguments, env=None, **popen):
    script = folder / f"script_{len(list(folder.glob('script_*')))}.py"
    script.write_text(textwrap.dedent(code))
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, str(script), *map(str, arguments)],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": paths, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **popen,
    )


def run_script(folder, code, *arguments, env=None):
    process = start_script(folder, code, *arguments, env=env)
    try:
        output, errors = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output


def children(pid=None):
    return set(psutil.Process(pid).children())


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()
