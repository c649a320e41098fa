"""Merging padding, cropping and rearrangement into the windows of convolutions and pools."""

import math
from dataclasses import replace

from ulna.extents import has_free, is_whole, surely_at_least, surely_same
from ulna.ir import Node, Value
from ulna.ops import Clamp, Conv, Pad, Pads, Pool, Reduce, Resize, Slice, Transpose, Window
from ulna.ops.window import is_padded
from ulna.passes.matching import before_reshape, made_by, moved_by, per_axis, plain_float32, scalar
from ulna.passes.rewrite import Rewriter, rule


def _spatial_padding(value: Value) -> tuple[Value, Pads, float] | None:
    """The operand, spatial pads and fill of the Pad that makes `value`."""
    if not (moved := moved_by(value, Pad)):
        return None
    pad, x = moved
    if pad.mode != "constant" or has_free(pad.pads) or any(pad.pads[0]) or any(pad.pads[-1]):
        return None
    assert value.producer
    fill = value.producer.inputs[1]
    number = scalar(fill) if fill.storage == value.storage else None
    return None if number is None or not x.type.size else (x, pad.pads[1:-1], number)


def _is_pointwise(window: Window) -> bool:
    """Whether each output pixel sees only the input pixel at its own place."""
    return {*window.size, *window.strides} == {1} and not is_padded(window.pads)


def _added(first: Pads, second: Pads) -> Pads:
    return tuple((a + c, b + d) for (a, b), (c, d) in zip(first, second, strict=True))


@rule(Conv, absorbs=True)
def fold_pad_into_conv(r: Rewriter, node: Node, op: Conv) -> Value | None:
    if not (found := _spatial_padding(node.inputs[0])):
        return None
    x, pads, fill = found
    if fill != 0:
        return None
    window = replace(op.window, pads=_added(op.window.pads, pads))
    return r.apply(replace(op, window=window), x, *node.inputs[1:], storage=node.output.storage)


@rule(Conv)
def convolve_before_upsampling(r: Rewriter, node: Node, op: Conv) -> Value | None:
    """A 1×1 convolution mixes channels and resizing mixes pixels, so the smaller image will do."""
    (image, *constants), window = node.inputs, op.window
    found = made_by(image, Resize)
    if not found or not r.used_once(image) or not _is_pointwise(window):
        return None
    resize, (x,) = found
    is_larger = 2 * x.type.size <= image.type.size and (x.shape[0], x.shape[-1]) == (image.shape[0], image.shape[-1])
    if not (is_larger and x.type.size and all(map(plain_float32, (x, image, node.output)))):
        return None
    assert image.producer
    return r.redo(image.producer, r.apply(op, x, *constants), op=replace(resize, shape=node.output.shape))


@rule(Conv)
def depthwise_as_scale(r: Rewriter, node: Node, op: Conv) -> Value | None:
    """A 1×1 depthwise convolution, which some exporters make of batch normalization, can join an epilogue."""
    (x, weights, *bias), window = node.inputs, op.window
    if not _is_pointwise(window) or weights.shape[-1] != 1:
        return None
    if weights.shape[0] != op.groups or not all(map(plain_float32, (*node.inputs, node.output))):
        return None
    scaled = r.mul(x, r.reshape(weights, [op.groups]))
    return r.add(scaled, *bias) if bias else scaled


def _least(x: Value) -> float:
    """A number that no element of `x` is below."""
    clamp = made_by(x, Clamp)
    low = x.storage.decode(x.storage.encode(clamp.op.low if clamp else -math.inf))
    return float(low.item())


@rule(Pool, absorbs=True)
def fold_pad_into_pool(r: Rewriter, node: Node, op: Pool) -> Value | None:
    """A mean counts the zeros. A maximum may ignore the fill only if a real element always beats it."""
    if not (found := _spatial_padding(node.inputs[0])):
        return None
    x, pads, fill = found
    window = replace(op.window, pads=_added(op.window.pads, pads))
    if op.kind == "mean" and fill == 0:
        counted = _added(op.counted_pads, pads) if op.counted_pads else pads
        return r.apply(Pool("mean", window, counted), x, storage=node.output.storage)
    if op.kind == "max" and window.always_sees_input and fill <= _least(x):
        return r.apply(Pool("max", window), x, storage=node.output.storage)
    return None


