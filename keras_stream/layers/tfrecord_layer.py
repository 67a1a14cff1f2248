"""Records to typed tensors, inside the model."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import keras

from keras_stream._util.checks import as_names, some_of
from keras_stream._util.dtypes import STRING
from keras_stream._util.trees import Shape, leaves, map_leaves
from keras_stream.columns.selection import Selection
from keras_stream.errors import ArgumentError, warn
from keras_stream.formats.tfrecord.columns import RecordColumns
from keras_stream.formats.tfrecord.feature import Feature, as_features
from keras_stream.formats.tfrecord.shard_set import ShardSet
from keras_stream.layers.decode_image import in_data_format, require_tensorflow, take_image_options
from keras_stream.layers.decode_raw import dtype_on_device, reinterpret, reshape_rows
from keras_stream.media.image.options import CHANNELS, IMAGE_OPTION_NAMES, ImageOptions, mode_for
from keras_stream.sequences.records import TFRecordSequence
from keras_stream.sources.records.byte_inputs import ByteLayout, RecordBytesSource
from keras_stream.sources.records.source import RecordSource
from keras_stream.workers.supervisor import index_in_parallel

CONFIG_VERSION = 1


@keras.saving.register_keras_serializable(package="keras_stream")
class TFRecordLayer(keras.layers.Layer):  # type: ignore[misc]
    """Turns records into typed tensors inside the model, on every backend.

    JAX and PyTorch have no string tensors, so the model's input is uint8: `read` has the workers
    hand over each feature's bytes, and the layer reinterprets them on the device. On TensorFlow
    the layer also takes serialized Examples, in `tf.data`, in `fit` and in an exported model.

    Args:
        features: A dict of `ks.Feature` or `tf.io` feature specs. `from_files` finds them itself.
        x: The feature to output, or a list of them, which gives a dict. By default, all.
        **options: For encoded images, the image options.

    Example:

    ```python
    layer = ks.TFRecordLayer.from_files("shards/*.tfrecord", x="image")
    records = layer.make_input()
    model = keras.Model(records, model(layer(records)))
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(layer.read("shards/*.tfrecord", y="label"))
    ```
    """

    def __init__(
        self, features: Mapping[str, Any], x: str | Sequence[str] | None = None, **options: Any
    ) -> None:
        image_options = take_image_options(options)
        super().__init__(**{**options, "autocast": False})
        declared = as_features(features)
        names = as_names("x", list(declared) if x is None else x)
        if unknown := [name for name in leaves(names) if name not in declared]:
            raise ArgumentError(
                f"`x` names {some_of(unknown)}, but `features` has {some_of(declared, limit=50)}."
            )
        # Keras would wrap plain dicts and lists in trackers, which the workers cannot load.
        self._spec = _Spec(declared, names, image_options)

    @property
    def features(self) -> dict[str, Feature]:
        """What the records store."""
        return dict(self._spec.features)

    @classmethod
    def from_files(
        cls,
        files: Any,
        x: str | Sequence[str] | None = None,
        features: Mapping[str, Any] | None = None,
        *,
        default: Any = None,
        storage_options: dict[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """Make the layer from what the shards hold, with the checks of `TFRecordSequence`.

        Args:
            files, features, default, storage_options: As for `TFRecordSequence`.
            x, **options: As for the constructor.

        Example:

        ```python
        layer = ks.TFRecordLayer.from_files("shards", x=["image", "label"])
        ```
        """
        opened = ShardSet(
            files, index_in_parallel, tolerate_damage=True, storage_options=storage_options
        )
        image_options = take_image_options(dict(options))
        opened.catalog.tolerant = False
        selection = Selection(x, default=default)
        source = RecordSource(RecordColumns(opened, features), selection, image_options)
        found = source.features
        readers = {name: source.readers[name] for name in found if name in source.readers}
        for name, reader in readers.items():
            shape = found[name].shape
            sides = shape[-3:-1] if reader.options.image_size else reader.usual_size or (None, None)
            found[name] = Feature(reader.dtype, (*shape[:-3], *sides, reader.channels), "image")
        if readers.keys() & opened.catalog.packings:
            options.setdefault("exif_transpose", False)
        layer = cls({**as_features(features or {}), **found}, x or list(found), **options)
        for name, column in source.store.columns.items():
            packing = column.decoder.packing
            is_resized = name in readers and readers[name].options.least_size is not None
            is_resized_mask = packing.content == "mask" and is_resized
            if not packing.is_plain or is_resized_mask:
                layer._spec.packed.append(name)
        return layer

    def make_input(self, serialized: bool = False) -> Any:
        """Return the `keras.Input` to call this layer on.

        It is one uint8 input, or a dict of them if there are several features and some vary in
        length.

        Args:
            serialized: Make it a string input for serialized Examples. This needs TensorFlow.

        Example:

        ```python
        layer = ks.TFRecordLayer({"depth": ks.Feature("float32", (4, 4))}, x="depth")
        layer.make_input().shape  # (None, 64)
        ```
        """
        if serialized:
            require_tensorflow("`make_input(serialized=True)`", "`make_input()` works everywhere.")
            return keras.Input((), dtype="string", name="serialized_records")
        shapes = self._spec.layout().inputs
        inputs = {
            name: keras.Input(shape, dtype="uint8", name=name) for name, shape in shapes.items()
        }
        return inputs if len(inputs) > 1 else inputs.popitem()[1]

    def read(
        self, files: Any, y: str | Sequence[str] | None = None, **options: Any
    ) -> TFRecordSequence:
        """Return a sequence that feeds `make_input()`.

        Args:
            files, y, **options: As for `TFRecordSequence`.

        Example:

        ```python
        layer = ks.TFRecordLayer.from_files("shards", x="image")
        train, validation = layer.read("shards", y="label", batch_size=16).split(0.2)
        ```
        """
        spec = self._spec
        if fixed := sorted(options.keys() & {"x", "lengths", *IMAGE_OPTION_NAMES}):
            raise ArgumentError(f"The layer decides {some_of(fixed)}; `read` cannot change them.")
        leaked = set(leaves(as_names("y", y))) & set(leaves(spec.names))
        if leaked and len(leaked) < len(leaves(spec.names)):
            warn(
                f"The label {some_of(leaked)} is also among the layer's outputs. Pass `x=` to the "
                f"layer."
            )
        features = {**as_features(options.pop("features", None) or {}), **spec.features}
        x = spec.names if isinstance(spec.names, str) else list(spec.names)
        image_options = spec.image_options if any(map(spec.options_for, leaves(spec.names))) else {}
        return _BytesSequence(spec.layout(), files, x, y, features, **image_options, **options)

    def compute_output_spec(self, inputs: Any) -> Any:
        first = keras.tree.flatten(inputs)[0]
        self._is_serialized(first)

        def output(name: str) -> Any:
            dtype, shape = self._spec.output(name)
            return keras.KerasTensor((*tuple(first.shape)[:1], *shape), dtype_on_device(dtype))

        return map_leaves(output, self._spec.names)

    def call(self, inputs: Any) -> Any:
        if self._is_serialized(keras.tree.flatten(inputs)[0]):
            return self._parse(inputs)
        layout = self._spec.layout()
        inputs = inputs if isinstance(inputs, dict) else dict.fromkeys(layout.inputs, inputs)
        for name, shape in layout.inputs.items():
            found = tuple(inputs[name].shape)[1:]
            pairs = zip(shape, found, strict=False)
            sizes_fit = all(None in pair or pair[0] == pair[1] for pair in pairs)
            if len(found) != len(shape) or not sizes_fit:
                raise ArgumentError(
                    f"TFRecordLayer expects {shape} bytes per sample, but got {found}. "
                    "Feed it with `layer.read(files)`."
                )

        def decode(name: str) -> Any:
            slot = layout.slots[name]
            data = inputs[slot.input]
            if slot.input == layout.FIXED:
                data = reshape_rows(
                    data[:, slot.start : slot.start + slot.size], (*slot.shape, slot.width)
                )
            return reinterpret(data, slot.dtype)

        return map_leaves(decode, self._spec.names)

    def _is_serialized(self, tensor: Any) -> bool:
        dtype = keras.backend.standardize_dtype(tensor.dtype)
        if dtype not in ("uint8", STRING):
            raise ArgumentError(f"TFRecordLayer takes what `make_input` gives, not {dtype}.")
        if dtype == STRING:
            require_tensorflow("Parsing serialized Examples", "`make_input()` works everywhere.")
            self.supports_jit = False  # XLA has no strings; `jit_compile="auto"` reads this.
        return bool(dtype == STRING)

    def _parse(self, records: Any) -> Any:
        import tensorflow as tf

        from keras_stream.layers.tf_examples import parse_feature

        if self._spec.packed:
            raise ArgumentError(
                f"TFDS stores {some_of(self._spec.packed)} in a way that cannot be read from "
                "serialized records. Use `make_input()` and `read`."
            )

        def parse(name: str) -> Any:
            feature = self._spec.features[name]
            image = self._spec.options_for(name)
            batch = parse_feature(tf.reshape(records, [-1]), name, feature, image)
            batch = tf.ensure_shape(batch, (None, *self._spec.output(name)[1]))
            return batch if records.shape.rank != 0 else batch[0]

        return map_leaves(parse, self._spec.names)

    def get_config(self) -> dict[str, Any]:
        spec = self._spec
        return {
            **super().get_config(),
            "version": CONFIG_VERSION,
            "features": [
                [name, dataclasses.asdict(feature)] for name, feature in spec.features.items()
            ],
            "x": spec.names if isinstance(spec.names, str) else list(spec.names),
            "image_options": dict(spec.image_options),
            "packed": list(spec.packed),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = {name: value for name, value in config.items() if name != "dtype"}
        if (version := config.pop("version")) != CONFIG_VERSION:
            raise ArgumentError(
                f"This TFRecordLayer was saved in format {version}; this keras_stream reads format "
                f"{CONFIG_VERSION}. Upgrade keras_stream."
            )
        # Keras wraps tuples and bytes when it saves them.
        plain = keras.saving.deserialize_keras_object
        features = {name: Feature(**plain(stored)) for name, stored in config.pop("features")}
        packed = list(config.pop("packed", ()))  # Saved models may leave an empty list out.
        layer = cls(features, **plain(config.pop("image_options")), **config)
        layer._spec.packed = packed
        return layer


class _Spec:
    """What a layer reads, kept where Keras does not track it."""

    def __init__(
        self, features: dict[str, Feature], names: Any, image_options: dict[str, Any]
    ) -> None:
        self.features = features
        self.names = names
        self.image_options = image_options
        self.packed: list[str] = []
        """Features that need TFDS's description to be read."""
        if ImageOptions(**image_options).shorter_side:
            raise ArgumentError("TFRecordLayer takes `image_size`, but not `shorter_side`.")

    def options_for(self, name: str) -> ImageOptions | None:
        feature = self.features[name]
        if feature.encoding != "image":
            return None
        usual = {"color_mode": mode_for(feature.shape[-1:]), "dtype": feature.dtype}
        return ImageOptions(**{**usual, **self.image_options})

    def output(self, name: str) -> tuple[str, Shape]:
        feature = self.features[name]
        image = self.options_for(name)
        if image is None:
            return feature.dtype, feature.shape
        stored = feature.shape or (None, None, None)
        shape = (*stored[:-3], *(image.image_size or stored[-3:-1]), CHANNELS[image.color_mode])
        return image.dtype or feature.dtype, in_data_format(shape, image.data_format)

    def layout(self) -> ByteLayout:
        outputs = {name: self.output(name) for name in leaves(self.names)}
        if text := [name for name, (dtype, _) in outputs.items() if dtype == STRING]:
            raise ArgumentError(
                f"{some_of(text)} is text, which has no place in a uint8 input. Leave it out of "
                "`x`, or use `make_input(serialized=True)` on TensorFlow."
            )
        return ByteLayout(outputs)


class _BytesSequence(TFRecordSequence):
    """Feeds a `TFRecordLayer` the bytes of its features."""

    def __init__(self, layout: ByteLayout, *arguments: Any, **options: Any) -> None:
        self._layout = layout
        super().__init__(*arguments, **options)

    def _make_source(
        self, columns: RecordColumns, selection: Selection, decoding: dict[str, Any]
    ) -> RecordSource:
        source = RecordBytesSource(columns, selection, decoding)
        source.layout = self._layout
        slots = self._layout.slots
        on_device = {name: dtype_on_device(slot.dtype) for name, slot in slots.items()}
        source.narrowed = {
            name: dtype for name, dtype in on_device.items() if dtype != slots[name].dtype
        }
        return source
