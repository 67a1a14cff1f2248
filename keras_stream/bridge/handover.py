"""The one place where batches are made ready for a model."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_stream._util.trees import (
    Array,
    Tree,
    TreePath,
    leaves_with_paths,
    map_leaves,
    map_with_paths,
    spell_path,
)
from keras_stream.bridge import backends, counting, hub, own_scores, trained
from keras_stream.bridge.labels import ClassWeights, LabelMasks, channels_last, part_of
from keras_stream.bridge.lengths import Lengths
from keras_stream.bridge.masked import Mask
from keras_stream.bridge.model_checks import (
    Input,
    InputChecks,
    checked_labels,
    doubt_shape,
    fixed_batch_size,
    match_inputs,
)
from keras_stream.bridge.reading import Delivered, KerasIteration, Purpose
from keras_stream.bridge.shapes import FewShapes, few_shapes_for
from keras_stream.bridge.targets import CTC, Target, targets_of
from keras_stream.errors import DataError
from keras_stream.loader.parent.loader import Loader
from keras_stream.loader.parent.ordering import report_lone_samples
from keras_stream.loader.parent.views import for_scores
from keras_stream.order.legs import Position
from keras_stream.parts import NO_CLASS, Part, Y

_UNDECLARED = Part()


class Ready(NamedTuple):
    """A batch as the model gets it."""

    batch: Any
    rows: int
    """How many of its rows are samples. Filler follows them."""
    size: int
    origins: list[Delivered]


class Handover:
    """Serves one call of `fit`, `evaluate` or `predict` with one data set."""

    def __init__(
        self, model: Any, purpose: Purpose, class_weight: Mapping[int, float] | None = None
    ) -> None:
        self.model = model
        self.purpose = purpose
        self.in_random_order = False
        """True if only the start of a pass is scored, which must then be a fair sample."""
        self.may_skip = purpose is not Purpose.PREDICTION
        """False if nobody would know which samples were left out."""
        self.handed: list[tuple[int, int]] = []
        """For each batch of a prediction, how many of its rows are samples, and how many it has."""
        self.checks = InputChecks(model)
        self.lengths = Lengths()
        self.shapes = FewShapes()
        self.needs_full_batches = fixed_batch_size(self.checks.inputs) is not None
        self.views: dict[Loader, Loader] = {}
        """For each loader that was read, the view that suits the purpose."""
        self._class_weights = ClassWeights(class_weight) if class_weight else None
        self._preprocess = hub.preprocessing_of(model)
        self._label_masks = LabelMasks()
        self._paths: list[TreePath] = []
        self.inputs: dict[TreePath, Input] = {}
        self._targets: dict[TreePath, Target] = {}
        self._tried: set[TreePath] = set()
        self._with_filler: dict[Loader, bool] = {}
        self._unbuilt_input: Tree = None
        self._has_begun = False

    def read(
        self,
        dataset: object = None,
        *,
        is_probe: bool = False,
        is_between_passes: bool = False,
        start: Position | None = None,
        steps: int | None = None,
        order: Sequence[int] | None = None,
    ) -> KerasIteration:
        """A way through the data for this model. `KerasIteration` describes the arguments."""
        return KerasIteration(
            self.view_of,
            for_model=True,
            dataset=dataset,
            is_probe=is_probe,
            is_between_passes=is_between_passes,
            start=start,
            steps=steps,
            order=order,
        )

    def view_of(self, loader: Loader) -> Loader:
        """The view of a loader that suits the purpose."""
        if loader not in self.views:
            view = loader
            if self.purpose is not Purpose.TRAINING and loader not in self.views.values():
                is_scored = self.purpose is Purpose.EVALUATION
                view = trained.fitted_as_in_training(self.model, loader)
                recoding = trained.recoding_for(self.model, view, is_scored)
                view = for_scores(view, recoding, self.in_random_order, keeps_groups=is_scored)
            self.views.setdefault(loader, view)
        return self.views[loader]

    def check_lined_up(self, origins: list[Delivered]) -> None:
        """Refuse a batch that lacks a bad sample, unless samples may be skipped."""
        failures = [failure for origin in origins for failure in origin.batch.failures]
        if failures and not self.may_skip:
            failure = failures[0]
            raise DataError(
                f"Sample {failure.key!r} cannot be read ({failure.reason}), and without its row "
                "the predictions would not line up with the samples. `ks.predict(model, seq)` "
                "leaves bad samples out, and says which are left."
            )

    def prepare(self, batch: Any, origins: list[Delivered]) -> Ready:
        """Check and convert a batch. `origins` are the batches of ours that it was made of."""
        origin = _origin_of_labels(origins)
        batch = _as_tuple(batch)
        if self._preprocess is not None:
            batch = _as_tuple(self._preprocess(batch))
        parts = dict(leaves_with_paths(batch))
        if list(parts) != self._paths:
            self._begin(batch, parts, origin)
        has_buckets = origin.loader.options.buckets is not None
        self.lengths.note(parts, origin.loader.source.parts, self._targets, has_buckets)
        may_lengthen = bool(self.shapes.axes) and self.shapes.knows(parts, origin)
        masks = self._check(parts, origin)
        self.shapes.add_masks(parts, masks)
        if may_lengthen:
            self.shapes.lengthen(parts, masks)
        batch = map_with_paths(lambda path, _: parts[path], batch)
        if self._class_weights is not None:
            batch = self._class_weights.added_to(
                batch, self._targets.get(Y, Target()), masks.get(Y), origin.loader.source.in_patches
            )
        size = len(next(iter(parts.values())))
        rows = 0 if any(delivered.is_stand_in for delivered in origins) else size
        has_filler = self._has_filler(origin.loader)
        full = size + -size % self._multiple(origin.loader) if has_filler else size
        if full > size:
            batch = map_leaves(lambda leaf: _filled(leaf, full), batch)
            masks = {path: Mask(_filled(real, full), unit) for path, (real, unit) in masks.items()}
        if origin.loader.has_text:
            batch = backends.text_to_tensors(batch)
        if self.purpose is not Purpose.PREDICTION and (masks or has_filler):
            batch = _with_masks(batch, np.arange(full) < rows, masks)
        return Ready(batch, rows, full, origins)

    def hand_out(self, ready: Ready) -> Any:
        """Note a batch that the model will really get, as opposed to a probe."""
        if self.purpose is Purpose.PREDICTION:
            self.handed.append((ready.rows, ready.size))
        return ready.batch

    def _begin(
        self, batch: tuple[Tree, ...], parts: dict[TreePath, Any], origin: Delivered
    ) -> None:
        """Match the parts to the model's inputs and outputs, whenever their paths are new."""
        loader = origin.loader
        self._paths = list(parts)
        self.inputs = match_inputs(self.checks.inputs, [path for path in parts if path[0] == 0])
        labels = [path for path in parts if path[0] == 1]
        if self.purpose is not Purpose.PREDICTION:
            self._targets = targets_of(self.model, labels)
        if any(target.is_sparse and target.width is None for target in self._targets.values()):
            self._unbuilt_input = map_leaves(backends.symbolic, batch[0])
            self.look_at_outputs()
        if self._has_begun:
            self.shapes = FewShapes()  # They were made for other parts.
            return
        self._has_begun = True
        for path, wanted in self.inputs.items():
            if isinstance(parts.get(path), np.ndarray):
                doubt_shape(path, parts[path], wanted, origin.batch.varying_axes.get(path, ()))
        if self.purpose is Purpose.TRAINING:
            self.remember_training(loader, parts)
        else:
            trained.check_range(self.model, loader, parts)
        if not all(target.is_sparse or target.takes_chances for target in self._targets.values()):
            report_lone_samples(loader)
        self.shapes = few_shapes_for(self.model, self.purpose, parts, origin, self._targets)
        has_positions = any(np.ndim(parts[path]) > 1 for path in labels)
        known = loader.source.parts
        declared = [*known.values(), *(known.get(path, _UNDECLARED) for path in labels)]
        may_pad = (
            loader.pipeline.pads
            or loader.pipeline.may_mark_voids
            or loader.source.in_patches
            or any(part.pads or part.void is not None for part in declared)
        )
        ignores = any(target.ignore_class is not None for target in self._targets.values())
        may_pad = may_pad or bool(self.shapes.axes)
        may_be_masked = ignores or (has_positions and may_pad)
        if self.purpose is not Purpose.PREDICTION and (may_be_masked or self._has_filler(loader)):
            counting.prepare(self.model, self.purpose is Purpose.TRAINING)

    def remember_training(self, loader: Loader, parts: dict[TreePath, Any]) -> None:
        if len(self.views) == 1:  # A wrapper around several may number its classes in any way.
            trained.remember(self.model, loader, parts)
        else:
            trained.doubt(self.model)

    def refuse_padding(self, parts: dict[TreePath, Any], origin: Delivered) -> None:
        """Refuse padded labels in a batch that goes through tf.data, and so can carry no masks."""
        labels = [path for path in parts if path[0] == 1 and np.ndim(parts[path]) > 1]
        if self.purpose is Purpose.PREDICTION or not labels:
            return
        self._targets = self._targets or targets_of(self.model, labels)
        for path, target in self._targets.items():
            mask = self._label_masks.of(path, parts, origin, target) if target.loss else None
            if mask is None or mask.real.all():
                continue
            part = origin.loader.source.parts.get(path, _UNDECLARED)
            fills = np.unique(channels_last(parts[path], part)[~mask.real]).tolist()
            if fills == [0] and (target.loss == CTC or self.checks.masks_zeros):
                continue
            has_metrics = len(self.model.metrics) > 1
            if has_metrics or fills != [target.ignore_class]:
                raise DataError(
                    f"{spell_path(path)} is padded, and behind further steps of tf.data the "
                    "padding would count in the scores. Give the model the sequence itself, with "
                    "those steps as its `batch_transform`."
                )

    def look_at_outputs(self) -> None:
        """Find the number of classes of a subclass of `Model`, which shows once it is built."""
        if self._unbuilt_input is not None and self.model.built:
            x = self._unbuilt_input
            self._unbuilt_input = None
            with contextlib.suppress(Exception):  # Not every model can be traced.
                outputs = self.model.compute_output_spec(x)
                self._targets = targets_of(self.model, list(self._targets), outputs)

    def _check(self, parts: dict[TreePath, Any], origin: Delivered) -> dict[TreePath, Mask]:
        """Convert the parts in place, and return the masks of the labels."""
        declared = origin.loader.source.parts
        masks = {}
        for path, wanted in self.inputs.items():
            values = parts[path]
            if isinstance(values, np.ndarray):
                part = declared.get(path, _UNDECLARED)
                parts[path] = self.checks.checked(
                    path, values, wanted, part, origin.loader.pipeline
                )
        for path, target in self._targets.items():
            labels = parts[path]
            if not isinstance(labels, np.ndarray):
                continue
            part = part_of(path, labels, origin.loader.pipeline)
            mask = self._label_masks.of(path, parts, origin, target)
            real = None
            if mask is not None:
                masks[path] = mask
                real = mask.real
                if part.void == NO_CLASS and labels.dtype.kind in "if":
                    labels = np.maximum(labels, 0)  # A user's Dice loss would take -1 for a label.
            counted = channels_last(labels, part)
            parts[path] = checked_labels(path, labels, counted, real, target, part)
            is_of_classes = labels.dtype.kind in "iu" or part.void is not None
            may_try = real is not None and is_of_classes and not part.channels_first
            # Other hosts would not join in the trial.
            if may_try and target.own_functions and origin.loader.hosts.total == 1:
                self._try_own_functions(path, parts, masks[path].real)
        return masks

    def _try_own_functions(self, path: TreePath, parts: dict[TreePath, Any], real: Array) -> None:
        """Try the user's losses and metrics out, on the first batch that has padding."""
        target = self._targets[path]
        if path in self._tried:
            return
        rows = own_scores.partly_real_rows(real)
        if len(rows):
            self._tried.add(path)
            own_scores.check_padding_is_left_out(path, parts, real, int(rows[0]), target)

    def _multiple(self, loader: Loader) -> int:
        """What the number of rows in each batch must be a multiple of."""
        hosts = loader.hosts
        if self.needs_full_batches or (hosts.equal_sizes and hosts.total > 1):
            return loader.options.batch_size or 1
        return hosts.devices

    def _has_filler(self, loader: Loader) -> bool:
        """True if some batch of this loader may be filled up with rows that are no samples.

        Training drops what does not come out even, but must fill where it skips.
        """
        if loader not in self._with_filler:  # Finding the hosts is too slow for every batch.
            self._with_filler[loader] = self._finds_filler(loader)
        return self._with_filler[loader]

    def _finds_filler(self, loader: Loader) -> bool:
        multiple = self._multiple(loader)
        hosts = loader.hosts.total
        if multiple == 1 and hosts == 1:
            return False
        is_uneven = loader.is_filled and len(loader.samples) % (multiple * hosts) != 0
        has_short_batch = multiple > 1 or len(loader.samples) < hosts * len(loader)
        return loader.pipeline.skip or (is_uneven and has_short_batch)


