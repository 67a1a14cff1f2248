"""Cells from Arrow's arrays, with the features that Hugging Face declares for them."""

import contextlib
import json
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_stream._util.checks import some_of
from keras_stream._util.dtypes import STRING
from keras_stream._util.trees import Array
from keras_stream.columns.tables.cells import (
    AUDIO,
    BYTES,
    IMAGE,
    NUMBERS,
    RECORDS,
    TEXT,
    Cells,
    ColumnRequest,
    ColumnType,
)
from keras_stream.columns.tables.table import root_of
from keras_stream.errors import DataError, Fix

Locate = Callable[[Any], int | None]
"""Gives the address of an Arrow buffer that lies in one of the table's files as it is."""

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_TEXTS = (pa.string(), pa.large_string())
_BINARIES = (pa.binary(), pa.large_binary())
_DATE_UNITS = {"date32": "D", "date64": "ms"}
_MOST_BARE_NULLS = 1 << 26  # They take no room in a file.
_MEDIA = {"Image": IMAGE, "Audio": AUDIO}


def nowhere(buffer: Any) -> None:
    return None


def features_of(schema: Any) -> dict[str, Any]:
    try:
        described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        return dict(_without_lists(described.get("info", {}).get("features") or {}))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise pa.ArrowInvalid(f"its Hugging Face features cannot be read: {error!r:.200}") from None


def _without_lists(feature: Any) -> Any:
    if isinstance(feature, list):
        return _without_lists(feature[0])
    if not isinstance(feature, dict):
        return None
    if not isinstance(feature.get("_type"), str):
        return {name: _without_lists(inner) for name, inner in feature.items()}
    if "feature" in feature:
        return _without_lists(feature["feature"])
    names, rate = feature.get("names") or [], feature.get("sampling_rate")
    if not (isinstance(names, list) and set(map(type, names)) <= {str, int}):
        raise ValueError(f"the class names are {names!r:.80}")
    if not (rate is None or (isinstance(rate, int) and rate > 0)):
        raise ValueError(f"the sample rate is {rate!r:.80}")
    return feature


def from_arrow(
    column: Any,
    steps: list[str],
    want: ColumnRequest,
    feature: Any = None,
    locate: Locate = nowhere,
) -> Cells:
    """One column, or the field of it to which `steps` lead."""
    column.validate(full=True)
    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    first, feature = _inside(chunks[0], steps), feature or {}
    if _is_file(first.type):
        form = ColumnType(BYTES, media=_MEDIA.get(str(feature.get("_type")), ""))
        parts = [_files(_inside(chunk, steps), locate) for chunk in chunks]
        values = [value for own, _, _ in parts for value in own]
        places, sizes = (np.concatenate([part[at] for part in parts]) for at in (1, 2))
        nulls = (places < 0) & np.array([value is None for value in values], bool)
        return Cells(form._replace(rate=feature.get("sampling_rate")), values, nulls, sizes, places)
    array = _inside(pa.concat_arrays(chunks), steps) if chunks[1:] else first
    if want.cast == STRING and not pa.types.is_nested(array.type):
        is_time = not steps and pa.types.is_temporal(column.type)
        array = _as_text(pa.concat_arrays(chunks) if is_time else array)
    cells = _cells(array, want, locate)
    if cells.form and cells.form.kind == NUMBERS and feature.get("_type") == "ClassLabel":
        cells.form = cells.form._replace(class_names=feature.get("names"))
    elif cells.form and cells.form.kind == NUMBERS:
        kind = _leaf_type(column.type, steps)
        unit = getattr(kind, "unit", _DATE_UNITS.get(str(kind)[:6], ""))
        cells.form = cells.form._replace(unit=str(unit))
        if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
            cells.zone = getattr(kind, "tz", None) or ""
    return cells


def texts_of(array: Any, want: ColumnRequest) -> list[Any]:
    """Each cell as Python's text. Categories repeat, so each of those is made only once."""
    if not (want.is_coded and array.type in _TEXTS):
        return list(array.to_pylist())
    coded = array.dictionary_encode(null_encoding="encode")
    distinct = np.array(coded.dictionary.to_pylist(), object)
    return list(distinct[coded.indices.to_numpy()].tolist())


def _as_text(array: Any) -> Any:
    if pa.types.is_boolean(array.type):
        return pc.if_else(array, "True", "False")
    if pa.types.is_floating(array.type):
        array = pc.if_else(array.is_null(nan_is_null=True), None, array)
    return array if array.type in _TEXTS else array.cast(pa.string())


