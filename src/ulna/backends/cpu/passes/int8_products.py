"""`precision="int8"`: float32 products with constant matrices, in 8 bits and with no calibration.

A transformer's activations have a few channels that are hundreds of times the size of the rest, so one scale for a
tensor, or even for a row, would round the rest away. Both factors get a scale for each block of about 128 terms.
"""

from collections.abc import Iterator

import numpy as np

from ulna.ir import FLOAT32, UINT8, Array, Node, Storage, TensorType, Value
from ulna.ops import MatMul
from ulna.ops.blocks import SLAB_ELEMENTS, TOP_LEVEL, BlockMatMul, BlockMatrix
from ulna.ops.families import Opaque
from ulna.passes.matching import plain_float32
from ulna.passes.rewrite import Rewriter, rule
from ulna.records import record

_BLOCK_SIZES = (128, 96, 160, 64, 80, 112, 144, 48, 32)
"""The first that divides the depth is taken, since otherwise x has to be padded."""
_LEAST_EXTENT = 32
"""With fewer terms or columns, to quantize x costs more than it saves."""


def _slabs(weights: Array, size: int) -> Iterator[tuple[slice, int, Array]]:
    """One block of some columns at a time: the columns, the block's number and its weights."""
    depth, columns = weights.shape
    width = SLAB_ELEMENTS // size // FLOAT32.itemsize
    for block, top in enumerate(range(0, depth, size)):
        for left in range(0, columns, width):
            yield slice(left, left + width), block, weights[top : top + size, left : left + width]


@record
class BlockScales(Opaque):
    """The scales of a `BlockMatrix` whose rows are the columns of a float32 matrix."""

    size: int
    on_stored = True

    def infer(self, *operands: TensorType) -> TensorType:
        depth, columns = operands[0].shape
        return TensorType((columns, -(-depth // self.size)), Storage(FLOAT32))

    def reference(self, *operands: Array) -> Array:
        (weights,) = operands
        scales = np.empty((weights.shape[1], -(-len(weights) // self.size)), FLOAT32)
        for columns, block, slab in _slabs(weights, self.size):
            scales[columns, block] = np.abs(slab).max(axis=0) / TOP_LEVEL
        return scales


@record
class BlockLevels(Opaque):
    """Its levels, from the matrix and those scales."""

    size: int
    on_stored = True

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType((*operands[1].shape, self.size), Storage(UINT8))

    def reference(self, *operands: Array) -> Array:
        weights, scales = operands
        levels = np.full((*scales.shape, self.size), TOP_LEVEL + 1, UINT8)
        for columns, block, slab in _slabs(weights, self.size):
            steps = slab / np.maximum(scales[columns, block], np.finfo(FLOAT32).tiny)
            levels[columns, block, : len(slab)] = (np.rint(steps, out=steps) + (TOP_LEVEL + 1)).astype(UINT8).T
        return levels


@rule(MatMul, lowers=True)
def _quantize_weights(r: Rewriter, node: Node, op: MatMul) -> Value | None:
    x, weights, *bias = node.inputs
    if not (weights.constant and weights.rank == 2 and plain_float32(weights) and plain_float32(x)):
        return None
    depth = weights.shape[0]
    if min(weights.shape) < _LEAST_EXTENT:
        return None
    size = next((size for size in _BLOCK_SIZES if depth % size == 0), 32 if depth < 256 else 128)
    scales = r.apply(BlockScales(size), weights)
    y = BlockMatrix(8, depth, r.apply(BlockLevels(size), weights, scales), scales).product(r, x, quantizes=True)
    return r.convert(r.add(y, bias[0]) if bias else y, node.output.storage)


@rule(BlockMatMul, lowers=True)
def _quantize_input(r: Rewriter, node: Node, op: BlockMatMul) -> Value | None:
    return None if op.quantizes else r.rebuild(node, node.inputs, BlockMatMul(op.bits, quantizes=True))[0]


def quantize_products(r: Rewriter) -> None:
    r.sweep([_quantize_weights, _quantize_input])
