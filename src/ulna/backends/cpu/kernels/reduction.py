"""Loop nests that combine many elements into each result: sums, extremes and their indices, pools and running sums.

The elements behind one result are a few *runs*: equally spaced elements, from offsets that a table lists. So one
kernel serves any axes and any window. A 3×7 pool over a padded image of 10 × 10 × 16 floats has

    runs = [0, 640, 1280]    length = 7    stride = 64        (offsets and strides in bytes)

The nest's expression gets the result as its `input` term, and goes on with the division of a mean, requantization and
whatever pointwise ops were fused.

The vector lanes lie one of two ways. Across results, each lane accumulates its own: the 16 channels above. Along a
contiguous run, the lanes share one result, and are combined pairwise at the end. Their number comes from the shape and
never from the target, so the order of the arithmetic is the same everywhere.

A float32 accumulator loses digits as it grows: after a million terms the last ones hardly count. Long float32 sums
therefore accumulate in float64. Four terms at a time are first added pairwise in float32, which saves three
conversions in four, and is exact if they are equal. So the mean of a constant row is that constant.

Two common cases have nests of their own: `FewTerms` for small pools, and `ShortSearch` for each pixel's best class.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import TypeAlias

import numpy as np

from ulna.backends.cpu.kernels.loop_nest import Body, Evaluate, LoopNest, Tile
from ulna.backends.cpu.kernels.transpose import transposed_squares
from ulna.codegen.formulas import FORMULAS
from ulna.jit.language import Function
from ulna.jit.values import F32, F64, I32, DType, Vec, join
from ulna.native.kernel import ADDRESS, NUMBER, Kernel, Layout
from ulna.ops.reduction import extremes
from ulna.records import record

_COMBINERS = {
    "sum": "add",
    "sum_of_squares": "add",
    "prod": "mul",
    "max": "max",
    "min": "min",
    "max_of_numbers": "at_least",
}
_PAIRWISE_TERMS = 4

_Term: TypeAlias = Callable[[Vec, Vec], Vec]
"""What to accumulate, given some elements and the position in its run of the first."""


@record
class Reduction(LoopNest):
    """Reduces the nest's last tensor."""

    kind: str
    """One of `_COMBINERS`, or `argmax` or `argmin` over a single run."""
    accumulator: DType
    lanes_along_run: int
    """If more than 1, runs are contiguous and tiles are single elements."""
    has_centre: bool = False
    """Whether the squares are of the distances from the expression's first operand."""

    @property
    def layout(self) -> Layout:
        return {**super().layout, "runs": ADDRESS, "runs_bytes": NUMBER, "length": NUMBER, "stride": NUMBER}

    def prepare(self, kernel: Kernel) -> Body:
        runs = _Runs(self, kernel)
        dtype = next(term.dtype for term in self.expression if term.op == "input")
        return lambda tiles, evaluate: tiles[0].store(*evaluate(runs.result(tiles).cast(dtype)))


