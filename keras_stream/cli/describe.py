"""Counts, formats and shapes of what was found, as `inspect` reports them."""

import contextlib
import functools
import io
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple, TypeAlias, cast

import numpy as np

from keras_stream._util.progress import progress_bar
from keras_stream._util.trees import TreePath, spell_path
from keras_stream.cli.flags import flag_with
from keras_stream.columns.source import RowSource
from keras_stream.columns.tables.cells import NUMBERS, TEXT, ColumnType
from keras_stream.errors import BAD_FILE, blames_sample
from keras_stream.formats import nifti
from keras_stream.formats.tfrecord.messages import KIND_NAMES
from keras_stream.media.image import decoding
from keras_stream.media.image.files import HEADER_SAMPLE
from keras_stream.media.image.options import ImageOptions
from keras_stream.media.video.frames import Video
from keras_stream.media.volume.grids import library, sample_grid
from keras_stream.media.volume.volume import Header
from keras_stream.parts import Role
from keras_stream.source import Source
from keras_stream.sources.boxes.source import Detection
from keras_stream.sources.detect.files import (
    FEW_HEADERS,
    MANY_HEADERS,
    FoundFiles,
    Headers,
    read_headers,
)
from keras_stream.sources.detect.found import Found
from keras_stream.sources.detect.layouts import (
    AUDIO,
    IMAGES,
    SCANS,
    VIDEO,
    SampleKind,
    kind_by_names,
)
from keras_stream.sources.detect.layouts import TEXT as TEXTS
from keras_stream.sources.detect.shards import FoundShards
from keras_stream.sources.detect.stored import first_raw_sample, image_paths, some_raw_samples
from keras_stream.sources.detect.stores import FoundStore
from keras_stream.sources.detect.tables import FoundTable
from keras_stream.sources.text.opener import ENCODING
from keras_stream.sources.volumes.scans import is_nifti
from keras_stream.sources.volumes.source import VolumeSource
from keras_stream.storage.choice import storage_for
from keras_stream.storage.text import decode_text

Report: TypeAlias = dict[str, Any]

_ARRAY_FILES_READ = 16


def tally(values: Iterable[object]) -> dict[str, int]:
    """How often each value occurs, the commonest first."""
    return dict(Counter(map(str, values)).most_common())


def _ranges(**measures: Sequence[float]) -> dict[str, dict[str, float]]:
    return {
        name: {"min": min(values), "median": float(np.median(values)), "max": max(values)}
        for name, values in measures.items()
        if values
    }


# A file per sample.


class _VideoHeader(NamedTuple):
    """What is known of a video without decoding it."""

    codec: str
    size: str
    frames: int
    seconds: float


def _read_video(file: BinaryIO) -> _VideoHeader:
    with Video(file, lambda pixels, shown: pixels, ImageOptions.max_pixels).opened() as video:
        times, codec = video.seconds(video.timeline().shown), video.codec
        size = f"{codec.height}x{codec.width}"
        return _VideoHeader(codec.name, size, len(times), round(times[-1], 3))


def _count_characters(encoding: str | None, file: BinaryIO) -> int:
    return len(decode_text(file.read(), None, encoding))


def _read_scans(source: VolumeSource, verbose: bool) -> Headers:
    """A DICOM series has a header in each of its files, so fewer of those are looked at."""
    paths, headers = source.paths, Headers([], {})
    is_quick = is_nifti(paths[0]) and not paths.storage.is_remote
    indices = paths.spread(MANY_HEADERS if is_quick else FEW_HEADERS)
    with progress_bar("Reading headers", "scans", len(indices), verbose) as bar:
        for index in indices:
            size = 0
            with contextlib.suppress(*BAD_FILE):
                size = sum(paths.storage.stamp(path)[0] for path in source.files_of(index))
                headers.by_index[index] = source.header(index)
            headers.sizes.append(size)
            bar.update(1)
    return headers


def _describe_scans(headers: list[Header]) -> Report:
    """Only numbers of the grid, as the files store it. Other fields may be about the patient."""
    grids = [header.grid for header in headers]
    upright = np.reshape([sample_grid(grid, None).spacing for grid in grids], (-1, 3)).round(3)
    return {
        "sizes": tally("x".join(map(str, grid.shape)) for grid in grids),
        "spacings": tally("x".join(f"{mm:.4g}" for mm in grid.spacing) + " mm" for grid in grids),
        "orientations": tally("".join(library().aff2axcodes(grid.affine)) for grid in grids),
        "dtypes": tally(header.dtype for header in headers),
        "channels": tally(header.channels for header in headers),
        "ranges": _ranges(
            **{f"mm along {axis}": own for axis, own in zip("xyz", upright.T.tolist(), strict=True)}
        ),
    }


