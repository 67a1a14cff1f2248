"""Several steps as one."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from keras_stream.errors import ArgumentTypeError
from keras_stream.loader.worker.steps import Roles, Step, steps_of
from keras_stream.source import Sample


def _kind_of(function: Callable[..., Any]) -> str:
    """The argument that a function would suit: "augment" if it takes an `rng`, or "transform"."""
    try:
        inspect.signature(function).bind("x", "y", "rng")
    except TypeError:
        return "transform"
    except ValueError:  # Compiled functions may have no signature.
        pass
    return "augment"


class Chain(Step):
    """Applies several steps in turn. A chain that draws nothing serves as `transform` too.

    Args:
        *steps: Those of `ks.augment`, or functions `fn(x, y, rng)` or `fn(x, y)` that return
            `(x, y)`.

    Example:

    ```python
    def darken(x, y, rng):
        return (x * rng.uniform(0.5, 1)).astype(x.dtype), y

    augment = ks.augment.Chain(ks.augment.RandomFlip(), darken)
    ```
    """

    def __init__(self, *steps: Any) -> None:
        listed = steps[0] if len(steps) == 1 and isinstance(steps[0], list | tuple) else steps
        if not listed or not all(callable(step) and not isinstance(step, type) for step in listed):
            raise ArgumentTypeError(
                f"Chain takes functions `fn(x, y, rng)`. Received: {steps!r:.200}."
            )
        self._steps = [inner for step in listed for inner in steps_of(_kind_of(step), step)]
        self.is_random = any(step.is_random for step in self._steps)

    def steps(self) -> Sequence[Step]:
        return self._steps

    def apply(self, sample: Sample, roles: Roles, rng: Any) -> Sample:
        for step in self._steps:
            sample = step.apply(sample, roles, rng)
        return sample

    def __repr__(self) -> str:
        return f"Chain({', '.join(map(repr, self._steps))})"
