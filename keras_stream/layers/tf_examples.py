"""`FeatureDecoder` again, in TensorFlow operations, for batches of serialized Examples."""

import json
import re
from typing import Any

import tensorflow as tf

from keras_stream._util.dtypes import STRING, as_dtype, is_float
from keras_stream.errors import ArgumentError
from keras_stream.formats.tfrecord.feature import SHAPE_SUFFIX, Feature, known_size
from keras_stream.formats.tfrecord.inference import explain_byte_count
from keras_stream.formats.tfrecord.messages import SCHEMA_FIELD
from keras_stream.layers.decode_raw import reinterpret
from keras_stream.layers.tf_images import decode_images
from keras_stream.media.image.options import ImageOptions


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def parse_feature(records: Any, name: str, feature: Feature, image: ImageOptions | None) -> Any:
    """Parse one feature of a vector of Examples or SequenceExamples."""
    shape = feature.shape
    if image is None and None in shape[1:]:
        raise ArgumentError(
            f"Feature {name!r} has shape {shape}. From serialized records, only the first axis "
            "may vary. Declare the other sizes, or use `make_input()` and `read`."
        )
    if image is not None:
        return _images(_stored_values(records, name, tf.string), name, feature, image)
    if feature.dtype != STRING:
        records = _held_to_schema(records, name, feature)
    if feature.encoding == "tensor":
        values = _tensor_values(_stored_values(records, name, tf.string), feature)
    elif feature.dtype == STRING:
        values = _stored_values(records, name, tf.string)
    elif feature.encoding == "raw":
        values = _raw_values(_stored_values(records, name, tf.string), name, feature)
    else:
        values = _follow_stored_kind(records, name, feature)
    return _to_batch(values, name, feature)


def _stored_values(records: Any, name: str, stored: Any) -> Any:
    """Each record's values as one ragged row, whether in its features or its feature lists."""
    spec = {name: tf.io.RaggedFeature(stored, row_splits_dtype=tf.int64)}
    context, steps, _ = tf.io.parse_sequence_example(records, spec, spec)
    return tf.concat([context[name], steps[name].merge_dims(1, 2)], axis=1)


def _follow_stored_kind(records: Any, name: str, feature: Feature) -> Any:
    """Read a number list by value and bytes as raw, as `Feature(encoding=None)` promises."""

    def listed() -> Any:
        stored = tf.float32 if is_float(as_dtype(feature.dtype)) else tf.int64
        values = _stored_values(records, name, stored)
        return values.with_values(_converted(values.values, name, feature.dtype))

    def raw() -> Any:
        return _raw_values(_stored_values(records, name, tf.string), name, feature)

    return tf.cond(_holds_bytes(records, name), raw, listed)


def _held_to_schema(records: Any, name: str, feature: Feature) -> Any:
    """Check the records of ours that carry the schema, or a shape of their own."""
    schemas = tf.strings.reduce_join(_field(records, SCHEMA_FIELD)[1], axis=1)
    entry = re.escape(f'{json.dumps(name)}:{{"dtype":"')
    # A number list may be read as the type that lists have.
    listed = r'|\w+","shape":\[[^\]]*\],"encoding":null' if feature.dtype == "int64" else ""
    described = tf.strings.regex_full_match(schemas, f".*{entry}.*")
    agrees = tf.strings.regex_full_match(schemas, f'.*{entry}({feature.dtype}"{listed}).*')
    message = f"Feature {name!r} is declared as {feature.dtype}, but the stored schema says:"
    records = _require(~described | agrees, records, message, tf.boolean_mask(schemas, described))
    if len(feature.shape) < 2:
        return records
    shapes = _stored_values(records, name + SHAPE_SUFFIX, tf.int64)
    own = tf.ragged.boolean_mask(shapes, shapes.row_lengths() == len(feature.shape))
    rest = tf.reshape(own.values, (-1, len(feature.shape)))[:, 1:]
    message = f"Feature {name!r} is declared with shape {feature.shape}, but a record has:"
    return _require(rest == feature.shape[1:], records, message, own.values)


def _field(messages: Any, number: int) -> tuple[Any, Any]:
    """How often each message has this field, and the contents, padded."""
    never_empty = tf.concat([messages, [b""]], axis=0)
    sizes, (values,) = tf.io.decode_proto(
        never_empty, "Any", [f"field_{number}"], [tf.string], descriptor_source=_ANY_MESSAGE
    )
    return sizes[:-1, 0], values[:-1]


def _holds_bytes(records: Any, name: str) -> Any:
    """True if the records store a feature as bytes, and not as a list of numbers.

    TensorFlow's parsers must be told a feature's kind, so the generic one finds it.
    """

    def every(messages: Any, number: int) -> Any:
        sizes, values = _field(messages, number)
        return tf.boolean_mask(values, tf.sequence_mask(sizes, tf.shape(values)[1]))

    def named(maps: Any) -> Any:
        entries = every(maps, 1)
        return every(tf.boolean_mask(entries, tf.reduce_any(_field(entries, 1)[1] == name, 1)), 2)

    def found_in(some: Any) -> Any:
        return tf.concat([named(every(some, 1)), every(named(every(some, 2)), 1)], axis=0)

    first = found_in(records[:1])
    found = tf.cond(tf.reduce_any(first != ""), lambda: first, lambda: found_in(records))
    return tf.reduce_any(_field(found, 1)[0] > 0)


