"""Finds the files or folders below a root that are its training, validation and test sets."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from keras_stream._util.checks import some_of
from keras_stream.errors import ArgumentError, MissingFileError
from keras_stream.storage.choice import storage_for
from keras_stream.storage.listing import as_path, check_folder
from keras_stream.storage.local import WILDCARD, Storage, is_subfolder
from keras_stream.storage.odd_files import FileKind, is_litter
from keras_stream.storage.split_names import (
    TRAIN,
    SplitName,
    SplitOfClasses,
    below_common_folder,
    parse,
    sets_among,
    split_of,
)

_DEEPEST = 3
_MOST_FOLDERS_A_LEVEL = 64


class Candidate(NamedTuple):
    """A file or folder that is named as a split."""

    path: str
    above: tuple[str, ...]
    """The folders between the root and it."""
    name: SplitName
    is_folder: bool


def entries_of(storage: Storage, folder: str) -> list[tuple[str, bool]]:
    """Each name in a folder, and whether it is a folder itself."""
    with storage.scan(folder) as found:
        return sorted(
            (entry.name, is_subfolder(entry)) for entry in found if not is_litter(entry.name)
        )


def _names_below(storage: Storage, folder: str, depth: int = 0) -> Iterator[str]:
    subfolders = []
    with storage.scan(folder) as found:
        for entry in found:
            if is_subfolder(entry):
                subfolders.append(entry.name)
            elif not is_litter(entry.name):
                yield entry.name
    if depth >= 2 * _DEEPEST:
        return
    for name in subfolders:
        if not is_litter(name):
            yield from _names_below(storage, storage.join(folder, name), depth + 1)


def holds(storage: Storage, folder: str, is_data: Callable[[str], object]) -> bool:
    """True if a file below a folder has a name that `is_data` accepts."""
    return any(map(is_data, _names_below(storage, folder)))


def named_like(kind: FileKind) -> Callable[[str], bool]:
    """Accepts the names of files of this kind, and names that say nothing of their kind."""
    endings = kind.endings
    return lambda name: name.lower().endswith(endings) or bool(kind.recognise and "." not in name)


@dataclass
class SplitSearch:
    """A search for splits, in the root and then in the folders below it."""

    root: str
    storage: Storage
    noun: str
    is_data: Callable[[str], object]
    """Whether a file of this name is data of the wanted kind."""
    takes_files: bool = True
    """False where a file is one sample, so that only a folder can be a split."""
    in_folders: Callable[[str], object] | None = None
    """In place of `is_data`, for the files within a folder that is named as a split."""

    @classmethod
    def of_samples(cls, root: Any, kind: FileKind, storage_options: Any) -> "SplitSearch":
        path = as_path("root", root)
        return cls(path, storage_for(path, storage_options), kind.noun, named_like(kind), False)

    def candidates(self) -> list[Candidate]:
        """All that are named as splits, at the first depth that has a training set."""
        if (
            self.takes_files
            and not self.storage.is_folder(self.root)
            and WILDCARD.search(self.root)
        ):
            return self._matches()
        check_folder(self.storage, self.root)
        level: list[tuple[str, tuple[str, ...]]] = [(self.root, ())]
        for _ in range(_DEEPEST):
            found, below = [], []
            for folder, above in level:
                for name, is_folder in entries_of(self.storage, folder):
                    path = self.storage.join(folder, name)
                    if (named := parse(name)) and self._is_wanted(path, is_folder):
                        found.append(Candidate(path, above, named, is_folder))
                    if is_folder:
                        below.append((path, (*above, name)))
            if TRAIN in sets_among(candidate.name.split for candidate in found):
                return found
            level = below[:_MOST_FOLDERS_A_LEVEL]
        return []

    def _is_wanted(self, path: str, is_folder: bool) -> bool:
        if is_folder:
            return holds(self.storage, path, self.in_folders or self.is_data)
        return self.takes_files and bool(self.is_data(os.path.basename(path)))

    def _matches(self) -> list[Candidate]:
        paths, found = self.storage.glob(self.root), []
        if not paths:
            return []
        for path, names in zip(paths, below_common_folder(paths), strict=True):
            for depth, name in enumerate(names):
                if named := parse(name):
                    found.append(Candidate(path, tuple(names[:depth]), named, False))
                    break
        return found

    def places(self, candidates: list[Candidate] | None = None) -> dict[str, Any]:
        """The file or folder of each set; for several files a pattern, or else a list."""
        candidates = self.candidates() if candidates is None else candidates
        if not self.takes_files and (splits := self._within_classes(candidates)):
            return splits
        return {name: self._as_one(chosen) for name, chosen in self.choose(candidates).items()}

    def choose(self, candidates: Iterable[Candidate]) -> dict[str, list[Candidate]]:
        """For each set, what is named most like the others. Its shards stay together."""
        by_split: dict[str, dict[_Family, list[Candidate]]] = defaultdict(lambda: defaultdict(list))
        for candidate in candidates:
            own = _Family(candidate.above, candidate.name.stem, candidate.is_folder)
            by_split[candidate.name.split][own].append(candidate)
        sets = sets_among(by_split)
        if TRAIN not in sets:
            raise self.none_found()
        preferred = {family for split in list(sets.values())[1:] for family in by_split[split]}
        chosen = {}
        for name, split in sets.items():
            families = by_split[split]
            family = _plainest([one for one in families if one in preferred] or list(families))
            if family is None or (family.is_folder and len(families[family]) > 1):
                rivals = [members[0] for members in families.values()]
                rivals = families[family] if family else rivals
                raise ArgumentError(
                    f"Several things in {self.root!r} could be the {name!r} set: "
                    f"{some_of(rival.path for rival in rivals)}. Give a narrower folder or "
                    'pattern, or a dict such as `{"train": ..., "test": ...}`.'
                )
            chosen[name] = families[family]
            if name == TRAIN:
                preferred = {family}
        return chosen

    def none_found(self) -> MissingFileError:
        is_folder = self.storage.is_folder(self.root)
        names = self.storage.names_in(self.root) if is_folder else self.storage.glob(self.root)
        return MissingFileError(
            f"Found no {self.noun}s in {self.root!r} that are named as a training set, with "
            f'"train" in the name of a folder{" or file" if self.takes_files else ""}. It holds '
            f"{some_of(names, limit=10)}. To divide one set, open it and call `split`."
        )

    def _within_classes(self, candidates: list[Candidate]) -> dict[str, str]:
        """The sets of a folder whose classes each hold their splits, as in `cat/train`."""
        classes = {candidate.above for candidate in candidates}
        if len(classes) < 2 or any(len(above) != 1 for above in classes):
            return {}
        for candidate in candidates:  # Folders in it would be the classes of a whole data set.
            if any(is_folder for _, is_folder in entries_of(self.storage, candidate.path)):
                return {}
        sets = sets_among(candidate.name.split for candidate in candidates)
        return {name: SplitOfClasses.of(self.root, split) for name, split in sets.items()}

    def _as_one(self, members: list[Candidate]) -> str | list[str]:
        first, paths = members[0], sorted(member.path for member in members)
        if first.is_folder:
            return self._unwrapped(first)
        if len(paths) == 1:
            return first.path
        start = os.path.commonprefix(paths).rstrip("0123456789")  # noqa: RUF071 (for a pattern)
        end = os.path.splitext(paths[0])[1]
        pattern = f"{start}*{end if all(path.endswith(end) for path in paths) else ''}"
        is_exact = not WILDCARD.search(start + end) and self.storage.glob(pattern) == paths
        return pattern if is_exact else paths

    def _unwrapped(self, folder: Candidate) -> str:
        """The folder with a split's data. Unpacking `train.zip` often gives `train/train`."""
        (name, is_folder), *others = entries_of(self.storage, folder.path)
        if is_folder and not others and split_of(name) == folder.name.split:
            return self.storage.join(folder.path, name)
        return folder.path


