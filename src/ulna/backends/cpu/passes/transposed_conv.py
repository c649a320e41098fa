"""Transposed convolution, as ordinary convolutions whose results are interleaved.

Spreading the input out with zeros would waste most of the multiplications. Instead, the outputs at each *phase* of the
stride are a convolution of the input with some of the taps. With a stride of 2 and the taps w0, w1 and w2:

    y[2q]     = x[q] * w0 + x[q - 1] * w2
    y[2q + 1] = x[q] * w1

The *lags* of phase 0 are 0 and 1, and phase 1 has only 0. Phases with the same lags are the output channels of one
convolution. Others could join them with weights of zero, but zero times NaN is NaN, so only quantized ones do.
"""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ulna.backends.cpu.passes.operands import computable, product
from ulna.extents import length, maximum, minimum, span, surely_at_least
from ulna.ir import FLOAT32, Array, Quantization, Storage, Value
from ulna.ops import Builder, Conv, TransposedConv, Window
from ulna.records import record


@record
class CentredPhases(Conv):
    """Phases of a transposed convolution that is cropped at both ends. Whatever their own pads, they are not causal."""


class _Phases(NamedTuple):
    """Consecutive phases along an axis, which one convolution computes."""

    lags: range
    taps: Array
    """`[phase, lag]`, from the longest lag down. One past the last tap stands for a weight of zero."""


def _phases(size: int, stride: int, dilation: int, all_together: bool) -> list[_Phases]:
    tap_at = {divmod(tap * dilation, stride): tap for tap in range(size)}  # by lag and phase
    longest, _ = max(tap_at)

    def lags_of(phase: int) -> range:
        if all_together:
            return range(longest + 1)
        lags = [lag for lag in range(longest + 1) if (lag, phase) in tap_at]
        return range(lags[0], lags[-1] + 1, dilation // math.gcd(stride, dilation)) if lags else range(0)

    return [
        _Phases(lags, np.array([[tap_at.get((lag, phase), size) for lag in reversed(lags)] for phase in phases], int))
        for lags, phases in groupby(range(stride), lags_of)
    ]


def _filters(b: Builder, weights: Value, groups: int, chosen: Sequence[_Phases], channels: Array) -> Value:
    """`[group * phases * output, *lags, input]`. `channels` are the original filter of each new one."""
    rank, per_channel = len(chosen), weights.quantization if weights.storage.is_per_axis else None
    weights = b.reinterpret(weights, None) if per_channel else weights
    weights = b.pad(weights, [(0, 0), *[(0, 1)] * rank, (0, 0)])
    for axis, phases in enumerate(chosen):
        weights = b.gather(weights, phases.taps, 1 + 2 * axis)
    weights = b.reshape(weights, (groups, -1, *weights.shape[1:]))  # [group, output, phase, lag, phase, lag, input]
    phase_axes, lag_axes = range(2, 2 + 2 * rank, 2), range(3, 2 + 2 * rank, 2)
    weights = b.transpose(weights, [0, *phase_axes, 1, *lag_axes, -1])
    weights = b.reshape(weights, (len(channels), *(len(phases.lags) for phases in chosen), -1))
    return b.reinterpret(weights, Quantization(per_channel.scales[channels], 0, 0)) if per_channel else weights


def _convolved(
    b: Builder,
    op: TransposedConv,
    operands: Sequence[Value],
    chosen: Sequence[_Phases],
    positions: Sequence[range],
    storage: Storage,
) -> Value:
    """The `chosen` phases at every q in `positions`, as `[batch, *q, group, *phases, output]`."""
    (x, weights, *bias), counts = operands, [len(phases.taps) for phases in chosen]
    groups = op.groups
    shape = (x.shape[0], *map(length, positions), groups, *counts, weights.shape[0] // groups)
    channels = np.arange(weights.shape[0]).reshape(groups, 1, -1).repeat(math.prod(counts), 1).ravel()
    biases = [b.gather(computable(b, value), channels, 0) for value in bias]
    lags = [phases.lags for phases in chosen]
    if not all(lags):  # no tap reaches these phases
        level = b.reshape(biases[0], shape[-len(counts) - 2 :]) if biases else b.full((), 0, FLOAT32)
        return b.broadcast(b.convert(level, storage), shape)
    pads = [
        (lag[-1] - q[0], q[-1] - lag[0] - (extent - 1))
        for lag, q, extent in zip(lags, positions, x.shape[1:-1], strict=True)
    ]
    dilations = tuple(lag.step if len(lag) > 1 else 1 for lag in lags)
    window = Window(tuple(map(len, lags)), (1,) * len(lags), dilations, tuple(pads))
    crops = [pair for pair, size in zip(op.window.pads, op.window.size, strict=True) if size > 1]
    kind = CentredPhases if all(surely_at_least(crop, 1) for pair in crops for crop in pair) else Conv
    y = product(b, kind(window, groups), x, _filters(b, weights, groups, chosen, channels), *biases, storage=storage)
    return b.reshape(y, shape)


def transposed_conv(b: Builder, op: TransposedConv, x: Value, weights: Value, *bias: Value, storage: Storage) -> Value:
    window, rank, outputs, quantization = op.window, len(op.window.size), weights.shape[0], weights.quantization
    if quantization and weights.storage.is_per_axis and (quantization.axis or quantization.zero_points.any()):
        weights = b.cast(weights, FLOAT32)
    storage = Storage(FLOAT32) if storage.is_per_axis else storage
    is_finite = x.dtype.kind in "iu"
    axes = [_phases(*along, is_finite) for along in zip(window.size, window.strides, window.dilations, strict=True)]

    positions, crops = [], []
    for runs, extent, stride, reach, (before, after) in zip(
        axes, x.shape[1:-1], window.strides, window.spans, window.pads, strict=True
    ):
        stop = (extent - 1) * stride + reach - after
        # The q that the crop keeps, and any more that save a convolution from negative padding.
        first = reduce(minimum, [lags[-1] for lags, _ in runs if lags], before // stride)
        last = reduce(maximum, [extent - 1 + lags[0] for lags, _ in runs if lags], (stop - 1) // stride)
        positions.append(span(first, last + 1))
        crops.append(span(before - first * stride, stop - first * stride))

    def all_phases(chosen: tuple[_Phases, ...]) -> Value:
        """Along the axes that `chosen` doesn't reach."""
        if len(chosen) == rank:
            return _convolved(b, op, (x, weights, *bias), chosen, positions, storage)
        return b.concat([all_phases((*chosen, phases)) for phases in axes[len(chosen)]], 2 + rank + len(chosen))

    interleaved = [axis for i in range(rank) for axis in (1 + i, 2 + rank + i)]
    y = b.transpose(all_phases(()), [0, *interleaved, 1 + rank, -1])
    extents = [length(q) * stride for q, stride in zip(positions, window.strides, strict=True)]
    return b.crop(b.reshape(y, (x.shape[0], *extents, outputs)), [span(x.shape[0]), *crops, range(outputs)])
