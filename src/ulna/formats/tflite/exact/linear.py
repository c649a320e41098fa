"""Convolutions and matrix products: exact sums, then one factor for each output channel."""

import math
from typing import NamedTuple

import numpy as np

from ulna.extents import has_free
from ulna.formats.tflite import options as o
from ulna.formats.tflite.exact.operands import NARROW, activation_levels, no_exact_form, require_quantized, scale
from ulna.formats.tflite.exact.registry import exact
from ulna.formats.tflite.operators import linear
from ulna.formats.tflite.operators.operands import integers
from ulna.formats.tflite.operators.registry import Use
from ulna.ir import INT32, INT64, Array, Quantization, Storage, Value
from ulna.ops import Builder, Conv, MatMul, TransposedConv
from ulna.ops.checks import require
from ulna.ops.compose import fixed_point as fixed
from ulna.ops.compose.fixed_point import Integers, Multiplier
from ulna.ops.requantize import nearest_int32


class Sums(NamedTuple):
    value: Value
    """They are integers as stored, int32 or int64."""
    largest: float
    """No sum is larger in size."""


def _largest_sum(op: Conv | MatMul | TransposedConv, x: Value, weights: Value, enough: int) -> float:
    """The weights are read only if their type's range doesn't keep it under `enough`."""
    summed = (weights.rank - 2,) if isinstance(op, MatMul) else tuple(range(1, weights.rank))
    depth = math.prod(weights.shape[axis] for axis in summed)
    if has_free(depth):
        return math.inf
    largest = fixed.reach(x.storage) * fixed.reach(weights.storage) * depth
    if largest < enough or not weights.constant:
        return largest
    return fixed.reach(x.storage) * float(np.abs(weights.real_data).sum(summed).max(initial=0))


def _largest_element(x: Value) -> float:
    return np.abs(x.data, dtype=float).max(initial=0) if x.constant else math.inf


def sums_of_products(
    b: Builder, op: Conv | MatMul | TransposedConv, x: Value, weights: Value, bias: Value | None = None
) -> Sums:
    """`op` on the levels of `x` and of the weights, plus the integers of the bias."""
    own, channel_axis = weights.quantization, weights.rank - 1 if isinstance(op, MatMul) else 0
    if own is None or own.axis not in (None, channel_axis):
        raise no_exact_form("weights without one scale, or one for each output channel")
    require(bias is None or bias.dtype.kind == "i", "the bias of a quantized layer must be integers")
    zeros = own.zero_points if np.ptp(own.zero_points) else own.zero_points[0]
    weights = b.reinterpret(weights, Quantization(1, zeros, own.axis))
    bias = bias and b.reshape(b.reinterpret(bias, None), [-1])
    largest, largest_bias = _largest_sum(op, x, weights, 2**29), _largest_element(bias) if bias else 0.0

    storage = fixed.int32_storage(x)
    if isinstance(op, TransposedConv) and largest < 2**24:  # a backend may sum it in float32
        sums = b.cast(b.apply(op, b.reinterpret(x, Quantization(1, fixed.zero_point(x.storage))), weights), INT32)
    elif isinstance(op, TransposedConv) or largest >= 2**31:
        factors = b.cast(fixed.levels(b, x), np.float64), b.cast(weights, np.float64)
        sums = b.cast(b.apply(op, *factors), INT64)
    elif bias and 2 * largest + largest_bias < 2**31:  # a backend may move products into the bias
        counted = b.reinterpret(b.cast(bias, INT32), storage.quantization)
        return Sums(b.apply(op, x, weights, counted, storage=storage), largest + largest_bias)
    else:
        sums = b.apply(op, x, weights, storage=storage)
    if bias:
        dtype = INT64 if INT64 in (sums.dtype, bias.dtype) else INT32
        sums = b.add(b.cast(b.reinterpret(sums, None), dtype), b.cast(bias, dtype))
    return Sums(sums, largest + largest_bias)


def as_int32(b: Builder, sums: Sums) -> Value:
    return sums.value if sums.value.dtype == INT32 else b.cast(sums.value, INT32)


def _ratios(x: Value, weights: Value, result: Storage) -> Array:
    assert weights.quantization
    scales = weights.quantization.scales.astype(np.float64)
    return scale(x) * (scales if scales.size > 1 else scales.reshape(())) / scale(result)


