"""Finds the files of a table in a folder, and the format of each."""

import itertools
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator

from keras_stream._util.checks import some_of
from keras_stream._util.contents import stand_in
from keras_stream.errors import ArgumentError, DataError, MissingFileError, warn
from keras_stream.formats.stray_parts import check_no_strays
from keras_stream.storage.archived import TAR_ENDING
from keras_stream.storage.compression import COMPRESSED_ENDING, decompressed
from keras_stream.storage.local import Storage, is_subfolder
from keras_stream.storage.odd_files import FileKind, OddFiles, is_litter
from keras_stream.storage.reached import Reached
from keras_stream.storage.split_names import holds_splits, refuse_splits
from keras_stream.storage.tar_headers import is_tar

PARQUET, ARROW, JSON_LINES, CSV, JSON, TAR = "Parquet", "Arrow", "JSON Lines", "CSV", "JSON", "tar"
_PACKED = f"({COMPRESSED_ENDING})?"
# In a folder, only files of the first of these formats that it has are read.
ENDINGS = {
    PARQUET: r"\.(parquet|parq|pq)",
    ARROW: r"\.(arrows?|feather|ipc)",
    JSON_LINES: rf"\.(jsonl|ndjson){_PACKED}",
    CSV: rf"\.[ct]sv{_PACKED}",
    JSON: rf"\.json{_PACKED}",
    TAR: TAR_ENDING,
}
_SIGNATURES = {b"PAR1": PARQUET, b"ARROW1": ARROW, b"\xff\xff\xff\xff": ARROW}


def format_by_name(path: str) -> str | None:
    found = (kind for kind, ending in ENDINGS.items() if re.search(f"{ending}$", path, re.I))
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


def files_in_folder(storage: Storage, folder: str, formats: list[str]) -> list[str]:
    """The files of the one table that a folder holds, in any of these `formats`."""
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
        return is_tar(head) and any(head) if kind == TAR else head.startswith(starts)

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
