"""Says what each part of a window is."""

import functools
from collections.abc import Callable

from keras_stream._util.trees import Array, Tree, TreePath, leaves_with_paths, map_with_paths
from keras_stream.parts import Part, Role, X, Y
from keras_stream.sources.series.readers import ROW, Readers, RowReader, as_inputs


def parts_of(readers: Readers, has_horizon: bool) -> dict[TreePath, Part]:
    inputs, targets, future, ids = readers
    x = as_inputs(_inputs(inputs, True), _inputs(future, True), _inputs(ids, False))
    parts = {path: part() for path, part in leaves_with_paths(x, X)}
    if targets is None:
        return parts
    for path, row in leaves_with_paths(targets.some_row(), Y):
        parts[path] = Part(_role(row, has_horizon))
    if targets.fields is None and targets.class_names:
        parts[Y] = Part(Role.CLASS)
    for path, field in leaves_with_paths(targets.fields, Y):
        if field.class_names:
            parts[path] = Part(Role.CLASS, name=str(field.column))
    return parts


def named_targets(targets: RowReader | None) -> dict[TreePath, Part]:
    """The parts of y as their table has them, with the names of their columns."""
    fields = leaves_with_paths(None if targets is None else targets.fields, Y)
    parts = {path: part for path, field in fields for part in field.parts.values()}
    return {
        path: part._replace(name="") if part.name == ROW else part for path, part in parts.items()
    }


def _inputs(reader: RowReader | None, has_steps: bool) -> Tree:
    """For each part that a reader gives, a function that declares it. A `Part` is no leaf."""
    if reader is None:
        return None
    fields = dict(leaves_with_paths(reader.fields))

    def declare(path: TreePath, row: Array) -> Callable[[], Part]:
        declared = fields[path].parts.values() if fields else ()
        codes = tuple(vocabulary for part in declared for vocabulary in part.codes)
        return functools.partial(Part, _role(row, has_steps), codes=codes)

    return map_with_paths(declare, reader.some_row())


def _role(row: Array, has_steps: bool) -> Role:
    """The role of a part, given a batch of one of its rows."""
    if row.ndim > 2 or row.dtype.hasobject:
        return Role.UNKNOWN
    return Role.SERIES if has_steps else Role.NUMBERS
