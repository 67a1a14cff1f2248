"""Patches of scans and of large scenes."""

import functools
import time

import nibabel
import numpy as np
import tifffile

import keras_stream as ks
from keras_stream._util.machine import usable_cores
from tests.benchmarks.in_place import made
from tests.benchmarks.measure import (
    alone,
    held_megabytes,
    installed,
    iteration_rate,
    limit_row,
    medians,
    ratio_rows,
    warmed,
)

SCANS, SCAN_SHAPE, SIDE, PER_SCAN, BATCH = 8, (256, 256, 160), 96, 16, 2
PASSES = 2


def write_scans(folder, count=SCANS, shape=SCAN_SHAPE):
    rng = np.random.default_rng(0)
    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True)
    for number in range(count):
        mask = np.zeros(shape, np.uint8)
        for kind in (1, 2):
            mask[tuple(slice(at, at + 30) for at in rng.integers(0, np.subtract(shape, 30)))] = kind
        image = rng.integers(-20, 20, shape, np.int16) + np.int16(100) * mask
        for name, voxels in (("images", image), ("masks", mask)):
            nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), folder / name / f"{number}.nii.gz")


def listed(folder):
    images = sorted((folder / "images").iterdir())
    return [{"x": str(path), "y": str(folder / "masks" / path.name)} for path in images]


def rate_of_passes(data, count):
    """Over whole passes after the first, since the peers deliver each scan's patches at once."""
    warmed(data)
    started = time.perf_counter()
    for _ in range(PASSES):
        warmed(data)
    return PASSES * count * PER_SCAN / (time.perf_counter() - started)


def ours(folder):
    scans = ks.VolumeSequence(folder / "images", folder / "masks", batch_size=BATCH, verbose=False)
    return rate_of_passes(scans.patches(SIDE, PER_SCAN, foreground=0.33), scans.num_samples)


def persistent_dataset(folder, workers):
    """It keeps the positions of the foreground too, and its masks stay bytes."""
    from monai import data, transforms

    keys = ["x", "y"]
    steps = [
        transforms.LoadImaged("x", ensure_channel_first=True),
        transforms.LoadImaged("y", ensure_channel_first=True, dtype=np.uint8),
        transforms.EnsureTyped(keys, track_meta=False),
        transforms.ClassesToIndicesd("y", num_classes=3, max_samples_per_class=10_000),
        transforms.RandCropByLabelClassesd(
            keys, "y", [SIDE] * 3, [4, 1, 1], 3, PER_SCAN, indices_key="y_cls_indices"
        ),
    ]
    data.set_track_meta(False)
    scans = data.PersistentDataset(listed(folder), steps, folder.with_name("monai"))
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    return rate_of_passes(data.DataLoader(scans, shuffle=True, **options), len(scans))


def queue(folder, workers):
    """It samples uniformly, which is its quickest way."""
    import torchio

    subjects = [
        torchio.Subject(x=torchio.ScalarImage(own["x"]), y=torchio.LabelMap(own["y"]))
        for own in listed(folder)
    ]
    sampler = torchio.UniformSampler(SIDE)
    patches = torchio.Queue(
        torchio.SubjectsDataset(subjects), 4 * PER_SCAN, PER_SCAN, sampler, num_workers=workers
    )
    return rate_of_passes(torchio.SubjectsLoader(patches, batch_size=BATCH), len(subjects))


def scan_patches(settings):
    folder = made(settings.scratch / "scans_for_patches", write_scans)
    peers = {
        "MONAI's `PersistentDataset`": ("monai", persistent_dataset),
        "TorchIO's queue": ("torchio", queue),
    }
    peers = {name: run for name, (package, run) in peers.items() if installed(package)}
    contenders = {"ours": functools.partial(ours, folder)}
    for name, run in peers.items():
        for workers in (0, usable_cores()):
            contenders[f"{name}/{workers}"] = functools.partial(run, folder, workers)
    rates = medians(contenders, settings.rounds)
    work = "96³ patches with masks from `.nii.gz`, after the first pass"
    yield from ratio_rows(work, rates, dict.fromkeys(peers, 5.0))


def write_scene(side, path):
    block = np.random.default_rng(0).integers(0, 32, (256, 256, 3), np.uint8)
    scene = np.tile(block, (side // 256, side // 256, 1))
    if path.suffix == ".npy":
        np.save(path, scene[None])
    else:
        tifffile.imwrite(path, scene, tile=(256, 256), compression="zstd")


def scene_patches(path, count):
    is_array = path.suffix == ".npy"
    # Most of one small TIFF would stay among the decoded tiles, so it is listed as 16 scenes.
    files = [path] * 16
    scenes = ks.ArraySequence(path) if is_array else ks.ImageListSequence(files, verbose=False)
    return warmed(scenes.patches(256, per_sample=count // scenes.num_samples))


def scene_rate(path, count):
    return iteration_rate(scene_patches(path, count))


def scene_memory(path, count):
    with scene_patches(path, count):
        return held_megabytes()


def larger_scenes(settings):
    for kind, suffix, count in (("16 tiled TIFFs", ".tif", 2048), ("`.npy`", ".npy", 16384)):
        paths = {
            name: made(settings.scratch / f"{side}{suffix}", functools.partial(write_scene, side))
            for name, side in (("ours", 13056), ("a tenth of the area", 4096))
        }
        runs = {name: functools.partial(scene_rate, path, count) for name, path in paths.items()}
        work = f"256² patches from {kind} of 13,056² pixels"
        yield from ratio_rows(work, medians(runs, settings.rounds), {"a tenth of the area": 0.9})
        large, small = (alone(functools.partial(scene_memory, at, count)) for at in paths.values())
        yield limit_row(f"{work}, memory above that for a tenth", large - small, 20, "MB")


CASES = [scan_patches, larger_scenes]
