"""The usual microkernel: a vector of channels in each accumulator, and x broadcast across the lanes.

Each K iteration adds the outer product of a column of x and a row of the weights. For a tile of 2 rows × 2 vectors:

                 w[k, 0:16]   w[k, 16:32]
    x[0, k]  ×    sum 0,0      sum 0,1         2 + 2 loads feed 2 × 2 instructions,
    x[1, k]  ×    sum 1,0      sum 1,1         so larger tiles load less for each product

With a dot-product instruction, `k` stands for `mac.depth` neighbouring elements, which are broadcast as one word.
That covers float32, float64, half precision, and 8 and 16 bits. The other microkernels of this shape extend this one.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import chain
from typing import ClassVar, Self, TypeAlias

from ulna.backends.cpu.kernels.tiled import (
    Accumulator,
    Epilogue,
    EpilogueEmitter,
    Walk,
    part_of_register,
    registers_narrowed_together,
)
from ulna.backends.cpu.lower.lowering import Lowering
from ulna.backends.cpu.matmul.microkernel import (
    FMA_LATENCY,
    Accumulators,
    Block,
    Microkernel,
    Tile,
    Trip,
    Weights,
    Work,
)
from ulna.backends.cpu.matmul.problem import Problem
from ulna.extents import surely_at_least
from ulna.jit.targets import Mac, Target
from ulna.jit.targets.portable import SEGMENT, pack_order
from ulna.jit.values import I8, I16, I32, DType, Pointer, Vec
from ulna.records import record

XFactor: TypeAlias = Callable[[int, int], Vec]
"""From a trip's K iteration and a row of accumulators to the register of x that they multiply by."""

_MAX_UNROLL = 4
_SMALL_TILE = 12
"""With no more accumulators than this, the loop's own instructions count, and it is unrolled further."""
_TILE_OVERHEAD_CYCLES = 8
_FEW_ACCUMULATORS = 4
"""So few can't keep the multipliers busy."""
_SHORT_RUN = 16
"""In K iterations."""


def narrowing_order(epilogue: Epilogue, lanes: int, width: int, valid: int) -> tuple[int, ...]:
    """An order for a block's channels that saves the epilogue a shuffle.

    The instructions that narrow results interleave their operands' segments. Channels that start in the inverse order
    end in the natural one. A dense operand would have to be shuffled to match, which would cost as much again.
    """
    registers = registers_narrowed_together(epilogue.expression)
    if registers == 1 or width % (registers * lanes) or valid < width or epilogue.has_dense_operand:
        return tuple(range(width))
    sources = pack_order(lanes, I32)
    if registers == 4:
        words = sources + [lane + 2 * lanes for lane in sources]
        sources = [words[lane] for lane in pack_order(2 * lanes, I16)]
    inverse = sorted(range(len(sources)), key=sources.__getitem__)
    return tuple(first + lane for first in range(0, width, len(inverse)) for lane in inverse)