class _Runs:
    """Emits the loops over the elements behind a tile of results."""

    def __init__(self, spec: Reduction, kernel: Kernel) -> None:
        self._spec, self._function = spec, kernel.function
        self._table, self._table_bytes = kernel.address("runs"), kernel.number("runs_bytes")
        self._length, self._stride = kernel.number("length"), kernel.number("stride")
        self._lanes = max(spec.lanes_along_run, spec.height * spec.width)

    def result(self, tiles: Sequence[Tile]) -> Vec:
        kind, dtype, source = self._spec.kind, self._spec.accumulator, tiles[-1]
        if self._spec.has_centre:
            centre = tiles[1].load()
            return self._reduce(source, kind, dtype, lambda x, _: _square(x - centre))
        if kind == "sum_of_squares":
            return self._reduce(source, kind, dtype, lambda x, _: _square(x))
        if kind in _COMBINERS:
            return self._reduce(source, kind, dtype, lambda x, _: x)
        if self._spec.lanes_along_run > 1:
            return self._search_along_run(source)
        return self._search_across_results(source)

    def _reduce(self, source: Tile, kind: str, dtype: DType, term: _Term) -> Vec:
        function, length, step = self._function, self._length, self._spec.lanes_along_run
        combine, identity = FORMULAS[_COMBINERS[kind]], function.constant(_identity(kind, dtype), dtype)
        accumulator = function.variable(identity.spread(self._lanes))
        is_widened = (source.access.dtype, self._spec.accumulator) == (F32, F64)

        def accumulate(terms: Vec) -> None:
            accumulator.set(combine(accumulator.get(), terms.cast(dtype)))

        with function.loop(self._table_bytes, step=4) as entry:
            run = function.index((self._table + entry).load(I32))

            def terms_at(position: Vec) -> Vec:
                x = self._load(source, run, position)
                return term(x if is_widened else x.cast(self._spec.accumulator), position)

            in_vectors = length & -step
            if is_widened:
                in_groups = length & -(_PAIRWISE_TERMS * step)
                with function.when(in_groups > 0), function.loop(in_groups, step=_PAIRWISE_TERMS * step) as position:
                    a, b, c, d = (terms_at(position + i * step) for i in range(_PAIRWISE_TERMS))
                    accumulate(a.unfused("fadd", b).unfused("fadd", c.unfused("fadd", d)))
                with (
                    function.when(in_groups < in_vectors),
                    function.loop(in_vectors, start=in_groups, step=step) as position,
                ):
                    accumulate(terms_at(position))
            else:
                with function.loop(in_vectors, step=step) as position:
                    accumulate(terms_at(position))
            if step > 1:  # the run's last vector overlaps the one before
                left = length - in_vectors
                with function.when(left > 0):
                    last = terms_at(length - step).cast(dtype)
                    if _COMBINERS[kind] in ("add", "mul"):  # an extreme is the same if a term counts twice
                        is_new = function.constants(range(step - 1, -1, -1), I32) < left.cast(I32)
                        last = is_new.select(last, identity)
                    accumulate(last)
        return across_lanes(accumulator.get(), combine) if step > 1 else accumulator.get()

    def _load(self, source: Tile, run: Vec, position: Vec) -> Vec:
        if self._spec.lanes_along_run == 1:
            return source.load(run + position * self._stride)
        dtype = source.access.dtype
        return (source.start + run + position * dtype.itemsize).load(dtype, self._lanes)

    def _search_across_results(self, source: Tile) -> Vec:
        search = _Search(self._function, self._spec.kind.removeprefix("arg"), self._spec.accumulator, I32, self._lanes)
        with self._function.loop(self._length) as position:
            search.offer(source.load(position * self._stride).cast(self._spec.accumulator), position.cast(I32))
        return search.position.get()

    def _search_along_run(self, source: Tile) -> Vec:
        """The same in two passes: the extreme, and then the least position that holds it or a NaN."""
        best = self._reduce(source, self._spec.kind.removeprefix("arg"), self._spec.accumulator, lambda x, _: x)

        def position_if_best(x: Vec, first: Vec) -> Vec:
            positions = self._function.constants(range(self._lanes), I32) + first.cast(I32)
            is_best = x.equals(best) | ~x.equals(x)
            return is_best.select(positions, positions.constant(2**31 - 1))

        return self._reduce(source, "min", I32, position_if_best)


class _Search:
    """In each lane, the position of the first `max` or `min` among those offered, or of the first NaN."""

    def __init__(self, function: Function, kind: str, dtype: DType, position_type: DType, lanes: int) -> None:
        self._kind = kind
        self._best = function.variable(function.constant(_identity(kind, dtype), dtype).spread(lanes))
        self.position = function.variable(function.constant(0, position_type).spread(lanes))

    def offer(self, x: Vec, position: Vec) -> None:
        best = self._best.get()
        is_no_better = x <= best if self._kind == "max" else x >= best  # false if `x` is NaN
        wins = ~is_no_better & best.equals(best)
        self._best.set(wins.select(x, best))
        self.position.set(wins.select(position, self.position.get()))


