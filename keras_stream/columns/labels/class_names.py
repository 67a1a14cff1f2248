"""Which texts are the names of classes, which are the same name, and in what order they come."""

import re
import statistics
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from keras_stream._util.checks import some_of
from keras_stream._util.dtypes import is_float
from keras_stream._util.trees import Array
from keras_stream.columns.labels.options import CLASS_MODES
from keras_stream.columns.labels.values import Origin
from keras_stream.columns.listed.cells import as_id
from keras_stream.columns.listed.table import loosely
from keras_stream.columns.numbers import MISSING_WORDS, is_number, is_plain_integer
from keras_stream.errors import DataError, Fix, warn

_AS_CLASSES = Fix("label_mode", '"int"', "if each is the name of a class")
_NUMBER = r"[-+(]?\d[\d.,' \u00a0\u202f]*\)?"
_WITH_UNIT = re.compile(rf"{_NUMBER}\s?[^\W\d]{{1,8}}[\u00b2\u00b3.]?|[A-Z]{{3}}\s{_NUMBER}")
_FRACTION = re.compile(r"\d[.,]\d")
_DATE = re.compile(r"(\d{4}-\d\d-\d\d|\d\d?[./]\d\d?[./]\d{4})([ T]\d\d?:.*)?")
_FILE = re.compile(
    r".+\.(np[yz]|pt|pkl|mat|h5|hdf5|nii|gz|dcm|png|jpe?g|tiff?|bmp|webp|wav|flac|mp[34]|ogg"
    r"|txt|json|xml|csv)",
    re.IGNORECASE,
)
_MOST_SIZES_WITH_A_UNIT = 20
_FEWEST_COMBINATIONS_OF_WORDS = 8
_MOST_CLASSES_OF_ONE_SAMPLE = 100
_FEWEST_SENTENCES, _WORDS_OF_A_SENTENCE = 8, 4


def name_key(name: str) -> str:
    """One spelling for names that differ in Unicode form, or in the spaces around them."""
    return unicodedata.normalize("NFC", name.strip())


def names_of_numbers(numbers: Array) -> list[str]:
    """Each number as the name of a class. Through text, a float32 0.1 stays 0.1."""
    if is_float(numbers.dtype):
        return [as_id(float(str(number))) for number in numbers]
    return list(map(str, numbers.tolist()))


def number_spelt(name: str) -> str:
    """A name such as "1.50" or "TRUE" as Python spells that value."""
    if name.lower() in ("true", "false"):
        return name.capitalize()
    try:
        return as_id(float(name)) if "." in name else name
    except ValueError:
        return name


def sorted_names(names: Collection[str]) -> list[str]:
    """Names in the order of their class numbers."""
    if len(names) == 1 and (only := min(names)).lower() == "true":
        names = {only, {"true": "false", "TRUE": "FALSE"}.get(only, "False")}  # True is 1.
    return sorted(names, key=int) if all(map(is_plain_integer, names)) else sorted(names)


def in_class_order(names: Collection[str]) -> list[str]:
    """Sort the values of categories, each of which keeps a code of its own."""
    if alike := _spelt_alike(names):
        warn(
            "These values differ only in letter case, Unicode form or a last full stop, and get "
            f"different numbers: {some_of(alike)}."
        )
    return sorted_names(names)


def class_names_of(texts: Iterable[str], origin: Origin) -> list[str]:
    """The sorted classes that these labels name."""
    spellings = defaultdict(set)
    for text in texts:
        spellings[name_key(text)].add(text.strip())
    names = [min(found) if len(found) == 1 else key for key, found in spellings.items()]
    if alike := _spelt_alike(names):
        raise DataError(
            f"{origin.about} has labels that differ only in letter case, width or a last full "
            f"stop: {some_of(alike)}. Spell them alike.",
            Fix("class_names", purpose="with each of them, if they are different classes"),
        )
    return sorted_names(names)


def _spelt_alike(names: Iterable[str]) -> list[list[str]]:
    """Single letters are left out, since `a` and `A` are two classes of handwriting."""
    groups = defaultdict(list)
    for name in sorted(names):
        groups[unicodedata.normalize("NFKC", name).casefold().rstrip(".")].append(name)
    return [group for group in groups.values() if len(group) > 1 and len(group[0]) > 1]


def check_no_gaps(texts: Sequence[str], origin: Origin) -> None:
    """Refuse the words that stand for a missing label."""
    rows = [row for row, text in enumerate(texts) if text.strip() in MISSING_WORDS]
    if not rows or origin.has_na_values:
        return
    raise DataError(
        f"{origin.about} seems to lack a label in {origin.where(rows, texts)}. Fill these in or "
        "remove the rows.",
        *origin.as_null(texts[rows[0]], "to make it an empty cell"),
        Fix("class_names", purpose="with it, if it is a class"),
    )


