"""The kernel generators: which nodes they take, and the kernels for a group of nodes."""

from collections.abc import Callable, Iterable

import numpy as np

from ulna import ops
from ulna.backends.opencl.kernel import Kernel, Target
from ulna.backends.opencl.kernels import movement, products, reduction, window
from ulna.backends.opencl.kernels.frame import Job, pointwise
from ulna.codegen.expression import has_wide_levels
from ulna.ir import FLOAT16, Node, Op, is_float

__all__ = ["Job", "generate", "refusal", "takes_epilogue"]

_GENERATORS: dict[type[Op], Callable[[Job], Iterable[Kernel]]] = {
    ops.Conv: products.convolution,
    ops.TransposedConv: products.convolution,
    ops.MatMul: products.matmul,
    ops.Pool: window.pool,
    ops.Reduce: reduction.reduce,
    ops.ArgReduce: reduction.arg_reduce,
    ops.Softmax: reduction.softmax,
    ops.Standardize: reduction.standardize,
    ops.Reshape: movement.reshape,
    ops.Transpose: movement.strided,
    ops.Slice: movement.strided,
    ops.Broadcast: movement.strided,
    ops.Concat: movement.concat,
    ops.Pad: movement.pad,
    ops.Gather: movement.gather,
    ops.Resize: movement.resize,
}
_MAX_PARTS = 256
_DTYPES = {np.dtype(code) for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4")}


def refusal(node: Node, target: Target) -> str | None:
    op, values = node.op, (*node.inputs, *node.outputs)
    if type(op) not in _GENERATORS and not isinstance(op, ops.Pointwise):
        return f"there is no OpenCL kernel for {op.name}"
    for value in values:
        if value.dtype not in _DTYPES:
            return f"there are no OpenCL kernels for {value.dtype}"
        if not value.type.size:
            return "a tensor is empty"
    if op.name == "floor_div" and is_float(node.inputs[0].storage.real_dtype) and not target.divides_exactly:
        return "this device's division is too inexact to take the floor of"
    if isinstance(op, ops.Pointwise) and not op.on_stored and has_wide_levels(node.output):
        return "float32 is too coarse to round into 32-bit quantized tensors"
    if isinstance(op, ops.Pointwise):
        halves = isinstance(op, ops.Reinterpret) and any(value.dtype == FLOAT16 for value in values)
        return "the bits of float16 can't be reinterpreted" if halves else None
    if any(x.storage.is_per_axis and not x.constant for x in node.inputs):
        return "a computed operand is quantized along an axis"
    if isinstance(op, ops.Conv | ops.TransposedConv | ops.MatMul) and not is_float(node.inputs[0].storage.real_dtype):
        return "products of plain integers have no OpenCL kernel"
    if len(node.inputs) > _MAX_PARTS:
        return f"each of more than {_MAX_PARTS} parts would need a kernel"
    if isinstance(op, ops.Resize) and np.not_equal(op.shape, node.inputs[0].shape).sum() > 3:
        return "more than three axes are resized"
    return None


def takes_epilogue(node: Node) -> bool:
    """A reshape needs no kernel, and a pad writes some elements twice."""
    return not isinstance(node.op, ops.Reshape | ops.Pad)


def generate(job: Job) -> list[Kernel]:
    return list(_GENERATORS[type(job.node.op)](job) if job.group.anchor else pointwise(job))
