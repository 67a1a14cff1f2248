"""Python batches as a `tf.data.Dataset`, at less cost than with `from_generator`.

TensorFlow spends milliseconds on each function of a data set in every epoch, so there are few.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

# Keras reads one pass at a time, and makes the iterator for the next one early.
_OPEN_PASSES = 2
_PREFETCHED_BATCHES = 2


def dataset_from(
    new_pass: Callable[[], Iterator[Any]], signature: Any, passes: dict[int, Iterator[Any]]
) -> Any:
    """A data set that calls `new_pass` for each of its iterators, and keeps the result in `passes`.

    The caller empties `passes` when it is done, because TensorFlow lets go only much later.
    """
    # The autotuner's buffer ignores bytes, and its thread can hold up an epoch's end for long.
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    return _pulled(new_pass, signature, passes).prefetch(_PREFETCHED_BATCHES).with_options(options)


def _pulled(
    new_pass: Callable[[], Iterator[Any]], signature: Any, passes: dict[int, Iterator[Any]]
) -> Any:
    specs = tf.nest.flatten(signature)
    if not all(type(spec) is tf.TensorSpec and spec.shape.rank for spec in specs):
        return tf.data.Dataset.from_generator(new_pass, output_signature=signature)
    dtypes = [spec.dtype.as_numpy_dtype for spec in specs]
    no_rows = [
        np.zeros([size or 0 for size in spec.shape], dtype)
        for spec, dtype in zip(specs, dtypes, strict=True)
    ]
    numbers = itertools.count(1)

    def pull(number: Any) -> list[Any]:
        """The number of the pass, whether it has another batch, and the parts of that batch.

        Each iterator keeps the number of its pass, so an abandoned one takes from no other.
        """
        if not number:
            number = next(numbers)
            passes[number] = new_pass()
            passes.pop(number - _OPEN_PASSES, None)
        batch = next(passes.get(int(number), iter(())), None)
        if batch is None:
            return [np.int64(number), np.False_, *no_rows]
        tf.nest.assert_same_structure(signature, batch, check_types=False)
        return [np.int64(number), np.True_, *map(np.asarray, tf.nest.flatten(batch), dtypes)]

    def step(number: Any, _: Any) -> Any:
        types = [tf.int64, tf.bool, *(spec.dtype for spec in specs)]
        number, more, *parts = tf.numpy_function(pull, [number], types)
        number.set_shape(())
        more.set_shape(())
        checked = map(tf.ensure_shape, parts, (spec.shape for spec in specs))
        return number, (more, tf.nest.pack_sequence_as(signature, list(checked)))

    as_it_is = tf.autograph.experimental.do_not_convert
    endless = tf.data.Dataset.range(1 << 62).scan(np.int64(0), as_it_is(step))
    return endless.take_while(as_it_is(lambda more, _: more)).map(as_it_is(lambda _, batch: batch))
