"""Operators that rearrange elements, or make tensors from shapes."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from ulna.errors import UnsupportedError
from ulna.extents import (
    Extent,
    as_integer,
    deferred_int,
    holds,
    is_free,
    length,
    maximum,
    minimum,
    sliced,
    span,
    surely_same,
)
from ulna.formats.onnx.operators.operands import (
    channels_first,
    channels_last,
    check_size,
    distinct_axes,
    integers,
    like,
    number,
    positions_along,
)
from ulna.formats.onnx.operators.registry import Ints, operator
from ulna.formats.onnx.tensors import dtype_of
from ulna.ir import BOOL, FLOAT32, INT64, Array, Value, is_float
from ulna.ops import Builder, constant, positive_axis
from ulna.ops.checks import broadcast, require
from ulna.ops.compose import rearrange
from ulna.ops.shape_tensors import EXACT_IN_FLOAT32

_MAX_RANGE = 2**62
_OPEN_ENDS = (2**31 - 1, 2**63 - 1)
"""ONNX Runtime takes these ends of a slice to mean "as far as it goes", in either direction."""


@operator("Identity")
def identity(b: Builder, x: Value) -> Value:
    return x


@operator("Dropout")
def dropout(
    b: Builder, x: Value, ratio: Value | None = None, training_mode: Value | None = None, *, seed: int = 0, outputs: int
) -> list[Value]:
    if training_mode and number(b, training_mode) and (not ratio or number(b, ratio)):
        raise UnsupportedError("training mode is not supported; export the model for inference")
    return [x, b.full(x.shape, True, BOOL)] if outputs > 1 else [x]


@operator("Shape")
def shape_of(b: Builder, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    extents = x.shape[start:end]
    return b.shape_tensor(extents, (len(extents),), INT64)


@operator("Size")
def size_of(b: Builder, x: Value) -> Value:
    return b.shape_tensor([x.type.size], (), INT64)


@operator("ConstantOfShape")
def constant_of_shape(b: Builder, shape: Value, *, value: Array | None = None) -> Value:
    return b.broadcast(constant(0, FLOAT32) if value is None else constant(value.reshape(())), integers(b, shape))


@operator("Range")
def arange(b: Builder, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    dtype = start.storage.real_dtype
    first, last, step = (_whole_if_possible(b, x) for x in (start, limit, delta))
    if all(isinstance(n, int | Extent) for n in (first, last, step)):
        count = as_integer(max(-((first - last) // step), 0))
    else:
        require(holds(_is_range, first, last, step), "its start, limit and step make no range")
        count = deferred_int(_range_length, first, last, step, within=(0, _MAX_RANGE))
    check_size(count)
    counter = b.arange(count, np.float64 if is_float(dtype) else INT64)
    counter = counter if surely_same(step, 1) else b.mul(counter, step)
    return b.cast(counter if surely_same(first, 0) else b.add(counter, first), dtype)


def _whole_if_possible(b: Builder, x: Value) -> Any:
    """Exporters often count in floats, and an integer lets the count stay an expression."""
    (n,) = b.reals(x)
    return int(n) if isinstance(n, float) and n.is_integer() and abs(n) <= EXACT_IN_FLOAT32 else n


def _is_range(first: float, last: float, step: float) -> bool:
    return step != 0 and abs((last - first) / step) < _MAX_RANGE


def _range_length(first: float, last: float, step: float) -> int:
    return max(math.ceil((last - first) / step), 0)


@operator("EyeLike")
def eye_like(b: Builder, x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    require(x.rank == 2, f"its input must be a matrix, not {list(x.shape)}")
    ones = b.map("equal", _diagonal_numbers(b, x), k)
    return like(b, ones, x) if dtype is None else b.cast(ones, dtype_of(dtype))


@operator("Trilu", "com.microsoft.Trilu")
def triangle(b: Builder, x: Value, k: Value | None = None, *, upper: bool = True) -> Value:
    edge = b.reshape(k, ()) if k else 0
    return b.select(b.map("greater_equal" if upper else "less_equal", _diagonal_numbers(b, x), edge), x, 0)


def _diagonal_numbers(b: Builder, x: Value) -> Value:
    return b.sub(positions_along(b, x.shape, -1), positions_along(b, x.shape, -2))


@operator("Reshape")
def reshape(b: Builder, x: Value, shape: Value, *, allowzero: bool = False) -> Value:
    """Unless `allowzero`, a 0 stands for the input's extent."""
    return b.reshape(x, [n if n or allowzero else x.shape[axis] for axis, n in enumerate(integers(b, shape))])


