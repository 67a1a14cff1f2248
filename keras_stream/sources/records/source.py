"""One record per sample."""

import functools
import os
from typing import Any

from keras_stream._util.digest import digest_of
from keras_stream._util.signatures import VERSION_1, Signature
from keras_stream._util.trees import Array, Tree, leaves, leaves_with_paths
from keras_stream.columns.fields import Field
from keras_stream.columns.media_fields import Images
from keras_stream.columns.plan import Plan
from keras_stream.columns.selection import Selection
from keras_stream.columns.source import LENGTH_SUFFIX, RowSource
from keras_stream.formats.tfrecord.columns import RecordColumns
from keras_stream.formats.tfrecord.feature import Feature
from keras_stream.formats.tfrecord.messages import Example
from keras_stream.formats.tfrecord.store import RecordStore
from keras_stream.source import CacheSpace
from keras_stream.storage.paths import content_signature, files_signature


class RecordSource(RowSource):
    """The records of some shards, with their features as columns."""

    store: RecordStore

    def __init__(
        self,
        columns: RecordColumns,
        selection: Selection,
        decoding: dict[str, Any],
    ) -> None:
        opened = columns.opened
        super().__init__(Plan(columns, selection), decoding, opened.catalog.tolerant, True)
        self.shards, self._check_crc = opened.shards, opened.check_crc
        for path, field in leaves_with_paths(self.fields):
            column = self.store.columns.get(field.column)
            if column and None in column.form.shape[1:] and not isinstance(field, Images):
                # The lists within one record are padded as it is decoded.
                decoder = column.decoder
                decoder.pad_value = field.parts[path].fill(
                    [selection.pad_value], path, decoder.dtype
                )

    @property
    def features(self) -> dict[str, Feature]:
        """What the records store, for each feature that is read."""
        return {name: column.feature for name, column in self.store.columns.items()}

    def example(self, index: int) -> Example:
        return self.store.reader.example(index)

    def signature(self) -> Signature:
        storage, paths = self.shards.storage, self.shards.paths
        has_labels = bool(leaves(self.tree[1:]))
        return {
            "kind": "records",
            "files": files_signature(storage, paths),
            "features": self._stored_names(),
            "labels": content_signature(storage, paths) if has_labels else None,
            **({"impute": self.fitting()} if self.fitting() else {}),
            "class_names": self.class_names,
            VERSION_1: {"paths": paths},
        }

    def _stored_names(self) -> Tree:
        """The features as resume state lists them: with a length for each free first axis."""
        x, y, weight = self.tree
        if self.has_lengths:
            free = filter(_has_free_first_axis, leaves(self.fields))
            names = [f"{field.column}{LENGTH_SUFFIX}" for field in free]
            x = x | {name: name for name in names}
        return x, y, weight

    def _stored_space(self) -> CacheSpace:
        folder = self.shards.storage.identify(os.path.dirname(self.shards.paths[0]))
        reader = self.store.reader
        return CacheSpace(folder, digest_of((reader.decoders, reader.recodes, self._check_crc)))

    def _stored_keys(self, indices: Array) -> list[bytes]:
        versions, shards = self._shard_versions, self.shards.shard_of(indices)
        numbers = indices - self.shards.firsts[shards]
        places = zip(numbers.tolist(), shards.tolist(), strict=True)
        return [b"%d %b" % (number, versions[shard]) for number, shard in places]

    @functools.cached_property
    def _shard_versions(self) -> list[bytes]:
        # The whole path, since shards in two folders may share their name, size and times.
        paths = map(self.shards.storage.identify, self.shards.paths)
        return [b"%a\0%a" % pair for pair in zip(paths, self.shards.stamps, strict=True)]


def _has_free_first_axis(field: Field) -> bool:
    if isinstance(field, Images):
        return (*field.list_shape, *field.image_shape)[0] is None
    return any(0 in part.varying for part in field.parts.values())
