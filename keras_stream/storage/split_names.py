"""The one rule for which files and folders are named as splits."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from keras_stream._util.checks import some_of
from keras_stream.errors import ArgumentError, Fix
from keras_stream.storage.paths import common_folder

TRAIN, VALIDATION, TEST = "train", "validation", "test"
_SPELLINGS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "dev": ("dev",),
    "eval": ("eval", "evaluation"),
    "test": ("test", "testing"),
    "holdout": ("holdout",),
    "trainval": ("trainval",),
    "unsupervised": ("unsupervised",),
}
_SPLIT_OF_WORD = {
    word + ending: split
    for split, words in _SPELLINGS.items()
    for word in words
    for ending in ("", "set", "data")
}
# For each set, the splits that may stand for it, best first. None stands for two.
_CANDIDATES = {
    TRAIN: ("train", "trainval"),
    VALIDATION: ("val", "dev", "eval"),
    TEST: ("test", "holdout", "eval"),
}
_MAY_NAME_ONE = re.compile("train|val|dev|test|holdout|unsupervised", re.IGNORECASE)
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\dA-Za-z_]+|\d+(?:[kKmM](?![a-zA-Z]))?")
_SHARD_NUMBER = re.compile(r"\d+-of-\d+(-[0-9a-f]{8,})?")
_FILLERS = {"set", "data", "dataset", "split", "images"}
# After these, a number tells two data sets apart, and not two shards of one.
_VARIANTS = {"fold", "cv", "split", "seed", "run", "v", "version"}


class SplitName(NamedTuple):
    """A name that has a split in it, such as `x_train.npy`."""

    split: str
    """Such as "train", "val" or "dev"."""
    others: tuple[str, ...]
    """Its other words, without the numbers of shards."""

    @property
    def stem(self) -> tuple[str, ...]:
        """What it shares with the names of the other splits of its data set."""
        return tuple(word for word in self.others if word not in _FILLERS)


def words_in(name: str) -> list[str]:
    return [word.lower() for word in _WORDS.findall(name)]


def parse(name: str) -> SplitName | None:
    """The split in a name. Of several the last counts, as in `my_test-train.tfrecord`."""
    if not _MAY_NAME_ONE.search(name):
        return None
    words = words_in(_SHARD_NUMBER.sub("", name))
    splits = [_SPLIT_OF_WORD.get(word) for word in words]
    if not any(splits):
        return None
    start = last = max(place for place, split in enumerate(splits) if split)
    split, before = str(splits[last]), splits[last - 1] if last else None
    if (before, split) == ("train", "val"):
        start, split = last - 1, "trainval"
    elif (before, split) == ("test", "dev"):  # COCO's `test-dev2017`.
        start, split = last - 1, "test"
    others = tuple(
        word
        for place, word in enumerate(words)
        if not start <= place <= last
        and (not word.isdecimal() or (place > 0 and words[place - 1] in _VARIANTS))
    )
    return SplitName(split, others)


def split_of(name: str) -> str | None:
    named = parse(name)
    return named.split if named else None


def sets_among(splits: Iterable[str]) -> dict[str, str]:
    """Which of these splits is the training, the validation and the test set."""
    present = set(splits)
    if present & {"val", "dev", "eval"}:  # It would hold the validation set too.
        present.discard("trainval")
    chosen: dict[str, str] = {}
    for name, candidates in _CANDIDATES.items():
        free = [split for split in candidates if split in present - set(chosen.values())]
        if free:
            chosen[name] = free[0]
    return chosen


def several_splits(names: Iterable[str]) -> list[str]:
    """One name for each split, if these neighbours are splits of one data set.

    They are if two differ only in their split, or if most have one. So the classes `bus`, `car` and
    `train` are none, nor are `bullet_train` and `test_tube` among many others.
    """
    distinct = set(names)
    named = {name: found for name in sorted(distinct) if (found := parse(name))}
    by_stem: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    by_split: dict[str, str] = {}
    for name, found in named.items():
        by_stem[found.stem].setdefault(found.split, name)
        by_split.setdefault(found.split, name)
    groups = list(by_stem.values())
    if 2 * len(named) > len(distinct):
        groups.append(by_split)
    return next((list(group.values()) for group in groups if len(group) > 1), [])


def below_common_folder(paths: Sequence[str]) -> list[list[str]]:
    """The names that make up each path, from where the paths part."""
    start = len(common_folder(paths))
    return [path[start:].replace(os.sep, "/").split("/") for path in paths]


def splits_in(paths: Sequence[str]) -> list[str]:
    """One name for each split, if these paths lead into several, at any depth."""
    if len(paths) < 2:
        return []
    by_depth: dict[int, set[str]] = defaultdict(set)
    for names in below_common_folder(paths):
        for depth, name in enumerate(filter(None, names)):
            by_depth[depth].add(name)
    return next(filter(None, map(several_splits, by_depth.values())), [])


def refuse_splits(place: str, paths: Sequence[str], *fixes: Fix) -> None:
    """Refuse the files or folders that a folder or pattern leads to, if they are several splits."""
    if names := splits_in(paths):
        raise holds_splits(repr(place), names, *fixes)


def holds_splits(what: str, names: Iterable[str], *fixes: Fix) -> ArgumentError:
    return ArgumentError(
        f"{what} holds different splits, such as {some_of(names)}, which would be read as one set. "
        "Open them with the `splits` method of the sequence's class, as in `.splits(root)`, or "
        "name one. To read them together, list their files or use `ks.concat`.",
        *fixes,
    )


class SplitOfClasses(str):
    """A folder of classes that each hold their splits, of which only one is to be read."""

    split_name: str

    @classmethod
    def of(cls, folder: str, split: str) -> "SplitOfClasses":
        place = cls(folder)
        place.split_name = split
        return place
