"""Convolution and matrix multiplication. A work-item keeps a tile of sums in registers: rows by one vector."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ulna.backends.opencl.index import ZERO, Index, flatten, unflatten
from ulna.backends.opencl.kernel import Kernel
from ulna.backends.opencl.kernels.frame import Frame, Job, Source, tile_count, tile_start
from ulna.backends.opencl.kernels.window import Pixel, pixel_under
from ulna.backends.opencl.lanes import Lanes
from ulna.codegen.expression import Number
from ulna.ir import FLOAT16, FLOAT32, INT32, Array, Constant, DType, Storage, TensorType, Value
from ulna.ops import Conv, MatMul, TransposedConv, constant

_LONGEST_HALF_SUM = 256
"""Longer sums lose too many of half precision's 11 bits, and are made in float32."""


class Weights:
    """A matrix of terms by output channels, read a vector of channels at a time.

    A constant one is packed as `[tile, term, lane]`, so that each work-item reads memory in order.
    """

    def __init__(self, frame: Frame, width: int, segments: int, packs: bool = True) -> None:
        value, self._channels_last = frame.job.node.inputs[1], isinstance(frame.job.node.op, MatMul)
        channel_axis = value.rank - 1 if self._channels_last else 0
        self.width, self.channels = width, value.shape[channel_axis]
        self.terms = value.shape[-2] if self._channels_last else math.prod(value.shape[1:])
        self.is_packed = packs and value.constant is not None
        if not self.is_packed:
            self.source = frame.source(value)
            self.largest_sum = self.terms * 255.0
            """For 8-bit weights, a bound on the sum of a channel's magnitudes."""
            return
        quantization = value.quantization
        if quantization and (quantization.axis not in (None, channel_axis) or np.ptp(quantization.zero_points)):
            value, quantization = constant(value.real_data, FLOAT32), None
        zero = int(quantization.zero_points[0]) if quantization else 0
        packed = self._packed(
            value, segments, FLOAT16 if frame.job.target.in_half and not quantization else value.dtype
        )
        scale = quantization.scales.astype(np.float64) if quantization else 1.0
        self.source = Source(value, frame.buffer(packed), scale, zero)
        if self.source.is_8_bit:
            self.largest_sum = float(np.abs(self._by_channel(value).astype(np.int16) - zero).sum(1, np.int64).max())

    def _by_channel(self, value: Value) -> Array:
        return value.data.reshape(self.terms, -1).T if self._channels_last else value.data.reshape(-1, self.terms)

    def _packed(self, value: Value, segments: int, dtype: DType) -> Value:
        assert value.constant
        extent, width = self.channels // segments, self.width
        starts = np.minimum(np.arange(0, extent, width), extent - width)
        lanes = (np.arange(segments)[:, None] * extent + starts).reshape(-1, 1) + np.arange(width)
        key = (value.constant.key, self._channels_last, segments, width, dtype)
        data = Constant(lambda: self._by_channel(value)[lanes].transpose(0, 2, 1).astype(dtype, order="C"), key)
        return Value(TensorType((len(lanes), self.terms, width), Storage(dtype)), constant=data)

    def load(self, tile: Tile, term: Index, dtype: DType) -> Lanes:
        if self.is_packed:
            return self.source.load((tile.number * self.terms + term) * self.width, self.width, dtype)
        if self._channels_last:
            return self.source.load(term * self.channels + tile.channel, self.width, dtype)
        return self.source.load(tile.channel * self.terms + term, self.width, dtype, stride=self.terms)


