"""Softmax: a table of exponentials, and one reciprocal for each row."""

from functools import cache

import numpy as np

from ulna.formats.tflite import options as o
from ulna.formats.tflite.exact import series
from ulna.formats.tflite.exact.operands import NARROW, no_exact_form, piecewise_linear, require_quantized, scale
from ulna.formats.tflite.exact.registry import exact
from ulna.formats.tflite.operators.registry import Use
from ulna.ir import INT32, INT64, Array, Storage, Value
from ulna.ops import Builder, Reduce
from ulna.ops.checks import require
from ulna.ops.compose import fixed_point as fixed
from ulna.ops.compose.fixed_point import Integers, Multiplier, doubling_high_mul, rounding_shift_right


def _exponentials(beta: float, step: float) -> Array:
    """Fractions of 32 bits, for each count of levels below the row's greatest. Those that would overflow are 0."""
    fraction, exponent = Multiplier.of(beta * step * 2**25)  # half the factor, which may be up to 2³¹
    shift, below = int(exponent) + 1, np.arange(256)
    if shift < 0:
        raise no_exact_form(f"a beta of {beta} with a scale of {step}")
    fits = below <= (31 << 26) >> shift
    return (fits * series.exp_of_negative(doubling_high_mul((-below * fits) << shift, fraction), 5, 32)).astype(INT32)


def _softmax_8_bit(below: Integers, beta: float, step: float, bits: int) -> Integers:
    """The result counts `2**-bits`. The sum has 12 integer bits."""
    exponentials = below.index_into(_exponentials(beta, step)).astype(INT64)
    total = ((exponentials + 2**11) >> 12).sum()
    length = fixed.bit_length(total)
    reciprocal = series.one_over_one_plus(((total << 32) >> length) - 2**31, 32)
    shift = length + (11 - bits)
    return (((doubling_high_mul(exponentials, reciprocal) >> (shift - 1)) + 1) >> 1).astype(INT32)


@cache
def _tables_for_16_bits() -> tuple[Array, Array]:
    """As fractions of 16 bits: `exp(x)` from -10 to 0, and `1 / (1 + x)` from 0 to 1."""
    return piecewise_linear(np.exp, -10.0, 0.0, 2.0**15), piecewise_linear(lambda x: 1 / (1 + x), 0.0, 1.0, 2.0**15)


def _softmax_16_bit(below: Integers, beta: float, step: float) -> Integers:
    b, (exponentials_table, reciprocals) = below.builder, _tables_for_16_bits()
    factor = Multiplier.of(step * beta / (10 / 65535))
    distances = Integers(b, fixed.scaled(b, (0 - below).value, factor, 65535))
    exponentials = (distances + 65535).clip(0, 65535).index_into(exponentials_table)
    total = exponentials.astype(INT64).sum()
    length = fixed.bit_length(total)
    near_one = rounding_shift_right((total << 31) >> length, 14)
    reciprocal = (near_one - 65536).clip(0, 65535).index_into(reciprocals)
    return (((exponentials * reciprocal) >> (length.astype(INT32) - 2)) + 1) >> 1


@exact("SOFTMAX")
def softmax(b: Builder, use: Use[o.SoftmaxOptions], x: Value) -> Value:
    """The kernels take no notice of the result's scale and zero point."""
    result, beta = use.storage, use.options.beta
    require_quantized(NARROW, x)
    require_quantized(NARROW if x.dtype.itemsize == 1 else "int16", result)
    require(x.rank, "a scalar has no softmax")
    if not 0 < beta < np.inf:
        raise no_exact_form(f"a beta of {beta}")
    greatest = b.apply(Reduce("max", (x.rank - 1,)), x, storage=Storage(x.dtype, x.quantization))
    below = Integers(b, b.sub(fixed.levels(b, greatest), fixed.levels(b, x)))
    if x.dtype == np.int16:
        stored = _softmax_16_bit(below, beta, scale(x))
    else:
        stored = _softmax_8_bit(below, beta, scale(x), 8 * result.dtype.itemsize) + result.bounds[0]
    return fixed.saturated(b, (stored - fixed.zero_point(result)).value, result)