def _extension(path: str, kind: SampleKind) -> str:
    if kind is SCANS:
        return ending[0].lower() if (ending := nifti.ENDING.search(path)) else "DICOM series"
    extension = os.path.splitext(path)[1].lower()
    return extension if extension[1:] and not extension[1:].isdecimal() else "none"


def headers_of(found: FoundFiles) -> Headers:
    """The headers that detection has read, or else those that describe this kind of file."""
    verbose = found.run_options.verbose
    if found.headers is not None:
        return found.headers
    if isinstance(found.whole.source, VolumeSource):
        return _read_scans(found.whole.source, verbose)
    if found.sample_kind is VIDEO:  # Each is read to its end, since it may declare anything.
        return read_headers(found.paths, _read_video, verbose, FEW_HEADERS)
    if found.sample_kind is TEXTS:
        encoding = found.run_options.keywords.get("encoding", ENCODING)
        return read_headers(found.paths, functools.partial(_count_characters, encoding), verbose)
    return read_headers(found.paths, lambda file: None, verbose)


def describe_files(found: FoundFiles, headers: Headers) -> Report:
    source, paths = found.whole.source, found.paths
    report = {
        "samples": len(paths),
        "classes": _class_counts(source),
        "extensions": tally(_extension(paths[at], found.sample_kind) for at in range(len(paths))),
        "looked_at": len(headers.sizes),
        "unreadable": len(headers.sizes) - len(headers.by_index),
        "masks": found.mask_folder,
        "bytes": sum(headers.sizes) * len(paths) // len(headers.sizes),
        **_describe_contents(found, list(headers.by_index.values())),
    }
    if isinstance(source, Detection):
        counts = source.annotations.counts
        report["ranges"] |= _ranges(**{"boxes an image": counts.tolist()})
        report |= {"annotations": source.kind, "boxes": int(counts.sum())}
        report["with_boxes"] = source.wanted.words
    if isinstance(source, VolumeSource):
        report["mask_classes"] = source.class_names if source.masks else None
    if found.huge:
        report["huge"] = len(found.huge)
    return report


def _describe_contents(found: FoundFiles, headers: list[Any]) -> Report:
    if found.sample_kind is IMAGES:
        return {
            "formats": tally(image.format for image in headers),
            "sizes": tally(f"{image.height}x{image.width}" for image in headers),
            "dtypes": tally(image.dtype for image in headers),
            "ranges": _ranges(
                height=[image.height for image in headers], width=[image.width for image in headers]
            ),
        }
    if found.sample_kind is SCANS:
        return _describe_scans(headers)
    if found.sample_kind is AUDIO:
        return {
            "sampling_rates": tally(clip.rate for clip in headers),
            "channels": tally(clip.channels for clip in headers),
            "ranges": _ranges(seconds=[round(clip.frames / clip.rate, 3) for clip in headers]),
        }
    if found.sample_kind is VIDEO:
        return {
            "formats": tally(video.codec for video in headers),
            "sizes": tally(video.size for video in headers),
            "ranges": _ranges(
                frames=[video.frames for video in headers],
                seconds=[video.seconds for video in headers],
            ),
        }
    if found.sample_kind is TEXTS:
        return {"ranges": _ranges(characters=headers)}
    return {"arrays": tally(_array_types(found.whole.source)), "ranges": {}}


def _array_types(source: Source) -> Iterator[str]:
    for sample in some_raw_samples(source, _ARRAY_FILES_READ):
        if not sample:
            yield "unreadable"
        for path, array in sample.items():
            if path[0] == 0:
                yield f"{source.parts[path].name} {array.dtype} {array.shape}".strip()


def _class_counts(source: Source) -> dict[str, int]:
    if not (names := source.class_names) or (isinstance(source, VolumeSource) and source.masks):
        return {}
    classes = source.annotations.classes if isinstance(source, Detection) else source.classes()
    if classes is None:  # Each sample has several.
        counts = np.count_nonzero(source.labels().reshape(len(source), -1), axis=0)
    else:
        counts = np.bincount(classes, minlength=len(names))
    return dict(zip(names, counts.tolist(), strict=False))


# Rows.


