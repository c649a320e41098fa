"""3×3 convolution as Winograd's transforms around a batch of matrix products, a cache-sized band at a time."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ulna.backends.cpu.kernels.tiled import Epilogue
from ulna.backends.cpu.kernels.winograd import WinogradInput, WinogradOutput, spare_bits, transforms
from ulna.backends.cpu.lower.context import Context, table
from ulna.backends.cpu.lower.matrix import add_gemm
from ulna.backends.cpu.lower.packing import Packed
from ulna.backends.cpu.lower.problem import Problem
from ulna.backends.cpu.lower.results import Results, image_tiles, overlapping_starts, starting_at_tile
from ulna.backends.cpu.lower.sums import Sums
from ulna.backends.cpu.lower.tiling import Work, best_tile
from ulna.backends.cpu.views import Buffer, View, grid
from ulna.ir import FLOAT32, Array, DType
from ulna.jit.values import I16
from ulna.memory import ALIGNMENT
from ulna.ops import Conv
from ulna.passes.expression import Encoding

MAX_EXTRA_BYTES = 96 * 2**20
"""Transformed filters are up to four times as large. This bounds what they add to a plan's weights."""
_BAND_BYTES = 256 * 1024
_MIN_BAND_TILES = 24
_MIN_SHARE_TILES = 16
_CACHED_WEIGHT_BYTES = 256 * 1024
_STREAMED_BYTES_PER_CYCLE = 7
_TRANSFORM_CYCLES = {2: (20, 25), 4: (70, 80)}
"""For one register of one tile's input, and of its output."""


class Choice(NamedTuple):
    cycles: float
    size: int
    band: int
    """The tiles in a band."""
    extra_bytes: int
    shares: int = 1
    """If more than 1, each thread takes its own part of every band through all three steps, with no barrier."""


def _with_streaming(cycles: float, weight_bytes: int) -> float:
    return math.hypot(cycles, weight_bytes / _STREAMED_BYTES_PER_CYCLE * (weight_bytes > _CACHED_WEIGHT_BYTES))


