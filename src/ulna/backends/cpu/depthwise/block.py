"""A block is one register of channels.

A dot-product instruction sums neighbouring elements, but a channel's taps lie in different pixels. So the inputs of
`depth` taps are interleaved in registers. With a depth of 2, taps a and b, and channels 0 to 3:

    [a0 a1 a2 a3], [b0 b1 b2 b3]   ->   [a0 b0 a1 b1], [a2 b2 a3 b3]

An output's sums therefore take several registers, its *parts*. The instructions that narrow the results undo the
interleaving's lane order for free.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ulna.jit.targets import Mac, Target
from ulna.jit.targets.portable import SEGMENT, interleave_order
from ulna.jit.values import I16, Pointer, Vec, join


def _zipped(first: Vec, second: Vec) -> list[Vec]:
    return [first.shuffle(interleave_order(first.lanes, first.dtype, high), second) for high in (False, True)]


class Block(NamedTuple):
    mac: Mac
    width: int
    """The lanes of x. Half a segment takes only the low halves of the interleaving, and so half the parts."""
    valid: int
    """How many of each strip's lanes are used."""
    strips: int = 1
    """The lanes are shared among this many tiles that lie side by side."""
    spacing: tuple[int, int] | None = None
    """If it holds several pixels that aren't adjacent in x: their channels, and the elements between them."""

    @property
    def _register_lanes(self) -> int:
        return max(self.width, SEGMENT // self.mac.x.itemsize)

    def part_lanes(self, target: Target) -> int:
        return min(target.lanes(self.mac.accumulator), self._register_lanes // self.mac.depth)

    def parts(self, target: Target) -> int:
        return self.width // self.part_lanes(target)

    def channels(self) -> list[int]:
        """For each lane of the parts in turn, its place in its strip."""
        parts = [list(range(self._register_lanes))]
        for dtype in {1: (), 2: (self.mac.x,), 4: (self.mac.x, I16)}[self.mac.depth]:  # the rounds of `interleave`
            orders = [interleave_order(len(parts[0]), dtype, high)[::2] for high in (False, True)]
            parts = [[part[lane] for lane in order] for part in parts for order in orders]
        return [lane % (self.width // self.strips) for part in parts for lane in part][: self.width]

    def load(self, place: Pointer, strip_bytes: int) -> Vec:
        dtype, lanes = self.mac.x, self._register_lanes
        if self.spacing is None:
            places = (place + strip * strip_bytes for strip in range(self.strips))
            return join([own.load_widened(dtype, self.valid, lanes // self.strips) for own in places])
        channels, stride = self.spacing
        kept = [lane % self.valid for lane in range(lanes)]
        wanted = [lane // channels * stride + lane % channels for lane in kept]
        count = min(lanes, max(wanted) + 1)
        second = max(wanted) + 1 - count  # the two loads overlap, so that neither passes the last element
        order = [element if element < count else element - second + count for element in wanted]
        return place.load(dtype, count).shuffle(order, (place + second * dtype.itemsize).load(dtype, count))

    def interleave(self, taps: Sequence[Vec], target: Target) -> list[Vec]:
        """For each part, a register in which each channel's taps are neighbours."""
        if len(taps) == 1:
            lanes = self.part_lanes(target)
            return [taps[0].part(start, lanes) for start in range(0, self.width, lanes)]
        if len(taps) == 2:
            return _zipped(*taps)
        pairs = zip(_zipped(*taps[:2]), _zipped(*taps[2:]), strict=True)
        quads = [quad for a, b in pairs for quad in _zipped(a.bitcast(I16), b.bitcast(I16))]
        return [quad.bitcast(self.mac.x) for quad in quads[: self.parts(target)]]
