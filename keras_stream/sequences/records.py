"""The sequence for TFRecord shards."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.data.text.records import TokenizedRecords
from keras_stream.data.text.tokens import TextOptions
from keras_stream.data.tfrecord.index import DEFAULT_INFLATE_LIMIT
from keras_stream.data.tfrecord.like import RecordRecipe
from keras_stream.data.tfrecord.selection import Selection
from keras_stream.data.tfrecord.shard_set import ShardSet, search_records
from keras_stream.data.tfrecord.source import RecordSource
from keras_stream.errors import ArgumentError
from keras_stream.loader.loader import Loader
from keras_stream.loader.options import Options
from keras_stream.sequences.batch_layers import checked_options
from keras_stream.sequences.images import split_image_options
from keras_stream.sequences.stream import StreamSequence
from keras_stream.workers.supervisor import index_in_parallel


class TFRecordSequence(StreamSequence):
    """Reads TFRecord shards, ours and everyone else's, with a length and an exact shuffle.

    The first use reads each shard once to index it and to learn its features; the index is kept in
    the user's cache folder. Compression is detected from content. TensorFlow is not needed.

    Args:
        files: A path, folder, glob, or list of them.
        x: A feature name, or a list of names, which gives a dict. By default a dict of all
            features but `y` (all of `features`, if that is given).
        y: Likewise. By default there are no labels.
        features: A dict of `ks.Feature`, `tf.io.FixedLenFeature` or `tf.io.VarLenFeature`. Needed
            only for raw bytes whose dtype is stored nowhere.
        sample_weight: The name of a feature.
        default: The value for records that lack a feature: a dict by name, or one for all.
        cast: A dict from names to the dtype to convert to. A value that does not fit is an error.
        lengths: Make `x` a dict that also has `"<name>_length"` for each padded feature, those
            of `y` too, as a CTC loss needs.
        masks: The names of image features that hold class numbers, as in `SegmentationSequence`.
        check_crc: Check both checksums of every record that is read.
        inflate_limit: Other people's compressed shards are inflated into the cache folder, up to
            this many bytes (32 GiB) and half of the free disk. The rest is read in place, slowly.
        **options: The file options and options of every sequence. For encoded images, also the
            image options, and for text the text options.

    Example:

    ```python
    seq = ks.TFRecordSequence("shards/*.tfrecord", x="image", y="label")
    model.fit(seq)
    ```
    """

    def __init__(
        self,
        files: Any,
        x: str | Sequence[str] | None = None,
        y: str | Sequence[str] | None = None,
        features: Mapping[str, Any] | None = None,
        *,
        sample_weight: str | None = None,
        default: Any = None,
        cast: Mapping[str, Any] | None = None,
        lengths: bool = False,
        masks: Sequence[str] = (),
        check_crc: bool = True,
        inflate_limit: int = DEFAULT_INFLATE_LIMIT,
        storage_options: dict[str, Any] | None = None,
        verbose: bool = True,
        **options: Any,
    ) -> None:
        text, image_options = TextOptions.take(options), split_image_options(self, options)
        checked = checked_options(self, options)
        self._ks_shard_options = verbose, check_crc, inflate_limit, storage_options
        opened = _open_shards(files, checked, *self._ks_shard_options)
        selection = Selection(
            x, y, features, sample_weight, default, cast, lengths, masks, checked.pad_value
        )
        source = self._source_of(opened, selection, image_options, text)
        source.verbose = verbose
        super().__init__(source, **options)
        self._ks_recipe = RecordRecipe.of(opened, selection, text, source)
        self._ks_loader.columns = functools.partial(
            _feature_of_all, opened, features, checked.workers
        )

    def like(self, data: Any) -> Self:
        """Return an ordered view of other shards, with this sequence's features and classes.

        Args:
            data: As `files` in the constructor. The records may lack `y` and `sample_weight`.
        """
        original, options = self._ks_loader.source, self._ks_loader.options
        assert isinstance(original, RecordSource)
        opened = _open_shards(data, options, *self._ks_shard_options)
        selection, text = self._ks_recipe.for_other_shards(opened, original)
        source = self._source_of(opened, selection, {}, text)
        source.verbose = original.verbose
        columns = functools.partial(_feature_of_all, opened, selection.features, options.workers)
        return self._view_of_other(source, columns)

    @classmethod
    def _find_splits(cls, root: Any, options: dict[str, Any]) -> dict[str, Any]:
        return search_records(root, options.get("storage_options")).places()

    def _source_of(
        self, opened: ShardSet, selection: Selection, decoding: dict[str, Any], text: TextOptions
    ) -> RecordSource:
        if text.tokenizer is None:
            return self._make_source(opened, selection, decoding)
        return TokenizedRecords(opened, selection, decoding, text)

    def _make_source(
        self, opened: ShardSet, selection: Selection, image_options: dict[str, Any]
    ) -> RecordSource:
        return RecordSource(opened, selection, image_options)


def _open_shards(
    files: Any,
    options: Options,
    verbose: bool,
    check_crc: bool,
    inflate_limit: int,
    storage_options: dict[str, Any] | None,
) -> ShardSet:
    run = functools.partial(
        index_in_parallel,
        workers=options.workers,
        processes=options.use_multiprocessing,
        verbose=verbose,
    )
    return ShardSet(
        files,
        run,
        tolerate_damage=options.on_error == "skip",
        check_crc=check_crc,
        inflate_limit=inflate_limit,
        storage_options=storage_options,
    )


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
