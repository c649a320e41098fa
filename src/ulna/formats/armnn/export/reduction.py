"""Pooling, resizing, and ops along whole axes."""

from dataclasses import replace
from itertools import product
from typing import Unpack

from ulna import ops
from ulna.formats.armnn.export.exporter import Exporter, lacking, rule
from ulna.formats.armnn.export.linear import planar
from ulna.ir import BOOL, INT32, Node
from ulna.network import Tensor, layers
from ulna.network.assembly import Options
from ulna.network.enums import DataLayout, ResizeMethod


@rule(ops.Pool)
def _pool(net: Exporter, node: Node, x: Tensor, **options: Unpack[Options]) -> Tensor:
    op = node.op
    assert isinstance(op, ops.Pool)
    # Padding that counts only in part is how a window that overhangs the end is written.
    counts = bool(op.counted_pads and any(map(any, op.counted_pads)))
    pads = op.counted_pads if op.counted_pads and counts else op.window.pads
    window, (x,) = planar(net, replace(op.window, pads=pads), x)
    shifted = [before for before, _ in pads] != [before for before, _ in op.window.pads]
    if shifted or max(window.dilations) > 1 or any(max(p) >= k for p, k in zip(window.pads, window.size, strict=True)):
        raise lacking("pooling with dilation, or with such padding")
    return (net.pool3d if len(window.size) == 3 else net.pool2d)(
        x,
        "max" if op.kind == "max" else "average",
        window.size,
        stride=window.strides,
        padding=window.pads,
        ceil=pads != op.window.pads,
        count_padding=counts,
        **options,
    )


def _resize_layer(node: Node) -> layers.Resize | None:
    old, new = node.inputs[0].shape, node.output.shape
    samplings = ((False, False), (True, False), (False, True))
    for layout, method, sampling in product((DataLayout.NHWC, DataLayout.NCHW), ResizeMethod, samplings):
        if len(new) == 4 and all(old[axis] == new[axis] for axis in (0, layout.channel_axis)):
            height, width = layout.spatial(new)
            if (layer := layers.Resize(width, height, method, layout, *sampling)).op(new) == node.op:
                return layer
    return None


@rule(ops.Resize, lambda node: _resize_layer(node) is not None)
def _resize(net: Exporter, node: Node, x: Tensor, **options: Unpack[Options]) -> Tensor:
    assert isinstance(node.op, ops.Resize)
    if layer := _resize_layer(node):
        return net.layer(layer, x, **options)
    for axis, (old, new) in enumerate(zip(x.shape, node.op.shape, strict=True)):
        if old != new:
            first, second, share = node.op.samples(old, new)
            share = share.reshape([-1 if i == axis else 1 for i in range(len(x.shape))])
            near = net.gather(x, first, axis)
            x = near * (1 - share) + net.gather(x, second, axis) * share if share.any() else near
    return x


@rule(ops.Reduce)
def _reduce(net: Exporter, node: Node, x: Tensor, **options: Unpack[Options]) -> Tensor:
    assert isinstance(node.op, ops.Reduce)
    if node.op.kind == "mean":
        return net.mean(x, node.op.axes, keep_dims=True, **options)
    numbers = net.cast(x, INT32) if x.dtype == BOOL else x
    return net.reduce(node.op.kind, numbers, node.op.axes, keep_dims=True, **options)


@rule(ops.ArgReduce, None)
def _arg_reduce(net: Exporter, node: Node, x: Tensor) -> Tensor:
    assert isinstance(node.op, ops.ArgReduce)
    return (net.argmax if node.op.kind == "max" else net.argmin)(x, node.op.axis)


@rule(ops.Softmax)
def _softmax(net: Exporter, node: Node, x: Tensor, **options: Unpack[Options]) -> Tensor:
    op = node.op
    assert isinstance(op, ops.Softmax)
    axis = -1 if op.axis == len(x.shape) - 1 else op.axis
    return (net.log_softmax if op.log else net.softmax)(x, axis, beta=op.beta, **options)


@rule(ops.Standardize, lambda node: False)
def _standardize(net: Exporter, node: Node, x: Tensor) -> Tensor:
    assert isinstance(node.op, ops.Standardize)
    centred = x - net.mean(x, node.op.axes, keep_dims=True)
    variance = net.mean(centred * centred, node.op.axes, keep_dims=True)
    return centred * net.unary("rsqrt", net.activation(variance, "linear", 1, node.op.epsilon))
