"""What the options that several sequences share mean. Each class's docstring gets its own."""

import dataclasses
from collections.abc import Mapping

from keras_stream.columns.selection import Selection
from keras_stream.loader.parent.options import Options
from keras_stream.media.audio.clips import AudioOptions
from keras_stream.media.image.options import ImageOptions
from keras_stream.media.tokens.tokens import TextOptions
from keras_stream.media.video.options import VideoOptions
from keras_stream.sources.arguments import FileOptions
from keras_stream.sources.files.listed import ListOptions
from keras_stream.sources.files.opener import FolderOptions


@dataclasses.dataclass(frozen=True)
class OptionGroup:
    """One section of a docstring, and of the API reference."""

    title: str
    defaults: type
    """The dataclass that checks these options."""
    meanings: Mapping[str, str]

    def default_of(self, name: str) -> object:
        if name == "data_format":  # It follows Keras's setting, which `ImageOptions` cannot know.
            return None
        return getattr(self.defaults, name)


EVERY = OptionGroup(
    "Options of every sequence",
    Options,
    {
        "batch_size": "The number of samples in a batch. `None` gives single samples.",
        "drop_remainder": "Leave out the last batch if it is short.",
        "shuffle": "Shuffle all samples anew for each pass.",
        "seed": "Fixes the order and `augment`. `None` follows `keras.utils.set_random_seed`.",
        "workers": (
            'The number of workers; 0 reads in the calling process. `"auto"` starts one for each '
            "core that the process may use, leaves one core in eight to training, and stops at "
            "32."
        ),
        "use_multiprocessing": "False makes the workers threads.",
        "max_queue_size": (
            "The most batches to read ahead. By default it is 4 for each worker, where batches "
            "that are read quickly count in groups of up to 20 MB. Fewer are read ahead if they "
            "would take more than 96 MB for each worker."
        ),
        "transform": (
            "`fn(x, y) -> (x, y)` for each sample, on the workers. `y` is `None` without labels. "
            "It may also be a step of `ks.augment`, an albumentations `Compose`, or a list."
        ),
        "augment": (
            "`fn(x, y, rng) -> (x, y)` after `transform`, in training only. `rng` is a "
            "`numpy.random.Generator` that depends only on the seed, pass and sample. It takes "
            "steps, a `Compose` or a list too."
        ),
        "batch_transform": (
            "`fn(x, y) -> (x, y)` for each batch, a Keras layer, or a list of those."
        ),
        "batch_augment": (
            "Likewise, but `fn(x, y, rng)`, after `batch_transform` and in training only. It "
            "also takes `ks.augment.MixUp` and `CutMix`. Labels, masks and boxes follow a layer."
        ),
        "roles": (
            'What the parts are, such as `{"y": "keypoints"}`, so that they move with the image: '
            '`"image"`, `"mask"`, `"volume"`, `"volume_mask"`, '
            '`"boxes"` (left, top, right and bottom in pixels) or a box '
            'format such as `"rel_xywh"`, `"keypoints"` (x and y in pixels), or `"numbers"` for '
            "what stays as it is. The keys are those of `pad_value`."
        ),
        "on_error": '`"skip"` leaves bad samples out, and lists them in `seq.skipped`.',
        "timeout": "The seconds after which a read counts as a bad sample.",
        "pad_to_largest": (
            "Pad samples of different shapes to the largest in their batch; otherwise they are an "
            "error. Audio, tokens, array files and lists in records are always padded."
        ),
        "pad_value": (
            'What fills padding: a number for all parts, or a dict such as `{"y": 0}`, with "x", '
            '"y" or names of parts. By default it is 0, but -1 for signed integer labels. The '
            "padding of labels counts in no loss or metric."
        ),
        "buckets": (
            "Batch samples of similar length together and pad them to their bucket's bound: a "
            "number of equally full buckets, or a list of bounds."
        ),
        "balance": (
            "Draw each class equally often. A pass keeps its length. Of several outputs, name one."
        ),
        "per_class": (
            "Make each batch of `batch_size / per_class` classes with this many samples each, as "
            'triplet and contrastive losses need. Of several outputs, name one: `{"person": 4}`.'
        ),
        "cache": (
            "A folder, or True for the user's cache folder. The first pass stores each decoded "
            "and resized sample there; later passes and runs read it. `transform` and `augment` "
            "run anew."
        ),
        "cache_limit": "The most bytes that the cache may take; by default half of the free disk.",
        "num_shards": (
            "The number of hosts, of which each reads its own share. It is found under "
            "`keras.distribution` and `torch.distributed`; pass 1 to read everything there."
        ),
        "shard_index": "This host's number, from 0. It goes with `num_shards`.",
    },
)

