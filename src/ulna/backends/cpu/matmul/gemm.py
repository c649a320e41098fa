"""The matrix kernel: the loops over blocks, tiles and K, around a microkernel."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from ulna.backends.cpu.kernels.tiled import Epilogue, Spacing, Walk
from ulna.backends.cpu.matmul import outliers
from ulna.backends.cpu.matmul.microkernel import Accumulators, Block, KLoop, Microkernel, Trip
from ulna.jit.language import Function, Module, Variable
from ulna.jit.values import I32, Pointer, Vec
from ulna.native.kernel import NUMBER, Kernel, Layout
from ulna.records import record

CACHE_LINE = 64
_UNROLLED_PREFETCHES = 32
_SEGMENT_TERMS = 240
"""A multiple of every K unroll that depends on the tile, so that segments end in the same places for all tiles."""


class _Subtotals:
    """A float sum's error grows with its length, so a long one is added up in segments. Their total is on the stack."""

    def __init__(self, function: Function, accumulators: Accumulators) -> None:
        self._function, self._accumulators = function, accumulators
        like, width = accumulators[0][0].like, len(accumulators[0])
        self._zeros = like.constant(0).spread(like.lanes)
        start = function.stack(len(accumulators) * width * like.nbytes, like.nbytes)
        self._places = [[start + (r * width + c) * like.nbytes for c in range(width)] for r in range(len(accumulators))]
        self._move([[accumulator.get() for accumulator in row] for row in accumulators])

    def sums(self) -> list[list[Vec]]:
        """Of the segments so far and the accumulators."""
        dtype, lanes = self._zeros.dtype, self._zeros.lanes
        return [
            [place.load(dtype, lanes) + accumulator.get() for place, accumulator in zip(places, row, strict=True)]
            for places, row in zip(self._places, self._accumulators, strict=True)
        ]

    def _move(self, sums: list[list[Vec]]) -> None:
        for places, values, row in zip(self._places, sums, self._accumulators, strict=True):
            for place, value, accumulator in zip(places, values, row, strict=True):
                place.store(value)
                accumulator.set(self._zeros)

    @contextmanager
    def segments(self, loop: KLoop, trips: int) -> Iterator[KLoop]:
        """Loop over the parts of `loop` that have so many `trips`."""
        with self._function.loop(loop.table_bytes, step=4 * trips) as first:
            yield KLoop(loop.span, loop.offsets + first, (loop.table_bytes - first).at_most(4 * trips))
            self._move(self.sums())


@record
class Gemm:
    microkernel: Microkernel
    prefetched_lines: int
    """How many cache lines of later weights each trip asks for, before it moves on by `prefetch_stride`."""
    adds_in_segments: int
    has_outliers: bool
    spacings: tuple[Spacing, ...]
    epilogue: Epilogue

    @property
    def name(self) -> str:
        return self.microkernel.name

    @property
    def layout(self) -> Layout:
        return {
            **Walk.layout(self.epilogue),
            **self.microkernel.layout,
            **(outliers.LAYOUT if self.has_outliers else {}),
            "prefetch_distance": NUMBER,
            "prefetch_stride": NUMBER,
        }

    def emit(self, module: Module, name: str) -> None:
        kernel, microkernel = Kernel(module, name, self.layout, self.epilogue.allow_fma), self.microkernel
        kernel.load_arguments()
        walk = Walk(kernel, self.epilogue, microkernel.rows, self.spacings)
        with microkernel.mode(kernel.function), walk.items():
            block = microkernel.open_block(walk)
            prefetched = kernel.function.variable(block.weights + kernel.number("prefetch_distance"))
            with walk.tiles():
                self._tile(walk, block, prefetched)
        kernel.finish()

    def _prefetch(self, kernel: Kernel, prefetched: Variable[Pointer]) -> None:
        start, stride = prefetched.get(), kernel.number("prefetch_stride")
        if self.prefetched_lines > _UNROLLED_PREFETCHES:
            with kernel.function.loop(stride, step=CACHE_LINE) as offset:
                (start + offset).prefetch()
        else:
            for line in range(self.prefetched_lines):
                (start + line * CACHE_LINE).prefetch()
        prefetched.set(start + stride)

    def _tile(self, walk: Walk, block: Block, prefetched: Variable[Pointer]) -> None:
        function, microkernel = walk.kernel.function, self.microkernel
        spacing = self.spacings[0] if self.spacings else Spacing()
        listed = [walk.x(row) for row in range(0, microkernel.rows, spacing.rows)]
        accumulators = [[function.variable(first) for first in row] for row in microkernel.start_tile(walk)]
        weights = function.variable(block.weights)

        def add_trip(span: int, offset: Vec, own_weights: Pointer) -> Pointer:
            starts = [row + offset for row in listed]  # the constants come last, so that loads can take them in
            xs = [start + row * spacing.stride for start in starts for row in range(spacing.rows)]
            return microkernel.accumulate(walk, Trip(span, offset, xs, own_weights), accumulators)

        def run(loop: KLoop) -> None:
            with function.loop(0, start=-loop.table_bytes, step=4) as entry:  # counting up to zero needs no comparison
                offset = function.index((loop.offsets + loop.table_bytes + entry).load(I32))
                if self.prefetched_lines:
                    self._prefetch(walk.kernel, prefetched)
                weights.set(add_trip(loop.span, offset, weights.get()))

        if self.has_outliers:
            outliers.for_each_trip(walk, partial(add_trip, microkernel.mac.depth))
        if not block.loops:
            add_trip(microkernel.spans[0], function.index(0), block.weights)
        if self.adds_in_segments:
            subtotals = _Subtotals(function, accumulators)
            main, *remainder = block.loops
            with subtotals.segments(main, _SEGMENT_TERMS // microkernel.terms_per_trip) as segment:
                run(segment)
            for loop in remainder:
                run(loop)
            sums = subtotals.sums()
        else:
            for loop in block.loops:
                run(loop)
            sums = [[accumulator.get() for accumulator in row] for row in accumulators]
        microkernel.finish_tile(walk, sums)
