"""Tells whether training waits for data."""

import threading
import time
import weakref
from collections import deque
from typing import Any

from keras_stream._util.machine import automatic_workers
from keras_stream.callbacks.sequence_callback import SequenceCallback
from keras_stream.errors import warn
from keras_stream.loader.parent.loader import Delivery
from keras_stream.loader.parent.passes import Cursor
from keras_stream.sequences.stream import StreamSequence

_BOTTLENECK_SHARE = 0.25
_LEAST_WAIT_SECONDS = 0.2


class InputMonitor(SequenceCallback):
    """Logs how much of each epoch was spent waiting for data, and says once what to change.

    It adds `input_wait` (a share from 0 to 1), `samples_per_second` and `cache_hit_rate` to the
    epoch's logs, and so to the history. The first step, which compiles the model, is left out.

    Args:
        seq: The sequence that `fit` trains on.
        verbose: Also print them after each epoch.

    Example:

    ```python
    history = model.fit(seq, epochs=2, callbacks=[ks.callbacks.InputMonitor(seq)])
    history.history["input_wait"]
    ```
    """

    def __init__(self, seq: StreamSequence, verbose: bool = True) -> None:
        super().__init__(seq)
        self._verbose = verbose
        self._advised = False
        self._validating = False

    def on_train_begin(self, logs: Any = None) -> None:
        self._deliveries: deque[Delivery] = deque()
        self._training: weakref.WeakKeyDictionary[Cursor, bool] = weakref.WeakKeyDictionary()
        self.on_train_end()
        self._ks_loader.observers = [*self._ks_loader.observers, self._observe]
        self._batches_per_step = self.model.steps_per_execution  # On JAX, `self.model` is costly.
        self._trainer = threading.current_thread()
        self._warm = False
        self._waited = 0.0
        self._epochs = 0

    def on_train_end(self, logs: Any = None) -> None:
        self._ks_loader.observers = [
            other for other in self._ks_loader.observers if other != self._observe
        ]
        self._deliveries.clear()

    def on_test_begin(self, logs: Any = None) -> None:
        self._validating = True

    def on_test_end(self, logs: Any = None) -> None:
        self._validating = False

    def _observe(self, delivery: Delivery) -> None:
        is_pass = delivery.cursor is self._ks_loader.passes.latest and not self._validating
        if not self._training.setdefault(delivery.cursor, is_pass):
            return
        if self._warm and threading.current_thread() is self._trainer:
            # Even a batch for a later step holds training up, if its own thread fetches it.
            self._waited += delivery.delivered - delivery.asked
            delivery = delivery._replace(asked=delivery.delivered)
        self._deliveries.append(delivery)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._start = self._last = time.perf_counter()
        self._waited = 0.0
        self._timed = self._samples = self._hits = 0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # TensorFlow asks ahead on a thread of its own, so only a batch that came after the
        # previous step had ended kept the model waiting.
        for _ in range(min(self._batches_per_step, len(self._deliveries))):
            delivery = self._deliveries.popleft()
            self._samples += len(delivery.rows)
            self._hits += delivery.cache_hits
            if self._warm:
                self._timed += len(delivery.rows)
                self._waited += max(0.0, delivery.delivered - max(delivery.asked, self._last))
        self._last = time.perf_counter()
        if not self._warm:
            self._warm = True
            self._start = self._last

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not self._samples:
            warn("InputMonitor saw no batch. Give it the same sequence that `fit` trains on.")
            return
        seconds = max(self._last - self._start, 1e-9)
        wait = min(1.0, self._waited / seconds)
        rate = self._timed / seconds
        hits = min(1.0, self._hits / self._samples)
        if logs is not None:
            logs.update(input_wait=wait, samples_per_second=rate, cache_hit_rate=hits)
        if self._verbose:
            print(
                f"Input: waited {wait:.0%} of the epoch, {rate:,.0f} samples/s, {hits:.0%} from "
                f"the cache"
            )
        self._epochs += 1
        filling = self._ks_loader.fetcher.is_cached and self._epochs == 1 and hits < 0.9
        slow = wait > _BOTTLENECK_SHARE and self._waited > _LEAST_WAIT_SECONDS
        if slow and not (self._advised or filling):
            self._advised = True
            warn(f"Training waited for data {wait:.0%} of the time. {self._advice(hits)}")

    def _advice(self, hits: float) -> str:
        options = self._ks_loader.options
        if self._seq.num_workers < automatic_workers():
            return f'There are cores for {automatic_workers()} workers: use `workers="auto"`.'
        functions = options.transform or options.augment
        if functions and not options.use_multiprocessing:
            return "Threads share one interpreter lock: use `use_multiprocessing=True`."
        cached = self._ks_loader.fetcher.is_cached
        if not (cached or options.cache or self._ks_loader.source.needs_threads):
            advice = "Pass `cache=True` to decode each sample only once."
            if functions:
                advice += " If that is not enough, speed up `transform` and `augment`."
            return advice
        if cached and hits < 0.9:
            return (
                f"Only {hits:.0%} came from the cache: raise `cache_limit`, or use a larger disk."
            )
        if functions:
            return "Speed up `transform` and `augment`, or move that work into the model."
        return "Reading is the limit: use a faster disk, smaller samples or more cores."
