"""Follows one `fit` for `Resume`: restores it from a backup, counts its steps, and saves it."""

import contextlib
import dataclasses
import math
import os
import signal
import sys
import threading
from collections import deque
from types import FrameType
from typing import Any

import keras

from keras_stream._util.checks import some_of
from keras_stream.bridge import trained
from keras_stream.bridge.hosts import gather
from keras_stream.bridge.keras_hook import FitLoop
from keras_stream.callbacks.backup import KEPT_WITH_OTHER_HOSTS, Backups
from keras_stream.callbacks.sequence_callback import SequenceCallback
from keras_stream.callbacks.training_state import (
    OPTIMIZERS,
    callback_state,
    optimizers_of,
    stateful_callbacks,
    variables_of,
)
from keras_stream.errors import ArgumentError, warn
from keras_stream.loader.parent.loader import Loader
from keras_stream.loader.parent.state import is_of_other_hardware
from keras_stream.order.legs import Position
from keras_stream.sequences.stream import StreamSequence


@dataclasses.dataclass(eq=False)
class Keeper:
    """Where and how often one `Resume` wants its backups."""

    owner: object
    backups: Backups
    every: int | None
    deletes: bool
    takes_changed_data: bool
    saved: int = 0

    def is_due(self, steps: int) -> bool:
        return self.every is not None and steps - self.saved >= self.every

    def move_to(self, number: int, loader: Loader) -> bool:
        """Take a backup's position. Returns False if the data has changed, so a new pass begins."""
        state, hosts = self.backups.facts(number)["data"], loader.hosts
        # Hosts that cannot talk to each other have each saved only their own seed.
        is_untold = hosts.engine is None and loader.options.seed is not None
        if is_untold and state["num_shards"] != hosts.total and not state.get("seeds"):
            state["seeds"] = self.backups.seeds_of_hosts(state["num_shards"])
        return loader.set_state(state, self.takes_changed_data)


