"""The sparse kernel. To its `Walk`, a tile is one vector of pixels and a chunk is a panel."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from operator import add
from typing import ClassVar, Generic, NamedTuple

import numpy as np

from ulna.backends.cpu.kernels.reduction import across_lanes
from ulna.backends.cpu.kernels.tiled import Accumulator, Epilogue, EpilogueEmitter, Walk
from ulna.backends.cpu.kernels.transpose import transposed_squares
from ulna.backends.cpu.matmul.sparse.packing import OFFSET_BYTES, WEIGHT_BYTES, trip_bytes
from ulna.jit.language import Module
from ulna.jit.targets import Mac
from ulna.jit.values import BOOL, F32, I32, U16, Pointer, Vec, join
from ulna.native.kernel import ADDRESS, NUMBER, Kernel, Layout
from ulna.native.steps import Word
from ulna.records import record

_PREFETCH_DISTANCE = 512


class Task(IntEnum):
    FILL = 0
    """Transpose part of one run of x into the panel."""
    MULTIPLY = 1
    """The panel by a range's lists."""
    STORE = 2
    """Finish a block of channels."""


class Stage(NamedTuple, Generic[Word]):
    """What is done for one block of the walk. It is a row of int32 in a table."""

    task: Word
    first: Word
    """The first row that is filled, the slice's start along K, or the first row of sums that is stored."""
    rows: Word
    """How many rows of the panel are filled or multiplied."""
    weight_bytes: Word


@record
class SparseGemm:
    """An item is a share of the walk's items. Each has its own scratch memory."""

    vectors: int
    last_vectors: int
    """In a panel, and in the last one."""
    lists: int
    x_block: int
    y_block: int
    epilogue: Epilogue

    name: ClassVar[str] = "gemm_sparse"

    @property
    def layout(self) -> Layout:
        """`shares` has the first of each one's items."""
        tables = dict.fromkeys(("stages", "shares", "scratch"), ADDRESS)
        return {**Walk.layout(self.epilogue), **tables, "scratch_bytes": NUMBER, "slice_length": NUMBER}

    def scratch_rows(self, slice_length: int, channels: int) -> int:
        """In order: room for a block that overlaps the slice before, the panel, its zeros, and the sums."""
        return self.x_block + slice_length + 1 + channels + -channels % self.lists

    def emit(self, module: Module, name: str) -> None:
        kernel = Kernel(module, name, self.layout, self.epilogue.allow_fma)
        _Emitter(self, kernel).emit()
        kernel.finish()


