"""Slices with masks, slices whose place is known only at run time, and their kin."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ulna.errors import ModelError
from ulna.extents import length, sliced, span
from ulna.ir import INT32, INT64, Array, Shape, TensorType, Value, along_axis
from ulna.ops import Builder, CumSum, ScatterND, positive_axis
from ulna.ops.checks import require, require_indices
from ulna.records import record


@record
class Masks:
    """Bit `i` of a mask changes the meaning of entry `i` of a strided slice, as in TensorFlow."""

    begin: int = 0
    end: int = 0
    ellipsis: int = 0
    new_axis: int = 0
    shrink: int = 0
    ends_are_lengths: bool = False
    """Whether each end counts from where its range starts."""

    def reads_bounds(self, entry: int) -> bool:
        """Whether the result's shape depends on the entry's begin or end."""
        return not _has_bit(self.ellipsis | self.new_axis | self.shrink | (self.begin & self.end), entry)


def _has_bit(mask: int, entry: int) -> bool:
    return bool((mask >> entry) & 1)


def _start(extent: int, begin: int | None, step: int) -> int:
    """Where a slice starts, even if it is empty."""
    rest = sliced(span(extent), begin, None, step)
    if rest:
        return rest[0]
    return extent if step > 0 else -1


def strided_slice(
    b: Builder, x: Value, begin: Sequence[int | Value], end: Sequence[int], strides: Sequence[int], masks: Masks
) -> Value:
    """NumPy's basic indexing. The `begin` of an axis that is shrunk away may be a run-time scalar."""
    require(len(begin) == len(end) == len(strides), "a slice's begin, end and strides differ in length")
    require(all(strides), "a slice's stride can't be 0")
    entries = range(len(begin))
    ellipses = [i for i in entries if _has_bit(masks.ellipsis, i)]
    indexed = sum(not _has_bit(masks.ellipsis | masks.new_axis, i) for i in entries)
    require(len(ellipses) < 2 and indexed <= x.rank, f"a slice of {indexed} axes doesn't fit {list(x.shape)}")

    ranges: list[range] = []
    shape: list[int] = []
    for i, first in enumerate(begin):
        axis = len(ranges)
        if i in ellipses:
            shape += x.shape[axis : axis + x.rank - indexed]
            ranges += map(span, x.shape[axis : axis + x.rank - indexed])
        elif _has_bit(masks.new_axis, i):
            shape.append(1)
        elif _has_bit(masks.shrink, i):
            index = 0 if _has_bit(masks.begin, i) else first
            if isinstance(index, Value):
                x, index = b.gather(x, b.reshape(index, [1]), axis), 0
            require(-x.shape[axis] <= index < x.shape[axis], f"index {index} leaves an axis of {x.shape[axis]}")
            place = index + x.shape[axis] if index < 0 else index
            ranges.append(span(place, place + 1))
        else:
            start: Any = None if _has_bit(masks.begin, i) else first
            stop = None if _has_bit(masks.end, i) else end[i]
            if masks.ends_are_lengths and stop is not None:
                stop += _start(x.shape[axis], start, strides[i])
            ranges.append(sliced(span(x.shape[axis]), start, stop, strides[i]))
            shape.append(length(ranges[-1]))
    rest = x.shape[len(ranges) :]
    return b.reshape(b.crop(x, [*ranges, *map(span, rest)]), [*shape, *rest])


def elements(b: Builder, vector: Value) -> list[Value]:
    """Each element of a short tensor, with the shape [1]."""
    return b.split(b.reshape(vector, [-1]), 0, [1] * vector.type.size)


def _require_window(x: Value, starts: Value, sizes: Sequence[int]) -> None:
    require_indices(starts.type)
    fits = starts.type.size == len(sizes) == x.rank and all(0 <= k <= n for k, n in zip(sizes, x.shape, strict=True))
    require(fits, f"a window of {list(sizes)} doesn't fit {list(x.shape)}")


