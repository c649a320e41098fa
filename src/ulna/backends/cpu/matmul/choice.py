"""Choosing a product's microkernel and its tile.

The microkernel and the width of its blocks decide how constant weights are packed. So where the rows are free, or
other plans will read the same packed weights, those two are chosen for a typical number of rows. Each shape then
gets the tile's height that suits it, and for weights that aren't packed the width too.
"""

import math
import operator
from functools import lru_cache

from ulna.backends.cpu.kernels.tiled import Epilogue
from ulna.backends.cpu.lower.lowering import Lowering, cycles_for
from ulna.backends.cpu.matmul.byte_pairs import BytePairs
from ulna.backends.cpu.matmul.half_vectors import HalfVectors
from ulna.backends.cpu.matmul.integer_blocks import IntegerBlocks
from ulna.backends.cpu.matmul.lane_dots import LaneDots
from ulna.backends.cpu.matmul.matrix_instruction import MatrixInstruction
from ulna.backends.cpu.matmul.microkernel import Microkernel, Tile, Work
from ulna.backends.cpu.matmul.outer_product import OuterProduct
from ulna.backends.cpu.matmul.problem import Problem
from ulna.backends.cpu.matmul.small_n import SmallN
from ulna.backends.cpu.matmul.transposed import Transposed
from ulna.backends.cpu.matmul.unpacked import Unpacked
from ulna.backends.cpu.matmul.widened_blocks import WidenedBlocks
from ulna.backends.cpu.matmul.zero_skipping import ZeroSkipping
from ulna.codegen.formulas import vector_cycles
from ulna.extents import deferred, deferred_int, is_free
from ulna.ir import Node
from ulna.jit.targets import Mac, Target

MICROKERNELS: tuple[type[Microkernel], ...] = (
    ZeroSkipping,
    OuterProduct,
    HalfVectors,
    LaneDots,
    MatrixInstruction,
    BytePairs,
    Unpacked,
    SmallN,
    Transposed,
)
"""The cheapest that applies is taken, and the first of equals."""
BLOCK_MICROKERNELS: tuple[type[Microkernel], ...] = (IntegerBlocks, WidenedBlocks)
"""For weights that are quantized in blocks."""

_TYPICAL_ROWS, _TYPICAL_CHANNELS, _TYPICAL_RUNS, _TYPICAL_DEPTH = 2520, 192, 3, 64
"""What stands for a free extent in the cost model. Nearly all heights and widths divide these."""
_WIDEST_FREE_VECTORS = 4


def special_mac(lowering: Lowering, node: Node) -> Mac | None:
    """The instruction for a quantized layer, if a microkernel has a better one than the target's usual."""
    return next((mac for kind in MICROKERNELS if (mac := kind.own_mac(lowering, node))), None)


def _count(tile: Tile, rows: int, channels: int) -> int:
    return -(-rows // tile.rows) * -(-channels // tile.channels)


@lru_cache(maxsize=512)
def _menu(kind: type[Microkernel], target: Target, mac: Mac, work: Work, width: int | None) -> tuple[Tile, ...]:
    """The tiles of one `width`, or for any number of channels, each with the cycles of a single tile."""
    tiles = [
        tile._replace(cycles=tile.cycles / _count(tile, work.rows, work.channels))
        for tile in kind.tiles(target, mac, work)
    ]
    if width:
        return tuple(tile for tile in tiles if tile.channels == width)
    # Each is a kernel to compile, so odd heights are left out. No block may be wider than the matrix.
    lanes = target.lanes(mac.accumulator)
    tiles = [
        t for t in tiles if (t.rows in (1, work.rows) or t.rows % 2 == 0) and t.channels <= _WIDEST_FREE_VECTORS * lanes
    ]
    parts_of_a_vector = [1 << power for power in range(lanes.bit_length() - 1)]
    return (*tiles, *(t._replace(channels=n) for t in tiles if t.channels == lanes for n in parts_of_a_vector))


def _cheapest(menu: tuple[Tile, ...], rows: int, channels: int) -> tuple[float, int, int]:
    """The fields of the best tile for one shape."""
    return min(
        [
            (-(-rows // height) * -(-channels // width) * cycles, height, width)
            for cycles, height, width in menu
            if width <= channels
        ]
    )


def _tile_for_each_shape(menu: tuple[Tile, ...], rows: int, channels: int) -> tuple[int, int]:
    """The height and the width."""
    cheapest, (_, heights, widths) = deferred(_cheapest, menu, rows, channels), zip(*menu, strict=True)
    height = deferred_int(operator.getitem, cheapest, 1, within=(min(heights), max(heights)))
    return height, deferred_int(operator.getitem, cheapest, 2, within=(min(widths), max(widths)))


def _extents(problem: Problem) -> tuple[int, int, int, int]:
    return problem.rows // problem.shares, problem.channels, problem.runs.count, problem.runs.length


def _is_shared(lowering: Lowering, problem: Problem) -> bool:
    return lowering.shares_weights and problem.has_constant_weights


def typical_work(lowering: Lowering, problem: Problem, epilogue_cycles: float) -> tuple[Work, Work]:
    """For one call of the kernel, and for the whole batch."""
    extents, stand_ins = _extents(problem), (_TYPICAL_ROWS, _TYPICAL_CHANNELS, _TYPICAL_RUNS, _TYPICAL_DEPTH)
    typical = [stand_in if is_free(n) else int(n) for n, stand_in in zip(extents, stand_ins, strict=True)]
    work, all_rows = (
        Work(typical[0], typical[1], typical[2], typical[3], epilogue_cycles),
        lowering.whole_batch(extents[0]),
    )
    if _is_shared(lowering, problem):
        work, all_rows = work._replace(rows=_TYPICAL_ROWS), _TYPICAL_ROWS
    return work, work._replace(rows=_TYPICAL_ROWS if is_free(all_rows) else int(all_rows))


def cheapest_kind(lowering: Lowering, problem: Problem, work: Work) -> type[Microkernel]:
    kinds = BLOCK_MICROKERNELS if problem.has_block_weights else MICROKERNELS
    candidates = [kind for kind in kinds if kind.applies(lowering, problem)]
    return min(candidates, key=lambda kind: kind.margin * kind.best_tile(lowering.target, problem.mac, work).cycles)


def choose(lowering: Lowering, problem: Problem, epilogue: Epilogue) -> tuple[Microkernel, Tile]:
    """Microkernels add in different orders, so the whole batch chooses among them. A tile changes no bits."""
    target, mac, extents = lowering.target, problem.mac, _extents(problem)
    (rows, channels), (work, whole) = extents[:2], typical_work(lowering, problem, vector_cycles(epilogue.expression))
    kind = cheapest_kind(lowering, problem, whole)
    tile = kind.best_tile(target, mac, work)
    if _is_shared(lowering, problem) or any(map(is_free, extents)):
        menu = _menu(kind, target, mac, work, None if is_free(channels) else tile.channels)  # type: ignore[arg-type]
        height, width = _tile_for_each_shape(menu, rows, channels if is_free(channels) else tile.channels)
        tile = Tile(cycles_for(math.prod(extents), tile.cycles / math.prod(work[:4])), height, width)
    return kind.for_tile(lowering, problem, tile, epilogue), tile
