"""Ops along whole axes. A work-item owns each line of elements, or a vector of neighbouring lines."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from ulna.backends.opencl.index import Index, flatten
from ulna.backends.opencl.kernel import Kernel
from ulna.backends.opencl.kernels.frame import Job, tile_count, tile_start
from ulna.backends.opencl.lanes import Lanes
from ulna.codegen.expression import Number
from ulna.codegen.formulas import FORMULAS
from ulna.ir import FLOAT32, INT32, INT64, DType, Shape
from ulna.ops import ArgReduce, Reduce, Softmax, Standardize
from ulna.ops.reduction import extremes

Element = Callable[[Index, int], Lanes]
"""What to fold, given an offset into the operand and a width."""

_BLOCK = 256
"""Long sums are made in blocks, so that rounding errors don't pile up."""


class Lines:
    """The elements of the operand that differ only along `axes`."""

    def __init__(self, job: Job, axes: Shape) -> None:
        self.frame = job.frame()
        self.kernel, self.x = self.frame.kernel, self.frame.source(job.node.inputs[0])
        self.shape, self.axes = self.x.value.shape or (1,), sorted(axes)
        self.count = math.prod(self.shape[axis] for axis in axes)
        kept = tuple(1 if axis in axes else n for axis, n in enumerate(self.shape))
        self.start, self.width = self.frame.coordinates(kept)

    def _width_along(self, axis: int) -> int:
        return self.kernel.target.width(self.shape[axis]) if axis == len(self.shape) - 1 else 1

    def fold(self, function: str, dtype: DType, element: Element) -> Lanes:
        kernel, combine = self.kernel, FORMULAS[function]
        identity = {"add": 0, "mul": 1, "max": extremes(dtype)[0], "min": extremes(dtype)[1]}[function]

        def run(count: int, width: int, item: Callable[[Index], Lanes]) -> Lanes:
            if count > _BLOCK and function == "add":
                blocks, rest = divmod(count, _BLOCK)
                total = run(blocks, width, lambda block: run(_BLOCK, width, lambda i: item(block * _BLOCK + i)))
                return total + run(rest, width, lambda i: item(i + blocks * _BLOCK)) if rest else total
            accumulator = kernel.variable(identity, dtype, width)
            with kernel.loop(count) as i:
                accumulator.assign(combine(accumulator, item(i)))
            return accumulator

        def over(axes: list[int], offset: Index) -> Lanes:
            if not axes:
                return element(offset, self.width)
            axis, *inner = axes
            extent, stride, width = self.shape[axis], math.prod(self.shape[axis + 1 :]), self._width_along(axis)
            if width == 1:
                return run(extent, self.width, lambda i: over(inner, offset + i * stride))
            total = run(extent // width, width, lambda i: element(offset + i * width, width)).across(combine)
            if rest := extent % width:
                total = combine(total, run(rest, 1, lambda i: element(offset + i + (extent - rest), 1)))
            return total

        return over(self.axes, flatten(self.start, self.shape))

    @contextmanager
    def each(self) -> Iterator[tuple[list[Index], Lanes]]:
        """A loop over the real elements, with their coordinates."""
        coordinates, widths = list(self.start), [self._width_along(axis) for axis in self.axes]
        counts = [tile_count(self.shape[axis], width) for axis, width in zip(self.axes, widths, strict=True)]
        with self.kernel.loops(counts) as tiles:
            for axis, tile, width in zip(self.axes, tiles, widths, strict=True):
                coordinates[axis] = tile_start(tile, self.shape[axis], width)
            yield coordinates, self.x.real(flatten(coordinates, self.shape), max([self.width, *widths]))


def _ordered(lines: Lines) -> DType:
    """A type in which the operand's elements, less their zero point, keep their order."""
    value = lines.x.value
    if value.quantization:
        return INT32 if value.dtype.itemsize < 4 else INT64
    return {"f": FLOAT32, "b": INT32}.get(value.dtype.kind, value.dtype)


def reduce(job: Job) -> Iterator[Kernel]:
    op = job.node.op
    assert isinstance(op, Reduce)
    lines = Lines(job, op.axes)
    x, dtype, scale = lines.x, _ordered(lines), lines.x.scale
    plain_integers = x.value.storage.real_dtype.kind in "iu"
    if op.kind in ("sum", "mean") and plain_integers:
        dtype = np.dtype(f"{dtype.kind}8")
    elif op.kind in ("sum", "mean") and not (x.is_8_bit and lines.count < 2**23):
        dtype = FLOAT32
    if op.kind == "prod" and not plain_integers:
        total, scale = lines.fold("mul", FLOAT32, x.real), 1.0
    else:
        function = {"sum": "add", "mean": "add", "prod": "mul"}.get(op.kind, op.kind)
        total = lines.fold(function, dtype, lambda offset, width: x.load(offset, width, dtype))
    if op.kind == "mean" and plain_integers:
        total = total / lines.count
    elif op.kind == "mean":
        scale = scale / lines.count
    total = total if x.value.quantization or x.value.dtype.kind == "f" else total.cast(x.value.dtype)
    lines.frame.produces(Number(lines.frame.input(total.dtype), scale=scale))
    lines.frame.store_at(lines.start, total)
    yield lines.kernel


def arg_reduce(job: Job) -> Iterator[Kernel]:
    op = job.node.op
    assert isinstance(op, ArgReduce)
    lines = Lines(job, (op.axis,))
    kernel, width, dtype = lines.kernel, lines.width, _ordered(lines)
    first, stride = flatten(lines.start, lines.shape), math.prod(lines.shape[op.axis + 1 :])
    best, place = kernel.let(lines.x.load(first, width, dtype), dtype, width), kernel.variable(0, INT32, width)
    with kernel.loop(lines.count) as i:
        x = lines.x.load(first + i * stride, width, dtype)
        wins = ~(x <= best if op.kind == "max" else x >= best) & best.equals(best)  # the first NaN beats all
        place.assign(wins.select(kernel.let(i, INT32), place))
        best.assign(wins.select(x, best))
    lines.frame.produces(Number(lines.frame.input(INT32)))
    lines.frame.store_at(lines.start, place)
    yield kernel


def softmax(job: Job) -> Iterator[Kernel]:
    op = job.node.op
    assert isinstance(op, Softmax)
    lines, exp = Lines(job, (op.axis,)), FORMULAS["exp_of_negative"]
    peak = lines.fold("max" if op.beta >= 0 else "min", FLOAT32, lines.x.real)

    def logit(x: Lanes) -> Lanes:
        return x - peak if op.beta == 1 else (x - peak) * op.beta

    total = lines.fold("add", FLOAT32, lambda offset, width: exp(logit(lines.x.real(offset, width))))
    norm = FORMULAS["log"](total) if op.log else total.constant(1) / total
    lines.frame.produces(Number(lines.frame.input(FLOAT32)))
    with lines.each() as (coordinates, x):
        lines.frame.store_at(coordinates, logit(x) - norm if op.log else exp(logit(x)) * norm)
    yield lines.kernel


def standardize(job: Job) -> Iterator[Kernel]:
    op = job.node.op
    assert isinstance(op, Standardize)
    lines = Lines(job, op.axes)
    mean = lines.fold("add", FLOAT32, lines.x.real) / lines.count

    def squared_deviation(offset: Index, width: int) -> Lanes:
        deviation = lines.x.real(offset, width) - mean
        return deviation * deviation

    factor = FORMULAS["rsqrt"](lines.fold("add", FLOAT32, squared_deviation) / lines.count + op.epsilon)
    lines.frame.produces(Number(lines.frame.input(FLOAT32)))
    with lines.each() as (coordinates, x):
        lines.frame.store_at(coordinates, (x - mean) * factor)
    yield lines.kernel
