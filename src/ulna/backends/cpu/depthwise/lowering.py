"""Fitting the depthwise kernel to a convolution: its tables of blocks and tiles, and the order of its work."""

import operator
from collections.abc import Sequence

import numpy as np

from ulna.backends.cpu.depthwise.choice import Choice, Layer, choose, fitted, tile_rows
from ulna.backends.cpu.depthwise.kernel import Depthwise
from ulna.backends.cpu.depthwise.packing import pack
from ulna.backends.cpu.depthwise.tile import filters
from ulna.backends.cpu.lower.lowering import Lowering, constant_address, cycles_for, table_for
from ulna.backends.cpu.lower.movement import copied
from ulna.backends.cpu.lower.tiled import Tiles, as_image, overlapping_starts, two_axes
from ulna.backends.cpu.matmul.accumulation import AccumulationPlan
from ulna.backends.cpu.views import View
from ulna.codegen.formulas import vector_cycles
from ulna.extents import deferred_int, is_free, surely_equal
from ulna.ir import Array, Shape
from ulna.memory import ALIGNMENT
from ulna.ops import Window

MAX_TAPS = 121
"""The window is unrolled, so a larger one goes to the matrix kernel."""
_CACHED_BYTES = 16 * 1024
"""Of input, to stay in the first cache. The cores that have Neon mostly have twice the room."""
_LONGEST_CHUNK = 1024
"""In tiles."""
_INSTRUCTIONS_PER_CYCLE = 2.5


def _first_rows(rows: int, height: int, dilation: int) -> Array:
    """Those of the tiles that `tile_rows` counts."""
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
    touched_bytes = layer.channels * itemsize  # floats wait on memory, which is quickest read a whole pixel at a time
    if layer.mac.accumulator.kind != "f":
        # A block touches two lines of a pixel at most, but pixels a power of two apart can use only some of the sets.
        touched_bytes = min(max(2 * ALIGNMENT, pixel_bytes & -pixel_bytes), touched_bytes)
    input_rows = (choice.tile.height - 1) * layer.strides[0] + layer.window[0]
    cached_bytes = 2 * _CACHED_BYTES if layer.target.multiplies_lanes else _CACHED_BYTES
    return max(cached_bytes // (input_rows * choice.columns * layer.strides[1] * touched_bytes), 1)


def _chunk(tiles: int, cached_tiles: int, threads: int) -> int:
    """A size that gives all threads the same number of chunks."""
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
    is_one_column = size[1] == 1 and surely_equal(views[1].shape[2], 1)
    if is_one_column and not any(is_free(view.strides[1]) for view in views):  # tiles are wide, so make it one row
        views = [view.transpose((0, 2, 1, 3)) for view in views]
        size, strides, dilations = size[::-1], strides[::-1], dilations[::-1]
    x, *tensors = views
    batch, rows, columns, channels = tensors[0].shape

    is_dense = all(surely_equal(view.strides[2], channels) and view.has_dense_channels for view in views)
    is_dense &= all(operand.kind != "uniform" for operand in results.epilogue.operands)
    layer = Layer(target, mac, size, strides, dilations, channels, is_dense)
    # The code has the distance between a tile's pixels too. If that is free, a tile is one pixel wide.
    has_fixed_distance = not any(is_free(view.strides[2]) for view in tensors)
    tiled_columns = columns if has_fixed_distance else 1
    typical, instructions = choose(layer, rows, tiled_columns)
    choice, all_filters = fitted(typical, rows, tiled_columns), filters(typical.tile)
    tile, block, schedule, fused = choice

    starts = overlapping_starts(fused * channels, block.valid)
    lanes = (starts[:, None] + np.minimum(block.channels(), block.valid - 1)) % channels
    packed, excess = pack(lowering, plan, block, all_filters, lanes)
    offsets = [starts * x.dtype.itemsize, np.arange(len(starts)) * packed[0].nbytes]
    offsets += [starts * (view.byte_strides[3] if fused == 1 else view.dtype.itemsize) for view in tensors]
    corners = x.strided(tensors[0].shape, list(map(operator.mul, x.strides, (1, *strides, 1))))
    cached_tiles = _cached_tiles(layer, typical, x.byte_strides[2])
    tiles = _tiles(layer, choice, [corners, *tensors], cached_tiles, lowering.options.threads)

    pixel_bytes = tuple(view.byte_strides[2] * fused if has_fixed_distance else 0 for view in tensors)
    kernel = Depthwise(tile, block, schedule, all_filters, excess, x.byte_strides[2], pixel_bytes, results.epilogue)
    arguments = results.arguments(x, constant_address(packed), results.blocks(lanes, offsets), tiles)
    arguments["row_bytes"] = x.byte_strides[1] * dilations[0]
    epilogue_cycles = channels / target.lanes(mac.accumulator) * vector_cycles(results.epilogue.expression) / 2
    cycles = cycles_for(batch * rows * columns, instructions / _INSTRUCTIONS_PER_CYCLE + epilogue_cycles)
    lowering.add(kernel, tiles.chunks * len(starts), arguments, cycles, macs=plan.group.nodes[0].macs)
