"""Notes what each model is trained on, and holds other data to it."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from keras_stream._util.categories import codes_of
from keras_stream._util.checks import counted, some_of
from keras_stream._util.trees import Array, TreePath, spell_path
from keras_stream.bridge import digest_checks, memory
from keras_stream.bridge.memory import Meanings, memory_of
from keras_stream.bridge.targets import targets_of, tells_classes
from keras_stream.class_names import class_names_by_path
from keras_stream.errors import ArgumentError, Fix
from keras_stream.loader.parent.loader import Loader
from keras_stream.loader.worker.recoding import CodeTable, Recoding, Renumbering
from keras_stream.parts import Part, Vocabulary

_MOST_IF_SCALED = 8
_LEAST_IF_RAW = 64
_SCALES = {"dtype": "another bit depth", "sampling_rate": "another sample rate"}


def remember(model: Any, loader: Loader, first_batch: Mapping[TreePath, Any]) -> None:
    """Note what the numbers of this training data stand for."""
    scaled = frozenset(path for path, pixels in _images(first_batch) if _are_scaled(pixels))
    fitted = {own.fitting(): own.fitted.passed_on() for own in loader.sources if own.fitted}
    meanings = _meanings(loader)._replace(
        scaled=scaled, fitted=fitted, labels=loader.source.label_parts()
    )
    earlier = memory.by_model.get(model)
    if earlier is not None and earlier.is_certain:
        check_same_numbers(_names(earlier), _names(meanings))
        if earlier.digests:
            digest_checks.check_further_training(model, earlier.digests, meanings)
        classes = {}
        for path, names in meanings.classes.items():
            # Training on some of the classes makes the model forget none of the others.
            known = earlier.classes.get(path, [])
            classes[path] = known if known[: len(names)] == names else names
        meanings = meanings._replace(classes=classes)
    memory.by_model[model] = meanings


def doubt(model: Any) -> None:
    """Note training on data of which we know nothing. Names are then matched, but never refused."""
    earlier = memory.by_model.get(model)
    if earlier is not None and earlier.digests:
        memory.forget(model)
    elif earlier is not None:
        memory.by_model[model] = earlier._replace(scales={}, scaled=frozenset(), is_certain=False)


def names_of(loader: Loader) -> dict[str, list[str]]:
    """The name of each class and category, by the argument that sets them, fit for JSON."""
    return _names(_meanings(loader))


def _names(meanings: Meanings) -> dict[str, list[str]]:
    names = {
        f"`class_names` of {spell_path(path)}": classes
        for path, classes in meanings.classes.items()
    }
    for (_, column), vocabulary in meanings.vocabularies.items():
        names[f"`categorical` of {column!r}"] = list(vocabulary.values)
    return names


def check_same_numbers(earlier: Mapping[str, list[str]], now: Mapping[str, list[str]]) -> None:
    """Refuse further training that renumbers what the model knows.

    Where most names are new, it is a new task, which may number them in any way.
    """
    for what in earlier.keys() & now.keys():
        if not _are_comparable(earlier[what], now[what]):
            continue
        numbers = {name: number for number, name in enumerate(earlier[what])}
        moved = [name for at, name in enumerate(now[what]) if numbers.get(name, at) != at]
        if moved and 2 * len(numbers.keys() & set(now[what])) > len(now[what]):
            raise ArgumentError(
                f"The model was trained with other numbers for {some_of(moved)}. Give the new "
                f"training set the earlier {what}, with any new names at the end: "
                f"{some_of(earlier[what], limit=20)}. {digest_checks.FOR_ANOTHER_TASK}."
            )


def _are_scaled(pixels: Array) -> bool:
    """True for small floats, and for pixels from which a mean has been taken."""
    if pixels.dtype.kind != "f":
        return False
    return bool(
        0 < np.abs(pixels).max() < _MOST_IF_SCALED or (pixels < -_LEAST_IF_RAW).mean() > 0.05
    )


def _images(batch: Mapping[TreePath, Any]) -> Iterator[tuple[TreePath, Array]]:
    for path, leaf in batch.items():
        if path[0] == 0 and isinstance(leaf, np.ndarray) and leaf.ndim >= 4 and leaf.size:
            yield path, leaf


def check_range(model: Any, loader: Loader, first_batch: Mapping[TreePath, Any]) -> None:
    """Refuse raw pixels for a model that was trained on scaled ones, as made by `augment`."""
    scaled = memory.by_model[model].scaled if model in memory.by_model else ()
    augments = loader.options.augment is not None or loader.options.batch_augment is not None
    for path, pixels in _images(first_batch):
        may_be_raw = pixels.dtype.kind == "u" or (augments and not loader.random)
        if path in scaled and may_be_raw and pixels.min() >= 0 and pixels.max() > _LEAST_IF_RAW:
            raise ArgumentError(
                f"The model was trained on scaled pixels, but {spell_path(path)} has raw ones up "
                f"to {pixels.max()}. Scale them in the model, or in a `transform` that both sets "
                "have: `augment` and `batch_augment` do not run for scores."
            )


def _meanings(loader: Loader) -> Meanings:
    source = loader.source
    classes = class_names_by_path(source)
    if any(all(map(str.isdecimal, names)) for names in classes.values()) and len(classes) == 1:
        # Integer labels may be named after themselves, and then they are no places in the list.
        numbers = source.classes()
        if numbers is not None and numbers.max() >= len(*classes.values()):
            classes = {}
    vocabularies = {
        (path, vocabulary.column): vocabulary
        for path, part in source.parts.items()
        for vocabulary in part.codes
    }
    scales: dict[str, set[Any]] = {}
    for pipeline in loader.pipeline.all():
        options = pipeline.source.decode_options()
        for name, value in _scales(options or {}).items():
            scales.setdefault(name, set()).add(value)
    rows = {path: part.columns for path, part in source.parts.items() if path[0] == 0}
    return Meanings(classes, vocabularies, scales, rows=rows)


def _scales(options: Mapping[str, Any]) -> dict[str, Any]:
    scales = {name: options[name] for name in _SCALES if name in options}
    # Images that are read as floats keep the range of their files.
    return scales | {"dtype": options["usual_dtype"]} if "usual_dtype" in options else scales


def fitted_as_in_training(model: Any, loader: Loader) -> Loader:
    """The data with the values that were fitted on the model's training rows, where it has any."""
    trained = memory_of(model)
    known = trained.fitted if trained else {}
    fitted = {}
    for number, source in enumerate(loader.sources):
        if trained is None and source.coded_by_itself:
            _check_may_be_training_rows(
                model, loader, f"codes for {some_of(source.coded_by_itself)}"
            )
        if source.fitted is None:
            continue
        what = source.fitting()
        if what in known:
            fitted[number] = known[what]
        elif trained and trained.digests and trained.digests.fitted:
            if memory.digest_of_fitted(what, source.fitted) not in trained.digests.fitted:
                raise ArgumentError(
                    f"This data has other values for {what:.300} than the model was trained with. "
                    f"{digest_checks.OPEN_LIKE_TRAINING}, or use the saved `preprocessor()`."
                )
        elif known and trained and trained.is_certain:
            raise ArgumentError(
                f"This data has {what:.300}, but the model was trained with "
                f"{' and '.join(known):.300}. Open it with `train.like(...)`."
            )
        elif source.fitted.is_own:
            _check_may_be_training_rows(model, loader, what)
            loader.fetcher.reports.warn_once(
                "fitted on scored rows",
                f"This data has {what:.300}, which is fitted on its own rows, since it is not "
                "known what the model was trained with. Unless these are the training rows, open "
                "them with `train.like(...)`.",
            )
    return loader.view(fitted=fitted) if fitted else loader


