"""Which rows of its operands a node needs for a band of its result's rows."""

import math
from dataclasses import replace
from typing import NamedTuple

from ulna.backends.cpu.lower.lowering import MANY_ROWS
from ulna.extents import example, is_free, span, surely_equal, surely_same
from ulna.ir import FLOAT32, Node, Op, Value
from ulna.ops import Conv, Pool, Reshape, Resize, Slice, TransposedConv
from ulna.ops.window import is_padded

_REPEATS_PIXELS = {("floor", "asymmetric"), ("round_up", "half_pixel"), ("round_down", "half_pixel")}
"""The resizes that, by a whole factor, only repeat each pixel."""
_FEWEST_LANES = 4
"""Of any target. Winograd's method needs channels enough to fill a register."""


class Reach(NamedTuple):
    """Row `n` of the result reads `span` rows of each banded operand, from `n // factor * stride - top` on."""

    operands: tuple[int, ...] = (0,)
    """The positions of the banded operands. Every band reads all of the others."""
    span: int = 1
    stride: int = 1
    factor: int = 1
    top: int = 0
    is_padded: bool = False
    """Whether it may read above or below the image."""
    column_pads: tuple[int, int] = (0, 0)

    def first_read(self, row: int) -> int:
        return row // self.factor * self.stride - self.top

    def rows_read(self, rows: int) -> int:
        return (rows // self.factor - 1) * self.stride + self.span

    def first_to_reach(self, row: int) -> int:
        """The first row of the result that reads an operand's `row`, or a later one."""
        return ((row + self.top - self.span) // self.stride + 1) * self.factor

    def first_within(self, row: int) -> int:
        """The first row of the result that reads nothing before an operand's `row`."""
        return -(-(row + self.top) // self.stride) * self.factor


def op_for_band(node: Node, images: int, rows: int, column_pads: tuple[int, int]) -> Op:
    """For a result of so many `images` and `rows`, from operands whose rows are already padded."""
    match op := node.op:
        case Conv():
            return replace(op, window=replace(op.window, pads=((0, 0), column_pads)))
        case Resize() | Reshape():
            return replace(op, shape=(images, rows, *op.shape[2:]))
        case Slice():
            return Slice((span(images), span(rows), *op.ranges[2:]))
    return op


def _is_image(value: Value) -> bool:
    """Of real numbers. Rows outside the image are computed too, and integer arithmetic on those could fault."""
    is_real = value.dtype == FLOAT32 or value.quantization is not None
    return value.rank == 4 and is_real and value.type.size > 0 and not (value.constant or value.storage.is_per_axis)


def _conv_reach(op: Conv, weights: Value) -> Reach | None:
    window = op.window
    (top, bottom), column_pads = window.pads
    # Winograd's method has bands of its own, and its rounding depends on where its tiles start.
    is_deep = op.groups == 1 and weights.shape[-1] >= _FEWEST_LANES
    may_use_winograd = is_deep and max(window.size) > 1 and max(window.strides) == 1
    if may_use_winograd or not weights.constant or is_free(top) or top >= window.spans[0]:
        return None
    pads_rows = is_padded(((top, bottom),))
    return Reach(
        span=window.spans[0], stride=window.strides[0], top=int(top), is_padded=pads_rows, column_pads=column_pads
    )


def _resize_reach(op: Resize, x: Value) -> Reach | None:
    factor = example(op.shape[1]) // example(x.shape[1])
    repeats_rows = (op.method, op.coordinates) in _REPEATS_PIXELS and surely_equal(op.shape[1], factor * x.shape[1])
    return Reach(factor=factor) if repeats_rows and surely_equal(op.shape[0], x.shape[0]) else None


def _row_by_row_reach(node: Node) -> Reach | None:
    """For an op that mixes neither images nor rows."""
    op, types = node.op, [x.type for x in node.inputs]
    by_image, by_row = op.split(0, 2, *types), op.split(1, 2, *types)
    if not (by_image and by_row and set(by_image.operand_axes) <= {0, None} and set(by_row.operand_axes) <= {1, None}):
        return None
    has_no_extents = by_image.op is op and by_row.op is op
    operands = tuple(position for position, axis in enumerate(by_row.operand_axes) if axis == 1)
    return Reach(operands) if operands and (has_no_extents or isinstance(op, Reshape | Slice)) else None


def _reach(node: Node) -> Reach | None:
    match node.op:
        case Conv() as op:
            return _conv_reach(op, node.inputs[1])
        case Pool(window=window):
            return None if is_padded(window.pads) else Reach(span=window.spans[0], stride=window.strides[0])
        case TransposedConv(window=window):
            # Windows that touch and don't overlap give each row of the operand its own rows of the result.
            tiles = window.size[0] == window.spans[0] == window.strides[0] and surely_same(window.pads[0], (0, 0))
            return Reach(factor=window.size[0]) if tiles and node.inputs[1].constant else None
        case Resize() as op:
            return _resize_reach(op, node.inputs[0])
    return _row_by_row_reach(node)


def reach_of(node: Node) -> Reach | None:
    """`None` if the node can't run in bands."""
    if len(node.outputs) != 1 or not _is_image(node.output) or not (reach := _reach(node)):
        return None
    pixels = min(math.prod(example(x.shape[:-1])) for x in (node.inputs[0], node.output))
    if node.op.is_product and pixels < MANY_ROWS:
        return None  # its microkernel is chosen for its own number of rows
    return reach if all(_is_image(node.inputs[position]) for position in reach.operands) else None
