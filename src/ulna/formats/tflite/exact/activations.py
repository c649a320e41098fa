"""Functions of one quantized operand. Most are a table of every result, which is worked out as the kernel would."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from ulna.formats.tflite import options as o
from ulna.formats.tflite.exact.operands import (
    BYTES,
    NARROW,
    clamp_levels,
    no_exact_form,
    piecewise_linear,
    require_quantized,
    scale,
    scale32,
    tabulated,
)
from ulna.formats.tflite.exact.registry import exact
from ulna.formats.tflite.exact.series import inverse_square_root, shifted_left
from ulna.formats.tflite.operators.elementwise import RELU_BOUNDS
from ulna.formats.tflite.operators.registry import Plain, Use
from ulna.ir import FLOAT32, INT32, Array, Storage, Value
from ulna.ops import FUNCTIONS, Builder
from ulna.ops.compose import fixed_point as fixed
from ulna.ops.compose.fixed_point import Multiplier, doubling_high_mul, round_away, rounding_shift_right


def _rounded(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """A float32 function of the C library's. NumPy's own are less accurate, and differ from CPU to CPU."""
    return lambda x: function(x.astype(np.float64)).astype(FLOAT32)


_exp = _rounded(np.exp)


def _sampled(b: Builder, x: Value, result: Storage, function: Callable[[Array], Array]) -> Value:
    require_quantized(BYTES, x, result)
    step, reciprocal = scale32(x), 1 / scale32(result)
    return tabulated(b, x, result, lambda levels: round_away(function(levels.astype(FLOAT32) * step) * reciprocal))


def _interpolated(b: Builder, x: Value, result: Storage, function: Callable[[Array], Array]) -> Value:
    require_quantized("int16", x, result)
    low, high = (scale32(x) * level for level in x.storage.level_bounds)
    least, greatest = (scale32(result) * level for level in result.level_bounds)
    return tabulated(b, x, result, lambda _: piecewise_linear(function, low, high, 2**16 / (greatest - least)))


@exact("EXP LOG")
def exp_or_log(b: Builder, use: Plain, x: Value) -> Value:
    """A logarithm that is not defined is the result's least number."""
    require_quantized(NARROW, x, use.storage)
    least = scale32(use.storage) * use.storage.level_bounds[0]
    function = _exp if use.kind == "EXP" else lambda x: np.where(x > 0, _rounded(np.log)(x), least)
    return (_interpolated if x.dtype == np.int16 else _sampled)(b, x, use.storage, function)


@exact("RSQRT")
def rsqrt(b: Builder, use: Plain, x: Value) -> Value:
    """0 gives the result's greatest number. So does a negative one, at which LiteRT would stop."""
    result = use.storage
    require_quantized("int8 int16", x, result)
    _, greatest = result.level_bounds
    if x.dtype == np.int16:
        return _interpolated(b, x, result, lambda x: np.where(x > 0, 1 / np.sqrt(x), scale32(result) * greatest))

    def function(levels: Array) -> Array:
        fraction, shift = inverse_square_root(np.maximum(levels, 1))
        with_20_bits = doubling_high_mul(2**20 >> shift, fraction)
        factor = Multiplier.of(2.0**-20 / (math.sqrt(scale(x)) * scale(result)))
        return np.where(levels > 0, fixed.multiplied(with_20_bits, factor), greatest)

    return tabulated(b, x, result, function)


@exact("SQRT")
def sqrt(b: Builder, use: Plain, x: Value) -> Value:
    """The kernel rounds down."""
    require_quantized("int8 int16", x, use.storage)
    step, result_step = scale32(x), scale32(use.storage)
    return tabulated(b, x, use.storage, lambda levels: np.trunc(np.sqrt(levels.astype(FLOAT32) * step) / result_step))


@exact("ELU")
def elu(b: Builder, use: Plain, x: Value) -> Value:
    return _sampled(b, x, use.storage, lambda x: np.where(x < 0, _rounded(np.expm1)(x), x))


@exact("GELU")
def gelu(b: Builder, use: Use[o.GeluOptions], x: Value) -> Value:
    function = FUNCTIONS["gelu_tanh" if use.options.approximate else "gelu"].reference
    return _sampled(b, x, use.storage, _rounded(function))


@cache
def _logistic_knots() -> Array:
    """`65536 * logistic(i / 24)`, each raised by half of what a chord to the next knot falls short."""
    here, middle, following = (65536 / (1 + np.exp(-(np.arange(256) + step) / 24)) for step in (0, 0.5, 1))
    knots = np.rint(here + (middle - (here + following) / 2) / 2).astype(np.int64)
    knots[-1] = 65535
    return knots


