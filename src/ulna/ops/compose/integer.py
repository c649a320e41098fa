"""Products on the integer kernels when the activations' scale and zero point are known only at run time."""

import math
from dataclasses import replace
from functools import partial

from ulna.errors import ModelError
from ulna.ir import FLOAT32, INT8, INT32, Array, Constant, Quantization, Storage, TensorType, Value
from ulna.ops import Builder, Conv, MatMul, Pads, Reduce, constant
from ulna.ops.checks import require
from ulna.ops.dynamic_quantization import ChooseScale, LessZeroPoint, QuantizeBy, Rescale
from ulna.ops.window import is_padded

_UNIT = Quantization(1)


def integer_product(b: Builder, op: Conv | MatMul, x: Value, zero_point: Value | None, weights: Value) -> Value:
    """The exact int32 result of `op` on `x - zero_point` and the weights' integers.

    `x` holds plain 8-bit integers. `zero_point` has their type and broadcasts against them: one in all, or one for
    each image or matrix row. If `weights` is quantized its zero points are subtracted and its scales are not used.
    """
    sums, *correction = _uncentred_product(b, op, x, zero_point, weights)
    return b.apply(LessZeroPoint(), sums, *correction) if correction else b.reinterpret(sums, None)


def _uncentred_product(
    b: Builder, op: Conv | MatMul, x: Value, zero_point: Value | None, weights: Value
) -> list[Value]:
    """The sums and, if the zero point has yet to be taken from them, the other operands of `LessZeroPoint`."""
    for operand in (x, weights):
        if operand.dtype.kind not in "iu" or operand.dtype.itemsize > 1:
            raise ModelError(f"{operand.dtype} is not an 8-bit integer")
    own = weights.quantization or _UNIT
    unit = Quantization(1, own.zero_points, own.axis) if own.zero_points.any() else _UNIT
    if zero_point is not None and zero_point.constant and zero_point.type.size == 1:
        x, zero_point = b.reinterpret(x, Quantization(1, zero_point.data)), None
    else:
        if zero_point is not None and isinstance(op, Conv):
            x = _padded(b, x, ((0, 0), *op.window.pads, (0, 0)), zero_point)
            op = replace(op, window=op.window.without_pads())
        x = b.reinterpret(x, _UNIT)
    sums = b.apply(op, x, b.reinterpret(weights, unit), storage=Storage(INT32, _UNIT))
    if zero_point is None:
        return [sums]

    if isinstance(op, Conv):
        columns = b.reshape(_centred_sums(b, weights, unit, tuple(range(1, weights.rank))), [weights.shape[0]])
    else:
        columns = _centred_sums(b, weights, unit, (weights.rank - 2,))
    return [sums, zero_point, columns]


def _byte_sums(integers: Constant, axes: tuple[int, ...]) -> Array:
    return integers.array().sum(axes, INT32, keepdims=True)


def _centred_sums(b: Builder, weights: Value, unit: Quantization, axes: tuple[int, ...]) -> Value:
    """The int32 sums along `axes` of the weights' integers less their zero points, which are the same along those."""
    if source := weights.constant:
        # Folding would sum all of a model's weights again for each plan. This waits until a backend needs it.
        kind = TensorType(Reduce("sum", axes).infer(weights.type).shape, Storage(INT32))
        key, cost = ("sums", source.key, axes), source.cost + weights.type.size
        sums = Value(kind, constant=Constant(partial(_byte_sums, source, axes), key, source.depth + 1, cost))
    else:
        sums = b.reduce("sum", b.cast(b.reinterpret(weights, None), INT32), axes)
    if not unit.zero_points.any():
        return sums
    count = b.scalar(math.prod(weights.shape[axis] for axis in axes), INT32)
    return b.sub(sums, b.mul(count, unit.broadcastable(weights.rank)[1]))


def _padded(b: Builder, x: Value, pads: Pads, fill: Value) -> Value:
    """`x` padded with `fill`, which may differ from image to image."""
    if fill.type.size == 1 or not is_padded(pads):
        return b.pad(x, pads, fill=fill)
    inside = b.pad(b.full((1, *x.shape[1:-1], 1), True, bool), pads)
    return b.select(inside, b.pad(x, pads), fill)


def dynamic_product(
    b: Builder, op: Conv | MatMul, x: Value, weights: Value, bias: Value | None, *, symmetric: bool
) -> Value:
    """A dynamic-range layer: quantize each image or matrix row of a float `x`, multiply as integers, and rescale."""
    is_conv, own = isinstance(op, Conv), weights.quantization
    output_axis, summed = (0, weights.shape[1:]) if is_conv else (weights.rank - 1, weights.shape[-2:-1])
    assert own is not None
    require(own.axis in (None, output_axis), "weights must have one scale, or one for each output channel")
    require(x.dtype == FLOAT32, f"a dynamic-range layer takes float32, not {x.dtype}")
    if math.prod(summed) * 2**15 >= 2**31:  # past what int32 sums are sure to hold
        return b.apply(op, x, b.cast(weights, FLOAT32), *([bias] if bias else []))
    scale, zero_point = b.apply_all(ChooseScale(INT8, 1 if is_conv else x.rank - 1, symmetric), [x])
    levels = b.apply(QuantizeBy(INT8, uses_reciprocal=True), x, scale, *([] if symmetric else [zero_point]))
    sums, *correction = _uncentred_product(b, op, levels, None if symmetric else zero_point, weights)
    y = b.apply(Rescale(), sums, scale, constant(own.scales, FLOAT32), *correction)
    return b.add(y, bias) if bias else y
