"""Resampling of images and other grids."""

from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np

from ulna.extents import surely_equal
from ulna.ir import Array, Op, Permuted, Shape, Split, TensorType, along_axis
from ulna.ops.checks import float_storage, moved_storage, require
from ulna.ops.families import before_transpose, with_item
from ulna.records import record

Coordinates: TypeAlias = Literal["asymmetric", "align_corners", "half_pixel"]
Method: TypeAlias = Literal["linear", "floor", "ceil", "round_up", "round_down"]


def samples_exactly(old: int, new: int) -> bool:
    """Whether an axis surely grows by a power of two. Float32 then finds its samples exactly, unless corners align."""
    return any(surely_equal(old << power, new) for power in range(7)) and new <= 2**22


@record
class Resize(Op):
    """Resample to `shape`, by linear interpolation or by taking a neighbour, along each axis that changes.

    `round_up` and `round_down` take the nearest neighbour, and differ in how they break ties.
    """

    shape: Shape
    method: Method
    coordinates: Coordinates

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        require(len(self.shape) == x.rank, f"{list(x.shape)} can't be resized to {list(self.shape)}")
        pairs = zip(x.shape, self.shape, strict=True)
        require(all((old > 0 and new > 0) or old == new for old, new in pairs), "an empty axis can't be resized")
        return TensorType(self.shape, float_storage(x) if self.method == "linear" else moved_storage(x))

    def permuted(self, order: Shape, *operands: TensorType) -> Permuted | None:
        return Permuted(replace(self, shape=before_transpose(self.shape, order)))

    def split(self, axis: int, extent: int, *operands: TensorType) -> Split | None:
        keeps_axis = surely_equal(self.shape[axis], operands[0].shape[axis])
        return Split(replace(self, shape=with_item(self.shape, axis, extent)), (axis,)) if keeps_axis else None

    def samples(self, old: int, new: int) -> tuple[Array, Array, Array]:
        """For each new index along an axis: two old indices, and the share of the second."""
        index = np.arange(new, dtype=np.int64)
        numerator, denominator = {
            "asymmetric": (index * old, new),
            "align_corners": (index * (old - 1), max(new - 1, 1)),
            "half_pixel": ((2 * index + 1) * old - new, 2 * new),
        }[self.coordinates]
        below, remainder = np.divmod(np.clip(numerator, 0, (old - 1) * denominator), denominator)
        if self.method == "linear":
            return below, np.minimum(below + 1, old - 1), remainder / denominator
        # A sample lies `remainder / denominator` past `below`. Twice the remainder must exceed this to round up.
        threshold = {
            "floor": 2 * denominator,
            "ceil": 0,
            "round_up": denominator - 1,
            "round_down": denominator,
        }
        nearest = below + (2 * remainder > threshold[self.method])
        return nearest, nearest, np.zeros(new)

    def reference(self, *operands: Array) -> Array:
        (x,) = operands
        for axis, (old, new) in enumerate(zip(x.shape, self.shape, strict=True)):
            if old != new:
                first, second, share = self.samples(old, new)
                share = share.reshape(along_axis(-1, axis, x.ndim))
                near, far = x.take(first, axis), x.take(second, axis)
                x = near * (1 - share) + far * share if self.method == "linear" else near
        return x
