"""Finds the files of a table, and the format of each."""

import itertools
import json
import os
import re
import urllib.parse
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from keras_stream._util.checks import extra, some_of
from keras_stream._util.contents import stand_in
from keras_stream.data.tables.cells import Wants
from keras_stream.data.tables.frames import Frame
from keras_stream.data.tables.python_cells import from_python
from keras_stream.data.tables.shards import KEY, Shard
from keras_stream.data.tables.table import Chunk, Table, TablePart
from keras_stream.errors import ArgumentError, ArgumentTypeError, DataError, MissingFileError
from keras_stream.storage import members
from keras_stream.storage.archived import TAR_ENDING, ArchiveStorage
from keras_stream.storage.choice import with_archives
from keras_stream.storage.copies import Copies
from keras_stream.storage.listing import as_path, is_litter
from keras_stream.storage.local import WILDCARD, Storage, is_subfolder
from keras_stream.storage.patterns import as_patterns, expand, lone_member
from keras_stream.storage.split_names import holds_splits, refuse_splits
from keras_stream.storage.split_search import SplitSearch

PARQUET, ARROW, JSON_LINES, CSV, JSON, TAR = "Parquet", "Arrow", "JSON Lines", "CSV", "JSON", "tar"
_PACKED = r"(\.(gz|bz2|xz|zstd?))?"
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
_DEEPEST = 16


def format_by_name(path: str) -> str | None:
    return next((it for it, end in _ENDINGS.items() if re.search(f"{end}$", path, re.I)), None)


def format_of(storage: Storage, path: str) -> str:
    """By the content, where that tells."""
    with storage.open(path) as file:
        head = file.read(256)
    if found := next((it for start, it in _SIGNATURES.items() if head.startswith(start)), None):
        return found
    if (named := format_by_name(path)) in (PARQUET, ARROW):
        what = stand_in(head) or f"no {named} file: it starts with {head[:12]!r}"
        raise DataError(f"{path!r} is {what}.")
    return named or (JSON_LINES if head.lstrip(b"\xef\xbb\xbf \r\n")[:2] == b'{"' else CSV)


def is_hub_dataset(table: object) -> bool:
    return type(table).__module__.partition(".")[0] == "datasets"


def open_table(table: Any, storage_options: Any = None, **csv_options: Any) -> Table:
    """Whatever `TableSequence` takes."""
    if is_hub_dataset(table):
        return _of_hub(table, storage_options)
    if hasattr(table, "columns") or isinstance(table, dict):
        if not (hasattr(table, "iloc") or hasattr(table, "drop_nulls")):
            raise ArgumentTypeError(
                "`table` must be a path, a DataFrame or a Hugging Face Dataset. Received a "
                f"{type(table).__name__}."
            )
        return Table(Frame.name, [Frame(table)], with_archives("", storage_options))
    extra("pyarrow", "tables", "Reading a table")
    from keras_stream.data.tables import arrow_files, text_files

    patterns = as_patterns(table, "table")
    storage = with_archives(patterns[0], storage_options)
    if not patterns[1:] and (found := _lone_table(storage, patterns[0])):
        patterns = [found]
    options = text_files.CsvOptions(**csv_options)
    opened = _of_files(storage, patterns, [it for it in _ENDINGS if it != TAR])
    address, top = 0, len(WILDCARD.split(patterns[0])[0])
    top = patterns[0].rfind("/", 0, top) + 1 if top < len(patterns[0]) else top
    below = [os.path.dirname(it[top:]) if not patterns[1:] else "" for it in opened.paths]
    for path, values in zip(opened.paths, _partitions(below), strict=True):
        kind = format_by_name(path)
        kind = kind if kind in (PARQUET, ARROW) and opened.parts else format_of(storage, path)
        if kind in (PARQUET, ARROW):
            opened.extents.append(extent := storage.extent(path))
            reader = arrow_files.ParquetFile if kind == PARQUET else arrow_files.ArrowFile
            part: TablePart = reader(path, extent, address)
            address += extent.size
        else:
            part = (text_files.CsvFile if kind == CSV else text_files.JsonFile)(
                path, storage, options
            )
        opened.parts.append(_Partition(part, values) if values else part)
    opened.version = opened.version, options
    return opened


def open_shards(files: Any, storage_options: Any = None) -> Table:
    """Whatever `WebDatasetSequence` takes."""
    patterns = as_patterns(files)
    storage = with_archives(patterns[0], storage_options)
    storage.tars_are_files = True
    expanded = (it for pattern in patterns for it in _without_braces(pattern))
    if len(listed := list(itertools.islice(expanded, _MOST_FILES + 1))) > _MOST_FILES:
        raise ArgumentError(f"`files` names more than the limit of {_MOST_FILES:,} shards.")
    opened, local, address = _of_files(storage, listed, [TAR]), Storage(), 0
    opened.key_column = KEY
    for path in opened.paths:
        copies = Copies(storage.identify(path), storage.stamp(path), local)
        opened.extents.append(extent := members.uncompressed(storage.extent(path), path, copies))
        opened.parts.append(Shard(path, extent, address))
        address += extent.size
    return opened