def _between_knots(x: Array, bits: int, limit: int) -> Array:
    """Knots lie `2**bits` apart, and the result has as many more bits. Past the last knot it is `limit`."""
    knots, place = _logistic_knots(), np.minimum(x >> bits, 254)
    within = (knots[place] << bits) + (x & ((1 << bits) - 1)) * (knots[place + 1] - knots[place])
    return np.where(x >> bits >= 255, limit, within)


def _in_table_units(levels: Array, step: float, exponents: tuple[int, ...]) -> Array:
    """As counts of 1/12288. A `step` near 2 to one of the `exponents` is taken to be just that."""
    exponent = math.log2(step)
    if round(exponent) in exponents and abs(exponent - round(exponent)) < 1e-3:
        return (levels * 3) << (round(exponent) + 12)
    multiplier, shift = step * 12288, 0
    while multiplier <= 32767 / 2 and shift <= 30:
        multiplier, shift = 2 * multiplier, shift + 1
    return (levels * int(min(multiplier, 2**31 - 1)) + ((1 << shift) >> 1)) >> shift


@exact("LOGISTIC TANH")
def logistic_or_tanh(b: Builder, use: Plain, x: Value) -> Value:
    if x.dtype != np.int16:
        return _sampled(b, x, use.storage, _rounded(np.tanh) if use.kind == "TANH" else lambda x: 1 / (1 + _exp(-x)))
    require_quantized("int16", x, use.storage)

    def logistic(levels: Array) -> Array:
        units = _in_table_units(levels, scale(x), (-12,))
        of_magnitude = _between_knots(np.abs(units), 9, 32767 << 10)
        return (np.where(units >= 0, of_magnitude, 2**25 - 1 - of_magnitude) + 2**9) >> 10

    def tanh(levels: Array) -> Array:
        units = _in_table_units(levels, scale(x), (-12, -11))
        of_magnitude = _between_knots(np.abs(units), 8, 65535 << 8) - 2**23
        return (np.where(units >= 0, of_magnitude, -1 - of_magnitude) + 2**7) >> 8

    return tabulated(b, x, use.storage, tanh if use.kind == "TANH" else logistic)


def _rescaled(b: Builder, x: Value, levels: Value, result: Storage, bounds: tuple[int, int] | None = None) -> Value:
    if scale(x) == scale(result):
        return fixed.saturated(b, levels, result, bounds)
    return fixed.scaled(b, levels, Multiplier.of(scale(x) / scale(result)), fixed.reach(x.storage), result, bounds)


@exact(" ".join(RELU_BOUNDS))
def relu(b: Builder, use: Plain, x: Value) -> Value:
    require_quantized(NARROW, x, use.storage)
    return _rescaled(b, x, fixed.levels(b, x), use.storage, clamp_levels(use.storage, *RELU_BOUNDS[use.kind]))


@exact("ABS")
def absolute(b: Builder, use: Plain, x: Value) -> Value:
    require_quantized("int8 int16", x, use.storage)
    return _rescaled(b, x, b.map("abs", fixed.levels(b, x)), use.storage)


@exact("LEAKY_RELU")
def leaky_relu(b: Builder, use: Use[o.LeakyReluOptions], x: Value) -> Value:
    result = use.storage
    require_quantized(NARROW, x, result)
    if not math.isfinite(use.options.alpha):
        raise no_exact_form(f"a slope of {use.options.alpha}")
    kept = Multiplier.of(scale(x) / scale(result))
    leaked = Multiplier.of(scale(x) * use.options.alpha / scale(result))
    return tabulated(b, x, result, lambda n: np.where(n >= 0, fixed.multiplied(n, kept), fixed.multiplied(n, leaked)))


@exact("HARD_SWISH")
def hard_swish(b: Builder, use: Plain, x: Value) -> Value:
    """`x` times a gate from 0 to 1, both as fractions of 16 bits."""
    require_quantized(BYTES, x, use.storage)
    step = scale32(x) / 128
    to_result, to_gate = Multiplier.of(step / scale32(use.storage)), Multiplier.of(step / np.float32(3 / 32768))
    if to_result.exponents > 0:
        raise no_exact_form("a result whose scale is under 1/128 of the operand's")

    def function(levels: Array) -> Array:
        wide, exponent = levels << 7, int(to_gate.exponents)
        ramp = doubling_high_mul(shifted_left(wide, max(exponent - 1, 0), 16), to_gate.in_15_bits(), 16)
        ramp = shifted_left(ramp, 1, 16) if exponent > 0 else rounding_shift_right(ramp, -exponent)
        product = ((ramp + 2**15) >> 1) * doubling_high_mul(wide, to_result.in_15_bits(), 16)
        return rounding_shift_right(np.trunc(product / 2**15).astype(INT32), -int(to_result.exponents))

    return tabulated(b, x, use.storage, function)
