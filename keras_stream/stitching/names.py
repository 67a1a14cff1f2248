"""The names of the files that results are written to."""

import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

_ENDING = re.compile(r"(?<=.)\.[a-z][a-z0-9]{1,4}(\.gz)?$", re.IGNORECASE)
_MOST_BYTES = 140
"""With an output's name and the marks of a partial file, a name stays within 255 bytes."""


def scene_names(keys: Sequence[str], stems: Sequence[str] | None = None) -> list[str]:
    """A plain and different name for each key: its path below the folder that all have in common.

    `stems` stand in for the names of the files.
    """
    paths = [key.replace("\\", "/").rstrip("/") for key in keys]
    folders = [posixpath.dirname(path).split("/") for path in paths]
    common = len(posixpath.commonprefix(folders))
    stems = stems or [_ENDING.sub("", posixpath.basename(path)) for path in paths]
    joined = (_joined(own[common:], stem) for own, stem in zip(folders, stems, strict=True))
    return _different([_plain(name, _MOST_BYTES) for name in joined])


def _joined(folders: list[str], stem: str) -> str:
    """A folder is left out if the stem repeats it, as that of `P1/P1.nii` does."""
    return "_".join([*(own for own in folders if not f"{stem}_".startswith(f"{own}_")), stem])


def output_names(places: Sequence[Sequence[object]]) -> list[str]:
    """What follows the name of a scene for each output: nothing if there is only one."""
    if len(places) == 1:
        return [""]
    names = ("_".join(map(str, place)).replace(".", "_") for place in places)
    return [f".{name}" for name in _different([_plain(name, 48) for name in names])]


def _plain(name: str, most_bytes: int) -> str:
    name = re.sub(r"[^\w.\- ]", "_", unicodedata.normalize("NFC", name))
    return name.encode()[-most_bytes:].decode(errors="ignore").strip(". ") or "_"


def _different(names: list[str]) -> list[str]:
    """Add its place to each name that is repeated. Some file systems ignore case."""
    while True:
        counts = Counter(name.casefold() for name in names)
        if len(counts) == len(names):
            return names
        names = [
            f"{name}-{place}" if counts[name.casefold()] > 1 else name
            for place, name in enumerate(names)
        ]
