"""The sequence for TFRecord shards."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, Unpack

from keras_stream.bridge.caller import keras_caller
from keras_stream.columns.dates.patterns import DateFormat
from keras_stream.columns.selection import Selection
from keras_stream.formats.tfrecord.columns import RecordColumns
from keras_stream.loader.parent.options import Augment, Cache, OnError, Options, Transform, Workers
from keras_stream.sequences.option_groups import AUDIO, COLUMN, EVERY, FILE, IMAGE, TEXT
from keras_stream.sequences.signatures import shows_options
from keras_stream.sequences.tables import RowSequence
from keras_stream.sources.arguments import FileOptions
from keras_stream.sources.keywords import ClassNames, Impute, LabelMode, LabelSeparator, Size
from keras_stream.sources.records.opener import (
    MoreRecordKeywords,
    ShardOptions,
    find_record_splits,
    open_records,
)
from keras_stream.sources.records.source import RecordSource


@shows_options(COLUMN, IMAGE, AUDIO, TEXT, FILE, EVERY)
class TFRecordSequence(RowSequence):
    """Reads TFRecord shards, ours and everyone else's, with a length and an exact shuffle.

    The first use reads each shard once to index it and to learn its features; the index is kept in
    the user's cache folder. Compression is detected from content. TensorFlow is not needed.

    Args:
        files: A path, folder, glob, or list of them.
        x: A feature; a list of features, which gives a dict; or a dict from names to features, in
            which a list of features is stacked into one row. By default a dict of all features but
            `y` (all of `features`, if that is given).
        y: Likewise. Text gives class numbers. By default there are no labels.
        features: A dict of `ks.Feature`, `tf.io.FixedLenFeature` or `tf.io.VarLenFeature`. Needed
            only for raw bytes whose dtype is stored nowhere.
        check_crc: Check both checksums of every record that is read.
        inflate_limit: The most bytes that the inflated copies of other people's compressed shards
            may take in the cache folder, if that is less than the limit for all copies. The rest is
            read in place, slowly.
        **options: The column options, with features in place of columns, the file options and
            options of every sequence, and by what the features hold, the image options, audio
            options or text options.

    Example:

    ```python
    seq = ks.TFRecordSequence("shards/*.tfrecord", x="image", y="label")
    model.fit(seq)
    ```
    """

    _find_splits = staticmethod(find_record_splits)

    def __init__(
        self,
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
        image_size: Size = None,
        batch_size: int | None = Options.batch_size,
        shuffle: bool = Options.shuffle,
        seed: int | None = None,
        workers: Workers = Options.workers,
        cache: Cache = None,
        transform: Transform | None = None,
        augment: Augment | None = None,
        on_error: OnError = Options.on_error,
        **options: Unpack[MoreRecordKeywords],
    ) -> None:
        opened = open_records(
            files,
            x,
            y,
            features,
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
            date_format=date_format,
            check_crc=check_crc,
            inflate_limit=inflate_limit,
            storage_options=storage_options,
            verbose=verbose,
            image_size=image_size,
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            workers=workers,
            cache=cache,
            transform=transform,
            augment=augment,
            on_error=on_error,
            caller=keras_caller(self),
            make_source=self._make_source,
            **options,
        )
        self._start(opened)

    def like(self, data: Any) -> Self:
        """Return an ordered view of other shards, with this sequence's features and classes.

        Args:
            data: As `files` in the constructor. The records may lack `y` and `sample_weight`.
        """
        return self._like(data, make_source=self._make_source)

    def _make_source(
        self, columns: RecordColumns, selection: Selection, decoding: dict[str, Any]
    ) -> RecordSource:
        return RecordSource(columns, selection, decoding)
