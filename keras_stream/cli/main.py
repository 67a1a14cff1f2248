"""Runs a command and reports failures. Each command is a module of its own."""

import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from keras_stream.cli.arguments import build_parser
from keras_stream.cli.output import complain
from keras_stream.errors import KerasStreamError, KerasStreamWarning


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    try:
        command = importlib.import_module(f"keras_stream.cli.{options.command}")
        with warnings.catch_warnings():
            warnings.simplefilter("default", KerasStreamWarning)
            warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
            status = int(command.run(options))
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (KerasStreamError, OSError) as error:
        complain(error)
        return 1
    except KeyboardInterrupt:
        return 130
