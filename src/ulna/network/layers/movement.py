"""Layers that rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

import numpy as np

from ulna import ops
from ulna.errors import ModelError, UnsupportedError
from ulna.extents import span
from ulna.ir import Quantization, Shape, Storage, Value
from ulna.limits import MAX_RANK
from ulna.network.descriptor import Copying, Descriptor, Moving, Slot
from ulna.network.enums import DataLayout, PaddingMode, ScatterNdFunction
from ulna.ops import Builder, Pads, constant, positive_axis
from ulna.ops.checks import require, require_axes, require_indices
from ulna.ops.compose.rearrange import tile
from ulna.ops.compose.slicing import Masks, strided_slice
from ulna.ops.families import with_item


def _indices(b: Builder, x: Value) -> Value:
    """Arm NN pays no heed to the scale of indices."""
    return b.reinterpret(x, None) if x.dtype.itemsize >= 4 else x


def known_integers(b: Builder, x: Value) -> Shape:
    """The elements of an input that gives a shape or axes."""
    x = _indices(b, x)
    require_indices(x.type)
    require(x.type.size <= MAX_RANK, f"{x.type.size} elements are too many for a shape or a list of axes")
    return tuple(b.extents(x))


def _view(b: Builder, x: Value, origin: Shape, size: Shape) -> Value:
    require(len(origin) == len(size) == x.rank, f"a view at {list(origin)} of {list(size)} doesn't fit {list(x.shape)}")
    require(min(size, default=0) >= 0, f"a view can't have the size {list(size)}")
    return b.crop(x, [span(start, start + n) for start, n in zip(origin, size, strict=True)])


@dataclass(frozen=True)
class Reshape(Copying):
    target_shape: Shape = ()

    def fitted(self, outputs: Sequence[Slot]) -> Self:
        shape = outputs[0].static_shape
        return self if shape is None else replace(self, target_shape=shape)

    def translate(self, b: Builder, x: Value) -> Value:
        return b.reshape(x, self.target_shape)


@dataclass(frozen=True)
class Transpose(Copying):
    dim_mappings: Shape = ()

    def translate(self, b: Builder, x: Value) -> Value:
        return b.transpose(x, self.dim_mappings)


@dataclass(frozen=True)
class Permute(Transpose):
    """Axis `i` moves to `dim_mappings[i]`."""

    def translate(self, b: Builder, x: Value) -> Value:
        require_axes(self.dim_mappings, x.rank)
        return b.transpose(x, np.argsort(self.dim_mappings).tolist())


@dataclass(frozen=True)
class Concat(Moving):
    """Each input is placed at its origin. Together they must fill the output, along one axis or several."""

    concat_axis: int = 1
    view_origins: tuple[Shape, ...] = ()

    @classmethod
    def along(cls, axis: int, shapes: Sequence[Shape]) -> Self:
        require(shapes, "there is nothing to concatenate")
        rank = len(shapes[0])
        require(all(len(shape) == rank for shape in shapes), f"the shapes {[*map(list, shapes)]} differ in rank")
        axis = positive_axis(axis, rank)
        starts = accumulate([shape[axis] for shape in shapes[:-1]], initial=0)
        return cls(axis, tuple(with_item((0,) * rank, axis, start) for start in starts))

    def translate(self, b: Builder, first: Value, *rest: Value) -> Value:
        parts, origins = (first, *rest), self.view_origins
        fits = len(parts) == len(origins) and all(
            len(o) == x.rank == first.rank for x, o in zip(parts, origins, strict=True)
        )
        require(fits, f"its {len(origins)} origins don't fit its {len(parts)} inputs")
        filled = [(origin, x) for origin, x in zip(origins, parts, strict=True) if x.type.size]
        corner, whole = _assembled(b, filled) if filled else ((), b.concat(parts, self.concat_axis))
        require(not any(corner), "its views leave a gap at the start")
        return whole


def _assembled(b: Builder, views: Sequence[tuple[Shape, Value]], depth: int = 0) -> tuple[Shape, Value]:
    """The block that `views` fill, with its origin, by cutting wherever no view lies across the cut."""
    if len(views) == 1:
        return views[0]
    for axis in range(views[0][1].rank if depth < MAX_RANK else 0):
        slabs: list[list[tuple[Shape, Value]]] = []
        end = -1
        for origin, x in sorted(views, key=lambda view: view[0][axis]):
            if origin[axis] >= end:
                require(not slabs or origin[axis] == end, f"its views leave a gap along axis {axis}")
                slabs.append([])
            slabs[-1].append((origin, x))
            end = max(end, origin[axis] + x.shape[axis])
        if len(slabs) > 1:
            corners, blocks = zip(*(_assembled(b, slab, depth + 1) for slab in slabs), strict=True)
            require(len({(*c[:axis], *c[axis + 1 :]) for c in corners}) == 1, "its views are out of line")
            return corners[0], b.concat(blocks, axis)
    raise ModelError("its views overlap; each input needs an origin of its own")


@dataclass(frozen=True)
class Splitter(Moving):
    view_origins: tuple[Shape, ...] = ()
    view_sizes: tuple[Shape, ...] = ()

    def translate(self, b: Builder, x: Value) -> Sequence[Value]:
        require(len(self.view_origins) == len(self.view_sizes), "each of its views needs an origin and a size")
        return [_view(b, x, origin, size) for origin, size in zip(self.view_origins, self.view_sizes, strict=True)]


@dataclass(frozen=True)
class Stack(Moving):
    axis: int = 0
    num_inputs: int = 0
    input_shape: Shape = ()

    def translate(self, b: Builder, first: Value, *rest: Value) -> Value:
        return b.stack([first, *rest], self.axis)


@dataclass(frozen=True)
class Slice(Copying):
    begin: Shape = ()
    size: Shape = ()

    def translate(self, b: Builder, x: Value) -> Value:
        return _view(b, x, self.begin, self.size)


@dataclass(frozen=True)
class StridedSlice(Copying):
    """As in TensorFlow. The data layout has no effect."""

    begin: Shape = ()
    end: Shape = ()
    stride: Shape = ()
    begin_mask: int = 0
    end_mask: int = 0
    shrink_axis_mask: int = 0
    ellipsis_mask: int = 0
    new_axis_mask: int = 0
    data_layout: DataLayout = DataLayout.NCHW

    def translate(self, b: Builder, x: Value) -> Value:
        masks = Masks(self.begin_mask, self.end_mask, self.ellipsis_mask, self.new_axis_mask, self.shrink_axis_mask)
        return strided_slice(b, x, self.begin, self.end, self.stride, masks)


@dataclass(frozen=True)
class Pad(Moving):
    """The value to pad a quantized tensor with is given as it is stored."""

    pad_list: Pads = ()
    pad_value: float = 0.0
    padding_mode: PaddingMode = PaddingMode.Constant

    def translate(self, b: Builder, x: Value) -> Value:
        if self.padding_mode is not PaddingMode.Constant:
            return b.pad(x, self.pad_list, "reflect" if self.padding_mode is PaddingMode.Reflect else "symmetric")
        if not x.quantization or x.quantization.axis is not None:
            return b.pad(x, self.pad_list, fill=self.pad_value)
        stored = Storage(x.dtype, Quantization(1)).encode(self.pad_value)
        return b.pad(x, self.pad_list, fill=constant(stored, quantization=x.quantization))


@dataclass(frozen=True)
class Tile(Moving):
    multiples: Shape = ()

    def translate(self, b: Builder, x: Value) -> Value:
        return tile(b, x, self.multiples)


@dataclass(frozen=True)
class BroadcastTo(Moving):
    broadcast_to_shape: Shape = ()

    def translate(self, b: Builder, x: Value) -> Value:
        return b.broadcast(x, self.broadcast_to_shape)


@dataclass(frozen=True)
class ReverseV2(Moving):
    def translate(self, b: Builder, x: Value, axes: Value) -> Value:
        for axis in {positive_axis(axis, x.rank) for axis in known_integers(b, axes)}:
            x = b.reverse(x, axis)
        return x


@dataclass(frozen=True)
class ChannelShuffle(Moving):
    num_groups: int = 0
    axis: int = 0

    def translate(self, b: Builder, x: Value) -> Value:
        axis, groups = positive_axis(self.axis, x.rank), self.num_groups
        channels = x.shape[axis]
        require(groups > 0 and channels % groups == 0, f"{channels} channels don't make {groups} groups")
        grouped = b.reshape(x, (*x.shape[:axis], groups, channels // groups, *x.shape[axis + 1 :]))
        return b.reshape(b.move_axis(grouped, axis, axis + 1), x.shape)


@dataclass(frozen=True)
class Gather(Moving):
    axis: int = 0

    def translate(self, b: Builder, x: Value, indices: Value) -> Value:
        return b.gather(x, _indices(b, indices), self.axis)


@dataclass(frozen=True)
class GatherNd(Moving):
    def translate(self, b: Builder, x: Value, indices: Value) -> Value:
        return b.apply(ops.GatherND(), x, _indices(b, indices))


SCATTERS = {
    ScatterNdFunction.Update: ops.ScatterND("replace"),
    ScatterNdFunction.Add: ops.ScatterND("add"),
    ScatterNdFunction.Max: ops.ScatterND("max"),
    ScatterNdFunction.Min: ops.ScatterND("min"),
    ScatterNdFunction.Mul: ops.ScatterND("mul"),
}


@dataclass(frozen=True)
class ScatterNd(Descriptor):
    """If the input is not enabled, the first operand is the shape of a tensor of zeros."""

    function: ScatterNdFunction = ScatterNdFunction.Update
    input_enabled: bool = True
    axis: int = 0
    axis_enabled: bool = False

    @property
    def keeps_range(self) -> bool:
        return self.function in (ScatterNdFunction.Update, ScatterNdFunction.Max, ScatterNdFunction.Min)

    def translate(self, b: Builder, x: Value, indices: Value, updates: Value) -> Value:
        if self.axis_enabled:
            raise UnsupportedError("scattering along an axis has a name in Arm NN, but no definition")
        indices = _indices(b, indices)
        if not self.input_enabled:
            x = b.full(known_integers(b, x), 0, updates.storage.real_dtype)
        if self.function is ScatterNdFunction.Sub:
            return b.apply(ops.ScatterND("add"), x, indices, b.map("neg", updates))
        return b.apply(SCATTERS[self.function], x, indices, updates)
