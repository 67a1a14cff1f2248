"""Decides about the files of a folder that lack the usual extensions of their kind."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from keras_stream._util.checks import counted, some_of
from keras_stream.errors import DataError, Fix, MissingFileError, warn
from keras_stream.storage.archived import ARCHIVE_ENDING
from keras_stream.storage.compression import COMPRESSED_ENDING
from keras_stream.storage.local import Storage, unless_outage

_LITTER = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir", "icon\r"})
NO_DATA_ENDING = r"(\.(bak|old|orig|tmp|part|partial|crdownload|thm|lrv|ovr|msk|aux)|~|_original)$"
"""Backups, unfinished downloads, thumbnails and overviews, which may have the data's format."""
_SIDE_FILE = re.compile(
    r"\.(txt|json|jsonl|xml|xmp|csv|tsv|ya?ml|ini|cfg|toml|log|py|ipynb|sh|idx|crc|md5|sha\d*)$"
    rf"|{NO_DATA_ENDING}"
    r"|^(readme|licen[cs]e|copying|notice|citation|changelog|_success|md5sums|dicomdir)(\.|$)"
)
# These are as often a logo, a paper or a model as they are samples.
_OFTEN_NO_SAMPLE = (
    *(".svg", ".ico", ".psd", ".gif", ".mid", ".midi", ".m3u8", ".pkl", ".mat", ".pt", ".h5"),
    *(".pdf", ".doc", ".docx", ".rtf", ".md", ".rst", ".html", ".htm", ".odt", ".epub", ".eml"),
)
_COMPRESSED = re.compile(f"{COMPRESSED_ENDING}$")
_HEAD_BYTES = 512
# An extension is no longer looked into once this many of its files, and no others, were no data.
_MOST_MISSES, _MOST_REMOTE_MISSES = 1000, 20
_FEWEST_FOR_A_SET = 3

SKIP = Fix("on_error", '"skip"', "to go on without them")


@dataclass(frozen=True)
class FileKind:
    """The files that one kind of sequence reads."""

    noun: str
    extensions: tuple[str, ...]
    unsupported: tuple[str, ...] = ()
    """Extensions of the same kind of data in formats that we lack."""
    recognise: Callable[[bytes], object] | None = None
    """Tells from a file's first bytes whether it is of this kind."""
    rare: tuple[str, ...] = ()
    """Read unless a converted copy lies beside the file."""
    recognise_unsupported: Callable[[bytes], object] | None = None
    """Tells from a file's first bytes whether it is of this kind, in a format that we lack."""
    targets: tuple[str, ...] = ()
    """The extensions, beside its own, of files that its labels may name."""
    advice: str = ""
    """What to say of a folder without such files, if no list of extensions would tell."""

    @property
    def endings(self) -> tuple[str, ...]:
        """The extensions of all files that can be read."""
        return self.extensions + self.rare


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def refuse_unless(skips: bool | None, problem: str, *fixes: Fix) -> None:
    """Raise for files that would be left out, or only warn if the user lets bad samples go.

    `skips` is `None` where no argument could allow it.
    """
    if not skips:
        raise DataError(problem, *fixes, *([] if skips is None else [SKIP]))
    warn(f"{problem} They are left out.")


