"""The keyword options that every sequence takes."""

import dataclasses
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from keras_stream._util.checks import check_choice, check_flag, check_integer
from keras_stream.errors import ArgumentError, ArgumentTypeError
from keras_stream.loader.worker.batch_steps import BatchStep, batch_steps_of
from keras_stream.loader.worker.listed_steps import as_function, check_function
from keras_stream.roles import DeclaredRoles, checked_roles

Workers = int | Literal["auto"]
Cache = bool | str | os.PathLike[str] | None
Transform = Callable[..., Any] | Sequence[Any]
Augment = Callable[..., Any] | Sequence[Any]
OnError = Literal["raise", "skip"]

MAX_WORKERS = 256
_MINIMUMS = {
    "batch_size": 1,
    "seed": 0,
    "max_queue_size": 1,
    "cache_limit": 0,
    "num_shards": 1,
    "shard_index": 0,
}


class DefaultSize(int):
    """A batch size that the user did not choose, so that a view of patches may take another."""


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of every sequence, checked. `help(ks.StreamSequence)` says what each means."""

    batch_size: int | None = DefaultSize(32)
    drop_remainder: bool = False
    shuffle: bool = True
    seed: int | None = None
    workers: Workers = "auto"
    use_multiprocessing: bool = True
    max_queue_size: int | None = None
    transform: Any = None
    """One function once it is checked, whatever form it was given in. So is `augment`."""
    augment: Any = None
    on_error: OnError = "raise"
    timeout: float | None = None
    pad_to_largest: bool = False
    pad_value: Any = None
    roles: DeclaredRoles | None = None
    balance: bool | str = False
    per_class: int | Mapping[str, int] | None = None
    buckets: int | Sequence[int] | None = None
    cache: Cache = None
    cache_limit: int | None = None
    num_shards: int | None = None
    shard_index: int | None = None
    batch_transform: Any = None
    batch_augment: Any = None

    @property
    def skips(self) -> bool:
        """True if bad samples are left out."""
        return self.on_error == "skip"

    def ordered(self) -> "Options":
        return dataclasses.replace(self, shuffle=False, balance=False, per_class=None)

    def batch_steps(self) -> list[BatchStep]:
        fixed = batch_steps_of(self.batch_transform, is_random=False)
        return fixed + batch_steps_of(self.batch_augment, is_random=True)

    def __post_init__(self) -> None:
        if isinstance(self.cache_limit, float) and self.cache_limit.is_integer():
            object.__setattr__(self, "cache_limit", int(self.cache_limit))  # Such as 20e9.
        for name, minimum in _MINIMUMS.items():
            if not isinstance(getattr(self, name), DefaultSize | None):
                value = check_integer(name, getattr(self, name), minimum, "None")
                object.__setattr__(self, name, value)
        for field in dataclasses.fields(self):
            if field.type is bool:
                check_flag(field.name, getattr(self, field.name))
        check_choice("on_error", self.on_error, ("raise", "skip"))
        self._check_workers()
        self._check_pad_value()
        object.__setattr__(self, "roles", checked_roles(self.roles))
        self._check_cache()
        self._check_buckets()
        self._check_shards()
        self._check_functions()
        if not isinstance(self.balance, str):
            check_flag("balance", self.balance)
        self._check_per_class()
        if (self.balance or self.per_class) and not self.shuffle:
            raise ArgumentError(
                f"`{'balance=True' if self.balance else 'per_class'}` draws samples at random, so "
                "it needs `shuffle=True`. Received: shuffle=False."
            )

    def _check_per_class(self) -> None:
        given = self.per_class
        if given is None:
            return
        names = list(given) if isinstance(given, Mapping) else []
        is_named = len(names) == 1 and isinstance(names[0], str)
        value = given[names[0]] if isinstance(given, Mapping) and is_named else given
        count = check_integer("per_class", value, 1, 'one for an output, such as {"person": 4}')
        object.__setattr__(self, "per_class", {names[0]: count} if is_named else count)
        size = self.batch_size or 1
        if size % count or size < 2 * count:
            raise ArgumentError(
                f"With per_class={count}, a batch has {count} samples each of two or more classes, "
                f"so `batch_size` must be a multiple such as {max(2, round(size / count)) * count}."
                f" Received: batch_size={self.batch_size}."
            )
        if is_named and isinstance(self.balance, str) and self.balance != names[0]:
            raise ArgumentError(
                f"`per_class` draws the classes of {names[0]!r}, so `balance` cannot be about "
                f"{self.balance!r}. Pass `balance=True`."
            )
        if self.buckets is not None:
            raise ArgumentError(
                "`per_class` and `buckets` each decide which samples share a batch. Leave one out."
            )

    def _check_functions(self) -> None:
        for name in ("transform", "augment"):
            object.__setattr__(self, name, as_function(name, getattr(self, name)))
        for step in self.batch_steps():
            if not step.runs_in_parent:
                check_function(step.option, step.function, step.is_random)

    def _check_pad_value(self) -> None:
        fill = self.pad_value
        if fill is None:
            return
        values = fill.values() if isinstance(fill, Mapping) else [fill]
        if not all(
            isinstance(value, numbers.Number | np.generic | str | bytes) for value in values
        ):
            raise ArgumentTypeError(
                '`pad_value` must be a number, text, or a dict of those such as {"y": 0}. '
                f"Received: pad_value={fill!r:.200}."
            )

    def _check_cache(self) -> None:
        if not isinstance(self.cache, bool | str | os.PathLike | None) or "://" in str(self.cache):
            raise ArgumentTypeError(
                f"`cache` must be a local folder, True or None. Received: {self.cache!r}."
            )
        if self.cache_limit is not None and not self.cache:
            raise ArgumentError("`cache_limit` needs `cache`: a folder, or True.")

    def _check_buckets(self) -> None:
        if isinstance(self.buckets, list | tuple) and self.buckets:
            bounds = tuple(check_integer("buckets", bound, 1) for bound in self.buckets)
            object.__setattr__(self, "buckets", bounds)
        elif self.buckets is not None:
            count = check_integer("buckets", self.buckets, 1, "a list of lengths")
            object.__setattr__(self, "buckets", count)

    def _check_shards(self) -> None:
        index, count = self.shard_index, self.num_shards
        if (index is None) != (count is None) or (index or 0) >= (count or 1):
            raise ArgumentError(
                "`num_shards` and `shard_index` go together, with 0 <= shard_index < num_shards. "
                f"Received: num_shards={count}, shard_index={index}."
            )

    def _check_workers(self) -> None:
        if (
            self.workers != "auto"
            and check_integer("workers", self.workers, 0, '"auto"') > MAX_WORKERS
        ):
            raise ArgumentError(
                f"`workers` may be at most {MAX_WORKERS}. Received: workers={self.workers}."
            )
        if self.timeout is None:
            return
        if not isinstance(self.timeout, numbers.Real) or not self.timeout > 0:
            raise ArgumentError(
                f"`timeout` must be a positive number of seconds, or None. "
                f"Received: timeout={self.timeout!r}."
            )
        if self.workers == 0:
            raise ArgumentError(
                "`timeout` needs workers: a read in the calling process cannot be stopped. "
                "Received: workers=0."
            )


def count_and_output(options: Options) -> tuple[int, str | None]:
    """What `per_class` asks for: how many samples, and of which output's classes."""
    assert options.per_class is not None
    if isinstance(options.per_class, int):
        return options.per_class, options.balance if isinstance(options.balance, str) else None
    ((output, count),) = options.per_class.items()
    return count, output
