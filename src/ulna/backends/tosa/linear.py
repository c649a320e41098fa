"""Convolutions and matrix products: sums in int32 where the operands have 8 bits, and otherwise in float32."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ulna.backends.tosa.numbers import Operand, in_8_bits, narrow, store, zero_points
from ulna.backends.tosa.tensor import Tensor, concat, constant, expect
from ulna.backends.tosa.windows import at_least_2d, flat_pads, trimmed
from ulna.ir import FLOAT32, INT32, DType, Node, Shape
from ulna.ops import Conv, MatMul, TransposedConv, Window
from ulna.ops.families import with_item


@dataclass(frozen=True)
class Products:
    """The operands that all of TOSA's sums of products take."""

    x: Tensor
    weights: Tensor
    bias: Tensor
    x_zero: int = 0
    weight_zero: int = 0

    @property
    def dtype(self) -> DType:
        return self.bias.dtype

    @property
    def zeros(self) -> tuple[Tensor, Tensor]:
        return constant([self.x_zero], self.x.dtype), constant([self.weight_zero], self.x.dtype)

    def summed(self, operator: str, positions: Shape, **attributes: object) -> Tensor:
        shape = (self.x.shape[0], *positions, *self.bias.shape)
        attributes.update(local_bound=False, acc_type=self.dtype)
        return self.x.apply(operator, self.weights, self.bias, *self.zeros, shape=shape, dtype=self.dtype, **attributes)

    def by_groups(self, groups: int, compute: Callable[[Products], Tensor]) -> Tensor:
        """TOSA has no grouped convolution but the depthwise one."""
        depth, width = self.x.shape[-1] // groups, self.bias.shape[0] // groups
        last = self.x.rank - 1
        parts = (
            replace(
                self,
                x=self.x.part(last, group * depth, depth),
                weights=self.weights.part(0, group * width, width),
                bias=self.bias.part(0, group * width, width),
            )
            for group in range(groups)
        )
        return concat([compute(part) for part in parts], last)


def _in_integers(
    node: Node, channel_axis: int, compute: Callable[[Products], Tensor], x: Operand, weights: Operand, *bias: Operand
) -> Tensor | None:
    """The layer in TOSA's integer profile, unless that would overflow or lose precision."""
    quantization, result = weights.storage.quantization, node.output
    if not (in_8_bits(x, result) and quantization and weights.storage.dtype.itemsize == 1):
        return None
    if quantization.axis not in (None, channel_axis) or np.ptp(zero_points(weights.storage)):
        return None
    if bias and bias[0].computed:
        return None
    unit = x.scale * quantization.scales.astype(np.float64)
    exact = (bias[0].value.real_data if bias else np.zeros(result.shape[-1])) / unit
    multiples = np.rint(exact)
    terms = x.value.shape[-1] if isinstance(node.op, MatMul) else math.prod(weights.value.shape[1:])
    bound = terms * 255 * 255 + np.abs(multiples).max()
    assert result.quantization
    if not bound < 2**31 or (np.abs(exact - multiples) * unit).max() > result.quantization.scale / 4:
        return None
    sums = compute(Products(x.held, weights.held, constant(multiples, INT32), x.zero, weights.zero))
    return narrow(sums, unit, bound, result.storage)


def _lower(node: Node, channel_axis: int, compute: Callable[[Products], Tensor], *operands: Operand) -> Tensor:
    """`channel_axis` is the axis of the weights that goes with the result's last."""
    y = _in_integers(node, channel_axis, compute, *operands)
    if y is None:
        x, weights, *bias = (operand.real for operand in operands)
        expect(x.dtype == FLOAT32, "TOSA sums products only of floats and of quantized integers")
        zeros = constant(np.zeros(node.output.shape[-1], FLOAT32))
        y = store(compute(Products(x, weights, bias[0] if bias else zeros)), node.output.storage)
    return y.reshape(node.output.shape)


