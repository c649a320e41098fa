"""Sinking transposes until they cancel, so that a channels-first model runs channels-last throughout.

Each rule turns `op(transpose(x))` into `transpose(op'(x))`. It applies where the op's other operands can
be transposed for free. The transpose back to channels-first, which importers write after each convolution,
sinks even where they can't, because the next convolution will cancel it.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import TypeVar

from ulna.ir import Node, Op, Shape, Value, with_rank
from ulna.ops import (
    Conv,
    MatMul,
    Pointwise,
    Reshape,
    Standardize,
    Transpose,
    TransposedConv,
)
from ulna.passes.matching import before_reshape, inverse, moved_by, moves_data, per_axis, reshape_blocks, same_shape
from ulna.passes.rewrite import Rewriter, rule

T = TypeVar("T")
_MAX_EPILOGUE = 8


@cache
def _to_channels_first(rank: int) -> Shape:
    return (0, rank - 1, *range(1, rank - 1))


def _restores_channels(order: Shape) -> bool:
    """At rank 3 the order is its own inverse, so it says nothing of direction."""
    return len(order) > 3 and order == _to_channels_first(len(order))


def _permuted(items: Sequence[T], order: Sequence[int]) -> tuple[T, ...]:
    return tuple(items[axis] for axis in order)


def _transposes_freely(x: Value, order: Shape) -> bool:
    if x.constant or not moves_data(with_rank(x.shape, len(order)), order):
        return True
    made = moved_by(x, Transpose)
    if not made or x.rank != len(order):
        return False
    return not moves_data(made.source.shape, _permuted(made.op.order, order))


def _transposed(r: Rewriter, x: Value, order: Shape) -> Value:
    """`x`, as broadcast to the rank of `order`, transposed with as little as will do."""
    if x.rank == len(order) and (made := moved_by(x, Transpose)):
        x, order = made.source, _permuted(made.op.order, order)
    shape = with_rank(x.shape, len(order))
    if moves_data(shape, order):
        return r.transpose(r.reshape(x, shape), order)
    return r.reshape(x, _permuted(shape, order))


def _largest_transposed(node: Node) -> tuple[Value, Shape] | None:
    """Among the operands that a transpose makes and that have the result's rank, the largest, and its order."""
    found = []
    for x in node.inputs:
        if x.producer and (made := moved_by(x, Transpose)) and x.rank == node.output.rank:
            found.append((x, made.op.order))
    if len(found) < 2:
        return found[0] if found else None
    return max(found, key=lambda pair: (pair[0].type.size, _restores_channels(pair[1])))


def _is_worth_sinking(op: Op, leader: Value, order: Shape, operands: Sequence[Value]) -> bool:
    back, last = inverse(order), len(order) - 1
    if _restores_channels(order) and moves_data(leader.shape, back):
        return True
    makes_rows_contiguous = op.row_axis == last and order[last] != last and not _restores_channels(order)
    return not makes_rows_contiguous and all(_transposes_freely(x, back) for x in operands)


@rule(Op)
def sink_through_op(r: Rewriter, node: Node, op: Op) -> Value | None:
    """Any op that can renumber its axes."""
    if len(node.outputs) != 1 or not (found := _largest_transposed(node)):
        return None
    leader, order = found
    if not (permuted := op.permuted(order, *[x.type for x in node.inputs])):
        return None
    laid_out, others = node.inputs[: permuted.operands], node.inputs[permuted.operands :]
    if any(map(per_axis, (node.output, *laid_out))) or not _is_worth_sinking(op, leader, order, laid_out):
        return None
    operands = [x if x.constant and x.type.size == 1 else _transposed(r, x, inverse(order)) for x in laid_out]
    return r.transpose(r.apply(permuted.op, *operands, *others, storage=node.output.storage), order)


@rule(Reshape)
def sink_through_reshape(r: Rewriter, node: Node, op: Reshape) -> Value | None:
    """Split and merge axes where they lie before the transpose.

    Axes that merge out of order, as in a channel shuffle, keep a transpose of their own.
    """
    made = moved_by(node.inputs[0], Transpose)
    if not made or not moved_by(node.output, Reshape) or not node.output.type.size:
        return None
    (first, x), shape = made, op.shape
    blocks = [(_permuted(first.order, old), new) for old, new in reshape_blocks(node.inputs[0].shape, shape)]
    blocks.sort(key=lambda block: min(block[0]))
    inner = [axis for old, _ in blocks for axis in old]
    laid_out = [axis for _, new in blocks for axis in new]
    if laid_out == sorted(laid_out):
        return r.reshape(x, shape) if inner == sorted(inner) else None
    # Axes of extent 1 can go anywhere: to where the next convolution wants them, or else where they are.
    layout = inverse(_to_channels_first(len(shape)))
    if [axis for axis in layout if shape[axis] != 1] != laid_out:
        layout = _filled_in(laid_out, shape)
    if inner != sorted(inner):
        if not _restores_channels(inverse(layout)):
            return None
        x = r.transpose(x, _filled_in(inner, x.shape))
    return r.transpose(r.reshape(x, _permuted(shape, layout)), inverse(layout))


