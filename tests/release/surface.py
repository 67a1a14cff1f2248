"""The public signatures, options and flags, and which changes to them break a user's code."""

import argparse
import inspect
import re
import runpy
from pathlib import Path
from unittest import mock

import keras

import keras_stream as ks

REQUIRED = "<required>"
# Keras calls the hooks of these, so which of them we override is our own business.
HOOKS = {*dir(keras.layers.Layer), *dir(keras.callbacks.Callback)} - {"on_epoch_end"}


def parameters(function):
    """A `[name, kind, default]` for each. What `*` and `**` are called does not matter."""
    found = []
    for one in inspect.signature(function).parameters.values():
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            stars = "*" if one.kind is one.VAR_POSITIONAL else "**"
            found.append([stars, "positional" if stars == "*" else "keyword", None])
        elif one.name != "self":
            kind = {one.KEYWORD_ONLY: "keyword", one.POSITIONAL_ONLY: "positional"}.get(one.kind)
            default = REQUIRED if one.default is one.empty else repr(one.default)
            found.append([one.name, kind or "either", default])
    return found


def signatures(module=ks, prefix="ks"):
    for name in module.__all__:
        value, path = getattr(module, name), f"{prefix}.{name}"
        if inspect.ismodule(value):
            yield from signatures(value, path)
        elif inspect.isclass(value) and issubclass(value, Exception):
            yield path, [[base.__name__, "base", None] for base in value.__mro__]
        else:
            yield path, parameters(value)
            yield from members(value, path) if inspect.isclass(value) else ()


def members(kind, path):
    if path.startswith("ks.augment."):  # The manual shows only how to make and call them.
        return
    ours = [base for base in kind.__mro__ if base.__module__.startswith("keras_stream")]
    for name in sorted({name for base in ours for name in vars(base) if name[0] != "_"} - HOOKS):
        value = getattr(kind, name)
        if name == "on_epoch_end" and issubclass(kind, keras.callbacks.Callback):
            continue
        yield f"{path}.{name}", parameters(value) if callable(value) else []


def options():
    """The options that `**options` takes, from the tables of the reference."""
    reference = (Path(__file__).parents[2] / "docs/api.md").read_text()
    for title, text in re.findall(r"^### (.*ptions.*)\n([^#]*(?:(?<!\n)#[^#]*)*)", reference, re.M):
        for name, default in re.findall(r"^\| `(\w+)` \| (.*?) \|", text, re.M):
            yield f"{title}: {name}", [[name, "keyword", default.strip("`")]]


def commands():
    """From the parser that `python -m keras_stream` builds, wherever that is."""
    patch = mock.patch.object(
        argparse.ArgumentParser, "parse_args", autospec=True, side_effect=StopIteration
    )
    with patch as parse_args:
        try:
            runpy.run_module("keras_stream", run_name="__main__")
        except StopIteration:
            parser = parse_args.call_args.args[0]
    yield from flags(parser, "keras-stream")


def flags(parser, path):
    positional, required = [], []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                yield from flags(command, f"{path} {name}")
            continue
        default = REQUIRED if action.required else repr(action.default)
        for flag in action.option_strings or [action.dest]:
            takes = "switch" if action.nargs == 0 else "value"
            repeats = [["repeats", "keyword", None]] * isinstance(action, argparse._AppendAction)
            choices = [[choice, "choice", None] for choice in sorted(action.choices or ())]
            yield f"{path} {flag}", [[takes, "keyword", default], *repeats, *choices]
        if not action.option_strings:
            positional.append([action.dest, "positional", default])
        elif action.required:
            required.append([action.option_strings[0], "keyword", default])
    yield path, positional + required


def surface():
    return {**dict(signatures()), **dict(options()), **dict(commands())}


def is_compatible(old, new):
    """Whether `new` is `old` but for optional additions, which move no positional argument.

    An argument that was required may have gained a default, since every old call passes it.
    """
    required = [one[:2] for one in old if one[2] == REQUIRED]
    new = [[*one[:2], REQUIRED] if one[:2] in required else one for one in new]
    placed = [one for one in old if one[1] in ("positional", "either")]
    return (
        [one for one in new if one in old] == old
        and new[: len(placed)] == placed
        and all(one[2] != REQUIRED for one in new if one not in old)
    )
