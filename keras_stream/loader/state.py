"""The position in the data as plain values, with all that must stay the same to go on from it."""

import dataclasses
from typing import TYPE_CHECKING, Any

from keras_stream._util.checks import is_integer
from keras_stream._util.digest import digest_of
from keras_stream._util.files import fingerprint
from keras_stream.errors import ArgumentError
from keras_stream.loader.passes import Position
from keras_stream.order.shares import names_digest

if TYPE_CHECKING:
    from keras_stream.loader.loader import Loader

STATE_VERSION = 1


class ChangedDataError(ArgumentError):
    """A saved position is one in other samples or labels, or in another order of them."""


def _data_digest(loader: "Loader") -> str:
    names = names_digest(loader.source, loader.samples, ordered=True)
    mixing, balance = loader.active_mixing, loader.options.balance
    quotas = [digest_of(dataclasses.astuple(mixing))] if mixing else []
    quotas += [balance] if isinstance(balance, str) else []
    return fingerprint(names, loader.source.signature(), *quotas)


def _conditions(loader: "Loader") -> dict[str, Any]:
    """All that the order depends on, beside the seed."""
    options = loader.options
    if loader.data_digest is None:
        loader.data_digest = _data_digest(loader)
    return {
        "batch_size": options.batch_size,
        "num_samples": len(loader.samples),
        "num_shards": loader.hosts.total,
        "shuffle": bool(options.shuffle),
        "drop_remainder": bool(options.drop_remainder),
        "balance": bool(options.balance),
        "buckets": list(options.buckets) if isinstance(options.buckets, tuple) else options.buckets,
        "data": loader.data_digest,
    }


def write_state(loader: "Loader", seed: int, position: Position) -> dict[str, Any]:
    place = {"seed": seed, "pass": position.pass_number, "step": position.step}
    return {"version": STATE_VERSION, **place, **_conditions(loader)}


def read_state(loader: "Loader", saved: Any, seed: int | None) -> tuple[int, Position]:
    """The seed and the position, if the conditions and any chosen `seed` are what they were."""
    now, steps = _conditions(loader), len(loader)
    if not isinstance(saved, dict) or "version" not in saved:
        raise ArgumentError(
            f"Expected the dict that `get_state` returned. Received: {saved!r:.200}."
        )
    if saved["version"] != STATE_VERSION:
        raise ArgumentError(
            f"The saved state has version {saved['version']!r}; this keras_stream reads version "
            f"{STATE_VERSION}. Upgrade keras_stream."
        )
    for name, value in (now if seed is None else {**now, "seed": seed}).items():
        if saved.get(name) != value:
            change = f"`{name}` was {saved.get(name)!r} and is now {value!r}"
            if name == "data":
                change = "the data has changed: its files, their order or content, or its labels"
            kind = ChangedDataError if name in ("data", "num_samples") else ArgumentError
            raise kind(f"Cannot resume, because {change}. Undo that, or start a new run.")
    place = [saved.get(name, -1) for name in ("seed", "pass", "step")]
    if not all(is_integer(value) and value >= 0 for value in place) or place[2] >= steps:
        raise ArgumentError(f"The saved state is damaged: its seed, pass and step are {place}.")
    return place[0], Position(*place[1:])
