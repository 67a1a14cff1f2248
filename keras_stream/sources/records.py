"""Opens TFRecord shards."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.data.text.records import TokenizedRecords
from keras_stream.data.text.tokens import TextOptions
from keras_stream.data.tfrecord.like import RecordRecipe
from keras_stream.data.tfrecord.selection import Selection
from keras_stream.data.tfrecord.shard_set import ShardSet, search_records
from keras_stream.data.tfrecord.source import RecordSource
from keras_stream.errors import ArgumentError
from keras_stream.loader.loader import Loader
from keras_stream.loader.options import Options
from keras_stream.sources.arguments import (
    WITHOUT_KERAS,
    Caller,
    FileOptions,
    on_workers,
    text_options,
)
from keras_stream.sources.keywords import (
    AudioKeywords,
    CommonKeywords,
    ImageKeywords,
    MoreKeywords,
    TextKeywords,
)
from keras_stream.sources.opened import Opened
from keras_stream.sources.splits import Splits

MakeSource = Callable[[ShardSet, Selection, dict[str, Any]], RecordSource]
"""Makes the source, given the image options. `TFRecordLayer.read` has one of its own."""


class MoreRecordKeywords(ImageKeywords, AudioKeywords, TextKeywords, MoreKeywords):
    """The `**options` of `TFRecordSequence`."""


class RecordKeywords(MoreRecordKeywords, CommonKeywords):
    """The `**options` of its opener."""


@dataclasses.dataclass(frozen=True)
class ShardOptions:
    """How shards are indexed and read."""

    files: FileOptions
    check_crc: bool = True
    inflate_limit: int | None = None

    def open(self, files: Any, options: Options) -> ShardSet:
        return ShardSet(
            files,
            on_workers(options, self.files.verbose),
            tolerate_damage=options.skips,
            check_crc=self.check_crc,
            inflate_limit=self.inflate_limit,
            storage_options=self.files.storage_options,
        )


@dataclasses.dataclass(frozen=True)
class ShardRecipe:
    """How some shards were read, and what they have settled."""

    shards: ShardOptions
    records: RecordRecipe

    def like(
        self,
        original: RecordSource,
        options: Options,
        data: Any,
        make_source: MakeSource = RecordSource,
    ) -> "Opened[ShardRecipe]":
        opened = self.shards.open(data, options)
        selection, text = self.records.for_other_shards(opened, original)
        source = _source_of(opened, selection, {}, text, make_source)
        source.verbose = original.verbose
        columns = functools.partial(_feature_of_all, opened, selection.features, options.workers)
        return Opened(source, options, self, columns)


def open_records(
    files: Any,
    x: Any = None,
    y: Any = None,
    features: Mapping[str, Any] | None = None,
    *,
    sample_weight: Any = None,
    default: Any = None,
    cast: Mapping[str, Any] | None = None,
    lengths: bool = False,
    masks: Sequence[str] = (),
    categorical: Sequence[str] | Mapping[str, Any] = (),
    class_names: Sequence[str] | Mapping[str, Any] | None = None,
    label_mode: str | Mapping[str, str] = "auto",
    label_separator: str | Mapping[str, str | None] | None = None,
    check_crc: bool = ShardOptions.check_crc,
    inflate_limit: int | None = None,
    storage_options: dict[str, Any] | None = None,
    verbose: bool = FileOptions.verbose,
    caller: Caller = WITHOUT_KERAS,
    make_source: MakeSource = RecordSource,
    **options: Unpack[RecordKeywords],
) -> Opened[ShardRecipe]:
    """Open what `TFRecordSequence` reads."""
    checked = caller.check(open_records, options)
    text = text_options(options, checked)
    selection = Selection(
        x, y, features, sample_weight, default, cast, lengths, masks, checked.pad_value
    )
    shards = ShardOptions(FileOptions(storage_options, verbose), check_crc, inflate_limit)
    opened = shards.open(files, checked)
    source = _source_of(opened, selection, caller.image_options(options), text, make_source)
    source.verbose = verbose
    recipe = ShardRecipe(shards, RecordRecipe.of(opened, selection, text, source))
    columns = functools.partial(_feature_of_all, opened, features, checked.workers)
    return Opened(source, checked, recipe, columns)


def find_record_splits(root: Any, options: Mapping[str, Any]) -> Splits:
    return Splits(search_records(root, options.get("storage_options")).places())


def _source_of(
    opened: ShardSet,
    selection: Selection,
    decoding: dict[str, Any],
    text: TextOptions,
    make_source: MakeSource,
) -> RecordSource:
    if text.tokenizer is None:
        return make_source(opened, selection, decoding)
    return TokenizedRecords(opened, selection, decoding, text)


def _feature_of_all(opened: ShardSet, features: Any, workers: Any, name: str) -> Array:
    """One pass over the records for one small feature. A bad record gets another one's value."""
    source = RecordSource(opened, Selection(name, features=features), {})
    if source.shape_of(name) not in ((), (1,)):
        raise ArgumentError(
            f"Feature {name!r} has shape {source.shape_of(name)}; expected one value a record."
        )
    options = Options(1024, shuffle=False, seed=0, workers=workers, on_error="skip")
    with contextlib.closing(Loader(source, options)) as loader:
        read = [(batch.rows, batch.values[0].ravel()) for batch in loader if batch.values]
    rows, values = map(np.concatenate, zip(*read, strict=True))
    column = np.full(len(source), values[0], values.dtype)
    column[rows] = values
    return column
