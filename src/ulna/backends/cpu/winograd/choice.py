"""Whether a convolution takes Winograd's method, with what tile, and in what bands.

The tile decides a float result's last bits. So it is chosen for one image on one thread, whatever the batch and the
thread count really are. Those only decide how the tiles are dealt out, which changes no bit.

Where the image's size is free, a typical image stands for it. There are at most two, small and large.
"""

import math
from typing import NamedTuple

import numpy as np

from ulna.backends.cpu.lower.lowering import Lowering
from ulna.backends.cpu.lower.tiled import two_axes
from ulna.backends.cpu.matmul.accumulation import AccumulationPlan
from ulna.backends.cpu.matmul.microkernel import Work
from ulna.backends.cpu.matmul.outer_product import OuterProduct
from ulna.backends.cpu.passes.transposed_conv import CentredPhases
from ulna.backends.cpu.winograd.tiling import Tiling
from ulna.backends.cpu.winograd.transforms import Axes, Axis, points, spare_bits, transforms
from ulna.extents import deferred_int, has_free, is_free
from ulna.ir import FLOAT32, Array, Shape
from ulna.jit.targets import Target, has_matrix_unit
from ulna.jit.values import I16
from ulna.ops import Conv
from ulna.ops.window import is_padded

MAX_EXTRA_BYTES = 128 * 2**20
"""Transformed filters are several times as large. This bounds what they add to a plan's weights."""
_BAND_BYTES = 256 * 1024
_MIN_BAND_TILES = 24
_MIN_SHARE_TILES = 16
_CACHED_WEIGHT_BYTES = 256 * 1024
_STREAMED_BYTES_PER_CYCLE, _STREAMED_WITH_WIDE_VECTORS = 6, 9
"""How fast one core reads uncached weights. The figures are from a Zen 3 and a Zen 5."""
_ROUND_WEIGHT = 2.0**-10
_MAX_BANDS = 2**31
_MAX_ONE_CLASS_BYTES = 4 * 2**20
_SMALL_IMAGE, _LEAST_LARGE_IMAGE, _LARGE_IMAGE = 64, 192, 2304
"""In pixels. From the second on, even the largest tiles are many enough to pay for reading their filters."""
_LEAST_LONG_SEQUENCE = 2048


class Choice(NamedTuple):
    axes: Axes
    tiling: Tiling
    divides_products: bool
    """Whether threads divide each kernel's work, and so the filters, among them. Otherwise they divide the tiles."""
    extra_bytes: int


def transform_cycles(axes: Axes) -> tuple[float, float]:
    """For one register of a tile's input, and of its output."""
    entering, leaving = (1.25, 1.6) if max(axis.points for axis in axes) == 4 else (2, 2.2)
    return entering * points(axes), leaving * points(axes)


def _may_be_causal(op: Conv) -> bool:
    """Whether the outputs may have to be blind to later inputs, down to the last bit.

    Along its time axis, such a layer is padded by a whole window at the start, or brings its own history unpadded.
    """
    axes = [(span, *pads) for span, pads in zip(op.window.spans, op.window.pads, strict=True) if span > 1]
    is_unpadded_image = len(axes) == 2 and not is_padded(op.window.pads)
    if isinstance(op, CentredPhases) or is_unpadded_image:
        return False
    return any(before >= span - 1 or after == 0 for span, before, after in axes)


def _can_count(filters: Array) -> Array:
    """Which of `[output, tap, channel]` have round or equal weights, as those that count a mask's pixels do."""
    is_round, is_uniform = np.fmod(filters, _ROUND_WEIGHT) == 0, filters == filters[:, :1, :1]
    return np.asarray(is_round.all((1, 2)) | is_uniform.all((1, 2)))


def _needs_direct_sums(filters: Array) -> bool:
    """Whether a model could rely on what a direct sum of these float filters, `[output, tap, channel]`, keeps exact."""
    is_used = filters != 0
    used_taps = np.ones(filters.shape[:2], bool) if is_used.all() else is_used.any(2)
    is_live = used_taps.any(1)
    if not used_taps[is_live].all():  # a masked filter, as in PixelCNN, must not see the pixels that it masks
        return True
    if 2 * np.count_nonzero(is_used) <= is_live.sum() * is_used[0].size:  # nor a sparse one the channels that it skips
        return True
    suspects = is_live & _can_count(filters[:, :1, :8])  # a few weights clear nearly every filter
    return bool(_can_count(filters[suspects]).any())


def channel_gains(lowering: Lowering, plan: AccumulationPlan) -> Array:
    """The energy of the float weights of each input channel. It is never so small as to make denormal products."""

    def compute() -> Array:
        weights = plan.weights.data.reshape(-1, plan.x.shape[-1])
        return np.asarray(np.maximum(np.einsum("ij,ij->j", weights, weights), np.float32(2.0**-60)))

    return lowering.derived(plan.weights, "gains", compute)


