"""Makes one loader of several, for `concat` and `mix`."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.trees import Array, TreePath, spell_path, spread
from keras_stream.class_names import class_names_by_path, class_path
from keras_stream.errors import ArgumentError, DataError, SampleError
from keras_stream.loader.combine.joined_source import JoinedSource
from keras_stream.loader.parent.loader import FindHosts, Loader
from keras_stream.loader.parent.options import Options
from keras_stream.loader.parent.read_here import read_here
from keras_stream.loader.worker.collate import flatten
from keras_stream.loader.worker.pipeline import Pipeline
from keras_stream.loader.worker.recoding import Renumbering
from keras_stream.loader.worker.steps import Roles
from keras_stream.order import strata
from keras_stream.order.groups import Groups, Mixing, Run
from keras_stream.order.samples import as_array
from keras_stream.parts import VOLUME_ROLES, Role
from keras_stream.patched import Patched, Weighing
from keras_stream.source import Source

_SAMPLES_TRIED = 8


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
    names, renumberings = _match_classes(loaders)
    pipelines = [
        dataclasses.replace(loader.pipeline.without_batch_steps(), renumbering=renumbering)
        for loader, renumbering in zip(loaders, renumberings, strict=True)
    ]
    _weigh_alike(pipelines)
    samples, sides, grids = [loader.samples for loader in loaders], list(range(len(loaders))), {}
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
    _check_declared_alike([pipeline.source for pipeline in pipelines])
    if options.timeout is None:  # Only workers can honour it.
        with joined.reading_here() as pipeline:
            _check_samples_alike(joined, pipeline, loaders, source.starts)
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


def _is_counting(names: list[str]) -> bool:
    """True for the names "0", "1" and so on, which say no more than the numbers."""
    return names == list(map(str, range(len(names))))


def _match_classes(
    loaders: Sequence[Loader],
) -> tuple[dict[TreePath, list[str]], list[Renumbering | None]]:
    """The class names of each label in all sides together, and how each side gets to those."""
    sides = [class_names_by_path(loader.source) for loader in loaders]
    united: dict[TreePath, list[str]] = {}
    tables: list[dict[TreePath, tuple[Array, int]]] = [{} for _ in sides]
    for path in dict.fromkeys(path for side in sides for path in side):
        lists = [side.get(path, []) for side in sides]
        _check_can_match(path, lists)
        if not all(lists):
            continue
        united[path] = names = _united(lists)
        has_declared_side = any(path in loader.source.parts for loader in loaders)
        numbers = {name: number for number, name in enumerate(names)}
        for table, own, loader in zip(tables, lists, loaders, strict=True):
            # A user's own source may give any integers, and renumbering makes them int32.
            is_users = path not in loader.source.parts
            if own != names or (is_users and has_declared_side):
                table[path] = np.array([numbers[name] for name in own], np.int32), len(names)
    return united, [Renumbering(table) if table else None for table in tables]


def _check_can_match(path: TreePath, lists: list[list[str]]) -> None:
    """Refuse sides of which only some have names for a label's classes."""
    are_numbers = {all(map(str.isdecimal, names)) for names in lists}
    if len(are_numbers) > 1 or not (all(lists) or all(map(_is_counting, lists))):
        listed = " and ".join(f"({some_of(names)})" for names in lists)
        raise ArgumentError(
            f"Classes are matched by name, but the names for {spell_path(path)} are {listed}. "
            "Give each sequence `class_names`."
        )


def _united(lists: list[list[str]]) -> list[str]:
    """All the names. If each list is sorted, so are they; otherwise the first order holds."""
    names = list(dict.fromkeys(name for own in lists for name in own))
    _check_letter_case(names, lists)
    order: Any = int if all(map(str.isdecimal, names)) else str
    is_sorted = all(own == sorted(own, key=order) for own in lists)
    return sorted(names, key=order) if is_sorted else names


def _check_letter_case(names: list[str], lists: list[list[str]]) -> None:
    """Refuse names such as "a" and "A", unless one sequence has them both."""
    spellings = defaultdict(set)
    for name in names:
        spellings[name.casefold()].add(name)
    sides = [set(own) for own in lists]
    for alike in spellings.values():
        if len(alike) > 1 and not any(alike <= side for side in sides):
            raise ArgumentError(
                f"The sequences have classes that differ only in letter case: "
                f"{some_of(sorted(alike))}. If they are one class, spell it alike in all. If not, "
                "list them all in the `class_names` of one sequence."
            )


