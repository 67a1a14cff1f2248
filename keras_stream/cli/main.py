"""The commands and their flags. It imports nothing heavy, so that `--help` is instant."""

import argparse
import datetime
import importlib
import math
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from keras_stream import __version__
from keras_stream.cli.flags import OPTIONS, read_option
from keras_stream.errors import KerasStreamError, KerasStreamWarning

_PATH = "a folder, archive or quoted pattern; a table; or a file of boxes, arrays or tokens"
_UNITS = {"d": "days", "h": "hours", "min": "minutes", "s": "seconds"}


def _path(text: str) -> str:
    from keras_stream.storage.listing import as_path

    return as_path("path", text)


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected an integer of at least 0, found {text!r}")
    return int(text)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, found {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text) or not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number, found {text!r}")
    return float(text)


def _gap(text: str) -> float | datetime.timedelta:
    if not (match := re.fullmatch(r"(\d*\.?\d+(?:e[-+]?\d+)?)(d|h|min|s)?", text)):
        raise argparse.ArgumentTypeError(
            f"expected a number, or for dates a time such as 4d, 12h, 5min or 30s, found {text!r}"
        )
    number = int(match[1]) if match[1].isdecimal() else float(match[1])
    try:
        return datetime.timedelta(**{_UNITS[match[2]]: number}) if match[2] else number
    except OverflowError:
        raise argparse.ArgumentTypeError(f"{text!r} is too long a time") from None


def _workers(text: str) -> int | str:
    return text if text == "auto" else _whole(text)


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)(?:[x,]([1-9]\d*))?", text)):
        raise argparse.ArgumentTypeError(f"expected a size such as 224 or 240x320, found {text!r}")
    return int(match[1]), int(match[2] or match[1])


def _feature(text: str) -> tuple[str, str, tuple[int | None, ...]]:
    if not (match := re.fullmatch(r"(.+)=(\w+)(?::((?:\d+|None)(?:[x,](?:\d+|None))*)?)?", text)):
        raise argparse.ArgumentTypeError(
            f"expected NAME=DTYPE:SHAPE, such as depth=float32:48,64, found {text!r}"
        )
    if match[3] is None:
        return match[1], match[2], () if text.endswith(":") else (None,)
    sizes = re.split("[x,]", match[3])
    return match[1], match[2], tuple(None if size == "None" else int(size) for size in sizes)