def _origin_of_labels(origins: list[Delivered]) -> Delivered:
    """Of the sequences that a wrapper has read, the one whose labels may be padded, if any."""

    def rank(origin: Delivered) -> tuple[bool, bool]:
        has_labels = origin.batch.values is not None and origin.batch.values[1] is not None
        return has_labels, origin.loader.pipeline.pads

    return max(origins, key=rank) if len(origins) > 1 else origins[0]


def _as_tuple(batch: Any) -> tuple[Tree, ...]:
    """A batch as a tuple, from any of the forms that Keras takes from a `PyDataset`."""
    if type(batch) is tuple and all(type(part) is np.ndarray for part in batch):
        return batch
    batch = keras.tree.lists_to_tuples(batch)
    return batch if isinstance(batch, tuple) else (batch,)


def _filled(leaf: Any, size: int) -> Array:
    """The leaf with its rows repeated up to `size`. No layer can trip over a real sample."""
    rows = leaf if isinstance(leaf, np.ndarray) else keras.ops.convert_to_numpy(leaf)
    return np.asarray(rows[np.arange(size) % len(rows)])


def _with_masks(batch: tuple[Tree, ...], rows: Array, masks: dict[TreePath, Mask]) -> Any:
    in_keras_order = keras.tree.flatten_with_path(batch[1]) if masks else []
    numbers = {(1, *path): number for number, (path, _) in enumerate(in_keras_order)}
    by_number = {
        numbers[path]: Mask(real & rows.reshape(-1, *[1] * (real.ndim - 1)), unit)
        for path, (real, unit) in masks.items()
    }
    return counting.with_masks(batch, rows, by_number)
