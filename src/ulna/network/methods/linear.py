"""Convolutions and matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

from ulna.ir import Storage
from ulna.network import arguments as a
from ulna.network import enums as e
from ulna.network import layers
from ulna.network.arguments import Ints, Layout2d, Layout3d, Padding, choice, integers
from ulna.network.assembly import Assembly, Operand, Options, Tensor
from ulna.network.layers.linear import Filtering, scaled_bias
from ulna.ops.builder import Builder


class LinearMethods(Assembly):
    def conv2d(
        self,
        x: Tensor,
        weights: Operand,
        bias: Operand | None = None,
        *,
        stride: Ints = 1,
        padding: Padding = "valid",
        dilation: Ints = 1,
        layout: Layout2d = "NHWC",
        **options: Unpack[Options],
    ) -> Tensor:
        """Weights are OHWI or, in NCHW, OIHW."""
        return self._convolve(layers.Convolution2d(), x, weights, bias, stride, padding, dilation, layout, options)

    def depthwise_conv2d(
        self,
        x: Tensor,
        weights: Operand,
        bias: Operand | None = None,
        *,
        stride: Ints = 1,
        padding: Padding = "valid",
        dilation: Ints = 1,
        layout: Layout2d = "NHWC",
        **options: Unpack[Options],
    ) -> Tensor:
        """Weights are `[1, height, width, channels * multiplier]`."""
        kind = layers.DepthwiseConvolution2d()
        return self._convolve(kind, x, weights, bias, stride, padding, dilation, layout, options)

    def conv3d(
        self,
        x: Tensor,
        weights: Operand,
        bias: Operand | None = None,
        *,
        stride: Ints = 1,
        padding: Padding = "valid",
        dilation: Ints = 1,
        layout: Layout3d = "NDHWC",
        **options: Unpack[Options],
    ) -> Tensor:
        """Weights are DHWIO."""
        return self._convolve(layers.Convolution3d(), x, weights, bias, stride, padding, dilation, layout, options)

    def transpose_conv2d(
        self,
        x: Tensor,
        weights: Operand,
        bias: Operand | None = None,
        *,
        stride: Ints = 1,
        padding: Padding = "valid",
        output_shape: Sequence[int] | None = None,
        layout: Layout2d = "NHWC",
        **options: Unpack[Options],
    ) -> Tensor:
        """Weights are as for `conv2d`. The padding is that of the convolution which this one transposes."""
        kind = layers.TransposeConvolution2d()
        if output_shape is None and a.is_same(padding) and len(x.shape) == 4:
            rows, columns = integers(stride, 2, "stride")
            is_channels_first = choice(e.DataLayout, layout).channel_axis == 1
            factors = (1, 1, rows, columns) if is_channels_first else (1, rows, columns, 1)
            output_shape = [n * factor for n, factor in zip(x.shape, factors, strict=True)]
        if output_shape is not None:
            kind = replace(kind, output_shape_enabled=True, output_shape=integers(output_shape, 4, "output_shape"))
        return self._convolve(kind, x, weights, bias, stride, padding, None, layout, options)

    def fully_connected(
        self,
        x: Tensor,
        weights: Operand,
        bias: Operand | None = None,
        *,
        transposed: bool = True,
        **options: Unpack[Options],
    ) -> Tensor:
        """Weights are `[outputs, inputs]` or, if not `transposed`, the reverse. `x` is flattened to rows."""
        matrix = self._operand(weights, x)
        kind = layers.FullyConnected(bias is not None, transposed, bool(matrix.constant))
        return self.layer(kind, x, matrix, *self._bias(x.storage, matrix, bias), **options)

    def matmul(
        self,
        x: Operand,
        y: Operand,
        *,
        transpose: tuple[bool, bool] = (False, False),
        adjoint: tuple[bool, bool] = (False, False),
        layout: Layout2d | Layout3d = "NCHW",
        **options: Unpack[Options],
    ) -> Tensor:
        """In a channels-last layout the matrices lie along height and width. An adjoint is the adjugate."""
        both = [choice(e.DataLayout, layout)] * 2
        return self.layer(layers.BatchMatMul(*transpose, *adjoint, *both), x, y, **options)

    def _convolve(
        self,
        kind: Filtering,
        x: Tensor,
        weights: Operand,
        bias: Operand | None,
        stride: Ints,
        padding: Padding,
        dilation: Ints | None,
        layout: str,
        options: Options,
    ) -> Tensor:
        kind, filters = a.laid_out(kind, layout), self._operand(weights, x)
        shape, size = x.shape, kind.size(filters.shape)
        if isinstance(kind, layers.TransposeConvolution2d):
            shape = kind.output_shape or shape
        kind = replace(a.sliding(kind, shape, size, stride, padding, dilation), bias_enabled=bias is not None)
        return self.layer(kind, x, filters, *self._bias(x.storage, filters, bias), **options)

    def _bias(self, x: Storage, weights: Tensor, bias: Operand | None) -> list[Tensor]:
        """Plain integers get their scale here, where a saved file can show it."""
        if bias is None:
            return []
        if not (given := self._operand(bias, weights)).constant:
            return [given]
        scaled = scaled_bias(Builder(), x, weights._value, given._value)
        return [Tensor(given.name, self, scaled, scaled)]
