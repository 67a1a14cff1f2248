"""Follows one `fit` for `Resume`: where it goes on, where it is, and when to save."""

import contextlib
import dataclasses
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

import keras

from keras_stream._util.checks import some_of
from keras_stream.callbacks.backup import (
    Backups,
    callback_state,
    stateful_callbacks,
    variables_of,
    warn_of_foreign_optimizers,
)
from keras_stream.callbacks.input_monitor import SequenceCallback
from keras_stream.errors import ArgumentError, warn
from keras_stream.loader.passes import Position
from keras_stream.sequences.dataset import for_keras, iterate
from keras_stream.sequences.hosts import gather
from keras_stream.sequences.keras_hook import FitLoop
from keras_stream.sequences.stream import StreamSequence

# Hosts can be stopped one save apart, and each may add another on SIGTERM.
KEPT_WITH_OTHER_HOSTS = 3


@dataclasses.dataclass(eq=False)
class Keeper:
    """Where and how often one `Resume` wants its backups."""

    owner: object
    backups: Backups
    every: int | None
    deletes: bool
    saved: int = 0

    def is_due(self, steps: int) -> bool:
        return self.every is not None and steps - self.saved >= self.every


class Run(SequenceCallback):
    """Stands last among the callbacks, so that a step counts only once all others have seen it."""

    def __init__(
        self, seq: StreamSequence, loop: FitLoop, keepers: list[Keeper], callbacks: list[Any]
    ) -> None:
        super().__init__(seq)
        self.keepers, self._fit, self._callbacks = keepers, loop, stateful_callbacks(callbacks)
        self._loop = {
            "steps_per_epoch": loop.steps_per_epoch,
            "steps_per_execution": loop.steps_per_execution,
        }
        self._stride, self._steps = loop.steps_per_execution, len(seq)
        self._position = Position(self._ks_loader.passes.upcoming.pass_number, 0)
        latest = {keeper: self._latest_on_all_hosts(keeper.backups) for keeper in keepers}
        newest = max(keepers, key=latest.__getitem__)
        self._backups, self._total = newest.backups, latest[newest]
        self._restoring = self._total or None
        for keeper in keepers:
            keeper.saved = self._total
        self._done = self._before = 0
        self._terminating = self._is_ready = False
        self._previous_handler: Any = None

    def start(self, verbose: bool) -> None:
        warn_of_foreign_optimizers(self.model)
        self._first_epoch = self._resume(self._total, verbose) if self._total else None
        self._next_pass = self._position
        self._fit.feed_from(self._read_pass)
        if threading.current_thread() is threading.main_thread():
            # A `fit` that raised has left its handler behind.
            owner = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
            if isinstance(owner, Run):
                owner._release_sigterm()
            self._previous_handler = (
                signal.signal(signal.SIGTERM, self._on_sigterm) or signal.SIG_DFL
            )

    def _latest_on_all_hosts(self, backups: Backups) -> int:
        count = 2 * KEPT_WITH_OTHER_HOSTS  # Every host must send equally many.
        own = ([0] * count + backups.numbers())[-count:]
        everyone = gather(self._ks_loader.hosts, own)
        common = max(set(own).intersection(*everyone), default=0)
        if not common and any(len(set(numbers) - {0}) > 2 for numbers in everyone):
            raise ArgumentError(
                f"The hosts have no backup in common in {str(backups.folder)!r}. Keep it on a disk "
                f"that outlives the hosts, or empty it on all of them to start again."
            )
        return common

    def _resume(self, number: int, verbose: bool) -> int:
        facts = self._backups.facts(number)
        for name, value in self._loop.items():
            if facts[name] != value:
                raise ArgumentError(
                    f"Cannot resume, because `{name}` was {facts[name]} and is now {value}. "
                    "Undo that, or start a new run in another folder."
                )
        self._position = self._ks_loader.set_state(facts["data"])
        if not self._backups.fits(number, variables_of(self.model)):
            with contextlib.suppress(Exception):  # `restore` says what is still missing.
                self._fit.build(for_keras(self._ks_loader.peek(1)[0]))
        self._backups.restore(number, variables_of(self.model))
        self._done, self._before = facts["epoch_steps_done"], facts["pass_steps_before_epoch"]
        self._epoch_begun = facts["epoch_begun"]
        if verbose:
            print(f"Resuming after step {self._done} of epoch {facts['epoch'] + 1}.")
        return int(facts["epoch"])

    def on_train_begin(self, logs: Any = None) -> None:
        """The other callbacks have just reset themselves."""
        for callback in self._callbacks.values():
            callback_state(callback)  # Warns now of what cannot be saved.
        if self._restoring is not None:
            if anew := self._backups.restore_callbacks(self._restoring, self._callbacks):
                warn(
                    f"The backup holds no state for {some_of(anew)}, which start anew. A "
                    "`ModelCheckpoint` among them may replace its best model with a worse one: "
                    "copy that file first."
                )
            if any(map(_has_stopped, self._callbacks.values())):
                self._first_epoch = sys.maxsize
        self._fit.start_at(self._first_epoch, self._done, self._before, self._before_steps)
        self._is_ready = True

    def is_under_way(self) -> bool:
        return self._fit.runs()

    def _read_pass(self) -> Iterator[Any]:
        start, self._next_pass = self._next_pass, Position(self._next_pass.pass_number + 1, 0)
        return iterate(self._seq, for_model=True, start=start)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        first, self._first_epoch = self._first_epoch if self._is_ready else -1, None
        if first not in (None, epoch):
            raise FitLoop.refusal()
        self._epoch = epoch

    def _before_steps(self) -> None:
        restoring, self._restoring = self._restoring, None
        if restoring is None:
            self._done, self._before = 0, self._position.step
            self._save(self.keepers)
        elif self._epoch_begun:
            # Keras has reset the metrics since, and a schedule may have changed the rate again.
            self._backups.restore(restoring, variables_of(self.model))
            self._backups.restore_callbacks(restoring, self._callbacks)
        elif self._loop["steps_per_epoch"]:  # An unbroken run would have made no new iterator.
            self._backups.restore_generators(restoring)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._fit.check_step()
        self._done += self._stride
        self._total += self._stride
        number, step = self._position.pass_number, self._position.step + self._stride
        self._position = Position(number, step) if step < self._steps else Position(number + 1, 0)
        # An epoch's last step is saved when the next begins, with what validation and the
        # callbacks did in between. Keras cannot run an epoch that has no step left.
        last = step >= self._steps or self._done >= (self._loop["steps_per_epoch"] or self._steps)
        if not last:
            self._save([it for it in self.keepers if self._terminating or it.is_due(self._total)])

    def _save(self, keepers: list[Keeper], epoch_begun: bool = True) -> None:
        for keeper in keepers:
            if self._total != keeper.saved:
                facts = {
                    "epoch": self._epoch + (not epoch_begun),
                    "epoch_begun": epoch_begun,
                    "epoch_steps_done": self._done,
                    "pass_steps_before_epoch": self._before,
                    **self._loop,
                    "data": self._ks_loader.get_state(self._position),
                }
                keeper.backups.save(self._total, facts, variables_of(self.model), self._callbacks)
                keeper.saved = self._total
        if self._terminating and keepers == self.keepers:
            self._terminate()

    def on_train_end(self, logs: Any = None) -> None:
        self._fit.forget_start()
        following = Position(self._position.pass_number + bool(self._position.step), 0)
        if keeping := [it for it in self.keepers if self._terminating or not it.deletes]:
            if not self._loop["steps_per_epoch"]:
                self._position = following  # Training may have been stopped in mid-pass.
            self._done, self._before = 0, self._position.step
            self._save(keeping, epoch_begun=False)
        self._release_sigterm()
        self._ks_loader.passes.move_to(following)
        for keeper in self.keepers:
            if keeper.deletes:
                keeper.backups.delete(keep=[])

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        # In the middle of a step the variables match no position, so finish it first.
        self._terminating = True
        if not self._fit.runs(frame):
            self._terminate()

    def _terminate(self) -> None:
        self._terminating = False
        self._release_sigterm()
        signal.raise_signal(signal.SIGTERM)

    def _release_sigterm(self) -> None:
        handler, self._previous_handler = self._previous_handler, None
        if handler is not None:
            signal.signal(signal.SIGTERM, handler)


def _has_stopped(callback: Any) -> bool:
    """Other stops, such as a time limit's, leave the run to go on."""
    is_kind = isinstance(callback, keras.callbacks.EarlyStopping)
    return bool(is_kind and callback.stopped_epoch and callback.wait >= callback.patience)
