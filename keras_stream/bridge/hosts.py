"""Finds the other hosts of a run, and checks that they read the same data."""

import contextlib
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import xxhash

from keras_stream.errors import ArgumentError, DataError
from keras_stream.loader.parent.loader import Loader, named_hosts
from keras_stream.loader.parent.options import Options
from keras_stream.order.legs import Position
from keras_stream.order.shares import Hosts, names_digest

KERAS, TORCH = "keras.distribution", "torch.distributed"
_SEED_BYTES = 32
_sites: Counter[str] = Counter()


def find_hosts(options: Options) -> Hosts:
    named = named_hosts(options)
    distribution = keras.distribution.distribution()
    if distribution is not None:
        return _under_keras(distribution, named, options)
    torch = sys.modules.get("torch.distributed")
    if torch is None or not (torch.is_available() and torch.is_initialized()):
        return named
    found = Hosts(torch.get_world_size(), torch.get_rank(), TORCH)
    return found if options.num_shards is None or named[:2] == found[:2] else named


def _under_keras(
    distribution: "keras.distribution.DataParallel", named: Hosts, options: Options
) -> Hosts:
    mesh = distribution.device_mesh
    replicas = mesh.shape[mesh.axis_names.index(distribution.batch_dim_name)]
    total = getattr(distribution, "num_data_shards", 1)  # Older Keras does not shard a PyDataset.
    deals = total > 1 and distribution.auto_shard_dataset
    found = (total, distribution.data_shard_id) if deals else named[:2]
    if options.num_shards is not None and found != named[:2]:
        raise ArgumentError(
            f"This is shard {found[1]} of {found[0]} under keras.distribution, but the sequence "
            f"has shard_index={named.own}, num_shards={named.total}. Leave both out."
        )
    devices = max(1, replicas // max(total, named.total))
    return Hosts(found[0], found[1], KERAS, equal_sizes=True, devices=devices, keras_deals=deals)


class HostFacts(NamedTuple):
    """What all hosts must agree on."""

    names_digest: int
    num_samples: int
    batch_size: int


class Agreement:
    """Checks once, when a view is first read, that all hosts have the same data.

    It also tells the loader the seed of each host, which a run on other hosts would need.
    """

    def __init__(self) -> None:
        frame = sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("keras_stream."):
            frame = frame.f_back
        self.site = _next_turn(f"{frame.f_globals.get('__name__')}:{frame.f_lineno}")
        """A name that the sequence has on every host: the line that made it, and its turn there."""
        self._checked = Hosts()

    def check(self, loader: Loader, for_model: bool) -> None:
        hosts, total = loader.hosts, len(loader.source)
        # Only a model's pass is sure to run on all hosts; the check through torch never waits.
        if hosts.total == 1 or hosts == self._checked or not (for_model or hosts.engine == TORCH):
            return
        digest = names_digest(loader.source, range(total))
        facts = HostFacts(digest, total, loader.options.batch_size or 1)
        if hosts.engine == TORCH:
            compare_facts([list(facts), _of_first_host(self.site, facts)])
        else:
            compare_facts(gather(hosts, facts))
        self._checked = hosts

    def share_seeds(self, loader: Loader, for_model: bool) -> None:
        """Only a seed that the user has chosen can differ from host to host."""
        hosts, options = loader.hosts, loader.options
        may_differ = hosts.total > 1 and options.seed is not None and not loader.sides
        if loader.find_seeds or not (may_differ and options.shuffle) or loader.mode.is_fixed:
            return
        if hosts.engine == TORCH:
            loader.find_seeds = _SeedsInStore(hosts, _next_turn(self.site), loader.batches.seed)
        elif hosts.engine == KERAS and for_model:
            seeds = _gathered_seeds(hosts, loader.batches.seed)
            loader.find_seeds = lambda: seeds


def _next_turn(site: str) -> str:
    _sites[site] += 1
    return f"{site}#{_sites[site]}"


def _gathered_seeds(hosts: Hosts, seed: int) -> list[int]:
    everyone = gather(hosts, list((seed % 256**_SEED_BYTES).to_bytes(_SEED_BYTES)))
    return [int.from_bytes(bytes(sent)) for sent in everyone]


class _SeedsInStore:
    """Under torch, each host leaves its seed for the others, and none waits for them."""

    def __init__(self, hosts: Hosts, name: str, seed: int) -> None:
        self._seeds: list[int] = []
        self._store = _torch_store()
        self._keys = [f"keras_stream {name} seed of {host}" for host in range(hosts.total)]
        self._store.set(self._keys[hosts.own], str(seed))

    def __call__(self) -> list[int]:
        with contextlib.suppress(RuntimeError):  # The host that keeps the store may have ended.
            if not self._seeds and self._store.check(self._keys):
                self._seeds = [int(self._store.get(key)) for key in self._keys]
        return self._seeds


def check_same_rest(loader: Loader, start: Position, site: str) -> None:
    """Refuse hosts that share out the rest of a pass from different states."""
    if not start.earlier or loader.hosts.engine != TORCH:
        return
    own = [xxhash.xxh3_64_intdigest(ascii(start.earlier).encode())]
    name = f"{site} pass {start.pass_number} leg {len(start.earlier)}"
    if _of_first_host(name, own) != own:
        raise ArgumentError(
            "The hosts go on from different states, so they would repeat some samples and leave "
            "out others. On other hardware, give every host the same state."
        )


def gather(hosts: Hosts, numbers: Sequence[int]) -> list[list[int]]:
    """Every host's 64-bit numbers. All hosts must call this; without an engine, only ours come."""
    if hosts.total == 1 or hosts.engine not in (KERAS, TORCH):
        return [list(numbers)]
    if hosts.engine == KERAS and keras.backend.backend() == "jax":
        from jax.experimental import multihost_utils

        halves = multihost_utils.process_allgather(np.array(numbers, np.uint64).view(np.uint32))
        return list(np.ascontiguousarray(halves).view(np.uint64).tolist())
    import torch.distributed

    gathered: list[list[int]] = [[]] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(gathered, list(numbers))
    return gathered


def _torch_store() -> Any:
    import torch.distributed

    return torch.distributed.group.WORLD.get_group_store()


def _of_first_host(name: str, numbers: Sequence[int]) -> list[int]:
    """The numbers of the first host that got here. So a pass on one host alone does not hang."""
    first = _torch_store().compare_set(f"keras_stream {name}", "", " ".join(map(str, numbers)))
    return list(map(int, first.split()))


def compare_facts(gathered: list[list[int]]) -> None:
    """Refuse hosts whose `HostFacts`, here as plain numbers, differ."""
    first, *others = (HostFacts(*numbers) for numbers in gathered)
    for other in others:
        if other.batch_size != first.batch_size:
            raise ArgumentError(
                f"The hosts disagree on `batch_size`: {first.batch_size} and {other.batch_size}."
            )
        if other != first:
            raise DataError(
                "The hosts disagree on the list of files or samples: one has "
                f"{first.num_samples:,}, another {other.num_samples:,}, with different names. "
                "Their shares would overlap or leave gaps. Give every host the whole data set; "
                "each then reads only its share."
            )
