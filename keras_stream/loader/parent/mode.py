"""The settings of a view that follow from its purpose, and not from its options."""

from dataclasses import dataclass

from keras_stream.loader.worker.recoding import Recoding


@dataclass(frozen=True)
class Mode:
    """How a view is read. The default is that of training."""

    random: bool = True
    """True if `augment` runs, and sources and mixes draw at random."""
    is_fixed: bool = False
    """True if every pass has the order and the draws of the first."""
    centres_crops: bool = False
    """True if random crops become centre crops even where images can be batched without."""
    is_filled: bool = False
    """True if the reader evens the batches out between hosts, so that no sample is dropped."""
    keeps_groups: bool = False
    """True if the groups of `per_class` stay together, for a score that compares samples."""
    recoding: Recoding | None = None


ORDERED = Mode(random=False)
ONE_DRAW = Mode(is_fixed=True)
