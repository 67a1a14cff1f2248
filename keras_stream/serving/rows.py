"""Serves the rows of tables, WebDataset shards and records."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

from keras_stream._util.checks import check_choice
from keras_stream._util.dtypes import STRING, dtype_name
from keras_stream._util.trees import leaves, leaves_with_paths
from keras_stream.columns.conventions import Conventions
from keras_stream.columns.fields import Field, Stack, TokenIds
from keras_stream.columns.imputing import NULL_TEXT
from keras_stream.columns.like import number_types, want_like
from keras_stream.columns.listed.table import Name
from keras_stream.columns.media_fields import Audio, Images
from keras_stream.columns.plan import Plan
from keras_stream.columns.rows import Declared, StoredImages
from keras_stream.columns.selection import Selection, Settled, columns_in
from keras_stream.columns.source import RowSource
from keras_stream.columns.tables.cells import (
    AUDIO,
    BYTES,
    IMAGE,
    NUMBERS,
    TEXT,
    ColumnRequest,
    ColumnType,
)
from keras_stream.columns.tables.source import TableSource
from keras_stream.errors import ArgumentError, KerasStreamError
from keras_stream.fitted import own_or_whole
from keras_stream.formats.webdataset import KEY
from keras_stream.media.image.masks import MaskReader
from keras_stream.media.image.reader import ImageReader
from keras_stream.parts import Role, X
from keras_stream.serving import readers
from keras_stream.serving.cells import ColumnReader, Dialect, names_of, read_alike
from keras_stream.serving.file_format import Description
from keras_stream.serving.inputs import Inputs, naming
from keras_stream.serving.keys import as_row, values_in, with_decoded_members, with_holders
from keras_stream.serving.store import RequestColumns, RequestSource, RequestStore
from keras_stream.serving.text import describe_tokens, tokens_of
from keras_stream.sources.records.source import RecordSource


def describe_rows(
    x: Any, columns: list[Description], dialect: Dialect, known: Iterable[Name], **more: Any
) -> Description:
    """`known` are the columns of the training data, whether or not the model gets them."""
    names, decimals = [column["name"] for column in columns], dialect.conventions.decimals
    usual = {"tokenizers": [], "row_dtypes": [], "imputed": {}, "lengths": False, "pad_value": None}
    spelling = {
        "na_values": dialect.na_values,
        "decimal": dialect.decimal,
        "empty_is_null": dialect.empty_is_null,
        "trims_text": dialect.trims_text,
        "table": {
            "delimiter": dialect.conventions.delimiter,
            "usual_mark": dialect.conventions.usual_mark,
            "decimals": {name: decimals[name] for name in names if name in decimals},
            "other_columns": sorted(set(map(str, known)) - set(map(str, names))),
        },
    }
    return {"x": x, "columns": columns, **spelling, **usual, **more}


def describe_column(name: Name, want: ColumnRequest, **more: Any) -> Description:
    form = want.form
    assert form is not None
    described = {"name": name, "holds": form.kind, "dtype": form.dtype, "shape": form.shape}
    optional: Description = {
        "time_unit": form.unit or None,
        "date_format": form.date,
        "cast": want.cast,
    }
    if isinstance(want.default, str) and want.default == NULL_TEXT:
        optional["keeps_nulls"] = True
    else:
        optional["default"] = want.default
    optional |= more
    return described | {key: value for key, value in optional.items() if value is not None}


def _describe_own_column(source: RowSource, name: Name, want: ColumnRequest) -> Description:
    assert want.form is not None
    form = want.form._replace(shape=source.store.forms[name].shape)
    want = want._replace(form=form)
    if isinstance(source, RecordSource) and want.default is None and form.date is None:
        feature = source.features[str(name)]
        if feature.default is not None:
            want = want._replace(default=b"" if feature.encoding == "image" else feature.default)
    declared = source.store.declared(name)
    more: Description = {
        "vocabulary": source.vocabularies.get(name),
        "pad_value": declared.pad_value,
        "role": declared.role and declared.role.value,
    }
    for field in leaves(source.fields[0]):
        if field.column == name:
            more |= _describe_decoding(field)
    return describe_column(name, want, **more)


def _describe_decoding(field: Field) -> Description:
    if isinstance(field, Audio):
        return {"audio": readers.describe_audio(field.reader)}
    if not isinstance(field, Images):
        return {}
    if type(field.reader) not in (ImageReader, MaskReader):
        raise ArgumentError(
            f"Feature {field.column!r} holds floats that TFDS has packed into images, and no "
            "request has such files. Pass the model the array itself."
        )
    default = field.stored.default
    image = {
        **readers.describe_images(field.reader),
        "is_mask": isinstance(field.reader, MaskReader),
        "moves_as_mask": field.stored.are_masks,
        "stored_size": field.stored.size,
        "cast": field.cast,
        "default": None if default is None else {"dtype": default.dtype.name, "values": default},
    }
    return {"image": image}


def _known_columns(source: RowSource) -> list[Name]:
    """All columns of the data, and all fields of the records that `x` reads from."""
    known, inputs = columns_in(source.tree), columns_in(source.tree[0])
    with contextlib.suppress(KerasStreamError):  # A pickled sequence has lost its DataFrame.
        known += source.all_columns.inputs_beside(())
    if not isinstance(source, TableSource):
        return known
    known += [KEY] if source.has_members else []
    for record in with_holders(inputs) - {name for own in inputs for name in str(own).split(";")}:
        with contextlib.suppress(KerasStreamError):  # A name may have a dot of its own.
            form = source.all_columns.forms({record: ColumnRequest()}, {})[record]
            known += [f"{record}.{field}" for field in form.fields]
    return known


def describe_unfilled(source: RowSource) -> Description:
    """How its rows are read, with a mark left in place of each null that is imputed."""
    x, types = source.tree[0], number_types(source)
    columns = [
        _describe_own_column(source, name, want_like(source.wants[name], types.get(name)))
        for name in columns_in(x)
    ]
    fields = list(leaves_with_paths(source.fields[0], X))
    dialect, has_members = Dialect(), False
    if isinstance(source, TableSource):
        options, shown = source.read_options, source.store.conventions
        dialect = Dialect(options.na_values, options.decimal, bool(shown.delimiter), shown)
        has_members = source.has_members
    return describe_rows(
        x,
        columns,
        dialect,
        _known_columns(source),
        members=has_members,
        tokenizers=[
            {"columns": field.columns, "tokens": describe_tokens(field.tokens)}
            for _, field in fields
            if isinstance(field, TokenIds)
        ],
        row_dtypes=[
            [path[-1], field.dtype.name]
            for path, field in fields
            if isinstance(field, Stack) and field.may_round and path != X
        ],
        lengths=source.has_lengths,
        pad_value=source.pad_option,
    )


def _want(column: Description) -> ColumnRequest:
    check_choice("holds", column["holds"], (NUMBERS, TEXT, BYTES))
    dtype = column["dtype"] and dtype_name(column["dtype"])
    form = ColumnType(column["holds"], dtype, tuple(column["shape"]))
    media = next((kind for kind in (IMAGE, AUDIO) if kind in column), "")
    form = form._replace(
        media=media, unit=column.get("time_unit", ""), date=column.get("date_format")
    )
    cast = column.get("cast") and dtype_name(column["cast"])
    if "vocabulary" in column and form.kind == TEXT and not form.shape:
        cast = STRING
    default = NULL_TEXT if column.get("keeps_nulls") else column.get("default")
    return ColumnRequest(form, cast, default, "vocabulary" in column)


def _declared(column: Description) -> Declared:
    images = StoredImages()
    if image := column.get("image"):
        images = StoredImages(
            readers.headers_of(image),
            size=tuple(image["stored_size"]),
            are_masks=image["moves_as_mask"],
            default=image["default"] and readers.array_of(image["default"]),
        )
    role = Role(column["role"]) if "role" in column else None
    return Declared(stays_bytes=True, pad_value=column.get("pad_value"), role=role, images=images)


def _reader(column: Description) -> Any:
    if image := column.get("image"):
        return readers.mask_reader(image) if image["is_mask"] else readers.image_reader(image)
    return readers.audio_reader(column["audio"]) if "audio" in column else None


class RowInputs(Inputs):
    """A request is a dict with a value for each column. The sequence's own fields read it."""

    kind = "rows"

    @staticmethod
    def describe(source: RowSource) -> Description:
        imputed = own_or_whole(source).values if source.fitting() else {}
        return describe_unfilled(source) | {"imputed": imputed}

    def __init__(self, description: Description) -> None:
        columns = {column["name"]: column for column in description["columns"]}
        wants = {name: _want(column) for name, column in columns.items()}
        vocabularies = {
            name: column["vocabulary"] for name, column in columns.items() if "vocabulary" in column
        }
        na_values, table = description["na_values"], description.get("table", {})
        dialect = Dialect(
            None if na_values is None else tuple(na_values),
            description["decimal"],
            description["empty_is_null"],
            Conventions(
                table.get("delimiter", ""),
                table.get("decimals", {}),
                usual_mark=table.get("usual_mark", "."),
            ),
            description.get("trims_text", False),
        )
        codes = {
            name: [*vocabulary, NULL_TEXT] if columns[name].get("keeps_nulls") else vocabulary
            for name, vocabulary in vocabularies.items()
        }
        each = [ColumnReader(name, want, dialect, codes.get(name)) for name, want in wants.items()]
        self._alike: dict[object, list[ColumnReader]] = {}
        for reader in each:
            self._alike.setdefault(reader.rule, []).append(reader)
        self._keys = dict.fromkeys(reader.key for reader in each)
        self._known = with_holders([*self._keys, *table.get("other_columns", ())])
        self._has_members = description.get("members", False)
        self._texts = {
            name for name, own in columns.items() if own["holds"] == TEXT and not own["shape"]
        }
        forms = {reader.name: reader.stored for reader in each}
        declared = {name: _declared(column) for name, column in columns.items()}
        store = RequestStore(forms, codes, declared)
        selection = _selection(description, wants, vocabularies)
        self._source = RequestSource(Plan(RequestColumns(store), selection), {}, False, False)
        self._source.fill_with(description["imputed"])
        self.parts = self._source.parts

    def source_for(self, requests: Sequence[Any], notices: dict[str, str]) -> RequestSource:
        return self.source_of_rows(requests, names_of(requests), notices)

    def source_of_rows(
        self, requests: Sequence[Any], names: Sequence[str], notices: dict[str, str]
    ) -> RequestSource:
        """`names` are what messages call the rows."""
        rows = []
        for request, name in zip(requests, names, strict=True):
            with naming(name):
                row = as_row(request, self._keys)
                if self._has_members:
                    row = with_decoded_members(row, self._keys, self._texts)
                rows.append(values_in(row, self._keys, self._known))
        values = dict(zip(self._keys, zip(*rows, strict=True), strict=True))
        cells: dict[Name, Any] = {}
        for alike in self._alike.values():
            cells |= read_alike(alike, values, names, notices)
        return self._source.filled(cells, len(rows))


def _selection(
    description: Description, wants: dict[Name, ColumnRequest], vocabularies: Any
) -> Selection:
    columns = description["columns"]
    images = {column["name"]: column["image"] for column in columns if "image" in column}
    casts = {name: image["cast"] for name, image in images.items() if image["cast"]}
    selection = Selection(
        columns_in(description["x"]),
        cast=dict(description["row_dtypes"]) | casts,
        lengths=description["lengths"],
        categorical=vocabularies,
        pad_value=description["pad_value"],
    )
    tokens: dict[Any, Any] = {}
    for entry in description["tokenizers"]:
        first, *second = entry["columns"]
        tokens[(first, *second) if second else first] = tokens_of(entry["tokens"])
    decoders = {column["name"]: own for column in columns if (own := _reader(column)) is not None}
    selection.settled = Settled((description["x"], None, None), wants, tokens, {}, set(), decoders)
    return selection
