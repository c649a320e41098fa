"""Copies that a pointwise op beside them can do in passing."""

import numpy as np

from ulna.extents import has_free
from ulna.ir import Node, TensorType, Value
from ulna.ops import Map, Pad, Pointwise, Reshape, Transpose, constant
from ulna.ops.families import Opaque
from ulna.ops.window import is_padded
from ulna.passes.matching import either_way, made_by, moved_by, per_axis, plain_float32
from ulna.passes.rewrite import Rewriter, rule
from ulna.records import record

_RANK_OF_BLOCKS = 6
"""An image whose rows and columns are each split in two axes. No layer can write that in place, transposed."""


@record
class Overread(Opaque):
    """The operand, with `extra` more channels that hold whatever lies after each pixel in memory."""

    extra: int

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        return TensorType((*x.shape[:-1], x.shape[-1] + self.extra), x.storage)


@rule(Map, absorbs=True)
def pad_while_adding(r: Rewriter, node: Node, op: Map) -> Value | None:
    """A residual with too few channels, as in BlazeFace's blocks, is read where it is, and the excess is masked."""
    for residual, other in either_way(node.inputs) if op.function == "add" else ():
        made = made_by(residual, Pad)
        if not made or made[0].mode != "constant" or not r.used_once(residual) or not residual.rank:
            continue
        (x, fill), (*outer, (before, after)) = made[1], made[0].pads
        if has_free((x.shape[-1], before, after)) or is_padded(tuple(outer)) or before or not x.type.size:
            continue
        if all(map(plain_float32, (x, fill, residual))) and not x.constant:
            is_real = constant(np.arange(residual.shape[-1]) < x.shape[-1])
            padded = r.select(is_real, r.apply(Overread(after), x), fill)
            return r.apply(op, padded, other, storage=node.output.storage)
    return None


def _is_interleaved(x: Value) -> bool:
    """Perhaps by way of the activations that have already moved up to the transpose."""
    while x.producer and isinstance(x.producer.op, Pointwise) and x.rank >= _RANK_OF_BLOCKS:
        x = x.producer.inputs[0]
    return x.rank >= _RANK_OF_BLOCKS and moved_by(x, Transpose) is not None


@rule(Pointwise)
def activate_while_interleaving(r: Rewriter, node: Node, op: Pointwise) -> Value | None:
    """Depth-to-space and transposed convolution end with a copy that merges their blocks' axes.

    An activation that comes before the merging writes each element to its new place, and so saves that pass.
    """
    x, *others = node.inputs
    found = moved_by(x, Reshape)
    if not found or not _is_interleaved(found[1]) or not r.used_once(x) or per_axis(node.output):
        return None
    if not all(other.constant and other.type.size == 1 for other in others):
        return None
    scalars = [r.reshape(other, ()) for other in others]
    return r.reshape(r.apply(op, found[1], *scalars, storage=node.output.storage), node.output.shape)
