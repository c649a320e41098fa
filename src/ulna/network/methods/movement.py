"""Layers that rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, Unpack

import numpy as np

from ulna.ir import Shape
from ulna.network import arguments as a
from ulna.network import enums as e
from ulna.network import layers
from ulna.network.arguments import Ints, Layout2d, choice, integers
from ulna.network.assembly import Assembly, Operand, Options, Tensor
from ulna.ops.builder import positive_axis
from ulna.ops.checks import require
from ulna.ops.families import with_item


class MovementMethods(Assembly):
    def reshape(self, x: Tensor, shape: Sequence[int], **options: Unpack[Options]) -> Tensor:
        """One extent may be -1, for whatever is left."""
        return self.layer(layers.Reshape(integers(shape, None, "shape")), x, **options)

    def transpose(self, x: Tensor, order: Sequence[int], **options: Unpack[Options]) -> Tensor:
        """Axis `i` of the result is axis `order[i]` of `x`, as in NumPy."""
        return self.layer(layers.Transpose(a.axes(order, x.shape)), x, **options)

    def permute(self, x: Tensor, destinations: Sequence[int], **options: Unpack[Options]) -> Tensor:
        """Axis `i` of `x` moves to `destinations[i]`."""
        return self.layer(layers.Permute(a.axes(destinations, x.shape)), x, **options)

    def concat(self, parts: Sequence[Operand], axis: int, **options: Unpack[Options]) -> Tensor:
        shapes = [part.shape if isinstance(part, Tensor) else np.shape(part) for part in parts]
        return self.layer(layers.Concat.along(axis, shapes), *parts, **options)

    def split(self, x: Tensor, sizes: Ints, axis: int, **options: Unpack[Options]) -> list[Tensor]:
        """Into parts of `sizes` or, if that is one number, into so many equal parts."""
        axis = positive_axis(axis, len(x.shape))
        lengths = integers(sizes, None, "sizes")
        if isinstance(sizes, int | np.integer) and 0 < sizes <= max(x.shape[axis], 1):
            lengths = (x.shape[axis] // int(sizes),) * int(sizes)
        require(sum(lengths) == x.shape[axis], f"an axis of {x.shape[axis]} can't be split into {sizes}")
        shapes = tuple(with_item(x.shape, axis, n) for n in lengths)
        return self.layers(layers.Splitter(layers.Concat.along(axis, shapes).view_origins, shapes), x, **options)

    def stack(self, parts: Sequence[Tensor], axis: int = 0, **options: Unpack[Options]) -> Tensor:
        require(parts, "there is nothing to stack")
        shape = parts[0].shape
        return self.layer(layers.Stack(positive_axis(axis, len(shape) + 1), len(parts), shape), *parts, **options)

    def slice(self, x: Tensor, begin: Sequence[int], size: Sequence[int], **options: Unpack[Options]) -> Tensor:
        return self.layer(layers.Slice(integers(begin, None, "begin"), integers(size, None, "size")), x, **options)

    def strided_slice(self, x: Tensor, index: a.Index | tuple[a.Index, ...], **options: Unpack[Options]) -> Tensor:
        """`x[index]` as in NumPy. Write the index with `numpy.s_`."""
        return self.layer(a.strided_slice(index, len(x.shape)), x, **options)

    def pad(
        self,
        x: Tensor,
        pads: Sequence[Sequence[int]],
        value: float = 0,
        mode: Literal["constant", "reflect", "symmetric"] = "constant",
        **options: Unpack[Options],
    ) -> Tensor:
        """`pads` holds a pair for each axis. `value` is a real number, also when `x` is quantized."""
        stored = float(x.storage.encode(value).flat[0]) if x.quantization else value
        return self.layer(layers.Pad(a.pairs(pads, len(x.shape)), stored, choice(e.PaddingMode, mode)), x, **options)

    def tile(self, x: Tensor, multiples: Sequence[int], **options: Unpack[Options]) -> Tensor:
        return self.layer(layers.Tile(integers(multiples, len(x.shape), "multiples")), x, **options)

    def broadcast_to(self, x: Tensor, shape: Sequence[int], **options: Unpack[Options]) -> Tensor:
        return self.layer(layers.BroadcastTo(integers(shape, None, "shape")), x, **options)

    def reverse(self, x: Tensor, axes: Ints, **options: Unpack[Options]) -> Tensor:
        return self.layer(layers.ReverseV2(), x, self._indices(a.axes(axes, x.shape)), **options)

    def channel_shuffle(self, x: Tensor, groups: int, axis: int = -1, **options: Unpack[Options]) -> Tensor:
        return self.layer(layers.ChannelShuffle(groups, positive_axis(axis, len(x.shape))), x, **options)

    def space_to_depth(self, x: Tensor, block: int, *, layout: Layout2d = "NHWC", **options: Unpack[Options]) -> Tensor:
        return self.layer(layers.SpaceToDepth(block, choice(e.DataLayout, layout)), x, **options)

    def depth_to_space(self, x: Tensor, block: int, *, layout: Layout2d = "NHWC", **options: Unpack[Options]) -> Tensor:
        return self.layer(layers.DepthToSpace(block, choice(e.DataLayout, layout)), x, **options)

    def space_to_batch(
        self,
        x: Tensor,
        block: Ints,
        pads: int | Sequence[Sequence[int]] = 0,
        *,
        layout: Layout2d = "NHWC",
        **options: Unpack[Options],
    ) -> Tensor:
        blocks = integers(block, len(x.shape) - 2, "block")
        kind = layers.SpaceToBatchNd(blocks, a.pairs(pads, len(blocks)), choice(e.DataLayout, layout))
        return self.layer(kind, x, **options)

    def batch_to_space(
        self,
        x: Tensor,
        block: Ints,
        crops: int | Sequence[Sequence[int]] = 0,
        *,
        layout: Layout2d = "NHWC",
        **options: Unpack[Options],
    ) -> Tensor:
        blocks = integers(block, len(x.shape) - 2, "block")
        kind = layers.BatchToSpaceNd(blocks, a.pairs(crops, len(blocks)), choice(e.DataLayout, layout))
        return self.layer(kind, x, **options)

    def gather(self, x: Operand, indices: Operand, axis: int = 0, **options: Unpack[Options]) -> Tensor:
        return self.layer(layers.Gather(axis), self._operand(x), self._indices(indices), **options)

    def gather_nd(self, x: Operand, indices: Operand, **options: Unpack[Options]) -> Tensor:
        return self.layer(layers.GatherNd(), self._operand(x), self._indices(indices), **options)

    def scatter_nd(
        self,
        x: Tensor | Shape,
        indices: Operand,
        updates: Operand,
        function: Literal["update", "add", "sub", "max", "min", "mul"] = "update",
        **options: Unpack[Options],
    ) -> Tensor:
        """Into a copy of `x` or, if that is a shape, into zeros."""
        kind = layers.ScatterNd(choice(e.ScatterNdFunction, function), input_enabled=isinstance(x, Tensor))
        changes = self._operand(updates, x if isinstance(x, Tensor) else None)
        return self.layer(kind, self._indices(x), self._indices(indices), changes, **options)
