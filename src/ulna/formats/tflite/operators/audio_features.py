"""The audio features of TFLite Micro's Signal library. Its fixed-point arithmetic is followed to the bit."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from ulna.extents import span
from ulna.formats.tflite.attributes import Attributes
from ulna.formats.tflite.operators.audio_streams import silence
from ulna.formats.tflite.operators.operands import integers, require_dtype, require_rank
from ulna.formats.tflite.operators.registry import Use, custom_operator
from ulna.ir import FLOAT32, INT32, INT64, Array, TensorType, Value
from ulna.ops import Builder, constant
from ulna.ops.builder import Operand
from ulna.ops.checks import require
from ulna.ops.compose.fixed_fft import RealFft

_INT16 = np.iinfo(np.int16)
_SNR_BITS, _PCAN_BITS = 12, 6
"""Of the fractions of a signal-to-noise ratio, and of gain control's result."""
_LOG_BITS, _LOG_SEGMENT_BITS = 16, 7


def _shift_right(b: Builder, x: Value, bits: Operand) -> Value:
    return b.map("shift_right", x, bits)


def _shift_left(b: Builder, x: Value, bits: Operand) -> Value:
    return b.map("shift_left", x, bits)


def _rounding_shift_right(b: Builder, x: Value, bits: int) -> Value:
    return _shift_right(b, b.add(x, 1 << (bits - 1)), bits)


def _wrapped(b: Builder, x: Value, dtype: DTypeLike) -> Value:
    """`x`, after it has been kept in a narrower integer."""
    return b.cast(b.cast(x, dtype), x.dtype)


def _bit_length(b: Builder, x: Value) -> Value:
    """Of int64 numbers below 2³²."""
    reached = b.map("greater_equal", b.unsqueeze(x, [-1]), 2 ** np.arange(32))
    return b.reduce("sum", b.cast(reached, INT64), [-1], keep_axes=False)


def _mantissa(b: Builder, x: Value, length: Value, bits: int) -> Value:
    """The `bits` bits that follow the leading one of `x`, which has `length` bits."""
    return b.map("and", _shift_right(b, _shift_left(b, x, bits + 1), length), 2**bits - 1)


@custom_operator("SignalWindow", partial(Attributes, known="shift"))
def window(b: Builder, use: Use[Attributes], x: Value, weights: Value) -> Value:
    for operand in (x, weights):
        require_dtype(operand, np.int16)
    weighted = _shift_right(b, b.mul(b.cast(x, INT32), b.cast(weights, INT32)), use.options.count("shift", 0, 31))
    return b.cast(b.clamp(weighted, _INT16.min, _INT16.max), np.int16)


@custom_operator("SignalFftAutoScale", partial(Attributes, known=""))
def fft_auto_scale(b: Builder, use: Use[Attributes], x: Value) -> list[Value]:
    """The samples, shifted up as far as they can go, and by how many bits. Silence isn't shifted."""
    require_dtype(x, np.int16)
    wide = b.cast(x, INT64)
    peak = b.reduce("max", b.map("abs", wide), range(x.rank), keep_axes=False)
    room = b.select(b.map("equal", peak, 0), 0, b.map("max", b.sub(15, _bit_length(b, peak)), 0))
    return [b.cast(_shift_left(b, wide, room), np.int16), b.cast(room, INT32)]


def _rows(b: Builder, x: Value, *item: int) -> Value:
    require_dtype(x, np.int16, INT32, FLOAT32)
    return b.reshape(x, (math.prod(x.shape[:-1]), *item))


@custom_operator("SignalRfft", partial(Attributes, known="T fft_length"))
def rfft(b: Builder, use: Use[Attributes], x: Value) -> Value:
    """Real and imaginary parts alternate. Only an integer spectrum is divided by the length."""
    length = use.options.count("fft_length", 1, 2**20)
    require(x.rank and x.shape[-1] <= length, f"{list(x.shape)} doesn't fit an FFT of {length}")
    padded = b.pad(_rows(b, x, x.shape[-1]), [(0, 0), (0, length - x.shape[-1])])
    spectrum = RealFft(b, x.dtype, length, inverse=False).forward(padded)
    return b.reshape(b.mul(spectrum, length) if x.dtype == FLOAT32 else spectrum, (*x.shape[:-1], length + 2))


