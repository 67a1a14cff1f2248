"""Loads several samples at once, for a source that decodes them faster that way."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from keras_stream._util.trees import leaves
from keras_stream.errors import blames_sample
from keras_stream.source import Begun, LoadsTogether
from keras_stream.workers.memory import WHOLE_TASK, Workspace

_MOST_HELD_BYTES = 64 << 20


class Maker(Protocol):
    """Makes the sample at a position of its batch, in two steps."""

    def begin(self, position: int) -> Begun | None: ...

    def finish(self, position: int, begun: Begun | None) -> Any: ...


class Together:
    """Holds the samples of a batch that were made in groups, or their errors, until their turn."""

    def __init__(self, source: LoadsTogether, count: int, workspace: Workspace) -> None:
        self._workspace = workspace
        self.source, self._count, self._next = source, count, 0
        self.made: dict[int, Any] = {}
        self.errors: dict[int, BaseException] = {}

    def covers(self, position: int) -> bool:
        return self._next <= position < self._count or position in self.made

    def take(self, position: int) -> Any:
        made = self.made.pop(position)
        if position in self.errors:
            raise self.errors.pop(position)
        return made

    def all_made(self) -> list[Any] | None:
        is_whole = not self.errors and len(self.made) == self._count
        return [self.made[position] for position in range(self._count)] if is_whole else None

    def begin_group(self, maker: Maker, first: int, room: int) -> list[tuple[int, Begun]]:
        """Read the samples from `first` on, as many as fit, and list those still to be decoded."""
        waiting = []
        held, self._next = 0, first
        while self._next < self._count and held < room:
            position, self._next = self._next, self._next + 1
            if position in self.made:
                continue
            self.made[position] = None
            begun = self._attempt(maker.begin, position)
            if begun is not None and begun.work:
                waiting.append((position, begun))
                held += begun.work + begun.result_bytes
            elif position not in self.errors:
                self.finish(maker, position, begun)
                held += sum([getattr(leaf, "nbytes", 0) for leaf in leaves(self.made[position])])
        return waiting

    def finish(self, maker: Maker, position: int, begun: Begun | None) -> None:
        self.made[position] = self._attempt(maker.finish, position, begun)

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


def make_group(members: Sequence[tuple[Together, Maker]], first: int = 0) -> None:
    """The samples of several sources share one group if the same code decodes them."""
    groups: dict[object, list[tuple[Begun, Together, Maker, int]]] = {}
    for together, maker in members:
        for position, begun in together.begin_group(maker, first, _MOST_HELD_BYTES // len(members)):
            decoder = type(together.source).decode_together
            groups.setdefault(decoder, []).append((begun, together, maker, position))
    for waiting in groups.values():
        # The largest start first, so that none is left to run alone at the end.
        waiting.sort(key=lambda it: -it[0].work)
        for number in waiting[0][1].source.decode_together([it[0] for it in waiting]):
            begun, together, maker, position = waiting[number]
            together.finish(maker, position, begun)
