"""TOSA programs as expressions: each tensor holds the operator that computes it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ulna.errors import UnsupportedError
from ulna.ir import BOOL, FLOAT32, INT8, Array, DType, Shape, with_rank
from ulna.ops.checks import broadcast
from ulna.ops.families import with_item

SHAPE: DType = np.dtype(np.int64)
"""TOSA 1.0 has no 64-bit tensors, so this type is free to mark its `shape_t` operands."""
MAX_RANK = 6

Term: TypeAlias = "Tensor | Array | float"

_PREDICATES = {"EQUAL", "GREATER", "GREATER_EQUAL"}


def expect(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


@dataclass(frozen=True, eq=False)
class Tensor:
    """The result of `operator`; without one, an input. Arithmetic broadcasts as in NumPy."""

    shape: Shape
    dtype: DType
    operator: str = ""
    operands: tuple[Tensor, ...] = field(default=(), repr=False)
    attributes: dict[str, object] = field(default_factory=dict)
    """Named as in the specification. A string is a member of an enumeration."""
    data: Array | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        expect(self.rank <= MAX_RANK, f"TOSA allows {MAX_RANK} axes, and this needs {self.rank}")
        expect(self.dtype == SHAPE or min(self.shape, default=1) > 0, "TOSA has no empty tensors")

    @property
    def rank(self) -> int:
        return len(self.shape)

    def apply(
        self,
        operator: str,
        *others: Tensor,
        shape: Iterable[int] | None = None,
        dtype: DType | None = None,
        **attributes: object,
    ) -> Tensor:
        """An operator whose first operand is this tensor. By default the result has the same type."""
        extents = self.shape if shape is None else tuple(shape)
        return Tensor(extents, self.dtype if dtype is None else dtype, operator, (self, *others), attributes)

    def like(self, term: Term) -> Tensor:
        return term if isinstance(term, Tensor) else constant(term, self.dtype)

    def combine(self, operator: str, other: Term, *extra: Tensor, **attributes: object) -> Tensor:
        shape, (x, y) = _same_rank(self, self.like(other))
        return x.apply(operator, y, *extra, shape=shape, dtype=BOOL if operator in _PREDICATES else None, **attributes)

    def __add__(self, other: Term) -> Tensor:
        return self.combine("ADD", other)

    def __sub__(self, other: Term) -> Tensor:
        return self.combine("SUB", other)

    def __gt__(self, other: Tensor | float) -> Tensor:
        return self.combine("GREATER", other)

    def __ge__(self, other: Term) -> Tensor:
        return self.combine("GREATER_EQUAL", other)

    def equals(self, other: Term) -> Tensor:
        return self.combine("EQUAL", other)

    def maximum(self, other: Term) -> Tensor:
        return self.combine("MAXIMUM", other, nan_mode="PROPAGATE")

    def minimum(self, other: Term) -> Tensor:
        return self.combine("MINIMUM", other, nan_mode="PROPAGATE")

    def __lt__(self, other: Tensor | float) -> Tensor:
        return self.like(other) > self

    def __mul__(self, other: Term) -> Tensor:
        return self.combine("MUL", other, constant([0], INT8))

    def __truediv__(self, other: Term) -> Tensor:
        """Integers divide toward zero."""
        if self.dtype == FLOAT32:
            return self * self.like(other).apply("RECIPROCAL")
        return self.combine("INTDIV", other)

    def __neg__(self) -> Tensor:
        return self.apply("NEGATE", self.like(np.zeros(1)), self.like(np.zeros(1)))

    def _logical(self, name: str) -> str:
        return f"LOGICAL_{name}" if self.dtype == BOOL else f"BITWISE_{name}"

    def __invert__(self) -> Tensor:
        return self.apply(self._logical("NOT"))

    def __and__(self, other: Term) -> Tensor:
        return self.combine(self._logical("AND"), other)

    def __or__(self, other: Term) -> Tensor:
        return self.combine(self._logical("OR"), other)

    def __xor__(self, other: Term) -> Tensor:
        return self.combine(self._logical("XOR"), other)

    def where(self, condition: Tensor, otherwise: Term) -> Tensor:
        """These elements where `condition` holds."""
        shape, (condition, x, y) = _same_rank(condition, self, self.like(otherwise))
        return condition.apply("SELECT", x, y, shape=shape, dtype=self.dtype)

    def requiring(self, condition: Tensor, stand_in: int) -> Tensor:
        """These int32 elements, in a program whose result is undefined unless `condition` holds for all.

        The reference model crashes on some undefined operands, but it reports a shift by 32 and goes on.
        """
        zero = self.like(0)
        return self.where(condition, stand_in) + zero.combine("LOGICAL_LEFT_SHIFT", zero.where(condition, 32))

    def clamp(self, low: float, high: float, nan_mode: str = "PROPAGATE") -> Tensor:
        bounds = np.array([low, high], self.dtype)
        return self.apply("CLAMP", min_val=bounds[:1], max_val=bounds[1:], nan_mode=nan_mode)

    def cast(self, dtype: DType) -> Tensor:
        """Floats round to the nearest integer and saturate. Integers wrap."""
        return self if dtype == self.dtype else self.apply("CAST", dtype=dtype)

    def reduce(self, kind: str, axes: Iterable[int]) -> Tensor:
        x, attributes = self, {"nan_mode": "PROPAGATE"} if kind in ("MAX", "MIN") else {}
        for axis in axes:
            shape = with_item(x.shape, axis, 1)
            x = Tensor(shape, x.dtype, f"REDUCE_{kind}", (x,), {"axis": axis, **attributes})
        return x

    # Movement. That of constants is done here and now, so that weights reach their operator as constants.

    def reshape(self, shape: Iterable[int]) -> Tensor:
        extents = tuple(shape)
        if extents == self.shape:
            return self
        if self.data is not None:
            return constant(self.data.reshape(extents))
        source = self.operands[0] if self.operator == "RESHAPE" else self
        return source.apply("RESHAPE", shape_operand(extents), shape=extents)

    def around(self, axis: int) -> Tensor:
        """Three axes: those before `axis`, that one, and those after."""
        return self.reshape([math.prod(self.shape[:axis]), self.shape[axis], math.prod(self.shape[axis + 1 :])])

    def transpose(self, order: Sequence[int]) -> Tensor:
        if self.data is not None:
            return constant(self.data.transpose(order))
        return self.apply("TRANSPOSE", shape=[self.shape[axis] for axis in order], perms=list(order))

    def crop(self, starts: Sequence[int], sizes: Sequence[int]) -> Tensor:
        if tuple(sizes) == self.shape:
            return self
        if self.data is not None:
            return constant(self.data[tuple(slice(i, i + n) for i, n in zip(starts, sizes, strict=True))])
        return self.apply("SLICE", shape_operand(starts), shape_operand(sizes), shape=sizes)

    def part(self, axis: int, start: int, size: int) -> Tensor:
        return self.crop(with_item((0,) * self.rank, axis, start), with_item(self.shape, axis, size))

    def pad(self, pads: Sequence[Sequence[int]], fill: Term) -> Tensor:
        if not any(map(any, pads)):
            return self
        shape = [n + sum(pair) for n, pair in zip(self.shape, pads, strict=True)]
        return self.apply("PAD", shape_operand(np.ravel(pads)), self.like(fill).reshape([1]), shape=shape)

    def broadcast(self, shape: Shape) -> Tensor:
        x = self.reshape(with_rank(self.shape, len(shape)))
        multiples = [new // old for old, new in zip(x.shape, shape, strict=True)]
        return x if x.shape == shape else x.apply("TILE", shape_operand(multiples), shape=shape)

    def gather(self, indices: Tensor) -> Tensor:
        """`self[n, indices[n, w], c]`."""
        expect(self.dtype != BOOL, "TOSA can't gather booleans")
        return self.apply("GATHER", indices, shape=(*indices.shape, self.shape[-1]))


def constant(data: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
    array = np.asarray(data, dtype)
    return Tensor(array.shape, array.dtype, "CONST", data=array)


def shape_operand(extents: Sequence[int] | Array) -> Tensor:
    return Tensor((len(extents),), SHAPE, "CONST_SHAPE", data=np.asarray(extents, SHAPE))


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    longest_list = 64  # of level 8K
    if len(parts) > longest_list:
        return concat([concat(parts[i : i + longest_list], axis) for i in range(0, len(parts), longest_list)], axis)
    first, *rest = parts
    shape = with_item(first.shape, axis, sum(part.shape[axis] for part in parts))
    return first.apply("CONCAT", *rest, shape=shape, axis=axis) if rest else first


def _same_rank(*tensors: Tensor) -> tuple[Shape, list[Tensor]]:
    """TOSA broadcasts extents of 1, but not missing axes."""
    shape = broadcast(*(x.shape for x in tensors))
    return shape, [x.reshape(with_rank(x.shape, len(shape))) for x in tensors]
