"""The step table: a compiled graph as data, for the executor to run.

A table is an array of 8-byte words. It holds no address and no thread count, so the same bytes serve in this process
and in an object file:

    the number of steps | min_parallel_cost | a Row for each step | each step's arguments

A kernel is `int kernel(arguments, bases, begin, end)`: it does the items from `begin` up to `end`, and returns 0,
`JUMP` or a fault. An address among its arguments is an index into `bases` and an offset.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Generic, NamedTuple, TypeVar

from ulna.jit.language import Function
from ulna.jit.values import Pointer, Vec

WORD = 8
JUMP = -1
"""What a kernel returns to continue at its step's `target`."""
MAX_COST = 2**30
"""A row's words must fit the integers of a 32-bit target."""
CURSORS = 62
"""How many bases are set aside for steps to point wherever they like."""

Word = TypeVar("Word", int, Vec)


class Base(IntEnum):
    CONSTANTS = 0
    ARENA = 1
    FIRST_CURSOR = 2
    FIRST_TENSOR = FIRST_CURSOR + CURSORS
    """The inputs follow, and then the outputs."""


class Row(NamedTuple, Generic[Word]):
    """One step: integers when it is written, and values of the kernel language when emitted code reads it."""

    kernel: Word
    """An index into the array of kernels."""
    arguments: Word
    """The offset in bytes of the step's arguments from the start of the table."""
    items: Word
    """A step with none is skipped."""
    cost: Word
    """A guess at the step's time on one thread, in nanoseconds, up to `MAX_COST`."""
    ordered: Word
    """1 if the items must run one after another."""
    no_barrier: Word
    """1 if each fraction of the items needs only the same fraction of the step before."""
    target: Word
    """The step at which to go on if the kernel jumps, or 0 if it never does."""
    grain: Word
    """How many of the kernel's own items each of `items` stands for. Threads never divide those."""


_HEADER_BYTES, _ROW_BYTES = 2 * WORD, len(Row._fields) * WORD


def first_argument_word(steps: int) -> int:
    return (_HEADER_BYTES + steps * _ROW_BYTES) // WORD


def table_words(rows: Sequence[Row[int]], arguments: Sequence[Sequence[int]], min_parallel_cost: int) -> list[int]:
    """A step that costs less than `min_parallel_cost` runs on one thread."""
    words, offset = [len(rows), min_parallel_cost], WORD * first_argument_word(len(rows))
    for row, own in zip(rows, arguments, strict=True):
        words += row._replace(arguments=offset)
        offset += WORD * len(own)
    return words + [word for own in arguments for word in own]


class Table(NamedTuple):
    """A table as emitted code reads it."""

    function: Function
    start: Pointer

    def _word(self, offset: Vec | int) -> Vec:
        return (self.start + offset).load(self.function.target.index)

    def length(self) -> Vec:
        return self._word(0)

    def min_parallel_cost(self) -> Vec:
        return self._word(WORD)

    def row(self, step: Vec) -> Row[Vec]:
        start = step * _ROW_BYTES + _HEADER_BYTES
        return Row(*(self._word(start + offset) for offset in range(0, _ROW_BYTES, WORD)))
