"""Sums, products, comparisons and conversions of quantized tensors."""

import math

import numpy as np

from ulna.extents import has_free
from ulna.formats.tflite import options as o
from ulna.formats.tflite.exact import series
from ulna.formats.tflite.exact.operands import (
    BYTES,
    NARROW,
    activation_levels,
    no_exact_form,
    require_quantized,
    scale,
    scale32,
    tabulated,
)
from ulna.formats.tflite.exact.registry import exact
from ulna.formats.tflite.operators import movement
from ulna.formats.tflite.operators.operands import integers
from ulna.formats.tflite.operators.registry import Plain, Use
from ulna.ir import FLOAT32, INT32, INT64, Array, Storage, TensorType, Value
from ulna.ops import Builder, Reduce, positive_axis
from ulna.ops.compose import fixed_point as fixed
from ulna.ops.compose.fixed_point import Integers, Multiplier
from ulna.ops.requantize import nearest_int32, scaled_twice


def _widened(b: Builder, x: Value, bits: int, ratio: float) -> Value:
    """The levels of `x`, shifted left by `bits` and then scaled."""
    whole = ratio * 2**bits
    if whole.is_integer() and whole < 2**31:  # as for the operand with the larger scale: nothing is rounded
        return b.mul(fixed.levels(b, x), int(whole))
    shifted = b.mul(fixed.levels(b, x), 2**bits)
    return fixed.scaled(b, shifted, Multiplier.of(ratio), fixed.reach(x.storage) << bits)


def _on_one_scale(b: Builder, x: Value, y: Value, bits: int) -> tuple[Value, Value, float]:
    """Both operands as counts of one unit, and that unit."""
    common = 2 * max(scale(x), scale(y))
    first, second = (_widened(b, operand, bits, scale(operand) / common) for operand in (x, y))
    return first, second, common / 2**bits


def _power_of_two(tensor: Value | Storage) -> int | None:
    """The exponent of its scale, if that is near enough to whole."""
    exponent = math.log2(scale(tensor))
    return round(exponent) if abs(exponent - round(exponent)) < 1e-3 else None


@exact("ADD SUB")
def add(b: Builder, use: Use[o.AddOptions | o.SubOptions], x: Value, y: Value) -> Value:
    p, result, function = use.options, use.storage, use.kind.lower()
    require_quantized(NARROW, x, y, result)
    bounds = activation_levels(result, p.fused_activation_function)
    exponents = [exponent for tensor in (x, y, result) if (exponent := _power_of_two(tensor)) is not None]
    if x.dtype == np.int16 and p.pot_scale_int16 and len(exponents) == 3:  # then there are only shifts
        shifts = [exponents[2] - exponent for exponent in exponents[:2]]
        if min(shifts) != 0 or max(shifts) > 30:
            raise no_exact_form("scales that are powers of two, unless the result's is that of the coarser operand")
        terms = (
            fixed.rounding_shift_right(Integers(b, fixed.levels(b, t)), n) for t, n in zip((x, y), shifts, strict=True)
        )
        return fixed.saturated(b, b.map(function, *(term.value for term in terms)), result, bounds)
    bits = 15 if x.dtype == np.int16 else 20
    first, second, unit = _on_one_scale(b, x, y, bits)
    largest = (fixed.reach(x.storage) + fixed.reach(y.storage)) << (bits - 1)
    return fixed.scaled(b, b.map(function, first, second), Multiplier.of(unit / scale(result)), largest, result, bounds)


@exact("MUL")
def mul(b: Builder, use: Use[o.MulOptions], x: Value, y: Value) -> Value:
    result = use.storage
    require_quantized(NARROW, x, y, result)
    product, largest = b.mul(fixed.levels(b, x), fixed.levels(b, y)), fixed.reach(x.storage) * fixed.reach(y.storage)
    bounds = activation_levels(result, use.options.fused_activation_function)
    return fixed.scaled(b, product, Multiplier.of(scale(x) * scale(y) / scale(result)), largest, result, bounds)


@exact("SQUARED_DIFFERENCE")
def squared_difference(b: Builder, use: Plain, x: Value, y: Value) -> Value:
    require_quantized("int8", x, y, use.storage)
    first, second, unit = _on_one_scale(b, x, y, 7)
    difference, factor = b.sub(first, second), Multiplier.of(unit * unit / scale(use.storage))
    return fixed.scaled(b, b.mul(difference, difference), factor, storage=use.storage)


@exact("PRELU")
def prelu(b: Builder, use: Plain, x: Value, slope: Value) -> Value:
    result = use.storage
    require_quantized(BYTES, x, slope, result)
    given, largest = fixed.levels(b, x), fixed.reach(x.storage) * fixed.reach(slope.storage)
    kept = fixed.scaled(b, given, Multiplier.of(scale(x) / scale(result)), largest)
    product = b.mul(given, fixed.levels(b, slope))
    leaked = fixed.scaled(b, product, Multiplier.of(scale(x) * scale(slope) / scale(result)), largest)
    return fixed.saturated(b, b.select(b.map("less", given, 0), leaked, kept), result)


