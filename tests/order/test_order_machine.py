"""Whatever a program does with a sequence, each pass is whole and depends only on its number."""

import json
import pickle

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

import keras_stream as ks
from tests.support.helpers import Numbered, ids

QUICK = settings(max_examples=60, stateful_step_count=25, deadline=None, derandomize=True)
QUICK = settings(QUICK, database=None)


class ReadContext(RuleBasedStateMachine):
    """The model is an untouched twin, whose n-th `for` loop gives pass n."""

    @initialize(
        count=st.integers(6, 70),
        batch_size=st.integers(1, 6),
        shuffle=st.booleans(),
        drop_remainder=st.booleans(),
        seed=st.integers(0, 2**40),
        workers=st.sampled_from([0, 2]),
        arrays=st.booleans(),
    )
    def make(self, count, workers, arrays, **options):
        def new(**more):
            if arrays:  # Their batches are read several at a time.
                return ks.ArraySequence(np.arange(count)[:, None], **options, **more)
            return ks.StreamSequence(Numbered(count), **options, **more)

        self.new = lambda: new(workers=workers, use_multiprocessing=False)
        self.data, self.twin, self.passes = self.new(), new(workers=0), []
        self.used = count - count % options["batch_size"] * options["drop_remainder"]
        self.next, self.loops, self.direct = (0, 0), [], None

    def batch(self, number, step):
        while len(self.passes) <= number:
            self.passes.append([ids([batch]) for batch in self.twin])
            whole = [index for batch in self.passes[-1] for index in batch]
            assert len(set(whole)) == len(whole) == self.used
        return self.passes[number][step]

    @rule()
    def start_a_loop(self):
        self.loops.append([iter(self.data), *self.next])
        self.next = (self.next[0] + 1, 0)

    @precondition(lambda self: self.loops)
    @rule(which=st.integers(0, 9), steps=st.integers(1, 40), restart=st.booleans())
    def go_on(self, which, steps, restart):
        loop = self.loops[which % len(self.loops)]
        batches, number, first = loop
        loop[2] = min(len(self.data), first + steps)
        for step in range(first, loop[2]):
            assert ids([next(batches)]) == self.batch(number, step)
        if loop[2] == len(self.data):
            assert next(batches, None) is None
            self.loops.remove(loop)
        elif restart:
            state = json.loads(json.dumps(self.data.get_state()))
            self.data.close()
            self.data, self.next, self.loops, self.direct = self.new(), (number, loop[2]), [], None
            self.data.set_state(state)

    @precondition(lambda self: not self.next[1])
    @rule(index=st.integers(0, 99))
    def index(self, index):
        self.direct = self.next[0] if self.direct is None else self.direct
        step = index % len(self.data)
        assert ids([self.data[step]]) == self.batch(self.direct, step)

    @rule()
    def end_the_epoch(self):
        self.data.on_epoch_end()
        if self.direct is not None:
            self.next, self.direct = max(self.next, (self.direct + 1, 0)), None

    @rule()
    def use_another_view(self):
        with self.data.ordered() as view:
            assert ids(view) == list(range(self.used))

    @rule()
    def go_on_with_a_copy(self):
        self.data.close()
        self.data, self.loops, self.direct = pickle.loads(pickle.dumps(self.data)), [], None


TestReading = ReadContext.TestCase
TestReading.settings = QUICK


@QUICK
@given(st.integers(8, 90), st.integers(1, 7), st.integers(1, 4), st.integers(0, 99))
def test_hosts_get_disjoint_shares_in_equally_many_steps(count, batch_size, hosts, seed):
    options = {"batch_size": batch_size, "seed": seed, "workers": 0, "num_shards": hosts}
    shares = [ks.StreamSequence(Numbered(count), shard_index=n, **options) for n in range(hosts)]
    assert len({len(share) for share in shares}) == 1
    if batch_size > 1 or not count % hosts:  # Otherwise some are left out, with a warning.
        assert sorted(index for share in shares for index in ids(share)) == list(range(count))


@QUICK
@given(st.lists(st.integers(1, 30), min_size=2, max_size=3), st.integers(1, 7), st.integers(0, 99))
def test_each_side_of_a_zip_ends_before_it_repeats(counts, batch_size, seed):
    sides = [ks.ArraySequence(np.arange(count), workers=0) for count in counts]
    batches = [x for (x,) in ks.ZipSequence(*sides, batch_size=batch_size, seed=seed)]
    for count, side in zip(counts, zip(*batches, strict=True), strict=True):
        drawn = np.concatenate(side).tolist()
        rounds = [drawn[at : at + count] for at in range(0, len(drawn), count)]
        assert len(drawn) == max(counts)
        assert all(len(set(one)) == len(one) for one in rounds)
