"""A graph with free extents, for given values of its symbols."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ulna.extents import Symbols, evaluator, extents_in
from ulna.ir.graph import Graph, Op


def _types_and_ops(graph: Graph) -> Iterator[object]:
    yield from (value.type for value in graph.inputs)
    for node in graph.nodes:
        yield node.op
        yield from (value.type for value in node.outputs)
        for body in node.op.bodies:
            yield from _types_and_ops(body)


class GraphEvaluator:
    """Writes the graph again for other values: plain integers or, with `for_extents`, another plan's extents."""

    def __init__(self, graph: Graph, symbols: Symbols, *, for_extents: bool = False) -> None:
        self._graph = graph
        parts = _types_and_ops(graph) if symbols.has_free else ()
        self._changing = {id(part): part for part in parts if next(extents_in(part), None) is not None}
        self._evaluate = evaluator(symbols, list(self._changing.values()), for_extents=for_extents)

    @property
    def is_fixed(self) -> bool:
        return not self._changing

    def __call__(self, values: Sequence[int]) -> Graph:
        evaluated = dict(zip(self._changing, self._evaluate(values), strict=True))
        return _rewritten(self._graph, lambda part: evaluated.get(id(part), part))


def _rewritten(graph: Graph, change: Callable[[Any], Any]) -> Graph:
    """A copy in which `change` has been applied to each type and op, those of the bodies included."""

    def new_op(op: Op) -> Op:
        return change(op).with_bodies([_rewritten(body, change) for body in op.bodies])

    return graph.copy(change, new_op)
