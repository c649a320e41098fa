"""Normalizing by sums of squares."""

import math
from collections.abc import Sequence
from functools import reduce

from ulna.extents import is_free, span
from ulna.ir import Value
from ulna.ops import Builder, positive_axis
from ulna.ops.checks import require

_MAX_NEIGHBOURS = 2**12
_MAX_UNTRIMMED_REACH = 16
"""Along a free axis a reach up to this isn't cut to the axis's length, which would take a plan for each length."""


def l2_normalize(b: Builder, x: Value, axis: int, least_norm: float) -> Value:
    """`x / max(norm, least_norm)`, with the norm taken along `axis`."""
    norm = b.map("sqrt", b.reduce("sum", b.mul(x, x), [axis]))
    return b.div(x, b.map("max", norm, least_norm))


def local_response(
    b: Builder, x: Value, axes: Sequence[int], reach: tuple[int, int], *, bias: float, alpha: float, beta: float
) -> Value:
    """`x / (bias + alpha * s) ** beta`, where `s` sums the squares within `reach` before and after, along `axes`."""
    require(min(reach) >= 0, "a normalization's radius can't be negative")
    total = b.mul(x, x)
    for axis in (positive_axis(axis, x.rank) for axis in axes):
        extent = x.shape[axis]
        before, after = reach
        if not is_free(extent) or max(reach) > _MAX_UNTRIMMED_REACH:
            before, after = int(min(before, extent)), int(min(after, extent))
        neighbours = before + 1 + after
        require(neighbours <= _MAX_NEIGHBOURS, f"a normalization over {neighbours} neighbours is past the limit")
        padded = b.pad(total, [(before, after) if i == axis else (0, 0) for i in range(x.rank)])
        total = reduce(b.add, [b.slice(padded, axis, span(i, i + extent)) for i in range(neighbours)])
    base = b.add(b.mul(total, alpha), bias)
    return b.mul(x, b.map("rsqrt", base) if math.isclose(beta, 0.5) else b.map("pow", base, -beta))
