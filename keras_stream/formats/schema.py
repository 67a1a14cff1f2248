"""Schemas that come with shards: ours, inside the records, and TFDS's `features.json`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from keras_stream.errors import DataError
from keras_stream.formats.dtypes import STRING
from keras_stream.formats.feature import Feature, Shape

SCHEMA_VERSION = 1
SHAPE_SUFFIX = ":shape"
"""Names the extra feature of a record whose array differs from the schema past the first axis."""


class Schema(NamedTuple):
    features: dict[str, Feature]
    class_names: dict[str, list[str]]
    deflated: frozenset[str] = frozenset()
    """Features whose raw bytes TFDS compressed one by one."""


def encode_schema(
    features: Mapping[str, Feature], class_names: Mapping[str, Sequence[str]]
) -> bytes:
    described: dict[str, dict[str, Any]] = {
        name: {"dtype": feature.dtype, "shape": feature.shape, "encoding": feature.encoding}
        for name, feature in features.items()
    }
    for name, names in class_names.items():
        described[name]["class_names"] = list(names)
    schema = {"keras_stream": SCHEMA_VERSION, "features": described}
    return json.dumps(schema, separators=(",", ":")).encode()


def decode_schema(text: str, file: str) -> Schema:
    try:
        stored = json.loads(text)
        if stored["keras_stream"] == SCHEMA_VERSION:
            items = stored["features"].items()
            return Schema(
                {name: Feature(it["dtype"], it["shape"], it["encoding"]) for name, it in items},
                {name: list(it["class_names"]) for name, it in items if "class_names" in it},
            )
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(f"The schema stored in {file!r} cannot be read: {error!r}.") from None
    raise DataError(
        f"{file!r} has schema version {stored['keras_stream']!r}; this keras_stream reads version "
        f"{SCHEMA_VERSION}. Upgrade keras_stream."
    )


def decode_tfds(text: bytes, file: str) -> Schema:
    """Features of a kind that is not known here are left out, and so are inferred."""
    schema, deflated = Schema({}, {}), set()
    try:
        for name, feature, detail in _tfds_leaves(json.loads(text), "", ()):
            schema.features[name] = feature
            if str(detail.get("encoding")).lower() == "zlib":
                deflated.add(name)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(
            f"{file!r} is not a TFDS feature description ({error!r}). Repair or remove it."
        ) from None
    return schema._replace(deflated=frozenset(deflated))


def _tfds_leaves(
    node: dict[str, Any], name: str, outer: Shape
) -> Iterator[tuple[str, Feature, dict[str, Any]]]:
    kind = next((key for key in node if isinstance(node[key], dict)), "")
    detail = node.get(kind, {})
    if kind == "featuresDict":
        for key, child in detail["features"].items():
            yield from _tfds_leaves(child, f"{name}/{key}" if name else key, outer)
        return
    if kind == "sequence":
        if not outer:  # Sequences of sequences are stored as several flat lists.
            yield from _tfds_leaves(detail["feature"], name, (int(detail.get("length", -1)),))
        return
    shape = (*outer, *map(int, detail.get("shape", {}).get("dimensions", ())))
    if kind == "classLabel":
        yield name, Feature("int64", outer), detail
    elif kind == "text":
        yield name, Feature(STRING, outer, "text"), detail
    elif kind == "image" and detail["dtype"] != "float32" and len(shape) <= 4:
        yield name, Feature(detail["dtype"], shape, "image"), detail
    elif kind == "image":
        # TFDS packs the four bytes of each float into the channels of an RGBA PNG.
        yield name, Feature("uint8", (*shape[:-1], 4), "image"), detail
    elif kind == "tensor" and shape[len(outer) :].count(-1) <= 1:
        raw = str(detail.get("encoding", "none")).lower() != "none" and detail["dtype"] != STRING
        yield name, Feature(detail["dtype"], shape, "raw" if raw else None), detail
    elif node.get("pythonClassName", "").endswith("BBoxFeature"):
        yield name, Feature("float32", (*outer, 4)), detail
