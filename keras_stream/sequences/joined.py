"""Several sequences as one."""

import math
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from keras_stream._util.checks import check_integer, is_real
from keras_stream.bridge.caller import with_layer_steps
from keras_stream.bridge.dataset import LoaderDataset
from keras_stream.bridge.hosts import find_hosts
from keras_stream.errors import ArgumentError, ArgumentTypeError
from keras_stream.loader.combine.inherited import inherited_options
from keras_stream.loader.combine.joined import join_loaders
from keras_stream.loader.parent.loader import Loader, changes_batches, loader_of
from keras_stream.loader.parent.options import Options
from keras_stream.loader.parent.views import with_one_draw
from keras_stream.sequences.option_groups import EVERY
from keras_stream.sequences.signatures import given_options, inherits_options
from keras_stream.sequences.stream import StreamSequence
from keras_stream.sources.arguments import check_names
from keras_stream.sources.keywords import SequenceKeywords


class JoinedSequence(StreamSequence):
    """What `concat` and `mix` return."""

    def __init__(self, loader: Loader) -> None:
        LoaderDataset.__init__(self, loader)


@inherits_options(EVERY)
def concat(*sequences: StreamSequence, **options: Unpack[SequenceKeywords]) -> StreamSequence:
    """Return a sequence with the samples of all of these, shuffled together.

    Each keeps its own `transform`, `augment` and `cache`, and all share one set of workers. Classes
    are matched by name, so each may lack some. Any other difference in the samples is an error.

    Args:
        *sequences: Our sequences, or views of them.
        **options: The options of every sequence. By default the batch size, seed, workers and
            error handling are the sequences'.

    Example:

    ```python
    extra = ks.ImageListSequence(["photos/dog/0.jpg"], ["fox"], image_size=32, batch_size=4)
    both = ks.concat(seq, extra)
    assert both.class_names == ["cat", "dog", "fox"]
    ```
    """
    is_listed = len(sequences) == 1 and isinstance(sequences[0], list | tuple)
    return _join("concat", sequences[0] if is_listed else sequences, given_options(**options))


@inherits_options(EVERY)
def mix(
    sequences: Sequence[StreamSequence],
    weights: Sequence[float],
    num_samples: int | None = None,
    **options: Unpack[SequenceKeywords],
) -> StreamSequence:
    """Like `concat`, but each sequence has a fixed share of every pass.

    A sequence repeats a sample only once all of its others have come, also from one pass to the
    next. `ordered()` and validation views give each sample once.

    Args:
        sequences: Our sequences, or views of them.
        weights: One for each; they need not add up to 1.
        num_samples: The length of a pass. By default, that of all the sequences together.
        **options: The options of every sequence, as for `concat`.

    Example:

    ```python
    cats, dogs = seq.subset(seq.labels == 0), seq.subset(seq.labels == 1)
    mostly_cats = ks.mix([cats, dogs], [3, 1], num_samples=40)
    ```
    """
    shares = list(weights) if np.iterable(weights) else [None]
    fits = not isinstance(sequences, list | tuple) or len(shares) == len(sequences)
    are_numbers = all(is_real(share) and 0 <= share < math.inf for share in shares)
    if not (fits and are_numbers and any(shares)):
        raise ArgumentError(
            "`weights` needs a number for each sequence, none negative and not all 0. "
            f"Received: weights={weights!r:.200}."
        )
    if num_samples is not None:
        num_samples = check_integer("num_samples", num_samples, 1, "None")
    given = {"shuffle": True, **given_options(**options)}
    return _join("mix", sequences, given, shares, num_samples)


def side_loaders(owner: str, sequences: Any, least: int) -> list[Loader]:
    """The loader of each of `sequences`, which must be a list of at least `least` of ours."""
    is_list = isinstance(sequences, list | tuple)
    sides = sequences if is_list else [sequences]
    are_ours = all(isinstance(side, StreamSequence) for side in sides)
    if not (is_list and are_ours and len(sides) >= least):
        raise ArgumentTypeError(
            f"{owner} takes {'two' if least == 2 else 'one'} or more keras_stream sequences. "
            f"Received: {[type(side).__name__ for side in sides]}."
        )
    for side in sides:
        if changes_batches(side):
            raise ArgumentError(
                f"{type(side).__name__} changes batches in `__getitem__`, which {owner} "
                f"would not call. Move that into `transform`."
            )
    return [loader_of(side) for side in sides]


def _join(
    owner: str,
    sequences: Any,
    given: dict[str, Any],
    weights: list[Any] | None = None,
    num_samples: int | None = None,
) -> StreamSequence:
    check_names(owner, given, SequenceKeywords.__annotations__)
    loaders = side_loaders(owner, sequences, 1)
    own = [loader.options for loader in loaders]
    options = inherited_options(own, given, owner)
    for name in ("batch_transform", "batch_augment", "buckets", "per_class", "pad_value", "roles"):
        values = [getattr(side, name) for side in own]
        if name not in given and any(value != values[0] for value in values[1:]):
            raise ArgumentError(
                f"The sequences differ in `{name}`, which is about whole batches: "
                f"{values!r:.300}. Pass `{name}=` to {owner}."
            )
        options[name] = values[0]
    checked = Options(**with_layer_steps(options | given))
    loader = join_loaders(loaders, checked, find_hosts, weights, num_samples)
    if not checked.shuffle and all(side.keeps_one_draw for side in loaders):
        return JoinedSequence(with_one_draw(loader))
    is_random = checked.shuffle or given.get("augment") or given.get("batch_augment")
    is_validation = not (is_random or any(side.random for side in loaders))
    return JoinedSequence(loader.view(ordered=True) if is_validation else loader)
