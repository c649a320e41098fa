"""Recognising the ops that exporters spell out in primitives."""

import math
from functools import partial
from operator import is_not
from typing import NamedTuple

import numpy as np

from ulna.ir import Node, Shape, Value
from ulna.ops import Clamp, Map, Reduce, Softmax, Standardize
from ulna.ops.rms_norm import RmsNorm
from ulna.passes.matching import either_way, made_by, operands_of, plain_float32, same_shape, scalar
from ulna.passes.polynomial import Polynomial, expand, is_arithmetic, matches, term
from ulna.passes.rewrite import Rewriter, rule


class _Reduction(NamedTuple):
    x: Value
    axes: Shape


class _Variance(NamedTuple):
    x: Value
    op: Standardize
    """What standardizes `x` by this variance."""


def _reduced(value: Value, kind: str) -> _Reduction | None:
    """If `value` is an unrounded reduction of that kind."""
    made = made_by(value, Reduce)
    if made and made.op.kind == kind and plain_float32(value):
        return _Reduction(made.operands[0], made.op.axes)
    return None


def _centred(value: Value, kind: str) -> _Reduction | None:
    """If `value` is `x - kind(x)`."""
    operands = operands_of(value, "sub")
    reduction = _reduced(operands[1], kind) if operands else None
    return reduction if reduction and reduction.x is operands[0] else None


def _variance_of(value: Value) -> _Variance | None:
    """If `value` is `variance(x) + epsilon`."""
    for variance, small in either_way(operands_of(value, "add")):
        mean = _reduced(variance, "mean")
        square = operands_of(mean.x, "mul") if mean else ()
        centred = _centred(square[0], "mean") if square and square[0] is square[1] else None
        if mean and centred and centred.axes == mean.axes and (epsilon := scalar(small)) is not None:
            return _Variance(centred.x, Standardize(centred.axes, epsilon)) if same_shape(value, variance) else None
    return None


def _over_square_roots(node: Node, op: Map) -> list[tuple[Value, Value, Value]]:
    """Each reading of `node` as `x / sqrt(square)` or `x * rsqrt(square)`: `x`, the root and the square."""
    if op.function == "div":
        x, root = node.inputs
        return [(x, root, square) for square in operands_of(root, "sqrt")]
    if op.function == "mul":
        return [(x, root, square) for x, root in either_way(node.inputs) for square in operands_of(root, "rsqrt")]
    return []


@rule(Map, absorbs=True)
def recognise_standardize(r: Rewriter, node: Node, op: Map) -> Value | None:
    """`(x - mean) / sqrt(variance + epsilon)`, or the same with `rsqrt`."""
    for deviation, _, square in _over_square_roots(node, op):
        if (variance := _variance_of(square)) and _centred(deviation, "mean") == (variance.x, variance.op.axes):
            return r.apply(variance.op, variance.x, storage=node.output.storage)
    return None


@rule(Map, absorbs=True)
def recognise_rms_norm(r: Rewriter, node: Node, op: Map) -> Value | None:
    """`x / sqrt(mean(x * x) + epsilon)`, or the same with `rsqrt`."""
    for x, root, square in _over_square_roots(node, op):
        if not (plain_float32(node.output) and plain_float32(x) and r.used_once(root) and root.rank == x.rank):
            continue
        for mean_square, small in either_way(operands_of(square, "add")):
            mean, epsilon = _reduced(mean_square, "mean"), scalar(small)
            if mean and operands_of(mean.x, "mul") == (x, x) and epsilon is not None:
                return r.apply(RmsNorm(mean.axes, epsilon), x)
    return None


@rule(Map, absorbs=True)
def recognise_keras_layer_norm(r: Rewriter, node: Node, op: Map) -> Value | None:
    """`x * k + (beta - mean * k)`, where `k` is `rsqrt(variance + epsilon)`, perhaps times `gamma`."""
    if op.function != "add":
        return None
    for product, offset in either_way(node.inputs):
        if not (difference := operands_of(offset, "sub")):
            continue
        beta, scaled_mean = difference
        for x, factor in either_way(operands_of(product, "mul")):
            means = [_reduced(mean, "mean") for mean, k in either_way(operands_of(scaled_mean, "mul")) if k is factor]
            for spread, gamma in [(factor, None), *either_way(operands_of(factor, "mul"))]:
                root = operands_of(spread, "rsqrt")
                variance = _variance_of(root[0]) if root else None
                if variance and variance.x is x and (x, variance.op.axes) in means:
                    y = r.apply(variance.op, x)
                    return r.apply(op, r.mul(y, gamma) if gamma else y, beta, storage=node.output.storage)
    return None


