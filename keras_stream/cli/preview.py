"""`keras-stream preview`: saves a labelled grid of samples drawn at random."""

import argparse
import contextlib

import numpy as np

from keras_stream._util.checks import counted
from keras_stream.cli.data import open_one
from keras_stream.cli.output import emit
from keras_stream.loader.pipeline import Pipeline
from keras_stream.order.samplers import Task
from keras_stream.preview import DEFAULT_COUNT, DEFAULT_SIZE, draw_samples


def run(options: argparse.Namespace) -> int:
    data = open_one(options)
    source = data.source(**(data.batch_options(options.size) if options.size else {}))
    count = min(options.count or DEFAULT_COUNT, len(source))
    chosen = np.sort(np.random.default_rng(options.seed).choice(len(source), count, replace=False))
    with contextlib.closing(Pipeline(source, skip=True)) as pipeline:
        sheet = draw_samples(pipeline, [Task(chosen)], count, options.columns, DEFAULT_SIZE)
    sheet.save(options.output)
    report = {"output": options.output, "keys": sheet.keys, "labels": sheet.labels}
    emit(options, report, [f"Drew {counted(count, 'sample')} in {options.output}"])
    return 0
