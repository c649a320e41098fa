"""Resize and Upsample. The usual modes are the core op; the others are weighted gathers, axis by axis."""

import math
from collections.abc import Callable, Sequence
from operator import eq, itemgetter, lt
from typing import Literal, NamedTuple, TypeAlias, cast

import numpy as np

from ulna.errors import ModelError
from ulna.extents import deferred, deferred_int, example, has_free, holds, is_free, surely_same
from ulna.formats.onnx.operators.operands import check_size, distinct_axes, integers, like, widened
from ulna.formats.onnx.operators.registry import Ints, operator
from ulna.ir import BOOL, FLOAT32, INT32, Array, DType, Shape, Storage, TensorType, Value, along_axis, is_float
from ulna.ops import Builder, Resize, constant
from ulna.ops.checks import require
from ulna.ops.resize import Coordinates, Method, samples_exactly
from ulna.ops.shape_tensors import EXACT_IN_FLOAT32
from ulna.records import record

Mode: TypeAlias = Literal["nearest", "linear", "cubic"]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Transformation: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Policy: TypeAlias = Literal["stretch", "not_larger", "not_smaller"]
_Regions: TypeAlias = Sequence[tuple[float, float]]

_METHODS: dict[Rounding, Method] = {
    "round_prefer_floor": "round_down",
    "round_prefer_ceil": "round_up",
    "floor": "floor",
    "ceil": "ceil",
}
_COORDINATES: dict[Transformation, Coordinates] = {
    "half_pixel": "half_pixel",
    "half_pixel_symmetric": "half_pixel",
    "pytorch_half_pixel": "half_pixel",
    "align_corners": "align_corners",
    "asymmetric": "asymmetric",
}
_TIE = 1e-6
"""ONNX Runtime takes a place this near to the middle of two elements to be a tie."""
_NUDGE = 2.0**-12
"""Interpolated integers are truncated, as in ONNX Runtime. This keeps a whole number that was computed a hair short."""
_SIMPLE_NUMERATOR = 512


class _Axis(NamedTuple):
    """Where extents are free the floats may be deferred, so they are read only by functions of the whole axis."""

    place: int
    old: int
    new: int
    length: float
    """The new extent before it was rounded to a whole number."""
    scale: float
    """The factor that the model gives, or that its sizes imply, rounded to float32."""
    region: tuple[float, float]

    def is_whole(self) -> bool:
        """Whether rounding left the new extent as it was."""
        return surely_same(self.length, self.new) or holds(eq, self.length, self.new)

    def is_unchanged(self) -> bool:
        return self.old == self.new and self.is_whole() and self.region == (0, 1)

    def reach(self, at_same_size: int) -> int:
        """How far an antialiasing filter looks to either side."""
        return math.ceil(at_same_size * max(self.old / self.length, 1))


def _cubic_weight(distance: Array, a: float) -> Array:
    """Keys' convolution kernel."""
    d = np.abs(distance)
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, np.where(d < 2, a * (((d - 5) * d + 8) * d - 4), 0))


