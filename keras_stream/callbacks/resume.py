"""Exact resumption of `fit` in the middle of an epoch."""

import contextlib
import dataclasses
import json
import math
import os
import signal
import sys
import threading
from collections import deque
from pathlib import Path
from types import FrameType
from typing import Any, Literal

import keras
import xxhash

from keras_stream._util.checks import check_choice, check_integer, some_of
from keras_stream.bridge import trained
from keras_stream.bridge.feed import Feed
from keras_stream.bridge.hosts import gather
from keras_stream.bridge.keras_hook import FitLoop
from keras_stream.callbacks.backup import (
    OPTIMIZERS,
    Backups,
    callback_state,
    stateful_callbacks,
    unnested,
    variables_of,
)
from keras_stream.callbacks.input_monitor import SequenceCallback
from keras_stream.errors import ArgumentError, StorageError, warn
from keras_stream.loader.parent.loader import Loader
from keras_stream.loader.parent.passes import Position
from keras_stream.loader.parent.state import ChangedDataError
from keras_stream.sequences.stream import StreamSequence
from keras_stream.storage.listing import as_path

# Hosts can be stopped one save apart, and each may add another on SIGTERM.
KEPT_WITH_OTHER_HOSTS = 3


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


class Resume(SequenceCallback):
    """Lets a stopped run go on at the next batch, and end with the weights of an unbroken one.

    It saves the model, optimizer, seed-generator and metric variables together with the position
    in the data, atomically: every `save_freq` steps, between epochs, and on SIGTERM. Run the same
    script again to go on. Another batch size or model is refused, and by default changed data.

    It also saves what `ModelCheckpoint`, `EarlyStopping` and `ReduceLROnPlateau` remember, and the
    state of each callback of yours that has `get_state()` and `set_state(state)`. It may stand
    anywhere in the list. The order is the sequence's alone: `fit(shuffle=...)` has no effect.

    Args:
        seq: The sequence that `fit` trains on.
        backup_dir: A local or mounted folder. Give each `fit` of a script its own.
        save_freq: A number of steps, or `"epoch"`.
        delete_checkpoint: Remove the backup when `fit` ends. If False, a rerun restores the final
            weights and trains only the epochs that are left.
        on_changed_data: `"next_epoch"` goes on with other samples, labels or another split. It
            restores everything but the position, and begins the next epoch with a new pass.

    Example:

    ```python
    model.fit(seq, epochs=2, callbacks=[ks.callbacks.Resume(seq, "backup", save_freq=500)])
    ```
    """

    def __init__(
        self,
        seq: StreamSequence,
        backup_dir: str | os.PathLike[str],
        save_freq: int | str = "epoch",
        delete_checkpoint: bool = True,
        on_changed_data: Literal["raise", "next_epoch"] = "raise",
    ) -> None:
        super().__init__(seq)
        check_choice("on_changed_data", on_changed_data, ("raise", "next_epoch"))
        self._takes_changed_data = on_changed_data == "next_epoch"
        self._every = (
            None if save_freq == "epoch" else check_integer("save_freq", save_freq, 1, '"epoch"')
        )
        self._delete = delete_checkpoint
        folder = as_path("backup_dir", backup_dir)
        if "://" in folder:
            raise ArgumentError("`backup_dir` must be a local or mounted folder, not a URL.")
        self._folder = Path(folder).absolute()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(f"{folder!r} cannot be made a folder: {error.strerror}.") from None
        backups = self._keeper().backups
        # Already here, so that the batches with which Keras probes come from after the stop.
        if numbers := backups.numbers():
            _move_to(self._ks_loader, backups.facts(numbers[-1])["data"], self._takes_changed_data)

    def _keeper(self, trial: str = "") -> Keeper:
        hosts = self._ks_loader.hosts
        kept = KEPT_WITH_OTHER_HOSTS if hosts.total > 1 else 1
        backups = Backups(self._folder, f"{trial}host{hosts.own}-step", kept)
        # A trial's next execution must not take a finished one for its own.
        deletes = self._delete or bool(trial)
        return Keeper(self, backups, self._every, deletes, self._takes_changed_data)

    def on_train_begin(self, logs: Any = None) -> None:
        """Restore the model here, and leave all else to a `RunTracker` behind the others."""
        everyone = FitLoop.callbacks()
        loop = FitLoop(self.model)
        if not (isinstance(loop.dataset, Feed) and loop.dataset.dataset is self._seq):
            raise ArgumentError(
                "Resume needs the very sequence that `fit` trains on, not a view or wrapper."
            )
        for run in [callback for callback in everyone if isinstance(callback, RunTracker)]:
            if not run.is_under_way():
                everyone.remove(run)
            elif any(keeper.owner is self for keeper in run.keepers):
                return
            else:
                raise ArgumentError("With several Resume callbacks, give each to `fit` itself.")
        others = [
            callback
            for callback in unnested(everyone)
            if isinstance(callback, Resume) and callback is not self
        ]
        trial = "".join(map(_trial_name, everyone))
        keepers = [resume._keeper(trial) for resume in (self, *others)]
        run = RunTracker(self._seq, loop, keepers, everyone)
        run.set_model(self.model)
        run.start(verbose=bool((self.params or {}).get("verbose")))
        everyone.append(run)
        loop.after_each_step(run.count_step)


def _move_to(loader: Loader, state: dict[str, Any], takes_changed_data: bool) -> bool:
    """Set the position. Returns False if the data has changed, and a new pass begins instead."""
    try:
        loader.set_state(state)
    except ChangedDataError:
        if not takes_changed_data:
            raise
        following = state["pass"] + 1 if state["step"] else state["pass"]
        loader.set_state(
            {**loader.get_state(), "seed": state["seed"], "pass": following, "step": 0}
        )
        return False
    return True


def _trial_name(callback: Any) -> str:
    """The prefix for the backups of a KerasTuner trial, if this is the callback of one.

    All trials share one folder, and a new search reuses their ids, so the values count too.
    """
    trial: Any = getattr(callback, "trial", None)
    if not hasattr(trial, "trial_id"):
        return ""
    values = getattr(getattr(trial, "hyperparameters", None), "values", None)
    digest = xxhash.xxh3_64_hexdigest(json.dumps(values, sort_keys=True, default=str).encode())
    return f"trial{trial.trial_id}-{digest}-"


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
        self._backups = newest.backups
        self._total = latest[newest]
        self._restoring = self._total or None
        self._takes_changed_data = newest.takes_changed_data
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
        is_exact = _move_to(self._ks_loader, facts["data"], self._takes_changed_data)
        self._position = self._ks_loader.passes.upcoming
        if not is_exact:
            # Version 1 of a backup need not have the names.
            trained.check_same_numbers(facts.get("names", {}), self._names)
        if not self._backups.fits(number, variables_of(self.model)):
            with contextlib.suppress(Exception):  # `restore` says what is still missing.
                self._fit.build(self._feed.probes[0].batch)
        self._backups.restore(number, variables_of(self.model))
        epoch = int(facts["epoch"])
        self._done = facts["epoch_steps_done"]
        self._epoch_begun = facts["epoch_begun"]
        if self._done and not is_exact:
            epoch += 1
            self._done = 0
            self._epoch_begun = False
        if verbose:
            changed = "" if is_exact else ", with a new pass through the changed data"
            print(f"Resuming after step {self._done} of epoch {epoch + 1}{changed}.")
        return epoch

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
        pass_number, step = self._position
        following = Position(pass_number + 1 if step else pass_number, 0)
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
