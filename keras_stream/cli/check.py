"""`keras-stream check`: finds bad samples, odd dtypes, and duplicates that spoil training."""

import argparse
import contextlib
import dataclasses
import io
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import xxhash

from keras_stream._util.checks import counted
from keras_stream._util.machine import automatic_workers
from keras_stream._util.progress import progress_bar
from keras_stream._util.trees import Array, Shape, Tree
from keras_stream.cli.dataset import check_flags, open_dataset, splits_of, tell_of_splits
from keras_stream.cli.output import emit, explain, shortened
from keras_stream.data.audio.clips import AudioOptions, decode, open_clip
from keras_stream.data.datasets.base import Dataset, StoredSample, tally
from keras_stream.data.datasets.detect import files_left_out
from keras_stream.data.images.options import ImageOptions, mode_for
from keras_stream.data.images.reader import ImageReader
from keras_stream.errors import DataError, warn
from keras_stream.loader.loader import Loader
from keras_stream.loader.options import Options
from keras_stream.source import Reading, Source

Convert = Callable[[Dataset, int, StoredSample], Sequence[bytes | Array]]
"""Gives the content of a sample, to be compared with that of others."""

Types = dict[str, tuple[str, Shape]]
_WHOLE_FILES = ("images", "audio", "video", "bytes")


def as_stored(
    dataset: Dataset, index: int, sample: StoredSample, names: Sequence[str] = ()
) -> list[Any]:
    return [part for name in names or sample.x for part in sample.x[name]]


def _as_file(dataset: Dataset, index: int, sample: StoredSample) -> list[bytes]:
    return [dataset.read(index)]


def _as_audio(
    dataset: Dataset, index: int, sample: StoredSample, options: AudioOptions
) -> list[Array]:
    return [decode(open_clip(io.BytesIO(dataset.read(index))), options, None, lambda peak: None)]


def _as_pixels(
    dataset: Dataset, index: int, sample: StoredSample, options: ImageOptions
) -> list[Any]:
    files = as_stored(dataset, index, sample)
    try:
        return [ImageReader(options, []).decode(file, {}, str) for file in files]
    except DataError:  # It is a good image, but cannot be like those of the other set.
        return files


def _widened(dtype: str) -> str:
    return "float64" if dtype == "int64" else dtype


def _as_floats(dataset: Dataset, index: int, sample: StoredSample) -> list[Any]:
    """In a text file, a column of floats may happen to have only whole numbers."""
    parts = as_stored(dataset, index, sample)
    return [it.astype(float) if getattr(it, "dtype", "") == np.int64 else it for it in parts]


def _only_dtype(types: Types) -> str | None:
    return next(iter(types.values()))[0] if len(types) == 1 else None


def _holds(dataset: Dataset) -> str:
    types, rate = dataset.input_types.values(), dataset.sampling_rate
    parts = [it if it in _WHOLE_FILES else f"{it} {shape}" for it, shape in types]
    held = ", ".join(dict.fromkeys(parts)) + f" in {len(parts)} parts" * (len(parts) > 1)
    return f"{dataset.path!r} holds {held or 'nothing'}" + f" at {rate} Hz" * bool(rate)


def _may_be_equal(one: Types, other: Types) -> bool:
    return len(one) == len(other) and all(
        (dtype, len(shape)) == (other_dtype, len(other_shape))
        and all(a == b or None in (a, b) for a, b in zip(shape, other_shape, strict=True))
        for (dtype, shape), (other_dtype, other_shape) in zip(
            one.values(), other.values(), strict=True
        )
    )


def _converter(dataset: Dataset, target: Dataset) -> Convert | None:
    """How to turn a set's samples into those of `target`, as `pack` would."""

    def only_finds(what: str) -> None:
        warn(f"{_holds(target)}, so a sample of {dataset.path!r} is found only {what}.")

    own, wanted, is_files = dataset.input_types, target.input_types, dataset.layout != "shards"
    if _only_dtype(wanted) == "bytes" and (is_files or _only_dtype(own) == "images"):
        only_finds("if those are the bytes of its file")
        return _as_file if is_files else as_stored
    if is_files and wanted and wanted.keys() < own.keys():  # Some arrays of each npz file.
        fits = _may_be_equal({name: own[name] for name in wanted}, wanted)
        return partial(as_stored, names=list(wanted)) if fits else None
    if len(wanted) != 1:
        return None
    ((dtype, shape),) = wanted.values()
    if _only_dtype(own) == "audio" and dtype in ("float32", "int16") and len(shape) == 2:
        if target.sampling_rate is None:
            only_finds("if it was stored whole, at its own rate")
        options = AudioOptions(target.sampling_rate, mono=shape[1] == 1, dtype=dtype)
        return partial(_as_audio, options=options)
    if _only_dtype(own) == "images" and dtype in ("uint8", "uint16", "float32") and len(shape) == 3:
        only_finds("if it was decoded and resized with the default options, as by `pack --size`")
        size: Any = None if None in shape[:2] else shape[:2]
        return partial(_as_pixels, options=ImageOptions(size, mode_for(shape[2:]), dtype=dtype))
    return None


