"""Tells a sequence who is reading it.

A model may get its batches through a subclass, a wrapper or a generator, whose code calls `seq[i]`
or loops over the sequence. So the reader announces itself in a context variable.
"""

import contextvars
import copy
import enum
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from keras_stream.loader.parent.loader import Loader
from keras_stream.loader.parent.passes import Cursor
from keras_stream.loader.worker.pipeline import Batch
from keras_stream.order.legs import Position


class Purpose(enum.Enum):
    """Why a model reads data."""

    TRAINING = "fit"
    EVALUATION = "evaluate"
    PREDICTION = "predict"


class Delivered(NamedTuple):
    """A batch that a sequence has given out, and the view that made it."""

    loader: Loader
    batch: Batch

    @property
    def is_stand_in(self) -> bool:
        return not len(self.batch.rows)

    def without_facts(self) -> "Delivered":
        """The same view, for a batch that was made of other data."""
        return Delivered(self.loader, Batch(self.batch.values, np.zeros(1, np.int64)))


def _itself(loader: Loader) -> Loader:
    return loader


@dataclass(eq=False)
class KerasIteration:
    """One way through a data set, which may be a wrapper around several sequences."""

    view_of: Callable[[Loader], Loader] = _itself
    """Gives the view of a sequence's loader that suits the reader's purpose."""
    for_model: bool = False
    dataset: object = None
    """The `PyDataset` that a model was given, if it was given one."""
    is_probe: bool = False
    """True if the batches are only looked at, so that no pass is used up."""
    is_between_passes: bool = False
    start: Position | None = None
    """Where the pass begins. By default each sequence starts its next one."""
    steps: int | None = None
    """The length of the data set, which `start` and `order` are about."""
    order: Sequence[int] | None = None
    """The indices that will be asked for, if they are shuffled."""
    only: object = None
    """A sequence whose loop this is. Others that are read meanwhile stay out of it."""
    cursors: dict[Loader, Cursor] = field(default_factory=dict)
    delivered: list[Delivered] | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)

    @classmethod
    def within(cls, outer: "KerasIteration | None", only: object = None) -> "KerasIteration":
        """A loop of the user's. Inside a generator that a model reads, it has the model's views."""
        if outer is None:
            return cls(only=only)
        return cls(outer.view_of, outer.for_model, only=only)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        token = current_read.set(self)
        try:
            return function(*arguments)
        finally:
            current_read.reset(token)

    def collect(self, function: Callable[..., Any], *arguments: Any) -> tuple[Any, list[Delivered]]:
        """The function's result, and the batches that sequences gave it."""
        collecting = copy.copy(self)  # A wrapper may be read on several threads.
        collecting.delivered = []
        return collecting.call(function, *arguments), collecting.delivered

    def begin_pass(self, loader: Loader) -> Cursor:
        steps = len(loader)
        passes = loader.passes
        if self.is_probe:
            return passes.peek(steps, probing=True)
        start, order = self.start, self.order
        if steps != self.steps:
            order = None
            if start is not None:
                start = Position(start.pass_number, 0)
        # Any batch of a shuffled pass is as good as another, so they come in the planned order.
        rebind = loader.options.shuffle
        return passes.begin(steps, start=start, rebind=rebind, order=None if rebind else order)


current_read: contextvars.ContextVar[KerasIteration | None] = contextvars.ContextVar(
    "read", default=None
)


def pass_on(origins: list[Delivered]) -> None:
    """Tell the reader around a user's loop of the batches that the loop has got."""
    outer = current_read.get()
    if outer is not None and outer.delivered is not None:
        outer.delivered += origins


def is_left_out(origins: list[Delivered]) -> bool:
    """True for a batch that was made of a stand-in, unless other hosts wait for its step."""
    return any(origin.is_stand_in and origin.loader.hosts.total == 1 for origin in origins)
