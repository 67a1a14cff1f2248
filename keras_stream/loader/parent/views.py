"""The views of a loader that serve one purpose each: splits, scores, patches and so on."""

import dataclasses
from typing import Any

from keras_stream.errors import ArgumentError
from keras_stream.loader.parent import fitting, setup
from keras_stream.loader.parent.loader import Loader
from keras_stream.loader.parent.mode import ONE_DRAW, Mode
from keras_stream.loader.parent.options import Options
from keras_stream.loader.worker.batch_steps import batch_steps_of
from keras_stream.loader.worker.listed_steps import as_function
from keras_stream.loader.worker.recoding import Recoding
from keras_stream.loader.worker.steps import unaugmented_steps
from keras_stream.order.samplers import derive_key, shuffled_range
from keras_stream.order.samples import Samples, take
from keras_stream.source import Source


def part(loader: Loader, samples: Samples, as_long: bool = False) -> Loader:
    """Some of the samples. What was fitted on the loader's own is fitted on them alone."""
    return loader.view(samples, as_long=as_long, fitted=fitting.fitted_on(loader.pipeline, samples))


def halves(loader: Loader, training: Samples, validation: Samples) -> tuple[Loader, Loader]:
    """The views of a split. Both have what is fitted on the first."""
    first = part(loader, training)
    fitted = fitting.passed_on(fitting.fitted_of(first.pipeline))
    return first, loader.view(validation, ordered=True, fitted=fitted)


def patches_over(scenes: Loader, patches: Source, options: Options) -> Loader:
    """A loader of patches of these scenes, for the same purpose, with workers of its own."""
    loader = Loader(patches, options, scenes.find_hosts)
    loader.cut_from, loader.training_options = scenes, scenes.training_options
    if scenes.random and not scenes.mode.is_fixed:
        return loader
    return loader.view(ordered=True, mode=scenes.mode)


def own_share(loader: Loader) -> Loader:
    """This host's samples, as a view whose own views and patches are not shared out again."""
    alone = loader.hosts._replace(total=1, own=0, keras_deals=False)
    view = loader.view(loader.batches.share.samples, hosts=alone)
    view.find_hosts = lambda _: alone
    return view


def for_scores(
    loader: Loader,
    recoding: Recoding | None = None,
    shuffle: bool = False,
    keeps_groups: bool = False,
) -> Loader:
    """The view that a model is scored on: every sample once, and the same in every pass.

    With `shuffle`, the order is one fixed random one, so that its start is a fair sample.
    """
    keeps_draw, options = loader.keeps_one_draw, loader.options
    mode = Mode(
        random=keeps_draw,
        is_fixed=True,
        centres_crops=True,
        is_filled=True,
        keeps_groups=keeps_groups,
        recoding=recoding,
    )
    changes: dict[str, Any] = {"drop_remainder": False}
    crops = [step.centred() for step in batch_steps_of(options.batch_augment, True)]
    if any(crops) and not (keeps_draw or loader.source.in_patches):
        steps = batch_steps_of(options.batch_transform, False)
        changes["batch_transform"] = [*steps, *filter(None, crops)]
    samples = None
    if shuffle and loader.sides:  # The rows of a zip are never shuffled, only its sides.
        samples = take(loader.samples, shuffled_range(len(loader.samples), 0))
    elif shuffle:
        changes.update(shuffle=True, seed=loader.batches.seed if keeps_draw else 0)
    return loader.view(samples, ordered=True, mode=mode, **changes)


def each_once(loader: Loader, shuffle: bool, unpadded: bool = False) -> Loader:
    """A view that gives every sample, unaugmented and always in batches.

    With `unpadded`, it gives the values that a model would get, and no others.
    """
    changes: dict[str, Any] = {"batch_size": loader.options.batch_size or 1}
    varies = loader.pipeline.pads or any(part.varying for part in loader.source.parts.values())
    if unpadded and varies and not loader.source.fixed_shapes:
        changes.update(batch_size=1, buckets=None)
    mode = Mode(random=False, centres_crops=unpadded)
    return loader.view(ordered=True, mode=mode, shuffle=shuffle, drop_remainder=False, **changes)


def with_one_draw(loader: Loader, samples: Samples | None = None) -> Loader:
    """An ordered view that augments, alike in every pass and in every run."""
    return loader.view(samples, ordered=True, mode=ONE_DRAW, seed=loader.options.seed or 0)


def augmented_in_order(loader: Loader, augment: Any, passes: int) -> list[Loader]:
    """Views that give every sample once, each with other draws of `augment` and of no more."""
    plain = loader.view(ordered=True, mode=ONE_DRAW)
    if not unaugmented_steps(as_function("augment", augment), False):
        if any(unaugmented_steps(own.augment, False) for own in loader.pipeline.sides):
            raise ArgumentError(
                "The joined sequences scale their images in `augment`, which this `augment` "
                "replaces. End it with the same scaling, such as `A.Normalize()`."
            )
        if scaling := unaugmented_steps(loader.options.augment, False):
            augment = [augment, *scaling]
    options = dataclasses.replace(plain.options, augment=augment, batch_augment=None)
    plain.vary(plain.options, options, [setup.AUGMENT_OF_SIDES], {})
    plain.options = options
    depth, seed = max(1, loader.max_queue_size // passes), loader.batches.seed
    return [plain.view(seed=derive_key(seed, n), max_queue_size=depth) for n in range(passes)]
