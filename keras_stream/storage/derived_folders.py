"""Where indexes and copies lie in the user's cache folder, and when they are removed.

Each data set has a folder, whose `about.json` says what it is for. A file in it is named
`<source>.<group>.<version>.<what>.<kind>`, with digests for the first four. The first three name an
edition: all that was made from one version of the data. An edition is held and removed as a whole.
`<edition>.sources` lists the files of a group, and `<edition>.outdated` marks one that is to go
once nobody holds it.
"""

import contextlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from keras_stream._util.files import (
    ABOUT_FILE,
    OWNER_ONLY,
    USER,
    atomic_file,
    fingerprint,
    make_private_folder,
    user_cache_path,
)
from keras_stream._util.holds import Hold, is_older, unless_held
from keras_stream._util.leftovers import (
    Sweeps,
    Whereabouts,
    is_missing,
    nearest_existing,
    note_use,
    supersedes,
)

# It rises when anything here is stored differently, so that all of it is made anew.
FORMAT = 3
_FOLDER = re.compile(r"copies-[0-9a-f]{24}|tfrecord-index")
"""Our folders in any format, since those in an older one must be found to be removed."""
_FILE = re.compile(
    r"\.?([0-9a-f]{24}(\.([0-9a-f]+|facts|copy|sources|outdated|index|inflated))+"
    r"|about\.json(\.[0-9a-f]{8})?)(\.partial)?"
)
# Older formats have no holds. Until a file has been left alone this long, it may be being written.
_ABANDONED_SECONDS = 600


class About(NamedTuple):
    """What a folder of copies is for."""

    format: int
    data: str
    """The file, or the folder of shards."""
    whereabouts: Whereabouts | None
    """`None` for data on a server."""


def folder_for(data: str) -> str:
    """The folder of a data set's copies. Users who share a cache folder each have their own."""
    return os.path.join(user_cache_path(), f"copies-{fingerprint(FORMAT, USER, data)}")


def edition_of(identity: str, among: object, stamp: object) -> str:
    """How the names start of all that is made from one version of a file, or of its group."""
    return f"{fingerprint(identity)}.{short_digest(among)}.{short_digest(stamp)}"


def short_digest(value: object) -> str:
    """One part of a file's name."""
    return fingerprint(value)[:16]


def hold(folder: str, edition: str) -> Hold:
    """Keep an edition that is to be read. Whoever has marked it as outdated was mistaken."""
    held = Hold(folder, edition)
    with contextlib.suppress(OSError):
        os.unlink(os.path.join(folder, f"{edition}.outdated"))
    note_use(os.path.join(folder, ABOUT_FILE))
    return held


@contextlib.contextmanager
def new_file(folder: str, name: str, durable: bool = False) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all. What a kill leaves of it is swept up."""
    with (
        Hold(folder, f"{name}.partial"),
        atomic_file(os.path.join(folder, name), durable, private=True) as file,
    ):
        yield file


def prepare(folder: str, data: str, editions: Mapping[str, Sequence[str]]) -> None:
    """Make a folder ready for these editions, and remove what they supersede.

    Each edition comes with its files if it is that of a group. The caller holds the folder.
    """
    make_private_folder(folder)
    if read_about(Path(folder)) is None:
        with new_file(folder, ABOUT_FILE) as file:
            file.write(json.dumps(About(FORMAT, data, Whereabouts.of(data))._asdict()).encode())
    with contextlib.suppress(OSError):  # Whatever is in doubt stays.
        _remove_superseded(Path(folder), editions)
    for edition, sources in editions.items():
        for alone in map(folder_for, sources):  # A lone file may have grown into a group.
            with contextlib.suppress(OSError):
                if alone != folder and os.path.isdir(alone):
                    _remove_superseded(Path(alone), {edition: sources})
    _sweeps(Path(folder).parent)


def write_sources(folder: str, edition: str, sources: Sequence[str]) -> None:
    """Note the files of a group, each with its place if it is on the same disk as the first."""
    if os.path.exists(os.path.join(folder, name := f"{edition}.sources")):
        return
    places: dict[str, str | None] = dict.fromkeys(sources)
    if os.path.isabs(sources[0]):
        device = os.stat(nearest_existing(sources[0])).st_dev
        for path, place in zip(sources, map(nearest_existing, sources), strict=True):
            places[path] = place if os.stat(place).st_dev == device else None
    with new_file(folder, name) as file:
        file.write(json.dumps(places).encode())


def _read_sources(folder: Path, edition: str) -> dict[str, str | None]:
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        return dict(json.loads((folder / f"{edition}.sources").read_bytes()))
    return {}


def read_about(folder: Path) -> About | None:
    """What a folder says of itself, unless it is in another format or is only being made."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        about = json.loads((folder / ABOUT_FILE).read_bytes())
        where = about["whereabouts"] if about["format"] == FORMAT else None
        return About(about["format"], about["data"], Whereabouts(*where) if where else None)
    return None


