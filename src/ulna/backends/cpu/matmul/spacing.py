"""Which of a tile's rows are evenly spaced, where the kernel would gain from knowing.

Finding each row through the table takes a load and a register for every tensor, which is much of a shallow product's
work. Within a line of an image, though, rows are a constant apart, and the constant can be part of the instructions.
Each such constant makes another kernel to compile, so other products keep to the table.
"""

import math

from ulna.backends.cpu.kernels.tiled import Spacing
from ulna.backends.cpu.matmul.microkernel import Microkernel
from ulna.backends.cpu.matmul.problem import Problem
from ulna.backends.cpu.views import View, merge_axes
from ulna.extents import has_free
from ulna.jit.targets import Target

_FEW_PRODUCTS = 80
"""Instructions for one row of a tile."""
_MANY_TILES = 8


def _in_view(problem: Problem, view: View, height: int) -> Spacing:
    """Tiles start at multiples of their height, but for the last of a share, which ends with the share."""
    *lines, (length, (stride,)) = merge_axes(problem.row_shape, [problem.row_strides(view)])
    rows = math.gcd(length, problem.rows // problem.shares, height) if lines else height
    return Spacing(rows, stride) if rows > 1 else Spacing()


def spacings(target: Target, problem: Problem, microkernel: Microkernel, views: list[View]) -> tuple[Spacing, ...]:
    """For x, the output and each strided operand, or none at all."""
    runs, height = problem.runs, microkernel.rows
    strides = [stride for view in views for stride in problem.row_strides(view)]
    if has_free((height, problem.channels, runs.count, runs.length, *problem.row_shape, *strides)):
        return ()
    if problem.node is None:  # Winograd's products were measured to gain nothing
        return ()
    vectors = -(-microkernel.valid // target.lanes(problem.mac.accumulator))
    is_shallow = runs.count * runs.iterations(problem.mac.depth) * vectors <= _FEW_PRODUCTS
    shares_loads = target.multiplies_lanes and runs.count > 1  # neighbouring windows overlap
    if not (is_shallow or shares_loads) or problem.rows // problem.shares < _MANY_TILES * height:
        return ()
    return tuple(_in_view(problem, view, height) for view in views)
