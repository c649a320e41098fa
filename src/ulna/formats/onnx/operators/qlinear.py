"""Operators on integers: the standard ones, and those that ONNX Runtime's quantizer writes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ulna.formats.onnx.operators import operands
from ulna.formats.onnx.operators.elementwise import leaky_relu
from ulna.formats.onnx.operators.products import gemm, matmul, promoting_vectors
from ulna.formats.onnx.operators.quantization import dequantize, quantize
from ulna.formats.onnx.operators.reductions import over_trailing_axes, softmax
from ulna.formats.onnx.operators.registry import Ints, operator
from ulna.formats.onnx.operators.windows import average_pool, conv, conv_op, global_pool
from ulna.ir import FLOAT32, INT32, DType, Quantization, Value, along_axis
from ulna.ops import Builder, Conv, MatMul, constant
from ulna.ops.checks import require
from ulna.ops.compose.integer import integer_product
from ulna.ops.compose.recurrent import sigmoid


def _real(b: Builder, x: Value, scale: Value, zero_point: Value | None, axis: int = 0) -> Value:
    return dequantize(b, x, b.cast(scale, FLOAT32), zero_point, axis=axis)


def _stored(b: Builder, y: Value, scale: Value, zero_point: Value | None, dtype: DType) -> Value:
    return quantize(b, y, b.cast(scale, FLOAT32), zero_point or constant(0, dtype))


def _bias(b: Builder, bias: Value | None, x_scale: Value, w_scale: Value) -> Value | None:
    return bias and _real(b, bias, b.mul(b.cast(x_scale, FLOAT32), b.cast(w_scale, FLOAT32)), None, -1)


def _in_layout(b: Builder, is_channels_last: bool, function: Callable[[Value], Value], x: Value) -> Value:
    """A channels-first `function` of `x`, in the layout of `x`."""
    return operands.channels_last(b, function(operands.channels_first(b, x))) if is_channels_last else function(x)


@operator("QLinearConv", "com.microsoft.QLinearConv", wraps=conv_op)
def qlinear_conv(
    b: Builder,
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    w: Value,
    w_scale: Value,
    w_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    bias: Value | None = None,
    *,
    channels_last: bool = False,
    **attributes: Any,
) -> Value:
    layer = partial(conv, b, w=_real(b, w, w_scale, w_zero_point), bias=_bias(b, bias, x_scale, w_scale), **attributes)
    y = _in_layout(b, channels_last, layer, _real(b, x, x_scale, x_zero_point))
    return _stored(b, y, y_scale, y_zero_point, x.dtype)


def _binary(
    function: Callable[[Builder, Value, Value], Value],
    b: Builder,
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    y: Value,
    y_scale: Value,
    y_zero_point: Value | None,
    z_scale: Value,
    z_zero_point: Value | None = None,
) -> Value:
    """Of a product's operands, the first may have a scale for each row and the second one for each column."""
    z = function(b, _real(b, x, x_scale, x_zero_point, -2), _real(b, y, y_scale, y_zero_point, -1))
    return _stored(b, z, z_scale, z_zero_point, x.dtype)


operator("QLinearMatMul")(partial(_binary, matmul))
operator("com.microsoft.QLinearAdd")(partial(_binary, Builder.add))
operator("com.microsoft.QLinearMul")(partial(_binary, Builder.mul))


def _unary(
    function: Callable[..., Value],
    b: Builder,
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value | None = None,
    **attributes: Any,
) -> Value:
    y = function(b, _real(b, x, x_scale, x_zero_point), **attributes)
    return _stored(b, y, y_scale, y_zero_point, x.dtype)


def _softmax(b: Builder, x: Value, *, axis: int = -1, opset: int) -> Value:
    return (softmax if opset >= 13 else partial(over_trailing_axes, softmax))(b, x, axis=axis)


def _global_average_pool(b: Builder, x: Value, *, channels_last: bool = False) -> Value:
    return _in_layout(b, channels_last, partial(global_pool, "mean", b), x)


def _reduce_mean(b: Builder, x: Value, *, axes: Ints, keepdims: bool = True) -> Value:
    return b.reduce("mean", x, axes or range(x.rank), keepdims)


_UNARY: dict[str, Callable[..., Value]] = {
    "GlobalAveragePool": _global_average_pool,
    "LeakyRelu": leaky_relu,
    "ReduceMean": _reduce_mean,
    "Sigmoid": sigmoid,
    "Softmax": _softmax,
}
for _name, _function in _UNARY.items():
    operator(f"com.microsoft.QLinear{_name}", wraps=_function)(partial(_unary, _function))


