"""Chooses the field for each name of a selection."""

from typing import Any

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.dtypes import STRING
from keras_stream._util.trees import (
    Array,
    TreePath,
    leaves,
    leaves_with_paths,
    map_with_paths,
    spell_path,
)
from keras_stream.columns.fields import (
    Codes,
    Field,
    Numbers,
    Stack,
    StoredNumbers,
    Texts,
    TokenIds,
)
from keras_stream.columns.inputs import STACKED, check_no_dates, warn_of_ids
from keras_stream.columns.labels.field import LabelField, label_field
from keras_stream.columns.labels.from_memory import in_order_of_names
from keras_stream.columns.labels.options import LabelOptions
from keras_stream.columns.listed.table import Name
from keras_stream.columns.media_fields import Audio, Files, ImageLists, Images, Media
from keras_stream.columns.plan import Plan
from keras_stream.columns.rows import Store
from keras_stream.columns.selection import Settled, columns_in
from keras_stream.columns.tables.cells import AUDIO, BYTES, IMAGE, NUMBERS, TEXT
from keras_stream.columns.token_fields import (
    ByPiece,
    PairIds,
    WordIds,
    is_for_each_word,
    may_be_for_each_word,
)
from keras_stream.columns.vocabulary import vocabulary_of
from keras_stream.errors import ArgumentError, Fix
from keras_stream.media.audio.clips import AudioOptions
from keras_stream.media.audio.reader import AudioReader
from keras_stream.media.image.like import reader_like
from keras_stream.media.image.masks import MaskReader
from keras_stream.media.image.options import ImageOptions
from keras_stream.media.tokens.tokens import PairTokens, WordTokens
from keras_stream.parts import Role, X, Y
from keras_stream.storage.choice import with_archives
from keras_stream.storage.listing import as_path

_LABELS, _WEIGHTS = 1, 2


