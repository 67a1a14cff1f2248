"""Reads the `features.json` of TensorFlow Datasets, in its present and its older forms."""

import dataclasses
import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.contents import stand_in
from keras_stream._util.dtypes import STRING
from keras_stream._util.trees import Shape
from keras_stream.errors import DataError
from keras_stream.formats.tfrecord.feature import Feature, Packing, Schema
from keras_stream.storage.local import Storage
from keras_stream.storage.text import decode_text

_OF_WRONG_JSON = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)
# The older form names only the class.
_KINDS = {
    "dataset": "sequence",
    "scalar": "tensor",
    "labeledimage": "image",
    "bboxfeature": "boundingbox",
    "translationvariablelanguages": "translation",
}


class _Place(NamedTuple):
    """The keys that lead to a feature, and the lengths of the sequences around it."""

    keys: tuple[str, ...] = ()
    outer: Shape = ()

    def child(self, key: str) -> "_Place":
        return _Place((*self.keys, key), self.outer)

    def listed(self, length: Any) -> "_Place":
        return _Place(self.keys, (*self.outer, *_shape([length])))


def read_tfds(storage: Storage, file: str) -> Schema:
    """The schema in a `features.json`, with the class names that lie beside it.

    Features of a kind that is not known here are left out, and so are inferred.
    """
    schema, keys = decode_tfds(storage.read(file), file)
    for name, feature in schema.features.items():
        if "int" not in feature.dtype:
            continue
        for stem in ("-".join(key.replace("/", ".") for key in keys[name]), name.replace("/", "-")):
            labels = storage.join(os.path.dirname(file), f"{stem}.labels.txt")
            if name not in schema.class_names and storage.has_optional(labels):
                schema.class_names[name] = _read_names(storage, labels)
    return schema


def _read_names(storage: Storage, file: str) -> list[str]:
    content = storage.read(file)
    if content and (what := stand_in(content)):
        raise DataError(f"{file!r} is {what}.")
    try:
        lines = decode_text(content, file, "utf-8").split("\n")
    except DataError as error:  # Records take no `encoding`, since TFDS writes only UTF-8.
        raise DataError(f"{error.problem} Save it as UTF-8.") from None
    return list(filter(None, map(str.strip, lines)))


def decode_tfds(text: bytes, file: str) -> tuple[Schema, dict[str, tuple[str, ...]]]:
    """The schema, and the keys that make up each name, which may have slashes of their own."""
    if what := stand_in(text):
        raise DataError(f"{file!r} is {what}.")
    features, packings, keys = {}, {}, {}
    try:
        for place, feature, packing in _leaves(json.loads(text), _Place()):
            name = "/".join(place.keys)
            features[name], keys[name] = feature, place.keys
            packings[name] = _with_keys(name, len(place.outer), packing)
    except _OF_WRONG_JSON as error:
        raise DataError(
            f"{file!r} is not a TFDS feature description ({error!r:.300}). Repair or remove it."
        ) from None
    return Schema(features, {}, packings), keys


def _with_keys(name: str, depth: int, packing: Packing) -> Packing:
    """The packing with the names under which its parts are stored.

    A tensor of free shape is two features, and a sequence of sequences is several flat lists.
    """
    values = f"{name}/value" if packing.shape else name
    flat = "/ragged_flat_values" if depth > 1 else ""
    return packing._replace(
        depth=depth,
        values=values + flat if packing.shape or flat else "",
        shape=packing.shape and f"{name}/shape{flat}",
        lengths=tuple(f"{values}/ragged_row_lengths_{level}" for level in range(depth - 1)),
    )


def _opened(node: dict[str, Any]) -> tuple[str, str, dict[str, Any]]:
    """The node's kind, its class and its settings. The first two are in lower case."""
    is_old = "type" in node and "content" in node
    owner = str(node.get("type" if is_old else "pythonClassName")).rpartition(".")[2].lower()
    field = "content" if is_old else next((key for key in node if isinstance(node[key], dict)), "")
    detail = node.get(field, {})
    if field == "jsonFeature":
        is_old, detail = True, detail["json"]
    detail = json.loads(detail) if isinstance(detail, str) else detail
    kind = _KINDS.get(owner, owner) if is_old else field.lower()
    if kind == "featuresdict":
        is_bare = is_old and "proto_cls" not in node
        return kind, owner, detail if is_bare else detail.get("features", {})
    return kind, owner, {key.replace("_", "").lower(): value for key, value in detail.items()}


def _shape(stored: Any) -> Shape:
    sizes = stored.get("dimensions", ()) if isinstance(stored, dict) else stored or ()
    return tuple(None if size is None or int(size) < 0 else int(size) for size in sizes)


def _leaves(node: dict[str, Any], place: _Place) -> Iterator[tuple[_Place, Feature, Packing]]:
    kind, owner, detail = _opened(node)
    shape = () if kind == "featuresdict" else _shape(detail.get("shape"))
    plain = Packing()
    if kind == "featuresdict":
        for key, child in detail.items():
            yield from _leaves(child, place.child(key))
    elif kind == "sequence":
        yield from _leaves(detail["feature"], place.listed(detail.get("length")))
    elif kind == "translation":
        varies = detail.get("variablelanguagesperexample") or "variable" in owner
        inner = place.listed(None) if varies else place
        keys = ("language", "translation") if varies else detail["languages"]
        for key in keys:
            yield inner.child(key), Feature(STRING, inner.outer, "text"), plain
    elif kind == "text" and not (detail.get("useencoder") or detail.get("encoder")):
        yield place, Feature(STRING, place.outer, "text"), plain
    elif kind == "classlabel":
        yield place, Feature("int64", place.outer), plain
    elif kind == "boundingbox":
        yield place, Feature("float32", (*place.outer, 4)), plain
    elif kind in ("image", "video"):
        if kind == "video":
            place, shape = place.listed(shape[0] if shape else None), shape[1:]
        dtype = detail.get("dtype", "uint8")
        is_mask = owner == "labeledimage" or "label" in detail or detail.get("usecolormap")
        content = "floats" if dtype == "float32" else "mask" if is_mask else ""
        whole = (*place.outer, *(shape or (None, None, 3)))
        if len(shape) in (0, 3):
            yield place, Feature(dtype, whole, "image"), Packing(content=content)
    elif kind in ("tensor", "audio"):
        yield from _tensor(place, shape, detail)


def _tensor(
    place: _Place, shape: Shape, detail: dict[str, Any]
) -> Iterator[tuple[_Place, Feature, Packing]]:
    dtype, encoding = detail["dtype"], str(detail.get("encoding") or "none").lower()
    is_audio = bool(detail.get("lazydecode"))
    is_raw = is_audio or (encoding != "none" and dtype not in (STRING, "str", "object"))
    feature = Feature(dtype, (*place.outer, *shape), "raw" if is_raw else None)
    if detail.get("optional") and None not in feature.shape:
        feature = dataclasses.replace(feature, default=_lowest(feature.dtype))
    free_axes = shape.count(None)
    if not is_raw and (free_axes > 1 or (free_axes and place.outer)):
        return
    content = ""
    if is_audio:
        content = "audio"
    elif feature.dtype == "uint64" and not is_raw:
        content = "wrapped"
    shape_key = "shape" if free_axes > 1 and not is_audio else ""
    yield place, feature, Packing(encoding == "zlib", content, shape=shape_key)


def _lowest(dtype: str) -> Any:
    """What TFDS gives for an optional value that is absent."""
    if dtype in (STRING, "bool"):
        return b"" if dtype == STRING else False
    return (np.finfo(dtype) if "float" in dtype else np.iinfo(dtype)).min