def _is_safe_in_floats(lowering: Lowering, plan: AccumulationPlan) -> bool:
    weights, outputs, channels = plan.weights, plan.channels, plan.x.shape[-1]
    if not np.isfinite(channel_gains(lowering, plan)).all():
        return False
    filters = weights.data.reshape(outputs, -1, channels)
    return not lowering.derived(weights, "needs direct sums", lambda: np.asarray(_needs_direct_sums(filters)))


def _tiles_with(taps: tuple[int, int], counts: list[int]) -> list[Axes]:
    """The tiles that have one of `counts` points along each axis with more than one tap."""

    def axis(count: int, taps: int) -> Axis:
        return Axis(count + 1 - taps if taps > 1 else 1, taps)

    return [(axis(count, taps[0]), axis(count, taps[1])) for count in counts if count > max(taps) > 1]


def _accurate_tiles(lowering: Lowering, plan: AccumulationPlan, taps: tuple[int, int]) -> list[Axes]:
    """More points magnify rounding errors, and on integers would overflow a word."""
    if plan.x.quantization:
        if plan.mac.x != I16 or plan.x.dtype.itemsize != 1 or not set(taps) <= {1, 3}:
            return []
        return _tiles_with(taps, [4, 6])
    if plan.x.dtype != FLOAT32 or plan.mac.accumulator != FLOAT32 or not lowering.allow_fma:
        return []
    if plan.mac == lowering.target.half_mac:
        return _tiles_with(taps, [4])
    return _tiles_with(taps, [4, 6, 8] if 1 in taps else [4, 6])


def _has_spare_bits(plan: AccumulationPlan, axes: Axes) -> bool:
    """Whether integer sums leave room for the tile's excess. To know may take a pass over the weights."""
    excess = math.prod(transforms(axis, True).excess for axis in axes)
    return plan.stays_within(2 ** (31 - spare_bits(excess)))


def _filter_bytes(plan: AccumulationPlan, planes: int) -> int:
    return planes * plan.x.shape[-1] * plan.channels * plan.mac.w.itemsize


def _band_count(tiles: int, tiles_in_a_round: int) -> int:
    return max(round(tiles / tiles_in_a_round), 1)


