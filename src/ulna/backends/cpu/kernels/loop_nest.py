"""The general loop nest: an expression at every position of some strided tensors.

One kernel serves all that isn't a product: elementwise chains, broadcasts, copies, transposes, gathers and scatters.
Tensors of any rank come down to two loops, over rows and columns, since the outer axes are data: each item of a
table gives its extents and its offset in each tensor. Items are also what threads share out.

    for rows, columns, *offsets in items[begin:end]:
        for row in range(0, rows, height):
            for column in range(0, columns, width):
                output[tile] = expression(operand[tile] for each operand)

For `relu(x + bias)` on 56 × 56 × 64 floats there are 3136 rows of 64 columns, cut into items of some hundred rows.
A tile is a row of two registers, and the bias has a row stride of 0. A transpose takes a square tile, which is loaded
by columns and shuffled into rows.

An extent that a tile doesn't divide ends with a tile that overlaps the one before, so there is no code for remainders.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from ulna.backends.cpu.kernels.quantized import OWN_TERMS, own_term
from ulna.codegen.formulas import Fault, emit_terms
from ulna.codegen.terms import Expression, Term
from ulna.jit.language import Module
from ulna.jit.values import I32, I64, DType, Pointer, Vec, join
from ulna.native.kernel import ADDRESS, NUMBER, Kernel, Layout
from ulna.records import record


class Access(NamedTuple):
    """How a tensor's elements lie. Strides are in elements; `None` is a stride that comes as an argument."""

    dtype: DType
    row: int | None
    column: int | None


@record
class Tile:
    """A tensor's `height` × `width` elements at one position of the loops, as lanes in row-major order."""

    access: Access
    height: int
    width: int
    start: Pointer
    row_bytes: Vec
    column_bytes: Vec

    def _along(self, start: Pointer, offsets: Sequence[int]) -> Vec:
        """Elements that lie close together, with one load."""
        first, dtype = min(offsets), self.access.dtype
        span = (start + first * dtype.itemsize).load(dtype, max(offsets) - first + 1)
        return span.shuffle(offset - first for offset in offsets)

    def _scattered(self) -> list[Pointer]:
        rows = [self.start + self.row_bytes * r for r in range(self.height)]
        return [row + self.column_bytes * c for row in rows for c in range(self.width)]

    def load(self, shift: Vec | int = 0) -> Vec:
        """The elements `shift` bytes further on. One lane stands for all, if they are the same element."""
        dtype = self.access.dtype
        if isinstance(shift, Vec) and shift.lanes > 1:  # a gather: each lane has its own shift
            return join([(place + shift.lane(i)).load(dtype) for i, place in enumerate(self._scattered())])
        rows, columns, start = range(self.height), range(self.width), self.start + shift
        row = 0 if self.height == 1 else self.access.row
        column = 0 if self.width == 1 else self.access.column
        if row == column == 0:
            return start.load(dtype)
        if row is not None and column is not None:
            return self._along(start, [r * row + c * column for r in rows for c in columns])
        if column is not None:
            return join([self._along(start + self.row_bytes * r, [c * column for c in columns]) for r in rows])
        if row is not None and self.height > 1:
            by_column = join([self._along(start + self.column_bytes * c, [r * row for r in rows]) for c in columns])
            return by_column.shuffle(c * self.height + r for r in rows for c in columns)
        return join([(place + shift).load(dtype) for place in self._scattered()])

    def store(self, value: Vec, shift: Vec | int = 0) -> None:
        value = value.spread(self.height * self.width)
        if self.access.column != 1 and self.width > 1:
            for lane, place in enumerate(self._scattered()):
                (place + shift).store(value.lane(lane))
        elif self.height == 1 or self.access.row == self.width:
            (self.start + shift).store(value)
        else:
            for r in range(self.height):
                (self.start + shift + self.row_bytes * r).store(value.part(r * self.width, self.width))


Evaluate: TypeAlias = Callable[[Vec | None], list[Vec]]
"""Emits the expression, given its `input` term if it has one. Returns the result, after its offset in a scatter."""
Body: TypeAlias = Callable[[Sequence[Tile], Evaluate], None]
"""Emits the work at one position of the loops, given each tensor's tile there."""


