"""Checks what the user gives as `transform` or `augment`, and makes one function of a list."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from keras_stream.errors import ArgumentTypeError
from keras_stream.loader.worker.batch_steps import BatchStep
from keras_stream.loader.worker.steps import Step, Steps, steps_of, takes_rng


def as_function(name: str, given: Any) -> Callable[..., Any] | None:
    """The value of the option `name`, which is "transform" or "augment", as one function."""
    if given is None:
        return None
    if isinstance(given, list | tuple):
        steps = list(listed_steps(name, given))
        return Steps(steps) if steps else None
    _check_step(name, given, is_random=name == "augment")
    function: Callable[..., Any] = given
    return function


def listed_steps(name: str, given: Any) -> Iterator[Step]:
    """The steps of a list. In `augment`, a function that draws nothing may leave out `rng`."""
    if isinstance(given, list | tuple):
        for step in given:
            yield from listed_steps(name, step)
        return
    is_random = name == "augment" and (not callable(given) or takes_rng(given))
    _check_step(name, given, is_random)
    yield from steps_of(name, given, is_random)


def _check_step(name: str, step: Any, is_random: bool) -> None:
    kind = step if isinstance(step, type) else type(step)
    if issubclass(kind, BatchStep):
        raise ArgumentTypeError(
            f"{kind.__name__} works on whole batches, but `{name}` gets one sample at a time. "
            "Pass it as `batch_augment`."
        )
    if kind is step and issubclass(kind, Step):
        raise ArgumentTypeError(f"Pass a step, such as `{kind.__name__}()`, and not its class.")
    check_function(name, step, is_random)
    if name == "transform" and isinstance(step, Step) and step.is_random:
        raise ArgumentTypeError(
            f"`transform` must be a function `fn(x, y) -> (x, y)`. Received {step!r}, which draws "
            "at random: pass it as `augment`."
        )


def check_function(name: str, function: Any, is_random: bool) -> None:
    parameters = ("x", "y", "rng") if is_random else ("x", "y")
    expected = f"`{name}` must be a function `fn({', '.join(parameters)}) -> (x, y)`."
    if not callable(function):
        raise ArgumentTypeError(f"{expected} Received: {name}={function!r}.")
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # Compiled functions may have none.
        return
    try:
        signature.bind(*parameters)
    except TypeError:
        raise ArgumentTypeError(f"{expected} Received a function that takes {signature}.") from None
