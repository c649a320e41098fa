"""Functions of complex tensors, written as real arithmetic on their parts."""

from collections.abc import Sequence

import numpy as np

from ulna.ir import FLOAT32, Value
from ulna.ops import AsComplex, AsPairs, Builder, Fourier
from ulna.ops.checks import require


def parts(b: Builder, x: Value) -> list[Value]:
    """The real and the imaginary part."""
    return b.unstack(b.apply(AsPairs(), x), -1)


def _wide_parts(b: Builder, x: Value) -> list[Value]:
    """In float64, where no product of two float32 numbers overflows or underflows."""
    return [b.cast(part, np.float64) for part in parts(b, x)]


def _scaled_parts(b: Builder, x: Value) -> tuple[Value, Value, Value | float]:
    """The parts in float64, divided by a scale that keeps their squares in range, and that scale."""
    real, imaginary = _wide_parts(b, x)
    if x.dtype == np.complex64:
        return real, imaginary, 1
    limits = np.finfo(np.float64)
    scale = b.clamp(b.map("max", b.map("abs", real), b.map("abs", imaginary)), float(limits.tiny), float(limits.max))
    return b.div(real, scale), b.div(imaginary, scale), scale


def power(b: Builder, real: Value, imaginary: Value) -> Value:
    return b.add(b.mul(real, real), b.mul(imaginary, imaginary))


def magnitude(b: Builder, x: Value) -> Value:
    real, imaginary, scale = _scaled_parts(b, x)
    return b.cast(b.mul(b.map("sqrt", power(b, real, imaginary)), scale), np.finfo(x.dtype).dtype)


def _product(b: Builder, x: Sequence[Value], y: Sequence[Value]) -> list[Value]:
    return [b.sub(b.mul(x[0], y[0]), b.mul(x[1], y[1])), b.add(b.mul(x[0], y[1]), b.mul(x[1], y[0]))]


def arithmetic(b: Builder, function: str, x: Value, y: Value) -> Value:
    """`add`, `sub`, `mul` or `div`."""
    require(x.dtype == y.dtype, f"operands have different types: {x.dtype}, {y.dtype}")
    if function == "mul":
        results = _product(b, parts(b, x), parts(b, y))
    elif function == "div":
        real, imaginary, scale = _scaled_parts(b, y)
        numerators = _product(b, _wide_parts(b, x), [real, b.map("neg", imaginary)])
        results = [b.div(b.div(part, power(b, real, imaginary)), scale) for part in numerators]
    else:
        results = [b.map(function, *pair) for pair in zip(parts(b, x), parts(b, y), strict=True)]
    return b.apply(AsComplex(), b.stack([b.cast(part, np.finfo(x.dtype).dtype) for part in results], -1))


def real_fft_2d(b: Builder, x: Value, height: int, width: int) -> Value:
    """The transform over the last two axes, cropped or padded to that size, without negative frequencies."""
    require(x.rank >= 2 and height > 0 and width > 0, f"an FFT of {[height, width]} doesn't fit {list(x.shape)}")
    pairs = b.apply(Fourier(width, one_sided=True), b.unsqueeze(b.cast(x, FLOAT32), [-1]))
    if height != 1 or x.shape[-2] != 1:
        pairs = b.move_axis(b.apply(Fourier(height), b.move_axis(pairs, -3, -2)), -2, -3)
    return b.apply(AsComplex(), pairs)
