"""The position in the data as plain values, with all that must stay the same to go on from it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from keras_stream._util.checks import is_integer
from keras_stream._util.signatures import plain_digest
from keras_stream.errors import ArgumentError
from keras_stream.loader.parent import state_v1
from keras_stream.order.groups import Mixing
from keras_stream.order.legs import Hardware, Leg
from keras_stream.order.samplers import LARGEST_SORTED_GROUP
from keras_stream.order.shares import names_digest

if TYPE_CHECKING:
    from keras_stream.loader.parent.loader import Loader

STATE_VERSION = 2
MOST_LEGS = 1000
_MOST_PASSES = 1 << 32
_MOST_HOSTS = 1 << 16


class ChangedDataError(ArgumentError):
    """A saved position is one in other samples or labels, or in another order of them."""


class Saved(NamedTuple):
    """Where a saved state goes on."""

    seed: int
    """The seed for this host."""
    pass_number: int
    legs: Sequence[Leg]
    """What has been read of that pass."""
    is_exact: bool
    """False if the data has changed, so that a new pass begins."""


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
    runs = [[run.size, run.groups] for run in mixing.groups.runs]
    is_vast = any(run.size > LARGEST_SORTED_GROUP for run in mixing.groups.runs)
    return [runs, mixing.weights, mixing.count, is_vast]


def _options(loader: "Loader") -> dict[str, Any]:
    """The options that the order depends on, beside the seed and the hardware."""
    options = loader.options
    return {
        "shuffle": bool(options.shuffle),
        "drop_remainder": bool(options.drop_remainder),
        "balance": options.balance if isinstance(options.balance, str) else bool(options.balance),
        "per_class": options.per_class,
        "buckets": list(options.buckets) if isinstance(options.buckets, tuple) else options.buckets,
    }


def _written_leg(leg: Leg) -> dict[str, Any]:
    seeds = {"seed": leg.seeds[0], "seeds": list(leg.seeds) if len(leg.seeds) > 1 else None}
    return {"step": leg.steps, **seeds, **leg.hardware._asdict()}


def write_state(loader: "Loader", pass_number: int, legs: Sequence[Leg]) -> dict[str, Any]:
    return {
        "version": STATE_VERSION,
        "pass": pass_number,
        **_written_leg(legs[-1]),
        "earlier": [_written_leg(leg) for leg in legs[:-1]],
        **_options(loader),
        "num_samples": len(loader.samples),
        "data": _data_digest(loader),
    }


def read_state(loader: "Loader", saved: Any, takes_changed_data: bool) -> Saved:
    """Check that the options, any chosen seed and the data are as they were."""
    if not isinstance(saved, dict) or "version" not in saved:
        raise ArgumentError(
            f"Expected the dict that `get_state` returned. Received: {saved!r:.200}."
        )
    if saved["version"] not in (1, STATE_VERSION):
        raise ArgumentError(
            f"The saved state has version {saved['version']!r}; this keras_stream reads versions "
            f"1 to {STATE_VERSION}. Upgrade keras_stream."
        )
    for name, value in _options(loader).items():
        if name == "balance" and saved["version"] == 1:  # Its digest has the output's name.
            value = bool(value)
        _check_same(name, saved.get(name), value)
    pass_number, legs = _whole_number(saved, "pass", 0, _MOST_PASSES), _read_legs(loader, saved)
    seed = _seed_after(loader, legs[-1])
    change = _change_of_data(loader, saved)
    if len(legs) > MOST_LEGS:
        change = f"the hardware has changed {MOST_LEGS:,} times within one pass"
    if change is None:
        return Saved(seed, pass_number, legs, is_exact=True)
    if not takes_changed_data:
        raise ChangedDataError(
            f"Cannot resume, because {change}. Undo the change, or start a new run. Each fold or "
            "other `fit` of a script needs a `backup_dir` of its own. If the saved model has "
            "trained on none of today's held-out samples, it can go on from the start of the next "
            'epoch: give Resume `on_changed_data="next_epoch"`.'
        )
    is_begun = any(leg.steps for leg in legs)
    return Saved(seed, pass_number + is_begun, (), is_exact=False)


def is_of_other_hardware(loader: "Loader", saved: dict[str, Any]) -> bool:
    return _read_legs(loader, saved)[-1].hardware != loader.batches.hardware


def _check_same(
    name: str, before: Any, now: Any, fix: str = "Undo that, or start a new run."
) -> None:
    if before != now:
        raise ArgumentError(
            f"Cannot resume, because `{name}` was {before!r} and is now {now!r}. {fix}"
        )


def _damaged(name: str, value: Any) -> ArgumentError:
    return ArgumentError(f"The saved state is damaged: its `{name}` is {value!r:.200}.")


def _whole_number(saved: dict[str, Any], name: str, least: int, most: int | None = None) -> int:
    value: Any = saved.get(name)
    if not is_integer(value) or value < least or (most is not None and value > most):
        raise _damaged(name, value)
    return int(value)


def _read_legs(loader: "Loader", saved: dict[str, Any]) -> list[Leg]:
    if saved["version"] == 1:  # It does not tell all of its hardware.
        fix = "State of version 1 needs the same. Go on like that until the next backup."
        _check_same("batch_size", saved.get("batch_size"), loader.options.batch_size, fix)
        _check_same("num_shards", saved.get("num_shards"), loader.hosts.total, fix)
        return [_read_leg({**saved, **loader.batches.hardware._asdict()})]
    earlier = saved.get("earlier")
    if not (isinstance(earlier, list) and all(isinstance(leg, dict) for leg in earlier)):
        raise _damaged("earlier", earlier)
    return [_read_leg(leg) for leg in [*earlier[:MOST_LEGS], saved]]


def _read_leg(saved: dict[str, Any]) -> Leg:
    hosts = _whole_number(saved, "num_shards", 1, _MOST_HOSTS)
    batch_size = _whole_number(saved, "batch_size", 1)
    devices = _whole_number(saved, "devices", 1, batch_size)
    seeds = saved.get("seeds") or [_whole_number(saved, "seed", 0)]
    is_list = isinstance(seeds, list) and len(seeds) in (1, hosts)
    if not (is_list and all(is_integer(seed) and seed >= 0 for seed in seeds)):
        raise _damaged("seeds", seeds)
    hardware = Hardware(hosts, batch_size, bool(saved.get("equal_sizes")), devices)
    return Leg(hardware, _whole_number(saved, "step", 0), tuple(seeds))


def _seed_after(loader: "Loader", leg: Leg) -> int:
    """The saved seed, or the one that the user has chosen if that fits the state."""
    seed, hosts = loader.batches.seed, loader.hosts
    if loader.options.seed is None:
        return leg.seed_of(hosts.own)
    before = leg.hardware.num_shards
    if before == hosts.total:
        must_agree = hosts.total == 1 or leg.steps > 0
    else:  # The saved seeds finish the pass. But another seed hints that some were not saved.
        may_be_untold = before > 1 and len(leg.seeds) == 1 and not loader.sides
        must_agree = may_be_untold and leg.steps > 0 and loader.options.shuffle
    if must_agree:
        _check_same("seed", leg.seed_of(hosts.own), seed)
    return seed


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
