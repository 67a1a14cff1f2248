"""Exact resumption of `fit` in the middle of an epoch."""

import json
import os
from pathlib import Path
from typing import Any

import xxhash

from keras_stream._util.checks import check_integer
from keras_stream.callbacks.backup import Backups, unnested
from keras_stream.callbacks.input_monitor import SequenceCallback
from keras_stream.callbacks.run import KEPT_WITH_OTHER_HOSTS, Keeper, Run
from keras_stream.errors import ArgumentError, StorageError
from keras_stream.sequences.keras_hook import FitLoop
from keras_stream.sequences.stream import StreamSequence
from keras_stream.storage.listing import as_path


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
        backups = self._keeper().backups
        # Already here, so that the batches with which Keras probes come from after the stop.
        for number in backups.numbers()[-1:]:
            self._ks_loader.set_state(backups.facts(number)["data"])

    def _keeper(self, trial: str = "") -> Keeper:
        hosts = self._ks_loader.hosts
        kept = KEPT_WITH_OTHER_HOSTS if hosts.total > 1 else 1
        backups = Backups(self._folder, f"{trial}host{hosts.own}-step", kept)
        # A trial's next execution must not take a finished one for its own.
        return Keeper(self, backups, self._every, self._delete or bool(trial))

    def on_train_begin(self, logs: Any = None) -> None:
        """Restores the model here, and leaves all else to a `Run` behind the other callbacks."""
        everyone, loop = FitLoop.callbacks(), FitLoop(self.model)
        if loop.dataset is not self._seq:
            raise ArgumentError(
                "Resume needs the very sequence that `fit` trains on, not a view or wrapper."
            )
        for run in [it for it in everyone if isinstance(it, Run)]:
            if not run.is_under_way():
                everyone.remove(run)
            elif any(keeper.owner is self for keeper in run.keepers):
                return
            else:
                raise ArgumentError("With several Resume callbacks, give each to `fit` itself.")
        others = [it for it in unnested(everyone) if isinstance(it, Resume) and it is not self]
        trial = "".join(map(_trial_name, everyone))
        keepers = [resume._keeper(trial) for resume in (self, *others)]
        run = Run(self._seq, loop, keepers, everyone)
        run.set_model(self.model)
        run.start(verbose=bool((self.params or {}).get("verbose")))
        everyone.append(run)


def _trial_name(callback: Any) -> str:
    """KerasTuner gives all trials one folder, and each a callback. A new search reuses the ids."""
    trial: Any = getattr(callback, "trial", None)
    if not hasattr(trial, "trial_id"):
        return ""
    values = getattr(getattr(trial, "hyperparameters", None), "values", None)
    digest = xxhash.xxh3_64_hexdigest(json.dumps(values, sort_keys=True, default=str).encode())
    return f"trial{trial.trial_id}-{digest}-"
