"""A sequence as a `tf.data.Dataset`, for `tf.distribute`."""

import dataclasses
import json
import operator
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_stream._util.trees import (
    Array,
    Tree,
    TreePath,
    leaves,
    leaves_with_paths,
    map_leaves,
    map_with_paths,
)
from keras_stream.bridge.dataset import LoaderDataset, for_keras, with_loader
from keras_stream.bridge.hosts import HostFacts, compare_facts
from keras_stream.bridge.outlets import Outlet
from keras_stream.errors import ArgumentError
from keras_stream.loader.parent.loader import Loader, loader_of
from keras_stream.order.shares import Hosts, names_digest


def to_tf_dataset(seq: LoaderDataset, strategy: Any) -> Any:
    loader, strategy = loader_of(seq), strategy or tf.distribute.get_strategy()
    if not loader.random:  # Its shapes are fixed now, and must be those that a model gets.
        loader = loader.view(mode=dataclasses.replace(loader.mode, centres_crops=True))
        seq = with_loader(seq, loader) if loader.pipeline is not loader_of(seq).pipeline else seq
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        cluster = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster", {})
        if sum(map(len, cluster.values())) > 1 and loader.options.num_shards is None:
            raise ArgumentError(
                "TF_CONFIG names several workers, and each would read all the data. Call "
                "`to_tf_dataset` inside `strategy.scope()`, or pass it the strategy."
            )
        return _dataset(seq, 1)

    def share(context: Any) -> Any:
        total, own = context.num_input_pipelines, context.input_pipeline_id
        if loader.options.num_shards is not None and loader.hosts[:2] != (total, own):
            raise ArgumentError(
                f"This is worker {own} of {total}. Leave `num_shards` and `shard_index` out."
            )
        devices = context.num_replicas_in_sync // total
        hosts = Hosts(total, own, "tf.distribute", equal_sizes=devices > 1, devices=devices)
        return _dataset(with_loader(seq, loader.shared_out(hosts)), devices)

    digest = names_digest(loader.source, loader.samples)
    own = HostFacts(digest, len(loader.samples), loader.options.batch_size or 1)
    facts = tf.constant(np.array([own], np.uint64).view(np.int64))
    per_replica = strategy.experimental_distribute_values_from_function(lambda _: facts)
    compare_facts(strategy.gather(per_replica, axis=0).numpy().view(np.uint64).tolist())
    return strategy.distribute_datasets_from_function(share)


def _dataset(seq: LoaderDataset, parts: int) -> Any:
    """The dataset of one host. Each batch is cut into `parts`, one for each of its devices."""
    loader = loader_of(seq)
    signature = _signature(loader, parts)
    is_resumed = loader.passes.upcoming.is_begun
    # Otherwise the first pass is shorter, or wholly bad batches are left out.
    has_length = not is_resumed and (not loader.pipeline.skip or loader.hosts.total > 1)
    outlet = Outlet(seq, _has_full_batches(loader), is_resumed)

    def batches() -> Iterator[Tree]:
        for batch in outlet.batches():
            yield from [batch] if parts == 1 else _cut(batch, parts)

    dataset = tf.data.Dataset.from_generator(batches, output_signature=signature)
    if has_length:
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(len(seq) * parts))
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    dataset = dataset.prefetch(parts).with_options(options)
    outlet.attach_to(dataset)
    return dataset


def _has_full_batches(loader: Loader) -> bool:
    batches = loader.batches
    shares = (batches.share, batches.of(loader.passes.upcoming).share)
    are_full = all(share.used == share.steps * batches.batch_size for share in shares)
    return are_full and loader.options.on_error == "raise"


def _cut(batch: Tree, parts: int) -> list[Tree]:
    size = len(leaves(batch)[0]) // parts
    cuts = (operator.itemgetter(slice(at * size, (at + 1) * size)) for at in range(parts))
    return [map_leaves(cut, batch) for cut in cuts]


def _signature(loader: Loader, parts: int) -> Tree:
    options, peeked = loader.options, loader.peek(2)
    last = {path: leaf.shape for path, leaf in leaves_with_paths(peeked[-1].values)}
    varying = {
        (path, axis + 1)
        for batch in peeked
        for path, axes in batch.varying_axes.items()
        for axis in axes
    }
    pads = loader.pipeline.pads and not loader.source.fixed_shapes
    full = _has_full_batches(loader)

    def spec(path: TreePath, leaf: Array) -> Any:
        sizes: list[int | None] = [
            None if (path, axis) in varying or size != last[path][axis] else size
            for axis, size in enumerate(leaf.shape)
        ]
        if pads and not varying and leaf.ndim > 1:
            sizes[1] = None  # No length has been seen to vary yet, but one may.
        sizes[0] = len(leaf) // parts if full else None
        dtype = tf.string if leaf.dtype.hasobject else tf.as_dtype(leaf.dtype)
        return tf.TensorSpec(sizes if options.batch_size else sizes[1:], dtype)

    return map_with_paths(spec, for_keras(peeked[0]))