def choose(context: Context, sums: Sums, op: Conv) -> Choice | None:
    """The fastest tile size, if any beats the direct sum."""
    target, product, window = context.target, sums.product, op.window
    integer = sums.x.quantization is not None
    usable = product.x == I16 and sums.x.dtype.itemsize == 1 if integer else sums.x.dtype == FLOAT32
    plain = window.size == (3, 3) and window.strides == window.dilations == (1, 1) and op.groups == 1
    usable &= product.total.itemsize == 4
    if not (usable and plain and sums.weights.constant):
        return None
    (batch, rows, columns, outputs), channels = sums.group.output.shape, sums.x.shape[-1]
    lanes, steps = target.lanes(product.total), -(-channels // product.depth)
    if channels < lanes or outputs < lanes:
        return None

    filter_bytes, threads = channels * outputs * product.w.itemsize, context.options.threads
    direct = _with_streaming(
        best_tile(target, product, Work(batch * rows * columns, outputs, 9 * steps, 0)).cycles, 9 * filter_bytes
    )
    choices = [Choice(0.9 * direct, 0, 0, 0)]
    for size, (input_cycles, output_cycles) in _TRANSFORM_CYCLES.items():
        points, tiles = (size + 2) ** 2, batch * -(-rows // size) * -(-columns // size)
        extra = (points - 9) * filter_bytes
        if min(rows, columns) < size or context.extra_weight_bytes + extra > MAX_EXTRA_BYTES:
            continue
        if size > 2 and product == target.half_product:  # larger tiles magnify rounding errors too much
            continue
        if integer and not sums.stays_within(2 ** (31 - spare_bits(transforms(size, True).excess))):
            continue
        tile_bytes = points * (channels * product.x.itemsize + outputs * product.total.itemsize)
        fitting = max(_BAND_BYTES, points * filter_bytes // 4) // tile_bytes
        # Unless the filters are the bulk of the traffic, every thread may as well read them all.
        is_apart = points * filter_bytes <= _CACHED_WEIGHT_BYTES or tiles >= _MIN_SHARE_TILES * threads
        shares = threads if is_apart else 1
        bands = max(round(tiles / max(fitting, _MIN_BAND_TILES) / threads), 1)
        band = -(-tiles // (bands * threads)) * threads
        products = _with_streaming(
            shares * points * best_tile(target, product, Work(band // shares, outputs, steps, 0.5)).cycles,
            shares * points * filter_bytes,
        )
        around = -(-channels // target.lanes(product.x)) * input_cycles + -(-outputs // lanes) * output_cycles
        choices.append(Choice(bands * products + tiles * around, size, band, extra, shares))
    best = min(choices)
    return best if best.size else None


def _planes(points: int, shares: int, tiles: int, channels: int, dtype: DType) -> View:
    """`[point, share, tile, channel]`. Planes are an odd number of cache lines apart, to spread over its sets."""
    stride = (-(-tiles * channels * dtype.itemsize // ALIGNMENT) | 1) * ALIGNMENT // dtype.itemsize
    buffer = Buffer(shares * points * stride * dtype.itemsize)
    return View(buffer, Encoding(dtype), (points, shares, tiles, channels), (stride, points * stride, channels, 1))


def add_winograd(context: Context, sums: Sums, choice: Choice, x: View) -> None:
    """`x` is padded."""
    target, product, builder = context.target, sums.product, context.expression()
    size, band, points = choice.size, choice.band, (choice.size + 2) ** 2
    results = sums.results(builder, builder.term("input", product.total))
    shape, channels, start = results.tensors[0].shape, x.shape[-1], context.position
    inputs = _planes(points, choice.shares, band // choice.shares, channels, product.x)
    products = _planes(points, choice.shares, band // choice.shares, shape[-1], product.total)
    tiles = image_tiles(x.strided(shape, x.strides), size, size)[:, :1]
    threads = context.options.threads
    share = -(-len(tiles) // threads)
    # A band has a part for each thread, from the rows that this thread has in other steps too.
    own = overlapping_starts(share, band // threads)[:, None, None] + np.arange(band // threads)
    bands = np.minimum(own + np.arange(threads)[:, None] * share, len(tiles) - 1).reshape(-1, band)
    context.extra_weight_bytes += choice.extra_bytes

    def by_band(offsets: Array) -> Array:
        return offsets[bands.ravel()]

    def within_band(view: View, rows: int) -> Array:
        return np.tile(grid(view.shape[1:3], view.byte_strides[1:3])[:, None], (len(bands), rows))

    def blocks(extent: int, dtype: DType) -> tuple[int, Array]:
        lanes = min(target.lanes(dtype), 1 << extent.bit_length() - 1)
        return lanes, overlapping_starts(extent, lanes)

    lanes, starts = blocks(channels, x.dtype)
    offsets, nothing = (
        [starts * x.dtype.itemsize, 0 * starts, starts * product.x.itemsize],
        np.zeros((len(starts), 1), np.int32),
    )
    arguments = Results(Epilogue((), (), True), [inputs], [nothing[0]], []).arguments(
        x,
        table(0),
        nothing,
        offsets,
        np.stack([by_band(tiles), within_band(inputs, 1)], axis=1),
        chunk=1,
        count=band,
    )
    arguments += [x.byte_strides[1], inputs.byte_strides[0]]
    kernel, items = WinogradInput(x.dtype, product.x, size, lanes, x.byte_strides[2]), band * len(starts)
    context.add(kernel, items, arguments, band * len(starts) * _TRANSFORM_CYCLES[size][0])

    def filters() -> Array:
        matrix = transforms(size, product.total.kind == "i").filters
        taps = sums.matrix().reshape(3 * 3, -1).astype(np.float32)
        return (np.kron(matrix, matrix).astype(np.float32) @ taps).reshape(points, channels, -1)

    plain, rows = context.expression(), inputs.strided(inputs.shape[:3], inputs.strides[:3])
    add_gemm(
        context,
        Problem(rows, 1, np.zeros(1, np.int32), channels, lambda y: y, choice.shares),
        product,
        Packed(filters, lambda layout, compute: context.derived(sums.weights, (layout, "winograd", size), compute)),
        Results.of(context, plain, plain.term("input", product.total), products, np.zeros(1, product.total)),
    )
    context.program.steps[-1].macs = sums.group.nodes[0].macs // len(bands)

    lanes, starts = blocks(shape[-1], product.total)
    arguments = results.arguments(
        products,
        table(0),
        starts[:, None] + np.arange(lanes),
        [starts * product.total.itemsize, 0 * starts, *(starts * view.byte_strides[3] for view in results.tensors)],
        np.stack(
            [within_band(products, size), *(by_band(image_tiles(y, size, size)) for y in results.tensors)], axis=1
        ),
        chunk=1,
        count=band,
    )
    pixel_bytes = tuple(view.byte_strides[2] for view in results.tensors)
    context.add(
        WinogradOutput(product.total, size, lanes, pixel_bytes, results.epilogue),
        band * len(starts),
        [*arguments, products.byte_strides[0], *results.parameters],
        band * len(starts) * _TRANSFORM_CYCLES[size][1],
    )

    transform, multiply, finish = context.program.steps[start:]
    if is_apart := choice.shares > 1:
        transform.shares = multiply.shares = finish.shares = choice.shares
        multiply.joins = finish.joins = True
    for first in range(band, band * len(bands), band):
        context.program.steps += [
            replace(transform, arguments=starting_at_tile(transform.arguments, 1, first), joins=is_apart),
            multiply,
            replace(finish, arguments=starting_at_tile(finish.arguments, len(results.tensors), first)),
        ]
