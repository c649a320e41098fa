"""float32 exponentials, logarithms and the activations made of them, as polynomials.

Unlike calls of the C library they vectorise, and give the same bits on every machine. Each is within a few units in
the last place or, in the tails of sigmoid and GELU, within 3e-7.

All start with a range reduction. For `exp`, x = n·ln 2 + r with a whole n, so that exp(x) = 2ⁿ·exp(r). A short
polynomial gives exp(r), since |r| ≤ ln 2 / 2, and 2ⁿ is n + 127 shifted into a float's exponent field.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from ulna.codegen.scalar import S
from ulna.codegen.terms import MAGIC_BIAS, MAGIC_BIAS_BITS
from ulna.ir import FLOAT32, FLOAT64, INT32

# Minimax fits: (exp(r) - 1 - r) / r² for |r| <= ln(2) / 2, and -ln(erfc(x)) / x for x in [0, 4].
_EXP = (0.500000006, 0.166665428, 0.0416662815, 0.00836660632, 0.00139464852)
_ERFC = (
    1.12837921,
    0.636616491,
    0.102814446,
    -0.0193218136,
    2.05848851e-4,
    1.2516536e-3,
    -3.80968643e-4,
    4.07036702e-5,
)
# Shorter fits, for formulas that need only a small absolute error: 2**f for |f| <= 1/2, and log2 of the normal
# distribution's upper tail on [0, 5.7].
_EXP2 = (1, 0.693146978, 0.24022242, 0.0555073376, 0.00967151798, 0.00132647423)
_TAIL = (-1, -1.15112184, -0.459041521, -0.0530276584, 0.00782349973, -6.89340102e-4, 2.38614799e-5)
_LN2_HIGH = 0.693359375  # few enough bits that its multiples are exact


def polynomial(x: S, coefficients: Sequence[float]) -> S:
    total = x.constant(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _split_exp(x: S) -> tuple[S, S]:
    """`n` and `fraction` such that `exp(x) = 2**n * (1 + fraction)`. `n` comes with `MAGIC_BIAS_BITS` added."""
    shifted = x * math.log2(math.e) + MAGIC_BIAS
    n = shifted - MAGIC_BIAS
    r = x - n * _LN2_HIGH - n * (math.log(2) - _LN2_HIGH)
    return shifted.bitcast(INT32), polynomial(r, _EXP) * (r * r) + r


def _power_of_two(n: S) -> S:
    """The shift drops a magic bias, if `n` has one."""
    return ((n + 127) << 23).bitcast(FLOAT32)


def _expm1(x: S) -> S:
    """For `abs(x) <= 87`."""
    n, fraction = _split_exp(x)
    power = _power_of_two(n)
    return power * fraction + (power - 1)


def _exp2(x: S) -> S:
    """For `x` from -127, which gives 0, to 128, which gives infinity."""
    shifted = x + (MAGIC_BIAS + 127)  # its low bits are the biased exponent of the nearest power of two
    whole = shifted - (MAGIC_BIAS + 127)
    fraction_power = polynomial(x - whole, _EXP2)
    return fraction_power * (shifted.bitcast(INT32) << 23).bitcast(FLOAT32)


def exp(x: S) -> S:
    """Two factors reach both infinity and the subnormal numbers."""
    n, fraction = _split_exp(x.at_least(-104).at_most(89))
    n = n - MAGIC_BIAS_BITS
    half = n >> 1
    return (fraction + 1) * _power_of_two(half) * _power_of_two(n - half)


def exp_of_negative(x: S) -> S:
    """For `x <= 0`. What would be subnormal, and slow to compute with, is 0."""
    return _exp2((x * math.log2(math.e)).at_least(-127))


def _with_sign_of(magnitude: S, x: S) -> S:
    return (magnitude.bitcast(INT32) | (x.bitcast(INT32) & -(2**31))).bitcast(FLOAT32)


def tanh(x: S) -> S:
    grown = _expm1((x.abs() * 2).at_most(20))
    return _with_sign_of(grown / (grown + 2), x)


def _times_sigmoid(factor: S, x: S) -> S:
    if x.dtype == FLOAT64:
        return factor / ((-x).library("exp") + 1)
    exponent = x * -math.log2(math.e)
    power = exponent.native_exp2(partial(polynomial, coefficients=_EXP2)) or _exp2(exponent.at_least(-127).at_most(128))
    return factor / (power + 1)


def sigmoid(x: S) -> S:
    return _times_sigmoid(x.constant(1), x)


def swish(x: S) -> S:
    return _times_sigmoid(x, x)


def erf(x: S) -> S:
    magnitude = x.abs().at_most(4)
    return _with_sign_of(_expm1(-(polynomial(magnitude, _ERFC) * magnitude)).abs(), x)


def gelu(x: S) -> S:
    if x.dtype == FLOAT64:
        return x * 0.5 * ((x * math.sqrt(0.5)).library("erf") + 1)
    magnitude = x.abs().at_most(5.7)
    return x.at_least(0) - magnitude * _exp2(polynomial(magnitude, _TAIL))


def gelu_tanh(x: S) -> S:
    return _times_sigmoid(x, x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))


def twice_atanh(s: S, terms: int) -> S:
    """`log((1 + s) / (1 - s))`, for small `s`."""
    return polynomial(s * s, [2 / (2 * k + 1) for k in range(terms)]) * s


def mantissa_and_exponent(x: S) -> tuple[S, S]:
    """Of a positive number. The mantissa is between √½ and √2, so its logarithm is a short series."""
    subnormal = x < 2.0**-126
    bits = subnormal.select(x * 2.0**24, x).bitcast(INT32)
    n = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> 23
    return (bits - (n << 23)).bitcast(FLOAT32), subnormal.select(n - 24, n).cast(FLOAT32)


def log(x: S) -> S:
    mantissa, exponent = mantissa_and_exponent(x)
    result = exponent * math.log(2) + twice_atanh((mantissa - 1) / (mantissa + 1), 5)
    special = x.equals(0).select(x.constant(-math.inf), (x < 0).select(x.constant(math.nan), x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def softplus(x: S) -> S:
    if x.dtype == FLOAT64:
        return x.at_least(0) + (-x.abs()).library("exp").library("log1p")
    small = exp(-x.abs())
    return x.at_least(0) + twice_atanh(small / (small + 2), 7)


def elu(x: S, alpha: S) -> S:
    below = x.library("expm1") if x.dtype == FLOAT64 else _expm1(x.at_least(-87).at_most(0))
    return (x < 0).select(below * alpha, x)
