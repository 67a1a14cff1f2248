"""`ImageReader` again, in TensorFlow operations, for models that are served encoded images."""

from typing import Any

import tensorflow as tf

from keras_stream.media.image.options import CHANNELS, ImageOptions

# The EXIF block, with what comes before it, lies within this many bytes in practice.
_HEAD_BYTES = 1 << 17
_MOST_TAGS = 128
_WEBP_EXIF = "The EXIF orientation of a WebP cannot be applied here. Send a JPEG or PNG."


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def decode_images(contents: Any, options: ImageOptions) -> Any:
    """Decode a vector of strings, channels last."""
    shape = (*(options.image_size or (None, None)), CHANNELS[options.color_mode])
    spec = tf.TensorSpec(shape, options.dtype or "uint8")
    return tf.map_fn(lambda one: _decode(one, options, spec), contents, fn_output_signature=spec)


def _decode(content: Any, options: ImageOptions, spec: Any) -> Any:
    channels = CHANNELS[options.color_mode] or 0
    depth = tf.uint16 if spec.dtype == tf.uint16 else tf.uint8
    is_jpeg = tf.strings.substr(content, 0, 3) == b"\xff\xd8\xff"
    orientation = _orientation(content, is_jpeg) if options.exif_transpose else tf.constant(1)

    def png(dtype: Any) -> Any:
        return tf.cast(tf.io.decode_png(content, channels, dtype), tf.float32)

    def any_png() -> Any:
        if spec.dtype != tf.float32:
            return png(depth)
        # Floats keep the stored values.
        deep = tf.strings.substr(content, 24, 1) == b"\x10"
        return tf.cond(deep, lambda: png(tf.uint16), lambda: png(tf.uint8))

    def other() -> Any:
        turned_webp = tf.strings.substr(content + bytes(21), 8, 8) == b"WEBPVP8X"
        flags = tf.io.decode_raw(tf.strings.substr(content + bytes(21), 20, 1), tf.uint8)[0]
        turned_webp &= (tf.bitwise.bitwise_and(flags, 8) > 0) & options.exif_transpose
        with tf.control_dependencies([tf.debugging.Assert(~turned_webp, [_WEBP_EXIF])]):
            pixels = tf.io.decode_image(tf.identity(content), 3, depth, expand_animations=False)
        return tf.cast(_with_channels(pixels, channels), tf.float32)

    def jpeg() -> Any:
        pixels = tf.image.convert_image_dtype(
            _decode_jpeg(content, orientation, options, channels), depth
        )
        if channels == 4:
            pixels = _with_channels(pixels, 4)
        return tf.cast(pixels, tf.float32)

    is_png = tf.strings.substr(content, 0, 4) == b"\x89PNG"
    image = tf.ensure_shape(
        tf.case([(is_jpeg, jpeg), (is_png, any_png)], other), (None, None, None)
    )
    image = tf.cond(orientation > 4, lambda: tf.transpose(image, (1, 0, 2)), lambda: image)
    flips = [tf.reduce_any(orientation == cases) for cases in ([3, 4, 7, 8], [2, 3, 6, 7])]
    image = tf.reverse(image, tf.cast(tf.where(flips)[:, 0], tf.int32))
    image = tf.cast(_fit(image, options), tf.float32)
    if spec.dtype.is_integer:
        image = tf.clip_by_value(tf.round(image), 0, spec.dtype.max)
    return tf.ensure_shape(tf.cast(image, spec.dtype), spec.shape)


def _with_channels(rgb: Any, channels: int) -> Any:
    if channels == 1:
        return tf.image.rgb_to_grayscale(rgb)
    if channels == 4:
        return tf.pad(rgb, [(0, 0), (0, 0), (0, 1)], constant_values=rgb.dtype.max)
    return rgb


