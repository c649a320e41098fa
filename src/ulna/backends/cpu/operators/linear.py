"""Convolutions and matrix products, as problems for the matrix, depthwise and Winograd kernels."""

import math
import operator

from ulna.backends.cpu.depthwise.lowering import MAX_TAPS, add_depthwise
from ulna.backends.cpu.lower.lowering import Lowering
from ulna.backends.cpu.lower.movement import copied, copy, padded, with_dense_channels
from ulna.backends.cpu.matmul.accumulation import AccumulationPlan, centred_encoding
from ulna.backends.cpu.matmul.layer import add_matmul
from ulna.backends.cpu.matmul.problem import ConstantWeights, Problem, Runs
from ulna.backends.cpu.matmul.transposed import Transposed
from ulna.backends.cpu.views import View, merge_axes
from ulna.backends.cpu.winograd import choice as winograd_choice
from ulna.backends.cpu.winograd.lowering import add_winograd
from ulna.codegen.fusion import Group
from ulna.extents import maximum, surely_at_least, surely_equal, surely_same
from ulna.ir import Value
from ulna.jit.targets import Mac
from ulna.ops import Conv, MatMul, Window

_ROWS_WORTH_A_COPY = 32


def _readable(lowering: Lowering, x: Value, view: View, run: int, mac: Mac) -> View:
    """A K iteration may read past a run's end, which only the arena allows."""
    if run % mac.depth == 0 or view.buffer.in_arena:
        return view
    return copied(lowering, lowering.alias(view, x.storage))


def _repeated_channels(lowering: Lowering, x: Value, times: int) -> Value:
    view = lowering.view(x)
    repeated = View.dense((*x.shape[:-1], x.shape[-1] * times), view.encoding)
    last = x.rank - 1
    copy(lowering, lowering.alias(view.split(last, x.shape[-1]), x.storage), repeated.split(last, x.shape[-1]))
    return lowering.alias(repeated, x.storage)


def _window_runs(x: View, window: Window, channels: int) -> Runs:
    """Neighbouring taps whose channels touch are one run."""
    strides = [*map(operator.mul, x.strides[1:-1], window.dilations), 1]
    axes = merge_axes((*window.size, channels), [strides])
    length = axes.pop()[0] if axes and surely_same(axes[-1][1], (1,)) else 1
    return Runs(length, tuple(n for n, _ in axes), tuple(stride * x.dtype.itemsize for _, (stride,) in axes))


def _filters_as_matrix(lowering: Lowering, filters: Value, groups: int, mac: Mac) -> View:
    """Run-time filters, copied to `[group, K, output channel]`."""
    outputs, *filter_shape = filters.shape
    matrix = View.dense((groups, *filter_shape, outputs // groups), centred_encoding(filters, mac))
    last = len(matrix.shape) - 1
    source = lowering.alias(lowering.view(filters).split(0, groups), filters.storage)
    copy(lowering, source, matrix.transpose([0, last, *range(1, last)]))
    return View.dense((groups, math.prod(filter_shape), outputs // groups), matrix.encoding, matrix.buffer)


def _run_time_matrix(lowering: Lowering, weights: Value, rows: int, mac: Mac) -> View:
    """The weights where they lie, or a copy if the kernel can't read them there or would be slow to."""
    matrix, encoding = lowering.view(weights), centred_encoding(weights, mac)
    between_rows = maximum(matrix.strides[-2], -matrix.strides[-2])
    crowds_the_cache = not surely_at_least(2 * weights.shape[-1], between_rows)  # far rows fall into a few sets
    is_usable = (matrix.has_dense_channels or Transposed.suits(matrix, rows)) and matrix.encoding == encoding
    if not is_usable or (crowds_the_cache and not surely_at_least(_ROWS_WORTH_A_COPY - 1, rows)):
        matrix = View.staggered(weights.shape, encoding)
        copy(lowering, weights, matrix)
    return matrix


def conv(lowering: Lowering, group: Group, op: Conv) -> None:
    window, groups, shape = op.window, op.groups, group.output.shape
    x, weights, *_ = group.nodes[0].inputs
    outputs, channels, depth = weights.shape[0], weights.shape[-1], math.prod(weights.shape[1:])
    plan = AccumulationPlan(lowering, group, depth, lambda array: array.reshape(groups, -1, depth).transpose(0, 2, 1))

    if channels == 1 and groups > 1 and weights.constant and len(window.size) <= 2 and depth <= MAX_TAPS:
        x = x if outputs == groups else _repeated_channels(lowering, x, outputs // groups)
        add_depthwise(lowering, plan, window, padded(lowering, x, window.pads, plan.encoding))
        return

    whole = plan.encoding
    plan.lower_precision(channels)
    if choice := winograd_choice.choose(lowering, plan, op):
        add_winograd(lowering, plan.in_words(), choice, padded(lowering, x, window.pads, whole))
        return

    view = padded(lowering, x, window.pads, plan.encoding)
    run_length = _window_runs(view, window, channels).length
    plan.use_matrix_instruction(math.prod(shape[:-1]), run_length)
    view = _readable(lowering, x, view, run_length, plan.mac)
    between_pixels, last = map(operator.mul, view.strides[:-1], (1, *window.strides)), len(shape) - 1
    matrix = (
        plan.constant_weights(groups) if weights.constant else _filters_as_matrix(lowering, weights, groups, plan.mac)
    )
    problem = Problem(
        plan.mac,
        x=view.strided((groups, *shape[:-1]), (channels, *between_pixels)),
        group_axes=1,
        runs=_window_runs(view, window, channels),
        weights=matrix,
        channels=outputs // groups,
        arrange=lambda y: y.split(last, groups).transpose([last, *range(last), last + 1]),
        node=group.nodes[0],
    )
    add_matmul(lowering, plan, problem)


def matmul(lowering: Lowering, group: Group, op: MatMul) -> None:
    x, weights, *_ = group.nodes[0].inputs
    *batch, rows, columns = group.output.shape
    depth, weight_batch = x.shape[-1], (1,) * (len(batch) + 2 - weights.rank) + weights.shape[:-2]
    # Batch axes along which the weights change are groups. The others only add rows.
    changing = [axis for axis, n in enumerate(weight_batch) if not surely_equal(n, 1)]
    order = [*changing, *(axis for axis in range(len(batch) + 2) if axis not in changing)]
    plan = AccumulationPlan(lowering, group, depth, lambda array: array.reshape(-1, depth, columns))
    plan.lower_precision(depth)
    groups = math.prod(weight_batch)
    plan.use_matrix_instruction(group.output.type.size // columns // groups, depth)

    view = _readable(lowering, x, with_dense_channels(lowering, x, plan.encoding), depth, plan.mac)
    view = view.broadcast((*batch, rows, depth)).transpose(order)
    matrix: ConstantWeights | View
    if weights.constant:
        matrix = plan.constant_weights(groups)
    else:
        matrix = _run_time_matrix(lowering, weights, rows, plan.mac)
        matrix = matrix.broadcast((*weight_batch, depth, columns)).transpose(order)
    problem = Problem(
        plan.mac,
        x=view.strided(view.shape[:-1], view.strides[:-1]),
        group_axes=len(changing),
        runs=Runs(depth),
        weights=matrix,
        channels=columns,
        arrange=lambda y: y.transpose(order),
        node=group.nodes[0],
    )
    add_matmul(lowering, plan, problem)
