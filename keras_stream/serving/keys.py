"""Finds the value of each column in a request, and refuses keys that may be misnamed."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from keras_stream._util.checks import some_of
from keras_stream.columns.listed.table import Name
from keras_stream.columns.tables.python_cells import field_of
from keras_stream.columns.tables.table import root_of
from keras_stream.errors import DataError
from keras_stream.formats.webdataset import is_decoded_for, is_json, member_of
from keras_stream.serving.inputs import content_of, is_file_cell, wrong_kind
from keras_stream.serving.text import encodable


def rows_of_frame(rows: Any) -> Iterable[Any]:
    """The rows of a DataFrame as dicts. Anything else stays as it is."""
    if hasattr(rows, "to_dicts"):
        return list(rows.to_dicts())
    if hasattr(rows, "iloc") and hasattr(rows, "columns"):
        return list(rows.to_dict("records"))
    unchanged: Iterable[Any] = rows
    return unchanged


def as_row(request: Any, columns: Collection[Name]) -> Mapping[Any, Any]:
    """A request as a row. The value of a lone column needs no dict around it."""
    if hasattr(request, "iloc") and not hasattr(request, "columns"):
        request = request.to_dict()
    is_file = is_file_cell(request) and request.keys().isdisjoint(columns)
    if isinstance(request, Mapping) and not is_file:
        return request
    if len(columns) == 1:
        return dict.fromkeys(columns, request)
    raise wrong_kind(request, f"a dict with {some_of(columns)}")


def is_null(value: Any) -> bool:
    """True for `None`, and for what pandas has in its place."""
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return True
    return isinstance(value, float) and value != value


def with_decoded_members(
    row: Mapping[Any, Any], columns: Collection[Name], texts: Collection[Name]
) -> Mapping[Any, Any]:
    """A WebDataset sample, with a value in place of each member that is given as a shard has it.

    A string is the source of a JSON member, unless that member is itself one of the `texts`.
    """
    decoded = dict(row)
    for key, given in row.items():
        extension = str(key).partition(";")[0].lower()
        if isinstance(given, str) and is_json(extension) and key not in texts:
            given = encodable(given).encode()
        is_raw = isinstance(given, bytes | bytearray | memoryview | os.PathLike)
        if (is_raw or hasattr(given, "read")) and is_decoded_for(columns, extension):
            del decoded[key]
            column, value = member_of(content_of(given), extension)
            decoded[key if key in columns else column] = value
    return decoded


def _spellings(column: Name) -> list[Name]:
    """JSON has no numbers as keys, and the name of a WebDataset member may have alternatives."""
    return list(dict.fromkeys([column, *str(column).split(";")]))


def with_holders(columns: Iterable[Name]) -> set[str]:
    """Each name of these columns, and those of the records that hold them."""
    names = {str(name) for column in columns for name in _spellings(column)}
    return names | {name[:at] for name in names for at, letter in enumerate(name) if letter == "."}


def _keys_in_place_of(name: Name, record: Any, above: str = "") -> list[str]:
    """If a name is absent, the keys of the dict that should have it."""
    if not isinstance(record, Mapping):
        if is_null(record) or isinstance(record, list):
            return []
        raise wrong_kind(record, f"a dict with {name!r} under {above[:-1]!r}")
    if name in record:
        return []
    if (root := root_of(name, record)) is None:
        return [f"{above}{key}" for key in record]
    return _keys_in_place_of(str(name)[len(str(root)) + 1 :], record[root], f"{above}{root}.")


def _letters(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name)).casefold()


def _find(row: Mapping[Any, Any], column: Name, known: Collection[str]) -> Any:
    names = _spellings(column)
    for name in names:
        if (value := field_of(row, name)) is not None:
            return value
    instead = [_keys_in_place_of(name, row) for name in names]
    if not all(instead):  # It is given as a null.
        return None
    others = dict.fromkeys(key for keys in instead for key in keys)
    for key in others:
        if _letters(key) == _letters(column) and key not in known:
            raise DataError(f"it has the key {key!r}, but the column is spelt {column!r}.")
    if unknown := [key for key in others if key not in known]:
        raise DataError(
            f"it lacks the key {column!r}, and has {some_of(unknown)}, which the training data "
            f"lacks. Rename that key, or give {column!r} as a null if its value is missing."
        )
    return None


def values_in(
    row: Mapping[Any, Any], columns: Collection[Name], known: Collection[str] = ()
) -> list[Any]:
    """The value of each column, or `None`.

    No default may hide a misnamed key, so a column may be absent only beside `known` keys.
    """
    names = (name for column in columns for name in _spellings(column))
    if all(root_of(name, row) is None for name in names):
        raise DataError(f"it has none of the keys {some_of(columns)}, but {some_of(row)}.")
    return [row[column] if column in row else _find(row, column, known) for column in columns]
