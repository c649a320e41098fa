"""The microkernel for layers that fill wide registers badly, such as those of 8, 16 or 24 channels on 16 lanes.

An accumulator holds half a vector of channels, with two lanes for each. One takes the even K iterations and the other
the odd ones, so a broadcast brings two iterations' x at once:

    x[0]    x[1]    x[0]    x[1]    ...
    w[0, a] w[1, a] w[0, b] w[1, b] ...

No lane is padding if the channels are a multiple of half a vector, and there are half as many broadcasts for each
product. In the end neighbouring lanes are added, which makes one register of results from two accumulators.
"""

from collections.abc import Iterator
from typing import ClassVar, Self

from ulna.backends.cpu.kernels.tiled import Accumulator, Epilogue, Walk
from ulna.backends.cpu.lower.lowering import Lowering
from ulna.backends.cpu.matmul.microkernel import Accumulators, Tile, Trip, Weights, Work, may_reorder
from ulna.backends.cpu.matmul.outer_product import OuterProduct
from ulna.backends.cpu.matmul.problem import Problem
from ulna.jit.targets import Mac, Target
from ulna.jit.values import I32, I64, U32, Pointer, Vec

_LANES = 16
"""Narrower registers waste less, and have no single instruction that gathers two registers' even lanes."""
_HALF = _LANES // 2
_MOST_CHANNELS = 256
"""In a wider layer, half a vector of padding is less than the lanes cost to add."""
_TRIP, _LONGEST_TRIP = 4, 16
"""In K iterations. A run that is no longer than the second is one trip."""
_ADDING_CYCLES = 1.0
"""For one register of results."""


def _added(first: Vec, second: Vec) -> Vec:
    evens, odds = (first.shuffle(range(start, 2 * _LANES, 2), second) for start in (0, 1))
    return evens + odds


class HalfVectors(OuterProduct):
    name: ClassVar[str] = "gemm_half_vectors"
    margin: ClassVar[float] = 1.02

    @classmethod
    def applies(cls, lowering: Lowering, problem: Problem) -> bool:
        if not super().applies(lowering, problem) or lowering.target.lanes(problem.mac.accumulator) != _LANES:
            return False
        has_odd_half = -(-problem.channels // _HALF) % 2 == 1
        may_gain = problem.channels <= (_MOST_CHANNELS if has_odd_half else _LANES)
        return may_gain and may_reorder(lowering, problem)

    @classmethod
    def tiles(cls, target: Target, mac: Mac, work: Work) -> Iterator[Tile]:
        """They are those of a layer with twice the channels and half the iterations."""
        doubled = Work(
            work.rows,
            2 * work.channels,
            work.runs,
            -(-work.run_length // 2),
            (work.epilogue_cycles + _ADDING_CYCLES) / 2,
        )
        return (tile._replace(channels=tile.channels // 2) for tile in super().tiles(target, mac, doubled))

    @classmethod
    def for_tile(cls, lowering: Lowering, problem: Problem, tile: Tile, epilogue: Epilogue) -> Self:
        mac = problem.mac
        iterations = problem.runs.iterations(mac.depth)
        if iterations <= _LONGEST_TRIP:
            counts = [iterations]
        else:
            counts = [_TRIP, iterations % _TRIP] if iterations % _TRIP else [_TRIP]
        spans, valid = tuple(count * mac.depth for count in counts), min(tile.channels, problem.channels)
        is_one_trip = problem.runs.count == 1 and counts == [iterations]
        return cls(mac, tile.rows, tuple(range(tile.channels)), valid, spans, mac.w, is_one_trip)

    @property
    def lane_channels(self) -> tuple[int, ...]:
        """Two rows' odd halves share a register."""
        return self.order + self.order[-_HALF:] if len(self.order) % _LANES else self.order

    @property
    def terms_per_trip(self) -> int:
        return -(-super().terms_per_trip // 2)

    def pack_weights(self, lowering: Lowering, problem: Problem) -> Weights:
        return self._packed(lowering, problem, 2 * self.mac.depth, self.stored)

    def start_tile(self, walk: Walk) -> list[list[Vec]]:
        """The bias goes in the even lanes."""
        halves = [(walk.columns + 4 * first).load(U32, _HALF) for first in self.order[::_HALF]]
        return [[half.cast(I64).bitcast(self.mac.accumulator) for half in halves]] * self.rows

    def _add_trip(self, walk: Walk, trip: Trip, accumulators: Accumulators) -> Pointer:
        target, mac, weights = walk.target, self.mac, trip.weights
        trip_bytes, vectors = trip.span * mac.x.itemsize, range(len(accumulators[0]))

        def x_factor(row: Pointer, start: int) -> Vec:
            if start + I64.itemsize <= trip_bytes:
                return (row + start).load(I64).spread(_HALF)
            if mac.accumulator == I32:  # the odd lanes' weights are zeros
                return (row + start).load(I32).spread(_LANES)
            return (row + start).load(U32).cast(I64).spread(_HALF)  # zero times an infinity would be NaN

        for start in range(0, trip_bytes, I64.itemsize):
            ws = [self._w_factor(weights, _LANES * mac.depth, len(vectors), vector) for vector in vectors]
            for place, row in zip(trip.xs, accumulators, strict=True):
                x = x_factor(place, start).bitcast(mac.x)
                for accumulator, w in zip(row, ws, strict=True):
                    accumulator.set(target.multiply_add(mac, accumulator.get(), x, w))
            weights += len(vectors) * target.vector_bytes
        return weights

    def finish_tile(self, walk: Walk, sums: list[list[Vec]]) -> None:
        """The second of two rows goes backwards, so that any run of registers holds a run of each row's channels."""
        registers, whole = [], len(sums[0]) // 2
        for first in range(0, self.rows, 2):
            pair = sums[first : first + 2]
            pixels = [walk.pixel(first + number) for number in range(len(pair))]
            upper, *lower = (
                [Accumulator(_added(*row[2 * n : 2 * n + 2]), (pixel,), n * _LANES) for n in range(whole)]
                for row, pixel in zip(pair, pixels, strict=True)
            )
            registers += upper
            if len(sums[0]) % 2:
                both = (pixels[0], pixels[1] if lower else ())
                registers.append(Accumulator(_added(pair[0][-1], pair[-1][-1]), both, whole * _LANES))
            if lower:
                registers += reversed(lower[0])
        self._emitter(walk).emit(registers)
