"""Opens a set of shards: finds the files, indexes them and pools what is known about them."""

import dataclasses
import os
import re
from collections import defaultdict
from typing import Any

from keras_stream._util.checks import check_flag, check_integer, counted, in_bytes, some_of
from keras_stream._util.trees import Shape
from keras_stream.errors import DataError, Fix, MissingFileError, warn
from keras_stream.formats.tfrecord.feature import Feature, Schema, decode_schema
from keras_stream.formats.tfrecord.index import IndexedShard, index_shards
from keras_stream.formats.tfrecord.inference import FeatureCatalog, common_shape
from keras_stream.formats.tfrecord.shards import Shards
from keras_stream.formats.tfrecord.stats import FeatureStats
from keras_stream.formats.tfrecord.tfds import read_tfds
from keras_stream.formats.tfrecord.writer import check_not_half_published
from keras_stream.source import ParallelMap
from keras_stream.storage.choice import storage_for
from keras_stream.storage.derived import CopyLimit, DerivedFiles
from keras_stream.storage.listing import as_path
from keras_stream.storage.local import is_subfolder
from keras_stream.storage.numbered import check_not_empty, check_shards
from keras_stream.storage.odd_files import is_litter
from keras_stream.storage.patterns import as_patterns, expand
from keras_stream.storage.split_names import refuse_splits, split_of
from keras_stream.storage.split_search import SplitSearch, holds

# What lies beside shards in a folder.
_NOT_SHARDS = re.compile(
    r".*\.(json|txt|md|csv|tsv|ya?ml|pbtxt|idx|index|crc|py|ipynb|log|sh)|_SUCCESS|README|LICENSE",
    re.IGNORECASE,
)
_NAMED_AS_SHARD = re.compile(r"\.(tf)?rec|-of-\d+", re.IGNORECASE)