@rule(Map, absorbs=True)
def recognise_softmax(r: Rewriter, node: Node, op: Map) -> Value | None:
    """`e / sum(e)` or `s - log(sum(e))`, where `e = exp(s)` and `s = x - max(x)`."""
    if op.function not in ("div", "sub"):
        return None
    (top, bottom), log = node.inputs, op.function == "sub"
    divisor = operands_of(bottom, "log") if log else (bottom,)
    total = _reduced(divisor[0], "sum") if divisor else None
    shifted = operands_of(total.x, "exp") if total else ()
    if not total or not shifted or top is not (shifted[0] if log else total.x):
        return None
    peak = _centred(shifted[0], "max")
    if not peak or peak.axes != total.axes or len(total.axes) != 1:
        return None
    return r.apply(Softmax(total.axes[0], log=log), peak.x, storage=node.output.storage)


@rule(Map, absorbs=True)
def recognise_activation(r: Rewriter, node: Node, op: Map) -> Value | None:
    """GELU, in either form, and hard swish: each is `x` times a gate, which is a function of `x`."""
    if op.function == "add" or not is_arithmetic(node) or not _near_gate(node):
        return None
    whole = expand(node, r.used_once)
    for x, gate in (pair for factors in whole for pair in either_way(factors)):
        inner = gate.producer
        if not inner or not _is_gate(inner) or not plain_float32(gate) or not same_shape(x, node.output):
            continue
        argument = inner.inputs[0]
        if not argument.producer or not is_arithmetic(argument.producer) or not plain_float32(argument):
            continue
        function, outside, inside = _activation(inner, x, gate)
        if matches(whole, outside) and matches(expand(argument.producer, partial(is_not, x)), inside):
            return r.apply(Map(function), x, storage=node.output.storage)
    return None


def _before_relu(value: Value) -> Value | None:
    made = made_by(value, Clamp)
    return made.operands[0] if made and made.op == Clamp(0, math.inf) and plain_float32(value) else None


@rule(Map, absorbs=True)
def recognise_prelu(r: Rewriter, node: Node, op: Map) -> Value | None:
    """Keras writes `relu(x) + -slope * relu(-x)`. An infinite slope would make NaN of the zeros in that."""
    for positive, negative in either_way(node.inputs) if op.function == "add" else ():
        x = _before_relu(positive)
        if x is None or not plain_float32(x) or not r.used_once(negative):
            continue
        for magnitude, factor in either_way(operands_of(negative, "mul")):
            negated = _before_relu(magnitude)
            is_of_x = negated is not None and operands_of(negated, "neg") == (x,)
            if is_of_x and factor.constant and np.isfinite(factor.real_data).all():
                return r.apply(Map("prelu"), x, r.map("neg", factor), storage=node.output.storage)
    return None


def _is_gate(node: Node) -> bool:
    if isinstance(node.op, Clamp):
        return node.op.low == 0 and 0 < node.op.high < math.inf
    return isinstance(node.op, Map) and node.op.function in ("erf", "tanh")


def _near_gate(node: Node, reach: int = 4) -> bool:
    """A quick test that spares most products a full expansion."""
    for x in node.inputs:
        if not (inner := x.producer):
            continue
        if _is_gate(inner) or (reach > 1 and isinstance(inner.op, Map) and _near_gate(inner, reach - 1)):
            return True
    return False


def _activation(inner: Node, x: Value, gate: Value) -> tuple[str, Polynomial, Polynomial]:
    """The function that has this gate, what it is in terms of the gate, and the gate's argument."""
    if isinstance(inner.op, Clamp):
        top = inner.op.high
        return "hard_swish", {term(x, gate): 1 / top}, {(x,): top / 6, (): top / 2}
    outside: Polynomial = {(x,): 0.5, term(x, gate): 0.5}
    if inner.op.name == "erf":
        return "gelu", outside, {(x,): math.sqrt(0.5)}
    slope = math.sqrt(2 / math.pi)
    return "gelu_tanh", outside, {(x,): slope, (x, x, x): 0.044715 * slope}