@record
class _Resampler:
    mode: Mode
    transformation: Transformation
    rounding: Rounding
    antialias: bool = False
    cubic_a: float = -0.75
    exclude_outside: bool = False
    outside: float = 0.0

    def resample(self, b: Builder, x: Value, axes: list[_Axis]) -> Value:
        axes = [axis for axis in axes if not axis.is_unchanged()]
        extents = {axis.place: axis.new for axis in axes}
        shape = tuple(extents.get(index, n) for index, n in enumerate(x.shape))
        if not math.prod(shape):
            return b.full(shape, 0, x.storage.real_dtype)
        require(x.type.size, "an empty axis can't be resized")
        if self.mode != "nearest" and not is_float(x.storage.real_dtype):
            y = self.resample(b, b.cast(x, FLOAT32 if x.dtype.itemsize == 1 else "float64"), axes)
            return like(b, b.map("round", y) if self.antialias else b.add(y, b.mul(b.map("sign", y), _NUDGE)), x)
        if self.transformation in _COORDINATES and all(map(self._suits_core, axes)):
            return b.apply(self._core(shape), x) if axes else x
        y = x if self.mode == "nearest" else widened(b, x)
        for axis in sorted(axes, key=self._order_key):
            check_size(axis.new)
            if self.mode == "nearest":
                y = b.gather(y, b.index_table(_Resampler._neighbours, [self, axis], axis.new), axis.place)
            else:
                y = self._blend(b, y, axis)
        if self.transformation == "tf_crop_and_resize":
            for axis in axes:
                mask = self._table(b, _Resampler._lie_outside, axis, along_axis(axis.new, axis.place, x.rank), BOOL)
                y = b.select(mask, like(b, constant(self.outside), y), y)
        return like(b, y, x)

    def _order_key(self, axis: _Axis) -> tuple[bool, int]:
        """Outer axes copy whole rows, so they shrink first and grow last. Neighbours are the same in any order."""
        old, new = example((axis.old, axis.new)) if self.mode == "nearest" else (axis.old, axis.new)
        return (False, axis.place) if new < old else (True, -axis.place)

    def _table(self, b: Builder, method: Callable[..., Array], axis: _Axis, shape: Shape, dtype: DType) -> Value:
        return b.from_extents(method, [self, axis], TensorType(shape, Storage(dtype)))

    def _core(self, shape: Shape) -> Resize:
        method = _METHODS[self.rounding] if self.mode == "nearest" else "linear"
        return Resize(shape, method, _COORDINATES[self.transformation])

    def _suits_core(self, axis: _Axis) -> bool:
        if self.mode == "nearest":  # the core op picks neighbours by exact arithmetic
            check_size(axis.new)
            if has_free(axis):  # in general they agree for some shapes and not for others
                is_exact = samples_exactly(axis.old, axis.new) and surely_same(axis.length, axis.new)
                return is_exact and self.transformation != "align_corners"
            axis = example(axis)
            return np.array_equal(self._neighbours(axis), self._core(()).samples(axis.old, axis.new)[0])
        is_filtered = self.mode == "cubic" or (self.antialias and axis.new < axis.old)
        is_special_case = self.transformation == "pytorch_half_pixel" and axis.new == 1
        return not is_filtered and not is_special_case and axis.is_whole()

    def _sources(self, axis: _Axis) -> Array:
        """Where each new element lies among the old ones.

        Which neighbour is taken hangs on the last bit, so that is ONNX Runtime's float32 arithmetic, step for step.
        """
        _, old, new, length, scale, region = axis
        real: type[np.floating] = np.float64
        if self.mode == "nearest":
            real, length = np.float32, new
        else:
            scale = length / old
        index, (start, end) = np.arange(new, dtype=real), map(real, region)
        match self.transformation:
            case "asymmetric":
                return index / scale
            case "align_corners":
                return index * (old - 1) / max(new - 1, 1)
            case "tf_half_pixel_for_nn":
                return (index + 0.5) / scale
            case "tf_crop_and_resize" if length > 1:
                return start * (old - 1) + index * (end - start) * (old - 1) / (length - 1)
            case "tf_crop_and_resize":
                return index + (start + end) / 2 * (old - 1)
            case "pytorch_half_pixel" if new == 1:
                return index
            case "half_pixel_symmetric":
                offset = old / 2 * (1 - new / (real(scale) * old))
                return (offset + (index.astype(np.float64) + 0.5) / scale - 0.5).astype(real)
        return (index + 0.5) / scale - 0.5

    def _neighbours(self, axis: _Axis) -> Array:
        sources = self._sources(axis).astype(np.float64)
        # To round with ties down is to take the ceiling of half less, and with ties up the floor of half more.
        takes_ceiling = self.rounding in ("ceil", "round_prefer_floor")
        shift = 0.5 + _TIE if self.rounding.startswith("round") else 0
        nearest = np.ceil(sources - shift) if takes_ceiling else np.floor(sources + shift)
        return nearest.clip(0, axis.old - 1).astype(np.int32)

    def _lie_outside(self, axis: _Axis) -> Array:
        sources = self._sources(axis)
        return (sources < 0) | (sources > axis.old - 1)

    def _reach(self, axis: _Axis) -> int:
        """How many old elements to either side make a new one."""
        reach = 1 if self.mode == "linear" else 2
        return deferred_int(_Axis.reach, axis, reach, within=(reach, 2**62)) if self.antialias else reach

    def _taps(self, axis: _Axis) -> Array:
        reach = self._reach(axis)
        return np.floor(self._sources(axis)) + np.arange(1 - reach, 1 + reach)[:, None]

    def _taps_inside(self, axis: _Axis) -> Array:
        return self._taps(axis).clip(0, axis.old - 1)

    def _weights(self, axis: _Axis) -> Array:
        taps, stretch = self._taps(axis), max(axis.old / axis.length, 1) if self.antialias else 1
        distances = (taps - self._sources(axis)) / stretch
        weights = (1 - abs(distances)).clip(0) if self.mode == "linear" else _cubic_weight(distances, self.cubic_a)
        if self.exclude_outside:
            weights = np.where((taps >= 0) & (taps < axis.old), weights, 0)
        totals = weights.sum(0)
        return weights / np.where(totals, totals, 1)

    def _blend(self, b: Builder, x: Value, axis: _Axis) -> Value:
        shape, trailing = (2 * self._reach(axis), axis.new), [1] * (x.rank - axis.place - 1)
        check_size(*shape)
        seen = b.gather(x, self._table(b, _Resampler._taps_inside, axis, shape, INT32), axis.place)
        weights = self._table(b, _Resampler._weights, axis, (*shape, *trailing), x.storage.real_dtype)
        return b.reduce("sum", b.mul(seen, weights), [axis.place], keep_axes=False)


