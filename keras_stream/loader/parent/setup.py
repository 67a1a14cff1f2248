"""Turns options into a pipeline and its fetcher, for new data and for a view with other options."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from keras_stream._util.trees import TreePath
from keras_stream.cache.folder import open_cache
from keras_stream.errors import ArgumentError, Fix
from keras_stream.loader.parent.fetcher import Fetcher
from keras_stream.loader.parent.fitting import FittedSources, fitted_on
from keras_stream.loader.parent.options import Options
from keras_stream.loader.worker.batch_steps import BatchStep, OneHot, batch_steps_of
from keras_stream.loader.worker.pipeline import Pipeline, Variation
from keras_stream.loader.worker.recoding import Recoding
from keras_stream.source import SIZE_OPTIONS, Changing, Source
from keras_stream.workers.shipping import check_can_ship

_OF_WORKERS = ("workers", "use_multiprocessing", "timeout", "roles")
PIPELINE_OPTIONS = {
    *("transform", "augment", "batch_transform", "batch_augment", "on_error"),
    *("pad_to_largest", "pad_value", "cache", "cache_limit", *_OF_WORKERS),
}
AUGMENT_OF_SIDES = "augment of sides"
"""A name among the changed options that turns off the `augment` of each side."""


def batch_steps(
    options: Options, class_counts: Mapping[TreePath, int]
) -> tuple[list[BatchStep], list[BatchStep]]:
    """The steps for the workers, and those that follow in the training process."""
    steps = batch_steps_of(options.batch_transform, False)
    if class_counts:
        steps.append(BatchStep(OneHot(class_counts), False))
    steps += batch_steps_of(options.batch_augment, True)
    first = list(itertools.takewhile(lambda step: not step.runs_in_parent, steps))
    return first, steps[len(first) :]


def _settings(options: Options, class_counts: Mapping[TreePath, int]) -> dict[str, Any]:
    first, later = batch_steps(options, class_counts)
    names = ("transform", "augment", "pad_to_largest", "pad_value", "roles")
    steps = {"batch_steps": first, "later_steps": [step.is_random for step in later]}
    return {name: getattr(options, name) for name in names} | steps


def _has_functions(options: Options) -> bool:
    own = (not step.runs_in_parent for step in options.batch_steps())
    return options.transform is not None or options.augment is not None or any(own)


def _takes_cache(pipeline: Pipeline) -> bool:
    """Patches differ in each pass, and their scenes are decoded only once with or without it."""
    return not (pipeline.sides or pipeline.source.in_patches)


def _check_can_ship(pipeline: Pipeline, options: Options, with_sources: bool) -> None:
    if options.workers and options.use_multiprocessing and not pipeline.source.needs_threads:
        for step in pipeline.batch_steps:
            check_can_ship(f"`{step.option}`", step.function)
        for own in pipeline.all():
            check_can_ship("`transform`", own.transform)
            check_can_ship("`augment`", own.augment)
            check_can_ship("The source", own.source if with_sources else None)


def _check_crops(pipeline: Pipeline, options: Options) -> None:
    """Refuse a crop as large as the default `image_size`: it would show the whole image."""
    for own in pipeline.all():
        sizes = [step.crop_size for step in own.steps(True) if step.centred()]
        if own is pipeline:
            sizes += [step.crop_size for step in options.batch_steps() if step.crop_size]
        crop = sizes[0] if sizes else None
        for part in own.source.parts.values():
            is_flat = crop and len(crop) == 2
            if crop and is_flat and part.shrunk_to and min(np.subtract(crop, part.shrunk_to)) >= 0:
                raise ArgumentError(
                    f"The crop of {crop} would get images that the default `image_size` has "
                    f"already shrunk to {part.shrunk_to}.",
                    Fix("image_size", "None", "to crop them at their stored size"),
                    Fix("shorter_side", purpose="with a size above the crop's"),
                )


def new_fetcher(source: Source, options: Options, sides: Sequence[Pipeline]) -> Fetcher:
    """The fetcher of a new loader, with workers and caches of its own."""
    source = source.for_functions() if _has_functions(options) else source
    pipeline = Pipeline(source, sides=sides, **_settings(options, {}))
    pipeline = pipeline.copy(skip=options.on_error == "skip")
    if fitted := fitted_on(pipeline, range(len(source))):
        pipeline = pipeline.varied(Variation(fitted=fitted))
    pipeline.declare_roles({})
    pipeline.check_roles()
    for own in pipeline.all():
        if own.cache is None and _takes_cache(own):
            own.cache = open_cache(own.source, options.cache, options.cache_limit)
    _check_crops(pipeline, options)
    _check_can_ship(pipeline, options, with_sources=True)
    return Fetcher(pipeline, options)


def varied_fetcher(
    fetcher: Fetcher,
    before: Options,
    options: Options,
    changed: Collection[str],
    decoding: Mapping[str, Any],
    class_counts: Mapping[TreePath, int],
    recoding: Recoding | None,
) -> Fetcher:
    """The fetcher of a view. It shares the workers, unless options or data call for others."""
    base, earlier = fetcher.base or fetcher, fetcher.variation
    in_all = {**earlier.in_all, "skip": options.on_error == "skip"}
    if AUGMENT_OF_SIDES in changed:
        in_all["augment"] = None
    replaced = SIZE_OPTIONS if decoding.keys() & SIZE_OPTIONS else ()
    kept = {name: value for name, value in earlier.decoding.items() if name not in replaced}
    caches = dict(earlier.caches)
    on_top = {**_settings(options, class_counts), "recoding": recoding}
    variation = Variation(on_top, in_all, {**kept, **decoding}, caches, earlier.fitted)
    pipeline = variation.derive(base.pipeline)
    has_new_cache = "cache" in changed or "cache_limit" in changed
    for number, own in enumerate(pipeline.all()):
        if has_new_cache and _takes_cache(own):
            own.cache = caches[number] = open_cache(own.source, options.cache, options.cache_limit)
        elif decoding and own.cache is not None and not isinstance(own.source, Changing):
            own.cache = caches[number] = own.cache.for_source(own.source)
    if options.roles != before.roles:
        pipeline.declare_roles({})
        pipeline.check_roles()
    source = pipeline.source.for_functions() if _has_functions(options) else pipeline.source
    is_shared = source.needs_threads == pipeline.source.needs_threads
    is_shared &= all(getattr(before, name) == getattr(options, name) for name in _OF_WORKERS)
    # Only the fetcher that watches a source can move its cache along when it changes.
    if has_new_cache and any(isinstance(own.source, Changing) for own in pipeline.all()):
        is_shared = False
    if not is_shared:
        pipeline.source = source
    _check_crops(pipeline, options)
    _check_can_ship(pipeline, options, with_sources=not is_shared)
    return Fetcher(pipeline, options, base, variation) if is_shared else Fetcher(pipeline, options)


def fetcher_with(fetcher: Fetcher, options: Options, **settings: bool) -> Fetcher:
    """A fetcher like this one, but with these settings in all its pipelines."""
    earlier = fetcher.variation
    variation = earlier._replace(in_all={**earlier.in_all, **settings})
    return _sharing_fetcher(fetcher, options, variation)


def fitted_fetcher(fetcher: Fetcher, options: Options, fitted: FittedSources) -> Fetcher:
    """A fetcher like this one, but with other values from training rows."""
    earlier = fetcher.variation
    return _sharing_fetcher(fetcher, options, earlier._replace(fitted={**earlier.fitted, **fitted}))


def _sharing_fetcher(fetcher: Fetcher, options: Options, variation: Variation) -> Fetcher:
    base = fetcher.base or fetcher
    return Fetcher(variation.derive(base.pipeline), options, base, variation)
