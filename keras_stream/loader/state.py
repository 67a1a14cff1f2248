"""A loader's position, as small versioned JSON."""

from typing import Any

from keras_stream._util.checks import is_integer
from keras_stream.errors import ArgumentError
from keras_stream.loader.options import Options
from keras_stream.loader.passes import Position

STATE_VERSION = 1


def conditions(options: Options, samples: int, hosts: int, data: str) -> dict[str, Any]:
    """All that the order depends on, beside the seed."""
    return {
        "batch_size": options.batch_size,
        "num_samples": samples,
        "num_shards": hosts,
        "shuffle": bool(options.shuffle),
        "drop_remainder": bool(options.drop_remainder),
        "balance": bool(options.balance),
        "buckets": list(options.buckets) if isinstance(options.buckets, tuple) else options.buckets,
        "data": data,
    }


def write(seed: int, position: Position, now: dict[str, Any]) -> dict[str, Any]:
    place = {"seed": seed, "pass": position.pass_number, "step": position.step}
    return {"version": STATE_VERSION, **place, **now}


def read(saved: Any, now: dict[str, Any], steps: int, seed: int | None) -> tuple[int, Position]:
    """The seed and the position, if the conditions and any chosen `seed` are what they were."""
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
            raise ArgumentError(f"Cannot resume, because {change}. Undo that, or start a new run.")
    place = [saved.get(name, -1) for name in ("seed", "pass", "step")]
    if not all(is_integer(value) and value >= 0 for value in place) or place[2] >= steps:
        raise ArgumentError(f"The saved state is damaged: its seed, pass and step are {place}.")
    return place[0], Position(*place[1:])
