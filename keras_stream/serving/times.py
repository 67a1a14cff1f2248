"""Holds the times in a request to the steps that the training rows had."""

import datetime
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_stream.errors import DataError
from keras_stream.serving.file_format import Description
from keras_stream.sources.series.gaps import Rhythm, find_gaps
from keras_stream.sources.series.runs import Runs
from keras_stream.sources.series.times import as_times


def _describe_step(step: Any) -> Any:
    if not isinstance(step, datetime.timedelta | np.timedelta64):
        return step.item() if isinstance(step, np.generic) else step
    step = np.timedelta64(step)
    return {"count": int(step.astype(np.int64)), "unit": np.datetime_data(step.dtype)[0]}


def _step(description: Any) -> Any:
    if isinstance(description, dict):
        return np.timedelta64(description["count"], description["unit"])
    return None if description is None else np.array(description)[()]


def describe_times(runs: Runs) -> Description:
    spelling, rhythm = runs.settled
    described = {"date_format": spelling, "max_gap": _describe_step(runs.max_gap), "rhythm": None}
    if rhythm is not None:
        described["rhythm"] = {
            "usual_step": _describe_step(rhythm.usual_step),
            "shortest_step": _describe_step(rhythm.shortest_step),
            "open_days": rhythm.open_days,
            "hours": rhythm.hours,
        }
    return described


class TimeCheck:
    """Refuses rows of which the sequence would have made no window."""

    def __init__(self, description: Description) -> None:
        self._spelling, self._max_gap = description["date_format"], _step(description["max_gap"])
        self._rhythm = None
        if (rhythm := description["rhythm"]) is not None:
            days = rhythm["open_days"]
            self._rhythm = Rhythm(
                _step(rhythm["usual_step"]),
                _step(rhythm["shortest_step"]),
                None if days is None else np.array(days, bool),
                np.array(rhythm["hours"], np.int64),
            )

    def __call__(self, given: Sequence[Any], used: int) -> None:
        """Only the last `used` rows are in the window or its future, so others may have gaps."""
        if len(given) < 2:
            return
        are_dates = isinstance(given[0], datetime.date)
        values = np.array(list(map(str, given)) if are_dates else given)
        read = as_times(values, None if are_dates else self._spelling)
        if (early := np.flatnonzero(read.values[1:] <= read.values[:-1])).size:
            raise DataError(
                f"its rows must be in the order of time, but {given[early[0] + 1]} comes after "
                f"{given[early[0]]}."
            )
        given, read = given[-used:], read._replace(values=read.values[-used:])
        gaps = find_gaps(read, np.zeros(len(given) - 1, bool), self._max_gap, self._rhythm)
        if gaps.places.size:
            raise DataError(
                f"it has a gap in time between {given[gaps.places[0] - 1]} and "
                f"{given[gaps.places[0]]}, which no window in training had. Send the missing rows."
            )
