"""The sequence of scans."""

from collections.abc import Sequence
from typing import Any, Self, Unpack

from keras_stream.bridge.caller import keras_caller
from keras_stream.loader.parent.options import Augment, Cache, OnError, Options, Transform, Workers
from keras_stream.sequences.option_groups import EVERY, FILE, LIST
from keras_stream.sequences.signatures import given_list_options, shows_options
from keras_stream.sequences.stream import StreamSequence
from keras_stream.sources.arguments import argument_types
from keras_stream.sources.files.like import INFERRED
from keras_stream.sources.files.table_columns import ListedColumns
from keras_stream.sources.keywords import Folder, UserRead
from keras_stream.sources.volumes.opener import MoreVolumeKeywords, find_volume_splits, open_volumes
from keras_stream.sources.volumes.tables import TableOfScans, TableReading


@shows_options(LIST, FILE, EVERY)
class VolumeSequence(StreamSequence):
    """Reads NIfTI files and DICOM series, with masks or labels. It needs the `medical` extra.

    Scans come as float32 (x, y, z, channels), in the closest RAS orientation and with the stored
    scaling applied. Masks come as (x, y, z, 1) class numbers, and must lie on their image's grid.

    Args:
        images: A folder, a pattern, or a list of files or of the folders of series. An entry that
            is a list itself has the channels of one sample.
        masks: A folder, a pattern or a list. They are paired with the images by stem; a list
            follows lists of channels by position. A `dataset.json` beside `labelsTr` names the
            classes.
        labels: In place of masks, one label for each sample, or `"inferred"` for class folders.
        spacing: The millimetres between voxels to resample to: one number, or three for x, y and
            z, of which `None` keeps an axis as it is. Masks take the nearest voxel.
        channel_suffixes: How the stems of one sample's channels end, such as `["_t1", "_t2"]`.
            Other scans are passed over. nnU-Net's `_0000` and `_0001` are found without it.
        image_suffix: The same for images with one channel.
        mask_suffix: What a mask's stem has after the sample's name, such as `"_seg"`.
        class_weight: A weight per class, as a list or dict. Batches then have weights of shape
            (x, y, z). Classes that are not listed weigh 1.
        ignore_index: Voxels with this number count in no loss or metric, and padding gets it.
        reader: For any other format, a function from a local path to (x, y, z) or (x, y, z,
            channels) voxels, or to a tuple of those and their affine in RAS millimetres. A dict
            from endings to functions chooses the files.
        **options: The list options, file options and options of every sequence.

    Example:

    ```python
    scans = ks.VolumeSequence("task/imagesTr", "task/labelsTr", spacing=2, batch_size=1)
    voxels, masks = scans[0]
    ```
    """

    _find_splits = staticmethod(find_volume_splits)

    def __init__(
        self,
        images: Any,
        masks: Any = None,
        labels: Any = None,
        spacing: float | Sequence[float | None] | None = None,
        *,
        channel_suffixes: Sequence[str] | None = None,
        image_suffix: str = "",
        mask_suffix: str = "",
        class_weight: Any = None,
        ignore_index: int | None = None,
        reader: UserRead | None = None,
        batch_size: int | None = Options.batch_size,
        shuffle: bool = Options.shuffle,
        seed: int | None = None,
        workers: Workers = Options.workers,
        cache: Cache = None,
        transform: Transform | None = None,
        augment: Augment | None = None,
        on_error: OnError = Options.on_error,
        **options: Unpack[MoreVolumeKeywords],
    ) -> None:
        opened = open_volumes(
            images,
            masks,
            labels,
            spacing,
            channel_suffixes=channel_suffixes,
            image_suffix=image_suffix,
            mask_suffix=mask_suffix,
            class_weight=class_weight,
            ignore_index=ignore_index,
            reader=reader,
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            workers=workers,
            cache=cache,
            transform=transform,
            augment=augment,
            on_error=on_error,
            caller=keras_caller(self),
            **options,
        )
        self._start(opened)

    @classmethod
    def from_table(
        cls,
        table: Any,
        path_column: str | int,
        label_columns: Any = None,
        directory: Folder | None = None,
        *,
        spacing: float | Sequence[float | None] | None = None,
        weight_column: str | int | None = None,
        decimal: str | None = None,
        delimiter: str | None = None,
        encoding: str | None = None,
        na_values: Sequence[str] | None = None,
        **options: Any,
    ) -> Self:
        """Read the scans and their labels from a table.

        Missing scans and empty labels are reported here, with their lines. `split` and `folds`
        then take the name of a column, such as that of the patients, as `groups`.

        Args:
            table: A CSV file, a DataFrame, or anything else that `TableSequence` reads.
            path_column: The column that names each sample: a file, with or without its ending, or
                a folder that holds one scan. With `channel_suffixes` or `image_suffix`, it is the
                name without the suffix, or a folder that holds the channels.
            label_columns: One column, a list of them, or a dict from the names of outputs to such.
            directory: Where relative paths start. By default the current folder, or the table's.
            spacing: As for the constructor.
            weight_column: A column of sample weights.
            decimal, delimiter, encoding, na_values: As for `ImageListSequence.from_table`.
            **options: The constructor's, such as `channel_suffixes` and `label_mode`.

        Example:

        ```python
        with open("grades.csv", "w") as file:
            file.write("scan,grade\\ncase_0,low\\ncase_1,high\\n")
        scans = ks.VolumeSequence.from_table(
            "grades.csv", "scan", "grade", "task/imagesTr", image_suffix="_0000"
        )
        ```
        """
        cls._check_names("from_table", options, argument_types(cls.from_table))
        columns = ListedColumns(
            path_column=path_column,
            label_columns=label_columns,
            weight_column=weight_column,
            input_columns=None,
            categorical=(),
            decimal=decimal,
            delimiter=delimiter,
            encoding=encoding,
            na_values=na_values,
        )
        columns.keep_text_of_labels(options)
        contents = columns.read(table, options.get("storage_options"))
        if contents.weights is not None:
            options["sample_weight"] = contents.weights
        scans = TableOfScans(contents, TableReading(columns, directory))
        return cls(scans, labels=contents.labels, spacing=spacing, **given_list_options(**options))

    def like(
        self,
        data: Any,
        masks: Any = None,
        labels: Any = INFERRED,
        *,
        sample_weight: Any = None,
        directory: Folder | None = None,
    ) -> Self:
        """Return an ordered view of other scans, with this sequence's options and classes.

        Args:
            data: As `images`, or a folder that holds their masks too. After `from_table`, it may be
                a table with the same columns.
            masks: As for the constructor. Without any, there are no masks.
            labels: One for each sample, or `None` for none. By default they are those that the
                class folders give, if any.
            sample_weight: One weight for each sample.
            directory: Where a table's relative paths start. By default it is the original's, or
                its neighbour that is named as the table's split.
        """
        return self._like(data, masks, labels, sample_weight=sample_weight, directory=directory)
