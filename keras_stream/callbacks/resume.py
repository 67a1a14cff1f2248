"""Exact resumption of `fit` in the middle of an epoch."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import keras

from keras_stream._util.checks import check_integer, some_of
from keras_stream.callbacks.backup import (
    Backups,
    check_state,
    stateful_callbacks,
    variables_of,
    warn_of_foreign_optimizers,
)
from keras_stream.callbacks.input_monitor import SequenceCallback
from keras_stream.errors import ArgumentError, StorageError, warn
from keras_stream.loader.passes import Position
from keras_stream.sequences.dataset import for_keras, iterate
from keras_stream.sequences.hosts import gather
from keras_stream.sequences.keras_hook import FitLoop
from keras_stream.sequences.stream import StreamSequence
from keras_stream.storage.listing import as_path

# Hosts can be stopped one save apart, and each may add another on SIGTERM.
_KEPT_WITH_OTHER_HOSTS = 3


class Resume(SequenceCallback):
    """Lets a stopped run go on at the next batch, and end with the weights of an unbroken one.

    It saves the model, optimizer, seed-generator and metric variables together with the position
    in the data, atomically: every `save_freq` steps, between epochs, and on SIGTERM. Run the same
    script again to go on. Changed data, batch size or model are refused.

    It also saves what `ModelCheckpoint`, `EarlyStopping` and `ReduceLROnPlateau` remember, and the
    state of each callback of yours that has `get_state()` and `set_state(state)`. It may stand
    anywhere in the list. The order is the sequence's alone: `fit(shuffle=...)` has no effect.

    Args:
        seq: The sequence that `fit` trains on.
        backup_dir: A local or mounted folder. Give each `fit` of a script its own.
        save_freq: A number of steps, or `"epoch"`.
        delete_checkpoint: Remove the backup when `fit` ends. If False, a rerun restores the final
            weights and trains only the epochs that are left.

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
    ) -> None:
        super().__init__(seq)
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
        self._previous_handler: Any = None
        self._started = False
        backups = self._find_backups()
        # Already here, so that the batches with which Keras probes come from after the stop.
        for number in backups.numbers()[-1:]:
            self._loader.set_state(backups.facts(number)["data"])

    def _find_backups(self, trial: str = "") -> Backups:
        hosts = self._loader.hosts
        kept = _KEPT_WITH_OTHER_HOSTS if hosts.total > 1 else 1
        return Backups(self._folder, f"{trial}host{hosts.own}-step", kept)

    def on_train_begin(self, logs: Any = None) -> None:
        """Goes to the end of the list, to be called again once all others have done their part."""
        self._started, everyone = False, FitLoop.callbacks()
        if self not in everyone:
            raise ArgumentError(
                "Resume must stand in the list that `fit` gets, not in a nested one."
            )
        if any(isinstance(other, Resume) and other is not self for other in everyone):
            raise ArgumentError("`fit` has two Resume callbacks. Keep one.")
        if everyone[-1] is not self:
            everyone[everyone.index(self)] = keras.callbacks.Callback()
            everyone.append(self)
            return
        self._callbacks = stateful_callbacks(everyone)
        for callback in self._callbacks.values():
            check_state(callback)
        # KerasTuner gives each trial the same folder, and a callback that names the trial.
        trials = [
            it.trial.trial_id for it in everyone if hasattr(getattr(it, "trial", 0), "trial_id")
        ]
        self._start(self._find_backups("".join(f"trial{trial}-" for trial in trials)))
        self._started = True

    def _start(self, backups: Backups) -> None:
        loop = self._fit = FitLoop(self.model)
        if loop.dataset is not self._seq:
            raise ArgumentError(
                "Resume needs the very sequence that `fit` trains on, not a view or wrapper."
            )
        warn_of_foreign_optimizers(self.model)
        self._backups = backups
        self._loop = {
            "steps_per_epoch": loop.steps_per_epoch,
            "steps_per_execution": loop.steps_per_execution,
        }
        self._stride, self._steps = loop.steps_per_execution, len(self._seq)
        self._position = Position(self._loader.passes.upcoming.pass_number, 0)
        self._restoring = self._latest_on_all_hosts()
        self._total = self._saved = self._restoring or 0
        self._terminating = False
        epoch, self._done, self._before = None, 0, 0
        if self._restoring is not None:
            epoch = self._resume(loop, self._restoring)
        self._next_pass, self._first_epoch = self._position, epoch
        loop.feed_from(self._read_pass)
        loop.start_at(epoch, self._done, self._before, self._before_steps)
        if threading.current_thread() is threading.main_thread():
            # A `fit` that raised has left its handler behind.
            owner = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
            if isinstance(owner, Resume):
                owner._release_sigterm()
            self._previous_handler = (
                signal.signal(signal.SIGTERM, self._on_sigterm) or signal.SIG_DFL
            )

    def _latest_on_all_hosts(self) -> int | None:
        count = 2 * _KEPT_WITH_OTHER_HOSTS  # Every host must send equally many.
        own = ([0] * count + self._backups.numbers())[-count:]
        everyone = gather(self._loader.hosts, own)
        common = max(set(own).intersection(*everyone), default=0)
        if not common and any(len(set(numbers) - {0}) > 2 for numbers in everyone):
            raise ArgumentError(
                f"The hosts have no backup in common in {str(self._folder)!r}. Keep it on a disk "
                f"that outlives the hosts, or empty it on all of them to start again."
            )
        return common or None

    def _resume(self, loop: FitLoop, number: int) -> int:
        facts = self._backups.facts(number)
        for name, value in self._loop.items():
            if facts[name] != value:
                raise ArgumentError(
                    f"Cannot resume, because `{name}` was {facts[name]} and is now {value}. "
                    "Undo that, or start a new run in another folder."
                )
        self._position = self._loader.set_state(facts["data"])
        if not self._backups.fits(number, variables_of(self.model)):
            with contextlib.suppress(Exception):  # `restore` says what is still missing.
                loop.build(for_keras(self._loader.peek(1)[0]))
        self._backups.restore(number, variables_of(self.model))
        if anew := self._backups.restore_callbacks(number, self._callbacks):
            warn(
                f"The backup holds no state for {some_of(anew)}, which start anew. A "
                "`ModelCheckpoint` among them may replace its best model with a worse one: copy "
                "that file first."
            )
        self._done, self._before = facts["epoch_steps_done"], facts["pass_steps_before_epoch"]
        self._epoch_begun = facts["epoch_begun"]
        if self.params.get("verbose"):
            print(f"Resuming after step {self._done} of epoch {facts['epoch'] + 1}.")
        return int(facts["epoch"])

    def _read_pass(self) -> Iterator[Any]:
        start, self._next_pass = self._next_pass, Position(self._next_pass.pass_number + 1, 0)
        return iterate(self._seq, for_model=True, start=start)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        first, self._first_epoch = self._first_epoch if self._started else -1, None
        if first not in (None, epoch):
            raise FitLoop.refusal()
        self._epoch = epoch

    def _before_steps(self) -> None:
        restoring, self._restoring = self._restoring, None
        if restoring is None:
            self._done, self._before = 0, self._position.step
            self._save()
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
        due = self._terminating or (self._every and self._total - self._saved >= self._every)
        if due and not last:
            self._save()

    def _save(self, epoch_begun: bool = True) -> None:
        if self._total != self._saved:
            facts = {
                "epoch": self._epoch + (not epoch_begun),
                "epoch_begun": epoch_begun,
                "epoch_steps_done": self._done,
                "pass_steps_before_epoch": self._before,
                **self._loop,
                "data": self._loader.get_state(self._position),
            }
            self._backups.save(self._total, facts, variables_of(self.model), self._callbacks)
            self._saved = self._total
        if self._terminating:
            self._terminate()

    def on_train_end(self, logs: Any = None) -> None:
        self._fit.forget_start()
        following = Position(self._position.pass_number + bool(self._position.step), 0)
        if self._terminating or not self._delete:
            if not self._loop["steps_per_epoch"]:
                self._position = following  # Training may have been stopped in mid-pass.
            self._done, self._before = 0, self._position.step
            self._save(epoch_begun=False)
        self._release_sigterm()
        self._loader.passes.move_to(following)
        if self._delete:
            self._backups.delete(keep=[])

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
