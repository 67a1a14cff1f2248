"""The call of a sequence as a value, which can both be run without Keras and printed as Python."""

import dataclasses
import math
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, Self

from keras_stream.errors import DataError, MissingFileError
from keras_stream.source import Source
from keras_stream.sources.arguments import argument_types
from keras_stream.sources.files.list_opener import open_from_table
from keras_stream.sources.kinds import KINDS
from keras_stream.sources.opened import Opened

# `splits` takes only its root by position, so the other arguments need their names.
_LATER_ARGUMENTS = {
    "DetectionSequence": ("images",),
    "TokenSequence": ("sequence_length",),
    "WindowSequence": ("targets", "sequence_length"),
}


@dataclasses.dataclass(frozen=True)
class Expression:
    """An argument that is no literal, with the Python that gives it."""

    value: Any
    code: str | None
    """`None` where no short expression gives it."""
    module: str | None = None
    """What the code needs imported, beside keras_stream."""


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """How calls are run."""

    tolerant: bool = True
    """Whether a call that bad samples would stop gets `on_error="skip"`."""
    workers: int | str = "auto"
    verbose: bool = True
    storage_options: dict[str, Any] | None = None
    keywords: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The user's own arguments, which each call gets that takes them."""

    def keywords_among(self, names: Container[str]) -> dict[str, Any]:
        return {name: value for name, value in self.keywords.items() if name in names}


@dataclasses.dataclass(frozen=True)
class Call:
    """The name of a sequence's class, or of its `from_table`, with the arguments."""

    name: str
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]
    private_opener: Callable[..., Opened[Any]] | None = None
    """Runs the call in place of the sequence's opener, for data that no sequence reads."""

    @classmethod
    def of(cls, name: str, /, *arguments: Any, **keywords: Any) -> Self:
        return cls(name, arguments, keywords)

    def with_options(self, **options: Any) -> Self:
        return dataclasses.replace(self, keywords={**self.keywords, **options})

    def without(self, *names: str) -> Self:
        kept = {name: value for name, value in self.keywords.items() if name not in names}
        return dataclasses.replace(self, keywords=kept)

    def for_splits(self, root: str) -> "Call":
        """The call that opens all the splits in `root` as this one opens its own."""
        later = zip(_LATER_ARGUMENTS.get(self.name, ()), self.arguments[1:], strict=False)
        return Call(f"{self.name}.splits", (root,), {**dict(later), **self.keywords})

    def run(self, options: RunOptions) -> "OpenCall":
        """Open the data. The result has the very call that did that."""
        call = self.with_options(**options.keywords_among(self._argument_names()))
        try:
            return OpenCall(call, call._open(options))
        except (DataError, MissingFileError):
            if not options.tolerant or "on_error" in self.keywords:
                raise
        return self.with_options(on_error="skip").run(options)

    def _argument_names(self) -> set[str]:
        sequence, _, method = self.name.partition(".")
        names = set(argument_types(KINDS[sequence].open))
        if method or self.private_opener:
            names.update(argument_types(open_from_table))
        return names

    def _open(self, options: RunOptions) -> Source:
        sequence, _, method = self.name.partition(".")
        kind = KINDS[sequence]
        opener = self.private_opener or (kind.from_table if method else kind.open)
        keywords = {"workers": options.workers, **_values_of(self.keywords)}
        if "storage_options" in argument_types(kind.open):  # Arrays have no file options.
            keywords.update(storage_options=options.storage_options, verbose=options.verbose)
        return opener(*map(_values_of, self.arguments), **keywords).source

    def python(self) -> str | None:
        """The call as a line of Python, or `None` if it cannot be written down."""
        if self.private_opener or any(own.code is None for own in self._expressions()):
            return None
        arguments = list(map(_spell, self.arguments))
        arguments += [f"{name}={_spell(value)}" for name, value in self.keywords.items()]
        return f"ks.{self.name}({', '.join(arguments)})"

    def modules(self) -> list[str]:
        """What that line needs imported, beside keras_stream."""
        return sorted({own.module for own in self._expressions() if own.module})

    def _expressions(self) -> Iterator[Expression]:
        for argument in (*self.arguments, *self.keywords.values()):
            values = argument.values() if isinstance(argument, Mapping) else [argument]
            yield from (value for value in values if isinstance(value, Expression))


@dataclasses.dataclass(frozen=True)
class OpenCall:
    """A call, and the source that it has opened."""

    call: Call
    source: Source

    def with_decoding(self, **options: Any) -> "OpenCall":
        """The same with these options of decoding in the call. The files are not listed again."""
        if not options:
            return self
        return OpenCall(self.call.with_options(**options), self.source.with_decoding(options))


def _values_of(argument: Any) -> Any:
    """An argument or a dict of them, with the value of each expression in its place."""
    if isinstance(argument, Mapping):
        return {name: _values_of(value) for name, value in argument.items()}
    return argument.value if isinstance(argument, Expression) else argument


def _spell(argument: Any) -> str:
    if isinstance(argument, Expression):
        return str(argument.code)
    if isinstance(argument, Mapping):
        items = (f"{name!r}: {_spell(value)}" for name, value in argument.items())
        return "{" + ", ".join(items) + "}"
    if isinstance(argument, float) and not math.isfinite(argument):
        return f"float('{argument}')"
    return repr(argument)
