"""The object that serves a model, and its loader."""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np

from keras_stream._util.checks import check_integer
from keras_stream._util.files import atomic_file
from keras_stream._util.trees import Array, Tree, map_leaves
from keras_stream.columns.words import WordPredictions, predictions_by_word, words_field
from keras_stream.errors import (
    ArgumentError,
    ArgumentTypeError,
    MissingExtraError,
    MissingFileError,
    warn,
)
from keras_stream.loader.parent.loader import Loader
from keras_stream.loader.parent.views import for_scores
from keras_stream.loader.worker.readers import reader_for
from keras_stream.serving import file_format
from keras_stream.serving.access import reading_for
from keras_stream.serving.cells import names_of
from keras_stream.serving.file_format import Description
from keras_stream.serving.keys import rows_of_frame
from keras_stream.serving.stage import Stage, describe_pipeline
from keras_stream.serving.steps import describe_batch_steps
from keras_stream.serving.uploads import Uploads
from keras_stream.storage.choice import storage_for
from keras_stream.storage.listing import as_path


class Preprocessor:
    """Turns a path, bytes or one row into the batch that a model gets in validation.

    `seq.preprocessor()` and `ks.load_preprocessor` return one. It holds no data, starts no worker,
    and may be called from several threads. `preprocessor(input)` gives a batch of one.

    Attributes:
        class_names: Those of the sequence, or `None`.

    Example:

    ```python
    preprocessor = seq.preprocessor()
    scores = model.predict_on_batch(preprocessor("photos/cat/0.jpg"))
    print(preprocessor.class_names[scores.argmax()])
    ```
    """

    def __init__(self, description: Description, directory: str | None = None) -> None:
        self._directory = directory
        self._description, self._stage = description, Stage(description)
        self._batch_steps = [step.value for step in description["batch_steps"]]
        self._bounds = [check_integer("buckets", bound, 1) for bound in description["buckets"]]
        self.class_names: Any = _checked_names(description["class_names"])

    def __call__(self, input: Any, /) -> Tree:
        return self.batch([input])

    def batch(self, inputs: Iterable[Any]) -> Tree:
        """Return one batch for several inputs, padded as the sequence pads.

        Args:
            inputs: A list of inputs, or a DataFrame of rows.

        Example:

        ```python
        x = seq.preprocessor().batch(["photos/cat/0.jpg", "photos/dog/0.jpg"])
        ```
        """
        notices: dict[str, str] = {}
        with reading_for(requests := _listed("batch", inputs), self._directory):
            pipeline, plan = self._stage.begin(requests, notices)
        pipeline.batch_steps = self._batch_steps
        if self._bounds and "lengths" in pipeline.source.surveys:
            plan.lengths = np.ma.filled(pipeline.source.survey(plan.indices, "lengths"), 0)
            longest = int(plan.lengths.max())
            plan.pad_to = next((bound for bound in self._bounds if bound >= longest), longest)
        batch = reader_for(pipeline, plan).batch()
        for message in (notices | batch.notices).values():
            warn(message)
        assert batch.values is not None
        return map_leaves(np.array, batch.values[0])  # A worker's memory comes in whole pages.

    def unscale(self, outputs: Tree, inputs: Iterable[Any]) -> Tree:
        """Undo the `scale` of a `WindowSequence` in a model's outputs, as `ks.predict` does.

        The outputs of any other model stay as they are.

        Args:
            outputs: What the model has predicted for `batch(inputs)`.
            inputs: Those inputs, which tell the series.

        Example:

        ```python
        sold = np.arange(50.0)
        windows = ks.WindowSequence(sold, sold, sequence_length=8, horizon=1, scale="series")
        forecast = windows.preprocessor().unscale(np.zeros((1, 1)), [sold[-8:]])
        ```
        """
        requests, own = _listed("unscale", inputs), self._stage.inputs
        return outputs if own is None else own.unscaled(outputs, requests)

    def by_word(self, outputs: Any, inputs: Iterable[Any]) -> list[WordPredictions]:
        """Give each word the prediction for its first piece, as `ks.by_word` does.

        Args:
            outputs: One output of the model for `batch(inputs)`.
            inputs: Those inputs, which have the lists of words.

        Example:

        ```python
        import pandas as pd

        table = pd.DataFrame({"words": [["Ada", "wrote"], ["Go"]]})
        words = ks.TableSequence(table, "words", tokenizer=lambda word: list(word.encode()))
        preprocessor, inputs = words.preprocessor(), [["Go", "Ada"]]
        tagger = keras.Sequential([keras.layers.Embedding(256, 2)])
        (tags,) = preprocessor.by_word(tagger.predict_on_batch(preprocessor.batch(inputs)), inputs)
        ```
        """
        requests, own = _listed("by_word", inputs), self._stage.inputs
        with reading_for(requests, self._directory):
            source = None if own is None else own.source_for(requests, {})
        field, store = words_field(source)
        if isinstance(outputs, Mapping) or not _has_rows(outputs, len(requests)):
            raise ArgumentError(
                f"`outputs` must be one output of the model, with a row for each of the "
                f"{len(requests):,} inputs."
            )
        indices = np.arange(len(requests))
        return predictions_by_word(field, store, indices, names_of(requests), outputs)

    def to_original(
        self,
        inputs: Iterable[Any],
        *,
        boxes: Any = None,
        keypoints: Any = None,
        maps: Any = None,
        bounding_box_format: str | None = None,
    ) -> list[Array]:
        """Take boxes, keypoints or maps from the model's pixels back to those of each image.

        It gives an array for each input, as `to_original` of `ks.predict` does. A function of
        yours in `transform` or `batch_transform` is an error.

        Args:
            inputs: The images that the model got. An open file must be at its start again.
            boxes: The boxes of each image.
            keypoints: Or its points, whose last axis is x, y and any visibility or score.
            maps: Or the values of its pixels, as the model gives them for `batch(inputs)`.
            bounding_box_format: That of `boxes`, which need one. The result is never `rel_`.

        Example:

        ```python
        (centre,) = seq.preprocessor().to_original(["photos/cat/0.jpg"], keypoints=[[15.5, 15.5]])
        ```
        """
        given = {"boxes": boxes, "keypoints": keypoints, "maps": maps}
        with reading_for(requests := _listed("to_original", inputs), self._directory):
            return Uploads(self._description).in_files(requests, given, bounding_box_format)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it to a JSON file, which holds no code, and no paths or rows of the data.

        A function of your own in `transform`, `batch_transform` or `tokenizer` is an error.

        Args:
            path: A local file. One that exists is replaced.

        Example:

        ```python
        seq.preprocessor().save("model.json")
        ```
        """
        target = as_path("path", path)
        if "://" in target:
            raise ArgumentError(f"`path` must be a local file. Received: {target!r}.")
        data = file_format.to_bytes(self._described())
        if not os.path.isdir(folder := os.path.dirname(target) or "."):
            raise MissingFileError(f"The folder {folder!r} does not exist. Make it first.")
        with atomic_file(target) as file:
            file.write(data)

    def _described(self) -> Description:
        return self._description | {"class_names": _checked_names(self.class_names)}

    def __reduce__(self) -> tuple[Any, ...]:
        return Preprocessor, (self._described(), self._directory)

    def __repr__(self) -> str:
        return f"<Preprocessor for {self._description['input']['kind'].replace('_', ' ')}>"


def _listed(method: str, inputs: Any) -> list[Any]:
    if isinstance(inputs, str | bytes | Mapping) or not np.iterable(inputs):
        raise ArgumentTypeError(
            f"`{method}` takes a list of inputs. Received a {type(inputs).__name__}. Put a single "
            "one in a list."
        )
    if not (requests := list(rows_of_frame(inputs))):
        raise ArgumentError(f"`{method}` needs at least one input.")
    return requests


def _has_rows(outputs: Any, count: int) -> bool:
    return isinstance(outputs, Sized) and len(outputs) == count


def _checked_names(names: Any) -> Any:
    if isinstance(names, Mapping):
        return {output: _checked_names(own) for output, own in names.items()}
    if names is not None and (isinstance(names, str | bytes) or not np.iterable(names)):
        raise ArgumentError(f"`class_names` must be a list. Found {names!r:.200}.")
    return None if names is None else list(names)


def _checked_directory(directory: Any) -> str | None:
    if directory is None:
        return None
    path = as_path("directory", directory)
    return path if "://" in path else os.path.abspath(path)


def preprocessor_of(loader: Loader, class_names: Any, directory: Any = None) -> Preprocessor:
    """The preprocessor for the view of a loader that a model is scored on."""
    view = for_scores(loader.view(ordered=True))
    buckets = view.batches.buckets
    return Preprocessor(
        {
            **describe_pipeline(view.pipeline),
            "batch_steps": describe_batch_steps(loader.options),
            "buckets": [] if buckets is None else buckets.bounds.tolist(),
            "class_names": class_names,
        },
        _checked_directory(directory),
    )


def load_preprocessor(
    path: str | os.PathLike[str],
    *,
    directory: str | os.PathLike[str] | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Preprocessor:
    """Read a file that `Preprocessor.save` wrote. This imports no Keras, and runs no code of it.

    Args:
        path: A path or URL.
        directory: The folder, or the URL of one, whose files a string in a request may name.
            Without it, only an input that is itself a string is opened, and never a URL.
        storage_options: For a URL, as for any sequence.

    Example:

    ```python
    seq.preprocessor().save("model.json")
    preprocessor = ks.load_preprocessor("model.json")
    x = preprocessor("photos/cat/0.jpg")
    ```
    """
    name, folder = as_path("path", path), _checked_directory(directory)
    with contextlib.closing(storage_for(name, storage_options)) as storage:
        if not storage.is_remote and not storage.is_file(name):
            raise MissingFileError(f"{name!r} is no file. Pass what `Preprocessor.save` wrote.")
        with storage.open(name) as file:
            file_format.check_size(file.seek(0, os.SEEK_END), name)
            file.seek(0)
            description = file_format.from_bytes(file.read(), name)
    try:
        return Preprocessor(description, folder)
    except MissingExtraError:
        raise
    except Exception as error:  # Each constructor checks its own arguments, in its own way.
        raise file_format.damaged(name, f"{type(error).__name__}: {error}") from None
