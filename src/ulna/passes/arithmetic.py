"""Plainer forms of pointwise ops."""

import math

import numpy as np

from ulna.ir import Node, Value
from ulna.ops import Broadcast, Clamp, Map, Pointwise, Reduce, Reshape
from ulna.passes.matching import either_way, made_by, moved_by, operands_of, per_axis, plain_float32, same_shape, scalar
from ulna.passes.rewrite import Rewriter, rule

_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1}


@rule(Map)
def drop_identity(r: Rewriter, node: Node, op: Map) -> Value | None:
    """`x + 0`, `x * 1` and their kin."""
    if op.function not in _IDENTITIES:
        return None
    for x, other in either_way(node.inputs):
        commutes = op.function in ("add", "mul") or other is node.inputs[1]
        if commutes and scalar(other) == _IDENTITIES[op.function] and same_shape(x, node.output):
            return r.convert(x, node.output.storage)
    return None


@rule(Map, absorbs=True)
def simplify_power(r: Rewriter, node: Node, op: Map) -> Value | None:
    """Small powers as products and roots."""
    storage = node.output.storage
    if op.function == "div" and (root := operands_of(node.inputs[1], "sqrt")) and scalar(node.inputs[0]) == 1:
        return r.reshape(r.apply(Map("rsqrt"), *root, storage=storage), node.output.shape)
    if op.function != "pow" or not same_shape(x := node.inputs[0], node.output):
        return None
    match scalar(node.inputs[1]):
        case 2:
            return r.apply(Map("mul"), x, x, storage=storage)
        case 3 if x.storage.real_dtype.itemsize >= 4:
            return r.apply(Map("mul"), r.mul(x, x), x, storage=storage)
        case 0.5:
            return r.apply(Map("sqrt"), _as_radicand(r, x), storage=storage)
        case -0.5:
            return r.apply(Map("rsqrt"), _as_radicand(r, x), storage=storage)
        case -0.75 if x.storage.real_dtype.itemsize >= 4:  # local response normalization's usual power
            inverse_root = r.map("rsqrt", _as_radicand(r, x))
            return r.apply(Map("mul"), inverse_root, r.map("sqrt", inverse_root), storage=storage)
    return None


def _as_radicand(r: Rewriter, x: Value) -> Value:
    """`pow` ignores the sign of -0 and of -inf, where a square root would give -0 and NaN."""
    if x.quantization or _has_no_minus_sign(x):
        return x
    return r.select(r.map("or", r.map("equal", x, 0), r.map("equal", x, -math.inf)), r.map("abs", x), x)


def _has_no_minus_sign(x: Value, reach: int = 4) -> bool:
    """Whether `x` is evidently a magnitude, as a variance plus an epsilon is."""
    if (number := scalar(x)) is not None:
        return number > 0
    node = x.producer
    if node is None or not reach:
        return False
    if node.op == Map("abs") or (node.op == Map("mul") and node.inputs[0] is node.inputs[1]):
        return True
    keeps_sign = node.op == Map("add") or isinstance(node.op, Reduce | Reshape)
    return keeps_sign and all(_has_no_minus_sign(operand, reach - 1) for operand in node.inputs)


@rule(Map)
def bound_as_clamp(r: Rewriter, node: Node, op: Map) -> Value | None:
    """The maximum or minimum of a tensor and one number."""
    if op.function not in ("max", "min"):
        return None
    for x, other in either_way(node.inputs):
        if (bound := scalar(other)) is not None and not math.isnan(bound) and same_shape(x, node.output):
            clamp = Clamp(low=bound) if op.function == "max" else Clamp(high=bound)
            return r.apply(clamp, x, storage=node.output.storage)
    return None


@rule(Clamp, absorbs=True)
def merge_clamps(r: Rewriter, node: Node, op: Clamp) -> Value | None:
    (between,) = node.inputs
    first = made_by(between, Clamp)
    if not first or not r.used_once(between):
        return None
    if not plain_float32(between) and between.storage != node.output.storage:
        return None
    low, high = (min(max(bound, op.low), op.high) for bound in (first.op.low, first.op.high))
    return r.apply(Clamp(low, high), *first.operands, storage=node.output.storage)


@rule(Clamp)
def drop_idle_clamp(r: Rewriter, node: Node, op: Clamp) -> Value | None:
    """A quantized storage saturates, often just where the clamp would."""
    storage = node.output.storage
    if not storage.quantization or per_axis(node.output):
        return None
    if tuple(storage.encode(np.array([op.low, op.high])).tolist()) != storage.bounds:
        return None
    (x,) = node.inputs
    if x.storage == storage:
        r.credit(x, node.layers)
    return r.convert(x, storage)


@rule(Pointwise)
def drop_broadcast(r: Rewriter, node: Node, op: Pointwise) -> Value | None:
    """Pointwise ops broadcast by themselves."""
    operands = tuple([found.source if (found := moved_by(x, Broadcast)) else x for x in node.inputs])
    if operands == node.inputs or not node.output.type.size or per_axis(node.output):
        return None
    return r.broadcast(r.apply(op, *operands, storage=node.output.storage), node.output.shape)
