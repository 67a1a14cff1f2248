"""Tiled prediction, against the model's own rate on tiles that are ready in memory."""

import functools
import tempfile
import time

import keras
import nibabel
import numpy as np
import tifffile
from keras import layers

import keras_stream as ks
from keras_stream.stitching.grid import TileGrid, steps_for
from tests.benchmarks.measure import medians, ratio_rows

CLASSES, TARGET = 4, 0.9
PEER = "`model.predict` on tiles in memory"


def unet(tile, channels, widths=(8, 16, 32)):
    axes = len(tile)
    names = ("Conv{}D", "MaxPooling{}D", "UpSampling{}D")
    convolution, pooling, upsampling = (getattr(layers, name.format(axes)) for name in names)

    def block(x, width):
        for _ in range(2):
            x = convolution(width, 3, padding="same", activation="relu")(x)
        return x

    inputs = keras.Input((*tile, channels))
    x, skipped = layers.Rescaling(1 / 255)(inputs), []
    for width in widths[:-1]:
        skipped.append(block(x, width))
        x = pooling(2)(skipped[-1])
    x = block(x, widths[-1])
    for width in widths[-2::-1]:
        x = block(layers.concatenate([upsampling(2)(x), skipped.pop()]), width)
    return keras.Model(inputs, convolution(CLASSES, 1, activation="softmax")(x))


def seconds_of(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def our_rate(opener, tile, channels, count):
    """The whole call counts, with the start of its workers and the files that it writes."""
    model, seq = unet(tile, channels), opener()
    model.predict_on_batch(seq.ordered().patches(tile)[0][0])
    with tempfile.TemporaryDirectory() as out:
        return count / seconds_of(lambda: ks.predict(model, seq, out, tile=tile, verbose=False))


def own_rate(opener, tile, channels, count):
    model, batch = unet(tile, channels), opener().ordered().patches(tile)[0][0]
    predict = functools.partial(model.predict, batch_size=len(batch), verbose=0)
    tiles = np.resize(batch, (count, *batch.shape[1:]))
    predict(batch)
    return count / seconds_of(lambda: predict(tiles))


def rows_for(work, settings, opener, shape, tile, channels):
    count = 2 * TileGrid(shape, tile, steps_for(tile, (0.5,) * len(tile))).total
    contenders = {
        name: functools.partial(rate, opener, tile, channels, count)
        for name, rate in (("ours", our_rate), (PEER, own_rate))
    }
    return ratio_rows(work, medians(contenders, settings.rounds), {PEER: TARGET})


def two_files(folder, ending, write):
    folder.mkdir(exist_ok=True)
    paths = [str(folder / f"{number}{ending}") for number in range(2)]
    for seed, path in enumerate(paths):
        write(path, np.random.default_rng(seed))
    return paths


def tiled_scenes(settings, shape=(2176, 2688), tile=(256, 256)):
    def write(path, rng):
        tifffile.imwrite(path, rng.integers(0, 256, (*shape, 3), "uint8"), tile=(256, 256))

    paths = two_files(settings.scratch / "scenes_to_predict", ".tif", write)
    opener = functools.partial(ks.ImageListSequence, paths, batch_size=4, verbose=False)
    work = "256² tiles through a small U-Net, from tiled TIFF to `.npy`"
    yield from rows_for(work, settings, opener, shape, tile, 3)


def tiled_scans(settings, shape=(192, 160, 96), tile=(64, 64, 64)):
    def write(path, rng):
        voxels = rng.integers(0, 256, shape, "int16")
        nibabel.Nifti1Image(voxels, np.diag([-1.0, -1, 2, 1])).to_filename(path)

    paths = two_files(settings.scratch / "scans_to_predict", ".nii", write)
    opener = functools.partial(ks.VolumeSequence, paths, batch_size=2, verbose=False)
    work = "64³ tiles through a small U-Net, from `.nii` to `.nii.gz`"
    yield from rows_for(work, settings, opener, shape, tile, 1)


CASES = [tiled_scenes, tiled_scans]
