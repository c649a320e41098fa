"""Pooling in time and memory that follow the image, however large the window."""

from itertools import chain

from ulna.extents import has_free, surely_same
from ulna.ir import Array, Shape, Storage, TensorType, Value
from ulna.ops import Builder, Pads, Pool, Window

_MAX_UNTRIMMED_SPAN = 32
"""Along a free extent a smaller window stays whole, since trimming it would take a plan for each small image."""


def trimmed(window: Window, extents: Shape) -> Window:
    """The window without the taps, at either end of an axis, that see only padding at every position."""
    sizes, pads = [], []
    axes = zip(extents, window.size, window.spans, window.strides, window.dilations, window.pads, strict=True)
    for extent, size, span, stride, dilation, (before, after) in axes:
        leading = trailing = 0
        if not has_free(extent) or span > _MAX_UNTRIMMED_SPAN:
            last_position = max(extent + before + after - span, 0) // stride
            # The leading taps come nearest to the image at the last position, and the trailing taps at the first.
            leading = max(before - last_position * stride, 0) // dilation
            trailing = max(min(span - before - extent, after), 0) // dilation
        if leading + trailing >= size:  # no tap sees the image
            leading = trailing = 0
        sizes.append(size - leading - trailing)
        pads.append((before - leading * dilation, after - trailing * dilation))
    return Window(tuple(sizes), window.strides, window.dilations, tuple(pads))


def _rescaling(smaller: Pool, whole: Pool, extents: Shape) -> Array:
    return smaller.divisors(extents) / whole.divisors(extents)


def pool(b: Builder, op: Pool, x: Value) -> Value:
    """`op` with a trimmed window. A mean that counts padding is scaled back to the whole window's divisor."""
    extents = x.shape[1:-1]
    if len(extents) != len(op.window.size) or any(pad < 0 for pad in chain(*op.window.pads)):
        return b.apply(op, x)  # which says what is wrong
    smaller = Pool(op.kind, trimmed(op.window, extents))
    if surely_same(smaller.window, op.window):
        return b.apply(op, x)
    y = b.apply(smaller, x)
    if op.kind == "max" or not op.counted_pads:
        return y
    kind = TensorType((*y.shape[1:-1], 1), Storage(y.storage.real_dtype))
    return b.mul(y, b.from_extents(_rescaling, [smaller, op, extents], kind))


def l2_pool(b: Builder, x: Value, window: Window, counted_pads: Pads | None = None) -> Value:
    """The root mean square under the window."""
    return b.map("sqrt", pool(b, Pool("mean", window, counted_pads), b.mul(x, x)))