def folders_in(root: Path) -> Iterator[Path]:
    """This user's folders of copies in a cache folder."""
    for path in sorted(root.glob("*")):
        is_ours = _FOLDER.fullmatch(path.name) and os.access(path, os.R_OK)
        if is_ours and path.is_dir() and not path.is_symlink():
            yield path


def files_in(folder: Path) -> list[Path]:
    """The files of a folder of copies that we wrote."""
    return [folder / name for name in os.listdir(folder) if _FILE.fullmatch(name)]


def _editions_in(folder: Path) -> dict[str, list[str]]:
    """The names of each edition's files. Those that killed writers have left are removed."""
    editions = defaultdict(list)
    for name in os.listdir(folder):
        if name.endswith(".partial") and _FILE.fullmatch(name):
            _remove(folder, f"{name[1:].rsplit('.', 2)[0]}.partial", [name])
        elif name != ABOUT_FILE and _FILE.fullmatch(name):
            editions[".".join(name.split(".")[:3])].append(name)
    return editions


def _remove(folder: Path, held_as: str, names: list[str]) -> bool:
    files = [folder / name for name in names]
    with unless_held(folder, held_as, files) as is_free:
        if is_free:
            for file in files:
                file.unlink(missing_ok=True)
    return is_free


def _remove_superseded(folder: Path, editions: Mapping[str, Sequence[str]]) -> None:
    stems = {edition.rpartition(".")[0] for edition in editions}
    groups = {edition.rpartition(".")[2]: files for edition, files in editions.items() if files}
    for edition, names in _editions_in(folder).items():
        stem, _, version = edition.rpartition(".")
        if edition in editions or version in groups:  # The same files, named in another way.
            continue
        is_superseded = stem in stems
        if groups and not is_superseded and f"{edition}.sources" in names:
            sources = _read_sources(folder, edition)
            is_superseded = any(supersedes(new, sources) for new in groups.values())
        if is_superseded and not _remove(folder, edition, names):
            (folder / f"{edition}.outdated").touch(OWNER_ONLY)


def remove_dead(root: Path) -> None:
    """Remove what no run can use, unless one holds it."""
    for folder in folders_in(root):
        with contextlib.suppress(OSError):  # Whatever is in doubt stays.
            about = read_about(folder)
            if about is not None and about.format == FORMAT:
                _remove_dead_editions(folder, about.whereabouts)
            elif about is None or about.format < FORMAT:
                files = files_in(folder)
                if files and all(is_older(file, _ABANDONED_SECONDS) for file in files):
                    _remove_folder(folder, files)


_sweeps = Sweeps(remove_dead)


def _remove_dead_editions(folder: Path, whereabouts: Whereabouts | None) -> None:
    editions = _editions_in(folder)
    dead = {edition for edition, names in editions.items() if f"{edition}.outdated" in names}
    if whereabouts is not None:
        orphans = _without_source(folder, whereabouts.place, editions)
        if orphans and whereabouts.is_for_good(folder / ABOUT_FILE):
            dead.update(orphans)
    for edition in dead:
        _remove(folder, edition, editions[edition])
    if len(dead) == len(editions):
        _remove_folder(folder, [folder / ABOUT_FILE])


def _remove_folder(folder: Path, last_files: list[Path]) -> None:
    with unless_held(folder, "", last_files) as is_free:
        if is_free and set(files_in(folder)) == set(last_files):
            for file in last_files:
                file.unlink(missing_ok=True)
            folder.rmdir()  # It fails if someone has put a file of their own there.


def _without_source(folder: Path, place: str, editions: dict[str, list[str]]) -> list[str]:
    """The editions of which a file is missing."""
    if is_missing(place):
        return list(editions)
    if not os.path.isdir(place):
        return []
    present = {fingerprint(os.path.join(place, name)) for name in os.listdir(place)}
    present.add(fingerprint(place))  # The folder may be the source itself.

    def lacks_a_file(edition: str) -> bool:
        if f"{edition}.sources" not in editions[edition]:
            return edition.partition(".")[0] not in present
        return any(map(is_missing, filter(None, _read_sources(folder, edition).values())))

    return list(filter(lacks_a_file, editions))
