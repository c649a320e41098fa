"""Operations that rearrange elements in a way that the attributes fix."""

import math
from typing import Literal, TypeAlias

import numpy as np

from ulna.errors import ModelError
from ulna.extents import is_whole, length, span
from ulna.ir import Array, Op, Permuted, Shape, Split, Storage, TensorType
from ulna.ops.checks import broadcast, moved_storage, require, require_axes
from ulna.ops.families import AlongAxis, FixedLayout, Opaque, before_transpose, split_first, with_item
from ulna.ops.window import Pads
from ulna.records import record

PadMode: TypeAlias = Literal["constant", "reflect", "symmetric", "edge", "wrap"]


class Movement(Op, abstract=True):
    """An op that only copies elements. Where all its data share one storage, nothing is decoded."""

    def data(self, count: int) -> range | tuple[int, ...]:
        """Which of `count` operands hold the elements that move, as opposed to indices."""
        return range(count)


def _with_quantized_axis(x: TensorType, axis: int | None) -> Storage:
    """The storage of `x` once its quantized axis is at `axis`, or is gone."""
    if x.quantization is None or axis is None:
        return moved_storage(x)
    return Storage(x.dtype, x.quantization.along(axis))


@record
class Reshape(FixedLayout, Movement):
    shape: Shape

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        if math.prod(self.shape) != x.size or any(n < 0 for n in self.shape):
            raise ModelError(f"shape {list(x.shape)} can't be reshaped to {list(self.shape)}")
        moved_to = None
        if x.quantization and (axis := x.quantization.axis) is not None:
            # The scales stay with the axis that has the same extent, and as many elements before it.
            place = math.prod(x.shape[:axis]), x.shape[axis]
            places = [(math.prod(self.shape[:i]), n) for i, n in enumerate(self.shape)]
            moved_to = places.index(place) if place in places else None
        return TensorType(self.shape, _with_quantized_axis(x, moved_to))

    def split(self, axis: int, extent: int, *operands: TensorType) -> Split | None:
        keeps_axis = operands[0].shape[: axis + 1] == self.shape[: axis + 1]
        return Split(Reshape(with_item(self.shape, axis, extent)), (axis,)) if keeps_axis else None

    def reference(self, *operands: Array) -> Array:
        return operands[0].reshape(self.shape)


@record
class Transpose(FixedLayout, Movement):
    """Axis `i` of the result is axis `order[i]` of the operand."""

    order: Shape

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        if sorted(self.order) != list(range(x.rank)):
            raise ModelError(f"{list(self.order)} is not a permutation of {x.rank} axes")
        axis = x.quantization.axis if x.quantization else None
        storage = _with_quantized_axis(x, None if axis is None else self.order.index(axis))
        return TensorType(tuple(x.shape[axis] for axis in self.order), storage)

    def split(self, axis: int, extent: int, *operands: TensorType) -> Split | None:
        return Split(self, (self.order[axis],))

    def reference(self, *operands: Array) -> Array:
        return operands[0].transpose(self.order)


@record
class Slice(Movement):
    """The indices to keep along each axis. A negative step reverses."""

    ranges: tuple[range, ...]

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        require(len(self.ranges) == x.rank, f"a slice of {len(self.ranges)} axes doesn't fit {list(x.shape)}")
        for kept, extent in zip(self.ranges, x.shape, strict=True):
            if kept and not (0 <= kept[0] < extent and 0 <= kept[-1] < extent):
                raise ModelError(f"a slice from {kept[0]} to {kept[-1]} leaves an axis of {extent}")
        storage = moved_storage(x)
        if x.quantization and (axis := x.quantization.axis) is not None:
            storage = x.storage if is_whole(self.ranges[axis], x.shape[axis]) else storage
        return TensorType(tuple(map(length, self.ranges)), storage)

    def permuted(self, order: Shape, *operands: TensorType) -> Permuted | None:
        return Permuted(Slice(before_transpose(self.ranges, order)))

    def split(self, axis: int, extent: int, *operands: TensorType) -> Split | None:
        keeps_axis = is_whole(self.ranges[axis], operands[0].shape[axis])
        return Split(Slice(with_item(self.ranges, axis, span(extent))), (axis,)) if keeps_axis else None

    @property
    def slices(self) -> tuple[slice, ...]:
        """As Python's. A reversed range that reaches index 0 stops at -1, which a slice would count from the end."""
        return tuple(slice(r.start, r.stop if r.stop >= 0 else None, r.step) if r else slice(0) for r in self.ranges)

    def reference(self, *operands: Array) -> Array:
        return operands[0][self.slices]


@record
class Broadcast(Opaque, Movement):
    shape: Shape

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        if any(n < 0 for n in self.shape) or broadcast(x.shape, self.shape) != self.shape:
            raise ModelError(f"shape {list(x.shape)} can't be broadcast to {list(self.shape)}")
        return TensorType(self.shape, moved_storage(x))

    def reference(self, *operands: Array) -> Array:
        return np.broadcast_to(operands[0], self.shape)


@record
class Concat(AlongAxis, Movement):
    axis: int

    def infer(self, *operands: TensorType) -> TensorType:
        require(operands, "there is nothing to concatenate")
        axis, first = self.axis, operands[0].shape
        require_axes([axis], len(first))
        for x in operands:
            if x.rank != len(first) or x.shape[:axis] != first[:axis] or x.shape[axis + 1 :] != first[axis + 1 :]:
                raise ModelError(f"shapes {list(first)} and {list(x.shape)} can't be joined along axis {axis}")
        shape = (*first[:axis], sum(x.shape[axis] for x in operands), *first[axis + 1 :])
        return TensorType(shape, moved_storage(*operands))

    def reference(self, *operands: Array) -> Array:
        return np.concatenate(operands, self.axis)


@record
class Pad(Movement):
    """Operands: `x` and, in constant mode, a scalar to pad with. The other modes are NumPy's."""

    pads: Pads
    mode: PadMode = "constant"

    def infer(self, *operands: TensorType) -> TensorType:
        x, *fill = operands
        require(len(self.pads) == x.rank, f"padding for {len(self.pads)} axes doesn't fit {list(x.shape)}")
        require(all(n >= 0 for pair in self.pads for n in pair), "padding can't be negative")
        if self.mode == "constant":
            require(len(fill) == 1 and not fill[0].rank, "constant padding needs one scalar to pad with")
        else:
            has_edges = all(n or not any(pair) for n, pair in zip(x.shape, self.pads, strict=True))
            require(has_edges and not fill, f"an empty axis can't be padded in {self.mode} mode")
        shape = tuple(n + sum(pair) for n, pair in zip(x.shape, self.pads, strict=True))
        return TensorType(shape, moved_storage(*operands))

    def permuted(self, order: Shape, *operands: TensorType) -> Permuted | None:
        return Permuted(Pad(before_transpose(self.pads, order), self.mode))

    def split(self, axis: int, extent: int, *operands: TensorType) -> Split | None:
        return None if any(self.pads[axis]) else split_first(self, axis, operands)

    def reference(self, *operands: Array) -> Array:
        x, *fill = operands
        if not self.pads:
            return x
        return np.pad(x, self.pads, constant_values=fill[0]) if fill else np.pad(x, self.pads, self.mode)
