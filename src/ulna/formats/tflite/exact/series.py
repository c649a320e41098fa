"""Functions of fixed-point numbers, rounded at each step as gemmlowp's are.

A number has `bits` bits, 16 or 32, and is held in an int64. Of those bits one is the sign and `integer_bits` are before
the point, so with none it is a fraction from -1 to just under 1.
"""

import math

import numpy as np

from ulna.ir import Array
from ulna.ops.compose.fixed_point import (
    Integers,
    IntegerTensor,
    bit_length,
    doubling_high_mul,
    rounding_shift_right,
    sign_mask,
)


def _constant(number: float, integer_bits: int, bits: int) -> int:
    """Those of 16 bits are rounded from those of 32."""
    return int(rounding_shift_right(np.array(round(number * 2 ** (31 - integer_bits))), 32 - bits))


def _one(bits: int) -> int:
    """The greatest fraction."""
    return (1 << (bits - 1)) - 1


def shifted_left(x: IntegerTensor, count: int, bits: int) -> IntegerTensor:
    """It saturates."""
    return (x << count).clip(-_one(bits) - 1, _one(bits))


def _exp_of_last_quarter(x: Array, bits: int) -> Array:
    """For fractions from -1/4 up to 0: Taylor's series about -1/8, to the fourth power."""
    first = x + (1 << (bits - 4))
    second = doubling_high_mul(first, first, bits)
    third, fourth = doubling_high_mul(second, first, bits), doubling_high_mul(second, second, bits)
    thirds = doubling_high_mul(rounding_shift_right(fourth, 2) + third, _constant(1 / 3, 0, bits), bits)
    at_centre = _constant(math.exp(-1 / 8), 0, bits)
    return np.minimum(
        at_centre + doubling_high_mul(first + rounding_shift_right(thirds + second, 1), at_centre, bits), _one(bits)
    )


def exp_of_negative(x: Array, integer_bits: int, bits: int) -> Array:
    """A fraction. Each bit of the whole quarters in `x` brings in a factor of its own."""
    point = bits - 1 - integer_bits
    quarter = 1 << (point - 2)
    rest = (x & (quarter - 1)) - quarter
    y, quarters = _exp_of_last_quarter(shifted_left(rest, integer_bits, bits), bits), rest - x
    for power in range(-2, min(integer_bits, 5)):
        factor = _constant(math.exp(-(2.0**power)), 0, bits)
        y = np.where((quarters >> (point + power)) & 1, doubling_high_mul(y, factor, bits), y)
    return np.where(x == 0, _one(bits), np.where(x < -32 << point, 0, y))


def _two_over_one_plus(x: IntegerTensor, bits: int) -> IntegerTensor:
    """With 2 integer bits, for a fraction that is not negative: three steps of Newton's method."""
    half = (x + (1 << (bits - 1))) >> 1
    y = doubling_high_mul(half, _constant(-32 / 17, 2, bits), bits) + _constant(48 / 17, 2, bits)
    for _ in range(3):
        error = (1 << (bits - 3)) - doubling_high_mul(half, y, bits)
        y = y + (doubling_high_mul(y, error, bits) << 2)
    return y


def one_over_one_plus(x: IntegerTensor, bits: int) -> IntegerTensor:
    return shifted_left(_two_over_one_plus(x, bits), 1, bits)


def logistic(x: Array, integer_bits: int, bits: int) -> Array:
    of_magnitude = one_over_one_plus(exp_of_negative(-np.abs(x), integer_bits, bits), bits)
    return np.where(x == 0, 1 << (bits - 2), np.where(x > 0, of_magnitude, _one(bits) - of_magnitude))


def tanh(x: Array, integer_bits: int, bits: int) -> Array:
    of_double = exp_of_negative(-np.abs(x), integer_bits + 1, bits)
    return np.sign(x) * shifted_left(_two_over_one_plus(of_double, bits) - (1 << (bits - 3)), 2, bits)


def inverse_square_root(x: IntegerTensor) -> tuple[IntegerTensor, IntegerTensor]:
    """For a positive int32, a fraction of 32 bits and how far a product with it must then be shifted right."""
    pairs = (bit_length(x) - 28) >> 1  # of bits, by which it is brought to between 2²⁷ and 2²⁹
    near_one = (x << _positive_part(0 - pairs * 2)) >> _positive_part(pairs * 2)
    half, y = rounding_shift_right(near_one >> 1, 1), near_one * 0 + 2**28
    for _ in range(5):  # Newton's method, with 3 integer bits
        cube = shifted_left(doubling_high_mul(doubling_high_mul(y, y), y), 6, 32)
        y = shifted_left(doubling_high_mul(y, 3 << 27) - doubling_high_mul(half, cube), 3, 32)
    shift = pairs + 11
    fraction = doubling_high_mul(y, _constant(math.sqrt(0.5), 0, 32)) << _positive_part(0 - shift)
    is_one = (2 - x).clip(0, 1)
    return fraction + (_one(32) - fraction) * is_one, _positive_part(shift)


def _positive_part(count: IntegerTensor) -> IntegerTensor:
    return count.clip(0, 63)


def over_square_root(x: Integers, square: Integers, bits: int = 0) -> Integers:
    """`x * 2**bits / sqrt(square)`, rounded twice as any product with a multiplier is."""
    fraction, shift = inverse_square_root(square)
    left, shift = _positive_part(bits - shift), _positive_part(shift - bits)
    upper = doubling_high_mul(x << left, fraction)
    ties_away = sign_mask(upper) * shift.clip(0, 1)
    return ((((upper + ties_away) << 1) >> shift) + 1) >> 1
