"""Pads batches further, up to a few lengths, for a model that is compiled anew for each shape.

Everything is settled before the first step, from a fixed sample of the data and from trials of the
model. So the shape of a batch depends on no batch before it, and a resumed run has the same shapes.
"""

import bisect
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_stream._util.trees import Array, Tree, TreePath, leaves_with_paths, spread
from keras_stream.bridge import keras_hook, padding_trials
from keras_stream.bridge.masked import Mask
from keras_stream.bridge.padding_trials import Group, Trials
from keras_stream.bridge.reading import Delivered, Purpose
from keras_stream.bridge.targets import CTC, Target, has_stock_steps, is_of_keras
from keras_stream.loader.parent.loader import Loader
from keras_stream.loader.parent.views import with_one_draw
from keras_stream.loader.worker.padding import PaddedAxis
from keras_stream.loader.worker.pipeline import Batch
from keras_stream.loader.worker.readers import reader_for
from keras_stream.order.samples import take
from keras_stream.parts import VOLUME_ROLES, BoxRole, Role

_SAMPLED_BATCHES, _SAMPLED_ROWS = 4, 64
_LEAST_STEP, _RUNGS_IN_A_DOUBLING = 8, 4

Parts = dict[TreePath, Any]


def rungs_up_to(length: int) -> list[int]:
    """8, 16, ... 64, 80, 96, 112, 128, 160 and so on, up to the first that holds `length`."""
    rungs = [_LEAST_STEP]
    while rungs[-1] < length:
        power_of_two = 1 << (rungs[-1].bit_length() - 1)
        rungs.append(rungs[-1] + max(_LEAST_STEP, power_of_two // _RUNGS_IN_A_DOUBLING))
    return rungs


class Ladder(NamedTuple):
    """The lengths to which some parts of a batch are padded together."""

    group: Group
    rungs: Sequence[int]
    is_harmless: bool
    """True if padding changes no result. Otherwise only a batch that has some gets more."""

    def rounded(self, parts: Parts) -> int | None:
        """The length for this batch; `None` if it stays as it is."""
        lengths = {parts[path].shape[padded.axis] for path, padded in self.group.items()}
        length = max(lengths)
        if len(lengths) > 1 or not 0 < length < self.rungs[-1]:
            return None
        path, padded = next(iter(self.group.items()))
        if not (self.is_harmless or padded.is_in(parts[path])):
            return None
        rung = self.rungs[bisect.bisect_left(self.rungs, length)]
        return rung if rung > length else None


class FewShapes:
    """Rounds the lengths of the batches that one call of a model's method gets."""

    def __init__(self, ladders: Sequence[Ladder] = (), loader: Loader | None = None) -> None:
        self._ladders = ladders
        self._loader = loader
        self.axes = {path: own.axis for it in ladders for path, own in it.group.items()}
        """The axis of each part that may be lengthened."""

    def open_axes(self, batch: Tree) -> set[tuple[TreePath, int]]:
        """The axes that may be lengthened in a batch as the model gets it, with its masks."""
        found = set(self.axes.items())
        leaves = dict(leaves_with_paths(batch))
        sizes = {leaves[path].shape[1] for path in self.axes if path[0] == 1}
        for path, leaf in leaves.items():
            if path[0] == 2 and sizes.intersection(np.shape(leaf)[1:2]):
                found.add((path, 1))
        return found

    def knows(self, parts: Parts, origin: Delivered) -> bool:
        """True if these are the parts as the sequence gave them, whose padding is known."""
        return origin.loader is self._loader and _are_untouched(parts, origin)

    def add_masks(self, parts: Parts, masks: dict[TreePath, Mask]) -> None:
        """Give a mask to each label that may be lengthened. It weighs what it did without one."""
        for path in self.axes:
            if path[0] == 1 and path not in masks:
                real = np.ones(parts[path].shape[: max(2, parts[path].ndim - 1)], bool)
                masks[path] = Mask(real, 1 / max(1, math.prod(real.shape[1:])))

    def lengthen(self, parts: Parts, masks: dict[TreePath, Mask]) -> None:
        """Replace the parts and their masks with longer ones."""
        for ladder in self._ladders:
            if length := ladder.rounded(parts):
                for path, padded in ladder.group.items():
                    parts[path] = padded.to(length, parts[path])
                    if path in masks:
                        real, unit = masks[path]
                        masks[path] = Mask(padded._replace(fill=False).to(length, real), unit)


def few_shapes_for(
    model: Any,
    purpose: Purpose,
    parts: Parts,
    origin: Delivered,
    targets: Mapping[TreePath, Target],
) -> FewShapes:
    """How to round the batches that begin with `parts`. Where anything is in doubt, not at all."""
    loader = origin.loader
    if model.run_eagerly or not model.jit_compile or not _may_gain(loader, parts):
        return FewShapes()
    if any(getattr(layer, "stateful", False) for layer in keras_hook.layers_of(model)):
        return FewShapes()  # It would carry the padding into the next batch.
    if not _are_untouched(parts, origin) or not (sample := _sample_of(loader, parts)):
        return FewShapes()
    groups = _groups(loader, sample, has_labels=purpose is not Purpose.PREDICTION)
    if not groups or not all(_is_free(group, targets) for group in groups):
        return FewShapes()
    others = [path for path in parts if not any(path in group for group in groups)]
    if purpose is Purpose.PREDICTION:
        others = [path for path in others if path[0] == 0]
    if others and (_are_drawn(loader, others, sample) or _may_follow_padding(loader, others)):
        return FewShapes()
    assert origin.batch.values is not None
    x: Tree = origin.batch.values[0]
    padding_trials.build(model, x, {path: it for group in groups for path, it in group.items()})
    if not model.built:
        return FewShapes()
    planner = _Planner(model, purpose, loader, targets, Trials(model, x))
    ladders = []
    for group in groups:
        path, padded = next(iter(group.items()))
        longest = max(_parts_of(batch)[path].shape[padded.axis] for batch in sample)
        if ladder := planner.ladder(group, longest):
            ladders.append(ladder)
    return FewShapes(ladders, loader)


class _Planner(NamedTuple):
    """Decides whether and how far each group of parts is lengthened for one model."""

    model: Any
    purpose: Purpose
    loader: Loader
    targets: Mapping[TreePath, Target]
    trials: Trials

    def ladder(self, group: Group, longest: int) -> Ladder | None:
        """`longest` is the greatest length in the sample of the data."""
        inputs = {path: padded for path, padded in group.items() if path[0] == 0}
        labels = [self.targets.get(path, Target()) for path in group if path[0] == 1]
        rows = self.loader.options.batch_size or 1
        # In training, chance already decides how much padding a sample gets from its batch.
        is_padded_by_chance = self.purpose is Purpose.TRAINING and rows > 1
        if not is_padded_by_chance and not self._is_harmless(inputs, labels):
            return None
        # One row of that length takes about the memory of a batch, even with attention.
        rungs = rungs_up_to(longest * (4 if rows >= 16 else 2))
        # With `longest` among them, data that is all of one length stays so.
        tables = [size for size in padding_trials.table_sizes(self.model) if size > longest]
        rungs = sorted({*rungs, longest, *(size for size in tables if size < rungs[-1])})
        limit = self.trials.longest(inputs, longest, rungs) if inputs else rungs[-1]
        if limit is None:
            return None
        rungs = [*(rung for rung in rungs if rung < limit), limit]
        return Ladder(group, rungs, is_harmless=not is_padded_by_chance)

    def _is_harmless(self, inputs: Group, labels: Sequence[Target]) -> bool:
        """True if more padding is known to change no score, prediction or update."""
        layers = keras_hook.layers_of(self.model)
        if self.purpose is not Purpose.PREDICTION and not has_stock_steps(self.model):
            return False
        has_statistics = any(isinstance(it, keras.layers.BatchNormalization) for it in layers)
        if self.purpose is Purpose.TRAINING and has_statistics:
            return False
        metrics = keras_hook.given_metrics(self.model)
        has_own_metric = any(callable(metric) and not is_of_keras(metric) for metric in metrics)
        if labels and (has_own_metric or any(target.loss is None for target in labels)):
            return False
        if not inputs:
            return True
        is_masked = len(inputs) > 1 or any(
            isinstance(layer, keras.layers.Masking) or getattr(layer, "mask_zero", False)
            for layer in layers
        )
        # CTC aligns its labels with every position of the output, so it counts padding as well.
        may_grow = bool(labels) and all(target.loss != CTC for target in self.targets.values())
        return self.trials.ignores_padding(inputs, is_masked, may_grow)


def _is_free(group: Group, targets: Mapping[TreePath, Target]) -> bool:
    """False for labels whose length may follow that of an input by a rule of the model's own."""
    has_input = any(path[0] == 0 for path in group)
    return has_input or all(targets.get(path, Target()).loss == CTC for path in group)


def _parts_of(batch: Batch) -> Parts:
    return dict(leaves_with_paths(batch.values))


def _are_untouched(parts: Parts, origin: Delivered) -> bool:
    """False if a wrapper or a preprocessor has made other parts of those of the sequence."""
    own = _parts_of(origin.batch)
    return own.keys() == parts.keys() and all(parts[path] is own[path] for path in own)


def _may_gain(loader: Loader, parts: Parts) -> bool:
    """False if the batches are few, have few shapes already, or are no padded sequences."""
    if len(loader) < _SAMPLED_BATCHES or loader.batches.buckets or loader.hosts.total > 1:
        return False
    if not all(isinstance(it, np.ndarray) and not it.dtype.hasobject for it in parts.values()):
        return False
    pipeline = loader.pipeline
    declared = loader.source.parts.values()
    if pipeline.has_fixed_shapes(loader.random) or any(
        isinstance(part.role, BoxRole) or part.role in (Role.MASK, *VOLUME_ROLES)
        for part in declared
    ):
        return False
    has_ids = any(
        path[0] == 0 and leaf.ndim == 2 and leaf.dtype.kind == "i" for path, leaf in parts.items()
    )
    is_tokenised_late = has_ids and pipeline.changes_batches(loader.random)
    return pipeline.pads or any(part.pads for part in declared) or is_tokenised_late


def _spread_samples(loader: Loader) -> Array:
    count = max(_SAMPLED_ROWS, _SAMPLED_BATCHES * (loader.options.batch_size or 1))
    return take(loader.samples, spread(len(loader.samples), count))


def _are_drawn(loader: Loader, others: list[TreePath], sample: list[Batch]) -> bool:
    """True if `batch_augment` makes or changes other parts. No trial can tell what they follow."""
    pipeline = loader.pipeline
    draws = any(step.is_random for step in pipeline.batch_steps) or any(pipeline.later_steps)
    if not (loader.random and draws):
        return False
    try:
        for batch in sample:
            (plain,) = loader.view(batch.rows, ordered=True).peek(1)
            drawn, undrawn = _parts_of(batch), _parts_of(plain)
            for path in others:
                if path not in undrawn or not np.array_equal(drawn[path], undrawn[path]):
                    return True
    except Exception:  # A bad sample is reported when its turn comes.
        return True
    return False


def _may_follow_padding(loader: Loader, others: list[TreePath]) -> bool:
    """True if a function of whole batches may have made other parts fit the length that it saw.

    A position after padding on the left is such a part, and so is a length as a share of the batch.
    """
    if not loader.pipeline.changes_batches(random=False):
        return False
    rows = loader.options.batch_size or 1
    samples = _spread_samples(loader)
    grid = samples[: len(samples) // rows * rows].reshape(-1, rows)

    def regrouped(values: Array) -> Array:
        """Each row keeps its place in a batch, but half of them move on to the next batch."""
        return np.hstack([values[:, : rows // 2], np.roll(values[:, rows // 2 :], 1, axis=0)])

    def read(numbers: Array) -> list[Array]:
        view = loader.view(numbers.ravel(), ordered=True)
        batches = list(map(_parts_of, view.peek(len(view))))
        known = [path for path in others if path in batches[0]]
        return [np.stack([batch[path] for batch in batches]) for path in known]

    try:
        pairs = zip(read(grid), read(regrouped(grid)), strict=True)
        return not all(np.allclose(regrouped(old), new, equal_nan=True) for old, new in pairs)
    except Exception:  # A bad sample is reported when its turn comes.
        return True


def _sample_of(loader: Loader, parts: Parts) -> list[Batch]:
    """A few batches from all over the data, which are the same in every run."""
    samples = _spread_samples(loader)
    try:
        if loader.random:
            view = with_one_draw(loader, samples)
        else:
            view = loader.view(samples, ordered=True, mode=loader.mode)
        batches = view.peek(len(view))
    except Exception:  # A bad sample is reported when its turn comes.
        return []
    ranks = {path: leaf.ndim for path, leaf in parts.items()}
    are_alike = all(
        {path: leaf.ndim for path, leaf in _parts_of(batch).items()} == ranks for batch in batches
    )
    return batches if are_alike else []


def _groups(loader: Loader, sample: list[Batch], has_labels: bool) -> list[Group]:
    """The padded parts by their lengths, inputs first. Empty if the padding of any is unclear."""
    is_changed = loader.pipeline.changes_batches(loader.random)
    batches = list(map(_parts_of, sample))
    by_lengths: dict[tuple[int, ...], dict[TreePath, int]] = {}
    for path, leaf in batches[0].items():
        if path[0] and not has_labels:
            continue
        axes = {
            axis
            for axis in range(1, leaf.ndim)
            if any(batch[path].shape[axis] != leaf.shape[axis] for batch in batches)
        }
        if not is_changed:
            axes |= {axis + 1 for batch in sample for axis in batch.varying_axes.get(path, ())}
        if len(axes) > 1 or (path[0] and axes - {1}):
            return []
        for axis in axes:
            lengths = tuple(batch[path].shape[axis] for batch in batches)
            by_lengths.setdefault(lengths, {})[path] = axis
    groups = [
        _seen_padding(batches, axes) if is_changed else _declared_padding(loader, batches[0], axes)
        for axes in by_lengths.values()
    ]
    return groups if all(groups) else []


def _declared_padding(loader: Loader, parts: Parts, axes: Mapping[TreePath, int]) -> Group:
    """How the workers pad these parts; empty if they do not."""
    rules = reader_for(loader.pipeline, loader.batches.plan(0, 0))
    if not all(map(rules.pads, axes)):
        return {}
    return {
        path: PaddedAxis(
            axis, rules.pad_value(path, parts[path].dtype), axis == 1 and rules.pads_left(path)
        )
        for path, axis in axes.items()
    }


def _seen_padding(batches: list[Parts], axes: Mapping[TreePath, int]) -> Group:
    """What a function of whole batches has made of the padding; empty if that does not show."""
    for left in (False, True):
        found = {
            path: PaddedAxis.seen_in([batch[path] for batch in batches], axis, left)
            for path, axis in axes.items()
        }
        group = {path: padded for path, padded in found.items() if padded is not None}
        if len(group) == len(axes):
            return group
    return {}
