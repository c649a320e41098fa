"""A chain of layers as a loop over bands of rows.

A window needs rows from the band before. A *line buffer* keeps those, so they aren't computed again, and the window's
results lag behind its operand. For expand, a padded 3x3 depthwise and project, in bands of four rows:

    trip                      0          1         2
    expand writes rows        0..3       4..7      8..11
    depthwise reads rows      -2..3      2..7      6..11       two kept rows, and four new ones
    project writes rows       -1..2      3..6      7..10

Rows above and below the image are computed like any others, and then cleared or left in a halo.

Each thread has a *strip* of the image, so that its line buffers stay in its own cache. To the loop's body the strips
are the images of a batch. A lower strip starts with nothing in its line buffers, so its first results are wrong. The
strip above reaches those rows in its last trips, and overwrites them.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, reduce
from typing import NamedTuple

from ulna.backends.cpu.lower.band_ops import Band, LineBuffer, RowBands
from ulna.backends.cpu.passes.row_reach import Reach, op_for_band
from ulna.extents import deferred_int, example, maximum, span, surely_equal
from ulna.ir import Graph, Node, TensorType, Value
from ulna.limits import MAX_TENSOR_BYTES
from ulna.ops import Builder, Pads
from ulna.ops.window import widest

BAND_BYTES = 768 * 1024
"""For each thread: one band of all the chain's tensors."""
MAX_WASTE = 1 / 20
"""The share of the rows that may be computed only to fill the line buffers."""
_NO_HALO = ((0, 0), (0, 0))


class _Schedule(NamedTuple):
    """Rows here are those of the chain's lowest tensor."""

    trips: int
    band_rows: int
    strips: int
    strip_rows: int
    """From the start of one strip to that of the next."""


def _height(value: Value) -> int:
    return value.shape[1]