def dynamic_slice(b: Builder, x: Value, starts: Value, sizes: Sequence[int]) -> Value:
    """The window of `sizes` at the run-time position `starts`."""
    _require_window(x, starts, sizes)
    for axis, (start, size) in enumerate(zip(elements(b, starts), sizes, strict=True)):
        if size != x.shape[axis]:
            x = b.gather(x, b.add(start, b.arange(size, start.dtype)), axis)
    return x


def update_slice(b: Builder, x: Value, update: Value, starts: Value) -> Value:
    """`x` with `update` written at the run-time position `starts`, which is moved until the update fits."""
    _require_window(x, starts, update.shape)
    # Only the leading axes need indices, up to the last one along which the update is shorter.
    depth = max((axis + 1 for axis in range(x.rank) if update.shape[axis] != x.shape[axis]), default=0)
    if not depth or not update.type.size:
        return x if depth else update
    room = b.shape_tensor([x.shape[axis] - update.shape[axis] for axis in range(depth)], (depth,), starts.dtype)
    corner = b.map("min", b.map("max", b.slice(b.reshape(starts, [-1]), 0, range(depth)), 0), room)
    window = update.shape[:depth]
    places = b.from_extents(_coordinates, [window], TensorType((*window, depth), starts.storage))
    return scatter(b, ScatterND(), x, b.add(corner, places), update)


def _coordinates(shape: Shape) -> Array:
    return np.moveaxis(np.indices(shape, INT32), 0, -1)


def scatter(b: Builder, op: ScatterND, x: Value, indices: Value, updates: Value) -> Value:
    """`op`, with the result stored as `x` is."""
    return b.convert(b.apply(op, x, indices, updates), x.storage)


def reverse_sequence(b: Builder, x: Value, lengths: Value, time_axis: int, batch_axis: int) -> Value:
    """Reverse the first `lengths[i]` steps of each sequence `i`."""
    axes = [positive_axis(axis, x.rank) for axis in (batch_axis, time_axis)]
    require(axes[0] != axes[1], "the batch axis and the time axis must differ")
    require_indices(lengths.type)
    order = [*axes, *(axis for axis in range(x.rank) if axis not in axes)]
    steps = b.arange(x.shape[axes[1]], INT64)
    mirrored = b.sub(b.reshape(b.cast(lengths, INT64), (x.shape[axes[0]], 1)), b.add(steps, 1))
    sources = b.select(b.map("less", mirrored, 0), steps, mirrored)
    return b.transpose(b.gather(b.transpose(x, order), sources, 1, batch_axes=1), np.argsort(order).tolist())


def one_hot(b: Builder, indices: Value, depth: int, axis: int, on: Value, off: Value) -> Value:
    """A new `axis` of `depth` that holds `on` at each index. An index outside it, or negative, leaves all `off`."""
    if not 0 <= depth < 2**28:
        raise ModelError(f"a one-hot depth of {depth} is out of range")
    places = b.unsqueeze(b.cast(indices, INT64 if indices.dtype.itemsize > 4 else INT32), [axis])
    classes = b.reshape(b.arange(depth, places.dtype), along_axis(depth, axis, places.rank))
    return b.select(b.map("equal", places, classes), b.reshape(on, ()), b.reshape(off, ()))


def running_sum(b: Builder, x: Value, axis: int, *, exclusive: bool = False, reverse: bool = False) -> Value:
    """Sums of the elements up to each one, or of those before it; from the start or from the end."""
    axis = positive_axis(axis, x.rank)
    x = b.reverse(x, axis) if reverse else x
    if exclusive:
        x = b.slice(b.pad(x, [(1, 0) if i == axis else (0, 0) for i in range(x.rank)]), axis, span(x.shape[axis]))
    y = b.apply(CumSum(axis), x)
    return b.reverse(y, axis) if reverse else y
