"""Sliding windows in the plain way, with a buffer for the sums and one for the weights."""

import functools
import itertools

import numpy as np


def blended(function, scene, tile, overlap=0.5):
    """`function` takes one tile, and gives an array of its size with channels."""
    size = scene.shape[: len(tile)]
    padded = np.zeros((*np.maximum(size, tile), *scene.shape[len(tile) :]), scene.dtype)
    padded[tuple(map(slice, size))] = scene
    starts, bells = [], []
    for length, side, share in zip(padded.shape, tile, np.resize(overlap, len(tile)), strict=False):
        steps = range(0, length, max(1, int(side * (1 - share))))
        starts.append(sorted({min(start, length - side) for start in steps}))
        bells.append(np.exp(-((np.arange(side) - (side - 1) / 2) ** 2) / (2 * (side / 8) ** 2)))
    bell = functools.reduce(np.multiply.outer, bells)[..., None]
    sums, weights = None, np.zeros((*padded.shape[: len(tile)], 1))
    for corner in itertools.product(*starts):
        window = tuple(map(slice, corner, np.add(corner, tile)))
        output = function(padded[window])
        sums = np.zeros((*weights.shape[:-1], output.shape[-1])) if sums is None else sums
        sums[window] += bell * output
        weights[window] += bell
    return (sums / weights)[tuple(map(slice, size))]
