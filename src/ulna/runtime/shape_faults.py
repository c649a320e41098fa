"""Telling, after a run has stopped, whether the inputs' shapes alone were at fault.

A sentence that is longer than the table of positions stops a run just as a token past the vocabulary does, but every
input of its shape would. Nothing is checked beforehand, so runs that succeed pay nothing for this.
"""

import numpy as np

from ulna.errors import InputError, RunError
from ulna.ir import Graph, Node, Value
from ulna.ir.evaluation import GraphEvaluator
from ulna.ops import CumSum, FromExtents, Gather, GatherND, Pointwise, Reduce, ScatterND, evaluate
from ulna.ops.movement import Movement
from ulna.runtime.plan import Stage

_REPEATABLE = FromExtents | Movement | Pointwise | Reduce | CumSum
"""Ops that make positions, and that can be run again with no side effect."""


class ShapeFault(InputError, RunError):
    """The inputs' shapes put an index out of range, and that stopped the run."""


def _index_out_of_range(graph: Graph, node: Node) -> str | None:
    x, operand, *_ = node.inputs
    (indices,) = evaluate(Graph((), graph.nodes, (operand,)).pruned(), [])
    extents = x.shape[node.op.axis] if isinstance(node.op, Gather) else x.shape[: indices.shape[-1]]
    limits = np.broadcast_to(extents, indices.shape)
    is_wrong = (indices < -limits) | (indices >= limits)
    if not is_wrong.any():
        return None
    return f"{node}: the index {indices[is_wrong][-1]} is out of range for an axis of {limits[is_wrong][-1]}"


def find(stage: Stage) -> str | None:
    """What goes wrong in every run of `stage`, whatever its inputs hold."""
    graph = GraphEvaluator(stage.plan.partition.graph, stage.plan.symbols)(stage.values)
    from_shapes: set[Value] = set()

    def is_known(value: Value) -> bool:
        return bool(value.constant) or value in from_shapes

    for node in graph.nodes:
        has_known_indices = isinstance(node.op, Gather | GatherND | ScatterND) and is_known(node.inputs[1])
        if has_known_indices and (problem := _index_out_of_range(graph, node)):
            return problem
        if isinstance(node.op, _REPEATABLE) and all(map(is_known, node.inputs)):
            from_shapes.update(node.outputs)
    return None