class RunTracker(SequenceCallback):
    """Counts the steps of one `fit`, and saves its backups.

    It stands last among the callbacks, so that it saves only what all others have seen.
    """

    def __init__(
        self, seq: StreamSequence, loop: FitLoop, keepers: list[Keeper], callbacks: list[Any]
    ) -> None:
        super().__init__(seq)
        self.keepers = keepers
        self._fit = loop
        self._callbacks = stateful_callbacks(callbacks)
        self._loop = {
            "steps_per_epoch": loop.dataset.schedule.steps_per_epoch,
            "steps_per_execution": loop.steps_per_execution,
        }
        self._stride = loop.steps_per_execution
        self._feed = loop.dataset
        self._position: Position = self._feed.start()
        latest = {keeper: self._latest_on_all_hosts(keeper.backups) for keeper in keepers}
        newest = max(keepers, key=latest.__getitem__)
        self._newest, self._backups = newest, newest.backups
        self._total = latest[newest]
        self._restoring = self._total or None
        for keeper in keepers:
            keeper.saved = self._total
        self._done = 0
        self._names = trained.names_of(self._ks_loader)
        self._terminating = self._is_ready = False
        self._previous_handler: Any = None

    def start(self, verbose: bool) -> None:
        """Restore the model and the position from any backup, and begin to heed SIGTERM."""
        self._callbacks[OPTIMIZERS].check()
        self._first_epoch = self._resume(self._total, verbose) if self._total else None
        self._feed.next_start = self._position
        self._feed.positions = deque()
        self._feed.schedule.shuffle = False
        self._feed.steps_done = self._done
        if threading.current_thread() is threading.main_thread():
            # A `fit` that raised has left its handler behind.
            owner = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
            if isinstance(owner, RunTracker):
                owner._release_sigterm()
            self._previous_handler = (
                signal.signal(signal.SIGTERM, self._on_sigterm) or signal.SIG_DFL
            )

    def _latest_on_all_hosts(self, backups: Backups) -> int:
        numbers = backups.numbers()
        if self._ks_loader.hosts.engine is None:  # Only a shared folder tells of other hosts.
            in_all = set(numbers).intersection(*backups.numbers_of_hosts())
            return max(in_all or numbers, default=0)
        # Hosts that are stopped at their first saves may have no backup in common yet.
        is_under_way = len(numbers) > 2 or any(map(backups.is_of_other_hosts, numbers))
        count = 2 * KEPT_WITH_OTHER_HOSTS  # Every host must send equally many.
        own = ([0] * count + numbers)[-count:]
        everyone = gather(self._ks_loader.hosts, [is_under_way, *own])
        common = max(set(own).intersection(*(sent[1:] for sent in everyone)), default=0)
        if not common and any(sent[0] for sent in everyone):
            raise ArgumentError(
                f"The hosts have no backup in common in {str(backups.folder)!r}. Keep it on a disk "
                "that outlives the hosts and that all of them see, or copy its files to each. To "
                "start again, empty it on all of them."
            )
        return common

    def _resume(self, number: int, verbose: bool) -> int:
        facts = self._backups.facts(number)
        is_exact = self._newest.move_to(number, self._ks_loader)
        has_moved = is_of_other_hardware(self._ks_loader, facts["data"])
        self._check_same_loop(facts, has_moved)
        self._position = self._ks_loader.passes.upcoming
        if not is_exact:
            # Version 1 of a backup need not have the names.
            trained.check_same_numbers(facts.get("names", {}), self._names)
        self._create_variables(number)
        self._backups.restore(number, variables_of(self.model))
        # Later ones are of steps that will now be taken anew, perhaps with other batches.
        self._backups.delete(keep=range(number + 1))
        epoch, done = int(facts["epoch"]), facts["epoch_steps_done"]
        self._epoch_begun = facts["epoch_begun"]
        if done and not is_exact:
            done = None
        elif done and has_moved:
            done = self._done_on_this_hardware(facts)
        if done is None:
            epoch, self._epoch_begun = epoch + 1, False
        self._done = done or 0
        if verbose:
            how = ", on other hardware" if has_moved else ""
            how += "" if is_exact else ", with a new pass through the changed data"
            print(f"Resuming after step {self._done} of epoch {epoch + 1}{how}.")
        return epoch

    def _create_variables(self, number: int) -> None:
        """Create those that the first step would. `restore` says what is still missing."""
        model, batch = self.model, self._feed.probes[0].batch
        are_built = all(own.built or own is model.optimizer for own in optimizers_of(model))
        if not (are_built or self._backups.fits(number, variables_of(model))):
            # Only a `train_step` of the user's knows what they train. The backup undoes the step.
            with contextlib.suppress(Exception):
                model.train_on_batch(*batch)
        if not self._backups.fits(number, variables_of(model)):
            with contextlib.suppress(Exception):
                self._fit.build(batch)

    def _check_same_loop(self, facts: dict[str, Any], has_moved: bool) -> None:
        for name, value in self._loop.items():
            follows_hardware = name == "steps_per_epoch" and has_moved and facts[name] and value
            if facts[name] != value and not follows_hardware:
                raise ArgumentError(
                    f"Cannot resume, because `{name}` was {facts[name]} and is now {value}. "
                    "Undo that, or start a new run in another folder."
                )

    def _done_on_this_hardware(self, facts: dict[str, Any]) -> int | None:
        """How many steps of the epoch to pass over. `None` if too few samples are left for one."""
        stride, in_pass = self._stride, len(self._ks_loader)
        in_epoch = self._loop["steps_per_epoch"]
        was_begun = self._position.is_begun or self._position.pass_number > facts["data"]["pass"]
        if in_epoch and not (in_epoch == in_pass and was_begun):
            done: int = facts["epoch_steps_done"] * in_epoch // facts["steps_per_epoch"]
            return done - done % stride
        if not self._position.is_begun:
            return None
        left = in_pass - self._position.step
        return (math.ceil(in_pass / stride) - math.ceil(left / stride)) * stride

    def on_train_begin(self, logs: Any = None) -> None:
        """Restore the other callbacks, which have just reset themselves, and choose the start."""
        for callback in self._callbacks.values():
            callback_state(callback)  # Refuses now what cannot be saved.
        if self._restoring is not None:
            if anew := self._backups.restore_callbacks(self._restoring, self._callbacks):
                for name in anew:
                    _check_keeps_best_model(self._callbacks[name])
                warn(f"The backup holds no state for {some_of(anew)}, which start anew.")
            if any(map(_has_stopped, self._callbacks.values())):
                self._first_epoch = sys.maxsize
            gather(self._ks_loader.hosts, [0])  # No host deletes a backup that another still reads.
        self._fit.start_at(self._first_epoch, self._done, self._before_steps)
        self._is_ready = True

    def is_under_way(self) -> bool:
        return self._fit.runs()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        first = self._first_epoch
        self._first_epoch = None
        if not self._is_ready or first not in (None, epoch):
            raise FitLoop.refusal()
        self._epoch = epoch

    def _before_steps(self) -> None:
        restoring = self._restoring
        self._restoring = None
        if restoring is None:
            self._done = 0
            self._save(self.keepers)
        elif self._epoch_begun:
            # Keras has reset the metrics since, and a schedule may have changed the rate again.
            self._backups.restore(restoring, variables_of(self.model))
            self._backups.restore_callbacks(restoring, self._callbacks)

    def count_step(self) -> None:
        self._fit.check_step()
        steps_per_epoch = self._loop["steps_per_epoch"]
        steps = min(self._stride, steps_per_epoch - self._done) if steps_per_epoch else self._stride
        self._done += self._stride
        self._total += self._stride
        for _ in range(steps):
            self._position = self._feed.positions.popleft()
            if not (steps_per_epoch or self._position.step):
                break
        # An epoch's last step is saved when the next begins, with what validation and the
        # callbacks did in between. Keras cannot run an epoch that has no step left.
        last = self._done >= steps_per_epoch if steps_per_epoch else not self._position.step
        if not last:
            self._save(
                [
                    keeper
                    for keeper in self.keepers
                    if self._terminating or keeper.is_due(self._total)
                ]
            )

    def _save(self, keepers: list[Keeper], epoch_begun: bool = True) -> None:
        for keeper in keepers:
            if self._total != keeper.saved:
                self._fit.wait_for_callbacks()
                facts = {
                    "epoch": self._epoch if epoch_begun else self._epoch + 1,
                    "epoch_begun": epoch_begun,
                    "epoch_steps_done": self._done,
                    **self._loop,
                    "data": self._ks_loader.get_state(self._position),
                    "names": self._names,
                }
                keeper.backups.save(self._total, facts, variables_of(self.model), self._callbacks)
                keeper.saved = self._total
        if self._terminating and keepers == self.keepers:
            self._terminate()

    def on_train_end(self, logs: Any = None) -> None:
        self._fit.forget_start()
        following = self._position.next_pass() if self._position.is_begun else self._position
        if keeping := [
            keeper for keeper in self.keepers if self._terminating or not keeper.deletes
        ]:
            if not self._loop["steps_per_epoch"]:
                self._position = following  # Training may have been stopped in mid-pass.
            self._done = 0
            self._save(keeping, epoch_begun=False)
        self._release_sigterm()
        self._ks_loader.passes.move_to(following)
        for keeper in self.keepers:
            if keeper.deletes:
                keeper.backups.delete()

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
        handler = self._previous_handler
        self._previous_handler = None
        if handler is not None:
            signal.signal(signal.SIGTERM, handler)


def _has_stopped(callback: Any) -> bool:
    """True if `EarlyStopping` has ended the run. After any other stop, a run goes on."""
    is_kind = isinstance(callback, keras.callbacks.EarlyStopping)
    return bool(is_kind and callback.stopped_epoch and callback.wait >= callback.patience)


def _check_keeps_best_model(callback: Any) -> None:
    """Refuse a checkpoint that has forgotten its best value, and would save a worse model."""
    if not (isinstance(callback, keras.callbacks.ModelCheckpoint) and callback.save_best_only):
        return
    has_no_best = callback.best is None or math.isinf(callback.best)
    if has_no_best and os.path.exists(callback.filepath):
        raise ArgumentError(
            f"The backup does not say how good the model in {str(callback.filepath)!r} is, so "
            "`ModelCheckpoint` would replace it with a worse one. Give it that model's score as "
            "`initial_value_threshold`, or another `filepath`."
        )
