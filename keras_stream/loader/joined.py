"""Makes one loader of several, for `concat` and `mix`."""

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.trees import Array, Path, spell_path, spread
from keras_stream.errors import ArgumentError, DataError, SampleError
from keras_stream.loader import strata
from keras_stream.loader.collate import flatten
from keras_stream.loader.joined_source import Joined
from keras_stream.loader.loader import FindHosts, Loader
from keras_stream.loader.options import Options
from keras_stream.loader.recoding import Renumbering
from keras_stream.order.samplers import Mixing, as_array
from keras_stream.source import Role, class_names_by_path, class_path

_SAMPLES_TRIED = 8


def join_loaders(
    loaders: Sequence[Loader],
    options: Options,
    find_hosts: FindHosts,
    weights: Sequence[float] | None = None,
    count: int | None = None,
) -> Loader:
    if any(loader.sides for loader in loaders):
        raise ArgumentError("A ZipSequence cannot be joined. Join its sides, and zip the results.")
    names, renumberings = _match_classes(loaders)
    pipelines = [
        dataclasses.replace(it.pipeline.without_batch_steps(), renumbering=renumbering)
        for it, renumbering in zip(loaders, renumberings, strict=True)
    ]
    source = Joined(
        [it.source for it in loaders],
        [it.samples for it in loaders],
        [it.random for it in loaders],
        renumberings,
        names.get(class_path(loaders[0].source))
        or {str(path[-1]): own for path, own in names.items()}
        or None,
    )
    mixing = _mixing(loaders, weights, count)
    if mixing is not None and (options.balance or not options.shuffle):
        raise ArgumentError(
            "Mixed or balanced sequences are drawn at random by their own quotas, so the result "
            "takes neither `shuffle=False` nor `balance`. For each sample once, use `ordered()`."
        )
    columns = functools.partial(_joined_column, loaders)
    joined = Loader(source, options, find_hosts, pipelines, mixing=mixing, columns=columns)
    _check_alike(joined, loaders)
    return joined


def _joined_column(loaders: Sequence[Loader], name: str | int) -> Array:
    parts = [
        strata.named(loader, name, as_names=True)[as_array(loader.samples)] for loader in loaders
    ]
    return np.concatenate(
        [part.astype(str) if len({it.dtype.kind for it in parts}) > 1 else part for part in parts]
    )


def _mixing(
    loaders: Sequence[Loader], weights: Sequence[float] | None, count: int | None
) -> Mixing | None:
    """A side that is itself mixed or balanced shares its quota out among groups of its own."""
    if weights is None and not any(it.active_mixing or it.options.balance for it in loaders):
        return None
    groups: list[Array] = []
    shares: list[float] = []
    sizes = [
        it.active_mixing.count_for(it.samples) if it.active_mixing else len(it.samples)
        for it in loaders
    ]
    for loader, weight in zip(loaders, weights or sizes, strict=True):
        indices, mixing = as_array(loader.samples), loader.active_mixing
        own = mixing.groups[indices] if mixing else np.zeros(len(indices), np.int32)
        if loader.options.balance:
            own = strata.require_classes(loader, "balance", loader.options.balance)[indices]
        present, numbered = np.unique(own, return_inverse=True)
        inner = mixing.weights[present] if mixing else np.ones(len(present))
        groups.append(numbered.astype(np.int32) + len(shares))
        shares += (weight * inner / inner.sum()).tolist()
    return Mixing(np.concatenate(groups), np.array(shares), count or sum(sizes))


def _is_counting(names: list[str]) -> bool:
    """Integer labels get such names, which say no more than the numbers."""
    return names == list(map(str, range(len(names))))


def _match_classes(
    loaders: Sequence[Loader],
) -> tuple[dict[Path, list[str]], list[Renumbering | None]]:
    sides = [class_names_by_path(loader.source) for loader in loaders]
    kinds = {type(loader.source) for loader in loaders}
    united: dict[Path, list[str]] = {}
    tables: list[dict[Path, tuple[Array, int]]] = [{} for _ in sides]
    for path in dict.fromkeys(path for side in sides for path in side):
        lists = [side.get(path, []) for side in sides]
        if len({all(map(str.isdecimal, names)) for names in lists}) > 1 or not (
            all(lists) or all(map(_is_counting, lists))
        ):
            raise ArgumentError(
                f"Classes are matched by name, but the names for {spell_path(path)} are "
                f"{' and '.join(f'({some_of(it)})' for it in lists)}. Give each sequence "
                "`class_names`."
            )
        if not all(lists):
            continue
        united[path] = names = _united(lists)
        numbers = {name: number for number, name in enumerate(names)}
        for table, own, loader in zip(tables, lists, loaders, strict=True):
            # Records have int64 classes, and files int32.
            if own != names or (len(kinds) > 1 and _has_int64_classes(loader, path)):
                table[path] = np.array([numbers[name] for name in own], np.int32), len(names)
    return united, [Renumbering(table) if table else None for table in tables]


