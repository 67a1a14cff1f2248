"""Finds the files of a table, and the format of each."""

import contextlib
import itertools
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from keras_stream._util.checks import check_choice, check_kind, some_of
from keras_stream._util.contents import stand_in
from keras_stream.columns.dates.patterns import DateFormat, check_date_format
from keras_stream.columns.dates.table_part import with_date_parts
from keras_stream.columns.listed.table import Name
from keras_stream.columns.tables.table import ReadOptions, Table, TablePart
from keras_stream.errors import ArgumentError, ArgumentTypeError, DataError, MissingFileError, warn
from keras_stream.formats.arrow.lakes import current_files
from keras_stream.formats.stray_parts import check_no_strays
from keras_stream.formats.table_parts import Partition, as_asked, partitions, text_partitions
from keras_stream.formats.webdataset import KEY, Shard
from keras_stream.storage import members
from keras_stream.storage.archived import TAR_ENDING, ArchiveStorage
from keras_stream.storage.choice import with_archives
from keras_stream.storage.compression import COMPRESSED_ENDING, decompressed
from keras_stream.storage.derived import CopyLimit, DerivedFiles
from keras_stream.storage.listing import as_path, is_litter
from keras_stream.storage.local import WILDCARD, Storage, is_subfolder
from keras_stream.storage.numbered import check_not_empty, check_shards
from keras_stream.storage.odd_files import FileKind, OddFiles
from keras_stream.storage.patterns import as_patterns, expand, lone_member
from keras_stream.storage.reached import Reached
from keras_stream.storage.split_names import holds_splits, refuse_splits
from keras_stream.storage.split_search import SplitSearch
from keras_stream.storage.text import check_encoding

PARQUET, ARROW, JSON_LINES, CSV, JSON, TAR = "Parquet", "Arrow", "JSON Lines", "CSV", "JSON", "tar"
_PACKED = f"({COMPRESSED_ENDING})?"
# In a folder, only files of the first of these formats that it has are read.
_ENDINGS = {
    PARQUET: r"\.(parquet|parq|pq)",
    ARROW: r"\.(arrows?|feather|ipc)",
    JSON_LINES: rf"\.(jsonl|ndjson){_PACKED}",
    CSV: rf"\.[ct]sv{_PACKED}",
    JSON: rf"\.json{_PACKED}",
    TAR: TAR_ENDING,
}
_SIGNATURES = {b"PAR1": PARQUET, b"ARROW1": ARROW, b"\xff\xff\xff\xff": ARROW}
_BRACES = re.compile(r"\{([^{}]*(?:,|\.\.)[^{}]*)\}")
_MOST_FILES = 1_000_000
_LARGEST_EMPTY_TAR = 1 << 20


def format_by_name(path: str) -> str | None:
    found = (kind for kind, ending in _ENDINGS.items() if re.search(f"{ending}$", path, re.I))
    return next(found, None)


def format_of(storage: Storage, path: str) -> str:
    """The format of a file: by its content where that tells, or else by its name."""
    named = format_by_name(path)
    with storage.open(path) as file:
        head = (file if named else decompressed(file, path)).read(256)
    for start, kind in _SIGNATURES.items():
        if head.startswith(start):
            return kind
    if named in (PARQUET, ARROW):
        what = stand_in(head) or f"no {named} file: it starts with {head[:12]!r}"
        raise DataError(f"{path!r} is {what}.")
    return named or (JSON_LINES if head.lstrip(b"\xef\xbb\xbf \r\n")[:2] == b'{"' else CSV)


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
) -> Table:
    """Open whatever `TableSequence` takes. See `ReadOptions` for the arguments."""
    _check_delimiter(delimiter)
    check_encoding(encoding)
    check_choice("decimal", decimal, (None, ".", ","))
    texts, date_format = na_texts(na_values), check_date_format(date_format)
    options = ReadOptions(
        delimiter, encoding, decimal, texts, tuple(named), skip_empty_rows, lists_files
    )
    if is_hub_dataset(table):
        opened = _of_hub(table, storage_options)
    elif is_frame(table) or isinstance(table, dict):
        opened = _of_frame(table, storage_options)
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


def _of_frame(frame: Any, storage_options: Any) -> Table:
    from keras_stream.formats.arrow.frames import Frame

    if not (hasattr(frame, "iloc") or hasattr(frame, "drop_nulls")):
        raise ArgumentTypeError(
            "`table` must be a path, a DataFrame or a Hugging Face Dataset. Received a "
            f"{type(frame).__name__}."
        )
    if hasattr(type(frame), "collect"):  # Only once, since each run may give another order.
        frame = frame.collect()
    return Table(Frame.name, [Frame(frame)], with_archives("", storage_options))