def _layout(source: Source) -> object:
    """All that decides the last changes to a batch."""
    parts = source.parts.items()
    ranks = {path: part.channels_first for path, part in parts if part.channels_first}
    return ranks, source.finishing()


def _padded_left(source: Source) -> set[TreePath]:
    return {path for path, part in source.parts.items() if part.pads_left}


def _check_declared_alike(sources: Sequence[Source]) -> None:
    if any(_layout(source) != _layout(sources[0]) for source in sources):
        raise ArgumentError(
            "The sequences differ in `data_format`, in their pixel weights, in the form of their "
            "boxes or in the layer that they feed, or only some are patches. Give them the same."
        )
    if any(_padded_left(source) != _padded_left(sources[0]) for source in sources):
        raise ArgumentError(
            "The sequences are padded on different sides. Give each `tokenizer` the same "
            "`padding_side`."
        )
    codes: dict[TreePath, object] = {}
    for source in sources:
        for path, part in source.parts.items():
            if part.codes and codes.setdefault(path, part.codes) != part.codes:
                raise ArgumentError(
                    f"The codes in {spell_path(path)} come from different vocabularies. Pass the "
                    "same to each sequence, as in `categorical=first.vocabularies`."
                )


class _Form(NamedTuple):
    """What one part of a sample is like."""

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]
    """It has `None` for a size that need not agree."""

    def fits(self, other: "_Form") -> bool:
        if self.dtype != other.dtype or len(self.shape) != len(other.shape):
            return False
        pairs = zip(self.shape, other.shape, strict=True)
        return all(size is None or same is None or size == same for size, same in pairs)


def _check_samples_alike(
    joined: Loader, pipeline: Pipeline, loaders: Sequence[Loader], starts: Array
) -> None:
    """Read a sample of each side, and refuse sides that cannot share a batch."""
    first = 0
    expected: dict[TreePath, _Form] = {}
    for number, loader in enumerate(loaders):
        found = _forms_of_side(joined, pipeline, loader, starts[number])
        if not expected:
            first, expected = number, found
        elif found and not _all_fit(found, expected):
            raise ArgumentError(
                f"The sequences differ: a sample of number {first} has {_spell(expected)}, but one "
                f"of number {number} has {_spell(found)}. Make them alike with their options or "
                "`transform`, or pass `pad_to_largest=True` for different sizes."
            )


def _forms_of_side(
    joined: Loader, pipeline: Pipeline, side: Loader, start: int
) -> dict[TreePath, _Form]:
    """The form of each part of a good sample. It is empty if none is found."""
    for index in start + spread(len(side.samples), _SAMPLES_TRIED):
        plan = joined.batches.plan_of(np.array([index]))
        try:
            (outcome,) = read_here(pipeline, [plan], None)
        except (DataError, SampleError) as error:
            if not any(fix.argument == "on_error" for fix in error.fixes):
                raise
            continue  # It is one bad sample, which reading will tell of.
        if outcome.sample is None:
            continue
        forms = {}
        for path, leaf in flatten(outcome.sample).items():
            free = _free_axes(joined, side.source, path, leaf.ndim, outcome.roles)
            shape = [None if axis in free else size for axis, size in enumerate(leaf.shape)]
            forms[path] = _Form(leaf.dtype, tuple(shape))
        return forms
    return {}


def _free_axes(
    joined: Loader, side: Source, path: TreePath, rank: int, roles: Roles
) -> Sequence[int]:
    """The axes of a part in which the sides may differ."""
    part = side.parts.get(path)
    if joined.pipeline.pads or (part and part.pads):
        if part and side.fixed_shapes and not joined.options.pad_to_largest:
            return ()
        return part.varying if part and part.varying else range(rank)
    has_final_size = side.fixed_shapes or joined.pipeline.changes_samples(joined.random)
    if not has_final_size and roles.get(path) in (Role.IMAGE, Role.MASK):
        return 0, 1  # A view may still crop them.
    return (0, 1, 2) if not has_final_size and roles.get(path) in VOLUME_ROLES else ()


def _all_fit(found: dict[TreePath, _Form], expected: dict[TreePath, _Form]) -> bool:
    return found.keys() == expected.keys() and all(
        found[path].fits(expected[path]) for path in found
    )


def _spell(forms: dict[TreePath, _Form]) -> str:
    parts = (f"{spell_path(path)} as {dtype} {shape}" for path, (dtype, shape) in forms.items())
    return ", ".join(parts)
