"""Builds the kernel in several ways, and compares it with libjpeg-turbo and OpenCV."""

import os
import subprocess
from pathlib import Path
from unittest import mock

import cv2
import numpy as np

from keras_stream.errors import DataError
from keras_stream.media.image import antialiasing, jpeg, kernel, levels
from keras_stream.media.image.kernel import build_hook

SOURCES = Path(kernel.__file__).parent
SANITIZERS = "-g -fsanitize=address,undefined -fno-sanitize-recover=all"


def build(name, folder, flags="", **environment):
    output = folder / f"{name}.so"
    with mock.patch.dict(os.environ, CFLAGS=f"-Werror {flags}", **environment):
        subprocess.run(build_hook.compile_command(SOURCES, name, output), check=True)
    return output


def job_for(data, reduction=1, grey=False, window=None):
    """`window` has four shares from 0 to 1. Gives `None` for a file with no usable header."""
    try:
        header = jpeg.read_header(data)
    except DataError:
        return None
    if not 0 < header.height * header.width <= 1 << 24:
        return None
    if max(header.height, header.width) < 8:
        reduction = 1
    height, width = -(-header.height // reduction), -(-header.width // reduction)
    job = kernel.JpegJob(data, (height, width, 1 if grey else min(header.components, 3)), reduction)
    if window is not None:
        top, left = int(window[0] * height), int(window[1] * width)
        rows, columns = int(window[2] * (height - top)), int(window[3] * (width - left))
        job.window = (top, left, rows + 1, columns + 1)
    return job


def compare(jobs, library):
    """All that the kernel decodes must be what libjpeg-turbo does, with no complaint. Counts it."""
    decoded = 0
    for job in kernel.decode(filter(None, jobs), library):
        if job.pixels is not None:
            header = jpeg.read_header(job.data)
            expected = jpeg.decode(job.data, header, job.shape[2] == 1, job.reduction)
            assert expected is not None, f"libjpeg-turbo complains of {job.data!r}"
            top, left, rows, columns = job.window or (0, 0, *job.shape[:2])
            part = np.s_[top : top + rows, left : left + columns]
            assert expected.shape == job.shape
            assert np.array_equal(job.pixels[part], expected[part]), job
            decoded += 1
    return decoded


def compare_resizing(rng, count, library, largest=70):
    """Resizes random images, windows and flips, and counts those that the kernel takes."""
    taken = 0
    for _ in range(count):
        height, width, rows, columns = rng.integers(1, largest, 4).tolist()
        if rng.random() < 0.2:  # OpenCV has paths of its own for whole ratios.
            height, width = np.multiply((rows, columns), rng.integers(1, 5)).tolist()
        channels, margin = int(rng.integers(1, 5)), int(rng.choice([0, 3]))
        image = rng.integers(0, 256, (height, width + margin, channels), np.uint8)
        image = image[:: rng.choice([1, -1]), margin:]
        if (resized := kernel.resize(image, (rows, columns), library)) is not None:
            expected = np.atleast_3d(cv2.resize(image, (columns, rows)))
            assert np.array_equal(resized, expected), (image.shape, rows, columns)
            taken += 1
    return taken


def compare_antialiasing(rng, count, library, largest=100):
    """The same for the filters of fast_image_resize."""
    taken = 0
    for _ in range(count):
        height, width, *size = rng.integers(1, largest, 4).tolist()
        channels, margin = int(rng.integers(1, 5)), int(rng.choice([0, 3]))
        image = rng.integers(0, 256, (height, width + margin, channels), np.uint8)
        image, name = image[:: rng.choice([1, -1]), margin:], rng.choice(["bilinear", "bicubic"])
        if (resized := kernel.antialiased(image, size, name, library)) is not None:
            expected = antialiasing.by_library(image, size, name)
            assert np.array_equal(resized, expected), (image.shape, size, name)
            taken += 1
    return taken


def compare_levels(rng, count, library):
    """Histograms and tables of random images and views must be those of NumPy."""
    with mock.patch.object(kernel, "library", lambda: library):
        for _ in range(count):
            channels = rng.choice([1, 2, 3, 3, 3, 4, 5])
            image = rng.integers(0, 256, (*rng.integers(1, 30, 2), channels), np.uint8)
            image = image[:, :: rng.choice([1, -1])]
            tables = rng.integers(0, 256, (channels, 256), np.uint8)
            counts = [np.bincount(plane.ravel(), minlength=256) for plane in image.T]
            assert np.array_equal(levels.histograms(image), counts)
            assert np.array_equal(levels.looked_up(image, tables[0]), tables[0][image])
            expected = tables[np.arange(channels), image]
            assert np.array_equal(levels.looked_up_by_channel(image, tables), expected)