@operator("Flatten")
def flatten(b: Builder, x: Value, *, axis: int = 1) -> Value:
    require(abs(axis) <= x.rank, f"axis {axis} doesn't fit a tensor of rank {x.rank}")
    return b.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze")
def squeeze(b: Builder, x: Value, axes: Value | None = None) -> Value:
    given = integers(b, axes) if axes else []
    return b.squeeze(x, given or [axis for axis, n in enumerate(x.shape) if n == 1])


@operator("Unsqueeze", "com.microsoft.ExpandDims")
def unsqueeze(b: Builder, x: Value, axes: Value) -> Value:
    places = integers(b, axes)
    return b.unsqueeze(x, distinct_axes(places, x.rank + len(places)))


@operator("Transpose")
def transpose(b: Builder, x: Value, *, perm: Ints = ()) -> Value:
    return b.transpose(x, perm or range(x.rank)[::-1])


@operator("Expand")
def expand(b: Builder, x: Value, shape: Value) -> Value:
    return b.broadcast(x, broadcast(x.shape, tuple(integers(b, shape))))


@operator("Tile")
def tile(b: Builder, x: Value, repeats: Value) -> Value:
    return rearrange.tile(b, x, integers(b, repeats))


@operator("Concat")
def concat(b: Builder, *parts: Value, axis: int) -> Value:
    """Empty parts are left out, since exporters give them any shape."""
    return b.concat([part for part in parts if part.type.size] or parts, axis)


@operator("Split")
def split_evenly_or_by_sizes(
    b: Builder, x: Value, split: Value | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> Sequence[Value]:
    require(num_outputs in (0, outputs), f"num_outputs is {num_outputs}, but it lists {outputs} outputs")
    extent = x.shape[positive_axis(axis, x.rank)]
    each = -(-extent // outputs)
    given = integers(b, split) if split else []
    sizes = given or [min(each, max(extent - each * i, 0)) for i in range(outputs)]
    require(len(sizes) == outputs, f"{len(sizes)} sizes don't fit {outputs} outputs")
    return b.split(x, axis, sizes)


@operator("Slice")
def slice_axes(
    b: Builder, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    firsts = integers(b, starts)
    chosen = distinct_axes(integers(b, axes) if axes else range(len(firsts)), x.rank)
    strides = integers(b, steps) if steps else [1] * len(firsts)
    ranges = [span(n) for n in x.shape]
    for axis, start, end, step in zip(chosen, firsts, integers(b, ends), strides, strict=True):
        extent = x.shape[axis]
        # Unlike Python, ONNX moves a start before the beginning up to it even when stepping backwards.
        first = start if start >= 0 else max(start, -extent)
        is_open = not is_free(end) and end in _OPEN_ENDS
        kept = sliced(span(extent), first, None if is_open else end, step)
        if not is_free(length(kept)) and length(kept) <= 1:  # its step has no effect, and may be huge
            kept = span(kept[0], kept[0] + 1) if kept else range(0)
        ranges[axis] = kept
    return b.crop(x, ranges)


@operator("Pad")
def pad(
    b: Builder,
    x: Value,
    pads: Value,
    value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Value:
    amounts, chosen = integers(b, pads), distinct_axes(integers(b, axes) if axes else range(x.rank), x.rank)
    require(len(amounts) == 2 * len(chosen), f"{len(amounts)} pads don't fit {len(chosen)} axes")
    pairs = [(0, 0)] * x.rank
    for place, axis in enumerate(chosen):
        pairs[axis] = amounts[place], amounts[place + len(chosen)]

    def cropped(y: Value) -> Value:
        axes = zip(y.shape, pairs, strict=True)
        return b.crop(y, [span(maximum(-before, 0), n + minimum(after, 0)) for n, (before, after) in axes])

    grown = [(maximum(before, 0), maximum(after, 0)) for before, after in pairs]
    if mode != "constant":
        return b.pad(cropped(x), grown, mode)
    is_zero = not value or not value.type.size or (value.constant and not value.real_data.any())
    return cropped(b.pad(x, grown, fill=like(b, value, x) if value and not is_zero else 0))


@operator("DepthToSpace")
def depth_to_space(b: Builder, x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    return channels_first(b, rearrange.depth_to_space(b, channels_last(b, x), blocksize, channels_first=mode == "CRD"))


@operator("SpaceToDepth")
def space_to_depth(b: Builder, x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    y = rearrange.space_to_depth(b, channels_last(b, x), blocksize)
    if mode == "CRD":
        y = b.reshape(b.move_axis(b.reshape(y, (*y.shape[:-1], blocksize**2, x.shape[1])), -1, -2), y.shape)
    return channels_first(b, y)
