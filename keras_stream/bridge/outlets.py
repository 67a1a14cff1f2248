"""Where a sequence enters tf.data, whose threads and steps hide who is reading."""

import contextlib
from collections.abc import Iterator
from typing import Any

from keras_stream._util.trees import leaves_with_paths
from keras_stream.bridge import keras_hook
from keras_stream.bridge.handover import Handover
from keras_stream.bridge.reading import Delivered, Purpose
from keras_stream.errors import ArgumentError, DataError
from keras_stream.loader.parent.loader import loader_of

_ATTRIBUTE = "keras_stream_outlet"
_END = object()


class Outlet:
    """The sequence behind a `to_tf_dataset()`.

    A model that is given that data set, or only a prefetch of it, reads the sequence itself.
    Behind other steps, such as `map`, it can only choose the view, and refuse what would go wrong.
    """

    def __init__(self, sequence: Any, has_full_batches: bool, is_resumed: bool) -> None:
        self.sequence = sequence
        self.has_full_batches = has_full_batches
        self._is_resumed = is_resumed
        """True if the data set was made for a first pass that is short."""
        self._handover: Handover | None = None

    def attach_to(self, dataset: Any) -> None:
        setattr(dataset, _ATTRIBUTE, self)

    @contextlib.contextmanager
    def read_by(self, handover: Handover) -> Iterator[None]:
        loader = loader_of(self.sequence)
        view = handover.view_of(loader)
        if (len(view), view.batches.share.used) != (len(loader), loader.batches.share.used):
            raise ArgumentError(
                f"`{handover.purpose.value}` needs every sample once, but this tf.data.Dataset was "
                "made for a pass of another length. Pass the sequence itself, or begin with "
                "`seq.with_options(drop_remainder=False).ordered().to_tf_dataset()`."
            )
        if view.passes.upcoming.is_begun:
            raise ArgumentError(
                "Behind steps of tf.data, Keras would give every epoch the length of the resumed "
                "one. Give the model the sequence itself, with those steps as `batch_transform`."
            )
        batch = view.peek(1)[0]
        parts = dict(leaves_with_paths(batch.values))
        if handover.purpose is Purpose.TRAINING:
            handover.remember_training(view, {})
        handover.refuse_padding(parts, Delivered(view, batch))
        before = self._handover
        self._handover = handover
        try:
            yield
        finally:
            self._handover = before

    def batches(self) -> Iterator[Any]:
        handover = self._handover
        if handover is None:
            yield from self._loop_of_the_user()
            return
        read = handover.read(is_between_passes=True)
        loop = read.call(iter, self.sequence)
        while True:
            batch, origins = read.collect(next, loop, _END)
            handover.check_lined_up(origins)
            if batch is _END:
                return
            if origins[-1].is_stand_in:
                raise DataError(
                    "This host has no sample for a step that the others take, and behind further "
                    "steps of tf.data its filler would count. Give the model the sequence itself."
                )
            handover.refuse_padding(dict(leaves_with_paths(batch)), origins[-1])
            yield batch

    def _loop_of_the_user(self) -> Iterator[Any]:
        passes = loader_of(self.sequence).passes
        if passes.upcoming.is_begun and not self._is_resumed:
            raise ArgumentError(
                "This tf.data.Dataset was made for whole passes. Call `set_state` before "
                "`to_tf_dataset`."
            )
        loop: Iterator[Any] = iter(self.sequence)
        if passes.latest is not None:
            passes.latest.is_prefetched = True
        return loop


def outlet_of(dataset: Any) -> Outlet | None:
    outlet = getattr(dataset, "__dict__", {}).get(_ATTRIBUTE)
    if isinstance(outlet, Outlet):
        return outlet
    earlier = keras_hook.before_prefetch(dataset)
    return None if earlier is None else outlet_of(earlier)


def outlets_behind(dataset: Any) -> list[Outlet]:
    """The outlets of the data sets that this one is made of."""
    found = (outlet_of(earlier) for earlier in keras_hook.tf_datasets_behind(dataset))
    return list(dict.fromkeys(outlet for outlet in found if outlet is not None))
