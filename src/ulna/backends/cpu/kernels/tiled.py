"""What the matrix and depthwise kernels share: the walk over tiles and blocks, and the epilogue.

A tile is a few pixels and a block is a few vectors of channels. Both are tables of offsets, so strides, batches,
groups and ragged ends are data. The last tile and the last block overlap the ones before, so there are no edge cases:

    10 pixels in tiles of 4     0 1 2 3 | 4 5 6 7 | 6 7 8 9

The epilogue is the pointwise ops that follow the layer. It runs on the accumulators before anything is stored.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Literal, NamedTuple

from ulna.backends.cpu.kernels.quantized import OWN_TERMS, final_quantize, narrow, own_term
from ulna.codegen.formulas import emit_terms, is_slow
from ulna.codegen.terms import MAGIC_BIAS, Expression, Term
from ulna.jit import neon
from ulna.jit.targets.portable import SEGMENT
from ulna.jit.values import I32, DType, Pointer, Vec, join
from ulna.native.kernel import ADDRESS, NUMBER, Kernel, Layout
from ulna.records import record

_INTERLEAVED = 4
"""A long formula waits on its own results, unless this many registers go through it together."""


class Operand(NamedTuple):
    """A tensor that the epilogue loads."""

    dtype: DType
    kind: Literal["column", "dense", "uniform"]
    """`column`: a constant for each channel, kept with the bias. `uniform`: one element for each pixel."""


@record
class Epilogue:
    expression: Expression
    operands: tuple[Operand, ...]
    allow_fma: bool

    @property
    def strided(self) -> list[int]:
        """The operands that have an address of their own."""
        return [i for i, operand in enumerate(self.operands) if operand.kind != "column"]

    @property
    def has_dense_operand(self) -> bool:
        return any(operand.kind == "dense" for operand in self.operands)


Pixel = tuple[Pointer, ...]
"""Where a pixel's block starts in the output, and then in each strided operand."""


class Accumulator(NamedTuple):
    """A register of finished sums."""

    vector: Vec
    pixels: tuple[Pixel, ...]
    """The lanes are shared equally among these. An empty one is padding."""
    first_lane: int
    """Its place among the block's lanes."""


def registers_narrowed_together(expression: Expression) -> int:
    """How many registers of 32-bit results fill one register of the output."""
    quantize = final_quantize(expression)
    return 4 // quantize.dtype.itemsize if quantize else 1


