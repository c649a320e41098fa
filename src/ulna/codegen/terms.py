"""The scalar expressions that kernels evaluate. `expression.py` builds them, and `formulas.py` emits them."""

from collections.abc import Hashable
from typing import NamedTuple, TypeAlias

import numpy as np

from ulna.ir import DType

MAGIC_BIAS = 1.5 * 2**23
"""The float32 numbers near this one are the integers, and count up as their bits do. So for `abs(x) < 2**22`:

    bits(x + MAGIC_BIAS) == MAGIC_BIAS_BITS + round(x)

One float addition therefore rounds to an integer, and one integer addition converts to a float.
"""
MAGIC_BIAS_BITS = int(np.float32(MAGIC_BIAS).view(np.int32))


class Term(NamedTuple):
    """One operation of an expression. `op` is a name in `formulas.FORMULAS`, or one that a kernel supplies:

    - `input`: what the kernel itself computed, such as an accumulator
    - `load`: the element of operand number `detail` at this position
    - `parameter`: scalar number `detail`
    - `fma`: a multiplication and an addition with one rounding, which scales a number that has a magic bias
    - `lookup(index)`: an entry of the table of bytes that is in the parameters from number `detail` on
    - those of `fixed_point.py`
    """

    op: str
    dtype: DType
    args: tuple[int, ...] = ()
    """The positions of earlier terms."""
    detail: Hashable = None


Expression: TypeAlias = tuple[Term, ...]
"""The last term is the result."""


class Narrowing(NamedTuple):
    """The detail of `quantize(level, zero, low, high)`: which of its operands have any effect.

    `level` is an int32, or an unrounded float32 that one can hold, and the result saturates to its type in any case.
    """

    adds_zero: bool
    clamps_low: bool
    clamps_high: bool
    fits_words: bool = False
    """Whether `level` plus a byte is known to fit in an int16. If so, `zero` is even, and comes as a float32
    with `MAGIC_BIAS` added."""
