"""Turns the options of a view into its order, and finds where a saved run goes on in it."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from keras_stream.errors import ArgumentError
from keras_stream.loader.parent.options import count_and_output
from keras_stream.order import strata
from keras_stream.order.batches import BatchSampler, ZipMap
from keras_stream.order.class_batches import PerClass
from keras_stream.order.legs import Leg, Position
from keras_stream.order.rest import rest_after
from keras_stream.order.rule import OrderRule
from keras_stream.order.samplers import Buckets
from keras_stream.order.samples import as_array
from keras_stream.order.shares import Hosts

if TYPE_CHECKING:
    from keras_stream.loader.parent.loader import Loader


def _buckets(loader: "Loader") -> Buckets | None:
    if loader.options.buckets is None:
        return None
    if (lengths := loader.survey("lengths")) is None:
        raise ArgumentError(
            "`buckets` needs samples of varying length: text with a `tokenizer`, audio without "
            "`output_sequence_length`, array files, or features or columns that are lists."
        )
    return Buckets.choose(lengths, loader.options.buckets)


def _per_class(loader: "Loader") -> PerClass | None:
    if loader.options.per_class is None:
        return None
    count, output = count_and_output(loader.options)
    return PerClass(count, strata.require_classes(loader, "per_class", output))


def _groups_for_scores(loader: "Loader") -> PerClass | None:
    if loader.mode.keeps_groups and loader.training_options.per_class is not None:
        count, output = count_and_output(loader.training_options)
        with contextlib.suppress(ArgumentError):  # Other data need not have those classes.
            return PerClass(count, strata.require_classes(loader, "per_class", output))
    return None


def rule_of(loader: "Loader") -> OrderRule:
    options, mixing = loader.options, loader.active_mixing
    if mixing and options.balance:
        raise ArgumentError("`balance` would undo the quotas of a mix. Balance its sides.")
    if mixing and options.per_class:
        raise ArgumentError(
            "`per_class` would undo the quotas of a mix, or of balanced sides. Join plain "
            "sequences with `concat`, and give that `per_class` and any `balance`."
        )
    per_class, balanced = _per_class(loader), None
    if options.balance and per_class:
        balanced = per_class.classes
    elif options.balance:
        balanced = strata.require_classes(loader, "balance", options.balance)
    return OrderRule(
        loader.source,
        loader.samples,
        shuffle=options.shuffle and not loader.sides,
        drop_remainder=options.drop_remainder,
        is_filled=loader.is_filled,
        balanced_classes=balanced,
        mixing=mixing,
        buckets=_buckets(loader),
        per_class=per_class,
        scored_in_groups=_groups_for_scores(loader),
    )


def _zip_map(loader: "Loader", seed: int) -> ZipMap:
    shuffle = loader.options.shuffle
    sides = [dataclasses.replace(side, shuffle=side.shuffle and shuffle) for side in loader.sides]
    return ZipMap(sides, seed, loader.random, loader.pipeline.skip)


def batches_of(loader: "Loader", hosts: Hosts, seed: int) -> BatchSampler:
    """The batches of each whole pass on this host."""
    if loader.options.buckets is not None and hosts.equal_sizes and hosts.total > 1:
        raise ArgumentError(
            f"`buckets` gives hosts different shapes, which {hosts.engine} cannot take."
        )
    rule, size = rule_of(loader), loader.options.batch_size or 1
    share, sampler = rule.order_of(hosts, size, seed)
    zip_map, is_fixed = _zip_map(loader, seed), loader.mode.is_fixed
    return BatchSampler(
        share, sampler, size, seed, loader.random, rule.buckets, zip_map, hosts, is_fixed
    )


def legs_up_to(batches: BatchSampler, position: Position, seeds: Sequence[int]) -> list[Leg]:
    """What has been read of a pass. The last leg is that of this hardware, with these `seeds`."""
    current = batches.of(position)
    earlier = () if current is batches else position.earlier
    return [*earlier, Leg(batches.hardware, position.step - current.first_step, tuple(seeds))]


def go_on_after(loader: "Loader", pass_number: int, legs: Sequence[Leg]) -> Position:
    """The position that follows these legs of a pass. This plans the rest of it where needed."""
    batches = loader.batches
    hosts, hardware = batches.hosts, batches.hardware
    earlier, steps = [leg for leg in legs if leg.steps], 0
    if earlier and earlier[-1].hardware == hardware:
        steps = earlier.pop().steps
    if not earlier:
        if steps >= batches.share.steps:
            raise _damaged(legs)
        return Position(pass_number, steps)
    rest = rest_after(rule_of(loader), 0 if batches.is_fixed else pass_number, earlier, hardware)
    if rest is None:
        raise _damaged(legs)
    share = rest.share_of(hosts.own)
    if steps and steps >= share.steps:
        raise _damaged(legs)
    if not share.steps:
        report_remainder(loader, share.dropped, is_of_rest=True)
        return Position(pass_number + 1, 0)
    batches.rest = dataclasses.replace(
        batches,
        share=share,
        sampler=rest.sampler_of(hosts.own),
        zip_map=_zip_map(loader, earlier[0].seeds[0]),
        first_step=batches.share.steps - share.steps,
        rest=None,
    )
    return Position(pass_number, batches.rest.first_step + steps, tuple(earlier))


def _damaged(legs: Sequence[Leg]) -> ArgumentError:
    steps = " + ".join(str(leg.steps) for leg in legs)
    return ArgumentError(f"The saved state is damaged: its pass has no step {steps:.200}.")


def report_remainder(loader: "Loader", dropped: int, is_of_rest: bool) -> None:
    if not dropped:
        return
    total = len(loader.samples)
    passes = "the resumed pass" if is_of_rest else "each pass"
    if loader.options.per_class:
        reason = "since `per_class` gives only full batches"
    else:
        reason = "so that all hosts and devices get batches that fit together"
    loader.fetcher.reports.warn_once(
        f"dropped from {total} in {passes}",
        f"{dropped:,} of {total:,} samples are left out of {passes}, {reason}.",
    )


def report_lone_samples(loader: "Loader") -> None:
    """Warn if most samples of a view for scores have no partner, although `per_class` wants one."""
    groups = _groups_for_scores(loader)
    if groups is None or groups.count == 1:
        return
    sizes = np.unique(groups.classes[as_array(loader.samples)], return_counts=True)[1]
    lone, total = int((sizes == 1).sum()), len(loader.samples)
    if 2 * lone > total:
        loader.fetcher.reports.warn_once(
            f"{lone} lone samples",
            f"{lone:,} of the {total:,} scored samples are the only ones of their class there, so "
            "a loss that compares samples finds no partner for them, and says little. Hold out "
            "whole classes, as `seq.split(0.2, groups=seq.labels)` does.",
        )
