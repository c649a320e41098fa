"""Large max pools, as a pass along each axis."""

import math
from dataclasses import replace

from ulna.extents import has_free
from ulna.ir import Node, Value
from ulna.ops import Pool, Window
from ulna.ops.families import with_item
from ulna.passes.matching import per_axis
from ulna.passes.rewrite import Rewriter, rule

_TAPS_FOR_A_PASS = 8
"""Storing an image and reading it back costs about as much as so many taps."""


def _along(window: Window, axis: int) -> Window:
    ones = (1,) * len(window.size)
    size, strides, dilations = (
        with_item(ones, axis, numbers[axis]) for numbers in (window.size, window.strides, window.dilations)
    )
    return Window(size, strides, dilations, tuple(pair if i == axis else (0, 0) for i, pair in enumerate(window.pads)))


@rule(Pool)
def separate_max_pool(r: Rewriter, node: Node, op: Pool) -> Value | None:
    """A 13×13 window, as in spatial pyramid pooling, then takes 26 taps for 169."""
    (x,), window = node.inputs, op.window
    if op.kind != "max" or has_free(window.size) or per_axis(x) or max(window.strides) > 1:
        return None
    if math.prod(window.size) <= sum(window.size) + _TAPS_FOR_A_PASS:
        return None
    for axis in reversed(range(len(window.size))):
        x = r.apply(replace(op, window=_along(window, axis)), x)
    return r.convert(x, node.output.storage)
