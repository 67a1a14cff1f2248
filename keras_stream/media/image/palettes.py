"""Notices masks whose writer dropped the unused colours of each file and numbered the rest anew."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from keras_stream._util.trees import Array

RENUMBERED = "renumbered"
"""The topic of a remark that says "grey" or "colour", for the kind of palette."""
_FULL_PALETTE_BYTES = 3 * 256


def renumbered(indices: Array, palette: list[int]) -> dict[str, str]:
    """A remark if a GIF's indices may not be those that were saved."""
    colours = np.reshape(palette, (-1, 3))
    used = np.flatnonzero(np.bincount(indices.ravel()))
    shown, unused = colours[used], np.delete(colours, used, axis=0)
    are_grey = (shown == shown[:, :1]).all()
    if are_grey and ((shown[:, 0] == used) | (shown[:, 0] == 255 * used)).all():
        return {}
    if unused.any() and not are_grey:
        return {}
    return {RENUMBERED: "grey" if are_grey else "colour"}


def disagreement(palettes: Iterable[bytes]) -> str | None:
    """The kind of these palettes, "grey" or "colour", if they number a class differently."""
    entries: set[tuple[int, bytes]] = set()
    for palette in set(palettes):
        if len(palette) < _FULL_PALETTE_BYTES:
            colours = [palette[at : at + 3] for at in range(0, len(palette), 3)]
            counts = Counter(colours)  # A colour that repeats is filler.
            entries.update(entry for entry in enumerate(colours) if counts[entry[1]] == 1)
    are_grey = all(len(set(colour)) == 1 for _, colour in entries)
    if len({colour for _, colour in entries}) < len(entries):
        return "grey" if are_grey else "colour"
    return "grey" if are_grey and len({index for index, _ in entries}) < len(entries) else None
