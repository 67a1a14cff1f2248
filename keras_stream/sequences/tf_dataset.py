"""A sequence as a `tf.data.Dataset`, for `tf.distribute`."""

import json
import operator
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_stream._util.trees import (
    Array,
    Path,
    Tree,
    leaves,
    leaves_with_paths,
    map_leaves,
    map_with_paths,
)
from keras_stream.errors import ArgumentError
from keras_stream.order.shares import Hosts, names_digest
from keras_stream.sequences.bridge import Bridge
from keras_stream.sequences.hosts import compare_facts


def to_tf_dataset(seq: Bridge, strategy: Any) -> Any:
    strategy = strategy or tf.distribute.get_strategy()
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        cluster = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster", {})
        if sum(map(len, cluster.values())) > 1 and seq._options.num_shards is None:
            raise ArgumentError(
                "TF_CONFIG names several workers, and each would read all the data. Call "
                "`to_tf_dataset` inside `strategy.scope()`, or pass it the strategy."
            )
        return _dataset(seq, 1)

    def share(context: Any) -> Any:
        total, own = context.num_input_pipelines, context.input_pipeline_id
        if seq._options.num_shards is not None and seq._hosts[:2] != (total, own):
            raise ArgumentError(
                f"This is worker {own} of {total}. Leave `num_shards` and `shard_index` out."
            )
        devices = context.num_replicas_in_sync // total
        hosts = Hosts(total, own, "tf.distribute", equal_sizes=devices > 1, devices=devices)
        return _dataset(seq._view(seq._samples, ordered=False, hosts=hosts), devices)

    own = [names_digest(seq._source, seq._samples), len(seq._samples), seq._options.batch_size or 1]
    facts = tf.constant(np.array([own], np.uint64).view(np.int64))
    per_replica = strategy.experimental_distribute_values_from_function(lambda _: facts)
    compare_facts(strategy.gather(per_replica, axis=0).numpy().view(np.uint64).tolist())
    return strategy.distribute_datasets_from_function(share)


def _dataset(seq: Bridge, parts: int) -> Any:
    """With `parts`, each batch is cut into one for each of the host's devices."""

    def batches() -> Iterator[Tree]:
        for batch in seq:
            yield from [batch] if parts == 1 else _cut(batch, parts)

    dataset = tf.data.Dataset.from_generator(batches, output_signature=_signature(seq, parts))
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    known = tf.data.experimental.assert_cardinality(len(seq) * parts)
    return dataset.apply(known).prefetch(parts).with_options(options)


def _cut(batch: Tree, parts: int) -> list[Tree]:
    size = len(leaves(batch)[0]) // parts
    cuts = (operator.itemgetter(slice(at * size, (at + 1) * size)) for at in range(parts))
    return [map_leaves(cut, batch) for cut in cuts]


def _signature(seq: Bridge, parts: int) -> Tree:
    options, plan, peeked = seq._options, seq._plan, seq._peek(2)
    shapes = [{path: leaf.shape for path, leaf in leaves_with_paths(batch)} for batch, _ in peeked]
    varying = {
        (p, axis + 1)
        for _, it in peeked
        for p, axes in seq._varying_axes(it).items()
        for axis in axes
    }
    pads = (options.pad_to_largest or seq._source.pads) and not seq._source.fixed_shapes
    full = plan.used == plan.steps * (options.batch_size or 1) and options.on_error == "raise"

    def spec(path: Path, leaf: Array) -> Any:
        sizes: list[int | None] = [
            None if (path, axis) in varying or size != shapes[-1][path][axis] else size
            for axis, size in enumerate(leaf.shape)
        ]
        if pads and not varying and leaf.ndim > 1:
            sizes[1] = None  # No length has been seen to vary yet, but one may.
        sizes[0] = len(leaf) // parts if full else None
        dtype = tf.string if leaf.dtype.hasobject else tf.as_dtype(leaf.dtype)
        return tf.TensorSpec(sizes if options.batch_size else sizes[1:], dtype)

    return map_with_paths(spec, peeked[0][0])
