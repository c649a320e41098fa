"""Fixed-point arithmetic, as TOSA and TFLite's reference kernels have it, written in integer ops.

A *level* is a stored integer less its zero point. Levels are plain int32 here, and a real factor is a `Multiplier`.
"""

from __future__ import annotations

import math
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ulna.ir import INT32, INT64, Array, Quantization, Storage, Value
from ulna.ops import Builder, Reinterpret, constant
from ulna.ops.requantize import Requantize, Scaling
from ulna.records import record


def round_away(x: ArrayLike) -> Array:
    """To the nearest whole number with ties away from zero, as C's `round`."""
    whole = np.trunc(x)
    with np.errstate(invalid="ignore"):
        return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


class Multiplier(NamedTuple):
    """The factors `fractions * 2**(exponents - 31)`, where each fraction has 31 bits, or is 0."""

    fractions: Array
    exponents: Array

    @classmethod
    def of(cls, ratios: ArrayLike) -> Multiplier:
        """The nearest to `ratios`. Those under 2⁻³² become 0, and those from 2³⁰ up the greatest there is."""
        greatest = 2.0**30 - 0.5
        fractions, exponents = np.frexp(np.clip(np.asarray(ratios, np.float64), -greatest, greatest))
        whole = round_away(fractions * 2**31).astype(INT64)
        carries = whole == 2**31
        whole, exponents = whole >> carries, exponents.astype(INT64) + carries
        return cls(np.where(exponents < -31, 0, whole), np.where(exponents < -31, 0, exponents))

    def in_15_bits(self) -> Array:
        """The fractions as 16-bit kernels take them."""
        return np.minimum((self.fractions + 2**15) >> 16, 2**15 - 1)


def zero_point(storage: Storage) -> int:
    assert storage.quantization
    return storage.quantization.zero_point


def reach(storage: Storage) -> int:
    """The farthest that an element can be from its zero point."""
    assert storage.quantization
    (low, high), zeros = storage.bounds, storage.quantization.zero_points
    return max(high - int(zeros.min()), int(zeros.max()) - low)


def int32_storage(x: Value, unit: float = 1) -> Storage:
    """The int32 storage whose integers count levels of `x`, or `unit`s of one."""
    assert x.quantization
    return Storage(INT32, Quantization(x.quantization.scale * unit))


def levels(b: Builder, x: Value) -> Value:
    return b.reinterpret(b.convert(x, int32_storage(x)), None)


def saturated(b: Builder, x: Value, storage: Storage, bounds: tuple[int, int] | None = None) -> Value:
    """The levels `x` in `storage`, held within `bounds` if they are given."""
    return b.apply(Requantize(storage, bounds or storage.level_bounds), x)


def scaled(
    b: Builder,
    x: Value,
    factor: Multiplier | Array,
    largest: float = math.inf,
    storage: Storage | None = None,
    bounds: tuple[int, int] | None = None,
    *,
    once: bool = False,
) -> Value:
    """The int32 `x` times a `Multiplier` or a float64: see `Requantize`. With a `storage` it is `saturated` too.

    No element of `x` is of a size above `largest`.
    """
    scaling: Scaling
    if isinstance(factor, Multiplier):
        scaling, operands = "once" if once else "twice", [constant(numbers, INT32) for numbers in factor]
        growth = 2.0 ** factor.exponents.max(initial=0)
    else:
        scaling, operands, growth = "float64", [constant(factor, np.float64)], factor.max(initial=1)
    if storage and not bounds:
        bounds = storage.level_bounds
    op = Requantize(storage or Storage(INT32), bounds, scaling, has_headroom=bool(largest * growth < 2**29))
    return b.apply(op, x, *operands)


@record
class Integers:
    """A tensor of plain integers with NumPy's operators, so that one formula serves graphs and tables."""

    builder: Builder
    value: Value

    def _map(self, function: str, other: Integers | Array | int) -> Integers:
        operand = other.value if isinstance(other, Integers) else other
        return Integers(self.builder, self.builder.map(function, self.value, operand))

    def __add__(self, other: Integers | Array | int) -> Integers:
        return self._map("add", other)

    def __sub__(self, other: Integers | Array | int) -> Integers:
        return self._map("sub", other)

    def __rsub__(self, other: int) -> Integers:
        return Integers(self.builder, self.builder.sub(other, self.value))

    def __mul__(self, other: Integers | Array | int) -> Integers:
        return self._map("mul", other)

    def __and__(self, other: Integers | Array | int) -> Integers:
        return self._map("and", other)

    def __lshift__(self, other: Integers | Array | int) -> Integers:
        return self._map("shift_left", other)

    def __rshift__(self, other: Integers | Array | int) -> Integers:
        return self._map("shift_right", other)

    def over(self, divisor: int) -> Integers:
        """The quotient, rounded toward zero."""
        return self._map("div", divisor)

    def clip(self, low: int, high: int) -> Integers:
        return Integers(self.builder, self.builder.clamp(self.value, low, high))

    def astype(self, dtype: DTypeLike) -> Integers:
        return Integers(self.builder, self.builder.cast(self.value, dtype))

    def sum(self) -> Integers:
        """Along the last axis, which stays."""
        return Integers(self.builder, self.builder.reduce("sum", self.value, [-1]))

    def index_into(self, table: Array) -> Integers:
        """The entries of `table` at these places, as int32. A negative place counts from the end."""
        entries = self.builder.gather(constant(table), self.astype(INT32).value, 0)
        return Integers(self.builder, entries).astype(INT32)


IntegerTensor = TypeVar("IntegerTensor", Array, Integers)


def bit_length(x: IntegerTensor) -> IntegerTensor:
    """Of numbers from 1 to 2⁵³, as int64. It is in the exponent of the float64 that equals them."""
    if isinstance(x, np.ndarray):
        return np.asarray(np.frexp(x)[1], INT64)
    bits = x.builder.apply(Reinterpret(Storage(INT64)), x.astype(np.float64).value)
    return (Integers(x.builder, bits) >> 52) - 1022


def sign_mask(x: IntegerTensor) -> IntegerTensor:
    """-1 for a negative number, and 0 for any other."""
    return x >> 63


def rounding_shift_right(x: IntegerTensor, count: int) -> IntegerTensor:
    """`x / 2**count`, rounded with ties away from zero."""
    return (x + sign_mask(x) + (1 << (count - 1))) >> count if count else x


def doubling_high_mul(x: IntegerTensor, y: IntegerTensor | int, bits: int = 32) -> IntegerTensor:
    """The product of two fractions of `bits` bits, held in int64, rounded to as many with ties upward."""
    product: IntegerTensor = x * y
    return (product + (1 << (bits - 2))) >> (bits - 1)


def multiplied(x: IntegerTensor, factor: Multiplier) -> IntegerTensor:
    """What `scaled` gives for one factor, on int64."""
    fraction, exponent = (int(numbers.item()) for numbers in factor)
    return rounding_shift_right(doubling_high_mul(x << max(exponent, 0), fraction), max(-exponent, 0))