def _without_decimals(array: Any, want: ColumnRequest) -> Any:
    """Whole numbers become int64, or text if they are too long for it, as only ids are."""
    if array.type.scale or "float" in (want.cast or ""):
        return array.cast(pa.string()).cast(pa.float64())  # Through text, each gets the nearest.
    if not (want.form and want.form.kind == TEXT):
        with contextlib.suppress(pa.ArrowInvalid):
            return array.cast(pa.int64())
    if want.form and want.form.kind == NUMBERS:
        raise DataError(
            "holds a number that is too large for int64",
            Fix("cast", purpose='with "string" or "float64" for it'),
        )
    return array.cast(pa.string())


def _leaf_type(kind: Any, steps: list[str]) -> Any:
    if isinstance(kind, (*_LISTS, pa.DictionaryType)):
        return _leaf_type(kind.value_type, steps)
    if steps and pa.types.is_struct(kind) and steps[0] in kind.names:
        return _leaf_type(kind.field(steps[0]).type, steps[1:])
    return kind


def _plain(array: Any) -> Any:
    kind = array.type
    if isinstance(kind, pa.FixedShapeTensorType):
        return _as_lists(array)
    if getattr(kind, "extension_name", "") == "pandas.interval":
        return _interval_names(array.storage, kind.closed)
    if isinstance(kind, pa.BaseExtensionType):
        return _plain(array.storage)
    if pa.types.is_dictionary(kind):
        return _plain(array.dictionary).take(array.indices)
    if pa.types.is_string_view(kind):
        return array.cast(pa.large_string())
    if pa.types.is_binary_view(kind) or pa.types.is_fixed_size_binary(kind):
        return array.cast(pa.large_binary())
    if pa.types.is_temporal(kind):
        return array.view(f"int{kind.bit_width}")
    return array


def column_of(rows: Any, name: str) -> Any:
    """A column, which is the same whether or not pandas has told pyarrow of its types."""
    column, about = rows.column(name), rows.schema.field(name).metadata or {}
    closed = re.search(rb'"closed": *"(\w+)"', about.get(b"ARROW:extension:metadata", b""))
    if closed and about.get(b"ARROW:extension:name") == b"pandas.interval":
        return _interval_names(column, closed[1].decode())
    return column


def _interval_names(intervals: Any, closed: str) -> Any:
    """The bins of `pandas.cut` as the names that a CSV file has for them, such as `(0, 3]`."""
    opening = "[" if closed in ("left", "both") else "("
    closing = "]" if closed in ("right", "both") else ")"
    names = [
        ends and f"{opening}{ends['left']}, {ends['right']}{closing}"
        for ends in intervals.to_pylist()
    ]
    return pa.array(names, pa.string())


def _as_lists(tensors: Any) -> Any:
    """Tensors as lists within lists, with their axes in the order that their type declares."""
    kind, storage = tensors.type, tensors.storage
    size = math.prod(kind.shape)
    values = storage.values.slice(storage.offset * size, len(storage) * size)
    axes = kind.permutation or list(range(len(kind.shape)))
    if np.argsort(axes).tolist() != axes:  # Made from NumPy, they mean the inverse of Arrow's rule.
        raise DataError(
            f"has its axes in the order {axes}, which writers mean in two ways. Save the tensors "
            "again, after `np.ascontiguousarray`"
        )
    order = np.arange(size).reshape(kind.shape).transpose(axes)
    if (order.ravel() != np.arange(size)).any():
        values = values.take((np.arange(len(storage))[:, None] * size + order.ravel()).ravel())
    for length in order.shape[:0:-1]:
        values = pa.FixedSizeListArray.from_arrays(values, length)
    nulls = storage.is_null() if storage.null_count else None
    return pa.FixedSizeListArray.from_arrays(values, order.shape[0], mask=nulls)


def _inside(array: Any, steps: list[str]) -> Any:
    array = _plain(array)
    if not steps:
        return array
    if isinstance(array.type, _LISTS):
        ends = pa.array(np.r_[0, _lengths(array).cumsum()])
        inner = _inside(array.flatten(), steps)
        return pa.LargeListArray.from_arrays(ends, inner, mask=array.is_null())
    fields = [field.name for field in array.type] if pa.types.is_struct(array.type) else []
    if (root := root_of(".".join(steps), fields)) is None:
        raise DataError(f"does not exist: the fields before {steps[0]!r} are {some_of(fields)}")
    rest = steps[str(root).count(".") + 1 :]
    return _inside(pc.struct_field(array, [fields.index(root)]), rest)


