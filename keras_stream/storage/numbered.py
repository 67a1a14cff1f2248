"""Finds the shards of a numbered set that are missing or empty."""

import fnmatch
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from keras_stream._util.checks import counted, some_of
from keras_stream.errors import warn
from keras_stream.storage.local import WILDCARD, Storage
from keras_stream.storage.odd_files import refuse_unless

_OF_TOTAL = re.compile(r"(?<!\d)(\d{1,7})([-_.]?of[-_.]?)(\d{1,7})(?!\d)", re.IGNORECASE)
# Without a total. The parts of Spark and Dask have gaps and empty files by design.
_COUNTED = re.compile(r"(?<!\d)(?<!part[-.])(0\d{1,6})(?=\.(tar|tgz|tfrec|bin))|(?<=shard.)(0\d+)")
_SAMPLE_ENDINGS = (".txt", ".npy", ".npz")
_YEARS, _DAYS = range(1900, 2048), 366
_NAMES_TRIED = 10_000
_ON_PURPOSE = "To read only some shards on purpose, pass them as a list."


class _Set(NamedTuple):
    """What the names of the shards of one set have in common."""

    start: str
    total: int | None
    folder: str


def check_shards(
    storage: Storage, patterns: Sequence[str], paths: Sequence[str], skips: bool | None = None
) -> None:
    """Refuse a set of which the folders and patterns should have found more.

    Files that are named one by one are the user's own choice.
    """
    named, sets = set(patterns), _sets_among(paths)
    if not sets:
        return
    searches = [
        "*" if not WILDCARD.search(pattern) or storage.is_folder(pattern) else pattern
        for pattern in named.difference(paths)
    ]
    searches = list({os.path.basename(search) for search in searches})
    anywhere: dict[tuple[str, int | None], list[int]] = defaultdict(list)
    for key, shards in sets.items():
        anywhere[key.start, key.total] += shards
    for key, shards in sets.items():
        if named.issuperset(shards.values()):
            continue
        numbers = anywhere[key.start, key.total]
        is_spread = len(set(numbers)) == len(numbers)  # One set may lie in several folders.
        present = set(numbers if is_spread else shards)
        absent = itertools.islice(_absent(key, shards, present), _NAMES_TRIED)
        missing = [
            name for name in absent if any(fnmatch.fnmatchcase(name, own) for own in searches)
        ]
        place = key.folder or "."
        if missing and key.total:
            refuse_unless(
                skips,
                f"Only {len(present):,} of {key.total:,} shards are in {place!r}. Missing: "
                f"{some_of(missing)}. Copy or write them again. {_ON_PURPOSE}",
            )
        elif missing and len(missing) <= len(present):
            warn(
                f"The numbers of the shards in {place!r} have gaps: {some_of(missing)}. Check "
                f"that none was lost. {_ON_PURPOSE}"
            )


def check_not_empty(patterns: Sequence[str], empty: Iterable[str], skips: bool | None) -> None:
    """Refuse shards of 0 bytes in a numbered set, which is what a failed copy leaves."""
    named = set(patterns)
    for key, shards in _sets_among(path for path in empty if path not in named).items():
        problem = (
            f"Found {counted(len(shards), 'empty file')} (0 bytes) among numbered shards: "
            f"{some_of(shards.values())}. Copy or write them again. If they are meant to be "
            "empty, pass the shards as a list."
        )
        if key.total:
            refuse_unless(skips, problem)
        else:
            warn(problem)


def _number_in(name: str) -> re.Match[str] | None:
    if totals := list(_OF_TOTAL.finditer(name)):
        last = totals[-1]
        is_sample = last[3][0] != "0" and name.lower().endswith(_SAMPLE_ENDINGS)
        return None if is_sample or int(last[1]) > int(last[3]) else last
    return _COUNTED.search(name)


def _digits(found: re.Match[str]) -> str:
    return found[1] or found[3]


def _sets_among(paths: Iterable[str]) -> dict[_Set, dict[int, str]]:
    sets: dict[_Set, dict[int, str]] = defaultdict(dict)
    for path in paths:
        folder, name = os.path.split(path)
        if found := _number_in(name):
            total = int(found[3]) if found.re is _OF_TOTAL else None
            sets[_Set(name[: found.start()], total, folder)][int(_digits(found))] = path
    # `week_1_of_2024` counts no shards.
    return {
        key: shards
        for key, shards in sets.items()
        if key.total not in _YEARS or max(shards) > _DAYS or f"0{key.total}" in shards[min(shards)]
    }


def _absent(key: _Set, shards: dict[int, str], present: set[int]) -> Iterator[str]:
    """The names that the absent shards would have. A set counts from 0 or from 1."""
    if key.total is None:
        numbers = range(min(present), max(present))
    elif key.total in present:
        numbers = range(1, key.total + 1)
    else:
        numbers = range(key.total)
    name = os.path.basename(shards[min(shards)])
    found = _number_in(name)
    assert found is not None
    width = len(_digits(found)) if _digits(found)[0] == "0" else 0
    end = name[found.start() + len(_digits(found)) :]
    return (f"{key.start}{str(own).zfill(width)}{end}" for own in numbers if own not in present)
