"""Makes one loader of several, for `concat` and `mix`."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from keras_stream.class_names import class_path
from keras_stream.errors import ArgumentError
from keras_stream.loader.combine.joined_checks import check_declared_alike, check_samples_alike
from keras_stream.loader.combine.joined_classes import match_classes
from keras_stream.loader.combine.joined_source import JoinedSource
from keras_stream.loader.parent.loader import FindHosts, Loader
from keras_stream.loader.parent.options import Options
from keras_stream.loader.worker.pipeline import Pipeline
from keras_stream.order import strata
from keras_stream.order.groups import Groups, Mixing, Run
from keras_stream.order.samples import as_array
from keras_stream.patched import Patched, Weighing


def join_loaders(
    loaders: Sequence[Loader],
    options: Options,
    find_hosts: FindHosts,
    weights: Sequence[float] | None = None,
    count: int | None = None,
) -> Loader:
    """A loader of the samples of all `loaders`. With `weights`, it draws `count` in a pass."""
    if any(loader.sides for loader in loaders):
        raise ArgumentError("A ZipSequence cannot be joined. Join its sides, and zip the results.")
    names, renumberings = match_classes(loaders)
    pipelines = [
        dataclasses.replace(loader.pipeline.without_batch_steps(), renumbering=renumbering)
        for loader, renumbering in zip(loaders, renumberings, strict=True)
    ]
    _weigh_alike(pipelines)
    # A side of drawn patches comes again at the end, with the tiles that ordered views read.
    samples = [loader.samples for loader in loaders]
    sides, grids = list(range(len(loaders))), {}
    for number, loader in enumerate(loaders):
        if (tiles := loader.source.in_order(loader.samples)) is not loader.samples:
            grids[number] = len(sides)
            sides.append(number)
            samples.append(tiles)
    pipelines = [pipelines[side] for side in sides]
    by_output = {str(path[-1]): own for path, own in names.items()}
    source = JoinedSource(
        [pipeline.source for pipeline in pipelines],
        samples,
        [loaders[side].random for side in sides],
        [renumberings[side] for side in sides],
        names.get(class_path(loaders[0].source)) or by_output or None,
        grids,
    )
    mixing = _mixing(loaders, weights, count)
    if mixing is not None and (options.balance or not options.shuffle):
        raise ArgumentError(
            "Mixed or balanced sequences are drawn at random by their own quotas, so the result "
            "takes neither `shuffle=False` nor `balance`. For each sample once, use `ordered()`."
        )
    joined = Loader(source, options, find_hosts, pipelines, mixing=mixing)
    first, *others = (loader.training_options for loader in loaders)
    is_alike = all(own.per_class == first.per_class for own in others)
    if first.per_class and is_alike and not options.shuffle:  # They are joined to be scored.
        joined.training_options = first
    check_declared_alike([pipeline.source for pipeline in pipelines])
    if options.timeout is None:  # Only workers can honour it.
        with joined.reading_here() as pipeline:
            check_samples_alike(joined, pipeline, loaders, source.starts)
    return joined


def _weigh_alike(sides: Sequence[Pipeline]) -> None:
    """Give the patches of all sides weights, where those of any side have them."""
    every = (own for side in sides for own in side.all())
    patched = [(own, own.source) for own in every if isinstance(own.source, Patched)]
    drawn = any(source.weighing.drawn for _, source in patched)
    tiles = any(source.weighing.tiles for _, source in patched)
    for own, source in patched:
        own.source = source.with_weighing(Weighing(drawn, tiles))
    for side in sides if patched else ():
        for own in reversed(list(side.all())):
            if isinstance(own.source, JoinedSource):
                own.source = own.source.over([inner.source for inner in own.sides])


def _mixing(
    loaders: Sequence[Loader], weights: Sequence[float] | None, count: int | None
) -> Mixing | None:
    """The groups that a pass draws from and their weights, or `None` for each sample once.

    A side that is itself mixed or balanced shares its quota out among groups of its own.
    """
    if weights is None and not any(side.active_mixing or side.options.balance for side in loaders):
        return None
    runs: list[Run] = []
    shares: list[float] = []
    sizes = [
        side.active_mixing.count_for(side.samples) if side.active_mixing else len(side.samples)
        for side in loaders
    ]
    for loader, weight in zip(loaders, weights or sizes, strict=True):
        mixing, count_of_side = loader.active_mixing, len(loader.samples)
        if loader.options.balance:
            classes = strata.require_classes(loader, "balance", loader.options.balance)
            own = Groups.listed(classes[as_array(loader.samples)])
        elif mixing:
            own = mixing.groups.of(loader.samples)
        else:
            own = Groups([Run(count_of_side, np.zeros(1, np.int32))])
        present = own.present()
        inner = mixing.weights[present] if mixing else np.ones(len(present))
        for size, groups in own.runs:
            runs.append(Run(size, (present.searchsorted(groups) + len(shares)).astype(np.int32)))
        shares += (weight * inner / inner.sum()).tolist()
    return Mixing(Groups(runs), np.array(shares), count or sum(sizes))