def _lengths(lists: Any) -> Array:
    return np.asarray(pc.list_value_length(lists).fill_null(0), np.int64)


def _nulls(array: Any) -> Array:
    return np.array(array.is_null()) if array.null_count else np.zeros(len(array), bool)


def _is_file(kind: Any) -> bool:
    fields = {field.name for field in kind} if pa.types.is_struct(kind) else set()
    return kind in _BINARIES or ("bytes" in fields and fields <= {"bytes", "path"})


def _spans(array: Any, locate: Locate) -> tuple[Array, Array]:
    """The address and size of each text or binary value."""
    _, ends, content = array.buffers()
    width = np.int64 if array.type in (pa.large_string(), pa.large_binary()) else np.int32
    ends = np.frombuffer(ends, width, len(array) + 1, array.offset * width().itemsize)
    start = None if content is None else locate(content)
    places = np.full(len(array), -1) if start is None else start + ends[:-1].astype(np.int64)
    return np.where(_nulls(array), -1, places), np.diff(ends).astype(np.int64)


def _files(array: Any, locate: Locate) -> tuple[list[Any], Array, Array]:
    content = array if array.type in _BINARIES else _inside(array, ["bytes"])
    if pa.types.is_null(content.type):
        content = content.cast(pa.binary())
    places, sizes = _spans(content, locate)
    values = [None] * len(array) if (places >= 0).any() else content.to_pylist()
    if content.null_count and content is not array and "path" in array.type.names:
        paths = _inside(array, ["path"]).to_pylist()
        for row in np.flatnonzero(_nulls(content)).tolist():
            values[row] = paths[row] or None
    return values, places, sizes


def _cells(array: Any, want: ColumnRequest, locate: Locate) -> Cells:
    nulls, levels, leaf = _nulls(array), [], array
    while isinstance(leaf.type, _LISTS):
        levels.append(leaf)
        leaf = _plain(leaf.flatten())
    if pa.types.is_decimal(leaf.type):
        leaf = _without_decimals(leaf, want._replace(form=ColumnType(NUMBERS)) if levels else want)
        array = array if levels else leaf
    if pa.types.is_null(leaf.type):
        if len(leaf) > _MOST_BARE_NULLS:
            raise DataError(f"holds lists of more nulls than the limit of {_MOST_BARE_NULLS:,}")
        return Cells(None, array.to_pylist(), nulls)
    if leaf.type in _TEXTS and len(levels) < 2:
        places, sizes = (None, None) if levels else _spans(array, locate)
        form = ColumnType(TEXT, shape=(None,) * len(levels))
        return Cells(form, texts_of(array, want), nulls, sizes, places)
    if pa.types.is_struct(leaf.type) and not _is_file(leaf.type):
        return Cells(ColumnType(RECORDS, fields=leaf.type.names), array.to_pylist(), nulls)
    if not pa.types.is_primitive(leaf.type):
        raise DataError(f"holds {array.type}, which is not read. Leave it out of `x`")
    shape = [_even_length(level, nulls if level is array else None) for level in levels]
    if None in shape[1:] and len(leaf):
        raise DataError("holds lists within lists that differ in length, which form no array")
    if None in shape[1:]:
        return Cells(None, [None if null else [] for null in nulls.tolist()], nulls)
    gaps = _nulls(leaf) if levels and leaf.null_count else None
    filled = leaf
    if leaf.null_count:  # Left to itself, pyarrow would turn integers with nulls into floats.
        filled = leaf.fill_null(pa.array(np.zeros(1, leaf.type.to_pandas_dtype()))[0])
    values = filled.to_numpy(zero_copy_only=False).reshape(-1, *shape[1:])
    cells = Cells(ColumnType(NUMBERS, values.dtype.name, tuple(shape)), values, nulls)
    cells.sizes = _lengths(array) if levels else None
    cells.gaps = None if gaps is None else gaps.reshape(values.shape)
    start = locate(leaf.buffers()[1]) if values.size and values.dtype != bool else None
    if start is not None:
        ends = np.arange(len(array)) if cells.sizes is None else cells.sizes.cumsum() - cells.sizes
        cells.places = start + (leaf.offset + ends * math.prod(values.shape[1:])) * values.itemsize
    return cells


def _even_length(lists: Any, nulls: Array | None) -> int | None:
    lengths = _lengths(lists)
    distinct = np.unique(lengths if nulls is None else lengths[~nulls])
    return int(distinct[0]) if len(distinct) == 1 and distinct[0] else None
