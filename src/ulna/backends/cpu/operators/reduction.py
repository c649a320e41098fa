"""Reductions, pooling and running sums."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ulna.backends.cpu.kernels.choose_scale import RangeScale
from ulna.backends.cpu.kernels.reduction import FewTerms, Reduction, RunningSums, ShortSearch
from ulna.backends.cpu.lower.loop_nests import Reducing, add_loop_nest, power_of_two_tile, power_of_two_within
from ulna.backends.cpu.lower.lowering import Arguments, Lowering, cycles_for, table_for
from ulna.backends.cpu.lower.movement import copied, finish, padded
from ulna.backends.cpu.lower.shape_data import shape_data
from ulna.backends.cpu.passes.normalization import MaxOfNumbers, MeanSquare
from ulna.backends.cpu.views import View, grid, merge_axes
from ulna.codegen.expression import (
    Encoding,
    ExpressionBuilder,
    Number,
    accumulator_factor,
    has_wide_levels,
    scale_and_zero,
)
from ulna.codegen.fusion import Group
from ulna.extents import deferred, example, has_free, is_free, minimum, span, surely_at_least, surely_equal
from ulna.ir import FLOAT32, FLOAT64, INT32, INT64, Array, DType, Shape, Value, is_float
from ulna.jit.targets.portable import SEGMENT
from ulna.jit.values import I16
from ulna.ops import ArgReduce, Builder, CumSum, Pool, Reduce, constant
from ulna.ops.dynamic_quantization import ChooseScale
from ulna.ops.reduction import extremes

_MAX_LANES_ALONG_RUN = 32
_MIN_LANES_ALONG_RUN = 8
_MIN_SEARCHED_RUN = 64
_MAX_UNROLLED_TAPS = 16
_CYCLES_FOR_A_SCALE = 40
_MAX_FLOAT32_TERMS = 64
"""Each lane of a float32 accumulator takes at most this many terms. Longer sums are in float64."""


class _Terms(NamedTuple):
    """The elements behind one result: runs of `length` at each position of the outer axes. Strides are in elements."""

    outer: Sequence[tuple[int, Shape]]
    length: int
    stride: int

    @property
    def runs(self) -> int:
        return math.prod(extent for extent, _ in self.outer)

    @property
    def size(self) -> int:
        return self.runs * self.length

    def fill_lanes(self, least_length: int = _MIN_LANES_ALONG_RUN) -> bool:
        """Whether the lanes lie along the runs. They do for any free length, so that one plan serves all."""
        return surely_equal(self.stride, 1) and (is_free(self.length) or self.length >= least_length)


def _terms(extents: Sequence[int], strides: Sequence[int]) -> _Terms:
    *outer, (length, (stride,)) = merge_axes(extents, [strides]) or [(1, (0,))]
    return _Terms(outer, length, stride)


def _first_along(view: View, axes: Shape) -> View:
    return view.crop([span(1 if axis in axes else n) for axis, n in enumerate(view.shape)])


def _along_axes(view: View, axes: Shape) -> tuple[View, _Terms]:
    terms = _terms([view.shape[axis] for axis in axes], [view.strides[axis] for axis in axes])
    return _first_along(view, axes), terms


def _lanes_along_run(length: int, accumulator: DType) -> int:
    return power_of_two_tile(length, _MAX_LANES_ALONG_RUN // 2 if accumulator == FLOAT64 else _MAX_LANES_ALONG_RUN)


def _reducing(kind: str, accumulator: DType, source: View, terms: _Terms) -> Reducing:
    """Reduce the `terms` that follow each position of `source`. `accumulator` may be a deferred call."""
    itemsize = source.dtype.itemsize
    along_run = terms.fill_lanes(_MIN_SEARCHED_RUN if kind.startswith("arg") else _MIN_LANES_ALONG_RUN)
    lanes = deferred(_lanes_along_run, terms.length, accumulator) if along_run else 1
    kernel = partial(Reduction, kind=kind, accumulator=accumulator, lanes_along_run=lanes)
    arguments: Arguments = {
        "runs": table_for(grid, [n for n, _ in terms.outer], [step * itemsize for _, (step,) in terms.outer]),
        "runs_bytes": 4 * terms.runs,
        "length": terms.length,
        "stride": terms.stride * itemsize,
    }
    return Reducing(source, kernel, arguments, terms.size, "scalar" if along_run else "row")


def _unrolled(lowering: Lowering, kind: str, accumulator: DType, source: View, terms: _Terms) -> Reducing:
    offsets = [0]
    for extent, (stride,) in (*terms.outer, (terms.length, (terms.stride,))):
        offsets = [offset + i * stride * source.dtype.itemsize for offset in offsets for i in range(extent)]
    kernel = partial(FewTerms, kind=kind, accumulator=accumulator, terms=len(offsets))
    channels = source.shape[-1]
    loads_cheaply = not is_free(channels) and (lowering.target.has_masks or int(channels).bit_count() <= 2)
    return Reducing(source, kernel, {"offsets": offsets}, len(offsets), "pixels" if loads_cheaply else "row")


def _float_sum_type(count: int, lanes: int) -> DType:
    return FLOAT64 if count > _MAX_FLOAT32_TERMS * lanes else FLOAT32


def _accumulator_type(x: Value, view: View, kind: str, terms: _Terms) -> DType:
    """For a float sum of a free count it is a deferred call, and each type is a variant of the kernel."""
    is_sum = kind in ("sum", "mean")
    if x.dtype == FLOAT64:
        return FLOAT64
    if is_float(x.dtype):
        lanes = minimum(terms.length, _MAX_LANES_ALONG_RUN) if terms.fill_lanes() else 1
        return deferred(_float_sum_type, terms.size, lanes) if is_sum else FLOAT32
    if is_sum and x.quantization:
        largest_sum = terms.size * 2 ** (8 * x.dtype.itemsize)
        return INT32 if largest_sum < 2**31 else INT64
    return INT64 if kind == "mean" and view.dtype.itemsize < 8 else view.dtype


class _Divisors(NamedTuple):
    """What a mean divides by: one number, or one for each position. They may be free, or a deferred call."""

    numbers: Array | int
    shape: Shape = ()


def _quantized_sum(element: Number, count: int, accumulator: DType) -> Number:
    if is_free(count):  # all that is known of its size is that the accumulator holds it
        return Number(element.term, element.offset * count, element.scale, magnitude=extremes(accumulator)[1])
    return Number(element.term, element.offset * count, element.scale, magnitude=element.magnitude * int(count))


def _mean_factors(scale: float, divisors: Array | int, unit: float, accumulator: DType) -> Array:
    return accumulator_factor(scale / divisors / unit, accumulator)


def _free_quantized_mean(
    lowering: Lowering,
    builder: ExpressionBuilder,
    total: Number,
    divisors: _Divisors,
    result: Value,
    accumulator: DType,
) -> Number:
    """The arithmetic that the builder gives a known scale, with the factors worked out for each shape."""
    unit: Array | float
    if has_wide_levels(result):
        dtype, unit, factors = FLOAT64, 1.0, deferred(operator.truediv, total.scale, divisors.numbers)
    else:
        dtype, unit = FLOAT32, scale_and_zero(result)[0]
        factors = deferred(_mean_factors, total.scale, divisors.numbers, unit, accumulator)
    centred = builder.cast(builder.centred(total), dtype)
    return Number(builder.map("mul", centred, shape_data(lowering, builder, factors, divisors.shape, dtype)), 0, unit)


def _finish(
    lowering: Lowering, group: Group, reducing: Reducing, accumulator: DType, kind: str, divisors: _Divisors
) -> None:
    (x, *centre), result, builder = group.nodes[0].inputs, group.nodes[0].output, lowering.expression()
    if centre:
        builder.operand(*centre)
        reducing = replace(reducing, kernel=partial(reducing.kernel, has_centre=True))
    dtype = FLOAT64 if has_free(accumulator) else accumulator  # all of the kernel's variants share the expression
    term = builder.term("input", dtype)
    number = builder.held(term, x)
    if kind in ("sum", "mean") and x.quantization:
        number = _quantized_sum(number, reducing.count, dtype)
        if kind == "mean" and has_free(divisors):
            number = _free_quantized_mean(lowering, builder, number, divisors, result, dtype)
        elif kind == "mean":
            number = replace(number, scale=number.scale / example(divisors.numbers))
    elif kind == "mean" and dtype == FLOAT64 and x.dtype != FLOAT64:
        reciprocals = deferred(operator.truediv, 1, divisors.numbers)  # whose rounding is far below float32's
        number = Number(builder.map("mul", term, shape_data(lowering, builder, reciprocals, divisors.shape, dtype)))
    elif kind == "mean":
        number = Number(builder.map("div", term, shape_data(lowering, builder, *divisors, dtype)))
    finish(lowering, group, builder, number, reducing)


def reduce(lowering: Lowering, group: Group, op: Reduce) -> None:
    x = group.nodes[0].inputs[0]
    if not x.type.size:  # with a free extent it has not been folded, but every result is the same
        builder, nothing = lowering.expression(), constant(np.empty(0, x.storage.real_dtype))
        finish(lowering, group, builder, builder.number(Builder().reduce(op.kind, nothing, [0])))
        return
    source, terms = _along_axes(lowering.view(x), op.axes)
    if is_float(x.dtype) and group.nodes[0].output.dtype == FLOAT64:
        accumulator = FLOAT64
    else:
        accumulator = _accumulator_type(x, source, op.kind, terms)
    reducing = _reducing(op.kind.replace("mean", "sum"), accumulator, source, terms)
    _finish(lowering, group, reducing, accumulator, op.kind, _Divisors(terms.size))


def mean_square(lowering: Lowering, group: Group, op: MeanSquare) -> None:
    x = group.nodes[0].inputs[0]
    source, terms = _along_axes(lowering.view(x), op.axes)
    accumulator = _accumulator_type(x, source, "mean", terms)
    reducing = _reducing("sum_of_squares", accumulator, source, terms)
    _finish(lowering, group, reducing, accumulator, "mean", _Divisors(terms.size))


def max_of_numbers(lowering: Lowering, group: Group, op: MaxOfNumbers) -> None:
    (x,) = group.nodes[0].inputs
    source, terms = _along_axes(lowering.view(x), op.axes)
    kind = "max_of_numbers" if terms.fill_lanes() else "max"  # across short rows, LLVM's code for `max` is the faster
    _finish(lowering, group, _reducing(kind, x.dtype, source, terms), x.dtype, "max", _Divisors(1))


def choose_scale(lowering: Lowering, group: Group, op: ChooseScale) -> None:
    (x,), results = group.nodes[0].inputs, group.nodes[0].outputs
    view = lowering.view(x)
    # The order of an item's elements doesn't matter, so a transposed tensor needs no copy.
    within_item = sorted(range(op.batch_axes, x.rank), key=lambda axis: -example(view.strides[axis]))
    if not view.transpose([*range(op.batch_axes), *within_item]).is_dense:
        view = copied(lowering, x)
    lowering.views.update({y: View.dense(y.shape, Encoding(y.dtype)) for y in results})
    scales, zero_points = (lowering.view(y).address for y in results)
    length = math.prod(x.shape[op.batch_axes :])
    arguments: Arguments = {"x": view.address, "scales": scales, "zero_points": zero_points, "length": length}
    items = results[0].type.size
    cycles = items * _CYCLES_FOR_A_SCALE + cycles_for(x.type.size, 1 / lowering.target.lanes(FLOAT32))
    lowering.add(RangeScale(op), items, arguments, cycles)


def running_sum(lowering: Lowering, group: Group, op: CumSum) -> None:
    x, builder = group.nodes[0].inputs[0], lowering.expression()
    view, output = lowering.view(x), lowering.place(group.output)
    accumulator, length = FLOAT64 if is_float(x.dtype) else view.dtype, x.shape[op.axis]
    arguments: Arguments = {
        "length": length,
        "stride": view.strides[op.axis] * view.dtype.itemsize,
        "output_stride": output.strides[op.axis] * output.dtype.itemsize,
    }
    source = _first_along(view, (op.axis,))
    is_contiguous = any(surely_equal(view.strides[op.axis], step) for step in (1, -1))
    kernel = partial(RunningSums, accumulator=accumulator)
    lines = Reducing(source, kernel, arguments, length, "scalar" if is_contiguous else "row")
    result = builder.cast(builder.term("input", accumulator), output.dtype)
    add_loop_nest(lowering, builder, result, _first_along(output, (op.axis,)), reducing=lines)


def _suits_short_search(source: View, terms: _Terms) -> bool:
    """Runs of up to four elements load a tile at a time as they are. Past 256, a byte can't hold a position."""
    is_short = not is_free(terms.length) and 4 < terms.length <= 256
    fills_lanes = not surely_at_least(SEGMENT - 1, math.prod(source.shape))
    compares_as_held = source.dtype == FLOAT32 or source.dtype.kind in "iu"
    return is_short and fills_lanes and compares_as_held and surely_equal(terms.stride, 1)


