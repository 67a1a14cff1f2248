"""Checks resume state of version 1 against the data, from the plain values of its signature.

Version 1 digested objects together with the names of their classes, modules and attributes. The
stand-ins here have those names. They are a stored format: no rename in the package applies to them.
"""

import copy
import enum
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_stream._util.digest import digest_of, hash_names, hash_rows
from keras_stream._util.files import fingerprint
from keras_stream._util.signatures import VERSION_1
from keras_stream._util.trees import Array
from keras_stream.loader.parent import ordering
from keras_stream.order.batches import Side
from keras_stream.order.samples import Samples, as_array
from keras_stream.order.shares import digest_of_hashes, in_dealing_order
from keras_stream.source import Source

if TYPE_CHECKING:
    from keras_stream.loader.parent.loader import Loader

_MODULES = {
    "Labels": "keras_stream.sources.labels",
    "Tags": "keras_stream.sources.labels",
    "Sequences": "keras_stream.sources.labels",
    "Outputs": "keras_stream.sources.labels",
    "Transcripts": "keras_stream.data.text.transcripts",
    "Tokens": "keras_stream.data.text.tokens",
    "Tokenizer": "keras_stream.data.text.tokenizers",
    "_Backend": "keras_stream.data.text.tokenizers",
    "_Vectorizer": "keras_stream.data.text.tokenizers",
}
_CLASSES = {name: type(name, (), {"__module__": module}) for name, module in _MODULES.items()}
_LABEL_CLASSES = {
    "one": "Labels",
    "tags": "Tags",
    "sequences": "Sequences",
    "transcripts": "Transcripts",
}
_FORM_FIELDS = ("kind", "dtype", "shape", "media", "class_names", "rate", "unit", "fields")
_TUPLES = {name: type(name, (tuple,), {}) for name in ("Form", "Want", "Part")}
_ROLE: Any = enum.Enum(  # type: ignore[misc]
    "Role", {"TOKENS": "tokens", "PRESENCE": "presence"}, module="keras_stream.source"
)


def data_digest(loader: "Loader", signature: Any) -> str:
    """What version 1 stored as "data" for this view."""
    mixing, balance = loader.active_mixing, loader.options.balance
    quotas = []
    if mixing:
        groups = mixing.groups.at(np.arange(len(mixing.groups)))
        quotas.append(digest_of((groups, mixing.weights, mixing.count)))
    if isinstance(balance, str):
        quotas.append(balance)
    names = _names_digest(loader.source, signature, loader.samples)
    return fingerprint(names, _signature(signature), *quotas)


def has_same_order(loader: "Loader", signature: Any) -> bool:
    """False where the same samples now come in another order, because the old one was wrong."""
    if not _has_same_shares(loader, signature):
        return False
    share, hosts = loader.batches.share, loader.hosts
    if loader.active_mixing and not ordering.rule_of(loader).mixes_evenly(share, hosts):
        return False
    return _has_same_pairs(loader.sides, loader.random, loader.options.shuffle)


def _has_same_shares(loader: "Loader", signature: Any) -> bool:
    """Whether each host has the samples that it had in version 1.

    That dealt windows out by their numbers, and a join of unsorted files by its keys.
    """
    source, hosts = loader.source, loader.hosts
    if hosts.total == 1 or not source.order_may_differ:
        return True
    if signature["kind"] not in ("windows", "joined"):
        return True
    dealt = as_array(loader.samples)
    is_by_key = _was_dealt_by_key(source, signature)
    if is_by_key:
        dealt = np.array(sorted(dealt.tolist(), key=source.key))
    now = as_array(in_dealing_order(source, loader.samples, hosts))
    for host in range(hosts.total):  # All hosts must come to the same answer.
        old = dealt[host :: hosts.total]
        if not np.array_equal(
            np.sort(old) if is_by_key else old, np.sort(now[host :: hosts.total])
        ):
            return False
    return True


def _was_dealt_by_key(source: Source, signature: Any) -> bool:
    if signature["kind"] == "joined":
        return any(_was_dealt_by_key(side, own) for side, own, _ in _sides(signature))
    return signature["kind"] not in ("windows", "tokens") and source.order_may_differ


def _has_same_pairs(sides: Sequence[Side], random: bool, shuffle: bool = True) -> bool:
    """Whether a zip has the rows of version 1, which read an unshuffled side in its own order."""
    for side in sides:
        is_shuffled = random and shuffle and side.shuffle
        if not (is_shuffled or np.array_equal(as_array(side.unshuffled), as_array(side.samples))):
            return False
        if not _has_same_pairs(side.sides, random and side.random):
            return False
    return True


# The samples' names.


def _names_digest(source: Any, signature: Any, samples: Samples) -> int:
    def hashes(indices: Array) -> Array:
        names = _identities(source, signature, indices)
        return names if isinstance(names, np.ndarray) else hash_names(names)

    return digest_of_hashes(hashes, samples, ordered=True)


def _identities(source: Any, signature: Any, indices: Array) -> Iterable[bytes] | Array:
    kind, old = signature["kind"], signature.get(VERSION_1, {})
    if kind in ("table", "records") and len(old["paths"]) == 1:
        return hash_rows(old["paths"], np.zeros(len(indices), int), indices)
    if kind == "own" and old["has keys"]:
        return (os.fsencode(source.key(index)) for index in indices.tolist())
    if kind == "windows":
        return indices
    if kind == "joined":
        return _joined_identities(signature, indices)
    identities: Iterable[bytes] | Array = source.identities(indices)
    return identities


