"""A sequence's position, as small versioned JSON."""

from typing import Any

from keras_stream._util.checks import is_integer
from keras_stream._util.files import fingerprint
from keras_stream.errors import ArgumentError
from keras_stream.loader.passes import Position
from keras_stream.order.shares import names_digest
from keras_stream.sequences.bridge import Bridge

STATE_VERSION = 1


def capture(seq: Bridge, position: Position) -> dict[str, Any]:
    place = {"seed": seq._plan.seed, "pass": position.pass_number, "step": position.step}
    return {"version": STATE_VERSION, **place, **_conditions(seq)}


def restore(seq: Bridge, saved: Any) -> Position:
    if not isinstance(saved, dict) or "version" not in saved:
        raise ArgumentError(
            f"Expected the dict that `get_state` returned. Received: {saved!r:.200}."
        )
    if saved["version"] != STATE_VERSION:
        raise ArgumentError(
            f"The saved state has version {saved['version']!r}; this keras_stream reads version "
            f"{STATE_VERSION}. Upgrade keras_stream."
        )
    for name, value in _conditions(seq).items():
        if saved.get(name) != value:
            change = f"`{name}` was {saved.get(name)!r} and is now {value!r}"
            if name == "data":
                change = "the data has changed: its files, their order or content, or its labels"
            raise ArgumentError(f"Cannot resume, because {change}. Undo that, or start a new run.")
    seed, number, step = place = [saved.get(name, -1) for name in ("seed", "pass", "step")]
    if not all(is_integer(value) and value >= 0 for value in place) or step >= len(seq):
        raise ArgumentError(f"The saved state is damaged: its seed, pass and step are {place}.")
    if seq._options.seed is not None and seed != seq._seed:
        raise ArgumentError(
            f"Cannot resume, because `seed` was {seed} and is now {seq._options.seed}. "
            "Undo that, or start a new run."
        )
    if seed != seq._seed:
        seq._seed, seq._seed_is_random = seed, False
        seq._replan()
    seq._passes.move_to(Position(number, step))
    return seq._passes.upcoming


def _conditions(seq: Bridge) -> dict[str, Any]:
    """All that the order depends on, beside the seed."""
    options, _ = seq._options, len(seq)  # `len` finds hosts that have appeared since.
    if seq._data_digest is None:
        names = names_digest(seq._source, seq._samples, ordered=True)
        seq._data_digest = fingerprint(names, seq._source.signature())
    return {
        "batch_size": options.batch_size,
        "num_samples": len(seq._samples),
        "num_shards": seq._hosts.total,
        "shuffle": bool(options.shuffle),
        "drop_remainder": bool(options.drop_remainder),
        "balance": bool(options.balance),
        "buckets": list(options.buckets) if isinstance(options.buckets, tuple) else options.buckets,
        "data": seq._data_digest,
    }
