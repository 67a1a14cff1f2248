"""Records what a release gives: `python -m tests.release.record`, once for each backend.

Run it against a release, never against work in progress. It only adds what is missing, and
changes no file or entry that is there. Record the `.keras` files with the oldest supported Keras,
since an old Keras cannot load what a new one saved.
"""

import contextlib
import json
import os
import tempfile
from functools import partial
from pathlib import Path

from tests.release import backups, kinds, stored
from tests.release.inputs import write_inputs
from tests.release.programs import PROGRAMS, as_json, rest_of_run
from tests.release.surface import surface

HERE = Path(__file__).resolve().parent
RESUMABLE = {**stored.RESUMABLE, **kinds.RESUMABLE}


def recorded(name):
    path = HERE / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def add_missing(name, makers):
    entries = recorded(name)
    missing = [key for key in makers if key not in entries]
    entries.update({key: makers[key]() for key in missing})
    compact = partial(json.dumps, separators=(",", ":"))
    lines = ",\n".join(f"{compact(key)}: {compact(value)}" for key, value in entries.items())
    (HERE / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")
    print(f"{name}.json: {len(missing)} added")


def mid_pass(make):
    """The state after the first batch of the second pass, and how the unbroken run goes on."""
    with make() as seq:
        list(seq)
        batches = iter(seq)
        next(batches)
        state = seq.get_state()
        assert (state["pass"], state["step"]) == (1, 1), state
        return {"state": state, "rest": rest_of_run(seq, batches)}


def unbroken_run():
    """What a run from the backup must end with, after the steps that were left."""
    result = stored.train()
    return as_json({**result, "steps": result["steps"] - stored.STEPS_BEFORE_BACKUP})


def main():
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["KERAS_STREAM_CACHE"] = str(Path(scratch, "cache"))
        write_inputs()
        for path, write in {**stored.WRITERS, **kinds.WRITERS}.items():
            if not path.exists():
                write(path)
        programs = {
            name: program.result
            for name, program in PROGRAMS.items()
            if stored.BACKEND == "tensorflow" or not program.tensorflow_only
        }
        add_missing("results", {**programs, "stored backup": unbroken_run})
        add_missing("states", {k: partial(mid_pass, v) for k, v in RESUMABLE.items()})
        add_missing("backups", backups.MAKERS)
        add_missing("surface", {k: partial(list, v) for k, v in surface().items()})


if __name__ == "__main__":
    main()
