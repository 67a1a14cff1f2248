"""A backup: all that training changes, and the position in the data, in one atomic file."""

import contextlib
import json
import re
import zipfile
import zlib
from collections.abc import Container
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_stream._util.dtypes import as_dtype
from keras_stream._util.files import atomic_file
from keras_stream._util.trees import Array
from keras_stream.callbacks.training_state import (
    OPTIMIZERS,
    as_plain,
    callback_state,
    describe_variables,
    from_plain,
    global_generator_states,
    restore_callback,
    restore_global_generators,
)
from keras_stream.errors import ArgumentError, DataError, StorageError
from keras_stream.order.shares import Hosts

BACKUP_VERSION = 1
KEPT_WITH_OTHER_HOSTS = 3
"""Hosts can be stopped one save apart, and each may add another on SIGTERM."""


class _File(NamedTuple):
    """A backup in the folder."""

    number: int
    host: int
    path: Path


class Backups:
    """The backups in a folder as one host sees them, numbered by the steps done in all.

    Each host writes its own. After the number of hosts has changed, any host's will do.
    """

    def __init__(self, folder: Path, trial: str, hosts: Hosts) -> None:
        self.folder, self._trial, self._hosts = folder, trial, hosts

    def _files(self, name: str = r"{}\.zip") -> list[_File]:
        """Those of all hosts, the oldest first."""
        pattern = re.compile(name.format(rf"{re.escape(self._trial)}host(\d+)-step(\d+)"))
        matches = ((pattern.fullmatch(path.name), path) for path in self.folder.glob("*"))
        return sorted(_File(int(match[2]), int(match[1]), path) for match, path in matches if match)

    def numbers(self) -> list[int]:
        """The steps that this host can go on from."""
        files = self._files()
        own = {file.number for file in files if file.host == self._hosts.own}
        others = {file.number for file in files} - own
        return sorted(own | set(filter(self.is_of_other_hosts, others)))

    def is_of_other_hosts(self, number: int) -> bool:
        """True if another number of hosts wrote this backup."""
        with contextlib.suppress(FileNotFoundError):  # A host that is ahead may have deleted it.
            return bool(self.facts(number)["data"]["num_shards"] != self._hosts.total)
        return False

    def _own_path(self, number: int) -> Path:
        return self.folder / f"{self._trial}host{self._hosts.own}-step{number}.zip"

    def path(self, number: int) -> Path:
        """This host's file, or else another's."""
        if (own := self._own_path(number)).exists():
            return own
        paths = [file.path for file in self._files() if file.number == number] or [own]
        return paths[self._hosts.own % len(paths)]

    def numbers_of_hosts(self) -> list[set[int]]:
        """Those of each host of this run that has backups in the folder."""
        by_host: dict[int, set[int]] = {}
        for file in self._files():
            by_host.setdefault(file.host, set()).add(file.number)
        return [numbers for host, numbers in by_host.items() if host < self._hosts.total]

    def seeds_of_hosts(self, count: int) -> list[int] | None:
        """The seed in the newest backup of each of so many hosts; `None` if they had the same."""
        newest = {file.host: file.path for file in self._files() if file.host < count}
        seeds = [_facts(path)["data"]["seed"] for _, path in sorted(newest.items())]
        if len(seeds) >= min(2, count) and len(set(seeds)) == 1:
            return None
        if len(seeds) < count:
            raise ArgumentError(
                f"To go on with other hosts, Resume needs the seed of each of the {count} earlier "
                f"ones, but {str(self.folder)!r} has backups of {len(seeds)}. Copy the others "
                "there. If all had the same `seed`, leave it out now, and the saved one is used."
            )
        return seeds

    def save(
        self, number: int, facts: dict[str, Any], variables: list[Any], callbacks: dict[str, Any]
    ) -> None:
        arrays: list[Array] = []
        about = {
            "version": BACKUP_VERSION,
            **facts,
            "variables": describe_variables(variables),
            "stored_as": [],
            "generators": global_generator_states(),
            "callbacks": {
                name: as_plain(callback_state(callback), arrays)
                for name, callback in callbacks.items()
            },
        }
        try:
            with (
                atomic_file(self._own_path(number), durable=True) as file,
                zipfile.ZipFile(file, "w") as archive,
            ):
                for at, variable in enumerate(variables):  # One at a time, to spare memory.
                    value = np.asarray(keras.ops.convert_to_numpy(variable))
                    about["stored_as"].append(value.dtype.name)
                    archive.writestr(f"{at}.bin", value.tobytes())
                for at, array in enumerate(arrays):
                    archive.writestr(f"callbacks/{at}.bin", array.tobytes())
                archive.writestr("about.json", json.dumps(about))
        except OSError as error:
            raise StorageError(
                f"Could not write a backup to {str(self.folder)!r}: {error}. Earlier ones are "
                f"intact."
            ) from error
        kept = KEPT_WITH_OTHER_HOSTS if self._hosts.total > 1 else 1
        numbers = {file.number for file in self._files() if self._looks_after(file)}
        self.delete(keep=sorted(other for other in numbers if other <= number)[-kept:])

    def _looks_after(self, file: _File) -> bool:
        """True for this host's files, and for those of hosts that the run no longer has."""
        return file.host == self._hosts.own or file.host >= self._hosts.total

    def delete(self, keep: Container[int] = ()) -> None:
        unwanted = [file for file in self._files() if file.number not in keep]
        for file in filter(self._looks_after, unwanted + self._files(r"\.{}\.zip\..*\.partial")):
            file.path.unlink(missing_ok=True)

    def facts(self, number: int) -> dict[str, Any]:
        return _facts(self.path(number))

    def fits(self, number: int, variables: list[Any]) -> bool:
        return bool(self.facts(number)["variables"] == describe_variables(variables))

    def restore(self, number: int, variables: list[Any]) -> None:
        about = self.facts(number)
        if not self.fits(number, variables):
            first = ""
            for before, now, variable in zip(
                about["variables"], describe_variables(variables), variables, strict=False
            ):
                if before != now:
                    first = f"; {variable.path} was {before} and is {now}"
                    break
            raise ArgumentError(
                f"Cannot resume from {str(self.path(number))!r}, because the model, optimizer or "
                f"metrics have changed: there were {len(about['variables'])} variables and there "
                f"are {len(variables)}{first}. Undo that, build any optimizer of your own before "
                f"`fit`, or start a new run in another folder."
            )
        contents = _read(self.path(number), [f"{at}.bin" for at in range(len(variables))])
        for variable, dtype, content in zip(variables, about["stored_as"], contents, strict=True):
            value: Array = np.frombuffer(content, as_dtype(dtype)).reshape(variable.shape)
            variable.assign(value.copy())
        restore_global_generators(about["generators"])

    def restore_callbacks(self, number: int, callbacks: dict[str, Any]) -> list[str]:
        """Restore the callbacks, and return the names of those that the backup lacks."""
        saved = self.facts(number).get("callbacks", {})  # Version 1 of a backup need not have them.
        path = self.path(number)
        for name in callbacks.keys() & saved.keys():
            state = from_plain(saved[name], lambda at: _read(path, [f"callbacks/{at}.bin"])[0])
            restore_callback(callbacks[name], state)
        anew = [name for name in callbacks if name not in saved]
        return [name for name in anew if name != OPTIMIZERS or callbacks[name].found()]


def _facts(path: Path) -> dict[str, Any]:
    content = _read(path, ["about.json"])[0]
    try:
        about: dict[str, Any] = dict(json.loads(content))
    except (ValueError, TypeError, RecursionError) as error:
        raise _damaged(path, error) from None
    if about.get("version") != BACKUP_VERSION:
        raise ArgumentError(
            f"{str(path)!r} has version {about.get('version')!r}; this keras_stream reads version "
            f"{BACKUP_VERSION}. Upgrade keras_stream."
        )
    return about


def _read(path: Path, names: list[str]) -> list[bytes]:
    try:
        with zipfile.ZipFile(path) as archive:
            return list(map(archive.read, names))
    except (zipfile.BadZipFile, KeyError, EOFError, NotImplementedError, zlib.error) as error:
        raise _damaged(path, error) from None


def _damaged(path: Path, cause: Exception) -> DataError:
    return DataError(f"The backup {str(path)!r} is damaged ({cause}). Delete it to start again.")
