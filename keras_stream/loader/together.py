"""Loads several samples at once, for a source that decodes them faster that way."""

from collections.abc import Callable
from typing import Any

from keras_stream._util.trees import leaves
from keras_stream.errors import blames_sample
from keras_stream.source import Begun, LoadsTogether
from keras_stream.workers.memory import WHOLE_TASK, Workspace

_MOST_HELD_BYTES = 64 << 20


class Together:
    """Makes the samples of a batch in groups, and hands each out, or raises its error, in turn."""

    def __init__(self, source: LoadsTogether, count: int, workspace: Workspace) -> None:
        self._workspace = workspace
        self._source, self._count, self._next = source, count, 0
        self.made: dict[int, Any] = {}
        self.errors: dict[int, BaseException] = {}

    def covers(self, position: int) -> bool:
        return self._next <= position < self._count or position in self.made

    def take(self, position: int) -> Any:
        made = self.made.pop(position)
        if position in self.errors:
            raise self.errors.pop(position)
        return made

    def make_group(
        self,
        first: int,
        begin: Callable[[int], Begun | None],
        finish: Callable[[int, Begun | None], Any],
    ) -> None:
        """Make the samples from `first` on, as many as may be held."""
        waiting: list[tuple[int, Begun]] = []
        held, self._next = 0, first
        while self._next < self._count and held < _MOST_HELD_BYTES:
            position, self._next = self._next, self._next + 1
            if position in self.made:
                continue
            self.made[position] = None
            begun = self._attempt(begin, position)
            if begun is not None and begun.work:
                waiting.append((position, begun))
                held += begun.work + begun.result_bytes
            elif position not in self.errors:
                made = self.made[position] = self._attempt(finish, position, begun)
                held += sum([getattr(leaf, "nbytes", 0) for leaf in leaves(made)])
        # The largest start first, so that none is left to run alone at the end.
        waiting.sort(key=lambda it: -it[1].work)
        for number in self._source.decode_together([it[1] for it in waiting]) if waiting else ():
            self.made[waiting[number][0]] = self._attempt(finish, *waiting[number])

    def _attempt(self, action: Callable[..., Any], position: int, *others: Any) -> Any:
        try:
            return action(position, *others)
        except (Exception, SystemExit) as error:
            self.errors[position] = error
            if not blames_sample(error):  # The samples after it would only meet the same outage.
                self._count = min(self._count, self._next)
            return None
        finally:
            self._workspace.mark(WHOLE_TASK)  # No one sample answers for the time in between.