@custom_operator("SignalIrfft", partial(Attributes, known="T fft_length"))
def irfft(b: Builder, use: Use[Attributes], x: Value) -> Value:
    length = use.options.count("fft_length", 1, 2**20)
    require(x.rank and x.shape[-1] == length + 2, f"{list(x.shape)} is no spectrum of {length} samples")
    samples = RealFft(b, x.dtype, length, inverse=True).inverse(_rows(b, x, length // 2 + 1, 2))
    return b.reshape(samples, (*x.shape[:-1], length))


@custom_operator("SignalEnergy", partial(Attributes, known="start_index end_index"))
def energy(b: Builder, use: Use[Attributes], spectrum: Value) -> Value:
    require_dtype(spectrum, np.int16)
    require_rank(spectrum, 1)
    bins, start = spectrum.shape[0] // 2, use.options.count("start_index", 0)
    end = use.options.count("end_index", start)
    require(end <= bins, f"a spectrum of {bins} bins doesn't reach end_index={end}")
    parts = b.cast(b.reshape(b.slice(spectrum, 0, span(2 * start, 2 * end)), (end - start, 2)), INT64)
    return b.pad(b.cast(b.reduce("sum", b.mul(parts, parts), [1], keep_axes=False), np.uint32), [(start, bins - end)])


@custom_operator("SignalFilterBank", partial(Attributes, known="num_channels"))
def filter_bank(
    b: Builder,
    use: Use[Attributes],
    energies: Value,
    weights: Value,
    unweights: Value,
    first_bins: Value,
    first_weights: Value,
    widths: Value,
) -> Value:
    """The bins lie in bands. A channel is its own band by `weights` and the band before by `unweights`."""
    require_dtype(energies, np.uint32)
    require_rank(energies, 1)
    bands = use.options.count("num_channels") + 1
    for table in (weights, unweights, first_bins, first_weights, widths):
        require_dtype(table, np.int16)
        require_rank(table, 1)
    require(weights.shape == unweights.shape, "it needs as many weights as unweights")
    width = b.unsqueeze(b.cast(b.slice(widths, 0, range(bands)), INT32), [1])
    taps = b.arange(max([1, *integers(b, widths)]), INT32)
    is_in_band = b.map("less", taps, width)

    def banded(table: Value, starts: Value) -> Value:
        """`[bands, taps]`. Bands are padded for alignment, so the last may overhang the spectrum."""
        places = b.add(b.unsqueeze(b.cast(b.slice(starts, 0, range(bands)), INT32), [1]), taps)
        return b.select(is_in_band, b.cast(b.gather(table, b.map("min", places, table.shape[0] - 1), 0), INT64), 0)

    band_energies = banded(energies, first_bins)
    own, passed_on = (
        b.reduce("sum", b.mul(band_energies, banded(w, first_weights)), [1], False) for w in (weights, unweights)
    )
    return b.cast(b.add(b.slice(own, 0, range(1, bands)), b.slice(passed_on, 0, range(bands - 1))), np.uint64)


@custom_operator("SignalFilterBankSquareRoot", partial(Attributes, known=""))
def square_root(b: Builder, use: Use[Attributes], x: Value, scale_bits: Value) -> Value:
    """The nearest root that has half as many bits as the narrowest word that holds `x`."""
    require_dtype(x, np.uint64)
    require_dtype(scale_bits, INT32)
    root = b.map("min", b.cast(b.map("round", b.map("sqrt", b.cast(x, np.float64))), np.uint64), 2**32 - 1)
    square = b.mul(root, root)  # float64 may have put the root one out
    too_low = b.map("greater", x, b.add(square, root))
    too_high = b.map("less_equal", b.map("max", x, 1), b.sub(square, root))
    root = b.sub(b.add(root, b.cast(too_low, np.uint64)), b.cast(too_high, np.uint64))
    greatest = b.select(b.map("less", x, 2**32), constant(2**16 - 1, np.uint64), 2**32 - 1)
    return b.cast(
        _shift_right(b, b.map("min", root, greatest), b.cast(b.reshape(scale_bits, ()), np.uint64)), np.uint32
    )


_SUBTRACTION_OPTIONS = """
    alternate_one_minus_smoothing alternate_smoothing clamping min_signal_remaining num_channels one_minus_smoothing
    smoothing smoothing_bits spectral_subtraction_bits
"""


def _first_noise(p: Attributes, inputs: Sequence[TensorType]) -> list[Array]:
    return [silence((p.count("num_channels"),), np.dtype(np.uint32))]


@custom_operator(
    "SignalFilterBankSpectralSubtraction", partial(Attributes, known=_SUBTRACTION_OPTIONS), state=_first_noise
)
def spectral_subtraction(b: Builder, use: Use[Attributes], x: Value) -> list[Value]:
    """The signal less the noise, and the noise: a moving average, with a rate of its own for odd channels."""
    require_dtype(x, np.uint32)
    require(x.shape == use.state[0].shape, f"{list(x.shape)} doesn't fit num_channels")
    p, x, noise = use.options, b.cast(x, np.uint64), b.cast(use.state[0], np.uint64)
    headroom, fraction = p.count("smoothing_bits", 0, 31), p.count("spectral_subtraction_bits", 0, 63)
    is_odd = b.map("equal", b.map("and", b.arange(noise.shape[0], INT32), 1), 1)

    def rate(name: str) -> Value:
        return b.select(is_odd, constant(p.count(f"alternate_{name}", 0), np.uint64), p.count(name, 0))

    signal = _wrapped(b, _shift_left(b, x, headroom), np.uint32)
    average = b.add(b.mul(signal, rate("smoothing")), b.mul(noise, rate("one_minus_smoothing")))
    noise = _wrapped(b, _shift_right(b, average, fraction), np.uint32)
    clamped = b.map("min", noise, signal)
    floor = b.cast(_shift_right(b, b.mul(x, p.count("min_signal_remaining", 0)), fraction), np.uint32)
    y = b.map("max", b.cast(_shift_right(b, b.sub(signal, clamped), headroom), np.uint32), floor)
    noise = b.cast(clamped if p.get("clamping", bool, False) else noise, np.uint32)
    return [y, noise, noise]


def _gain(b: Builder, noise: Value, table: Value) -> Value:
    """`table` has the gains of 0, 1 and 2, and from there a parabola's 3 coefficients, and a gap, for each octave."""
    length = _bit_length(b, noise)
    start, along = b.map("max", b.sub(b.mul(length, 4), 6), 0), _mantissa(b, noise, length, 10)
    level, slope, bend = (b.gather(table, b.add(start, power), 0) for power in range(3))
    rise = _wrapped(b, b.mul(b.add(_shift_right(b, b.mul(bend, along), 5), b.mul(slope, 32)), along), INT32)
    listed = b.gather(table, b.map("min", noise, 2), 0)
    is_listed = b.map("less_equal", noise, 2)
    return _wrapped(b, b.select(is_listed, listed, b.add(level, _rounding_shift_right(b, rise, 15))), np.int16)


@custom_operator("SignalPCAN", partial(Attributes, known="snr_shift"))
def gain_control(b: Builder, use: Use[Attributes], x: Value, noise: Value, gains: Value) -> Value:
    """Per-channel gain control. The ratio r of signal to noise becomes r²/4 up to 2, and r - 1 from there."""
    for operand, dtype in ((x, np.uint32), (noise, np.uint32), (gains, np.int16)):
        require_dtype(operand, dtype)
        require_rank(operand, 1)
    gain = b.cast(b.cast(_gain(b, b.cast(noise, INT64), b.cast(gains, INT64)), np.uint32), np.uint64)
    ratio = b.cast(_shift_right(b, b.mul(b.cast(x, np.uint64), gain), use.options.count("snr_shift", 0, 63)), np.uint32)
    curved = _shift_right(b, b.mul(ratio, ratio), 2 + 2 * _SNR_BITS - _PCAN_BITS)
    straight = b.sub(_shift_right(b, ratio, _SNR_BITS - _PCAN_BITS), 1 << _PCAN_BITS)
    return b.select(b.map("less", ratio, 2 << _SNR_BITS), curved, straight)


@custom_operator("SignalFilterBankLog", partial(Attributes, known="input_correction_bits output_scale"))
def logarithm(b: Builder, use: Use[Attributes], x: Value) -> Value:
    """The binary logarithm is the bit length and the mantissa, plus a tabled correction."""
    require_dtype(x, np.uint32)
    x = b.cast(_shift_left(b, x, use.options.count("input_correction_bits", 0, 31)), INT64)
    length, within = _bit_length(b, x), _LOG_BITS - _LOG_SEGMENT_BITS
    mantissa, knots = _mantissa(b, x, length, _LOG_BITS), np.linspace(0, 1, 2**_LOG_SEGMENT_BITS + 1)
    corrections = constant(np.round((np.log2(1 + knots) - knots) * 2**_LOG_BITS), INT64)
    before, after = (b.gather(corrections, b.add(_shift_right(b, mantissa, within), side), 0) for side in (0, 1))
    between = _shift_right(b, b.mul(b.sub(after, before), b.map("and", mantissa, 2**within - 1)), _LOG_BITS)
    binary = b.add(b.add(b.mul(b.sub(length, 1), 2**_LOG_BITS), mantissa), b.add(before, between))
    natural = _rounding_shift_right(b, b.mul(binary, round(math.log(2) * 2**_LOG_BITS)), _LOG_BITS)
    scaled = b.add(b.mul(natural, use.options.count("output_scale", 0)), 1 << (_LOG_BITS - 1))
    y = b.map("min", _shift_right(b, _wrapped(b, scaled, np.uint32), _LOG_BITS), _INT16.max)
    return b.cast(b.select(b.map("greater", x, 1), y, 0), np.int16)
