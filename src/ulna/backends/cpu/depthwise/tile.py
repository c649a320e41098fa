"""A tile's geometry: which taps each multiply-accumulate instruction covers, so that outputs share the most.

An instruction multiplies `depth` taps, and interleaving them costs more than the product. But a tap outside an output's
window does no harm if its weight is zero. So with a depth of 4, one group of four rows serves two rows of 3×3 windows:

    input rows     a    b    c    d
    output row 0   w0   w1   w2   0
    output row 1   0    w0   w1   w2

Groups run down the window's columns. Rows that are left over are covered along the row, if that takes fewer groups.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple, TypeAlias

Output: TypeAlias = tuple[int, int]
"""A row and a pixel of the tile."""
Taps: TypeAlias = tuple[tuple[int, int], ...]
"""The row and column in x of each tap of a group, counted from the tile's corner."""
Filter: TypeAlias = tuple[int | None, ...]
"""The weights for a group's taps: each one's place in the flattened window, or `None` for a zero."""


class Tile(NamedTuple):
    window: tuple[int, int]
    depth: int
    height: int
    pixels: int
    steps: tuple[int, int]
    """The rows and columns of x between neighbouring outputs."""
    dilation: int
    """The columns of x between a window's taps. Its rows count as adjacent, however far apart they lie."""


class Product(NamedTuple):
    output: Output
    taps: Taps
    filter: Filter


def _runs(start: int, count: int, depth: int, limit: int) -> list[list[int]]:
    """The fewest runs of `depth` positions that cover `count` from `start`. None reaches `limit`: the last repeats.

    Where there are places to spare, the runs start at round positions, so that neighbours have them in common.
    """
    spare = -count % depth
    alignment = 1 << ((spare + 1).bit_length() - 1)  # the largest power of two that adds no run
    firsts = range(start - start % alignment, start + count, depth)
    return [[min(first + i, limit - 1) for i in range(depth)] for first in firsts]


def _rows_left_over(window: tuple[int, int], depth: int) -> int:
    """How many of the window's rows are covered along the row."""
    rows, columns = window
    left_over = rows % depth
    return left_over if left_over * -(-columns // depth) < columns else 0


def _groups(tile: Tile, top: int, left: int) -> Iterator[Taps]:
    """Those that cover the window whose corner is at `top` and `left`."""
    (rows, columns), depth, (row_step, column_step) = tile.window, tile.depth, tile.steps
    left_over = _rows_left_over(tile.window, depth)
    # An even row leaves its top row over, and so shares its groups with the next.
    skipped = int(0 < left_over < rows and row_step == 1 and top % 2 == 0)
    down = range(top + skipped, top + skipped + rows - left_over)
    for run in _runs(down.start, len(down), depth, (tile.height - 1) * row_step + rows):
        for column in range(columns):
            yield tuple((row, left + column * tile.dilation) for row in run)

    if tile.dilation == 1 and column_step < columns:
        along = _runs(left, columns, depth, (tile.pixels - 1) * column_step + columns)
    else:
        along = [[left + column * tile.dilation for column in run] for run in _runs(0, columns, depth, columns)]
    for row in range(top, top + rows):
        if row not in down:
            yield from (tuple((row, column) for column in run) for run in along)


def products(tile: Tile) -> Iterator[Product]:
    """A tap that stands in several of an output's groups has its weight only in its first place."""
    rows, columns = tile.window
    for pixel in range(tile.pixels):
        for row in range(tile.height):
            top, left = row * tile.steps[0], pixel * tile.steps[1]
            unused = {(top + r, left + c * tile.dilation): r * columns + c for r in range(rows) for c in range(columns)}
            for taps in _groups(tile, top, left):
                yield Product((row, pixel), taps, tuple([unused.pop(tap, None) for tap in taps]))


@lru_cache(maxsize=256)
def filters(tile: Tile) -> tuple[Filter, ...]:
    """The different arrangements of the weights. They repeat within `depth` outputs, and serve smaller tiles too."""
    corner = tile._replace(height=min(tile.height, tile.depth), pixels=min(tile.pixels, tile.depth))
    return tuple(dict.fromkeys(product.filter for product in products(corner)))
