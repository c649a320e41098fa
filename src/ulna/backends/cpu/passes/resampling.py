"""Resizing, and padding with copies of the edges, as gathers and interpolations."""

import math

import numpy as np

from ulna.backends.cpu.passes.operands import is_narrow_float
from ulna.extents import has_free, is_free, surely_at_least, surely_same
from ulna.ir import FLOAT32, Array, Node, Quantization, Shape, Storage, TensorType, Value
from ulna.memory import ALIGNMENT
from ulna.ops import Builder, Pad, Resize
from ulna.ops.families import Opaque, with_item
from ulna.ops.movement import PadMode
from ulna.passes.matching import per_axis
from ulna.passes.rewrite import Rewriter, rule
from ulna.records import record

_MIN_EXTENT_PER_BORDER = 4
"""A border is short if the axis is at least this many times as long."""


@record
class Resample(Opaque):
    """`resize` along some of its axes, or along just one if it interpolates."""

    resize: Resize
    axes: Shape

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        shape = tuple(self.resize.shape[axis] if axis in self.axes else n for axis, n in enumerate(x.shape))
        return TensorType(shape, self.resize.infer(x).storage)


@rule(Resize)
def interpolate_levels(r: Rewriter, node: Node, op: Resize) -> Value | None:
    """Where the scale stays the same it cancels, which saves a division and keeps ties exact."""
    (x,), quantization = node.inputs, node.output.quantization
    if op.method != "linear" or not quantization or x.storage != node.output.storage:
        return None
    if per_axis(x) or quantization.scale == 1:
        return None
    levels = r.reinterpret(x, Quantization(1, quantization.zero_point))
    return r.reinterpret(r.apply(op, levels, storage=levels.storage), quantization)


def _grows_in_one_pass(op: Resize, x: Value, axes: Shape) -> bool:
    """Whether it copies whole cache lines of channels. Narrower pixels are better copied a row at a time."""
    if op.method == "linear" or len(axes) < 2:
        return False
    pixel_bytes = math.prod(x.shape[axes[-1] + 1 :]) * x.dtype.itemsize
    return not is_free(pixel_bytes) and pixel_bytes % ALIGNMENT == 0


def resize(b: Builder, op: Resize, x: Value) -> Value:
    """Outer axes copy whole rows, so they shrink first and grow last."""
    passes: list[Shape] = [(axis,) for axis in range(x.rank) if op.shape[axis] < x.shape[axis]]
    growing = tuple(axis for axis in range(x.rank) if op.shape[axis] > x.shape[axis])
    passes += [growing] if _grows_in_one_pass(op, x, growing) else [(axis,) for axis in reversed(growing)]
    widens = op.method == "linear" and is_narrow_float(x)
    for axes in passes:
        x = b.apply(Resample(op, axes), x, storage=Storage(FLOAT32) if widens else None)
    return x


def _copies(extent: int, pads: tuple[int, int], mode: PadMode) -> Array:
    return np.pad(np.arange(extent), pads, mode)


def _padded_along(b: Builder, x: Value, axis: int, pads: tuple[int, int], mode: PadMode) -> Value:
    """Short borders are joined on, so that the operand can be written in place between them."""
    (before, after), extent = pads, x.shape[axis]
    if mode == "wrap" or has_free(pads) or not surely_at_least(extent, _MIN_EXTENT_PER_BORDER * max(pads)):
        return b.gather(x, b.index_table(_copies, [extent, pads, mode], extent + sum(pads)), axis)

    def border(source: Value, width: int) -> Value:
        """What pads the start of `source`, from the inside out."""
        if mode == "edge":
            return b.broadcast(b.slice(source, axis, range(1)), with_item(x.shape, axis, width))
        first = 1 if mode == "reflect" else 0
        return b.slice(source, axis, range(first, first + width))

    start = [b.reverse(border(x, before), axis)] if before else []
    end = [border(b.reverse(x, axis), after)] if after else []
    return b.concat([*start, x, *end], axis)


def pad_with_copies(b: Builder, op: Pad, x: Value) -> Value:
    for axis, pads in reversed(list(enumerate(op.pads))):
        if not surely_same(pads, (0, 0)):
            x = _padded_along(b, x, axis, pads, op.mode)
    return x
