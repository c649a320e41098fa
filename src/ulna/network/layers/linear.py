"""Convolutions and matrix products."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ulna.errors import ModelError, UnsupportedError
from ulna.ir import FLOAT32, Array, Op, Quantization, Shape, Storage, Value
from ulna.network.descriptor import Descriptor, Slot, channels_last, require_rank
from ulna.network.enums import DataLayout
from ulna.ops.builder import Builder
from ulna.ops.checks import require
from ulna.ops.linear import Conv, TransposedConv
from ulna.ops.tracer import constant
from ulna.ops.window import Pads, Window

_MAX_ADJOINT = 16


def scaled_bias(b: Builder, x: Storage, weights: Value, bias: Value) -> Value:
    """A bias of plain integers counts in units of the input's scale times the weights'."""
    if bias.quantization or bias.dtype.kind != "i" or not (x.quantization and weights.quantization):
        return bias
    require(x.quantization.axis is None, "the input must have one scale")
    return b.reinterpret(bias, Quantization(x.quantization.scales * weights.quantization.scales, 0, 0))


@dataclass(frozen=True)
class Weighted(Descriptor):
    """A layer whose inputs are `x`, weights and, if it is enabled, a bias."""

    bias_enabled: bool = False

    def _bias(self, b: Builder, x: Value, weights: Value, bias: Value | None) -> list[Value]:
        if not self.bias_enabled:
            return []
        if bias is None:
            raise ModelError("its bias is enabled but missing")
        return [scaled_bias(b, x.storage, weights, b.reshape(bias, [-1]))]


@dataclass(frozen=True)
class Sliding:
    """The padding and strides of a window, with depth as the first of three spatial axes."""

    pad_left: int = 0
    pad_right: int = 0
    pad_top: int = 0
    pad_bottom: int = 0
    stride_x: int = 1
    stride_y: int = 1
    data_layout: DataLayout = DataLayout.NCHW

    @property
    def pads(self) -> Pads:
        return (self.pad_top, self.pad_bottom), (self.pad_left, self.pad_right)

    @property
    def strides(self) -> Shape:
        return self.stride_y, self.stride_x

    def placed(self, pads: Pads, strides: Shape, dilations: Shape | None = None) -> Self:
        """This descriptor with the settings that are given, outermost axis first."""
        fields: dict[str, Any] = {}
        sides = [("pad_left", "pad_right"), ("pad_top", "pad_bottom"), ("pad_front", "pad_back")]
        for names, pair in zip(sides, reversed(pads), strict=False):
            fields |= zip(names, pair, strict=True)
        fields |= zip(("stride_x", "stride_y", "stride_z"), reversed(strides), strict=False)
        fields |= zip(("dilation_x", "dilation_y", "dilation_z"), reversed(dilations or ()), strict=False)
        return replace(self, **fields)


@dataclass(frozen=True)
class Sliding3d(Sliding):
    pad_front: int = 0
    pad_back: int = 0
    stride_z: int = 1

    @property
    def pads(self) -> Pads:
        return (self.pad_front, self.pad_back), *super().pads

    @property
    def strides(self) -> Shape:
        return self.stride_z, *super().strides


@dataclass(frozen=True)
class Filtering(Weighted, Sliding):
    """A kind of convolution."""

    def filters(self, b: Builder, weights: Value) -> Value:
        """The weights as `[outputs, *window, channels]`. The layer's own follow its data layout."""
        return b.move_axis(weights, self.data_layout.channel_axis, -1)

    def size(self, weights: Shape) -> Shape:
        """The window that weights of this shape cover."""
        return self.data_layout.spatial(weights)

    def op(self, x: Value, size: Shape) -> Op:
        raise NotImplementedError

    def translate(self, b: Builder, x: Value, weights: Value, bias: Value | None = None) -> Value:
        require_rank(x, len(self.strides) + 2)
        require_rank(weights, x.rank, "weights")
        filters, biases = self.filters(b, weights), self._bias(b, x, weights, bias)
        return channels_last(
            b, x, self.data_layout, lambda x: b.apply(self.op(x, filters.shape[1:-1]), x, filters, *biases)
        )


@dataclass(frozen=True)
class Convolution2d(Filtering):
    dilation_x: int = 1
    dilation_y: int = 1

    @property
    def dilations(self) -> Shape:
        return self.dilation_y, self.dilation_x

    def op(self, x: Value, size: Shape) -> Op:
        return Conv(Window(size, self.strides, self.dilations, self.pads))


@dataclass(frozen=True)
class DepthwiseConvolution2d(Convolution2d):
    """Weights are `[1, height, width, channels * multiplier]` in either layout."""

    def filters(self, b: Builder, weights: Value) -> Value:
        require(weights.shape[0] == 1, f"its weights must be [1, height, width, outputs], not {list(weights.shape)}")
        return b.transpose(weights, (3, 1, 2, 0))

    def size(self, weights: Shape) -> Shape:
        return weights[1:-1]

    def op(self, x: Value, size: Shape) -> Op:
        return Conv(Window(size, self.strides, self.dilations, self.pads), groups=int(x.shape[-1]))