def _filled_in(axes: Sequence[int], shape: Shape) -> Shape:
    """An order that leaves axes of extent 1 in place, and has `axes` in the other places."""
    rest = iter(axes)
    return tuple(axis if n == 1 else next(rest) for axis, n in enumerate(shape))


@rule(Standardize)
def unflatten_group_norm(r: Rewriter, node: Node, op: Standardize) -> Value | None:
    """Exporters flatten each group of channels with its pixels, which no transpose can sink through."""
    (flat,) = node.inputs
    x = before_reshape(flat)
    made = moved_by(x, Transpose)
    if not made or not _restores_channels(made.op.order) or flat.rank != 3 or op.axes != (2,) or not x.type.size:
        return None
    batch, groups, _ = flat.shape
    if batch != x.shape[0] or x.shape[1] % groups or per_axis(node.output):
        return None
    grouped = r.reshape(x, (batch, groups, -1, *x.shape[2:]))
    over_group = replace(op, axes=tuple(range(2, grouped.rank)))
    return r.reshape(r.apply(over_group, grouped, storage=node.output.storage), flat.shape)


@rule(MatMul)
def flatten_into_weights(r: Rewriter, node: Node, op: MatMul) -> Value | None:
    """A dense layer after a flatten can take the features in any order, given its rows in that order."""
    x, weights, *bias = node.inputs
    unflattened = before_reshape(x)
    made = moved_by(unflattened, Transpose)
    if unflattened is x or not made or not weights.constant or weights.rank != 2 or not x.type.size:
        return None
    if weights.quantization and weights.quantization.axis == 0:
        return None
    # The axes from `start` on are those that were flattened into the features.
    order, shape = made.op.order, unflattened.shape
    start, features = unflattened.rank, 1
    while features < x.shape[-1]:
        start -= 1
        features *= shape[start]
    if features != x.shape[-1] or order[:start] != tuple(range(start)):
        return None
    rows = r.reshape(weights, (*shape[start:], weights.shape[1]))
    rows = r.transpose(rows, (*(axis - start for axis in inverse(order)[start:]), rows.rank - 1))
    operands = r.reshape(made.source, x.shape), r.reshape(rows, weights.shape), *bias
    return r.apply(op, *operands, storage=node.output.storage)


def _ends_epilogue(x: Value) -> bool:
    """Whether `x` comes from a convolution or a product by way of a few pointwise ops."""
    values = [x]
    for _ in range(_MAX_EPILOGUE):
        nodes = {value.producer for value in values if value.producer and same_shape(value, x)}
        if any(isinstance(node.op, Conv | MatMul | TransposedConv) for node in nodes):
            return True
        values = [operand for node in nodes if isinstance(node.op, Pointwise) for operand in node.inputs]
    return False


@rule(Pointwise)
def hoist_over_reshape(r: Rewriter, node: Node, op: Pointwise) -> Value | None:
    """Put a pointwise op straight after the convolution or product that it can fuse with."""
    shape = node.output.shape
    sources = [found.source for x in node.inputs if (found := moved_by(x, Reshape)) and same_shape(x, node.output)]
    source = next(filter(_ends_epilogue, sources), None)
    if source is None or not source.type.size or any(map(per_axis, (node.output, *node.inputs))):
        return None
    if any(same_shape(x, node.output) and _ends_epilogue(x) for x in node.inputs):
        return None
    # Each operand must vary along all the axes of a block or along none, to have a shape before the reshape.
    blocks, operands = reshape_blocks(shape, source.shape), []
    for x in node.inputs:
        own, extents = with_rank(x.shape, len(shape)), [1] * source.rank
        for old, new in blocks:
            if len(varies := {own[axis] != 1 for axis in old}) > 1:
                return None
            for axis in new:
                extents[axis] = source.shape[axis] if True in varies else 1
        operands.append(r.reshape(before_reshape(x), extents) if x.rank else x)
    return r.reshape(r.apply(op, *operands, storage=node.output.storage), shape)
