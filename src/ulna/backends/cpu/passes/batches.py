"""Running a large batch a few items at a time.

Layer by layer, a batch of 64 images makes tensors that no cache holds, and needs 64 times the arena. If no op mixes
the items, the graph is instead lowered for one part of the batch, and its steps run once for each part:

    x[64] -> conv -> pool -> y[64]    becomes    16 times: x[4] -> conv -> pool -> y[4]; move x and y on by 4 items

A part's shape steers the choice of kernels, and with it the order of float additions. So wherever that order could
show in the results, the part's size follows from the graph alone and never from the number of threads.
"""

import operator
from collections.abc import Sequence

from ulna.backends.cpu.lower.lowering import Lowering
from ulna.backends.cpu.lower.parts import has_cursors
from ulna.backends.cpu.passes.operands import sums_integers
from ulna.extents import deferred_int, surely_equal, surely_same
from ulna.ir import Graph, Node, Op, TensorType, Value
from ulna.limits import MAX_TENSOR_BYTES
from ulna.passes.rewrite import Rewriter, rule, run_passes

_CACHED_BYTES = 128 * 1024
"""For each thread, a part's largest tensor may be this large, or half as large as the weights that it rereads."""
_MAX_PARTS = 1024


def _is_batched(value: Value, batch: int) -> bool:
    return (
        surely_same(value.shape[:1], (batch,))
        and not (value.constant or value.storage.is_per_axis)
        and value.type.size > 0
    )


def _op_for_part(node: Node, batch: int, items: int) -> Op | None:
    """The node's op for so many `items`, if it needs only those items of its operands, and all of its constants."""
    if not all(x.constant or _is_batched(x, batch) for x in (*node.inputs, *node.outputs)):
        return None
    split = node.op.split(0, items, *[x.type for x in node.inputs])
    wanted = tuple(None if x.constant else 0 for x in node.inputs)
    return split.op if split and split.operand_axes == wanted else None


def _count_parts(tensor_bytes: Sequence[int], weight_bytes: int, batch: int, threads: int) -> int:
    """As many equal parts as are each large enough, and if possible of a size that the threads share evenly."""
    item_bytes = max(tensor_bytes) / batch
    least_items = max(threads * max(_CACHED_BYTES, weight_bytes / 2) // (item_bytes or 1), threads)
    counts = [n for n in range(2, min(batch, _MAX_PARTS) + 1) if batch % n == 0 and batch // n >= least_items]
    even = [n for n in counts if batch // n % threads == 0]
    return max(even or counts, default=1)


def _has_exact_sums(lowering: Lowering, graph: Graph) -> bool:
    products = (node for node in graph.nodes if node.op.is_product)
    return not lowering.allow_fma and all(sums_integers(node.op, *node.inputs[:2]) for node in products)


def split_batch(lowering: Lowering, graph: Graph) -> tuple[Graph, int]:
    """The graph for one part of the batch, and how many parts there are."""
    batch = graph.inputs[0].shape[0] if graph.inputs and graph.inputs[0].rank else 1
    if batch < 2 or not graph.nodes or not all(_is_batched(x, batch) for x in (*graph.inputs, *graph.outputs)):
        return graph, 1
    edges = len(graph.inputs) + len(graph.outputs)
    if not has_cursors(lowering, edges) or not all(_op_for_part(node, batch, 1) for node in graph.nodes):
        return graph, 1
    tensor_bytes = tuple(dict.fromkeys(y.type.nbytes for node in graph.nodes for y in node.outputs))
    weight_bytes = sum(x.type.nbytes for node in graph.nodes for x in node.inputs if x.constant)
    threads = lowering.options.threads if _has_exact_sums(lowering, graph) else 1
    count = deferred_int(_count_parts, tensor_bytes, weight_bytes, batch, threads, within=(1, _MAX_PARTS))
    if surely_equal(count, 1):
        return graph, 1
    items = deferred_int(operator.floordiv, batch, count, within=(1, MAX_TENSOR_BYTES))

    def take_one_part(r: Rewriter) -> None:
        ops = {node: _op_for_part(node, batch, items) for node in r.result().nodes}
        r.retype_inputs([TensorType((items, *x.shape[1:]), x.storage) for x in r.inputs])
        r.sweep([rule(Op, lowers=True)(lambda r, node, _: r.rebuild(node, node.inputs, ops[node]))])

    return run_passes(graph, {"split batch": take_one_part}), count