@operator("com.microsoft.QLinearAveragePool", wraps=average_pool)
def qlinear_average_pool(
    b: Builder,
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    channels_last: bool = False,
    **attributes: Any,
) -> Value:
    y = _in_layout(b, channels_last, partial(average_pool, b, **attributes), _real(b, x, x_scale, x_zero_point))
    return _stored(b, y, y_scale, y_zero_point, x.dtype)


def _real_triples(b: Builder, triples: Sequence[Value]) -> list[Value]:
    return [_real(b, *triple) for triple in zip(triples[::3], triples[1::3], triples[2::3], strict=True)]


@operator("com.microsoft.QLinearConcat")
def qlinear_concat(b: Builder, y_scale: Value, y_zero_point: Value, *parts: Value, axis: int) -> Value:
    """Each part is an input, its scale and its zero point."""
    return b.concat([quantize(b, part, y_scale, y_zero_point) for part in _real_triples(b, parts)], axis)


@operator("com.microsoft.QLinearWhere")
def qlinear_where(b: Builder, condition: Value, *parameters: Value) -> Value:
    """Two inputs, each with its scale and zero point, then the result's scale and zero point."""
    require(len(parameters) == 8, "it takes 9 inputs")
    return quantize(b, b.select(condition, *_real_triples(b, parameters[:6])), *parameters[6:])


@operator("com.microsoft.QGemm")
def qgemm(
    b: Builder,
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    w: Value,
    w_scale: Value,
    w_zero_point: Value,
    bias: Value | None = None,
    y_scale: Value | None = None,
    y_zero_point: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Value:
    factors = _real(b, x, x_scale, x_zero_point), _real(b, w, w_scale, w_zero_point, 0 if transB else 1)
    y = gemm(b, *factors, _bias(b, bias, x_scale, w_scale), alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return _stored(b, y, y_scale, y_zero_point, x.dtype) if y_scale else y


def _centred_product(
    b: Builder, op: Conv | MatMul, x: Value, x_zero_point: Value | None, w: Value, w_zero_point: Value | None
) -> Value:
    """`op` on each operand less its zero point. Those of `w` lie along its output axis."""
    for operand, zero_point in ((x, x_zero_point), (w, w_zero_point)):
        fits = operand.storage.real_dtype.kind in "iu" and (not zero_point or zero_point.dtype == operand.dtype)
        require(fits, "its operands must be integers, and each zero point of its operand's type")
    axis = 0 if isinstance(op, Conv) else w.rank - 1
    if x_zero_point and x_zero_point.rank == 1:
        require(x_zero_point.type.size == 1 or isinstance(op, MatMul), "a convolution's input has one zero point")
        x_zero_point = b.reshape(x_zero_point, (-1, 1) if x_zero_point.type.size > 1 else ())
    if not w_zero_point:
        return integer_product(b, op, x, x_zero_point, w)
    if w_zero_point.constant and w_zero_point.rank < 2:
        return integer_product(b, op, x, x_zero_point, b.reinterpret(w, Quantization(1, w_zero_point.data, axis)))
    if w_zero_point.rank == 1:
        w_zero_point = b.reshape(w_zero_point, along_axis(-1, axis, w.rank))
    x = b.sub(b.cast(x, INT32), b.cast(x_zero_point, INT32) if x_zero_point else 0)
    return b.apply(op, x, b.sub(b.cast(w, INT32), b.cast(w_zero_point, INT32)))


@operator("MatMulInteger")
def matmul_integer(
    b: Builder, x: Value, w: Value, x_zero_point: Value | None = None, w_zero_point: Value | None = None
) -> Value:
    return promoting_vectors(b, lambda x, w: _centred_product(b, MatMul(), x, x_zero_point, w, w_zero_point), x, w)


@operator("ConvInteger", wraps=conv_op)
def conv_integer(
    b: Builder,
    x: Value,
    w: Value,
    x_zero_point: Value | None = None,
    w_zero_point: Value | None = None,
    **attributes: Any,
) -> Value:
    op = conv_op(x, w, **attributes)
    x, w = operands.channels_last(b, x), operands.channels_last(b, w)
    return operands.channels_first(b, _centred_product(b, op, x, x_zero_point, w, w_zero_point))
