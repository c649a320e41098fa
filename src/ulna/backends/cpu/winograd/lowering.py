"""A convolution as Winograd's four kernels: their buffers, filters and arguments."""

from functools import cached_property
from operator import gt, mul

import numpy as np

from ulna.backends.cpu.lower.loop_nests import power_of_two_within
from ulna.backends.cpu.lower.lowering import (
    Arguments,
    Call,
    Lowering,
    aligned_copy,
    constant_address,
    cycles_for,
    table,
)
from ulna.backends.cpu.lower.parts import each_part
from ulna.backends.cpu.lower.tiled import Results, Tiles, as_image, overlapping_starts
from ulna.backends.cpu.matmul.accumulation import AccumulationPlan
from ulna.backends.cpu.matmul.lowering import gemm_call
from ulna.backends.cpu.matmul.packing import SLAB_BYTES
from ulna.backends.cpu.matmul.problem import ConstantWeights, Problem, Runs
from ulna.backends.cpu.program import Step
from ulna.backends.cpu.views import Address, Buffer, View
from ulna.backends.cpu.winograd.choice import Choice, channel_gains, transform_cycles
from ulna.backends.cpu.winograd.kernels import WinogradInput, WinogradOutput
from ulna.backends.cpu.winograd.tiling import Tiling, WinogradTiles
from ulna.backends.cpu.winograd.transforms import points, transforms
from ulna.codegen.expression import Encoding
from ulna.extents import deferred_int, surely_equal
from ulna.ir import FLOAT32, Array, DType
from ulna.memory import ALIGNMENT

_UNCACHED_BYTES = 4 * 2**20
_CYCLES_TO_LIST_A_TILE = 16


