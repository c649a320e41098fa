"""Rewriting the core ops that have no kernel of their own as ones that do, and operands into storages they take."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ulna.backends.cpu.lower.graph.lookups import Chains
from ulna.backends.cpu.lower.graph.rebuilding import rebuild
from ulna.backends.cpu.lower.graph.reordering import reordered
from ulna.ir import FLOAT32, Graph, Node, Op, Quantization, Shape, Storage, TensorType, Value, is_float
from ulna.ops import (
    Broadcast,
    Builder,
    Conv,
    CumSum,
    MatMul,
    Pad,
    Pointwise,
    Reduce,
    Reshape,
    Resize,
    ScatterND,
    Slice,
    Softmax,
    Standardize,
    Transpose,
    TransposedConv,
    Window,
    constant,
)
from ulna.ops.checks import float_storage
from ulna.records import record


@record
class ExpOfNegative(Pointwise):
    """`exp`, cheaper for knowing that its operand isn't positive."""

    @property
    def name(self) -> str:
        return "exp_of_negative"

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0]


@record
class MeanSquare(Op):
    axes: Shape

    def infer(self, *operands: TensorType) -> TensorType:
        return Reduce("mean", self.axes).infer(*operands)


@record
class Interpolate(Op):
    """`resize` along one axis."""

    resize: Resize
    axis: int

    def infer(self, *operands: TensorType) -> TensorType:
        (x,), axis = operands, self.axis
        return TensorType((*x.shape[:axis], self.resize.shape[axis], *x.shape[axis + 1 :]), float_storage(x))


def _is_narrow_float(value: Value) -> bool:
    return is_float(value.dtype) and value.dtype.itemsize < 4


def _computable(b: Builder, x: Value) -> Value:
    return b.cast(x, FLOAT32) if x.quantization or _is_narrow_float(x) else x


def _softmax(b: Builder, op: Softmax, x: Value) -> Value:
    x = _computable(b, x)
    shifted = b.sub(x, b.reduce("max" if op.beta >= 0 else "min", x, [op.axis]))
    shifted = shifted if op.beta == 1 else b.mul(shifted, op.beta)
    powers = b.apply(ExpOfNegative(), shifted)
    total = b.reduce("sum", powers, [op.axis])
    return b.sub(shifted, b.map("log", total)) if op.log else b.mul(powers, b.div(1, total))


def _standardize(b: Builder, op: Standardize, x: Value) -> Value:
    x = _computable(b, x)
    centred = b.sub(x, b.reduce("mean", x, op.axes))
    return b.mul(centred, b.map("rsqrt", b.add(b.apply(MeanSquare(op.axes), centred), op.epsilon)))


def _running_sum(b: Builder, op: CumSum, x: Value) -> Value:
    """Each round doubles how far back every sum reaches."""
    x, extent = _computable(b, x), x.shape[op.axis]
    for reach in (2**i for i in range((extent - 1).bit_length())):
        later = b.add(b.slice(x, op.axis, range(reach, extent)), b.slice(x, op.axis, range(extent - reach)))
        x = b.concat([b.slice(x, op.axis, range(reach)), later], op.axis)
    return x


def _resize(b: Builder, op: Resize, x: Value) -> Value:
    """One axis at a time. Outer axes copy whole rows, so they shrink first and grow last."""
    shrinking = [axis for axis in range(x.rank) if op.shape[axis] < x.shape[axis]]
    growing = [axis for axis in range(x.rank) if op.shape[axis] > x.shape[axis]]
    for axis in (*shrinking, *reversed(growing)):
        if op.method == "linear":
            x = b.apply(Interpolate(op, axis), x, storage=Storage(FLOAT32) if _is_narrow_float(x) else None)
        else:
            x = b.gather(x, op.samples(x.shape[axis], op.shape[axis])[0], axis)
    return x


def _pad(b: Builder, op: Pad, x: Value) -> Value:
    for axis, pads in reversed(list(enumerate(op.pads))):
        if any(pads) and op.mode != "constant":
            x = b.gather(x, np.pad(np.arange(x.shape[axis]), pads, op.mode), axis)
    return x


