"""Recording nodes into a graph, folding constants on the way."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ulna.errors import ModelError
from ulna.extents import Extent, as_integer, example, has_free, pin_captured, pinned
from ulna.ir import UNKNOWN, Array, Constant, Graph, Node, Op, Quantization, Shape, Storage, TensorType, Value
from ulna.ir.types import TooLarge, stored_weights
from ulna.limits import MAX_NESTING, MAX_NODES
from ulna.ops import shape_tensors
from ulna.ops.folding import FoldingBudget, OverBudget, barrier, is_barrier
from ulna.ops.from_extents import FromExtents
from ulna.ops.host import Host, WithSizes

_is_constant = attrgetter("constant")
_MAX_WEIGHTS_PER_ELEMENT = 4
"""A byte of a file holds up to four 2-bit weights."""


class ValueNeeded(Exception):
    """A shape, axis or size depends on `value`, which is known only when the model runs."""

    def __init__(self, value: Value) -> None:
        super().__init__(value)
        self.value = value


def constant(
    data: ArrayLike, dtype: DTypeLike | None = None, quantization: Quantization | None = None, name: str = ""
) -> Value:
    """A constant whose elements, as stored, are `data`. The array is shared, not copied."""
    array = np.asarray(data, dtype)
    kind = TensorType(array.shape, Storage(array.dtype, quantization))
    return Value(kind, name, constant=Constant.holding(array))


def _is_fixed(op: Op, operands: Sequence[Value]) -> bool:
    return all(map(_is_constant, operands)) and not has_free(op)


def _result_types(op: Op, operands: Sequence[Value], storages: Sequence[Storage] | None) -> tuple[TensorType, ...]:
    inferred = op.infer(*[value.type for value in operands])
    types = inferred if isinstance(inferred, tuple) else (inferred,)
    if storages is None:
        return types
    return tuple(TensorType(t.shape, storage) for t, storage in zip(types, storages, strict=True))


def _elements(values: Sequence[Value]) -> int:
    return sum(value.type.size for value in values)


@dataclass
class Budget:
    """What bounds the work of tracing one graph, its bodies included."""

    subgraph_layers: int = 0
    """How many layers of subgraphs have been traced so far."""
    max_unrolled_layers: float = 1000
    """How many layers one loop may be unrolled to."""
    folding: FoldingBudget = field(default_factory=FoldingBudget)


class Tracer:
    """Collects the nodes of one graph. A child traces a body, and captures what it reads from outside."""

    def __init__(self, parent: Tracer | None = None) -> None:
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self.layers: tuple[str, ...] = parent.layers if parent else ()
        """The source layers that new nodes are credited to."""
        self.captures: dict[Value, Value] = {}
        """For each outer value that this body reads, the value that stands for it inside."""
        self.budget: Budget = parent.budget if parent else Budget()
        self._own: set[Value] = set()
        self._nesting: int = parent._nesting + 1 if parent else 0
        if self._nesting > MAX_NESTING:
            raise ModelError(f"control flow is nested past the limit of {MAX_NESTING}")

    @property
    def is_body(self) -> bool:
        return bool(self._nesting)

    def child(self) -> Self:
        return type(self)(self)

    def input(self, kind: TensorType, name: str = "") -> Value:
        value = Value(kind, name)
        self.inputs.append(value)
        self._own.add(value)
        return value

    def apply(self, op: Op, *operands: Value, storage: Storage | None = None) -> Value:
        """The one result of `op`, rounded into `storage` if that is given."""
        (result,) = self.apply_all(op, operands, None if storage is None else [storage])
        return result

    def apply_all(
        self, op: Op, operands: Sequence[Value], storages: Sequence[Storage] | None = None
    ) -> tuple[Value, ...]:
        """The results of `op`: shape tensors or constants if they can be folded now, or else those of a new node."""
        if type(op) is Host:
            pin_captured(op.function.function if isinstance(op.function, WithSizes) else op.function)
        try:
            types = _result_types(op, operands, storages)
        except TooLarge:
            if (weights := self._large_weights(op, operands, storages)) is None:
                raise
            return weights
        outputs = tuple(map(Value, types))
        node = Node(op, tuple(map(self.local, operands) if self._nesting else operands), outputs, self.layers)
        if operands and all(map(shape_tensors.is_known, operands)) and not _is_fixed(op, operands):
            if (elements := shape_tensors.fold(op, operands, types)) is not None:
                return (self.shape_tensor(elements, types[0].shape, types[0].dtype),)
        elif type(op) is FromExtents and not has_free(op):
            return (constant(example(op).reference()),)
        elif all(map(_is_constant, operands)) and self._foldable(node):
            if (plain := example(op)) is not op:  # its extents have been pinned
                return self.apply_all(plain, operands, storages)
            try:
                if self.budget.folding.fold(node):
                    return outputs
            except OverBudget:
                node.inputs = (self.apply(barrier(operands[0].type), operands[0]), *operands[1:])
        if len(self.nodes) == MAX_NODES:
            raise ModelError(f"the graph is past the limit of {MAX_NODES:,} nodes")
        for value in outputs:
            value.producer = node
        self.nodes.append(node)
        self._own.update(outputs)
        return outputs

    def _large_weights(
        self, op: Op, operands: Sequence[Value], storages: Sequence[Storage] | None
    ) -> tuple[Value, ...] | None:
        """The folded results, if `op` only rearranges or widens a file's large matrix."""
        if not operands or not _is_fixed(op, operands):
            return None
        with stored_weights():
            if sum(kind.size for kind in _result_types(op, operands, storages)) <= _MAX_WEIGHTS_PER_ELEMENT * _elements(
                operands
            ):
                results = self.apply_all(op, operands, storages)
                return results if all(map(_is_constant, results)) else None
        return None

    def from_extents(self, function: Callable[..., object], arguments: Sequence[object], kind: TensorType) -> Value:
        """`function(*arguments)`: a constant, or if extents among them are free, a tensor that follows the shapes."""
        return self.apply(FromExtents(function, tuple(arguments), kind))

    def shape_tensor(self, elements: Sequence[int], shape: Shape, dtype: DTypeLike) -> Value:
        """A few numbers, any of which may be a free extent."""
        if not has_free(elements):
            return constant(np.array(example(elements), dtype).reshape(shape))
        return self.from_extents(shape_tensors.listed, elements, TensorType(shape, Storage(np.dtype(dtype))))

    @staticmethod
    def _foldable(node: Node) -> bool:
        """Whether to compute a node whose operands are all constants."""
        if isinstance(node.op, Host):  # even an extent that depends on the data is then known at once
            return bool(node.inputs) and not is_barrier(node.op)
        return bool(node.inputs) and not node.op.bodies and not any(UNKNOWN in y.shape for y in node.outputs)

    def local(self, value: Value) -> Value:
        """`value` as this graph sees it."""
        if not self._nesting or value.constant or value in self._own:
            return value
        if value not in self.captures:
            self.captures[value] = Value(value.type, value.name)
            self._own.add(self.captures[value])
        return self.captures[value]

    def known(self, value: Value) -> Array:
        """The elements of a value that a shape, axis or size depends on.

        If they are not known the runtime catches `ValueNeeded`, and traces the layer again with them. Free extents
        among them are pinned, so prefer `extents` for what may be a size.
        """
        if value.constant:
            return value.real_data
        if (elements := shape_tensors.elements_of(value)) is None:
            raise ValueNeeded(value)
        return np.array(pinned(elements), value.dtype).reshape(value.shape)

    def extents(self, value: Value) -> list[int]:
        """As `known`, in a flat list in which free extents stay free."""
        elements = shape_tensors.elements_of(value)
        if elements is None or not all(isinstance(n, int | Extent) for n in elements):
            return self.known(value).ravel().tolist()
        return list(map(as_integer, elements))

    def reals(self, value: Value) -> list[float]:
        """As `extents`, for floats. One that follows the shapes is `Deferred`, and only deferred calls can read it."""
        elements = shape_tensors.elements_of(value)
        return self.known(value).ravel().tolist() if elements is None else list(elements)

    def graph(self, outputs: Iterable[Value], captured: Iterable[Value] = ()) -> Graph:
        """What has been traced, without dead nodes. `captured` outer values become trailing inputs."""
        results = tuple(map(self.local, outputs))
        return Graph((*self.inputs, *map(self.local, captured)), tuple(self.nodes), results).pruned()
