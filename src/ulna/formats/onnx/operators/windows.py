"""Convolution and pooling. The core ops are channels-last, and passes cancel the transposes around them."""

import math
from dataclasses import replace
from functools import partial
from operator import gt
from typing import Any, Literal, TypeAlias

import numpy as np

from ulna.errors import UnsupportedError
from ulna.extents import deferred_int, upper_bound
from ulna.formats.onnx.operators.operands import (
    channels_first,
    channels_last,
    check_size,
    indices_along,
    integers,
    positions_along,
)
from ulna.formats.onnx.operators.registry import Ints, operator
from ulna.ir import INT64, Array, Shape, Storage, TensorType, Value
from ulna.ops import ArgReduce, Builder, Conv, Pool, ScatterND, TransposedConv, Window
from ulna.ops.checks import require
from ulna.ops.compose.pooling import pool, trimmed
from ulna.ops.window import is_padded

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""]


def make_window(
    extents: Shape, size: Shape, strides: Ints, dilations: Ints, pads: Ints, auto_pad: AutoPad = "NOTSET"
) -> Window:
    """The window that the usual attributes describe, over an image of `extents`."""
    rank, ones = len(size), (1,) * len(size)
    require(rank == len(extents), f"a {rank}-D window doesn't fit an input with {len(extents)} spatial axes")
    require(len(pads) in (0, 2 * rank), f"pads {list(pads)} don't fit a {rank}-D window")
    pairs = tuple(zip(pads[:rank], pads[rank:], strict=True)) if pads and auto_pad != "VALID" else ((0, 0),) * rank
    window = Window(size, strides or ones, dilations or ones, pairs)
    if auto_pad.startswith("SAME"):
        return window.with_same_pads(extents, extra_before=auto_pad == "SAME_LOWER")
    return window


def filter_window(
    x: Value, w: Value, size: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: AutoPad = "NOTSET"
) -> Window:
    require(size in ((), w.shape[2:]), f"kernel_shape {list(size)} doesn't fit weights {list(w.shape)}")
    return make_window(x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad)


def _positions(window: Window, extents: Shape) -> Shape:
    positions = window.positions_over(extents)
    check_size(*positions, *window.size)
    return positions


def tap_coordinates(window: Window, extents: Shape) -> list[Array]:
    """Along each axis, where the window's taps fall: arrays that broadcast to `[*positions, *window.size]`."""
    shape, rank = (*_positions(window, extents), *window.size), len(extents)
    return [
        indices_along(shape, axis) * window.strides[axis]
        + indices_along(shape, rank + axis) * window.dilations[axis]
        - window.pads[axis][0]
        for axis in range(rank)
    ]


def _tap_places(window: Window, extents: Shape) -> Array:
    """`[positions, taps]`: each tap's place in the flattened image, or -1 in the padding."""
    places = np.zeros((), np.int64)
    for along, extent in zip(tap_coordinates(window, extents), extents, strict=True):
        places = np.where((places >= 0) & (along >= 0) & (along < extent), places * extent + along, -1)
    return places.reshape(-1, math.prod(window.size))


