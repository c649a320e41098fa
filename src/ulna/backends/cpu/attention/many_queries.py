"""Attention with a query in each lane.

A block of queries is transposed once, and everything that follows has its layout: a row of a *tile* holds one number
for each query. So the softmax never adds across lanes, and keys and values need no packing:

    scores[key]   = sum over d   of  keys[key, d]        * queries[d]      the first factor of each product is
    sums[column] += sum over key of  values[key, column] * weights[key]    broadcast, and the second is a tile's row

Lanes past the last query repeat it. They come to the same result, and store it in the same place.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from ulna.backends.cpu.attention import skipping
from ulna.backends.cpu.attention.frame import (
    FLOAT,
    KEY_BLOCK,
    LOWEST,
    Form,
    Frame,
    Head,
    Keys,
    Rows,
    each,
    every,
    in_vectors,
    multiply_add,
)
from ulna.backends.cpu.kernels.transpose import transposed_squares
from ulna.codegen.transcendentals import exp_of_negative
from ulna.jit.language import Module
from ulna.jit.targets import Target
from ulna.jit.values import F32, I32, DType, Pointer, Vec, join

_MOST_TILE_ROWS = 8


def _most_vectors(target: Target) -> int:
    """Of queries in a block. Four rows of them, a row of the other factor and a broadcast must fit the registers."""
    return 4 if target.registers >= 32 else 3 if target.has_fma else 2


def _tile_rows(form: Form) -> list[int]:
    """For the queries, the sums, the scores, the three rows of running numbers, and each mask."""
    return [form.depth, form.width, KEY_BLOCK + _MOST_TILE_ROWS, 1, 1, 1, *[KEY_BLOCK] * len(form.masks)]


def scratch_bytes(form: Form, target: Target) -> int:
    return sum(_tile_rows(form)) * _most_vectors(target) * target.vector_bytes


class ManyQueries(Frame):
    def __init__(self, module: Module, name: str, form: Form) -> None:
        super().__init__(module, name, form)
        self.lanes, self.most_vectors = self.target.lanes(F32), _most_vectors(self.target)
        pitch, tiles, offset = self.most_vectors * self.target.vector_bytes, [], 0
        for rows in _tile_rows(form):
            tiles.append(Rows(self.scratch + offset, pitch))
            offset += rows * pitch
        self.queries, self.sums, self.scores, peaks, totals, shrinks, *self.masks = tiles
        self.peaks, self.totals, self.shrinks = peaks.start, totals.start, shrinks.start

    def emit(self) -> None:
        per_head = (self.query_count + (self.lanes - 1)) / self.lanes
        with self.runs(per_head, per_head, self.most_vectors) as (unit, self.vectors):
            self.first_query = unit % per_head * self.lanes
            self.end_query = (self.first_query + self.vectors * self.lanes).at_most(self.query_count)
            self._attend(self.head(unit / per_head))
        self.kernel.finish()

    @contextmanager
    def _each_vector(self) -> Iterator[tuple[Vec, Vec]]:
        """Its offset within a tile's row, and its first query."""
        with self.function.loop(self.vectors) as vector:
            yield vector * self.target.vector_bytes, self.first_query + vector * self.lanes

    def _attend(self, head: Head) -> None:
        function, scale = self.function, self.scale
        self._load_tile(self.queries, head.queries, function.index(self.form.depth), F32, lambda x: x * scale)
        if not skipping.may_skip(self.form):
            self._accumulate(head, head.existing)
        else:
            visible = skipping.visible_keys(self, head, self.first_query, self.end_query)
            begin, end = function.variable(visible.begin), function.variable(visible.end)
            with function.forever() as stop_if:
                keys = Keys(begin.get(), end.get())
                self._accumulate(head, keys)
                stop_if(keys.begin.equals(head.existing.begin) & keys.end.equals(head.existing.end))
                stop_if(skipping.was_exact(self, head, keys, self.first_query, self.end_query, self.peaks))
                begin.set(head.existing.begin)
                end.set(head.existing.end)
        self._store_results(head)

    def _accumulate(self, head: Head, keys: Keys) -> None:
        function, form, lanes = self.function, self.form, self.lanes
        with self._each_vector() as (offset, _):
            (self.peaks + offset).store(self.filled(LOWEST, lanes))
            (self.totals + offset).store(self.filled(0, lanes))
            with function.loop(self.form.width) as column:
                (self.sums.at(column) + offset).store(self.filled(0, lanes))
        with each(function, keys.begin, keys.end, KEY_BLOCK) as first_key:
            count = (keys.end - first_key).at_most(KEY_BLOCK)
            masks = [x.shifted(first_key * kind.dtype.itemsize) for x, kind in zip(head.masks, form.masks, strict=True)]
            for kind, mask, tile in zip(form.masks, masks, self.masks, strict=True):
                if kind.per_query:
                    self._load_tile(tile, mask, count, kind.dtype, lambda x: x.cast(F32))
            from_block = head._replace(
                keys=head.keys.from_row(first_key),
                values=head.values.from_row(first_key),
                masks=masks,
                start=head.start - first_key,
            )
            for vectors in range(1, self.most_vectors + 1):
                with function.when(self.vectors.equals(vectors)):
                    peaks = self._score(from_block, count, vectors)
                    self._weigh(count, peaks)
                    self._add_values(from_block.values, count, vectors)

    def _row(self, start: Pointer, vectors: int) -> list[Vec]:
        return [(start + vector * self.target.vector_bytes).load(F32, self.lanes) for vector in range(vectors)]

    def _store_row(self, start: Pointer, row: Iterable[Vec]) -> None:
        for vector, x in enumerate(row):
            (start + vector * x.nbytes).store(x)

    def _rows_at_once(self, vectors: int) -> int:
        """Of a product. They must hide the latency of additions, and fit the registers."""
        return _MOST_TILE_ROWS if vectors * _MOST_TILE_ROWS <= self.target.registers // 2 else 4

    def _product(
        self, factors: Sequence[Pointer], step: Vec | int, tile: Rows, depth: Vec | int, vectors: int
    ) -> list[list[Vec]]:
        """For each of `factors`, the sum over `depth` of a number there times a row of `tile`."""
        function, lanes = self.function, self.lanes
        sums = [[function.variable(self.filled(0, lanes)) for _ in range(vectors)] for _ in factors]
        with function.loop(depth) as i:
            row = self._row(tile.at(i), vectors)
            for factor, own in zip(factors, sums, strict=True):
                number = (factor + i * step).load(F32).spread(lanes)
                for total, x in zip(own, row, strict=True):
                    total.set(multiply_add(number, x, total.get()))
        return [[total.get() for total in own] for own in sums]

    def _score(self, head: Head, count: Vec, vectors: int) -> list[Vec]:
        """Fill the tile of scores, and give the new peaks. Rows past the last key repeat it, and are never read."""
        function, rows = self.function, self._rows_at_once(vectors)
        peaks = list(map(function.variable, self._row(self.peaks, vectors)))
        with function.loop(count, step=rows) as first:
            keys = [(first + i).at_most(count - 1) for i in range(rows)]
            products = self._product(list(map(head.keys.at, keys)), FLOAT, self.queries, self.form.depth, vectors)
            for i, (key, row) in enumerate(zip(keys, products, strict=True)):
                scores = [self._adjusted(head, x, key, vector) for vector, x in enumerate(row)]
                self._store_row(self.scores.at(first + i), scores)
                for peak, score in zip(peaks, scores, strict=True):
                    peak.set(peak.get().at_least(score))
        return [peak.get() for peak in peaks]

    def _adjusted(self, head: Head, scores: Vec, key: Vec, vector: int) -> Vec:
        masks = [
            (tile.at(key) + vector * scores.nbytes).load(F32, self.lanes).cast(kind.dtype)
            if kind.per_query
            else (mask.start + key * kind.dtype.itemsize).load(kind.dtype)
            for kind, mask, tile in zip(self.form.masks, head.masks, self.masks, strict=True)
        ]

        def distance() -> Vec:
            lanes = self.function.constants(range(vector * self.lanes, (vector + 1) * self.lanes), I32)
            queries = (self.first_query.cast(I32) + lanes).at_most(self.end_query.cast(I32) - 1)
            return queries + (head.start - key).cast(I32)

        return self.adjusted(scores, masks, distance)

    def _weigh(self, count: Vec, peaks: Sequence[Vec]) -> None:
        """Turn the scores into weights, and bring the running numbers up to date."""
        function, vectors = self.function, len(peaks)

        def below_peaks(row: Pointer) -> list[Vec]:
            return [exp_of_negative(x - peak) for x, peak in zip(self._row(row, vectors), peaks, strict=True)]

        shrinks, totals = below_peaks(self.peaks), [function.variable(self.filled(0, self.lanes)) for _ in peaks]
        self._store_row(self.shrinks, shrinks)
        self._store_row(self.peaks, peaks)
        with function.loop(count) as key:
            weights = below_peaks(self.scores.at(key))
            self._store_row(self.scores.at(key), weights)
            for total, weight in zip(totals, weights, strict=True):
                total.set(total.get() + weight)
        self._shrink_and_add(self.totals, [total.get() for total in totals])

    def _shrink_and_add(self, row: Pointer, parts: Sequence[Vec]) -> None:
        self._store_row(row, map(multiply_add, self._row(row, len(parts)), self._row(self.shrinks, len(parts)), parts))

    def _add_values(self, values: Rows, count: Vec, vectors: int) -> None:
        def add(first: Vec, columns: int) -> None:
            factors = [values.start + first * FLOAT + i * FLOAT for i in range(columns)]
            for i, row in enumerate(self._product(factors, values.stride, self.scores, count, vectors)):
                self._shrink_and_add(self.sums.at(first + i), row)

        rows = self._rows_at_once(vectors)
        rest = self.form.width % rows
        if whole := self.form.width - rest:
            with self.function.loop(whole, step=rows) as first:
                add(first, rows)
        if rest:
            add(self.function.index(whole), rest)

    # Into and out of tiles

    def _query_rows(self, matrix: Rows, first: Vec) -> list[Pointer]:
        return [matrix.at((first + lane).at_most(self.end_query - 1)) for lane in range(self.lanes)]

    def _load_tile(self, tile: Rows, matrix: Rows, columns: Vec, dtype: DType, convert: Callable[[Vec], Vec]) -> None:
        with self._each_vector() as (offset, query):
            rows = self._query_rows(matrix, query)

            def load(column: Vec, lanes: int) -> None:
                loaded = [convert((row + column * dtype.itemsize).load(dtype, lanes)) for row in rows]
                for i, row in enumerate(transposed_squares(loaded) if lanes > 1 else [join(loaded)]):
                    (tile.at(column + i) + offset).store(row)

            in_vectors(self.function, columns, self.lanes, load)

    def _store_results(self, head: Head) -> None:
        function, lanes = self.function, self.lanes
        with self._each_vector() as (offset, query):
            rows, total = self._query_rows(head.result, query), (self.totals + offset).load(F32, lanes)
            sums, reciprocal = self.sums.shifted(offset), self.filled(1, lanes) / total

            def store(column: Vec, count: int) -> None:
                results = [sums.at(column + i).load(F32, lanes) * reciprocal for i in range(count)]
                by_query = transposed_squares(results) if count > 1 else map(results[0].lane, range(lanes))
                for row, result in zip(rows, by_query, strict=True):
                    (row + column * FLOAT).store(result)

            in_vectors(function, function.index(self.form.width), lanes, store)
            with function.when(~every(~self.lacks_weights(head, total))), function.loop(lanes) as lane:
                own_total = (self.totals + offset + lane * FLOAT).load(F32)
                with function.when(self.lacks_weights(head, own_total)):
                    self.store_unweighted(head, (query + lane).at_most(self.end_query - 1))
