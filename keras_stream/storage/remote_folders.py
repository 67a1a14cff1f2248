"""Lists the folders of a server. A bucket has only keys, and some fit no tree of folders."""

import contextlib
import fnmatch
from collections.abc import Callable
from typing import Any

from keras_stream.errors import DataError, ForbiddenError, MissingFileError
from keras_stream.storage.connection import Connection
from keras_stream.storage.local import WILDCARD, Entry
from keras_stream.storage.urls import as_folder
from keras_stream.storage.versions import Facts


class RemoteFolders:
    """What the listings have told so far. In a key, `a//b` and `a/./b` count as `a/b`."""

    def __init__(self, is_bucket: bool, join: Callable[[str, str], str]) -> None:
        self._is_bucket, self._join = is_bucket, join
        self.files: dict[str, Facts] = {}
        self.folders: set[str] = set()
        self.true_paths: dict[str, str] = {}
        """For the path of each odd key, the key as it is stored."""
        self._odd_entries: dict[str, set[Entry]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "files": {}, "folders": set()}

    def list_folder(self, connection: Connection, folder: str) -> list[Entry]:
        folder, own = as_folder(folder), _own_name(connection, folder)
        infos: list[dict[str, Any]] = []
        if self._is_bucket and own.partition("/")[2].startswith("/"):
            self._adopt(connection, folder, "")  # Clients would list it without that slash.
        else:
            may_lack = [MissingFileError] if folder in self._odd_entries else []
            with contextlib.suppress(*may_lack):
                # A listing may take many pages, so it has only the client's time-out for each.
                infos = connection.request(folder, lambda fs, **_: fs.ls(f"{folder}/", detail=True))
        entries: dict[Entry, Facts] = {}
        for info in infos:
            name = info["name"].rstrip("/").rpartition("/")[2]
            if info["name"].strip("/") == own or name == ".":
                # Some tools store a folder as an empty object, but `own//x` shows like this too.
                if self._is_bucket and info["type"] == "directory":
                    self._adopt(connection, folder, "./" if name == "." else "/")
            else:
                is_folder = info["type"] == "directory" or info["name"].endswith("/")
                entries[Entry(name, is_folder)] = Facts.of(info)
        odd = self._odd_entries.get(folder, set())
        for entry, facts in list(entries.items()):
            path, twin = self._join(folder, entry.name), Entry(entry.name, True)
            if entry.folder:
                self.folders.add(path)
            elif entry in odd:
                raise _same_path(path, self.true_paths[path])
            elif facts.size == 0 and (twin in entries or entry.name.endswith("_$folder$")):
                del entries[entry]  # It only marks a folder.
            else:
                self.files[path] = facts
        return [*entries, *sorted(odd - entries.keys())]

    def _adopt(self, connection: Connection, folder: str, start: str) -> None:
        """Give a place in the tree to the keys that go on from the folder with `start`."""
        own = _own_name(connection, folder)
        bucket, _, prefix = f"{own}/{start}".partition("/")
        found = connection.request(
            folder, lambda fs, **_: fs.find(bucket, prefix=prefix, detail=True)
        )
        for key, info in found.items():
            if info["type"] != "file" or key.endswith("/") or not key.startswith(f"{own}/"):
                continue
            path, true_path = folder, folder + key[len(own) :]
            names = [name for name in key[len(own) :].split("/") if name not in ("", ".")]
            for depth, name in enumerate(names, 1):
                self._odd_entries.setdefault(path, set()).add(Entry(name, depth < len(names)))
                self.folders.add(path)
                path = f"{path}/{name}"
            if self.true_paths.setdefault(path, true_path) != true_path:
                raise _same_path(self.true_paths[path], true_path)
            self.files[path] = self.files[true_path] = Facts.of(info)

    def glob(self, connection: Connection, pattern: str) -> list[str]:
        wildcard = WILDCARD.search(pattern)
        if not (self._is_bucket and wildcard) or "**" in pattern:
            return self._glob_by_client(connection, pattern)[0]
        # The client would not look behind a second slash.
        top = pattern[: wildcard.start()].rpartition("/")[0]
        names = pattern[len(top) + 1 :].split("/")
        files: list[str] = []
        folders = [top]
        if not WILDCARD.match(names[0]):  # The server can filter by what comes before a wildcard.
            files, folders = self._by_stem(connection, top, names.pop(0))

        def entries_of(folder: str) -> list[Entry]:
            with contextlib.suppress(MissingFileError):
                return self.list_folder(connection, folder)
            return []

        for name in names:
            listings = zip(folders, connection.threads.map(entries_of, folders), strict=True)
            found = [
                (f"{folder}/{entry.name}", entry.folder)
                for folder, entries in listings
                for entry in entries
                if fnmatch.fnmatchcase(entry.name, name)
            ]
            files = [path for path, is_folder in found if not is_folder]
            folders = [path for path, is_folder in found if is_folder]
        return files

    def _by_stem(self, connection: Connection, top: str, name: str) -> tuple[list[str], list[str]]:
        files, folders = self._glob_by_client(connection, f"{top}/{name}")
        with contextlib.suppress(ForbiddenError, MissingFileError):
            self._adopt(connection, top, "/")
        for entry in self._odd_entries.get(top, ()):
            if fnmatch.fnmatchcase(entry.name, name):
                if (path := f"{top}/{entry.name}") in files and not entry.folder:
                    raise _same_path(path, self.true_paths[path])
                (folders if entry.folder else files).append(path)
        return files, sorted(set(folders))

    def _glob_by_client(self, connection: Connection, pattern: str) -> tuple[list[str], list[str]]:
        """The files and the folders that match."""
        found = connection.request(pattern, lambda fs, **_: fs.glob(pattern, detail=True))
        # Results lose the scheme and, on some file systems, the host.
        start = pattern[: len(pattern) - len(connection.file_system._strip_protocol(pattern))]
        above = {name.rpartition("/")[0] for name in found}
        files = {
            start + name: Facts.of(info)
            for name, info in found.items()
            if info["type"] == "file" and not (name.endswith("/") or _marks(name, info, above))
        }
        self.files.update(files)
        # A key hides the folder of its own name, so an empty one may be either.
        return list(files), [start + name for name, info in found.items() if not info.get("size")]


def _marks(name: str, info: dict[str, Any], folders: set[str]) -> bool:
    return info.get("size") == 0 and (name in folders or name.endswith("_$folder$"))


def _own_name(connection: Connection, folder: str) -> str:
    return str(connection.file_system._strip_protocol(folder)).strip("/")


def _same_path(one: str, other: str) -> DataError:
    return DataError(
        f"{one!r} and {other!r} differ only by a second slash or a dot, and may be one file "
        "twice. Remove or rename one of them."
    )
