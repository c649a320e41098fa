"""Making composite ops of what exporters spell out, and taking them apart for backends that don't know them."""

from collections.abc import Sequence

from ulna.ir import Node, Value
from ulna.ops import Convert, Map, Transpose
from ulna.ops.composite import Composite
from ulna.ops.dynamic_quantization import ChooseScale, LessZeroPoint, Rescale
from ulna.passes.matching import either_way, made_by, moved_by, operands_of, plain_float32
from ulna.passes.rewrite import Rewriter, rule


@rule(Composite)
def decompose(r: Rewriter, node: Node, op: Composite) -> Sequence[Value]:
    return op.decomposed(r, *[r.reinterpret(x, None) for x in node.inputs])


@rule(Map, absorbs=True)
def recognise_rescale(r: Rewriter, node: Node, op: Map) -> Value | None:
    """ONNX follows an integer product with a cast, and a multiplication by the product of two scales."""
    for real, factor in either_way(operands_of(node.output, "mul")):
        cast, scales = made_by(real, Convert), operands_of(factor, "mul")
        if not (cast and scales and all(map(plain_float32, (real, *scales)))):
            continue
        if centred := made_by(cast.operands[0], LessZeroPoint):
            sums, *correction = centred.operands
            return r.apply(Rescale(), sums, *scales, *correction)
    return None


@rule(ChooseScale)
def range_before_transpose(r: Rewriter, node: Node, op: ChooseScale) -> Sequence[Value] | None:
    """A whole tensor has the same range in any layout."""
    moved = moved_by(node.inputs[0], Transpose)
    return r.apply_all(op, [moved.source]) if moved and not op.batch_axes else None