def conv_op(
    x: Value,
    w: Value,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Conv:
    return Conv(filter_window(x, w, kernel_shape, strides, dilations, pads, auto_pad), group)


@operator("Conv", wraps=conv_op)
def conv(b: Builder, x: Value, w: Value, bias: Value | None = None, **attributes: Any) -> Value:
    op = conv_op(x, w, **attributes)
    return channels_first(b, b.apply(op, channels_last(b, x), channels_last(b, w), *filter(None, [bias])))


@operator("ConvTranspose")
def conv_transpose(
    b: Builder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window, extents = filter_window(x, w, kernel_shape, strides, dilations, pads), x.shape[2:]
    extras, crops = output_padding or (0,) * len(extents), []
    for axis, (n, extra) in enumerate(zip(extents, extras, strict=True)):
        before, after = (0, 0) if auto_pad == "VALID" else window.pads[axis]
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - len(extents)] if output_shape else n * window.strides[axis]
            total = (n - 1) * window.strides[axis] + window.spans[axis] + extra - wanted
            before = max(total if auto_pad == "SAME_UPPER" else total + 1, 0) // 2
            after = total - before if output_shape else max(total - before, 0)
        crops.append((before, after - extra))
    depth, outputs = w.shape[0] // group, w.shape[1] * group
    filters = b.move_axis(b.reshape(w, (group, depth, *w.shape[1:])), 1, -1)
    filters = b.reshape(filters, (outputs, *window.size, depth))
    op = TransposedConv(replace(window, pads=tuple(crops)), group)
    return channels_first(b, b.apply(op, channels_last(b, x), filters, *filter(None, [bias])))


def _pad_for_partial_position(after: int, overhang: int, span: int, stride: int) -> int:
    starts_in_padding = after + overhang >= span
    return max(after + overhang - (stride if starts_in_padding else 0), 0)


def _rounded_up(window: Window, extents: Shape) -> Window:
    """With the padding that a last, partial position needs, if that starts before the image ends."""
    pads = []
    for n, span, stride, (before, after) in zip(extents, window.spans, window.strides, window.pads, strict=True):
        overhang, bounds = (span - n - before - after) % stride, (0, upper_bound(after) + stride - 1)
        pads.append((before, deferred_int(_pad_for_partial_position, after, overhang, span, stride, within=bounds)))
    return replace(window, pads=tuple(pads))


def _rounded_toward_zero(window: Window, extents: Shape) -> Window:
    """As ONNX Runtime counts positions: a window that overhangs the padded image by less than a stride has one."""
    pads = []
    for n, span, stride, (before, after) in zip(extents, window.spans, window.strides, window.pads, strict=True):
        overhang = span - n - before - after
        pads.append((before, after + overhang if n and 0 < overhang < stride else after))
    return replace(window, pads=tuple(pads))


def _pool_window(window: Window, extents: Shape, ceil_mode: bool) -> Window:
    """The window, padded so that it has as many positions as ONNX counts."""
    return _rounded_up(window, extents) if ceil_mode else _rounded_toward_zero(window, extents)


def _pool(b: Builder, op: Pool, x: Value) -> Value:
    return channels_first(b, pool(b, op, channels_last(b, x)))


@operator("AveragePool")
def average_pool(
    b: Builder,
    x: Value,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    dilations: Ints = (),
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = make_window(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    rounded = _pool_window(window, x.shape[2:], ceil_mode)
    countable = window.pads if ceil_mode else rounded.pads  # what `ceil_mode` adds is never counted
    counted = countable if count_include_pad and is_padded(countable) else None
    is_dilated = window.spans != window.size
    if count_include_pad and ceil_mode and is_dilated and any(map(gt, rounded.pads, window.pads)):
        raise UnsupportedError("dilations with ceil_mode and count_include_pad: ONNX and its runtimes disagree on it")
    return _pool(b, Pool("mean", rounded, counted), x)


@operator("LpPool", wide=True)
def lp_pool(
    b: Builder,
    x: Value,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints = (),
    kernel_shape: Ints,
    p: float = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = make_window(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    window = _pool_window(window, x.shape[2:], ceil_mode)
    means = _pool(b, Pool("mean", window, window.pads), b.map("pow", b.map("abs", x), p))
    return b.map("pow", b.mul(means, math.prod(kernel_shape)), 1 / p)


@operator("MaxPool")
def max_pool(
    b: Builder,
    x: Value,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints = (),
    kernel_shape: Ints,
    pads: Ints = (),
    storage_order: bool = False,
    strides: Ints = (),
    outputs: int,
) -> list[Value]:
    window = make_window(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    window = _pool_window(window, x.shape[2:], ceil_mode)
    y = _pool(b, Pool("max", window), x)
    return [y] if outputs < 2 else [y, b.reshape(_places_of_maxima(b, x, window, storage_order), y.shape)]


def _places_inside(window: Window, extents: Shape, column_major: bool) -> Array:
    """As `_tap_places`, with a tap in the padding moved to its window's first in the image."""
    places = _tap_places(window, extents)
    first_inside = np.take_along_axis(places, (places >= 0).argmax(1, keepdims=True), 1)
    places = np.where(places < 0, first_inside, places).clip(0)
    return np.ravel_multi_index(np.unravel_index(places, extents), extents, order="F") if column_major else places


def _places_of_maxima(b: Builder, x: Value, window: Window, column_major: bool) -> Value:
    planes, extents = math.prod(x.shape[:2]), x.shape[2:]
    window = trimmed(window, extents)
    shape = math.prod(_positions(window, extents)), math.prod(window.size)
    places, reported = (
        b.from_extents(_places_inside, [window, extents, order], TensorType(shape, Storage(INT64)))
        for order in (False, column_major)
    )
    seen = b.gather(b.reshape(x, (planes, math.prod(extents))), places, 1)
    winners = b.add(b.apply(ArgReduce("max", 2, INT64), seen), b.mul(positions_along(b, shape, 0), shape[1]))
    within_plane = b.gather(b.reshape(reported, [-1]), winners, 0)
    return b.add(within_plane, b.mul(positions_along(b, seen.shape, 0), math.prod(extents)))


@operator("MaxUnpool")
def max_unpool(
    b: Builder,
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = make_window(x.shape[2:], kernel_shape, strides, (), pads)
    axes = zip(x.shape[2:], window.strides, window.size, window.pads, strict=True)
    shape = [*x.shape[:2], *((n - 1) * stride + size - sum(pair) for n, stride, size, pair in axes)]
    shape = integers(b, output_shape) if output_shape else shape
    zeros = b.full([math.prod(shape)], 0, x.storage.real_dtype)
    places, count = b.reshape(indices, (indices.type.size, 1)), x.type.size
    return b.reshape(b.apply(ScatterND(), zeros, places, b.reshape(x, [count])), shape)


@operator("Col2Im")
def columns_to_image(
    b: Builder,
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    extents = tuple(integers(b, image_shape))
    window = make_window(extents, tuple(integers(b, block_shape)), strides, dilations, pads)
    positions, taps = math.prod(_positions(window, extents)), math.prod(window.size)
    places = b.from_extents(_tap_places, [window, extents], TensorType((positions, taps), Storage(INT64)))
    batch, channels, area = x.shape[0], x.shape[1] // taps, math.prod(extents)
    columns = b.move_axis(b.reshape(x, (batch, channels, taps * positions)), -1, 0)
    zeros = b.full((area + 1, batch, channels), 0, x.storage.real_dtype)  # the last row takes the padding
    image = b.apply(ScatterND("add"), zeros, b.reshape(b.transpose(places, (1, 0)), (-1, 1)), columns)
    return b.reshape(b.move_axis(b.split(image, 0, [area, 1])[0], 0, -1), (batch, channels, *extents))


def global_pool(kind: Literal["max", "mean"], b: Builder, x: Value) -> Value:
    return b.reduce(kind, x, range(2, x.rank))


operator("GlobalAveragePool")(partial(global_pool, "mean"))
operator("GlobalMaxPool")(partial(global_pool, "max"))


@operator("GlobalLpPool", wide=True)
def global_lp_pool(b: Builder, x: Value, *, p: float = 2) -> Value:
    return b.map("pow", b.reduce("sum", b.map("pow", b.map("abs", x), p), range(2, x.rank)), 1 / p)