def _joined_identities(signature: Any, indices: Array) -> Iterable[bytes]:
    sides = _sides(signature)
    roots = [source.root() if own["kind"] == "files" else "" for source, own, _ in sides]
    shared = os.path.commonprefix([root for root in roots if root])  # noqa: RUF071
    cut = shared.rfind("/") + 1
    names, start = np.empty(len(indices), object), 0
    for (source, own, samples), root in zip(sides, roots, strict=True):
        places = np.flatnonzero((start <= indices) & (indices < start + len(samples)))
        found = _identities(source, own, as_array(samples)[indices[places] - start])
        if isinstance(found, np.ndarray):
            found = (b"\0%d" % number for number in found.tolist())
        folder = os.fsencode(root[cut:])
        listed = (name if name[:1] == b"\0" else folder + name for name in found)
        names[places] = np.fromiter(listed, object, len(places))
        start += len(samples)
    return iter(names)


def _sides(signature: Any) -> list[tuple[Any, Any, Samples]]:
    """The source, the signature and the samples of each side of a join or a zip."""
    pairs = zip(signature["sides"], signature[VERSION_1]["sides"], strict=True)
    return [(source, side["source"], samples) for side, (source, samples) in pairs]


# The signatures.


def _signature(signature: Any) -> object:
    if "boxes" not in signature:
        return _without_boxes(signature)
    boxes = signature["boxes"]
    digest = digest_of((boxes["corners"], boxes["classes"], boxes["starts"]))
    return _without_boxes(signature), digest


def _without_boxes(signature: Any) -> object:
    old = signature.get(VERSION_1)
    match signature["kind"]:
        case "files":
            listed = [_labels(signature["labels"]), signature["weights"]]
            if signature["inputs"]:
                listed.append(signature["inputs"])
            return signature["files"], digest_of(tuple(listed))
        case "table":
            wants = {name: _want(want) for name, want in old["wants"].items()}
            return old["content"], digest_of((signature["columns"], wants))
        case "records":
            return signature["files"], signature["features"]
        case "arrays":
            return signature["arrays"]
        case "tokens":
            return signature["starts"], digest_of(signature["windows"])
        case "windows":
            layout = [signature[name] for name in ("starts", "steps", "ahead", "stride")]
            sources = [_signature(make()) for make in old["sources"]]
            return sources, digest_of((*layout, old["start_index"]))
        case "own":
            return signature["name"], signature["samples"], signature["labels"]
        case "joined":
            return [(_names_digest(*side), _signature(side[1])) for side in _sides(signature)]
        case "zip":
            return [
                (_names_digest(*side), _signature(side[1]), facts["shuffle"])
                for side, facts in zip(_sides(signature), signature["sides"], strict=True)
            ]
    raise ValueError(f"Version 1 had no {signature['kind']}.")


def _instance(name: str, attributes: dict[str, Any]) -> object:
    instance = _CLASSES[name]()
    vars(instance).update(attributes)
    return instance


def _want(want: Any) -> object:
    form = _TUPLES["Form"](want[name] for name in _FORM_FIELDS)
    return _TUPLES["Want"]((form, want["cast"], want["default"], want["is_coded"]))


def _labels(labels: Any) -> object:
    if labels is None:
        return None
    if labels["kind"] == "outputs":
        by_name = {name: _labels(output) for name, output in labels["outputs"].items()}
        return _instance("Outputs", {"by_name": by_name, "unread": labels["unread"]})
    names = ("values", "class_names", "mode", "starts", "fill")
    attributes = {name: labels[name] for name in names if name in labels}
    if labels["kind"] == "one":
        attributes |= labels.get(VERSION_1, {})
    if labels["kind"] == "transcripts":
        attributes["tokens"] = _tokens(labels[VERSION_1])
    if labels["unread"].size:
        attributes["unread"] = labels["unread"]
    return _instance(_LABEL_CLASSES[labels["kind"]], attributes)


def _tokens(tokens: Any) -> object:
    parts = {
        path: _TUPLES["Part"]((_ROLE(role), varying, True, None, pad_value, 0, name, ""))
        for path, (role, varying, pad_value, name) in tokens["parts"].items()
    }
    attributes = {
        "_tokenizer": _tokenizer(tokens["tokenizer"]),
        "_has_mask": tokens["has_mask"],
        "_has_buckets": tokens["has_buckets"],
        "_fill": tokens["fill"],
        "length": tokens["length"],
        "stays_here": tokens["tokenizer"]["stays_here"],
        "parts": parts,
    }
    return _instance("Tokens", attributes)


def _tokenizer(tokenizer: Any) -> object:
    if "words" in tokenizer:
        own = {"_split": tokenizer["split"], "_standard": tokenizer["standard"]}
        encode = _instance("_Vectorizer", {**own, "_ids": tokenizer["words"]})
    elif "backend" in tokenizer:
        backend = tokenizer["backend"]
        if tokenizer["cuts_as_model"]:  # Version 1 passed over `model_max_length`.
            backend = copy.deepcopy(backend)
            backend.no_truncation()
        own = {"_options": tokenizer["options"], "_tokenizer": backend}
        encode = _instance("_Backend", own)
    else:
        encode = tokenizer["function"]
    names = ("pad_id", "end_id", "stays_here", "pads_left", "limit")
    return _instance("Tokenizer", {**{name: tokenizer[name] for name in names}, "_encode": encode})
