"""Seeds the generators that the user's code draws from on a worker process.

Each worker has a copy of the source and the functions, so each would make the same draws. Before
a batch, a generator is seeded from that batch and from the state in which the user gave it. So two
generators differ, or agree, as they did. One that nothing draws from is left alone.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import xxhash

from keras_stream._util.generators import find_generators, seed, seed_globals, state_of
from keras_stream.errors import ArgumentError
from keras_stream.loader.worker.pipeline import Pipeline
from keras_stream.order.batches import BatchPlan
from keras_stream.source import Changing

_MOST_GENERATORS = 10_000  # Each costs some microseconds in every batch.

Result = TypeVar("Result")


@dataclass
class _Held:
    """A generator that the source or a function holds."""

    generator: Any
    owner: str
    """What holds it. A view's copy of a function must not repeat the draws of the original."""
    first_state: bytes
    is_used: bool


# Both belong to the worker process, whose views share some generators.
_held_by_id: weakref.WeakValueDictionary[int, _Held] = weakref.WeakValueDictionary()
_seeders_by_pipeline: dict[int, "Seeder"] = {}


class Seeder:
    """Seeds the generators of one pipeline."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._owners = _owners(pipeline)
        self._held: dict[int, _Held] = {}
        self._searched_after: set[bool] = set()
        self._search(is_used=False)

    def run(self, plan: BatchPlan, read: Callable[[], Result]) -> Result:
        """Call `read`, and again whenever it turns out to have used an unseeded generator."""
        key = _key_of(plan)
        while True:
            for held in self._held.values():
                if held.is_used:
                    facts = key + held.first_state + held.owner.encode()
                    seed(held.generator, xxhash.xxh3_128_digest(facts))
            seed_globals(key)
            result = read()
            if not self._notices_use(plan.random):
                return result

    def _notices_use(self, random: bool) -> bool:
        """True if the last read has drawn from a generator that was not seeded for it."""
        unused = [held for held in self._held.values() if not held.is_used]
        for held in unused:
            held.is_used = state_of(held.generator) != held.first_state
        count = len(self._held)
        if random not in self._searched_after:  # Some generators are made on first use.
            self._searched_after.add(random)
            self._search(is_used=True)
        return len(self._held) > count or any(held.is_used for held in unused)

    def _search(self, is_used: bool) -> None:
        for owner, roots in self._owners.items():
            generators = find_generators(roots)
            if len(generators) > _MOST_GENERATORS:
                raise ArgumentError(
                    f"The {owner} holds {len(generators):,} random generators, but worker "
                    f"processes can seed at most {_MOST_GENERATORS:,} for each batch. Draw from "
                    "one generator, or pass `use_multiprocessing=False`."
                )
            for generator in generators:
                new = _Held(generator, owner, state_of(generator), is_used)
                self._held[id(generator)] = _held_by_id.setdefault(id(generator), new)


def seeder_of(pipeline: Pipeline) -> Seeder:
    """The pipeline's seeder. Ask before the pipeline first runs, which changes the generators."""
    if id(pipeline) not in _seeders_by_pipeline:
        _seeders_by_pipeline[id(pipeline)] = Seeder(pipeline)
        weakref.finalize(pipeline, _seeders_by_pipeline.pop, id(pipeline))
    return _seeders_by_pipeline[id(pipeline)]


def _owners(pipeline: Pipeline) -> dict[str, list[object]]:
    _, *sides = pipelines = list(pipeline.all())
    return {
        "source": [own.source for own in pipelines if isinstance(own.source, Changing)],
        "`transform` of a side": [side.transform for side in sides],
        "`augment` of a side": [side.augment for side in sides],
        "`transform`": [pipeline.transform],
        "`augment`": [pipeline.augment],
        "function for batches": [step.function for step in pipeline.batch_steps],
    }


def _key_of(plan: BatchPlan) -> bytes:
    repeat = None if plan.repeats is None else plan.repeats.tolist()
    facts = [plan.seed, plan.pass_number, plan.indices.tolist(), repeat]
    return bytes(xxhash.xxh3_128_digest(ascii(facts).encode()))
