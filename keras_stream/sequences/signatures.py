"""Makes `help()` and `inspect.signature` show the options that `**options` stands for."""

import functools
import inspect
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from keras_stream.loader.parent.options import Augment, Cache, OnError, Transform, Workers
from keras_stream.sequences.option_groups import OptionGroup
from keras_stream.sources.arguments import argument_types
from keras_stream.sources.keywords import ClassNames, LabelMode, LabelSeparator

_Public = TypeVar("_Public")
_KEYWORD = inspect.Parameter.KEYWORD_ONLY


class _Inherited:
    """The default of an option that comes from another sequence unless it is given."""

    def __repr__(self) -> str:
        return "<inherited>"


INHERITED: Any = _Inherited()


def shows_options(*groups: OptionGroup) -> Callable[[_Public], _Public]:
    """Decorate the class of a sequence whose options, and their defaults, are in these groups."""

    def default_of(name: str) -> object:
        return next(group for group in groups if name in group.meanings).default_of(name)

    def decorate(kind: Any) -> Any:
        _show(kind, groups, default_of)
        if hasattr(kind, "from_table"):
            kind.from_table = classmethod(_own_from_table(kind))
        return kind

    return decorate


def inherits_options(*groups: OptionGroup) -> Callable[[_Public], _Public]:
    """Decorate a class or function whose options are by default those of other sequences."""

    def decorate(public: Any) -> Any:
        _show(public, groups, lambda name: INHERITED)
        return public

    return decorate


def _show(public: Any, groups: Sequence[OptionGroup], default_of: Callable[[str], object]) -> None:
    function: Any = public.__init__ if inspect.isclass(public) else public
    types, declared = argument_types(function), inspect.signature(function)
    added = [
        inspect.Parameter(name, _KEYWORD, default=default_of(name), annotation=types[name])
        for name in types
        if name not in declared.parameters
    ]
    function.__signature__ = _with_keywords(declared, added)
    if public.__doc__:  # `python -OO` drops it.
        before, example = inspect.cleandoc(public.__doc__).split("\n\nExample:")
        sections = [_section(group, types) for group in groups]
        public.__doc__ = "\n\n".join([before, *sections, f"Example:{example}"])


def _own_from_table(kind: Any) -> Callable[..., Any]:
    """The shared `from_table`, with the options of this class's constructor in its signature."""
    shared = kind.from_table.__func__

    @functools.wraps(shared)
    def from_table(*arguments: Any, **options: Any) -> Any:
        return shared(*arguments, **options)

    declared = inspect.signature(shared)
    added = [
        parameter
        for name, parameter in inspect.signature(kind).parameters.items()
        if parameter.kind is _KEYWORD and name not in declared.parameters
    ]
    vars(from_table)["__signature__"] = _with_keywords(declared, added)
    return from_table


def _with_keywords(
    declared: inspect.Signature, added: Sequence[inspect.Parameter]
) -> inspect.Signature:
    *named, options = declared.parameters.values()
    return declared.replace(parameters=[*named, *added, options.replace(annotation=options.empty)])


def _section(group: OptionGroup, taken: Collection[str]) -> str:
    rows = [_row(name, meaning) for name, meaning in group.meanings.items() if name in taken]
    return "\n".join([f"{group.title}:", *rows])


@functools.cache
def _row(name: str, meaning: str) -> str:
    return textwrap.fill(
        f"{name}: {meaning}",
        width=96,
        initial_indent=" " * 4,
        subsequent_indent=" " * 8,
        break_on_hyphens=False,
    )


def given_options(
    *,
    batch_size: int | None = INHERITED,
    shuffle: bool = INHERITED,
    seed: int | None = INHERITED,
    workers: Workers = INHERITED,
    cache: Cache = INHERITED,
    transform: Transform | None = INHERITED,
    augment: Augment | None = INHERITED,
    on_error: OnError = INHERITED,
    **others: Any,
) -> dict[str, Any]:
    """The options that were really given to a function that has no defaults of its own for them.

    The common ones are named for editors that use Jedi, which reads no `Unpack` but follows
    `**options` into a call.
    """
    common = {
        "batch_size": batch_size,
        "shuffle": shuffle,
        "seed": seed,
        "workers": workers,
        "cache": cache,
        "transform": transform,
        "augment": augment,
        "on_error": on_error,
    }
    return _without_inherited(common | others)


def given_list_options(
    *,
    label_mode: LabelMode | None = INHERITED,
    class_names: ClassNames = INHERITED,
    label_separator: LabelSeparator = INHERITED,
    **others: Any,
) -> dict[str, Any]:
    """As `given_options`, for `from_table`."""
    own = {"label_mode": label_mode, "class_names": class_names, "label_separator": label_separator}
    return _without_inherited(own) | given_options(**others)


def _without_inherited(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not INHERITED}