def _without_braces(pattern: str) -> Iterator[str]:
    """Such as `train-{000..127}.tar` or `{a,b}.tar`."""
    if not (found := _BRACES.search(pattern)):
        yield pattern
        return
    choices: Any = found[1].split(",")
    if span := re.fullmatch(r"([0-9]{1,18})\.\.([0-9]{1,18})", found[1]):
        width = len(span[1]) if span[1][0] == "0" else 0
        choices = (str(it).zfill(width) for it in range(int(span[1]), int(span[2]) + 1))
    for choice in choices:
        for rest in _without_braces(pattern[found.end() :]):
            yield pattern[: found.start()] + choice + rest


def _lone_table(storage: Storage, path: str) -> str | None:
    """For the likes of `train.csv.zip`."""
    is_one = format_by_name(os.path.splitext(path)[0]) and format_by_name(path) in (None, TAR)
    return lone_member(storage, path) if is_one else None


def _of_files(storage: ArchiveStorage, patterns: list[str], formats: list[str]) -> Table:
    paths = expand(storage, patterns, lambda folder: _in_folder(storage, folder, formats))
    places = list(map(storage.identify, paths))
    version = list(zip(places, map(storage.stamp, paths), strict=True))
    copies = Copies(places[0], version, among=list(map(storage.identify, patterns)))
    name = repr(patterns[0]) + f" and {len(patterns) - 1:,} more" * bool(patterns[1:])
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


def files_below(storage: Storage, folder: str, depth: int = 0) -> Iterator[str]:
    """Without those that Spark and others mark as no data."""
    with storage.scan(folder) as found:
        entries = sorted((it.name, is_subfolder(it)) for it in found if not is_litter(it.name))
    for name, is_folder in entries:
        if name[0] != "_" and not is_folder:
            yield storage.join(folder, name)
        elif name[0] != "_" and depth < _DEEPEST:
            yield from files_below(storage, storage.join(folder, name), depth + 1)


def _in_folder(storage: Storage, folder: str, formats: list[str]) -> list[str]:
    if saved := _saved_files(storage, folder):
        return saved
    found = defaultdict(list)
    for path in files_below(storage, folder):
        found[format_by_name(path)].append(path)
    if not (kinds := [it for it in formats if it in found]):
        raise MissingFileError(
            f"Found no {' or '.join(formats)} files in {folder!r}. It holds "
            f"{some_of(storage.names_in(folder))}."
        )
    paths, others = found[kinds[0]], [found[it][0] for it in kinds[1:] if it != JSON]
    refuse_splits(folder, [*paths, *others])
    if others:
        raise ArgumentError(
            f"{folder!r} holds parts of different tables, such as {some_of([paths[0], *others])}. "
            "Name one, with a pattern if it has several files, or pass a list of files to read "
            "them together."
        )
    return paths


def _saved_files(storage: Storage, folder: str) -> list[str]:
    """Those of a `save_to_disk` folder, which may also hold the results of `map`."""
    for name in ("dataset_dict.json", "state.json"):
        if storage.has_optional(path := storage.join(folder, name)):
            try:
                state = json.loads(storage.read(path))
                files = [it["filename"] for it in state.get("_data_files", ())]
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise DataError(f"{path!r} is damaged ({error!r}). Copy it again.") from None
            if splits := state.get("splits"):
                raise holds_splits(repr(folder), splits)
            paths = [storage.join(folder, os.path.basename(it)) for it in files]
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
    from keras_stream.data.tables.arrow_files import HubDataset

    storage = with_archives("", storage_options)
    paths = list(dict.fromkeys(it["filename"] for it in dataset.cache_files))
    extents = list(map(storage.extent, paths))
    table = Table("the Dataset", [HubDataset("the Dataset", dataset, extents)], storage, extents)
    if paths:
        among = table.fingerprint = f"{dataset._fingerprint} {len(dataset)}"
        table.version = among, [(path, storage.stamp(path)) for path in paths]
        table.copies = Copies(storage.identify(paths[0]), table.version, among=among)
    return table


def _partitions(folders: list[str]) -> list[dict[str, Any]]:
    """The columns that each path of folders spells. All values of one have one type."""
    found: list[dict[str, Any]] = [
        {
            name: None if text == "__HIVE_DEFAULT_PARTITION__" else urllib.parse.unquote(text)
            for name, text in re.findall(r"([^/\\=]+)=([^/\\]*)", path)
        }
        for path in folders
    ]
    pairs = (pair for values in found for pair in values.items())
    texts = {
        name for name, it in pairs if it is not None and not re.fullmatch(r"-?[0-9]{1,18}", it)
    }
    return [
        {name: it if it is None or name in texts else int(it) for name, it in values.items()}
        for values in found
    ]


class _Partition(TablePart):
    """A file below folders such as `year=2024`, each of which is one more column."""

    def __init__(self, part: TablePart, values: dict[Any, Any]) -> None:
        self._part, self.name, self._values = part, part.name, values

    def columns(self) -> list[Any]:
        return list(dict.fromkeys([*self._part.columns(), *self._values]))

    def chunks(self, wants: Wants, warnings: list[str]) -> Iterator[Chunk]:
        own = {name: it for name, it in wants.items() if name not in self._values}
        for count, cells in self._part.chunks(own, warnings):
            for name in wants.keys() - own.keys():
                cells[name] = from_python([self._values[name]] * count, wants[name])
            yield count, cells