def k_unroll(target: Target, mac: Mac, tile: Tile) -> int:
    """How many K iterations make one trip."""
    if target.multiplies_lanes:  # one load brings a register's worth of each row
        return max(SEGMENT // (mac.depth * mac.x.itemsize), 1)
    accumulators = tile.rows * tile.channels // target.lanes(mac.accumulator)
    return _MAX_UNROLL if surely_at_least(_SMALL_TILE, accumulators) else _MAX_UNROLL // 2


def has_lane_dots(target: Target, mac: Mac) -> bool:
    """Whether this is Arm's 8-bit dot product, which has a microkernel of its own."""
    return target.multiplies_lanes and mac.depth == 4 and mac.rows == 1


@record
class OuterProduct(Microkernel):
    stored: DType
    """The type of the weights in memory. They are widened to the instruction's as they are loaded."""
    is_one_trip: bool
    """Whether a trip takes all of K, so that there is no loop."""

    max_vectors: ClassVar[int] = 8
    has_spare_registers: ClassVar[bool] = False
    """For `EpilogueEmitter`."""

    @classmethod
    def applies(cls, lowering: Lowering, problem: Problem) -> bool:
        mac = problem.mac
        is_usual = mac.rows == 1 and not mac.paired and not has_lane_dots(lowering.target, mac)
        return problem.has_constant_weights and is_usual

    @classmethod
    def _fits(cls, target: Target, mac: Mac, rows: int, vectors: int) -> bool:
        """Beside the accumulators, one factor stays in registers and the other streams past it."""
        if target.multiplies_lanes:
            if mac.x.itemsize == 2 and rows > 8:  # only half of the registers can lend a 16-bit lane
                return False
            held, streaming = rows, 1 + mac.rows
        else:
            held = vectors if rows > 1 else 0  # a single row uses each weight once
            streaming = 1 if target.accumulates(mac) else 2  # a separate multiplication needs room for its result
        return rows * vectors + held + streaming <= target.registers

    @classmethod
    def _iteration_cycles(cls, target: Target, mac: Mac, rows: int, vectors: int) -> float:
        """Two products and two loads can start in a cycle. The small terms are fitted to measurements."""
        loads = vectors + (rows / 4 if target.multiplies_lanes else rows)
        latency = FMA_LATENCY if target.accumulates(mac) else 0
        return max(rows * vectors / 2, loads / 2, latency) + 0.1 * loads + 0.15 * vectors

    @classmethod
    def tiles(cls, target: Target, mac: Mac, work: Work) -> Iterator[Tile]:
        lanes, iterations = target.lanes(mac.accumulator), work.iterations(mac.depth)
        tallest = min(target.pointer_registers, work.rows + mac.rows - 1)
        widest = min(cls.max_vectors, -(-work.channels // lanes))
        for rows in range(mac.rows, tallest + 1, mac.rows):
            for vectors in range(1, widest + 1):
                if cls._fits(target, mac, rows, vectors):
                    products = iterations * cls._iteration_cycles(target, mac, rows, vectors)
                    cycles = products + rows * vectors * work.epilogue_cycles + rows + _TILE_OVERHEAD_CYCLES
                    count = -(-work.rows // rows) * -(-work.channels // (vectors * lanes))
                    yield Tile(count * cycles, rows, vectors * lanes)

    @classmethod
    def _unrolls(cls, target: Target, problem: Problem, tile: Tile) -> tuple[int, ...]:
        """The K iterations in a trip of the main loop, and of the remainder's loop if there is one.

        Remainders are added last. So with several runs, or a sum in segments, the size of the remainder decides the
        order of additions, and must not depend on the tile.
        """
        iterations, unroll = problem.runs.iterations(problem.mac.depth), k_unroll(target, problem.mac, tile)
        is_short_window = problem.runs.count > 1 and iterations < _SHORT_RUN and iterations % _MAX_UNROLL
        if is_short_window and not target.multiplies_lanes:  # in one trip, neighbouring windows share their loads
            return (iterations,)
        decides_order = problem.runs.count > 1 or problem.is_long_sum
        multiple = _MAX_UNROLL if decides_order and not target.multiplies_lanes else unroll
        shortest_split = unroll if target.multiplies_lanes else 2 * multiple
        if iterations < shortest_split:
            return (iterations,) if iterations % unroll else (unroll,)
        remainder = iterations % multiple
        return (unroll, remainder) if remainder else (unroll,)

    @classmethod
    def _spans(cls, target: Target, problem: Problem, tile: Tile) -> tuple[int, ...]:
        return tuple(unroll * problem.mac.depth for unroll in cls._unrolls(target, problem, tile))

    @classmethod
    def for_tile(cls, lowering: Lowering, problem: Problem, tile: Tile, epilogue: Epilogue) -> Self:
        target, mac, valid = lowering.target, problem.mac, min(tile.channels, problem.channels)
        order = narrowing_order(epilogue, target.lanes(mac.accumulator), tile.channels, valid)
        # One tile reads each weight once, so fewer bytes are faster.
        waits_on_memory = lowering.shares_weights or surely_at_least(tile.rows, problem.rows)
        stored = I8 if problem.constant_weights.fits_bytes and waits_on_memory else mac.w
        runs, spans = problem.runs, cls._spans(target, problem, tile)
        would_spill = target.multiplies_lanes and mac.depth == 1  # without a loop, LLVM loads too far ahead
        is_one_trip = runs.count == 1 and runs.length <= spans[0] and not would_spill
        return cls(mac, tile.rows, order, valid, spans, stored, is_one_trip)

    def pack_weights(self, lowering: Lowering, problem: Problem) -> Weights:
        return self._packed(lowering, problem, self.mac.depth, self.stored)

    def _iteration_bytes(self, walk: Walk) -> Vec | int:
        """From one K iteration's weights to the next's."""
        return len(self.order) * self.mac.depth * self.stored.itemsize

    def open_block(self, walk: Walk) -> Block:
        return Block(walk.weights, []) if self.is_one_trip else super().open_block(walk)

    @property
    def result_type(self) -> DType:
        """Of the tile's accumulators, and so of the bias."""
        return self.mac.accumulator

    def start_tile(self, walk: Walk) -> list[list[Vec]]:
        dtype = self.result_type
        lanes = walk.target.lanes(dtype)
        firsts = range(0, len(self.lane_channels), lanes)
        biases = [(walk.columns + first * dtype.itemsize).load(dtype, lanes) for first in firsts]
        return [biases] * (self.rows // self.mac.rows)

    def _x_factor(self, target: Target, xs: Sequence[Pointer], unroll: int) -> XFactor:
        mac, lanes = self.mac, target.lanes(self.mac.accumulator)
        unit = mac.x if mac.depth == 1 else I32
        if target.multiplies_lanes:  # LLVM folds this shuffle into the instruction
            held = [x.load(unit, unroll) for x in xs]
            return lambda iteration, row: held[row].shuffle([iteration] * lanes).bitcast(mac.x)
        return lambda iteration, row: (xs[row] + iteration * unit.itemsize).load(unit).spread(lanes).bitcast(mac.x)

    def _w_factor(self, weights: Pointer, elements: int, vectors: int, vector: int) -> Vec:
        """One of an iteration's `vectors` registers, each of so many `elements`."""
        return part_of_register(weights, self.stored, vector, elements, vectors, self.mac.w)

    def accumulate(self, walk: Walk, trip: Trip, accumulators: Accumulators) -> Pointer:
        """Integers add in any order. So a few accumulators start each trip from zero, and trips overlap."""
        is_vnni = self.mac.accumulator == I32 and walk.target.accumulates(self.mac) and not walk.target.multiplies_lanes
        if not is_vnni or self.is_one_trip or sum(map(len, accumulators)) > _FEW_ACCUMULATORS:
            return self._add_trip(walk, trip, accumulators)
        function = walk.kernel.function
        zeros = function.constant(0, I32).spread(walk.target.lanes(I32))
        subtotals = [[function.variable(zeros) for _ in row] for row in accumulators]
        end = self._add_trip(walk, trip, subtotals)
        for total, subtotal in zip(chain(*accumulators), chain(*subtotals), strict=True):
            total.set(total.get() + subtotal.get().opaque())
        return end

    def _add_trip(self, walk: Walk, trip: Trip, accumulators: Accumulators) -> Pointer:
        target, mac, weights = walk.target, self.mac, trip.weights
        unroll, elements = trip.span // mac.depth, target.lanes(mac.accumulator) * mac.depth // mac.rows
        rows, vectors = range(len(accumulators)), range(len(accumulators[0]))
        # The factor that varies in the inner loop stays in registers, and the other streams past it.
        if target.multiplies_lanes or len(rows) == 1:
            places = [(row, vector) for vector in vectors for row in rows]
        else:
            places = [(row, vector) for row in rows for vector in vectors]
        x_factor = self._x_factor(target, trip.xs, unroll)
        for iteration in range(unroll):
            # Each factor is loaded where it is first needed, since LLVM keeps to this order.
            x_of = cache(partial(x_factor, iteration))
            w_of = cache(partial(self._w_factor, weights, elements, len(vectors)))
            for row, vector in places:
                w, x, accumulator = w_of(vector), x_of(row), accumulators[row][vector]
                accumulator.set(target.multiply_add(mac, accumulator.get(), x, w))
            weights += self._iteration_bytes(walk)
        return weights

    def finish_tile(self, walk: Walk, sums: list[list[Vec]]) -> None:
        lanes, pixels = sums[0][0].lanes, [walk.pixel(row) for row in range(self.rows)]
        registers = [
            Accumulator(vector, (pixel,), number * lanes)
            for pixel, row in zip(pixels, sums, strict=True)
            for number, vector in enumerate(row)
        ]
        # `narrowing_order` mixes the channels of 1, 2 or 4 registers.
        together = next(count for count in (1, 2, 4) if max(self.order[: count * lanes]) < count * lanes)
        self._emitter(walk).emit(registers, together)

    def _emitter(self, walk: Walk) -> EpilogueEmitter:
        channels, has_spare = self.lane_channels, self.has_spare_registers
        return EpilogueEmitter(walk, self.result_type, channels, self.valid, has_spare_registers=has_spare)
