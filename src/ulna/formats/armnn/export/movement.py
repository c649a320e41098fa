"""Ops that rearrange elements."""

import math
from typing import Any

import numpy as np

from ulna import ops
from ulna.formats.armnn.export.elementwise import numbered, pick
from ulna.formats.armnn.export.exporter import Exporter, lacking, rule
from ulna.formats.armnn.schema import MAX_RANK
from ulna.ir import INT32, Node, Storage, with_rank
from ulna.network import Tensor, layers
from ulna.network.enums import PaddingMode
from ulna.network.layers.movement import SCATTERS


def _indices(net: Exporter, indices: Tensor) -> Tensor:
    return net.converted(indices, Storage(INT32))


@rule(ops.Reshape)
def _reshape(net: Exporter, node: Node, x: Tensor) -> Tensor:
    """The exporter gives every result its shape."""
    return x


@rule(ops.Transpose)
def _transpose(net: Exporter, node: Node, x: Tensor) -> Tensor:
    assert isinstance(node.op, ops.Transpose)
    if node.output.rank <= MAX_RANK:
        return net.transpose(x, node.op.order)
    # Bring one axis after another to the front of those that are left.
    left, done = dict(enumerate(node.inputs[0].shape)), 1
    for axis in node.op.order:
        extent, ahead = left.pop(axis), math.prod(n for other, n in left.items() if other < axis)
        if extent > 1 and ahead > 1:
            x = net.transpose(net.reshape(x, (done, ahead, extent, -1)), (0, 2, 1, 3))
        done *= extent
    return x


@rule(ops.Broadcast)
def _broadcast(net: Exporter, node: Node, x: Tensor) -> Tensor:
    new, old = node.output.shape, node.inputs[0].shape
    for axis, extent in enumerate(with_rank(old, len(new))):
        if extent != new[axis]:
            x = net.tile(net.reshape(x, (math.prod(new[:axis]), 1, -1)), (1, new[axis], 1))
    return x


@rule(ops.Slice)
def _slice(net: Exporter, node: Node, x: Tensor) -> Tensor:
    assert isinstance(node.op, ops.Slice)
    ranges = node.op.ranges
    if all(r.step == 1 for r in ranges):
        return net.slice(x, [r.start for r in ranges], [len(r) for r in ranges])
    return net.strided_slice(x, node.op.slices)


@rule(ops.Concat)
def _concat(net: Exporter, node: Node, *parts: Tensor) -> Tensor:
    assert isinstance(node.op, ops.Concat)
    return net.concat(parts, node.op.axis)


@rule(ops.Pad)
def _pad(net: Exporter, node: Node, x: Tensor, fill: Tensor | None = None) -> Tensor:
    assert isinstance(node.op, ops.Pad)
    pads, mode = node.op.pads, node.op.mode
    if fill and fill.constant and np.float32(number := float(fill.constant.data)) == number:
        return net.layer(layers.Pad(pads, number), x)
    if mode in ("reflect", "symmetric"):
        return net.layer(layers.Pad(pads, padding_mode=PaddingMode[mode.title()]), x)
    value: dict[str, Any] = {"constant_values": math.prod(x.shape)} if fill else {}
    return pick(net, [x, fill] if fill else [x], np.pad(numbered(x), pads, mode, **value))


@rule(ops.Gather)
def _gather(net: Exporter, node: Node, x: Tensor, indices: Tensor) -> Tensor:
    assert isinstance(node.op, ops.Gather)
    if node.op.batch_axes:
        raise lacking("Gather with batch axes")
    if indices.constant:
        places, extent = indices.constant.data, x.shape[node.op.axis]
        return net.gather(x, np.atleast_1d(np.where(places < 0, places + extent, places)), node.op.axis)
    return net.gather(x, _indices(net, indices), node.op.axis)


@rule(ops.GatherND)
def _gather_nd(net: Exporter, node: Node, x: Tensor, indices: Tensor) -> Tensor:
    return net.gather_nd(x, _indices(net, indices))


@rule(ops.ScatterND, lambda node: False)
def _scatter(net: Exporter, node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    function = next(function for function, op in SCATTERS.items() if op == node.op)
    return net.layer(layers.ScatterNd(function), x, _indices(net, indices), updates)
