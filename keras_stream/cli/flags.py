"""Which flag stands for each argument of Python, so that a message names what can be typed."""

import argparse
import ast
import re
import shlex
from typing import Any

from keras_stream.errors import Fix

_FLAGS = {
    "batch_size": "--batch-size",
    "columns": "--x",
    "count": "--count",
    "default": "--default",
    "directory": "--directory",
    "features": "--feature",
    "image_size": "--size",
    "images": "--directory",
    "label_mode": "--label-mode",
    "masks": "--mask",
    "max_gap": "--max-gap",
    "mono": "--mono",
    "num_shards": "--shards",
    "on_error": "--skip-bad",
    "overwrite": "--overwrite",
    "prefix": "--prefix",
    "sampling_rate": "--sampling-rate",
    "sequence_length": "--sequence-length",
    "series": "--series",
    "targets": "--y",
    "times": "--times",
    "workers": "--workers",
    "x": "--x",
    "y": "--y",
}
_AFTER_THE_NAME = {"--default": "=VALUE", "--feature": "=DTYPE:SHAPE"}
# These take a number or one quoted word, which a shell reads as Python does.
_SPELT_AS_IN_PYTHON = ("--batch-size", "--count", "--label-mode", "--shards", "--workers")

OPTIONS = (
    *("encoding", "delimiter", "decimal", "na_values", "date_format", "cast"),
    *("class_names", "label_separator", "horizon", "flip_idx"),
    *("image_suffix", "mask_suffix", "channel_suffixes", "spacing"),
    *("dtype", "color_mode", "exif_transpose", "first_frame", "max_pixels"),
    *("colors", "mask_threshold", "ignore_index"),
    *("frames", "fps", "output_sequence_length"),
)
"""What `--option` takes: the arguments that say how files are read, and have no flag."""

_CODE = re.compile(r"[\[({]|lambda\b")


def read_option(text: str) -> tuple[str, Any]:
    """The name and the value in `--option NAME=VALUE`. What is no literal is text."""
    name, equals, value = text.partition("=")
    if not equals or name not in OPTIONS:
        raise argparse.ArgumentTypeError(
            f"expected NAME=VALUE with one of {', '.join(sorted(OPTIONS))}, found {text!r}"
        )
    try:
        return name, ast.literal_eval(value)
    except (SyntaxError, TypeError, ValueError):
        if _CODE.match(value):
            raise argparse.ArgumentTypeError(
                f"expected plain values, with text in quotes as in ['a', 'b'], found {value!r}"
            ) from None
        return name, value


def flag_with(flag: str, name: str) -> str:
    """A flag with the name of a column or feature, as it must be typed in a shell."""
    value = name + _AFTER_THE_NAME.get(flag, "")
    separator = "=" if value.startswith("-") else " "  # It would be taken for another flag.
    return f"{flag}{separator}{shlex.quote(value)}"


def flag_for(fix: Fix, options: argparse.Namespace) -> str | None:
    """What makes the fix in the command that was run, or `None` if only Python can."""
    flag = _FLAGS.get(fix.argument)
    if flag is None or flag.removeprefix("--").replace("-", "_") not in options:
        return _option_for(fix, options)
    if fix.name or flag in _AFTER_THE_NAME:
        return flag_with(flag, fix.name or "NAME")
    return f"{flag} {fix.value}" if fix.value and flag in _SPELT_AS_IN_PYTHON else flag


def _option_for(fix: Fix, options: argparse.Namespace) -> str | None:
    if "option" not in options or fix.argument not in OPTIONS or fix.value.startswith("lambda"):
        return None
    if fix.argument == "dtype" and options.dtype:  # That of tokens has a flag.
        return "--dtype"
    is_word = re.fullmatch(r'"[a-z]\w*"', fix.value)
    value = fix.value.strip('"') if is_word else fix.value or "VALUE"
    return flag_with("--option", f"{fix.argument}={value}")
