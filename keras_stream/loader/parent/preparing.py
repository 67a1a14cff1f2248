"""Has the workers prepare the scenes of patches side by side, before the first batch."""

import contextlib
from dataclasses import dataclass

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.loader.parent.fitting import samples_by_source
from keras_stream.loader.worker.pipeline import Pipeline, Task
from keras_stream.order.samples import Samples, as_array
from keras_stream.patched import Patched
from keras_stream.workers.memory import Workspace

_MOST_IN_TASK = 32


@dataclass
class PrepareTask(Task):
    """Prepare the scenes of some patches of the pipeline, or side, with this `first_number`."""

    first_number: int
    indices: Array

    def run(self, pipeline: Pipeline, workspace: Workspace) -> int:
        source = pipeline.owner_of(self.first_number).source
        assert isinstance(source, Patched)
        for index in self.indices.tolist():
            with contextlib.suppress(Exception):  # Reading the batches reports whatever is wrong.
                workspace.begin(self.first_number + index)
                source.prepare(index)
        return len(self.indices)


def tasks_to_prepare(pipeline: Pipeline, samples: Samples, done: set[int]) -> list[PrepareTask]:
    """The tasks for the scenes of these samples. `done` gets a patch of each, to know it again."""
    if not any(isinstance(own.source, Patched) for own in pipeline.all()):
        return []
    tasks = []
    for own, patches in samples_by_source(pipeline, samples):
        if not isinstance(own.source, Patched):
            continue
        indices = as_array(patches)
        _, firsts = np.unique(own.source.scenes_of(indices), return_index=True)
        new = set((indices[firsts] + own.first_number).tolist()) - done
        done |= new
        indices = np.array(sorted(new)) - own.first_number
        step = min(_MOST_IN_TASK, 1 + len(new) // 256)
        starts = range(0, len(new), step)
        tasks += [PrepareTask(own.first_number, indices[at : at + step]) for at in starts]
    return tasks
