"""Shows a sequence without starting its workers or moving its position."""

import contextlib
import html
import weakref
from typing import Any

import numpy as np

from keras_stream._util.checks import counted, printable, some_of
from keras_stream._util.trees import leaves_with_paths, spell_path, spread
from keras_stream.loader.parent.fetcher import Fetcher
from keras_stream.loader.parent.loader import Loader, loader_of
from keras_stream.loader.parent.options import count_and_output
from keras_stream.loader.worker.collate import as_leaf, finish_one, finished_axes
from keras_stream.order.samples import as_array, take

_SAMPLES_TRIED = 4
_MOST_PARTS = 12
# Debuggers and loggers ask for `repr` often; a sample is read only the first time.
_known_parts: weakref.WeakKeyDictionary[Fetcher, dict[bool, dict[str, str]]] = (
    weakref.WeakKeyDictionary()
)


def _read_parts(loader: Loader) -> dict[str, str]:
    """The dtype and shape of each part of a batch, judged from one sample."""
    source, samples, size = loader.source, loader.batches.share.samples, loader.options.batch_size
    known = {} if loader.pipeline.changes_samples(loader.random) else source.parts
    varying = finished_axes(source, {path: part.varying for path, part in known.items()})
    for index in take(samples, spread(len(samples), _SAMPLES_TRIED)):
        with contextlib.suppress(Exception):
            outcome, *_ = loader.read_here(np.array([index]))
            assert outcome.sample is not None
            parts = {}
            for path, value in leaves_with_paths(finish_one(source, outcome.sample)):
                leaf = as_leaf(path, value)
                axes = varying.get(path, ())
                shape = tuple(None if axis in axes else n for axis, n in enumerate(leaf.shape))
                dtype = "string" if leaf.dtype.hasobject else leaf.dtype.name
                parts[spell_path(path)] = f"{dtype} {(size, *shape) if size else shape}"
            return parts
    return {}


def _parts(loader: Loader) -> dict[str, str]:
    if loader.options.timeout is not None:
        return {"shapes": "not read, since only workers can honour `timeout`"}
    known, random = _known_parts.setdefault(loader.fetcher, {}), loader.random
    if not known.get(random):
        known[random] = _read_parts(loader)
    parts = dict(list(known[random].items())[:_MOST_PARTS])
    if more := len(known[random]) - len(parts):
        parts["more"] = counted(more, "other part")
    return parts or {"shapes": "unknown, since the samples tried cannot be read"}


def _classes(loader: Loader, limit: int, with_counts: bool) -> str:
    names, source = loader.class_names or [], loader.source
    if isinstance(names, dict):
        return ", ".join(f"{len(own):,} for {output!r}" for output, own in names.items())
    classes = source.classes() if with_counts else None
    if classes is None:
        return f"{len(names):,} ({some_of(names, limit=limit)})"
    own = classes[as_array(loader.batches.share.samples)]
    shown = [f"{name!r}: {np.sum(own == at):,}" for at, name in enumerate(names[:limit])]
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return f"{len(names):,} ({', '.join(shown)}{more})"


def _order(loader: Loader) -> str:
    options = loader.options
    if loader.active_mixing:
        order = "mixed"
    elif options.per_class:
        count, _ = count_and_output(options)
        order = f"{(options.batch_size or 1) // count} classes with {counted(count, 'sample')} each"
    elif options.balance:
        order = "balanced"
    else:
        order = "shuffled" if options.shuffle else "fixed"
    augments = options.augment is not None or options.batch_augment is not None
    return f"{order}, augmented" if loader.random and augments else order


def _facts(sequence: Any, in_full: bool) -> dict[str, str]:
    facts: dict[str, str] = {}
    # Whatever was found before a fault is shown, as for an object whose constructor failed.
    with contextlib.suppress(Exception):
        loader = loader_of(sequence)
        share, workers = loader.batches.share, loader.fetcher.workers
        facts["samples"] = f"{share.size:,} in {counted(share.steps, 'batch', 'batches')}"
        if loader.class_names:
            facts["classes"] = _classes(loader, 20 if in_full else 5, in_full)
        facts.update(_parts(loader))
        facts["order"] = _order(loader)
        kind = ("process", "processes") if workers.uses_processes else ("thread", "threads")
        facts["workers"] = counted(workers.size, *kind) if workers.size else "none"
        caches = [pipeline.cache for pipeline in loader.pipeline.all() if pipeline.cache]
        folders = dict.fromkeys(repr(str(cache.folder.parent)) for cache in caches)
        facts["cache"] = ", ".join(folders) or "off"
    return {printable(name): printable(value) for name, value in facts.items()}


def as_text(sequence: Any) -> str:
    facts = "".join(f" {name}: {value};" for name, value in _facts(sequence, False).items())
    return f"<{type(sequence).__name__}{facts.removesuffix(';')}>"


def as_html(sequence: Any) -> str:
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
