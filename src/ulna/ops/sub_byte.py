"""Integers of 2 and 4 bits, which TFLite and ONNX pack alike: the first in a byte has its lowest bits."""

import math
from functools import reduce

import numpy as np

from ulna.ir import Array, DType, Shape, Storage, TensorType
from ulna.ops.families import Opaque
from ulna.records import record


def unpack(packed: Array, bits: int, dtype: DType) -> Array:
    """The integers in a vector of bytes, as the 8-bit `dtype`."""
    integers = np.empty((packed.size, 8 // bits), dtype)
    for place in range(8 // bits):
        at_top = packed * np.uint8(1 << (8 - bits * (place + 1)))
        integers[:, place] = at_top.view(dtype) >> (8 - bits)
    return integers.ravel()


def pack(levels: Array, bits: int) -> Array:
    """Unsigned integers that fit `bits`, packed along their last axis. They must fill whole bytes."""
    count = 8 // bits
    return reduce(np.bitwise_or, (levels[..., place::count] * np.uint8(1 << (bits * place)) for place in range(count)))


@record
class Unpack(Opaque):
    """A file's packed constant, with a byte for each integer. It is folded, so it runs only if that is read."""

    bits: int
    dtype: DType
    shape: Shape
    on_stored = True

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(self.shape, Storage(self.dtype))

    def reference(self, *operands: Array) -> Array:
        return unpack(operands[0], self.bits, self.dtype)[: math.prod(self.shape)].reshape(self.shape)
