"""float32 sines and cosines without a call of the C library, so that they vectorise. Vocoders take millions.

The hard part is to reduce a large angle. In turns it is x / 2π, of which only the fraction matters. That product is
taken in float64 with 1 / 2π cut into pieces of 29 bits. A float32 has 24, so each partial product is exact, and its
whole turns can be dropped with no error. Seven pieces reach far enough for the largest float32.
"""

import math
import operator
from functools import reduce

from ulna.codegen.scalar import S
from ulna.codegen.transcendentals import polynomial
from ulna.ir import FLOAT64

_PIECE_BITS, _PIECE_COUNT = 29, 7
_TURNS_PER_RADIAN = 0x145F306DC9C882A53F84EAFA3EA69BB81B6C52B3278872083FC
"""The first 203 bits after the point."""
_PIECES = [
    math.ldexp((_TURNS_PER_RADIAN >> (_PIECE_BITS * (_PIECE_COUNT - place))) % 2**_PIECE_BITS, -_PIECE_BITS * place)
    for place in range(1, _PIECE_COUNT + 1)
]
_SINE = [(-1) ** k * math.tau ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(7)]
"""Taylor's series of sin(2π·t) / t in t². It is within 1e-9 up to a quarter turn."""


def _without_wholes(x: S) -> S:
    return x - x.rounded()


def _sine(x: S, phase: float) -> S:
    """`phase` is in turns."""
    wide = x.cast(FLOAT64)
    parts = [_without_wholes(wide * piece) for piece in _PIECES]
    nearest_zero = ((reduce(operator.add, parts) + phase) * 2).rounded() * 0.5
    # Summed again from the zero, so that near it the large parts cancel before the small ones are added.
    rest = reduce(operator.add, parts, -nearest_zero + phase)
    sine = polynomial(rest * rest, _SINE) * rest
    is_rising = _without_wholes(nearest_zero).equals(0)
    return is_rising.select(sine, -sine).cast(x.dtype)


def _is_reduced_here(x: S) -> bool:
    """The reduction needs a type that is wider than the angle's."""
    return x.has_float64 and x.dtype != FLOAT64


def sin(x: S) -> S:
    if not _is_reduced_here(x):
        return x.library("sin")
    return x.equals(0).select(x, _sine(x, 0))  # a zero keeps its sign


def cos(x: S) -> S:
    return _sine(x, 0.25) if _is_reduced_here(x) else x.library("cos")
