"""Fitting the depthwise kernel to a convolution: its packed weights, and its tables of blocks and tiles."""

import operator
from collections.abc import Sequence
from functools import cache

import numpy as np

from ulna.backends.cpu.depthwise.choice import Choice, Layer, choose, fitted, tile_rows
from ulna.backends.cpu.depthwise.kernel import Depthwise
from ulna.backends.cpu.depthwise.tile import Filter, filters
from ulna.backends.cpu.lower.lowering import Lowering, aligned_copy, constant_address, cycles_for, table_for
from ulna.backends.cpu.lower.movement import copied
from ulna.backends.cpu.lower.tiled import Tiles, as_image, overlapping_starts, two_axes
from ulna.backends.cpu.matmul.accumulation import AccumulationPlan
from ulna.backends.cpu.views import View
from ulna.codegen.formulas import vector_cycles
from ulna.extents import deferred_int, is_free, surely_equal
from ulna.ir import Array, Shape
from ulna.jit.targets import Mac
from ulna.jit.values import I8
from ulna.memory import ALIGNMENT
from ulna.ops import Window

MAX_TAPS = 121
"""The window is unrolled, so a larger one goes to the matrix kernel."""
_CACHED_BYTES = 16 * 1024
"""Of input, to stay in the first cache. The cores that have Neon mostly have twice the room."""
_LONGEST_CHUNK = 1024
_INSTRUCTIONS_PER_CYCLE = 2.5


def _planes(weights: Array, mac: Mac) -> list[Array]:
    """Arrays that the product's weight type can hold, and that add up to `weights`."""
    if mac.w != I8 or mac.depth == 1:
        return [weights]
    plane = np.clip(weights, -128, 127)
    return [plane, *_planes(weights - plane, mac)] if (plane != weights).any() else [plane]


def _registers(weights: Array, arrangements: Sequence[Filter], channels: Array, parts: int) -> Array:
    """`[block, register, element]` from `weights[tap, channel]`, given the `channels[block, lane]`."""
    with_zero = np.concatenate([weights, np.zeros_like(weights[:1])])
    picks = [[len(weights) if tap is None else tap for tap in taps] for taps in arrangements]
    by_lane = with_zero[np.array(picks)][..., channels].transpose(2, 0, 3, 1)
    return by_lane.reshape(len(channels), len(arrangements) * parts, -1)


def _pack(
    lowering: Lowering, plan: AccumulationPlan, choice: Choice, arrangements: tuple[Filter, ...], channels: Array
) -> tuple[Array, tuple[int, ...]]:
    """Each block's weights, and the kernel's `excess`. Less its zero point, a layer has few weights beyond int8."""
    parts, how = choice.block.parts(lowering.target), (arrangements, choice.block, choice.fused)

    @cache
    def planes() -> list[Array]:
        weights = plan.matrix().transpose(1, 0, 2).reshape(-1, plan.channels)
        return [_registers(plane, arrangements, channels, parts) for plane in _planes(weights, plan.mac)]

    def excess() -> Array:
        """The plane and the place of each later register that isn't zero in every block."""
        is_needed = np.array([plane.any(axis=(0, 2)) for plane in planes()])
        is_needed[0] = False
        return np.argwhere(is_needed)

    needed = lowering.derived(plan.weights, ("excess", how), excess)

    def packed() -> Array:
        extra = [planes()[plane][:, place : place + 1] for plane, place in needed]
        return aligned_copy(np.concatenate([*extra, planes()[0]], axis=1), plan.mac.w)

    return lowering.derived(plan.weights, how, packed), tuple(needed[:, 1].tolist())


def _first_rows(rows: int, height: int, dilation: int) -> Array:
    if dilation == 1 or height == 1:
        return overlapping_starts(rows, height)
    phases = [range(phase, rows, dilation) for phase in range(dilation)]
    return np.sort(np.concatenate([own.start + dilation * overlapping_starts(len(own), height) for own in phases]))


def tile_table(shape: Shape, strides: tuple[Shape, ...], height: int, width: int, dilation: int) -> Array:
    """`[tile, tensor, row]`: where each row of each tile starts, in images that have these byte `strides`."""
    images, rows, columns = shape[:3]
    between_images, between_rows, between_columns = np.array(strides, np.int32).T[:3, :, None]
    own_rows = (_first_rows(rows, height, dilation)[:, None, None] + dilation * np.arange(height)).astype(np.int32)
    down = np.arange(images, dtype=np.int32)[:, None, None, None] * between_images + own_rows * between_rows
    across = overlapping_starts(columns, width).astype(np.int32)[:, None, None] * between_columns.repeat(height, 1)
    # NumPy is quick only along a long last axis, so each row of tiles is one.
    offsets = np.tile(down.reshape(-1, len(strides) * height), len(across))
    offsets += across.ravel()
    return offsets.reshape(-1, len(strides), height)