def converters(first: Dataset, second: Dataset) -> tuple[Convert, Convert] | None:
    """`None`, with a warning, where no sample of one could be recognised in the other."""
    rates = {first.sampling_rate, second.sampling_rate} - {None}
    if len(rates) < 2 and _may_be_equal(first.input_types, second.input_types):
        return as_stored, as_stored
    widened = [
        {n: (_widened(d), s) for n, (d, s) in it.input_types.items()} for it in (first, second)
    ]
    if first.layout == second.layout == "rows" and _may_be_equal(*widened):
        return _as_floats, _as_floats
    if convert := _converter(first, second):
        return convert, as_stored
    if convert := _converter(second, first):
        return as_stored, convert
    warn(
        f"{_holds(first)} and {_holds(second)}, so they cannot be compared for leaks. "
        "Check the data that they were made from."
    )
    return None


_FINDINGS = ("bad", "odd", "conflicts", "leaks", "unchecked")
_MOST_PER_BATCH = 256
# What is kept of each good sample. "shared" is the digest to compare with the other argument's.
_SUMMARY = np.dtype(
    {
        "names": ["index", "own", "shared", "finite", "form", "label"],
        "formats": ["i8", "2u8", "2u8", "?", "O", "O"],
    }
)


@dataclasses.dataclass
class _Summaries(Source):
    """Decodes a sample on a worker, and gives only what is compared."""

    dataset: Dataset
    convert: Convert

    def __post_init__(self) -> None:
        self.stays_here = self.dataset.stays_here

    def __len__(self) -> int:
        return len(self.dataset)

    def key(self, index: int) -> str:
        return self.dataset.key(index)

    def close(self) -> None:
        self.dataset.close()

    def load(self, index: int, reading: Reading) -> Tree:
        dataset, sample = self.dataset, self.dataset.stored(index)
        own = shared = _digest(as_stored(dataset, index, sample))
        if self.convert is not as_stored:
            shared = _digest(self.convert(dataset, index, sample))
        inexact = (
            it for it in sample.arrays if it.dtype.kind in "fc" or it.dtype.name == "bfloat16"
        )
        labels = (_label(it, dataset.class_names.get(name)) for name, it in sample.y.items())
        return {
            "own": own,
            "shared": shared,
            "finite": np.bool_(all(np.isfinite(array).all() for array in inexact)),
            "form": sample.form,
            "label": ", ".join(labels),
        }


def _digest(parts: Iterable[bytes | Array]) -> Array:
    """Of files' bytes and of arrays. A lone file is hashed alike in a folder and in a record."""
    state = xxhash.xxh3_128()
    for part in parts:
        if isinstance(part, np.ndarray) and part.dtype.kind in "OSU":
            items = [it.encode() if isinstance(it, str) else it for it in part.ravel().tolist()]
            part = b"\0".join(items)
        elif isinstance(part, np.ndarray):
            state.update(f"{part.dtype.name} {part.shape}".encode())
            part = part.tobytes()
        state.update(part)
        state.update(b"\0")
    return np.frombuffer(state.digest(), np.uint64)


def _label(value: Any, names: list[str] | None) -> str:
    value = np.asarray(value)
    if names and value.shape == () and value.dtype.kind in "iu" and 0 <= value < len(names):
        return names[int(value)]
    if value.size <= 8:
        return f"{value.tolist()!s:.200}"
    content = repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
    return f"label {xxhash.xxh3_64_hexdigest(content)}"