def convolve(products: Products, window: Window, groups: int = 1) -> Tensor:
    expect(len(window.size) <= 3, "TOSA's convolutions have at most three spatial axes")
    window, (x, weights) = at_least_2d(window, products.x, products.weights)
    window, x, positions = trimmed(window, x)

    def summed(part: Products, operator: str = f"CONV{len(window.size)}D") -> Tensor:
        return part.summed(operator, positions, pad=flat_pads(window), stride=window.strides, dilation=window.dilations)

    if len(window.size) == 2 and groups > 1 and groups == x.shape[-1]:
        weights = weights.transpose([1, 2, 0, 3]).reshape([*window.size, groups, weights.shape[0] // groups])
        return summed(replace(products, x=x, weights=weights), "DEPTHWISE_CONV2D")
    return replace(products, x=x, weights=weights).by_groups(groups, summed)


def _dilated(weights: Tensor, window: Window, zero: int) -> Tensor:
    """The weights with zeros between their taps."""
    for axis, (dilation, span) in enumerate(zip(window.dilations, window.spans, strict=True), start=1):
        if dilation > 1:
            outer, taps, inner = weights.around(axis).shape
            spaced = weights.reshape([outer * taps, 1, inner]).pad([(0, 0), (0, dilation - 1), (0, 0)], zero)
            weights = spaced.reshape(with_item(weights.shape, axis, taps * dilation)).part(axis, 0, span)
    return weights


def _convolve_transposed(products: Products, window: Window, groups: int) -> Tensor:
    expect(len(window.size) <= 2, "TOSA's transposed convolution has at most two spatial axes")
    window, (x, weights) = at_least_2d(window, products.x, products.weights)
    spans, pads = np.array(window.spans), np.array(window.pads)
    full = (np.array(x.shape[1:3]) - 1) * window.strides + spans
    # The operator crops less than a kernel from each side, and SLICE takes the rest.
    cropped = np.minimum(pads, spans[:, None] - 1)
    positions = tuple((full - cropped.sum(1)).tolist())
    out_pad = (-cropped).ravel().tolist()
    y = replace(products, x=x, weights=_dilated(weights, window, products.weight_zero)).by_groups(
        groups, lambda part: part.summed("TRANSPOSE_CONV2D", positions, out_pad=out_pad, stride=window.strides)
    )
    starts, sizes = (pads - cropped)[:, 0].tolist(), (full - pads.sum(1)).tolist()
    return y.crop([0, *starts, 0], [y.shape[0], *sizes, y.shape[-1]])


def _multiply(products: Products, shape: Shape) -> Tensor:
    x, weights = products.x, products.weights
    *batch, rows, columns = shape
    depth, count = x.shape[-1], math.prod(batch)
    if math.prod(weights.shape[:-2]) == 1:  # a fully connected layer, which TOSA 1.0 writes as a convolution
        filters = weights.reshape([depth, columns]).transpose([1, 0]).reshape([columns, 1, 1, depth])
        pixels = replace(products, x=x.reshape([count * rows, 1, 1, depth]), weights=filters)
        return convolve(pixels, Window.unpadded((1, 1), (1, 1), (1, 1)))
    x = x.broadcast((*batch, rows, depth)).reshape([count, rows, depth])
    weights = weights.broadcast((*batch, depth, columns)).reshape([count, depth, columns])
    y = x.apply("MATMUL", weights, *products.zeros, shape=(count, rows, columns), dtype=products.dtype)
    return y + products.bias if products.bias.data is None or products.bias.data.any() else y


def lower_conv(node: Node, *operands: Operand) -> Tensor:
    op = node.op
    assert isinstance(op, Conv | TransposedConv)
    slide = convolve if isinstance(op, Conv) else _convolve_transposed
    return _lower(node, 0, lambda products: slide(products, op.window, op.groups), *operands)


def lower_matmul(node: Node, *operands: Operand) -> Tensor:
    return _lower(node, node.inputs[1].rank - 1, lambda products: _multiply(products, node.output.shape), *operands)
