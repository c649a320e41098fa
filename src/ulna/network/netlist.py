"""A network of Arm NN's layers as plain data. The builder, `.armnn` files and PyArmNN all meet here."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from ulna.errors import ModelError, UnsupportedError
from ulna.frontend.imported import ImportedGraph, ImportedModel, Key, Layer, Port
from ulna.frontend.names import Names
from ulna.frontend.ordering import topologically_sorted
from ulna.ir import TensorSpec, TensorType, Value
from ulna.limits import MAX_NODES
from ulna.network.descriptor import Copying, Descriptor, Slot
from ulna.network.layers import Merge, Switch
from ulna.ops.builder import Builder
from ulna.ops.checks import require
from ulna.ops.tracer import ValueNeeded

Source: TypeAlias = Slot | Value
"""Where a tensor comes from: a slot, or a constant."""


@dataclass(frozen=True, slots=True)
class Binding:
    """One of a network's inputs or outputs."""

    name: str
    id: int
    source: Source


@dataclass(frozen=True, slots=True)
class Vertex:
    """One layer of a network."""

    name: str
    descriptor: Descriptor
    inputs: tuple[Source | None, ...]
    """Its inputs, then the tensors that it holds."""
    outputs: tuple[Slot, ...]

    def translate(self, b: Builder, inputs: Sequence[Value | None]) -> list[Value]:
        require(self.outputs, "it has no output")
        results = self.descriptor.fitted(self.outputs).trace(b, inputs)
        require(len(results) == len(self.outputs), f"it has {len(results)} output(s), not {len(self.outputs)}")
        return [self._as_declared(b, result, slot) for result, slot in zip(results, self.outputs, strict=True)]

    def layer(self) -> Layer:
        return Layer(self.name, self.descriptor.kind, self.inputs, self.outputs, self.translate)

    def _as_declared(self, b: Builder, x: Value, slot: Slot) -> Value:
        """A declared shape may have axes of 1 more or fewer: Arm NN has hardly any tensors of rank 0."""
        if (shape := slot.static_shape) is not None and shape != x.shape:
            if [n for n in shape if n != 1] != [n for n in x.shape if n != 1]:
                raise ModelError(f"its output is declared as {list(shape)}, but is {list(x.shape)}")
            x = b.reshape(x, shape)
        # Arm NN rescales neither what it copies nor indices and shapes.
        if x.dtype == slot.storage.dtype and (isinstance(self.descriptor, Copying) or not x.quantization):
            return b.reinterpret(x, slot.storage.quantization)
        return b.convert(x, slot.storage)


@dataclass
class Netlist:
    """Vertices may be in any order, and names may be empty or repeat."""

    inputs: list[Binding] = field(default_factory=list)
    vertices: list[Vertex] = field(default_factory=list)
    outputs: list[Binding] = field(default_factory=list)

    def sources(self) -> Iterator[Source]:
        """Each tensor that is read, once for each use."""
        yield from (source for vertex in self.vertices for source in vertex.inputs if source)
        yield from (binding.source for binding in self.outputs)

    def tidied(self) -> Netlist:
        """This network with distinct names, and with its vertices in an order in which they can run."""
        require(self.outputs, "the network has no output")
        require(len(self.vertices) <= MAX_NODES, f"the network is past the limit of {MAX_NODES:,} layers")

        def named(bindings: list[Binding], role: str) -> list[Binding]:
            require(len({binding.id for binding in bindings}) == len(bindings), f"two {role}s share a binding id")
            names = Names()
            return [replace(x, name=names.take(x.name or f"{role}{x.id}")) for x in bindings]

        names = Names()
        ordered = topologically_sorted(self.vertices)
        vertices = [replace(vertex, name=names.take(vertex.name or vertex.descriptor.kind)) for vertex in ordered]
        return Netlist(named(self.inputs, "input"), vertices, named(self.outputs, "output"))

    def imported(self, format: str) -> ImportedNetlist:
        netlist = self.tidied()
        names: dict[Key, str] = {binding.source: binding.name for binding in netlist.inputs}
        for vertex in netlist.vertices:
            names.update((slot, f"{vertex.name}:{i}" if i else vertex.name) for i, slot in enumerate(vertex.outputs))
        imported_graph = ImportedGraph(
            inputs=tuple(map(_port, netlist.inputs)),
            outputs=(),
            layers=tuple(vertex.layer() for vertex in _with_merge_conditions(netlist.vertices)),
            constants={source: source for source in netlist.sources() if isinstance(source, Value)},
            tensor_names=names,
        )
        undeclared = any(binding.source.shape is None for binding in netlist.outputs)
        inferred = _inferred_shapes(imported_graph) if undeclared else {}
        outputs = tuple(_port(binding, inferred.get(binding.source)) for binding in netlist.outputs)
        return ImportedNetlist(format, replace(imported_graph, outputs=outputs), netlist=netlist)


