"""Exact resumption of `fit` in the middle of an epoch."""

import json
import os
from pathlib import Path
from typing import Any, Literal

import xxhash

from keras_stream._util.checks import check_choice, check_integer
from keras_stream.bridge.feed import Feed
from keras_stream.bridge.keras_hook import FitLoop
from keras_stream.callbacks.backup import Backups
from keras_stream.callbacks.run_tracker import Keeper, RunTracker
from keras_stream.callbacks.sequence_callback import SequenceCallback
from keras_stream.callbacks.training_state import (
    unnested,
)
from keras_stream.errors import ArgumentError, StorageError
from keras_stream.order.legs import Position
from keras_stream.sequences.stream import StreamSequence
from keras_stream.storage.listing import as_path


class Resume(SequenceCallback):
    """Lets a stopped run go on at the next batch, and end with the weights of an unbroken one.

    It saves the model, optimizer, seed-generator and metric variables together with the position
    in the data, atomically: every `save_freq` steps, between epochs, and on SIGTERM. Run the same
    script again to go on. Another model is refused, and by default changed data.

    The run may come back with another batch size or number of hosts. The samples that its pass had
    left are then shared out anew, so that each still comes once.

    It also saves what `ModelCheckpoint`, `EarlyStopping` and `ReduceLROnPlateau` remember, and the
    state of each callback of yours that has `get_state()` and `set_state(state)`. It may stand
    anywhere in the list. The order is the sequence's alone: `fit(shuffle=...)` has no effect.

    Args:
        seq: The sequence that `fit` trains on.
        backup_dir: A local or mounted folder. Give each `fit` of a script its own. To go on with
            another number of hosts, all must see it.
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
        keeper = self._keeper()
        # Already here, so that the batches with which Keras probes come from after the stop.
        self._without_backup: Position | None = None
        if numbers := keeper.backups.numbers():
            self._without_backup = self._ks_loader.passes.upcoming
            keeper.move_to(numbers[-1], self._ks_loader)

    def _keeper(self, trial: str = "") -> Keeper:
        backups = Backups(self._folder, trial, self._ks_loader.hosts)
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
        if self._without_backup is not None:  # The other hosts may turn out to lack that backup.
            self._ks_loader.passes.move_to(self._without_backup)
            self._without_backup = None
        run = RunTracker(self._seq, loop, keepers, everyone)
        run.set_model(self.model)
        run.start(verbose=bool((self.params or {}).get("verbose")))
        everyone.append(run)
        loop.after_each_step(run.count_step)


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
