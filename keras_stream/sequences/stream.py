"""The base class of all sequences."""

import copy
import os
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, Self, Unpack

import keras
import numpy as np

from keras_stream._util.checks import check_kind
from keras_stream._util.trees import TreePath, map_leaves
from keras_stream.bridge.caller import keras_caller
from keras_stream.bridge.dataset import LoaderDataset
from keras_stream.bridge.hosts import find_hosts
from keras_stream.errors import ArgumentError, ArgumentTypeError, KerasStreamError
from keras_stream.loader.parent.fetcher import Skipped
from keras_stream.loader.parent.loader import changes_batches
from keras_stream.loader.parent.options import Augment, Cache, OnError, Options, Transform, Workers
from keras_stream.order import strata
from keras_stream.order.samples import as_array
from keras_stream.parts import Part
from keras_stream.preview import DEFAULT_COUNT, DEFAULT_SIZE, Preview, draw, summary
from keras_stream.sequences.option_groups import EVERY
from keras_stream.sequences.patches import Patches
from keras_stream.sequences.signatures import given_options, shows_options
from keras_stream.sources.arguments import argument_types, check_names
from keras_stream.sources.keywords import MoreKeywords
from keras_stream.sources.opened import Opened, Recipe
from keras_stream.sources.splits import Splits, open_splits
from keras_stream.sources.user.opener import open_source

if TYPE_CHECKING:
    from keras_stream.serving.preprocessor import Preprocessor


class Fact:
    """A property that gives way where a user's subclass has an attribute of its name."""

    def __init__(self, getter: Callable[[Any], Any]) -> None:
        self.fget, self.__doc__ = getter, getter.__doc__

    def __get__(self, sequence: Any, kind: type) -> Any:
        return self if sequence is None else self.fget(sequence)


def _refuse_batches(source: object) -> None:
    if isinstance(source, keras.utils.PyDataset):
        raise ArgumentTypeError(
            f"The source must give single samples, but {type(source).__name__} is a PyDataset, "
            "which gives batches. To convert it, drop the base class and the batching: let "
            "`__len__` return the number of samples and `__getitem__(i)` return one (x, y)."
        )


