"""The step that fills a tensor's halo."""

import math

import numpy as np

from ulna.backends.cpu.kernels.halo import Halo
from ulna.backends.cpu.lower.loop_nests import power_of_two_within
from ulna.backends.cpu.lower.lowering import Arguments, Lowering
from ulna.backends.cpu.views import Address, Buffer, View, grid, merge_axes
from ulna.extents import deferred, deferred_int
from ulna.ir import Array, Shape


def _gaps(shape: Shape, strides: Shape, offset: int, size: int, itemsize: int) -> Array:
    """The first byte and the bytes of each gap that a view leaves in its buffer of `size` elements."""
    outer = merge_axes(shape, [strides])
    run = outer.pop()[0] if outer and outer[-1][1] == (1,) else 1
    rows = offset + grid([n for n, _ in outer], [stride for _, (stride,) in outer])
    gaps = np.empty((len(rows) + 1, 2), np.int32)
    starts, lengths = gaps.T
    starts[0], starts[1:] = 0, rows + run
    lengths[:-1], lengths[-1] = rows - starts[:-1], size - starts[-1]
    return gaps[lengths > 0] * itemsize


def _narrowest(gaps: Array, itemsize: int, limit: int) -> int:
    """In elements. Pads that follow free extents may leave no gap at all."""
    return power_of_two_within(int(gaps[:, 1].min(initial=limit * itemsize)) // itemsize)


def fill_halo(lowering: Lowering, view: View, fill: Array) -> None:
    """Write the scalar `fill` to all of the buffer but `view`."""
    itemsize, wide = view.dtype.itemsize, 2 * lowering.target.lanes(view.dtype)
    size = view.buffer.size // itemsize
    gaps = deferred(_gaps, view.shape, view.strides, view.offset, size, itemsize)
    count, narrow = deferred_int(len, gaps), deferred_int(_narrowest, gaps, itemsize, wide, within=(1, wide))
    arguments: Arguments = {
        "buffer": view.address._replace(offset=0),
        "gaps": Address(Buffer(0, constant=gaps)),
        "fill": fill.astype(view.dtype),
    }
    is_first_fill = view.buffer not in lowering.filled  # or the step before may be reading another fill
    cycles = 4 * count + (size - math.prod(view.shape)) // wide
    lowering.add(Halo(view.dtype, narrow, wide), count, arguments, cycles, no_barrier=is_first_fill)
    lowering.filled.add(view.buffer)