def from_old_depthwise(weights: Array, quantization: Quantization | None) -> Value:
    """Weights that are `[multiplier, channels, height, width]`, as Arm NN had them at first, in today's layout."""
    require(weights.ndim == 4, f"depthwise weights must have 4 axes, not the shape {list(weights.shape)}")
    multiplier, channels, height, width = weights.shape
    reordered = weights.transpose(2, 3, 1, 0).reshape(1, height, width, channels * multiplier)
    return constant(reordered, quantization=quantization and quantization.along(3))


@dataclass(frozen=True)
class Convolution3d(Convolution2d, Sliding3d):
    """Weights are `[depth, height, width, channels, outputs]` in either layout."""

    dilation_z: int = 1
    data_layout: DataLayout = DataLayout.NDHWC

    @property
    def dilations(self) -> Shape:
        return self.dilation_z, *super().dilations

    def filters(self, b: Builder, weights: Value) -> Value:
        return b.move_axis(weights, -1, 0)

    def size(self, weights: Shape) -> Shape:
        return weights[:-2]


@dataclass(frozen=True)
class TransposeConvolution2d(Filtering):
    """With an output shape, the padding at the bottom and right is whatever gives that shape."""

    output_shape_enabled: bool = False
    output_shape: Shape = ()

    def fitted(self, outputs: Sequence[Slot]) -> Self:
        shape = outputs[0].static_shape
        return replace(self, output_shape_enabled=True, output_shape=shape) if shape else self

    def op(self, x: Value, size: Shape) -> Op:
        pads = self.pads
        if self.output_shape_enabled:
            require(len(self.output_shape) == 4, f"its output must have 4 axes, not {list(self.output_shape)}")
            wanted = self.data_layout.spatial(self.output_shape)
            axes = zip(x.shape[1:3], self.strides, size, pads, wanted, strict=True)
            pads = tuple((before, (n - 1) * stride + k - before - out) for n, stride, k, (before, _), out in axes)
        return TransposedConv(Window(size, self.strides, (1, 1), pads))


@dataclass(frozen=True)
class FullyConnected(Weighted):
    """The input is flattened to rows. Weights are `[inputs, outputs]`, or the reverse if transposed."""

    transpose_weight_matrix: bool = False
    constant_weights: bool = True

    def translate(self, b: Builder, x: Value, weights: Value, bias: Value | None = None) -> Value:
        require_rank(weights, 2, "weights")
        matrix = b.transpose(weights, (1, 0)) if self.transpose_weight_matrix else weights
        depth = matrix.shape[0]
        if not depth or x.type.size % depth:
            raise ModelError(f"an input of shape {list(x.shape)} doesn't divide into rows of {depth}")
        return b.matmul(b.reshape(x, (-1, depth)), matrix, *self._bias(b, x, weights, bias))


@dataclass(frozen=True)
class BatchMatMul(Descriptor):
    """The matrices lie along the last two axes or, in a channels-last layout, along the two before the last."""

    transpose_x: bool = False
    transpose_y: bool = False
    adjoint_x: bool = False
    adjoint_y: bool = False
    data_layout_x: DataLayout = DataLayout.NCHW
    data_layout_y: DataLayout = DataLayout.NCHW

    def translate(self, b: Builder, x: Value, y: Value) -> Value:
        def matrices(x: Value, layout: DataLayout, transpose: bool, adjoint: bool) -> Value:
            require(not (transpose and adjoint), "an operand can't be both transposed and adjoint")
            x = b.move_axis(x, -1, -3) if layout.channel_axis == -1 else x
            if adjoint:
                return _adjugate(b, x)
            return b.move_axis(x, -2, -1) if transpose else x

        product = b.matmul(
            matrices(x, self.data_layout_x, self.transpose_x, self.adjoint_x),
            matrices(y, self.data_layout_y, self.transpose_y, self.adjoint_y),
        )
        return b.move_axis(product, -3, -1) if self.data_layout_x.channel_axis == -1 else product


def _adjugate(b: Builder, x: Value) -> Value:
    """The transposed matrix of cofactors, by the Faddeev–LeVerrier recurrence, which needs no inverse."""
    require(x.rank >= 2 and x.shape[-1] == x.shape[-2], f"matrices of shape {list(x.shape)} have no adjoint")
    size = x.shape[-1]
    if size > _MAX_ADJOINT:
        raise UnsupportedError(f"adjoints are limited to matrices of {_MAX_ADJOINT} rows, and these have {size}")
    wide, identity = b.cast(x, np.float64), constant(np.eye(size))
    adjugate = b.broadcast(identity, x.shape)
    for k in range(1, size):
        product = b.matmul(wide, adjugate)
        trace = b.reduce("sum", b.mul(product, identity), (-2, -1))
        adjugate = b.sub(b.mul(b.div(trace, k), identity), product)
    return b.cast(adjugate, FLOAT32)
