"""From a problem to a call of the matrix kernel: its operands, its tables and its division into items."""

import operator

from ulna.backends.cpu.kernels.tiled import Spacing
from ulna.backends.cpu.lower.lowering import Call, Lowering, table, table_for
from ulna.backends.cpu.lower.tiled import Blocks, Results, Tiles
from ulna.backends.cpu.matmul import outliers, spacing, tables
from ulna.backends.cpu.matmul.choice import choose
from ulna.backends.cpu.matmul.gemm import CACHE_LINE, Gemm
from ulna.backends.cpu.matmul.microkernel import Microkernel, Weights
from ulna.backends.cpu.matmul.problem import Problem
from ulna.backends.cpu.views import Address, View
from ulna.extents import as_integer, deferred, deferred_int, is_free, maximum, surely_equal
from ulna.limits import MAX_TENSOR_BYTES

_PREFETCHED_BYTES = 128 * 1024
"""Smaller weights stay in the cache from run to run."""
_STREAM_DISTANCE = 4096
_WEIGHT_BYTES_PER_CYCLE = 16


def blocks_of(problem: Problem, microkernel: Microkernel, weights: Weights, results: Results, ys: list[View]) -> Blocks:
    groups, channels, width = problem.groups, problem.channels, microkernel.valid
    per_group = -(-channels // width)
    if is_free(channels):  # then no constant has an element for each channel
        columns, in_columns = results.uniform_columns(microkernel.lane_channels), tables.Placement()
    else:
        distinct = groups if any(len(column) > channels for column in results.columns) else 1
        lanes = tables.block_channels(distinct, channels, width, microkernel.lane_channels)
        columns, block_bytes = results.columns_for(lanes)
        in_columns = tables.Placement.of_blocks(problem.group_shape, distinct, per_group, block_bytes)
    in_x = tables.Placement(problem.group_strides(problem.x))
    in_ys = [tables.Placement(problem.group_strides(y), channel=y.byte_strides[-1]) for y in ys]
    placements = (in_x, weights.placement, in_columns, *in_ys)
    offsets = table_for(tables.block_table, problem.group_shape, channels, width, placements)
    return Blocks(offsets, groups * per_group, columns)


def tile_table_of(problem: Problem, views: list[View], height: int, spacings: tuple[Spacing, ...] = ()) -> Address:
    kept = [axis for axis, extent in enumerate(problem.row_shape) if not surely_equal(extent, 1)]
    shape = tuple(problem.row_shape[axis] for axis in kept)
    strides = tuple(tuple(own[axis] for axis in kept) for own in map(problem.row_strides, views))
    if spacings:
        return table(tables.listed_rows(tables.tile_table(shape, strides, height, problem.shares), spacings))
    return table_for(tables.tile_table, shape, strides, height, problem.shares)


def _chunk(threads: int, problem: Problem, tiles: int, tile_bytes: int, weight_bytes: int) -> int:
    """Where the next steps go row by row, a thread keeps to its own rows, or its own heads of attention."""
    if problem.shares > 1:
        return tiles // problem.shares
    if surely_equal(tiles, 1):
        return 1
    heads = 1 if problem.has_constant_weights else problem.groups
    sizes = (tiles, tile_bytes, weight_bytes, heads, threads)
    return deferred_int(tables.tiles_in_chunk, *sizes, within=(1, MAX_TENSOR_BYTES))


def _prefetching(block_bytes: int, trips: int, chunk: int, is_uncached: bool) -> tuple[int, int]:
    """How far ahead of a block's start prefetching begins, and by how many bytes each trip moves it on.

    Several tiles bring in the next block evenly while they use this one. A lone tile reads a plain stream, which the
    CPU follows well enough unless it comes from memory.
    """
    if chunk == 1:
        return _STREAM_DISTANCE, -(-block_bytes // trips) if is_uncached else 0
    return block_bytes, -(-block_bytes // (chunk * trips))


def _prefetch(lowering: Lowering, problem: Problem, span: int, weights: Weights, chunk: int) -> tuple[int, int, int]:
    """The distance, the stride, and the cache lines that each trip asks for."""
    is_uncached = lowering.shares_weights or problem.has_block_weights
    if not weights.block_bytes or (weights.address.buffer.size <= _PREFETCHED_BYTES and not is_uncached):
        return 0, 0, 0
    trips = problem.runs.count * problem.runs.iterations(span)
    both = deferred(_prefetching, weights.block_bytes, trips, chunk, is_uncached)
    distance, stride = (deferred_int(operator.getitem, both, i, within=(0, MAX_TENSOR_BYTES)) for i in (0, 1))
    # To ask for a line twice costs less than to compile a kernel for each stride.
    longest = -(-weights.block_bytes // trips) if is_free(stride) else stride
    return distance, stride, -(-longest // CACHE_LINE)


def gemm_call(lowering: Lowering, problem: Problem, results: Results) -> Call:
    microkernel, tile = choose(lowering, problem, results.epilogue)
    problem = microkernel.pack_x(lowering, problem)
    weights = microkernel.pack_weights(lowering, problem)
    mac, x, runs, channels = problem.mac, problem.x, problem.runs, problem.channels
    outputs = [problem.arrange(view) for view in results.tensors]
    x.buffer.slack = max(x.buffer.slack, -runs.length % mac.depth * mac.x.itemsize)  # a padded iteration reads on

    weight_bytes = runs.count * runs.iterations(mac.depth) * mac.depth * channels * weights.dtype.itemsize
    if problem.has_block_weights:
        weight_bytes = weights.address.buffer.size
    new_runs = -(-runs.count // 3)  # neighbouring windows share most of theirs
    row_bytes = new_runs * runs.length * mac.x.itemsize + channels * outputs[0].dtype.itemsize
    count = problem.shares * -(-(problem.rows // problem.shares) // tile.rows)
    chunk = _chunk(lowering.options.threads, problem, count, tile.rows * row_bytes, weight_bytes)
    spacings = spacing.spacings(lowering.target, problem, microkernel, [x, *outputs])
    tiles = Tiles(tile_table_of(problem, [x, *outputs], tile.rows, spacings), count, chunk)
    blocks = blocks_of(problem, microkernel, weights, results, outputs)
    distance, stride, lines = _prefetch(lowering, problem, microkernel.spans[0], weights, chunk)

    arguments = {
        **results.arguments(x, weights.address, blocks, tiles),
        **microkernel.arguments(lowering, problem, weights),
        **(outliers.arguments(lowering, problem, microkernel) if problem.has_outliers else {}),
        "prefetch_distance": distance,
        "prefetch_stride": stride,
    }
    kernel = Gemm(microkernel, lines, problem.is_long_sum, problem.has_outliers, spacings, results.epilogue)
    cycles = maximum(problem.shares * as_integer(tile.cycles), weight_bytes // _WEIGHT_BYTES_PER_CYCLE)
    return Call(kernel, tiles.chunks * blocks.count, arguments, problem.groups * cycles)
