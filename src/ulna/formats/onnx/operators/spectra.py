"""Fourier transforms. A last axis of 2 holds real and imaginary parts."""

import numpy as np

from ulna.formats.onnx.operators.operands import check_size, integer, number
from ulna.formats.onnx.operators.registry import operator
from ulna.formats.onnx.tensors import dtype_of
from ulna.ir import Value
from ulna.ops import Builder, Fourier, Frames, constant, positive_axis
from ulna.ops.checks import require


@operator("DFT", wide=True)
def dft_along_second_axis(
    b: Builder,
    x: Value,
    dft_length: Value | None = None,
    *,
    axis: int = 1,
    inverse: bool = False,
    onesided: bool = False,
) -> Value:
    return dft(b, x, dft_length, constant(axis), inverse=inverse, onesided=onesided)


@operator("DFT", since=20, wide=True)
def dft(
    b: Builder,
    x: Value,
    dft_length: Value | None = None,
    axis: Value | None = None,
    *,
    inverse: bool = False,
    onesided: bool = False,
) -> Value:
    along, to_real = positive_axis(integer(b, axis) if axis else -2, x.rank), inverse and onesided
    require(along < x.rank - 1 and x.shape[-1] in (1, 2), f"{list(x.shape)} holds no signal along axis {along}")
    whole_length = 2 * (x.shape[along] - 1) if to_real else x.shape[along]
    length = integer(b, dft_length) if dft_length else whole_length
    rows = b.move_axis(x, along, -2)
    return b.move_axis(b.apply(Fourier(length, bool(inverse), bool(onesided)), rows), -2, along)


@operator("STFT", wide=True)
def stft(
    b: Builder,
    signal: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: bool = True,
) -> Value:
    signal = b.unsqueeze(signal, [2]) if signal.rank == 2 else signal
    step, default_length = integer(b, frame_step), window.type.size if window else signal.shape[1]
    length = integer(b, frame_length) if frame_length else default_length
    frames = b.apply(Frames(length, step), signal)
    return dft(b, b.mul(frames, b.reshape(window, (length, 1))) if window else frames, onesided=onesided)


@operator("MelWeightMatrix")
def mel_weight_matrix(
    b: Builder,
    num_mel_bins: Value,
    dft_length: Value,
    sample_rate: Value,
    lower_edge_hertz: Value,
    upper_edge_hertz: Value,
    *,
    output_datatype: int = 1,
) -> Value:
    bands, length = int(integer(b, num_mel_bins)), int(integer(b, dft_length))
    require(min(bands, length) > 0, "the numbers of bins and samples must be positive")
    check_size(length // 2 + 1, bands + 2)
    with np.errstate(all="raise"):
        low, high = (2595 * np.log10(1 + number(b, edge) / 700) for edge in (lower_edge_hertz, upper_edge_hertz))
        hertz = 700 * (10 ** (np.linspace(low, high, bands + 2, endpoint=False) / 2595) - 1)
        edges = (length + 1) * hertz // number(b, sample_rate)
    left, peak, right, bins = edges[:-2], edges[1:-1], edges[2:], np.arange(length // 2 + 1)[:, None]
    slopes = np.where(bins < peak, (peak - bins) / (peak - left).clip(1), (bins - peak) / (right - peak).clip(1))
    return constant((1 - slopes).clip(0).astype(dtype_of(output_datatype)))
