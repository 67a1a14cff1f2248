"""Opens scans: in folders, in lists or by patterns, with masks or with labels."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from keras_stream._util.checks import check_class_names, check_kind, is_integer
from keras_stream.columns.labels.held import Labels
from keras_stream.columns.labels.kind import LabelKind
from keras_stream.columns.labels.options import CLASS_MODES
from keras_stream.errors import ArgumentError, ArgumentTypeError
from keras_stream.formats import nifti
from keras_stream.loader.parent.options import Options
from keras_stream.media.volume.grids import checked_spacing, library
from keras_stream.sources.arguments import WITHOUT_KERAS, Caller, file_options
from keras_stream.sources.files.like import INFERRED, are_inferred
from keras_stream.sources.files.listed import ListOptions
from keras_stream.sources.files.user_reader import UserReader
from keras_stream.sources.images.pair_folders import find_pair_splits
from keras_stream.sources.keywords import (
    CommonKeywords,
    FileKeywords,
    LabelKeywords,
    MoreKeywords,
    UserRead,
    pick,
)
from keras_stream.sources.opened import Opened
from keras_stream.sources.splits import Splits
from keras_stream.sources.volumes import challenge
from keras_stream.sources.volumes.cases import (
    Case,
    CaseTable,
    check_no_masks_among,
    check_same_order,
    group_channels,
    numbered_suffixes,
    pair_cases,
)
from keras_stream.sources.volumes.finding import Finder, Found
from keras_stream.sources.volumes.own_format import OwnFormat
from keras_stream.sources.volumes.reader import VolumeReader
from keras_stream.sources.volumes.scans import SCAN_FILES
from keras_stream.sources.volumes.source import Masks, VolumeSource
from keras_stream.sources.volumes.tables import TableOfScans, TableReading, find_rows, is_table
from keras_stream.storage.choice import storage_for
from keras_stream.storage.listing import as_path, check_folder
from keras_stream.storage.split_names import TRAIN
from keras_stream.storage.split_search import SplitSearch, entries_of


class MoreVolumeKeywords(LabelKeywords, FileKeywords, MoreKeywords):
    """The `**options` of `VolumeSequence`."""


class VolumeKeywords(MoreVolumeKeywords, CommonKeywords):
    """The `**options` of its opener."""


@dataclasses.dataclass(frozen=True)
class VolumeRecipe:
    """How the scans of a `VolumeSequence`, and their masks or labels, are found."""

    channel_suffixes: tuple[str, ...] | None
    """`None` leaves it to the names whether they are numbered as in nnU-Net."""
    image_suffix: str
    mask_suffix: str
    ignore_index: int | None
    class_weight: Any
    listing: ListOptions
    finder: Finder
    are_numbered: bool = False
    """True once the first data has turned out to have numbered channels."""
    table: TableReading | None = None
    """How the first data was read, if that was a table."""

    def open(
        self,
        images: Any,
        masks: Any,
        labels: Any,
        listing: ListOptions,
        reader: VolumeReader,
        options: Options,
        original: VolumeSource | None = None,
    ) -> "Opened[VolumeRecipe]":
        skips, by_folder = options.skips, are_inferred(labels)
        table = images if isinstance(images, TableOfScans) else None
        if table:
            chosen = (self.image_suffix,) if self.image_suffix else self.channel_suffixes or ()
            found = find_rows(table, self.finder, chosen, skips)
        elif by_folder:
            found, classes = self._by_class(images, listing, skips, original is not None)
        else:
            found = self.finder.find("images", images, skips)
        targets = None if masks is None else self.finder.of_masks().find("masks", masks, skips)
        suffixes = self._suffixes(found, targets)
        cases = found.cases or group_channels(found.scans, suffixes, skips)
        paired, held, weights = None, None, None
        if targets:
            cases, paired = self._masks(found, cases, targets, suffixes, listing, skips, original)
        elif by_folder:
            held, weights = _of_classes(cases, classes, listing), listing.read_weights(len(cases))
        elif labels is not None or listing.sample_weight is not None:
            listed = listing.read([case.scans[0].files[0] for case in cases], labels, SCAN_FILES)
            held, weights = listed.labels, listed.weights
        source = VolumeSource(CaseTable(found.storage, cases), reader, paired, held, weights, skips)
        source.verbose = listing.verbose
        source.origin = table.contents.files.origin if table else None
        are_numbered = self.are_numbered or suffixes[:1] == ("_0000",)
        kept = dataclasses.replace(
            self,
            listing=listing.for_other_files(),
            are_numbered=are_numbered,
            table=table.reading if table else self.table,
        )
        if not (suffixes or found.cases):  # Each file is a sample, also in other data.
            kept = dataclasses.replace(kept, channel_suffixes=())
        return Opened(source, options, kept)

    def like(
        self,
        original: VolumeSource,
        options: Options,
        data: Any,
        masks: Any = None,
        labels: Any = INFERRED,
        *,
        sample_weight: Any = None,
        directory: Any = None,
    ) -> "Opened[VolumeRecipe]":
        is_inferred = are_inferred(labels)
        if self.table and is_table(data):
            if not (is_inferred or labels is None):
                raise ArgumentError("A table has its own labels, so `labels` may only be None.")
            data = self.table.like(data, directory, is_inferred, self.finder)
            labels = data.contents.labels
            sample_weight = data.contents.weights if sample_weight is None else sample_weight
        elif directory is not None or is_table(data):
            raise ArgumentError(
                "`like` reads a table, and takes its `directory`, only if the original sequence "
                "came from `from_table`. Pass a folder or a list of scans alone."
            )
        elif is_inferred:
            labels = INFERRED if self._may_have_classes(data) else None
        elif labels is not None and not self.listing.kinds:
            raise ArgumentError("The original sequence has no `labels`, so `like` takes none.")
        if masks is not None and not original.masks:
            raise ArgumentError("The original sequence has no `masks`, so `like` takes none.")
        if masks is None and original.masks and self.finder.is_folder(data):
            data, masks = self.finder.images_and_masks_in(as_path("data", data), self.mask_suffix)
        _check_targets(masks, labels, sample_weight)
        listing = self.listing.for_other_files(labels is not None, sample_weight, options.skips)
        return self.open(data, masks, labels, listing, original.reader, options, original)

    def _may_have_classes(self, data: Any) -> bool:
        """After a table, subfolders are those of patients, unless all are named as classes."""
        kind = self.listing.kinds.get(None)
        names = kind.class_names if kind and kind.mode in CLASS_MODES else None
        if not (names and self.finder.is_folder(data)):
            return False
        if not self.table:
            return True
        entries = entries_of(self.finder.storage(folder := as_path("data", data)), folder)
        folders = {name for name, is_folder in entries if is_folder}
        return bool(folders) and folders <= set(names)

    def _by_class(
        self, folder: Any, listing: ListOptions, skips: bool, is_like: bool
    ) -> tuple[Found, dict[str, int] | None]:
        """The scans in class folders, and the class of each file. `listing` learns the names."""
        walk = self.finder.listing(folder, skips)
        numbers: Any
        if is_like:
            known, are_chosen = listing.kinds[None].class_names, listing.class_names is not None
            paths, numbers = walk.by_known_class(known or [], are_chosen)
        else:
            paths, numbers, names = walk.by_class(listing.class_names)
            mode = "int" if listing.label_mode == "auto" else listing.label_mode
            if mode is None:
                numbers = None
            else:
                labels = Labels.of_classes(numbers, names, mode)
                listing.kinds[None] = LabelKind.of_folder(labels, by_name=True)
        files = paths.all()
        found = Found(paths.storage, self.finder.scans(walk.directory, paths.storage, files))
        return found, None if numbers is None else dict(zip(files, numbers.tolist(), strict=True))

    def _suffixes(self, found: Found, masks: Found | None) -> tuple[str, ...]:
        if found.cases:
            return ()
        if self.image_suffix:
            return (self.image_suffix,)
        if self.channel_suffixes is not None:
            return self.channel_suffixes
        if not (masks or found.is_list):
            check_no_masks_among(found.scans)
        folders = {os.path.dirname(scan.path) for scan in found.scans}
        is_nnunet = all(map(challenge.is_challenge_folder, folders))
        others = masks.scans if masks else []
        marked = {own for own in others if self.mask_suffix and own.stem.endswith(self.mask_suffix)}
        images = [scan for scan in found.scans if scan not in marked] or found.scans
        return numbered_suffixes(images, others, self.mask_suffix, is_nnunet, self.are_numbered)

    def _masks(
        self,
        found: Found,
        cases: list[Case],
        targets: Found,
        suffixes: tuple[str, ...],
        listing: ListOptions,
        skips: bool,
        original: VolumeSource | None,
    ) -> tuple[list[Case], Masks]:
        masks = targets.scans
        if found.cases and targets.is_list:
            check_same_order(cases, masks)
        else:
            storages, suffix = (found.storage, targets.storage), "".join(suffixes[:1])
            cases, masks = pair_cases(cases, masks, storages, suffix, self.mask_suffix, skips)
        table = CaseTable(targets.storage, [Case.of([mask]) for mask in masks])
        if original and original.masks:
            return cases, original.masks._replace(cases=table)
        told = challenge.classes_beside(targets.storage, os.path.dirname(masks[0].path))
        ignored = told.ignored if self.ignore_index is None else self.ignore_index
        names = check_class_names(listing.class_names) or told.names
        return cases, Masks(table, ignored, self.class_weight, names)


def _of_classes(
    cases: list[Case], classes: dict[str, int] | None, listing: ListOptions
) -> Labels | None:
    if classes is None:
        return None
    kind = listing.kinds[None]
    files = ((file for file in case.scans[0].files if file in classes) for case in cases)
    numbers = np.array([classes[next(own)] for own in files], np.int32)
    return Labels.of_classes(numbers, kind.class_names or [], kind.mode)


def _check_targets(masks: Any, labels: Any, weights: Any) -> None:
    if masks is not None and (labels is not None or weights is not None):
        raise ArgumentError(
            "`masks` do not go with `labels` or `sample_weight`. To weigh voxels, use "
            "`class_weight`; for a label beside each mask, zip two sequences with `ZipSequence`."
        )
    if isinstance(labels, str) and labels != INFERRED:
        raise ArgumentError(
            '`labels` must be "inferred" for class folders, or have one label for each sample. '
            f"Received: labels={labels!r:.200}. A folder of label maps goes into `masks`."
        )


def _checked_suffixes(given: Any) -> tuple[str, ...] | None:
    if given is None:
        return None
    suffixes = tuple(given) if isinstance(given, list | tuple) else (None,)
    if not all(isinstance(own, str) for own in suffixes) or len(set(suffixes)) < len(suffixes):
        raise ArgumentError(
            "`channel_suffixes` must list a different ending of the stem for each channel, such as "
            f'["_t1", "_t2"]. Received: {given!r:.200}.'
        )
    return tuple(nifti.ENDING.sub("", own) for own in suffixes)


def open_volumes(
    images: Any,
    masks: Any = None,
    labels: Any = None,
    spacing: Any = None,
    *,
    channel_suffixes: Sequence[str] | None = None,
    image_suffix: str = "",
    mask_suffix: str = "",
    class_weight: Any = None,
    ignore_index: int | None = None,
    reader: UserRead | None = None,
    caller: Caller = WITHOUT_KERAS,
    **options: Unpack[VolumeKeywords],
) -> Opened[VolumeRecipe]:
    """Open what `VolumeSequence` reads."""
    if "image_size" in options:
        raise ArgumentTypeError(
            "Scans take no `image_size`. Use `spacing` for one resolution, `patches` for parts of "
            "one size, or `transform=ks.augment.Resize(size)` for whole scans of one size."
        )
    checked = caller.check(open_volumes, options)
    library()
    own_format = OwnFormat(UserReader.of(reader))
    voxels = VolumeReader(checked_spacing(spacing), own_format=own_format)
    _check_targets(masks, labels, options.get("sample_weight"))
    check_kind("image_suffix", image_suffix, str, "text")
    check_kind("mask_suffix", mask_suffix, str, "text")
    if image_suffix and channel_suffixes:
        raise ArgumentError("`image_suffix` is for one channel. Give only `channel_suffixes`.")
    if ignore_index is not None and not (is_integer(ignore_index) and abs(ignore_index) < 2**31):
        raise ArgumentError(f"`ignore_index` must be an integer. Received: {ignore_index!r}.")
    if masks is None and (ignore_index is not None or class_weight is not None or mask_suffix):
        raise ArgumentError("`mask_suffix`, `class_weight` and `ignore_index` need `masks`.")
    if masks is not None and options.get("label_mode", "auto") not in ("auto", "int"):
        raise ArgumentError(
            "`label_mode` is for `labels`, and masks are always class numbers. Leave it out, and "
            "use a sparse loss or change the masks in `transform`."
        )
    listing = ListOptions(
        **pick(options, LabelKeywords),
        **pick(options, FileKeywords),
        allow_missing=checked.skips,
        pad_value=checked.pad_value,
    )
    recipe = VolumeRecipe(
        channel_suffixes=_checked_suffixes(channel_suffixes),
        image_suffix=nifti.ENDING.sub("", image_suffix),
        mask_suffix=nifti.ENDING.sub("", mask_suffix),
        ignore_index=ignore_index,
        class_weight=class_weight,
        listing=listing,
        finder=Finder(file_options(options), own_format),
    )
    return recipe.open(images, masks, labels, listing, voxels, checked)


def find_volume_splits(root: Any, options: Mapping[str, Any]) -> Splits:
    storage_options, masks = options.get("storage_options"), options.get("masks")
    path = as_path("root", root)
    storage = storage_for(path, storage_options)
    check_folder(storage, path)
    if masks is None and TRAIN in (sets := challenge.sets_in(storage, path)):
        return Splits(sets)
    kind = OwnFormat(UserReader.of(options.get("reader")), for_masks=True).kind
    if options.get("labels") is not None:
        return Splits(SplitSearch.of_samples(root, kind, storage_options).places())
    suffix = nifti.ENDING.sub("", options.get("mask_suffix", ""))
    return Splits(find_pair_splits(root, masks, suffix, storage_options, kind), ("masks",))
