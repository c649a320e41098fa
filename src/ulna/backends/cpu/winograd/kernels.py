"""The kernels before and after Winograd's matrix products, and the loop that takes bands through them all.

Both transforms work on one register of channels at a time. Their side towards the products is a plane for each point,
in row-major order, `plane_bytes` apart. Neighbouring taps of a tile are `row_bytes` and `pixel_bytes` apart in x.
"""

from collections.abc import Sequence
from itertools import accumulate, product

from ulna.backends.cpu.kernels.tiled import Accumulator, Epilogue, EpilogueEmitter, Walk
from ulna.backends.cpu.winograd.guard import Energies
from ulna.backends.cpu.winograd.tiling import CORNER, IN_INPUTS, IN_PRODUCTS, VERDICT, row_length
from ulna.backends.cpu.winograd.transforms import Axes, divided, evaluate, interpolate, transforms
from ulna.jit.language import Module
from ulna.jit.values import F32, I32, DType, Pointer, Vec
from ulna.native.kernel import ADDRESS, NUMBER, Kernel, Layout
from ulna.records import record

_MAX_RATIO, _MAX_RATIO_IN_BFLOAT16 = 16, 2
"""How much weaker than its tile a window may be. Its rounding error grows by up to this factor."""


class _Cursor:
    """Addresses a stride apart. Each is computed as it is asked for, so that it holds no register until then."""

    def __init__(self, start: Pointer, stride: Vec) -> None:
        self._next, self._stride = start, stride

    def take(self) -> Pointer:
        taken, self._next = self._next, self._next + self._stride
        return taken


@record
class WinogradInput:
    """An item is a tile of `tile_table`. In floats, it leaves its verdict there: whether `guard` finds it even."""

    dtype: DType
    stored: DType
    axes: Axes
    lanes: int
    pixel_bytes: int
    prefetches: int
    """Whether to ask for the next tile along. Its pixels are too far apart for the hardware to foresee."""

    @property
    def layout(self) -> Layout:
        addresses = ["x", "planes", "tile_table", *(["gains"] if self.dtype == F32 else [])]
        numbers = ["entry_bytes", "channels", "row_bytes", "plane_bytes"]
        return dict.fromkeys(addresses, ADDRESS) | dict.fromkeys(numbers, NUMBER)

    def emit(self, module: Module, name: str) -> None:
        kernel = Kernel(module, name, self.layout, allow_fma=True)
        function, channels = kernel.function, kernel.number("channels")
        row_bytes, plane_bytes = kernel.number("row_bytes"), kernel.number("plane_bytes")
        x, planes, tile_table = map(kernel.address, ("x", "planes", "tile_table"))
        with function.loop(kernel.end, start=kernel.begin) as tile:
            entry = tile_table + tile * kernel.number("entry_bytes")
            corner, place = (function.index((entry + 4 * field).load(I32)) for field in (CORNER, IN_INPUTS))
            energies = Energies(function, self.axes, self.lanes) if self.dtype == F32 else None
            with function.loop(channels, step=self.lanes) as unaligned:
                channel = unaligned.at_most(channels - self.lanes)  # the last register overlaps the one before
                rows = _Cursor(x + corner + channel * self.dtype.itemsize, row_bytes)
                self._transform(rows, _Cursor(planes + place + channel * self.stored.itemsize, plane_bytes), energies)
                if energies:
                    energies.end_register((kernel.address("gains") + channel * F32.itemsize).load(F32, self.lanes))
            if energies:
                is_even = energies.is_even(_MAX_RATIO if self.stored == F32 else _MAX_RATIO_IN_BFLOAT16)
                (entry + 4 * VERDICT).store(is_even.cast(I32))
        kernel.finish()

    def _transform(self, x: _Cursor, planes: _Cursor, energies: Energies | None) -> None:
        down, across = (transforms(axis, self.dtype != F32).inputs for axis in self.axes)
        rows, columns = [x.take() for _ in down], []
        if self.prefetches:
            for column, row in product(range(self.axes[1].size), rows):
                (row + (len(across) + column) * self.pixel_bytes).prefetch()
        for column in range(len(across)):
            pixels = [(row + column * self.pixel_bytes).load(self.dtype, self.lanes) for row in rows]
            if self.dtype.itemsize == 1:
                pixels = [pixel.cast(self.stored) for pixel in pixels]
            if energies:
                energies.add_column(column, pixels)
            columns.append(evaluate(down, pixels))
        for values in zip(*columns, strict=True):
            for value in evaluate(across, values):
                planes.take().store(value.cast(self.stored))


