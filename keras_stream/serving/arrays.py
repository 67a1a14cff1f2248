"""Serves arrays, and files of arrays."""

import io
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.dtypes import STRING, as_dtype, convert
from keras_stream._util.trees import Array, Shape, Tree, TreePath, exact_array, spell_path
from keras_stream.errors import DataError
from keras_stream.formats.arrays.npy import ArrayFile, read_array
from keras_stream.parts import Part, X
from keras_stream.serving.file_format import Description
from keras_stream.serving.inputs import SingleInputs, content_of, wrong_kind
from keras_stream.source import ReadContext
from keras_stream.sources.arrays.file_source import ArrayFilesSource
from keras_stream.sources.arrays.source import ArraySource


def _describe_tree(tree: Tree, describe_leaf: Any) -> Description:
    if isinstance(tree, tuple):
        return {"tuple": [_describe_tree(branch, describe_leaf) for branch in tree]}
    if isinstance(tree, Mapping):
        return {
            "dict": {key: _describe_tree(branch, describe_leaf) for key, branch in tree.items()}
        }
    leaf: Description = describe_leaf(tree)
    return leaf


class Form:
    """The dtype and shape of one array of a request."""

    def __init__(self, description: Description) -> None:
        self.dtype = as_dtype(description["dtype"])
        self.shape: Shape = tuple(description["shape"])
        self.key: str | None = description.get("key")

    def take(self, value: Any, path: TreePath) -> Array:
        array = np.array(value, object) if self.dtype.hasobject else exact_array(value)
        sizes = zip(self.shape, array.shape, strict=False)
        if array.ndim != len(self.shape) or any(own not in (None, found) for own, found in sizes):
            raise DataError(
                f"{spell_path(path)} has shape {array.shape}, but one sample has {self.shape}."
            )
        if self.dtype.hasobject:
            return array
        if array.dtype.kind in "OSU":
            raise DataError(f"{spell_path(path)} must be numbers. Found {value!r:.200}.")
        return convert(array, self.dtype, may_round=True)


def forms_of(description: Description) -> Tree:
    if "tuple" in description:
        return tuple(map(forms_of, description["tuple"]))
    if "dict" in description:
        return {key: forms_of(branch) for key, branch in description["dict"].items()}
    return Form(description)


def in_forms(forms: Tree, request: Any, path: TreePath = X) -> Tree:
    """The request as arrays of these forms. A dict may have more keys."""
    if isinstance(forms, Form):
        return forms.take(request, path)
    if isinstance(forms, tuple):
        if not isinstance(request, tuple | list) or len(request) != len(forms):
            raise DataError(f"{spell_path(path)} must be a tuple of {len(forms)} inputs.")
        pairs = enumerate(zip(forms, request, strict=True))
        return tuple(in_forms(form, value, (*path, at)) for at, (form, value) in pairs)
    if not isinstance(request, Mapping):
        raise wrong_kind(request, f"a dict with {some_of(forms)}")
    if missing := [key for key in forms if key not in request]:
        raise DataError(f"{spell_path(path)} lacks {some_of(missing)}.")
    return {key: in_forms(form, request[key], (*path, key)) for key, form in forms.items()}


def describe_rows_of(source: ArraySource, steps: Shape = ()) -> Description:
    """The forms of one row of each array, after any axis of `steps`."""

    def describe(store: Any) -> Description:
        dtype = STRING if store.dtype.kind in "OSUT" else store.dtype.name
        return {"dtype": dtype, "shape": [*steps, *store.shape[1:]]}

    return _describe_tree(source.input_stores, describe)


class ArrayInputs(SingleInputs):
    """A request is one row of each array."""

    kind = "arrays"

    @staticmethod
    def describe(source: ArraySource) -> Description:
        return {"x": describe_rows_of(source)}

    def __init__(self, description: Description) -> None:
        self._forms, self.parts = forms_of(description["x"]), {}

    def read(self, request: Any, reading: ReadContext, name: str) -> Tree:
        return in_forms(self._forms, request)


class ArrayFileInputs(SingleInputs):
    """A request is a `.npy` or `.npz` file, or the arrays that it would hold."""

    kind = "array_files"
    pads = True

    @staticmethod
    def describe(source: ArrayFilesSource) -> Description:
        def describe(key: str) -> Description:
            dtype, shape = source.form_of(key)
            return {"dtype": STRING if dtype == "text" else dtype, "shape": shape, "key": key}

        x = source.keys[0]
        return {
            "x": _describe_tree({key: key for key in x} if isinstance(x, list) else x, describe)
        }

    def __init__(self, description: Description) -> None:
        self._forms = forms = forms_of(description["x"])
        by_path = {X: forms} if isinstance(forms, Form) else {(0, key): forms[key] for key in forms}
        self.parts = {
            path: Part(varying=(0,) if form.shape else (), name=form.key or "")
            for path, form in by_path.items()
        }

    def read(self, request: Any, reading: ReadContext, name: str) -> Tree:
        forms = self._forms
        if isinstance(request, str | bytes | os.PathLike) or hasattr(request, "read"):
            file = ArrayFile(io.BytesIO(content_of(request)))
            if isinstance(forms, Form):
                request = _read(file, forms)
            else:
                request = {key: _read(file, form) for key, form in forms.items()}
        elif isinstance(forms, Form) and isinstance(request, Mapping) and forms.key in request:
            request = request[forms.key]
        return in_forms(forms, request)


def _read(file: ArrayFile, form: Form) -> Array:
    with file.member(form.key or None) as member:
        return read_array(member)
