"""Merging ops that only move elements."""

from ulna.extents import length, span
from ulna.ir import Node, Value
from ulna.ops import Gather, Reshape, Slice, Transpose
from ulna.passes.matching import moved_by, moves_data
from ulna.passes.rewrite import Rewriter, rule


@rule(Reshape)
def merge_reshapes(r: Rewriter, node: Node, op: Reshape) -> Value | None:
    first = moved_by(node.inputs[0], Reshape)
    return r.reshape(first.source, op.shape) if first and moved_by(node.output, Reshape) else None


@rule(Transpose)
def merge_transposes(r: Rewriter, node: Node, op: Transpose) -> Value | None:
    first = moved_by(node.inputs[0], Transpose)
    if not first or not moved_by(node.output, Transpose):
        return None
    return r.transpose(first.source, [first.op.order[axis] for axis in op.order])


@rule(Transpose)
def transpose_as_reshape(r: Rewriter, node: Node, op: Transpose) -> Value | None:
    """Moving axes of extent 1 moves no data."""
    (x,) = node.inputs
    if moves_data(x.shape, op.order) or not moved_by(node.output, Transpose):
        return None
    return r.reshape(x, node.output.shape)


def _within(outer: range, inner: range) -> range:
    """The items of `outer` at the places `inner`."""
    first, step = outer.start + inner.start * outer.step, outer.step * inner.step
    return span(first, first + length(inner) * step, step)


@rule(Slice)
def merge_slices(r: Rewriter, node: Node, op: Slice) -> Value | None:
    first = moved_by(node.inputs[0], Slice)
    if not first or not moved_by(node.output, Slice) or not node.output.type.size:
        return None
    pairs = zip(first.op.ranges, op.ranges, strict=True)
    return r.crop(first.source, [_within(outer, inner) for outer, inner in pairs])


@rule(Gather)
def gather_as_slice(r: Rewriter, node: Node, op: Gather) -> Value | None:
    """One constant index picks a slice, which needs no copy."""
    x, indices = node.inputs
    if not indices.constant or indices.type.size != 1 or op.batch_axes or not moved_by(node.output, Gather):
        return None
    index, extent = indices.data.item(), x.shape[op.axis]
    if not -extent <= index < extent:
        return None
    place = index + extent if index < 0 else index
    return r.reshape(r.slice(x, op.axis, span(place, place + 1)), node.output.shape)
