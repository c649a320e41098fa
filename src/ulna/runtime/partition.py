"""Giving each node to the first backend that accepts it, and compiling the pieces."""

from __future__ import annotations

import logging
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from ulna.backends.contract import Backend, CompileFault, Executable, FreeExtentBackend, Sharing
from ulna.errors import UnsupportedError
from ulna.extents import Symbols
from ulna.frontend import Layer
from ulna.ir import Graph, Node, Value
from ulna.ir.evaluation import GraphEvaluator
from ulna.runtime.chain import Chain, Copying, Piece
from ulna.runtime.engine import Engine
from ulna.runtime.forking import ForkSafeLock
from ulna.runtime.per_shape import PerShape
from ulna.runtime.state.appending import Appending

log = logging.getLogger("ulna.runtime")


@dataclass(frozen=True)
class LayerPlacement:
    """Where a layer runs, and why each backend before that one refused it."""

    layer: str
    kind: str
    backend: str
    refusals: Mapping[str, str]
    device: str = "CPU"

    def __str__(self) -> str:
        reasons = "".join(f"; not {name}: {reason}" for name, reason in self.refusals.items())
        device = "" if self.device == "CPU" else f", {self.device}"
        return f"{self.layer} ({self.kind}) on {self.backend}{device}{reasons}"


class Partition:
    """A graph, compiled in as few pieces as its nodes' order allows."""

    def __init__(self, graph: Graph, symbols: Symbols, engine: Engine, appending: Appending | None = None) -> None:
        """`appending` takes the place of `graph` if one backend runs all of it, with its caches growing in place."""
        self.graph, self._symbols, self._candidates, self._lock = graph, symbols, engine.backends, engine.planning
        self._refusals: dict[Node, dict[str, str]] = {node: {} for node in graph.nodes}
        growing = self._compile_growing(appending) if appending else None
        self.appending = appending if growing else None
        self.pieces = pieces = [growing] if growing else self._compile(graph)
        is_whole = growing or (len(pieces) == 1 and pieces[0].graph is graph)
        self.executable = pieces[0].executable if is_whole else Chain(graph, pieces)
        self.backend = pieces[0].backend if is_whole else ""

    def placement(self, layers: Sequence[Layer]) -> list[LayerPlacement]:
        """A layer that leaves no work is not listed, and one that is split is listed for each backend."""
        runs_on: dict[str, dict[str, dict[str, str]]] = {}
        for piece in self.pieces:
            for node in piece.graph.nodes:
                for name in {name for inner in node.walk() for name in inner.layers}:
                    runs_on.setdefault(name, {}).setdefault(piece.backend, self._refusals[node])
        devices = {name: each.device for name, each in self._candidates.items() if not isinstance(each, str)}
        return [
            LayerPlacement(layer.name, layer.kind, backend, refusals, devices[backend])
            for layer in layers
            for backend, refusals in runs_on.get(layer.name, {}).items()
        ]

    def _choose(self, node: Node) -> Backend:
        refusals = self._refusals[node]
        for name, backend in self._candidates.items():
            if name in refusals:
                continue
            if isinstance(backend, str):
                refusals[name] = backend
            elif (reason := backend.refusal(self._as_shown(node, backend))) is not None:
                refusals[name] = reason
            else:
                return backend
        reasons = "; ".join(f"{name}: {reason}" for name, reason in refusals.items())
        raise UnsupportedError(f"no backend runs {node}. {reasons}. Add CpuRef to the backends to fall back on it")

    def _as_shown(self, node: Node, backend: Backend) -> Node:
        if not self._symbols.has_free or isinstance(backend, FreeExtentBackend):
            return node
        alone = Graph(tuple(x for x in node.inputs if not x.constant), (node,), node.outputs)
        return GraphEvaluator(alone, self._symbols)(self._symbols.values).nodes[0]

    def _executable(self, part: Graph, backend: Backend) -> Executable:
        symbols, own = self._symbols, part if part is self.graph else part.copy()
        if symbols.values and isinstance(backend, FreeExtentBackend):
            return backend.compile_free(own, symbols)
        if not symbols.has_free:
            return _compiled(backend, own)
        evaluate = GraphEvaluator(own, symbols)
        if evaluate.is_fixed:
            return _compiled(backend, evaluate(symbols.values))
        per_shape = PerShape(own, evaluate, partial(_compiled_for_shape, backend, self._lock))
        per_shape.for_extents(symbols.values)
        return per_shape

    def _compile_growing(self, appending: Appending) -> Piece | None:
        graph = appending.graph
        self._refusals |= {node: {} for node in graph.nodes}
        try:
            backend, *others = {self._choose(node) for node in graph.nodes}
            if others or not isinstance(backend, FreeExtentBackend):
                raise UnsupportedError("CpuAcc doesn't run every layer")
            return Piece(backend.name, graph, backend.compile_growing(graph, self._symbols, appending.growth))
        except UnsupportedError as error:
            log.info("each run will copy the caches: %s", error)
            return None

    def _compile(self, graph: Graph) -> list[Piece]:
        groups = _group(graph.nodes, [self._choose(node) for node in graph.nodes])
        pieces = []
        for (backend, _), part in zip(groups, _subgraphs(graph, [nodes for _, nodes in groups]), strict=True):
            try:
                executable = self._executable(part, backend)
            except UnsupportedError as error:
                if isinstance(error, CompileFault) and self._symbols.has_free:
                    raise  # plain integers may not meet the fault, so the planner tries those first
                refused = _blamed(part, error)
                log.info("%s could not compile %d nodes: %s", backend.name, len(refused), error)
                for node in refused:
                    self._refusals[node][backend.name] = f"compiling failed: {error}"
                pieces += self._compile(part)
                continue
            pieces.append(Piece(backend.name, part, executable))
        return pieces