class Builder:
    """Makes `fields`, which is a sample with a field in place of each part."""

    def __init__(
        self, store: Store, plan: Plan, decoding: dict[str, Any], storage_options: Any
    ) -> None:
        self._store, self._plan, self._decoding = store, plan, decoding
        self._selection = selection = plan.selection
        self._settled = selection.settled
        self._folder, self._storage = None, store.storage
        if selection.directory is not None:
            self._folder = as_path("directory", selection.directory)
            self._storage = with_archives(self._folder, storage_options)
        self.vocabularies = {
            column: vocabulary_of(column, store.codes[column], given)
            for column, given in selection.categorical.items()
        }
        inputs = columns_in(plan.tree[0])
        self.coded_by_itself = [
            column
            for column, given in selection.categorical.items()
            if given is None and column in inputs
        ]
        coded_for_stack = {name: self.vocabularies[name] for name in plan.coded_for_stack}
        check_no_dates(coded_for_stack)
        warn_of_ids(coded_for_stack, len(store))
        if self._settled is not None:
            for column in self._settled.varying & store.forms.keys():
                form = store.forms[column]  # A few lists may all have one length by chance.
                if form.shape:
                    store.forms[column] = form._replace(shape=(None, *form.shape[1:]))
        self._words: list[WordIds] = []
        self.fields = map_with_paths(self._field, plan.tree)
        if self._settled is None:
            self._check_unused()
            selection.settled = self._settle()

    def _check_unused(self) -> None:
        media = [field for field in leaves(self.fields) if isinstance(field, Media)]
        known = {"data_format", *(name for field in media for name in field.option_names)}
        if unused := sorted(self._decoding.keys() - known):
            raise ArgumentError(
                f"Only encoded images or audio take {some_of(unused)}, and none of "
                f"{some_of(self._plan.wants)} is of that kind. Resize arrays in `transform`. For a "
                "column of file names, use `ImageListSequence.from_table` or "
                "`AudioListSequence.from_table`."
            )
        has_classes = any(field.class_names for field in leaves(self.fields[_LABELS]))
        if self._selection.class_names is not None and not has_classes:
            raise ArgumentError("`class_names` needs a `y` with text or integers.")

    def _settle(self) -> Settled:
        plan = self._plan
        labels = {
            path: field.listed if isinstance(field, ByPiece) else field
            for path, field in leaves_with_paths(self.fields[_LABELS], Y)
        }
        kinds = {path: it.kind for path, it in labels.items() if isinstance(it, LabelField)}
        varying = {name for name, form in self._store.forms.items() if form.shape[:1] == (None,)}
        return Settled(
            plan.tree, dict(plan.wants), plan.tokens, kinds, varying, imputed=plan.imputed
        )

    def _field(self, path: TreePath, column: Any) -> Field:
        if isinstance(column, list):
            is_pair = not path[0] and tuple(column) in self._plan.tokens
            return self._tokens(path, column) if is_pair else self._row(path, column)
        field = self._of_column(path, column)
        if self._words and is_for_each_word(field, path):
            return ByPiece(path, field, self._words, self._selection.pad_value)
        declared = self._store.declared(column)
        if (part := field.parts.get(path)) is None:
            return field
        if declared.pad_value is not None and not part.codes:
            part = part._replace(pad_value=declared.pad_value)
        if declared.role and isinstance(field, Numbers) and part.role is not Role.CLASS:
            part = part._replace(role=declared.role)
        field.parts[path] = part
        return field

    def _of_column(self, path: TreePath, column: Name) -> Field:
        plan, store = self._plan, self._store
        form, stored = plan.form(column), store.forms[column]
        if path[0] == _WEIGHTS and form.kind != NUMBERS:
            raise ArgumentError(f"`sample_weight` must be numbers, but {column!r} is {form}.")
        if column in self.vocabularies and not path[0]:
            return self._codes(path, column)
        if form.kind == BYTES:
            return self._of_bytes(path, column)
        if column in plan.tokens:
            return self._tokens(path, [column])
        is_label = path[0] == _LABELS and self._selection.label_options(path).mode != "text"
        if form.kind == TEXT and not is_label:
            return Texts(path, column, form, store.codes[column])
        numbers = StoredNumbers(path, column, stored)
        return self._label(path, numbers) if is_label else numbers

    def _tokens(self, path: TreePath, columns: list[Name]) -> TokenIds:
        """The field for one text, one list of words or a pair."""
        texts = [Texts(path, column, self._plan.form(column)) for column in columns]
        tokens = self._plan.tokens[tuple(columns) if columns[1:] else columns[0]]
        tokens = tokens.placed(path, str(columns[0]), self._selection.pad_value)
        if isinstance(tokens, PairTokens):
            return PairIds(texts, tokens)
        if isinstance(tokens, WordTokens):
            self._words.append(WordIds(texts[0], tokens))
            return self._words[-1]
        return TokenIds(texts[0], tokens)

    # Numbers.

    def _row(self, path: TreePath, columns: list[Name]) -> Field:
        options = self._selection.label_options(path) if path[0] == _LABELS else None
        if options is not None:
            columns = in_order_of_names(columns, options.class_names)
        is_own_name = path[-1] not in self._plan.wants
        cast = self._selection.cast.get(path[-1]) if is_own_name else None
        fields = [self._in_row(path, column) for column in columns]
        row = Stack(path, fields, STACKED if path == X else cast)
        return row if options is None or options.mode == "text" else self._label(path, row)

    def _in_row(self, path: TreePath, column: Name) -> Numbers:
        form, stored = self._plan.form(column), self._store.forms[column]
        if form.kind != NUMBERS and column not in self.vocabularies:
            raise ArgumentError(
                f"{spell_path(path)} is a row of numbers, but {column!r} holds {form}.",
                Fix("categorical", f"[{column!r}]", "for codes"),
                Fix("cast", f'{{{column!r}: "float32"}}', "to find the cells that are no numbers"),
            )
        if None in stored.shape:
            raise ArgumentError(
                f"The lists in {column!r} differ in length, so they fit no row. Give the column a "
                "name of its own."
            )
        if column in self.vocabularies:
            return self._codes(path, column)
        return StoredNumbers(path, column, stored)

    def _codes(self, path: TreePath, column: Name) -> Codes:
        store, vocabulary = self._store, self.vocabularies[column]
        field = Codes(path, column, store.forms[column], store.codes[column], vocabulary)
        part = field.parts[path]
        if part.varying:
            fill = part.fill([self._selection.pad_value], path, field.dtype)
            if 0 <= fill < len(vocabulary):
                raise ArgumentError(
                    f"The lists in {column!r} would be padded with {fill}, which is the code of "
                    f"{vocabulary[fill]!r}. Without `pad_value`, they get {len(vocabulary)}.",
                    Fix("pad_value", '{"name": ...}', "to give it only to other parts"),
                )
        return field

    def _label(self, path: TreePath, stored: Numbers) -> Field:
        store, cast = self._store, self._selection.cast
        options = self._selection.label_options(path)
        if options.mode in ("auto", "int") and may_be_for_each_word(stored, self._words, store):
            options = options._replace(mode="sequence")
        like = self._settled.label_kinds.get(path) if self._settled else None
        is_row = isinstance(stored, Stack)
        keeps_type = cast.get(stored.column, STRING) != STRING or all(
            cast.get(column, STRING) != STRING or store.declared(column).keeps_type
            for column in stored.columns
        )
        in_force = options if like is None else like.options(options.separator)
        return label_field(
            path,
            stored,
            store,
            options,
            like,
            keeps_type=keeps_type,
            has_na_values=self._plan.columns.has_na_values,
            stacked_columns=list(map(str, stored.columns)) if is_row else None,
            distinct=None if is_row else self._distinct(stored.column, in_force),
            is_cheap_to_read=self._plan.columns.is_columnar,
        )

    def _distinct(self, column: Name, options: LabelOptions) -> Array | None:
        """The different labels, where no pass is needed. For plain numbers, the extremes do."""
        distinct = self._store.distinct(column)
        if distinct is None and options.mode in ("auto", "int") and not options.class_names:
            bounds = self._store.bounds(column)
            return None if bounds is None else np.unique(bounds)
        return distinct

    # Files.

    def _of_bytes(self, path: TreePath, column: Name) -> Field:
        form, store = self._plan.form(column), self._store
        files = Files(store, column, self._storage, self._folder)
        like = self._settled.readers.get(column) if self._settled else None
        if like is not None:
            media = AUDIO if isinstance(like, AudioReader) else IMAGE
        elif form.media or store.declared(column).stays_bytes:
            media = form.media
        else:
            media = files.media(self._wants_sound_of_videos())
        if media == IMAGE:
            return self._images(path, files, like)
        if column in self._selection.masks:
            raise ArgumentError(f"`masks` names {column!r}, which holds no images.")
        if (cast := self._selection.cast.get(column, STRING)) != STRING:
            raise ArgumentError(f"`cast` cannot turn {column!r}, which holds {form}, into {cast}.")
        if media == AUDIO:
            return self._audio(path, files, like)
        mode = self._selection.label_options(path).mode if path[0] == _LABELS else "auto"
        if mode not in ("auto", "text"):
            raise ArgumentError(
                f"`label_mode={mode!r}` needs text or numbers, but {column!r} holds bytes.",
                Fix("cast", f'{{{column!r}: "string"}}', "to read them as text"),
            )
        return Media(path, files) if files.has_paths else Texts(path, column, form)

    def _wants_sound_of_videos(self) -> bool:
        """True if there is an option for audio alone, and no column of audio that it is for."""
        forms = map(self._plan.form, columns_in(self._plan.tree))
        has_option = any(name != "dtype" for name in self._options(Audio.option_names))
        return has_option and all(form.media != AUDIO for form in forms)

    def _options(self, names: tuple[str, ...]) -> dict[str, Any]:
        return {name: value for name, value in self._decoding.items() if name in names}

    def _images(self, path: TreePath, files: Files, like: Any) -> Images:
        column, selection = files.column, self._selection
        stored = self._store.declared(column).images
        headers = files.image_headers() if stored.headers is None else stored.headers
        if like is not None:
            reader = reader_like(like, headers)
        else:
            chosen = self._options(Images.option_names)
            options = ImageOptions(**{**stored.usual_options, **chosen, **stored.fixed_options})
            reader = (MaskReader if column in selection.masks else stored.reader)(options, headers)
        cast = selection.cast.get(column)
        images = Images(path, files, reader, stored, None if cast == STRING else cast)
        list_shape = self._store.forms[column].shape
        if list_shape:
            images = ImageLists(images, list_shape, [selection.pad_value])
        images.class_names = self._store.forms[column].class_names  # Those of a mask's numbers.
        return images

    def _audio(self, path: TreePath, files: Files, like: AudioReader | None) -> Audio:
        clips = files.open_clips()
        if like is not None:
            return Audio(path, files, like.for_other_clips(clips))
        chosen: dict[str, Any] = {"sampling_rate": self._plan.form(files.column).rate}
        chosen |= self._options(Audio.option_names)
        if self._selection.is_probing:
            chosen |= {"sampling_rate": 1, "mono": True}
        reader = AudioReader(AudioOptions(**chosen), clips, self._selection.pad_value)
        return Audio(path, files, reader)
