"""`ImageReader` again, in TensorFlow operations, for models that are served encoded images."""

from typing import Any

import tensorflow as tf

from keras_stream.media.image import alpha
from keras_stream.media.image.options import CHANNELS, ImageOptions

# The EXIF block, with what comes before it, lies within this many bytes in practice.
_HEAD_BYTES = 1 << 17
_MOST_TAGS = 128
_WEBP_EXIF = "The EXIF orientation of a WebP cannot be applied here. Send a JPEG or PNG."
_CLEAR_GIF = "The clear ground of a GIF cannot be told from black here. Send a PNG."


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def decode_images(contents: Any, options: ImageOptions) -> Any:
    """Decode a vector of strings into a batch in the data format of the options."""
    shape = (*(options.image_size or (None, None)), CHANNELS[options.color_mode])
    spec = tf.TensorSpec(shape, options.dtype or "uint8")
    images = tf.map_fn(lambda one: _decode(one, options, spec), contents, fn_output_signature=spec)
    return tf.transpose(images, (0, 3, 1, 2)) if options.data_format == "channels_first" else images


def _decode(content: Any, options: ImageOptions, spec: Any) -> Any:
    channels = CHANNELS[options.color_mode] or 0
    depth = tf.uint16 if spec.dtype == tf.uint16 else tf.uint8
    is_jpeg = tf.strings.substr(content, 0, 3) == b"\xff\xd8\xff"
    orientation = _orientation(content, is_jpeg) if options.exif_transpose else tf.constant(1)

    def png(dtype: Any) -> Any:
        def plain() -> Any:
            return tf.io.decode_png(content, channels, dtype)

        def clear() -> Any:
            rgba = tf.io.decode_png(content, 4, dtype)
            return _without_alpha(rgba, channels, plain)

        if channels not in (1, 3):
            return tf.cast(plain(), tf.float32)
        return tf.cast(tf.cond(_png_has_alpha(content), clear, plain), tf.float32)

    def any_png() -> Any:
        if spec.dtype != tf.float32:
            return png(depth)
        # Floats keep the stored values.
        deep = tf.strings.substr(content, 24, 1) == b"\x10"
        return tf.cond(deep, lambda: png(tf.uint16), lambda: png(tf.uint8))

    def other() -> Any:
        turned_webp = _bytes_at(content, 8, 8) == b"WEBPVP8X"
        flags = tf.io.decode_raw(_bytes_at(content, 20, 1), tf.uint8)[0]
        turned_webp &= (tf.bitwise.bitwise_and(flags, 8) > 0) & options.exif_transpose
        with tf.control_dependencies([tf.debugging.Assert(~turned_webp, [_WEBP_EXIF])]):
            checked = tf.identity(content)

        def decode(count: int) -> Any:
            return tf.io.decode_image(checked, count, depth, expand_animations=False)

        def plain() -> Any:
            pixels = decode(3)
            is_lost = _is_clear_gif(content) & (tf.reduce_max(pixels) == 0)
            with tf.control_dependencies([tf.debugging.Assert(~is_lost, [_CLEAR_GIF])]):
                return _with_channels(tf.identity(pixels), channels)

        def clear() -> Any:
            return decode(4) if channels in (0, 4) else _without_alpha(decode(4), channels, plain)

        return tf.cast(tf.cond(_webp_has_alpha(content), clear, plain), tf.float32)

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


def _bytes_at(content: Any, start: int, count: int) -> Any:
    head = tf.strings.substr(content, 0, start + count) + bytes(start + count)
    return tf.strings.substr(head, start, count)


def _png_has_alpha(content: Any) -> Any:
    """It may also be true without alpha, where a chunk happens to hold the name of another."""
    has_band = tf.reduce_any(_bytes_at(content, 25, 1) == [b"\4", b"\6"])
    header = tf.strings.split(tf.strings.substr(content, 0, _HEAD_BYTES), b"IDAT", 1)[0]
    return has_band | (tf.size(tf.strings.split(header, b"tRNS", 1)) > 1)


def _is_clear_gif(content: Any) -> Any:
    pieces = tf.strings.split(tf.strings.substr(content, 0, _HEAD_BYTES), b"\x21\xf9\x04", 1)
    flags = tf.io.decode_raw(_bytes_at(pieces[-1], 0, 1), tf.uint8)[0]
    return (_bytes_at(content, 0, 3) == b"GIF") & (tf.size(pieces) > 1) & (flags % 2 == 1)


def _webp_has_alpha(content: Any) -> Any:
    form, flags = _bytes_at(content, 8, 8), tf.io.decode_raw(_bytes_at(content, 20, 5), tf.uint8)
    is_flagged = tf.bitwise.bitwise_and(flags, 16) > 0
    return ((form == b"WEBPVP8X") & is_flagged[0]) | ((form == b"WEBPVP8L") & is_flagged[4])


def _without_alpha(rgba: Any, channels: int, plain: Any) -> Any:
    """The rule of `alpha.on_a_ground`. `plain` decodes what is no drawing."""
    top = rgba.dtype.max
    pixels = tf.cast(rgba, tf.int64)
    colour, opacity = pixels[..., :3], pixels[..., 3]
    clear, solid = opacity == 0, opacity > top // 2
    outline = hidden = brightness = tf.constant(0, tf.float64)
    start, end, whole = slice(None, -alpha.REACH), slice(alpha.REACH, None), slice(None)
    for near, far in ((start,), (end,)), ((whole, start), (whole, end)):
        for inside, outside in (near, far), (far, near):
            places = tf.where(solid[inside] & clear[outside])
            ink, ground = (tf.gather_nd(colour[side], places) for side in (inside, outside))
            is_hidden = tf.cast(tf.reduce_max(tf.abs(ink - ground), 1) <= top // 255, tf.float64)
            outline += tf.cast(tf.size(is_hidden), tf.float64)
            hidden += tf.reduce_sum(is_hidden)
            brightness += tf.reduce_sum(is_hidden * tf.reduce_mean(tf.cast(ink, tf.float64), 1))
    steps = tf.shape(clear) // alpha.GRID_SIDE + 1
    grid = tf.cast(clear[:: steps[0], :: steps[1]], tf.float64)
    hides_outline = (hidden > 0) & (hidden >= alpha.LEAST_HIDDEN * outline)
    hides_outline &= tf.reduce_mean(grid) >= alpha.LEAST_CLEAR
    is_plain = tf.reduce_all(colour == colour[0, 0]) & tf.reduce_any(opacity != opacity[0, 0])

    def blended() -> Any:
        first = tf.reduce_mean(tf.cast(colour[0, 0], tf.float64))
        is_light = tf.where(is_plain, first, brightness / hidden) >= alpha.LIGHT_INK * top
        ground = tf.cast(tf.where(is_light, 0, top), tf.int64)
        share = opacity[..., None]
        rgb = (colour * share + ground * (top - share) + top // 2) // top
        return _with_channels(tf.cast(rgb, rgba.dtype), channels)

    def dropped() -> Any:
        return rgba[..., :3] if channels == 3 else plain()

    return tf.cond(is_plain | hides_outline, blended, dropped)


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
