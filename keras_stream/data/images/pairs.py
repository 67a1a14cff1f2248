"""Images whose targets are other images: masks, or pictures."""

import operator
import os
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_stream._util.checks import counted, is_integer, some_of
from keras_stream._util.trees import Array, Tree
from keras_stream.data.images.masks import ColourTable, MaskReader
from keras_stream.data.images.reader import LIBRARIES, ImageOptions, ImageReader
from keras_stream.data.images.source import ImageSource, sample_headers
from keras_stream.errors import ArgumentError, DataError, Fix, MissingFileError, warn
from keras_stream.source import Allocate, Axes, Finishes, Reading, Role, Sample, X, Y
from keras_stream.storage.paths import PathTable

_ASPECT_TOLERANCE = 0.03


def pair_by_stem(
    images: PathTable, masks: PathTable, image_suffix: str, mask_suffix: str, skip: bool
) -> tuple[PathTable, PathTable]:
    """Match by file stem; where stems repeat in subfolders, by relative path without extension."""
    sides = [[table[at] for at in range(len(table))] for table in (images, masks)]
    if shared := set(sides[0]) & set(
        sides[1]
    ):  # Both are in one folder; the suffix tells them apart.
        side, suffix = (
            (1, mask_suffix) if len(mask_suffix) > len(image_suffix) else (0, image_suffix)
        )
        if not suffix:
            raise ArgumentError(
                f'{min(shared)!r} is both an image and a mask. Pass `mask_suffix`, such as "_mask".'
            )
        marked = {path for path in shared if os.path.splitext(path)[0].endswith(suffix)}
        sides[side] = [path for path in sides[side] if path in marked or path not in shared]
        sides[1 - side] = [path for path in sides[1 - side] if path not in marked]
    for whole_path in (False, True):
        stems: list[dict[str, list[str]]] = [defaultdict(list), defaultdict(list)]
        for found, paths, table, suffix in zip(
            stems, sides, (images, masks), (image_suffix, mask_suffix), strict=True
        ):
            for path in paths:
                name = path[len(table.root) :] if whole_path else os.path.basename(path)
                found[os.path.splitext(name)[0].removesuffix(suffix)].append(path)
        clashes = [paths for found in stems for paths in found.values() if len(paths) > 1]
        if not clashes:
            break
    else:
        raise DataError(
            f"These files have the same stem, so they cannot be paired: {some_of(clashes[0])}."
        )
    paired = [stem for stem in stems[0] if stem in stems[1]]
    _report_unmatched(stems, skip and bool(paired))
    return (
        PathTable.from_list(images.storage, [stems[0][stem][0] for stem in paired]),
        PathTable.from_list(masks.storage, [stems[1][stem][0] for stem in paired]),
    )


def _report_unmatched(stems: list[dict[str, list[str]]], go_on: bool) -> None:
    problems = []
    images, masks = stems
    for own, other, noun, lacks in (
        (images, masks, "image", "mask"),
        (masks, images, "mask", "image"),
    ):
        if alone := [paths[0] for stem, paths in own.items() if stem not in other]:
            problems.append(f"No {lacks} for {counted(len(alone), noun)}: {some_of(alone)}.")
    if not problems:
        return
    if go_on:
        warn(f"{' '.join(problems)} They are left out.")
        return
    first = next(iter(stems[0]), "")
    longer = [stem[len(first) :] for stem in stems[1] if stem.startswith(first) and stem != first]
    if longer and first not in stems[1]:
        raise DataError(
            f"{' '.join(problems)} Did you mean `mask_suffix={min(longer, key=len)!r}`?"
        )
    raise DataError(
        f"{' '.join(problems)} Files are paired by stem, so rename them.",
        Fix("on_error", '"skip"', "to leave them out"),
    )


