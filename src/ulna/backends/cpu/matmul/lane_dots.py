"""Arm's 8-bit dot product, which takes four elements of x from one lane of a register.

One load brings four K iterations of a row, or eight if each row can have two registers. The weights are a plain
stream, each register of which meets every row and is then done with. So one instruction loads four of them, whatever
the tile's width, and moves the pointer on.
"""

from collections.abc import Iterator
from itertools import product
from typing import ClassVar

from ulna.backends.cpu.kernels.tiled import Walk
from ulna.backends.cpu.lower.loop_nests import power_of_two_within
from ulna.backends.cpu.lower.lowering import Lowering
from ulna.backends.cpu.matmul.microkernel import FMA_LATENCY, Accumulators, Tile, Trip, Work
from ulna.backends.cpu.matmul.outer_product import OuterProduct, has_lane_dots
from ulna.backends.cpu.matmul.problem import Problem
from ulna.extents import surely_equal
from ulna.jit import neon
from ulna.jit.neon import LOADED_TOGETHER
from ulna.jit.targets import Mac, Target
from ulna.jit.values import F32, I32, Pointer, Vec

_LANES = 4
_LONGEST_TRIP = 24
"""In K iterations."""
_ROWS_THAT_HIDE_A_LOAD = 4
"""A load that moves its pointer may hold up the next for eight cycles. Shorter tiles load pairs, at fixed offsets."""
_CYCLES_PER_INSTRUCTION = 0.25
_TILE_INSTRUCTIONS, _TRIP_INSTRUCTIONS = 16, 3


def _loads_pairs_of_x(rows: int, vectors: int) -> bool:
    return rows >= _ROWS_THAT_HIDE_A_LOAD and rows * (vectors + 2) <= neon.SPARE_REGISTER


def _unroll(runs: int, iterations: int, rows: int) -> int:
    """For runs of so many `iterations`. Each length of trip is another kernel, so deep matrices share a short one."""
    if iterations <= _LONGEST_TRIP:
        return iterations
    if runs > 1 or surely_equal(rows, 1):
        return next((unroll for unroll in range(_LONGEST_TRIP, _LANES, -_LANES) if iterations % unroll == 0), _LANES)
    return _LANES


def _tile_cycles(mac: Mac, work: Work, rows: int, vectors: int) -> float:
    """Two dot products start in a cycle. Other instructions issue beside them, and only decide among near equals."""
    iterations = work.iterations(mac.depth)
    unroll = _unroll(work.runs, iterations // work.runs, rows)
    per_load = 2 * _LANES if unroll > _LANES and _loads_pairs_of_x(rows, vectors) else _LANES
    together = LOADED_TOGETHER if rows >= _ROWS_THAT_HIDE_A_LOAD else 2
    loads = iterations * (vectors / together + rows / per_load) + 2 * vectors
    stores = rows * (-(-vectors // 4) + 2 * (vectors % 4 == 3))  # four vectors narrow to a register, and three to parts
    finding_rows = 0 if rows.bit_count() == 1 else rows * (2 + work.runs)  # other heights are seldom evenly spaced
    others = loads + 3 * stores + finding_rows + _TRIP_INSTRUCTIONS * -(-iterations // unroll) + _TILE_INSTRUCTIONS
    products = iterations * max(rows * vectors / 2, (vectors + rows / _LANES) / 2, FMA_LATENCY)
    return products + rows * vectors * work.epilogue_cycles + others * _CYCLES_PER_INSTRUCTION


def _words(start: Pointer, count: int) -> Vec:
    """A lone one is hidden in a register, or LLVM would spread it over the lanes with a slower load."""
    return start.load(I32, count) if count > 1 else start.load(F32).widened(_LANES).opaque().bitcast(I32)


class LaneDots(OuterProduct):
    name: ClassVar[str] = "gemm_lane_dots"
    max_vectors: ClassVar[int] = 16
    has_spare_registers: ClassVar[bool] = True

    @classmethod
    def applies(cls, lowering: Lowering, problem: Problem) -> bool:
        return problem.has_constant_weights and has_lane_dots(lowering.target, problem.mac)

    @classmethod
    def tiles(cls, target: Target, mac: Mac, work: Work) -> Iterator[Tile]:
        for rows in range(1, min(target.pointer_registers, work.rows) + 1):
            fitting = neon.SPARE_REGISTER // rows - 1  # beside the row's x
            for vectors in range(1, min(fitting, cls.max_vectors, -(-work.channels // _LANES)) + 1):
                count = -(-work.rows // rows) * -(-work.channels // (vectors * _LANES))
                yield Tile(count * _tile_cycles(mac, work, rows, vectors), rows, vectors * _LANES)

    @classmethod
    def _unrolls(cls, target: Target, problem: Problem, tile: Tile) -> tuple[int, ...]:
        iterations = problem.runs.iterations(problem.mac.depth)
        unroll = _unroll(problem.runs.count, iterations, tile.rows)
        return (unroll, iterations % unroll) if iterations % unroll else (unroll,)

    def start_tile(self, walk: Walk) -> list[list[Vec]]:
        """To load the bias for each row takes fewer instructions than to copy it, and none of the vector units."""
        vectors = len(self.order) // _LANES

        def biases(row: int) -> Iterator[Vec]:
            for first in range(0, vectors, LOADED_TOGETHER):
                start, count = walk.columns + first * walk.target.vector_bytes, min(LOADED_TOGETHER, vectors - first)
                yield from neon.load_registers(start, I32, count, row * vectors + first)

        return [list(biases(row)) for row in range(self.rows)]

    def _next_weights(self, target: Target, start: Pointer, count: int) -> tuple[list[Vec], Pointer]:
        """So many registers, and their end."""
        end = start + count * target.vector_bytes
        if self.rows < _ROWS_THAT_HIDE_A_LOAD:
            return [(start + n * target.vector_bytes).load(self.mac.w, target.vector_bytes) for n in range(count)], end
        return neon.load_registers(start, self.mac.w, count), end.opaque()  # or each address would be computed anew

    def _add_products(
        self, target: Target, sums: list[Vec], xs: list[Vec], iterations: int, weights: Pointer
    ) -> Pointer:
        """`sums` go row by row. Each row's x has an iteration in each lane."""
        mac, vectors = self.mac, len(sums) // self.rows
        steps = list(product(range(iterations), range(vectors)))
        for first in range(0, len(steps), LOADED_TOGETHER):
            group = steps[first : first + LOADED_TOGETHER]
            ws, weights = self._next_weights(target, weights, len(group))
            for w, (lane, vector) in zip(ws, group, strict=True):
                for place, x in zip(range(vector, len(sums), vectors), xs, strict=True):
                    sums[place] = target.multiply_add(mac, sums[place], x.shuffle([lane] * _LANES).bitcast(mac.x), w)
            sums[:] = neon.pinned(sums, 0)
        return weights.opaque()  # offsets in a load of a pair reach only 1 KiB

    def accumulate(self, walk: Walk, trip: Trip, accumulators: Accumulators) -> Pointer:
        variables, weights = [variable for row in accumulators for variable in row], trip.weights
        sums, iterations, done = [variable.get() for variable in variables], trip.span // self.mac.depth, 0
        per_load = 2 * _LANES if _loads_pairs_of_x(self.rows, len(accumulators[0])) else _LANES
        while done < iterations:
            count = min(power_of_two_within(iterations - done), per_load)
            xs = [_words(x + done * I32.itemsize, count) for x in trip.xs]
            weights = self._add_products(walk.target, sums, xs, count, weights)
            done += count
        for variable, value in zip(variables, sums, strict=True):
            variable.set(value)
        return weights