@exact("EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL")
def compare(b: Builder, use: Plain, x: Value, y: Value) -> Value:
    """Each side is first rounded to a multiple of 1/256."""
    require_quantized(BYTES, x, y)
    return b.map(use.kind.lower(), *(_widened(b, operand, 8, scale(operand)) for operand in (x, y)))


def _over_count(ratio: float, count: int) -> Array:
    """The fraction and the exponent of `ratio / count`. The fraction is divided as an integer."""
    (fraction, exponent), count = Multiplier.of(ratio), max(count, 1)
    shift = min(count.bit_length() - 1, 31 + int(exponent))
    return np.array([(fraction << shift) // count, exponent - shift], INT32)


@exact("MEAN SUM")
def mean(b: Builder, use: Use[o.ReducerOptions], x: Value, axes: Value) -> Value:
    result = use.storage
    require_quantized(NARROW, x, result)
    reduced = sorted({positive_axis(axis, x.rank) for axis in integers(b, axes)}) if x.rank else []
    count, ratio = math.prod(x.shape[axis] for axis in reduced), scale(x) / scale(result)
    total = b.apply(Reduce("sum", tuple(reduced)), x, storage=fixed.int32_storage(x)) if reduced else fixed.levels(b, x)
    divisor = count if use.kind == "MEAN" else 1
    if has_free(divisor):  # `Requantize` takes only a constant factor
        factor = b.from_extents(_over_count, [ratio, divisor], TensorType((2,), Storage(INT32)))
        levels = scaled_twice(b, b.reinterpret(total, None), b.item(factor, 0), b.item(factor, 1))
        y = fixed.saturated(b, levels, result)
    else:
        largest = math.inf if has_free(count) else int(count) * fixed.reach(x.storage)
        y = fixed.scaled(b, total, Multiplier(*_over_count(ratio, int(divisor))), largest, result)
    return y if use.options.keep_dims else b.squeeze(y, reduced)


@exact("L2_NORMALIZATION")
def l2_normalization(b: Builder, use: Use[o.L2NormOptions], x: Value) -> Value:
    """The result counts 128ths from the middle of its type, whatever it declares."""
    result = use.storage
    require_quantized(BYTES, x, result)
    if use.options.fused_activation_function:
        raise no_exact_form("a normalization with an activation")
    levels = Integers(b, fixed.levels(b, x))
    wide, square = levels.astype(INT64), (levels * levels).sum().astype(INT64).clip(1, 2**31 - 1)
    y = series.over_square_root(wide, square, 7) if x.dtype == np.int8 else series.over_square_root(wide * 128, square)
    return fixed.saturated(b, (y.astype(INT32) + (result.bounds[0] + 128 - fixed.zero_point(result))).value, result)


@exact("QUANTIZE")
def quantize(b: Builder, use: Plain, x: Value) -> Value:
    result = use.storage
    require_quantized(f"{NARROW} int32", result)
    if x.dtype == FLOAT32:
        return fixed.saturated(b, nearest_int32(b, b.div(x, scale(result))), result)
    require_quantized(f"{NARROW} int32", x)
    if scale(x) == scale(result):  # nothing is rounded
        return b.convert(x, result)
    factor = Multiplier.of(scale(x) / scale(result))
    return fixed.scaled(b, fixed.levels(b, x), factor, fixed.reach(x.storage), result)


@exact("DEQUANTIZE")
def dequantize(b: Builder, use: Plain, x: Value) -> Value:
    """A conversion would let the next layer read the levels, and so skip the rounding to float32."""
    require_quantized(NARROW, x)
    return b.mul(b.cast(fixed.levels(b, x), FLOAT32), scale(x))


@exact("CONCATENATION")
def concatenation(b: Builder, use: Use[o.ConcatenationOptions], first: Value, *rest: Value) -> Value:
    """Only uint8 parts may differ from the result. They are rescaled in float32."""
    result = use.storage
    if use.options.fused_activation_function:
        raise no_exact_form("a concatenation with an activation")

    def rescaled(x: Value) -> Value:
        require_quantized("uint8", x, result)
        ratio, zero = scale32(x) * (1 / scale32(result)), fixed.zero_point(x.storage)

        def function(levels: Array) -> Array:
            return fixed.round_away((levels + zero).astype(FLOAT32) * ratio + np.float32(-zero) * ratio)

        return tabulated(b, x, result, function)

    return movement.concatenation(b, use, *(x if x.storage == result else rescaled(x) for x in (first, *rest)))
