"""Convolutions and matrix products, as problems for the matrix, depthwise and Winograd kernels."""

import math

import numpy as np

from ulna.backends.cpu.lower.context import Context
from ulna.backends.cpu.lower.linear import winograd, winograd_choice
from ulna.backends.cpu.lower.linear.depthwise import MAX_TAPS, add_depthwise
from ulna.backends.cpu.lower.linear.problem import Problem
from ulna.backends.cpu.lower.linear.products import add_product, best_product
from ulna.backends.cpu.lower.linear.sums import Sums, centred_encoding
from ulna.backends.cpu.lower.movement import copied, copy, padded, with_dense_channels
from ulna.backends.cpu.views import View, grid, merge_axes
from ulna.ir import Array, Value
from ulna.jit.targets import Product
from ulna.ops import Conv, MatMul
from ulna.passes.fusion import Group

_ROWS_WORTH_A_COPY = 32


def _readable(context: Context, x: Value, view: View, run: int, product: Product) -> View:
    """A step may read past a run's end, which only the arena allows."""
    if run % product.depth == 0 or view.buffer.in_arena:
        return view
    return copied(context, context.alias(view, x.storage))


def _repeated_channels(context: Context, x: Value, times: int) -> Value:
    view = context.view(x)
    repeated = View.dense((*x.shape[:-1], x.shape[-1] * times), view.encoding)
    last = x.rank - 1
    copy(context, context.alias(view.split(last, x.shape[-1]), x.storage), repeated.split(last, x.shape[-1]))
    return context.alias(repeated, x.storage)


def conv(context: Context, group: Group, op: Conv) -> None:
    window, groups, shape = op.window, op.groups, group.output.shape
    x, weights, *_ = group.nodes[0].inputs
    outputs, channels, depth = weights.shape[0], weights.shape[-1], math.prod(weights.shape[1:])
    sums = Sums(context, group, depth, lambda array: array.reshape(groups, -1, depth).transpose(0, 2, 1))

    if channels == 1 and groups > 1 and weights.constant and len(window.size) <= 2 and depth <= MAX_TAPS:
        x = x if outputs == groups else _repeated_channels(context, x, outputs // groups)
        add_depthwise(context, sums, window, padded(context, x, window.pads, sums.encoding))
        return

    whole = sums.encoding
    sums.lower_precision(channels)
    if choice := winograd_choice.choose(context, sums, op):
        winograd.add_winograd(context, sums, choice, padded(context, x, window.pads, whole))
        return

    def taps_and_run(view: View) -> tuple[Array, int]:
        """Neighbouring taps whose channels touch are one run."""
        strides = [*np.multiply(view.strides[1:-1], window.dilations).tolist(), 1]
        axes = merge_axes((*window.size, channels), [strides])
        run = axes.pop()[0] if axes and axes[-1][1] == (1,) else 1
        return grid([n for n, _ in axes], [stride * view.dtype.itemsize for _, (stride,) in axes]), run

    view = padded(context, x, window.pads, sums.encoding)
    product = best_product(context.target, sums, math.prod(shape[:-1]), taps_and_run(view)[1])
    view = _readable(context, x, view, taps_and_run(view)[1], product)
    between_pixels = np.multiply(view.strides[:-1], (1, *window.strides)).tolist()
    starts = view.strided((groups, *shape[:-1]), (channels, *between_pixels))
    last = len(shape) - 1
    problem = Problem(
        starts, 1, *taps_and_run(view), lambda y: y.split(last, groups).transpose([last, *range(last), last + 1])
    )
    matrix = None
    if not weights.constant:
        matrix = View.dense((groups, depth, outputs // groups), centred_encoding(weights, product))
        layout = matrix.strided(
            (groups, outputs // groups, *weights.shape[1:]),
            (
                matrix.strides[0],
                1,
                *(n * matrix.strides[1] for n in View.dense(weights.shape[1:], matrix.encoding).strides),
            ),
        )
        copy(context, context.alias(context.view(weights).split(0, groups), weights.storage), layout)
    add_product(context, sums, problem, product, matrix)


def matmul(context: Context, group: Group, op: MatMul) -> None:
    x, weights, *_ = group.nodes[0].inputs
    *batch, rows, columns = group.output.shape
    depth, weight_batch = x.shape[-1], (1,) * (len(batch) + 2 - weights.rank) + weights.shape[:-2]
    # Batch axes along which the weights change are groups. The others only add rows.
    changing = [axis for axis, n in enumerate(weight_batch) if n > 1]
    order = [*changing, *(axis for axis in range(len(batch) + 2) if axis not in changing)]
    sums = Sums(context, group, depth, lambda array: array.reshape(-1, depth, columns))
    sums.lower_precision(depth)
    product = best_product(context.target, sums, group.output.type.size // columns // math.prod(weight_batch), depth)

    view = _readable(context, x, with_dense_channels(context, x, sums.encoding), depth, product)
    view = view.broadcast((*batch, rows, depth)).transpose(order)
    starts = view.strided(view.shape[:-1], view.strides[:-1])
    problem = Problem(starts, len(changing), np.zeros(1, np.int32), depth, lambda y: y.transpose(order))
    matrix = None
    if not weights.constant:
        encoding = centred_encoding(weights, product)
        matrix = context.view(weights)
        crowds_the_cache = abs(matrix.strides[-2]) > 2 * columns  # far-apart rows fall into a few of its sets
        is_usable = matrix.has_dense_channels and matrix.encoding == encoding
        if not is_usable or (crowds_the_cache and rows >= _ROWS_WORTH_A_COPY):
            matrix = View.staggered(weights.shape, encoding)
            copy(context, weights, matrix)
        matrix = matrix.broadcast((*weight_batch, depth, columns)).transpose(order)
    add_product(context, sums, problem, product, matrix)