def _check_may_be_training_rows(model: Any, loader: Loader, what: str) -> None:
    """Refuse a test set, whose own statistics and codes the model never saw.

    That is data without labels, or a whole table for a model whose file keeps no memory.
    """
    if not loader.source.label_parts():
        reason = "it has no labels"
    elif _is_unsplit_for_unknown_model(model, loader):
        reason = "the model's file does not say"
    else:
        return
    raise ArgumentError(
        f"This data has {what:.300}, which would come from its own rows, since it is not known "
        f"what the model was trained with, and {reason}. Open the training data as you "
        "did for `fit`, and these rows with `train.like(...)`, even if they are the same. "
        "Without the training data, use its saved `preprocessor()`, or pass its "
        "`vocabularies` as `categorical`."
    )


def _is_unsplit_for_unknown_model(model: Any, loader: Loader) -> bool:
    return len(loader.samples) == len(loader.source) and memory.was_trained_on_unknown_data(model)


def _doubt_class_numbers(model: Any, loader: Loader) -> None:
    """Warn of fewer named classes than outputs. The model may as well have outputs to spare."""
    for path, names in _meanings(loader).classes.items():
        target = targets_of(model, [path])[path]
        is_named = not all(map(str.isdecimal, names))
        if is_named and target.is_sparse and len(names) < (target.width or 0):
            loader.fetcher.reports.warn_once(
                "fewer classes than outputs",
                f"{spell_path(path)} has {counted(len(names), 'class', 'classes')}, but the model "
                f"has {target.width} outputs, and its file does not name them. If training had "
                "other classes, the score is wrong: open this data with `train.like(...)`, or "
                "pass the `class_names` of training.",
            )


