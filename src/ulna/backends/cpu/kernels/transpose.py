"""Transposing in registers."""

from collections.abc import Sequence

from ulna.jit.targets.portable import SEGMENT
from ulna.jit.values import Vec


def _by_interleaving(rows: Sequence[Vec]) -> Sequence[Vec]:
    """Each round alternates the elements of two rows' halves, which is one instruction within a segment."""
    side, lanes = len(rows), rows[0].lanes
    half = side // 2
    low = [other + square + i for square in range(0, lanes, side) for i in range(half) for other in (0, lanes)]
    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [first.shuffle((i + shift for i in low), second) for first, second in pairs for shift in (0, half)]
    return rows


def transposed_squares(rows: Sequence[Vec]) -> list[Vec]:
    """The vectors are the rows of squares that lie side by side, and whose side is a power of two.

    Small squares are transposed within each segment. Then each round swaps the blocks on either side of the diagonal.
    """
    side, lanes = len(rows), rows[0].lanes
    block = min(side, SEGMENT // rows[0].dtype.itemsize)
    result = [row for first in range(0, side, block) for row in _by_interleaving(rows[first : first + block])]
    while block < side:
        lower = [lane + lanes - block if lane & block else lane for lane in range(lanes)]
        upper = [lane + block for lane in lower]
        for number in (n for n in range(side) if not n & block):
            above, below = result[number], result[number + block]
            result[number], result[number + block] = above.shuffle(lower, below), above.shuffle(upper, below)
        block *= 2
    return result
