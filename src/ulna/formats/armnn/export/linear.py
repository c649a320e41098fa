"""Convolutions and matrix products."""

from collections.abc import Callable
from typing import Unpack

from ulna import ops
from ulna.formats.armnn.export.exporter import Exporter, lacking, per_tensor, rule
from ulna.ir import INT32, INT64, Node, Shape, Storage, with_rank
from ulna.network import Tensor, layers
from ulna.network.assembly import Options
from ulna.network.enums import DataLayout
from ulna.ops import Window


def planar(net: Exporter, window: Window, *tensors: Tensor) -> tuple[Window, list[Tensor]]:
    """A window of two or three axes, and the tensors that go with it: a line becomes an image of one row."""
    if len(window.size) > 3:
        raise lacking(f"windows of {len(window.size)} axes")
    if len(window.size) > 1:
        return window, list(tensors)
    return window.with_unit_height(), [net.shaped(x, (x.shape[0], 1, *x.shape[1:])) for x in tensors]


def _biases(net: Exporter, bias: Tensor | None) -> list[Tensor]:
    """Arm NN's biases have 32 bits, which nearly always hold those of 64."""
    if bias and bias.constant and bias.dtype == INT64:
        stored = bias.constant.data
        if (stored.astype(INT32) == stored).all():
            bias = net.converted(bias, Storage(INT32, bias.quantization))
    return [bias] if bias else []


def _has_quantized_weights(node: Node) -> bool:
    """Scales for each channel go with no zero points, and would be lost if the weights were cut into groups."""
    x, weights, *bias = node.inputs
    if not (weights.quantization and all(y.quantization for y in bias)):
        return False
    if isinstance(node.op, ops.MatMul):
        whole = weights.rank == 2 and bool(weights.constant)
        if not whole and (bias or weights.dtype != x.dtype):
            return False
    else:
        groups = getattr(node.op, "groups", 1)
        whole = groups == 1 or (isinstance(node.op, ops.Conv) and groups == x.shape[-1] and x.rank < 5)
    return all(per_tensor(y) or (whole and not y.quantization.zero_points.any()) for y in node.inputs if y.quantization)


def _transposed_layer(window: Window, output_shape: Shape, *, has_bias: bool) -> layers.TransposeConvolution2d:
    if len(window.size) == 3 or max(window.dilations) > 1 or min(before for before, _ in window.pads) < 0:
        raise lacking("transposed convolution in three axes, with dilation, or with negative padding")
    pads = tuple((before, max(after, 0)) for before, after in window.pads)  # the output shape gives the rest
    layer = layers.TransposeConvolution2d(
        output_shape_enabled=True, output_shape=output_shape, bias_enabled=has_bias, data_layout=DataLayout.NHWC
    )
    return layer.placed(pads, window.strides)


@rule(ops.Conv, _has_quantized_weights)
@rule(ops.TransposedConv, _has_quantized_weights)
def _convolution(
    net: Exporter, node: Node, x: Tensor, weights: Tensor, bias: Tensor | None = None, **options: Unpack[Options]
) -> Tensor:
    op, biases = node.op, _biases(net, bias)
    assert isinstance(op, ops.Conv | ops.TransposedConv)
    window, (x, weights) = planar(net, op.window, x, weights)
    is_3d, extents = len(window.size) == 3, with_rank(node.output.shape[1:-1], len(window.size))

    def single(x: Tensor, weights: Tensor, *bias: Tensor, depthwise: bool = False) -> Tensor:
        if isinstance(op, ops.TransposedConv):
            kind = _transposed_layer(window, (x.shape[0], *extents, weights.shape[0]), has_bias=bool(bias))
            return net.layer(kind, x, weights, *bias, **options)
        add: Callable[..., Tensor] = net.conv2d
        if is_3d:
            add, weights = net.conv3d, net.ordered(weights, (1, 2, 3, 4, 0))
        elif depthwise:
            add, weights = net.depthwise_conv2d, net.ordered(weights, (3, 1, 2, 0))
        return add(x, weights, *bias, stride=window.strides, padding=window.pads, dilation=window.dilations, **options)

    if op.groups == 1:
        return single(x, weights, *biases)
    if isinstance(op, ops.Conv) and op.groups == x.shape[-1] and not is_3d:
        return single(x, weights, *biases, depthwise=True)
    last, count = len(x.shape) - 1, op.groups
    cut = [(net.part(x, last, i, count), *(net.part(y, 0, i, count) for y in (weights, *biases))) for i in range(count)]
    return net.concat([single(*operands) for operands in cut], last)


@rule(ops.MatMul, _has_quantized_weights)
def _matmul(
    net: Exporter, node: Node, x: Tensor, weights: Tensor, bias: Tensor | None = None, **options: Unpack[Options]
) -> Tensor:
    if weights.constant and len(weights.shape) == 2:
        rows = x if len(x.shape) == 2 else net.reshape(x, (-1, x.shape[-1]))
        return net.fully_connected(rows, net.ordered(weights, (1, 0)), *_biases(net, bias), **options)
    product = net.matmul(x, weights, **options)
    return product + net.shaped(bias, with_rank(bias.shape, len(product.shape))) if bias else product
