"""Scaling inside the model."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_stream._util.checks import check_choice, check_flag, check_integer, some_of, suggestion
from keras_stream._util.progress import progress_bar
from keras_stream._util.trees import Array
from keras_stream.bridge.dataset import with_loader
from keras_stream.errors import ArgumentError, DataError
from keras_stream.loader.parent.loader import loader_of
from keras_stream.loader.parent.views import each_once
from keras_stream.sequences.stream import StreamSequence

# Values per step, so that the float64 copy stays small whatever the batch size.
_CHUNK = 1 << 18


class Moments:
    """The running mean, deviation and range of each channel.

    It merges chunks by Chan's method, which does not cancel as a sum of squares does.
    """

    def __init__(self, channels: int) -> None:
        self.count = np.zeros(channels)
        self.mean = np.zeros(channels)
        self.low = np.full(channels, np.inf)
        self.high = np.full(channels, -np.inf)
        self._squares = np.zeros(channels)

    def update(self, values: Array) -> None:
        """Add an array whose last axis is the channels. NaN and infinities are ignored."""
        rows = values.reshape(-1, len(self.count))
        step = max(1, _CHUNK // len(self.count))
        for start in range(0, len(rows), step):
            self._merge(rows[start : start + step].T.astype(np.float64, order="C"))

    def _merge(self, chunk: Array) -> None:
        finite = np.isfinite(chunk)
        use = True if finite.all() else finite
        count = finite.sum(axis=1)
        mean = chunk.sum(axis=1, where=use) / np.maximum(count, 1)
        self.low = np.minimum(self.low, chunk.min(axis=1, where=use, initial=np.inf))
        self.high = np.maximum(self.high, chunk.max(axis=1, where=use, initial=-np.inf))
        squares = np.square(chunk - mean[:, None]).sum(axis=1, where=use)
        share = count / np.maximum(self.count + count, 1)
        shift = mean - self.mean
        self._squares += squares + shift * shift * self.count * share
        self.mean += shift * share
        self.count += count

    @property
    def std(self) -> Array:
        deviation: Array = np.sqrt(self._squares / np.maximum(self.count, 1))
        return deviation


_PRESETS: dict[str, dict[str, Any]] = {
    "unit": {"scale": 1 / 255},
    "symmetric": {"scale": 1 / 127.5, "mean": 1.0},
    "imagenet": {"scale": 1 / 255, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]},
    "caffe": {"mean": [103.939, 116.779, 123.68], "reverse_channels": True},
}
_FAMILIES = {
    "caffe": "ResNet50 ResNet101 ResNet152 VGG16 VGG19 resnet",
    "imagenet": "DenseNet121 DenseNet169 DenseNet201 densenet",
    "symmetric": "InceptionResNetV2 InceptionV3 MobileNet MobileNetV2 NASNetLarge NASNetMobile "
    "ResNet50V2 ResNet101V2 ResNet152V2 Xception nasnet resnet_v2",
    "": "ConvNeXtTiny ConvNeXtSmall ConvNeXtBase ConvNeXtLarge ConvNeXtXLarge convnext "
    "EfficientNetB0 EfficientNetB1 EfficientNetB2 EfficientNetB3 EfficientNetB4 EfficientNetB5 "
    "EfficientNetB6 EfficientNetB7 efficientnet EfficientNetV2B0 EfficientNetV2B1 "
    "EfficientNetV2B2 EfficientNetV2B3 EfficientNetV2S EfficientNetV2M EfficientNetV2L "
    "efficientnet_v2 MobileNetV3Small MobileNetV3Large mobilenet_v3",
}
"""The models and modules of `keras.applications`. The last ones scale their input themselves."""
_APPLICATIONS = {name: preset for preset, names in _FAMILIES.items() for name in names.split()}
_ADAPT_ROWS = 32


@keras.saving.register_keras_serializable(package="keras_stream")
class Normalize(keras.layers.Layer):  # type: ignore[misc]
    """Computes `(x * scale - mean) / std`, so that integers cross to the device as they are.

    The arithmetic is done in float32 or better, and only the result takes the layer's compute
    dtype, so 16-bit data is safe under `mixed_float16`.

    Args:
        scale: A number, such as `1 / 255`.
        mean: A number, or one per channel.
        std: A positive number, or one per channel.
        invert: Compute the inverse, to turn a model's output back into pixels.
        data_format: `"channels_last"` or `"channels_first"`; by default Keras's setting.
        reverse_channels: First turn RGB into BGR, as the "caffe" preset does.

    Example:

    ```python
    layer = ks.layers.Normalize(scale=1 / 255, mean=0.5, std=0.25)
    layer(np.array([[0, 255]], "uint8"))  # [[-2, 2]]
    ```
    """

    def __init__(
        self,
        scale: float = 1.0,
        mean: float | Sequence[float] = 0.0,
        std: float | Sequence[float] = 1.0,
        invert: bool = False,
        data_format: str | None = None,
        reverse_channels: bool = False,
        **kwargs: Any,
    ) -> None:
        # Autocast would round float input to 16 bits before it is scaled.
        kwargs["autocast"] = False
        super().__init__(**kwargs)
        self.data_format = data_format or keras.config.image_data_format()
        check_choice("data_format", self.data_format, ("channels_last", "channels_first"))
        check_flag("invert", invert)
        check_flag("reverse_channels", reverse_channels)
        if np.ndim(scale) or not _numbers("scale", scale):
            raise ArgumentError(f"`scale` must be one number other than 0. Received: {scale!r}.")
        self.scale = float(scale)
        self.invert = bool(invert)
        self.reverse_channels = bool(reverse_channels)
        self.supports_masking = True
        self._set_statistics(_numbers("mean", mean), _numbers("std", std))

    @classmethod
    def from_preset(cls, name: str, **kwargs: Any) -> Self:
        """Make the layer for 8-bit images that a pretrained model expects.

        Args:
            name: `"unit"` gives 0 to 1. `"symmetric"` (-1 to 1), `"imagenet"` and `"caffe"` equal
                the tf, torch and caffe modes of Keras's `preprocess_input`. The name of a model in
                `keras.applications`, such as `"ResNet50"` or `"mobilenet_v2"`, equals that model's
                `preprocess_input`. For EfficientNet, ConvNeXt and MobileNetV3 it changes no value.

        Example:

        ```python
        to_pixels = ks.layers.Normalize.from_preset("symmetric", invert=True)
        for_resnet = ks.layers.Normalize.from_preset("ResNet50")
        ```
        """
        return cls(**{**_preset(name), **kwargs})

    def adapt(self, data: Any, steps: int | None = None, verbose: bool = True) -> None:
        """Set `mean` and `std` per channel from `x * scale`, streaming in float64.

        NaN is ignored and a constant channel gets `std` 1. One of our sequences is read without
        padding, `augment` or `balance`, and its order is not disturbed.

        Args:
            data: A sequence, any other iterable of batches, or an array. Where x is a dict, one of
                its parts must be a row or an image, and the others single values.
            steps: Read only this many batches.
            verbose: Show progress.

        Example:

        ```python
        layer = ks.layers.Normalize()
        layer.adapt(seq)
        ```
        """
        if steps is not None:
            check_integer("steps", steps, 1, "None")
        batches, total = _batches(data, steps)
        moments = None
        with progress_bar("Adapting", "batches", total, verbose) as bar:
            for batch in batches:
                values = _input_of(batch)
                values = values[:, None] if values.ndim == 1 else values
                values = np.moveaxis(values, self._axis(values.ndim), -1)
                moments = moments or Moments(values.shape[-1])
                if values.shape[-1] != len(moments.count):
                    raise DataError(
                        f"`adapt` met batches with {len(moments.count)} and with "
                        f"{values.shape[-1]} channels under data_format={self.data_format!r}."
                    )
                moments.update(values)
                bar.update(1)
        if moments is None or not moments.count.any():
            raise DataError("`adapt` found no finite value in the data.")
        order = slice(None, None, -1 if self.reverse_channels else 1)
        std = np.where(moments.low < moments.high, moments.std * abs(self.scale), 1)
        self._set_statistics((moments.mean * self.scale)[order], std[order])

    @property
    def _is_8_bit_preset(self) -> bool:
        """True if it has the values of a preset, which are all made for pixels up to 255."""
        return not self.invert and any(
            self.scale == preset.get("scale", 1.0)
            and self._mean.tolist() == preset.get("mean", 0.0)
            and self._std.tolist() == preset.get("std", 1.0)
            for preset in _PRESETS.values()
        )

    @property
    def mean(self) -> Array:
        """The mean that is in use."""
        return self._in_use(self._mean, 0) * self.scale if self.built else self._mean.copy()

    @property
    def std(self) -> Array:
        """The standard deviation that is in use."""
        return self.scale / self._in_use(self._std, 1) if self.built else self._std.copy()

    def _in_use(self, given: Array, row: int) -> Array:
        values: Array = ops.convert_to_numpy(self.statistics)[row].astype(np.float64).sum(axis=0)
        return values[0] if not given.ndim and (values == values[0]).all() else values

    def _as_weights(self, channels: int) -> Array:
        """The offset and gain, each as two float32 parts, since not every backend has float64."""
        if max(self._mean.size, self._std.size) not in (1, channels):
            raise ArgumentError(
                f"Normalize was built for {channels} channels, but now has values for "
                f"{max(self._mean.size, self._std.size)}. Call `adapt` before building the model."
            )
        offset = np.resize(self._mean / self.scale, channels)
        gain = np.resize(self.scale / self._std, channels)
        exact = np.stack([offset, gain])
        rounded = exact.astype(np.float32)
        return np.stack([rounded, exact - rounded], axis=1).astype(np.float32)

    def _set_statistics(self, mean: Array, std: Array) -> None:
        if (std <= 0).any():
            raise ArgumentError(f"`std` must be positive. Received: std={std.tolist()}.")
        if mean.size > 1 and std.size not in (1, mean.size):
            raise ArgumentError(f"`mean` has {mean.size} channels, but `std` has {std.size}.")
        self._mean = mean
        self._std = std
        if self.built:
            self.statistics.assign(self._as_weights(self.statistics.shape[-1]))

    def _axis(self, rank: int) -> int:
        return 1 if self.data_format == "channels_first" and rank > 1 else rank - 1

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        self.compute_output_shape(input_shape)
        found = input_shape[self._axis(len(input_shape))] if len(input_shape) > 1 else None
        weights = self._as_weights(found or max(self._mean.size, self._std.size))
        self.statistics = self.add_weight(
            weights.shape,
            lambda shape, dtype: ops.convert_to_tensor(weights),
            "float32",
            trainable=False,
            autocast=False,
            name="statistics",
        )

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        channels = max(self._mean.size, self._std.size)
        found = input_shape[self._axis(len(input_shape))] if input_shape else 1
        if channels > 1 and found not in (None, channels):
            raise ArgumentError(
                f"Normalize has values for {channels} channels, but its input of shape "
                f"{tuple(input_shape)} has {found} under data_format={self.data_format!r}. "
                "Check `data_format`, or give one `mean` and `std` per channel."
            )
        return input_shape

    def call(self, inputs: Any) -> Any:
        rank = len(self.compute_output_shape(tuple(inputs.shape)))
        axis = self._axis(rank)
        wide = "float64" in (self.compute_dtype, keras.backend.standardize_dtype(inputs.dtype))
        dtype = "float64" if wide else "float32"

        statistics = ops.cast(self.statistics, dtype)
        has_one_value = max(self._mean.size, self._std.size) == 1
        if has_one_value and tuple(inputs.shape)[axis:][:1] != tuple(statistics.shape)[2:]:
            statistics = statistics[..., :1]  # One value serves any number of channels.
        shape = [-1 if at == axis else 1 for at in range(rank)]
        # Subtracting first keeps the precision of data with a large offset.
        offset, gain = (ops.reshape(ops.sum(statistics[row], axis=0), shape) for row in range(2))
        x = ops.cast(inputs, dtype)
        if self.invert:
            x = x / gain + offset
        if self.reverse_channels:
            x = ops.flip(x, axis)
        if not self.invert:
            x = (x - offset) * gain
        return ops.cast(x, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "scale": self.scale,
            "mean": self._mean.tolist(),
            "std": self._std.tolist(),
            "invert": self.invert,
            "data_format": self.data_format,
            "reverse_channels": self.reverse_channels,
        }


def _preset(name: Any) -> dict[str, Any]:
    if isinstance(name, str) and name in _PRESETS:
        return _PRESETS[name]
    for model, preset in _APPLICATIONS.items():
        if isinstance(name, str) and _letters(name) == _letters(model):
            return _PRESETS[preset] if preset else {}
    raise ArgumentError(
        f"`name` must be one of {some_of(_PRESETS)}, or the name of a model in `keras.applications`"
        f". Received: name={name!r:.200}.{suggestion(name, [*_PRESETS, *_APPLICATIONS])}"
    )


def _letters(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def _numbers(name: str, value: Any) -> Array:
    try:
        array = np.array(value, np.float64)
    except (TypeError, ValueError):
        array = np.array(np.nan)
    if array.ndim > 1 or not array.size or not np.isfinite(array).all():
        raise ArgumentError(
            f"`{name}` must be a finite number or a flat list of them. Received: {name}={value!r}."
        )
    return array


def _batches(data: Any, steps: int | None) -> tuple[Iterator[Any], int | None]:
    """The batches that `adapt` reads, and their number if it is known."""
    is_listed = hasattr(data, "__iter__") or hasattr(data, "__getitem__")
    if not is_listed or isinstance(data, str | bytes | dict) or getattr(data, "ndim", 1) == 0:
        raise ArgumentError(
            f"`data` must be a sequence, an array or batches. Received: {data!r:.200}."
        )
    batches: Any = data
    total = len(data) if isinstance(data, keras.utils.PyDataset | list) else None
    if hasattr(data, "shape"):
        starts = range(0, data.shape[0], _ADAPT_ROWS)
        batches = (data[start : start + _ADAPT_ROWS] for start in starts)
        total = len(starts)
    elif isinstance(data, StreamSequence):
        batches = with_loader(data, each_once(loader_of(data), steps is not None, unpadded=True))
        if steps is not None:
            steps = steps * (data.batch_size or 1) // batches.batch_size
        total = len(batches)
    return itertools.islice(batches, steps), min(filter(None, (total, steps)), default=None)


def _input_of(batch: Any) -> Array:
    x = batch[0] if isinstance(batch, tuple | list) else batch
    if isinstance(x, dict):  # In a table's batch, the row of numbers beside single values.
        rows = [part for part in x.values() if len(x) == 1 or len(getattr(part, "shape", ())) > 1]
        x = rows[0] if len(rows) == 1 else x
    if isinstance(x, tuple | list | dict):
        keys = list(x) if isinstance(x, dict) else list(range(len(x)))
        raise ArgumentError(
            f"`adapt` needs one input, but x is a {type(x).__name__} with {keys!r:.200}. Pass the "
            "one you mean, as in `adapt(batch[0][key] for batch in seq.ordered())`."
        )
    values = np.asarray(ops.convert_to_numpy(x) if ops.is_tensor(x) else x)
    if not values.ndim or values.dtype.kind in "OSU":
        raise ArgumentError(f"`adapt` needs batches of numbers. Found {x!r:.200}.")
    return values