def _in_bands(plan: AccumulationPlan, axes: Axes, tiling: Tiling, shares: int) -> Tiling:
    """A band's planes fit in the cache, unless that would stream the filters past too few tiles."""
    mac = plan.mac
    tile_bytes = points(axes) * (plan.x.shape[-1] * mac.x.itemsize + plan.channels * mac.accumulator.itemsize)
    band = max(max(_BAND_BYTES, _filter_bytes(plan, points(axes)) // 4) // tile_bytes, _MIN_BAND_TILES)
    bands = deferred_int(_band_count, tiling.tiles, band * shares, within=(1, _MAX_BANDS))
    return tiling._replace(shares=shares, bands=bands)


def _with_streaming(target: Target, cycles: float, weight_bytes: int) -> float:
    """Arithmetic and the reading of uncached weights overlap, but not perfectly."""
    rate = _STREAMED_WITH_WIDE_VECTORS if target.vector_bytes == 64 else _STREAMED_BYTES_PER_CYCLE
    reading = max(weight_bytes - _CACHED_WEIGHT_BYTES, 0) / rate
    return math.cbrt(cycles**3 + reading**3)


def _cycles(lowering: Lowering, plan: AccumulationPlan, axes: Axes, tiling: Tiling) -> float:
    target, mac, channels = lowering.target, plan.mac, plan.x.shape[-1]
    one_plane = OuterProduct.best_tile(target, mac, Work(tiling.band, plan.channels, 1, channels, 0.5)).cycles
    band = _with_streaming(target, points(axes) * one_plane, _filter_bytes(plan, points(axes)))
    registers_in, registers_out = -(-channels // target.lanes(mac.x)), -(-plan.channels // target.lanes(FLOAT32))
    entering, leaving = transform_cycles(axes)
    return tiling.bands * band + tiling.tiles * (registers_in * entering + registers_out * leaving)


def _direct_cycles(lowering: Lowering, plan: AccumulationPlan, pixels: int, taps: int) -> float:
    work = Work(pixels, plan.channels, taps, plan.x.shape[-1], 0)
    tile = OuterProduct.best_tile(lowering.target, plan.mac, work)
    return _with_streaming(lowering.target, tile.cycles, _filter_bytes(plan, taps))


def _extra_bytes(plan: AccumulationPlan, axes: Axes) -> int:
    """Floats keep their plain filters too, for the tiles that are summed directly."""
    return _filter_bytes(plan, points(axes) - (axes[0].taps * axes[1].taps if plan.x.quantization else 0))


def _tiling(shape: Shape, axes: Axes, op: Conv) -> Tiling:
    return Tiling(shape, (axes[0].size, axes[1].size), two_axes(op.window.dilations))


def _loses_to_the_unit(lowering: Lowering, plan: AccumulationPlan, op: Conv, image: Shape, cycles: float) -> bool:
    """Whether direct sums on the matrix unit beat these `cycles` on Neon. Both leave out the epilogue."""
    from ulna.backends.cpu.matmul.unit import costs  # other CPUs start sooner without it
    from ulna.jit.sme import unit_mac

    mac = unit_mac(plan.mac)
    work = Work(math.prod(image), plan.channels, math.prod(op.window.size), plan.x.shape[-1], 0)
    return mac is not None and costs.beats_neon(lowering, mac, costs.best_tile(mac, work).cycles, cycles)


def _fastest_tile(lowering: Lowering, plan: AccumulationPlan, op: Conv, image: Shape) -> Axes | None:
    """For an image of fixed size, if any tile beats the direct sum by a tenth."""
    candidates, wide = [], plan.in_words()
    for axes in _accurate_tiles(lowering, wide, two_axes(op.window.size)):
        tiling = _tiling((1, *image), axes, op)
        if tiling.fits and lowering.extra_weight_bytes + _extra_bytes(wide, axes) <= MAX_EXTRA_BYTES:
            candidates.append((_cycles(lowering, wide, axes, _in_bands(wide, axes, tiling, 1)), axes))
    if not candidates:
        return None
    direct = _direct_cycles(lowering, plan, math.prod(image), math.prod(op.window.size))
    for cycles, axes in sorted(candidates):
        if cycles < 0.9 * direct and (not plan.x.quantization or _has_spare_bits(plan, axes)):
            is_beaten = has_matrix_unit(lowering.target) and _loses_to_the_unit(lowering, plan, op, image, cycles)
            return None if is_beaten else axes
    return None


def _with_pixels(image: Shape, pixels: int) -> Shape:
    """The free extents replaced by equal ones that give about so many pixels."""
    fixed = [int(extent) for extent in image if not is_free(extent)]
    side = math.ceil((pixels / math.prod(fixed)) ** (1 / (len(image) - len(fixed))))
    return tuple(side if is_free(extent) else int(extent) for extent in image)


def _tile_for_class(lowering: Lowering, plan: AccumulationPlan, op: Conv, image: Shape) -> Axes | None:
    """For an image of free size. Each class costs a plan, so only large filters have one for small images."""
    large = _fastest_tile(lowering, plan, op, _with_pixels(image, _LARGE_IMAGE))
    if not large or _filter_bytes(plan.in_words(), points(large)) <= _MAX_ONE_CLASS_BYTES:
        return large
    if 1 in two_axes(op.window.size):  # such wide layers see tokens or frames, and save too little for their memory
        return large if math.prod(image) >= _LEAST_LONG_SEQUENCE else None
    small = _fastest_tile(lowering, plan, op, _with_pixels(image, _SMALL_IMAGE))
    return large if small == large or math.prod(image) >= _LEAST_LARGE_IMAGE else small


def choose(lowering: Lowering, plan: AccumulationPlan, op: Conv) -> Choice | None:
    """The fastest tile, if any is safe and worth while."""
    window, (images, *extents, outputs) = op.window, plan.group.output.shape
    is_plain = op.groups == 1 and len(window.size) <= 2 and set(window.strides) == {1} and plan.weights.constant
    if not is_plain or plan.mac.accumulator.itemsize != 4:
        return None
    fills_registers = min(plan.x.shape[-1], outputs) >= lowering.target.lanes(plan.mac.accumulator)
    is_float = not plan.x.quantization
    if not fills_registers or (is_float and _may_be_causal(op)):
        return None
    image = two_axes(extents)
    axes = (_tile_for_class if has_free(image) else _fastest_tile)(lowering, plan, op, image)
    if not axes or (is_float and not _is_safe_in_floats(lowering, plan)):
        return None
    tiling, threads = _tiling((images, *image), axes, op), lowering.options.threads
    if not tiling.fits:
        return None
    # Bytes gain only half as much, and lose that if the tiles are too few to share. Their sums are the same either way.
    are_bytes = plan.mac.x.itemsize == 1
    if are_bytes and threads > 1 and not is_free(tiling.tiles) and tiling.tiles < _MIN_SHARE_TILES * threads:
        return None
    plan = plan.in_words()

    # If the filters are the bulk of the traffic, each thread should read only some of them.
    filters_dominate = _filter_bytes(plan, points(axes)) > _CACHED_WEIGHT_BYTES
    if threads > 1 and filters_dominate and tiling.tiles < _MIN_SHARE_TILES * threads:
        return Choice(axes, tiling, True, _extra_bytes(plan, axes))
    shares = threads if is_free(tiling.tiles) else min(threads, int(tiling.tiles))
    return Choice(axes, _in_bands(plan, axes, tiling, shares), False, _extra_bytes(plan, axes))
