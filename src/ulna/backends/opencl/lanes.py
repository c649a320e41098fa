"""Scalars and vectors of OpenCL C, with the arithmetic that `codegen.formulas` is written in."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ulna.ir import BOOL, FLOAT16, FLOAT32, INT32, DType

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}


def c_type(dtype: DType, has_half: bool) -> str:
    """The type that holds a number in registers.

    A boolean is a mask of 32 equal bits. Formulas ask for float64 only to round the C library's functions
    alike everywhere; few GPUs have it, so they get float32.
    """
    if dtype.kind == "f":
        return "half" if dtype == FLOAT16 and has_half else "float"
    if dtype == BOOL:
        return "int"
    return ("u" if dtype.kind == "u" else "") + _INTEGERS[dtype.itemsize]


def literal(value: float, dtype: DType) -> str:
    if dtype.kind != "f":
        number = -bool(value) if dtype == BOOL else int(value)
        return f"{number}" if abs(number) < 2**31 else f"{number % 2**64}UL"
    if math.isfinite(value):
        return f"{float(np.float32(value))!r}f"
    if math.isnan(value):
        return "NAN"
    return "INFINITY" if value > 0 else "-INFINITY"


class Statements(Protocol):
    """What arithmetic needs of the kernel that it is written into."""

    def line(self, text: str) -> None: ...
    def type(self, dtype: DType, width: int = 1) -> str: ...
    def let(self, expression: object, dtype: DType, width: int = 1) -> Lanes: ...
    def constant(self, value: float, dtype: DType, width: int = 1) -> Lanes: ...
    def fail_if(self, condition: str, fault: int) -> None: ...
    def rounded_to_half(self, x: Lanes) -> Lanes: ...


@dataclass(frozen=True, eq=False)
class Lanes:
    """`width` numbers, named by `text`. Each operation adds a line to the kernel."""

    kernel: Statements
    text: str
    dtype: DType
    width: int

    has_float64 = False

    def __str__(self) -> str:
        return self.text

    @property
    def type(self) -> str:
        return self.kernel.type(self.dtype, self.width)

    def _new(self, expression: str, dtype: DType | None = None) -> Lanes:
        return self.kernel.let(expression, self.dtype if dtype is None else dtype, self.width)

    def _like(self, other: Lanes | float) -> Lanes:
        return other.spread(self.width) if isinstance(other, Lanes) else self.constant(other)

    def constant(self, value: float) -> Lanes:
        return self.kernel.constant(value, self.dtype, self.width)

    def assign(self, value: Lanes) -> None:
        self.kernel.line(f"{self} = {value};")

    # Lanes

    def spread(self, width: int) -> Lanes:
        """A scalar in each of `width` lanes."""
        if width == self.width:
            return self
        return Lanes(self.kernel, f"(({self.kernel.type(self.dtype, width)})({self}))", self.dtype, width)

    def lane(self, number: int) -> Lanes:
        return self if self.width == 1 else Lanes(self.kernel, f"{self}.s{number:x}", self.dtype, 1)

    def across(self, combine: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
        """All lanes combined into a scalar."""
        if self.width == 1:
            return self
        low, high = (Lanes(self.kernel, f"{self}.{half}", self.dtype, self.width // 2) for half in ("lo", "hi"))
        return combine(low, high).across(combine)

    # Arithmetic

    def _binary(self, symbol: str, other: Lanes | float) -> Lanes:
        return self._new(f"{self} {symbol} {self._like(other)}")

    def _wrapping(self, symbol: str, other: Lanes | float) -> Lanes:
        """Signed overflow is undefined in C, so integers are computed unsigned. A narrow scalar would become `int`."""
        if self.dtype.kind not in "iu":
            return self._binary(symbol, other)
        unsigned = self.kernel.type(np.dtype(f"u{self.dtype.itemsize}"), self.width)
        widening = "(uint)" if self.width == 1 and self.dtype.itemsize < 4 else ""
        result = f"{widening}as_{unsigned}({self}) {symbol} as_{unsigned}({self._like(other)})"
        return self._new(f"as_{self.type}(({unsigned})({result}))")

    def __add__(self, other: Lanes | float) -> Lanes:
        return self._wrapping("+", other)

    def __sub__(self, other: Lanes | float) -> Lanes:
        return self._wrapping("-", other)

    def __mul__(self, other: Lanes | float) -> Lanes:
        return self._wrapping("*", other)

    def __truediv__(self, other: Lanes | float) -> Lanes:
        return self._binary("/", other)

    def __mod__(self, other: Lanes | float) -> Lanes:
        return self._binary("%", other)

    def __and__(self, other: Lanes | int) -> Lanes:
        return self._binary("&", other)

    def __or__(self, other: Lanes | int) -> Lanes:
        return self._binary("|", other)

    def __xor__(self, other: Lanes | int) -> Lanes:
        return self._binary("^", other)

    def __lshift__(self, other: Lanes | int) -> Lanes:
        return self._binary("<<", other)

    def __rshift__(self, other: Lanes | int) -> Lanes:
        return self._binary(">>", other)

    def __neg__(self) -> Lanes:
        return self._new(f"-{self}") if self.dtype.kind == "f" else self.constant(0) - self

    def __invert__(self) -> Lanes:
        return self._new(f"~{self}")

    def abs(self) -> Lanes:
        return self.library("fabs") if self.dtype.kind == "f" else self._new(f"as_{self.type}(abs({self}))")

    def add_product(self, x: Lanes, y: Lanes) -> None:
        """`self += x * y`. Integer factors fit 24 bits, which GPUs multiply fastest."""
        x, y = self._like(x), self._like(y)
        self.kernel.line(f"{self} = mad24({x}, {y}, {self});" if self.dtype == INT32 else f"{self} += {x} * {y};")

    def library(self, name: str, *others: Lanes) -> Lanes:
        return self._new(f"{name}({', '.join(str(self._like(x)) for x in (self, *others))})")

    def native_exp2(self, series: object) -> None:
        return None

    def sqrt(self) -> Lanes:
        return self.library("sqrt")

    def floor(self) -> Lanes:
        return self.library("floor")

    def rounded(self) -> Lanes:
        return self.library("rint")

    # Comparison and choice

    def _compare(self, symbol: str, other: Lanes | float) -> Lanes:
        """Comparing scalars gives 1, and comparing vectors gives masks as wide as the elements."""
        test = f"{self} {symbol} {self._like(other)}"
        return self._new(f"-({test})" if self.width == 1 else f"convert_int{self.width}({test})", BOOL)

    def __lt__(self, other: Lanes | float) -> Lanes:
        return self._compare("<", other)

    def __le__(self, other: Lanes | float) -> Lanes:
        return self._compare("<=", other)

    def __gt__(self, other: Lanes | float) -> Lanes:
        return self._compare(">", other)

    def __ge__(self, other: Lanes | float) -> Lanes:
        return self._compare(">=", other)

    def equals(self, other: Lanes | float) -> Lanes:
        return self._compare("==", other)

    def select(self, if_true: Lanes, if_false: Lanes) -> Lanes:
        """A vector's mask must be as wide as the elements that it chooses from, as those are held in registers."""
        size = 4 if self.kernel.type(if_true.dtype) in ("float", "int") else if_true.dtype.itemsize
        mask = self if self.width == 1 or size == 4 else f"convert_{_INTEGERS[size]}{self.width}({self})"
        return self._new(f"{mask} ? {self._like(if_true)} : {self._like(if_false)}", if_true.dtype)

    def where(self, condition: str, otherwise: float) -> Lanes:
        """These lanes if a scalar condition holds, as the empty one does."""
        return self._new(f"{condition} ? {self} : {self.constant(otherwise)}") if condition else self

    def at_least(self, bound: Lanes | float) -> Lanes:
        return self._new(f"{self} < {self._like(bound)} ? {self._like(bound)} : {self}")

    def at_most(self, bound: Lanes | float) -> Lanes:
        return self._new(f"{self} > {self._like(bound)} ? {self._like(bound)} : {self}")

    def clamped(self, low: Lanes | float, high: Lanes | float) -> Lanes:
        return self._new(f"{self} > {self._like(low)} ? {self} : {self._like(low)}").at_most(high)

    def require(self, fault: int) -> None:
        self.kernel.fail_if(f"any(~{self})", fault)

    # Conversion

    def cast(self, dtype: DType) -> Lanes:
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return ~self.equals(0)
        source = self._new(f"-{self}", INT32) if self.dtype == BOOL else self
        if dtype == FLOAT16 and self.kernel.type(FLOAT16) != "half":
            return self.kernel.rounded_to_half(source.cast(FLOAT32))
        convert = f"convert_{self.kernel.type(dtype, self.width)}"
        if source.dtype.kind == "f" and dtype.kind != "f":  # NaN "should" become 0, and not every driver agrees
            return self._new(f"{convert}_sat({source.equals(source).select(source, source.constant(0))})", dtype)
        return self._new(f"{convert}({source})", dtype)

    def bitcast(self, dtype: DType) -> Lanes:
        return self._new(f"as_{self.kernel.type(dtype, self.width)}({self})", dtype)