def _scaled_in_64_bits(
    b: Builder, sums: Sums, factor: Multiplier, result: Storage, bounds: tuple[int, int] | None
) -> Value:
    """Kernels with 64-bit sums take 15 bits of the factor, and round once with ties upward."""
    fractions, exponents = factor.in_15_bits(), np.where(factor.fractions, factor.exponents, -2)
    if exponents.max(initial=0) >= 15:
        raise no_exact_form("sums that are scaled up by 2¹⁴ or more")
    if sums.value.dtype == INT32 and exponents.max(initial=-2) <= -2:
        return fixed.scaled(
            b, sums.value, Multiplier(fractions << 16, exponents), storage=result, bounds=bounds, once=True
        )
    wide, shifts = Integers(b, b.reinterpret(sums.value, None)).astype(INT64), 15 - exponents
    return fixed.saturated(b, ((wide * fractions + (1 << (shifts - 1))) >> shifts).astype(INT32).value, result, bounds)


def _convolved(
    b: Builder,
    op: Conv | TransposedConv,
    x: Value,
    weights: Value,
    bias: Value | None,
    result: Storage,
    activation: int,
) -> Value:
    require_quantized(NARROW, x, result)
    sums, bounds = sums_of_products(b, op, x, weights, bias), activation_levels(result, activation)
    factor = Multiplier.of(_ratios(x, weights, result))
    if x.dtype == np.int16 and not (bias and bias.dtype == INT32):
        return _scaled_in_64_bits(b, sums, factor, result, bounds)
    return fixed.scaled(b, as_int32(b, sums), factor, sums.largest, result, bounds)


@exact("CONV_2D DEPTHWISE_CONV_2D")
def conv_2d(b: Builder, use: Use[linear.ConvOptions], x: Value, weights: Value, bias: Value | None = None) -> Value:
    op, weights = linear.conv_and_filters(b, use, x, weights)
    return _convolved(b, op, x, weights, bias, use.storage, use.options.fused_activation_function)


@exact("TRANSPOSE_CONV")
def transpose_conv(
    b: Builder, use: Use[o.TransposeConvOptions], shape: Value, weights: Value, x: Value, bias: Value | None = None
) -> Value:
    p = use.options
    op = linear.gradient_op(x, weights, integers(b, shape, 4)[1:3], (p.stride_h, p.stride_w), (1, 1), p.padding)
    return _convolved(b, op, x, weights, bias, use.storage, p.fused_activation_function)


def _equivalent_multiplier(ratios: Array, result: Storage) -> Multiplier | None:
    """One that, rounded once, takes every sum to the same byte as the float64 does. It costs half as much.

    Neither way of rounding ever goes down as the sum goes up, so they need be compared only where the level changes.
    """
    if ratios.size > 1 or result.dtype.itemsize > 1 or not 2.0**-23 < ratios < 0.2:
        return None
    factor, (low, high) = Multiplier.of(ratios), result.level_bounds
    sums = np.ceil((np.arange(low, high) + 0.5) / ratios).astype(INT64) + np.arange(-2, 2)[:, None]
    in_fixed_point = (((sums * factor.fractions) >> (30 - factor.exponents)) + 1) >> 1
    return factor if np.array_equal(in_fixed_point, fixed.round_away(sums * ratios)) else None


@exact("FULLY_CONNECTED")
def fully_connected(
    b: Builder, use: Use[o.FullyConnectedOptions], x: Value, weights: Value, bias: Value | None = None
) -> Value:
    """Alone among the products, it scales its sums in float64."""
    p, result = use.options, use.storage
    require_quantized(NARROW, x)
    require_quantized(NARROW, result)
    rows, matrix = linear.rows_and_matrix(b, p, x, weights)
    sums, ratios = sums_of_products(b, MatMul(), rows, matrix, bias), _ratios(x, weights, result)
    bounds = activation_levels(result, p.fused_activation_function)
    if sums.value.dtype == INT32 and (factor := _equivalent_multiplier(ratios, result)):
        y = fixed.scaled(b, sums.value, factor, storage=result, bounds=bounds, once=True)
    elif sums.value.dtype == INT32:
        y = fixed.scaled(b, sums.value, np.asarray(ratios), sums.largest, result, bounds)
    else:
        y = fixed.saturated(b, nearest_int32(b, b.mul(b.cast(sums.value, np.float64), ratios)), result, bounds)
    return b.reshape(y, [*x.shape[:-1], matrix.shape[1]]) if p.keep_num_dims else y


@exact("BATCH_MATMUL")
def batch_matmul(b: Builder, use: Use[o.BatchMatMulOptions], x: Value, y: Value) -> Value:
    require_quantized("int8 int16", x, y, use.storage)
    sums = sums_of_products(b, MatMul(), *linear.adjoints(b, use.options, x, y))
    factor = Multiplier.of(_ratios(x, y, use.storage))
    if x.dtype == np.int16:
        return _scaled_in_64_bits(b, sums, factor, use.storage, None)
    return fixed.scaled(b, as_int32(b, sums), factor, sums.largest, use.storage)