def _compiled(backend: Backend, graph: Graph) -> Executable:
    executable = backend.compile(graph)
    shares_all = backend.sharing == Sharing()
    return executable if shares_all else Copying(executable, backend.sharing, backend.options.allocator)


def _compiled_for_shape(backend: Backend, planning: ForkSafeLock, graph: Graph) -> Executable:
    """The backend was chosen for another shape. If it refuses this one, the layers must be placed anew."""
    with planning.held:
        try:
            if reason := next(filter(None, map(backend.refusal, graph.nodes)), None):
                raise UnsupportedError(reason)
            return _compiled(backend, graph)
        except UnsupportedError as error:
            raise CompileFault(error) from error


def _blamed(graph: Graph, error: UnsupportedError) -> Sequence[Node]:
    """The nodes of the layers that a failure names, or else all."""
    layers = set(error.layers) if isinstance(error, CompileFault) else set()
    named = [node for node in graph.nodes if any(layers.intersection(inner.layers) for inner in node.walk())]
    return named or graph.nodes


def _group(nodes: Sequence[Node], backends: Sequence[Backend]) -> list[tuple[Backend, list[Node]]]:
    """A node joins its backend's first group by which its operands are ready."""
    groups: list[tuple[Backend, list[Node]]] = []
    indices: dict[str, list[int]] = {}
    made_in: dict[Value, int] = {}
    for node, backend in zip(nodes, backends, strict=True):
        own = indices.setdefault(backend.name, [])
        place = bisect_left(own, max([made_in.get(value, 0) for value in node.inputs], default=0))
        if place == len(own):
            own.append(len(groups))
            groups.append((backend, []))
        index = own[place]
        groups[index][1].append(node)
        for value in node.outputs:
            made_in[value] = index
    return groups


def _subgraphs(graph: Graph, groups: Sequence[Sequence[Node]]) -> list[Graph]:
    """Graphs whose outputs are distinct results of their own nodes."""
    made = [{value for node in nodes for value in node.outputs} for nodes in groups]
    if len(groups) == 1 and len(made[0].intersection(graph.outputs)) == len(graph.outputs):
        return [graph]
    inputs = [
        tuple(dict.fromkeys(x for node in nodes for x in node.inputs if x.constant is None and x not in own))
        for nodes, own in zip(groups, made, strict=True)
    ]
    crossing = set(graph.outputs).union(*inputs)
    return [
        Graph(reads, tuple(nodes), tuple(y for node in nodes for y in node.outputs if y in crossing))
        for nodes, reads in zip(groups, inputs, strict=True)
    ]