class _Family(NamedTuple):
    """What the splits of one data set, and the shards of one split, have in common."""

    above: tuple[str, ...]
    stem: tuple[str, ...]
    is_folder: bool


def _plainest(families: list[_Family]) -> _Family | None:
    """The one whose name the others only add to, as `train_labels.csv` does to `train.csv`."""

    def is_plainer(one: _Family, other: _Family) -> bool:
        are_alike = (one.above, one.is_folder) == (other.above, other.is_folder)
        return one == other or (are_alike and set(one.stem) < set(other.stem))

    plain = (one for one in families if all(is_plainer(one, other) for other in families))
    return next(plain, None)


def named_sets(given: Mapping[Any, Any]) -> dict[str, Any]:
    """The values of a dict whose keys are the names of splits."""
    keys: dict[str | None, list[Any]] = defaultdict(list)
    for key in given:
        keys[split_of(str(key))].append(key)
    sets = sets_among(filter(None, keys))
    if TRAIN not in sets:
        raise ArgumentError(f'`root` needs a split named "train". It has {some_of(given)}.')
    found = {}
    for name, split in sets.items():
        plain = [key for key in keys[split] if str(key).lower() in (name, split)]
        key, *rivals = plain or keys[split]
        if rivals:
            raise ArgumentError(
                f"Several splits could be the {name!r} set: {some_of(keys[split])}. Pass a dict "
                "with one of them."
            )
        found[name] = given[key]
    return found


def folder_for_split(storage: Storage, folder: str, split: str | None) -> str:
    """The folder's neighbour that is named as `split`, or else the folder itself."""
    above, name = os.path.split(folder.rstrip("/" + os.sep))
    own = parse(name)
    if own is None or split in (None, own.split):
        return folder
    for other, is_folder in entries_of(storage, above or "."):
        named = parse(other)
        if is_folder and named and (named.split, named.stem) == (split, own.stem):
            return storage.join(above, other) if above else other
    return folder
