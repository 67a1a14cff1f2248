"""Opens files, shards, a DataFrame or a Hugging Face Dataset as a `Table`."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from keras_stream._util.checks import check_choice, check_kind
from keras_stream.columns.conventions import Conventions
from keras_stream.columns.dates.patterns import DateFormat, check_date_format
from keras_stream.columns.dates.table_part import with_date_parts
from keras_stream.columns.listed.table import Name
from keras_stream.columns.tables.table import ReadOptions, Table, TablePart
from keras_stream.errors import ArgumentError, ArgumentTypeError
from keras_stream.formats.arrow.lakes import current_files
from keras_stream.formats.table_files import (
    ARROW,
    CSV,
    ENDINGS,
    PARQUET,
    TAR,
    files_in_folder,
    format_by_name,
    format_of,
)
from keras_stream.formats.table_parts import Partition, as_asked, partitions, text_partitions
from keras_stream.formats.webdataset import KEY, Shard
from keras_stream.storage import members
from keras_stream.storage.archived import ArchiveStorage
from keras_stream.storage.choice import with_archives
from keras_stream.storage.derived import CopyLimit, DerivedFiles
from keras_stream.storage.listing import as_path
from keras_stream.storage.local import WILDCARD, Storage
from keras_stream.storage.numbered import check_not_empty, check_shards
from keras_stream.storage.patterns import as_patterns, expand, lone_member
from keras_stream.storage.split_names import holds_splits
from keras_stream.storage.split_search import SplitSearch
from keras_stream.storage.text import check_encoding

_BRACES = re.compile(r"\{([^{}]*(?:,|\.\.)[^{}]*)\}")
_MOST_FILES = 1_000_000
_LARGEST_EMPTY_TAR = 1 << 20


def is_hub_dataset(table: object) -> bool:
    return type(table).__module__.partition(".")[0] == "datasets"


def is_frame(table: object) -> bool:
    """True for a DataFrame, and for a lazy one of Polars, which warns if asked for its columns."""
    return hasattr(table, "collect_schema") or hasattr(table, "columns")


def lone_table(storage: Storage, path: str) -> str:
    """The file in an archive that holds only one, such as `train.csv.zip`, or else the path."""
    with contextlib.suppress(ArgumentError):
        return lone_member(storage, path)
    return path


def open_table(
    table: Any,
    storage_options: Any = None,
    *,
    named: Sequence[Name] = (),
    delimiter: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    na_values: Any = None,
    date_format: Any = None,
    skip_empty_rows: bool = False,
    lists_files: bool = False,
    earlier: Conventions | None = None,
) -> Table:
    """Open whatever `TableSequence` takes. See `ReadOptions` for the arguments."""
    _check_delimiter(delimiter)
    check_encoding(encoding)
    check_choice("decimal", decimal, (None, ".", ","))
    texts, date_format = na_texts(na_values), check_date_format(date_format)
    options = ReadOptions(
        delimiter, encoding, decimal, texts, tuple(named), skip_empty_rows, lists_files, earlier
    )
    if is_hub_dataset(table):
        opened = _of_hub(table, storage_options)
    elif is_frame(table) or isinstance(table, dict):
        opened = _of_frame(table, storage_options, options)
    else:
        opened = _of_table_files(as_patterns(table, "table"), storage_options, options)
    opened.parts, opened.options = as_asked(opened.parts, options), options
    opened.version, opened.has_na_values = (opened.version, options), texts is not None
    return _with_dates(opened, date_format)


def _with_dates(table: Table, date_format: DateFormat) -> Table:
    table.parts = with_date_parts(table.parts, date_format)
    if date_format is not None:
        table.version = table.version, date_format
    return table


def _check_delimiter(delimiter: object) -> None:
    is_one = isinstance(delimiter, str) and re.fullmatch(r'[^"\r\n\0]', delimiter)
    if not (delimiter is None or is_one):
        raise ArgumentError(
            f'`delimiter` must be one character, such as "," or "\\t"; " " stands for any run of '
            f"spaces and tabs. Received: {delimiter!r}."
        )


def na_texts(na_values: Any) -> tuple[str, ...] | None:
    one = str | int | float
    check_kind("na_values", na_values, one | list | tuple | set | None, "a list of values")
    if na_values is None:
        return None
    return tuple(sorted(map(str, [na_values] if isinstance(na_values, one) else na_values)))


def _of_frame(frame: Any, storage_options: Any, options: ReadOptions) -> Table:
    from keras_stream.formats.arrow.frames import Frame

    if not (hasattr(frame, "iloc") or hasattr(frame, "drop_nulls")):
        raise ArgumentTypeError(
            "`table` must be a path, a DataFrame or a Hugging Face Dataset. Received a "
            f"{type(frame).__name__}."
        )
    if hasattr(type(frame), "collect"):  # Only once, since each run may give another order.
        frame = frame.collect()
    return Table(Frame.name, [Frame(frame, options)], with_archives("", storage_options))


def _of_table_files(patterns: list[str], storage_options: Any, options: ReadOptions) -> Table:
    from keras_stream.formats.arrow.files import ArrowFile, ParquetFile
    from keras_stream.formats.json_files import JsonFile
    from keras_stream.formats.text_files import CsvFile

    storage = with_archives(patterns[0], storage_options)
    if len(patterns) == 1:
        patterns = [lone_table(storage, patterns[0])]
    opened = _of_files(storage, patterns, [kind for kind in ENDINGS if kind != TAR])
    found = partitions(_folders_below(patterns, opened.paths))
    texts, address = text_partitions(found), 0
    for path, values in zip(opened.paths, found, strict=True):
        kind = format_by_name(path)
        if kind not in (PARQUET, ARROW) or not opened.parts:
            kind = format_of(storage, path)
        part: TablePart
        if kind in (PARQUET, ARROW):
            opened.extents.append(extent := storage.extent(path))
            part = (ParquetFile if kind == PARQUET else ArrowFile)(path, extent, address)
            address += extent.size
        else:
            own = options
            if values:
                own = own._replace(named=tuple(name for name in own.named if name not in values))
            part = (CsvFile if kind == CSV else JsonFile)(path, storage, own, len(found) > 1)
        opened.parts.append(Partition(part, values, texts) if values else part)
    return opened


def _folders_below(patterns: list[str], paths: list[str]) -> list[str]:
    """For each file, the folders between it and the one that the user has named."""
    if len(patterns) > 1:
        return [""] * len(paths)
    top = len(WILDCARD.split(patterns[0])[0])
    if top < len(patterns[0]):
        top = patterns[0].rfind("/", 0, top) + 1
    return [os.path.dirname(path[top:]) for path in paths]


def open_shards(files: Any, storage_options: Any = None, date_format: Any = None) -> Table:
    """Open whatever `WebDatasetSequence` takes."""
    patterns = as_patterns(files)
    storage = with_archives(patterns[0], storage_options)
    storage.tars_are_files = True
    expanded = itertools.chain.from_iterable(map(_without_braces, patterns))
    if len(listed := list(itertools.islice(expanded, _MOST_FILES + 1))) > _MOST_FILES:
        raise ArgumentError(f"`files` names more than the limit of {_MOST_FILES:,} shards.")
    opened, local, address = _of_files(storage, listed, [TAR]), Storage(), 0
    opened.key_column, limit = KEY, CopyLimit()
    for path in opened.paths:
        stamp = storage.stamp(path)
        copies = DerivedFiles(storage.identify(path), stamp, local, by_folder=True, limit=limit)
        opened.extents.append(extent := members.uncompressed(storage.extent(path), path, copies))
        opened.parts.append(Shard(path, extent, address))
        address += extent.size
    # The first shard tells the columns, and an empty one has none.
    for part, extent in zip(opened.parts[:-1], opened.extents, strict=False):
        if extent.size > _LARGEST_EMPTY_TAR or part.known_columns:
            break
        opened.parts.remove(part)
    return _with_dates(opened, check_date_format(date_format))


def _without_braces(pattern: str) -> Iterator[str]:
    """The names that a pattern such as `train-{000..127}.tar` or `{a,b}.tar` stands for."""
    if not (found := _BRACES.search(pattern)):
        yield pattern
        return
    choices: Any = found[1].split(",")
    if span := re.fullmatch(r"([0-9]{1,18})\.\.([0-9]{1,18})", found[1]):
        width = len(span[1]) if span[1][0] == "0" else 0
        choices = (str(number).zfill(width) for number in range(int(span[1]), int(span[2]) + 1))
    for choice in choices:
        for rest in _without_braces(pattern[found.end() :]):
            yield pattern[: found.start()] + choice + rest


def _of_files(storage: ArchiveStorage, patterns: list[str], formats: list[str]) -> Table:
    paths = expand(storage, patterns, lambda folder: files_in_folder(storage, folder, formats))
    if format_by_name(paths[0]) == PARQUET and set(paths) != set(patterns):
        paths = current_files(storage, paths, patterns[0])
    check_shards(storage, patterns, paths)
    stamps = list(map(storage.stamp, paths))
    empty = (path for path, stamp in zip(paths, stamps, strict=True) if not stamp[0])
    check_not_empty(patterns, empty, None)
    storage.keep_to(dict(zip(paths, stamps, strict=True)))
    version = list(zip(map(storage.identify, paths), stamps, strict=True))
    copies = DerivedFiles.of_group(version, among=list(map(storage.identify, patterns)))
    name = repr(patterns[0])
    if len(patterns) > 1:
        name += f" and {len(patterns) - 1:,} more"
    return Table(name, [], storage, [], copies, version, paths)


def search_tables(root: Any, storage_options: Any) -> SplitSearch:
    def is_table(name: str) -> bool:
        is_packed = name.lower().endswith(".zip")
        return format_by_name(name[:-4] if is_packed else name) not in (None, TAR)

    path = as_path("root", root)
    return SplitSearch(path, with_archives(path, storage_options), "table", is_table)


def search_shards(root: Any, storage_options: Any) -> SplitSearch:
    storage = with_archives(path := as_path("root", root), storage_options)
    storage.tars_are_files = True
    return SplitSearch(path, storage, "shard", lambda name: format_by_name(name) == TAR)


def _of_hub(dataset: Any, storage_options: Any) -> Table:
    if isinstance(dataset, dict):
        raise holds_splits("`table`", dataset)
    if not hasattr(dataset, "cache_files"):
        raise ArgumentTypeError(
            f"A {type(dataset).__name__} has no length and no exact shuffle. Load it without "
            "`streaming=True`, or pass the path or URL of its files."
        )
    if dataset.format["type"] == "custom":
        raise ArgumentError(
            "The Dataset has a transform, which would not run. Pass `dataset.with_format(None)`, "
            "and move the function into `transform`."
        )
    from keras_stream.formats.arrow.files import HubDataset

    storage = with_archives("", storage_options)
    paths = list(dict.fromkeys(file["filename"] for file in dataset.cache_files))
    extents = list(map(storage.extent, paths))
    part = HubDataset("the Dataset", dataset, extents)
    table = Table(part.name, [part], storage, extents)
    if paths:
        table.fingerprint = f"{dataset._fingerprint} {len(dataset)}"
        # A filter has the same fingerprint each time, even where it chooses other rows.
        choice = table.fingerprint, part.order()
        stamps = [(storage.identify(path), storage.stamp(path)) for path in paths]
        table.version, table.copies = (choice, stamps), DerivedFiles.of_group(stamps, choice=choice)
    return table
