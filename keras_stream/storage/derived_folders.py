"""Where indexes and copies lie in the user's cache folder, and when they are removed.

Each data set has a folder, whose `about.json` says what it is for. A file in it is named
`<source>.<group>.<version>.<what>.<kind>`, with digests for the first four.
"""

import contextlib
import functools
import json
import os
import platform
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from keras_stream._util.files import ABOUT_FILE, atomic_file, fingerprint, user_cache_path

# It rises when anything here is stored differently, so that all of it is made anew.
FORMAT = 2
_FOLDER = re.compile(r"copies-[0-9a-f]{24}|tfrecord-index")
"""Our folders in any format, since those in an older one must be found to be removed."""
_FILE = re.compile(
    r"\.?([0-9a-f]{24}(\.([0-9a-f]+|facts|copy|index|inflated))+|about\.json(\.[0-9a-f]{8})?)"
    r"(\.partial)?"
)
# Until a file has been left alone this long, another process may be writing it.
_ABANDONED_SECONDS = 600
# Data that is missing here may be on another host, or on a disk that is not mounted.
_DOUBTED_SECONDS = 30 * 86400


class About(NamedTuple):
    """What a folder of copies is for."""

    format: int
    data: str
    """The file, or the folder of shards."""
    place: str | None
    """The same on a local disk, or the archive that it is in. `None` for data on a server."""
    host: str
    device: int


def folder_for(data: str) -> str:
    """The folder of a data set's copies."""
    return os.path.join(user_cache_path(), f"copies-{fingerprint(FORMAT, data)}")


def name_stem(identity: str, among: object) -> str:
    """How the names start of all that is made from one file, or from one group that it leads."""
    return f"{fingerprint(identity)}.{short_digest(among)}"


def short_digest(value: object) -> str:
    """One part of a file's name."""
    return fingerprint(value)[:16]


def prepare(folder: str, data: str, versions: Mapping[str, str]) -> None:
    """Make a folder ready for writing. `versions` has the present version for some name stems."""
    remove_dead(Path(folder).parent)
    os.makedirs(folder, exist_ok=True)
    if read_about(Path(folder)) is None:
        with atomic_file(Path(folder, ABOUT_FILE)) as file:
            file.write(json.dumps(_describe(data)._asdict()).encode())
    for name in os.listdir(folder):
        stem, *rest = name.rsplit(".", 3)
        if stem in versions and rest[0] != versions[stem]:
            Path(folder, name).unlink(missing_ok=True)


def _describe(data: str) -> About:
    if not os.path.isabs(data):
        return About(FORMAT, data, None, platform.node(), 0)
    place = nearest_existing(data)
    return About(FORMAT, data, place, platform.node(), os.stat(place).st_dev)


def nearest_existing(path: str) -> str:
    """The path, or else the nearest one above it that exists."""
    while not os.path.exists(path) and os.path.dirname(path) != path:
        path = os.path.dirname(path)
    return path


def read_about(folder: Path) -> About | None:
    """What a folder says of itself, unless it is in another format or is only being made."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return About(**json.loads((folder / ABOUT_FILE).read_bytes()))
    return None


def folders_in(root: Path) -> Iterator[Path]:
    """The folders of copies in a cache folder."""
    for path in sorted(root.glob("*")):
        if _FOLDER.fullmatch(path.name) and path.is_dir() and not path.is_symlink():
            yield path


def files_in(folder: Path) -> list[Path]:
    """The files of a folder of copies that we wrote."""
    return [folder / name for name in os.listdir(folder) if _FILE.fullmatch(name)]


@functools.cache
def remove_dead(root: Path) -> None:
    """Remove what no run can use. This is done once a run, before the first write."""
    for folder in folders_in(root):
        with contextlib.suppress(OSError):  # Whatever is in doubt stays.
            dead = _dead_files(folder)
            for file in dead:
                file.unlink(missing_ok=True)
            if dead:
                folder.rmdir()  # It fails unless that was all.


def _dead_files(folder: Path) -> list[Path]:
    about, files = read_about(folder), files_in(folder)
    if about is None or about.format < FORMAT:
        return _older_than(_ABANDONED_SECONDS, files)
    dead = _older_than(_ABANDONED_SECONDS, [file for file in files if file.suffix == ".partial"])
    if about.place is None or about.format > FORMAT:
        return dead
    orphans = _without_source(about.place, files)
    is_same_disk = os.stat(nearest_existing(about.place)).st_dev == about.device
    if is_same_disk and about.host == platform.node():
        return dead + orphans
    return dead + _older_than(_DOUBTED_SECONDS, orphans)


def _without_source(place: str, files: list[Path]) -> list[Path]:
    try:
        names = os.listdir(place)
    except NotADirectoryError:
        return [] if os.path.exists(place) else files
    except FileNotFoundError:
        return files
    sources = {fingerprint(os.path.join(place, name)) for name in names}
    sources.add(fingerprint(place))  # The folder may be the source itself.
    made = [file for file in files if file.suffix in (".facts", ".copy")]
    return [file for file in made if file.name.partition(".")[0] not in sources]


def _older_than(seconds: float, files: list[Path]) -> list[Path]:
    return [file for file in files if time.time() - file.stat().st_mtime > seconds]
