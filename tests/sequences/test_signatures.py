"""Every sequence shows all of its options, and an opener without Keras takes the same."""

import contextlib
import dataclasses
import inspect
import re

import numpy as np
import pytest

import keras_stream as ks
from keras_stream.loader.parent.options import Options
from keras_stream.sequences.option_groups import AUDIO, IMAGE
from keras_stream.sources.arguments import argument_types
from keras_stream.sources.kinds import KINDS
from tests.support.helpers import Numbered
from tests.support.manual import make_workspace

COMMON = {"batch_size", "shuffle", "seed", "workers", "cache", "transform", "augment", "on_error"}
EVERY = {field.name for field in dataclasses.fields(Options)}
# For each class, the arguments of a call that works.
CALLS = {
    "ArrayFilesSequence": {"files": "scans"},
    "ArraySequence": {"x": np.arange(6.0, dtype="float32")},
    "AudioFolderSequence": {"directory": "sounds"},
    "AudioListSequence": {"paths": ["sounds/low/0.wav"], "labels": ["low"]},
    "DetectionSequence": {"annotations": "boxes.json", "images": "photos"},
    "ImageFolderSequence": {"directory": "photos"},
    "ImageListSequence": {"paths": ["photos/cat/0.jpg"], "labels": ["cat"]},
    "SegmentationSequence": {"images": "pairs/images", "masks": "pairs/masks"},
    "StreamSequence": {"source": Numbered(4)},
    "TFRecordSequence": {"files": "shards", "x": "image", "y": "label"},
    "TableSequence": {"table": "labels.csv", "x": "age", "y": "animal"},
    "TextFolderSequence": {"directory": "reviews"},
    "TokenSequence": {"files": "ids.npy", "sequence_length": 2},
    "VideoFolderSequence": {"directory": "clips", "frames": 2},
    "VideoListSequence": {"paths": ["clips/up/0.mp4"], "frames": 2},
    "VolumeSequence": {"images": "task/imagesTr", "masks": "task/labelsTr"},
    "WebDatasetSequence": {"files": "tars", "x": "jpg", "y": "cls"},
    "WindowSequence": {"data": np.arange(9, dtype="int32"), "targets": None, "sequence_length": 2},
}
LISTS = [ks.ImageListSequence, ks.AudioListSequence, ks.VideoListSequence]
CLASSES = [getattr(ks, name) for name in CALLS]
JOINS = [ks.ZipSequence, ks.concat, ks.mix]
# Rows refuse the options for what their columns do not hold.
UNFIT = {
    "TFRecordSequence": {*IMAGE.meanings, *AUDIO.meanings},
    "TableSequence": {*IMAGE.meanings, *AUDIO.meanings},
    "WebDatasetSequence": AUDIO.meanings,
}
HERE = {"seed": 0, "workers": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with contextlib.chdir(made := tmp_path_factory.mktemp("signatures")):
        make_workspace(made)
        np.save("ids.npy", np.arange(9))
    return made


@pytest.fixture(autouse=True)
def among_the_data(folder, monkeypatch):
    monkeypatch.chdir(folder)


def shown(public):
    parameters = inspect.signature(public).parameters
    stars = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return {name: one for name, one in parameters.items() if one.kind not in stars}


def defaults(public):
    return {name: one.default for name, one in shown(public).items() if one.default != one.empty}


def test_no_sequence_is_left_out_of_these_tests():
    names = {name for name in ks.__all__ if name.endswith("Sequence")}
    assert names == {*CALLS, "ZipSequence"} == {*KINDS, "StreamSequence", "ZipSequence"}


def test_signatures_and_docstrings_have_every_option():
    for public in [*CLASSES, *JOINS, *(kind.from_table for kind in LISTS)]:
        assert defaults(public).keys() >= EVERY, public
        assert all(one.annotation is not one.empty for one in shown(public).values()), public
    for public in [*CLASSES, *JOINS]:
        rows = re.findall(r"^    (\w[\w, ]*): ", inspect.getdoc(public), re.MULTILINE)
        assert {name for row in rows for name in row.split(", ")} == shown(public).keys(), public
    for view in (ks.StreamSequence.with_options, ks.ZipSequence.with_options):
        assert defaults(view).keys() >= {*EVERY, "image_size", "mono", "fps"} - {"pad_value"}


def test_the_source_of_each_constructor_names_the_common_options():
    """Editors read the source, and not all of them understand `Unpack`."""
    for kind in CLASSES:
        assert set(kind.__init__.__code__.co_varnames) >= COMMON, kind


def test_from_table_shows_the_options_of_its_own_class():
    found = [shown(kind.from_table).keys() & {"max_pixels", "mono", "fps"} for kind in LISTS]
    assert found == [{"max_pixels"}, {"mono"}, {"max_pixels", "fps"}]


@pytest.mark.parametrize("name", KINDS)
def test_the_opener_takes_what_the_constructor_takes_and_prints_nothing(name, capsys):
    kind, opener = getattr(ks, name), KINDS[name].open
    assert argument_types(opener).keys() == shown(kind).keys()
    for option in defaults(opener).keys() & shown(kind).keys():
        assert defaults(opener)[option] == defaults(kind)[option], option
    opened = opener(**CALLS[name], **HERE)
    assert capsys.readouterr().out == ""
    seq = kind(**CALLS[name], **HERE)
    assert opened.options == seq._ks_loader.options
    with contextlib.closing(opened.loader()) as loader:
        np.testing.assert_equal(next(iter(loader)).values[: len(seq[0])], seq[0])


@pytest.mark.parametrize("name", CALLS)
def test_passing_the_defaults_that_are_shown_changes_nothing(name):
    kind, given = getattr(ks, name), {**CALLS[name], **HERE}
    usual = {
        option: value
        for option, value in defaults(kind).items()
        if option not in UNFIT.get(name, ())
    }
    np.testing.assert_equal(kind(**usual | given)[0], kind(**given)[0])


def test_options_that_are_not_given_stay_those_of_the_other_sequence():
    seq = ks.StreamSequence(Numbered(9), batch_size=3, **HERE)
    assert len(seq.with_options(**defaults(seq.with_options))) == 3
    assert len(ks.concat(seq, seq, **defaults(ks.concat))) == 6
    assert len(ks.concat(seq, seq, batch_size=32)) == 1


@pytest.mark.parametrize("name", CALLS)
def test_a_misspelt_option_gets_the_nearest_name_before_any_data_is_read(name):
    kind = getattr(ks, name)
    absent = {option: "absent" for option in shown(kind) if option not in defaults(kind)}
    for option in defaults(kind):
        if len(option) > 1:
            hint = rf"{name}(\.splits)? has no argument `{option}_`. Did you mean '{option}'"
            with pytest.raises(TypeError, match=hint):
                kind(**absent, **{f"{option}_": 1})
            with pytest.raises(TypeError, match=hint):
                kind.splits("absent", **{f"{option}_": 1})


@pytest.mark.parametrize(
    ("misspelt", "meant"),
    [("label_mod", "label_mode"), ("class_name", "class_names"), ("delimeter", "delimiter")],
)
def test_from_table_names_the_nearest_option_before_it_reads_the_table(misspelt, meant):
    for kind in LISTS:
        with pytest.raises(TypeError, match=f"from_table has no .* Did you mean '{meant}'"):
            kind.from_table("absent.csv", "file", **{misspelt: 1})


def test_from_table_refuses_the_lists_that_its_table_stands_for():
    with pytest.raises(TypeError, match=r"from_table has no argument `labels`.*label_columns"):
        ks.ImageListSequence.from_table("absent.csv", "file", labels="animal")


def test_joins_and_views_name_the_nearest_option():
    seq = ks.StreamSequence(Numbered(4), **HERE)
    calls = [
        (ks.concat, seq),
        (ks.mix, [seq], [1]),
        (ks.ZipSequence, seq, seq),
        (seq.with_options,),
    ]
    for function, *arguments in calls:
        with pytest.raises(TypeError, match="Did you mean 'shuffle'"):
            function(*arguments, shufle=False)


def test_a_subclass_keeps_its_own_arguments_in_from_table():
    class Small(ks.ImageListSequence):
        def __init__(self, paths, labels, side, **options):
            super().__init__(paths, labels, image_size=side, batch_size=1, **options)

    seq = Small.from_table("labels.csv", "file", "animal", "photos", side=5, workers=0)
    assert (type(seq), seq[0][0].shape) == (Small, (1, 5, 5, 3))