def _square(x: Vec) -> Vec:
    return x * x


def across_lanes(vector: Vec, combine: Callable[[Vec, Vec], Vec]) -> Vec:
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = combine(vector.part(0, half), vector.part(half, half))
    return vector


def _identity(kind: str, dtype: DType) -> float:
    lowest, highest = extremes(dtype)
    return {"max": lowest, "max_of_numbers": lowest, "min": highest, "prod": 1}.get(kind, 0)


@record
class FewTerms(LoopNest):
    """A reduction across results with so few terms that loops over them would cost more than they do."""

    kind: str
    accumulator: DType
    terms: int

    @property
    def layout(self) -> Layout:
        return {**super().layout, "offsets": [NUMBER] * self.terms}

    def prepare(self, kernel: Kernel) -> Body:
        offsets, combine = kernel.numbers("offsets"), FORMULAS[_COMBINERS[self.kind]]
        dtype = next(term.dtype for term in self.expression if term.op == "input")

        def body(tiles: Sequence[Tile], evaluate: Evaluate) -> None:
            terms = (tiles[-1].load(offset).cast(self.accumulator) for offset in offsets)
            tiles[0].store(*evaluate(reduce(combine, terms).cast(dtype)))

        return body


@record
class ShortSearch(LoopNest):
    """The position of the extreme in a short contiguous run, such as a pixel's classes, with a result in each lane.

    A `piece` of each lane's run is loaded at once, and the pieces are transposed in registers. The last piece
    overlaps the one before, which is harmless, since an element that has lost once loses again.
    """

    kind: str
    piece: int

    @property
    def layout(self) -> Layout:
        return {**super().layout, "length": NUMBER}

    def prepare(self, kernel: Kernel) -> Body:
        function, length = kernel.function, kernel.number("length")
        position_type = np.dtype(f"uint{8 * self.tensors[-1].dtype.itemsize}")  # in lanes as wide as the elements'

        def body(tiles: Sequence[Tile], evaluate: Evaluate) -> None:
            source = tiles[-1]
            search = _Search(function, self.kind, source.access.dtype, position_type, self.width)
            with function.loop(length, step=self.piece) as next_start:
                start = next_start.at_most(length - self.piece)
                first_position = start.cast(position_type).spread(self.width)
                for place, x in enumerate(self._transposed(source, start)):
                    search.offer(x, first_position + place)
            tiles[0].store(*evaluate(search.position.get().cast(I32)))

        return body

    def _transposed(self, source: Tile, start: Vec) -> list[Vec]:
        """For each place in the piece that begins at `start`, its element of every lane's run."""
        dtype, piece = source.access.dtype, self.piece
        place, pieces = source.start + start * dtype.itemsize, []
        for _ in range(self.width):
            pieces.append(place.load(dtype, piece))
            place = (place + source.column_bytes).opaque()  # or LLVM keeps every lane's offset, on the stack
        pieces += pieces[-1:] * (piece - self.width)  # a narrower tile repeats its last run
        squares = transposed_squares([join(pieces[row::piece]) for row in range(piece)])
        return [vector.part(0, self.width) for vector in squares]


@record
class RunningSums(LoopNest):
    """Walks a line of `length` elements from each position of its last tensor, and stores the sum so far at each."""

    accumulator: DType

    @property
    def layout(self) -> Layout:
        return {**super().layout, "length": NUMBER, "stride": NUMBER, "output_stride": NUMBER}

    def prepare(self, kernel: Kernel) -> Body:
        function, length = kernel.function, kernel.number("length")
        stride, output_stride = kernel.number("stride"), kernel.number("output_stride")

        def body(tiles: Sequence[Tile], evaluate: Evaluate) -> None:
            output, source = tiles[0], tiles[-1]
            accumulator = function.variable(function.constant(0, self.accumulator).spread(self.height * self.width))
            with function.loop(length) as position:
                accumulator.set(accumulator.get() + source.load(position * stride).cast(self.accumulator))
                (result,) = evaluate(accumulator.get())
                output.store(result, position * output_stride)

        return body
