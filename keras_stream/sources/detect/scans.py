"""The call for a folder of scans: with masks in one of the usual layouts, with classes, or bare."""

import os
import re
from typing import Any

import numpy as np

from keras_stream.sources.detect import layouts
from keras_stream.sources.detect.call import Call, OpenCall, RunOptions
from keras_stream.sources.detect.found import given
from keras_stream.sources.detect.scan_files import dicom_among
from keras_stream.sources.volumes import challenge
from keras_stream.sources.volumes.cases import MASK_STEM, MASK_WORD
from keras_stream.sources.volumes.scans import Scan, is_nifti
from keras_stream.storage.local import Storage

_MOST_CHANNELS = 8
_CASE_NUMBER = re.compile(r"\d\d")


def open_scans(storage: Storage, path: str, options: RunOptions) -> tuple[OpenCall, str | None]:
    """The scans in a folder, and the folder of their masks if they have any."""
    images, masks = challenge_folders(storage, path) or _folders(storage, path)
    stems = _stems(storage, images)
    if masks:
        suffixes = given(mask_suffix=layouts.mask_suffix(stems, _stems(storage, masks)))
    else:
        suffixes = _suffixes_in_one_folder(stems) or _names_in_each_folder(storage, images, stems)
        masks = images if suffixes else None
    call = Call.of("VolumeSequence", images, *filter(None, [masks]), **suffixes)
    opened = call.run(options)
    if not masks and _are_in_classes(storage, images, opened):
        opened.source.close()
        opened = call.with_options(labels="inferred").run(options)
    return opened, masks


def challenge_folders(storage: Storage, path: str) -> tuple[str, str | None] | None:
    """The folders of images and masks, for the root or a folder of a set like nnU-Net's."""
    if challenge.is_challenge_folder(path):
        root, name = os.path.split(path.rstrip("/" + os.sep))
        masks = os.path.join(root, name.replace("images", "labels"))
        return path, masks if name.startswith("images") and storage.is_folder(masks) else None
    return next(iter(challenge.sets_in(storage, path).values()), None)


def _folders(storage: Storage, path: str) -> tuple[str, str | None]:
    if pair := layouts.paired_folders(storage, path, layouts.SCANS):
        return storage.join(path, pair[0]), storage.join(path, pair[1])
    return path, layouts.masks_beside(storage, path, layouts.SCANS)


def _stems(storage: Storage, folder: str) -> set[str]:
    """The stems of the NIfTI files below a folder."""
    names = filter(is_nifti, layouts.some_files(storage, folder, None))
    return {Scan(name, (name,)).stem for name in names}


def _suffixes_in_one_folder(stems: set[str]) -> dict[str, Any]:
    """The options for masks that lie beside their images, as `a_seg` does beside `a_t1`, `a_t2`."""
    for mask in filter(None, map(MASK_STEM.fullmatch, sorted(stems))):
        case, suffix = mask.groups()
        if case in stems:
            return {"mask_suffix": suffix}
        others = (stem for stem in stems - {mask.string} if stem.startswith(case + suffix[0]))
        if channels := sorted(stem.removeprefix(case) for stem in others):
            return {"channel_suffixes": channels, "mask_suffix": suffix}
    return {}


def _names_in_each_folder(storage: Storage, folder: str, stems: set[str]) -> dict[str, Any]:
    """The options for a folder for each patient, with `mask.nii` beside a series or `ct.nii`."""
    masks = list(filter(MASK_WORD.fullmatch, stems))
    channels = sorted(stems.difference(masks))
    if len(masks) != 1 or len(channels) > _MOST_CHANNELS or any(map(_CASE_NUMBER.search, channels)):
        return {}
    if channels:
        return {"channel_suffixes": channels, "mask_suffix": masks[0]}
    has_series = dicom_among(storage, list(layouts.some_files(storage, folder, None)))
    return {"mask_suffix": masks[0]} if has_series else {}


def _are_in_classes(storage: Storage, folder: str, opened: OpenCall) -> bool:
    """False if the subfolders are more likely those of patients or series."""
    _, names = layouts.files_and_folders(storage, folder)
    source = opened.source
    if not 2 <= len(names) <= len(source) / 2 or any(map(_CASE_NUMBER.search, names)):
        return False
    starts = tuple(storage.join(folder, name) + os.sep for name in names)
    return all(path.startswith(starts) for path in source.file_paths(np.arange(len(source))) or ())
