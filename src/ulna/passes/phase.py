"""The phase of a spectrum, as exporters spell it out for want of an `atan2` in ONNX:

    angle = atan(imaginary / real)
    phase = where(real < 0, where(imaginary > 0, angle + π, angle - π), angle)

That is wrong where a part is exactly zero. An empty bin, as a constant frame has, gives NaN. A real bin, as the first
always is, gives -π where the model was trained on π. Whether a transform's sums cancel exactly or leave rounding noise
depends on their order, so such a model works on one engine and fails on the next. These rules restore `atan2`.
"""

import math

from ulna.ir import Node, Value
from ulna.ops import Conv, Fourier, Map, MatMul, Movement, Select
from ulna.passes.matching import either_way, made_by, operands_of, same_shape, scalar
from ulna.passes.rewrite import Rewriter, rule


def _is_transform(x: Value) -> bool:
    """Whether `x` is part of the result of a Fourier transform, or of a product that may spell one out."""
    node = x.producer
    while node and (isinstance(node.op, Movement) or node.op == Map("neg")):
        node = node.inputs[0].producer
    return node is not None and isinstance(node.op, Conv | MatMul | Fourier)


def _spectrum_behind(angle: Value) -> tuple[Value, ...]:
    """The imaginary and real parts, if `angle` is the arctangent of their quotient."""
    operands = operands_of(angle, "atan2")
    parts = operands_of(operands[0], "div") if operands and scalar(operands[1]) == 1 else ()
    return parts if all(map(_is_transform, parts)) else ()


def _compares_with_zero(condition: Value, x: Value, *relations: str) -> bool:
    made = made_by(condition, Map)
    return (
        made is not None and made.op.function in relations and made.operands[0] is x and scalar(made.operands[1]) == 0
    )


def _is_turned(value: Value, angle: Value, turn: float) -> bool:
    """Whether `value` is `angle + turn`."""
    forms = [(x, scalar(addend), turn) for x, addend in either_way(operands_of(value, "add"))]
    if difference := operands_of(value, "sub"):
        forms.append((difference[0], scalar(difference[1]), -turn))
    return any(x is angle and math.isclose(number or 0, wanted, rel_tol=1e-6) for x, number, wanted in forms)


@rule(Select, absorbs=True)
def recognise_phase(r: Rewriter, node: Node, op: Select) -> Value | None:
    is_left, turned, angle = node.inputs
    parts, inner = _spectrum_behind(angle), made_by(turned, Select)
    if not parts or not inner or not same_shape(angle, node.output):
        return None
    (imaginary, real), (is_above, above, below) = parts, inner.operands
    if (
        _compares_with_zero(is_left, real, "less")
        and _compares_with_zero(is_above, imaginary, "greater", "greater_equal")
        and _is_turned(above, angle, math.pi)
        and _is_turned(below, angle, -math.pi)
    ):
        return r.apply(Map("atan2"), imaginary, real, storage=node.output.storage)
    return None


@rule(Map)
def guard_empty_bins(r: Rewriter, node: Node, op: Map) -> Value | None:
    """However the quadrant is picked, the angle of an empty bin is 0."""
    if not (parts := _spectrum_behind(node.output)):
        return None
    imaginary, real = parts
    is_empty = r.map("and", r.map("equal", imaginary, 0), r.map("equal", real, 0))
    return r.apply(op, r.div(imaginary, r.select(is_empty, 1, real)), node.inputs[1])
