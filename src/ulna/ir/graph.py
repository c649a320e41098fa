"""Graphs of operations on values. Nodes are never edited: a pass builds a new graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, TypeVar

from ulna.ir.constant import Constant
from ulna.ir.types import Array, DType, Quantization, Shape, Storage, TensorType

T = TypeVar("T")


class Permuted(NamedTuple):
    """An op with its axes renumbered."""

    op: Op
    operands: int = 1
    """How many leading operands are laid out as the result is. The others, such as indices, stay as they are."""


class Split(NamedTuple):
    """An op for one part of an axis of its result."""

    op: Op
    operand_axes: tuple[int | None, ...]
    """For each operand, the axis that is cut in the same way, or `None` if each part reads the whole operand."""


class Op:
    """What a node computes. Subclasses are records whose fields are the attributes.

    Passes ask an op what it allows, so each must define `infer`, `permuted` and `split`, or inherit them from one of
    the families in `ulna.ops.families`. A base class that leaves some to its subclasses says `abstract=True`.
    """

    on_stored: ClassVar[bool] = False
    """Whether `reference` takes elements as stored, rather than the real numbers that they stand for."""
    is_product: ClassVar[bool] = False
    """Whether it sums products of its first two operands, as a convolution does."""

    def __init_subclass__(cls, abstract: bool = False) -> None:
        # `abc` would do this too, but it slows `isinstance`, which the passes call all the time.
        missing = [name for name in ("infer", "permuted", "split") if getattr(cls, name) is getattr(Op, name)]
        if missing and not abstract:
            raise TypeError(f"the op {cls.__name__} must define {' and '.join(missing)}: see `ulna.ir.Op`")

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def bodies(self) -> tuple[Graph, ...]:
        """The graphs that a control-flow op runs."""
        return ()

    def with_bodies(self, bodies: Sequence[Graph]) -> Op:
        return self

    def infer(self, *inputs: TensorType) -> TensorType | tuple[TensorType, ...]:
        """The result types, or a `ModelError` if the inputs and attributes don't fit together."""
        raise NotImplementedError

    def reference(self, *inputs: Array) -> Array | tuple[Array, ...]:
        """The results, computed as plainly as NumPy allows."""
        raise NotImplementedError

    def permuted(self, order: Shape, *inputs: TensorType) -> Permuted | None:
        """The op for which `op(x).transpose(order) == self(x.transpose(order))`, or `None` if its layout is fixed.

        `inputs` are this op's own, so they are the transposed ones.
        """
        raise NotImplementedError

    def split(self, axis: int, extent: int, *inputs: TensorType) -> Split | None:
        """The op for any `extent` neighbouring positions along the result's `axis`, or `None` if positions mix."""
        raise NotImplementedError

    @property
    def row_axis(self) -> int | None:
        """The one axis that it makes several passes along, as softmax does. It is fastest if that is contiguous."""
        return None

    @property
    def halo(self) -> tuple[tuple[int, int], ...]:
        """How far it reads before and after each spatial axis of its first operand, which is channels-last."""
        return ()

    def macs(self, inputs: Sequence[TensorType], output: TensorType) -> int:
        """The multiply-accumulates that the definition calls for."""
        return 0


@dataclass(eq=False, slots=True)
class Value:
    """A tensor: a graph's input, a constant or a node's result."""

    type: TensorType
    name: str = ""
    producer: Node | None = field(default=None, repr=False)
    constant: Constant | None = field(default=None, repr=False)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def storage(self) -> Storage:
        return self.type.storage

    @property
    def dtype(self) -> DType:
        return self.type.storage.dtype

    @property
    def quantization(self) -> Quantization | None:
        return self.type.storage.quantization

    @property
    def data(self) -> Array:
        """A constant's elements, as stored."""
        assert self.constant is not None, "not a constant"
        return self.constant.array()

    @property
    def real_data(self) -> Array:
        """The numbers that a constant stands for."""
        return self.storage.decode(self.data)


@dataclass(eq=False, slots=True)
class Node:
    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    layers: tuple[str, ...] = ()
    """The names of the model's layers that this node computes, wholly or in part."""

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    @property
    def macs(self) -> int:
        return self.op.macs([value.type for value in self.inputs], self.outputs[0].type) if self.outputs else 0

    def walk(self) -> Iterator[Node]:
        """This node, then every node in its bodies."""
        yield self
        for body in self.op.bodies:
            yield from body.walk()

    def __str__(self) -> str:
        return f"layer {self.layers[0]!r} ({self.op.name})" if self.layers else self.op.name


def _unchanged(item: T) -> T:
    return item


@dataclass(eq=False, slots=True)
class Graph:
    """Nodes in an order in which they can run. An output may be an input or a constant, and may repeat."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]

    def users(self) -> dict[Value, list[Node]]:
        """The nodes that read each value, in order, once for each use."""
        users: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in node.inputs:
                users.setdefault(value, []).append(node)
        return users

    def walk(self) -> Iterator[Node]:
        """Every node, those inside control flow included."""
        for node in self.nodes:
            yield from node.walk()

    def copy(
        self, new_type: Callable[[TensorType], TensorType] = _unchanged, new_op: Callable[[Op], Op] = _unchanged
    ) -> Graph:
        """This graph on new nodes and values, with the same constants. Its inputs have no producers."""
        copies = {value: Value(new_type(value.type), value.name) for value in self.inputs}
        nodes = []
        for node in self.nodes:
            nodes.append(copy := Node(new_op(node.op), tuple([copies.get(x, x) for x in node.inputs]), (), node.layers))
            copy.outputs = tuple([Value(new_type(value.type), value.name, copy) for value in node.outputs])
            copies.update(zip(node.outputs, copy.outputs, strict=True))
        inputs, outputs = (tuple([copies.get(x, x) for x in values]) for values in (self.inputs, self.outputs))
        return Graph(inputs, tuple(nodes), outputs)

    def pruned(self) -> Graph:
        """This graph without the nodes that no output depends on."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        return Graph(self.inputs, tuple(reversed(kept)), self.outputs)

    def __str__(self) -> str:
        numbers: dict[Value, int] = {}

        def label(value: Value) -> str:
            return f"const {value.type}" if value.constant else f"%{numbers.setdefault(value, len(numbers))}"

        lines = [f"input {label(value)}: {value.type}" for value in self.inputs]
        for node in self.nodes:
            results = ", ".join(f"{label(value)}: {value.type}" for value in node.outputs)
            op = node.op.name if node.op.bodies else node.op
            lines.append(f"{results} = {op} <- {', '.join(map(label, node.inputs))}")
            lines += [f"    {line}" for body in node.op.bodies for line in str(body).splitlines()]
        return "\n".join([*lines, f"output {', '.join(map(label, self.outputs))}"])