def recoding_for(model: Any, loader: Loader, is_scored: bool) -> Recoding | None:
    """What gives this data the numbers that the model was trained with, where they differ."""
    trained = memory_of(model)
    if trained is None:
        if is_scored and _is_unsplit_for_unknown_model(model, loader):
            _doubt_class_numbers(model, loader)
        return None
    meanings = _meanings(loader)
    for name, values in meanings.scales.items():
        expected = trained.scales.get(name, values)
        if not values <= expected:
            value = next(iter(expected))
            found = next(iter(values - expected))
            raise ArgumentError(
                f"This data has {_SCALES[name]} than the model was trained with: `{name}` is "
                f"{found!r} here, and was {value!r}. Open it with `train.like(...)`.",
                Fix(name, repr(value), "to convert it"),
            )
    if trained.digests:
        digest_checks.check_inputs(trained.digests, meanings)
        if is_scored:
            digest_checks.check_classes(
                model, trained.digests, loader.source.parts, meanings.classes
            )
    elif trained.is_certain:
        _check_same_rows(trained, meanings)
    tables = {}
    for path, names in meanings.classes.items():
        known = trained.classes.get(path)
        if known is not None and known != names and _are_comparable(known, names):
            if not (trained.is_certain or set(names) <= set(known)):
                continue
            if is_scored:
                _check_no_new_class(model, loader, path, known, names)
            united = {name: at for at, name in enumerate(dict.fromkeys([*known, *names]))}
            tables[path] = np.array([united[name] for name in names], np.int32), len(united)
    inputs: dict[TreePath, list[CodeTable]] = {}
    for (path, column), vocabulary in meanings.vocabularies.items():
        other = trained.vocabularies.get((path, column), vocabulary)
        if other.values != vocabulary.values:
            last = _meaning_of_last_code(loader, vocabulary, other)
            table = np.array([*codes_of(vocabulary.values, other.values), last])
            inputs.setdefault(path, []).append(CodeTable(table, vocabulary.places))
    return Recoding(Renumbering(tables), inputs) if tables or inputs else None


def _check_same_rows(trained: Meanings, found: Meanings) -> None:
    """Refuse a stacked row in which a column lies elsewhere, or is a category only on one side."""
    for path, columns in found.rows.items():
        places = {column: place for place, column in enumerate(trained.rows.get(path, ()))}
        if len(places) != len(columns):
            continue
        for place, column in enumerate(columns):
            is_coded = [(path, column) in side.vocabularies for side in (trained, found)]
            if column in places and (places[column] != place or is_coded[0] != is_coded[1]):
                how = "has another place" if places[column] != place else "is of another kind"
                raise ArgumentError(
                    f"In {spell_path(path)}, the column {column!r} {how} than the model was "
                    "trained with. Open this data with `train.like(...)`."
                )


def _meaning_of_last_code(loader: Loader, own: Vocabulary, trained: Vocabulary) -> int:
    """The trained code for what a vocabulary lacks, which may be the value that fills its nulls."""
    for source in loader.sources:
        fill = source.fitted.values.get(own.column) if source.fitted else None
        if isinstance(fill, str) and codes_of([fill], own.values) == [len(own.values)]:
            return codes_of([fill], trained.values)[0]
    return len(trained.values)


def labels_as_in_training(
    model: Any, labels: Mapping[TreePath, Part], classes: Mapping[TreePath, list[str]]
) -> tuple[Mapping[TreePath, Part], Mapping[TreePath, list[str]]]:
    """The labels of some data and their class names, as the model's outputs number them."""
    trained = memory_of(model)
    if trained is None or not (trained.is_certain or labels):
        return labels, classes
    if trained.digests:
        digest_checks.check_classes(model, trained.digests, labels, classes)
    known = dict(classes)
    for path, names in trained.classes.items():
        own = classes.get(path, [])
        if trained.is_certain:  # Where either only counts its classes, the numbers stay.
            is_known = not own or _are_comparable(names, own) or own[0].isdecimal()
        else:
            is_known = bool(own) and _are_comparable(names, own) and set(own) <= set(names)
        if is_known:
            known[path] = names
    return labels or trained.labels, known


def _are_comparable(known: list[str], names: list[str]) -> bool:
    """True if two lists of class names can be matched by name.

    Names that only count from 0 say no more than the numbers, unless the others are numbers too.
    """
    counting = [memory.only_count(known), memory.only_count(names)]
    if all(counting):
        return False
    return not any(counting) or all(map(str.isdecimal, [*known, *names]))


def _check_no_new_class(
    model: Any, loader: Loader, path: TreePath, known: list[str], names: list[str]
) -> None:
    """Refuse classes that the model has no output for."""
    new = sorted(set(names) - set(known))
    part = loader.source.parts.get(path, Part())
    if new and tells_classes(targets_of(model, [path])[path], part, len(known)):
        raise ArgumentError(
            f"{spell_path(path)} has {counted(len(new), 'class', 'classes')} that the model was "
            f"not trained with: {some_of(new)}. It knows {some_of(known, limit=20)}. Correct the "
            "names, or leave those samples out.",
            Fix("class_names", purpose="with all classes to the training set too"),
        )
