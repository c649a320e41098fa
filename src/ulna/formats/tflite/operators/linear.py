"""Convolutions and matrix products."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.tflite import options as o
from ulna.formats.tflite.operators.operands import activate, integers, require_rank, rounded, signed_weights
from ulna.formats.tflite.operators.registry import Use, operator
from ulna.formats.tflite.operators.spatial import make_window
from ulna.formats.tflite.tensors import derived_quantization
from ulna.ir import FLOAT32, INT32, Storage, Value, is_float
from ulna.ops import Builder, Conv, MatMul, TransposedConv, Window
from ulna.ops.blocks import BlockMatrix
from ulna.ops.checks import require
from ulna.ops.compose.integer import dynamic_product

ConvOptions: TypeAlias = o.Conv2DOptions | o.DepthwiseConv2DOptions


def scaled_bias(b: Builder, bias: Value, *factors: Value | float) -> Value:
    """A bias as a vector of real numbers. The scale of an integer one is by definition that of the products."""
    bias = b.reshape(bias, [-1])
    if is_float(bias.dtype):
        return b.cast(bias, FLOAT32) if bias.dtype.itemsize < 4 else bias
    scales: list[ArrayLike] = []
    for factor in factors:
        if not isinstance(factor, Value):
            scales.append(np.float32(factor))
        elif factor.quantization:
            scales.append(factor.quantization.scales)
        else:
            raise ModelError(f"an integer bias needs quantized operands, not {factor.storage}")
    return b.reinterpret(bias, derived_quantization(*scales))


def as_weights(b: Builder, weights: Value, x: Value) -> Value:
    """The weights as a layer on `x` reads them. A float layer widens half precision, and takes bytes as signed."""
    if x.dtype != FLOAT32:
        return weights
    return b.cast(weights, FLOAT32) if is_float(weights.dtype) else signed_weights(b, weights)


def product(b: Builder, op: Conv | MatMul, x: Value, weights: Value, bias: Value | None, *, symmetric: bool) -> Value:
    """`op` in the style that its operands call for. `symmetric` is how a dynamic-range layer quantizes `x`."""
    if x.dtype == FLOAT32 and (matrix := BlockMatrix.behind(weights, axis=0)):
        y = matrix.product(b, x, quantizes=True)
        return b.add(y, bias) if bias else y
    if x.dtype == FLOAT32 and weights.quantization and weights.dtype.itemsize == 1:
        return dynamic_product(b, op, x, weights, bias, symmetric=symmetric)
    return b.apply(op, x, weights, *([bias] if bias else []))


def _conv_op(window: Window, x: Value, weights: Value) -> Conv:
    """The number of groups is implied by the shapes, and a plan is for one number."""
    return Conv(window, int(x.shape[-1] // max(weights.shape[-1], 1)))


def _convolve(b: Builder, op: Conv, x: Value, weights: Value, bias: Value | None, *, symmetric: bool) -> Value:
    weights = as_weights(b, weights, x)
    return product(b, op, x, weights, bias and scaled_bias(b, bias, x, weights), symmetric=symmetric)


def conv_and_filters(b: Builder, use: Use[ConvOptions], x: Value, weights: Value) -> tuple[Conv, Value]:
    """The op of a 2-D convolution, and the weights as that takes them."""
    require_rank(x, 4)
    require_rank(weights, 4)
    p = use.options
    if use.kind == "DEPTHWISE_CONV_2D":
        require(weights.shape[0] == 1, f"depthwise weights of shape {list(weights.shape)} must begin with 1")
        weights = b.transpose(weights, (3, 1, 2, 0))
    dilations = p.dilation_h_factor, p.dilation_w_factor
    window = make_window(x.shape[1:3], weights.shape[1:3], (p.stride_h, p.stride_w), dilations, p.padding)
    return _conv_op(window, x, weights), weights


@operator("CONV_2D", o.Conv2DOptions, note="grouped and dilated too")
@operator("DEPTHWISE_CONV_2D", o.DepthwiseConv2DOptions)
def conv_2d(b: Builder, use: Use[ConvOptions], x: Value, weights: Value, bias: Value | None = None) -> Value:
    op, weights = conv_and_filters(b, use, x, weights)
    one_scale = weights.quantization is None or weights.quantization.scales.size == 1
    y = _convolve(b, op, x, weights, bias, symmetric=one_scale and use.kind == "CONV_2D")
    return activate(b, y, use.options.fused_activation_function)


def _geometry_3d(p: o.Conv3DOptions) -> tuple[Sequence[int], Sequence[int], int]:
    dilations = p.dilation_d_factor, p.dilation_h_factor, p.dilation_w_factor
    return (p.stride_d, p.stride_h, p.stride_w), dilations, p.padding


@operator("CONV_3D", o.Conv3DOptions)
def conv_3d(b: Builder, use: Use[o.Conv3DOptions], x: Value, weights: Value, bias: Value | None = None) -> Value:
    require_rank(x, 5)
    require_rank(weights, 5)
    window = make_window(x.shape[1:4], weights.shape[:3], *_geometry_3d(use.options))
    weights = b.move_axis(weights, 4, 0)
    y = _convolve(b, _conv_op(window, x, weights), x, weights, bias, symmetric=False)
    return activate(b, y, use.options.fused_activation_function)


def gradient_op(
    x: Value, weights: Value, extents: Sequence[int], strides: Sequence[int], dilations: Sequence[int], padding: int
) -> TransposedConv:
    """The gradient of the convolution that would take an image of `extents` to `x`."""
    require_rank(x, len(strides) + 2)
    require_rank(weights, x.rank)
    forward = make_window(extents, weights.shape[1:-1], strides, dilations, padding)
    axes = zip(x.shape[1:-1], strides, forward.spans, forward.pads, extents, strict=True)
    crops = tuple((before, (n - 1) * stride + span - before - wanted) for n, stride, span, (before, _), wanted in axes)
    return TransposedConv(replace(forward, pads=crops))


def transposed_conv(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None,
    extents: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: int,
) -> Value:
    op = gradient_op(x, weights, extents, strides, dilations, padding)
    biases = [scaled_bias(b, bias, x, weights)] if bias else []
    weights = b.cast(signed_weights(b, weights), FLOAT32) if x.dtype == FLOAT32 else weights
    return b.apply(op, x, weights, *biases)


@operator("TRANSPOSE_CONV", o.TransposeConvOptions, note="with dynamic-range weights it computes in float32")
def transpose_conv(
    b: Builder, use: Use[o.TransposeConvOptions], shape: Value, weights: Value, x: Value, bias: Value | None = None
) -> Value:
    p = use.options
    y = transposed_conv(b, x, weights, bias, integers(b, shape, 4)[1:3], (p.stride_h, p.stride_w), (1, 1), p.padding)
    return activate(b, y, p.fused_activation_function)


@operator("CONV_3D_TRANSPOSE", o.Conv3DOptions)
def conv_3d_transpose(
    b: Builder, use: Use[o.Conv3DOptions], shape: Value, weights: Value, x: Value, bias: Value | None = None
) -> Value:
    require_rank(weights, 5)
    y = transposed_conv(b, x, b.move_axis(weights, 3, 0), bias, integers(b, shape, 5)[1:4], *_geometry_3d(use.options))
    return activate(b, y, use.options.fused_activation_function)


def rows_and_matrix(b: Builder, p: o.FullyConnectedOptions, x: Value, weights: Value) -> tuple[Value, Value]:
    """The factors of a fully connected layer."""
    if p.weights_format:
        raise UnsupportedError("shuffled weights are not supported; convert the model again with a current converter")
    require_rank(weights, 2)
    if x.type.size % max(weights.shape[1], 1) or (p.keep_num_dims and x.shape[-1:] != weights.shape[1:]):
        raise ModelError(f"weights {list(weights.shape)} don't fit the input {list(x.shape)}")
    return b.reshape(x, [-1, weights.shape[1]]), b.transpose(as_weights(b, weights, x), (1, 0))


@operator("FULLY_CONNECTED", o.FullyConnectedOptions, note="not shuffled weights")
def fully_connected(
    b: Builder, use: Use[o.FullyConnectedOptions], x: Value, weights: Value, bias: Value | None = None
) -> Value:
    p = use.options
    rows, weights = rows_and_matrix(b, p, x, weights)
    bias = bias and scaled_bias(b, bias, x, weights)
    y = product(b, MatMul(), rows, weights, bias, symmetric=not p.asymmetric_quantize_inputs)
    y = rounded(b, activate(b, y, p.fused_activation_function), use.storage)
    return b.reshape(y, [*x.shape[:-1], weights.shape[1]]) if p.keep_num_dims else y


def adjoints(b: Builder, p: o.BatchMatMulOptions, x: Value, y: Value) -> tuple[Value, Value]:
    require(min(x.rank, y.rank) >= 2, f"{list(x.shape)} and {list(y.shape)} are not both matrices")
    return b.move_axis(x, -1, -2) if p.adj_x else x, b.move_axis(y, -1, -2) if p.adj_y else y


@operator("BATCH_MATMUL", o.BatchMatMulOptions)
def batch_matmul(b: Builder, use: Use[o.BatchMatMulOptions], x: Value, y: Value) -> Value:
    p = use.options
    x, y = adjoints(b, p, x, y)
    if x.quantization and y.quantization and use.storage == Storage(INT32):  # the raw sums
        sums = derived_quantization(x.quantization.scales, y.quantization.scales)
        return b.convert(b.matmul(x, y), Storage(INT32, sums))
    return product(b, MatMul(), x, as_weights(b, y, x), None, symmetric=not p.asymmetric_quantize_inputs)