def _band_rows(rows: int, row_bytes: int, budget: int, least: int) -> int:
    """Of the heights near the most that fits, the one that overshoots the last row by the least."""
    most = max(min(budget // row_bytes, rows // 3), least)
    return min(range(most, max(most // 2, least - 1), -1), key=lambda height: -rows % height)


class Chain:
    """Neighbouring nodes, and where their bands lie."""

    def __init__(self, nodes: Sequence[Node], reaches: Mapping[Node, Reach], threads: int) -> None:
        self.nodes, self._reaches = nodes, reaches
        tensors = [x for node in nodes for x in (*self._banded_operands(node), node.output)]
        self._strips = threads if all(surely_equal(x.shape[0], 1) for x in tensors) else 1
        self._threads, self._lowest = threads, min(example(_height(x)) for x in tensors)
        self._rates = {x: round(example(_height(x)) / self._lowest) for x in tensors}
        """Each tensor's rows for one row of the lowest."""
        self._starts: dict[Value, int] = {}
        """The first row that each node computes. None is above 0."""
        self._first_right: dict[Value, int] = {}
        """The first row that each node gets right, in a strip that starts with empty line buffers."""
        for node in nodes:
            reach, inner = reaches[node], [x for x in self._banded_operands(node) if x in self._starts]
            self._starts[node.output] = min([reach.first_to_reach(self._starts[x]) for x in inner], default=0)
            self._first_right[node.output] = max([reach.first_within(self._first_right[x]) for x in inner], default=0)

    def _banded_operands(self, node: Node) -> list[Value]:
        return [node.inputs[position] for position in self._reaches[node].operands]

    def _uses(self) -> Iterator[tuple[Value, Reach, Value]]:
        """Each banded operand, with how it is read and for which result."""
        return ((x, self._reaches[node], node.output) for node in self.nodes for x in self._banded_operands(node))

    @cached_property
    def _overlap(self) -> int:
        """The rows that a strip gets wrong."""
        return max(math.ceil((self._first_right[y] - start) / self._rates[y]) for y, start in self._starts.items())

    @cached_property
    def _kept_rows(self) -> dict[Value, int]:
        """For each node's result, the rows of the band before that any of its readers needs."""
        starts, kept = self._starts, dict.fromkeys(self._starts, 0)
        for x, reach, y in self._uses():
            if x in starts:
                kept[x] = max(kept[x], starts[x] - reach.first_read(starts[y]))
        return kept

    @cached_property
    def _least_band_rows(self) -> int:
        """A band must hold all the rows that the next one keeps."""
        return max(2, *(math.ceil(kept / self._rates[x]) for x, kept in self._kept_rows.items()))

    @cached_property
    def _row_bytes(self) -> int:
        """Of all tensors in a strip, for one row of the lowest."""
        return sum(rate * x.dtype.itemsize * x.shape[0] * x.shape[2] * x.shape[3] for x, rate in self._rates.items())

    @property
    def _strip_budget(self) -> int:
        return BAND_BYTES * self._threads // self._strips

    def is_compact(self) -> bool:
        """Whether the rates agree, few rows are wasted, and the weights and the least band fit the cache."""
        rates = self._rates
        if any(rates[x] * reach.factor != rates[y] * reach.stride for x, reach, y in self._uses()):
            return False
        lag = max(-start / rates[y] for y, start in self._starts.items())
        wasted_rows = lag + (self._strips - 1) * self._overlap
        weight_bytes = sum(x.type.nbytes for node in self.nodes for x in node.inputs if x.constant)
        least_bytes = weight_bytes + self._least_band_rows * example(self._row_bytes)
        has_rows_for_all = self._lowest >= 3 * self._strips * self._least_band_rows
        return has_rows_for_all and wasted_rows <= MAX_WASTE * self._lowest and least_bytes <= 2 * self._strip_budget

    def _schedule(self, results: Sequence[Value]) -> _Schedule:
        strips, overlap, least = self._strips, self._overlap, self._least_band_rows
        rows = reduce(maximum, [-(-(_height(y) - self._starts[y]) // self._rates[y]) for y in results])
        if strips > 1:
            # With this many, a strip has left its wrong rows behind before the strip above gets to them.
            rows = maximum(-(-(rows + (strips - 1) * overlap) // strips), 3 * maximum(overlap, least))
        band_rows = deferred_int(
            _band_rows, rows, self._row_bytes, self._strip_budget, least, within=(least, MAX_TENSOR_BYTES)
        )
        trips = -(-rows // band_rows)
        return _Schedule(trips, band_rows, strips, rows - overlap if strips > 1 else 0)

    def as_loop(self, results: Sequence[Value]) -> tuple[RowBands, list[Value]]:
        """The op, and its operands."""
        body = _Body(self._schedule(results), self._rates, self._kept_rows)
        for node in self.nodes:
            body.add(node, self._reaches[node], self._starts[node.output])
        return body.loop(results)


class _Body:
    """Writes a chain's nodes for one band of each strip."""

    def __init__(self, schedule: _Schedule, rates: Mapping[Value, int], kept_rows: Mapping[Value, int]) -> None:
        self._builder, self._schedule, self._rates, self._kept_rows = Builder(), schedule, rates, kept_rows
        self._bands: dict[Value, tuple[Value, int]] = {}
        """For each node's result: its band, and the first row that it computes."""
        self._line_buffers: dict[Value, tuple[Value, int]] = {}
        """Likewise with the kept rows. Readers share one, since a second would be a copy of the band."""
        self._reads: dict[Value, Band] = {}
        """For each input of the body."""
        self._halos: dict[Value, Pads] = {}
        """For each operand of the loop."""

    def _band(self, whole: Value, position: int, first_row: int, first_column: int = 0) -> Band:
        rate = self._rates[whole]
        return Band(
            position, first_row, first_column, rate * self._schedule.band_rows, rate * self._schedule.strip_rows
        )

    def _halo(self, whole: Value, band: Value, where: Band) -> Pads:
        trips, _, strips, _ = self._schedule
        end_row = where.first_row + (trips - 1) * where.trip_rows + (strips - 1) * where.strip_rows + _height(band)
        rows = max(-where.first_row, 0), maximum(end_row - _height(whole), 0)
        return rows, (-where.first_column, where.first_column + band.shape[2] - whole.shape[2])

    def _operand_position(self, whole: Value) -> int:
        self._halos.setdefault(whole, _NO_HALO)
        return list(self._halos).index(whole)

    def _all_of(self, whole: Value) -> Value:
        own = Value(whole.type)
        self._reads[own] = Band(self._operand_position(whole))
        return own

    def _from_outside(self, whole: Value, first_row: int, rows: int, column_pads: tuple[int, int]) -> Value:
        images, _, columns, channels = whole.shape
        shape = images * self._schedule.strips, rows, columns + sum(column_pads), channels
        band = Value(TensorType(shape, whole.storage))
        where = self._reads[band] = self._band(whole, self._operand_position(whole), first_row, -column_pads[0])
        self._halos[whole] = widest(self._halos[whole], self._halo(whole, band, where))
        return band

    def _line_buffer(self, whole: Value) -> tuple[Value, int]:
        if whole not in self._line_buffers:
            (band, start), kept = self._bands[whole], self._kept_rows[whole]
            op = LineBuffer(kept, self._band(whole, 0, start - kept), _height(whole))
            self._line_buffers[whole] = self._builder.apply(op, band), start - kept
        return self._line_buffers[whole]

    def _from_inside(self, whole: Value, first_row: int, rows: int, reach: Reach) -> Value:
        band, start = self._bands[whole]
        if first_row < start or reach.is_padded:
            band, start = self._line_buffer(whole)
        skipped = first_row - start
        if skipped or _height(band) - rows >= reach.stride:  # a window ignores fewer rows than its stride
            band = self._builder.slice(band, 1, span(skipped, skipped + rows))
        return band

    def add(self, node: Node, reach: Reach, start: int) -> None:
        self._builder.layers, rows = node.layers, self._rates[node.output] * self._schedule.band_rows
        first_row, rows_read, column_pads = reach.first_read(start), reach.rows_read(rows), reach.column_pads
        operands = []
        for position, x in enumerate(node.inputs):
            if position not in reach.operands:
                operands.append(x if x.constant else self._all_of(x))
            elif x in self._bands:
                operands.append(self._from_inside(x, first_row, rows_read, reach))
            else:
                operands.append(self._from_outside(x, first_row, rows_read, column_pads))
                column_pads = (0, 0)  # the whole tensor's halo has padded them
        op = op_for_band(node, node.output.shape[0] * self._schedule.strips, rows, column_pads)
        self._bands[node.output] = self._builder.apply(op, *operands, storage=node.output.storage), start

    def loop(self, results: Sequence[Value]) -> tuple[RowBands, list[Value]]:
        bands = tuple(self._bands[y][0] for y in results)
        writes = tuple(self._band(y, position, self._bands[y][1]) for position, y in enumerate(results))
        op = RowBands(
            Graph(tuple(self._reads), tuple(self._builder.nodes), bands),
            self._schedule.trips,
            reads=tuple(self._reads.values()),
            writes=writes,
            results=tuple(y.type for y in results),
            halos=(*self._halos.values(), *map(self._halo, results, bands, writes)),
        )
        return op, list(self._halos)
