"""Lowering a graph: run CpuAcc's passes, fuse the nodes into groups, and add each group's steps to the program."""

import math
from collections.abc import Sequence
from functools import partial

from ulna.backends.contract import Growth
from ulna.backends.cpu.lower.buffers import BufferAssignment
from ulna.backends.cpu.lower.lowering import Lowering
from ulna.backends.cpu.lower.movement import lower_into
from ulna.backends.cpu.lower.parts import Moving, each_part
from ulna.backends.cpu.matmul.choice import special_mac
from ulna.backends.cpu.operators.expansion import expand
from ulna.backends.cpu.operators.op_table import kernel_for, takes_epilogue
from ulna.backends.cpu.passes import batches
from ulna.backends.cpu.passes.int8_products import quantize_products
from ulna.backends.cpu.passes.lookups import tabulate
from ulna.backends.cpu.passes.pruning import prune
from ulna.backends.cpu.passes.row_bands import run_in_bands
from ulna.backends.cpu.passes.score_blocks import block_scores
from ulna.backends.cpu.views import Buffer, View
from ulna.codegen.expression import Encoding
from ulna.codegen.fusion import fuse
from ulna.extents import span, surely_equal
from ulna.ir import Graph, Node, Value
from ulna.passes.rewrite import Pass, run_passes


def _passes(lowering: Lowering) -> dict[str, Pass]:
    return {
        **({"quantize products": quantize_products} if lowering.options.precision == "int8" else {}),
        "block scores": partial(block_scores, lowering.options.threads),
        "row bands": partial(run_in_bands, lowering),
        "tabulate": tabulate,
        "expand": expand,
    }


def _wanted_encoding(lowering: Lowering, value: Value, users: Sequence[Node]) -> Encoding:
    """What the products that read `value` take, if they agree. Other readers take anything."""
    products = [special_mac(lowering, user) for user in users if user.op.is_product]
    return lowering.natural(value, products[0] if products and all(products) else None)


def lower_body(
    lowering: Lowering, graph: Graph, inputs: Sequence[View], hints: Sequence[View | None] = ()
) -> list[View]:
    """Add the graph's steps, and say where its outputs are: in `hints` where that costs nothing."""
    graph = run_passes(graph, _passes(lowering))
    lowering.views.update(zip(graph.inputs, inputs, strict=True))
    outer = lowering.buffers, lowering.layers
    output_hints = {value: view for value, view in zip(graph.outputs, hints, strict=False) if view}
    lowering.buffers = BufferAssignment(graph, partial(_wanted_encoding, lowering), output_hints)
    for group in fuse(graph, takes_epilogue):
        lowering.layers, first, results = group.layers, group.nodes[0], group.nodes[-1].outputs
        if any(value.type.size for value in results):
            kernel_for(first).lower(lowering, group, first.op)
        else:
            lowering.views.update({value: lowering.buffers.destination(value) for value in results})
    lowering.buffers, lowering.layers = outer
    return [lowering.view(value) for value in graph.outputs]


def _callers_views(graph: Graph, growth: Growth | None) -> tuple[list[View], list[View]]:
    """Where the inputs and outputs are. A cache's output starts where its input does, so only its end is written."""
    edges = growth.edges(graph) if growth else graph
    views = [
        View.dense(value.shape, Encoding(value.dtype), Buffer(value.type.nbytes, tensor=position))
        for position, value in enumerate((*edges.inputs, *edges.outputs))
    ]
    inputs, outputs = views[: len(graph.inputs)], views[len(graph.inputs) :]
    for old, new, axis in growth.caches if growth else ():
        outputs.insert(new, inputs[old].slice(axis, span(graph.outputs[new].shape[axis])))
        inputs[old] = inputs[old].slice(axis, span(graph.inputs[old].shape[axis]))
    return inputs, outputs


def lower(lowering: Lowering, graph: Graph, growth: Growth | None = None) -> None:
    """Add the steps that compute the caller's outputs from the caller's inputs."""
    graph, parts = (graph, 1) if growth else batches.split_batch(lowering, graph)
    inputs, outputs = _callers_views(graph, growth)
    lowering.lower_body = lower_body
    lowering.batch_parts = parts
    graph = run_passes(graph, {"prune channels": partial(prune, lowering)})  # once: its fallback is a branch's body
    if surely_equal(parts, 1):
        lower_into(lowering, graph, inputs, outputs)
        return
    with each_part(lowering, parts, [Moving(edge, math.prod(edge.shape)) for edge in (*inputs, *outputs)]) as part:
        lower_into(lowering, graph, part.views[: len(inputs)], part.views[len(inputs) :])
