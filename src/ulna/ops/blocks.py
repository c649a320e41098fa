"""Matrices that are quantized in blocks, and stay packed.

Each row is cut into blocks of neighbouring elements, and each block has a scale and a zero point of its own:

    real[row, k] = scales[row, k // size] * (levels[row, k] - zero_points[row, k // size])

There is a scale for every few weights, so unlike a `Quantization`'s they are tensors, and are read only for packing.
Every format's layout is brought into one, `BlockMatrix`, which is that of ONNX Runtime's `MatMulNBits`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ulna.ir import FLOAT32, INT8, UINT8, Array, DType, Split, Storage, TensorType, Value
from ulna.ops.builder import Builder
from ulna.ops.checks import require
from ulna.ops.composite import Composite
from ulna.ops.dynamic_quantization import ChooseScale, QuantizeBy
from ulna.ops.families import FixedLayout, Opaque, split_first
from ulna.ops.folding import recipe_of
from ulna.ops.movement import Transpose
from ulna.ops.sub_byte import Unpack, pack, unpack
from ulna.records import record

TOP_LEVEL = 127
"""What the greatest magnitude in a block becomes, when it is rounded to 8 bits."""
BLOCK_MULTIPLE = 16
"""The size of a block is a multiple of this."""
_LARGEST_BLOCK = 2**16
"""That of a `BlockMatMul`, so that int32 holds the sum of its products."""
SLAB_ELEMENTS = 256 * 1024
"""Weights are converted about this many at a time, so that temporaries are small and stay in the cache."""


def unpacked(b: Builder, packed: Value, bits: int) -> Value:
    """The unsigned integers that are packed along the last axis."""
    if bits == 8:
        return packed
    fields = b.map("shift_right", b.unsqueeze(packed, [-1]), np.arange(0, 8, bits))
    return b.reshape(b.map("and", fields, 2**bits - 1), (*packed.shape[:-1], packed.shape[-1] * 8 // bits))


class BlockMatrix(NamedTuple):
    bits: int
    length: int
    """Of a row. The last block may reach past it."""
    levels: Value
    """`[row, block, byte]`: unsigned integers of 2, 4 or 8 bits, packed into uint8."""
    scales: Value
    """`[row, block]`, in float32."""
    zero_points: Value | None = None
    """`[row, block]`, in uint8 or float32. Without them, zero is the middle level, `2 ** (bits - 1)`."""

    @property
    def size(self) -> int:
        """The elements in a block."""
        return self.levels.shape[-1] * 8 // self.bits

    @property
    def tensors(self) -> list[Value]:
        return [self.levels, self.scales, *([self.zero_points] if self.zero_points else [])]

    def dequantized(self, b: Builder) -> Value:
        """The float32 matrix. If it is a constant, it is computed only if it is read, and `behind` finds this again."""
        if all(x.constant for x in self.tensors):
            return b.apply(DequantizeBlocks(self.bits, self.length), *self.tensors)
        return self._real(b)

    def _real(self, b: Builder) -> Value:
        *rows, blocks = self.scales.shape
        zeros = b.unsqueeze(b.cast(self.zero_points, FLOAT32), [-1]) if self.zero_points else 2 ** (self.bits - 1)
        centred = b.sub(b.cast(unpacked(b, self.levels, self.bits), FLOAT32), zeros)
        real = b.reshape(b.mul(centred, b.unsqueeze(self.scales, [-1])), (*rows, blocks * self.size))
        return b.slice(real, -1, range(self.length))

    def rows(self, b: Builder, indices: Value) -> Value:
        """The real numbers in some rows. No others are dequantized."""
        return BlockMatrix(self.bits, self.length, *(b.gather(x, indices, 0) for x in self.tensors))._real(b)

    def product(self, b: Builder, x: Value, *, quantizes: bool) -> Value:
        """`x` times the transposed matrix: see `BlockMatMul`."""
        require(x.rank and x.shape[-1] == self.length, f"rows of {self.length} weights don't fit {list(x.shape)}")
        if x.rank == 1:
            return b.squeeze(self.product(b, b.unsqueeze(x, [0]), quantizes=quantizes), [0])
        padding = self.scales.shape[-1] * self.size - self.length
        x = b.pad(b.cast(x, FLOAT32), [*[(0, 0)] * (x.rank - 1), (0, padding)])
        op = BlockMatMul(self.bits, quantizes)
        if self.levels.type.size and self.size <= _LARGEST_BLOCK and all(tensor.constant for tensor in self.tensors):
            return b.apply(op, x, *self.tensors)
        return op.decomposed(b, x, *self.tensors)[0]

    @classmethod
    def of(
        cls, b: Builder, stored: Value, scales: Value, zero_points: Value | None, axis: int, size: int
    ) -> BlockMatrix:
        """From a constant matrix of int8 or uint8 with blocks along `axis`, whose zero points are 0 by default."""
        bits, source = 8, stored
        if (recipe := recipe_of(stored)) and isinstance(recipe.op, Unpack):
            bits, source = recipe.op.bits, recipe.inputs[0]
        rows, columns = stored.shape
        levels = b.apply(ToBlocks(bits, stored.dtype, (rows, columns), axis, size), source)
        offset = 2 ** (bits - 1) if stored.dtype == INT8 else 0
        if zero_points:
            held = UINT8 if zero_points.dtype == stored.dtype else FLOAT32
            zero_points = b.cast(b.add(b.cast(zero_points, FLOAT32), offset), held)
        elif not offset:
            zero_points = b.full(scales.shape, 0, UINT8)
        by_row = [b.move_axis(x, axis, 1) for x in (b.cast(scales, FLOAT32), zero_points) if x]
        return cls(bits, stored.shape[axis], levels, *by_row)

    @classmethod
    def behind(cls, value: Value, axis: int) -> BlockMatrix | None:
        """What a constant matrix was dequantized from, if that had its blocks along `axis`."""
        while recipe := recipe_of(value):
            if isinstance(recipe.op, DequantizeBlocks) and axis == 1:
                return cls(recipe.op.bits, recipe.op.length, *recipe.inputs)
            if not isinstance(recipe.op, Transpose) or value.rank != 2:
                break
            value, axis = recipe.inputs[0], recipe.op.order[axis]
        return None


@record
class ToBlocks(Opaque):
    """The `levels` of a `BlockMatrix`, from the bytes of a matrix whose blocks lie along `axis`."""

    bits: int
    dtype: DType
    shape: tuple[int, int]
    axis: int
    size: int
    on_stored = True

    def infer(self, *operands: TensorType) -> TensorType:
        rows, length = self.shape[1 - self.axis], self.shape[self.axis]
        return TensorType((rows, -(-length // self.size), self.size * self.bits // 8), Storage(UINT8))

    def reference(self, *operands: Array) -> Array:
        stored, bits, (height, width) = operands[0].reshape(-1).view(UINT8), self.bits, self.shape
        blocks = np.zeros(self.infer().shape, UINT8)
        packed = blocks.reshape(len(blocks), -1)
        step = BLOCK_MULTIPLE * max(SLAB_ELEMENTS // (BLOCK_MULTIPLE * width), 1)
        for first in range(0, height, step):
            count = min(step, height - first)
            own = stored[first * width * bits // 8 : -(-(first + count) * width * bits // 8)]
            slab = unpack(own, bits, UINT8)[: count * width].reshape(count, width)
            slab = slab if self.axis else slab.T
            slab = pack(np.pad(slab, [(0, 0), (0, -slab.shape[1] % (8 // bits))]), bits)
            row, byte = (first, 0) if self.axis else (0, first * bits // 8)
            packed[row : row + len(slab), byte : byte + slab.shape[1]] = slab
        if self.dtype == INT8:  # to flip a sign bit is to add half of the range
            blocks ^= pack(np.full(8 // bits, 2 ** (bits - 1), UINT8), bits)
        return blocks


@record
class DequantizeBlocks(Composite, Opaque):
    """The real numbers of a `BlockMatrix`, whose tensors are the operands."""

    bits: int
    length: int

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType((operands[0].shape[0], self.length), Storage(FLOAT32))

    def decomposed(self, b: Builder, *operands: Value) -> Sequence[Value]:
        return [BlockMatrix(self.bits, self.length, *operands)._real(b)]


@record
class BlockMatMul(Composite, FixedLayout):
    """`x[..., m, k] @ matrix[n, k].T`. The operands are a float32 `x`, then the constant tensors of a `BlockMatrix`."""

    bits: int
    quantizes: bool
    """Whether each block of each row of `x` is first rounded to the levels -127 to 127, with a scale of its own."""
    is_product = True

    def infer(self, *operands: TensorType) -> TensorType:
        x, levels, *_ = operands
        return TensorType((*x.shape[:-1], levels.shape[0]), Storage(FLOAT32))

    def split(self, axis: int, extent: int, *operands: TensorType) -> Split | None:
        return split_first(self, axis, operands) if axis < operands[0].rank - 1 else None

    def macs(self, inputs: Sequence[TensorType], output: TensorType) -> int:
        return output.size * inputs[0].shape[-1]

    def decomposed(self, b: Builder, *operands: Value) -> Sequence[Value]:
        x, *tensors = operands
        matrix = BlockMatrix(self.bits, x.shape[-1], *tensors)
        if self.quantizes and x.shape[-1]:
            blocks = b.reshape(x, (x.type.size // matrix.size, matrix.size))
            scales, _ = ChooseScale(INT8, batch_axes=1, symmetric=True).decomposed(b, blocks)
            levels = QuantizeBy(INT8, uses_reciprocal=True).formula(b, blocks, scales)
            x = b.reshape(b.mul(b.clamp(levels, -TOP_LEVEL, TOP_LEVEL), scales), x.shape)
        return [b.matmul(x, b.transpose(matrix.dequantized(b), (1, 0)))]
