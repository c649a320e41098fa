"""Pooling and bilinear resizing. These kernels work on the integers as they are stored, zero point and all."""

import math

import numpy as np

from ulna.extents import has_free
from ulna.formats.tflite import options as o
from ulna.formats.tflite.exact.operands import NARROW, activation_levels, no_exact_form, require_quantized, scale
from ulna.formats.tflite.exact.registry import exact
from ulna.formats.tflite.operators import spatial
from ulna.formats.tflite.operators.registry import Use
from ulna.ir import FLOAT32, INT32, INT64, Array, DType, Quantization, Storage, TensorType, Value, along_axis
from ulna.ops import Builder, Pool, Resize
from ulna.ops.compose import fixed_point as fixed
from ulna.ops.compose.fixed_point import Integers
from ulna.ops.compose.pooling import pool, trimmed


@exact("MAX_POOL_2D")
def max_pool(b: Builder, use: Use[o.Pool2DOptions], x: Value) -> Value:
    require_quantized(NARROW, x, use.storage)
    low, high = activation_levels(x.storage, use.options.fused_activation_function)
    y = pool(b, Pool("max", spatial.pool_2d_window(use.options, x)), x)
    return b.convert(b.clamp(y, low * scale(x), high * scale(x)), x.storage)


@exact("AVERAGE_POOL_2D")
def average_pool(b: Builder, use: Use[o.Pool2DOptions], x: Value) -> Value:
    """The mean is first taken to so many more bits that only a true tie looks like one."""
    require_quantized(NARROW, x, use.storage)
    window, zero = trimmed(spatial.pool_2d_window(use.options, x), x.shape[1:3]), fixed.zero_point(x.storage)
    bits = 31 - fixed.reach(x.storage).bit_length() - (1 if zero else 0)  # adding the zero point may take one more
    if math.prod(window.size) >= 2**bits:
        raise no_exact_form(f"a window of {list(window.size)}")
    fine = b.reinterpret(b.apply(Pool("mean", window), x, storage=fixed.int32_storage(x, 2.0**-bits)), None)
    y = fixed.rounding_shift_right(Integers(b, fine) + (zero << bits), bits) - zero
    return fixed.saturated(b, y.value, x.storage, activation_levels(x.storage, use.options.fused_activation_function))


def _spans(old: int, new: int, align_corners: bool) -> tuple[int, int]:
    """The lengths that resizing maps onto each other: from edge to edge, or between the outer pixels' centres."""
    return (old - 1, new - 1) if align_corners and new > 1 else (old, new)


def _float_samples(old: int, new: int, align_corners: bool, half_pixel: bool) -> Array:
    """The rows are each new pixel's two neighbours, and then their weights."""
    (old_span, new_span), half = _spans(old, new, align_corners), np.float32(0.5 if half_pixel else 0)
    places = (np.arange(new, dtype=FLOAT32) + half) * (np.float32(old_span) / np.float32(new_span)) - half
    first, second = (np.clip(neighbour, 0, old - 1) for neighbour in (np.floor(places), np.ceil(places)))
    return np.stack([first, second, 1 - (places - first), places - first])


def _integer_samples(old: int, new: int, align_corners: bool, half_pixel: bool) -> Array:
    """Likewise, with places and weights in 1,024ths of a pixel."""
    old_span, new_span = _spans(old, new, align_corners)
    step = (1024 * old_span + new_span // 2) // new_span
    places = np.arange(new) * step + (step // 2 - 512 if half_pixel else 0)
    first, second = (np.clip(neighbour >> 10, 0, old - 1) for neighbour in (places, places + 1023))
    return np.stack([first, second, 1024 - (places - 1024 * first), places - 1024 * first])


def _sample_row(row: int, dtype: DType, in_floats: bool, old: int, new: int, corners: bool, half: bool) -> Array:
    return (_float_samples if in_floats else _integer_samples)(old, new, corners, half)[row].astype(dtype)


def _weighted_neighbours(b: Builder, p: o.ResizeBilinearOptions, x: Value, axis: int, new: int) -> list[Value]:
    """Along one axis: the first neighbour times its weight, and the second times its own."""

    def samples(row: int, dtype: DType) -> Value:
        arguments = [row, dtype, x.dtype == FLOAT32, x.shape[axis], new, p.align_corners, p.half_pixel_centers]
        return b.from_extents(_sample_row, arguments, TensorType((new,), Storage(dtype)))

    weights = [b.reshape(samples(2 + side, x.dtype), along_axis(new, axis, x.rank)) for side in (0, 1)]
    return [b.mul(b.gather(x, samples(side, INT32), axis), weights[side]) for side in (0, 1)]


def _rounds_nothing(op: Resize, x: Value) -> bool:
    """Whether every weight is a multiple of 1/128. Float32 then interpolates bytes exactly, in any order."""
    if has_free((x.shape[1:3], op.shape[1:3])):
        return False
    ends = 1 if op.coordinates == "align_corners" else 0
    pairs = zip(x.shape[1:3], op.shape[1:3], strict=True)
    return all(new > ends and 64 * (old - ends) % (new - ends) == 0 and old < 2**16 for old, new in pairs)


@exact("RESIZE_BILINEAR")
def resize_bilinear(b: Builder, use: Use[o.ResizeBilinearOptions], x: Value, size: Value) -> Value:
    require_quantized(NARROW, x, use.storage)
    p, op = use.options, spatial.bilinear_op(b, use.options, x, size)
    op.infer(x.type)
    if 0 in op.shape:
        return b.apply(op, x)
    (_, height, width, _), zero = op.shape, fixed.zero_point(x.storage)
    if x.dtype == np.uint8 and _rounds_nothing(op, x):
        unit = Quantization(1, zero)
        past_ties = b.add(b.apply(op, b.reinterpret(x, unit)), 2.0**-15)
        return b.reinterpret(b.convert(past_ties, Storage(x.dtype, unit)), x.quantization)
    stored = b.cast(b.reinterpret(x, None), {"uint8": FLOAT32, "int8": INT32, "int16": INT64}[x.dtype.name])
    above, below = _weighted_neighbours(b, p, stored, 1, height)
    if x.dtype == np.uint8:  # each of the four terms is rounded, and so is each sum
        (first, third), (second, fourth) = (_weighted_neighbours(b, p, row, 2, width) for row in (above, below))
        y = Integers(b, b.cast(b.add(b.add(b.add(b.add(first, second), third), fourth), 0.5), INT32))
    else:
        total = b.add(*_weighted_neighbours(b, p, b.add(above, below), 2, width))
        y = fixed.rounding_shift_right(Integers(b, total), 20).astype(INT32)
    return fixed.saturated(b, (y - zero).value, x.storage)
