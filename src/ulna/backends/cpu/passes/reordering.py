"""Float32 sums in an order that takes less work, and changes only their last bits."""

import math

from ulna.backends.cpu.passes.normalization import ExpOfNegative, MeanSquare
from ulna.extents import surely_at_least
from ulna.ir import Node, Value
from ulna.ops import Builder, MatMul, Reduce
from ulna.passes.matching import made_by, operands_of, plain_float32
from ulna.passes.rewrite import Rewriter, rule

_LARGE_REDUCTION = 16_384


def _divided_late(b: Builder, scores: Value, values: Value) -> Value | None:
    """Attention divides its few results by the softmax's sum, and not its many scores."""
    factors = operands_of(scores, "mul")
    if not factors or not made_by(factors[0], ExpOfNegative):  # they don't come from an expanded softmax
        return None
    if factors[1].shape[-1] != 1 or surely_at_least(values.shape[-1], scores.shape[-1]):
        return None
    return b.mul(b.matmul(factors[0], values), factors[1])


def _row_by_row(b: Builder, op: Reduce, x: Value) -> Value | None:
    """An image's rows are summed first, so that each thread reads its own."""
    is_spatial = len(op.axes) > 1 and op.axes[-1] < x.rank - 1
    if (
        op.kind not in ("sum", "mean")
        or not is_spatial
        or surely_at_least(_LARGE_REDUCTION - 1, math.prod(x.shape[1:]))
    ):
        return None
    return b.reduce(op.kind, b.reduce(op.kind, x, op.axes[1:]), op.axes[:1])


def _squared_in_passing(r: Rewriter, op: Reduce, x: Value) -> Value | None:
    """The squares of an RMS norm need never be stored."""
    factors = operands_of(x, "mul")
    if op.kind != "mean" or not factors or factors[0] is not factors[1] or not plain_float32(factors[0]):
        return None
    return r.apply(MeanSquare(op.axes), factors[0]) if r.used_once(x) else None


@rule(MatMul, Reduce, lowers=True)
def reorder_sums(r: Rewriter, node: Node, op: MatMul | Reduce) -> Value | None:
    if not all(plain_float32(x) and x.type.size for x in (*node.inputs, node.output)):
        return None
    if isinstance(op, Reduce):
        return _row_by_row(r, op, *node.inputs) or _squared_in_passing(r, op, *node.inputs)
    return _divided_late(r, *node.inputs) if len(node.inputs) == 2 else None
