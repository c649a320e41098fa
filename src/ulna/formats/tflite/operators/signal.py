"""Fourier transforms, spectrograms and complex numbers."""

import math
from functools import partial

import numpy as np

from ulna.formats.tflite.attributes import Attributes
from ulna.formats.tflite.operators.operands import integer, integers, require_dtype, require_rank
from ulna.formats.tflite.operators.registry import Plain, Use, custom_operator, operator
from ulna.ir import FLOAT32, Array, Value
from ulna.ops import Builder, Fourier, Frames, constant
from ulna.ops.checks import require, require_size
from ulna.ops.compose import complex_numbers

_MOST_SAMPLES = 2**24
_LEAST_ENERGY = 1e-12
_MFCC_OPTIONS = "dct_coefficient_count filterbank_channel_count lower_frequency_limit upper_frequency_limit"


@operator("RFFT2D")
def rfft_2d(b: Builder, use: Plain, x: Value, lengths: Value) -> Value:
    require(x.dtype.kind == "f" and use.storage.dtype.kind == "c", "it takes real numbers and gives complex ones")
    return complex_numbers.real_fft_2d(b, x, *integers(b, lengths, 2))


@operator("REAL IMAG")
def complex_part(b: Builder, use: Plain, x: Value) -> Value:
    real, imaginary = complex_numbers.parts(b, x)
    return real if use.kind == "REAL" else imaginary


@operator("COMPLEX_ABS")
def complex_abs(b: Builder, use: Plain, x: Value) -> Value:
    return complex_numbers.magnitude(b, x)


@custom_operator("AudioSpectrogram", partial(Attributes, known="magnitude_squared stride window_size"))
def audio_spectrogram(b: Builder, use: Use[Attributes], x: Value) -> Value:
    """From `[samples, channels]` to `[channels, frames, bins]`, under a Hann window.

    It is in float64, as LiteRT's is: a logarithm usually follows, and would show float32's noise in the quiet bins.
    """
    require_dtype(x, FLOAT32)
    require_rank(x, 2)
    size, stride = use.options.count("window_size", 2, _MOST_SAMPLES), use.options.count("stride")
    length = 1 << (size - 1).bit_length()
    if x.shape[0] < size:
        return b.full((x.shape[1], 0, length // 2 + 1), 0, FLOAT32)
    frames = b.apply(Frames(size, stride), b.unsqueeze(b.transpose(x, (1, 0)), [2]))
    window = 0.5 - 0.5 * np.cos(2 * math.pi * np.arange(size) / size)
    pairs = b.apply(Fourier(length, one_sided=True), b.mul(b.cast(frames, np.float64), window[:, None]))
    power = b.cast(complex_numbers.power(b, *b.unstack(pairs, 3)), FLOAT32)
    return power if use.options.get("magnitude_squared", bool, False) else b.map("sqrt", power)


def _mel(hertz: Array | float) -> Array:
    return 1127 * np.log1p(np.divide(hertz, 700))


def _mel_filters(bins: int, rate: int, channels: int, low: int, high: int) -> Array:
    """`[bins, channels]`: triangles that are evenly spaced in mels, over the bins that LiteRT counts as in range."""
    hertz_per_bin, k = rate / 2 / (bins - 1), np.arange(bins)[:, None]
    places = (_mel(k * hertz_per_bin) - _mel(low)) / (_mel(high) - _mel(low)) * (channels + 1)
    is_in_range = (int(1.5 + low / hertz_per_bin) <= k) & (k <= int(high / hertz_per_bin))
    return is_in_range * (1 - np.abs(places - np.arange(1, channels + 1))).clip(0)


@custom_operator("Mfcc", partial(Attributes, known=_MFCC_OPTIONS))
def mfcc(b: Builder, use: Use[Attributes], power: Value, sample_rate: Value) -> Value:
    """The cosine transform of the logarithms of mel bands. LiteRT drops the fractions of the frequency limits."""
    require_dtype(power, FLOAT32)
    require_rank(power, 3)
    p, bins, rate = use.options, int(power.shape[2]), int(integer(b, sample_rate))
    channels = p.count("filterbank_channel_count", 1, 2**12)
    coefficients = p.count("dct_coefficient_count", 1, channels)
    low, high = (p.get(f"{end}_frequency_limit", float) for end in ("lower", "upper"))
    require(0 <= low < high < math.inf and int(low) < int(high), f"{low} to {high} Hz is no range of frequencies")
    require(bins > 1 and int(high) <= rate / 2, f"{bins} bins at a sample rate of {rate} don't reach {high} Hz")
    require_size((bins, channels), np.float64)
    filters = constant(_mel_filters(bins, rate, channels, int(low), int(high)), FLOAT32)
    levels = b.map("log", b.map("max", b.matmul(b.map("sqrt", power), filters), _LEAST_ENERGY))
    angles = np.outer(np.arange(channels) + 0.5, np.arange(coefficients)) * math.pi / channels
    return b.matmul(levels, constant(math.sqrt(2 / channels) * np.cos(angles), FLOAT32))
