"""The scaling in `Requantize`, as terms on 32-bit lanes. The kernel supplies these:

    multiply_high(x, m)        (x * m) >> 32
    multiply_doubling(x, m)    (x * m + 2**30) >> 31, which is Arm's `sqrdmulh`
    rounding_shift(x, -n)      (x + 2**(n - 1)) >> n, which is Arm's `srshl`
    truncate(x)                a float, of which the whole part is known to fit

The middle two round twice as the definition does, but for the ties of negative numbers. Where they are no
instructions, and `x` has two bits to spare, one plain shift does both roundings:

    upper = multiply_high(x << 2, m)          one bit more than `multiply_doubling` keeps
    result = (upper + 1 + 2**n) >> (n + 1)    the 1 is the first rounding, and 2**n the second
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ulna.ir import FLOAT64, INT32, Array, DType
from ulna.ops.requantize import Requantize

FIXED_POINT_TERMS = ("multiply_high", "multiply_doubling", "rounding_shift")

_LONGEST_SHIFT = 29
"""A longer one leaves nothing of a number that has two bits to spare."""


class Terms(Protocol):
    def term(self, op: str, dtype: DType, *args: int) -> int: ...
    def map(self, op: str, *args: int) -> int: ...
    def cast(self, term: int, dtype: DType) -> int: ...
    def data(self, numbers: Array | float, dtype: DType) -> int: ...


def scaled(b: Terms, op: Requantize, x: int, factor: Sequence[Array], has_instructions: bool) -> int:
    keeps_negatives = not op.bounds or op.bounds[0] < 0  # otherwise their ties may go either way
    if op.scaling == "float64":
        return _in_float64(b, x, factor[0], op.has_headroom, keeps_negatives)
    fractions, exponents = factor
    if op.scaling == "once":
        upper = b.map("multiply_high", x, _numbers(b, fractions))
        return _shifted(b, upper, _numbers(b, 1 << (-exponents - 2)), -exponents - 1)
    rounded_twice = _in_one_shift if op.has_headroom and not has_instructions else _in_two_steps
    return rounded_twice(b, x, fractions, exponents, keeps_negatives)


def _numbers(b: Terms, numbers: Array | int) -> int:
    """One for each channel, or a single one if they are all equal."""
    array = np.asarray(numbers)
    return b.data(array if np.ptp(array) else array.flat[0], INT32)


def _shifted(b: Terms, x: int, nudge: int, counts: Array | int) -> int:
    return b.map("unchecked_shift_right", b.map("add", x, nudge), _numbers(b, counts))


def _in_float64(b: Terms, x: int, factors: Array, fits: bool, keeps_negatives: bool) -> int:
    """The product is counted in whole halves, which is all that rounding needs to know."""
    real = b.map("mul", b.cast(x, FLOAT64), b.data(2 * factors, FLOAT64))
    if not fits:
        real = b.map("clamped", real, b.data(-(2**30), FLOAT64), b.data(2**30, FLOAT64))
    halves, nudge = b.term("truncate", INT32, real), _numbers(b, 1)
    return _shifted(b, halves, b.map("by_sign", halves, _numbers(b, 0), nudge) if keeps_negatives else nudge, 1)


def _in_two_steps(b: Terms, x: int, fractions: Array, exponents: Array, keeps_negatives: bool) -> int:
    left, right = np.maximum(exponents, 0), np.maximum(-exponents, 0)
    if left.any():
        x = b.map("unchecked_shift_left", x, _numbers(b, left))
    upper = b.map("multiply_doubling", x, _numbers(b, fractions))
    if not right.any():
        return upper
    if keeps_negatives:  # with 1 less, a tie goes down
        sign = b.map("sign_mask", upper)
        upper = b.map("add", upper, sign if right.all() else b.map("and", sign, _numbers(b, -np.sign(right))))
    return b.map("rounding_shift", upper, _numbers(b, -right))


def _in_one_shift(b: Terms, x: int, fractions: Array, exponents: Array, keeps_negatives: bool) -> int:
    left, right = np.maximum(exponents, 0), np.clip(-exponents, 0, _LONGEST_SHIFT)
    fractions = np.where(-exponents > _LONGEST_SHIFT, 0, fractions)
    shifted = b.map("unchecked_shift_left", x, _numbers(b, left + 2))
    upper = b.map("multiply_high", shifted, _numbers(b, fractions))
    nudges = (1 << right) | 1
    nudge = _numbers(b, nudges)
    if keeps_negatives and right.any():
        nudge = b.map("by_sign", x, _numbers(b, nudges - 2 * np.sign(right)), nudge)
    return _shifted(b, upper, nudge, right + 1)
