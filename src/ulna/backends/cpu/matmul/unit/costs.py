"""When the matrix unit beats Neon, and with what tile.

The figures are published measurements of Apple's M4 and M5, which docs/internals/sme2.md lists with their sources. They
count cycles of the unit, whose clock is about the core's, at 512 bits.
"""

from functools import lru_cache

from ulna.backends.cpu.lower.lowering import CYCLES_PER_NANOSECOND, Lowering
from ulna.backends.cpu.matmul.microkernel import Tile, Work
from ulna.jit.sme import TILES
from ulna.jit.targets import Mac
from ulna.jit.values import F32, I32

LANES = 16
HEIGHTS = (1, 16, 32, 64)
_WIDTHS = (16, 32, 48, 64)

VECTOR_INSTRUCTION_CYCLES = 4
"""For one that doesn't accumulate in ZA, whether on one vector or on four."""
_CALL_CYCLES = {I32: 150, F32: 250}
"""A call that does next to nothing, by the type of its sums: it changes mode twice, and waits for the unit."""
_HANDOVER_CYCLES = 32
"""To store four vectors of sums, and for the core to read them back."""
_PASS_CYCLES = 24
"""A guess at clearing ZA and adding the bias."""

_NEON_SPEED = 2
"""These cores have four Neon pipes, and the other microkernels' estimates are for two."""
_NEON_BYTES_PER_CYCLE = 25
_LOOP_CYCLES = 1
"""What a loop nest spends on each register beside its expression."""
_CLUSTER_CORES = 4
_CORES_FOR_FLOATS = 2
_CYCLES_WORTH_A_CORE = 20_000 * CYCLES_PER_NANOSECOND


def _pieces(extent: int, size: int) -> int:
    return -(-extent // size)


def stacked_tiles(height: int) -> int:
    """How many of ZA's tiles lie one above another. The rest lie side by side."""
    return _pieces(height, LANES)


def neon_epilogue_cycles(register_cycles: float) -> float:
    """For four of the unit's vectors, if they go through memory to a step of their own."""
    return _HANDOVER_CYCLES + LANES * (register_cycles + _LOOP_CYCLES) / _NEON_SPEED


def _tile(mac: Mac, work: Work, height: int, width: int) -> Tile:
    """The unit loads or stores one vector in a cycle. It starts a float32 product in one, and a narrower in two."""
    words, stacked = work.iterations(mac.depth), stacked_tiles(height)
    side_by_side = TILES // stacked
    if height == 1:
        transposing, each_word = 0, side_by_side + 0.25
    else:
        run_words = words // work.runs
        transposing = stacked * work.runs * (LANES * _pieces(run_words, LANES) + 4 * _pieces(run_words, 4))
        each_word = max(stacked + side_by_side, TILES * min(mac.depth, 2))
    each_pass = _PASS_CYCLES + words * each_word + height // stacked * work.epilogue_cycles
    passes = _pieces(work.channels, width) * _pieces(width, side_by_side * LANES)
    each_tile = transposing + passes * each_pass
    return Tile(_CALL_CYCLES[mac.accumulator] + _pieces(work.rows, height) * each_tile, height, width)


@lru_cache(maxsize=2048)
def best_tile(mac: Mac, work: Work, width: int | None = None) -> Tile:
    """Here `work.epilogue_cycles` is for four of the unit's vectors. Of equals, the widest is taken."""
    heights = HEIGHTS if work.runs == 1 else HEIGHTS[1:]
    widths = [width] if width else [own for own in _WIDTHS if own < work.channels + LANES]
    tiles = [_tile(mac, work, height, own) for own in reversed(widths) for height in heights]
    return min(tiles, key=lambda tile: tile.cycles)


def beats_neon(lowering: Lowering, mac: Mac, unit_cycles: float, neon_cycles: float, neon_bytes: int = 0) -> bool:
    """`neon_cycles` is a Neon microkernel's estimate, and `neon_bytes` are the weights that it reads.

    A cluster's cores share one unit, so a step that is long enough to divide must beat several of them. The unit adds
    floats in another order than Neon, and threads must not change a result. Floats therefore assume a fixed number.
    """
    one_core = max(neon_cycles / _NEON_SPEED, neon_bytes / _NEON_BYTES_PER_CYCLE)
    most_cores = min(lowering.options.threads, _CLUSTER_CORES) if mac.accumulator == I32 else _CORES_FOR_FLOATS
    cores = min(max(one_core / _CYCLES_WORTH_A_CORE, 1), most_cores)
    return unit_cycles < one_core / cores