@shows_options(EVERY)
class StreamSequence(Patches):
    """A `keras.utils.PyDataset` that reads any source of samples on worker processes.

    Every sequence is one of these, and has its options and members. A batch is `(x, y)`,
    `(x, y, sample_weight)` or `(x,)`, as NumPy arrays in the data's own dtype; `x` and `y` may be
    tuples or dicts.

    `for batch in seq` runs one new pass, which gives every sample exactly once. `seq[i]` is a batch
    of one pass, which stays the same until you call `seq.on_epoch_end()`. `len(seq)` counts
    batches.

    `shuffle`, `augment`, `balance`, `per_class` and `drop_remainder` are for training. `predict`,
    `evaluate` and `validation_data=` get every sample once. Predictions are in the order of
    `labels` and `file_paths`.

    Args:
        source: An object with `__len__` and `__getitem__(i) -> (x, y)` for one sample. It may
            also have `labels`, `class_names`, `file_paths`, `key(i)` and, for `cache`,
            `version(i)`. Only the source and the two functions go to the workers, so you may
            subclass this class freely.
        **options: The options of every sequence.

    Example:

    ```python
    class Squares:
        def __len__(self):
            return 1000

        def __getitem__(self, i):
            x = np.float32([i / 1000])
            return x, x * x

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    model.fit(ks.StreamSequence(Squares(), batch_size=64))
    ```
    """

    _ks_recipe: Recipe
    _ks_class_names: Any = None
    """Those of the original, in a sequence that `like` made of data without labels."""
    _ks_label_parts: Mapping[TreePath, Part] = {}
    """Likewise."""

    def __init__(
        self,
        source: Any,
        *,
        batch_size: int | None = Options.batch_size,
        shuffle: bool = Options.shuffle,
        seed: int | None = None,
        workers: Workers = Options.workers,
        cache: Cache = None,
        transform: Transform | None = None,
        augment: Augment | None = None,
        on_error: OnError = Options.on_error,
        **options: Unpack[MoreKeywords],
    ) -> None:
        _refuse_batches(source)
        opened = open_source(
            source,
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            workers=workers,
            cache=cache,
            transform=transform,
            augment=augment,
            on_error=on_error,
            caller=keras_caller(self),
            **options,
        )
        self._start(opened)

    def _start(self, opened: Opened[Recipe]) -> None:
        """Every constructor ends here, with what its opener has returned."""
        if opened.report:
            print(opened.report)
        LoaderDataset.__init__(self, opened.loader(find_hosts))
        self._ks_recipe = opened.recipe

    @Fact
    def num_samples(self) -> int:
        """The number of samples, or this host's share of them. `len(seq)` counts batches."""
        return self._ks_loader.batches.share.size

    @Fact
    def batch_size(self) -> int | None:
        """The number of samples in a full batch."""
        size = self._ks_loader.options.batch_size
        return size and int(size)

    @property
    def num_workers(self) -> int:
        """The number of worker processes or threads; 0 means the calling process reads."""
        return self._ks_loader.fetcher.workers.size

    @Fact
    def class_names(self) -> Any:
        """The name of each class number, or `None`. For several outputs, a dict of such lists."""
        names = self._ks_loader.class_names
        names = self._ks_class_names if names is None else names
        if isinstance(names, dict):
            return {output: list(own) for output, own in names.items()}
        return None if names is None else list(names)

    @Fact
    def labels(self) -> Any:
        """The label of each sample, in the order of `ordered()`. Classes are given as numbers.

        Where the labels are inside records, the first use reads them all.
        """
        indices = as_array(self._ks_loader.batches.share.samples)
        return map_leaves(lambda labels: labels[indices], self._ks_loader.labels())

    @Fact
    def file_paths(self) -> list[str] | None:
        """The file of each sample, in the order of `ordered()`. The list is built on each use."""
        source, samples = self._ks_loader.source, self._ks_loader.batches.share.samples
        return source.file_paths(as_array(samples))

    @property
    def skipped(self) -> list[Skipped]:
        """The samples left out so far by `on_error="skip"`, each with `key` and `reason`."""
        return self._ks_loader.fetcher.reports.skipped(self._ks_loader.samples)

    @Fact
    def training(self) -> bool:
        """False in validation and `ordered()` views, and while a model is scored or predicts."""
        return self._ks_loader.random and not self._ks_loader.keeps_one_draw

    @Fact
    def decode_options(self) -> dict[str, Any] | None:
        """What makes `load_image`, `load_audio` or `load_video` decode as this does, for JSON."""
        sources = (own.source for own in self._ks_loader.pipeline.all() if not own.sides)
        first, *others = (source.decode_options() for source in sources)
        return first if all(other == first for other in others) else None

    @classmethod
    def splits(cls, root: Any, **options: Any) -> dict[str, Self]:
        """Open the training, validation and test sets that the names of files or folders mark.

        The keys are `"train"` and, where there are such, `"validation"` and `"test"`. The last two
        come from `like`, so they are ordered, share the classes of the first, and may lack labels.

        Args:
            root: The folder that holds the splits, or a glob of tables or shards. Or a dict from
                the names of splits to their data, such as a Hugging Face `DatasetDict`; a tuple in
                it stands for several arguments, such as `(x, y)`.
            **options: The constructor's other arguments, by name. For a list sequence, those of
                `from_table`.

        Example:

        ```python
        sets = ks.ImageFolderSequence.splits("data", image_size=32)
        model.fit(sets["train"], validation_data=sets["validation"])
        ```
        """
        given = given_options(**options)
        cls._check_names("splits", given, cls._options_of_splits())
        return open_splits(root, given, cls._find_splits, cls._open_training_set)

    @classmethod
    def _check_names(cls, method: str, given: Collection[str], known: Collection[str]) -> None:
        """Refuse unknown options before a method does slow work and then calls the constructor."""
        if cls.__init__.__module__.startswith("keras_stream."):  # A user's may take others.
            check_names(f"{cls.__name__}.{method}", given, known)

    @classmethod
    def _options_of_splits(cls) -> Collection[str]:
        return argument_types(cls.__init__)

    @classmethod
    def _find_splits(cls, root: Any, options: Mapping[str, Any]) -> Splits:
        raise ArgumentTypeError(
            f"{cls.__name__} reads no files itself, so `splits` needs a dict of sources, such as "
            f'`{{"train": ..., "test": ...}}`. Received: {root!r:.200}.'
        )

    @classmethod
    def _open_training_set(cls, *data: Any, **options: Any) -> Self:
        return cls(*data, **options)

    def like(self, data: Any) -> Self:
        """Return an ordered view of other data, read as this sequence reads its own.

        It has this view's options, classes and vocabularies, and what was settled from the data,
        such as the depth of images, the sample rate and the types of columns. The labels may be
        absent. A class that this sequence lacks is an error.

        Args:
            data: What the constructor takes first. More may follow where the constructor takes
                more data: `labels`, `masks`, `y`, `targets` or `images`.

        Example:

        ```python
        unseen = seq.like("data/test")
        predictions = model.predict(unseen)
        ```
        """
        if self._ks_loader.pipeline.sides:
            raise ArgumentError(
                "This sequence joins others, which may each read their data in another way. Call "
                "`like` on one of those, or on each, and join the results."
            )
        _refuse_batches(data)
        return self._like(data, class_names=self.class_names)

    def _like(self, *data: Any, **more: Any) -> Self:
        """A copy of this sequence, of the user's class too, that reads other data in order."""
        loader = self._ks_loader
        if loader.cut_from is not None:
            return self._patches_like(lambda scenes: scenes._like(*data, **more))
        try:
            opened = self._ks_recipe.like(loader.source, loader.options, *data, **more)
        except KerasStreamError as error:
            raise _with_advice_for_like(error, argument_types(self.like)) from None
        if opened.report:
            print(opened.report)
        view = copy.copy(self)
        LoaderDataset.__init__(view, opened.loader_like(loader, find_hosts))
        view._ks_class_names = self.class_names
        view._ks_label_parts = loader.source.label_parts() or self._ks_label_parts
        return view

    def preprocessor(self, *, directory: str | os.PathLike[str] | None = None) -> "Preprocessor":
        """Return an object that turns a path, bytes or one row into what a model gets from this.

        It reads as a validation view does, with the same decoding, `transform`, centre crops,
        vocabularies and tokenizers. It holds no data, and can be saved for a server without Keras.

        Args:
            directory: As for `ks.load_preprocessor`.

        Example:

        ```python
        preprocessor = seq.preprocessor()
        scores = model.predict_on_batch(preprocessor("photos/cat/0.jpg"))
        preprocessor.save("model.json")
        ```
        """
        from keras_stream.serving.preprocessor import preprocessor_of  # It loads every kind.

        if changes_batches(self):
            raise ArgumentError(
                f"{type(self).__name__} changes batches in its own `__getitem__`, which a "
                "preprocessor cannot run. Do that work in `transform` or `batch_transform`."
            )
        return preprocessor_of(self._ks_loader, self.class_names, directory)

    def class_weights(self, output: str | None = None) -> dict[int, float]:
        """Return weights for `fit(class_weight=...)` that give each class the same total.

        Where each word has a label, words are counted, which reads that column once.

        Args:
            output: Which of several outputs has the classes.

        Example:

        ```python
        model.fit(seq, class_weight=seq.class_weights())
        ```
        """
        from keras_stream.columns.words import count_word_classes  # It loads the table readers.

        check_kind("output", output, str | None, "the name of an output")
        loader = self._ks_loader
        samples = as_array(loader.samples)
        if of_words := count_word_classes(loader.source, samples, output):
            present, counts = of_words
        else:
            classes = strata.require_classes(loader, "class_weights()", output)[samples]
            present, numbered = np.unique(classes, return_inverse=True)
            mixing = loader.active_mixing
            counts = np.bincount(numbered, mixing.chances(loader.samples) if mixing else None)
        present, counts = present[counts > 0], counts[counts > 0]
        weights = counts.sum() / (len(present) * counts)
        return dict(zip(present.tolist(), weights.tolist(), strict=True))

    def preview(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        count: int = DEFAULT_COUNT,
        columns: int | None = None,
        size: int = DEFAULT_SIZE,
    ) -> Preview:
        """Draw the first samples of the next pass, as the model will get them, and use none up.

        The grid shows images with their masks or boxes, slices of volumes, frames, waveforms,
        series or text. A notebook shows it inline. Samples are read in the calling process. It
        shows what `batch_augment` does, but not what a subclass does in `__getitem__`.

        Args:
            path: Also save the picture to this file.
            count: The number of samples.
            columns: Samples per row; by default as many as fit a notebook's width.
            size: The side of each sample's picture, in pixels.

        Example:

        ```python
        seq.preview("sheet.png", count=8)
        ```
        """
        sheet = draw(self._ks_loader, None, count, columns, size)
        if path is not None:
            sheet.save(path)
        return sheet

    def __repr__(self) -> str:
        return summary.as_text(self)

    def _repr_html_(self) -> str:
        return summary.as_html(self)

    def get_state(self) -> dict[str, Any]:
        """Return the position after the last batch handed out, as a small dict fit for JSON.

        It is for loops of your own. For `fit`, use `ks.callbacks.Resume`.

        Example:

        ```python
        batches = iter(seq)
        next(batches)
        state = seq.get_state()
        ```
        """
        return self._ks_loader.get_state()

    def set_state(self, saved: dict[str, Any]) -> None:
        """Make the next `for` loop or `fit` go on where `get_state` was called, with the same seed.

        With another batch size or number of hosts, the samples that the pass has left are shared
        out anew; give every host the same state then. A state for other data is refused.

        Args:
            saved: What `get_state` returned.

        Example:

        ```python
        seq.set_state(seq.get_state())
        ```
        """
        self._ks_loader.set_state(saved)

    def to_tf_dataset(self, strategy: Any = None) -> Any:
        """Return a `tf.data.Dataset` with static shapes and a known cardinality.

        The batch axis is static where all batches are full. Scores and predictions get every sample
        once and in order through it too.

        Args:
            strategy: By default the one in scope. Under a multi-worker strategy, the result is a
                distributed dataset of this host's share, and `batch_size` counts per host.

        Example:

        ```python
        model.fit(seq.to_tf_dataset())
        ```
        """
        from keras_stream.bridge.tf_dataset import to_tf_dataset

        return to_tf_dataset(self, strategy)


def _with_advice_for_like(error: KerasStreamError, taken: Collection[str]) -> KerasStreamError:
    """Say where the arguments belong that an error advises, but `like` does not take."""
    if any(fix.argument not in taken for fix in error.fixes):
        error.problem += " `like` reads with the options of the original sequence, so change those."
    return error
