"""Decides on which rows the sources of a view are fitted."""

from collections.abc import Iterator, Mapping

from keras_stream.fitted import Fitted, Learned
from keras_stream.loader.worker.pipeline import CombinedSource, Pipeline
from keras_stream.order.samples import Samples, as_array
from keras_stream.source import Source

FittedSources = Mapping[int, Fitted]
"""By the place of each source in `Pipeline.all`."""


def fitted_of(pipeline: Pipeline) -> FittedSources:
    sources = enumerate(own.source for own in pipeline.all())
    return {number: source.fitted for number, source in sources if source.fitted}


def settle(pipeline: Pipeline) -> FittedSources:
    """Fit now what is still to be fitted, so that no copy of the pipeline has to."""
    fitted = fitted_of(pipeline)
    for own in fitted.values():
        own.learned.values()
    return fitted


def fitted_on(pipeline: Pipeline, samples: Samples) -> FittedSources:
    """What the sources learn from these samples. Sides that fit the same thing do so together."""
    places = {id(own): at for at, own in enumerate(pipeline.all()) if _fits_itself(own.source)}
    if not places:
        return {}
    rows: dict[str, list[tuple[Source, Samples]]] = {}
    for own, indices in samples_by_source(pipeline, samples):
        if id(own) in places:
            rows.setdefault(own.source.fitting(), []).append((own.source, indices))
    fitted = {what: Fitted(Learned(own)) for what, own in rows.items()}
    return {
        places[id(own)]: fitted[own.source.fitting()]
        for own in pipeline.all()
        if id(own) in places and own.source.fitting() in fitted
    }


def passed_on(fitted: FittedSources) -> FittedSources:
    return {number: own.passed_on() for number, own in fitted.items()}


def _fits_itself(source: Source) -> bool:
    return source.fitted.is_own if source.fitted else bool(source.fitting())


def samples_by_source(pipeline: Pipeline, samples: Samples) -> Iterator[tuple[Pipeline, Samples]]:
    """The pipelines that load these samples, each with its own numbers for them."""
    if not isinstance(pipeline.source, CombinedSource):
        yield pipeline, samples
        return
    for side, indices in pipeline.source.samples_of_sides(as_array(samples)):
        yield from samples_by_source(pipeline.sides[side], indices)
