"""Gathers, scatters, interpolation and the choice of boxes: steps whose addresses come from data."""

import math
import operator
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from ulna.backends.cpu.kernels.suppression import TREE_BYTES_PER_BOX, Suppression
from ulna.backends.cpu.lower.loop_nests import add_loop_nest
from ulna.backends.cpu.lower.lowering import Arguments, Lowering
from ulna.backends.cpu.lower.movement import copied, copy, dense, finish, with_dense_channels
from ulna.backends.cpu.lower.shape_data import shape_data
from ulna.backends.cpu.passes.rearranging import Overread
from ulna.backends.cpu.passes.resampling import Resample
from ulna.backends.cpu.views import Address, Buffer, View
from ulna.codegen.expression import ExpressionBuilder, Number
from ulna.codegen.fusion import Group
from ulna.extents import deferred, has_free, holds, minimum, surely_at_least
from ulna.ir import INT32, Array, DType, Shape, Value
from ulna.ops import FromExtents, Gather, GatherND, Resize, ScatterND
from ulna.ops.detection import NonMaxSuppression

_CYCLES_PER_PICK = 500
_SHORT_SLICE = 64
"""Up to this many elements for each index, checking the index costs a good share of the copy."""


def byte_offset(lowering: Lowering, builder: ExpressionBuilder, indices: View, view: View, axis: int) -> int:
    """The term for how far `indices` reach along an axis of `view`."""
    limits = (builder.data(n, INT32) for n in (view.shape[axis], view.byte_strides[axis]))
    return builder.term("offset", INT32, builder.load(lowering.alias(indices)), *limits)


def fetch(lowering: Lowering, builder: ExpressionBuilder, like: Value, view: View, offset: int) -> Number:
    """The number `offset` bytes from each position of `view`, which holds elements of `like`."""
    source = lowering.alias(view, like.storage)
    return builder.held(builder.term("fetch", view.dtype, offset, detail=builder.operand(source)), source)


def _spanning(view: View, axis: int, count: int, extents: Shape) -> View:
    """`view` with `count` axes from `axis` replaced by `extents`, along which it doesn't move."""
    shape = (*view.shape[:axis], *extents, *view.shape[axis + count :])
    return view.strided(shape, (*view.strides[:axis], *[0] * len(extents), *view.strides[axis + count :]))


def _planned(indices: Value) -> Array | None:
    """Their elements, perhaps deferred, if those follow from the shapes alone."""
    if indices.producer and isinstance(indices.producer.op, FromExtents):
        return deferred(FromExtents.reference, indices.producer.op)
    return indices.data if indices.constant else None


def _lie_within(places: Array, extent: int) -> bool:
    return -extent <= int(places.min()) and int(places.max()) < extent


def _offsets(places: Array, extent: int, stride: int) -> Array:
    return places.astype(np.int64) % extent * stride


def gather(lowering: Lowering, group: Group, op: Gather) -> None:
    (x, indices), builder = group.nodes[0].inputs, lowering.expression()
    view, index_view = lowering.view(x), lowering.view(indices)
    # Axes of extent 1, after the indices' own and before them, line the indices up with the result.
    index_view = _spanning(index_view, indices.rank, 0, (1,) * (x.rank - op.axis - 1))
    index_view = _spanning(index_view, op.batch_axes, 0, (1,) * (op.axis - op.batch_axes))
    extent, stride = x.shape[op.axis], view.byte_strides[op.axis]
    is_fixed = indices.constant and not has_free((extent, stride))
    is_worth_a_table = is_fixed or surely_at_least(_SHORT_SLICE, math.prod(x.shape[op.axis + 1 :]))
    places = _planned(indices) if is_worth_a_table else None
    if places is not None and holds(_lie_within, places, extent):  # no check is needed at run time
        offset = shape_data(lowering, builder, deferred(_offsets, places, extent, stride), index_view.shape, INT32)
    else:
        offset = byte_offset(lowering, builder, index_view, view, op.axis)
    source = _spanning(view, op.axis, 1, indices.shape[op.batch_axes :])
    finish(lowering, group, builder, fetch(lowering, builder, x, source, offset))


