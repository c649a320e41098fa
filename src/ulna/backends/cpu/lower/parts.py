"""The one way to run some steps for part of a tensor at a time.

Large batches, bands of rows, blocks of attention's scores and the items of a scan all use it. The steps are lowered
once, for one part. They reach the whole tensors through *cursors*, which are bases that move on after each part, so
nothing is copied in or out:

    set cursors 0 and 1 to x and y
    start:  conv cursor 0 -> t;  conv t -> cursor 1
    next part: move both cursors on, and jump to start
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from ulna.backends.cpu.kernels.parts import NextPart, SetCursor
from ulna.backends.cpu.lower.lowering import Arguments, Label, Lowering, table_for
from ulna.backends.cpu.lower.movement import copied
from ulna.backends.cpu.views import Buffer, Cursor, View
from ulna.errors import UnsupportedError
from ulna.extents import minimum, surely_at_least
from ulna.ir import INT32
from ulna.native.kernel import Jump
from ulna.native.steps import CURSORS
from ulna.ops import constant

_BOOKKEEPING_CYCLES = 15


class Moving(NamedTuple):
    """A tensor that the loop goes through."""

    first: View
    """Its first part."""
    stride: int
    """The elements from one part to the next."""


class Parts(NamedTuple):
    """What the steps inside the loop work with."""

    views: list[View]
    """The present part of each moving tensor."""
    number: View
    """An int32 that counts the parts from 0."""
    end: Label
    """A jump to it leaves the loop."""


def has_cursors(lowering: Lowering, count: int) -> bool:
    return lowering.cursors + count <= CURSORS


def _through_cursor(lowering: Lowering, first: View) -> View:
    cursor = Cursor(lowering.cursors, first.buffer)
    lowering.cursors += 1
    lowering.add(SetCursor(), 1, {"cursor": cursor.number, "start": first.address}, _BOOKKEEPING_CYCLES)
    return replace(first, buffer=Buffer(first.buffer.size, cursor=cursor), offset=0, halo=None)


@contextmanager
def each_part(lowering: Lowering, count: int, tensors: Sequence[Moving]) -> Iterator[Parts]:
    """The steps that are added inside run `count` times."""
    if not has_cursors(lowering, len(tensors)):
        raise UnsupportedError(f"a loop and those around it go through more than {CURSORS} tensors")
    first_cursor, end = lowering.cursors, Label()
    if not surely_at_least(count, 1):  # a step with no items is skipped
        lowering.add(Jump(), 1 - minimum(count, 1), {}, _BOOKKEEPING_CYCLES, jumps_to=end)
    number = copied(lowering, constant(0, INT32))
    views = [_through_cursor(lowering, tensor.first) for tensor in tensors]
    start = lowering.bind(Label())
    with lowering.repeated(count):
        yield Parts(views, number, end)
        arguments: Arguments = {
            "part": number.address,
            "parts": count,
            "first_cursor": first_cursor,
            "cursors": len(tensors),
            "strides": table_for(tuple, [stride * first.dtype.itemsize for first, stride in tensors]),
        }
        last_step = lowering.add(NextPart(), 1, arguments, _BOOKKEEPING_CYCLES, jumps_to=start)
    last_step.reserves = [first.buffer for first, _ in tensors]
    lowering.bind(end)
    lowering.program.loops.append(range(start.position, end.position))
    lowering.cursors = first_cursor
    for tensor, view in zip(tensors, views, strict=True):
        tensor.first.buffer.slack = max(tensor.first.buffer.slack, view.buffer.slack)
