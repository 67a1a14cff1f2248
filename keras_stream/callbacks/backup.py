"""The files of `Resume`: all variables and the data position in one, written atomically."""

import json
import re
import zipfile
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_stream._util.dtypes import as_dtype
from keras_stream._util.files import atomic_file
from keras_stream._util.trees import Array
from keras_stream.callbacks.model_state import global_generator_states, restore_global_generators
from keras_stream.errors import ArgumentError, DataError, StorageError

BACKUP_VERSION = 1


def _describe(variables: list[Any]) -> list[list[Any]]:
    return [[str(variable.dtype), list(variable.shape)] for variable in variables]


class Backups:
    """One host's backups, numbered by the steps done in all."""

    def __init__(self, folder: Path, host: int, kept: int) -> None:
        self._folder = folder
        self._prefix = f"host{host}-step"
        self._kept = kept

    def numbers(self) -> list[int]:
        found = (
            re.fullmatch(rf"{self._prefix}(\d+)\.zip", path.name)
            for path in self._folder.glob("*.zip")
        )
        return sorted(int(match[1]) for match in found if match)

    def path(self, number: int) -> Path:
        return self._folder / f"{self._prefix}{number}.zip"

    def save(self, number: int, facts: dict[str, Any], variables: list[Any]) -> None:
        about = {
            "version": BACKUP_VERSION,
            **facts,
            "variables": _describe(variables),
            "stored_as": [],
            "generators": global_generator_states(),
        }
        try:
            with (
                atomic_file(self.path(number), durable=True) as file,
                zipfile.ZipFile(file, "w") as archive,
            ):
                for at, variable in enumerate(variables):  # One at a time, to spare memory.
                    value = np.asarray(keras.ops.convert_to_numpy(variable))
                    about["stored_as"].append(value.dtype.name)
                    archive.writestr(f"{at}.bin", value.tobytes())
                archive.writestr("about.json", json.dumps(about))
        except OSError as error:
            raise StorageError(
                f"Could not write a backup to {str(self._folder)!r}: {error}. Earlier ones are "
                f"intact."
            ) from error
        self.delete(keep=[other for other in self.numbers() if other <= number][-self._kept :])

    def delete(self, keep: list[int]) -> None:
        for number in set(self.numbers()) - set(keep):
            self.path(number).unlink(missing_ok=True)
        for unfinished in self._folder.glob(f".{self._prefix}*.partial"):
            unfinished.unlink(missing_ok=True)

    def facts(self, number: int) -> dict[str, Any]:
        about: dict[str, Any] = json.loads(self._read(number, ["about.json"])[0])
        if about.get("version") != BACKUP_VERSION:
            raise ArgumentError(
                f"{str(self.path(number))!r} has version {about.get('version')!r}; this "
                f"keras_stream reads version {BACKUP_VERSION}. Upgrade keras_stream."
            )
        return about

    def fits(self, number: int, variables: list[Any]) -> bool:
        return bool(self.facts(number)["variables"] == _describe(variables))

    def restore(self, number: int, variables: list[Any]) -> None:
        about = self.facts(number)
        if not self.fits(number, variables):
            pairs = zip(about["variables"], _describe(variables), variables, strict=False)
            first = next((f"; {v.path} was {a} and is {b}" for a, b, v in pairs if a != b), "")
            raise ArgumentError(
                f"Cannot resume from {str(self.path(number))!r}, because the model, optimizer or "
                f"metrics have changed: there were {len(about['variables'])} variables and there "
                f"are {len(variables)}{first}. Undo that, build any optimizer of your own before "
                f"`fit`, or start a new run in another folder."
            )
        contents = self._read(number, [f"{at}.bin" for at in range(len(variables))])
        for variable, dtype, content in zip(variables, about["stored_as"], contents, strict=True):
            value: Array = np.frombuffer(content, as_dtype(dtype)).reshape(variable.shape)
            variable.assign(value.copy())
        self.restore_generators(number)

    def restore_generators(self, number: int) -> None:
        restore_global_generators(self.facts(number)["generators"])

    def _read(self, number: int, names: list[str]) -> list[bytes]:
        try:
            with zipfile.ZipFile(self.path(number)) as archive:
                return list(map(archive.read, names))
        except (zipfile.BadZipFile, KeyError, EOFError) as error:
            raise DataError(
                f"The backup {str(self.path(number))!r} is damaged ({error}). Delete it to start "
                f"again."
            ) from None
