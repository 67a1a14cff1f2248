"""Lays cells out as one picture, with their labels and a legend."""

import functools
import io
import math
import os
from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from keras_stream._util.checks import check_kind, printable
from keras_stream.errors import ArgumentError, StorageError
from keras_stream.parts import NO_CLASS
from keras_stream.preview.cells import Cell
from keras_stream.preview.panels import PANEL_COLOUR, class_colour

_GAP = 10
_LINE = 16
_SEAM = 2
_USUAL_WIDTH = 1100
_MOST_IN_LEGEND = 40
_MOST_LABEL_LINES = 4
_BLACK = (20, 20, 20)
_GREY = (105, 108, 115)
_RED = (190, 30, 30)


class Preview:
    """A grid of samples. A notebook shows it when it is the last value of a cell.

    Attributes:
        image: The picture, as a Pillow image.
        keys: The key of each sample, row by row.
        labels: The text under each sample; for a bad one, the reason.

    Example:

    ```python
    sheet = seq.preview(count=8)
    print(sheet.keys, sheet.image.size)
    ```
    """

    def __init__(self, image: Image.Image, keys: list[str], labels: list[str]) -> None:
        self.image = image
        self.keys = keys
        self.labels = labels

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture in the format that the extension names.

        Example:

        ```python
        seq.preview().save("sheet.png")
        ```
        """
        check_kind("path", path, str | os.PathLike, "a path")
        name = os.fspath(path)
        if Image.registered_extensions().get(os.path.splitext(name)[1].lower()) not in Image.SAVE:
            raise ArgumentError(
                f'The name of a preview must end in a format, such as ".png". Received: {name!r}.'
            )
        try:
            self.image.save(name)
        except OSError as error:
            raise StorageError(
                f"The preview cannot be written to {name!r}: {error.strerror or error}. "
                "Choose a folder that exists and may be written to."
            ) from None

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.image.save(buffer, "PNG")
        return buffer.getvalue()

    def __repr__(self) -> str:
        return f"<Preview of {len(self.keys)} samples; write it to a file with .save('sheet.png')>"


@functools.cache
def _font() -> tuple[Any, int]:
    """A font, and the code point from which it lacks too many letters to be trusted."""
    for name in ("DejaVuSans.ttf", "Arial.ttf", "arial.ttf"):
        try:
            return ImageFont.truetype(name, 12), 0x500
        except OSError:
            continue
    return ImageFont.load_default(12), 0x80


def _drawable(text: str) -> str:
    """The text with escapes for letters that the font may lack, which would all look alike."""
    _, limit = _font()
    return "".join(
        letter if ord(letter) < limit else ascii(letter)[1:-1] for letter in printable(text)
    )


def _fitted(text: str, width: int, keep_end: bool = False) -> str:
    """The text, cut to fit a width in pixels."""
    font, _ = _font()
    text = _drawable(text)
    shown = text
    length = min(len(text), width // 2)
    while length and font.getlength(shown) > width:
        length -= 1
        shown = "..." + text[len(text) - length :] if keep_end else text[:length] + "..."
    return shown


def _captions(keys: list[str]) -> list[str]:
    """The keys without the folder that all of them share."""
    shared = os.path.commonprefix(keys)  # noqa: RUF071 (cut below)
    return [key[max(shared.rfind("/"), shared.rfind(os.sep)) + 1 :] for key in keys]


def _wrapped(text: str, width: int, most: int) -> list[str]:
    """Lines that break between words where they can. The last has what is left."""
    lines = [""]
    for word in _drawable(text).split():
        longer = f"{lines[-1]} {word}".lstrip()
        if lines[-1] and len(lines) < most and _font()[0].getlength(longer) > width:
            lines.append(word)
        else:
            lines[-1] = longer
    return [_fitted(line, width) for line in lines if line]


def _label_lines(cell: Cell, width: int) -> list[str]:
    """The lines of text under the pictures. A cell without pictures has its text inside."""
    return _wrapped(cell.label, width, _MOST_LABEL_LINES) if cell.panels else []


def _draw_cell(
    sheet: Image.Image, cell: Cell, caption: str, left: int, top: int, width: int, side: int
) -> None:
    draw = ImageDraw.Draw(sheet)
    font, _ = _font()
    below = top + side + 2
    for at, panel in enumerate(cell.panels):
        sheet.paste(panel, (left + at * (side + _SEAM), top))
    colour = _RED if cell.failed else _BLACK
    if not cell.panels:
        draw.rectangle((left, top, left + width - 1, top + side - 1), PANEL_COLOUR)
        for row, line in enumerate(_wrapped(cell.label, width - 8, (side - 4) // _LINE)):
            draw.text((left + 4, top + 4 + row * _LINE), line, colour, font)
    for line in _label_lines(cell, width):
        draw.text((left, below), line, colour, font)
        below += _LINE
    draw.text((left, below), _fitted(caption, width, keep_end=True), _GREY, font)


def _legend(
    cells: Sequence[Cell], names: Sequence[str] | None, void: int | None, width: int
) -> list[tuple[int, int, int, str]]:
    """The class number, left edge, row and text of each entry."""
    entries = []
    left, row = _GAP, 0
    for number in sorted({number for cell in cells for number in cell.classes})[:_MOST_IN_LEGEND]:
        name = names[number] if names and 0 <= number < len(names) else f"class {number}"
        text = _fitted("ignored" if number in (void, NO_CLASS) else name, width - 2 * _GAP - _LINE)
        needed = _LINE + int(_font()[0].getlength(text)) + _GAP
        if left > _GAP and left + needed > width:
            left, row = _GAP, row + 1
        entries.append((number, left, row, text))
        left += needed
    return entries


def lay_out(
    cells: Sequence[Cell],
    columns: int | None,
    side: int,
    class_names: Sequence[str] | None,
    void: int | None,
) -> Preview:
    """`void` is the number in masks for no class."""
    width = max(1, *(len(cell.panels) for cell in cells)) * (side + _SEAM) - _SEAM
    if columns is None:
        fewest_rows = math.ceil(len(cells) / max(1, _USUAL_WIDTH // (width + _GAP)))
        columns = math.ceil(len(cells) / fewest_rows)
    columns = min(columns, len(cells))
    lines = max(1, *(len(_label_lines(cell, width)) for cell in cells))
    across = width + _GAP
    down = side + (lines + 1) * _LINE + _GAP
    right = _GAP + columns * across
    bottom = _GAP + math.ceil(len(cells) / columns) * down
    legend = _legend(cells, class_names, void, right)
    extra = (legend[-1][2] + 1) * _LINE + _GAP if legend else 0
    sheet = Image.new("RGB", (right, bottom + extra), "white")
    keys = [cell.key for cell in cells]
    for at, (cell, caption) in enumerate(zip(cells, _captions(keys), strict=True)):
        row, column = divmod(at, columns)
        _draw_cell(sheet, cell, caption, _GAP + column * across, _GAP + row * down, width, side)
    draw = ImageDraw.Draw(sheet)
    for number, left, row, text in legend:
        top = bottom + row * _LINE
        draw.rectangle((left, top + 1, left + 11, top + 12), class_colour(number), _GREY)
        draw.text((left + _LINE, top), text, _BLACK, _font()[0])
    return Preview(sheet, keys, [cell.label for cell in cells])
