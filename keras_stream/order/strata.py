"""A value for each sample, to stratify, group, balance or weigh by."""

from typing import Any, Protocol

import numpy as np

from keras_stream._util.checks import is_integer, some_of
from keras_stream._util.trees import Array, Tree, TreePath, leaves_with_paths
from keras_stream.class_names import class_names_by_path
from keras_stream.errors import ArgumentError
from keras_stream.order.samples import Samples, as_array
from keras_stream.parts import Y
from keras_stream.source import Source, classes_of


class View(Protocol):
    """Some samples of a source, and what can be found out about them. A `Loader` is one."""

    samples: Samples

    @property
    def source(self) -> Source: ...

    @property
    def sources(self) -> list[Source]: ...

    def survey(self, what: str) -> Array | None: ...

    def labels(self) -> Tree: ...


def classes(view: View) -> Array | None:
    """One class number for each sample of the source, where it has such."""
    if (labels := view.survey("labels")) is not None:
        return classes_of(labels)
    return view.source.classes()


def named(source: Source, name: str | int, as_names: bool = False) -> Array:
    """An output's classes, or else a column, for each sample of the source."""
    outputs = source.outputs()
    if isinstance(name, str) and name in outputs:
        found = classes_of(outputs[name])
        names = class_names_by_path(source).get((1, name))
        if found is None:
            return outputs[name]
        return np.array(names)[found] if as_names and names else found
    column = source.column(name)
    if column is None:
        known = f"Its outputs are {some_of(outputs)}." if outputs else "Pass the values themselves."
        raise ArgumentError(f"This sequence has no table, and no output named {name!r}. {known}")
    return column


def require_classes(view: View, purpose: str, output: str | bool | None = True) -> Array:
    """A class number for each sample of the source, of its only output or of the named one."""
    if isinstance(output, str):
        values = named(view.source, output)
        found = classes_of(values) if values.dtype.kind in "biuf" else _numbered(values)
    else:
        found = classes(view)
    if found is None:
        raise ArgumentError(
            f"`{purpose}` needs one class per sample, known before reading. This sequence has "
            "no such labels; tags and amounts are none. A source of your own can list them in a "
            "`labels` attribute. Of several outputs, name one."
        )
    return found


def class_counts(view: View) -> dict[TreePath, int]:
    """How many classes each label has, by its names or else by its highest number."""
    counts = {path: len(names) for path, names in class_names_by_path(view.source).items()}
    if not counts:
        outputs = view.source.outputs()
        for path, labels in leaves_with_paths(outputs or view.labels(), Y):
            if labels.dtype.kind in "biu" and labels.shape[1:] in ((), (1,)):
                counts[path] = max(2, int(labels.max()) + 1)
    return counts


def is_flag(stratify: Any) -> bool:
    """True if `stratify` only says whether to go by the labels, and brings no values."""
    return isinstance(stratify, bool | np.bool_ | None)


def to_stratify_by(view: View, stratify: Any) -> Array | None:
    """The class of each sample of the view that `stratify` asks for, if there is one."""
    if is_flag(stratify):
        found = classes(view) if stratify else None
        if stratify and found is None:
            found = view.source.strata()
        return None if found is None else found[as_array(view.samples)]
    values = per_sample(view, "stratify", stratify)
    numbers = _numbered(values)
    if 2 * (np.bincount(numbers) == 1).sum() > max(len(numbers), 20):
        raise ArgumentError(
            f"Most values of `stratify` occur only once, such as {values[0]!r}. Put them in a few "
            "bins first, as `numpy.digitize` does."
        )
    return numbers


def are_numbers(view: View, values: Array) -> bool:
    """Whether the classes that `to_stratify_by` found have no names but numbers."""
    if values.dtype.kind == "U":
        return bool(np.char.isdecimal(values).all())
    lists = class_names_by_path(view.source).values()
    return all(str(name).isdecimal() for names in lists for name in names)


def per_sample(view: View, argument: str, given: Any) -> Array:
    """One value for each sample of the view, from a list, a function of the key, or a name."""
    indices = as_array(view.samples)
    if isinstance(given, str) or is_integer(given):
        return named(view.source, given)[indices]
    if callable(given):
        given = [given(view.source.key(index)) for index in indices.tolist()]
    values = np.fromiter(given, object) if np.iterable(given) else np.empty(0)
    if isinstance(given, dict) or len(values) != len(indices):
        raise ArgumentError(
            f"`{argument}` needs one value for each of the {len(indices):,} samples, a function "
            f"of a sample's key, or the name of a column. Received a {type(given).__name__} with "
            f"{len(values):,}."
        )
    return values


def _numbered(values: Array) -> Array:
    texts = values if values.ndim == 1 and not values.dtype.hasobject else list(map(str, values))
    return np.unique(texts, return_inverse=True)[1]
