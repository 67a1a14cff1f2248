"""Several steps as one."""

from typing import Any

from keras_stream.augment._albumentations import with_albumentations
from keras_stream.errors import ArgumentTypeError
from keras_stream.loader.worker.listed_steps import listed_steps
from keras_stream.loader.worker.steps import Steps


class Chain(Steps):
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
        super().__init__(listed_steps("augment", with_albumentations("augment", listed)))

    def __repr__(self) -> str:
        return f"Chain({', '.join(map(repr, self._steps))})"
