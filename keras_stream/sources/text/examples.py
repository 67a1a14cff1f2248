"""Packs whole examples of a prompt and an answer into windows.

A stored window has `length + 1` ids. Those that are not to be predicted are stored as `~id`, which
is negative. After the last window comes the number of examples that were left out.
"""

import functools
from collections.abc import Iterable, Iterator

import numpy as np

from keras_stream._util.checks import counted
from keras_stream._util.trees import Array, Tree
from keras_stream.errors import ArgumentError, DataError, Fix, warn
from keras_stream.loader.parent.options import Options
from keras_stream.media.tokens.bare import BareTokenizer
from keras_stream.parts import WEIGHTS, Part, Role, X
from keras_stream.source import Allocate, ReadContext, Sample
from keras_stream.sources.text.corpus import TASK_CHARACTERS, Corpus, Prepared, StreamMap
from keras_stream.sources.text.token_files import TokenFile, TokenSource

_INT32, _FLOAT32 = np.dtype(np.int32), np.dtype(np.float32)
_OPEN_WINDOWS = 64
_LAYOUT = "examples, version 1"
_SKIP = Fix("on_error", '"skip"', "to leave such examples out")


class Packer:
    """Tokenises the rows of a corpus with two columns, and stores them as windows."""

    def __init__(self, corpus: Corpus, prepared: Prepared, length: int, options: Options) -> None:
        self._corpus, self._length, self._skips = corpus, length, options.on_error == "skip"
        self._tokenizer, end, self._digest = prepared
        self._ending = self._tokenizer.closing
        if end is None and not self._ending:
            raise ArgumentError(
                "The tokenizer has no token to end an answer with.",
                Fix("end_token", purpose="with its id"),
                Fix("end_token", "False", "for none"),
            )
        if end is not None and end is not False and self._ending[-1:] != [end]:
            self._ending = [*self._ending, end]
        ids = Part(usual_pad_value=self._tokenizer.pad_id)
        self._fill = int(ids.fill([options.pad_value], X, _INT32))
        if self._fill < 0:
            raise ArgumentError(f"`pad_value` must be the id of a token. Found {self._fill}.")
        self._left_out = 0

    def packed(self, run: StreamMap, verbose: bool) -> TokenFile:
        """The file of all windows."""

        def runs() -> Iterator[Array]:
            encode = functools.partial(_encoded, self._tokenizer, self._ending)
            examples = (ids for task in run(encode, _tasks(self._corpus.rows())) for ids in task)
            yield from _windows(self._usable(examples), self._length + 1, ~self._fill)
            yield np.array([self._left_out], _INT32)

        what = (_LAYOUT, self._digest, self._length, self._fill, self._skips)
        file = self._corpus.stored(what, runs, verbose)
        why = f"no answer, or more tokens than `sequence_length={self._length}` has room for"
        if len(file) == 1:
            raise DataError(f"{file.name} has no examples, or each has {why}.")
        if left_out := int(file.read([len(file) - 1], 1)[0, 0]):
            warn(f"Left out {counted(left_out, 'example')} of {file.name} with {why}.")
        return file

    def _usable(self, examples: Iterable[Array]) -> Iterator[Array]:
        """Those that have an answer and fit a window. A cut answer would teach stopping short."""
        self._left_out = longest = longest_row = 0
        for row, ids in enumerate(examples):
            if 0 < len(ids) <= self._length + 1:
                yield ids
                continue
            if not (len(ids) or self._skips):
                raise DataError(f"Row {row:,} of {self._corpus.name} has no answer.", _SKIP)
            self._left_out += 1
            if len(ids) > longest:
                longest, longest_row = len(ids), row
        if self._left_out and not self._skips:
            raise ArgumentError(
                f"`sequence_length={self._length}` is too short for "
                f"{counted(self._left_out, 'example')} of {self._corpus.name}. The longest, in row "
                f"{longest_row:,}, has {longest:,} tokens.",
                Fix("sequence_length", str(longest - 1), "to fit all"),
                _SKIP,
            )


def _tasks(rows: Iterable[tuple[str, ...]]) -> Iterator[list[tuple[str, ...]]]:
    """Work for one worker at a time."""
    task, size = [], 0
    for row in rows:
        task.append(row)
        if (size := size + 1 + sum(map(len, row))) >= TASK_CHARACTERS:
            yield task
            task, size = [], 0
    if task:
        yield task


def _encoded(
    tokenizer: BareTokenizer, ending: list[int], rows: list[tuple[str, ...]]
) -> list[Array]:
    """Each example as it is stored. One with nothing to predict is empty.

    The prompt is tokenised by itself, as it will be when the model is asked, so no token is partly
    prompt and partly answer.
    """
    examples, opening = [], tokenizer.opening
    for row in rows:
        texts: list[list[int]] = [tokenizer(text).tolist() if text else [] for text in row]
        prompt, answer = texts
        # A chat template may have spelt out the opening and closing tokens.
        if prompt[: len(opening)] != opening:
            prompt = opening + prompt
        if answer and answer[-len(ending) :] != ending:
            answer += ending
        ids = np.array(prompt + answer, _INT32)
        if ids.min(initial=0) < 0:
            raise ArgumentError(f"`tokenizer` gave the id {ids.min()}, but no id is negative.")
        given = max(1, len(prompt))  # Nothing of an example comes before its first token.
        ids[:given] = ~ids[:given]
        examples.append(ids if len(ids) > given else ids[:0])
    return examples


def _windows(examples: Iterable[Array], size: int, fill: int) -> Iterator[Array]:
    """Put each example into the open window that it fits best, or else in place of the fullest."""
    windows = np.full((_OPEN_WINDOWS, size), fill, _INT32)
    used = np.zeros(_OPEN_WINDOWS, np.int64)
    for ids in examples:
        best = np.where(used + len(ids) <= size, used, -1).argmax()
        if used[best] + len(ids) > size:
            best = used.argmax()
            yield windows[best].copy()
            windows[best], used[best] = fill, 0
        windows[best, used[best] : used[best] + len(ids)] = ids
        used[best] += len(ids)
    yield from windows[used > 0]


class ExampleSource(TokenSource):
    """The windows of a `Packer`. They share no example, so neither do the sides of a split."""

    parts = {**TokenSource.parts, WEIGHTS: Part(Role.PRESENCE, pads=True)}  # noqa: RUF012

    @property
    def _stride(self) -> int:
        return self._length + 1

    def load_batch(self, indices: Array, allocate: Allocate, reading: ReadContext) -> Tree:
        x, y = super().load_batch(indices, allocate, reading)
        weights = allocate(y.shape, _FLOAT32)
        np.greater_equal(y, 0, out=weights)
        for ids in (x, y):
            np.maximum(ids, ~ids, out=ids)
        return x, y, weights

    def assemble(self, index: int | Array, loaded: Tree) -> Sample:
        x, y, weights = loaded
        return x, y, weights
