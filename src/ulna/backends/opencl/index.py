"""Integer expressions that locate elements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ulna.ir import Shape


@dataclass(frozen=True)
class Index:
    """An `int` in OpenCL C. Adding 0 and multiplying by 0 or 1 leave no trace in the source."""

    text: str

    def __str__(self) -> str:
        return self.text

    def __add__(self, other: Index | int) -> Index:
        if str(other) == "0":
            return self
        return Index(str(other) if self == ZERO else f"({self} + {other})")

    def __sub__(self, other: Index | int) -> Index:
        return self if str(other) == "0" else Index(f"({self} - {other})")

    def __mul__(self, factor: int) -> Index:
        if factor == 0 or self == ZERO:
            return ZERO
        return self if factor == 1 else Index(f"({self} * {factor})")

    def __floordiv__(self, divisor: int) -> Index:
        """Of an index that is not negative, as is `%`."""
        return self if divisor == 1 or self == ZERO else Index(f"(int)((uint){self} / {divisor})")

    def __mod__(self, divisor: int) -> Index:
        return ZERO if divisor == 1 or self == ZERO else Index(f"(int)((uint){self} % {divisor})")

    def at_most(self, bound: int) -> Index:
        return Index(f"min({self}, {bound})")

    def within(self, extent: int) -> str:
        """The condition `0 <= self < extent`."""
        return f"(uint){self} < {extent}"


ZERO = Index("0")


def flatten(coordinates: Sequence[Index], shape: Shape) -> Index:
    """The row-major offset. Axes line up from the last, and one of extent 1 broadcasts."""
    offset = ZERO
    for coordinate, extent in zip(coordinates[len(coordinates) - len(shape) :], shape, strict=True):
        offset = offset if extent == 1 else offset * extent + coordinate
    return offset


def unflatten(offset: Index, shape: Shape) -> list[Index]:
    coordinates = []
    for axis in reversed(range(len(shape))):
        is_outermost = shape[axis] != 1 and max(shape[:axis], default=1) <= 1  # what is left then needs no remainder
        coordinates.append(offset if is_outermost else offset % shape[axis])
        offset //= shape[axis]
    return coordinates[::-1]
