"""Between real numbers and integers.

With constant scales, dequantizing only retypes the integers, so the op that reads them runs on the integer kernels.
A constant matrix with scales in blocks stays packed. Other scales, such as those known only at run time, become
arithmetic.
"""

from ulna.errors import ModelError
from ulna.formats.onnx.operators.operands import like, widened
from ulna.formats.onnx.operators.registry import operator
from ulna.formats.onnx.tensors import dtype_of
from ulna.ir import FLOAT32, INT64, UINT8, DType, Quantization, Storage, Value, along_axis
from ulna.ir.types import are_scales
from ulna.ops import Builder, positive_axis
from ulna.ops.blocks import BLOCK_MULTIPLE, BlockMatrix
from ulna.ops.checks import require
from ulna.ops.dynamic_quantization import ChooseScale, QuantizeBy
from ulna.ops.families import with_item

_LONGEST_PADDING = 256
"""A block may be longer than its axis, but a small file can't ask for memory without end."""


def _static_quantization(x: Value, scale: Value, zero_point: Value | None, axis: int) -> Quantization | None:
    """The quantization that the parameters describe, if a tensor's type can hold it."""
    if not scale.constant or scale.dtype != FLOAT32 or (zero_point and not zero_point.constant):
        return None
    scales, zero_points = scale.data, zero_point.data if zero_point else 0
    if not are_scales(scales):
        return None
    per_axis = scales.size > 1 or (zero_point and zero_point.type.size > 1)
    if per_axis and (scale.rank > 1 or (zero_point and zero_point.rank > 1)):
        return None
    return Quantization(scales, zero_points, positive_axis(axis, x.rank) if per_axis else None)


def block_matrix(
    b: Builder, x: Value, scale: Value, zero_point: Value | None, axis: int, block_size: int
) -> BlockMatrix | None:
    """The matrix that the operands describe, if it can stay packed."""
    parameters = [scale, *([zero_point] if zero_point else [])]
    if x.rank != 2 or x.dtype.itemsize != 1 or not all(y.constant and y.type.size for y in (x, *parameters)):
        return None
    if block_size <= 0 or block_size % BLOCK_MULTIPLE or block_size >= x.shape[axis] + _LONGEST_PADDING:
        return None
    axis = positive_axis(axis, x.rank)
    shape = with_item(x.shape, axis, -(-x.shape[axis] // block_size))
    if any(y.shape != shape for y in parameters) or (zero_point and zero_point.dtype != x.dtype):
        return None
    return BlockMatrix.of(b, x, scale, zero_point, axis, block_size)


def _broadcastable(b: Builder, parameter: Value, x: Value, axis: int, block_size: int) -> Value:
    """A scale or zero point, shaped to broadcast against `x`."""
    if parameter.type.size == 1:
        return b.reshape(parameter, ())
    axis = positive_axis(axis, x.rank)
    if block_size:
        blocks = -(-x.shape[axis] // block_size)
        fits = parameter.shape == with_item(x.shape, axis, blocks)
        require(fits, f"{list(parameter.shape)} scales don't fit {list(x.shape)} in blocks of {block_size}")
        return b.gather(parameter, b.div(b.arange(x.shape[axis], INT64), block_size), axis)
    if parameter.rank > 1:
        return b.broadcast(parameter, x.shape)
    return b.reshape(parameter, along_axis(x.shape[axis], axis, x.rank))


def _require_integers(dtype: DType, zero_point: Value | None) -> None:
    if dtype.kind not in "iu":
        raise ModelError(f"quantized elements must be integers, not {dtype}")
    if zero_point and zero_point.dtype != dtype:
        raise ModelError(f"the zero point must be {dtype}, as the elements are")


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    b: Builder,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    _require_integers(x.storage.real_dtype, zero_point)
    dtype = dtype_of(output_dtype) if output_dtype else scale.storage.real_dtype
    if not block_size and dtype == FLOAT32 and (quantization := _static_quantization(x, scale, zero_point, axis)):
        return b.reinterpret(x, quantization)
    if matrix := block_matrix(b, x, scale, zero_point, axis, block_size):
        return b.cast(b.move_axis(matrix.dequantized(b), 1, axis), dtype)
    levels, scale = b.cast(x, FLOAT32), b.cast(scale, FLOAT32)
    if zero_point:
        levels = b.sub(levels, _broadcastable(b, b.cast(zero_point, FLOAT32), x, axis, block_size))
    return b.cast(b.mul(levels, _broadcastable(b, scale, x, axis, block_size)), dtype)


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    b: Builder,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: bool = True,
) -> Value:
    dtype = zero_point.dtype if zero_point else UINT8
    if output_dtype:
        dtype = dtype_of(output_dtype)
    _require_integers(dtype, zero_point)
    if precision or scale.dtype.kind in "iu":
        scale = b.cast(scale, dtype_of(precision) if precision else FLOAT32)
    x = like(b, x, scale)
    if not block_size and (quantization := _static_quantization(x, scale, zero_point, axis)):
        return b.reinterpret(b.convert(x, Storage(dtype, quantization)), None)
    levels = b.map("round", b.div(widened(b, x), _broadcastable(b, widened(b, scale), x, axis, block_size)))
    if zero_point:
        levels = b.add(levels, _broadcastable(b, like(b, zero_point, levels), x, axis, block_size))
    return b.cast(levels, dtype)


@operator("DynamicQuantizeLinear")
def quantize_by_range(b: Builder, x: Value) -> list[Value]:
    x = b.cast(x, FLOAT32)
    scale, zero_point = b.apply_all(ChooseScale(UINT8), [x])
    return [b.apply(QuantizeBy(UINT8), x, scale, zero_point), scale, zero_point]
