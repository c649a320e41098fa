"""The geometry that convolution and pooling share. Tensors are channels-last: `[batch, *spatial, channels]`."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import TypeAlias

import numpy as np

from ulna.errors import ModelError
from ulna.extents import deferred_int, maximum, surely_equal, upper_bound
from ulna.ir import Array, Shape, Storage, TensorType
from ulna.ops.checks import require, require_size
from ulna.records import record

Pads: TypeAlias = tuple[tuple[int, int], ...]
"""Elements before and after, for each axis."""

_MAX_SPARE_HALO = 256


def is_padded(pads: Pads) -> bool:
    """Whether they add anything, for any shape."""
    return not all(surely_equal(pad, 0) for pair in pads for pad in pair)


def widest(first: Pads, second: Pads) -> Pads:
    """The larger pad on each side."""
    return tuple((maximum(a[0], b[0]), maximum(a[1], b[1])) for a, b in zip(first, second, strict=True))


def halo_for(pads: Pads) -> Pads:
    """Room for the pads. Where one varies a little with the shape, as "same" padding does, the room is fixed."""

    def room(pad: int) -> int:
        return most if (most := upper_bound(pad)) <= _MAX_SPARE_HALO else pad

    return tuple((room(before), room(after)) for before, after in pads)


@record
class Window:
    """A window that slides over the spatial axes."""

    size: Shape
    strides: Shape
    dilations: Shape
    pads: Pads

    def __post_init__(self) -> None:
        ranks = {len(self.size), len(self.strides), len(self.dilations), len(self.pads)}
        require(len(ranks) == 1 and self.size, "a window's size, strides, dilations and pads differ in rank")
        positive = all(n > 0 for n in (*self.size, *self.strides, *self.dilations))
        require(positive, "a window's size, strides and dilations must be positive")

    @property
    def spans(self) -> Shape:
        """The extent that the dilated window covers."""
        return tuple((size - 1) * step + 1 for size, step in zip(self.size, self.dilations, strict=True))

    @property
    def always_sees_input(self) -> bool:
        """Whether it is undilated and wider than its pads, so that no position holds padding alone."""
        axes = zip(self.size, self.pads, strict=True)
        return max(self.dilations) == 1 and all(before < n and after < n for n, (before, after) in axes)

    @classmethod
    def unpadded(cls, size: Sequence[int], strides: Sequence[int], dilations: Sequence[int]) -> "Window":
        return cls(tuple(size), tuple(strides), tuple(dilations), ((0, 0),) * len(size))

    def without_pads(self) -> "Window":
        return Window.unpadded(self.size, self.strides, self.dilations)

    def with_same_pads(self, extents: Sequence[int], *, extra_before: bool = False) -> "Window":
        """With the padding that `same_pads` gives over an image of `extents`."""
        pads = same_pads(extents, self.spans, self.strides, extra_before=extra_before)
        return Window(self.size, self.strides, self.dilations, pads)

    def with_unit_height(self) -> "Window":
        """The same window with one more leading axis, for formats that have no 1-D windows."""
        return Window((1, *self.size), (1, *self.strides), (1, *self.dilations), ((0, 0), *self.pads))

    def padded(self, extents: Sequence[int]) -> Shape:
        return tuple(n + before + after for n, (before, after) in zip(extents, self.pads, strict=True))

    def positions(self, x: TensorType) -> Shape:
        """How many times the window fits along each spatial axis of `x`."""
        require(x.rank == len(self.size) + 2, f"a {len(self.size)}-D window can't slide over {list(x.shape)}")
        require(all(pad >= 0 for pair in self.pads for pad in pair), "padding can't be negative")
        require_size((x.shape[0], *self.padded(x.shape[1:-1]), x.shape[-1]), x.dtype)
        return self.positions_over(x.shape[1:-1])

    def positions_over(self, extents: Sequence[int]) -> Shape:
        """As `positions`, for an image of `extents`."""
        padded = self.padded(extents)
        if any(n < span for n, span in zip(padded, self.spans, strict=True)):
            raise ModelError(f"a window of {list(self.spans)} is larger than its padded input, {list(padded)}")
        return tuple((n - span) // s + 1 for n, span, s in zip(padded, self.spans, self.strides, strict=True))

    def _places_within(self, extents: Shape, positions: Sequence[int]) -> Iterator[list[int]]:
        """Along each axis, the first place in the window and those that ever see more than padding."""
        axes = zip(extents, positions, self.size, self.strides, self.dilations, self.pads, strict=True)
        for extent, count, size, stride, step, (before, _) in axes:
            places = {0}
            for start in range(-before, min(count * stride - before, extent), stride):
                places.update(range(max(-(start // step), 0), min((extent - 1 - start) // step + 1, size)))
            yield sorted(places)

    def taps(self, positions: Sequence[int], within: Shape | None = None) -> Iterator[tuple[Shape, tuple[slice, ...]]]:
        """Each place in the window, with the part of the padded tensor that it visits.

        Given the extents `within` the padding, places that never see those may be left out.
        """
        for tap in product(*(self._places_within(within, positions) if within else map(range, self.size))):
            axes = zip(tap, self.dilations, self.strides, positions, strict=True)
            yield tap, (slice(None), *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes))

    def slide(self, x: Array, fill: float = 0, *, skip_padding: bool = False) -> Iterator[tuple[Shape, Array]]:
        """Each place in the window, with the elements of `x` that it sees at every position."""
        padded = np.pad(x, ((0, 0), *self.pads, (0, 0)), constant_values=x.dtype.type(fill))
        positions = self.positions(TensorType(x.shape, Storage(np.dtype(np.uint8))))
        for tap, part in self.taps(positions, x.shape[1:-1] if skip_padding else None):
            yield tap, padded[part]


def _share_of_padding(least: int, overhang: int, rounds_up: bool) -> int:
    return (max(least + overhang, 0) + rounds_up) // 2


def _same_pad(extent: int, span: int, stride: int, rounds_up: bool) -> int:
    """On one side. It follows from how far the last stride overhangs the image, so it has narrow bounds."""
    low, high = (_share_of_padding(span - stride, overhang, rounds_up) for overhang in (0, stride - 1))
    return deferred_int(_share_of_padding, span - stride, -extent % stride, rounds_up, within=(low, high))


def same_pads(
    extents: Sequence[int], spans: Sequence[int], strides: Sequence[int], *, extra_before: bool = False
) -> Pads:
    """The padding that gives `ceil(extent / stride)` positions. An odd element goes after, or before."""
    require(min(strides, default=1) > 0, "strides must be positive")
    axes = zip(extents, map(int, spans), map(int, strides), strict=True)
    return tuple((_same_pad(*axis, extra_before), _same_pad(*axis, not extra_before)) for axis in axes)
