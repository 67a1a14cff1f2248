"""Holds the package to what its release gave. A failure means that users' work would break."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial

import pytest

import keras_stream as ks
from keras_stream.loader.parent.state import ChangedDataError
from tests.release import backups, stored
from tests.release.inputs import NAMES, PHOTOS, SOUNDS, Labelled, write_inputs
from tests.release.kinds import CORRECTED
from tests.release.programs import PROGRAMS, rest_of_run, summaries
from tests.release.record import RESUMABLE, recorded
from tests.release.surface import is_compatible, parameters, surface
from tests.support.helpers import LIGHT, ROOT

RESULTS, STATES, SURFACE = map(recorded, ("results", "states", "surface"))

# Some records hold 64-bit values on purpose, and no model gets them.
pytestmark = pytest.mark.filterwarnings("ignore:.*Keras narrows 64-bit data")


@pytest.fixture(scope="module")
def inputs_folder(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("release")):
        write_inputs()
    return folder


@pytest.fixture(autouse=True)
def among_the_inputs(inputs_folder, monkeypatch):
    monkeypatch.chdir(inputs_folder)


def roughly(value, tolerance):
    if isinstance(value, dict):
        return {name: roughly(part, tolerance) for name, part in value.items()}
    if isinstance(value, list):
        return [roughly(part, tolerance) for part in value]
    return pytest.approx(value, abs=tolerance) if tolerance and type(value) is float else value


def case(name, program):
    marks = [pytest.mark.backends] * program.backends
    if program.tensorflow_only and stored.BACKEND != "tensorflow":
        marks.append(pytest.mark.skip("it needs string tensors"))
    return pytest.param(name, marks=marks)


def test_no_recording_has_lost_its_program():
    assert RESULTS.keys() == PROGRAMS.keys()
    assert STATES.keys() == RESUMABLE.keys()


@pytest.mark.parametrize("name", [case(*item) for item in PROGRAMS.items()])
def test_a_program_gives_what_it_gave(name):
    program = PROGRAMS[name]
    assert program.result() == roughly(RESULTS[name], program.tolerance)


@pytest.mark.filterwarnings("ignore::keras_stream.KerasStreamWarning")
@pytest.mark.parametrize("name", sorted(CORRECTED))
def test_a_saved_state_is_refused_where_other_batches_would_follow(name):
    saved = STATES[name]["state"]
    with RESUMABLE[name]() as seq:
        with pytest.raises(ChangedDataError, match='on_changed_data="next_epoch"'):
            seq.set_state(saved)
        seq.set_state({**seq.get_state(), "pass": saved["pass"], "step": saved["step"]})
        assert rest_of_run(seq, iter(seq)) != STATES[name]["rest"]


def test_states_do_not_depend_on_the_names_of_our_classes_and_modules(tmp_path):
    """Renames and moves things in a copy of the package, which must open both versions."""
    names = ["folder int", "list tags", "list sequences", "list transcripts, mask", "coco"]
    names += ["table outputs", "rows of jsonl, options", "concat of files", "mix", "zip"]
    states = {name: [STATES[name]["state"], RESUMABLE[name]().get_state()] for name in names}
    words = ("Labels", "Tags", "Sequences", "Outputs", "Transcripts", "Tokens", "Tokenizer")
    words += ("ColumnRequest", "ColumnType", "Part", "Role", "Mixing")
    package = shutil.copytree(ROOT / "keras_stream", tmp_path / "keras_stream")
    moves = {"columns/labels/held": "columns/targets", "columns/tables/cells": "columns/forms"}
    for old, new in moves.items():
        (package / f"{old}.py").rename(package / f"{new}.py")
    for path in package.rglob("*.py"):
        code = path.read_text()
        if path.name != "state_v1.py":
            code = re.sub(rf"(?<!\.)\b({'|'.join(words)})\b", r"New\1", code)
        for old, new in moves.items():
            code = code.replace(*(f"stream/{path} ".replace("/", ".") for path in (old, new)))
        path.write_text(code)
    script = f"""if True:
        from keras_stream.columns.targets import NewLabels
        from tests.release.record import RESUMABLE
        for name, both in {states!r}.items():
            for state in both:
                RESUMABLE[name]().set_state(state)
    """
    paths = os.pathsep.join([str(tmp_path), str(ROOT)])
    environment = {**os.environ, **LIGHT, "PYTHONPATH": paths}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


@pytest.mark.filterwarnings("ignore::keras_stream.KerasStreamWarning")
@pytest.mark.parametrize("name", [name for name in RESUMABLE if name not in CORRECTED])
def test_a_saved_state_leads_to_the_same_batches(name):
    with RESUMABLE[name]() as seq:
        with pytest.raises(ChangedDataError):
            seq.set_state({**STATES[name]["state"], "data": "0" * 24})
        seq.set_state(STATES[name]["state"])
        seq.set_state(json.loads(json.dumps(seq.get_state())))
        assert rest_of_run(seq, iter(seq)) == STATES[name]["rest"]


@pytest.mark.backends
@pytest.mark.parametrize("name", backups.RUNS)
def test_a_backup_goes_on_at_its_batch_with_its_weights_and_callbacks(name, tmp_path):
    folder = shutil.copytree(backups.path_of(name), tmp_path / "backup")
    (first,) = backups.run(name, folder, stop_at=1, start=9)
    assert first == roughly(recorded("backups")[f"{name} on {stored.BACKEND}"], 1e-6)


def test_signatures_options_and_flags_have_only_grown():
    now = surface()
    assert sorted(SURFACE.keys() - now.keys()) == []
    # A corrected result: by default, the samples in linked folders were left out.
    promised = {
        key: [[*one[:2], "True"] if one[0] == "follow_links" else one for one in entry]
        for key, entry in SURFACE.items()
    }
    assert {k: (v, now[k]) for k, v in promised.items() if not is_compatible(v, now[k])} == {}


@pytest.mark.parametrize(
    ("title", "make"),
    [
        ("Options of every sequence", lambda **o: ks.StreamSequence(Labelled(40), **o)),
        ("Image options", lambda **o: ks.ImageFolderSequence("photos", image_size=(3, 5), **o)),
        ("Image options", lambda **o: ks.ImageListSequence(PHOTOS, image_size=(3, 5), **o)),
        ("Image options", lambda **o: ks.SegmentationSequence("images", "masks", (3, 5), **o)),
        ("Image options", lambda **o: ks.TFRecordSequence(stored.SHARDS, "image", **o)),
        ("List options", lambda **o: ks.ImageListSequence(PHOTOS, NAMES, image_size=8, **o)),
        ("List options", lambda **o: ks.AudioListSequence(SOUNDS, NAMES, **o)),
        ("Audio options", lambda **o: ks.AudioFolderSequence("sounds", **o)),
        ("Audio options", lambda **o: ks.AudioListSequence(SOUNDS, **o)),
    ],
)
def test_passing_the_released_defaults_changes_nothing(title, make):
    defaults = {}
    for key, entry in SURFACE.items():
        if key.startswith(f"{title}: "):
            ((name, _, default),) = entry
            with contextlib.suppress(SyntaxError):  # Two defaults are given in words.
                defaults[name] = eval(default)
    assert len(defaults) >= 5
    make = partial(make, seed=0, workers=0)
    assert summaries(make(**{**defaults, **make.keywords})) == summaries(make())


@pytest.mark.parametrize(
    ("new", "allowed"),
    [
        (lambda a, b=1, *, c=2, d=3: 0, True),
        (lambda a, b=1, e=0, *, f=0, c=2, d=3, **more: 0, True),
        (lambda a, *, c=2, d=3: 0, False),
        (lambda a, e=1, *, c=2, d=3: 0, False),
        (lambda a, b=2, *, c=2, d=3: 0, False),
        (lambda a, e=0, b=1, *, c=2, d=3: 0, False),
        (lambda a, b=1, *, d=3, c=2: 0, False),
        (lambda a, *, b=1, c=2, d=3: 0, False),
        (lambda a, b=1, *, c=2, d=3, e: 0, False),
    ],
)
def test_only_optional_additions_count_as_compatible(new, allowed):
    assert is_compatible(parameters(lambda a, b=1, *, c=2, d=3: 0), parameters(new)) is allowed