@dataclass(frozen=True, slots=True)
class ImportedNetlist(ImportedModel):
    """A model that remembers its layers, so that it can be saved as it came."""

    netlist: Netlist = field(default_factory=Netlist)


def _port(binding: Binding, inferred: tuple[int | None, ...] | None = None) -> Port:
    source = binding.source
    shape = inferred if source.shape is None else source.shape
    if shape is None:
        raise ModelError(f"{binding.name!r} has no shape, not even a rank; save the network with its shapes")
    stored = TensorType(tuple(1 if n is None else n for n in shape), source.storage)
    spec = TensorSpec(binding.name, shape, stored.dtype, stored.quantization)
    return Port(source, spec, stored.shape if None in shape else None)


def _inferred_shapes(imported_graph: ImportedGraph) -> dict[Key, tuple[int | None, ...]]:
    """Every tensor's shape or, if an input has free axes, its rank."""
    b, tensors = Builder(), dict(imported_graph.constants)
    for port in imported_graph.inputs:
        tensors[port.key] = b.input(TensorType(tuple(n or 1 for n in port.spec.shape), port.spec.storage))
    for layer in imported_graph.layers:
        try:
            layer.trace(b, tensors)
        except ValueNeeded:
            raise UnsupportedError(f"layer {layer.name!r} needs a declared shape, since it depends on data") from None
    free = any(port.stored_shape for port in imported_graph.inputs)
    return {key: (None,) * value.rank if free else value.shape for key, value in tensors.items()}


@dataclass(frozen=True, eq=False, slots=True)
class _Branch:
    """The side of a Switch that a tensor lies on, within the branch that the Switch itself lies on."""

    predicate: Source | None
    taken_if: bool
    outer: _Branch | None
    depth: int


def _with_merge_conditions(vertices: Sequence[Vertex]) -> Iterator[Vertex]:
    """Both sides of a Switch are computed, and a Merge selects by that Switch's predicate."""
    branches: dict[Source | None, _Branch | None] = {}
    for vertex in vertices:
        sides = [side for source in vertex.inputs if (side := branches.get(source))]
        branch = max(sides, key=lambda side: side.depth, default=None)
        if isinstance(vertex.descriptor, Switch) and len(vertex.inputs) == 2:
            for taken_if, slot in zip((False, True), vertex.outputs, strict=False):
                branches[slot] = _Branch(vertex.inputs[1], taken_if, branch, branch.depth + 1 if branch else 0)
        elif isinstance(vertex.descriptor, Merge):
            opposite = len(sides) == len(vertex.inputs) == 2 and sides[0].taken_if != sides[1].taken_if
            if sides and not (opposite and sides[0].predicate is sides[1].predicate):
                raise UnsupportedError(f"layer {vertex.name!r} (Merge) must join the two sides of one Switch")
            if sides:
                if_false, if_true = vertex.inputs[::-1] if sides[0].taken_if else vertex.inputs
                vertex = replace(vertex, inputs=(if_false, if_true, sides[0].predicate))
                branches.update(dict.fromkeys(vertex.outputs, sides[0].outer))
        elif branch:
            branches.update(dict.fromkeys(vertex.outputs, branch))
        yield vertex
