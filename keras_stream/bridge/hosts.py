"""Finds the other hosts of a run, and checks that they read the same data."""

import sys
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np

from keras_stream.errors import ArgumentError, DataError
from keras_stream.loader.parent.loader import Loader, named_hosts
from keras_stream.loader.parent.options import Options
from keras_stream.order.shares import Hosts, names_digest

KERAS, TORCH = "keras.distribution", "torch.distributed"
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
    """Checks once, when a view is first read, that all hosts have the same data."""

    def __init__(self) -> None:
        # A name that the sequence has on every host: the line that made it, and its turn there.
        frame = sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("keras_stream."):
            frame = frame.f_back
        site = f"{frame.f_globals.get('__name__')}:{frame.f_lineno}"
        _sites[site] += 1
        self._site = f"{site}#{_sites[site]}"
        self._checked = Hosts()

    def check(self, loader: Loader, for_model: bool) -> None:
        hosts, total = loader.hosts, len(loader.source)
        # Only a model's pass is sure to run on all hosts; the check through torch never waits.
        if hosts.total > 1 and hosts != self._checked and (for_model or hosts.engine == TORCH):
            digest = names_digest(loader.source, range(total))
            facts = HostFacts(digest, total, loader.options.batch_size or 1)
            _check_agreement(hosts, self._site, facts)
            self._checked = hosts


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


def _check_agreement(hosts: Hosts, site: str, facts: HostFacts) -> None:
    if hosts.engine != TORCH:
        compare_facts(gather(hosts, facts))
        return
    import torch.distributed

    # The first host to get here leaves its facts, so a pass on one host alone does not hang.
    store = torch.distributed.group.WORLD.get_group_store()
    first = store.compare_set(f"keras_stream {site}", "", " ".join(map(str, facts)))
    compare_facts([list(facts), list(map(int, first.split()))])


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