class _Emitter:
    def __init__(self, spec: SparseGemm, kernel: Kernel) -> None:
        self._spec, self._kernel, self._function = spec, kernel, kernel.function
        target = kernel.function.target
        self._lanes, self._vector_bytes = target.lanes(F32), target.vector_bytes
        self._row_bytes = spec.vectors * target.vector_bytes
        self._zeros = kernel.function.constant(0, F32).spread(self._lanes)
        self._panel = kernel.address("scratch") + kernel.begin * kernel.number("scratch_bytes")
        self._panel += spec.x_block * self._row_bytes
        kernel.begin, kernel.end = (self._word(kernel.address("shares"), n) for n in (kernel.begin, kernel.end))
        self._walk = Walk(kernel, spec.epilogue, self._lanes)

    def _word(self, table: Pointer, position: Vec | int) -> Vec:
        return self._function.index((table + position * 4).load(I32))

    def _vector(self, row: Pointer, number: int) -> Pointer:
        return row + number * self._vector_bytes

    def emit(self) -> None:
        spec, kernel, function, walk = self._spec, self._kernel, self._function, self._walk
        for number in range(spec.vectors):
            self._vector(self._sums() + -self._row_bytes, number).store(self._zeros)
        is_finite = function.variable(function.constant(True, BOOL))
        with walk.items():
            words = kernel.address("stages") + walk.block * (4 * len(Stage._fields))
            stage = Stage(*(self._word(words, field) for field in range(len(Stage._fields))))
            with function.when(stage.task.equals(Task.FILL)):
                is_finite.set((is_finite.get() | stage.first.equals(0)) & self._fill_panel(stage))
            with function.when(stage.task.equals(Task.MULTIPLY)):
                for vectors in dict.fromkeys((spec.vectors, spec.last_vectors)):
                    with function.when(walk.tile_count.equals(vectors)):
                        self._multiply(stage, vectors)
                with function.when(~is_finite.get()):
                    self._multiply_by_zeros(stage)
            with function.when(stage.task.equals(Task.STORE)):
                self._store(self._sums() + stage.first * self._row_bytes)

    def _sums(self) -> Pointer:
        return self._panel + (self._kernel.number("slice_length") + 1) * self._row_bytes

    @contextmanager
    def _each_bundle(self, stage: Stage[Vec]) -> Iterator[tuple[Vec, Vec]]:
        """Loop over a stage's bundles, giving the offsets of each one's header and end among the walk's weights."""
        function, lists = self._function, self._spec.lists
        header = function.variable(function.index(0))
        with function.forever() as stop_if:
            start = header.get()
            end = start + trip_bytes(lists) + self._word(self._walk.weights + start + lists * OFFSET_BYTES, 0)
            yield start, end
            header.set(end)
            stop_if(end >= stage.weight_bytes)

    def _short_words(self, start: Pointer) -> list[Vec]:
        """A header's channels or a trip's offsets. A load of integers delays those of vectors, so there is just one."""
        lists = self._spec.lists
        together = start.load(np.dtype(f"u{lists * OFFSET_BYTES}"))
        return [self._function.index(together >> 16 * number & 0xFFFF) for number in range(lists)]

    @contextmanager
    def _each_vector(self, rows: Pointer) -> Iterator[Pointer]:
        """Loop over the panel's tiles, giving each one's place in the first of some `rows`."""
        place = self._function.variable(rows)
        with self._walk.tiles():
            yield place.get()
            place.set(self._vector(place.get(), 1))

    def _fill_panel(self, stage: Stage[Vec]) -> Vec:
        """The result is true only if all that it reads is finite."""
        function, walk, width = self._function, self._walk, self._spec.x_block
        total = function.variable(self._zeros)  # it can overflow too, which only costs time
        start = self._panel + stage.first * self._row_bytes
        with self._each_vector(start) as place, function.loop(stage.rows, step=width) as next_row:
            row = next_row.at_most(stage.rows - width)
            pixels = [(walk.x(pixel) + row * F32.itemsize).load(F32, width) for pixel in range(self._lanes)]
            registers = [join(pixels[first::width]) for first in range(width)]
            total.set(total.get() + _sum(registers))
            for number, register in enumerate(transposed_squares(registers)):
                (place + row * self._row_bytes + number * self._row_bytes).store(register)
        return across_lanes(total.get() * 0, add).equals(0)

    def _multiply(self, stage: Stage[Vec], vectors: int) -> None:
        function, walk, lists, lanes = self._function, self._walk, self._spec.lists, self._lanes
        sums = self._sums()
        with self._each_bundle(stage) as (header, end):
            accumulators = [[function.variable(self._zeros) for _ in range(vectors)] for _ in range(lists)]
            with function.loop(0, start=header + trip_bytes(lists) - end, step=trip_bytes(lists)) as offset:
                trip = walk.weights + end + offset
                (trip + _PREFETCH_DISTANCE).prefetch()
                for number, (row, own) in enumerate(zip(self._short_words(trip), accumulators, strict=True)):
                    weight = (trip + (lists * OFFSET_BYTES + number * WEIGHT_BYTES)).load(F32).spread(lanes)
                    x = (self._panel + row).opaque()  # or each load would add the two again
                    for vector, accumulator in enumerate(own):
                        factor = self._vector(x, vector).load(F32, lanes)
                        accumulator.set(walk.target.multiply_add(Mac.plain(F32), accumulator.get(), factor, weight))
            rows = [sums + channel * self._row_bytes for channel in self._short_words(walk.weights + header)]
            places = [self._vector(row, vector) for row in rows for vector in range(vectors)]
            results = [accumulator.get() for own in accumulators for accumulator in own]
            with function.when(stage.first.equals(0)):
                for place, result in zip(places, results, strict=True):
                    place.store(result)
            with function.when(stage.first > 0):
                for place, result in zip(places, results, strict=True):
                    place.store(place.load(F32, lanes) + result)

    def _multiply_by_zeros(self, stage: Stage[Vec]) -> None:
        """Add zero times each row of the panel that a channel's list leaves out."""
        function, lists, lanes = self._function, self._spec.lists, self._lanes
        with self._each_bundle(stage) as (header, end), function.loop(lists) as number:
            own = self._walk.weights + number * OFFSET_BYTES
            sums = self._sums() + function.index((own + header).load(U16)) * self._row_bytes
            trip = function.variable(header + trip_bytes(lists))
            with function.loop(stage.rows * self._row_bytes, step=self._row_bytes) as row:
                is_listed = function.index((own + trip.get()).load(U16)).equals(row)
                with function.when(is_listed):
                    trip.set((trip.get() + trip_bytes(lists)).at_most(end - trip_bytes(lists)))
                with function.when(~is_listed), function.loop(self._row_bytes, step=self._vector_bytes) as vector:
                    x = (self._panel + row + vector).load(F32, lanes)
                    (sums + vector).store((sums + vector).load(F32, lanes) + x * 0)

    def _store(self, sums: Pointer) -> None:
        walk, width, lanes = self._walk, self._spec.y_block, self._lanes
        bias = walk.columns.load(F32, lanes)
        with self._each_vector(sums) as place:
            vectors = transposed_squares(
                [(place + channel * self._row_bytes).load(F32, lanes) for channel in range(width)]
            )
            epilogue = EpilogueEmitter(walk, F32, lane_channels(width, lanes), width)
            for first, vector in enumerate(vectors):
                epilogue.emit([Accumulator(vector + bias, tuple(map(walk.pixel, range(first, lanes, width))), 0)])


def lane_channels(width: int, lanes: int) -> tuple[int, ...]:
    """In a register of results, which holds a block of `width` channels for one or more pixels."""
    return tuple(range(width)) * (lanes // width)


def _sum(vectors: Sequence[Vec]) -> Vec:
    """Pairwise, so that the additions don't wait for each other."""
    half = len(vectors) // 2
    return _sum(vectors[:half]) + _sum(vectors[half:]) if half else vectors[0]
