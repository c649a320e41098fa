"""Pooling, resizing, and moving blocks between the batch, spatial and channel axes."""

from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

from ulna.extents import span
from ulna.ir import Shape, Value
from ulna.network.descriptor import Copying, Descriptor, Moving, channels_last, require_rank
from ulna.network.enums import DataLayout, OutputShapeRounding, PaddingMethod, PoolingAlgorithm, ResizeMethod
from ulna.network.layers.linear import Sliding, Sliding3d
from ulna.ops import Builder, Pads, Pool, Window
from ulna.ops import Resize as Resample
from ulna.ops.checks import require
from ulna.ops.compose import rearrange
from ulna.ops.compose.pooling import l2_pool, pool
from ulna.ops.resize import Coordinates

_Pair: TypeAlias = tuple[int, int]


@dataclass(frozen=True)
class Pooling2d(Descriptor, Sliding):
    """With strides of 0 the pooling is global. A window that sees only padding gives 0."""

    pool_type: PoolingAlgorithm = PoolingAlgorithm.Max
    pool_width: int = 0
    pool_height: int = 0
    stride_x: int = 0
    stride_y: int = 0
    output_shape_rounding: OutputShapeRounding = OutputShapeRounding.Floor
    padding_method: PaddingMethod = PaddingMethod.Exclude

    @property
    def keeps_range(self) -> bool:
        return True

    @property
    def size(self) -> Shape:
        return self.pool_height, self.pool_width

    def sized(self, size: Shape) -> Self:
        fields: dict[str, Any] = dict(zip(("pool_width", "pool_height", "pool_depth"), size[::-1], strict=False))
        return replace(self, **fields)

    def translate(self, b: Builder, x: Value) -> Value:
        require_rank(x, len(self.size) + 2)
        return channels_last(b, x, self.data_layout, lambda x: self._pooled(b, x))

    def _pooled(self, b: Builder, x: Value) -> Value:
        extents, size, strides = x.shape[1:-1], self.size, self.strides
        if not any(strides):
            size = tuple(k or n for k, n in zip(size, extents, strict=True))
            strides = tuple(n + sum(pads) for n, pads in zip(extents, self.pads, strict=True))
        require(min(*size, *strides) > 0, "a window's size and strides must be positive")

        pads, blanks = [], []
        for axis, geometry in enumerate(zip(extents, size, strides, self.pads, strict=True), start=1):
            kept, used_pads, blank = self._along_axis(*geometry)
            x = b.slice(x, axis, kept)
            pads.append(used_pads)
            blanks.append(blank)
        window = Window(size, strides, (1,) * len(size), tuple(pads))
        counted = None
        if self.padding_method is PaddingMethod.IgnoreValue:
            counted = tuple((used[0], min(used[1], given[1])) for used, given in zip(pads, self.pads, strict=True))
        if self.pool_type == PoolingAlgorithm.Max:
            y = pool(b, Pool("max", window), x)
        elif self.pool_type == PoolingAlgorithm.Average:
            y = pool(b, Pool("mean", window, counted), x)
        else:
            y = l2_pool(b, x, window, counted)
        return b.pad(y, [(0, 0), *blanks, (0, 0)])

    def _along_axis(self, extent: int, size: int, stride: int, pads: _Pair) -> tuple[range, _Pair, _Pair]:
        """The part of the input that windows see, its padding, and how many windows at either end see none of it."""
        before, after = pads
        room = extent + before + after - size
        rounds_up = self.output_shape_rounding == OutputShapeRounding.Ceiling
        count = 1 + (-(-room // stride) if rounds_up else room // stride)
        require(count > 0, f"a window of {size} is larger than its padded input, {extent + before + after}")
        if (count - 1) * stride >= extent + before:  # Arm NN drops a last window that starts past the input
            count -= 1
        # The windows from `first` up to `last` see some of the input.
        first, last = max((before - size) // stride + 1, 0), min(count, -(-(extent + before) // stride))
        require(first < last, "its windows see only padding")
        start, end = first * stride - before, (last - 1) * stride + size - before
        return span(max(start, 0), extent), (max(-start, 0), max(end - extent, 0)), (first, count - last)


@dataclass(frozen=True)
class Pooling3d(Pooling2d, Sliding3d):
    pool_depth: int = 0
    stride_x: int = 0
    stride_y: int = 0
    stride_z: int = 0
    data_layout: DataLayout = DataLayout.NCDHW

    @property
    def size(self) -> Shape:
        return self.pool_depth, *super().size


@dataclass(frozen=True)
class Resize(Descriptor):
    target_width: int = 0
    target_height: int = 0
    method: ResizeMethod = ResizeMethod.NearestNeighbor
    data_layout: DataLayout = DataLayout.NCHW
    align_corners: bool = False
    half_pixel_centers: bool = False

    @property
    def keeps_range(self) -> bool:
        return True

    def op(self, shape: Shape) -> Resample:
        """The core op that gives a result of `shape`."""
        require(not (self.align_corners and self.half_pixel_centers), "it can't align both corners and half pixels")
        linear = self.method is ResizeMethod.Bilinear
        if not self.align_corners and not self.half_pixel_centers:
            return Resample(shape, "linear" if linear else "floor", "asymmetric")
        coordinates: Coordinates = "align_corners" if self.align_corners else "half_pixel"
        return Resample(shape, "linear" if linear else "round_up", coordinates)

    def translate(self, b: Builder, x: Value) -> Value:
        require_rank(x, 4)
        size = self.target_height, self.target_width
        return channels_last(b, x, self.data_layout, lambda x: b.apply(self.op((x.shape[0], *size, x.shape[3])), x))


@dataclass(frozen=True)
class SpaceToDepth(Moving):
    block_size: int = 1
    data_layout: DataLayout = DataLayout.NHWC

    def translate(self, b: Builder, x: Value) -> Value:
        return channels_last(b, x, self.data_layout, lambda x: rearrange.space_to_depth(b, x, self.block_size))


@dataclass(frozen=True)
class DepthToSpace(SpaceToDepth, Copying):
    def translate(self, b: Builder, x: Value) -> Value:
        return channels_last(b, x, self.data_layout, lambda x: rearrange.depth_to_space(b, x, self.block_size))


@dataclass(frozen=True)
class SpaceToBatchNd(Moving):
    block_shape: Shape = (1, 1)
    pad_list: Pads = ((0, 0), (0, 0))
    data_layout: DataLayout = DataLayout.NCHW

    def translate(self, b: Builder, x: Value) -> Value:
        blocks, pads = self.block_shape, self.pad_list
        return channels_last(b, x, self.data_layout, lambda x: rearrange.space_to_batch(b, x, blocks, pads))


@dataclass(frozen=True)
class BatchToSpaceNd(Moving):
    block_shape: Shape = (1, 1)
    crops: Pads = ((0, 0), (0, 0))
    data_layout: DataLayout = DataLayout.NCHW

    def translate(self, b: Builder, x: Value) -> Value:
        blocks, crops = self.block_shape, self.crops
        return channels_last(b, x, self.data_layout, lambda x: rearrange.batch_to_space(b, x, blocks, crops))