FILE = OptionGroup(
    "File options",
    FileOptions,
    {
        "storage_options": "Settings for URLs, such as credentials, in the form that fsspec takes.",
        "verbose": "Print what was found, and show progress for long work.",
    },
)

FOLDER = OptionGroup(
    "Folder options",
    FolderOptions,
    {
        "labels": (
            '`"inferred"` from the subfolders, `None`, or one integer per file in sorted order.'
        ),
        "label_mode": '`"int"`, `"categorical"`, `"binary"` or `None`.',
        "class_names": (
            "The classes, in order. Other subfolders are not read, and a class may lack one."
        ),
        "validation_split": "With `subset`, keep one half of `split(validation_split)`.",
        "subset": '`"training"` or `"validation"`. For both, call `split`.',
        "follow_links": "Read linked folders inside the class folders. `False` leaves them out.",
    },
)

LIST = OptionGroup(
    "List options",
    ListOptions,
    {
        "label_mode": (
            '`"auto"` goes by what the labels are: names and integers give class numbers, and '
            'other numbers float32. Or `"int"`, `"categorical"`, `"binary"`, `"float"`, `"tags"` '
            'for multi-hot rows, `"sequence"` for padded tokens, or `"text"` to keep text. '
            '`"image"` reads target images, and `None` no labels.'
        ),
        "class_names": "The classes, in order. By default they are sorted.",
        "label_separator": "Splits each label into tags, which give multi-hot rows.",
        "sample_weight": "One weight per file.",
        "directory": (
            "Where relative paths start. By default it is the current folder, or the table's."
        ),
    },
)

IMAGE = OptionGroup(
    "Image options",
    ImageOptions,
    {
        "image_size": (
            "`(height, width)`, one side for a square, or `None` to keep the stored size, as "
            "records and tables do by default."
        ),
        "shorter_side": (
            "In place of `image_size`: resize so that the shorter side has this length. The "
            "layers do not take it."
        ),
        "color_mode": '`"rgb"`, `"grayscale"`, `"rgba"`, or `None` for the bands as stored.',
        "interpolation": (
            '`"bilinear"`, `"nearest"`, `"bicubic"`, `"area"`, `"lanczos3"`, `"lanczos5"`, '
            '`"gaussian"` or `"mitchellcubic"`.'
        ),
        "antialias": "Filter when shrinking.",
        "crop_to_aspect_ratio": "Cut the edges off rather than stretch.",
        "pad_to_aspect_ratio": "Add black bars rather than stretch.",
        "data_format": (
            "The layout of batches, or `None` for Keras's setting. `transform` and `augment` "
            "always see channels last."
        ),
        "dtype": '`"uint8"`, `"uint16"` or `"float32"`. By default, the commonest among 64 files.',
        "reduced_decode": "Decode large JPEGs at 1/2, 1/4 or 1/8 size, never below `image_size`.",
        "exif_transpose": (
            "Apply the EXIF orientation. With masks or boxes, passing it also says whether they "
            "were drawn on the turned photo."
        ),
        "first_frame": "Read the first frame or page of a file with several, and do not refuse it.",
        "max_pixels": "Refuse larger images from their header.",
    },
)

AUDIO = OptionGroup(
    "Audio options",
    AudioOptions,
    {
        "sampling_rate": "Resample to this rate. Without it, mixed rates are an error.",
        "output_sequence_length": (
            "Pad or crop each clip to this many samples. By default a batch is padded to its "
            "longest clip; `buckets=` cuts that padding."
        ),
        "random_window": (
            "Crop at a new random place in each pass, reading only that part of the file. "
            "`ordered()` views crop at the start."
        ),
        "mono": "Average the channels. Without it, mixed channel counts are an error.",
        "dtype": '`"float32"` or `"int16"`.',
        "channel_axis": (
            "False gives mono clips as (batch, samples), as `MelSpectrogram` needs. Give that "
            "layer `top_db=1000`, or it clips each spectrogram by the loudest of its batch."
        ),
    },
)

