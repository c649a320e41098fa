"""Convolution as Winograd's transforms around a batch of matrix products, a cache-sized band at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ulna.backends.cpu.kernels.tiled import Epilogue
from ulna.backends.cpu.kernels.winograd import Axis, WinogradInput, WinogradOutput, spare_bits, transforms
from ulna.backends.cpu.lower.context import Context, table
from ulna.backends.cpu.lower.matrix import add_gemm
from ulna.backends.cpu.lower.packing import Packed
from ulna.backends.cpu.lower.problem import Problem
from ulna.backends.cpu.lower.results import (
    Results,
    as_image,
    image_tiles,
    overlapping_starts,
    starting_at_tile,
    two_axes,
)
from ulna.backends.cpu.lower.sums import Sums
from ulna.backends.cpu.lower.tiling import Work, best_tile
from ulna.backends.cpu.views import Buffer, View, grid
from ulna.ir import FLOAT32, Array, DType
from ulna.jit.values import I16
from ulna.memory import ALIGNMENT
from ulna.ops import Conv, Window
from ulna.passes.expression import Encoding

MAX_EXTRA_BYTES = 96 * 2**20
"""Transformed filters are up to four times as large. This bounds what they add to a plan's weights."""
_BAND_BYTES = 256 * 1024
_MIN_BAND_TILES = 24
_MIN_SHARE_TILES = 16
_CACHED_WEIGHT_BYTES = 256 * 1024
_STREAMED_BYTES_PER_CYCLE = 7
_INPUT_CYCLES, _OUTPUT_CYCLES = {4: 1.25, 6: 2, 8: 2}, {4: 1.6, 6: 2.2, 8: 2.2}
"""For one register at one point, by the points along an axis."""


class Choice(NamedTuple):
    cycles: float
    axes: tuple[Axis, Axis]
    spacing: tuple[int, int]
    band: int
    """The tiles in a band."""
    extra_bytes: int
    shares: int = 1
    """If more than 1, each thread takes its own part of every band through all three steps, with no barrier."""


def _with_streaming(cycles: float, weight_bytes: int) -> float:
    return math.hypot(cycles, weight_bytes / _STREAMED_BYTES_PER_CYCLE * (weight_bytes > _CACHED_WEIGHT_BYTES))


def _tilings(taps: tuple[int, int], points: Sequence[int]) -> Iterator[tuple[Axis, Axis]]:
    for count in points:
        if count > max(taps) > 1:
            down, across = (Axis(count + 1 - n if n > 1 else 1, n) for n in taps)
            yield down, across


def _points(axes: tuple[Axis, Axis]) -> int:
    return axes[0].points * axes[1].points


def _cycles(per_point: Mapping[int, float], axes: tuple[Axis, Axis]) -> float:
    return per_point[max(axis.points for axis in axes)] * _points(axes)


def _usable_tilings(context: Context, sums: Sums, window: Window) -> list[tuple[Axis, Axis]]:
    """More points magnify rounding errors, and on integers need more bits."""
    product, taps = sums.product, two_axes(window.size)
    if len(window.size) > 2 or set(window.strides) != {1} or product.total.itemsize != 4 or not sums.weights.constant:
        return []
    if not sums.x.quantization:
        points = [4] if product == context.target.half_product else [4, 6, 8] if 1 in taps else [4, 6]
        return list(_tilings(taps, points)) if sums.x.dtype == FLOAT32 and context.contracts else []
    if product.x != I16 or sums.x.dtype.itemsize != 1 or not set(taps) <= {1, 3}:
        return []
    excesses = {axes: math.prod(transforms(axis, True).excess for axis in axes) for axes in _tilings(taps, [4, 6])}
    return [axes for axes, excess in excesses.items() if sums.stays_within(2 ** (31 - spare_bits(excess)))]


