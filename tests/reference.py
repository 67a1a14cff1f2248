"""Writes `docs/api.md` from the docstrings: `python -m tests.reference`."""

import dataclasses
import functools
import inspect
import re
import textwrap

import keras

import keras_stream as ks
from keras_stream.sequences import option_groups as shared
from tests.support.helpers import ROOT

PAGE = ROOT / "docs/api.md"
INTRODUCTION = """\
# API reference

The names on this page are the public API, with `import keras_stream as ks`. Everything else is
private. `help(name)` shows the same text with an example. `python -m tests.reference` writes this
page from the docstrings.
"""
PARTS = {
    "Sequences": "StreamSequence concat mix ZipSequence",
    "Images": "ImageFolderSequence ImageListSequence SegmentationSequence DetectionSequence",
    "Scans": "VolumeSequence load_volume",
    "Audio and video": "AudioFolderSequence AudioListSequence VideoFolderSequence "
    "VideoListSequence",
    "Text": "TextFolderSequence TokenSequence",
    "Arrays and time series": "ArraySequence ArrayFilesSequence WindowSequence",
    "Tables": "TableSequence WebDatasetSequence",
    "TFRecord": "TFRecordSequence Feature write_tfrecords TFRecordWriter pack",
    "Prediction": "predict Predictions by_word load_image load_audio load_video",
    "Serving": "Preprocessor load_preprocessor",
    "Layers": "layers",
    "Augmentation": "augment",
    "Callbacks": "callbacks",
    "Caches": "caches",
    "Errors": "KerasStreamError KerasStreamWarning",
}
# Each group of options, and what holds its defaults.
_SHARED = [group for group in vars(shared).values() if isinstance(group, shared.OptionGroup)]
GROUPS = {group.title: group.defaults for group in _SHARED}
_NO_FIXED_DEFAULT = {"image_size": "See the signature", "data_format": "Keras's setting"}
# What the page calls an instance of each class that users get and never construct.
_RETURNED = {ks.Predictions: "result", ks.Preprocessor: "preprocessor"}
_INSTANCES = {**_RETURNED, ks.TFRecordWriter: "writer"}
_CALLED_BY_KERAS = {*dir(keras.layers.Layer), *dir(keras.callbacks.Callback), "on_epoch_begin"}


@dataclasses.dataclass
class Docstring:
    """Paragraphs, and the rows under each title such as `Args`."""

    paragraphs: list
    tables: dict

    @classmethod
    def of(cls, value):
        found = cls([], {})
        for block in inspect.getdoc(value).split("\n\nExample:")[0].split("\n\n"):
            title, _, rest = block.partition(":\n    ")
            if title == "Returns":
                found.paragraphs.append(f"It returns {_line(rest[0].lower() + rest[1:])}")
            elif rest and "\n" not in title:
                rows = re.split(r"\n    (?! )", rest)
                found.tables[title] = dict(_line(row).split(": ", 1) for row in rows)
            else:
                found.paragraphs.append(_line(block))
        return found


def _line(text):
    return " ".join(text.split())


def named(name):
    return functools.reduce(getattr, name.split("."), ks)


def names_in(part):
    for name in PARTS[part].split():
        if inspect.ismodule(named(name)):
            yield from (f"{name}.{inner}" for inner in named(name).__all__)
        else:
            yield name


def option_groups():
    """The meaning of each option, by group."""
    return {group.title: group.meanings for group in _SHARED}


def _spelled(value):
    if type(value) is int and value >= 2**20 and value % 2**20 == 0:
        power = value.bit_length() - 1
        return f"2**{power}" if value == 2**power else f"{value >> 20} * 2**20"
    if isinstance(value, tuple) and value and isinstance(value[0], float):
        return repr(tuple(round(number, 3) for number in value))
    return repr(value).replace("'", '"')


def declared_parameters(value):
    """Those that the source names. The page has a table for each group of the others."""
    parameters = inspect.signature(value).parameters.values()
    function = value.__init__ if inspect.isclass(value) else value
    if hasattr(function, "__signature__"):
        code = inspect.unwrap(function).__code__
        keywords = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
        parameters = [
            one for one in parameters if one.kind is not one.KEYWORD_ONLY or one.name in keywords
        ]
    return [one for one in parameters if one.name != "self"]


def _signature(name, value):
    parts, starred = [], False
    for one in declared_parameters(value):
        if one.kind is one.KEYWORD_ONLY and not starred:
            parts.append("*")
        starred |= one.kind in (one.KEYWORD_ONLY, one.VAR_POSITIONAL)
        stars = {one.VAR_POSITIONAL: "*", one.VAR_KEYWORD: "**"}.get(one.kind, "")
        default = "" if one.default is one.empty else f"={_spelled(one.default)}"
        parts.append(f"{stars}{one.name}{default}".replace(" ", "\0"))
    text = textwrap.fill(f"{name}({', '.join(parts)})", 100, subsequent_indent="    ")
    return f"```text\n{text}\n```".replace("\0", " ")


