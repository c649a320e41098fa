"""ONNX Runtime's operators on weights that are quantized in blocks."""

import math
from typing import Literal

import numpy as np

from ulna.formats.onnx.operators.quantization import block_matrix, dequantize
from ulna.formats.onnx.operators.registry import operator
from ulna.ir import FLOAT32, INT64, UINT8, Value, is_float
from ulna.ops import Builder, positive_axis
from ulna.ops.blocks import BLOCK_MULTIPLE, BlockMatrix, unpacked
from ulna.ops.checks import require, require_indices

_INT8_ACTIVATIONS = 4
"""The `accuracy_level` that asks for them. The others allow float32 or ask for it."""


def _shaped(b: Builder, x: Value, shape: tuple[int, ...], what: str) -> Value:
    require(x.type.size == math.prod(shape), f"its {what} have the shape {list(x.shape)}, and not {list(shape)}")
    return b.reshape(x, shape)


def _zero_points(b: Builder, zero_points: Value, rows: int, blocks: int, bits: int) -> Value:
    """They are floats, or are packed as the weights are, with each row's filling whole bytes."""
    if is_float(zero_points.dtype):
        return b.cast(_shaped(b, zero_points, (rows, blocks), "zero points"), FLOAT32)
    require(zero_points.dtype == UINT8, f"its zero points must be uint8 or floats, not {zero_points.dtype}")
    packed = _shaped(b, zero_points, (rows, -(-blocks * bits // 8)), "zero points")
    return b.slice(unpacked(b, packed, bits), 1, range(blocks))


def _matrix(
    b: Builder, shape: tuple[int, int], bits: int, size: int, levels: Value, scales: Value, zero_points: Value | None
) -> BlockMatrix:
    require(size > 0 and size % BLOCK_MULTIPLE == 0, f"block_size is {size}, and not a multiple of {BLOCK_MULTIPLE}")
    require(levels.dtype == UINT8, f"its weights must be packed in uint8, not {levels.dtype}")
    require(is_float(scales.dtype), f"its scales must be floats, not {scales.dtype}")
    (rows, length), blocks = shape, -(-shape[1] // size)
    levels = _shaped(b, levels, (rows, blocks, size * bits // 8), "weights")
    scales = b.cast(_shaped(b, scales, (rows, blocks), "scales"), FLOAT32)
    return BlockMatrix(bits, length, levels, scales, zero_points and _zero_points(b, zero_points, rows, blocks, bits))


def _regrouped(b: Builder, matrix: BlockMatrix, groups: Value) -> Value:
    """The real weights, where `groups` says which block's scale and zero point each element of a row has."""
    levels = b.reshape(unpacked(b, matrix.levels, matrix.bits), (matrix.levels.shape[0], -1))
    levels = b.cast(b.slice(levels, 1, range(matrix.length)), FLOAT32)
    zeros = b.gather(b.cast(matrix.zero_points, FLOAT32), groups, 1) if matrix.zero_points else 2 ** (matrix.bits - 1)
    return b.mul(b.sub(levels, zeros), b.gather(matrix.scales, groups, 1))


def _product(b: Builder, x: Value, matrix: BlockMatrix, g_idx: Value | None, quantizes: bool) -> Value:
    groups = g_idx and b.slice(b.reshape(g_idx, [-1]), 0, range(matrix.length))
    if not groups or (groups.constant and np.array_equal(groups.data, np.arange(matrix.length) // matrix.size)):
        return matrix.product(b, x, quantizes=quantizes)
    return b.squeeze(b.matmul(b.unsqueeze(x, [-2]), b.transpose(_regrouped(b, matrix, groups), (1, 0))), [-2])


@operator("com.microsoft.MatMulNBits", wide=True)
def matmul_n_bits(
    b: Builder,
    x: Value,
    weights: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    weight_prepacked: Literal[0] = 0,
) -> Value:
    require(x.storage.real_dtype == FLOAT32, f"its input must be of floats, not {x.dtype}")
    require(min(K, N) >= 0, f"K and N are {K} and {N}")
    if weights.type.size:
        matrix = _matrix(b, (N, K), bits, block_size, weights, scales, zero_points)
        y = _product(b, x, matrix, g_idx, quantizes=accuracy_level == _INT8_ACTIVATIONS)
    else:  # empty weights stand for a projection that is left out
        require(x.shape[-1:] == (K,), f"rows of {K} weights don't fit {list(x.shape)}")
        y = b.full((*x.shape[:-1], N), 0, FLOAT32)
    return b.add(y, _shaped(b, bias, (N,), "biases")) if bias else y


def _gathered_nibbles(
    b: Builder,
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None,
    axis: int,
    block_axis: int,
    size: int,
) -> Value:
    matrix = block_matrix(b, data, scales, zero_points, block_axis, size)
    if matrix and (axis, block_axis) == (0, 1):
        return matrix.rows(b, indices)
    return b.gather(dequantize(b, data, scales, zero_points, axis=block_axis, block_size=size), indices, axis)


def _gathered_bytes(
    b: Builder, data: Value, indices: Value, scales: Value, zero_points: Value | None, bits: int, size: int
) -> Value:
    require(size > 0 and scales.rank == data.rank, f"{list(scales.shape)} scales don't fit {list(data.shape)}")
    *between, row_bytes = data.shape[1:]
    rows, length = indices.type.size * math.prod(between), row_bytes * 8 // bits
    levels, own_scales, *own_zeros = (b.gather(x, indices, 0) for x in (data, scales, zero_points) if x)
    padding = -length % size * bits // 8
    levels = b.pad(b.reshape(levels, (rows, row_bytes)), [(0, 0), (0, padding)])
    matrix = _matrix(b, (rows, length), bits, size, levels, own_scales, own_zeros[0] if own_zeros else None)
    return b.reshape(matrix.dequantized(b), (*indices.shape, *between, length))


@operator("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    b: Builder,
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: Literal[2, 4, 8] = 4,
    has_narrow_type: bool = False,
) -> Value:
    """`data` is int4 or uint4, which `has_narrow_type` says, or else uint8 that is packed along its last axis.

    An index that is out of range gives zeros.
    """
    gather_axis, quantize_axis = positive_axis(gather_axis, data.rank), positive_axis(quantize_axis, data.rank)
    require_indices(indices.type)
    extent, indices = data.shape[gather_axis], b.cast(indices, INT64)
    places = b.clamp(indices, -extent, extent - 1)
    operands = data, places, scales, zero_points
    if has_narrow_type:
        y = _gathered_nibbles(b, *operands, gather_axis, quantize_axis, block_size)
    else:
        is_usual = gather_axis == 0 and 0 < quantize_axis == data.rank - 1
        require(is_usual, "uint8 data must be gathered along its first axis, and quantized along its last")
        y = _gathered_bytes(b, *operands, bits, block_size)
    is_in_range = b.reshape(b.map("equal", places, indices), (*indices.shape, *[1] * (data.rank - 1 - gather_axis)))
    return b.cast(b.select(is_in_range, y, 0), scales.dtype)
