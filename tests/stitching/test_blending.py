"""The parts of tiled prediction that need no model."""

import itertools
import tracemalloc

import numpy as np
import pytest

from keras_stream.sources.patches.cutting import overlapping_tile_at
from keras_stream.stitching import blending
from keras_stream.stitching.grid import TileGrid, steps_for
from keras_stream.stitching.names import output_names, scene_names
from keras_stream.stitching.sinks import ArraySink, Form, npy_file
from tests.support.tiles import blended


def random_grid(rng):
    axes = rng.integers(2, 4)
    shape, tile = (tuple(rng.integers(1, most, axes).tolist()) for most in (15, 8))
    overlap = tuple(rng.choice([0, 0.25, 0.5, 0.7], axes))
    return TileGrid(shape, tile, steps_for(tile, overlap)), overlap


@pytest.mark.parametrize("seed", range(24))
def test_any_grid_is_blended_as_by_whole_buffers(seed, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    grid, overlap = random_grid(rng)
    for name in ("MOST_SLAB_BYTES", "_CACHED_BYTES", "_PASSED_BYTES") if seed % 2 else ():
        monkeypatch.setattr(blending, name, 100)
    outputs = rng.random((grid.total, *grid.tile, 3), "float32")
    form = Form(grid.shape, 3, outputs.dtype, 0 if seed % 3 else -1)
    with open(tmp_path / "out.npy", "wb") as file:
        sinks = ArraySink(form), npy_file(form, file)
        for sink in sinks:
            blender = blending.Blender(grid, 3, outputs.dtype, sink.write, tmp_path)
            for output in outputs:
                blender.add(output)
    remaining = iter(outputs)
    expected = blended(lambda _: next(remaining), np.zeros((*grid.shape, 1)), grid.tile, overlap)
    np.testing.assert_allclose(sinks[0].array, np.moveaxis(expected, -1, form.channel_axis), 1e-5)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), sinks[0].array)
    assert [path.name for path in tmp_path.iterdir()] == ["out.npy"]
    cut = [overlapping_tile_at(at, grid.tile, grid.steps, grid.shape) for at in range(grid.total)]
    corners = itertools.product(*map(grid.starts, range(len(grid.shape))))
    assert [tuple(part.start for part in place.window) for place in cut] == list(corners)


def test_whole_numbers_come_from_the_nearest_tile():
    grid, sink = TileGrid((1, 8), (1, 4), (1, 2)), ArraySink(Form((1, 8), 1, np.dtype("u1"), None))
    blender = blending.Blender(grid, 1, np.dtype("u1"), sink.write)
    for number in (10, 200, 30):
        blender.add(np.full((1, 4, 1), number, "u1"))
    assert sink.array.tolist() == [[10, 10, 10, 200, 200, 30, 30, 30]]


def test_a_wide_scene_of_many_classes_takes_little_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(blending, "MOST_SLAB_BYTES", 1 << 20)
    grid, tile = TileGrid((32, 2048), (32, 32), (16, 16)), np.ones((32, 32, 100), "float32")
    sums = []
    tracemalloc.start()
    try:
        blender = blending.Blender(
            grid, 100, tile.dtype, lambda run: sums.append(run.sum(dtype="f8")), tmp_path
        )
        for _ in range(grid.total):
            blender.add(tile)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sum(sums) == pytest.approx(32 * 2048 * 100)
    assert peak < 6e6  # The slab has 26 MB.


def test_names_are_plain_and_differ():
    assert scene_names(["d/a.png", "d/b.nii.gz", "d/1.2.840"]) == ["a", "b", "1.2.840"]
    assert scene_names(["d/cat/0.jpg", "d/dog/0.jpg"]) == ["cat_0", "dog_0"]
    keys = [
        "a.png",
        "A.jpg",
        "a-0.png",
        "../a.png",
        "..",
        "/a.png",
        "a?b=/..",
        "é" * 300,
        "é" * 301,
    ]
    names = scene_names(keys)
    assert len({name.casefold() for name in names}) == len(keys)
    assert all(name[0] != "." and "/" not in name and len(name.encode()) < 200 for name in names)
    assert output_names([("a/b",), ("a.b",), ("c", 0)]) == [".a_b-0", ".a_b-1", ".c_0"]
