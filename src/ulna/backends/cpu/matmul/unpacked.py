"""Weights that are computed at run time, as attention's keys and values are.

They serve too few rows to repay packing, so the kernel reads them where they lie: a K iteration is a row of the
matrix, and a block is some neighbouring columns.
"""

from typing import ClassVar, Self

from ulna.backends.cpu.kernels.tiled import Epilogue, Walk
from ulna.backends.cpu.lower.lowering import Arguments, Lowering
from ulna.backends.cpu.matmul import tables
from ulna.backends.cpu.matmul.microkernel import Tile, Weights, in_order
from ulna.backends.cpu.matmul.outer_product import OuterProduct, k_unroll
from ulna.backends.cpu.matmul.problem import Problem
from ulna.extents import is_free
from ulna.jit.targets import Target
from ulna.jit.values import Pointer, Vec
from ulna.native.kernel import NUMBER, Layout


def weights_in_place(problem: Problem) -> Weights:
    matrix = problem.run_time_weights
    placement = tables.Placement(problem.group_strides(matrix), channel=matrix.dtype.itemsize)
    return Weights(matrix.dtype, matrix.address, placement)


class Unpacked(OuterProduct):
    name: ClassVar[str] = "gemm_unpacked"

    @classmethod
    def applies(cls, lowering: Lowering, problem: Problem) -> bool:
        return not problem.has_constant_weights and problem.run_time_weights.has_dense_channels

    @classmethod
    def _unrolls(cls, target: Target, problem: Problem, tile: Tile) -> tuple[int, ...]:
        """The weights are read in their own order, so no remainder can be put off."""
        unroll = k_unroll(target, problem.mac, tile)
        return (1,) if is_free(problem.runs.length) or problem.runs.length % unroll else (unroll,)

    @classmethod
    def for_tile(cls, lowering: Lowering, problem: Problem, tile: Tile, epilogue: Epilogue) -> Self:
        """Where the channels are free, so is the tile's width, which is then never more than they are."""
        lanes = lowering.target.lanes(problem.mac.accumulator)
        valid = tile.channels if is_free(problem.channels) else min(tile.channels, problem.channels)
        order, spans = in_order(-(-valid // lanes) * lanes), cls._spans(lowering.target, problem, tile)
        return cls(problem.mac, tile.rows, order, valid, spans, problem.run_time_weights.dtype, is_one_trip=False)

    def pack_weights(self, lowering: Lowering, problem: Problem) -> Weights:
        return weights_in_place(problem)

    @property
    def layout(self) -> Layout:
        return {**super().layout, "weight_row_bytes": NUMBER}

    def arguments(self, lowering: Lowering, problem: Problem, weights: Weights) -> Arguments:
        return {
            **super().arguments(lowering, problem, weights),
            "weight_row_bytes": problem.run_time_weights.byte_strides[-2],
        }

    def _iteration_bytes(self, walk: Walk) -> Vec:
        return walk.kernel.number("weight_row_bytes")

    def _w_factor(self, weights: Pointer, elements: int, vectors: int, vector: int) -> Vec:
        """Nothing pads the matrix, so the last load stops at its edge."""
        first = vector * elements
        count = min(elements, self.valid - first)
        return (weights + first * self.stored.itemsize).load(self.stored, count).widened(elements)
