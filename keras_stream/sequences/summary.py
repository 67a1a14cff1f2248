"""Shows a sequence without starting its workers or moving its position."""

import contextlib
import dataclasses
import html
import os
import pickle
import weakref
from collections.abc import Iterator

import cloudpickle
import numpy as np

from keras_stream._util.checks import counted, printable, some_of
from keras_stream._util.trees import leaves_with_paths, map_with_paths, spell_path
from keras_stream.data.user import UserSource
from keras_stream.loader.collate import as_leaf
from keras_stream.loader.fetcher import Crew
from keras_stream.loader.pipeline import Pipeline
from keras_stream.loader.zipped import ZipSource
from keras_stream.order.samplers import as_array, take
from keras_stream.preview import draw_samples
from keras_stream.preview.sheet import Preview
from keras_stream.sequences.bridge import Bridge
from keras_stream.source import Reading, Source

_SAMPLES_TRIED = 4
_MOST_PARTS = 12
# Debuggers and loggers ask for `repr` often; a sample is read only the first time.
_known_parts: weakref.WeakKeyDictionary[Crew, dict[bool, dict[str, str]]] = (
    weakref.WeakKeyDictionary()
)


def _runs_user_source(source: Source) -> bool:
    if isinstance(source, ZipSource):
        return any(_runs_user_source(side.pipeline.source) for side in source.sides)
    return isinstance(source, UserSource)


@contextlib.contextmanager
def _local_pipeline(crew: Crew) -> Iterator[Pipeline]:
    pipeline = dataclasses.replace(crew.pipeline, cache=None)
    if not (crew.uses_processes and _runs_user_source(pipeline.source)):
        yield pipeline
        return
    # A source that opens a file on first use could no longer be sent to the workers.
    with contextlib.closing(pickle.loads(cloudpickle.dumps(pipeline))) as copy:
        yield copy


def preview(
    sequence: Bridge,
    path: str | os.PathLike[str] | None,
    count: int,
    columns: int | None,
    size: int,
) -> Preview:
    plan, (number, first) = sequence._plan, sequence._passes.upcoming
    reader = sequence._passes.latest  # Plain indexing has none, and uses nothing up.
    # Once a loop has been left, the next read starts a new pass.
    if reader is not None and reader.loop() is not None and not reader.finished:
        number, first = reader.pass_number, reader.served
    tasks = (plan.task(number, step) for step in range(first, plan.steps))
    with _local_pipeline(sequence._crew) as pipeline:
        sheet = draw_samples(pipeline, tasks, count, columns, size)
    if path is not None:
        sheet.save(path)
    return sheet


def _read_parts(sequence: Bridge) -> dict[str, str]:
    """The dtype and shape of each part of a batch, judged from one sample."""
    plan, options = sequence._plan, sequence._options
    tried = np.linspace(0, len(plan.samples) - 1, _SAMPLES_TRIED).astype(np.int64)
    with _local_pipeline(sequence._crew) as pipeline:
        source = pipeline.source
        for index in take(plan.samples, tried).tolist():
            with contextlib.suppress(Exception, SystemExit):
                sample = pipeline.sample(index, Reading(plan.seed, 0, plan.random))
                one = map_with_paths(lambda path, leaf: as_leaf(path, leaf)[None], sample)
                batch = source.finish(one, np.empty)
                break
        else:
            return {}
        changed = pipeline.changes_samples(plan.random)
        varying = {} if changed else source.finished_axes(source.varying_axes)
    rows = () if options.batch_size is None else (options.batch_size,)
    parts = {}
    for path, leaf in leaves_with_paths(batch):
        shape = [None if at in varying.get(path, ()) else n for at, n in enumerate(leaf.shape[1:])]
        dtype = "string" if leaf.dtype.kind in "OSU" else leaf.dtype.name
        parts[spell_path(path)] = f"{dtype} {(*rows, *shape)}"
    return parts


def _parts(sequence: Bridge) -> dict[str, str]:
    if sequence._options.timeout is not None:
        return {"shapes": "not read, since only workers can honour `timeout`"}
    known, random = _known_parts.setdefault(sequence._crew, {}), sequence._plan.random
    if not known.get(random):
        known[random] = _read_parts(sequence)
    parts = dict(list(known[random].items())[:_MOST_PARTS])
    if more := len(known[random]) - len(parts):
        parts["more"] = counted(more, "other part")
    return parts or {"shapes": "unknown, since the samples tried cannot be read"}


def _classes(sequence: Bridge, limit: int, with_counts: bool) -> str:
    names, classes = sequence._source.class_names or [], sequence._source.classes
    if not with_counts or classes is None:
        return f"{len(names):,} ({some_of(names, limit=limit)})"
    own = classes[as_array(sequence._plan.samples)]
    shown = [f"{name!r}: {np.sum(own == at):,}" for at, name in enumerate(names[:limit])]
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return f"{len(names):,} ({', '.join(shown)}{more})"


def _facts(sequence: Bridge, in_full: bool) -> dict[str, str]:
    facts: dict[str, str] = {}
    # Whatever was found before a fault is shown, as for an object whose constructor failed.
    with contextlib.suppress(Exception):
        plan, crew, options = sequence._plan, sequence._crew, sequence._options
        facts["samples"] = f"{len(plan.samples):,} in {counted(plan.steps, 'batch', 'batches')}"
        if sequence._source.class_names:
            facts["classes"] = _classes(sequence, 20 if in_full else 5, in_full)
        with contextlib.suppress(Exception):
            facts.update(_parts(sequence))
        order = "balanced" if options.balance else "shuffled" if options.shuffle else "fixed"
        augmented = plan.random and options.augment is not None
        facts["order"] = order + ", augmented" * augmented
        kind = ("process", "processes") if crew.uses_processes else ("thread", "threads")
        facts["workers"] = counted(crew.size, *kind) if crew.size else "none"
        sides = crew.pipeline.source.sides if isinstance(crew.pipeline.source, ZipSource) else []
        caches = [crew.pipeline.cache, *(side.pipeline.cache for side in sides)]
        folders = dict.fromkeys(repr(str(cache.folder.parent)) for cache in caches if cache)
        facts["cache"] = ", ".join(folders) or "off"
    return {printable(name): printable(value) for name, value in facts.items()}


def as_text(sequence: Bridge) -> str:
    facts = "".join(f" {name}: {value};" for name, value in _facts(sequence, False).items())
    return f"<{type(sequence).__name__}{facts.removesuffix(';')}>"


def as_html(sequence: Bridge) -> str:
    left = 'style="text-align: left"'
    rows = "".join(
        f"<tr><th {left}>{html.escape(name)}</th><td {left}>{html.escape(value)}</td></tr>"
        for name, value in _facts(sequence, True).items()
    )
    title = html.escape(type(sequence).__name__)
    # The classes keep MathJax from reading a name with dollar signs as a formula.
    return (
        '<table class="tex2jax_ignore mathjax_ignore">'
        f"<caption {left}><b>{title}</b></caption>{rows}</table>"
    )
