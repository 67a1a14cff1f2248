"""Opens TFRecord shards."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

from keras_stream.columns.dates.patterns import DateFormat, check_date_format
from keras_stream.columns.like import selection_like
from keras_stream.columns.selection import Selection
from keras_stream.formats.tfrecord.columns import RecordColumns
from keras_stream.formats.tfrecord.feature import Feature, as_features
from keras_stream.formats.tfrecord.shard_set import ShardSet, search_records
from keras_stream.loader.parent.options import Options
from keras_stream.sources.arguments import (
    WITHOUT_KERAS,
    Caller,
    FileOptions,
    on_workers,
    text_options,
)
from keras_stream.sources.keywords import (
    AudioKeywords,
    ClassNames,
    CommonKeywords,
    ImageKeywords,
    Impute,
    LabelMode,
    LabelSeparator,
    MoreImageKeywords,
    MoreKeywords,
    TextKeywords,
    pick,
)
from keras_stream.sources.opened import Opened
from keras_stream.sources.records.source import RecordSource
from keras_stream.sources.splits import Splits

MakeSource = Callable[[RecordColumns, Selection, dict[str, Any]], RecordSource]
"""Makes the source, given the options for decoding. `TFRecordLayer.read` has one of its own."""


class MoreRecordKeywords(MoreImageKeywords, AudioKeywords, TextKeywords, MoreKeywords):
    """The `**options` of `TFRecordSequence`."""


class RecordKeywords(MoreRecordKeywords, ImageKeywords, CommonKeywords):
    """The `**options` of its opener."""


@dataclasses.dataclass(frozen=True)
class ShardOptions:
    """How shards are indexed and read."""

    files: FileOptions
    check_crc: bool = True
    inflate_limit: int | None = None
    date_format: DateFormat = None

    def open(
        self, files: Any, options: Options, features: Any, like: dict[str, Feature] | None = None
    ) -> RecordColumns:
        run = on_workers(options, self.files.verbose)
        opened = ShardSet(
            files,
            run,
            tolerate_damage=options.skips,
            check_crc=self.check_crc,
            inflate_limit=self.inflate_limit,
            storage_options=self.files.storage_options,
        )
        return RecordColumns(opened, features, run, like, self.date_format)


@dataclasses.dataclass(frozen=True)
class ShardRecipe:
    """How some shards were read, and what they have settled."""

    shards: ShardOptions
    selection: Selection
    declared: dict[str, Feature]
    """The user's `features`."""
    found: dict[str, Feature]
    """All features that were read."""

    def like(
        self,
        original: RecordSource,
        options: Options,
        data: Any,
        make_source: MakeSource = RecordSource,
    ) -> "Opened[ShardRecipe]":
        columns = self.shards.open(data, options, self.declared, like=self.found)
        source = make_source(columns, selection_like(self.selection, original, columns), {})
        source.verbose = original.verbose
        return Opened(source, options, self)


def open_records(
    files: Any,
    x: Any = None,
    y: Any = None,
    features: Mapping[str, Any] | None = None,
    *,
    stack: bool = False,
    exclude: Sequence[str | int] | str = (),
    impute: Impute = None,
    sample_weight: Any = None,
    default: Any = None,
    cast: Mapping[str, Any] | None = None,
    lengths: bool = False,
    masks: Sequence[str] = (),
    categorical: Sequence[str] | Mapping[str, Any] = (),
    class_names: ClassNames = None,
    label_mode: LabelMode = Selection.label_mode,
    label_separator: LabelSeparator = None,
    date_format: DateFormat = None,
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
    selection = Selection(
        x,
        y,
        stack=stack,
        exclude=exclude,
        impute=impute,
        sample_weight=sample_weight,
        default=default,
        cast=cast,
        lengths=lengths,
        masks=masks,
        categorical=categorical,
        class_names=class_names,
        label_mode=label_mode,
        label_separator=label_separator,
        text=text_options(options, checked),
        pad_value=checked.pad_value,
    )
    decoding = caller.image_options(options) | pick(options, AudioKeywords)
    declared = as_features(features or {})
    file_options = FileOptions(storage_options, verbose)
    shards = ShardOptions(file_options, check_crc, inflate_limit, check_date_format(date_format))
    source = make_source(shards.open(files, checked, declared), selection, decoding)
    source.verbose = verbose
    return Opened(source, checked, ShardRecipe(shards, selection, declared, source.features))


def find_record_splits(root: Any, options: Mapping[str, Any]) -> Splits:
    return Splits(search_records(root, options.get("storage_options")).places())
