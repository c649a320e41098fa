"""The vocabulary in which importers, decompositions and passes write core ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ulna.errors import ModelError
from ulna.extents import Deferred, as_integer, has_free, is_free, is_whole, span, surely_same
from ulna.ir import INT32, Array, Graph, Quantization, Storage, TensorType, Value
from ulna.ir.constant import SMALL
from ulna.ops.checks import require
from ulna.ops.control import If, Scan, ScanWhile, While
from ulna.ops.elementwise import Clamp, Convert, Map, Reinterpret, Select
from ulna.ops.host import Host, WithSizes
from ulna.ops.indexing import Gather
from ulna.ops.linear import MatMul
from ulna.ops.movement import Broadcast, Concat, Pad, PadMode, Reshape, Slice, Transpose
from ulna.ops.reduction import Reduce, Reduction
from ulna.ops.shape_tensors import is_known, sources_of
from ulna.ops.tracer import Tracer, ValueNeeded, constant

Operand: TypeAlias = Value | Array | float
"""A number or array becomes a constant of the other operands' real type."""
Body: TypeAlias = Callable[["Builder", Sequence[Value]], Sequence[Value]]
"""Traces a branch or loop into the builder that it is given. It may read values from outside."""
_BATCH_BYTES = 1 << 20
_MOST_BATCHED_TRIPS = 256


def positive_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} doesn't fit a tensor of rank {rank}")
    return int(axis) % rank


def _values(b: Builder, operands: Sequence[Operand]) -> list[Value]:
    """The operands, with each number or array made a tensor of the first tensor's real type."""
    dtype = next(x.storage.real_dtype for x in operands if isinstance(x, Value))
    try:
        return [
            x if isinstance(x, Value) else b.scalar(x, dtype) if has_free(x) else constant(x, dtype) for x in operands
        ]
    except (OverflowError, ValueError):
        raise ModelError(f"a number that it computes with doesn't fit its operands' type, {dtype}") from None


