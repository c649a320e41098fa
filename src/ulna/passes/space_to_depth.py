"""Folding an image's space-to-depth, such as YOLO's Focus layer, into the convolution that follows it.

Each 2×2 block of pixels becomes one pixel with four times the channels. A 3×3 window over those covers 6×6 of the
image, and moves two pixels at a time. So it is a strided convolution of the image, with the same weights reordered.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from ulna.extents import has_free, is_whole, surely_equal, surely_same
from ulna.ir import Node, Shape, Value
from ulna.ops import Concat, Conv, Slice, Transpose, Window
from ulna.passes.matching import before_reshape, made_by, moved_by, per_axis
from ulna.passes.rewrite import Rewriter, rule

_MAX_CHANNELS = 4
"""With more, the copies are fast, and the unstrided convolution may be worth keeping for Winograd's method."""


class _Blocks(NamedTuple):
    image: Value
    size: Shape
    places: Sequence[Shape]
    """The pixel of the block from which each run of channels comes."""


def _from_slices(r: Rewriter, x: Value) -> _Blocks | None:
    """A channels-first model joins them before it transposes."""
    transposed = moved_by(x, Transpose)
    order, joined = (transposed.op.order, transposed.source) if transposed else ((0, 1, 2, 3), x)
    made = made_by(joined, Concat)
    if not made or made.op.axis != order[3] or not r.used_once(joined):
        return None
    crops = [found for part in made.operands if (found := moved_by(part, Slice))]
    if len(crops) != len(made.operands) or any(source is not crops[0].source for _, source in crops):
        return None
    image, sizes, places = r.transpose(crops[0].source, order), [], []
    for crop, _ in crops:
        batch, rows, columns, channels = (crop.ranges[axis] for axis in order)
        if not is_whole(batch, image.shape[0]) or not is_whole(channels, image.shape[3]):
            return None
        sizes.append((rows.step, columns.step))
        places.append((rows.start, columns.start))
    return _Blocks(image, sizes[0], places) if all(surely_same(size, sizes[0]) for size in sizes) else None


def _from_transpose(r: Rewriter, x: Value) -> _Blocks | None:
    found = moved_by(before_reshape(x), Transpose)
    if not found or found.op.order != (0, 1, 3, 2, 4, 5):
        return None
    batch, rows, height, columns, width, channels = found.source.shape
    if has_free((height, width)) or not surely_same(x.shape[:3], (batch, rows, columns)):
        return None
    image = r.reshape(found.source, (batch, rows * height, columns * width, channels))
    return _Blocks(image, (height, width), list(product(range(height), range(width))))


def _tile_the_image(blocks: _Blocks, x: Value) -> bool:
    """Whether `x` holds each of the image's pixels exactly once, as it is."""
    image, (height, width), places = blocks
    if has_free((blocks.size, places)) or min(blocks.size) < 1 or len(places) != height * width:
        return False
    covers = surely_equal(image.shape[1], height * x.shape[1]) and surely_equal(image.shape[2], width * x.shape[2])
    return covers and sorted(places) == list(product(range(height), range(width))) and image.storage == x.storage


def _spread_filters(r: Rewriter, weights: Value, blocks: _Blocks) -> Value:
    (outputs, rows, columns, _), (height, width) = weights.shape, blocks.size
    in_order = np.array(sorted(range(len(blocks.places)), key=blocks.places.__getitem__)).reshape(blocks.size)
    by_place = r.reshape(r.reinterpret(weights, None), (outputs, rows, columns, height * width, -1))
    spread = r.transpose(r.gather(by_place, in_order, 3), (0, 1, 3, 2, 4, 5))
    return r.reinterpret(r.reshape(spread, (outputs, rows * height, columns * width, -1)), weights.quantization)


@rule(Conv, absorbs=True)
def fold_space_to_depth(r: Rewriter, node: Node, op: Conv) -> Value | None:
    (x, weights, *bias), window = node.inputs, op.window
    if x.rank != 4 or op.groups != 1 or window.dilations != (1, 1) or not weights.constant or not r.used_once(x):
        return None
    blocks = _from_slices(r, x) or _from_transpose(r, x)
    if not blocks or not _tile_the_image(blocks, x) or not 0 < blocks.image.shape[3] <= _MAX_CHANNELS:
        return None
    if per_axis(x) or (weights.quantization and weights.quantization.axis not in (None, 0)):
        return None
    size, strides = (
        tuple(n * side for n, side in zip(numbers, blocks.size, strict=True))
        for numbers in (window.size, window.strides)
    )
    pads = tuple((before * side, after * side) for (before, after), side in zip(window.pads, blocks.size, strict=True))
    strided = replace(op, window=Window(size, strides, (1, 1), pads))
    return r.apply(strided, blocks.image, _spread_filters(r, weights, blocks), *bias, storage=node.output.storage)
