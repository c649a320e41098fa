"""float32 powers without a call of the C library, so that they vectorise.

`x ** y` is `2 ** (y * log2(x))`. That exponent can reach 150, and its absolute error is the result's relative error,
so it is computed in float64. The result is then within 1e-9 before it is rounded, and exact powers come out exact.
"""

import math

from ulna.codegen.scalar import S
from ulna.codegen.transcendentals import mantissa_and_exponent, polynomial, twice_atanh
from ulna.ir import FLOAT64, INT32, INT64

_EXP2 = [math.log(2) ** k / math.factorial(k) for k in range(10)]
_FARTHEST_EXPONENT = 200
"""Beyond it, a float32 is 0 or infinite."""
_MAGIC_EXPONENT_BIAS = 1.5 * 2**52 + 1023
"""Added to a float64, it leaves the nearest whole number in the low bits, biased as an exponent is."""


def _log2(magnitude: S) -> S:
    mantissa, exponent = (part.cast(FLOAT64) for part in mantissa_and_exponent(magnitude))
    finite = twice_atanh((mantissa - 1) / (mantissa + 1), 7) * math.log2(math.e) + exponent
    special = magnitude.equals(0).select(magnitude.constant(-math.inf), magnitude).cast(FLOAT64)
    return ((magnitude > 0) & (magnitude < math.inf)).select(finite, special)


def _exp2(x: S) -> S:
    x = x.at_least(-_FARTHEST_EXPONENT).at_most(_FARTHEST_EXPONENT)
    shifted = x + _MAGIC_EXPONENT_BIAS
    return polynomial(x - (shifted - _MAGIC_EXPONENT_BIAS), _EXP2) * (shifted.bitcast(INT64) << 52).bitcast(FLOAT64)


def _is_whole(x: S) -> S:
    return x.rounded().equals(x)


def power(x: S, y: S) -> S:
    """With the special cases of C's `pow`."""
    if x.dtype == FLOAT64 or not x.has_float64:
        return x.library("pow", y)
    magnitude = _exp2(_log2(x.abs()) * y.cast(FLOAT64)).cast(x.dtype)
    is_odd = _is_whole(y) & ~_is_whole(y * 0.5)
    signed = ((x.bitcast(INT32) < 0) & is_odd).select(-magnitude, magnitude)
    is_complex = (x < 0) & (x > -math.inf) & ~_is_whole(y)
    is_one = y.equals(0) | x.equals(1) | (x.equals(-1) & y.abs().equals(math.inf))
    return is_one.select(x.constant(1), is_complex.select(x.constant(math.nan), signed))