def _decode_jpeg(content: Any, orientation: Any, options: ImageOptions, channels: int) -> Any:
    sides = tf.io.extract_jpeg_shape(content, tf.int64)[:2]
    limit = tf.debugging.Assert(
        sides[0] * sides[1] <= options.max_pixels, ["The image is over `max_pixels`:", sides]
    )

    def at(ratio: int) -> Any:
        def decode(count: int) -> Any:
            return tf.io.decode_jpeg(content, count, ratio, dct_method="INTEGER_ACCURATE")

        if channels != 1:
            return lambda: decode(min(channels, 3))
        return lambda: tf.image.rgb_to_grayscale(decode(3))  # libjpeg cannot make CMYK grey.

    with tf.control_dependencies([limit]):
        size = options.image_size
        if size is None or not options.reduced_decode or options.interpolation == "nearest":
            return at(1)()
        spare = tf.cast(sides, tf.int32) // tf.where(orientation > 4, size[::-1], size)
        most = tf.reduce_max(spare) if options.pad_to_aspect_ratio else tf.reduce_min(spare)
        halvings = tf.reduce_sum(tf.cast(most >= [2, 4, 8], tf.int32))
        return tf.switch_case(halvings, [at(1), at(2), at(4), at(8)])


def _fit(image: Any, options: ImageOptions) -> Any:
    size, method = options.image_size, options.interpolation
    if size is None:
        return image
    if options.pad_to_aspect_ratio:
        return tf.image.resize_with_pad(image, *size, method, options.antialias)
    if options.crop_to_aspect_ratio:
        height, width = tf.shape(image)[0], tf.shape(image)[1]
        rows = tf.clip_by_value(width * size[0] // size[1], 1, height)
        columns = tf.clip_by_value(height * size[1] // size[0], 1, width)
        image = image[(height - rows) // 2 :, (width - columns) // 2 :][:rows, :columns]
    return tf.image.resize(image, size, method, antialias=options.antialias)


def _orientation(content: Any, is_jpeg: Any) -> Any:
    """The EXIF orientation of a JPEG or PNG, which TensorFlow's decoders ignore."""
    head = tf.io.decode_raw(tf.strings.substr(content, 0, _HEAD_BYTES), tf.uint8)
    data = tf.pad(tf.cast(head, tf.int64), [(0, 16)])
    last = tf.size(data, tf.int64) - 1

    def number(at: Any, size: int, little: Any = False) -> Any:
        places = tf.range(size, dtype=tf.int64)
        digits = tf.gather(
            data, tf.clip_by_value(tf.cast(at, tf.int64)[..., None] + places, 0, last)
        )
        return tf.reduce_sum(digits * 256 ** tf.where(little, places, size - 1 - places), axis=-1)

    def is_exif(at: Any) -> Any:
        jpeg_name = tf.constant(int.from_bytes(b"Exif"), tf.int64)
        png_name = tf.constant(int.from_bytes(b"eXIf"), tf.int64)
        named = number(at + 4, 4) == tf.where(is_jpeg, jpeg_name, png_name)
        return named & (~is_jpeg | (number(at, 2) == 0xFFE1))

    def goes_on(at: Any) -> Any:
        in_header = ~is_jpeg | ((number(at, 1) == 0xFF) & (number(at, 2) != 0xFFDA))
        return (at < last) & in_header & ~is_exif(at)

    def step(at: Any) -> Any:
        return (at + tf.where(is_jpeg, 2 + number(at + 2, 2), 12 + number(at, 4)),)

    (found,) = tf.while_loop(goes_on, step, (tf.cast(tf.where(is_jpeg, 2, 8), tf.int64),))
    start = found + tf.cast(tf.where(is_jpeg, 10, 8), tf.int64)
    little = number(start, 1) == ord("I")
    directory = start + number(start + 4, 4, little)
    count = tf.minimum(number(directory, 2, little), _MOST_TAGS)
    entries = directory + 2 + 12 * tf.range(count)
    is_orientation = number(entries, 2, little) == 274
    values = tf.where(is_orientation, number(entries + 8, 2, little), 0)
    value = tf.cast(tf.reduce_max(tf.pad(values, [(0, 1)])), tf.int32)
    return tf.where(is_exif(found) & (value >= 1) & (value <= 8), value, 1)
