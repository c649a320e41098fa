"""Shapes, and rearrangements that the options and small operands fix."""

import math
from collections.abc import Sequence

import numpy as np

from ulna.errors import ModelError
from ulna.extents import as_integer, deferred_int, example, span
from ulna.formats.tflite import options as o
from ulna.formats.tflite.operators.operands import activate, integer, integers, pairs
from ulna.formats.tflite.operators.registry import Plain, Use, operator
from ulna.ir import DType, Storage, Value
from ulna.ops import Builder, constant, positive_axis
from ulna.ops.checks import broadcast, real_storage, require
from ulna.ops.compose import rearrange, slicing
from ulna.ops.shape_tensors import is_known

_MAX_RANGE = 2**28


@operator("SHAPE", o.ShapeOptions)
def shape_of(b: Builder, use: Use[o.ShapeOptions], x: Value) -> Value:
    return b.shape_tensor(x.shape, (x.rank,), np.int64)


@operator("RANK")
def rank_of(b: Builder, use: Plain, x: Value) -> Value:
    return constant(x.rank, np.int32)


@operator("BROADCAST_ARGS")
def broadcast_args(b: Builder, use: Plain, first: Value, second: Value) -> Value:
    shape = broadcast(tuple(integers(b, first)), tuple(integers(b, second)))
    return b.shape_tensor(shape, (len(shape),), np.int64)


@operator("BROADCAST_TO")
def broadcast_to(b: Builder, use: Plain, x: Value, shape: Value) -> Value:
    return b.broadcast(x, integers(b, shape))


@operator("FILL")
def fill(b: Builder, use: Plain, shape: Value, x: Value) -> Value:
    return b.broadcast(b.reshape(x, ()), integers(b, shape))


@operator("ZEROS_LIKE")
def zeros_like(b: Builder, use: Plain, x: Value) -> Value:
    return b.full(x.shape, 0, x.storage.real_dtype)