def part_of_register(start: Pointer, dtype: DType, number: int, lanes: int, count: int, widen: DType) -> Vec:
    """Vector `number` of `count`. Neighbours that are narrower than a register share a load."""
    together = max(SEGMENT // (lanes * dtype.itemsize), 1)
    first = number - number % together
    whole = (start + first * lanes * dtype.itemsize).load(dtype, lanes * min(together, count - first))
    return whole.cast(widen).part((number - first) * lanes, lanes)


class Spacing(NamedTuple):
    """In one tensor, each so many `rows` of a tile are `stride` bytes apart, and the table lists only the first.

    That saves registers and loads, and lets LLVM merge the loads and stores of neighbouring rows.
    """

    rows: int = 1
    stride: int = 0


class Walk:
    """An item is one block for one chunk of tiles. A block has an offset for each address. A tile has `rows`
    offsets for x, for the output and for each strided operand, or fewer where their `spacings` say so.
    """

    @staticmethod
    def layout(epilogue: Epilogue) -> Layout:
        """`outputs` are the output and the strided operands. `chunk` is the number of tiles in an item."""
        return {
            "x": ADDRESS,
            "weights": ADDRESS,
            "columns": ADDRESS,
            "outputs": [ADDRESS] * (1 + len(epilogue.strided)),
            "block_table": ADDRESS,
            "tile_table": ADDRESS,
            "blocks": NUMBER,
            "tiles": NUMBER,
            "chunk": NUMBER,
        }

    def __init__(self, kernel: Kernel, epilogue: Epilogue, rows: int, spacings: Sequence[Spacing] = ()) -> None:
        self.kernel, self.target, self.epilogue, self._rows = kernel, kernel.function.target, epilogue, rows
        self._spacings = spacings or [Spacing()] * (2 + len(epilogue.strided))
        *self._first_entries, self._entries = accumulate((rows // own.rows for own in self._spacings), initial=0)
        self._addresses = [*map(kernel.address, ("x", "weights", "columns")), *kernel.addresses("outputs")]
        self._block_table, self._tile_table = kernel.address("block_table"), kernel.address("tile_table")
        self._blocks, self._tiles, self._chunk = map(kernel.number, ("blocks", "tiles", "chunk"))

    def _offset(self, table: Pointer, position: int) -> Vec:
        return self.kernel.function.index((table + 4 * position).load(I32))

    @contextmanager
    def items(self) -> Iterator[None]:
        """Loop over this call's items, setting the `block`'s number, and its `weights` and `columns`."""
        kernel, function = self.kernel, self.kernel.function
        block = function.variable(kernel.begin % self._blocks)
        first = function.variable(kernel.begin / self._blocks * self._chunk)
        with function.loop(kernel.end, start=kernel.begin):
            self.block = block.get()
            entry = self._block_table + self.block * (4 * len(self._addresses))
            starts = [address + self._offset(entry, i) for i, address in enumerate(self._addresses)]
            self._x, self.weights, self.columns, *self._outputs = starts
            self._first, self._last = first.get(), (first.get() + self._chunk).at_most(self._tiles)
            yield
            wraps = (block.get() + 1).equals(self._blocks)
            first.set(wraps.select(self._last, self._first))
            block.set(wraps.select(function.index(0), block.get() + 1))

    @property
    def tile_count(self) -> Vec:
        """In the present item."""
        return self._last - self._first

    @contextmanager
    def tiles(self) -> Iterator[None]:
        """Loop over an item's tiles."""
        size = 4 * self._entries
        with self.kernel.function.loop(self._last * size, start=self._first * size, step=size) as tile:
            self._tile = self._tile_table + tile
            self._listed: dict[int, Pointer] = {}
            yield

    def x_offset(self, row: int) -> Vec:
        return self._offset(self._tile, row)

    def _place(self, start: Pointer, tensor: int, row: int) -> Pointer:
        spacing = self._spacings[tensor]
        entry = self._first_entries[tensor] + row // spacing.rows
        if spacing.rows == 1 or entry not in self._listed:
            self._listed[entry] = start + self._offset(self._tile, entry)
        return self._listed[entry] + row % spacing.rows * spacing.stride

    def x(self, row: int) -> Pointer:
        return self._place(self._x, 0, row)

    def pixel(self, row: int, origin: Pixel | None = None) -> Pixel:
        """With an `origin`, the offsets count from that pixel."""
        places = enumerate(origin or self._outputs, start=1)
        return tuple(self._place(start, tensor, row) for tensor, start in places)


class EpilogueEmitter:
    """Runs the epilogue on one tile's sums and stores the results.

    `channels` gives the channel of each of the block's lanes; those from `valid` up are padding.
    The columns hold the bias and then each column operand, with one element for each lane. A kernel that has
    registers to spare `keeps_columns` in them for the whole tile. One that leaves Neon's last four free
    `has_spare_registers`.
    """

    def __init__(
        self,
        walk: Walk,
        accumulator: DType,
        channels: Sequence[int],
        valid: int,
        keeps_columns: bool = False,
        has_spare_registers: bool = False,
    ) -> None:
        self._keeps_columns, self._has_spare_registers = keeps_columns, has_spare_registers
        self._walk, self._epilogue, self._channels, self._valid = walk, walk.epilogue, channels, valid
        self._loads_cost = walk.target.multiplies_lanes
        """Whether a load is an instruction of its own, rather than an operand."""
        terms = self._epilogue.expression
        self._addends = {terms[term.args[2]] for term in terms if term.op == "fma"}
        """What the fused instruction overwrites, and so is better loaded each time than kept and copied."""
        self._loaded: dict[Hashable, Vec] = {}
        self._column_starts, start = {}, len(channels) * accumulator.itemsize
        for i, operand in enumerate(self._epilogue.operands):
            if operand.kind == "column":
                self._column_starts[i], start = start, start + len(channels) * operand.dtype.itemsize

    def _load(self, pointer: Pointer, offset: int, dtype: DType, lanes: int) -> Vec:
        """`offset` is in bytes."""
        key = (pointer, offset, dtype, lanes)
        if key not in self._loaded:
            self._loaded[key] = (pointer + offset).load(dtype, lanes)
        return self._loaded[key]

    def _supply_all(self, group: Sequence[Accumulator], term: Term, args: Sequence[Vec]) -> Vec:
        """One wide vector for the group, so that its registers' instructions alternate."""
        if own := own_term(self._walk.kernel, term, args):
            return own
        if term.op == "fma" and self._loads_cost and args[2].lanes == 1:  # Neon would have to copy the addend
            return args[0].unfused("fsub", MAGIC_BIAS).unfused("fmul", args[1])
        if term.op == "fma":
            return args[0].intrinsic("fma", *args[1:])
        if term.op == "load" and self._loads_cost and (whole := self._load_at_once(group, term)):
            return whole
        vectors = [self._supply(register, term) for register in group]
        if vectors[0].lanes == 1 and len(set(vectors)) == 1:
            return vectors[0]
        return join([vector.spread(group[0].vector.lanes) for vector in vectors])

    def _load_at_once(self, group: Sequence[Accumulator], term: Term) -> Vec | None:
        """An operand that isn't kept in registers, in one instruction if the group's elements lie together."""
        assert isinstance(term.detail, int)
        dtype, kind = self._epilogue.operands[term.detail]
        (vector, pixels, first), count = group[0], len(group)
        lanes = range(first, first + count * vector.lanes)
        if [register.first_lane for register in group] != list(lanes[:: vector.lanes]):
            return None
        if kind == "column" and term in self._addends and self._has_spare_registers and count <= neon.LOADED_TOGETHER:
            start = self._walk.columns + (self._column_starts[term.detail] + first * dtype.itemsize)
            return join(neon.load_registers(start, dtype, count))
        is_one_pixel = len(pixels) == 1 and all(register.pixels == pixels for register in group)
        is_in_order = lanes.stop <= self._valid and all(self._channels[lane] == lane for lane in lanes)
        if kind == "dense" and is_one_pixel and is_in_order:
            pointer = pixels[0][1 + self._epilogue.strided.index(term.detail)]
            return self._load(pointer, first * dtype.itemsize, dtype, len(lanes))
        return None

    def _supply(self, register: Accumulator, term: Term) -> Vec:
        if term.op == "input":
            return register.vector
        assert isinstance(term.detail, int)
        if term.op == "parameter":
            if term not in self._loaded:
                self._loaded[term] = self._walk.kernel.parameter(term.detail, term.dtype)
            return self._loaded[term]
        (dtype, kind), lanes = self._epilogue.operands[term.detail], register.vector.lanes
        if kind == "column":
            offset = self._column_starts[term.detail] + register.first_lane * dtype.itemsize
            if self._keeps_columns or (self._loads_cost and term not in self._addends):
                return self._load(self._walk.columns, offset, dtype, lanes)
            return (self._walk.columns + offset).load(dtype, lanes)
        operand = 1 + self._epilogue.strided.index(term.detail)
        pointers = [(pixel or register.pixels[0])[operand] for pixel in register.pixels]  # padding reads the first's
        each = lanes // len(pointers)
        if kind == "uniform":
            elements = [self._load(pointer, 0, dtype, 1) for pointer in pointers]
            return elements[0] if each == lanes else join([element.spread(each) for element in elements])
        wanted = [min(channel, self._valid - 1) for channel in self._channels[register.first_lane :][:each]]
        first, count = (wanted[0], wanted[-1] + 1 - wanted[0])
        if count > lanes:  # the channels are out of order
            first, count = 0, self._valid
        runs = (self._load(own, first * dtype.itemsize, dtype, count) for own in pointers)
        return join([run.shuffle(c - first for c in wanted) for run in runs])

    def emit(self, registers: Sequence[Accumulator], together: int = 1) -> None:
        """Each `together` registers hold a run of channels."""
        expression = self._epilogue.expression
        quantize = final_quantize(expression)
        count = max(together, registers_narrowed_together(expression))
        if is_slow(expression):
            count = len(registers) if len(registers) < 2 * _INTERLEAVED else max(count, _INTERLEAVED)
        for start in range(0, len(registers), count):
            group = registers[start : start + count]
            lanes, wanted = group[0].vector.lanes, quantize.args if quantize else [len(expression) - 1]
            results, *bounds = emit_terms(expression, wanted, partial(self._supply_all, group), OWN_TERMS)
            results = results.spread(len(group) * lanes)
            if quantize:
                self._store(*self._narrowed(quantize, results, lanes, bounds), group)
            else:
                self._store(results, range(results.lanes), group)

    def _narrowed(self, quantize: Term, results: Vec, lanes: int, bounds: Sequence[Vec]) -> tuple[Vec, list[int]]:
        """The quantized results, and the lane of `results` from which each comes."""
        count = registers_narrowed_together(self._epilogue.expression)
        vectors = [results.part(lane, lanes) for lane in range(0, results.lanes, lanes)]
        vectors += vectors[-1:] * (-len(vectors) % count)
        narrowed, sources = [], []
        for first in range(0, len(vectors), count):
            vector, order = narrow(self._walk.target, quantize, vectors[first : first + count], *bounds)
            narrowed.append(vector)
            sources += [first * lanes + lane for lane in order]
        return join(narrowed), sources

    def _store(self, results: Vec, sources: Sequence[int], group: Sequence[Accumulator]) -> None:
        """Sort the lanes by pixel and channel, and store each pixel's run.

        `sources` gives each lane's position among the lanes of `group`. Later positions are padding.
        """
        pixels = list(dict.fromkeys(pixel for register in group for pixel in register.pixels if pixel))
        places, padding = [], (len(pixels), self._valid)  # a place is a pixel's number and a channel
        for vector, own_pixels, first_lane in group:
            for lane in range(vector.lanes):
                pixel = own_pixels[lane * len(own_pixels) // vector.lanes]
                places.append((pixels.index(pixel), self._channels[first_lane + lane]) if pixel else padding)
        places += [padding] * (results.lanes - len(places))
        results = results.shuffle(sorted(range(results.lanes), key=lambda lane: places[sources[lane]]))
        places.sort()
        for number, (output, *_) in enumerate(pixels):
            run = [lane for lane, (pixel, channel) in enumerate(places) if pixel == number and channel < self._valid]
            if run:
                _, first_channel = places[run[0]]
                (output + first_channel * results.dtype.itemsize).store(results.part(run[0], len(run)))
