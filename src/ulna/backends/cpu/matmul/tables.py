"""The geometry of a matrix product: its tables of byte offsets, and its blocking for the caches.

These are pure functions of extents, strides and a microkernel's sizes. A new shape changes only their results.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ulna.backends.cpu.kernels.tiled import Spacing
from ulna.backends.cpu.lower.tiled import overlapping_starts
from ulna.backends.cpu.matmul.problem import Runs
from ulna.backends.cpu.views import dense_strides, grid, merge_axes
from ulna.extents import span, surely_equal
from ulna.ir import Array, Shape

_L1_BYTES = 16 * 1024
_L2_BYTES = 192 * 1024
"""How much of each cache a chunk's rows may fill, on any core."""
_MIN_TILES_PER_CHUNK = 8
_PERIOD_ROWS = 512


class Placement(NamedTuple):
    """How a block's place in one tensor follows from its group, its first channel and its number. All are bytes."""

    groups: Shape = ()
    """The stride of each axis of the groups, or none if all groups have one place."""
    channel: int = 0
    block: int = 0

    @classmethod
    def of_blocks(cls, group_shape: Shape, distinct: int, per_group: int, block_bytes: int) -> "Placement":
        """For blocks that follow one another, in one `distinct` group that stands for all or in each group."""
        strides = () if surely_equal(distinct, 1) else dense_strides(group_shape)
        return cls(tuple(stride * per_group * block_bytes for stride in strides), block=block_bytes)


def _rows_of_tiles(rows: int, height: int, shares: int) -> Array:
    """`[tile, 1, row]`. Each share has its own tiles. Where a share has fewer rows than a tile, its last repeats."""
    share = rows // shares
    numbers = np.arange(-(-share // height) * height, dtype=np.int32).reshape(-1, 1, height)
    if share < height:
        numbers[..., share:] = share - 1
    elif share % height:
        numbers[-1] -= -share % height
    return numbers if shares == 1 else np.concatenate([numbers + number * share for number in range(shares)])


def _periodic(axes: list[tuple[int, Shape]], height: int) -> Array | None:
    """A long table, from a period of it: some steps of the outermost axis that hold a whole number of tiles.

    NumPy is quick only along a long last axis, and this way that is a whole period.
    """
    (extent, outer_strides), inner = axes[0], [n for n, _ in axes[1:]]
    rows_in_a_step = math.prod(inner)
    shortest = height // math.gcd(rows_in_a_step, height)
    period = shortest * -(-_PERIOD_ROWS // (shortest * rows_in_a_step))
    if period >= extent:
        return None
    offsets = np.array([grid((period, *inner), own) for own in zip(*(own for _, own in axes), strict=True)])
    first = offsets.reshape(len(offsets), -1, height).swapaxes(0, 1)
    step = np.array(outer_strides, np.int32)[:, None]
    shift = np.empty(first.shape, np.int32)
    shift[:] = step * period
    periods = np.empty((-(-extent // period), *first.shape), np.int32)
    periods[0], done = first, 1
    while done < len(periods):  # doubling
        more = min(done, len(periods) - done)
        np.add(periods[:more], shift * done, out=periods[done : done + more])
        done += more
    table = periods.reshape(-1, *first.shape[1:])[: -(-extent * rows_in_a_step // height)]
    table[-1] = first[-1] + step * (extent - period)
    return table


def tile_table(row_shape: Shape, strides: tuple[Shape, ...], height: int, shares: int) -> Array:
    """`[tile, tensor, row]`: where the rows start, in tensors that have these `strides`."""
    axes = merge_axes(row_shape, strides)
    if shares == 1 and math.prod(row_shape) >= 2 * _PERIOD_ROWS and (table := _periodic(axes, height)) is not None:
        return table
    rows = _rows_of_tiles(math.prod(row_shape), height, shares)
    if len(axes) == 1:
        return rows * np.array(axes[0][1], np.int32)[:, None]
    return np.concatenate([grid(row_shape, own).take(rows) for own in strides], axis=1)


def listed_rows(table: Array, spacings: tuple[Spacing, ...]) -> Array:
    """A `tile_table` as `[tile, entry]`, without the rows whose places follow from others'."""
    return np.concatenate([table[:, tensor, :: spacing.rows] for tensor, spacing in enumerate(spacings)], axis=1)


@lru_cache(maxsize=64)
def _block_coordinates(group_shape: Shape, channels: int, width: int) -> Array:
    """For each block: its place along each axis of the groups, its first channel, and its number in its group."""
    starts = overlapping_starts(channels, width)
    *groups, numbers = np.indices((*group_shape, len(starts)), sparse=True)
    coordinates = np.empty((*group_shape, len(starts), len(groups) + 2), np.int64)
    for axis, own in enumerate((*groups, starts, numbers)):
        coordinates[..., axis] = own
    return coordinates.reshape(-1, len(groups) + 2)


def block_table(group_shape: Shape, channels: int, width: int, placements: tuple[Placement, ...]) -> Array:
    """`[block, tensor]`: where each group's blocks of `width` channels start."""
    in_one_place = (0,) * len(group_shape)
    strides = np.array([(*(groups or in_one_place), channel, block) for groups, channel, block in placements])
    return _block_coordinates(group_shape, channels, width).dot(strides.T)


def block_channels(groups: int, channels: int, width: int, lanes: tuple[int, ...]) -> Array:
    """`[block, lane]`: each lane's channel among those of all groups. Padding repeats the block's last channel."""
    firsts = np.arange(groups)[:, None] * channels + overlapping_starts(channels, width)
    return firsts.reshape(-1, 1) + np.minimum(lanes, width - 1)


def k_ranges(length: int, spans: tuple[int, ...]) -> list[range]:
    """For the main K loop, and for any remainder's loop: where each trip starts in a run of `length` elements.

    With spans `(4, 1)`, a run of 9 has `[0, 4]` and `[8]`.
    """
    main, *remainder = spans
    end = -(-(length - sum(remainder)) // main) * main
    return [span(0, end, main), *(span(end, end + 1) for _ in remainder)]


def k_table(runs: Runs, starts: range, itemsize: int) -> Array:
    """Each trip's offset from the start of a row, in a loop that has these `starts` in every run."""
    within_run = np.arange(starts.start * itemsize, starts.stop * itemsize, starts.step * itemsize, dtype=np.int32)
    return (grid(runs.shape, runs.byte_strides)[:, None] + within_run).ravel() if runs.shape else within_run


def tiles_in_chunk(tiles: int, tile_bytes: int, weight_bytes: int, heads: int, threads: int) -> int:
    """How many tiles meet one block of weights before the next block: as many as a cache holds."""
    if heads > 1 and (heads % threads == 0 or heads > 2 * threads):
        return tiles
    budget = _L1_BYTES if weight_bytes <= _L1_BYTES else _L2_BYTES
    chunks = -(-tiles // max(budget // tile_bytes, _MIN_TILES_PER_CHUNK))
    all_may_read_the_weights = weight_bytes < max(_L2_BYTES, 4 * tiles * tile_bytes) * threads
    if all_may_read_the_weights and tiles >= 4 * threads:  # whole chunks for each thread, which so keeps its rows
        chunks += -chunks % threads
    return -(-tiles // chunks)