def _picked(lowering: Lowering, builder: ExpressionBuilder, view: View, indices: Value) -> tuple[View, int]:
    """The first slice of `view` at every row of `indices`, and the offset of the slice that the row picks."""
    *rows, depth = indices.shape
    coordinates = [lowering.view(indices).slice(len(rows), range(axis, axis + 1)) for axis in range(depth)]
    aligned = [_spanning(column, len(rows), 1, (1,) * (len(view.shape) - depth)) for column in coordinates]
    offsets = [byte_offset(lowering, builder, column, view, axis) for axis, column in enumerate(aligned)]
    return _spanning(view, 0, depth, tuple(rows)), reduce(partial(builder.map, "add"), offsets)


def gather_nd(lowering: Lowering, group: Group, op: GatherND) -> None:
    (x, indices), builder = group.nodes[0].inputs, lowering.expression()
    slices, offset = _picked(lowering, builder, lowering.view(x), indices)
    finish(lowering, group, builder, fetch(lowering, builder, x, slices, offset))


def scatter_nd(lowering: Lowering, group: Group, op: ScatterND) -> None:
    (x, indices, updates), builder = group.nodes[0].inputs, lowering.expression()
    result = lowering.place(group.output)
    copy(lowering, x, result)
    if updates.type.size:
        update = builder.load(updates)
        slices, offset = _picked(lowering, builder, result, indices)
        if op.combine != "replace":
            update = builder.map(op.combine, fetch(lowering, builder, x, slices, offset).term, update)
        add_loop_nest(lowering, builder, builder.term("scatter", result.dtype, offset, update), slices, exact=True)


def overread(lowering: Lowering, group: Group, op: Overread) -> None:
    """Only a view, if it is in the arena: nowhere else can a kernel read past the end."""
    (x,) = group.nodes[0].inputs
    view = with_dense_channels(lowering, x)
    view = view if view.buffer.in_arena else copied(lowering, x)
    view.buffer.slack = max(view.buffer.slack, op.extra * view.dtype.itemsize)
    lowering.views[group.output] = view.strided(group.output.shape, (*view.strides[:-1], 1))


def _samples(resize: Resize, old: int, new: int, stride: int) -> tuple[Array, ...]:
    """For each new index: the offset of one old element and its weight, and those of another."""
    first, second, share = resize.samples(old, new)
    return first * stride, 1 - share, second * stride, share


def resample(lowering: Lowering, group: Group, op: Resample) -> None:
    (x,), builder, shape = group.nodes[0].inputs, lowering.expression(), group.nodes[0].output.shape
    view, sampling = lowering.view(x), replace(op.resize, shape=())
    source = view.strided(shape, [0 if axis in op.axes else stride for axis, stride in enumerate(view.strides)])

    def sampled(axis: int, place: int, dtype: DType) -> int:
        samples = deferred(_samples, sampling, x.shape[axis], shape[axis], view.byte_strides[axis])
        numbers: Any = deferred(operator.getitem, samples, place)
        return shape_data(lowering, builder, numbers, (shape[axis], *[1] * (x.rank - axis - 1)), dtype)

    def weighted(axis: int, place: int) -> int:
        real = builder.real(fetch(lowering, builder, x, source, sampled(axis, place, INT32)))
        return builder.map("mul", real, sampled(axis, place + 1, np.result_type(x.storage.real_dtype, np.float32)))

    if sampling.method == "linear":
        (axis,) = op.axes
        number = Number(builder.map("add", weighted(axis, 0), weighted(axis, 2)))
    else:
        offset = reduce(partial(builder.map, "add"), [sampled(axis, 0, INT32) for axis in op.axes])
        number = fetch(lowering, builder, x, source, offset)
    finish(lowering, group, builder, number)


def suppress(lowering: Lowering, group: Group, op: NonMaxSuppression) -> None:
    boxes, scores = group.nodes[0].inputs
    rows, total = scores.shape
    shares = minimum(rows, lowering.options.threads)
    picks = lowering.views[group.output] = View.dense(group.output.shape, lowering.natural(group.output))
    box_address, score_address = (dense(lowering, x).address for x in (boxes, scores))
    arguments: Arguments = {
        "boxes": box_address,
        "scores": score_address,
        "picks": picks.address,
        "trees": Address(Buffer(shares * total * TREE_BYTES_PER_BOX)),
        "rows": rows,
        "shares": shares,
        "box_count": total,
        "pick_count": op.count,
        "min_score": np.array(op.min_score, np.float32),
        "max_overlap": np.array(op.max_overlap, np.float32),
    }
    lowering.add(Suppression(), shares, arguments, rows * (6 * total + op.count * _CYCLES_PER_PICK))