def _summarise(dataset: Dataset, convert: Convert, workers: Any, bad: list[Any]) -> Array:
    """A row for each good sample. The others are added to `bad`."""
    total = len(dataset)
    rows, good = np.zeros(total, _SUMMARY), np.zeros(total, bool)
    rows["index"] = np.arange(total)
    size = max(1, min(_MOST_PER_BATCH, total // (8 * automatic_workers())))  # Work for all cores.
    reading = Options(size, shuffle=False, workers=workers, on_error="skip")
    with (
        contextlib.closing(Loader(_Summaries(dataset, convert), reading)) as loader,
        progress_bar("Checking", "samples", total) as bar,
    ):
        for batch in loader:
            bad += ({"key": it.key, "reason": it.error} for it in batch.failures)
            for name, column in batch.values[0].items() if batch.values else ():
                # Few of the texts differ, so the rows share them.
                values = list(map(sys.intern, column)) if column.dtype.hasobject else column
                rows[name][batch.rows], good[batch.rows] = values, True
            bar.update(len(batch.rows) + len(batch.failures))
    return rows[good]


def _open(path: str, options: argparse.Namespace) -> list[Dataset]:
    if splits := splits_of(path, options):
        tell_of_splits(
            path, splits, "Each is checked as a set that must share no sample with the others."
        )
    return [open_dataset(split, options) for split in splits or [path]]


def check(options: argparse.Namespace) -> int:
    paths = [options.path] if options.other is None else [options.path, options.other]
    sides = [_open(path, options) for path in paths]
    datasets = [dataset for side in sides for dataset in side]
    check_flags(options, datasets)
    shared = converters(sides[0][0], sides[1][0]) if sides[1:] else None
    report: dict[str, Any] = {"samples": sum(map(len, datasets)), "repeats": 0, "copies": []}
    report |= {name: [] for name in _FINDINGS}
    report["compared"] = shared is not None if sides[1:] else None
    checked = []
    for path, side, convert in zip(paths, sides, shared or (as_stored, as_stored), strict=False):
        group = [(it, _check_one(it, convert, options.workers, report)) for it in side]
        for first, second in itertools.combinations(group, 2):
            report["leaks"] += _leaks(*first, *second, "own")
        report["unchecked"] += files_left_out(path, side)
        checked.append(group)
    for first, second in itertools.product(*checked) if shared else ():
        report["leaks"] += _leaks(*first, *second, "shared")
    report["ok"] = report["compared"] is not False and not any(report[it] for it in _FINDINGS)
    emit(options, report, _lines(report, options))
    return 0 if report["ok"] else 1


def _check_one(dataset: Dataset, convert: Convert, workers: Any, report: dict[str, Any]) -> Array:
    """Add the findings within one set to the report, and return its summaries."""
    for name in dataset.untyped:
        warn(f"{name!r} has no stored dtype. To check its values, pass `--feature`.")
    report["bad"] += [{"key": dataset.path, "reason": why} for why in dataset.faults.values()]
    rows = _summarise(dataset, convert, workers, report["bad"])
    usual = next(iter(tally(rows["form"])), "")
    for row in rows[rows["form"] != usual]:
        report["odd"].append({"key": _key(dataset, row), "found": row["form"], "usual": usual})
    for row in rows[~rows["finite"]]:
        key = _key(dataset, row)
        report["odd"].append({"key": key, "found": "NaN or infinity", "usual": "finite"})
    for group in _duplicates(rows["own"]):
        if len(set(rows["label"][group])) > 1:
            members = [{"key": _key(dataset, row), "label": row["label"]} for row in rows[group]]
            report["conflicts"].append(members)
        else:
            report["repeats"] += len(group) - 1
            report["copies"].append([_key(dataset, row) for row in rows[group]])
    return rows


def _key(dataset: Dataset, row: Any) -> str:
    return dataset.key(int(row["index"]))


def _duplicates(digests: Array) -> list[list[int]]:
    """The rows of each digest that occurs more than once."""
    order = np.lexsort(digests.T)
    ranked = digests[order]
    bounds = np.flatnonzero(np.r_[True, (ranked[1:] != ranked[:-1]).any(axis=1), True])
    repeated = np.flatnonzero(np.diff(bounds) > 1)
    return sorted(order[bounds[at] : bounds[at + 1]].tolist() for at in repeated)


def _leaks(
    first: Dataset, ones: Array, second: Dataset, others: Array, digest: str
) -> Iterator[dict[str, list[str]]]:
    split = len(ones)
    for group in _duplicates(np.concatenate([ones[digest], others[digest]])):
        if group[0] < split <= group[-1]:
            yield {
                "first": [_key(first, ones[at]) for at in group if at < split],
                "second": [_key(second, others[at - split]) for at in group if at >= split],
            }


def _same(names: list[str]) -> str:
    return "  " + " = ".join(names[:4]) + f" and {len(names) - 4:,} more" * (len(names) > 4)


def _lines(report: dict[str, Any], options: argparse.Namespace) -> Iterator[str]:
    sections = {
        "Cannot be read": [
            f"  {it['key']}: {explain(it['reason'], options)}" for it in report["bad"]
        ],
        "Unlike the rest": [
            "  {key}: {found}".format(**it)
            + f", where most are {it['usual']}" * (it["usual"] != "finite")
            for it in report["odd"]
        ],
        "The same content with different labels": [
            _same(["{key} ({label})".format(**it) for it in group]) for group in report["conflicts"]
        ],
        "In both sets (a leak)": [_same([it["first"][0], *it["second"]]) for it in report["leaks"]],
        "Left out of the data, and not checked": [f"  {path}" for path in report["unchecked"]],
    }
    for title, lines in sections.items():
        if lines:
            yield from (f"{title}: {len(lines):,}", *shortened(lines), "")
    if report["repeats"]:
        yield f"Exact copies with the same label, which count as no problem: {report['repeats']:,}"
        yield from shortened(list(map(_same, report["copies"])))
    found = sum(map(len, sections.values()))
    verdict = counted(found, "problem") if found else "no problems"
    if report["compared"] is False:
        verdict += " within the sets, but leaks between them could not be looked for"
    yield f"Checked {counted(report['samples'], 'sample')}: {verdict}."
