"""MediaPipe's convolution and pools. Their options are the bytes of LiteRT's C structures."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ulna.errors import UnsupportedError
from ulna.extents import sliced, span
from ulna.formats.tflite.attributes import structure
from ulna.formats.tflite.operators.linear import transposed_conv
from ulna.formats.tflite.operators.operands import activate, require_rank
from ulna.formats.tflite.operators.registry import Use, custom_operator
from ulna.formats.tflite.operators.spatial import SAME, make_window
from ulna.ir import FLOAT32, INT32, Value
from ulna.ops import Builder, Pool, Window
from ulna.ops.checks import require

Members = tuple[int, ...]
_MAX_TAPS = 1024


def _padding(c_padding: int) -> int:
    """The C enumeration starts with an "unknown" that the file format lacks."""
    return c_padding - 1


@custom_operator("Convolution2DTransposeBias", partial(structure, count=3))
def transpose_conv_bias(b: Builder, use: Use[Members], x: Value, weights: Value, bias: Value) -> Value:
    require_rank(x, 4)
    require_rank(weights, 4)
    c_padding, stride_w, stride_h = use.options
    padding, strides = _padding(c_padding), (stride_h, stride_w)
    axes = zip(x.shape[1:3], strides, weights.shape[1:3], strict=True)
    extents = [n * stride if padding == SAME else (n - 1) * stride + size for n, stride, size in axes]
    declared = use.outputs[0].shape[1:-1]
    if padding == SAME and len(declared) == 2:  # several extents fit a stride, and the file names one
        options = zip(declared, extents, strides, strict=True)
        extents = [named if most - stride < named <= most else most for named, most, stride in options]
    return transposed_conv(b, x, weights, bias, extents, strides, (1, 1), padding)


def _pool_window(x: Value, members: Members) -> Window:
    require_rank(x, 4)
    padding, stride_w, stride_h, width, height, _ = members
    require(width * height <= _MAX_TAPS, f"a window of {height}×{width} is past the limit of {_MAX_TAPS} places")
    return make_window(x.shape[1:3], (height, width), (stride_h, stride_w), (1, 1), _padding(padding))


@custom_operator("MaxPoolingWithArgmax2D", partial(structure, count=6))
def max_pool_argmax(b: Builder, use: Use[Members], x: Value) -> Sequence[Value]:
    """An index is a float: the place of the first maximum within its window, plus 0.1."""
    window = _pool_window(x, use.options)
    require(x.dtype == FLOAT32, f"it takes float32, not {x.dtype}")
    maxima = b.apply(Pool("max", window), x)
    padded = b.pad(x, ((0, 0), *window.pads, (0, 0)), fill=-np.inf)
    index = b.full(maxima.shape, 0.1, FLOAT32)
    for place, (_, part) in reversed(list(enumerate(window.taps(maxima.shape[1:3])))):
        axes = zip(padded.shape, (*part, slice(None)), strict=True)
        under_tap = b.crop(padded, [sliced(span(n), kept.start, kept.stop, kept.step) for n, kept in axes])
        index = b.select(b.map("equal", under_tap, maxima), place + 0.1, index)
    return activate(b, maxima, use.options[5]), index


@custom_operator("MaxUnpooling2D", partial(structure, count=6), note="strides must equal the window")
def max_unpool(b: Builder, use: Use[Members], x: Value, indices: Value) -> Value:
    window = _pool_window(x, use.options)
    if window.size != window.strides:
        raise UnsupportedError(f"strides {list(window.strides)} that differ from the window are not supported")
    require(x.shape == indices.shape, f"indices {list(indices.shape)} don't fit {list(x.shape)}")
    batch, height, width, channels = x.shape
    values, places = (b.unsqueeze(y, [2, 4]) for y in (x, b.cast(indices, INT32)))
    own = np.arange(window.size[0] * window.size[1]).reshape(window.size[0], 1, window.size[1], 1)
    blocks = b.select(b.map("equal", places, own), values, 0)
    return b.reshape(blocks, (batch, height * window.size[0], width * window.size[1], channels))