def _rounded_to_float32(number: float) -> float:
    return float(np.float32(number))


def _is_scale(factor: float) -> bool:
    return 0 < factor < 2**31


def _times(extent: int, factor: float) -> float:
    return extent if factor == 1 else float(np.float32(extent) * np.float32(factor))


def _by_scale(place: int, old: int, factor: float, region: tuple[float, float]) -> _Axis:
    require(holds(_is_scale, factor), f"scales must be positive and finite, not {example(factor)}")
    factor = deferred(_rounded_to_float32, factor)
    length = deferred(_times, old, factor)
    if is_free(old) and not has_free(factor):
        # Such as 2 or 0.5. An expression lets later layers see that this extent is the same as another.
        numerator, denominator = factor.as_integer_ratio()
        if factor == 1 or (numerator <= _SIMPLE_NUMERATOR and old * numerator <= EXACT_IN_FLOAT32):
            new = old * numerator // denominator
            return _Axis(place, old, new, new if denominator == 1 else length, factor, region)
    return _Axis(place, old, deferred_int(int, length, within=(0, 2**63)), length, factor, region)


def _by_scales(b: Builder, x: Value, places: Sequence[int], scales: Value, regions: _Regions) -> list[_Axis]:
    factors = b.reals(scales)
    require(len(factors) == len(places), f"{len(factors)} scales don't fit {len(places)} axes")
    return list(map(_by_scale, places, [x.shape[place] for place in places], factors, regions))


def _ratio(old: Shape, new: Shape, policy: Policy) -> float:
    ratios = [wanted / max(n, 1) for wanted, n in zip(new, old, strict=True)]
    return min(ratios) if policy == "not_larger" else max(ratios)


def _in_proportion(extent: int, ratio: float) -> tuple[int, float]:
    """The new extent, and the same before it is rounded."""
    return int(float(np.float32(extent) * ratio) + 0.5), extent * ratio


def _by_sizes(x: Value, places: Sequence[int], sizes: Shape, policy: Policy, regions: _Regions) -> list[_Axis]:
    extents = [x.shape[place] for place in places]
    fit = len(sizes) == len(places) and all(n >= 0 for n in sizes)
    require(fit, f"sizes {list(sizes[:20])} don't fit {len(places)} axes")
    axes = []
    for place, old, new, region in zip(places, extents, sizes, regions, strict=True):
        if policy == "stretch":
            ratio, length = deferred(_ratio, [old], [new], policy), cast(float, new)
        else:
            ratio = deferred(_ratio, extents, sizes, policy)
            both = deferred(_in_proportion, old, ratio)
            new, length = deferred_int(itemgetter(0), both, within=(0, 2**63)), deferred(itemgetter(1), both)
        axes.append(_Axis(place, old, new, length, deferred(_rounded_to_float32, ratio), region))
    return axes


@operator("Upsample", "Resize")
def upsample(
    b: Builder, x: Value, scales: Value, *, mode: Literal["nearest", "linear", "bilinear"] = "nearest"
) -> Value:
    """The form of opsets before 11. Where an axis shrinks, the neighbour taken is the one above."""
    axes = _by_scales(b, x, range(x.rank), scales, [(0, 1)] * x.rank)
    if all(axis.new == axis.old for axis in axes):  # as in ONNX Runtime, whatever the scales
        return x
    kind: Mode = "nearest" if mode == "nearest" else "linear"
    shrinking = [axis for axis in axes if holds(lt, axis.length, axis.old)]
    growing = [axis for axis in axes if holds(lt, axis.old, axis.length)]
    x = _Resampler(kind, "asymmetric", "ceil").resample(b, x, shrinking)
    return _Resampler(kind, "asymmetric", "floor").resample(b, x, growing)


@operator("Resize", since=11)
def resize(
    b: Builder,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: bool = False,
    axes: Ints = (),
    coordinate_transformation_mode: Transformation = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Policy = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Value:
    chosen = distinct_axes(axes or range(x.rank), x.rank)
    regions = [(0.0, 1.0)] * len(chosen)
    crops = roi and roi.type.size and coordinate_transformation_mode == "tf_crop_and_resize"
    if roi and crops:
        regions = list(zip(*b.known(roi).reshape(2, len(chosen)).tolist(), strict=True))
        require(np.isfinite(regions).all(), "the region of interest must be finite")
    if sizes and sizes.type.size:
        resized = _by_sizes(x, chosen, tuple(integers(b, sizes)), keep_aspect_ratio_policy, regions)
    elif scales:
        resized = _by_scales(b, x, chosen, scales, regions)
    else:
        raise ModelError("it has neither scales nor sizes")
    if not crops and all(axis.new == axis.old for axis in resized):
        return x  # as in ONNX Runtime and PyTorch, whatever the scales
    options = antialias, cubic_coeff_a, exclude_outside, extrapolation_value
    return _Resampler(mode, coordinate_transformation_mode, nearest_mode, *options).resample(b, x, resized)
