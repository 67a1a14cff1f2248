"""Where a run stands in its data, also if the hardware has changed in the middle of a pass."""

from typing import NamedTuple

from keras_stream.order.shares import Hosts


class Hardware(NamedTuple):
    """All that decides how a pass is shared out and cut into batches."""

    num_shards: int
    batch_size: int
    equal_sizes: bool
    devices: int

    @classmethod
    def of(cls, hosts: Hosts, batch_size: int) -> "Hardware":
        equal_sizes = hosts.equal_sizes and hosts.total * hosts.devices > 1
        return cls(hosts.total, int(batch_size), equal_sizes, hosts.devices)

    def host(self, number: int) -> Hosts:
        return Hosts(self.num_shards, number, equal_sizes=self.equal_sizes, devices=self.devices)


class Leg(NamedTuple):
    """The steps of a pass that were taken on one kind of hardware."""

    hardware: Hardware
    steps: int
    seeds: tuple[int, ...]
    """The seed of each host, or the one that they all had."""

    def seed_of(self, host: int) -> int:
        return self.seeds[host % len(self.seeds)]


class Position(NamedTuple):
    """One batch of one pass."""

    pass_number: int
    step: int
    earlier: tuple[Leg, ...] = ()
    """What other hardware has read of this pass. The rest then fills the pass's last steps."""

    @property
    def is_begun(self) -> bool:
        return bool(self.step or self.earlier)

    def at(self, step: int) -> "Position":
        """Another batch of the same pass."""
        return Position(self.pass_number, step, self.earlier)

    def next_pass(self) -> "Position":
        return Position(self.pass_number + 1, 0)
