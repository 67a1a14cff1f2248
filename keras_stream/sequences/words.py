"""Takes the predictions for the pieces of words back to the words."""

from typing import Any

from keras_stream._util.checks import some_of
from keras_stream.columns.words import WordPredictions, predictions_by_word, words_field
from keras_stream.errors import ArgumentError, ArgumentTypeError
from keras_stream.loader.parent.loader import loader_of
from keras_stream.order.samples import as_array
from keras_stream.sequences.predictions import Predictions
from keras_stream.sequences.stream import StreamSequence


def by_word(
    predictions: Predictions, seq: StreamSequence, output: str | int | None = None
) -> list[WordPredictions]:
    """Give each word the prediction for its first piece, where `x` is a column of word lists.

    Args:
        predictions: What `ks.predict` returned for `seq`.
        seq: The sequence, with or without labels.
        output: The name or number of the output to take, if the model has several.

    Returns:
        An object for each predicted sample, with its `key`, its `words`, their `places` in the
        sample's list, and `values` with a row for each. Words that gave no piece or were cut off
        have no prediction, and are left out of all three.

    Example:

    ```python
    import pandas as pd

    words, tags = [["Ada", "wrote"], ["Go"]], [["name", "other"], ["other"]]
    table = pd.DataFrame({"words": words, "tags": tags})
    seq = ks.TableSequence(table, "words", "tags", tokenizer=lambda word: list(word.encode()))
    tagger = keras.Sequential([keras.layers.Embedding(256, 2)])
    for sample in ks.by_word(ks.predict(tagger, seq), seq):
        print(sample.words, [seq.class_names[tag] for tag in sample.values.argmax(axis=1)])
    ```
    """
    if not isinstance(predictions, Predictions) or not isinstance(seq, StreamSequence):
        raise ArgumentTypeError(
            "`predictions` must be what `ks.predict(model, seq)` returned, and `seq` that "
            f"sequence. Received a {type(predictions).__name__} and a {type(seq).__name__}."
        )
    loader = loader_of(seq.ordered())
    source, samples = loader.source, as_array(loader.batches.share.samples)
    field, store = words_field(source)
    indices = samples[predictions.indices[predictions.indices < len(samples)]]
    if list(map(source.key, indices.tolist())) != predictions.keys:
        raise ArgumentError("`predictions` are for other samples than those of `seq`.")
    values = _one_output(predictions, output)
    return predictions_by_word(field, store, indices, predictions.keys, values)


def _one_output(predictions: Predictions, output: str | int | None) -> Any:
    """The rows of one output of the model."""
    values, count = predictions.values, len(predictions.keys)
    # A list may also be one output, whose rows differ in length.
    if isinstance(values, list | tuple) and all(len(item) == count for item in values):
        values = dict(enumerate(values))
    outputs = values if isinstance(values, dict) else {None: values}
    if output is None and len(outputs) == 1:
        (output,) = outputs
    if output not in outputs:
        raise ArgumentError(
            f"`output` must be one of {some_of(outputs)} for this model. Received: {output!r}."
        )
    return outputs[output]
