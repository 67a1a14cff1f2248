"""Which scans make up each sample: its channels, and its mask."""

import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_stream._util.checks import counted, some_of
from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError, DataError, Fix
from keras_stream.sources.images.pairing import pair_by_stem
from keras_stream.sources.volumes.scans import Scan, is_nifti
from keras_stream.storage.local import Storage
from keras_stream.storage.odd_files import refuse_unless
from keras_stream.storage.paths import PathTable

MASK_WORD = re.compile("seg|segmentation|mask|label|labels|gt", re.IGNORECASE)
MASK_STEM = re.compile(f"(.+?)([-_.](?:{MASK_WORD.pattern}))", re.IGNORECASE)
_NUMBERED = re.compile(r"(.+)_(\d{4})")
_BOUNDARY = re.compile(r"[-_. /\\]")
_MOST_NUMBERED_CHANNELS = 32


class Case(NamedTuple):
    """One sample."""

    name: str
    """Its stem, without the suffix of a channel."""
    scans: tuple[Scan, ...]

    @classmethod
    def of(cls, scans: Sequence[Scan], suffix: str = "") -> "Case":
        """Several scans are named by what their stems start with, or else by their folder."""
        name = scans[0].stem.removesuffix(suffix)
        if len(scans) > 1 and not suffix:
            shared = os.path.commonprefix([scan.stem + "_" for scan in scans])  # noqa: RUF071
            name = shared[: max((cut.start() for cut in _BOUNDARY.finditer(shared)), default=0)]
        return cls(name or os.path.basename(os.path.dirname(scans[0].path)), tuple(scans))


class CaseTable:
    """The scans of all samples, in a few arrays that the workers share."""

    def __init__(self, storage: Storage, cases: Sequence[Case]) -> None:
        scans = [scan for case in cases for scan in case.scans]
        self.storage = storage
        self.paths = PathTable.from_list(storage, [case.scans[0].path for case in cases])
        self.files = PathTable.from_list(storage, [file for scan in scans for file in scan.files])
        self.names = np.array([case.name for case in cases])
        self._scan_paths = PathTable.from_list(storage, [scan.path for scan in scans])
        self._first_scans = np.cumsum([0, *(len(case.scans) for case in cases)])
        self._first_files = np.cumsum([0, *(len(scan.files) for scan in scans)])

    def __getitem__(self, index: int) -> list[Scan]:
        return [
            Scan(
                self._scan_paths[scan],
                tuple(self.files.spelled(np.arange(*self._first_files[scan : scan + 2]))),
            )
            for scan in range(*self._first_scans[index : index + 2])
        ]

    def file_numbers(self, index: int) -> Array:
        return np.arange(*self._first_files[self._first_scans[index : index + 2]])

    def versions(self, index: int) -> list[bytes | None]:
        return self.files.versions(self.file_numbers(index))

    def stamps(self, index: int) -> list[tuple[bytes, bytes]]:
        """The versions with bare names, which do not depend on the other files in the table."""
        parts = ((version or b"").partition(b"\0") for version in self.versions(index))
        return [(os.path.basename(name), stamp) for name, _, stamp in parts]


def numbered_suffixes(
    scans: Sequence[Scan], masks: Sequence[Scan], mask_suffix: str, is_nnunet: bool, is_known: bool
) -> tuple[str, ...]:
    """The suffixes `_0000`, `_0001` and so on, if they stand for channels as in nnU-Net.

    They may as well number the patients, so the masks, the layout or earlier data must show it.
    """
    found = [numbered for scan in scans if (numbered := _NUMBERED.fullmatch(scan.stem))]
    numbers = {int(numbered[2]) for numbered in found}
    if len(found) < len(scans) or min(numbers) or max(numbers) >= _MOST_NUMBERED_CHANNELS:
        return ()
    suffixes = tuple(f"_{number:04}" for number in range(max(numbers) + 1))
    names = {numbered[1] for numbered in found}
    if masks:
        return suffixes if any(own.stem.removesuffix(mask_suffix) in names for own in masks) else ()
    has_ids = all(re.search(r"\d", name) for name in names)
    if is_known or (is_nnunet and (has_ids or len(names) > 1)):
        return suffixes
    if len(suffixes) > 1 and len(scans) == len(names) * len(suffixes) and has_ids:
        raise ArgumentError(
            f"{some_of(scan.path for scan in scans[:2])} may be two channels of one sample, or two "
            "samples.",
            Fix("channel_suffixes", repr(list(suffixes)), "if they are channels"),
            Fix("channel_suffixes", "[]", "if each is a sample"),
        )
    return ()