def _of_table_files(patterns: list[str], storage_options: Any, options: ReadOptions) -> Table:
    from keras_stream.formats.arrow.files import ArrowFile, ParquetFile
    from keras_stream.formats.json_files import JsonFile
    from keras_stream.formats.text_files import CsvFile

    storage = with_archives(patterns[0], storage_options)
    if len(patterns) == 1:
        patterns = [lone_table(storage, patterns[0])]
    opened = _of_files(storage, patterns, [kind for kind in _ENDINGS if kind != TAR])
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
    paths = expand(storage, patterns, lambda folder: _in_folder(storage, folder, formats))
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


def files_below(storage: Storage, folder: str) -> Iterator[str]:
    """All files below a folder, once each, but for folders such as Spark's `_temporary`."""
    reached = Reached(storage, folder)

    def below(path: str, prefix: str, parent: str) -> Iterator[str]:
        with storage.scan(path) as found:
            entries = [own for own in found if not is_litter(own.name)]
        for entry in sorted(entries, key=lambda entry: entry.name):
            name = prefix + entry.name
            if not is_subfolder(entry):
                yield storage.join(path, entry.name)
                continue
            if entry.name.startswith("_"):
                continue
            place = reached.place(name, entry.is_symlink(), parent)
            if reached.enter(name, place):
                yield from below(storage.join(path, entry.name), name + storage.separator, place)

    return below(folder, "", reached.top)


def _in_folder(storage: Storage, folder: str, formats: list[str]) -> list[str]:
    if saved := _saved_files(storage, folder):
        return saved
    found: dict[str | None, list[str]] = defaultdict(list)
    marked: dict[str | None, list[str]] = defaultdict(list)
    for path in files_below(storage, folder):
        is_marked = os.path.basename(path).startswith("_")
        (marked if is_marked else found)[format_by_name(path)].append(path)
    if not (kinds := [kind for kind in formats if kind in found]):
        raise MissingFileError(
            f"Found no {' or '.join(formats)} files in {folder!r}. It holds "
            f"{some_of(storage.names_in(folder))}."
        )
    paths, others = found[kinds[0]], [found[kind][0] for kind in kinds[1:] if kind != JSON]
    if found[None]:
        paths = _with_oddly_named(storage, folder, paths, found[None])
    refuse_splits(folder, [*paths, *others])
    if others:
        raise ArgumentError(
            f"{folder!r} holds parts of different tables, such as {some_of([paths[0], *others])}. "
            "Name one, with a pattern if it has several files, or pass a list of files to read "
            "them together."
        )
    if marked[kinds[0]]:
        warn(
            f"Passed over {some_of(marked[kinds[0]])}, since Spark and others mark a file as no "
            "data with a leading `_`. If they are data, rename them or pass a list of files."
        )
    if kinds[0] != TAR:
        check_no_strays(storage, folder, paths, list(itertools.chain(*found.values())))
    return paths


def _with_oddly_named(
    storage: Storage, folder: str, paths: list[str], unnamed: list[str]
) -> list[str]:
    """The paths, with those other files whose content has their format, as `a.parquet.gzip` has."""
    kind, known = format_by_name(paths[0]), set(paths)
    zipped = [path for path in unnamed if path.lower().endswith(".zip") and path[:-4] not in known]
    if zipped := [path for path in zipped if format_by_name(path[:-4]) == kind]:
        raise DataError(
            f"{folder!r} holds {some_of(zipped)} beside other {kind} files. Unpack them, or name "
            "the files to read with a pattern."
        )
    if kind not in (PARQUET, ARROW, TAR):  # Text does not tell its format.
        return paths
    starts = tuple(start for start, own in _SIGNATURES.items() if own == kind)

    def recognise(head: bytes) -> bool:
        return members.is_tar(head) and any(head) if kind == TAR else head.startswith(starts)

    odd, adopted = OddFiles(storage, FileKind("file", (), recognise=recognise)), []
    by_folder: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for path in (*unnamed, *paths):
        name = os.path.basename(path)
        by_folder[path.removesuffix(name)][path in known].append(name)
    for top, (others, taken) in by_folder.items():
        adopted += [top + name for name in odd.adopt(top, others, taken, "")]
    # The order of `files_below`.
    return (
        sorted([*paths, *adopted], key=lambda path: path.split(storage.separator))
        if adopted
        else paths
    )


def _saved_files(storage: Storage, folder: str) -> list[str]:
    """The files of a `save_to_disk` folder, which may also hold the results of `map`."""
    for name in ("dataset_dict.json", "state.json"):
        if storage.has_optional(path := storage.join(folder, name)):
            try:
                state = json.loads(storage.read(path))
                files = [
                    os.path.basename(file["filename"]) for file in state.get("_data_files", ())
                ]
                splits = list(map(str, state.get("splits") or ()))
            except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
                raise DataError(f"{path!r} is damaged ({error!r}). Copy it again.") from None
            if splits:
                raise holds_splits(repr(folder), splits)
            paths = [storage.join(folder, file) for file in files]
            if missing := list(itertools.filterfalse(storage.is_file, paths)):
                raise MissingFileError(f"{path!r} lists {some_of(missing)}, which do not exist.")
            return paths
    return []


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
