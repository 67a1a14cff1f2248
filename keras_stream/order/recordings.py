"""Keeps the segments of a recording on one side of a split by groups or in order."""

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError
from keras_stream.order import splits, strata
from keras_stream.order.samples import as_array

_BY_HAND = (
    "To divide recordings all the same, take `seq.subset(~is_held_out)` and "
    "`seq.subset(is_held_out).ordered()`."
)


def _recordings(view: strata.View) -> Array | None:
    """The number of each segment's recording, if there are several. A single one is divided."""
    if not any(source.in_segments for source in view.sources):
        return None
    hashes = splits.whole_hashes(view.source, as_array(view.samples))
    distinct, numbers = np.unique(hashes, return_inverse=True)
    return numbers if len(distinct) > 1 else None


def check_several_scenes(view: strata.View) -> None:
    """Refuse to split the patches of a single scene."""
    if view.source.in_patches and _recordings(view) is None:
        raise ArgumentError(
            "A split keeps each scene on one side, but all these patches are of one scene. Cut it "
            "into several scenes first, with a gap between those for training and for validation."
        )


def joined_groups(view: strata.View, groups: Array, least: int) -> Array:
    """The groups, of which those that share a recording have become one."""
    if (recordings := _recordings(view)) is None:
        return groups
    names = list(map(str, groups.tolist()))
    leader = {name: name for name in names}

    def leader_of(name: str) -> str:
        while leader[name] != name:
            leader[name] = leader[leader[name]]
            name = leader[name]
        return name

    first_in: dict[int, str] = {}
    for recording, name in zip(recordings.tolist(), names, strict=True):
        low, high = sorted(map(leader_of, (name, first_in.setdefault(recording, name))))
        leader[high] = low
    joined = list(map(leader_of, names))
    if len(set(joined)) < least <= len(leader):
        raise ArgumentError(
            f"A split keeps each recording and each of the `groups` on one side. These "
            f"{len(leader):,} groups share recordings, which joins them into {len(set(joined)):,}, "
            f"but {least} are needed. Leave `groups` out to split by recording. {_BY_HAND}"
        )
    return np.array(joined, object)


def nearest_cut(view: strata.View, wanted: int) -> int:
    """The place nearest to `wanted` that has no recording both before and after it."""
    if (recordings := _recordings(view)) is None:
        return wanted
    places = np.arange(len(recordings))
    last = np.zeros(recordings.max() + 1, int)
    np.maximum.at(last, recordings, places)
    cuts = np.flatnonzero(np.maximum.accumulate(last[recordings]) == places)[:-1] + 1
    if not cuts.size:
        raise ArgumentError(
            "`shuffle=False` keeps the last recordings for validation, but their segments are "
            f"mixed in the table. Sort it by recording, or leave `shuffle` out. {_BY_HAND}"
        )
    return int(cuts[np.abs(cuts - wanted).argmin()])