def check_no_masks_among(scans: Sequence[Scan]) -> None:
    """Refuse to take files that are named as masks for samples like the others."""
    masks = [
        scan.path
        for scan in scans
        if MASK_WORD.fullmatch(scan.stem) or MASK_STEM.fullmatch(scan.stem)
    ]
    if 0 < len(masks) < len(scans):
        raise ArgumentError(
            f"Among the scans are {some_of(masks)}, which are named as masks. To train on them, "
            "pass the folder as `masks` too, with `mask_suffix`.",
            Fix("channel_suffixes", '["_t1", "_t2"]', "to name the images of each sample"),
            Fix("channel_suffixes", "[]", "if each file is a sample"),
        )


def group_channels(scans: Sequence[Scan], suffixes: Sequence[str], skips: bool) -> list[Case]:
    """A case for each name that has all of the suffixes. Scans with none are other kinds."""
    if not suffixes:
        return [Case.of([scan]) for scan in scans]
    longest_first = sorted(suffixes, key=len, reverse=True)
    groups: dict[tuple[str, str], dict[str, Scan]] = defaultdict(dict)
    for scan in scans:
        if (suffix := next(filter(scan.stem.endswith, longest_first), None)) is not None:
            group = groups[os.path.dirname(scan.path), scan.stem.removesuffix(suffix)]
            if group.setdefault(suffix, scan) is not scan:
                raise DataError(f"{group[suffix].path!r} and {scan.path!r} are the same channel.")
    whole = [group for group in groups.values() if len(group) == len(suffixes)]
    if not groups:
        raise DataError(
            f"No scan has a stem that ends in one of the channels' suffixes {list(suffixes)}. "
            f"Found {some_of(scan.path for scan in scans)}."
        )
    if lacking := [group for group in groups.values() if len(group) < len(suffixes)]:
        absent = [suffix for suffix in suffixes if suffix not in lacking[0]]
        refuse_unless(
            skips if whole else None,
            f"Channels are missing for {counted(len(lacking), 'sample')}, such as "
            f"{some_of(absent)} beside {next(iter(lacking[0].values())).path!r}.",
        )
    return [Case.of([group[suffix] for suffix in suffixes], suffixes[0]) for group in whole]


def pair_cases(
    cases: Sequence[Case],
    masks: Sequence[Scan],
    storages: tuple[Storage, Storage],
    image_suffix: str,
    mask_suffix: str,
    skips: bool,
) -> tuple[list[Case], list[Scan]]:
    """Find each case's mask by the rule for images, or else by the folders above a series."""
    if pairs := _pair_by_folder(cases, masks, mask_suffix, skips):
        return pairs

    def as_file(case: Case) -> str:
        first = case.scans[0]
        if image_suffix or len(case.scans) == 1:
            return first.as_file
        return os.path.join(os.path.dirname(first.path), case.name + ".nii")

    by_file = {as_file(case): case for case in cases}
    if len(by_file) < len(cases):
        twice = next(case for case in cases if by_file[as_file(case)] is not case)
        raise DataError(f"Several samples are named {twice.name!r}, so they cannot be paired.")
    mask_by_file = {mask.as_file: mask for mask in masks}
    tables = map(PathTable.from_list, storages, (list(by_file), list(mask_by_file)))
    images, targets = pair_by_stem(next(tables), next(tables), image_suffix, mask_suffix, skips)
    return (
        [by_file[path] for path in images.all()],
        [mask_by_file[path] for path in targets.all()],
    )