def _cached_tiles(layer: Layer, choice: Choice, pixel_bytes: int) -> int:
    """How many tiles a block can do in a row, before the next block would miss the cache lines that they share."""
    block, itemsize = choice.block, layer.mac.x.itemsize
    if block.valid * itemsize == ALIGNMENT and pixel_bytes % ALIGNMENT == 0:  # they share none
        return _LONGEST_CHUNK
    # A block touches two lines of a pixel at most, but pixels a power of two apart can use only some of the sets.
    touched_bytes = min(max(2 * ALIGNMENT, pixel_bytes & -pixel_bytes), layer.channels * itemsize)
    input_rows = (choice.tile.height - 1) * layer.strides[0] + layer.window[0]
    cached_bytes = 2 * _CACHED_BYTES if layer.target.multiplies_lanes else _CACHED_BYTES
    return max(cached_bytes // (input_rows * choice.columns * layer.strides[1] * touched_bytes), 1)


def _chunk(tiles: int, cached_tiles: int, threads: int) -> int:
    """Each thread gets as many chunks, of about the same size."""
    chunks = threads * -(-tiles // (cached_tiles * threads))
    return -(-tiles // chunks)


def _tiles(layer: Layer, choice: Choice, views: Sequence[View], cached_tiles: int, threads: int) -> Tiles:
    """`views` are the corners of the windows in x, and then the output and the strided operands."""
    shape, height, dilation = views[0].shape, choice.tile.height, layer.dilations[0]
    table = table_for(tile_table, shape, tuple(view.byte_strides for view in views), height, choice.columns, dilation)
    count = shape[0] * tile_rows(shape[1], height, dilation) * -(-shape[2] // choice.columns)
    return Tiles(table, count, deferred_int(_chunk, count, cached_tiles, threads, within=(1, cached_tiles)))


def add_depthwise(lowering: Lowering, plan: AccumulationPlan, window: Window, x: View) -> None:
    """`x` is padded, and has as many channels as the output."""
    target, mac, builder = lowering.target, plan.mac, lowering.expression()
    results = plan.results(builder, builder.term("input", mac.accumulator))
    if is_free(as_image(x).strides[2]):  # the kernel's code has the distance between taps
        x = copied(lowering, lowering.alias(x))
    views = [as_image(view) for view in (x, *results.tensors)]
    size, strides, dilations = map(two_axes, (window.size, window.strides, window.dilations))
    if size[1] == 1 and surely_equal(views[1].shape[2], 1) and not any(is_free(view.strides[1]) for view in views):
        views = [view.transpose((0, 2, 1, 3)) for view in views]  # a tile is long along the rows, so a column is one
        size, strides, dilations = size[::-1], strides[::-1], dilations[::-1]
    x, *tensors = views
    batch, rows, columns, channels = tensors[0].shape

    is_dense = all(surely_equal(view.strides[2], channels) and view.has_dense_channels for view in views)
    is_dense &= all(operand.kind != "uniform" for operand in results.epilogue.operands)
    layer = Layer(target, mac, size, strides, dilations, channels, is_dense)
    has_fixed_pixels = not any(is_free(view.strides[2]) for view in tensors)  # the code has that distance too
    choice, instructions = choose(layer, rows, columns if has_fixed_pixels else 1)
    arrangements, cached_tiles = filters(choice.tile), _cached_tiles(layer, choice, x.byte_strides[2])
    tile, block, schedule, fused = choice = fitted(choice, rows, columns if has_fixed_pixels else 1)

    starts = overlapping_starts(fused * channels, block.valid)
    lanes = (starts[:, None] + np.minimum(block.channels(), block.valid - 1)) % channels
    packed, excess = _pack(lowering, plan, choice, arrangements, lanes)
    offsets = [starts * x.dtype.itemsize, np.arange(len(starts)) * packed[0].nbytes]
    offsets += [starts * (view.byte_strides[3] if fused == 1 else view.dtype.itemsize) for view in tensors]
    corners = x.strided(tensors[0].shape, list(map(operator.mul, x.strides, (1, *strides, 1))))
    tiles = _tiles(layer, choice, [corners, *tensors], cached_tiles, lowering.options.threads)

    pixel_bytes = tuple(view.byte_strides[2] * fused if has_fixed_pixels else 0 for view in tensors)
    kernel = Depthwise(tile, block, schedule, arrangements, excess, x.byte_strides[2], pixel_bytes, results.epilogue)
    arguments = results.arguments(x, constant_address(packed), results.blocks(lanes, offsets), tiles)
    arguments["row_bytes"] = x.byte_strides[1] * dilations[0]
    epilogue_cycles = channels / target.lanes(mac.accumulator) * vector_cycles(results.epilogue.expression) / 2
    cycles = cycles_for(batch * rows * columns, instructions / _INSTRUCTIONS_PER_CYCLE + epilogue_cycles)
    lowering.add(kernel, tiles.chunks * len(starts), arguments, cycles, macs=plan.group.nodes[0].macs)