def arg_reduce(lowering: Lowering, group: Group, op: ArgReduce) -> None:
    x, builder = group.nodes[0].inputs[0], lowering.expression()
    source, terms = _along_axes(lowering.view(x), (op.axis,))
    if _suits_short_search(source, terms):
        piece = power_of_two_within(min(int(terms.length), SEGMENT // source.dtype.itemsize))
        kernel = partial(ShortSearch, kind=op.kind, piece=piece)
        reducing = Reducing(source, kernel, {"length": terms.length}, terms.length, "row")
    else:
        is_narrow_integer = source.dtype.kind in "biu" and source.dtype.itemsize < 4
        accumulator = INT32 if is_narrow_integer else _accumulator_type(x, source, op.kind, terms)
        reducing = _reducing(f"arg{op.kind}", accumulator, source, terms)
    finish(lowering, group, builder, Number(builder.term("input", INT32)), reducing)


def _pool_divisors(op: Pool, x: Value, result: Value) -> _Divisors:
    if op.kind == "max" or op.counts_whole_window:
        return _Divisors(math.prod(op.window.size))
    divisors = deferred(Pool.divisors, op, x.shape[1:-1])
    if has_free(divisors) or np.ptp(divisors):
        return _Divisors(divisors, (*result.shape[1:-1], 1))
    return _Divisors(int(divisors.flat[0]))


def pool(lowering: Lowering, group: Group, op: Pool) -> None:
    x, window = group.nodes[0].inputs[0], op.window
    encoding, lowest = lowering.view(x).encoding, None
    if op.kind == "max":
        lowest = extremes(x.dtype)[0] + encoding.shift
    view = padded(lowering, x, window.pads, encoding, lowest)
    batch_stride, *spatial, channel_stride = view.strides
    source = view.strided(
        group.output.shape, [batch_stride, *map(operator.mul, spatial, window.strides), channel_stride]
    )
    terms = _terms(window.size, list(map(operator.mul, spatial, window.dilations)))
    accumulator, kind = _accumulator_type(x, view, op.kind, terms), op.kind.replace("mean", "sum")
    if not is_free(terms.size) and terms.size <= _MAX_UNROLLED_TAPS:
        is_sum_of_bytes = kind == "sum" and x.quantization is not None and x.dtype.itemsize == 1
        reducing = _unrolled(lowering, kind, I16 if is_sum_of_bytes else accumulator, source, terms)
    else:
        reducing = _reducing(kind, accumulator, source, terms)
    _finish(lowering, group, reducing, accumulator, op.kind, _pool_divisors(op, x, group.output))