class ShardSet:
    """The indexed shards that `files` names, with what is known about their features."""

    def __init__(
        self,
        files: Any,
        parallel_map: ParallelMap,
        *,
        tolerate_damage: bool = False,
        check_crc: bool = True,
        inflate_limit: int | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        check_flag("check_crc", check_crc)
        if inflate_limit is not None:
            check_integer("inflate_limit", inflate_limit, 0)
        patterns = as_patterns(files)
        self._storage = storage = storage_for(patterns[0], storage_options, patterns)
        paths = expand(storage, patterns, self._shards_in)
        check_not_half_published(storage, paths)
        check_shards(storage, patterns, paths, tolerate_damage)
        limit = CopyLimit(inflate_limit)
        indexed = index_shards(storage, paths, check_crc, limit, parallel_map, tolerate_damage)
        # With fewer records than shards, some must stay empty.
        if any(shard.index.examples > 1 for shard in indexed):
            empty = (shard.path for shard in indexed if not shard.stamp[0])
            check_not_empty(patterns, empty, tolerate_damage)
        stamps = [(shard.identity, shard.stamp) for shard in indexed]
        self.copies = DerivedFiles.of_group(stamps, by_folder=True)
        """Keeps facts about these shards as a whole."""
        self.check_crc = check_crc
        self.shards = Shards(storage, indexed)
        self._check(indexed, tolerate_damage)
        self.class_names: dict[str, list[str]] = {}
        self.usual_shapes: list[dict[str, Shape]] = [{}] * len(indexed)
        """For each shard of ours, the shapes that its records have unless they say otherwise."""
        self.catalog = FeatureCatalog(
            _pooled(indexed),
            sum(shard.index.examples for shard in indexed),
            {},
            tolerant=tolerate_damage,
        )
        self._adopt_schema(indexed)
        if self.shards.in_place:
            _warn_of_slow_reads(self.shards, limit, inflate_limit)

    def _shards_in(self, folder: str) -> list[str]:
        with self._storage.scan(folder) as entries:
            listed = {entry.name: is_subfolder(entry) for entry in entries}
        names = sorted(
            name
            for name, is_folder in listed.items()
            if not (is_folder or is_litter(name) or _NOT_SHARDS.fullmatch(name))
        )
        if not names:
            refuse_splits(folder, [name for name, is_folder in listed.items() if is_folder])
            raise MissingFileError(
                f"Found no shards in {folder!r}. It holds {some_of(sorted(listed))}. Subfolders "
                'are read only through a pattern such as "folder/**/*.tfrecord".'
            )
        for name in sorted(name for name, is_folder in listed.items() if is_folder):
            below = self._storage.join(folder, name)
            is_apart = is_litter(name) or split_of(name)
            if not is_apart and holds(self._storage, below, is_named_as_shard):
                raise DataError(
                    f"{folder!r} holds shards, and so does its subfolder {name!r}. Name those to "
                    'read with a pattern, such as "folder/*.tfrecord" or "folder/**/*.tfrecord".'
                )
        return [self._storage.join(folder, name) for name in names]

    def _check(self, indexed: list[IndexedShard], tolerate_damage: bool) -> None:
        usable = any(shard.index.examples for shard in indexed)
        for shard in indexed:
            if shard.index.unusable and not (tolerate_damage and usable and shard.index.problems):
                raise DataError(
                    f"{shard.path!r} {shard.index.unusable}. Name the shards with a quoted pattern "
                    "that leaves it out."
                )
        problems = self.shards.problems
        if problems and not (tolerate_damage and usable):
            first = min(problems)
            raise DataError(
                f"{self.shards.paths[self.shards.shard_of(first)]!r}, {self.shards.place(first)}: "
                f"{problems[first]}. Damaged places in all: {len(problems):,}. To mend them, "
                "copy or write the file again.",
                Fix("on_error", '"skip"', "to read the intact records"),
            )
        if not usable:
            raise DataError(f"There are no records in {some_of(self.shards.paths)}.")

    def _adopt_schema(self, indexed: list[IndexedShard]) -> None:
        catalog = self.catalog
        texts = {
            shard.index.schema: shard.path for shard in reversed(indexed) if shard.index.schema
        }
        schemas = {text: decode_schema(text, path) for text, path in texts.items()}
        # Damage may have taken a shard's schema with it; an intact shard without one is foreign.
        bare = [
            shard.path
            for shard in indexed
            if shard.index.examples and not (shard.index.schema or shard.index.problems)
        ]
        if schemas and bare:
            catalog.stored_in = next(iter(texts.values()))
            warn(
                f"{catalog.stored_in!r} stores its dtypes, but {some_of(bare)} do not. "
                "They are read as having the same ones."
            )
        if schemas:
            agreed = _agree({texts[text]: schema for text, schema in schemas.items()})
            catalog.stored, self.class_names = agreed[:2]
            catalog.stored_in, catalog.by_our_writer = min(texts.values()), True
            shapes = {text: _array_shapes(schema) for text, schema in schemas.items()}
            usual = next(iter(shapes.values()))
            self.usual_shapes = [shapes.get(shard.index.schema or "", usual) for shard in indexed]
            return
        folders = {os.path.dirname(shard.path) for shard in indexed}
        description = self._storage.join(min(folders), "features.json")
        if len(folders) == 1 and self._storage.has_optional(description):
            schema = read_tfds(self._storage, description)
            catalog.stored, self.class_names, catalog.packings = schema
            catalog.stored_in = description
            for name, packing in schema.packings.items():
                if packing.values in catalog.stats:
                    catalog.stats[name] = catalog.stats[packing.values]


def _pooled(indexed: list[IndexedShard]) -> dict[str, FeatureStats]:
    pooled: dict[str, FeatureStats] = defaultdict(FeatureStats)
    for shard in indexed:
        for name, stored in shard.index.features.items():
            pooled[name].merge(FeatureStats.from_json(stored, shard.path))
    for shard in indexed:
        if not shard.index.examples:
            continue
        for name in pooled.keys() - shard.index.features.keys():
            pooled[name].missing_at = pooled[name].missing_at or [shard.path, 0]
    return dict(pooled)


def _array_shapes(schema: Schema) -> dict[str, Shape]:
    features = schema.features.items()
    return {name: feature.shape for name, feature in features if feature.encoding != "image"}


def _form(feature: Feature) -> str:
    return f"{feature.dtype} of rank {len(feature.shape)} ({feature.encoding or 'plain'})"


def _agree(schemas: dict[str, Schema]) -> Schema:
    """One schema for shards from several writers. Sizes may differ; types and classes may not."""
    merged = Schema({}, {})
    origins: dict[str, str] = {}
    for path, schema in schemas.items():
        for name, feature in schema.features.items():
            known = merged.features.setdefault(name, feature)
            origin = origins.setdefault(name, path)
            if _form(known) != _form(feature):
                raise DataError(
                    f"Feature {name!r} is {_form(known)} in {origin!r} but {_form(feature)} in "
                    f"{path!r}. Read them apart, or write them again."
                )
            shape = common_shape([known.shape, feature.shape])
            merged.features[name] = dataclasses.replace(known, shape=shape)
            names = schema.class_names.get(name)
            if names and merged.class_names.setdefault(name, names) != names:
                raise DataError(
                    f"The numbers in {name!r} mean different classes in {origin!r} and {path!r}."
                )
    return merged


def is_named_as_shard(name: str) -> bool:
    return bool(_NAMED_AS_SHARD.search(name)) and not _NOT_SHARDS.fullmatch(name)


def search_records(root: Any, storage_options: Any) -> SplitSearch:
    path = as_path("root", root)
    return SplitSearch(path, storage_for(path, storage_options), "shard", is_named_as_shard)


def _warn_of_slow_reads(shards: Shards, limit: CopyLimit, inflate_limit: int | None) -> None:
    if shards.in_place_bytes <= limit.room():
        cause = "but the cache folder cannot be written to."
    elif limit.total() == inflate_limit:
        cause = f"past `inflate_limit={inflate_limit:,}`."
    else:
        cause = f"past {limit.explain()}"
    warn(
        f"{counted(len(shards.in_place), 'compressed shard')} would take "
        f"{in_bytes(shards.in_place_bytes)} inflated, {cause} They are read in place instead. The "
        f"shuffle stays exact, but a random read inflates up to {in_bytes(shards.spacing)}, which "
        "is slow. Shards that `keras-stream pack` has rewritten need no copy."
    )
