"""The errors and warnings of this package."""

import builtins
import contextlib
import copy
import errno
import functools
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

_NOT_THE_USER = ("keras_stream", "keras", "contextlib", "functools")


class Fix(NamedTuple):
    """An argument that gets past an error. The command line spells it as a flag."""

    argument: str
    value: str = ""
    """The value to pass, as Python code. It is empty where the user must choose."""
    purpose: str = ""
    """What passing it does, such as "to leave bad samples out"."""
    name: str = ""
    """What a flag takes in place of `value`, such as the column that `value` names."""

    def in_python(self) -> str:
        return f"pass `{self.argument}={self.value}` {self.purpose}".rstrip()


class KerasStreamError(Exception):
    """The base of every error that keras_stream raises.

    Each one also derives from the built-in that a caller would catch, such as
    `ValueError` or `FileNotFoundError`. Behind steps of tf.data, its text arrives within one of
    `tf.errors`.

    Example:

    ```python
    try:
        ks.ImageFolderSequence("no such folder")
    except ks.KerasStreamError as error:
        print(error)
    ```
    """

    def __init__(self, problem: object = "", *fixes: Fix, trace: str = "") -> None:
        super().__init__(problem)
        self.problem, self.fixes, self.trace = str(problem), fixes, trace

    def explain(self, spell: Callable[[Fix], str] = Fix.in_python) -> str:
        """The problem, then its fixes as one sentence."""
        advice = ", or ".join(map(spell, self.fixes))
        return f"{self.problem} {advice[:1].upper()}{advice[1:]}." if advice else self.problem

    def within(self, place: str) -> Self:
        """The same error, with `place` put before its problem."""
        placed = copy.copy(self)
        placed.problem = place + self.problem
        placed.args = (placed.problem,)
        return placed

    def __str__(self) -> str:
        return self.explain() + (f"\n\nWhere it happened:\n{self.trace}" if self.trace else "")


class KerasStreamWarning(UserWarning):
    """The category of every warning that keras_stream gives. It is a `UserWarning`.

    Example:

    ```python
    import warnings

    warnings.simplefilter("default", ks.KerasStreamWarning)
    ```
    """


class ArgumentError(KerasStreamError, ValueError):
    """An argument has a value that cannot work."""


class ArgumentTypeError(KerasStreamError, TypeError, ValueError):
    """An argument is of the wrong kind, or unknown."""


class BatchIndexError(KerasStreamError, IndexError):
    """A batch number is out of range."""


class ReadOnlyError(KerasStreamError, AttributeError):
    """An attribute is fixed when the object is made."""


class DataError(KerasStreamError, ValueError):
    """A file, record or sample is damaged or is not what was declared."""


class UntypedBytesError(DataError):
    """A feature holds raw bytes whose dtype is neither stored nor declared."""


class MissingFileError(KerasStreamError, FileNotFoundError, ValueError):
    """A path or pattern leads to no usable file."""


class ExistingFileError(KerasStreamError, FileExistsError):
    """Writing would replace files, and that was not asked for."""


class MissingExtraError(KerasStreamError, ImportError):
    """An optional dependency is not installed."""


class StorageError(KerasStreamError, OSError):
    """The disk or network failed. This says nothing about a sample, so it is never skipped."""


class ForbiddenError(StorageError):
    """A server answered 403. One that does not list its files says so of a missing file too."""


class BackendError(KerasStreamError, NotImplementedError):
    """The Keras backend in use cannot do this."""


class WorkerError(KerasStreamError, RuntimeError):
    """The workers cannot run."""


class SampleError(KerasStreamError, RuntimeError):
    """Reading one sample failed."""

    def __reduce__(self) -> tuple[Any, ...]:
        return sample_error, (self.problem, getattr(self, "builtin", "RuntimeError")), vars(self)


BAD_FILE = (DataError, FileNotFoundError, PermissionError)
"""What reading one bad file raises, as opposed to a failure of the storage."""


@contextlib.contextmanager
def located(place: str, *kinds: type[KerasStreamError]) -> Iterator[None]:
    """Put `place` before the problem of a damaged or missing file, or of errors of `kinds`."""
    caught = kinds or (DataError, MissingFileError)
    try:
        yield
    except caught as error:
        raise error.within(place) from None


# The only system errors that one file can cause. Any other is the machine's or a mount's.
_ABOUT_ONE_FILE = (
    *(None, errno.ENOENT, errno.EACCES, errno.EPERM, errno.EISDIR, errno.ENOTDIR),
    *(errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL),
)
_ABOUT_ONE_URL = (403, 404, 410)
_NOT_ABOUT_A_SAMPLE = (
    *(MemoryError, ConnectionError, TimeoutError, StorageError),
    *(MissingExtraError, ArgumentError, ArgumentTypeError),
)


def blames_sample(error: BaseException | None) -> bool:
    """Whether skipping the sample is fair. Libraries wrap what went wrong, so causes count too."""
    # What a caller is handling meanwhile is chained too, but has nothing to do with the sample.
    caught_in = error and error.__traceback__ and error.__traceback__.tb_frame.f_back
    callers = {frame for frame, _ in traceback.walk_stack(caught_in)} if caught_in else set()
    seen = set()
    while error is not None and id(error) not in seen and not isinstance(error, SampleError):
        if error.__traceback__ and error.__traceback__.tb_frame in callers:
            break
        seen.add(id(error))
        if isinstance(error, _NOT_ABOUT_A_SAMPLE) or _is_outage(error):
            return False
        error = error.__cause__ or error.__context__
    return True


def _is_outage(error: BaseException) -> bool:
    answer = getattr(error, "response", error)
    if isinstance(answer, dict):  # From botocore.
        status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        status = getattr(answer, "status_code", None) or getattr(answer, "status", None)
    if isinstance(status, int) and 400 <= status < 600:
        return status not in _ABOUT_ONE_URL
    if type(error).__module__ == "http.client":  # Such as an answer that was cut short.
        return True
    return isinstance(error, OSError) and error.errno not in _ABOUT_ONE_FILE


_MIRRORED_BUILTINS = (
    *(FileNotFoundError, PermissionError, TimeoutError, OSError, KeyError, IndexError),
    *(ValueError, TypeError, ZeroDivisionError, ArithmeticError, AssertionError, MemoryError),
)


def builtin_name(error: BaseException) -> str:
    """Name the built-in class that a caller would use to catch `error`."""
    kinds = (kind.__name__ for kind in _MIRRORED_BUILTINS if isinstance(error, kind))
    return next(kinds, "RuntimeError")


@functools.cache
def _sample_error_class(builtin: str) -> type[SampleError]:
    if builtin == "RuntimeError":
        return SampleError
    return type("SampleError", (SampleError, getattr(builtins, builtin)), {"builtin": builtin})


def sample_error(problem: str, builtin: str, *fixes: Fix, trace: str = "") -> SampleError:
    """Make a `SampleError` that is also an instance of the named built-in."""
    return _sample_error_class(builtin)(problem, *fixes, trace=trace)


def warn(message: str) -> None:
    """Give a warning that points at the user's own line, where one is on this thread's stack."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _NOT_THE_USER:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, KerasStreamWarning, stacklevel=level)
