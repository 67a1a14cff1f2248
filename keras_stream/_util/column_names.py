"""What the names of stacked columns say about whether they hold places in an image."""

import functools
import re

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+")
_WORDS_OF_PLACES = re.compile(
    r"left|top|right|bottom|row|col(umn)?|horizontal|vertical|cent(er|re)|b?box|(key)?point|kpt"
    r"|landmark|joint|coord(inate)?|corner|pos(ition)?|[xy](min|max)|(min|max)[xy]"
)
_LETTERS_OF_PLACES = frozenset("xyuvij")
_SHORTEST_WORD = 2


@functools.lru_cache
def axis_pairs(columns: tuple[str, ...]) -> tuple[tuple[int, int], ...]:
    """The places of each x and its y: names that differ only in that, as `nose_x` and `nose_y`."""
    places = {name.lower(): place for place, name in enumerate(columns)}
    twins = (
        (place, f"{name[:at]}y{name[at + 1 :]}")
        for name, place in places.items()
        for at, letter in enumerate(name)
        if letter == "x"
    )
    return tuple((place, places[twin]) for place, twin in twins if twin in places)


@functools.lru_cache
def name_amounts(columns: tuple[str, ...]) -> bool:
    """True if each column has a name of its own that is about no place, as `age` and `weight`.

    Columns that are only numbered or lettered say nothing.
    """
    names = [tuple(word.lower() for word in _WORD.findall(name)) for name in columns]
    words = {word for name in names for word in name}
    if axis_pairs(columns) or words & _LETTERS_OF_PLACES:
        return False
    if any(_WORDS_OF_PLACES.fullmatch(word.removesuffix("s")) for word in words):
        return False
    are_words = all(len("".join(name)) >= _SHORTEST_WORD for name in names)
    return are_words and len(set(names)) == len(names) > 1
