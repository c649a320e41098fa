"""Cutting an output into tiles, and the kernel that lists where a band's tiles lie.

Under a dilation of d, a tile takes every d-th pixel, so d tiles interleave. Where the extent isn't a whole number of
tiles, the last ones move back to overlap those before. For 10 pixels and tiles of 4:

    dilation 1:  [0 1 2 3] [4 5 6 7] [6 7 8 9]
    dilation 2:  [0 2 4 6] [1 3 5 7] [2 4 6 8] [3 5 7 9]

A table of all the tiles would take megabytes for each new shape, so each band lists its own as it runs.
"""

import math
from typing import NamedTuple

from ulna.backends.cpu.winograd.transforms import Axes
from ulna.extents import deferred_int
from ulna.ir import Shape
from ulna.jit.language import Function, Module
from ulna.jit.values import I32, Pointer, Vec
from ulna.native.kernel import ADDRESS, NUMBER, Kernel, Layout
from ulna.records import record

_MAX_TILES = 2**31

CORNER, IN_INPUTS, IN_PRODUCTS, VERDICT = _FIELDS = range(4)
"""The first row of a tile's entry: its offsets in x and in both kinds of plane, and room for the guard's verdict."""


class Tiling(NamedTuple):
    """How an output is cut into tiles, and how those are dealt out: `shares` runs of `bands` runs of `band` tiles.

    A share's tiles are consecutive, so a thread keeps to the rows that it has in other layers.
    """

    shape: Shape
    """Images, rows and columns."""
    size: Shape
    dilations: Shape
    shares: int = 1
    bands: int = 1

    @property
    def fits(self) -> bool:
        """Whether the image holds a whole tile."""
        return all(size * apart <= n for n, size, apart in zip(self.shape[1:], self.size, self.dilations, strict=True))

    @property
    def counts(self) -> list[int]:
        """The tiles down an image, and across."""
        axes = zip(self.shape[1:], self.size, self.dilations, strict=True)
        return [deferred_int(_count, *axis, within=(1, _MAX_TILES)) for axis in axes]

    @property
    def tiles(self) -> int:
        return self.shape[0] * math.prod(self.counts)

    @property
    def band(self) -> int:
        return deferred_int(_rounded_up, self.tiles, self.shares * self.bands, within=(1, _MAX_TILES))


def _rounded_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _count(extent: int, size: int, dilation: int) -> int:
    """The tiles along an axis. Fewer than `dilation` pixels left over need only a tile each."""
    groups, left_over = divmod(extent, size * dilation)
    return groups * dilation + min(left_over, dilation)


def row_length(axes: Axes) -> int:
    """The int32s in each row of a tile's entry."""
    return max(axes[0].size + axes[1].size, len(_FIELDS))


class _Position:
    """A tile's place along one axis, which goes from tile to tile with no division."""

    def __init__(self, function: Function, size: int, extent: Vec, dilation: Vec, number: Vec) -> None:
        self._function, self._size, self._extent, self._dilation = function, size, extent, dilation
        self._phase = function.variable(number % dilation)
        self._first_new = function.variable(number / dilation * dilation * size + number % dilation)
        """The tile's first pixel that no earlier tile has."""

    def pixels(self) -> tuple[Vec, list[Vec]]:
        """The first pixel that the tile computes, and where it stores each.

        Two tiles round a pixel differently, so only one may keep it. A tile sends the pixels that an earlier tile has
        to the place of its own first new pixel, which then overwrites them.
        """
        function, first_new, dilation = self._function, self._first_new.get(), self._dilation
        if self._size == 1:
            return first_new, [first_new]
        first = function.variable(first_new)
        with function.forever() as stop_if:
            stop_if(first.get() + dilation * (self._size - 1) < self._extent)
            first.set(first.get() - dilation)
        return first.get(), [(first.get() + dilation * i).at_least(first_new) for i in range(self._size)]

    def advance(self) -> Vec:
        """Go to the next tile, or after the last one to the first. The result is whether it did the latter."""
        zero, phase = self._function.index(0), self._phase.get() + 1
        ends_group = phase.equals(self._dilation)
        first_new = self._first_new.get() + 1 + ends_group.select(self._dilation * (self._size - 1), zero)
        wraps = first_new >= self._extent
        self._phase.set((ends_group | wraps).select(zero, phase))
        self._first_new.set(wraps.select(zero, first_new))
        return wraps


@record
class WinogradTiles:
    """An item is a share. It writes an entry for each tile of its band `number`, to its own part of `table`.

    After its first row, an entry has one for each of the `outputs`: the offsets of the tile's rows, then of its
    columns. The last bands move back to end with the last tile, and so store some bits twice.
    """

    axes: Axes
    outputs: int

    @property
    def layout(self) -> Layout:
        """Tensors have the strides of images, rows and columns, and planes those of shares and tiles."""
        return {
            "table": ADDRESS,
            "number": ADDRESS,
            **dict.fromkeys(["tiles", "bands", "band"], NUMBER),
            **dict.fromkeys(["extents", "dilations", "counts", "input_strides", "product_strides"], [NUMBER] * 2),
            "x_strides": [NUMBER] * 3,
            "output_strides": [NUMBER] * (3 * self.outputs),
        }

    @property
    def entry_bytes(self) -> int:
        return (1 + self.outputs) * row_length(self.axes) * I32.itemsize

    def emit(self, module: Module, name: str) -> None:
        kernel = Kernel(module, name, self.layout)
        function, band = kernel.function, kernel.number("band")
        with function.loop(kernel.end, start=kernel.begin) as share:
            item = share * kernel.number("bands") + function.index(kernel.address("number").load(I32))
            first = (item * band).at_most(kernel.number("tiles") - band)
            height, width = kernel.numbers("counts")
            sizes, numbers = [axis.size for axis in self.axes], [first / width % height, first % width]
            axes = zip(sizes, kernel.numbers("extents"), kernel.numbers("dilations"), numbers, strict=True)
            down, across = (_Position(function, *axis) for axis in axes)
            image = function.variable(first / width / height)
            entries = kernel.address("table") + share * band * self.entry_bytes
            with function.loop(band) as tile:
                entry = entries + tile * self.entry_bytes
                for field, planes in ((IN_INPUTS, "input_strides"), (IN_PRODUCTS, "product_strides")):
                    share_bytes, tile_bytes = kernel.numbers(planes)
                    _store(entry, field, share * share_bytes + tile * tile_bytes)
                self._write_pixels(kernel, entry, image.get(), down, across)
                with function.when(across.advance()), function.when(down.advance()):
                    image.set(image.get() + 1)
        kernel.finish()

    def _write_pixels(self, kernel: Kernel, entry: Pointer, image: Vec, down: _Position, across: _Position) -> None:
        (top, rows), (left, columns) = down.pixels(), across.pixels()
        image_bytes, row_bytes, pixel_bytes = kernel.numbers("x_strides")
        _store(entry, CORNER, image * image_bytes + top * row_bytes + left * pixel_bytes)
        strides = kernel.numbers("output_strides")
        for output in range(self.outputs):
            image_bytes, row_bytes, pixel_bytes = strides[3 * output : 3 * output + 3]
            offsets = [image * image_bytes + row * row_bytes for row in rows]
            offsets += [column * pixel_bytes for column in columns]
            for field, offset in enumerate(offsets, start=(1 + output) * row_length(self.axes)):
                _store(entry, field, offset)


def _store(entry: Pointer, field: int, offset: Vec) -> None:
    (entry + field * I32.itemsize).store(offset.cast(I32))
