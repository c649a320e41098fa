"""How a sparse product is cut up, and what that costs."""

import math
from itertools import pairwise
from typing import NamedTuple

from ulna.backends.cpu.matmul.microkernel import FMA_LATENCY, Work
from ulna.jit.targets import Target
from ulna.jit.values import F32

BLOCK_WIDTHS = (16, 8, 4)
"""How many channels may be transposed at a time."""

_PANEL_BYTES = 28 * 1024
_BRIEF_SUMS_BYTES = 14 * 1024
"""Sums that are stored at once should stay in the first-level cache."""
_WAITING_SUMS_BYTES = 192 * 1024
"""Those that wait for the next slice should stay in the second."""
_SPARE_REGISTERS = 3

# These are fitted to measurements.
_TRANSPOSE_CYCLES, _TRANSPOSE_CYCLES_PER_LANE = 1.5, 0.15
"""For each vector."""
_LIST_CYCLES = 4
"""To start and end a channel's list."""
_OFFSETS_LOAD = 4
"""The load of a trip's offsets takes the time of so many loads of vectors."""


class PanelShape(NamedTuple):
    vectors: int
    """Of pixels."""
    lists: int
    """How many channels' lists are gone through side by side, as a *bundle*."""
    slice_length: int
    x_block: int
    y_block: int
    """How many channels are transposed at a time, on the way in and on the way out."""
    range_length: int
    """For about how many channels, a *range*, the sums are in memory together."""


def _block(channels: int, lanes: int) -> int:
    """The widest whose last block hardly overlaps the one before."""
    widths = [width for width in BLOCK_WIDTHS if width <= min(channels, lanes)]
    return next((width for width in widths if -channels % width <= channels // 8), widths[-1])


def _even_part(count: int, most: int) -> int:
    """The size of the fewest equal parts that are no larger than `most`."""
    return -(-count // -(-count // most))


def _shape(target: Target, work: Work, vectors: int, lists: int) -> PanelShape:
    run, row_bytes = work.run_length, vectors * target.vector_bytes
    x_block, y_block = (_block(channels, target.lanes(F32)) for channels in (run, work.channels))
    most_rows = _PANEL_BYTES // row_bytes
    if run <= most_rows:
        slice_length = _even_part(work.runs, most_rows // run) * run
    else:
        slice_length = _even_part(-(-run // x_block), most_rows // x_block) * x_block
    sums_bytes = _WAITING_SUMS_BYTES if slice_length < work.runs * run else _BRIEF_SUMS_BYTES
    return PanelShape(vectors, lists, slice_length, x_block, y_block, sums_bytes // row_bytes)


def slices_of(runs: int, run_length: int, slice_length: int) -> list[range]:
    """Along K. A slice is some whole runs, or part of one."""
    depth, period = runs * run_length, max(run_length, slice_length)
    firsts = [k for start in range(0, depth, period) for k in range(start, start + period, slice_length)]
    return [range(first, end) for first, end in pairwise([*firsts, depth])]


def cycles(target: Target, work: Work, density: float, shape: PanelShape) -> float:
    """`density` is the share of the weights that aren't zero."""
    depth, channels, vectors = work.runs * work.run_length, work.channels, -(-work.rows // target.lanes(F32))
    panels, slice_count = -(-vectors // shape.vectors), len(slices_of(work.runs, work.run_length, shape.slice_length))
    # Lengths spread over about four standard deviations, and a range's bundles pad that out once for half their lists.
    padding = 2 * (shape.lists - 1) * math.sqrt(density * shape.slice_length)
    weights = density * depth * channels + padding * slice_count * -(-channels // shape.range_length)
    loads = vectors + panels * (1 + _OFFSETS_LOAD / shape.lists)
    each_weight = max(loads / 2, panels * FMA_LATENCY / shape.lists)
    each_list = panels * _LIST_CYCLES + vectors * 2
    transposing = _TRANSPOSE_CYCLES + target.lanes(F32) * _TRANSPOSE_CYCLES_PER_LANE
    each_vector = (depth + channels) * transposing + channels * work.epilogue_cycles
    return weights * each_weight + channels * slice_count * each_list + vectors * each_vector


def best_shape(target: Target, work: Work, density: float) -> PanelShape:
    lists = 4 if target.registers >= 32 else 2
    most_vectors = min(-(-work.rows // target.lanes(F32)), (target.registers - _SPARE_REGISTERS) // lists)
    shapes = [_shape(target, work, vectors, lists) for vectors in range(1, most_vectors + 1)]
    return min(shapes, key=lambda shape: cycles(target, work, density, shape))
