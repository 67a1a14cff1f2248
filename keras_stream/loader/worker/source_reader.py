"""Reads the samples of a batch from one source and its cache."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_stream._util.trees import (
    Array,
    Tree,
    TreePath,
    leaves,
    leaves_with_paths,
    map_with_paths,
    pad_and_stack,
)
from keras_stream.cache.lookup import Lookup, load_shared_batch
from keras_stream.errors import KerasStreamError, blames_sample
from keras_stream.loader.worker.collate import transposed, unstack
from keras_stream.loader.worker.pipeline import Pipeline
from keras_stream.loader.worker.reader import Reader, Shared
from keras_stream.loader.worker.slots import Rows, Stack
from keras_stream.loader.worker.steps import Roles, Step
from keras_stream.loads import LoadsBatches, LoadsInPlace, LoadsTogether, PendingSample
from keras_stream.order.batches import BatchPlan
from keras_stream.parts import Role
from keras_stream.source import Allocate, Sample
from keras_stream.workers.memory import WHOLE_TASK

_MOST_HELD_BYTES = 64 << 20
"""How much a group may hold in files and results. A larger batch makes several groups."""
_MOST_BYTES_IN_ROWS = 1 << 20
"""How much is loaded at once for steps that take one sample at a time. It fits the CPU cache."""


class _Waiting(NamedTuple):
    """A sample of a group that is read, and waits to be decoded."""

    reader: "SourceReader"
    position: int
    pending: PendingSample


class SourceReader(Reader):
    """Reads from one source. Samples that it decodes in a group wait here for their turn."""

    def __init__(self, pipeline: Pipeline, plan: BatchPlan, shared: Shared) -> None:
        super().__init__(pipeline, plan, shared)
        parts = self._source.parts.items()
        self._declared_roles: Roles = {
            path: part.role for path, part in parts if part.role != Role.UNKNOWN
        }
        self.roles = self._declared_roles
        self._wanted = len(self._indices) - plan.spares
        self.lookup: Lookup | None = None
        """Where the wanted samples are in the cache, once `prepare` has looked."""
        self._lookups: list[Lookup] = []
        self._ungrouped = range(0)
        """The positions that are left for later groups."""
        self.decodes_together = False
        self._stack: Stack | None = None
        """Where the samples of a group go as they are finished, if they make the whole batch."""
        self._loads_rows = False
        """True while the source may load the next samples as a batch, to be handed out in rows."""
        self._drawn: dict[int, tuple[list[Step], np.random.Generator | None]] = {}
        """The early steps of the samples whose crop was drawn before decoding."""
        # What a group has made of each position is in one of these three.
        self._loaded: dict[int, Tree] = {}
        self._stepped: dict[int, tuple[Sample, np.random.Generator | None]] = {}
        self._errors: dict[int, BaseException] = {}

    def prepare(self) -> None:
        if self._one_at_a_time:
            return
        source, wanted = self._source, self.plan.indices[: self._wanted]
        if self.pipeline.cache is not None:
            self.lookup = self._look_up(wanted)
        if source.is_remote:
            source.expect(self.lookup.missing() if self.lookup else wanted, self._reading)
        if isinstance(source, LoadsTogether) and source.has_work:
            self.decodes_together, self._ungrouped = True, range(self._wanted)
        elif isinstance(source, LoadsBatches) and source.fixed_shapes:
            self._loads_rows = self.lookup is None

    def read_at_once(self, allocate: Allocate) -> Sample | None:
        """A batch is made in the first of five ways that can make it.

        The first four stack what the source loads, so they serve only if no step changes samples.
        The fifth is `_make`, for each position in turn. It takes over what the others decoded.
        """
        ways = (self._from_cache, self._from_source, self._from_plain_files, self._from_group)
        for way in ways:
            if (loaded := way(allocate)) is not None:
                return self.renumbered(self._source.assemble(self.plan.indices, loaded))
        return self._padded_from_cache(allocate)

    def _from_cache(self, allocate: Allocate) -> Tree | None:
        """1. The cache copies its rows, if it has them all."""
        if self.lookup is None:
            return None
        loaded = load_shared_batch([(self.lookup, np.arange(len(self._indices)))], allocate)
        may_need_padding = loaded is not None and not self._source.fixed_shapes
        if may_need_padding and not all(leaf.size for _, leaf in leaves_with_paths(loaded)):
            return None  # The collator gives empty samples one position.
        return loaded

    def _padded_from_cache(self, allocate: Allocate) -> Sample | None:
        """The first way, for small inputs that need padding, as tokens do."""
        source = self._source
        if self.lookup is None or source.fixed_shapes or not isinstance(source, LoadsBatches):
            return None
        if self._loaded or (rows := self.lookup.small_rows()) is None:
            return None
        self._loaded = dict(enumerate(rows))

        def fits(path: TreePath, column: list[Array] | Array) -> bool:
            if isinstance(column, np.ndarray):  # The source has stacked it.
                return True
            if not isinstance(column[0], np.ndarray | np.generic):
                return False
            if not any(row.size for row in column):
                return False
            is_padded = path[0] == 0 and self.known_to_vary(path) == (0,) and self.pads(path)
            return is_padded or len({row.shape for row in column}) == 1

        def stacked(path: TreePath, column: list[Array] | Array) -> Array:
            if isinstance(column, np.ndarray):
                return column
            shapes = {row.shape for row in column}
            fill = self.pad_value(path, column[0].dtype) if len(shapes) > 1 else None
            return pad_and_stack(column, max(shapes), fill, allocate, self.pads_left(path))

        columns = source.assemble(self.plan.indices, transposed(rows))
        if not all(itertools.starmap(fits, leaves_with_paths(columns))):
            return None
        return self.renumbered(map_with_paths(stacked, columns))

    def _from_source(self, allocate: Allocate) -> Tree | None:
        """2. The source loads the batch, unless a cache must see each sample."""
        source = self._source
        if self.lookup is not None:
            return None
        if isinstance(source, LoadsBatches):
            return source.load_batch(self.plan.indices, allocate, self._reading)
        if not (isinstance(source, LoadsInPlace) and source.fixed_shapes):
            return None
        rows = Rows(len(self._indices), allocate)
        for position in range(len(self._indices)):
            rows.turn_to(position)
            parts = source.load_into(self._turn_to(position), self._reading, rows.allocate)
            if not rows.is_whole:  # The `Collator` says what is wrong.
                return None
        self._workspace.mark(WHOLE_TASK)
        columns = iter(rows.columns)
        return tuple(None if part is None else next(columns) for part in parts)

    def _from_plain_files(self, allocate: Allocate) -> Tree | None:
        """3. Files that need nothing but decoding are decoded straight into their rows."""
        source = self._source
        if not (isinstance(source, LoadsTogether) and self.decodes_together):
            return None
        if not source.fixed_shapes or self.lookup is not None or self._loaded or self._errors:
            return None
        if (plain := source.load_plain(self.plan.indices, allocate)) is None:
            return None
        batch, done = plain
        if len(done) == len(batch):
            return batch
        self._loaded = {row: batch[row] for row in done}
        return None

    def _from_group(self, allocate: Allocate) -> Tree | None:
        """4. The samples are decoded as one group, and each is copied in as it is finished."""
        if not (self.decodes_together and self._source.fixed_shapes):
            return None
        stack = self._stack = Stack(self._wanted, allocate)
        for position, loaded in self._loaded.items():
            stack.put(position, loaded)
        try:
            while self._ungrouped and not stack.has_gap and not self._errors:
                load_group([self])
        finally:
            self._stack = None
        return stack.whole()

    def _make(self, position: int) -> Sample | None:
        """5. One sample, from its group if the source decodes in groups, and through all steps."""
        try:
            if position in self._ungrouped and not self._is_made(position):
                self._ungrouped = range(position, self._ungrouped.stop)
                load_group([self])
            if position in self._errors:
                raise self._errors.pop(position)
            index = self._turn_to(position)
            if position in self._stepped:
                sample, rng = self._stepped.pop(position)
                return self._apply_late_steps(sample, self._declared_roles, rng)
            if position in self._loaded:
                loaded = self._loaded.pop(position)
            else:
                loaded = self._load(position, None)
                if self._loads_rows:
                    self._load_rows_after(position, loaded)
            sample = self._source.assemble(index, loaded)
            return self._apply_steps(index, sample, self._declared_roles)
        except (Exception, SystemExit) as error:
            self._blame(position, error)
            return None

    def _load_rows_after(self, position: int, loaded: Tree) -> None:
        """Load the next samples as one batch, if the `loaded` one shows that they are small."""
        source, start = self._source, position + 1
        assert isinstance(source, LoadsBatches)
        count = _MOST_BYTES_IN_ROWS // max(1, _bytes_of(loaded))
        indices, batch = self.plan.indices[start : self._wanted][:count], None
        if len(indices) > 1:
            self._workspace.mark(WHOLE_TASK)
            try:
                batch = source.load_batch(indices, np.empty, self._reading)
            except Exception as error:  # A bad sample will raise it again, in its turn.
                if isinstance(error, KerasStreamError) and not blames_sample(error):
                    raise
            self._turn_to(position)
        self._loads_rows = batch is not None
        if batch is not None:
            self._loaded.update(enumerate(unstack(batch, len(indices)), start))

    # The two halves of `load_group`.

    def start_group(self, most_bytes: int) -> list[_Waiting]:
        """Read the next samples, as many as fit, and list those that wait to be decoded."""
        waiting, held = [], 0
        while self._ungrouped and held < most_bytes:
            position, self._ungrouped = self._ungrouped[0], self._ungrouped[1:]
            if self._is_made(position):
                continue
            try:
                pending = self._begin(position)
            except (Exception, SystemExit) as error:
                self._keep_error(position, error)
                continue
            finally:
                self._workspace.mark(WHOLE_TASK)  # No one sample answers for the time in between.
            if pending is not None and pending.work:
                waiting.append(_Waiting(self, position, pending))
                held += pending.work + pending.result_bytes
            else:
                self.finish(position, pending)
                held += self._bytes_held_for(position)
        return waiting

    def _bytes_held_for(self, position: int) -> int:
        stepped = self._stepped.get(position)
        return _bytes_of(self._loaded.get(position) if stepped is None else stepped[0])

    def _begin(self, position: int) -> PendingSample | None:
        """Read a sample's bytes, unless the cache has it."""
        index, source = self._turn_to(position), self._source
        assert isinstance(source, LoadsTogether)
        if self.lookup is not None and self.lookup.has(index):
            return None
        pending = source.begin(index)
        if self._early_steps and pending.size and self.lookup is None:  # A cache needs all pixels.
            rng, (first, *others) = self._rng(index), self._early_steps
            self._drawn[position] = [first.drawn_for(pending, rng), *others], rng
        return pending

    def finish(self, position: int, pending: PendingSample | None) -> None:
        """Complete a sample and run its early steps, while its pixels are in the CPU cache.

        A user's function may draw from a global generator, so it waits to get the samples in order.
        """
        try:
            index = self._turn_to(position)
            loaded = self._load(position, pending)
            if self._early_steps:
                drawn = self._drawn.pop(position, None)
                steps, rng = drawn or (self._early_steps, self._rng(index))
                sample = self._source.assemble(index, loaded)
                sample = self._apply_early_steps(steps, sample, self._declared_roles, rng)
                self._stepped[position] = sample, rng
            elif self._stack:
                self._loaded[position] = self._stack.put(position, loaded)
            else:
                self._loaded[position] = loaded
        except (Exception, SystemExit) as error:
            self._keep_error(position, error)
        finally:
            self._workspace.mark(WHOLE_TASK)

    def _keep_error(self, position: int, error: BaseException) -> None:
        self._errors[position] = error
        if not blames_sample(error):  # The samples after it would only meet the same outage.
            self._ungrouped = range(0)

    def _is_made(self, position: int) -> bool:
        return position in self._loaded or position in self._stepped or position in self._errors

    def all_loaded(self) -> list[Tree] | None:
        """What the source loaded for each position, if groups have loaded them all."""
        if len(self._loaded) < self._wanted:
            return None
        return [self._loaded[position] for position in range(self._wanted)]

    # The cache.

    def _load(self, position: int, pending: PendingSample | None) -> Tree:
        index, reading = self._indices[position], self._reading
        if self.pipeline.cache is None:
            return self._source.load(index, reading) if pending is None else pending.finish(reading)
        if self.lookup is not None and position < self._wanted:
            return self.lookup.load(index, pending)
        return self._look_up(np.array([index])).load(index, pending)

    def _look_up(self, indices: Array) -> Lookup:
        cache = self.pipeline.cache
        assert cache is not None
        lookup = Lookup(cache, self._source, indices, self._reading, self._distrusted)
        self._lookups.append(lookup)
        for writer, found in lookup.by_writer.items():
            if writer != cache.writer:
                self.report.from_other_runs[self.pipeline.first_number, writer] = found[:2]
        return lookup

    def flush(self) -> int:
        for lookup in self._lookups:
            lookup.flush()
        return sum(lookup.hits for lookup in self._lookups)


def _bytes_of(tree: Tree) -> int:
    return sum([getattr(leaf, "nbytes", 0) for leaf in leaves(tree)])


def load_group(readers: Sequence[SourceReader]) -> None:
    """Read the next samples of these readers, decode them together, and finish each."""
    # The samples of several sources share a group if the same code decodes them.
    groups: dict[object, tuple[LoadsTogether, list[_Waiting]]] = {}
    for reader in readers:
        source = reader.pipeline.source
        assert isinstance(source, LoadsTogether)
        _, group = groups.setdefault(type(source).decode_together, (source, []))
        group += reader.start_group(_MOST_HELD_BYTES // len(readers))
    for source, group in groups.values():
        if not group:
            continue
        # The largest start first, so that none is left to run alone at the end.
        group.sort(key=lambda waiting: -waiting.pending.work)
        for number in source.decode_together([waiting.pending for waiting in group]):
            reader, position, pending = group[number]
            reader.finish(position, pending)