def _conv_behind(r: Rewriter, value: Value) -> tuple[Conv, tuple[Value, ...], Value, Node | None] | None:
    """The op, operands and result of the convolution that is there only to make `value`, and any clamp between."""
    clamp = value.producer if made_by(value, Clamp) else None
    y = clamp.inputs[0] if clamp else value
    made = made_by(y, Conv)
    return (*made, y, clamp) if made and r.used_once(value) and r.used_once(y) and not per_axis(y) else None


@rule(Slice, absorbs=True)
def fold_crop_into_conv(r: Rewriter, node: Node, op: Slice) -> Value | None:
    """Positions that are cropped away need not be padded for."""
    if not (found := _conv_behind(r, node.inputs[0])) or not node.output.type.size:
        return None
    conv, (x, *parameters), y, clamp = found
    crops_pixels_only = is_whole(op.ranges[0], y.shape[0]) and is_whole(op.ranges[-1], y.shape[-1])
    if not crops_pixels_only or any(kept.step != 1 for kept in op.ranges):
        return None
    axes = zip(op.ranges[1:-1], y.shape[1:-1], conv.window.strides, strict=True)
    pads = _added(conv.window.pads, tuple((-kept.start * step, (kept.stop - n) * step) for kept, n, step in axes))
    if not all(surely_at_least(pad, 0) for pair in pads for pad in pair) or not moved_by(node.output, Slice):
        return None
    y = r.apply(replace(conv, window=replace(conv.window, pads=pads)), x, *parameters, storage=y.storage)
    return r.apply(clamp.op, y, storage=clamp.output.storage) if clamp else y


@rule(Pool)
def whole_pool_as_reduce(r: Rewriter, node: Node, op: Pool) -> Value | None:
    (x,) = node.inputs
    if not surely_same(op.window.size, x.shape[1:-1]) or is_padded(op.window.pads) or per_axis(x):
        return None
    return r.apply(Reduce(op.kind, tuple(range(1, x.rank - 1))), x, storage=node.output.storage)


@rule(Transpose, absorbs=True)
def recognise_dilation(r: Rewriter, node: Node, op: Transpose) -> Value | None:
    """A convolution between space-to-batch and batch-to-space is a dilated one.

    With one spatial axis, `[n, h / b, b, c]` goes to `[b, n, h / b, c]`, is convolved as a batch of `b * n`,
    and comes back the same way. The padding before and the cropping after are left to the other rules.
    """
    count = len(op.order) // 2 - 1
    interleaved = (count, *(axis for i in range(count) for axis in (count + 1 + i, i)), 2 * count + 1)
    if count < 1 or op.order != interleaved or not moved_by(node.output, Transpose):
        return None
    if not r.used_once(node.inputs[0]) or not (found := _conv_behind(r, before_reshape(node.inputs[0]))):
        return None
    conv, (batched, *parameters), y, clamp = found
    split = moved_by(before_reshape(batched), Transpose)
    if not split or tuple(split.op.order[axis] for axis in op.order) != tuple(range(len(op.order))):
        return None
    tiles = split.source.shape
    batch, extents, blocks = tiles[0], tiles[1:-1:2], tiles[2:-1:2]
    # A 1-D convolution is often written as a 2-D one, with an axis of extent 1.
    spatial = list(range(len(conv.window.size)))
    if len(spatial) == count + 1 and (idle := [i for i in spatial if batched.shape[1 + i] == y.shape[1 + i] == 1]):
        spatial.remove(idle[0])
    if max(conv.window.strides) > 1 or batched.shape[-1] != tiles[-1]:
        return None
    if tuple(batched.shape[1 + i] for i in spatial) != extents:
        return None
    if node.inputs[0].shape != (*blocks, batch, *(y.shape[1 + i] for i in spatial), y.shape[-1]):
        return None
    steps = [blocks[spatial.index(i)] if i in spatial else 1 for i in range(len(conv.window.size))]
    window = replace(
        conv.window,
        dilations=tuple(step * old for step, old in zip(steps, conv.window.dilations, strict=True)),
        pads=tuple((step * a, step * b) for step, (a, b) in zip(steps, conv.window.pads, strict=True)),
    )
    whole = (batch, *(step * n for step, n in zip(steps, batched.shape[1:-1], strict=True)), tiles[-1])
    y = r.apply(replace(conv, window=window), r.reshape(split.source, whole), *parameters, storage=y.storage)
    if clamp:
        y = r.apply(clamp.op, y, storage=clamp.output.storage)
    return r.reshape(y, node.output.shape)
