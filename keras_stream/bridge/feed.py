"""The data set that Keras gets in place of a sequence, or of a wrapper around sequences."""

import itertools
import random
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import keras

from keras_stream.bridge import backends, direct, keras_hook
from keras_stream.bridge.handover import Handover, Ready
from keras_stream.bridge.reading import Delivered, KerasIteration, Purpose, is_left_out
from keras_stream.errors import ArgumentError, BackendError
from keras_stream.loader.parent.loader import HasLoader, Loader, changes_batches
from keras_stream.order.legs import Position

_Fetched = tuple[Any, list[Delivered]]


@dataclass
class Schedule:
    """The arguments of `fit` that decide which batches an epoch has."""

    shuffle: bool = False
    steps_per_epoch: int | None = None
    initial_epoch: int = 0


class Feed(keras.utils.PyDataset):  # type: ignore[misc]
    """Reads a data set for one purpose, and decides where each pass and epoch begins.

    Keras takes `batches()` from it through the hook. A Keras that we do not know asks for the
    indices in order instead, which gives the same.
    """

    def __init__(self, dataset: Any, handover: Handover, schedule: Schedule | None = None) -> None:
        super().__init__()
        self.dataset = dataset
        self.handover = handover
        self.schedule = schedule or Schedule()
        self.next_start: Position | None = None
        """Where the next pass begins, once that is settled."""
        self.positions: deque[Position] | None = None
        """The position after each batch that is handed out. It is kept only if this is set."""
        self.steps_done = 0
        """How many steps of the next epoch an earlier run has taken."""
        self.keeps_stand_ins = False
        self.error: Exception | None = None
        """What reading has raised. TensorFlow passes on only its text."""
        self.tensorflow_passes: dict[int, Iterator[Any]] = {}
        self._is_probed = True
        self._is_closed = False
        self._indexed: Iterator[Any] = iter(())
        self._endless: Iterator[Ready] | None = None
        self._shapes: backends.TensorFlowShapes | None = None
        self._origins: list[Delivered] = []
        self.steps = self.count_steps(dataset, handover)
        self.probes = self._probe()
        self._check_length()

    @staticmethod
    def count_steps(dataset: Any, handover: Handover) -> int | None:
        steps: int | None = handover.read(is_probe=True).call(getattr, dataset, "num_batches")
        return steps

    def _probe(self) -> list[Ready]:
        """The batches by which Keras builds the model. What is wrong with them is raised here."""
        wanted = 2 if keras.backend.backend() == "tensorflow" else 1
        read = self.handover.read(self.dataset, is_probe=True)
        indices = range(wanted if self.steps is None else min(wanted, self.steps))
        fetched = [read.collect(self.dataset.__getitem__, index) for index in indices]
        if self.loaders and not fetched[0][1]:
            self._origins = [Delivered(self.loaders[0], self.loaders[0].peek(1)[0])]
        if len(fetched) > 1:  # The second may show that the first needs masks too.
            for batch, origins in fetched:
                self._ready(batch, origins)
        return [self._ready(batch, origins) for batch, origins in fetched]

    def _ready(self, batch: Any, origins: list[Delivered]) -> Ready:
        # A wrapper may make some batches of other data, which still must have the same form.
        self._origins = origins or self._origins
        if not self._origins:
            return Ready(batch, 1, 1, [])
        known = origins or [origin.without_facts() for origin in self._origins]
        return self.handover.prepare(batch, known)

    @property
    def loaders(self) -> list[Loader]:
        """The views that are read."""
        return list(dict.fromkeys(self.handover.views.values()))

    # What Keras asks.

    @property
    def num_batches(self) -> int | None:
        steps = self.schedule.steps_per_epoch or self.steps
        return None if steps is None else steps * self._dealt_to

    @property
    def _dealt_to(self) -> int:
        """The number of hosts among which Keras deals out the indices, each getting every n-th."""
        totals = (loader.hosts.total for loader in self.loaders if loader.hosts.keras_deals)
        return max(totals, default=1)

    def on_epoch_begin(self) -> None:
        self._is_probed = keras_hook.builds_model()
        if not self._is_probed:
            self.handover.look_at_outputs()
        self.handover.read(self.dataset, is_between_passes=True).call(self.dataset.on_epoch_begin)

    def on_epoch_end(self) -> None:
        self.handover.read(self.dataset, is_between_passes=True).call(self.dataset.on_epoch_end)

    def __getitem__(self, index: int) -> Any:
        if self._is_probed:
            return self.probes[index % len(self.probes)].batch
        if index < self._dealt_to:
            self._indexed = self.batches()
        batch = next(self._indexed, None)
        if batch is None:
            raise BackendError(
                f"{keras_hook.unknown_keras()}, so it cannot end an epoch early. Upgrade "
                "keras_stream."
            )
        return batch

    def batches(self) -> Iterator[Any]:
        """What one of Keras's iterators gives. Nothing begins until the first batch is pulled."""
        if self._is_probed:
            yield from itertools.repeat(self.probes[0].batch)
        try:
            self.handover.handed = []
            for ready in self.ready_batches():
                if self._is_closed:  # TensorFlow's thread reads on after the call.
                    return
                if self._shapes is not None:
                    self._shapes.check(ready.batch)
                yield self.handover.hand_out(ready)
        except Exception as error:
            self.error = error
            raise

    def direct_batches(self, stepping: keras_hook.Stepping) -> Iterator[Any] | None:
        """The batches as the model's step takes them; `None` if they must go Keras's own way."""
        if self._is_probed:
            return None
        backend = keras.backend.backend()
        fresh = self._comes_from_workers()
        if backend == "torch":
            return direct.for_torch(self.batches(), fresh) if direct.suits_torch() else None
        if backend == "jax":
            return self.batches() if fresh and direct.suits_jax(stepping) else None
        if self._shapes is None or not direct.suits_tensorflow(stepping, self._shapes.signature):
            return None
        # TensorFlow's step blocks this thread, so any real work needs another.
        works_here = not (fresh and all(loader.fetcher.workers.size for loader in self.loaders))
        signature = self._shapes.signature
        return direct.for_tensorflow(self.batches(), stepping, signature, fresh, works_here)

    def _comes_from_workers(self) -> bool:
        """True if no layer and no code of the user's gets a batch between worker and model."""
        is_own = isinstance(self.dataset, HasLoader) and not changes_batches(self.dataset)
        if not is_own or keras_hook.is_hub_task(self.handover.model):
            return False
        return not any(view.pipeline.is_finished_later(view.random) for view in self.loaders)

    def tf_dataset(self, usual: Any) -> Any:
        """The batches as tf.data. `usual` is the data set that Keras has made of the probes."""
        from keras_stream.bridge.tf_bridge import dataset_from

        self._shapes = backends.TensorFlowShapes(usual.element_spec, self.probes, self.handover)
        weak_feed = weakref.ref(self)  # TensorFlow keeps what it is given long after the call.

        def new_pass() -> Iterator[Any]:
            feed = weak_feed()
            return iter(()) if feed is None else feed.batches()

        return dataset_from(new_pass, self._shapes.signature, self.tensorflow_passes)

    def close(self) -> None:
        self._is_closed = True
        self.tensorflow_passes.clear()
        self._indexed = iter(())
        self._endless = None

    # A model's own `evaluate` gets this in place of `validation_data`.

    def __len__(self) -> int:
        return len(self.dataset) if self.steps is None else self.steps

    def __iter__(self) -> Iterator[Any]:
        read = self.handover.read(self.dataset)
        return (batch for batch, _ in self._fetched(read, range(len(self))))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)

    # The order.

    def start(self) -> Position:
        """Where the next pass begins. A state that was set comes before `initial_epoch`."""
        if self.next_start is not None:
            return self.next_start
        follows_epochs = self.handover.purpose is Purpose.TRAINING and not self._has_set_state()
        if follows_epochs and (epoch := self._first_epoch()):
            if self.schedule.steps_per_epoch and self.steps:
                return Position(*divmod(epoch * self.schedule.steps_per_epoch, self.steps))
            return Position(epoch, 0)
        upcoming = [(loader.passes.upcoming, len(loader)) for loader in self.loaders]
        position, steps = max(upcoming, default=(Position(0, 0), self.steps))
        return position if steps == self.steps else Position(position.pass_number, 0)

    def _has_set_state(self) -> bool:
        return any(loader.passes.is_set for loader in self.loaders)

    def _first_epoch(self) -> int:
        return keras_hook.restored_epoch(self.handover.model) or self.schedule.initial_epoch

    def ready_batches(self) -> Iterator[Ready]:
        """The batches of one epoch. None is read for the next, which a callback may yet change."""
        steps = self.schedule.steps_per_epoch
        done = self.steps_done
        self.steps_done = 0
        if not steps:
            return self._pass()
        if self._endless is None:
            self._endless = itertools.chain.from_iterable(self._pass() for _ in itertools.count())
        return itertools.islice(self._endless, steps - done)

    def _pass(self) -> Iterator[Ready]:
        start = self.start()
        self.next_start = start.next_pass()
        steps = self.steps
        order = self._shuffled(start)
        read = self.handover.read(self.dataset, start=start, steps=steps, order=order)
        indices: Iterable[int] = itertools.count()
        if steps is not None:
            indices = (order or range(steps))[start.step :]
        numbered = enumerate(self._fetched(read, indices), start.step)
        kept: Iterator[tuple[int, _Fetched]] = (
            (step, (batch, origins))
            for step, (batch, origins) in numbered
            if self._is_kept(origins)
        )
        if self.positions is not None:
            kept = self._noting_positions(kept, start)
        for _, (batch, origins) in kept:
            yield self._ready(batch, origins)

    def _is_kept(self, origins: list[Delivered]) -> bool:
        self.handover.check_lined_up(origins)
        return self.keeps_stand_ins or not is_left_out(origins)

    def _shuffled(self, start: Position) -> Sequence[int] | None:
        """An order for the batches, as Keras would shuffle them; `None` if they need none."""
        is_own = isinstance(self.dataset, HasLoader)
        is_shuffled = is_own and self.loaders[0].options.shuffle
        # A saved state counts the batches that have been read in their own order.
        is_resumed = start.is_begun and self._has_set_state()
        if is_shuffled or is_resumed or not (self.schedule.shuffle and self.steps):
            return None
        seed = start.pass_number if self.handover.purpose is Purpose.TRAINING else 0
        return random.Random(seed).sample(range(self.steps), self.steps)

    def _fetched(self, read: KerasIteration, indices: Iterable[int]) -> Iterator[_Fetched]:
        dataset = self.dataset
        threads = 1 if dataset.use_multiprocessing else dataset.workers
        if threads <= 1:
            yield from (read.collect(dataset.__getitem__, index) for index in indices)
            return
        with ThreadPoolExecutor(threads) as pool:  # A wrapper has asked for them.
            waiting: deque[Future[_Fetched]] = deque()
            for index in indices:
                waiting.append(pool.submit(read.collect, dataset.__getitem__, index))
                if len(waiting) > threads:
                    yield waiting.popleft().result()
            yield from (future.result() for future in waiting)

    def _noting_positions(
        self, batches: Iterator[tuple[int, _Fetched]], start: Position
    ) -> Iterator[tuple[int, _Fetched]]:
        """Pass the batches on, and add the position after each to `positions`.

        Where batches may be left out, it is the position of the next one that is not.
        """
        assert self.positions is not None and self.steps is not None
        if self.loaders[0].pipeline.skip:
            ahead = itertools.pairwise(itertools.chain(batches, [(self.steps, (None, []))]))
            pairs = ((numbered, following[0]) for numbered, following in ahead)
        else:
            pairs = ((numbered, numbered[0] + 1) for numbered in batches)
        for numbered, step in pairs:
            self.positions.append(start.at(step) if step < self.steps else start.next_pass())
            yield numbered

    def _check_length(self) -> None:
        """Refuse a wrapper that has kept the length which its sequence has in training."""
        for loader, view in self.handover.views.items():
            if self.steps == len(loader) != len(view):
                raise ArgumentError(
                    f"{type(self.dataset).__name__} has {self.steps:,} batches, as its sequence "
                    f"has in training, but every sample once takes {len(view):,}. Let its "
                    "`__len__` ask the sequence each time."
                )
