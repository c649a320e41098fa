"""Ops that rearrange or resample elements. The epilogue converts them to the result's storage."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ulna.backends.opencl.index import ZERO, Index, flatten
from ulna.backends.opencl.kernel import Kernel
from ulna.backends.opencl.kernels.frame import Frame, Job, Source
from ulna.backends.opencl.lanes import Lanes
from ulna.codegen.expression import Number
from ulna.codegen.formulas import Fault
from ulna.ir import FLOAT32, INT32, INT64, Array, Value
from ulna.ops import Broadcast, Concat, Gather, Pad, Resize, Slice, Transpose, constant

Locate = Callable[[Sequence[Index]], Index]
"""The operand's offset for the result's coordinates."""


def _copying(job: Job, value: Value) -> tuple[Frame, Source]:
    frame = job.frame()
    frame.copies(source := frame.source(value))
    return frame, source


def _fetch(x: Source, locate: Locate, coordinates: Sequence[Index], width: int, contiguous: bool) -> Lanes:
    if contiguous:
        return x.buffer.load(locate(coordinates), width)
    return x.buffer.gather([locate([*coordinates[:-1], coordinates[-1] + lane]) for lane in range(width)])


def _table(frame: Frame, indices: Array) -> Callable[[Index], Index]:
    buffer = frame.buffer(constant(indices, INT32))
    return lambda i: Index(str(buffer.load(i)))


def reshape(job: Job) -> Iterator[Kernel]:
    frame, x = _copying(job, job.node.inputs[0])
    coordinates, width = frame.coordinates(frame.shape)
    frame.store_at(coordinates, x.buffer.load(flatten(coordinates, frame.shape), width))
    yield frame.kernel


def strided(job: Job) -> Iterator[Kernel]:
    frame, x = _copying(job, job.node.inputs[0])
    op, shape, offset = job.node.op, x.value.shape, ZERO
    strides = [math.prod(shape[axis + 1 :]) if extent > 1 else 0 for axis, extent in enumerate(shape)]
    if isinstance(op, Transpose):
        strides = [strides[axis] for axis in op.order]
    elif isinstance(op, Slice):
        offset += sum(kept.start * stride for kept, stride in zip(op.ranges, strides, strict=True))
        strides = [kept.step * stride if len(kept) > 1 else 0 for kept, stride in zip(op.ranges, strides, strict=True)]
    else:
        assert isinstance(op, Broadcast)
    strides = [0] * (len(frame.shape) - len(strides)) + strides
    coordinates, width = frame.coordinates(frame.shape)
    offset = sum((coordinate * stride for coordinate, stride in zip(coordinates, strides, strict=True)), offset)
    frame.store_at(coordinates, x.buffer.load(offset, width, strides[-1]))
    yield frame.kernel


def _placed(job: Job, value: Value, corner: Sequence[int]) -> Kernel:
    """Copies `value` into the part of the result that starts at `corner`."""
    frame, x = _copying(job, value)
    coordinates, width = frame.coordinates(value.shape)
    elements = x.buffer.load(flatten(coordinates, value.shape), width)
    frame.store_at([coordinate + start for coordinate, start in zip(coordinates, corner, strict=True)], elements)
    return frame.kernel


def concat(job: Job) -> Iterator[Kernel]:
    op, corner = job.node.op, [0] * job.node.output.rank
    assert isinstance(op, Concat)
    for part in job.node.inputs:
        yield _placed(job, part, corner)
        corner[op.axis] += part.shape[op.axis]


def _picked(frame: Frame, x: Source, indices: dict[int, Array]) -> Callable[[Sequence[Index], int], Lanes]:
    """Reads `x` through a table of indices along each of some axes."""
    tables, shape = {axis: _table(frame, picks) for axis, picks in indices.items()}, x.value.shape

    def locate(coordinates: Sequence[Index]) -> Index:
        return flatten([tables[axis](i) if axis in tables else i for axis, i in enumerate(coordinates)], shape)

    return lambda coordinates, width: _fetch(x, locate, coordinates, width, len(shape) - 1 not in tables)


def _pick(job: Job, indices: dict[int, Array]) -> Kernel:
    frame, x = _copying(job, job.node.inputs[0])
    coordinates, width = frame.coordinates(frame.shape)
    frame.store_at(coordinates, _picked(frame, x, indices)(coordinates, width))
    return frame.kernel


def pad(job: Job) -> Iterator[Kernel]:
    op, x = job.node.op, job.node.inputs[0]
    assert isinstance(op, Pad)
    if op.mode != "constant":
        axes = enumerate(zip(x.shape, op.pads, strict=True))
        yield _pick(job, {axis: np.pad(np.arange(n), pads, op.mode) for axis, (n, pads) in axes if any(pads)})
        return
    frame, fill = _copying(job, job.node.inputs[1])
    row, column, width = frame.vectors(frame.shape)
    frame.store(row, column, width, fill.buffer.load(ZERO, width, stride=0))
    yield frame.kernel
    yield _placed(job, x, [before for before, _ in op.pads] or [0])


def gather(job: Job) -> Iterator[Kernel]:
    op, (data, indices) = job.node.op, job.node.inputs
    assert isinstance(op, Gather)
    frame, x = _copying(job, data)
    extent, end = data.shape[op.axis], op.axis + indices.rank - op.batch_axes

    def locate(coordinates: Sequence[Index]) -> Index:
        place = flatten([*coordinates[: op.batch_axes], *coordinates[op.axis : end]], indices.shape)
        index = frame.buffer(indices).load(place).cast(INT64)
        index = (index < 0).select(index + extent, index) if indices.dtype.kind == "i" else index
        ((index >= 0) & (index < extent)).require(Fault.INDEX)
        after = coordinates[end : job.node.output.rank]
        return flatten([*coordinates[: op.axis], Index(str(index.cast(INT32))), *after], data.shape)

    coordinates, width = frame.coordinates(frame.shape)
    frame.store_at(coordinates, _fetch(x, locate, coordinates, width, op.axis < data.rank - 1))
    yield frame.kernel


def resize(job: Job) -> Iterator[Kernel]:
    op, extents = job.node.op, job.node.inputs[0].shape
    assert isinstance(op, Resize)
    samples = {axis: op.samples(old, op.shape[axis]) for axis, old in enumerate(extents) if old != op.shape[axis]}
    if op.method != "linear":
        yield _pick(job, {axis: first for axis, (first, _, _) in samples.items()})
        return
    frame = job.frame()
    x = frame.source(job.node.inputs[0])
    frame.produces(Number(frame.input(FLOAT32), scale=x.scale))
    coordinates, width = frame.coordinates(frame.shape)

    def interpolated(axes: list[int], corner: dict[int, Array]) -> Lanes:
        if not axes:
            return x.centred(_picked(frame, x, corner)(coordinates, width), FLOAT32)
        *rest, axis = axes
        *sides, shares = samples[axis]
        near, far = (interpolated(rest, corner | {axis: side}) for side in sides)
        stride = 1 if axis == len(extents) - 1 else 0  # the lanes lie along the last axis
        share = frame.buffer(constant(shares, FLOAT32)).load(coordinates[axis], width, stride)
        return near * (share.constant(1) - share) + far * share

    frame.store_at(coordinates, interpolated(list(samples), {}))
    yield frame.kernel
