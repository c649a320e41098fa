"""What the microkernels for weights in blocks share. A trip of their K loop is one block.

The width of a panel depends only on the target, so a prompt's plan and a decoder's read one packed copy.
"""

from collections.abc import Iterator
from typing import Self

import numpy as np

from ulna.backends.cpu.kernels.tiled import Epilogue
from ulna.backends.cpu.lower.lowering import Lowering, constant_address
from ulna.backends.cpu.matmul import tables
from ulna.backends.cpu.matmul.block_packing import SCALE_TYPES, BlockLayout, narrowest_scale_type, pack_blocks
from ulna.backends.cpu.matmul.microkernel import Tile, Weights, Work
from ulna.backends.cpu.matmul.outer_product import OuterProduct
from ulna.backends.cpu.matmul.problem import Problem
from ulna.jit.targets import Mac, Target
from ulna.jit.values import I8, U8
from ulna.records import record


@record
class BlockOuterProduct(OuterProduct):
    blocks: BlockLayout

    @classmethod
    def largest_tile(cls, target: Target, mac: Mac) -> tuple[int, int]:
        """Its rows and its vectors."""
        raise NotImplementedError

    @classmethod
    def tiles(cls, target: Target, mac: Mac, work: Work) -> Iterator[Tile]:
        tallest, vectors = cls.largest_tile(target, mac)
        width = vectors * target.lanes(mac.accumulator)
        for rows in range(1, min(tallest, target.pointer_registers, work.rows) + 1):
            # To take the levels out of their words costs about as much as two more rows.
            cycles = work.iterations(mac.depth) * (rows + 2) * vectors / 2 + rows * vectors * work.epilogue_cycles
            yield Tile(-(-work.rows // rows) * -(-work.channels // width) * cycles, rows, width)

    @classmethod
    def for_tile(cls, lowering: Lowering, problem: Problem, tile: Tile, epilogue: Epilogue) -> Self:
        matrix, mac, width = problem.block_weights, problem.mac, int(tile.channels)
        scales, zero_points = matrix.scales, matrix.zero_points
        choice = lowering.derived(
            scales, "scale type", lambda: np.array(SCALE_TYPES.index(narrowest_scale_type(scales.data)))
        )
        is_signed = matrix.bits == 8 and mac.w == I8
        zero_type = zero_points.dtype if zero_points else None
        layout = BlockLayout(matrix.bits, matrix.size, SCALE_TYPES[choice.item()], zero_type, is_signed)
        order, valid = tuple(range(width)), min(width, problem.channels)
        return cls(mac, tile.rows, order, valid, (matrix.size,), U8, is_one_trip=False, blocks=layout)

    @property
    def terms_per_trip(self) -> int:
        """A block is summed by itself first."""
        return 1

    def pack_weights(self, lowering: Lowering, problem: Problem) -> Weights:
        matrix, width = problem.block_weights, len(self.order)
        others = tuple(x.constant and x.constant.key for x in matrix.tensors[1:])
        packed = lowering.derived(
            matrix.levels,
            (others, self.blocks, width),
            lambda: pack_blocks(matrix, self.blocks, width, lowering.weight_memory),
        )
        panel_bytes = packed[0].nbytes
        return Weights(U8, constant_address(packed), tables.Placement(block=panel_bytes), panel_bytes)
