"""Activations that take fewer instructions whole than as the ops that spell them out."""

from ulna.ir import Node, TensorType, Value
from ulna.ops import Map, Pointwise
from ulna.passes.matching import either_way, operands_of, plain_float32
from ulna.passes.rewrite import Rewriter, rule
from ulna.records import record


@record
class Swish(Pointwise):
    """`x * sigmoid(x)`, also called SiLU, as one division."""

    @property
    def name(self) -> str:
        return "swish"

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0]


@rule(Map, absorbs=True)
def recognise_swish(r: Rewriter, node: Node, op: Map) -> Value | None:
    for x, gate in either_way(node.inputs) if op.function == "mul" else ():
        if operands_of(gate, "sigmoid") == (x,) and r.used_once(gate) and plain_float32(x):
            return r.apply(Swish(), x, storage=node.output.storage)
    return None
