"""Guesses what a path holds, and gives the call that reads it: a sequence's name and arguments.

The command line and `pack` run a call through the openers, and print the same one as Python.
"""

import datetime
import re

from keras_stream.errors import ArgumentError, DataError
from keras_stream.formats.arrays.named import is_store
from keras_stream.sources.detect.annotations import has_annotations
from keras_stream.sources.detect.call import Call, Expression, RunOptions
from keras_stream.sources.detect.files import detect_folder, detect_pattern, detect_table_of_files
from keras_stream.sources.detect.found import Found, Hints, Layout, given, one_or_list
from keras_stream.sources.detect.shards import detect_shards
from keras_stream.sources.detect.stores import detect_store
from keras_stream.sources.detect.tables import TABLE, detect_table, kind_of_rows
from keras_stream.storage.compression import COMPRESSED_ENDING

_TEXT_FILE = re.compile(rf"\.txt({COMPRESSED_ENDING})?$", re.IGNORECASE)


def detect(path: str, hints: Hints, options: RunOptions) -> Found:
    """Find the call for any path that the command line takes."""
    is_binary = path.lower().endswith(".bin")
    is_text = bool(_TEXT_FILE.search(path))
    if hints.dtype or (hints.sequence_length and is_binary):
        return _detect_tokens(path, hints, options)
    if hints.sequence_length:
        return _detect_windows(path, hints, options)
    if hints.path_column is not None and (
        is_text or kind_of_rows(path, options.storage_options) == TABLE
    ):
        return detect_table_of_files(path, hints, options)
    if is_text or (hints.label_column and kind_of_rows(path, options.storage_options)):
        message = (
            f"{path!r} is a table here. Name its column of files with `--path-column NAME`, and "
            "its labels with `--label-column NAME`."
        )
        if not hints.label_column:
            message += " Plain text needs a tokenizer: read it with `ks.TokenSequence`."
        raise ArgumentError(message)
    found = (
        detect_rows(path, hints, options)
        or detect_folder(path, hints, options)
        or detect_pattern(path, options)
    )
    try:
        return found or detect_shards(path, hints, options)
    except DataError as error:
        if not is_binary:
            raise
        raise DataError(
            f"{error.problem} If it holds tokens, pass `--sequence-length` and `--dtype`."
        ) from None


def detect_rows(path: str, hints: Hints, options: RunOptions) -> Found | None:
    """The call for a table, WebDataset shards or a file of arrays, if the path is one of them."""
    if is_store(path):
        return detect_store(path, hints, options)
    if has_annotations(path, options.storage_options):
        return None
    kind = kind_of_rows(path, options.storage_options)
    return detect_table(path, kind, hints, options) if kind else None


def _detect_tokens(path: str, hints: Hints, options: RunOptions) -> Found:
    if not (hints.sequence_length and hints.dtype):
        raise ArgumentError(
            "Tokens are read in windows, and their type is never guessed. Pass both "
            "`--sequence-length` and `--dtype`."
        )
    call = Call.of("TokenSequence", path, hints.sequence_length, dtype=hints.dtype)
    return Found(path, "tokens", Layout.TOKENS, options, call.run(options))


def _detect_windows(path: str, hints: Hints, options: RunOptions) -> Found:
    max_gap: object = hints.max_gap
    if isinstance(max_gap, datetime.timedelta):
        max_gap = Expression(max_gap, repr(max_gap), "datetime")
    keywords = given(
        horizon=1 if hints.y else None,  # The targets are those of the next row.
        columns=list(hints.x),
        series=hints.series,
        times=hints.times,
        max_gap=max_gap,
        label_mode=hints.label_mode,
    )
    targets = one_or_list(hints.y)
    call = Call.of("WindowSequence", path, targets, hints.sequence_length, **keywords)
    return Found(path, "windows", Layout.WINDOWS, options, call.run(options))
