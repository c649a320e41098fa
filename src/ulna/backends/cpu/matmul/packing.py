"""Constant weights, laid out in the order in which a microkernel reads them.

A K iteration multiplies `depth` neighbouring elements of a row by as many weights of each column, so those weights
lie together. With a depth of 2 and blocks of three columns, where `a0` is column a's weight for element 0:

    a0 a1 b0 b1 c0 c1 | a2 a3 b2 b3 c2 c3 | ...      the first block, iteration by iteration
    d0 d1 e0 e1 f0 f1 | d2 d3 e2 e3 f2 f3 | ...      the second

Each run is padded with zeros to whole iterations. The weights come with their zero point already taken out, and
the input's zero point is in the bias: `accumulation.py` derives both.
"""

from typing import NamedTuple

import numpy as np

from ulna.backends.cpu.matmul.tables import block_channels
from ulna.ir import Array, DType
from ulna.memory import ALIGNMENT, Allocator, allocate

SLAB_BYTES = 256 * 1024
"""Weights are processed about this much at a time, so that temporaries are small and stay in the cache."""


class PackedLayout(NamedTuple):
    dtype: DType
    depth: int
    order: tuple[int, ...]
    valid: int
    """These two are the microkernel's."""
    run_length: int
    remainder: int
    """How many iterations at the end of each run are put off until all runs' other iterations are done."""


def _in_units(runs: Array, dtype: DType, depth: int, unit: DType) -> Array:
    """`[group, run, element, column]` as `[group, run, iteration, column]`. Both ways read along the source's rows."""
    groups, count, length, columns = runs.shape
    iterations = -(-length // depth)
    if runs.strides[3] < runs.strides[2] and depth <= columns:
        padded = np.zeros((groups, count, iterations, columns, depth), dtype)
        for place in range(depth):
            elements = runs[:, :, place::depth]
            padded[:, :, : elements.shape[2], :, place] = elements
        return padded.view(unit)[..., 0]
    if runs.dtype == dtype and runs.strides[2] == dtype.itemsize and length % depth == 0:
        return runs.swapaxes(2, 3).view(unit).swapaxes(2, 3)
    padded_columns = np.zeros((groups, count, columns, iterations * depth), dtype)
    padded_columns[..., :length] = runs.swapaxes(2, 3)
    return padded_columns.view(unit).swapaxes(2, 3)


def _iterations(matrix: Array, layout: PackedLayout, unit: DType) -> Array:
    """`[group, K, column]` as `[group, iteration, column]`, where a `unit` holds one iteration's weights."""
    groups, _, columns = matrix.shape
    runs = matrix.reshape(groups, -1, layout.run_length, columns)
    if layout.depth > 1:
        runs = _in_units(runs, layout.dtype, layout.depth, unit)
    if not layout.remainder:
        return runs.reshape(groups, -1, columns)
    parts = runs[:, :, : -layout.remainder], runs[:, :, -layout.remainder :]
    return np.concatenate([part.reshape(groups, -1, columns) for part in parts], axis=1)


def pack(matrix: Array, layout: PackedLayout, allocator: Allocator = allocate) -> Array:
    """`[group, block, iteration, column]`, from `matrix[group, K, channel]`."""
    groups, elements, channels = matrix.shape
    blocks = block_channels(1, channels, layout.valid, layout.order)
    iterations = elements // layout.run_length * -(-layout.run_length // layout.depth)
    unit_bytes = layout.depth * layout.dtype.itemsize
    unit = layout.dtype if layout.depth == 1 else np.dtype(f"u{unit_bytes}" if unit_bytes <= 8 else f"V{unit_bytes}")
    packed = allocator(groups * blocks.size * iterations * unit_bytes, ALIGNMENT).view(unit)
    packed = packed.reshape(groups, len(blocks), iterations, -1)

    is_in_order = layout.order == tuple(range(layout.valid))  # then a block is a slice, which copies fastest
    per_slab = max(SLAB_BYTES // packed[:, 0].nbytes, 1)
    for first in range(0, len(blocks), per_slab):
        slab = blocks[first : first + per_slab]
        lowest = slab.min()
        columns = _iterations(matrix[..., lowest : slab.max() + 1], layout, unit)
        for number, own in enumerate(slab - lowest, first):
            packed[:, number] = columns[..., own[0] : own[0] + layout.valid] if is_in_order else columns[..., own]
    return packed