@operator("RANGE")
def arange(b: Builder, use: Plain, start: Value, limit: Value, delta: Value) -> Value:
    dtype = real_storage(start.type, limit.type, delta.type).dtype
    require(dtype.kind in "if", f"there is no range of {dtype}")
    first, end, step = (b.reals(b.reshape(x, ()))[0] for x in (start, limit, delta))
    if dtype.kind == "i":
        count = -((first - end) // step) if step and (end - first) * step >= 0 else -1
    else:
        count = deferred_int(_count_in_floats, dtype, first, end, step, within=(-1, _MAX_RANGE))
    require(0 <= count < _MAX_RANGE, "no range leads from {} to {} in steps of {}".format(*example((first, end, step))))
    return b.add(b.mul(b.arange(as_integer(count), dtype), delta), start)


def _count_in_floats(dtype: DType, *numbers: float) -> int:
    """The length of a range, or -1 if there is none."""
    first, end, step = np.array(numbers, dtype)
    with np.errstate(all="ignore"):
        steps = float((end - first) / step)
    return math.ceil(steps) if 0 <= steps < _MAX_RANGE else -1


@operator("RESHAPE", o.ReshapeOptions)
def reshape(b: Builder, use: Use[o.ReshapeOptions], x: Value, shape: Value | None = None) -> Value:
    if shape is not None and shape.rank == 1:
        return b.reshape(x, integers(b, shape))
    stored = use.options.new_shape
    return b.reshape(x, () if stored == (0,) else stored)  # older files write a scalar's shape as [0]


@operator("SQUEEZE", o.SqueezeOptions)
def squeeze(b: Builder, use: Use[o.SqueezeOptions], x: Value) -> Value:
    return b.squeeze(x, use.options.squeeze_dims or [axis for axis, n in enumerate(x.shape) if n == 1])


@operator("EXPAND_DIMS")
def expand_dims(b: Builder, use: Plain, x: Value, axis: Value) -> Value:
    return b.unsqueeze(x, [integer(b, axis)])


@operator("TRANSPOSE")
def transpose(b: Builder, use: Plain, x: Value, order: Value) -> Value:
    return b.transpose(x, integers(b, order, x.rank))


@operator("REVERSE_V2")
def reverse(b: Builder, use: Plain, x: Value, axes: Value) -> Value:
    reversed_axes = {positive_axis(axis, x.rank) for axis in integers(b, axes)}
    return b.crop(x, [span(n)[:: -1 if axis in reversed_axes else 1] for axis, n in enumerate(x.shape)])


@operator("TILE")
def tile(b: Builder, use: Plain, x: Value, repeats: Value) -> Value:
    return rearrange.tile(b, x, integers(b, repeats))


def _alike(b: Builder, parts: Sequence[Value], storage: Storage) -> list[Value]:
    """Quantized parts in the result's scale, so that joining them only moves bytes."""
    return [b.convert(part, storage) if part.quantization and storage.quantization else part for part in parts]


@operator("CONCATENATION", o.ConcatenationOptions)
def concatenation(b: Builder, use: Use[o.ConcatenationOptions], first: Value, *rest: Value) -> Value:
    joined = b.concat(_alike(b, [first, *rest], use.storage), use.options.axis)
    return activate(b, joined, use.options.fused_activation_function)


@operator("PACK", o.PackOptions)
def pack(b: Builder, use: Use[o.PackOptions], first: Value, *rest: Value) -> Value:
    return b.stack(_alike(b, [first, *rest], use.storage), use.options.axis)


@operator("UNPACK", o.UnpackOptions)
def unpack(b: Builder, use: Use[o.UnpackOptions], x: Value) -> Sequence[Value]:
    axis = use.options.axis
    return [b.squeeze(part, [axis]) for part in b.split(x, axis, [1] * len(use.outputs))]


@operator("SPLIT", o.SplitOptions)
def split(b: Builder, use: Use[o.SplitOptions], axis: Value, x: Value) -> Sequence[Value]:
    along, count = positive_axis(integer(b, axis), x.rank), len(use.outputs)
    return b.split(x, along, [x.shape[along] // count] * count)


@operator("SPLIT_V", o.SplitVOptions)
def split_v(b: Builder, use: Use[o.SplitVOptions], x: Value, sizes: Value, axis: Value) -> Sequence[Value]:
    along, extents = positive_axis(integer(b, axis), x.rank), integers(b, sizes, len(use.outputs))
    if -1 in extents:
        others = sum(extents) + 1
        extents[extents.index(-1)] = x.shape[along] - others
    return b.split(x, along, extents)


@operator("SLICE")
def slice_(b: Builder, use: Plain, x: Value, begin: Value, size: Value) -> Value:
    sizes = integers(b, size, x.rank)
    if not is_known(begin) and all(k >= 0 for k in sizes):
        return slicing.dynamic_slice(b, x, begin, sizes)
    axes = list(zip(integers(b, begin, x.rank), sizes, x.shape, strict=True))
    if not all(0 <= first <= n and -1 <= k <= n - first for first, k, n in axes):
        raise ModelError(f"a slice of {sizes} at {[first for first, _, _ in axes]} doesn't fit {list(x.shape)}")
    return b.crop(x, [span(first, n if k == -1 else first + k) for first, k, n in axes])


@operator("STRIDED_SLICE", o.StridedSliceOptions)
def strided_slice(
    b: Builder, use: Use[o.StridedSliceOptions], x: Value, begin: Value, end: Value, strides: Value
) -> Value:
    p, steps = use.options, integers(b, strides)
    require(len(steps) <= 32 and begin.type.size == len(steps), "a slice's begin and strides don't fit")
    masks = slicing.Masks(p.begin_mask, p.end_mask, p.ellipsis_mask, p.new_axis_mask, p.shrink_axis_mask, p.offset)
    if not is_known(begin) and not any(map(masks.reads_bounds, range(len(steps)))):
        return slicing.strided_slice(b, x, slicing.elements(b, begin), [0] * len(steps), steps, masks)
    return slicing.strided_slice(b, x, integers(b, begin), integers(b, end, len(steps)), steps, masks)


@operator("PAD PADV2")
def pad(b: Builder, use: Plain, x: Value, pads: Value, filler: Value | None = None) -> Value:
    return b.pad(x, pairs(b, pads), fill=0 if filler is None else filler)


@operator("MIRROR_PAD", o.MirrorPadOptions)
def mirror_pad(b: Builder, use: Use[o.MirrorPadOptions], x: Value, pads: Value) -> Value:
    require(use.options.mode in (0, 1), "its mode is neither REFLECT nor SYMMETRIC")
    return b.pad(x, pairs(b, pads), "symmetric" if use.options.mode else "reflect")


@operator("SPACE_TO_DEPTH", o.SpaceToDepthOptions)
def space_to_depth(b: Builder, use: Use[o.SpaceToDepthOptions], x: Value) -> Value:
    return rearrange.space_to_depth(b, x, use.options.block_size)


@operator("DEPTH_TO_SPACE", o.DepthToSpaceOptions)
def depth_to_space(b: Builder, use: Use[o.DepthToSpaceOptions], x: Value) -> Value:
    return rearrange.depth_to_space(b, x, use.options.block_size)


@operator("SPACE_TO_BATCH_ND")
def space_to_batch(b: Builder, use: Plain, x: Value, blocks: Value, pads: Value) -> Value:
    return rearrange.space_to_batch(b, x, integers(b, blocks), pairs(b, pads))


@operator("BATCH_TO_SPACE_ND")
def batch_to_space(b: Builder, use: Plain, x: Value, blocks: Value, crops: Value) -> Value:
    return rearrange.batch_to_space(b, x, integers(b, blocks), pairs(b, crops))
