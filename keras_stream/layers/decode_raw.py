"""Bytes to typed tensors, on the device."""

import importlib
import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_stream._util.checks import check_choice
from keras_stream._util.dtypes import STRING, as_dtype, dtype_name
from keras_stream._util.trees import Shape
from keras_stream.bridge.backends import NARROWED, narrows_64_bits
from keras_stream.errors import ArgumentError
from keras_stream.formats.tfrecord.feature import Feature, check_shape
from keras_stream.formats.tfrecord.inference import explain_byte_count


def dtype_on_device(dtype: str) -> str:
    return NARROWED.get(dtype, dtype) if narrows_64_bits() else dtype


def reinterpret(data: Any, dtype: str) -> Any:
    """Read the last axis of a uint8 tensor, one value's little-endian bytes, as that value.

    Where the backend has no 64-bit types, floats are rounded to 32 bits, and integers give their
    low half: the caller must know that they fit.
    """
    size = as_dtype(dtype).itemsize
    if dtype == "bool":
        return ops.not_equal(data[..., 0], 0)
    if dtype.startswith("complex"):
        half = f"float{size * 4}"
        real = reinterpret(data[..., : size // 2], half)
        imaginary = reinterpret(data[..., size // 2 :], half)
        return _complex(real, imaginary)
    if dtype_on_device(dtype) == dtype:
        return _bitcast(data, dtype)
    if dtype != "float64":
        return _bitcast(data[..., :4], NARROWED[dtype])
    if keras.backend.backend() == "torch":
        return _bitcast(data, dtype).float()
    return _round_to_float32(_bitcast(data[..., 4:], "uint32"), _bitcast(data[..., :4], "uint32"))


def _bitcast(data: Any, dtype: str) -> Any:
    backend = keras.backend.backend()
    one_byte = as_dtype(dtype).itemsize == 1
    if backend == "torch":
        import torch

        # A fresh copy, because a view of wider values must be aligned.
        flat = data.clone(memory_format=torch.contiguous_format).reshape(-1)
        return flat.view(getattr(torch, dtype)).reshape(data.shape[:-1])
    data = data[..., 0] if one_byte else data
    if backend == "jax":
        import jax

        return jax.lax.bitcast_convert_type(data, dtype)
    import tensorflow as tf

    return tf.bitcast(data, dtype)


def _complex(real: Any, imaginary: Any) -> Any:
    backend = keras.backend.backend()
    module = importlib.import_module("jax.lax" if backend == "jax" else backend)
    return module.complex(real, imaginary)


def _round_to_float32(high: Any, low: Any) -> Any:
    """Round the two halves of a float64 to the nearest float32, ties to even, on JAX."""
    import jax
    import jax.numpy as jnp

    exponent = ((high >> 20) & 0x7FF).astype("int32") - (1023 - 127)
    # The leading 1, the first 25 bits of the fraction, and in the last whether any other is set.
    fraction = (((high & 0xFFFFF) | 0x100000) << 5) | (low >> 27) | ((low & 0x7FFFFFF) != 0)
    # Below the normal range the leading 1 becomes part of the fraction, and more bits drop out.
    dropped = jnp.clip(3 - exponent, 2, 28).astype("uint32")
    kept = fraction >> dropped
    rest = fraction & ((1 << dropped) - 1)
    half = 1 << (dropped - 1)
    kept += (rest > half) | ((rest == half) & ((kept & 1) == 1))
    bits = (jnp.clip(exponent - 1, 0, 254).astype("uint32") << 23) + kept
    bits = jnp.minimum(bits, 0x7F800000)
    is_nan = (exponent == 2047 - (1023 - 127)) & (((high & 0xFFFFF) | low) != 0)
    sign = (high >> 31) << 31
    bits = jnp.where(is_nan, jnp.uint32(0x7FC00000), bits) | sign
    return jax.lax.bitcast_convert_type(bits, "float32")


def reshape_rows(x: Any, shape: Shape) -> Any:
    """Reshape each row of a batch. One size may be `None`."""
    return ops.reshape(x, (ops.shape(x)[0], *(-1 if size is None else size for size in shape)))


@keras.saving.register_keras_serializable(package="keras_stream")
class DecodeRaw(keras.layers.Layer):  # type: ignore[misc]
    """Reinterprets a batch of uint8 bytes as a typed tensor, on every backend.

    Where Keras runs without 64-bit types (JAX and PyTorch, by default), float64 is rounded to the
    nearest float32, and 64-bit integers are refused.

    Args:
        dtype: The type that the bytes hold.
        shape: The shape of one sample. One size may be `None`.
        byte_order: `"little"` or `"big"`.

    Example:

    ```python
    data = np.float32([[1.5, -2.0]]).view("uint8")
    ks.layers.DecodeRaw("float32", (2,))(data)  # [[1.5, -2.0]]
    ```
    """

    def __init__(
        self,
        dtype: Any,
        shape: Sequence[int | None] | int = (None,),
        byte_order: str = "little",
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.stored_dtype = dtype_name(dtype)
        self.shape = check_shape(shape)
        self.byte_order = byte_order
        check_choice("byte_order", byte_order, ("little", "big"))
        if self.stored_dtype == STRING or self.shape.count(None) > 1:
            raise ArgumentError(
                "DecodeRaw needs a number type and a shape with at most one None. "
                f"Received: dtype={dtype!r}, shape={shape!r}."
            )
        if "int64" in self.stored_dtype and narrows_64_bits():
            raise ArgumentError(
                f"{keras.backend.backend()} runs without 64-bit integers here, so DecodeRaw would "
                f"wrap large {self.stored_dtype} values. Store 32-bit integers, turn on the "
                "backend's 64-bit mode, or use TFRecordLayer, which checks the range."
            )

    def compute_output_spec(self, inputs: Any) -> Any:
        return keras.KerasTensor(
            (inputs.shape[0], *self._shape_for(inputs)), dtype_on_device(self.stored_dtype)
        )

    def call(self, inputs: Any) -> Any:
        shape = self._shape_for(inputs)
        size = as_dtype(self.stored_dtype).itemsize
        if self.byte_order == "big":
            parts = 2 if self.stored_dtype.startswith("complex") else 1
            inputs = ops.flip(reshape_rows(inputs, (None, size // parts)), axis=-1)
        return reinterpret(reshape_rows(inputs, (*shape, size)), self.stored_dtype)

    def _shape_for(self, inputs: Any) -> Shape:
        dtype = keras.backend.standardize_dtype(inputs.dtype)
        sizes = tuple(inputs.shape)[1:]
        if dtype != "uint8" or not sizes:
            raise ArgumentError(
                f"DecodeRaw takes a batch of uint8 bytes. Received {dtype} of shape "
                f"{tuple(inputs.shape)}. Start the model with `keras.Input((bytes,), "
                f'dtype="uint8")`.'
            )
        if None in sizes:
            return self.shape
        if problem := explain_byte_count(math.prod(sizes), Feature(self.stored_dtype, self.shape)):
            raise ArgumentError(f"The input of DecodeRaw does not fit: {problem}.")
        known = math.prod(filter(None, self.shape)) * as_dtype(self.stored_dtype).itemsize
        return tuple(math.prod(sizes) // known if size is None else size for size in self.shape)

    def get_config(self) -> dict[str, Any]:
        own = {"dtype": self.stored_dtype, "shape": self.shape, "byte_order": self.byte_order}
        return {**super().get_config(), **own}