@record
class LoopNest:
    """Tensor 0 is the output, and the expression's operands follow. The nest supplies these terms too:

    - `fetch(offset)`: an operand's element, `offset` bytes from this position
    - `offset(index, extent, stride)`: an index in bytes, checked against its extent
    - `scatter(offset, value)`, as the last term: a store `offset` bytes from this position
    - `require(condition)`, as the last term: a fault unless it holds, and no store
    """

    expression: Expression
    tensors: tuple[Access, ...]
    height: int
    width: int
    one_tile_wide: bool
    allow_fma: bool

    @property
    def layout(self) -> Layout:
        count = len(self.tensors)
        return {
            "items": ADDRESS,
            "tensors": [ADDRESS] * count,
            "row_bytes": [NUMBER] * count,
            "column_bytes": [NUMBER] * count,
        }

    def prepare(self, kernel: Kernel) -> Body:
        """Read any arguments of a subclass, before the loops."""

        def body(tiles: Sequence[Tile], evaluate: Evaluate) -> None:
            *offset, value = evaluate(None)
            if (last := self.expression[-1]).op == "require":
                value.require(_position(last))
            else:
                tiles[0].store(value, *offset)

        return body

    def emit(self, module: Module, name: str) -> None:
        kernel = Kernel(module, name, self.layout, self.allow_fma)
        function, items = kernel.function, kernel.address("items")
        addresses = kernel.addresses("tensors")
        row_strides, column_strides = kernel.numbers("row_bytes"), kernel.numbers("column_bytes")
        body = self.prepare(kernel)
        terms = [term for term in self.expression if term.op == "parameter"]
        parameters = {term: kernel.parameter(_position(term), term.dtype) for term in terms}
        item_words = 2 + len(self.tensors)

        with function.loop(kernel.end, start=kernel.begin) as number:
            item = items + number * (4 * item_words)
            rows, columns, *offsets = (function.index((item + 4 * i).load(I32)) for i in range(item_words))
            origins = [address + offset for address, offset in zip(addresses, offsets, strict=True)]
            of_item = self._unchanging(origins, row_strides, column_strides, by_row=False)
            with function.loop(rows, step=self.height) as next_row:
                row = next_row.at_most(rows - self.height) if self.height > 1 else next_row
                starts = [origin + row * stride for origin, stride in zip(origins, row_strides, strict=True)]
                loaded = of_item | self._unchanging(starts, row_strides, column_strides, by_row=True)
                with function.loop(1 if self.one_tile_wide else columns, step=self.width) as column:
                    if self.width > 1 and not self.one_tile_wide:
                        column = column.at_most(columns - self.width)
                    tensors = zip(self.tensors, starts, row_strides, column_strides, strict=True)
                    tiles = [self._tile(*tensor, column) for tensor in tensors]
                    body(tiles, partial(self._evaluate, kernel, tiles, parameters | loaded))
        kernel.finish()

    def _unchanging(
        self, starts: Sequence[Pointer], row_strides: Sequence[Vec], column_strides: Sequence[Vec], by_row: bool
    ) -> dict[Term, Vec]:
        """The loads that are the same all along a row: those that change from row to row, or those that don't.

        LLVM can't move them out of the loops, since for all it knows a store could change them.
        """
        loads = {}
        for term in (term for term in self.expression if term.op == "load"):
            i = 1 + _position(term)
            access = self.tensors[i]
            if access.column == 0 and (access.row != 0) == by_row:
                loads[term] = Tile(access, self.height, self.width, starts[i], row_strides[i], column_strides[i]).load()
        return loads

    def _tile(self, access: Access, row_start: Pointer, row_bytes: Vec, column_bytes: Vec, column: Vec) -> Tile:
        if access.column is not None:
            column_bytes = column.constant(access.column * access.dtype.itemsize)
        return Tile(access, self.height, self.width, row_start + column * column_bytes, row_bytes, column_bytes)

    def _evaluate(self, kernel: Kernel, tiles: Sequence[Tile], ready: dict[Term, Vec], given: Vec | None) -> list[Vec]:
        def supply(term: Term, args: Sequence[Vec]) -> Vec:
            if own := own_term(kernel, term, args):
                return own
            if term.op == "input":
                assert given is not None
                return given
            if term.op == "fma":
                return args[0].intrinsic("fma", *args[1:])
            if term.op == "offset":
                return _checked_offset(*args)
            return ready[term] if term in ready else tiles[1 + _position(term)].load(*args)

        last = self.expression[-1]
        wanted = last.args if last.op in ("require", "scatter") else [len(self.expression) - 1]
        return emit_terms(self.expression, wanted, supply, OWN_TERMS)


def _position(term: Term) -> int:
    assert isinstance(term.detail, int)
    return int(term.detail)


def _checked_offset(index: Vec, extent: Vec, stride: Vec) -> Vec:
    wide = index.cast(I64)
    wrapped = (index < 0).select(wide + extent.cast(I64), wide)
    ((wrapped >= 0) & (wrapped < extent.cast(I64))).require(Fault.INDEX)
    return wrapped.cast(I32) * stride
