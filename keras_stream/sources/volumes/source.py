"""One scan for each sample, or several as its channels, with a mask or a label."""

import copy
import dataclasses
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from keras_stream._util.digest import digest_of
from keras_stream._util.signatures import Signature
from keras_stream._util.trees import Array, Tree
from keras_stream.columns.labels.held import Labels, Outputs
from keras_stream.errors import DataError, Fix, blames_sample
from keras_stream.media.volume.grids import Turn, checked_spacing, sample_grid, turn_onto
from keras_stream.media.volume.volume import Grid, Header
from keras_stream.parts import NO_CLASS, WEIGHTS, Part, Role, X, Y
from keras_stream.scene import Raster, Scene
from keras_stream.source import Allocate, Axes, ReadContext, Sample
from keras_stream.sources.files.bad_files import read_good
from keras_stream.sources.files.source import FileSource
from keras_stream.sources.images.pairs import pixel_weights, weights_by_class
from keras_stream.sources.volumes.cases import CaseTable
from keras_stream.sources.volumes.rasters import InPlace, Widened, may_be_plain, plain_file
from keras_stream.sources.volumes.reader import (
    VolumeReader,
    check_one_channel,
    class_numbers,
    naming,
    note_nan,
)
from keras_stream.storage.derived import DerivedOfEach
from keras_stream.storage.rasters import decoded_once

_MOST_SAMPLED, _MOST_FILES_SAMPLED = 32, 256
_MOST_DECODED = 2
"""The samples that are looked at where that takes the user's function."""
_SPACE = (0, 1, 2)


class Masks(NamedTuple):
    """The mask of each sample, and what its numbers mean."""

    cases: CaseTable
    ignore_index: int | None = None
    class_weight: Any = None
    class_names: list[str] | None = None
    dtype: np.dtype[Any] | None = None
    """By default it is uint8 if the sampled files have that, and else int32."""


