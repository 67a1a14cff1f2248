"""The methods that give views: some of a sequence's samples, or the same with other options."""

from typing import Any, Self, Unpack

from keras_stream._util.checks import check_flag, some_of
from keras_stream._util.trees import Array
from keras_stream.bridge.caller import with_layer_steps
from keras_stream.bridge.dataset import LoaderDataset, with_loader
from keras_stream.errors import ArgumentTypeError, warn
from keras_stream.loader.parent.views import halves, part, with_one_draw
from keras_stream.loader.worker.listed_steps import as_function
from keras_stream.loader.worker.steps import centred_steps
from keras_stream.order import subsets
from keras_stream.order.samples import Samples
from keras_stream.sequences.signatures import given_options, inherits_options
from keras_stream.sources.arguments import check_names
from keras_stream.sources.keywords import (
    AudioKeywords,
    CommonKeywords,
    ImageKeywords,
    MoreViewKeywords,
    SequenceKeywords,
    VideoKeywords,
    pick,
)


class ViewKeywords(CommonKeywords, MoreViewKeywords, ImageKeywords, AudioKeywords, VideoKeywords):
    """The `**options` of `with_options`. A sequence takes those that its kind of data has."""


class Views(LoaderDataset):
    """The methods that give views. A view shares the workers, the cache and the user's class."""

    @inherits_options()
    def with_options(self, **options: Unpack[ViewKeywords]) -> Self:
        """Return a view of the same samples with other options.

        Other ways to decode have a cache of their own, in the same folder. Another value for
        `workers`, `use_multiprocessing`, `timeout` or `roles` gives the view workers of its own.

        Args:
            **options: The options of every sequence but `pad_value`, and the image options, audio
                options or video options of this data.

        Example:

        ```python
        flipped = seq.with_options(augment=ks.augment.RandomFlip(), batch_size=2)
        larger = seq.with_options(image_size=48)
        ```
        """
        loader, given = self._ks_loader, given_options(**options)
        if fixed := sorted(given.keys() & {"label_mode", "class_names", "labels", "x", "y"}):
            raise ArgumentTypeError(
                f"A view has the labels of its sequence, so it cannot change {some_of(fixed)}. "
                "Pass that to the constructor."
            )
        if "pad_value" in given:  # Sources pad too, and some before the cache.
            raise ArgumentTypeError("A view cannot change `pad_value`. Pass it to the constructor.")
        if loader.cut_from and (own := given.keys() & set(loader.cut_from.decode_option_names)):
            raise ArgumentTypeError(
                f"A view of patches cannot change {some_of(sorted(own))}, which is about their "
                "scenes. Call `with_options` before `patches`."
            )
        of_decoding = loader.decode_option_names
        known = [*CommonKeywords.__annotations__, *MoreViewKeywords.__annotations__, *of_decoding]
        check_names(f"This {type(self).__name__}.with_options", given, known)
        decoding = {name: value for name, value in given.items() if name in of_decoding}
        changes = with_layer_steps(pick(given, SequenceKeywords))
        augment = as_function("augment", changes.get("augment"))
        if not loader.random and augment is not None and not centred_steps(augment):
            warn(
                "`augment` has no effect in a validation or `ordered()` view, unless you go on "
                "with `.ordered(augment=True)` for one fixed draw."
            )
        if changes.get("shuffle") is False:
            changes = {"balance": False, "per_class": None, **changes}
        if "cache" in changes and not changes["cache"]:
            changes.setdefault("cache_limit", None)
        return with_loader(self, loader.view(decoding=decoding, **changes))

    def ordered(self, seed: int | None = None, *, augment: bool = False) -> Self:
        """Return a view with every sample once, and no `augment` or `batch_augment`.

        `predict`, `evaluate` and `validation_data=` read any sequence like this by themselves.

        Args:
            seed: Shuffle once by this seed, and keep that order in every pass.
            augment: Keep one draw of the augmentation, the same in every pass and also for scores.
                A self-supervised model needs this for validation.

        Example:

        ```python
        for x, y in seq.ordered():  # In the order of `seq.file_paths`.
            print(y)
        ```
        """
        check_flag("augment", augment)
        loader = self._ks_loader
        samples = None if seed is None else subsets.shuffled(loader.view(ordered=True), seed)
        view = with_one_draw(loader, samples) if augment else loader.view(samples, ordered=True)
        return with_loader(self, view)

    def subset(self, selection: Any) -> Self:
        """Return a view of some samples.

        Args:
            selection: Their places in `ordered()`, in the order that you want; or True or False
                for each sample. With several hosts, it is about the samples of all.

        Example:

        ```python
        cats = seq.subset(seq.labels == 0)
        ```
        """
        return self._picked(subsets.subset(self._ks_loader, selection))

    def sample(self, count: int, seed: int = 0) -> Self:
        """Return a view of `count` random samples, with the classes in proportion.

        Args:
            count: The number of samples.
            seed: Chooses them.

        Example:

        ```python
        model.fit(seq.sample(4))
        ```
        """
        return self._picked(subsets.sample(self._ks_loader, count, seed), as_long=True)

    def _picked(self, samples: Samples, as_long: bool = False) -> Self:
        loader = self._ks_loader
        view = part(loader, samples, as_long)
        view.picked_from = (*loader.picked_from, len(loader.samples))
        return with_loader(self, view)

    def split(
        self,
        validation_fraction: float,
        *,
        stratify: Any = True,
        groups: Any = None,
        seed: int = 0,
        shuffle: bool = True,
        gap: int = 0,
    ) -> tuple[Self, Self]:
        """Return disjoint training and validation views; the second is `ordered()`.

        The split depends only on the samples' keys, labels and groups and on this `seed`, so a
        later script gets the same one, also after the data has moved. The windows of a
        `WindowSequence` are split by `groups`, or by time: training ends before the targets of
        validation begin.

        Args:
            validation_fraction: The share of samples for validation, rounded down.
            stratify: Give each class that share. True stratifies by single-class labels, where
                there are such. Or any value per sample, in the forms that `groups` takes.
            groups: One value per sample, such as a patient or speaker: a list in the order of
                `ordered()`, a function of the sample's key, or the name of an output, a table's
                column or a record's feature. No group is on both sides.
            seed: Chooses the split. It has nothing to do with the sequence's `seed`.
            shuffle: False keeps the last samples for validation, as for data in order of time.
            gap: With `shuffle=False`, leave out this many samples before them.

        Example:

        ```python
        train, validation = seq.split(0.2)
        ```
        """
        halves = subsets.split(
            self._ks_loader, validation_fraction, stratify, groups, seed, shuffle, gap
        )
        return self._pair(*halves)

    def folds(
        self, count: int, *, stratify: Any = True, groups: Any = None, seed: int = 0
    ) -> list[tuple[Self, Self]]:
        """Return `count` pairs like those of `split`, in which each sample is validated once.

        The folds of a `WindowSequence` train only on what comes before their validation, so its
        first stretch is never validated.

        Args:
            count: The number of folds.
            stratify, groups, seed: As for `split`.

        Example:

        ```python
        for train, validation in seq.folds(2):
            model.fit(train, validation_data=validation)
        ```
        """
        halves = subsets.folds(self._ks_loader, count, stratify, groups, seed)
        return [self._pair(training, validation) for training, validation in halves]

    def _pair(self, training: Array, validation: Array) -> tuple[Self, Self]:
        first, second = halves(self._ks_loader, training, validation)
        return with_loader(self, first), with_loader(self, second)
