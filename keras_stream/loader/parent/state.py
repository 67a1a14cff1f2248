"""The position in the data as plain values, with all that must stay the same to go on from it."""

from typing import TYPE_CHECKING, Any

from keras_stream._util.checks import is_integer
from keras_stream._util.signatures import LongArray, plain_digest
from keras_stream.errors import ArgumentError
from keras_stream.loader.parent import state_v1
from keras_stream.loader.parent.passes import Position
from keras_stream.order.groups import Mixing
from keras_stream.order.samplers import LARGEST_SORTED_GROUP
from keras_stream.order.shares import names_digest

if TYPE_CHECKING:
    from keras_stream.loader.parent.loader import Loader

STATE_VERSION = 2
_MOST_PASSES = 1 << 32


class ChangedDataError(ArgumentError):
    """A saved position is one in other samples or labels, or in another order of them."""


def _data_digest(loader: "Loader") -> str:
    if loader.data_digest is None:
        mixing = loader.active_mixing
        loader.data_digest = plain_digest(
            {
                "samples": names_digest(loader.source, loader.samples, ordered=True),
                "source": loader.source.signature(),
                "mix": _signature_of(mixing) if mixing else None,
            }
        )
    return loader.data_digest


def _signature_of(mixing: Mixing) -> list[Any]:
    groups = LongArray("int32", len(mixing.groups), mixing.groups.blocks())
    is_vast = any(run.size > LARGEST_SORTED_GROUP for run in mixing.groups.runs)
    return [groups, mixing.weights, mixing.count, *(["unsorted"] if is_vast else [])]


def _options(loader: "Loader") -> dict[str, Any]:
    """The options that the order depends on, beside the seed."""
    options = loader.options
    return {
        "batch_size": options.batch_size and int(options.batch_size),
        "num_shards": loader.hosts.total,
        "shuffle": bool(options.shuffle),
        "drop_remainder": bool(options.drop_remainder),
        "balance": options.balance if isinstance(options.balance, str) else bool(options.balance),
        "buckets": list(options.buckets) if isinstance(options.buckets, tuple) else options.buckets,
    }


def write_state(loader: "Loader", seed: int, position: Position) -> dict[str, Any]:
    return {
        "version": STATE_VERSION,
        "seed": seed,
        "pass": position.pass_number,
        "step": position.step,
        **_options(loader),
        "num_samples": len(loader.samples),
        "data": _data_digest(loader),
    }


def read_state(loader: "Loader", saved: Any, seed: int | None) -> tuple[int, Position]:
    """The seed and the position, if the options, any chosen `seed` and the data are as they were.

    A `ChangedDataError` says that all else is in order, the saved seed and pass too.
    """
    if not isinstance(saved, dict) or "version" not in saved:
        raise ArgumentError(
            f"Expected the dict that `get_state` returned. Received: {saved!r:.200}."
        )
    if saved["version"] not in (1, STATE_VERSION):
        raise ArgumentError(
            f"The saved state has version {saved['version']!r}; this keras_stream reads versions "
            f"1 to {STATE_VERSION}. Upgrade keras_stream."
        )
    _check_options(loader, saved, seed)
    place = [saved.get(name, -1) for name in ("seed", "pass", "step")]
    damaged = ArgumentError(f"The saved state is damaged: its seed, pass and step are {place}.")
    if not all(is_integer(value) and value >= 0 for value in place) or place[1] > _MOST_PASSES:
        raise damaged
    if change := _change_of_data(loader, saved):
        raise ChangedDataError(
            f"Cannot resume, because {change}. To go on with the saved model from the start of "
            'the next epoch, give Resume `on_changed_data="next_epoch"`. Or undo the change, or '
            "start a new run."
        )
    if place[2] >= len(loader):
        raise damaged
    return place[0], Position(*place[1:])


def _check_options(loader: "Loader", saved: dict[str, Any], seed: int | None) -> None:
    options = _options(loader)
    if seed is not None:
        options["seed"] = seed
    if saved["version"] == 1:  # It has the name of a balanced output in its digest of the data.
        options["balance"] = bool(options["balance"])
    for name, value in options.items():
        if saved.get(name) != value:
            raise ArgumentError(
                f"Cannot resume, because `{name}` was {saved.get(name)!r} and is now {value!r}. "
                "Undo that, or start a new run."
            )


def _change_of_data(loader: "Loader", saved: dict[str, Any]) -> str | None:
    """What has changed, in words."""
    if saved.get("num_samples") != len(loader.samples):
        return f"`num_samples` was {saved.get('num_samples')!r} and is now {len(loader.samples)}"
    changed = "the data has changed: its files, their order or content, its split, or its labels"
    if saved["version"] == STATE_VERSION:
        return changed if saved.get("data") != _data_digest(loader) else None
    signature = loader.source.signature()
    if saved.get("data") != state_v1.data_digest(loader, signature):
        return changed
    if not state_v1.has_same_order(loader, signature):
        return "this keras_stream has corrected the order in which these samples are drawn"
    return None
