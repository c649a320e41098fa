"""The interface between the matrix kernel's loops and the instructions that fill a register tile.

The class answers the planner: does it apply, and which tiles has it at what cost. An instance is one such choice. It
packs the operands, and emits the inside of `Gemm`'s loops. Its fields are part of the code cache's key, so they hold
choices and never extents or addresses. The height may be free: there is then a kernel for each that a shape needs.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import ClassVar, NamedTuple, Self, TypeAlias

from ulna.backends.cpu.kernels.tiled import Epilogue, Walk
from ulna.backends.cpu.lower.lowering import Arguments, Lowering, constant_address, table_for
from ulna.backends.cpu.matmul import packing, tables
from ulna.backends.cpu.matmul.problem import Problem
from ulna.backends.cpu.views import Address
from ulna.extents import deferred, length
from ulna.ir import Node
from ulna.jit.language import Function, Variable
from ulna.jit.targets import Mac, Target
from ulna.jit.values import I32, DType, Pointer, Vec
from ulna.native.kernel import ADDRESS, NUMBER, Layout
from ulna.records import record

FMA_LATENCY = 4.5
"""The cycles, on a typical core, from one fused multiply-accumulate to the next on the same accumulator."""

Accumulators: TypeAlias = list[list[Variable[Vec]]]
"""A tile's registers, row by row."""


class Work(NamedTuple):
    """What a tile's cost depends on."""

    rows: int
    channels: int
    runs: int
    run_length: int
    epilogue_cycles: float
    """For one register."""

    def iterations(self, depth: int) -> int:
        return self.runs * -(-self.run_length // depth)


class Tile(NamedTuple):
    cycles: float
    """For all of the work."""
    rows: int
    channels: int


class Weights(NamedTuple):
    """The weights as the kernel finds them."""

    dtype: DType
    address: Address
    placement: tables.Placement
    block_bytes: int = 0
    """The size of a block, if they are read from end to end, one after another, and that is worth prefetching."""


class KLoop(NamedTuple):
    """A loop over a table of int32 offsets. Each trip takes `span` elements of every row."""

    span: int
    offsets: Pointer
    table_bytes: Vec


class Block(NamedTuple):
    """What all tiles share as they meet one block of weights."""

    weights: Pointer
    loops: list[KLoop]
    """Without any, a single trip takes all of K."""


class Trip(NamedTuple):
    """One round of a K loop."""

    span: int
    offset: Vec
    xs: list[Pointer]
    """Each row's elements, at `offset` from its start."""
    weights: Pointer
    """Where the trip before left off."""


def _count_to(count: int) -> tuple[int, ...]:
    return tuple(range(count))


def in_order(columns: int) -> tuple[int, ...]:
    """A `Microkernel.order` for so many columns, which may be free."""
    return deferred(_count_to, columns)


def may_reorder(lowering: Lowering, problem: Problem) -> bool:
    """Whether the order of additions may follow the vectors' width. That changes the last bits of floats."""
    if problem.mac.accumulator == I32:
        return True
    return lowering.allow_fma and not problem.adds_in_order and problem.mac != lowering.target.half_mac


@record
class Microkernel:
    mac: Mac
    rows: int
    order: tuple[int, ...]
    """The channel of each of a block's packed columns, counted from the block's first."""
    valid: int
    """The channels in a block. Those in `order` from here up are padding."""
    spans: tuple[int, ...]
    """The elements that a trip takes in the main K loop, and in the loop over the runs' remainders if there is one."""

    name: ClassVar[str] = "gemm"
    """What profiles call the kernel."""
    margin: ClassVar[float] = 1.0
    """Its estimated time is multiplied by this when it competes with others."""

    # Choosing

    @classmethod
    def own_mac(cls, lowering: Lowering, node: Node) -> Mac | None:
        """An instruction that beats the target's usual one on this quantized layer. It decides how x is held."""
        return None

    @classmethod
    def applies(cls, lowering: Lowering, problem: Problem) -> bool:
        raise NotImplementedError

    @classmethod
    def tiles(cls, target: Target, mac: Mac, work: Work) -> Iterator[Tile]:
        """Every tile that fits the registers."""
        raise NotImplementedError

    @classmethod
    @lru_cache(maxsize=2048)
    def best_tile(cls, target: Target, mac: Mac, work: Work) -> Tile:
        return min(cls.tiles(target, mac, work))

    @classmethod
    def for_tile(cls, lowering: Lowering, problem: Problem, tile: Tile, epilogue: Epilogue) -> Self:
        raise NotImplementedError

    # Preparing the operands

    @property
    def lane_channels(self) -> tuple[int, ...]:
        """The channel of each lane that the epilogue sees. The bias and other columns are laid out to match."""
        return self.order

    @property
    def terms_per_trip(self) -> int:
        """How many times a trip of the main loop adds to each accumulator."""
        return self.spans[0] // self.mac.depth

    def pack_x(self, lowering: Lowering, problem: Problem) -> Problem:
        """Add any steps that lay x out anew, and return the problem that reads their result."""
        return problem

    def pack_weights(self, lowering: Lowering, problem: Problem) -> Weights:
        raise NotImplementedError

    def _packed(self, lowering: Lowering, problem: Problem, depth: int, dtype: DType) -> Weights:
        """The usual layout, with `depth` elements in each K iteration. The tile's height plays no part in it."""
        runs, constant = problem.runs, problem.constant_weights
        remainder = -(-sum(self.spans[1:]) // depth) if runs.count > 1 else 0  # a single run's comes last anyway
        layout = packing.PackedLayout(dtype, depth, self.order, self.valid, runs.length, remainder)
        packed = constant.cache(
            (self.mac, layout), lambda: packing.pack(constant.matrix(), layout, lowering.weight_memory)
        )
        if lowering.on_packed:
            lowering.on_packed(packed, constant.unclipped, layout)
        (groups, blocks), block_bytes = packed.shape[:2], packed[0, 0].nbytes
        placement = tables.Placement.of_blocks(problem.group_shape, groups, blocks, block_bytes)
        return Weights(dtype, constant_address(packed), placement, block_bytes)

    @property
    def layout(self) -> Layout:
        """The kernel arguments that `arguments` gives and `open_block` reads."""
        loops = len(self.spans)
        return {"offsets": [ADDRESS] * loops, "offsets_bytes": [NUMBER] * loops}

    def arguments(self, lowering: Lowering, problem: Problem, weights: Weights) -> Arguments:
        runs, loops = problem.runs, tables.k_ranges(problem.runs.length, self.spans)
        return {
            "offsets": [table_for(tables.k_table, runs, starts, self.mac.x.itemsize) for starts in loops],
            "offsets_bytes": [4 * runs.count * length(starts) for starts in loops],
        }

    # Emitting

    @contextmanager
    def mode(self, function: Function) -> Iterator[None]:
        """Surrounds all of a call's work, for instructions that need the core in a mode of their own."""
        yield

    def open_block(self, walk: Walk) -> Block:
        kernel = walk.kernel
        loops = map(KLoop, self.spans, kernel.addresses("offsets"), kernel.numbers("offsets_bytes"))
        return Block(walk.weights, list(loops))

    def start_tile(self, walk: Walk) -> list[list[Vec]]:
        """The accumulators' first values."""
        raise NotImplementedError

    def accumulate(self, walk: Walk, trip: Trip, accumulators: Accumulators) -> Pointer:
        """Add one trip's products, and return where the next trip's weights start."""
        raise NotImplementedError

    def finish_tile(self, walk: Walk, sums: list[list[Vec]]) -> None:
        """Hand the sums to the epilogue."""
        raise NotImplementedError
