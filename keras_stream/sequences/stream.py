"""The base class of all sequences."""

import os
from typing import Any, Self

import keras
import numpy as np

from keras_stream._util.checks import check_choice
from keras_stream._util.trees import Array
from keras_stream.data.user import UserSource
from keras_stream.errors import ArgumentError, ArgumentTypeError
from keras_stream.loader.fetcher import Skipped
from keras_stream.loader.loader import Loader
from keras_stream.loader.options import Options
from keras_stream.order.samplers import as_array
from keras_stream.preview import DEFAULT_COUNT, DEFAULT_SIZE, Preview, draw
from keras_stream.sequences import summary
from keras_stream.sequences.dataset import LoaderDataset, with_loader
from keras_stream.sequences.hosts import find_hosts
from keras_stream.source import Source, Stored


class StreamSequence(LoaderDataset):
    """A `keras.utils.PyDataset` that reads any source of samples on worker processes.

    A batch is `(x, y)`, `(x, y, sample_weight)` or `(x,)`, as NumPy arrays in the data's own
    dtype; `x` and `y` may be tuples or dicts. Each pass gives every sample exactly once.

    A sequence cannot tell `fit` from `predict`, so `shuffle` and `augment` apply to every read.
    For predictions that line up with `labels` and `file_paths`, use `ordered()` or `ks.predict`.

    Args:
        source: An object with `__len__` and `__getitem__(i) -> (x, y)` for one sample. It may
            also have `labels`, `class_names`, `file_paths`, `key(i)` and, for `cache`,
            `version(i)`. Only the source and the two functions go to the workers, so you may
            subclass this class freely.
        **options: The options that every sequence takes, below.

    Options:
        batch_size: Samples per batch, 32 by default. `None` gives single samples.
        drop_remainder: Leave out the last batch if it is short.
        shuffle: Shuffle all samples anew for each pass. True by default.
        seed: Fixes the order and `augment`. `None` follows `keras.utils.set_random_seed`.
        workers: `"auto"` for about one per usable core, or a count. 0 reads in the calling process.
        use_multiprocessing: True by default; False makes the workers threads.
        max_queue_size: The most batches to read ahead; 4 per worker by default, where batches
            that are read quickly count in groups of up to 20 MB. Fewer are read ahead if they would
            take more than 96 MB per worker.
        transform: `fn(x, y) -> (x, y)` for each sample, on the workers. `y` is `None` without
            labels.
        augment: `fn(x, y, rng) -> (x, y)` after `transform`, but not in `ordered()` views. `rng`
            is a `numpy.random.Generator` that depends only on the seed, pass and sample.
        on_error: `"raise"`, or `"skip"` to leave bad samples out and list them in `skipped`.
        timeout: Seconds after which a read counts as a bad sample. No limit by default.
        pad_to_largest: Pad samples of different shapes to the largest in their batch.
        pad_value: What fills padding: a number for all parts, or a dict such as `{"y": 0}`, with
            "x", "y" or names of parts. By default 0, but -1 for signed integer labels.
        balance: Draw each class equally often. A pass keeps its length.
        buckets: Batch samples of similar length together and pad them to their bucket's bound: a
            number of equally full buckets, or a list of bounds.
        cache: A folder, or True for the user's cache folder. The first pass stores each decoded and
            resized sample there; later passes and runs read it. `transform` and `augment` run anew.
        cache_limit: The most bytes that the cache may take; by default half of the free disk.
        num_shards, shard_index: Read only this host's share. Found automatically under
            `keras.distribution` and `torch.distributed`; pass 1 and 0 to read everything there.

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

    def __init__(self, source: Any, **options: Any) -> None:
        if isinstance(source, keras.utils.PyDataset):
            raise ArgumentTypeError(
                f"The source must give single samples, but {type(source).__name__} is a PyDataset, "
                "which gives batches. To convert it, drop the base class and the batching: let "
                "`__len__` return the number of samples and `__getitem__(i)` return one (x, y)."
            )
        checked = Options.from_keywords(type(self).__name__, options)
        source = source if isinstance(source, Source) else UserSource(source)
        super().__init__(Loader(source, checked, find_hosts))

    @property
    def num_samples(self) -> int:
        """The number of samples, or this host's share of them. `len(seq)` counts batches."""
        return len(self._ks_loader.batches.share.samples)

    @property
    def batch_size(self) -> int | None:
        """The number of samples in a full batch."""
        return self._ks_loader.options.batch_size

    @property
    def num_workers(self) -> int:
        """The number of worker processes or threads; 0 means the calling process reads."""
        return self._ks_loader.fetcher.workers.size

    @property
    def class_names(self) -> list[str] | None:
        """The name of each class number, or `None`."""
        names = self._ks_loader.class_names
        return None if names is None else list(names)

    @property
    def labels(self) -> Array | None:
        """The label of each sample, in the order of `ordered()`. Classes are given as numbers."""
        labels = self._ks_loader.labels()
        return None if labels is None else labels[as_array(self._ks_loader.batches.share.samples)]

    @property
    def file_paths(self) -> list[str] | None:
        """The file of each sample, in the order of `ordered()`. The list is built on each use."""
        source, samples = self._ks_loader.source, self._ks_loader.batches.share.samples
        return source.file_paths(as_array(samples)) if isinstance(source, Stored) else None

    @property
    def skipped(self) -> list[Skipped]:
        """The samples left out so far by `on_error="skip"`, each with `key` and `reason`."""
        return self._ks_loader.fetcher.reports.skipped(self._ks_loader.samples)

    def ordered(self) -> Self:
        """Return a view with no shuffle, `balance` or `augment`, on the same workers.

        Example:

        ```python
        predictions = model.predict(seq.ordered())  # In the order of `seq.file_paths`.
        ```
        """
        return with_loader(self, self._ks_loader.view(ordered=True))

    def split(
        self,
        validation_fraction: float,
        *,
        stratify: bool = True,
        groups: Any = None,
        seed: int = 0,
    ) -> tuple[Self, Self]:
        """Return disjoint training and validation views; the second is `ordered()`.

        The split depends only on the samples' keys, labels and groups and on this `seed`, so a
        later script gets the same one, also after the data has moved.

        Args:
            validation_fraction: The share of samples for validation, rounded down.
            stratify: Give each class that share. Only single-class labels are stratified.
            groups: One value per sample, such as a patient or speaker, in the order of
                `ordered()`; or a function from a sample's key to that value. No group is on
                both sides.
            seed: Chooses the split. It has nothing to do with the sequence's `seed`.

        Example:

        ```python
        train, validation = seq.split(0.2)
        ```
        """
        training, validation = self._ks_loader.split(validation_fraction, stratify, groups, seed)
        views = self._ks_loader.view(training), self._ks_loader.view(validation, ordered=True)
        return with_loader(self, views[0]), with_loader(self, views[1])

    def class_weights(self) -> dict[int, float]:
        """Return weights for `fit(class_weight=...)` that give each class the same total.

        Example:

        ```python
        model.fit(seq, class_weight=seq.class_weights())
        ```
        """
        classes = self._ks_loader.require_classes("class_weights()")[
            as_array(self._ks_loader.samples)
        ]
        present, counts = np.unique(classes, return_counts=True)
        weights = len(classes) / (len(present) * counts)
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

        The grid shows images, masks over their images, or waveforms, with labels and keys. A
        notebook shows the result inline. Samples are read in the calling process; what a subclass
        does to whole batches in `__getitem__` is not shown.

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
        """Make the next `for` loop go on where `get_state` was called, with the same seed.

        A state for other data, another batch size or another number of hosts is refused.

        Example:

        ```python
        seq.set_state(seq.get_state())
        ```
        """
        self._ks_loader.set_state(saved)

    def to_tf_dataset(self, strategy: Any = None) -> Any:
        """Return a `tf.data.Dataset` with static shapes and a known cardinality.

        The batch axis is static where all batches are full. Under a multi-worker `strategy` (by
        default the one in scope) the result is a distributed dataset of this host's share, and
        `batch_size` counts per host.

        Example:

        ```python
        model.fit(seq.to_tf_dataset(), shuffle=False)
        ```
        """
        from keras_stream.sequences.tf_dataset import to_tf_dataset

        return to_tf_dataset(self, strategy)

    def _keep_subset(self, validation_split: float | None, subset: str | None) -> None:
        """Apply the `validation_split` and `subset` of Keras's folder loaders."""
        if subset == "both":
            raise ArgumentError(
                'A constructor gives one sequence, so `subset="both"` cannot work. Use `split`: '
                f"`train, val = {type(self).__name__}(...).split({validation_split or 0.2})`."
            )
        check_choice("subset", subset, ("training", "validation", None))
        if bool(validation_split) != bool(subset):
            raise ArgumentError(
                "`validation_split` and `subset` must be given together. Received: "
                f"validation_split={validation_split!r}, subset={subset!r}. Or use `split`."
            )
        if validation_split:
            validates = subset == "validation"
            half = self._ks_loader.split(validation_split)[validates]
            self._adopt(self._ks_loader.view(half, ordered=validates))
