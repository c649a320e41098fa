"""How CpuAcc runs each op: with a kernel of its own, or expanded into ops that have one."""

from collections.abc import Callable
from typing import Any, Literal

from ulna import ops
from ulna.backends.cpu.attention import lowering as attention
from ulna.backends.cpu.fourier import lowering as fourier
from ulna.backends.cpu.lower import movement
from ulna.backends.cpu.lower.band_ops import LineBuffer, RowBands
from ulna.backends.cpu.lower.lowering import Lowering
from ulna.backends.cpu.operators import blocks, control, indexing, linear, reduction, row_bands, sampling
from ulna.backends.cpu.passes import normalization, resampling
from ulna.backends.cpu.passes.operands import (
    all_computable,
    as_stored,
    per_tensor,
    product_operands,
    reduction_operands,
    sort_operands,
)
from ulna.backends.cpu.passes.rearranging import Overread
from ulna.backends.cpu.passes.transposed_conv import CentredPhases, transposed_conv
from ulna.codegen.fusion import Group
from ulna.ir import Node, Op, Storage, Value, is_float
from ulna.ops.blocks import BlockMatMul
from ulna.ops.dynamic_quantization import ChooseScale
from ulna.ops.random import Draw, Philox
from ulna.ops.rms_norm import RmsNorm
from ulna.passes.attention import has_fused_form
from ulna.records import record


@record
class Kernel:
    """An op that becomes steps, or only a view."""

    lower: Callable[[Lowering, Group, Any], None]
    operands: Callable[..., list[Value]] = per_tensor
    """Converts the operands into storages that it takes."""
    writes: Literal["any", "per tensor", "as read"] = "per tensor"
    """The storages that it can round its result into. A conversion follows it where another is wanted."""
    takes_epilogue: bool = False
    """Whether pointwise ops can run on its result while that is in registers."""

    def can_write(self, result: Storage, first_operand: Storage) -> bool:
        if self.writes == "any":
            return True
        return not result.is_per_axis and (self.writes == "per tensor" or result == first_operand)


@record
class Expansion:
    """An op that is written as other ops, each of which has a kernel that takes the operands that it is given."""

    expand: Callable[..., Value]
    operands: Callable[..., list[Value]] = per_tensor
    rounds_early: bool = False
    """Whether it is told the result's `storage`, so that it can round before it moves elements."""


_CONV = Kernel(linear.conv, product_operands, takes_epilogue=True)
_TABLE: dict[type[Op], Kernel | Expansion] = {
    ops.Conv: _CONV,
    CentredPhases: _CONV,
    ops.MatMul: Kernel(linear.matmul, product_operands, takes_epilogue=True),
    BlockMatMul: Kernel(blocks.block_matmul, as_stored, takes_epilogue=True),
    ops.TransposedConv: Expansion(transposed_conv, as_stored, rounds_early=True),
    ops.Pool: Kernel(reduction.pool, takes_epilogue=True),
    ops.Reduce: Kernel(reduction.reduce, reduction_operands, takes_epilogue=True),
    ops.ArgReduce: Kernel(reduction.arg_reduce, takes_epilogue=True),
    normalization.MaxOfNumbers: Kernel(reduction.max_of_numbers, takes_epilogue=True),
    normalization.MeanSquare: Kernel(reduction.mean_square, takes_epilogue=True),
    ops.Attention: Kernel(attention.attention, all_computable, writes="as read"),
    ops.Rotary: Kernel(attention.rotate, all_computable, writes="as read"),
    ChooseScale: Kernel(reduction.choose_scale, as_stored, writes="any"),
    ops.Softmax: Expansion(normalization.softmax),
    ops.Standardize: Expansion(normalization.standardize),
    RmsNorm: Expansion(normalization.rms_norm),
    ops.CumSum: Kernel(reduction.running_sum, all_computable, writes="as read"),
    ops.Resize: Expansion(resampling.resize),
    resampling.Resample: Kernel(indexing.resample, takes_epilogue=True),
    ops.Gather: Kernel(indexing.gather, takes_epilogue=True),
    ops.GatherND: Kernel(indexing.gather_nd, takes_epilogue=True),
    ops.ScatterND: Kernel(indexing.scatter_nd, all_computable, writes="as read"),
    ops.NonMaxSuppression: Kernel(indexing.suppress),
    ops.Fourier: Kernel(fourier.transform, all_computable, writes="as read"),
    ops.Frames: Kernel(fourier.frames, all_computable, writes="as read"),
    ops.ArgSort: Kernel(sampling.arg_sort, sort_operands, writes="any"),
    Philox: Kernel(sampling.philox, as_stored, writes="any"),
    Draw: Kernel(sampling.draw, as_stored, writes="any"),
    ops.Reshape: Kernel(movement.reshape, writes="as read"),
    ops.Transpose: Kernel(movement.transpose, writes="as read"),
    ops.Slice: Kernel(movement.crop, writes="as read"),
    ops.Broadcast: Kernel(movement.broadcast, writes="as read"),
    Overread: Kernel(indexing.overread, writes="as read"),
    ops.FromExtents: Kernel(movement.from_extents, as_stored, writes="any"),
    ops.Concat: Kernel(movement.concat),
    ops.Pad: Kernel(movement.pad),
    ops.If: Kernel(control.branch, as_stored, writes="any"),
    ops.While: Kernel(control.loop, as_stored, writes="any"),
    ops.Scan: Kernel(control.scan, as_stored, writes="any"),
    ops.ScanWhile: Kernel(control.scan_while, as_stored, writes="any"),
    RowBands: Kernel(row_bands.row_bands, as_stored, writes="any"),
    LineBuffer: Kernel(row_bands.line_buffer, as_stored, writes="as read"),
}
_POINTWISE = Kernel(movement.pointwise, as_stored, writes="any")
_PAD_WITH_COPIES = Expansion(resampling.pad_with_copies)


def implementation(op: Op) -> Kernel | Expansion | None:
    if isinstance(op, ops.Pointwise):
        return _POINTWISE
    if isinstance(op, ops.Pad) and op.mode != "constant":
        return _PAD_WITH_COPIES
    return _TABLE.get(type(op))


def kernel_for(node: Node) -> Kernel:
    """For a node of an expanded graph."""
    how = implementation(node.op)
    assert isinstance(how, Kernel), f"{node} should have been expanded"
    return how


def takes_epilogue(node: Node) -> bool:
    how = implementation(node.op)
    return isinstance(how, Kernel) and how.takes_epilogue


def refusal(node: Node) -> str | None:
    """Why the node can't be lowered, or `None` if it can."""
    op = node.op
    if implementation(op) is None:
        return f"{op.name} has no native kernel"
    if isinstance(op, ops.Attention | ops.Rotary) and not has_fused_form(node):
        return f"{op.name} has a native kernel only for float32 heads of a usual size"
    if isinstance(op, ops.Fourier) and op.length > fourier.MAX_LENGTH:
        return f"{op.name} has a native kernel only for up to {fourier.MAX_LENGTH:,} points"
    for value in (*node.inputs, *node.outputs):
        if value.dtype.kind not in "biu" and not is_float(value.dtype):
            return f"{value.dtype} tensors have no native kernels"
        if value.quantization and value.dtype.itemsize == 8 and not value.constant:
            return f"quantized {value.dtype} tensors have no native kernels"
    reasons = (f"{inner}: {reason}" for body in op.bodies for inner in body.nodes if (reason := refusal(inner)))
    return next(reasons, None)
