"""Batches in the form that a backend's step takes, with no copy and no pipeline in between.

A tensor that shares an array's memory holds on to that array, and a worker gets its buffer back
only when the last such array is gone. Only `fresh` batches are shared: those that a worker has just
made, and that nobody else has seen. Any other may be a user's own, and is copied.
"""

import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import numpy as np

from keras_stream._util.trees import Array, Tree, TreePath, leaves_with_paths, map_with_paths
from keras_stream.bridge.backends import is_in_x64_mode
from keras_stream.bridge.keras_hook import Stepping
from keras_stream.workers.memory import ALIGNMENT, SMALLEST_LENT, aligned_copy

_BATCHES_AHEAD = 2
_traced: weakref.WeakKeyDictionary[Callable[..., Any], list[Tree]] = weakref.WeakKeyDictionary()


def _can_share(leaf: Any) -> bool:
    if type(leaf) is not np.ndarray or leaf.nbytes < SMALLEST_LENT:
        return False
    is_plain_number = leaf.dtype.kind in "iuf" and leaf.dtype.isnative
    return is_plain_number and leaf.flags.c_contiguous and leaf.flags.writeable


# TensorFlow.


def suits_tensorflow(stepping: Stepping, signature: Tree) -> bool:
    """False where tf.data does more than pass batches on, or may: it also feeds devices."""
    import tensorflow as tf

    is_dense = all(type(spec) is tf.TensorSpec for _, spec in leaves_with_paths(signature))
    is_distributed = (
        tf.distribute.has_strategy()
        or stepping.model.distribute_strategy is not tf.distribute.get_strategy()
    )
    is_on_cpu = all(device.device_type == "CPU" for device in tf.config.get_visible_devices())
    return stepping.takes_any_iterator and is_dense and is_on_cpu and not is_distributed


def for_tensorflow(
    batches: Iterator[Tree], stepping: Stepping, signature: Tree, fresh: bool, ahead: bool
) -> Iterator[Tree]:
    """Tensors of the signature's dtypes. With `ahead`, a thread makes them during the step."""
    import tensorflow as tf

    if stepping.traced_by_signature is not None:
        _trace(stepping.traced_by_signature, signature)
    dtypes = {path: spec.dtype for path, spec in leaves_with_paths(signature)}

    def to_tensor(path: TreePath, leaf: Any) -> Any:
        dtype = dtypes[path]
        if dtype is tf.string:
            return tf.convert_to_tensor(leaf, dtype)
        array = np.asarray(leaf, dtype.as_numpy_dtype)
        if array.dtype.kind not in "iuf" or not array.size:
            return tf.constant(array)
        # TensorFlow aborts the process on memory that is not aligned.
        if not (fresh and _can_share(array)) or array.ctypes.data % ALIGNMENT:
            array = aligned_copy(array)
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())

    tensors = (map_with_paths(to_tensor, batch) for batch in batches)
    yield from _read_ahead(tensors) if ahead else tensors
    # Keras takes only this for an early end. After a plain one, it would look for a step's result.
    raise tf.errors.OutOfRangeError(None, None, "The pass has no more batches.")


def _trace(function: Callable[..., Any], signature: Tree) -> None:
    """Trace a step with the signature's open axes, so that this one graph serves every batch."""
    import tensorflow as tf

    traced = _traced.setdefault(function, [])
    if signature not in traced:
        step = tf.function(lambda batch: function(iter([batch])), autograph=False)
        step.get_concrete_function(signature)
        traced.append(signature)


def _read_ahead(batches: Iterator[Tree]) -> Iterator[Tree]:
    pool = ThreadPoolExecutor(1, "keras_stream read-ahead")
    read_next = functools.partial(pool.submit, next, batches, None)
    try:
        waiting = deque(read_next() for _ in range(_BATCHES_AHEAD))
        while (batch := waiting.popleft().result()) is not None:
            waiting.append(read_next())
            yield batch
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


# JAX.


def suits_jax(stepping: Stepping) -> bool:
    """True if the step can take NumPy arrays as they are. On a device, Keras transfers ahead."""
    import jax

    model = stepping.model
    is_compiled = model.jit_compile and not (model.run_eagerly or jax.config.jax_disable_jit)
    is_on_cpu = jax.default_backend() == "cpu" and keras.distribution.distribution() is None
    return stepping.takes_any_iterator and is_compiled and is_on_cpu and not is_in_x64_mode()


# PyTorch.


def suits_torch() -> bool:
    """False under `ModelParallel`, where Keras lays each batch out over the devices."""
    distribution = keras.distribution.distribution()
    return distribution is None or type(distribution) is keras.distribution.DataParallel


def for_torch(batches: Iterator[Tree], fresh: bool) -> Iterator[Tree]:
    """Tensors as Keras's `DataLoader` would give them, on the model's device."""
    import torch

    # A `DataLoader` draws its seed here. So either way, the model gets the same random numbers.
    torch.empty((), dtype=torch.int64).random_()

    @functools.cache
    def form_of(dtype: np.dtype[Any]) -> Any:
        """An empty tensor with the dtype and device that Keras would choose."""
        return keras.ops.convert_to_tensor(np.empty(0, dtype))

    def to_tensors(part: Tree, shared: list[Array]) -> Any:
        if type(part) is np.ndarray and part.dtype.kind in "biuf" and part.dtype.isnative:
            # A model may write into one part, which must not change another.
            if fresh and _can_share(part) and not any(np.may_share_memory(part, a) for a in shared):
                shared.append(part)
            else:
                part = part.copy()
            return torch.from_numpy(part).to(form_of(part.dtype))
        if isinstance(part, tuple):
            return [to_tensors(branch, shared) for branch in part]
        if isinstance(part, Mapping):
            return {key: to_tensors(branch, shared) for key, branch in part.items()}
        return None if part is None else keras.ops.convert_to_tensor(part)

    return (to_tensors(batch, []) for batch in batches)
