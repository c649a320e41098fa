"""Sampling images at computed places: GridSample, DeformConv and RoiAlign."""

import itertools
import math
from collections.abc import Sequence
from functools import partial, reduce
from operator import add, truediv
from typing import Literal, TypeAlias

import numpy as np

from ulna.errors import RunError
from ulna.extents import deferred
from ulna.formats.onnx.operators.operands import channels_first, channels_last, like, on_host
from ulna.formats.onnx.operators.registry import Ints, operator
from ulna.formats.onnx.operators.windows import filter_window, tap_coordinates
from ulna.ir import INT32, Array, Shape, Storage, TensorType, Value, along_axis, is_float
from ulna.ops import Builder, Window
from ulna.ops.checks import require

Padding: TypeAlias = Literal["zeros", "border", "reflection"]
_Tap: TypeAlias = tuple[Value, Value]
"""Whole coordinates along one axis, still as floats, and the weight of the element at each."""

_MAX_TAPS = 256
_MAX_ROI_SAMPLES = 2**27


def _taps(b: Builder, at: Value, mode: str) -> list[_Tap]:
    if mode == "nearest":
        return [(b.map("round", at), b.full(at.shape, 1, at.dtype))]
    below = b.map("floor", at)
    share = b.sub(at, below)
    rest = b.sub(1, share)
    if mode == "linear":
        return [(below, rest), (b.add(below, 1), share)]

    def near(d: Value) -> Value:  # Keys' cubic kernel, with a = -0.75
        return b.add(b.mul(b.mul(b.sub(b.mul(d, 1.25), 2.25), d), d), 1)

    far = b.mul(b.mul(share, rest), -0.75)
    weights = b.mul(far, rest), near(share), near(rest), b.mul(far, share)
    return [(b.add(below, step), weight) for step, weight in enumerate(weights, -1)]


def _reflected(b: Builder, at: Value, extent: int, margin: float) -> Value:
    between_mirrors = extent - 1 + round(2 * margin)
    if between_mirrors <= 0:
        return b.mul(at, 0)
    folded = b.map("abs", b.sub(b.map("floor_mod", b.add(at, margin), 2 * between_mirrors), between_mirrors))
    return b.sub(deferred(add, extent - 1, margin), folded)


def _sample(
    b: Builder, image: Value, coordinates: Sequence[Value], mode: str, padding: Padding, margin: float = 0.5
) -> Value:
    """`image[batch, *extents, channels]` at `coordinates[axis][batch, ...]`, which count pixels.

    A reflection's mirrors stand `margin` beyond the outer pixels.
    """
    batch, *extents, channels = image.shape
    axes = []
    for axis, (at, extent) in enumerate(zip(coordinates, extents, strict=True)):
        if padding == "border" and mode != "cubic":
            at = b.clamp(at, 0, extent - 1)
        taps = []
        for whole, weight in _taps(b, at, mode):
            whole = _reflected(b, whole, extent, margin) if padding == "reflection" else whole
            inside = b.clamp(whole, 0, extent - 1)
            if padding == "zeros":
                weight = b.select(b.map("equal", inside, whole), weight, 0)
            taps.append((b.mul(b.cast(inside, INT32), math.prod(extents[axis + 1 :])), weight))
        axes.append(taps)
    require(math.prod(map(len, axes)) <= _MAX_TAPS, f"{mode} sampling along {len(axes)} axes is not supported")
    pixels, terms = b.reshape(image, (batch, math.prod(extents), channels)), []
    for corner in itertools.product(*axes):
        places, weights = zip(*corner, strict=True)
        seen = b.gather(pixels, reduce(b.add, places), 1, batch_axes=1)
        terms.append(b.mul(seen, like(b, b.unsqueeze(reduce(b.mul, weights), [-1]), seen)))
    return reduce(b.add, terms)


