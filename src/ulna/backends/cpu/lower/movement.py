"""Pointwise groups and data movement. Most movement is only a new view, and costs no step."""

from collections.abc import Sequence
from functools import partial
from itertools import chain, groupby

import numpy as np

from ulna.backends.cpu.lower.buffers import slots
from ulna.backends.cpu.lower.halo import fill_halo
from ulna.backends.cpu.lower.loop_nests import Reducing, add_loop_nest
from ulna.backends.cpu.lower.lowering import Lowering, computed_view
from ulna.backends.cpu.lower.short_copies import Copy, add_short_copies, is_short
from ulna.backends.cpu.views import View
from ulna.codegen.expression import Encoding, ExpressionBuilder, Number
from ulna.codegen.fusion import Group
from ulna.extents import span
from ulna.ir import Graph, Storage, TensorType, Value
from ulna.ops import Broadcast, Concat, FromExtents, Pad, Pads, Pointwise, Reshape, Slice, Transpose
from ulna.ops.window import halo_for, is_padded


def finish(
    lowering: Lowering,
    group: Group,
    builder: ExpressionBuilder,
    anchor: Number | None = None,
    reducing: Reducing | None = None,
) -> None:
    """Compute the group in one nest, given what its anchor computes."""
    if group.anchor and anchor:
        builder.define(group.anchor.output, anchor)
    builder.extend(group.epilogue)
    output = lowering.place(group.output)
    add_loop_nest(lowering, builder, builder.stored(group.output, output.encoding), output, reducing=reducing)


def pointwise(lowering: Lowering, group: Group, op: Pointwise) -> None:
    finish(lowering, group, lowering.expression())


def _is_there(lowering: Lowering, value: Value, destination: View) -> bool:
    return 0 in destination.shape or (not value.constant and lowering.views[value].holds_the_same(destination))


def copy(lowering: Lowering, value: Value, destination: View, storage: Storage | None = None) -> None:
    """Write `value`, broadcast and rounded into `storage`, unless it is there already."""
    if _is_there(lowering, value, destination):
        return
    builder, result = lowering.expression(), Value(TensorType(value.shape, storage or value.storage))
    builder.define(result, builder.number(value))
    add_loop_nest(lowering, builder, builder.stored(result, destination.encoding), destination)


def _copy_all(lowering: Lowering, copies: Sequence[Copy]) -> None:
    """As `copy` does each in turn, but short ones that follow one another share a step."""
    outer_layers = lowering.layers
    needed = [each for each in copies if not _is_there(lowering, each.value, each.destination)]
    for are_short, run in groupby(needed, partial(is_short, lowering)):
        if are_short:
            add_short_copies(lowering, list(run))
        else:
            for each in run:
                lowering.layers = each.layers
                copy(lowering, each.value, each.destination, each.storage)
    lowering.layers = outer_layers


def copied(lowering: Lowering, value: Value, encoding: Encoding | None = None) -> View:
    """A dense copy of `value` in the arena."""
    view = View.dense(value.shape, encoding or lowering.view(value).encoding)
    copy(lowering, value, view)
    return view


def lower_into(lowering: Lowering, body: Graph, inputs: Sequence[View], outputs: Sequence[View]) -> None:
    """Add the steps of `body`, so that its results end up in `outputs`."""
    results, copies = lowering.lower_body(lowering, body, inputs, outputs), []
    for value, result, output in zip(body.outputs, results, outputs, strict=True):
        layers = value.producer.layers if value.producer else lowering.layers
        copies.append(Copy(lowering.alias(result, value.storage), output, value.storage, layers))
    _copy_all(lowering, copies)


def dense(lowering: Lowering, value: Value) -> View:
    view = lowering.view(value)
    return view if view.is_dense else copied(lowering, value)


def with_dense_channels(lowering: Lowering, value: Value, encoding: Encoding | None = None) -> View:
    view = lowering.view(value)
    return view if view.has_dense_channels and encoding in (None, view.encoding) else copied(lowering, value, encoding)


def _covers(halo: Pads | None, pads: Pads) -> bool:
    return halo is not None and all(have >= need for have, need in zip(chain(*halo), chain(*pads), strict=True))


def padded(lowering: Lowering, value: Value, pads: Pads, encoding: Encoding, fill: float | None = None) -> View:
    """`value` with its spatial axes padded: by `fill` as held or, by default, by real zeros."""
    if not is_padded(pads):
        return with_dense_channels(lowering, value, encoding)
    pads, view = ((0, 0), *pads, (0, 0)), lowering.view(value)
    if view.encoding != encoding or not _covers(view.halo, pads):
        view = View.with_halo(value.shape, encoding, halo_for(pads))
        copy(lowering, value, view)
    if fill is None:
        fill = value.quantization.zero_point + encoding.shift if value.quantization else 0
    fill_halo(lowering, view, np.asarray(fill))
    return view.interior(tuple((-before, -after) for before, after in pads))


def _operand(lowering: Lowering, group: Group) -> View:
    return lowering.view(group.nodes[0].inputs[0])


def reshape(lowering: Lowering, group: Group, op: Reshape) -> None:
    x, view = group.nodes[0].inputs[0], _operand(lowering, group).reshape(op.shape)
    if view is None:  # strides can't express it, so copy: to the planned destination if that has the old shape too
        view = lowering.buffers.destination(group.output)
        if (destination := view.reshape(x.shape)) is None:
            view = View.dense(op.shape, view.encoding)
            destination = View.dense(x.shape, view.encoding, view.buffer)
        copy(lowering, x, destination)
    _alias(lowering, group, view)


def _alias(lowering: Lowering, group: Group, view: View) -> None:
    """A view that has come back to its planned destination has that destination's halo."""
    destination = lowering.buffers.destination(group.output)
    lowering.views[group.output] = destination if view.holds_the_same(destination) else view


def from_extents(lowering: Lowering, group: Group, op: FromExtents) -> None:
    """No step either: it is made with the step table, when a shape is first met."""
    lowering.views[group.output] = computed_view(op.result, FromExtents.reference, op)


def transpose(lowering: Lowering, group: Group, op: Transpose) -> None:
    _alias(lowering, group, _operand(lowering, group).transpose(op.order))


def crop(lowering: Lowering, group: Group, op: Slice) -> None:
    lowering.views[group.output] = _operand(lowering, group).crop(op.ranges)


def broadcast(lowering: Lowering, group: Group, op: Broadcast) -> None:
    lowering.views[group.output] = _operand(lowering, group).broadcast(op.shape)


def concat(lowering: Lowering, group: Group, op: Concat) -> None:
    node = group.nodes[0]
    parts = zip(node.inputs, slots(lowering.place(node.output), node), strict=True)
    _copy_all(lowering, [Copy(value, slot, node.output.storage, lowering.layers) for value, slot in parts])


def pad(lowering: Lowering, group: Group, op: Pad) -> None:
    (x, fill), storage = group.nodes[0].inputs, group.output.storage
    view = lowering.place(group.output)
    for axis, (before, after) in enumerate(op.pads):
        extent = view.shape[axis]
        copy(lowering, fill, view.slice(axis, span(before)), storage)
        copy(lowering, fill, view.slice(axis, span(extent - after, extent)), storage)
        view = view.slice(axis, span(before, extent - after))
    copy(lowering, x, view, storage)
