"""A layer's call of the sparse kernel, if that is faster than the dense one."""

import math
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from ulna.backends.cpu.lower.lowering import Arguments, Call, Lowering, constant_address, table
from ulna.backends.cpu.lower.tiled import Blocks, Results, Tiles, overlapping_starts
from ulna.backends.cpu.matmul import choice
from ulna.backends.cpu.matmul.lowering import tile_table_of
from ulna.backends.cpu.matmul.problem import Problem, Runs
from ulna.backends.cpu.matmul.sparse import packing
from ulna.backends.cpu.matmul.sparse.kernel import SparseGemm, Stage, Task, lane_channels
from ulna.backends.cpu.matmul.sparse.shape import BLOCK_WIDTHS, PanelShape, best_shape, cycles, slices_of
from ulna.backends.cpu.views import Address, Buffer, View, grid
from ulna.codegen.formulas import vector_cycles
from ulna.jit.values import F32

_MARGIN = 1.1
"""The estimate is multiplied by this when it competes with the dense kernel's."""
_CACHED_BYTES = 1 << 20
_UNCACHED_BYTES_PER_CYCLE = 40
"""The dense kernel multiplies while larger tensors come and go. This one waits for them."""


class _Block(NamedTuple):
    """A block of the walk: its stage, its offsets in x and in the packed weights, and its first channel."""

    stage: Stage[int]
    x: int = 0
    weights: int = 0
    channel: int = 0


def _parts(channels: int, shape: PanelShape, panels: int, threads: int) -> list[list[range]]:
    """The ranges of channels, in parts that different threads may take. Only a few panels need more than one."""
    blocks = channels // shape.y_block
    parts = min(threads // math.gcd(threads, panels), blocks) if panels < 4 * threads else 1
    each = min(-(-channels // (shape.range_length * parts)), blocks // parts)
    firsts = [number * blocks // (parts * each) * shape.y_block for number in range(parts * each)]
    ranges = [range(first, end) for first, end in pairwise([*firsts, channels])]
    return [ranges[first : first + each] for first in range(0, len(ranges), each)]


def _fills(runs: Runs, ks: range) -> list[_Block]:
    """One for each run that a slice meets."""
    in_x, rows = grid(runs.shape, runs.byte_strides).tolist(), min(runs.length, len(ks))
    return [
        _Block(Stage(Task.FILL, k - ks.start, rows, 0), x=in_x[k // runs.length] + k % runs.length * F32.itemsize)
        for k in ks[::rows]
    ]


def _blocks(
    runs: Runs, slices: list[range], part: list[range], width: int, lists: packing.Directory
) -> Iterator[_Block]:
    """For each range of a part: a product for each slice, and then a store for each block of `width` channels."""
    for channels in part:
        for ks in slices:
            if len(slices) > 1 or channels == part[0]:
                yield from _fills(runs, ks)
            packed = lists[ks, channels]
            yield _Block(Stage(Task.MULTIPLY, ks.start, len(ks), len(packed)), weights=packed.start)
        for first in overlapping_starts(len(channels), width).tolist():
            yield _Block(Stage(Task.STORE, first, 0, 0), channel=channels[first])


def _block_table(blocks: list[_Block], results: Results, outputs: list[View], lanes: tuple[int, ...]) -> Blocks:
    in_x, in_weights, channels = np.array([block[1:] for block in blocks]).T
    distinct_channels, which = np.unique(channels, return_inverse=True)
    columns, column_bytes = results.columns_for(distinct_channels[:, None] + lanes)
    offsets = [in_x, in_weights, which * column_bytes, *(channels * y.byte_strides[-1] for y in outputs)]
    return Blocks(table(np.stack(offsets, axis=1)), len(blocks), columns)


def _call(lowering: Lowering, problem: Problem, results: Results, shape: PanelShape, estimate: float) -> Call:
    target, threads, weights = lowering.target, lowering.options.threads, problem.constant_weights
    lanes, row_bytes = target.lanes(F32), shape.vectors * target.vector_bytes
    outputs = [problem.arrange(view) for view in results.tensors]
    tiles = Tiles(tile_table_of(problem, [problem.x, *outputs], lanes), -(-problem.rows // lanes), shape.vectors)
    last_vectors = tiles.count - (tiles.chunks - 1) * shape.vectors
    kernel = SparseGemm(shape.vectors, last_vectors, shape.lists, shape.x_block, shape.y_block, results.epilogue)

    runs, parts = problem.runs, _parts(problem.channels, shape, tiles.chunks, threads)
    slices, ranges = slices_of(runs.count, runs.length, shape.slice_length), list(chain(*parts))
    key = (shape, *slices, *ranges)
    packed = weights.cache(key, lambda: packing.pack(weights.matrix()[0], shape, row_bytes, slices, ranges))
    lists = packing.directory(packed, slices, ranges)
    by_part = [list(_blocks(runs, slices, part, shape.y_block, lists)) for part in parts]
    blocks = list(chain(*by_part))
    block_table = _block_table(blocks, results, outputs, lane_channels(shape.y_block, lanes))

    # A share is some whole parts, of one panel after another.
    part_starts, all_parts = np.cumsum([0, *list(map(len, by_part)) * tiles.chunks]), len(parts) * tiles.chunks
    shares = min(threads, all_parts)
    scratch_bytes = kernel.scratch_rows(shape.slice_length, max(map(len, ranges))) * row_bytes
    arguments: Arguments = {
        **results.arguments(problem.x, constant_address(packed), block_table, tiles),
        "stages": table([block.stage for block in blocks]),
        "shares": table(part_starts[np.arange(shares + 1) * all_parts // shares]),
        "scratch": Address(Buffer(shares * scratch_bytes)),
        "scratch_bytes": scratch_bytes,
        "slice_length": shape.slice_length,
    }
    return Call(kernel, shares, arguments, estimate)


def sparse_call(lowering: Lowering, problem: Problem, results: Results, density: float) -> Call | None:
    """The shape decides the order of additions, so it is chosen for the whole batch."""
    target, run, channels = lowering.target, problem.runs.length, problem.channels
    if min(run, channels) < min(BLOCK_WIDTHS):
        return None
    work, whole = choice.typical_work(lowering, problem, vector_cycles(results.epilogue.expression))
    shape = best_shape(target, whole, density)
    tensor_bytes = whole.rows * (run + channels * len(results.tensors)) * F32.itemsize
    waiting = tensor_bytes / _UNCACHED_BYTES_PER_CYCLE if tensor_bytes > _CACHED_BYTES else 0
    dense = choice.cheapest_kind(lowering, problem, whole).best_tile(target, problem.mac, whole)
    if _MARGIN * cycles(target, whole, density, shape) + waiting > dense.cycles:
        return None
    return _call(lowering, problem, results, shape, cycles(target, work, density, shape))
