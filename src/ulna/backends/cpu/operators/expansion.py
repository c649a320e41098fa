"""Leaving only ops that have a kernel, on storages that the kernel takes, as the op table says."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ulna.backends.cpu.operators.op_table import Expansion, implementation
from ulna.backends.cpu.passes.activations import recognise_swish
from ulna.backends.cpu.passes.operands import per_tensor
from ulna.backends.cpu.passes.pooling import separate_max_pool
from ulna.backends.cpu.passes.rearranging import activate_while_interleaving, pad_while_adding
from ulna.backends.cpu.passes.reordering import reorder_sums
from ulna.backends.cpu.passes.resampling import interpolate_levels
from ulna.extents import has_free
from ulna.ir import Node, Op, Value
from ulna.ops import Conv, MatMul, TransposedConv, constant
from ulna.passes.rewrite import Rewriter, rule


def _constant_if_empty(value: Value) -> Value:
    if value.type.size or value.constant:
        return value
    return value if has_free(value.shape) else constant(np.empty(value.shape, value.dtype), None, value.quantization)


def _sum_of_nothing(r: Rewriter, node: Node) -> Value:
    """A product with an empty factor leaves its bias."""
    y, bias = node.output, per_tensor(r, node.op, *node.inputs[2:])
    return r.convert(r.broadcast(bias[0] if bias else constant(0, y.storage.real_dtype), y.shape), y.storage)


@rule(Op, lowers=True)
def legalize(r: Rewriter, node: Node, op: Op) -> Value | Sequence[Value] | None:
    how, operands = implementation(op), list(map(_constant_if_empty, node.inputs))
    assert how, f"{node} should have been refused"
    has_work = any(y.type.size for y in node.outputs)  # otherwise the node becomes no step, whatever its op
    if has_work and isinstance(op, Conv | MatMul | TransposedConv) and not all(x.type.size for x in operands[:2]):
        return _sum_of_nothing(r, node)
    if has_work:
        operands = how.operands(r, op, *operands)
    if operands and all(x.constant for x in operands) and not has_free(op):
        return r.rebuild(node, operands)  # which folds it into constants
    if has_work:
        storage = node.outputs[0].storage
        if isinstance(how, Expansion):
            expand = partial(how.expand, storage=storage) if how.rounds_early else how.expand
            return r.convert(expand(r, op, *operands), storage)
        if operands and not how.can_write(storage, operands[0].storage):
            return r.convert(r.apply(op, *operands), storage)
    return None if tuple(operands) == node.inputs else r.rebuild(node, operands)


def expand(r: Rewriter) -> None:
    pointwise = [recognise_swish, pad_while_adding, activate_while_interleaving]
    r.sweep([*pointwise, separate_max_pool, interpolate_levels, reorder_sums, legalize])