def _has_int64_classes(loader: Loader, path: Path) -> bool:
    part = loader.source.parts.get(path)
    return part is None or bool(part.name)


def _united(lists: list[list[str]]) -> list[str]:
    """Sorted names stay sorted, as they would be in one folder. Otherwise the first order holds."""
    names = list(dict.fromkeys(name for own in lists for name in own))
    _check_letter_case(names, lists)
    order: Any = int if all(map(str.isdecimal, names)) else str
    is_sorted = all(own == sorted(own, key=order) for own in lists)
    return sorted(names, key=order) if is_sorted else names


def _check_letter_case(names: list[str], lists: list[list[str]]) -> None:
    """Names such as "a" and "A" are two classes only if one sequence has them both."""
    spellings = defaultdict(set)
    for name in names:
        spellings[name.casefold()].add(name)
    sides = [set(own) for own in lists]
    for alike in spellings.values():
        if not any(alike <= side for side in sides):
            raise ArgumentError(
                f"The sequences have classes that differ only in letter case: "
                f"{some_of(sorted(alike))}. If they are one class, spell it alike in all. If not, "
                "list them all in the `class_names` of one sequence."
            )


def _check_alike(joined: Loader, loaders: Sequence[Loader]) -> None:
    def layout(loader: Loader) -> object:
        source = loader.source
        first = {path: it.channels_first for path, it in source.parts.items() if it.channels_first}
        return first, source.finishing()

    if any(layout(loader) != layout(loaders[0]) for loader in loaders):
        raise ArgumentError(
            "The sequences differ in `data_format`, in their pixel weights, in the form of their "
            "boxes or in the layer that they feed. Give them the same."
        )
    padded_left = [
        {path for path, part in loader.source.parts.items() if part.pads_left} for loader in loaders
    ]
    if any(paths != padded_left[0] for paths in padded_left):
        raise ArgumentError(
            "The sequences are padded on different sides. Give each `tokenizer` the same "
            "`padding_side`."
        )
    codes = {(path, it.codes) for own in loaders for path, it in own.source.parts.items()}
    for path, count in Counter(path for path, own in codes if own).items():
        if count > 1:
            raise ArgumentError(
                f"The codes in {spell_path(path)} come from different vocabularies. Pass the same "
                "to each sequence, as in `categorical=first.vocabularies`."
            )
    if joined.options.timeout is not None:  # Only workers can honour it.
        return
    assert isinstance(joined.source, Joined)
    starts = joined.source.starts
    forms = {at: _form(joined, loader, starts[at]) for at, loader in enumerate(loaders)}
    (first, expected), *others = [it for it in forms.items() if it[1]] or [(0, {})]
    for at, found in others:
        if found.keys() != expected.keys() or not all(_fit(found[p], expected[p]) for p in found):
            raise ArgumentError(
                f"The sequences differ: a sample of number {first} has {_spell(expected)}, but one "
                f"of number {at} has {_spell(found)}. Make them alike with their options or "
                "`transform`, or pass `pad_to_largest=True` for different sizes."
            )


_Form = tuple[np.dtype[Any], tuple[int | None, ...]]


def _form(joined: Loader, side: Loader, start: int) -> dict[Path, _Form]:
    """The dtype and shape of each part, with `None` for a size that need not agree."""
    for index in start + spread(len(side.samples), _SAMPLES_TRIED):
        try:
            ((_, _, sample, roles, _),) = joined.read_here(np.array([index]), whole_batches=False)
        except (DataError, SampleError) as error:
            if not any(fix.argument == "on_error" for fix in error.fixes):
                raise
            continue  # It is one bad sample, which reading will tell of.
        if sample is None:
            continue
        is_open = not (side.source.fixed_shapes or joined.pipeline.changes_samples(joined.random))
        forms = {}
        for path, leaf in flatten(sample).items():
            part, free = side.source.parts.get(path), set[int]()
            if joined.pipeline.pads or (part and part.pads):
                is_fixed = part and side.source.fixed_shapes and not joined.options.pad_to_largest
                free = set() if is_fixed else set((part and part.varying) or range(leaf.ndim))
            elif is_open and roles.get(path) in (Role.IMAGE, Role.MASK):
                free = {0, 1}  # A view may still crop them.
            forms[path] = (
                leaf.dtype,
                tuple(None if a in free else n for a, n in enumerate(leaf.shape)),
            )
        return forms
    return {}


def _fit(one: _Form, other: _Form) -> bool:
    sizes = zip(one[1], other[1], strict=False)
    same_sizes = all(None in pair or pair[0] == pair[1] for pair in sizes)
    return one[0] == other[0] and len(one[1]) == len(other[1]) and same_sizes


def _spell(forms: dict[Path, _Form]) -> str:
    return ", ".join(f"{spell_path(path)} as {it[0]} {it[1]}" for path, it in forms.items())