class OddFiles:
    """Takes those of such files that are samples, and remembers the rest."""

    def __init__(self, storage: Storage, kind: FileKind) -> None:
        self._storage, self._kind = storage, kind
        self._most_misses = _MOST_REMOTE_MISSES if storage.is_remote else _MOST_MISSES
        self._misses: Counter[str] = Counter()
        self._hits: set[str] = set()
        self._passed: Counter[str] = Counter()
        # By class: samples that we cannot read, files that may be such, and files of unknown use.
        self._unread: dict[str, list[str]] = defaultdict(list)
        self._doubtful: dict[str, list[str]] = defaultdict(list)
        self._unknown: Counter[str] = Counter()
        self._twins: list[str] = []
        self._lost: list[str] = []
        self._archives: list[str] = []

    def adopt(self, folder: str, names: list[str], taken: list[str], owner: str) -> list[str]:
        """Those of `names` that are samples too. `taken` are the others in that folder."""
        adopted, stems = [], None
        for name in sorted(names):  # So that every host looks into the same files.
            extension = os.path.splitext(name)[1].lower()
            self._passed[extension] += 1
            if is_litter(name) or _SIDE_FILE.search(name.lower()):
                continue
            is_read = self._is_read(folder, name, extension)
            if is_read is None:
                self._unknown[owner] += 1
                continue
            if stems is None:
                stems = {*taken, *(os.path.splitext(own)[0] for own in taken)}
            # `a.jpg.1` is what a second download of that name is called.
            is_copy = extension and not extension[1:].isdecimal()
            if is_copy and (name in stems or os.path.splitext(name)[0] in stems):
                self._twins.append(folder + name)
            elif extension in _OFTEN_NO_SAMPLE or not (extension or self._kind.recognise):
                self._doubtful[owner].append(folder + name)
            elif is_read:
                adopted.append(name)
            else:
                self._unread[owner].append(folder + name)
        return adopted

    def note_archives(self, folder: str, names: list[str], subfolders: Iterable[str]) -> None:
        """Remember the archives among `names` that no folder of their name shows to be unpacked."""
        if not ARCHIVE_ENDING.search("/".join(names)):
            return
        unpacked = {*subfolders, os.path.basename(folder[:-1])}
        for name in sorted(names):
            if (ending := ARCHIVE_ENDING.search(name)) and name[: ending.start()] not in unpacked:
                self._archives.append(folder + name)

    def _is_read(self, folder: str, name: str, extension: str) -> bool | None:
        """Whether we read the file's format. `None` if it is not of this kind."""
        kind, lower = self._kind, name.lower()
        if lower.endswith(kind.rare):
            return True
        if extension in kind.unsupported or _COMPRESSED.sub("", lower).endswith(kind.extensions):
            return False
        if kind.recognise is None:
            return None if extension else False
        if extension not in self._hits and self._misses[extension] >= self._most_misses:
            return None
        head = b""
        with unless_outage(folder + name):
            try:
                with self._storage.open(folder + name) as file:
                    head = file.read(_HEAD_BYTES)
            except MissingFileError:  # A link to nothing, which may stand for a whole folder.
                if not extension:
                    self._lost.append(folder + name)
        is_unsupported = kind.recognise_unsupported and kind.recognise_unsupported(head)
        if is_unsupported or kind.recognise(head):
            self._hits.add(extension)
            return not is_unsupported
        self._misses[extension] += 1
        return None

    def rare_outnumber(self, found: int) -> bool:
        """True if files that we can read but doubted, such as GIFs as videos, are the most."""
        doubted = (path for paths in self._doubtful.values() for path in paths)
        return sum(path.lower().endswith(self._kind.rare) for path in doubted) > found

    def tally(self) -> str:
        return ", ".join(
            f"{count:,} {extension!r}" if extension else f"{count:,} without an extension"
            for extension, count in self._passed.most_common(8)
        )

    def report(self, directory: str, counts: dict[str, int], skips: bool | None) -> None:
        """Tell of what was not taken. `counts` has the number of samples in each class."""
        noun, readable = self._kind.noun, ", ".join(self._kind.extensions)
        if self._lost:
            refuse_unless(
                skips,
                f"{directory!r} holds links to nothing, which may stand for whole folders: "
                f"{some_of(self._lost)}. Check the disk or mount, or remove them.",
            )
        unread: list[str] = []
        doubtful: list[str] = []
        for owner, count in counts.items():
            unread += self._unread[owner]
            own = self._doubtful[owner]
            (unread if len(own) >= max(count + 1, _FEWEST_FOR_A_SET) else doubtful).extend(own)
        if unread:
            refuse_unless(
                skips,
                f"{directory!r} holds {counted(len(unread), 'file')} that look like {noun}s but "
                f"have a format that is not read: {some_of(unread)}. "
                f"Convert them to one of {readable}, or move them out.",
            )
        for owner, count in counts.items():
            if not count and self._unknown[owner] >= _FEWEST_FOR_A_SET:
                refuse_unless(
                    skips,
                    f"The class folder {owner!r} of {directory!r} holds "
                    f"{counted(self._unknown[owner], 'file')}, of which none can be read as "
                    f"{noun}s. Convert them to one of {readable}, or move the folder out.",
                )
        if doubtful:
            warn(
                f"Took {counted(len(doubtful), 'file')} in {directory!r} for side files: "
                f"{some_of(doubtful)}. If they are samples, convert them to one of {readable}."
            )
        if self._archives:
            warn(
                f"Did not look into {counted(len(self._archives), 'archive')} in {directory!r}: "
                f"{some_of(self._archives)}. Unpack any that holds further {noun}s, and move the "
                "archives out."
            )
        if self._twins:
            warn(
                f"Took {counted(len(self._twins), 'file')} in {directory!r} for copies of the "
                f"{noun}s of the same name: {some_of(self._twins)}. If they are samples of their "
                "own, rename them."
            )