def _link(text):
    return f"[{text}](#{text.lower().replace(' ', '-')})"


def _linked(text):
    return re.sub("|".join(GROUPS).lower(), lambda found: _link(found[0]), text)


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _quoted(names):
    return ", ".join(f"`{name}`" for name in names.split(", "))


def _arguments(value, own):
    """Its own rows, and a row for each group that describes its other arguments."""
    rows = [[_quoted(names), _linked(text)] for names, text in own.items() if "**" not in names[:2]]
    described = {name.strip("*") for names in own for name in names.split(", ")}
    left = [
        one.name for one in declared_parameters(value) if one.name not in {*described, "kwargs"}
    ]
    for title, options in option_groups().items():
        if title.lower() in own.get("**options", "") and (
            some := [n for n in left if n in options]
        ):
            rows.append([_quoted(", ".join(some)), f"See the {_link(title.lower())}."])
            left = [name for name in left if name not in some]
    assert not left, f"The docstring of {value.__qualname__} does not describe {left}."
    if "**options" in own:
        rows.append(["`**options`", _linked(own["**options"])])
    return _table(["Argument", "Meaning"], rows) if rows else ""


def _group(title):
    defaults = vars(GROUPS[title])
    rows = [
        [f"`{name}`", _NO_FIXED_DEFAULT.get(name) or f"`{_spelled(defaults[name])}`", text]
        for name, text in option_groups()[title].items()
    ]
    return [f"### {title}", _table(["Option", "Default", "Meaning"], rows)]


class Writer:
    """Says each thing once: a paragraph or inherited member that came before is left out."""

    def __init__(self):
        self._said = set()

    def _is_new(self, what):
        return what not in self._said and not self._said.add(what)

    def _callable(self, name, value):
        doc = Docstring.of(value)
        if value in _RETURNED:
            rows = doc.tables["Attributes"].items()
            yield from map(_linked, doc.paragraphs)
            yield _table(["Attribute", "Meaning"], [[f"`{own}`", text] for own, text in rows])
            return
        yield _signature(name, value)
        yield from (_linked(text) for text in doc.paragraphs if self._is_new(text))
        yield _arguments(value, doc.tables.get("Args") or doc.tables.get("Attributes", {}))

    def _members(self, name, kind):
        if name.startswith("augment."):  # Users only make and call them.
            return
        ours = [base for base in kind.__mro__ if base.__module__.startswith("keras_stream")]
        is_sequence = issubclass(kind, ks.StreamSequence)
        owner = "seq" if is_sequence else _INSTANCES.get(kind, "layer")
        members = {
            inner: getattr(kind, inner)
            for base in ours
            for inner, member in vars(base).items()
            if inner[0] != "_"
            and member.__doc__
            and (hasattr(member, "fget") or "```python" in member.__doc__)
            and (inner not in _CALLED_BY_KERAS or (is_sequence and inner == "on_epoch_end"))
            and self._is_new((owner if is_sequence else kind, inner))
        }
        rows = [
            [f"`{owner}.{inner}`", " ".join(Docstring.of(member).paragraphs)]
            for inner, member in members.items()
            if hasattr(member, "fget")
        ]
        if kind is ks.StreamSequence:
            yield "### Members of every sequence"
        if rows:
            yield _table(["Attribute", "Meaning"], rows)
        for inner, member in members.items():
            if not hasattr(member, "fget"):
                path = f"ks.{name}.{inner}" if inspect.ismethod(member) else f"{owner}.{inner}"
                yield f"#### {path.removeprefix('ks.')}"
                yield from self._callable(path, member)

    def entry(self, name):
        value = named(name)
        yield f"### {name}"
        if inspect.isclass(value) and issubclass(value, Exception):
            yield from Docstring.of(value).paragraphs
            return
        yield from self._callable(f"ks.{name}", value)
        if inspect.isclass(value):
            yield from self._members(name, value)
        if value is ks.TFRecordLayer:
            yield "This layer is also `ks.TFRecordLayer`."


def page():
    writer = Writer()
    contents = [["Options", ", ".join(_link(title) for title in GROUPS)]]
    blocks = ["## Options", *(block for title in GROUPS for block in _group(title))]
    for part in PARTS:
        names = list(names_in(part))
        links = (f"[`{name}`](#{name.lower().replace('.', '')})" for name in names)
        contents.append([part, ", ".join(links)])
        blocks += [f"## {part}", *(block for name in names for block in writer.entry(name))]
    blocks.insert(0, _table(["Topic", "Names"], contents))
    return "\n".join([INTRODUCTION, *(f"{block}\n" for block in blocks if block)])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