def _any_message() -> bytes:
    """Describes a message whose fields are lists of bytes, which any nesting matches."""
    from google.protobuf import descriptor_pb2

    files = descriptor_pb2.FileDescriptorSet()
    message = files.file.add(name="any.proto").message_type.add(name="Any")
    for number in (1, 2, SCHEMA_FIELD):
        message.field.add(
            name=f"field_{number}", number=number, type="TYPE_BYTES", label="LABEL_REPEATED"
        )
    return b"bytes://" + bytes(files.SerializeToString())


_ANY_MESSAGE = _any_message()


def _require(condition: Any, value: Any, *message: Any) -> Any:
    with tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(condition), list(message), 8)]):
        return tf.identity(value)


def _raw_values(strings: Any, name: str, feature: Feature) -> Any:
    width = as_dtype(feature.dtype).itemsize
    lengths = strings.with_values(tf.cast(tf.strings.length(strings.values), tf.int64))
    sizes = tf.reduce_sum(lengths, axis=1)
    needed = known_size(feature.shape) * width
    if None in feature.shape:
        fits = sizes % max(needed, 1) == 0
    else:
        fits = (sizes == needed) | (sizes == 0)
    found = tf.reduce_max(tf.where(fits, tf.zeros_like(sizes), sizes))
    # The graph cannot word a message, so those for the likely sizes are made here.
    problem = tf.strings.join(
        [tf.strings.as_string(found), f" bytes do not fit {feature.dtype} {feature.shape}"]
    )
    for other in {needed // width * size for size in (1, 2, 4, 8)}:
        if text := explain_byte_count(other, feature):
            problem = tf.where(found == other, text, problem)
    joined = _require(fits, tf.strings.reduce_join(strings.values), f"Feature {name!r}:", problem)
    data = tf.reshape(tf.io.decode_raw(joined, tf.uint8), (-1, width))
    return tf.RaggedTensor.from_row_lengths(
        reinterpret(data, feature.dtype), sizes // width, validate=False
    )


def _tensor_values(strings: Any, feature: Feature) -> Any:
    def parse(content: Any) -> Any:
        tensor = tf.io.parse_tensor(content, feature.dtype)
        rank = tf.rank(tensor)
        declared = tf.constant([-1 if size is None else size for size in feature.shape], tf.int32)
        declared = declared[len(feature.shape) - rank :]
        fits = (declared == -1) | (declared == tf.shape(tensor))
        tensor = _require(
            fits, tensor, f"Expected a tensor of shape {feature.shape}, found", tf.shape(tensor)
        )
        return tf.reshape(tensor, [-1])

    spec = tf.RaggedTensorSpec([None], feature.dtype, ragged_rank=0)
    tensors = tf.map_fn(parse, strings.values, fn_output_signature=spec)
    return strings.with_values(tensors).merge_dims(1, 2)


def _converted(values: Any, name: str, dtype: str) -> Any:
    converted = tf.cast(values, dtype)
    same = (tf.cast(converted, values.dtype) == values) | (values != values)
    if dtype == "uint64":
        same &= values >= 0
    return _require(same, converted, f"Feature {name!r} has a value that does not fit in {dtype}.")


def _to_batch(values: Any, name: str, feature: Feature) -> Any:
    """Ragged rows of values as a dense batch, with the feature's default and padding."""
    shape = feature.shape
    counts = values.row_lengths()
    inner = known_size(feature.shape)
    message = f"Feature {name!r} is missing or does not fill {feature.dtype} {shape}. Values:"
    default = None
    if feature.default is not None:
        default = tf.constant(feature.default_array().ravel(), feature.dtype)
    if None in shape:
        if default is not None:
            missing = tf.cast(counts == 0, tf.int64)
            filler = tf.tile(default, [tf.reduce_sum(missing)])
            lengths = missing * default.shape[0]
            values = tf.concat([values, tf.RaggedTensor.from_row_lengths(filler, lengths)], axis=1)
        fill = None if feature.pad_value is None else tf.constant(feature.pad_value, feature.dtype)
        dense = _require(counts % max(inner, 1) == 0, values.to_tensor(fill), message, counts)
        return tf.reshape(
            dense, (tf.shape(dense)[0], tf.shape(dense)[1] // max(inner, 1), *shape[1:])
        )
    whole = counts == inner
    flat = _require(
        whole if default is None else whole | (counts == 0), values.values, message, counts
    )
    rows = tf.reshape(flat, (-1, *shape))
    if default is None:
        return rows
    rows = tf.concat([tf.reshape(default, (1, *shape)), rows], axis=0)
    present = tf.cast(whole, tf.int32)
    return tf.gather(rows, tf.cumsum(present) * present)


def _images(strings: Any, name: str, feature: Feature, options: ImageOptions) -> Any:
    counts = strings.row_lengths()
    many = len(feature.shape) == 4
    wanted = feature.shape[0] if many else 1
    fits = tf.constant(True) if wanted is None else counts == wanted
    contents = _require(
        fits, strings.values, f"Feature {name!r} needs {wanted} image(s). Found:", counts
    )
    images = decode_images(contents, options)
    return strings.with_values(images).to_tensor() if many else images
