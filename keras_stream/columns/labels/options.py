"""The arguments that say how labels are read, for one output or for several."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import check_choice, check_class_names, some_of
from keras_stream.errors import ArgumentError

CLASS_MODES = ("int", "categorical", "binary")
TABLE_MODES = ("auto", *CLASS_MODES, "float", "tags", "sequence", "text")
LIST_MODES = (*TABLE_MODES, "image", None)
_DEFAULTS = {"label_mode": "auto", "class_names": None, "label_separator": None}


class LabelOptions(NamedTuple):
    """The checked `label_mode`, `class_names` and `label_separator` of one output."""

    mode: str | None = "auto"
    class_names: list[str] | None = None
    separator: str | None = None
    shares_names: bool = False
    """True if one list of names was given for several outputs, of which some may be amounts."""

    @property
    def reads_text(self) -> bool:
        """True if a cell of a CSV file holds several labels, so that `1,2` is not one number."""
        return self.separator is not None or self.mode in ("tags", "sequence")

    @property
    def allows_empty_cells(self) -> bool:
        """True if an empty cell is a sample without tags, and not one without a label."""
        return self.mode == "tags"


def options_by_output(
    label_mode: Any,
    class_names: Any,
    label_separator: Any,
    outputs: Collection[str] = (),
    modes: Sequence[str | None] = TABLE_MODES,
) -> dict[str | None, LabelOptions]:
    """The options of each output. Where `y` is no dict, the only key is `None`."""
    given = {"label_mode": label_mode, "class_names": class_names}
    given["label_separator"] = label_separator
    by_output = {name: value for name, value in given.items() if _is_by_output(name, value)}
    for argument, values in by_output.items():
        if unknown := [output for output in values if output not in outputs]:
            raise ArgumentError(
                f"`{argument}` names the outputs {some_of(unknown)}, but the labels have "
                f"{some_of(outputs) if outputs else 'no names'}."
            )
    shares_names = len(outputs) > 1 and "class_names" not in by_output
    options: dict[str | None, LabelOptions] = {}
    names: Collection[str | None] = outputs or [None]
    for output in names:
        own = {name: values.get(output, _DEFAULTS[name]) for name, values in by_output.items()}
        options[output] = _checked(modes, **(given | own))._replace(shares_names=shares_names)
    return options


def _is_by_output(argument: str, value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    # The keys of a dict such as {"cat": 0, "dog": 1} are the names themselves.
    return argument != "class_names" or all(
        isinstance(names, list | tuple | np.ndarray) for names in value.values()
    )


def _checked(
    modes: Sequence[str | None], label_mode: Any, class_names: Any, label_separator: Any
) -> LabelOptions:
    check_choice("label_mode", label_mode, modes)
    if label_separator is not None:
        is_text = isinstance(label_separator, str) and label_separator
        if not is_text or label_mode in ("int", "binary", "text"):
            raise ArgumentError(
                "Several tags in a cell give multi-hot rows, and need a separator. Received: "
                f"label_mode={label_mode!r}, label_separator={label_separator!r}."
            )
        if label_mode in ("auto", "categorical"):
            label_mode = "tags"
    return LabelOptions(label_mode, check_class_names(class_names), label_separator)