def _default(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, such as age=-1, found {text!r}")
    return name, value


def _command(commands: Any, name: str, purpose: str) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(name, help=purpose, description=purpose)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def _data_command(
    commands: Any, name: str, purpose: str, argument: str = "path"
) -> argparse.ArgumentParser:
    parser = _command(commands, name, purpose)
    parser.add_argument(argument, type=_path, metavar=argument.upper(), help=_PATH)
    parser.add_argument(
        "--workers", type=_workers, default="auto", help="default: about one a core"
    )
    many: dict[str, Any] = {"action": "append", "default": [], "metavar": "NAME"}
    table = parser.add_argument_group("for a table that names files")
    table.add_argument("--path-column", metavar="NAME", help="the column that names the files")
    table.add_argument("--label-column", **many, help="a column of labels; may be repeated")
    table.add_argument("--directory", help="where the files are; default: beside the table")
    shards = parser.add_argument_group("for shards, tables and arrays; each may be repeated")
    shards.add_argument("--x", **many, help="an input feature; default: images, else arrays")
    shards.add_argument("--y", **many, help="a label feature; default: one named like a label")
    shards.add_argument("--mask", **many, help="an image feature that holds class numbers")
    shards.add_argument(
        "--feature",
        **{**many, "metavar": "NAME=DTYPE:SHAPE"},
        type=_feature,
        help="the type of raw bytes, such as depth=float32:48,64 or audio=int16:None",
    )
    shards.add_argument(
        "--default",
        **{**many, "metavar": "NAME=VALUE"},
        type=_default,
        help="the value for records that lack a feature",
    )
    parser.add_argument(
        "--label-mode", metavar="MODE", help="what the labels are, as `label_mode` in Python"
    )
    parser.add_argument(
        "--option",
        **{**many, "metavar": "NAME=VALUE"},
        type=read_option,
        help=f"an argument as in Python; may be repeated. One of: {', '.join(sorted(OPTIONS))}",
    )
    windows = parser.add_argument_group("for time series and tokens")
    windows.add_argument("--sequence-length", type=_positive, help="read windows of so many rows")
    windows.add_argument("--series", metavar="NAME", help="the column that tells series apart")
    windows.add_argument("--times", metavar="NAME", help="the column of times, to find gaps")
    windows.add_argument(
        "--max-gap", type=_gap, metavar="STEP", help="the longest step within a window, such as 4d"
    )
    windows.add_argument("--dtype", help="read the file as tokens of this type, such as uint16")
    return parser


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="keras-stream", description="Train Keras models on data larger than memory."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="train a small network on a folder of images")
    demo.add_argument(
        "folder", nargs="?", type=_path, help="a folder per class; default: generated shapes"
    )
    demo.add_argument("--epochs", type=_positive, default=5)
    demo.add_argument("--size", type=_positive, default=48, help="image height and width")

    _data_command(commands, "inspect", "show what a path holds, and the Python that loads it")

    check = _data_command(commands, "check", "find bad samples, odd dtypes, duplicates and leaks")
    check.add_argument(
        "other", nargs="?", type=_path, metavar="OTHER", help="a set that must share no sample"
    )

    pack = _data_command(commands, "pack", "write shuffled, typed shards", "source")
    pack.add_argument("dest", metavar="DEST", help="the folder to write into")
    pack.add_argument("--size", type=_size, help="store resized pixels, not the image files")
    pack.add_argument("--sampling-rate", type=_positive, help="resample all clips to this rate")
    pack.add_argument("--mono", action="store_true", help="mix each clip down to one channel")
    pack.add_argument("--compression", type=str.lower, choices=("none", "gzip", "zlib"))
    pack.add_argument("--shards", type=_positive, help="default: as many as makes 256 MiB each")
    pack.add_argument("--no-shuffle", action="store_true", help="keep the order of SOURCE")
    pack.add_argument("--seed", type=_whole, default=0, help="chooses the shuffle")
    pack.add_argument("--prefix", default="data", help="the start of each shard's name")
    pack.add_argument("--skip-bad", action="store_true", help="leave out what cannot be read")
    pack.add_argument("--overwrite", action="store_true", help="replace shards with this prefix")

    preview = _data_command(commands, "preview", "save a labelled grid of samples")
    preview.add_argument("-o", "--output", default="preview.png", help="default: preview.png")
    preview.add_argument("--count", type=_positive, help="the number of samples")
    preview.add_argument("--columns", type=_positive, help="samples per row")
    preview.add_argument("--size", type=_size, help="resize images first, as `image_size` does")
    preview.add_argument("--seed", type=_whole, default=0, help="chooses the samples")

    bench = _data_command(commands, "bench", "show where the time goes, and the setting to use")
    bench.add_argument("--size", type=_size, help="the `image_size`, such as 224 or 240x320")
    bench.add_argument("--batch-size", type=_positive, default=32)
    bench.add_argument("--seconds", type=_seconds, default=2.0, help="per setting; default: 2")

    cache = _command(commands, "cache", "list or clear the caches")
    cache.add_argument("action", nargs="?", choices=("list", "clear"), default="list")
    cache.add_argument("--folder", help="the one given as `cache=`; default: the user's")
    cache.add_argument(
        "--matching", default="", metavar="TEXT", help="only data with this in its path"
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    options = _build_parser().parse_args(arguments)
    from keras_stream.cli.output import complain, explain, explain_warning

    def show_warning(message: object, *_: Any, **__: Any) -> None:
        complain(f"warning: {explain_warning(message, options)}")

    try:
        module = importlib.import_module(f"keras_stream.cli.{options.command}")
        run = getattr(module, options.command)
        with warnings.catch_warnings():
            warnings.simplefilter("default", KerasStreamWarning)
            warnings.showwarning = show_warning
            status = run(options) or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (KerasStreamError, OSError) as error:
        complain(explain(error, options))
        return 1
    except KeyboardInterrupt:
        return 130
