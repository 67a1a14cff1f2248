"""Parses the command line and reports failures. Each command is a module of its own."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from keras_stream import __version__
from keras_stream.errors import KerasStreamError


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, found {text!r}")
    return int(text)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="keras-stream", description="Train Keras models on data larger than memory."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    demo = commands.add_parser("demo", help="train a small network on a folder of images")
    demo.add_argument("folder", nargs="?", help="a folder per class; default: generated shapes")
    demo.add_argument("--epochs", type=_positive, default=5)
    demo.add_argument("--size", type=_positive, default=48, help="image height and width")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    command = importlib.import_module(f"keras_stream.cli.{options.command}")
    try:
        return int(command.run(options))
    except (KerasStreamError, OSError) as error:
        print(f"keras-stream: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
