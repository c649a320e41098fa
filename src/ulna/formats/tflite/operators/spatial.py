"""Pooling and resizing."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ulna.errors import ModelError, UnsupportedError
from ulna.extents import has_free
from ulna.formats.tflite import options as o
from ulna.formats.tflite.attributes import Attributes
from ulna.formats.tflite.operators.operands import activate, integers, require_rank
from ulna.formats.tflite.operators.registry import Use, custom_operator, operator
from ulna.ir import Array, Value
from ulna.ops import Builder, Pool, Resize, Window
from ulna.ops.checks import require
from ulna.ops.compose.pooling import l2_pool, pool
from ulna.ops.resize import Coordinates, samples_exactly

SAME, VALID = 0, 1


def make_window(
    extents: Sequence[int], size: Sequence[int], strides: Sequence[int], dilations: Sequence[int], padding: int
) -> Window:
    """A window over `extents` with TFLite's SAME or VALID padding."""
    require(padding in (SAME, VALID), "its padding is neither SAME nor VALID")
    unpadded = Window.unpadded(size, strides, dilations)
    return unpadded.with_same_pads(extents) if padding == SAME else unpadded


def _pool_window(x: Value, size: Sequence[int], strides: Sequence[int], padding: int) -> Window:
    return make_window(x.shape[1:-1], size, strides, [1] * len(size), padding)


def pool_2d_window(p: o.Pool2DOptions, x: Value) -> Window:
    require_rank(x, 4)
    return _pool_window(x, (p.filter_height, p.filter_width), (p.stride_h, p.stride_w), p.padding)


@operator("AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D", o.Pool2DOptions)
def pool_2d(b: Builder, use: Use[o.Pool2DOptions], x: Value) -> Value:
    p, window = use.options, pool_2d_window(use.options, x)
    if use.kind == "L2_POOL_2D":
        y = l2_pool(b, x, window)
    else:
        y = pool(b, Pool("max" if use.kind == "MAX_POOL_2D" else "mean", window), x)
    return activate(b, y, p.fused_activation_function)


@custom_operator("AveragePool3D MaxPool3D", partial(Attributes, known="T data_format ksize padding strides"))
def pool_3d(b: Builder, use: Use[Attributes], x: Value) -> Value:
    require_rank(x, 5)
    p = use.options
    size, strides = p.get("ksize", list), p.get("strides", list)
    for numbers in (size, strides):
        if [type(n) for n in numbers] != [int] * 5 or numbers[0] != 1 or numbers[-1] != 1:
            raise ModelError("its window and strides must be five integers, the first and last of them 1")
    if (layout := p.get("data_format", str, "NDHWC")) != "NDHWC":
        raise UnsupportedError(f"the layout {layout!r} is not supported; use NDHWC")
    window = _pool_window(x, size[1:4], strides[1:4], {"SAME": SAME, "VALID": VALID}.get(p.get("padding", str), -1))
    return pool(b, Pool("max" if use.kind == "MaxPool3D" else "mean", window), x)


def _resized_shape(b: Builder, x: Value, size: Value) -> tuple[int, ...]:
    require_rank(x, 4)
    return (x.shape[0], *integers(b, size, 2), x.shape[3])


def _coordinates(p: o.ResizeBilinearOptions | o.ResizeNearestNeighborOptions) -> Coordinates:
    if p.half_pixel_centers:
        return "half_pixel"
    return "align_corners" if p.align_corners else "asymmetric"


def bilinear_op(b: Builder, p: o.ResizeBilinearOptions, x: Value, size: Value) -> Resize:
    require(not (p.align_corners and p.half_pixel_centers), "align_corners and half_pixel_centers exclude each other")
    return Resize(_resized_shape(b, x, size), "linear", _coordinates(p))


@operator("RESIZE_BILINEAR", o.ResizeBilinearOptions)
def resize_bilinear(b: Builder, use: Use[o.ResizeBilinearOptions], x: Value, size: Value) -> Value:
    return b.apply(bilinear_op(b, use.options, x, size), x)


@operator("RESIZE_NEAREST_NEIGHBOR", o.ResizeNearestNeighborOptions)
def resize_nearest(b: Builder, use: Use[o.ResizeNearestNeighborOptions], x: Value, size: Value) -> Value:
    """TFLite picks neighbours in float32. Where that may differ from exact arithmetic, they are gathered."""
    p, shape = use.options, _resized_shape(b, x, size)
    op = Resize(shape, "round_up" if p.align_corners or p.half_pixel_centers else "floor", _coordinates(p))
    op.infer(x.type)
    require(all(0 < n < 2**24 for n in shape[1:3]), f"an image can't be resized to {list(shape[1:3])}")
    pairs, flags = [(x.shape[axis], shape[axis]) for axis in (2, 1)], (p.align_corners, p.half_pixel_centers)

    def suits_core(old: int, new: int) -> bool:
        if has_free((old, new)):
            return samples_exactly(old, new) and not p.align_corners
        old, new = int(old), int(new)
        return np.array_equal(_neighbours(old, new, *flags), op.samples(old, new)[0])

    if all(suits_core(*pair) for pair in pairs):
        return b.apply(op, x)
    for axis, (old, new) in zip((2, 1), pairs, strict=True):
        x = b.gather(x, b.index_table(_neighbours, [old, new, *flags], new), axis)
    return x


def _neighbours(old: int, new: int, align_corners: bool, half_pixel: bool) -> Array:
    step = np.float32((old - 1) / (new - 1) if align_corners and new > 1 else old / new)
    places = (np.arange(new, dtype=np.float32) + np.float32(0.5 if half_pixel else 0)) * step
    rounded = np.floor(places.astype(np.float64) + (0.5 if align_corners else 0))
    return np.minimum(rounded, old - 1).astype(np.int32)
