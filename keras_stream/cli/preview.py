"""`keras-stream preview`: saves a labelled grid of samples."""

import argparse
import contextlib

import numpy as np

from keras_stream._util.checks import counted
from keras_stream.cli.output import emit
from keras_stream.cli.paths import find_one
from keras_stream.loader.parent.loader import Loader
from keras_stream.loader.parent.options import Options
from keras_stream.preview import DEFAULT_COUNT, draw


def preview(options: argparse.Namespace) -> None:
    source = find_one(options).open(options.size).source
    count = min(options.count or DEFAULT_COUNT, len(source))
    chosen = np.sort(np.random.default_rng(options.seed).choice(len(source), count, replace=False))
    with contextlib.closing(Loader(source, Options(workers=0, on_error="skip"))) as loader:
        sheet = draw(loader, chosen, count, options.columns)
    sheet.save(options.output)
    report = {"output": options.output, "keys": sheet.keys, "labels": sheet.labels}
    emit(options, report, [f"Drew {counted(count, 'sample')} in {options.output}"])