@record
class WinogradOutput:
    """The walk's x is the planes of products, and its tiles are those that `WinogradTiles` lists.

    In floats, a tile that isn't even is summed directly, from `image` and the walk's weights: the plain filters,
    `[tap, channel, output]`.
    """

    dtype: DType
    axes: Axes
    lanes: int
    epilogue: Epilogue

    @property
    def layout(self) -> Layout:
        layout = {**Walk.layout(self.epilogue), "plane_bytes": NUMBER}
        if self.dtype == F32:
            layout |= {"image": ADDRESS}
            layout |= dict.fromkeys(["channels", "row_bytes", "pixel_bytes", "filter_row_bytes"], NUMBER)
        return layout

    def emit(self, module: Module, name: str) -> None:
        kernel = Kernel(module, name, self.layout, self.epilogue.allow_fma)
        function = kernel.function
        walk, plane_bytes = Walk(kernel, self.epilogue, row_length(self.axes)), kernel.number("plane_bytes")
        with walk.items(), walk.tiles():
            sums = [function.variable(value) for value in self._interpolated(_Cursor(walk.x(IN_PRODUCTS), plane_bytes))]
            if self.dtype == F32:
                with function.when(walk.x_offset(VERDICT).equals(0)):
                    for variable, value in zip(sums, self._direct(walk), strict=True):
                        variable.set(value)
            self._finish(walk, [variable.get() for variable in sums])
        kernel.finish()

    def _interpolated(self, planes: _Cursor) -> list[Vec]:
        """The tile's sums, column by column."""
        down, across = (transforms(axis, self.dtype.kind == "i") for axis in self.axes)
        products = ([planes.take().load(self.dtype, self.lanes) for _ in across.inputs] for _ in down.inputs)
        rows = [interpolate(across.outputs, row) for row in products]
        sums = [value for column in zip(*rows, strict=True) for value in interpolate(down.outputs, column)]
        return [divided(value, down.excess * across.excess) for value in sums]

    def _direct(self, walk: Walk) -> list[Vec]:
        """The same sums, by the definition of convolution."""
        kernel, function, (down, across) = walk.kernel, walk.kernel.function, self.axes
        row_bytes, pixel_bytes = kernel.number("row_bytes"), kernel.number("pixel_bytes")
        channel_bytes, filter_row_bytes = kernel.number("channels") * F32.itemsize, kernel.number("filter_row_bytes")
        corner, filters = kernel.address("image") + walk.x_offset(CORNER), function.variable(walk.weights)
        outputs = list(product(range(across.size), range(down.size)))
        sums = [function.variable(function.constant(0, F32).spread(self.lanes)) for _ in outputs]
        with (
            function.loop(down.taps) as tap_row,
            function.loop(across.taps) as tap_column,
            function.loop(channel_bytes, step=F32.itemsize) as channel,
        ):
            first = corner + tap_row * row_bytes + tap_column * pixel_bytes + channel
            rows = list(accumulate([row_bytes] * (down.size - 1), Pointer.__add__, initial=first))
            weights = filters.get().load(F32, self.lanes)
            filters.set(filters.get() + filter_row_bytes)
            for (column, row), accumulator in zip(outputs, sums, strict=True):
                accumulator.set(weights * (rows[row] + pixel_bytes * column).load(F32) + accumulator.get())
        return [accumulator.get() for accumulator in sums]

    def _finish(self, walk: Walk, sums: Sequence[Vec]) -> None:
        """Pixels are stored in order, which `WinogradTiles` relies on."""
        height, width = (axis.size for axis in self.axes)
        emitter = EpilogueEmitter(walk, self.dtype, range(self.lanes), self.lanes)
        bias, rows = walk.columns.load(self.dtype, self.lanes), [walk.pixel(row) for row in range(height)]
        together = height if height > 1 else width  # a column at a time, unless that is a single pixel
        for first in range(0, len(sums), together):
            numbers = range(first, first + together)
            pixels = [walk.pixel(height + n // height, rows[n % height]) for n in numbers]
            emitter.emit([Accumulator(sums[n] + bias, (pixel,), 0) for n, pixel in zip(numbers, pixels, strict=True)])