def check_reads_as_names(texts: Sequence[str], origin: Origin, mode: str | None) -> None:
    """Refuse text that is something else than names. Each different text is listed once."""
    _check_no_header(texts, origin)
    if mode not in ("int", "binary"):
        _check_not_joined(texts, origin, mode)
    if mode in (*CLASS_MODES, "tags"):
        return
    check_not_numbers(texts, origin, _AS_CLASSES)
    text_fix = Fix("label_mode", '"text"', "to keep the text")
    if _most_are(_has_currency, texts) or _are_measurements(texts):
        kind, advice = "amounts with a sign or a unit", " Save them as plain numbers."
    elif _most_are(_DATE.fullmatch, texts):
        kind, advice = "dates", ""
    elif _most_are(_FILE.fullmatch, texts):
        kind, advice = "the names of files", " To train on their content, load it in `transform`."
    elif _is_free_text(texts, origin.row_count):
        kind = f"free text, with {len(texts):,} different ones in {origin.row_count:,} rows"
        advice = " A `tokenizer` makes ids of it."
    else:
        return
    raise DataError(
        f"{origin.about} holds {kind}, as in {origin.where([0], texts)}, and not the names of "
        f"classes.{advice}",
        text_fix,
        _AS_CLASSES,
    )


def _most_are(test: Callable[[str], object], texts: Sequence[str]) -> bool:
    return 2 * sum(bool(test(text.strip())) for text in texts) > len(texts)


def _check_no_header(texts: Sequence[str], origin: Origin) -> None:
    words = [row for row, text in enumerate(texts) if not is_number(text.strip())]
    is_lone_word = len(words) == 1 and len(texts) > 2
    if is_lone_word and loosely(texts[words[0]]) == loosely(origin.column):
        raise DataError(
            f"{origin.about} has its own name among numbers, in {origin.where(words, texts)}. "
            "Remove that second header row.",
            Fix("class_names", purpose="with it, if it is a class"),
        )


def check_not_numbers(texts: Sequence[str], origin: Origin, *fixes: Fix) -> None:
    """Refuse a column of numbers that is text only because of a few stray words."""
    # Among ids such as 007, those that happen to have no leading zero are no amounts.
    others = [row for row, text in enumerate(texts) if not is_number(text.strip())]
    if 2 * len(others) >= len(texts) or all(texts[row].strip().isdigit() for row in others):
        return
    raise DataError(
        f"{origin.about}: expected numbers, as in most rows, but found "
        f"{origin.where(others, texts)}.",
        *fixes,
        *origin.as_null(texts[others[0]], "if that stands for no value"),
    )


def _has_currency(text: str) -> bool:
    signs = [char for char in text if char == "%" or unicodedata.category(char) == "Sc"]
    if not signs:
        return False
    return re.fullmatch(rf"[A-Z]{{0,2}}{_NUMBER}", text.replace(signs[0], "").strip()) is not None


def _are_measurements(texts: Sequence[str]) -> bool:
    """A few whole numbers with a unit, such as 720p and 1080p, are names."""
    if not _most_are(_WITH_UNIT.fullmatch, texts):
        return False
    return len(texts) > _MOST_SIZES_WITH_A_UNIT or _most_are(_FRACTION.search, texts)


def _is_free_text(texts: Sequence[str], row_count: int) -> bool:
    if len(texts) > max(_MOST_CLASSES_OF_ONE_SAMPLE, 0.9 * row_count):
        return True
    if len(texts) < _FEWEST_SENTENCES or 2 * len(texts) <= row_count:
        return False
    return statistics.median(len(text.split()) for text in texts) >= _WORDS_OF_A_SENTENCE


def _check_not_joined(texts: Sequence[str], origin: Origin, mode: str | None) -> None:
    for mark in ";|, ":
        if rows := _joined_rows(texts, mark):
            confirm = _AS_CLASSES
            if mode in ("tags", "categorical"):
                confirm = Fix("class_names", purpose="if each is one name")
            raise DataError(
                f"{origin.about} seems to hold several tags in a cell, as in "
                f"{origin.where(rows[:1], texts)}.",
                Fix("label_separator", repr(mark), "for multi-hot rows"),
                confirm,
            )


def _joined_rows(texts: Sequence[str], mark: str) -> list[int]:
    """The texts that `mark` cuts into tags. Names with commas or spaces do not combine."""
    rows = [row for row, text in enumerate(texts) if mark in text.strip()]
    if not rows or (mark == "," and _most_are(_is_amount, texts)):
        return []
    parts = [frozenset(filter(None, map(str.strip, text.split(mark)))) for text in texts]
    if mark in ";|":
        return [] if _most_are(_is_sentence, texts) else rows
    labels = set(parts)
    uses = Counter(part for label in labels for part in label)

    def combines(label: frozenset[str]) -> bool:
        if mark == "," and all(uses[part] > 1 for part in label):
            return True
        return any(label - {part} in labels for part in label)

    combined = [row for row in rows if combines(parts[row])]
    if mark == " " and len(combined) < _FEWEST_COMBINATIONS_OF_WORDS:
        # "Very good" beside "good" is a name of its own, unless "very" is a label too.
        combined = [row for row in combined if all({part} in labels for part in parts[row])]
    return combined if 2 * len(combined) > len(rows) else []


def _is_amount(text: str) -> bool:
    return is_number(text) or _has_currency(text)


def _is_sentence(text: str) -> bool:
    return any(len(part.split()) > _WORDS_OF_A_SENTENCE for part in re.split("[;|]", text))