@operator("GridSample", "com.microsoft.GridSample", wide=True)
def grid_sample(
    b: Builder,
    x: Value,
    grid: Value,
    *,
    align_corners: bool = False,
    mode: Literal["nearest", "linear", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Padding = "zeros",
) -> Value:
    require(grid.rank == x.rank == grid.shape[-1] + 2 > 2, f"the grid {list(grid.shape)} doesn't fit {list(x.shape)}")
    margin, coordinates = 0 if align_corners else 0.5, []
    for along, extent in zip(reversed(b.unstack(grid, -1)), x.shape[2:], strict=True):
        # The grid's -1 and 1 lie at the outer pixels' centres, or at their edges.
        half_width = deferred(truediv, extent - 1 if align_corners else extent, 2)
        coordinates.append(b.sub(b.mul(b.add(along, 1), half_width), margin))
    image = channels_last(b, x if is_float(x.storage.real_dtype) else b.cast(x, "float64"))
    y = _sample(b, image, coordinates, mode.removeprefix("bi"), padding_mode, margin)
    return like(b, channels_first(b, y), x)


def _regular_taps(window: Window, extents: Shape) -> Array:
    return np.stack(np.broadcast_arrays(*tap_coordinates(window, extents)), -1)


@operator("DeformConv", wide=True)
def deformable_conv(
    b: Builder,
    x: Value,
    w: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window, (batch, channels, *extents) = filter_window(x, w, kernel_shape, strides, dilations, pads), x.shape
    taps, images = math.prod(window.size), batch * offset_group
    image = channels_last(b, b.reshape(x, (images, channels // offset_group, *extents)))
    positions = window.positions(image.type)
    area = math.prod(positions)
    shifts = b.unstack(b.transpose(b.reshape(offset, (images, taps, len(extents), area)), (0, 3, 1, 2)), -1)
    taps_type = TensorType((area, taps, len(extents)), Storage(INT32))
    regular = b.unstack(b.from_extents(_regular_taps, [window, x.shape[2:]], taps_type), -1)
    coordinates = [b.add(shift, like(b, along, shift)) for shift, along in zip(shifts, regular, strict=True)]
    seen = _sample(b, image, coordinates, "linear", "zeros")
    if mask:
        seen = b.mul(seen, b.transpose(b.reshape(mask, (images, taps, area, 1)), (0, 2, 1, 3)))
    depth = channels // group * taps
    columns = b.reshape(b.transpose(seen, (0, 3, 2, 1)), (batch, group, depth, area))
    y = b.matmul(b.reshape(w, (group, w.shape[0] // group, depth)), columns)
    y = b.reshape(y, (batch, w.shape[0], *positions))
    return b.add(y, b.reshape(bias, along_axis(-1, 1, y.rank))) if bias else y


def _bin_weights(start: float, length: float, bins: int, samples: int, extent: int) -> tuple[Array, Array]:
    """The two pixels that each sample of each bin lies between, and their weights: `[bins, 2 * samples]`."""
    at = start + (np.arange(bins)[:, None] + (np.arange(samples) + 0.5) / samples) * length / bins
    is_inside, at = (at >= -1) & (at <= extent), at.clip(0, extent - 1)
    below = at.astype(np.int64)
    share = at - below
    return np.hstack([below, np.minimum(below + 1, extent - 1)]), np.hstack(
        [(1 - share) * is_inside, share * is_inside]
    )


def roi_align(
    b: Builder,
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Sequence[Value]:
    require(x.rank == 4 and rois.shape == (batch_indices.type.size, 4), "the image, regions and indices don't fit")
    require(batch_indices.dtype.kind in "iu" and min(output_height, output_width) > 0, "indices or sizes are wrong")
    bins, aligned = (output_height, output_width), coordinate_transformation_mode == "half_pixel"
    shape = (rois.shape[0], x.shape[1], *bins)

    def pooled(x: Array, rois: Array, owners: Array) -> list[Array]:
        if ((owners < 0) | (owners >= len(x))).any():
            raise RunError("a region's batch index is out of range")
        y = np.zeros((len(rois), x.shape[1], *bins), x.dtype)
        for result, roi, owner in zip(y, rois * spatial_scale - 0.5 * aligned, owners.ravel(), strict=True):
            starts, ends = roi.reshape(2, 2)[:, ::-1]  # from (x, y) to (row, column)
            lengths = ends - starts if aligned else np.maximum(ends - starts, 1)
            samples = [sampling_ratio or math.ceil(length / n) for length, n in zip(lengths, bins, strict=True)]
            if min(samples) <= 0:
                continue
            if 4 * x.shape[1] * math.prod((*bins, *samples)) > _MAX_ROI_SAMPLES:
                raise RunError("a region of interest is far larger than any image")
            (rows, down), (columns, across) = map(_bin_weights, starts, lengths, bins, samples, x.shape[2:])
            terms = x[owner][:, rows[..., None, None], columns] * (down[..., None, None] * across).astype(x.dtype)
            result[:] = terms.max((2, 4)) if mode == "max" else terms.sum((2, 4)) / math.prod(samples)
        return [y]

    return on_host(b, "RoiAlign", pooled, [x, rois, batch_indices], [(shape, x.storage.real_dtype)])


operator("RoiAlign", wide=True)(partial(roi_align, coordinate_transformation_mode="output_half_pixel"))
operator("RoiAlign", since=16, wide=True)(roi_align)