def describe_table(found: FoundTable) -> Report:
    source, table = cast(RowSource, found.whole.source), found.table
    paths = {str(path[-1]): path for path in source.parts}
    samples = list(filter(None, some_raw_samples(source, _samples_to_read(found))))
    images, class_names = set(image_paths(source)), found.class_names
    stored = {str(name): form for name, form in source.store.forms.items()}
    missing = {str(name): count for name, count in source.store.bad_counts.items()}
    columns, notes = {}, []
    for name, form in found.forms.items():
        path = paths[name]
        dtype, shape = stored[name].dtype if form.kind == NUMBERS else form.kind, stored[name].shape
        if path in images or source.parts[path].role is Role.AUDIO:
            dtype = "images" if path in images else "audio"
        columns[name] = {
            "dtype": dtype,
            "shape": shape,
            "images": tally(_image_types(samples, path)) if path in images else {},
            "class_names": class_names.get(path) or form.class_names,
            "missing": missing.get(name, 0),
        }
        is_text = samples and form == ColumnType(TEXT) and name not in found.choice.y
        if is_text and kind_by_names([samples[0][path]]):
            notes.append(
                f"To read the files that {name!r} names: {flag_with('--path-column', name)}"
            )
    return {
        "samples": len(source),
        "files": len(table.paths),
        "bytes": sum(table.storage.stamp(path)[0] for path in table.paths),
        "columns": columns,
        "unread": list(found.faults.values()),
        "notes": notes,
    }


def _samples_to_read(found: FoundTable) -> int:
    """Images need many headers. Of other columns, one good row says enough."""
    return HEADER_SAMPLE if image_paths(found.whole.source) else 4


def _image_types(samples: list[dict[TreePath, Any]], path: TreePath) -> Iterator[str]:
    for sample in samples:
        try:
            header = decoding.describe(io.BytesIO(sample[path]))
        except Exception as error:
            if not blames_sample(error):
                raise
        else:
            yield f"{header.format} {header.height}x{header.width} {header.dtype}"


def describe_store(found: FoundStore) -> Report:
    used = {name: found.types[name] for name in (*found.choice.x, *found.choice.y)}
    others = [f"{name} {array.shape}" for name, array in found.types.items() if name not in used]
    is_folder = os.path.isdir(found.path)
    return {
        "samples": len(found.whole.source),
        "files": 1,
        "bytes": None if is_folder else storage_for(found.path).stamp(found.path)[0],
        "columns": {
            name: {"dtype": array.dtype, "shape": array.shape[1:]} for name, array in used.items()
        },
        "unread": list(found.unread.values()),
        "notes": [f"Left out, unless named with --x or --y: {other}" for other in others],
    }


def describe_windows(found: Found) -> Report:
    """For windows and tokens, whose samples all have the same shapes."""
    source, columns = found.whole.source, {}
    for path, value in first_raw_sample(source).items():
        array = np.asarray(value)
        columns[spell_path(path)] = {"dtype": array.dtype.name, "shape": array.shape}
    return {
        "samples": len(source),
        "files": None,
        "bytes": None,
        "columns": columns,
        "unread": [],
        "notes": [],
    }


# Records.


def describe_shards(found: FoundShards) -> Report:
    shards, catalog = found.shards.shards, found.shards.catalog
    return {
        "shards": len(shards.paths),
        "compression": tally(kind or "none" for kind in shards.compressions),
        "samples": catalog.records,
        "damaged": len(shards.problems),
        "bytes": shards.total_bytes,
        "types_stored_in": catalog.stored_in or None,
        "features": {name: _describe_feature(found, name) for name in catalog.names},
    }


def _describe_feature(found: FoundShards, name: str) -> Report:
    catalog, is_untyped = found.shards.catalog, name in found.untyped
    stats = catalog.stats[name]
    feature = None if is_untyped else found.features.get(name)
    images = (f"{kind} {height}x{width} {dtype}" for kind, height, width, dtype, _ in stats.images)
    return {
        "kind": " and ".join(KIND_NAMES[kind] for kind in stats.kinds),
        "dtype": feature and feature.dtype,
        "shape": feature and feature.shape,
        "encoding": feature and feature.encoding,
        "missing": catalog.records - stats.present if stats.missing_at else 0,
        "bytes": [min(stats.sizes), max(stats.sizes)] if stats.sizes else None,
        "candidates": catalog.candidates(name) if is_untyped else None,
        "images": tally(images) if feature and feature.encoding == "image" else None,
        "class_names": found.shards.class_names.get(name),
        "problem": found.faults.get(name),
    }
