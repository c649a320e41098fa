"""Running a chain of layers over a large image a band of rows at a time.

Layer by layer, each tensor goes out to memory and comes back. In bands, only the chain's first and last tensors do.
Those between stay in the cache, and take a few rows of the arena in place of the whole image.

This module chooses the chains. `band_chain.py` works out where their bands lie, and writes the loops. Each result is
the same sum with and without bands, so these choices may follow the number of threads and a typical size.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import dropwhile, groupby

from ulna.backends.cpu.lower.band_ops import RowBands
from ulna.backends.cpu.lower.lowering import Lowering
from ulna.backends.cpu.lower.parts import has_cursors
from ulna.backends.cpu.passes.band_chain import Chain
from ulna.backends.cpu.passes.row_reach import Reach, reach_of
from ulna.extents import example, is_free
from ulna.ir import Graph, Node, Op, Value
from ulna.ops import Concat, Pointwise
from ulna.ops.families import Windowed
from ulna.passes.rewrite import Rewriter, rule

UNCACHED_BYTES = 1536 * 1024
"""For each thread. A larger tensor leaves the cores' own caches before it is read."""
FREE_UNCACHED_BYTES = 16 * 1024 * 1024
"""Where sizes are free, bands need a plan of their own, which only a larger gain is worth."""
_MAX_NODES = 64


def _bytes(value: Value) -> int:
    return example(value.type.nbytes)


def _has_large_images(graph: Graph, threads: int) -> bool:
    """This is the only guard that the choice of chains needs."""
    sizes = [node.outputs[0].type.nbytes for node in graph.nodes if isinstance(node.op, Windowed)]
    largest = max(sizes, key=example, default=0)
    return largest >= max(threads * UNCACHED_BYTES, FREE_UNCACHED_BYTES if is_free(largest) else 0)


def _runs(graph: Graph, reaches: Mapping[Node, Reach]) -> Iterator[list[Node]]:
    """Neighbouring nodes that can all run in bands."""
    for can_run_in_bands, neighbours in groupby(graph.nodes, reaches.__contains__):
        if can_run_in_bands:  # pointwise nodes at the start are the epilogue of what came before
            run = list(dropwhile(lambda node: isinstance(node.op, Pointwise), neighbours))
            yield from (run[first : first + _MAX_NODES] for first in range(0, len(run), _MAX_NODES))


def _crossings(nodes: Sequence[Node]) -> dict[int, int]:
    """For each place where `nodes` may be cut, the bytes that are written before it and read after it."""
    last_reader = {x: position for position, node in enumerate(nodes) for x in node.inputs}
    cuts = [cut for cut in range(1, len(nodes)) if not isinstance(nodes[cut].op, Pointwise)]  # epilogues stay fused
    lifetimes = [(n, last_reader.get(node.output, n), _bytes(node.output)) for n, node in enumerate(nodes)]
    return {cut: sum(size for written, read, size in lifetimes if written < cut <= read) for cut in cuts}


def _chains(nodes: Sequence[Node], reaches: Mapping[Node, Reach], threads: int) -> Iterator[Chain]:
    """Cut `nodes` where the least data crosses, until each piece is compact and is held together by large tensors."""
    crossings, large = _crossings(nodes), threads * UNCACHED_BYTES
    if max(crossings.values(), default=0) < large:
        return
    if min(crossings.values()) >= large and (chain := Chain(nodes, reaches, threads)).is_compact():
        yield chain
        return
    cut = min(crossings, key=lambda cut: (crossings[cut], abs(2 * cut - len(nodes))))
    yield from _chains(nodes[:cut], reaches, threads)
    yield from _chains(nodes[cut:], reaches, threads)


def _loops(lowering: Lowering, graph: Graph) -> Iterator[tuple[RowBands, list[Value], list[Value]]]:
    """Each chain that gains from bands, as a loop with its operands and the values that it replaces."""
    reaches = {node: reach for node in graph.nodes if (reach := reach_of(node))}
    users = graph.users()
    for run in _runs(graph, reaches):
        for chain in _chains(run, reaches, lowering.options.threads):
            inside, values = set(chain.nodes), [node.output for node in chain.nodes]
            results = [y for y in values if y in graph.outputs or not inside.issuperset(users[y])]
            # A result needs a halo, so one that could have been written into its final place is now copied there.
            placed = [y for y in results if y in graph.outputs or any(isinstance(n.op, Concat) for n in users[y])]
            if 2 * sum(map(_bytes, placed)) < max(_crossings(chain.nodes).values()):
                op, operands = chain.as_loop(results)
                if has_cursors(lowering, len(op.reads) + len(op.writes)):
                    yield op, operands, results


def run_in_bands(lowering: Lowering, r: Rewriter) -> None:
    graph = r.result()
    if lowering.bands or not _has_large_images(graph, lowering.options.threads):
        return
    by_first_result = {results[0]: (op, operands, results) for op, operands, results in _loops(lowering, graph)}
    replacements: dict[Value, Value] = {}

    @rule(Op, lowers=True)
    def loop_over_bands(r: Rewriter, node: Node, _: Op) -> Value | None:
        value = node.outputs[0]
        if value in by_first_result:
            op, operands, results = by_first_result[value]
            replacements.update(zip(results, r.apply_all(op, list(map(r.resolve, operands))), strict=True))
        return replacements.get(value)

    r.sweep([loop_over_bands])
