"""The JSON file of a preprocessor. It holds a description, which is made of plain values."""

import base64
import dataclasses
import json
import math
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import xxhash

from keras_stream._util.checks import in_bytes
from keras_stream.errors import ArgumentError, DataError

Description: TypeAlias = dict[str, Any]
"""Its keys are those of the stored format, so a change of theirs needs a new `VERSION`."""

FORMAT, VERSION = "keras_stream.preprocessor", 1
MOST_BYTES = 256 << 20
_TAG = "$"
"""The key that marks a value for which JSON has no spelling."""


@dataclasses.dataclass(frozen=True)
class Unsavable:
    """Stands in a description for an object that works, but that no file can hold."""

    value: Any = dataclasses.field(compare=False)
    code: Any
    """The user's own object, by which two of these are compared."""
    option: str
    advice: str

    def error(self) -> ArgumentError:
        name = getattr(self.code, "__qualname__", None) or type(self.code).__name__
        return ArgumentError(
            f"The preprocessor cannot be saved, because `{self.option}` has `{name}`, which is "
            f"code, and the file holds none. {self.advice}"
        )


def plain(value: Any, strict: bool = True) -> Any:
    """The value in what JSON can spell. Unless `strict`, an `Unsavable` stays as it is."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Unsavable) and strict:
        raise value.error()
    if isinstance(value, float) and not math.isfinite(value):
        return {_TAG: "float", "value": str(value)}
    if isinstance(value, bytes):
        return {_TAG: "bytes", "value": base64.b64encode(value).decode()}
    if isinstance(value, list | tuple):
        return [item if type(item) is str else plain(item, strict) for item in value]
    if isinstance(value, Mapping):
        if _TAG in value or not all(isinstance(key, str) for key in value):
            return {_TAG: "dict", "value": plain(list(value.items()), strict)}
        return {key: plain(item, strict) for key, item in value.items()}
    if value is None or isinstance(value, str | int | float | Unsavable):
        return value
    raise ArgumentError(f"The preprocessor cannot be saved, because it holds {value!r:.200}.")


def _restored(value: Any) -> Any:
    if isinstance(value, list):
        return [item if type(item) is str else _restored(item) for item in value]
    if not isinstance(value, dict):
        return value
    if _TAG not in value:
        return {key: _restored(item) for key, item in value.items()}
    make: Any = {"float": float, "bytes": base64.b64decode, "dict": dict}[value[_TAG]]
    return make(_restored(value["value"]))


def checksum(content: Any) -> str:
    """It stays the same when the file is laid out in another way."""
    return str(xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode()))


def to_bytes(description: Description) -> bytes:
    content = plain(description)
    whole = {"format": FORMAT, "version": VERSION, "checksum": checksum(content)}
    data = json.dumps({**whole, "preprocessor": content}, allow_nan=False).encode() + b"\n"
    if len(data) > MOST_BYTES:
        raise ArgumentError(
            f"The preprocessor would take {in_bytes(len(data))}, over the limit of "
            f"{in_bytes(MOST_BYTES)}. Use smaller vocabularies."
        )
    return data


def check_size(size: int, name: str | os.PathLike[str]) -> None:
    if size > MOST_BYTES:
        raise DataError(
            f"{name!r} is over the limit of {in_bytes(MOST_BYTES)} for a preprocessor. Pass the "
            "file that `Preprocessor.save` wrote."
        )


def from_bytes(data: bytes, name: str) -> Description:
    check_size(len(data), name)
    try:
        whole = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise damaged(name, f"it is no JSON ({error})") from None
    if not isinstance(whole, dict) or whole.get("format") != FORMAT:
        raise DataError(f"{name!r} is no preprocessor. Pass a file that `Preprocessor.save` wrote.")
    version = whole.get("version")
    if type(version) is not int or version < 1:
        raise damaged(name, f"its version is {version!r:.80}")
    if version > VERSION:
        raise DataError(
            f"{name!r} has version {version} of the format, but this keras_stream reads only up to "
            f"version {VERSION}. Upgrade keras_stream."
        )
    try:
        content = whole["preprocessor"]
        if checksum(content) == whole["checksum"]:
            description: Description = _restored(content)
            return description
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise damaged(name, f"{type(error).__name__}: {error}") from None
    raise damaged(name, "its content does not match its checksum")


def damaged(name: str, reason: str) -> DataError:
    return DataError(
        f"The preprocessor {name!r} is damaged or was edited: {reason:.300}. Save it again."
    )