def choose(context: Context, sums: Sums, op: Conv) -> Choice | None:
    """The fastest tile, if any beats the direct sum."""
    target, product, threads = context.target, sums.product, context.options.threads
    (batch, *extents, outputs), channels = sums.group.output.shape, sums.x.shape[-1]
    lanes, steps, taps = target.lanes(product.total), -(-channels // product.depth), math.prod(op.window.size)
    if op.groups > 1 or min(channels, outputs) < lanes or not (tilings := _usable_tilings(context, sums, op.window)):
        return None

    filter_bytes, spacing = channels * outputs * product.w.itemsize, two_axes(op.window.dilations)
    direct = best_tile(target, product, Work(batch * math.prod(extents), outputs, taps * steps, 0)).cycles
    choices = []
    for axes in tilings:
        points, spans = _points(axes), [axis.size * apart for axis, apart in zip(axes, spacing, strict=True)]
        extra = (points - taps) * filter_bytes
        if np.less(two_axes(extents), spans).any() or context.extra_weight_bytes + extra > MAX_EXTRA_BYTES:
            continue
        tiles = (
            batch
            * math.prod(spacing)
            * math.prod(-(-n // span) for n, span in zip(two_axes(extents), spans, strict=True))
        )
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
        around = -(-channels // target.lanes(product.x)) * _cycles(_INPUT_CYCLES, axes)
        around += -(-outputs // lanes) * _cycles(_OUTPUT_CYCLES, axes)
        choices.append(Choice(bands * products + tiles * around, axes, spacing, band, extra, shares))
    limit = 0.9 * _with_streaming(direct, taps * filter_bytes)
    return min((choice for choice in choices if choice.cycles < limit), default=None)


def _planes(points: int, shares: int, tiles: int, channels: int, dtype: DType) -> View:
    """`[point, share, tile, channel]`. Planes are an odd number of cache lines apart, to spread over its sets."""
    stride = (-(-tiles * channels * dtype.itemsize // ALIGNMENT) | 1) * ALIGNMENT // dtype.itemsize
    buffer = Buffer(shares * points * stride * dtype.itemsize)
    return View(buffer, Encoding(dtype), (points, shares, tiles, channels), (stride, points * stride, channels, 1))


def add_winograd(context: Context, sums: Sums, choice: Choice, x: View) -> None:
    """`x` is padded."""
    target, product, builder = context.target, sums.product, context.expression()
    axes, spacing, band, points = choice.axes, choice.spacing, choice.band, _points(choice.axes)
    results = sums.results(builder, builder.term("input", product.total))
    x, tensors, (height, width) = as_image(x), list(map(as_image, results.tensors)), (axis.size for axis in axes)
    shape, channels, start = tensors[0].shape, x.shape[-1], context.position
    inputs = _planes(points, choice.shares, band // choice.shares, channels, product.x)
    products = _planes(points, choice.shares, band // choice.shares, shape[-1], product.total)
    tiles = image_tiles(x.strided(shape, x.strides), height, width, spacing)[:, :1]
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
    arguments += [x.byte_strides[1] * spacing[0], inputs.byte_strides[0]]
    kernel, items = WinogradInput(x.dtype, product.x, axes, lanes, x.byte_strides[2] * spacing[1]), band * len(starts)
    context.add(kernel, items, arguments, items * _cycles(_INPUT_CYCLES, axes))

    def filters() -> Array:
        matrix = np.kron(*(transforms(axis, product.total.kind == "i").filters for axis in axes)).astype(np.float32)
        return (matrix @ sums.matrix().reshape(matrix.shape[1], -1).astype(np.float32)).reshape(points, channels, -1)

    plain, rows = context.expression(), inputs.strided(inputs.shape[:3], inputs.strides[:3])
    add_gemm(
        context,
        Problem(rows, 1, np.zeros(1, np.int32), channels, lambda y: y, choice.shares),
        product,
        Packed(filters, lambda layout, compute: context.derived(sums.weights, (layout, "winograd", axes), compute)),
        Results.of(context, plain, plain.term("input", product.total), products, np.zeros(1, product.total)),
    )
    context.program.steps[-1].macs = sums.group.nodes[0].macs // len(bands)

    lanes, starts = blocks(shape[-1], product.total)
    arguments = results.arguments(
        products,
        table(0),
        starts[:, None] + np.arange(lanes),
        [starts * product.total.itemsize, 0 * starts, *(starts * view.byte_strides[3] for view in tensors)],
        np.stack(
            [within_band(products, height), *(by_band(image_tiles(y, height, width, spacing)) for y in tensors)], axis=1
        ),
        chunk=1,
        count=band,
    )
    pixel_bytes = tuple(view.byte_strides[2] * spacing[1] for view in tensors)
    context.add(
        WinogradOutput(product.total, axes, lanes, pixel_bytes, results.epilogue),
        band * len(starts),
        [*arguments, products.byte_strides[0], *results.parameters],
        band * len(starts) * _cycles(_OUTPUT_CYCLES, axes),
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
