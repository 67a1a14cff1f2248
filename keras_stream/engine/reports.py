"""Skipped samples and warnings from the workers, each told to the user once."""

from typing import NamedTuple

import numpy as np

from keras_stream.checks import counted
from keras_stream.engine.pipeline import Failure, Result
from keras_stream.engine.plan import Samples
from keras_stream.engine.workspace import WHOLE_TASK
from keras_stream.errors import warn
from keras_stream.source import Source


class Skipped(NamedTuple):
    """A sample that `on_error="skip"` left out."""

    key: str
    reason: str


class Reports:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._failures: dict[str, Failure] = {}
        self._summed_up = 0
        self._topics: set[str] = set()

    def record(self, result: Result) -> None:
        for failure in result.failures:
            self._failures.setdefault(failure.key, failure)
        for topic, message in result.notices.items():
            self.warn_once(topic, message)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            warn(message)

    def stuck(self, sample: int, seconds: float) -> None:
        what = "one batch" if sample == WHOLE_TASK else f"sample {self._source.key(sample)!r}"
        self.warn_once(
            f"stuck on {sample}",
            f"A worker has been reading {what} for {seconds:.0f} s. A mount or the network may "
            "be hung, or a function may never return. Pass `timeout=` to treat such reads as bad "
            "samples; requests to a URL are retried instead.",
        )

    def sum_up(self) -> None:
        """Give one warning for all the samples skipped since the last one."""
        if len(self._failures) == self._summed_up:
            return
        new = list(self._failures.values())[self._summed_up :]
        self._summed_up += len(new)
        examples = "".join(f"\n  {failure.key!r}: {failure.reason}" for failure in new[:3])
        warn(f"Skipped {counted(len(new), 'bad sample')}; `seq.skipped` lists all.{examples}")

    def skipped(self, samples: Samples) -> list[Skipped]:
        failures = sorted(self._failures.values())
        if not isinstance(samples, range):
            own = np.isin([failure.sample for failure in failures], samples).tolist()
        else:
            own = [failure.sample in samples for failure in failures]
        return [Skipped(f.key, f.reason) for f, is_own in zip(failures, own, strict=True) if is_own]