class PairSource(ImageSource):
    """Each image has a target image."""

    def __init__(
        self,
        paths: PathTable,
        targets: PathTable,
        options: ImageOptions,
        target_reader: ImageReader | MaskReader,
        weights: Array | None = None,
    ) -> None:
        super().__init__(paths, options, weights=weights)
        self._targets = targets
        self._tables.append(targets)
        self._target_reader = target_reader
        self.fixed_shapes &= target_reader.options.image_size is not None
        role = (
            Role.MASK
            if isinstance(target_reader, MaskReader)
            else target_reader.options.target_role
        )
        self.parts[Y] = self.parts[X]._replace(role=role, varying=target_reader.varying_axes)

    def _decoding(self) -> tuple[object, object]:
        return (self.reader.decoding(), self._target_reader.decoding()), LIBRARIES

    def load(self, index: int, reading: Reading) -> Tree:
        decoded = self.reader.decode_upright(self.paths.read(index))
        try:
            target = self._load_target(index, decoded.pixels.shape[:2], reading)
        except (DataError, MissingFileError) as error:
            raise error.within(f"its target {self._targets[index]!r}: ") from None
        return self.reader.fit(decoded, reading.notices, lambda: self.key(index)), target

    def _load_target(self, index: int, size: tuple[int, ...], reading: Reading) -> Array:
        content = self._targets.read(index)
        return self._target_reader.decode(content, reading.notices, lambda: self._targets[index])

    def assemble(self, index: int | Array, loaded: Tree) -> Sample:
        return loaded[0], loaded[1], super().assemble(index, None)[2]


class SegmentationSource(PairSource, Finishes):
    """Each image has a mask, and perhaps a weight for each pixel."""

    def __init__(
        self,
        paths: PathTable,
        masks: PathTable,
        options: ImageOptions,
        colours: Any,
        class_weight: Any,
        ignore_index: int | None,
    ) -> None:
        if ignore_index is not None and not is_integer(ignore_index):
            raise ArgumentError(f"`ignore_index` must be an integer. Received: {ignore_index!r}.")
        table = None if colours is None else ColourTable(colours)
        self._masks = MaskReader(options, sample_headers(masks), table, ignore_index)
        super().__init__(paths, masks, options, self._masks)
        self.parts[Y] = self.parts[Y]._replace(pad_value=ignore_index, usual_pad_value=0)
        self._pixel_weights = _as_class_weights(class_weight)
        if ignore_index is not None:
            self._pixel_weights[ignore_index] = 0.0

    def _load_target(self, index: int, size: tuple[int, ...], reading: Reading) -> Array:
        content = self._targets.read(index)
        mask = self._masks.decode_stored(content, reading.notices, lambda: self._targets[index])
        height, width = mask.shape[:2]
        # The image may have been decoded at a reduced size, which rounds up.
        slack = _ASPECT_TOLERANCE + 1 / min(size)
        resized = self.reader.options.image_size is not None
        if (height, width) != size and not (
            resized and abs(height * size[1] / (width * size[0]) - 1) < slack
        ):
            raise DataError(
                f"the mask is {height} x {width}, which does not fit the image's {size[0]} x "
                f"{size[1]}.",
                Fix("exif_transpose", "False", "if it was drawn without the photo's EXIF rotation"),
            )
        return self._masks.fit(mask)

    def finish(self, batch: Sample, allocate: Allocate) -> Sample:
        """Weights are made last, so that they follow whatever moved the mask."""
        x, masks, weights = batch
        if self._pixel_weights:
            numbers = masks
            if getattr(masks, "ndim", 0) == 4:
                numbers = np.moveaxis(masks, 1, -1) if self.parts[Y].channels_first else masks
            if not isinstance(numbers, np.ndarray) or numbers.shape[3:] not in ((), (1,)):
                raise ArgumentError(
                    "`class_weight` and `ignore_index` need masks of class numbers, but "
                    "`transform` or `augment` changed them. Return the weights from that function "
                    "instead."
                )
            numbers = numbers.reshape(numbers.shape[:3])
            weights = allocate(numbers.shape, np.dtype(np.float32))
            weights.fill(1)
            for number, weight in self._pixel_weights.items():
                np.putmask(weights, numbers == number, weight)
        return x, masks, weights

    def finished_axes(self, axes: Axes) -> Axes:
        moved = bool(self.parts[Y].channels_first)
        return {**axes, (2,): tuple(axis - moved for axis in axes.get(Y, ()) if axis >= moved)}


def _as_class_weights(weights: Any) -> dict[int, float]:
    try:
        pairs = (
            weights.items()
            if isinstance(weights, Mapping)
            else enumerate(() if weights is None else weights)
        )
        checked = {operator.index(number): float(weight) for number, weight in pairs}
        if all(0 <= weight < np.inf for weight in checked.values()):
            return checked
    except (TypeError, ValueError):
        pass
    raise ArgumentError(
        "`class_weight` must be a list of weights, or a dict from class numbers to weights, none "
        f"negative. Received: {weights!r:.200}."
    )
