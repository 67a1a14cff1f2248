"""The errors and warnings of this package."""

import builtins
import functools
import sys
import warnings
from typing import Any

_NOT_THE_USER = ("keras_stream", "keras", "contextlib", "functools")


class KerasStreamError(Exception):
    """The base of every error that keras_stream raises.

    Each one also derives from the built-in that a caller would catch, such as
    `ValueError` or `FileNotFoundError`.

    Example:

    ```python
    try:
        ks.ImageFolderSequence("no such folder")
    except ks.KerasStreamError as error:
        print(error)
    ```
    """

    def __str__(self) -> str:
        # KeyError would quote the message and OSError would reformat it.
        return " ".join(map(str, self.args))


class KerasStreamWarning(UserWarning):
    """The category of every warning that keras_stream gives.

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


class BackendError(KerasStreamError, NotImplementedError):
    """The Keras backend in use cannot do this."""


class WorkerError(KerasStreamError, RuntimeError):
    """The workers cannot run."""


class SampleError(KerasStreamError, RuntimeError):
    """Reading one sample failed."""

    def __reduce__(self) -> tuple[Any, ...]:
        return sample_error, (str(self), getattr(self, "builtin", "RuntimeError"))


BAD_FILE = (DataError, FileNotFoundError, PermissionError)
"""What reading one bad file raises, as opposed to a failure of the storage."""

_MIRRORED_BUILTINS = (
    *(FileNotFoundError, PermissionError, TimeoutError, OSError, KeyError, IndexError),
    *(ValueError, TypeError, ZeroDivisionError, ArithmeticError, AssertionError),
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


def sample_error(message: str, builtin: str) -> SampleError:
    """Make a `SampleError` that is also an instance of the named built-in."""
    return _sample_error_class(builtin)(message)


def warn(message: str) -> None:
    """The warning points at the user's own line, where one is on this thread's stack."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _NOT_THE_USER:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, KerasStreamWarning, stacklevel=level)
