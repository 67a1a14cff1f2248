"""The pipeline of a validation view, as a description and for the requests of one call."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_stream._util.checks import check_choice, check_flag
from keras_stream._util.trees import leaves
from keras_stream.errors import ArgumentError, KerasStreamError
from keras_stream.loader.combine.joined_source import JoinedSource
from keras_stream.loader.combine.zip_source import ZipSource
from keras_stream.loader.parent.read_here import to_read_here
from keras_stream.loader.worker.pipeline import Failure, Pipeline
from keras_stream.loader.worker.readers import reader_for
from keras_stream.loader.worker.steps import Steps
from keras_stream.order.batches import BatchPlan, Side
from keras_stream.roles import checked_roles
from keras_stream.serving.file_format import Description, plain
from keras_stream.serving.inputs import as_error_of, name_of, naming, wrong_kind
from keras_stream.serving.kinds import BY_NAME, describe_source
from keras_stream.serving.steps import describe_steps, step_of

_ZIP = "zip"
_OF_STORAGE = ("path_column", "empty_is_null", "members")


def describe_pipeline(pipeline: Pipeline) -> Description:
    """What it does to `x` where nothing is drawn, before the steps for whole batches."""
    source = pipeline.source
    own = {
        "roles": dict(source.declared_roles),
        "steps": describe_steps(pipeline),
        "pad_to_largest": pipeline.pad_to_largest,
        "pad_value": pipeline.pad_value,
    }
    if isinstance(source, JoinedSource):
        side = _shared_by(pipeline.sides)
        return side | {
            "roles": side["roles"] | own["roles"],
            "steps": side["steps"] + own["steps"],
            "pad_to_largest": side["pad_to_largest"] or pipeline.pad_to_largest,
            "pad_value": pipeline.pad_value,
        }
    if isinstance(source, ZipSource):
        sides = list(map(describe_pipeline, pipeline.sides))
        _check_no_labels(pipeline.sides)
        return {"input": {"kind": _ZIP, "sides": sides}, **own}
    return {"input": describe_source(source), **own}


def _shared_by(sides: Sequence[Pipeline]) -> Description:
    first = describe_pipeline(sides[0])
    for number, side in enumerate(sides[1:], 1):
        other = describe_pipeline(side)
        _pool_tables(first["input"], other["input"])
        expected, found = _comparable(first), _comparable(other)
        if places := [key for key in ("input", "steps") if found[key] != expected[key]]:
            how = "read their data" if places[0] == "input" else "transform their samples"
            raise ArgumentError(
                f"The joined sequences 0 and {number} {how} in different ways, so it is not known "
                "which way a request needs. Call `preprocessor()` on the one that requests "
                "resemble, and set its `class_names` to those of the joined sequence."
            )
    return first


def _pool_tables(first: Description, other: Description) -> None:
    """Let each know what the other's table has shown. Decimal marks that clash stay different."""
    if "table" in first and "table" in other:
        one, two = first["table"], other["table"]
        one["delimiter"] = two["delimiter"] = one["delimiter"] or two["delimiter"]
        if one["usual_mark"] != two["usual_mark"]:
            one["usual_mark"] = two["usual_mark"] = ""
        columns = sorted({*one["other_columns"], *two["other_columns"]})
        one["other_columns"] = two["other_columns"] = columns
        one["decimals"] = two["decimals"] | one["decimals"]
        two["decimals"] = one["decimals"] | two["decimals"]
    for key in ("input_columns", "past", "future", "ids", "rows"):
        if isinstance(first.get(key), dict) and isinstance(other.get(key), dict):
            _pool_tables(first[key], other[key])


def _comparable(description: Description) -> Any:
    """Without what says only where the data was listed, or in which format."""
    own = {key: value for key, value in description["input"].items() if key not in _OF_STORAGE}
    return plain(description | {"input": own}, strict=False)


def _check_no_labels(sides: Sequence[Pipeline]) -> None:
    for number, side in enumerate(sides):
        if _has_labels(side):
            raise ArgumentError(
                f"Sequence {number} of the zip has labels, which are then part of the model's "
                "input, and which no request has. Call `preprocessor()` on each sequence."
            )


def _has_labels(pipeline: Pipeline) -> bool:
    if isinstance(pipeline.source, ZipSource):
        return False
    if pipeline.sides:
        return any(map(_has_labels, pipeline.sides))
    with to_read_here(pipeline.copy(skip=True), on_a_copy=False) as own:
        for index in range(len(own.source)):
            if sample := reader_for(own, BatchPlan(np.array([index]))).sample(0):
                return bool(leaves(sample[1:]))
    return False


class _RequestPipeline(Pipeline):
    """A pipeline for which no sample can be skipped. A user's function raises what it raises."""

    def failure(self, index: int, error: BaseException, key: str | None = None) -> Failure:
        if isinstance(error, KerasStreamError) or not self._has_user_code():
            raise as_error_of(name_of(None, index), error) from None
        raise error


class Stage:
    """Makes the pipeline and the plan that read some requests as one batch."""

    def __init__(self, description: Description) -> None:
        kind = description["input"]["kind"]
        check_choice("kind", kind, [*BY_NAME, _ZIP])
        self.inputs = None if kind == _ZIP else BY_NAME[kind](description["input"])
        self._sides = list(map(Stage, description["input"]["sides"])) if kind == _ZIP else []
        self._roles = checked_roles(description["roles"]) or {}
        parts = self.inputs.parts if self.inputs else {}
        steps = [step_of(step, parts) for step in description["steps"]]
        self._transform = Steps(steps) if steps else None
        self._pad_to_largest = description["pad_to_largest"]
        self._pad_value = description["pad_value"]
        check_flag("pad_to_largest", self._pad_to_largest)

    def begin(self, requests: Sequence[Any], notices: dict[str, str]) -> tuple[Pipeline, BatchPlan]:
        plan, sides = BatchPlan(np.arange(len(requests))), []
        if self.inputs is not None:
            source = self.inputs.source_for(requests, notices)
        else:
            pairs = zip(self._sides, self._unzipped(requests), strict=True)
            begun = [side.begin(own, notices) for side, own in pairs]
            sides, plan.sides = [own for own, _ in begun], [own for _, own in begun]
            rows = range(len(requests))
            in_order = [Side(rows, False, False, None, (), rows)] * len(sides)
            source = ZipSource([side.source for side in sides], in_order)
        pipeline = _RequestPipeline(
            source.with_roles(self._roles),
            self._transform,
            pad_to_largest=self._pad_to_largest,
            pad_value=self._pad_value,
            sides=sides,
        )
        return pipeline, plan

    def _unzipped(self, requests: Sequence[Any]) -> list[Sequence[Any]]:
        for number, request in enumerate(requests):
            if not isinstance(request, tuple | list) or len(request) != len(self._sides):
                with naming(name_of(None, number)):
                    raise wrong_kind(request, f"a tuple of {len(self._sides)} inputs")
        return list(zip(*requests, strict=True))
