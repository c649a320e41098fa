"""The depthwise kernel: the order of a tile's products, and their code."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ulna.backends.cpu.depthwise.block import Block
from ulna.backends.cpu.depthwise.tile import Filter, Output, Product, Taps, Tile, products
from ulna.backends.cpu.kernels.tiled import Accumulator, Epilogue, EpilogueEmitter, Pixel, Walk, part_of_register
from ulna.codegen.formulas import is_slow
from ulna.jit.language import Module
from ulna.jit.values import Pointer, Vec
from ulna.native.kernel import NUMBER, Kernel, Layout
from ulna.records import record

_SLOW_REGISTERS = 4
"""A slow epilogue waits until this many registers of sums are finished, so that their instructions overlap."""


class Schedule(NamedTuple):
    """What stays in registers, and so the order of a tile's products. They come in batches."""

    slides: bool
    """If so, the inputs stay while the window slides along the row, and a batch finishes some pixels of one row.
    Otherwise the sums stay while the rows of inputs stream past, and a batch uses up some groups of taps."""
    together: int | None
    """How many pixels or groups a batch has. They share each load of the weights. With `None` the weights stay in
    registers too, and a batch is one pixel, or a whole row of groups."""

    def batches(self, tile: Tile) -> list[list[Product]]:
        by_taps = sorted(products(tile), key=lambda product: product.taps[::-1])
        groups = {taps: place for place, taps in enumerate(dict.fromkeys(product.taps for product in by_taps))}

        def batch(product: Product) -> tuple[int, ...]:
            if self.slides:  # the pixels that share a dilated window's inputs come one after another
                row, pixel = product.output
                turn, phase = divmod(pixel, tile.dilation)
                return phase, turn // (self.together or 1), row
            last_row, _ = product.taps[-1]
            return (groups[product.taps] // self.together,) if self.together else (last_row,)

        batches: dict[tuple[int, ...], list[Product]] = {}
        for product in by_taps:
            batches.setdefault(batch(product), []).append(product)
        return [batches[key] for key in sorted(batches)]


@record
class Depthwise:
    """`row_bytes` lie between the window's rows in x.

    A block's weights are the `excess` registers, and then `[filter][lane][depth]`.
    """

    tile: Tile
    block: Block
    schedule: Schedule
    filters: tuple[Filter, ...]
    excess: tuple[int, ...]
    """Where a weight is too large for a byte, a further product adds the rest. These are the registers of
    weights, counted among the filters', that have such a product."""
    column_bytes: int
    """Between the columns of x."""
    pixel_bytes: tuple[int, ...]
    """Between the tile's pixels in the output and each strided operand."""
    epilogue: Epilogue

    @property
    def layout(self) -> Layout:
        return {**Walk.layout(self.epilogue), "row_bytes": NUMBER}

    def emit(self, module: Module, name: str) -> None:
        kernel = Kernel(module, name, self.layout, self.epilogue.allow_fma)
        walk, row_bytes = Walk(kernel, self.epilogue, self.tile.height), kernel.number("row_bytes")
        with walk.items(), walk.tiles():
            _TileEmitter(self, walk, row_bytes).emit()
        kernel.finish()


class _TileEmitter:
    """The code for one tile. Each value is loaded or interleaved when it is first needed."""

    def __init__(self, spec: Depthwise, walk: Walk, row_bytes: Vec) -> None:
        target, block = walk.target, spec.block
        self._spec, self._walk, self._row_bytes, self._mac = spec, walk, row_bytes, block.mac
        self._lanes, self._parts = block.part_lanes(target), block.parts(target)
        # x86 runs short of loads first. On Neon, a load of two registers is cheaper than copying those that are kept.
        self._keeps_columns = not target.multiplies_lanes and target.registers > 16
        self._epilogue = EpilogueEmitter(
            walk, block.mac.accumulator, block.channels(), block.valid, self._keeps_columns
        )
        self._corner, self._weights_start = walk.x(0), walk.weights
        self._rows: dict[int, Pointer] = {}
        self._origins: dict[int, Pixel] = {}
        self._inputs: dict[tuple[int, int], Vec] = {}
        self._groups: dict[Taps, list[Vec]] = {}
        self._weights: dict[int, Vec] = {}
        self._biases: list[Vec] = []
        self._sums: dict[Output, list[Vec]] = {}

    def emit(self) -> None:
        spec = self._spec
        batches = spec.schedule.batches(spec.tile)
        remaining = Counter(product.output for batch in batches for product in batch)
        enough = _SLOW_REGISTERS if is_slow(spec.epilogue.expression) else 1
        for batch in batches:
            self._emit_batch(batch)
            remaining.subtract(product.output for product in batch)
            finished = [output for output in self._sums if not remaining[output]]
            if len(finished) * self._parts >= enough or batch is batches[-1]:
                self._finish(finished)

    def _emit_batch(self, batch: Sequence[Product]) -> None:
        slides, together = self._spec.schedule
        if together:
            self._weights.clear()
            batch = sorted(batch, key=lambda product: self._spec.filters.index(product.filter))
        # Left to itself LLVM would keep all the weights, put off the products, and spill. A store stops it as well.
        needs_fences = together and not slides
        if needs_fences:
            self._weights_start = self._weights_start.opaque()
        for product in batch:
            self._accumulate(product)
            if needs_fences:
                self._sums[product.output] = [part.opaque() for part in self._sums[product.output]]

    def _accumulate(self, product: Product) -> None:
        spec, target = self._spec, self._walk.target
        if product.taps not in self._groups:
            self._groups[product.taps] = spec.block.interleave([self._input(*tap) for tap in product.taps], target)
        if product.output not in self._sums:
            self._sums[product.output] = self._bias()
        sums, first = self._sums[product.output], spec.filters.index(product.filter) * self._parts
        for part, inputs in enumerate(self._groups[product.taps]):
            excess = [place for place, register in enumerate(spec.excess) if register == first + part]
            for place in (len(spec.excess) + first + part, *excess):
                sums[part] = target.multiply_add(self._mac, sums[part], inputs, self._weight(place))

    def _input(self, row: int, column: int) -> Vec:
        tile, column_bytes = self._spec.tile, self._spec.column_bytes
        if row not in self._rows:
            self._rows[row] = self._corner + self._row_bytes * row
        if (row, column) not in self._inputs:
            strip_bytes = tile.pixels * tile.steps[1] * column_bytes
            self._inputs[row, column] = self._spec.block.load(self._rows[row] + column * column_bytes, strip_bytes)
        return self._inputs[row, column]

    def _weight(self, place: int) -> Vec:
        if place not in self._weights:
            dtype, count = self._mac.w, len(self._spec.excess) + len(self._spec.filters) * self._parts
            lanes = self._lanes * self._mac.depth
            self._weights[place] = part_of_register(self._weights_start, dtype, place, lanes, count, dtype)
        return self._weights[place]

    def _bias(self) -> list[Vec]:
        if not (self._biases and self._keeps_columns):
            dtype, lanes = self._mac.accumulator, self._lanes
            places = (self._walk.columns + part * lanes * dtype.itemsize for part in range(self._parts))
            self._biases = [place.load(dtype, lanes) for place in places]
        return list(self._biases)

    def _pixel(self, row: int, pixel: int) -> Pixel:
        if row not in self._origins:
            self._origins[row] = self._walk.pixel(row)
        pairs = zip(self._origins[row], self._spec.pixel_bytes, strict=True)
        return tuple(origin + pixel * stride for origin, stride in pairs)

    def _finish(self, outputs: Sequence[Output]) -> None:
        registers, strips = [], range(self._spec.block.strips)
        for row, pixel in outputs:
            pixels = tuple(self._pixel(row, pixel + strip * self._spec.tile.pixels) for strip in strips)
            parts = enumerate(self._sums.pop((row, pixel)))
            registers += [Accumulator(sums, pixels, part * self._lanes) for part, sums in parts]
        self._epilogue.emit(registers, together=self._parts)