class VolumeSource(FileSource):
    """Gives (x, y, z, channels) voxels in the closest RAS orientation."""

    scene_axes = 3
    decode_option_names = ("spacing",)

    def __init__(
        self,
        cases: CaseTable,
        reader: VolumeReader,
        masks: Masks | None = None,
        labels: Labels | Outputs | None = None,
        weights: Array | None = None,
        skips: bool = False,
    ) -> None:
        super().__init__(cases.paths, labels, weights)
        self._cases, self.reader, self.masks = cases, reader, masks
        self._sides = [cases, masks.cases] if masks else [cases]
        self._tables = [side.files for side in self._sides]
        self._copies = DerivedOfEach()
        self._by_class: dict[int, float] = {}
        self.fixed_shapes = False
        self.parts[X] = Part(Role.VOLUME)
        sampled = self._sample_headers(skips)
        self._sampled_grids = [image.grid for image, _ in sampled]
        if reader.channels is None and sampled:
            [(usual, _)] = Counter(image.channels for image, _ in sampled).most_common(1)
            self.reader = dataclasses.replace(reader, channels=usual)
        if masks:
            self._use_masks(masks, [mask for _, mask in sampled if mask])
        self._declare_shapes()
        if function := reader.own_format.reader:
            self._try_function(function.given)

    def _reader_of(self, side: CaseTable) -> VolumeReader:
        return self.reader if side is self._cases else self.reader.of_masks()

    def _try_function(self, function: object) -> None:
        """Note what `reader` makes of some samples. It may rest on values its digest misses."""
        some = self.paths.spread(_MOST_DECODED)
        made = read_good(lambda at: digest_of(self.load(at, ReadContext())), some, self.key)
        self.reader = dataclasses.replace(self.reader, maker=(digest_of(function), *made.values()))

    def _use_masks(self, masks: Masks, headers: list[Header]) -> None:
        ignored = masks.ignore_index
        are_small = headers and all(header.dtype == np.uint8 for header in headers)
        usual = np.dtype(np.uint8 if are_small and 0 <= (ignored or 0) < 256 else np.int32)
        self.masks = masks._replace(dtype=usual if masks.dtype is None else masks.dtype)
        self.class_names = masks.class_names
        void = NO_CLASS if ignored is None else ignored
        self.parts[Y] = Part(Role.VOLUME_MASK, pad_value=ignored, usual_pad_value=0, void=void)
        self._by_class = weights_by_class(masks.class_weight, ignored)

    def _declare_shapes(self) -> None:
        shapes = {sample_grid(grid, self.reader.spacing).shape for grid in self._sampled_grids}
        varying = tuple(axis for axis in _SPACE if len({shape[axis] for shape in shapes}) > 1)
        self.parts = dict(self.parts)
        for path in (X, Y) if self.masks else (X,):
            self.parts[path] = self.parts[path]._replace(varying=varying)

    def _sample_headers(self, skips: bool) -> list[tuple[Header, Header | None]]:
        """The headers of some samples. What does not fit together is refused at once."""
        sampled: list[tuple[Header, Header | None]] = []
        files = 0
        is_own = self.reader.own_format.reader is not None
        for index in self.paths.spread(_MOST_DECODED if is_own else _MOST_SAMPLED):
            files += len(self._cases.file_numbers(index))
            if sampled and files > _MOST_FILES_SAMPLED:
                break
            try:
                headers = [
                    self._reader_of(side).header(side.storage, scan)
                    for side in self._sides
                    for scan in side[index]
                ]
            except Exception as error:
                if not blames_sample(error):  # A bad file is reported when it is read.
                    raise
                continue
            try:
                sampled.append(self._fitted_together(index, headers))
            except DataError as error:
                if not skips:
                    error.fixes += (Fix("on_error", '"skip"', "to leave such samples out"),)
                    raise error.within(f"Could not read {self.key(index)!r}: ") from None
        return sampled

    def _fitted_together(self, index: int, headers: list[Header]) -> tuple[Header, Header | None]:
        own, mask = headers[0].grid, headers.pop() if self.masks else None
        sample_grid(own, self.reader.spacing)
        for scan, header in zip(self._cases[index], headers, strict=True):
            with naming(scan, "channel"):
                turn_onto(header.grid, own)
        if mask:
            with naming(self._sides[1][index][0], "mask"):
                check_one_channel(mask.channels)
                turn_onto(mask.grid, own)
        channels = sum(header.channels for header in headers)
        self.reader.check_channels(channels)
        return headers[0]._replace(channels=channels), mask

    # Whole samples.

    def load(self, index: int, reading: ReadContext) -> Tree:
        voxels, own = self._image(index, reading.notices)
        return (voxels, self._mask(index, own)) if self.masks else voxels

    def _image(
        self, index: int, notices: dict[str, str], is_narrow: bool = False
    ) -> tuple[Array, Grid]:
        storage, scans = self._cases.storage, self._cases[index]
        voxels, own = self._cases.files.access(
            lambda _: self.reader.image(storage, scans, is_narrow), scans[0].files[0]
        )
        note_nan(voxels, notices, lambda: self.key(index))
        return voxels, own

    def _mask(self, index: int, own: Grid, is_narrow: bool = False) -> Array:
        masks = self._sides[1]
        [scan] = masks[index]
        return masks.files.access(
            lambda _: self.reader.mask(masks.storage, scan, own, self._mask_dtype, is_narrow),
            scan.files[0],
        )

    @property
    def _mask_dtype(self) -> np.dtype[Any]:
        assert self.masks and self.masks.dtype is not None
        return self.masks.dtype

    def assemble(self, index: int | Array, loaded: Tree) -> Sample:
        if not self.masks:
            return super().assemble(index, loaded)
        return loaded[0], loaded[1], None

    def finishing(self) -> object:
        return self._by_class or None

    def finish(self, batch: Sample, allocate: Allocate) -> Sample:
        """Add the weights of the voxels. They are made last, to follow whatever moved the mask."""
        if not self._by_class:
            return batch
        return batch[0], batch[1], pixel_weights(batch[1], 3, self._by_class, allocate)

    def finished_axes(self, axes: Axes) -> Axes:
        return {**axes, WEIGHTS: axes.get(Y, ())} if self._by_class else axes

    # Scenes.

    def case_name(self, index: int) -> str:
        """The stem of a sample's files, without the suffix of a channel."""
        return str(self._cases.names[index])

    def grids(self, index: int) -> tuple[Grid, Grid]:
        """The grid that a sample has, and the one that its first scan is stored on."""
        own = self.reader.header(self._cases.storage, self._cases[index][0]).grid
        return sample_grid(own, self.reader.spacing), own

    def header(self, index: int) -> Header:
        """The header of a sample's first scan, with the channels of all."""
        headers = [self.reader.header(self._cases.storage, scan) for scan in self._cases[index]]
        return headers[0]._replace(channels=sum(header.channels for header in headers))

    def files_of(self, index: int) -> list[str]:
        """The files of a sample's scans, without its mask."""
        return self._cases.files.spelled(self._cases.file_numbers(index))

    def voxel_spacing(self, index: int) -> tuple[float, ...]:
        return tuple(self.grids(index)[0].spacing.tolist())

    def scene_shape(self, index: int) -> tuple[int, ...]:
        if self.reader.own_format.reader:  # The copy spares it a second call.
            return super().scene_shape(index)
        return self.grids(index)[0].shape

    def open_scene(self, index: int) -> Scene:
        notices: dict[str, str] = {}
        grids = functools.cache(lambda: self.grids(index))
        stamps = [side.stamps(index) for side in self._sides]

        def raster_of(side: CaseTable) -> Raster:
            scans, is_mask = side[index], side is not self._cases
            is_own = self._reader_of(side).own_format.takes
            are_plain = all(may_be_plain(side.storage, it) and not is_own(it.path) for it in scans)
            if are_plain and (in_place := self._in_place(side, index, *grids(), notices)):
                return in_place

            def decode() -> Array:
                if is_mask:
                    return self._mask(index, grids()[1], is_narrow=True)
                return self._image(index, notices, is_narrow=True)[0]

            # A mask is laid on the grid of its image, so its copy rests on both.
            what = self._decoding(), stamps if is_mask else stamps[:1]
            store = self._copies.of(side.storage, scans[0].files[0])
            narrow = decoded_once(store, what, decode, notices)
            return Widened(narrow, self._mask_dtype if is_mask else np.float32)

        x = raster_of(self._cases)
        return Scene(x, raster_of(self.masks.cases) if self.masks else None, notices)

    def _in_place(
        self, side: CaseTable, index: int, grid: Grid, own: Grid, notices: dict[str, str]
    ) -> Raster | None:
        upright = Turn.between(own, grid).of_grid(own)
        if upright.shape != grid.shape or not np.array_equal(upright.affine, grid.affine):
            return None
        files, is_mask = [], side is not self._cases
        for number, scan in enumerate(side[index]):
            role = "channel" if number else ""
            with naming(scan, "mask" if is_mask else role):
                if (file := plain_file(side.storage, scan, own)) is None:
                    return None
                if is_mask:
                    check_one_channel(file.layout.header.channels)
            files.append(file)
        if is_mask:
            as_classes = functools.partial(class_numbers, dtype=self._mask_dtype)
            return InPlace(files, grid, self._mask_dtype, "mask", as_classes)

        def noting_nan(voxels: Array) -> Array:
            note_nan(voxels, notices, lambda: self.key(index))
            return voxels

        raster = InPlace(files, grid, np.float32, convert=noting_nan)
        self.reader.check_channels(raster.shape[3])
        return raster

    # Options, files and the cache.

    def decode_options(self) -> dict[str, Any]:
        return {"spacing": self.reader.spacing}

    def with_decoding(self, changes: Mapping[str, Any]) -> Self:
        source = copy.copy(self)
        spacing = checked_spacing(changes.get("spacing", self.reader.spacing))
        source.reader = dataclasses.replace(self.reader, spacing=spacing)
        source._declare_shapes()
        return source

    def _decoding(self) -> tuple[object, object]:
        masks = self.masks and self._mask_dtype.name
        return (self.reader.decoding(), masks), self.reader.libraries()

    def cache_keys(self, indices: Array, reading: ReadContext) -> Sequence[bytes | None]:
        keys = []
        for index in indices.tolist():
            versions = [version for side in self._sides for version in side.versions(index)]
            known = [version for version in versions if version]
            names = b"//".join(version.partition(b"\0")[0] for version in known)
            keys.append(names + b"\0" + b" ".join(known) if known == versions else None)
        return keys

    def expect(self, indices: Array, reading: ReadContext) -> None:
        """Fetch nothing ahead, since scans are large, and patches come from copies."""

    def signature(self) -> Signature:
        if not self.masks:
            return super().signature()
        return {**super().signature(), "mask classes": self.masks.ignore_index}