class Tile:
    """A work-item's sums. Its rows lie in one of `batches`, and its channels in one of `segments`."""

    def __init__(self, frame: Frame, height: int, batches: int = 1, segments: int = 1) -> None:
        kernel, (x, _, *bias) = frame.kernel, frame.job.node.inputs
        rows, extent = math.prod(frame.shape[:-1]) // batches, frame.shape[-1] // segments
        self.frame, self.width, height = frame, kernel.target.width(extent), min(height, rows)
        self.x, self.weights = frame.source(x), Weights(frame, self.width, segments, packs=batches == 1)
        self._start_epilogue(self._choose_types(), *bias)
        across = tile_count(extent, self.width)
        self.batch, down, self.segment, along = kernel.grid(batches, tile_count(rows, height), segments, across)
        self.number = self.segment * across + along
        self.channel = kernel.index(self.segment * extent + tile_start(along, extent, self.width))
        first = kernel.index(tile_start(down, rows, height))
        self.rows_in_batch = [first + i for i in range(height)]
        self.rows = [self.batch * rows + row for row in self.rows_in_batch]
        self.sums = [kernel.variable(0, self.dtype, self.width) for _ in range(height)]

    def _choose_types(self) -> float:
        """Set the types in which the sums are made and handed on. Returns a bound on their size, if they are exact.

        8-bit sums are exact. They are made in float32 while that holds them, since it multiplies fastest.
        """
        x, weights = self.x, self.weights
        bound = 255 * weights.largest_sum if x.is_8_bit and weights.source.is_8_bit else math.inf
        in_half = x.buffer.dtype == weights.source.buffer.dtype == FLOAT16 and self.frame.job.target.in_half
        if 2**24 <= bound < 2**31:
            self.dtype = INT32
        else:
            self.dtype = FLOAT16 if in_half and weights.terms <= _LONGEST_HALF_SUM else FLOAT32
        self._sum_dtype = INT32 if bound < 2**31 else FLOAT32
        return bound

    def _start_epilogue(self, bound: float, bias: Value | None = None) -> None:
        """A bias that is a whole number of the sums' units is added to exact sums as an integer."""
        frame, epilogue = self.frame, self.frame.epilogue
        term, scale = frame.input(self._sum_dtype), self.x.scale * self.weights.source.scale
        units = np.zeros(1)
        if bias:
            units = bias.real_data / scale if bias.constant else np.full(1, math.inf)
        whole = np.rint(units)
        if (magnitude := bound + np.abs(whole).max()) < 2**31 and np.allclose(units, whole, rtol=1e-6, atol=0):
            frame.produces(Number(term, -whole.astype(np.int64), scale, magnitude=magnitude))
        elif bias is None:
            frame.produces(Number(term, scale=scale))
        else:
            terms = epilogue.real(Number(term, scale=scale)), epilogue.real(epilogue.number(bias))
            frame.produces(Number(epilogue.map("add", *(epilogue.cast(each, FLOAT32) for each in terms))))

    def add_products(self, pixels: Sequence[Pixel], first_term: Index, depth: int) -> None:
        """Each row's `depth` elements from its pixel on, times as many terms of the weights."""
        kernel = self.frame.kernel

        def step(start: Index, count: int) -> None:
            rows = [self.x.load(at + start, count, self.dtype).where(inside, 0) for at, inside in pixels]
            for i in range(count):
                weights = self.weights.load(self, first_term + start + i, self.dtype)
                for accumulator, row in zip(self.sums, rows, strict=True):
                    accumulator.add_product(row.lane(i), weights)

        if depth >= 4:
            with kernel.loop(depth // 4) as i:
                step(i * 4, 4)
        for left_over in range(depth - depth % 4, depth):
            step(ZERO + left_over, 1)

    def add_channelwise(self, pixels: Sequence[Pixel], term: Index, multiplier: int) -> None:
        """Each channel of the result takes one channel of its pixel."""
        weights = self.weights.load(self, term, self.dtype)
        for accumulator, (at, inside) in zip(self.sums, pixels, strict=True):
            if multiplier == 1:
                elements = self.x.buffer.load(at + self.channel, self.width)
            else:
                elements = self.x.buffer.gather([at + (self.channel + i) // multiplier for i in range(self.width)])
            accumulator.add_product(self.x.centred(elements, self.dtype).where(inside, 0), weights)

    def store(self) -> Kernel:
        for row, accumulator in zip(self.rows, self.sums, strict=True):
            self.frame.store(row, self.channel, self.width, accumulator.cast(self._sum_dtype))
        return self.frame.kernel


def convolution(job: Job) -> Iterator[Kernel]:
    node, op = job.node, job.node.op
    assert isinstance(op, Conv | TransposedConv)
    outputs, *size, depth = node.inputs[1].shape
    depthwise = depth == 1 and op.groups > 1
    frame = job.frame("depthwise" if depthwise else "")
    tile = Tile(frame, job.target.rows // 2) if depthwise else Tile(frame, job.target.rows, segments=op.groups)
    with frame.kernel.loops(size) as tap:
        pixels = [pixel_under(frame.kernel, node, row, tap) for row in tile.rows]
        term = flatten(tap, tuple(size)) * depth
        if depthwise:
            tile.add_channelwise(pixels, term, outputs // op.groups)
        else:
            tile.add_products([Pixel(at + tile.segment * depth, inside) for at, inside in pixels], term, depth)
    yield tile.store()


def matmul(job: Job) -> Iterator[Kernel]:
    x, weights = job.node.inputs[:2]
    (rows, depth), batch_shape = x.shape[-2:], job.node.output.shape[:-2]
    if math.prod(weights.shape[:-2]) == 1:  # every row meets the same matrix
        tile = Tile(job.frame(), job.target.rows)
        tile.add_products([Pixel(row * depth) for row in tile.rows], ZERO, depth)
    else:
        tile = Tile(job.frame(), job.target.rows, batches=math.prod(batch_shape))
        batch = unflatten(tile.batch, batch_shape)
        first_row, first_term = flatten(batch, x.shape[:-2]) * rows, flatten(batch, weights.shape[:-2]) * depth
        tile.add_products([Pixel((first_row + row) * depth) for row in tile.rows_in_batch], first_term, depth)
    yield tile.store()
