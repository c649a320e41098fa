"""Resampling: RESIZE for images within its limits, and GATHER for the rest."""

import math
from typing import NamedTuple

from ulna.backends.tosa.movement import take
from ulna.backends.tosa.numbers import Operand, in_8_bits, narrow, store
from ulna.backends.tosa.tensor import Tensor, shape_operand
from ulna.ir import FLOAT32, INT8, INT32, Node, Shape, along_axis
from ulna.ops import Resize


class _Axis(NamedTuple):
    """New index `i` samples the old axis at `(i * step + offset) / unit`; the last is `border` past its end."""

    unit: int
    step: int
    offset: int
    border: int

    @classmethod
    def of(cls, op: Resize, old: int, new: int) -> "_Axis":
        unit, step, offset = {
            "asymmetric": (2 * new, 2 * old, 0),
            "align_corners": (2 * max(new - 1, 1), 2 * (old - 1), 0),
            "half_pixel": (2 * new, 2 * old, old - new),
        }[op.coordinates]
        # RESIZE rounds halves up. Moving the samples gives each other way to pick a neighbour.
        offset += {"floor": -unit // 2, "ceil": unit // 2 - 1, "round_down": -1}.get(op.method, 0)
        common = math.gcd(unit, step, offset)
        unit, step, offset = unit // common, step // common, offset // common
        return cls(unit, step, offset, (new - 1) * step + offset - (old - 1) * unit)

    @property
    def allowed(self) -> bool:
        unit, step, offset, border = self
        within_level = unit <= 2048 and unit <= 256 * step
        return within_level and step < 16 * unit and -unit <= offset < 16 * unit and -16 * unit <= border < unit


def _image_axes(op: Resize, shape: Shape) -> tuple[_Axis, _Axis] | None:
    """How RESIZE samples the rows and the columns, if it can. It keeps the batch and the channels."""
    if (
        len(shape) != 4
        or (shape[0], shape[3]) != (op.shape[0], op.shape[3])
        or max(*shape[1:3], *op.shape[1:3]) >= 16384
    ):
        return None
    rows, columns = (_Axis.of(op, shape[axis], op.shape[axis]) for axis in (1, 2))
    return (rows, columns) if rows.allowed and columns.allowed else None


def _resample(op: Resize, x: Tensor) -> Tensor:
    """Interpolating 8-bit elements gives int32 multiples of the product of the axes' units."""
    linear = op.method == "linear"
    if x.dtype in (INT8, FLOAT32) and (axes := _image_axes(op, x.shape)):
        rows, columns = axes
        return x.apply(
            "RESIZE",
            shape_operand([rows.unit, rows.step, columns.unit, columns.step]),
            shape_operand([rows.offset, columns.offset]),
            shape_operand([rows.border, columns.border]),
            shape=op.shape,
            dtype=INT32 if linear and x.dtype == INT8 else x.dtype,
            mode="BILINEAR" if linear else "NEAREST",
        )
    for axis, (old, new) in enumerate(zip(x.shape, op.shape, strict=True)):
        if old != new:
            first, second, share = op.samples(old, new)
            share, near = share.reshape(along_axis(-1, axis, x.rank)), take(x, axis, first)
            x = near * (1 - share) + take(x, axis, second) * share if linear else near
    return x


def lower_resize(node: Node, x: Operand) -> Tensor:
    op, storage = node.op, node.output.storage
    assert isinstance(op, Resize)
    if op.method != "linear":
        return _resample(op, x.converted(storage))
    if in_8_bits(x, node.output) and (axes := _image_axes(op, x.value.shape)):
        unit = axes[0].unit * axes[1].unit
        return narrow(_resample(op, x.held) - x.zero * unit, x.scale / unit, 255 * unit, storage)
    return store(_resample(op, x.real), storage)
