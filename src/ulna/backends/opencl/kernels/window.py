"""Where a sliding window reads, and pooling."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ulna.backends.opencl.index import Index, flatten, unflatten
from ulna.backends.opencl.kernel import Kernel
from ulna.backends.opencl.kernels.frame import Job
from ulna.codegen.expression import Number
from ulna.codegen.formulas import FORMULAS
from ulna.ir import FLOAT32, INT32, Node
from ulna.ops import Conv, Pool, TransposedConv
from ulna.ops.reduction import extremes


class Pixel(NamedTuple):
    offset: Index
    """Of its first channel. A pixel of padding has that of pixel 0, so that it can be read all the same."""
    inside: str = ""
    """The condition that it is not padding; empty if it never is."""


def pixel_under(kernel: Kernel, node: Node, row: Index, tap: Sequence[Index]) -> Pixel:
    """The input pixel that `tap` of the window contributes to output pixel number `row`."""
    op, shape = node.op, node.inputs[0].shape
    assert isinstance(op, Conv | TransposedConv | Pool)
    window, conditions = op.window, []
    if max(window.spans) == 1 and not any(map(any, window.pads)) and max(window.strides) == 1:
        return Pixel(row * shape[-1])
    batch, *positions = unflatten(row, node.output.shape[:-1])
    coordinates = [batch]
    for axis, position in enumerate(positions):
        extent, stride, pads = shape[axis + 1], window.strides[axis], window.pads[axis]
        reach = tap[axis] * window.dilations[axis]
        if isinstance(op, TransposedConv):
            spread = kernel.index(position + pads[0] - reach)
            conditions += [spread.within((extent - 1) * stride + 1), f"{spread % stride} == 0"]
            coordinates.append(spread // stride)
        else:
            coordinates.append(kernel.index(position * stride + reach - pads[0]))
            if any(pads):
                conditions.append(coordinates[-1].within(extent))
    offset = flatten(coordinates, shape[:-1]) * shape[-1]
    if not conditions:
        return Pixel(kernel.index(offset))
    inside = kernel.index(" && ".join(conditions))
    return Pixel(kernel.index(f"{inside} ? {offset} : 0"), str(inside))


def pool(job: Job) -> Iterator[Kernel]:
    node, op = job.node, job.node.op
    assert isinstance(op, Pool)
    frame = job.frame(f"{op.kind}_pool")
    kernel, x = frame.kernel, frame.source(node.inputs[0])
    if op.kind == "max":
        dtype = x.value.storage.real_dtype if x.value.dtype.kind != "f" else FLOAT32
        padding, combine, scale = extremes(dtype)[0], FORMULAS["max"], x.scale
    else:
        dtype = INT32 if x.is_8_bit and math.prod(op.window.size) < 2**23 else FLOAT32
        padding, combine, scale = 0, FORMULAS["add"], x.scale / op.divisors(x.value.shape[1:-1])
    frame.produces(Number(frame.input(dtype), scale=scale))
    row, channel, width = frame.vectors(frame.shape)
    result = kernel.variable(padding, dtype, width)
    with kernel.loops(op.window.size) as tap:
        pixel = pixel_under(kernel, node, row, tap)
        result.assign(combine(result, x.load(pixel.offset + channel, width, dtype).where(pixel.inside, padding)))
    frame.store(row, channel, width, result)
    yield kernel
