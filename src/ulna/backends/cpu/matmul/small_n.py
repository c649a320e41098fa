"""The microkernel for few output channels, where a vector of channels would be mostly padding.

Its lanes run along K instead. Each row and channel has an accumulator of its own, whose lanes are added up at the end:

    x[row, 0:16] * w[0:16, channel]  +  x[row, 16:32] * w[16:32, channel]  +  ...   ->   sum of the 16 lanes

The weights are packed as for a dot product that is a whole register deep.
"""

from collections.abc import Iterator, Sequence
from typing import ClassVar, Self

from ulna.backends.cpu.kernels.tiled import Accumulator, Epilogue, EpilogueEmitter, Walk
from ulna.backends.cpu.lower.lowering import Lowering
from ulna.backends.cpu.matmul.microkernel import (
    FMA_LATENCY,
    Accumulators,
    Microkernel,
    Tile,
    Trip,
    Weights,
    Work,
    in_order,
    may_reorder,
)
from ulna.backends.cpu.matmul.problem import Problem
from ulna.extents import deferred, surely_at_least
from ulna.jit.targets import Mac, Target
from ulna.jit.targets.portable import SEGMENT
from ulna.jit.values import Pointer, Vec
from ulna.records import record

_MAX_BLOCK_CHANNELS = 4
_MAX_VECTORS_OF_CHANNELS = 4
"""A layer that is any wider fills its vectors well enough."""


def _slots(channels: int) -> int:
    """The lanes that each row takes in a register of results: the next power of two."""
    return 1 << (channels - 1).bit_length()


def _slot_channels(channels: int, lanes: int) -> tuple[int, ...]:
    return tuple(lane % _slots(channels) for lane in range(lanes))


def _lane_sums(vectors: Sequence[Vec]) -> Vec:
    """One register whose lane `i` is the sum of the lanes of `vectors[i]`. There are as many vectors as lanes.

    Each round halves their number, as `[a0 a1 a2 a3], [b0 b1 b2 b3] -> [a0+a1 a2+a3 b0+b1 b2+b3]` does. Shuffles
    within a segment are the cheapest, so the first rounds add neighbouring lanes, and the last neighbouring segments.
    """
    lanes, segment = vectors[0].lanes, SEGMENT // vectors[0].dtype.itemsize
    while len(vectors) > 1:
        is_within_segments = lanes // len(vectors) < segment
        grain, reach = (1, segment) if is_within_segments else (segment, lanes)
        firsts = [
            operand + start + pair + lane
            for start in range(0, lanes, reach)
            for operand in (0, lanes)
            for pair in range(0, reach, 2 * grain)
            for lane in range(grain)
        ]
        seconds = [lane + grain for lane in firsts]
        neighbours = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [left.shuffle(firsts, right) + left.shuffle(seconds, right) for left, right in neighbours]
    return vectors[0]


@record
class SmallN(Microkernel):
    lanes: int

    name: ClassVar[str] = "gemm_small_n"
    margin: ClassVar[float] = 1 / 0.9

    @classmethod
    def applies(cls, lowering: Lowering, problem: Problem) -> bool:
        target, mac = lowering.target, problem.mac
        is_plain = mac.rows == 1 and not mac.paired
        is_narrow = surely_at_least(_MAX_VECTORS_OF_CHANNELS * target.lanes(mac.accumulator), problem.channels)
        return problem.has_constant_weights and is_plain and is_narrow and may_reorder(lowering, problem)

    @classmethod
    def _lanes(cls, target: Target, mac: Mac) -> int:
        return target.lanes(mac.accumulator)

    @classmethod
    def tiles(cls, target: Target, mac: Mac, work: Work) -> Iterator[Tile]:
        lanes, latency = target.lanes(mac.accumulator), FMA_LATENCY if target.accumulates(mac) else 0
        iterations = work.iterations(lanes * mac.depth)
        for channels in range(1, min(_MAX_BLOCK_CHANNELS, work.channels, lanes) + 1):
            fitting = (target.registers - 2) // channels - 1  # beside the weights, x and a spare
            for rows in range(1, min(target.pointer_registers, work.rows, fitting) + 1):
                loads = rows + channels
                iteration = max(rows * channels / 2, (loads + 1) / 2, latency) + 0.1 * loads
                results = -(-rows * _slots(channels) // lanes)
                ending = results * (1.5 * lanes + work.epilogue_cycles) + rows * 2 + 8
                count = -(-work.rows // rows) * -(-work.channels // channels)
                yield Tile(count * (iterations * iteration + ending), rows, channels)

    @classmethod
    def for_tile(cls, lowering: Lowering, problem: Problem, tile: Tile, epilogue: Epilogue) -> Self:
        lanes, length = cls._lanes(lowering.target, problem.mac), problem.runs.length
        register = lanes * problem.mac.depth
        spans = (register, length % register) if length > register and length % register else (min(register, length),)
        return cls(problem.mac, tile.rows, in_order(tile.channels), tile.channels, spans, lanes)

    @property
    def lane_channels(self) -> tuple[int, ...]:
        return deferred(_slot_channels, self.valid, self.lanes)

    @property
    def terms_per_trip(self) -> int:
        return 1

    def pack_weights(self, lowering: Lowering, problem: Problem) -> Weights:
        """Its blocks are too narrow to be worth prefetching."""
        return self._packed(lowering, problem, self.lanes * self.mac.depth, self.mac.w)._replace(block_bytes=0)

    def _zeros(self, walk: Walk) -> Vec:
        return walk.kernel.function.constant(0, self.mac.accumulator).spread(self.lanes)

    def start_tile(self, walk: Walk) -> list[list[Vec]]:
        return [[self._zeros(walk)] * self.valid] * self.rows

    def accumulate(self, walk: Walk, trip: Trip, accumulators: Accumulators) -> Pointer:
        mac, elements = self.mac, self.lanes * self.mac.depth
        register_bytes = elements * mac.w.itemsize
        weights = [(trip.weights + channel * register_bytes).load(mac.w, elements) for channel in self.order]
        for place, row in zip(trip.xs, accumulators, strict=True):
            x = place.load(mac.x, trip.span).widened(elements)
            for accumulator, w in zip(row, weights, strict=True):
                accumulator.set(walk.target.multiply_add(mac, accumulator.get(), x, w))
        return trip.weights + self.valid * register_bytes

    def finish_tile(self, walk: Walk, sums: list[list[Vec]]) -> None:
        lanes, slots, zeros = self.lanes, _slots(self.valid), self._zeros(walk)
        rows_per_register, native = lanes // slots, walk.target.lanes(self.mac.accumulator)
        missing_rows = -self.rows % rows_per_register
        pixels = [walk.pixel(row) for row in range(self.rows)] + [()] * missing_rows
        rows = [row + [zeros] * (slots - self.valid) for row in sums] + [[zeros] * slots] * missing_rows
        bias, registers = walk.columns.load(self.mac.accumulator, lanes), []
        for first in range(0, len(rows), rows_per_register):
            own = slice(first, first + rows_per_register)
            results = _lane_sums([vector for row in rows[own] for vector in row]) + bias
            for start in range(0, lanes, native):
                in_part = tuple(pixels[own][start // slots : -(-(start + native) // slots)])
                if any(in_part):
                    registers.append(Accumulator(results.part(start, native), in_part, start % slots))
        EpilogueEmitter(walk, self.mac.accumulator, self.lane_channels, self.valid).emit(registers)