def _transposed_conv(b: Builder, op: TransposedConv, x: Value, weights: Value, *bias: Value) -> Value:
    """A convolution with a set of output channels for each phase of the stride, then the phases interleaved."""
    window, rank, outputs = op.window, len(op.window.size), weights.shape[0]
    phases, quantization = math.prod(window.strides), weights.quantization
    if quantization and weights.storage.is_per_axis and (quantization.axis or quantization.zero_points.any()):
        weights = b.cast(weights, FLOAT32)
    per_axis = weights.storage.is_per_axis
    weights = b.reinterpret(weights, None) if per_axis else weights

    # Output place `q * stride + phase` sums `x[q - j] * weights[j * stride + phase]` over `j`.
    sizes = [-(-span // stride) for span, stride in zip(window.spans, window.strides, strict=True)]
    weights = b.pad(weights, [(0, 0), *[(0, 1)] * rank, (0, 0)])
    for axis, (size, stride, dilation, taps) in enumerate(
        zip(sizes, window.strides, window.dilations, window.size, strict=True)
    ):
        places = np.arange(stride)[:, None] + np.arange(size)[::-1] * stride
        chosen = np.where((places % dilation == 0) & (places // dilation < taps), places // dilation, taps)
        weights = b.gather(weights, chosen, 1 + 2 * axis)
    weights = b.reshape(weights, (op.groups, -1, *weights.shape[1:]))
    order = [0, *range(2, 2 + 2 * rank, 2), 1, *range(3, 2 + 2 * rank, 2), -1]
    weights = b.reshape(b.transpose(weights, order), (phases * outputs, *sizes, -1))

    channels = np.arange(outputs).reshape(op.groups, 1, -1).repeat(phases, 1).ravel()
    if per_axis and quantization:
        weights = b.reinterpret(weights, Quantization(quantization.scales[channels], 0, 0))
    biases = [b.gather(_computable(b, value), channels, 0) for value in bias]

    counts, pads, crops = [], [], []
    for extent, size, stride, span, (before, after) in zip(
        x.shape[1:-1], sizes, window.strides, window.spans, window.pads, strict=True
    ):
        stop = (extent - 1) * stride + span - after
        first, last = min(before // stride, size - 1), max((stop - 1) // stride, extent - 1)
        pads.append((size - 1 - first, last - (extent - 1)))
        crops.append(range(before - first * stride, stop - first * stride))
        counts.append(last - first + 1)
    y = _product(b, Conv(Window(tuple(sizes), (1,) * rank, (1,) * rank, tuple(pads)), op.groups), x, weights, *biases)
    y = b.reshape(y, (x.shape[0], *counts, op.groups, *window.strides, -1))
    y = b.transpose(y, [0, *(a for i in range(rank) for a in (1 + i, 2 + rank + i)), 1 + rank, -1])
    y = b.reshape(y, (x.shape[0], *(n * stride for n, stride in zip(counts, window.strides, strict=True)), outputs))
    return b.crop(y, [range(x.shape[0]), *crops, range(outputs)])


def _product_operands(b: Builder, op: Conv | MatMul, x: Value, weights: Value, *bias: Value) -> list[Value]:
    """Both factors quantized in a way that integer sums can follow, or both of one plain type."""
    channel_axis = 0 if isinstance(op, Conv) else weights.rank - 1
    axes = (None, channel_axis) if weights.constant else (None,)
    if x.quantization and weights.quantization and not x.storage.is_per_axis and weights.quantization.axis in axes:
        return [x, weights, *bias]
    return [_computable(b, value) for value in (x, weights, *bias)]


def _product(b: Builder, op: Conv | MatMul, *operands: Value) -> Value:
    return b.apply(op, *_product_operands(b, op, *operands))


_EXPANSIONS: dict[type[Op], Callable[..., Value]] = {
    Softmax: _softmax,
    Standardize: _standardize,
    CumSum: _running_sum,
    Resize: _resize,
    TransposedConv: _transposed_conv,
}
EXPANDED = tuple(_EXPANSIONS)


def _is_expanded(op: Op) -> bool:
    return type(op) in _EXPANSIONS or (isinstance(op, Pad) and op.mode != "constant")


def _rebuilt(b: Builder, node: Node, operands: Sequence[Value]) -> Sequence[Value]:
    """Values that stand for the node's results: the very same ones, if the node needs no change."""
    op, storages = node.op, [value.storage for value in node.outputs]
    has_kernel = isinstance(op, Pointwise) or bool(op.bodies) or not any(value.type.size for value in node.outputs)
    if isinstance(op, Conv | MatMul) and not has_kernel:
        operands = _product_operands(b, op, *operands)
    elif not (has_kernel or isinstance(op, TransposedConv)):
        exact = not isinstance(op, ScatterND) and not (isinstance(op, Reduce) and op.kind == "prod")
        operands = [_computable(b, x) if x.storage.is_per_axis or not exact else x for x in operands]

    if all(value.constant for value in operands):
        return b.apply_all(op, operands, storages)
    if not has_kernel and _is_expanded(op):
        return [b.convert(_EXPANSIONS.get(type(op), _pad)(b, op, *operands), storages[0])]
    keeps_storage = isinstance(op, Reshape | Transpose | Slice | Broadcast | ScatterND)
    if not has_kernel and (node.output.storage.is_per_axis or (keeps_storage and operands[0].storage != storages[0])):
        return [b.convert(b.apply(op, *operands), storages[0])]
    b.nodes.append(Node(op, tuple(operands), node.outputs, node.layers))
    return node.outputs


def _constant_if_empty(value: Value) -> Value:
    return value if value.type.size else constant(np.empty(value.shape, value.dtype), None, value.quantization)


def expand(graph: Graph) -> Graph:
    chains = Chains()

    def write(b: Builder, node: Node, new: Mapping[Value, Value]) -> Sequence[Value]:
        if table := chains.lookup(node):
            op, source, b.layers = table
            return [b.apply(op, new[source])]
        operands = [_constant_if_empty(new[x]) for x in node.inputs]
        cheaper = reordered(b, node, operands)
        return [cheaper] if cheaper else _rebuilt(b, node, operands)

    return rebuild(graph, write)
