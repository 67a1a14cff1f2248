"""Refuses to join sides whose samples cannot share a batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.trees import Array, TreePath, spell_path, spread
from keras_stream.errors import ArgumentError, DataError, SampleError
from keras_stream.loader.parent.loader import Loader
from keras_stream.loader.parent.read_here import read_here
from keras_stream.loader.worker.collate import flatten
from keras_stream.loader.worker.pipeline import Pipeline
from keras_stream.loader.worker.steps import Roles
from keras_stream.parts import VOLUME_ROLES, Role
from keras_stream.source import Source

_SAMPLES_TRIED = 8


def _layout(source: Source) -> object:
    """All that decides the last changes to a batch."""
    parts = source.parts.items()
    ranks = {path: part.channels_first for path, part in parts if part.channels_first}
    return ranks, source.finishing()


def _padded_left(source: Source) -> set[TreePath]:
    return {path for path, part in source.parts.items() if part.pads_left}


def check_declared_alike(sources: Sequence[Source]) -> None:
    """Refuse sources that finish, pad or code their samples in different ways."""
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


def check_samples_alike(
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
