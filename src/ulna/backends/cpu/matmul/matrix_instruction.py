"""Arm's `smmla` and `bfmmla`, which do twice the work of a dot product.

One instruction multiplies 2 rows × `depth` elements of x by `depth` × 2 weights, so an accumulator holds a 2 × 2
square of results. Two neighbours hold four channels of two rows:

    [r0c0 r0c1 r1c0 r1c1]  [r0c2 r0c3 r1c2 r1c3]

The weights are packed as for a dot product of that depth. Pairs of rows are joined as they are loaded.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Self

from ulna.backends.cpu.kernels.tiled import Accumulator, Epilogue, Walk
from ulna.backends.cpu.lower.lowering import Lowering
from ulna.backends.cpu.matmul.microkernel import FMA_LATENCY, Tile
from ulna.backends.cpu.matmul.outer_product import OuterProduct, XFactor
from ulna.backends.cpu.matmul.problem import Problem
from ulna.jit.targets import Mac, Target
from ulna.jit.values import I64, Pointer, Vec
from ulna.records import record

_SQUARES_TOGETHER = 8
"""Sixteen channels, which narrow to one register for each of the two rows."""


def _two_rows(squares: Sequence[Vec]) -> tuple[list[Vec], list[Vec]]:
    """The second row is taken out first, so that the first can be joined in place."""
    neighbours = list(zip(squares[::2], squares[1::2], strict=True))
    second = [left.shuffle([2, 3, 6, 7], right) for left, right in neighbours]
    first = [left.shuffle([0, 1, 4, 5], right) for left, right in neighbours]
    return first, second


@record
class MatrixInstruction(OuterProduct):
    keeps_squares: bool = False
    """Whether the epilogue works on the squares. Their rows are cheaper to part once they are narrowed."""

    name: ClassVar[str] = "gemm_mmla"
    has_spare_registers: ClassVar[bool] = True

    @classmethod
    def applies(cls, lowering: Lowering, problem: Problem) -> bool:
        return problem.has_constant_weights and problem.mac.rows == 2

    @classmethod
    def _iteration_cycles(cls, target: Target, mac: Mac, rows: int, vectors: int) -> float:
        loads = vectors + 2 * rows  # counting the shuffles that join the rows
        return max(rows * vectors / 2, loads / 2, FMA_LATENCY) + 0.3 * loads + 0.15 * vectors

    @classmethod
    def for_tile(cls, lowering: Lowering, problem: Problem, tile: Tile, epilogue: Epilogue) -> Self:
        usual = super().for_tile(lowering, problem, tile, epilogue)
        return replace(usual, keeps_squares=not epilogue.has_dense_operand)

    @property
    def lane_channels(self) -> tuple[int, ...]:
        if not self.keeps_squares:
            return self.order
        return tuple(channel for first in range(0, len(self.order), 2) for channel in self.order[first : first + 2] * 2)

    def start_tile(self, walk: Walk) -> list[list[Vec]]:
        if self.keeps_squares:
            return super().start_tile(walk)
        dtype = self.mac.accumulator
        pairs = [(walk.columns + first * dtype.itemsize).load(dtype, 2) for first in range(0, len(self.order), 2)]
        return [[pair.shuffle([0, 1, 0, 1]) for pair in pairs]] * (self.rows // 2)

    def _x_factor(self, target: Target, xs: Sequence[Pointer], unroll: int) -> XFactor:
        joined = []
        for pair in zip(xs[::2], xs[1::2], strict=True):  # joined at once, or LLVM loads more rows than it can hold
            first, second = (x.load(I64, unroll) for x in pair)
            joined.append([first.shuffle([i, unroll + i], second).bitcast(self.mac.x).opaque() for i in range(unroll)])
        return lambda iteration, pair: joined[pair][iteration]

    def finish_tile(self, walk: Walk, sums: list[list[Vec]]) -> None:
        if not self.keeps_squares:
            super().finish_tile(walk, [row for squares in sums for row in _two_rows(squares)])
            return
        pixels = [walk.pixel(row) for row in range(self.rows)]
        pairs = list(zip(pixels[::2], pixels[1::2], strict=True))
        emitter = self._emitter(walk)
        for first in range(0, len(sums[0]), _SQUARES_TOGETHER):
            for squares, pair in zip(sums, pairs, strict=True):
                numbered = enumerate(squares[first : first + _SQUARES_TOGETHER], first)
                emitter.emit([Accumulator(square, pair, 4 * number) for number, square in numbered], _SQUARES_TOGETHER)