def _pair_by_folder(
    cases: Sequence[Case], masks: Sequence[Scan], mask_suffix: str, skips: bool
) -> tuple[list[Case], list[Scan]] | None:
    """Scanners name the folders of series, so a folder above must say whose each one is.

    It has the name of a mask, or of the mask's folder. `None` if that is not how these are named.
    """
    masks = [mask for mask in masks if is_nifti(mask.path) and mask.stem.endswith(mask_suffix)]
    mask_paths = {mask.path for mask in masks}
    cases = [case for case in cases if case.scans[0].path not in mask_paths]
    stems = [mask.stem.removesuffix(mask_suffix) for mask in masks]
    names = {case.name for case in cases}
    if any(case.scans[0].is_named for case in cases) or not names.isdisjoint(stems):
        return None
    owners: dict[str, set[Scan]] = defaultdict(set)
    for mask, stem in zip(masks, stems, strict=True):
        for mark in filter(None, (stem, os.path.basename(os.path.dirname(mask.path)))):
            owners[mark].add(mask)
    folders = [re.split(r"[/\\]", case.scans[0].path) for case in cases]
    common = len(os.path.commonprefix(folders)) if len(cases) > 1 else 0  # noqa: RUF071
    claims = [
        {mask for mark in own[common:] if len(owners[mark]) == 1 for mask in owners[mark]}
        for own in folders
    ]
    claimed = Counter(mask for own in claims for mask in own)
    if not claimed:
        return None
    for case, own in zip(cases, claims, strict=True):
        if len(own) > 1 or any(claimed[mask] > 1 for mask in own):
            rivals = [
                one.scans[0].path for one, its in zip(cases, claims, strict=True) if its & own
            ]
            raise DataError(
                f"The folders of {some_of(rivals)} do not tell which series belongs to "
                f"{some_of(sorted(mask.path for mask in own))}. List the pairs, as in "
                "`VolumeSequence([[series], ...], [mask, ...])`.",
                Fix("image_suffix", purpose=f"to choose a series by its name, as {case.name!r}"),
            )
    alone = [case.scans[0].path for case, own in zip(cases, claims, strict=True) if not own]
    if alone := alone + [mask.path for mask in masks if mask not in claimed]:
        refuse_unless(skips, f"No partner for {counted(len(alone), 'scan')}: {some_of(alone)}.")
    paired = [case for case, own in zip(cases, claims, strict=True) if own]
    return paired, [mask for own in claims for mask in own]


def check_same_order(cases: Sequence[Case], masks: Sequence[Scan]) -> None:
    """Refuse lists whose names show that a mask stands beside another case than its own."""
    if len(cases) != len(masks):
        raise ArgumentError(
            f"`masks` must list one mask for each of the {len(cases):,} lists of channels. Found "
            f"{len(masks):,}."
        )
    owners: dict[str, set[int]] = defaultdict(set)
    for number, case in enumerate(cases):
        for mark in (case.name, os.path.dirname(case.scans[0].path) + os.sep):
            owners[mark].add(number)
    for number, mask in enumerate(masks):
        stem = mask.stem + "_"
        beginnings = [stem[: cut.start()] for cut in _BOUNDARY.finditer(stem)][::-1]
        marks = itertools.chain(beginnings, [os.path.dirname(mask.path) + os.sep])
        named = next((owners[mark] for mark in marks if mark in owners), {number})
        if number not in named:
            raise DataError(
                f"The mask {mask.path!r} is listed for {cases[number].scans[0].path!r}, but seems "
                f"to belong to {cases[min(named)].scans[0].path!r}. List both in one order."
            )
