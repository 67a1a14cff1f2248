"""Image decoding inside a served TensorFlow model."""

import dataclasses
from typing import Any

import keras

from keras_stream._util.trees import Shape
from keras_stream.errors import ArgumentError, BackendError
from keras_stream.media.image.options import CHANNELS, IMAGE_OPTION_NAMES, ImageOptions


def take_image_options(keywords: dict[str, Any]) -> dict[str, Any]:
    """Remove the image options from `keywords`; the data format defaults to Keras's setting."""
    taken = {name: keywords.pop(name) for name in IMAGE_OPTION_NAMES if name in keywords}
    return {**taken, "data_format": taken.get("data_format") or keras.config.image_data_format()}


def require_tensorflow(what: str, instead: str) -> None:
    if keras.backend.backend() != "tensorflow":
        raise BackendError(
            f"{what} needs string tensors, which {keras.backend.backend()} does not have. "
            f"Use it with KERAS_BACKEND=tensorflow. {instead}"
        )


def in_data_format(shape: Shape, data_format: str) -> Shape:
    return (*shape[:-3], shape[-1], *shape[-3:-1]) if data_format == "channels_first" else shape


@keras.saving.register_keras_serializable(package="keras_stream")
class DecodeImage(keras.layers.Layer):  # type: ignore[misc]
    """Turns encoded images into the pixels that the image sequences give. TensorFlow only.

    Put it in front of a trained model to serve JPEG, PNG, GIF and BMP files. It applies the same
    reduced-size decoding, EXIF orientation and resizing as training did.

    Args:
        image_size: `(height, width)`.
        **options: The image options that the sequence had. `dtype` is uint8 by default.

    Example:

    ```python
    files = keras.Input((), dtype="string")
    served = keras.Model(files, model(ks.layers.DecodeImage((32, 32))(files)))
    ```
    """

    def __init__(self, image_size: tuple[int, int] | int, **options: Any) -> None:
        require_tensorflow("DecodeImage", "To train on any backend, use ImageFolderSequence.")
        taken = take_image_options(options)
        super().__init__(**{**options, "autocast": False})
        self.options = ImageOptions(image_size, **taken)  # type: ignore[arg-type]
        if self.options.image_size is None:
            raise ArgumentError("DecodeImage needs an `image_size`, so that images form a batch.")
        self.supports_jit = False  # XLA has no strings.

    def compute_output_spec(self, inputs: Any) -> Any:
        return keras.KerasTensor(
            (*tuple(inputs.shape)[:1], *self._shape()), self.options.dtype or "uint8"
        )

    def call(self, inputs: Any) -> Any:
        import tensorflow as tf

        from keras_stream.layers.tf_images import decode_images

        if inputs.dtype != tf.string or tuple(inputs.shape)[1:] not in ((), (1,)):
            raise ArgumentError(
                "DecodeImage takes one string per sample, the content of an image file. "
                f"Received {inputs.dtype.name} of shape {tuple(inputs.shape)}."
            )
        images = decode_images(tf.reshape(inputs, [-1]), self.options)
        return images if inputs.shape.rank else images[0]

    def _shape(self) -> Shape:
        shape = (*(self.options.image_size or ()), CHANNELS[self.options.color_mode])
        return in_data_format(shape, self.options.data_format)

    def get_config(self) -> dict[str, Any]:
        options = dataclasses.asdict(self.options)
        del options["shorter_side"]  # The layer needs an `image_size`.
        return {**super().get_config(), **options}