def _planes(tiling: Tiling, count: int, channels: int, dtype: DType) -> View:
    """`[plane, share, tile, channel]`. Planes are an odd number of cache lines apart, to spread over its sets."""
    lines = -(-tiling.band * channels * dtype.itemsize // ALIGNMENT) // 2 * 2 + 1
    stride = lines * ALIGNMENT // dtype.itemsize
    buffer = Buffer(tiling.shares * count * lines * ALIGNMENT)
    shape = (count, tiling.shares, tiling.band, channels)
    return View(buffer, Encoding(dtype), shape, (stride, count * stride, channels, 1))


def _in_words(matrix: Array, filters: Array) -> Array:
    """`matrix @ filters`, for integer `filters[output, tap, channel]`. float32 holds the results exactly.

    Channels stay last, since packing moves them in pairs.
    """
    words = np.empty((len(filters), len(matrix), filters.shape[-1]), np.int16)
    step = max(SLAB_BYTES // (2 * words[0].nbytes), 1)
    for first in range(0, len(filters), step):
        words[first : first + step] = matrix @ filters[first : first + step].astype(np.float32)
    return words


class _Layer:
    """Makes the kernels' calls. Each covers one band of every share."""

    def __init__(self, lowering: Lowering, plan: AccumulationPlan, choice: Choice, x: View) -> None:
        self._lowering, self._plan, self._axes, self._tiling, self._x = lowering, plan, choice.axes, choice.tiling, x
        self._inputs = _planes(choice.tiling, points(choice.axes), x.shape[-1], plan.mac.x)
        self._products = _planes(choice.tiling, points(choice.axes), plan.channels, plan.mac.accumulator)
        self._row_bytes, self._pixel_bytes = map(mul, x.byte_strides[1:3], choice.tiling.dilations)
        builder = lowering.expression()
        self._results = plan.results(builder, builder.term("input", plan.mac.accumulator))
        self._outputs = list(map(as_image, self._results.tensors))
        self._lister = WinogradTiles(choice.axes, len(self._outputs))
        self._entries = choice.tiling.shares * choice.tiling.band
        self._table = Address(Buffer(self._entries * self._lister.entry_bytes))

    @cached_property
    def _plain_filters(self) -> Array:
        """`[tap * channel, output]`."""
        plan = self._plan
        return self._lowering.derived(plan.weights, "plain filters", lambda: aligned_copy(plan.matrix()[0], FLOAT32))

    def _transformed_filters(self) -> Array:
        """`[point, channel, output]`."""
        is_integer, outputs = self._x.dtype != FLOAT32, self._plan.channels
        matrix = np.kron(*(transforms(axis, is_integer).filters for axis in self._axes)).astype(np.float32)
        if is_integer:
            return _in_words(matrix, self._plan.matrix()[0].T.reshape(outputs, matrix.shape[1], -1)).transpose(1, 2, 0)
        return (matrix @ self._plain_filters.reshape(matrix.shape[1], -1)).reshape(len(matrix), -1, outputs)

    def _lanes(self, view: View) -> int:
        computed = self._inputs.dtype if view.dtype.itemsize == 1 else view.dtype
        return min(self._lowering.target.lanes(computed), power_of_two_within(view.shape[-1]))

    def tiles(self, band: Address) -> Call:
        tiling = self._tiling
        arguments: Arguments = {
            "table": self._table,
            "number": band,
            "tiles": tiling.tiles,
            "bands": tiling.bands,
            "band": tiling.band,
            "extents": tiling.shape[1:],
            "dilations": tiling.dilations,
            "counts": tiling.counts,
            "input_strides": self._inputs.byte_strides[1:3],
            "product_strides": self._products.byte_strides[1:3],
            "x_strides": self._x.byte_strides[:3],
            "output_strides": [stride for y in self._outputs for stride in y.byte_strides[:3]],
        }
        return Call(self._lister, tiling.shares, arguments, self._entries * _CYCLES_TO_LIST_A_TILE)

    def input(self) -> Call:
        x, planes, lanes = self._x, self._inputs, self._lanes(self._x)
        arguments: Arguments = {
            "x": x.address,
            "planes": planes.address,
            "tile_table": self._table,
            "entry_bytes": self._lister.entry_bytes,
            "channels": x.shape[-1],
            "row_bytes": self._row_bytes,
            "plane_bytes": planes.byte_strides[0],
        }
        if x.dtype == FLOAT32:
            arguments["gains"] = constant_address(channel_gains(self._lowering, self._plan))
        prefetches = deferred_int(gt, x.buffer.size, _UNCACHED_BYTES, within=(0, 1))
        kernel = WinogradInput(x.dtype, planes.dtype, self._axes, lanes, self._pixel_bytes, prefetches)
        registers = self._entries * -(-x.shape[-1] // lanes)
        return Call(kernel, self._entries, arguments, cycles_for(registers, transform_cycles(self._axes)[0]))

    def products(self) -> Call:
        lowering, plan, inputs = self._lowering, self._plan, self._inputs
        filters = ConstantWeights(
            self._transformed_filters, lambda layout, pack: lowering.derived(plan.weights, (layout, self._axes), pack)
        )
        rows, runs, shares = (
            inputs.strided(inputs.shape[:3], inputs.strides[:3]),
            Runs(inputs.shape[-1]),
            self._tiling.shares,
        )
        problem = Problem(
            plan.mac, rows, 1, runs, filters, plan.channels, lambda y: y, shares=shares, adds_in_order=True
        )
        builder, sum_dtype = lowering.expression(), plan.mac.accumulator
        results = Results.of(
            lowering, builder, builder.term("input", sum_dtype), self._products, np.zeros(1, sum_dtype)
        )
        return gemm_call(lowering, problem, results)

    def output(self) -> Call:
        planes, lanes, results = self._products, self._lanes(self._products), self._results
        starts = overlapping_starts(planes.shape[-1], lanes)
        offsets = [starts * planes.dtype.itemsize] * 2 + [starts * y.byte_strides[3] for y in self._outputs]
        filters = constant_address(self._plain_filters) if planes.dtype == FLOAT32 else table(0)
        blocks = results.blocks(starts[:, None] + np.arange(lanes), offsets)
        arguments = results.arguments(planes, filters, blocks, Tiles(self._table, self._entries, chunk=1))
        arguments["plane_bytes"] = planes.byte_strides[0]
        if planes.dtype == FLOAT32:
            arguments |= {
                "image": self._x.address,
                "channels": self._x.shape[-1],
                "row_bytes": self._row_bytes,
                "pixel_bytes": self._pixel_bytes,
                "filter_row_bytes": self._plain_filters.strides[0],
            }
        kernel, items = WinogradOutput(planes.dtype, self._axes, lanes, results.epilogue), self._entries * len(starts)
        return Call(kernel, items, arguments, cycles_for(items, transform_cycles(self._axes)[1]))


def _add_band(lowering: Lowering, layer: _Layer, choice: Choice, number: Address) -> Step:
    """The result is the step that multiplies."""
    lowering.add(*layer.tiles(number))
    stages, shares = (layer.input(), layer.products(), layer.output()), choice.tiling.shares
    if choice.divides_products:
        steps = [lowering.add(*call) for call in stages]
    else:  # a thread takes its own share through all the stages
        steps = [
            lowering.add(*call._replace(items=shares), grain=call.items // shares, no_barrier=True) for call in stages
        ]
    return steps[1]


def add_winograd(lowering: Lowering, plan: AccumulationPlan, choice: Choice, x: View) -> None:
    """`x` is padded."""
    layer, bands = _Layer(lowering, plan, choice, as_image(x)), choice.tiling.bands
    lowering.extra_weight_bytes += choice.extra_bytes
    if surely_equal(bands, 1):
        products = _add_band(lowering, layer, choice, table(0))
    else:
        with each_part(lowering, bands, []) as parts:
            products = _add_band(lowering, layer, choice, parts.number.address)
    products.macs = plan.group.nodes[0].macs * lowering.repeats