VIDEO = OptionGroup(
    "Video options",
    VideoOptions,
    {
        "frames": (
            "The number of frames in a sample. By default they are spread over the whole clip."
        ),
        "fps": "Take this many frames a second, by their time stamps, from the start of the clip.",
        "random_window": (
            "With `fps`, start at a new random frame in each pass. `ordered()` views start at the "
            "first."
        ),
    },
)

TEXT = OptionGroup(
    "Text options",
    TextOptions,
    {
        "tokenizer": (
            "A function from a string to ids, a Hugging Face tokenizer, or an adapted "
            "`TextVectorization` layer. It runs on the workers. Where a sample has several texts, "
            "it is for those in `x`, or else those in `y`; a dict from columns to tokenizers "
            "chooses otherwise. A Hugging Face tokenizer keeps its settings, such as its longest "
            "length and the side that it pads. In tables and records, a tuple of two columns in "
            "that dict encodes them as a pair, with `segment_ids`, and a column of word lists is "
            "tokenised with its labels on the first piece of each word."
        ),
        "sequence_length": (
            "Cut and pad each text to this many ids. By default a batch is padded to its longest. "
            "With `buckets`, this only cuts."
        ),
        "padding_mask": (
            'Give `{"token_ids", "padding_mask"}` in place of the ids, as KerasHub\'s models take '
            "it. The mask comes from the lengths, so 0 may be a real token."
        ),
    },
)

COLUMN = OptionGroup(
    "Column options",
    Selection,
    {
        "stack": (
            "Make `x` one float32 matrix, in the order of `seq.columns`. Numbers are rounded to "
            "float32, and text becomes codes, as with `categorical`."
        ),
        "exclude": "The columns to leave out of `x`, such as an id.",
        "impute": (
            'Fill the nulls of `x` with the `"mean"`, `"median"` or `"most_frequent"` value of the '
            "training rows, or as a dict by column says. Categories get their most frequent "
            "value. `split`, `folds` and `like` pass the values on, and `seq.imputed` has them."
        ),
        "sample_weight": "A column of weights, or for several outputs a dict of such columns.",
        "default": (
            "The value for nulls, and for features that a record lacks: a dict by column, or one "
            "for all columns of `x`. Without it, such a gap is an error."
        ),
        "cast": (
            "A dict from columns, or from the names of stacked rows, to the dtype to convert to. "
            'A value that does not fit is an error. `"string"` reads numbers as text.'
        ),
        "lengths": (
            'Make `x` a dict that also has `"<column>_length"` for each padded column, those of '
            "`y` too, as a CTC loss needs."
        ),
        "masks": "The image columns that hold class numbers, as in `SegmentationSequence`.",
        "categorical": (
            "The columns of `x` that become int32 codes. A test set from `like` gets the same "
            "codes. A value that a vocabulary lacks gets the code after its last, which also "
            "pads lists of categories."
        ),
        "class_names": "The classes of `y`, in order. For several outputs, a dict of such lists.",
        "label_mode": (
            '`"auto"` goes by what the labels are: names and integers give class numbers, and '
            'other numbers float32. Or `"int"`, `"categorical"`, `"binary"`, `"float"`, `"tags"` '
            'for multi-hot rows, `"sequence"` for padded tokens, or `"text"` to keep text. For '
            "several outputs, a dict of those."
        ),
        "label_separator": "Splits each label into tags, which give multi-hot rows.",
        "date_format": (
            'For parts of dates such as `"date.month"`, where the dates read in more than one way: '
            '`"day first"`, `"month first"`, a format such as `"%d/%m/%y"`, or `"unix_s"`, '
            '`"unix_ms"`, `"unix_us"`, `"unix_ns"` or `"excel"`. Or a dict of those by column.'
        ),
        "directory": (
            "Where paths start, for cells that have a path and no bytes. By default, the table's "
            "folder."
        ),
    },
)
