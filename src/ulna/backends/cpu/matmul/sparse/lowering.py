"""A layer's call of the sparse kernel, if that is faster than the dense one."""

import math
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from ulna.backends.cpu.lower.lowering import Arguments, Call, Lowering, constant_address, table
from ulna.backends.cpu.lower.tiled import Blocks, Results, Tiles, overlapping_starts
from ulna.backends.cpu.matmul import choice
from ulna.backends.cpu.matmul.lowering import tile_table_of
from ulna.backends.cpu.matmul.problem import Problem
from ulna.backends.cpu.matmul.sparse import packing
from ulna.backends.cpu.matmul.sparse.kernel import SparseGemm, Stage, lane_channels
from ulna.backends.cpu.matmul.sparse.shape import BLOCK_WIDTHS, PanelShape, best_shape, cycles
from ulna.backends.cpu.views import Address, Buffer, View
from ulna.codegen.formulas import vector_cycles
from ulna.jit.values import F32

_MARGIN = 1.1
"""The estimate is multiplied by this when it competes with the dense kernel's."""
_CACHED_BYTES = 1 << 20
_UNCACHED_BYTES_PER_CYCLE = 40
"""The dense kernel multiplies while larger tensors come and go. This one waits for them."""


class _Block(NamedTuple):
    """A block of the walk: its stage, and where that starts along K, in the packed bytes and among the channels."""

    stage: Stage[int]
    k: int = 0
    weights: int = 0
    channel: int = 0


def _channel_ranges(channels: int, shape: PanelShape, panels: int, threads: int) -> list[range]:
    """Where there are few panels, threads divide the channels too."""
    multiple = threads // math.gcd(threads, panels) if panels < 4 * threads else 1
    blocks = channels // shape.y_block
    count = min(-(-channels // (shape.range_length * multiple)) * multiple, blocks)
    firsts = [number * blocks // count * shape.y_block for number in range(count)]
    return [range(first, end) for first, end in pairwise([*firsts, channels])]


def _blocks_by_range(shape: PanelShape, depth: int, ranges: list[range], directory: list[int]) -> list[list[_Block]]:
    """For each range: a product for each slice, and then a store for each block of channels."""
    by_range = []
    for number, channels in enumerate(ranges):
        blocks, fills = [], number == 0 or shape.slice_length < depth
        for slice_number, k in enumerate(range(0, depth, shape.slice_length)):
            start, end = directory[slice_number * len(ranges) + number :][:2]
            rows = min(shape.slice_length, depth - k)
            blocks.append(_Block(Stage(fills, rows, end - start, k == 0, False, 0), k=k, weights=start))
        for first in overlapping_starts(len(channels), shape.y_block).tolist():
            blocks.append(_Block(Stage(False, 0, 0, False, True, first), channel=channels[first]))
        by_range.append(blocks)
    return by_range


def _block_table(blocks: list[_Block], results: Results, outputs: list[View], lanes: tuple[int, ...]) -> Blocks:
    ks, in_weights, channels = np.array([block[1:] for block in blocks]).T
    distinct_channels, which = np.unique(channels, return_inverse=True)
    columns, column_bytes = results.columns_for(distinct_channels[:, None] + lanes)
    offsets = [ks * F32.itemsize, in_weights, which * column_bytes, *(channels * y.byte_strides[-1] for y in outputs)]
    return Blocks(table(np.stack(offsets, axis=1)), len(blocks), columns)


def _call(lowering: Lowering, problem: Problem, results: Results, shape: PanelShape, estimate: float) -> Call:
    target, threads, weights = lowering.target, lowering.options.threads, problem.constant_weights
    lanes, row_bytes = target.lanes(F32), shape.vectors * target.vector_bytes
    outputs = [problem.arrange(view) for view in results.tensors]
    tiles = Tiles(tile_table_of(problem, [problem.x, *outputs], lanes), -(-problem.rows // lanes), shape.vectors)
    last_vectors = tiles.count - (tiles.chunks - 1) * shape.vectors
    kernel = SparseGemm(shape.vectors, last_vectors, shape.lists, shape.x_block, shape.y_block, results.epilogue)

    ranges = _channel_ranges(problem.channels, shape, tiles.chunks, threads)
    firsts = tuple(channels.start for channels in ranges)
    packed = weights.cache((shape, firsts), lambda: packing.pack(weights.matrix()[0], shape, row_bytes, firsts))
    by_range = _blocks_by_range(shape, problem.runs.length, ranges, packing.directory(packed).tolist())
    blocks = list(chain(*by_range))
    block_table = _block_table(blocks, results, outputs, lane_channels(shape.y_block, lanes))

    # A share is some whole ranges, of one panel after another.
    range_starts = np.cumsum([0, *list(map(len, by_range)) * tiles.chunks])
    all_ranges = len(ranges) * tiles.chunks
    shares = min(threads, all_ranges)
    scratch_bytes = kernel.scratch_rows(shape.slice_length, max(map(len, ranges))) * row_bytes
    arguments: Arguments = {
        **results.arguments(problem.x, constant_address(packed), block_table, tiles),
        "stages": table([block.stage for block in blocks]),
        "shares": table(range_starts[np.arange(shares + 1) * all_ranges // shares]),
        "scratch": Address(Buffer(shares * scratch_bytes)),
        "scratch_bytes": scratch_bytes,
        "slice_length": shape.slice_length,
    }
    return Call(kernel, shares, arguments, estimate)


def sparse_call(lowering: Lowering, problem: Problem, results: Results, density: float) -> Call | None:
    """The shape decides the order of additions, so it is chosen for the whole batch."""
    target, depth, channels = lowering.target, problem.runs.length, problem.channels
    if min(depth, channels) < min(BLOCK_WIDTHS):
        return None
    work, whole = choice.typical_work(lowering, problem, vector_cycles(results.epilogue.expression))
    shape = best_shape(target, whole, density)
    tensor_bytes = whole.rows * (depth + channels * len(results.tensors)) * F32.itemsize
    waiting = tensor_bytes / _UNCACHED_BYTES_PER_CYCLE if tensor_bytes > _CACHED_BYTES else 0
    dense = choice.cheapest_kind(lowering, problem, whole).best_tile(target, problem.mac, whole)
    if _MARGIN * cycles(target, whole, density, shape) + waiting > dense.cycles:
        return None
    return _call(lowering, problem, results, shape, cycles(target, work, density, shape))