class Builder(Tracer):
    """Any op takes quantized operands as the real numbers that they stand for.

    Arithmetic on them gives float32, and movement keeps their storage. An importer therefore writes a
    quantized layer as it would a float one, and ends with `convert`, which a pass merges into the op before.
    Axes may be negative here, and an op that would change nothing is left out.
    """

    # Element by element

    def map(self, function: str, *operands: Operand) -> Value:
        return self.apply(Map(function), *_values(self, operands))

    def add(self, x: Operand, y: Operand) -> Value:
        return self.map("add", x, y)

    def sub(self, x: Operand, y: Operand) -> Value:
        return self.map("sub", x, y)

    def mul(self, x: Operand, y: Operand) -> Value:
        return self.map("mul", x, y)

    def div(self, x: Operand, y: Operand) -> Value:
        return self.map("div", x, y)

    def clamp(self, x: Value, low: float = -math.inf, high: float = math.inf) -> Value:
        if has_free((low, high)):
            return self.map("min", self.map("max", x, low), high)
        if low == -math.inf and high == math.inf:
            return x
        if x.storage.real_dtype.kind not in "iu":
            return self.apply(Clamp(float(low), float(high)), x)
        least, greatest = x.storage.bounds
        return self.map("min", self.map("max", x, max(low, least)), min(high, greatest))

    def select(self, condition: Value, x: Operand, y: Operand) -> Value:
        return self.apply(Select(), condition, *_values(self, [x, y]))

    def convert(self, x: Value, storage: Storage) -> Value:
        return x if x.storage == storage else self.apply(Convert(storage), x)

    def cast(self, x: Value, dtype: DTypeLike) -> Value:
        """The numbers that `x` stands for, as plain `dtype`."""
        return self.convert(x, Storage(np.dtype(dtype)))

    def reinterpret(self, x: Value, quantization: Quantization | None) -> Value:
        """The same integers, standing for other numbers or, without a quantization, for themselves."""
        if x.quantization == quantization:
            return x
        return self.apply(Reinterpret(Storage(x.dtype, quantization)), x)

    # Movement

    def reshape(self, x: Value, shape: Iterable[int]) -> Value:
        """One extent may be -1, for whatever is left."""
        extents = list(map(as_integer, shape))
        if extents.count(-1) == 1 and (rest := -math.prod(extents)) > 0 and x.type.size % rest == 0:
            extents[extents.index(-1)] = x.type.size // rest
        return x if surely_same(extents, x.shape) else self.apply(Reshape(tuple(extents)), x)

    def squeeze(self, x: Value, axes: Iterable[int]) -> Value:
        gone = {positive_axis(axis, x.rank) for axis in axes}
        require(all(x.shape[axis] == 1 for axis in gone), f"{list(x.shape)} has no 1 at axes {sorted(gone)}")
        return self.reshape(x, [n for axis, n in enumerate(x.shape) if axis not in gone])

    def unsqueeze(self, x: Value, axes: Sequence[int]) -> Value:
        """`axes` are the places of the new axes in the result."""
        shape = list(x.shape)
        for axis in sorted(positive_axis(axis, x.rank + len(axes)) for axis in axes):
            shape.insert(axis, 1)
        return self.reshape(x, shape)

    def transpose(self, x: Value, order: Iterable[int]) -> Value:
        axes = tuple(positive_axis(axis, x.rank) for axis in order)
        return x if axes == tuple(range(x.rank)) else self.apply(Transpose(axes), x)

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        order = list(range(x.rank))
        order.insert(positive_axis(destination, x.rank), order.pop(positive_axis(source, x.rank)))
        return self.transpose(x, order)

    def slice(self, x: Value, axis: int, kept: range) -> Value:
        axis = positive_axis(axis, x.rank)
        return self.crop(x, [kept if i == axis else span(n) for i, n in enumerate(x.shape)])

    def item(self, x: Value, index: int) -> Value:
        """`x[index]`, without the first axis."""
        return self.squeeze(self.slice(x, 0, span(index, index + 1)), [0])

    def crop(self, x: Value, ranges: Iterable[range]) -> Value:
        kept = tuple(ranges)
        return x if len(kept) == x.rank and all(map(is_whole, kept, x.shape)) else self.apply(Slice(kept), x)

    def reverse(self, x: Value, axis: int) -> Value:
        return self.slice(x, axis, span(x.shape[positive_axis(axis, x.rank)])[::-1])

    def split(self, x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
        extent = x.shape[positive_axis(axis, x.rank)]
        if sum(sizes) != extent or any(size < 0 for size in sizes):
            raise ModelError(f"an axis of {extent} can't be split into {list(map(as_integer, sizes))}")
        ends = accumulate(sizes)
        return [self.slice(x, axis, span(end - size, end)) for size, end in zip(sizes, ends, strict=True)]

    def unstack(self, x: Value, axis: int) -> list[Value]:
        """The inverse of `stack`, along a short axis."""
        return [self.squeeze(part, [axis]) for part in self.split(x, axis, [1] * x.shape[positive_axis(axis, x.rank)])]

    def broadcast(self, x: Value, shape: Iterable[int]) -> Value:
        extents = tuple(map(as_integer, shape))
        return x if surely_same(extents, x.shape) else self.apply(Broadcast(extents), x)

    def scalar(self, number: Any, dtype: DTypeLike) -> Value:
        """A number that may be a free extent, or a deferred float."""
        if not has_free(number):
            return constant(number, dtype)
        exact_dtype = np.float64 if isinstance(number, Deferred) else np.int64
        return self.cast(self.shape_tensor([number], (), exact_dtype), dtype)

    def full(self, shape: Iterable[int], fill: float, dtype: DTypeLike) -> Value:
        return self.broadcast(self.scalar(fill, dtype), shape)

    def arange(self, count: int, dtype: DTypeLike) -> Value:
        """0, 1, 2 and so on. A long one is made by ops, so that it counts against the budget for folding."""
        if is_free(count):
            return self.from_extents(np.arange, [count], TensorType((count,), Storage(np.dtype(dtype))))
        if count <= SMALL:
            return constant(np.arange(count), dtype)
        starts = self.unsqueeze(self.mul(self.arange(-(-count // SMALL), np.int64), SMALL), [1])
        numbers = self.reshape(self.add(starts, np.arange(SMALL)), [-1])
        return self.cast(self.slice(numbers, 0, range(count)), dtype)

    def index_table(self, function: Callable[..., Array], arguments: Sequence[object], count: int) -> Value:
        """The `count` indices `function(*arguments)`, where extents among the arguments may be free."""
        return self.from_extents(function, arguments, TensorType((count,), Storage(INT32)))

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        require(parts, "there is nothing to concatenate")
        return parts[0] if len(parts) == 1 else self.apply(Concat(positive_axis(axis, parts[0].rank)), *parts)

    def stack(self, parts: Sequence[Value], axis: int) -> Value:
        return self.concat([self.unsqueeze(part, [axis]) for part in parts], axis)

    def pad(
        self, x: Value, pads: Iterable[Sequence[int]], mode: PadMode = "constant", fill: Value | float = 0
    ) -> Value:
        """A number to `fill` with is rounded into the storage of `x`."""
        pairs = tuple((as_integer(before), as_integer(after)) for before, after in pads)
        if surely_same(pairs, [(0, 0)] * x.rank):
            return x
        if mode != "constant":
            return self.apply(Pad(pairs, mode), x)
        if not isinstance(fill, Value):
            storage = Storage(x.storage.real_dtype) if x.storage.is_per_axis else x.storage
            fill = constant(storage.encode(fill), quantization=storage.quantization)
        return self.apply(Pad(pairs), x, self.reshape(fill, ()))

    def gather(self, x: Value, indices: Value | Array, axis: int, batch_axes: int = 0) -> Value:
        indices = indices if isinstance(indices, Value) else constant(indices)
        return self.apply(Gather(positive_axis(axis, x.rank), batch_axes), x, indices)

    # Reductions and products

    def reduce(self, kind: Reduction, x: Value, axes: Iterable[int], keep_axes: bool = True) -> Value:
        reduced = tuple(sorted({positive_axis(axis, x.rank) for axis in axes}))
        y = self.apply(Reduce(kind, reduced), x) if reduced else x
        return y if keep_axes else self.squeeze(y, reduced)

    def matmul(self, x: Value, weights: Value, bias: Value | None = None) -> Value:
        return self.apply(MatMul(), x, weights, *([bias] if bias else []))

    # Python functions

    def host(
        self,
        label: str,
        function: Callable[..., Sequence[Array]],
        operands: Sequence[Value],
        results: Sequence[TensorType],
        sizes: Sequence[object] = (),
    ) -> Sequence[Value]:
        """See `Host`. With constant operands, even an extent that depends on the data is known at once.

        The function is given the `sizes` after its arrays. A free extent that it captures instead is pinned.
        """
        function = WithSizes(function, tuple(sizes)) if sizes else function
        return self.apply_all(Host(label, function, tuple(results)), operands)

    # Control flow

    def branch(self, condition: Value, then: Body, otherwise: Body) -> Sequence[Value]:
        """Both bodies take no arguments. If their results differ in type, the condition must be known."""
        require(condition.type.size == 1, "a branch's condition must be one boolean")
        if condition.constant is None:
            graphs, captured = self._bodies([then, otherwise], [])
            if surely_same(*([value.type for value in graph.outputs] for graph in graphs)):
                return self.apply_all(If(*graphs), [condition, *captured])
        return (then if self.known(condition).item() else otherwise)(self, [])

    def loop(self, condition: Body, body: Body, variables: Sequence[Value]) -> Sequence[Value]:
        """The variables after `while condition(variables): variables = body(variables)`."""
        graphs, captured = self._bodies([condition, body], [value.type for value in variables])
        return self.apply_all(While(*graphs), [*variables, *captured])

    def scan(self, body: Body, variables: Sequence[Value], sequences: Sequence[Value]) -> Sequence[Value]:
        """The last variables, then the stacked items: see `Scan`."""
        if sequences and all(surely_same(x.shape[:1], (1,)) for x in sequences):
            results = body(self, [*variables, *(self.squeeze(x, [0]) for x in sequences)])
            count = len(variables)
            return [*results[:count], *(self.unsqueeze(item, [0]) for item in results[count:])]

        def stackable(builder: Builder, values: Sequence[Value]) -> list[Value]:
            """Items and their sequence share a storage, so it can't name an axis."""
            return [builder.cast(x, x.storage.real_dtype) if x.storage.is_per_axis else x for x in values]

        def step(inner: Builder, arguments: Sequence[Value]) -> list[Value]:
            results = body(inner, arguments)
            return [*results[: len(variables)], *stackable(inner, results[len(variables) :])]

        sequences = stackable(self, sequences)
        items = [TensorType(x.shape[1:], x.storage) for x in sequences]
        (graph,), captured = self._bodies([step], [*(value.type for value in variables), *items])
        return self.apply_all(Scan(graph, len(variables), len(sequences)), [*variables, *sequences, *captured])

    def scan_while(self, body: Body, variables: Sequence[Value]) -> Sequence[Value]:
        """A batch of trips, as many as a little memory holds the items of: see `ScanWhile`."""
        (graph,), captured = self._bodies([body], [value.type for value in variables])
        item_bytes = sum(item.type.nbytes for item in graph.outputs[len(variables) :])
        # About min(_BATCH_BYTES / item_bytes, _MOST_BATCHED_TRIPS), without a comparison that would guard free extents.
        trips = 1 + _BATCH_BYTES // (item_bytes + _BATCH_BYTES // _MOST_BATCHED_TRIPS)
        return self.apply_all(ScanWhile(graph, len(variables), trips), [*variables, *captured])

    def for_each(self, body: Body, batches: Sequence[Value]) -> Sequence[Value]:
        """The stacked results of `body` for each item along the first axis."""
        if is_free(count := batches[0].shape[0]):
            return self.scan(body, [], batches)
        results = [body(self, [self.item(x, index) for x in batches]) for index in range(count)]
        return [self.stack(parts, 0) for parts in zip(*results, strict=True)]

    def _bodies(self, bodies: Sequence[Body], types: Sequence[TensorType]) -> tuple[list[Graph], list[Value]]:
        """Graphs that take `types` and then the same outer values, and those values."""
        traced = []
        for body in bodies:
            inner = self.child()
            try:
                traced.append((inner, [inner.local(y) for y in body(inner, [inner.input(t) for t in types])]))
            except ValueNeeded as needed:
                raise ValueNeeded(inner._outer_source(needed.value)) from None
        captured = list(dict.fromkeys(value for inner, _ in traced for value in inner.captures))
        return [inner.graph(results, captured) for inner, results in traced], captured

    def _outer_source(self, value: Value) -> Value:
        """What the enclosing graph must learn at a graph break, for this body to know `value`.

        If `value` is arithmetic on a few integers from outside, that is the first unknown one of them.
        """
        outer = {inner: original for original, inner in self.captures.items()}
        sources = sources_of(value)
        if sources and all(source in outer for source in sources):
            return next((outer[source] for source in sources if not is_known(outer[source])), value)
        return value
