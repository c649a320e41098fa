"""Running graphs with the NumPy references. CpuRef, constant folding and control flow all come here."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from ulna.errors import RunError
from ulna.ir import UNKNOWN, Array, Graph, Node, TensorType, Value, is_float
from ulna.ops.movement import Movement

NodeEvaluator: TypeAlias = Callable[[Node, Sequence[Array]], list[Array]]


def _moves_stored(node: Node) -> bool:
    """Whether the node rearranges elements whose meaning stays the same."""
    if not isinstance(node.op, Movement):
        return False
    result, data = node.output.storage, [node.inputs[i].storage for i in node.op.data(len(node.inputs))]
    if result.is_per_axis:
        inferred = node.op.infer(*(value.type for value in node.inputs))
        return inferred == node.output.type
    return all(storage == result for storage in data)


def _real(value: Value, stored: Array) -> Array:
    narrow = is_float(value.dtype) and value.dtype.itemsize < 4
    return stored.astype(np.float32) if narrow else value.storage.decode(stored)


def _checked(array: Array, expected: TensorType) -> Array:
    extents = zip(expected.shape, array.shape, strict=False)
    if array.ndim != expected.rank or any(want not in (UNKNOWN, got) for want, got in extents):
        raise RunError(f"a result has shape {list(array.shape)}, not {list(expected.shape)}")
    return array


def evaluate_node(node: Node, arrays: Sequence[Array]) -> list[Array]:
    """The one meaning of quantization: decode the operands, do the real operation, encode the results."""
    stored = node.op.on_stored or _moves_stored(node)
    if not stored:
        arrays = [_real(value, array) for value, array in zip(node.inputs, arrays, strict=True)]
    try:
        with np.errstate(all="ignore"):
            results = node.op.reference(*arrays)
        pairs = zip(node.outputs, results if isinstance(results, tuple) else [results], strict=True)
        return [
            _checked(np.asarray(result, value.dtype) if stored else value.storage.encode(result), value.type)
            for value, result in pairs
        ]
    except RunError as error:
        if node.op.bodies and str(error).startswith("layer "):
            raise  # it names the layer inside the body, which says more than this one would
        raise RunError(f"{node}: {error}") from error.__cause__


def evaluate(graph: Graph, inputs: Sequence[Array], step: NodeEvaluator = evaluate_node) -> list[Array]:
    """The graph's outputs, which may share memory with its inputs and constants."""
    arrays = dict(zip(graph.inputs, inputs, strict=True))
    last_reader: dict[Value, Node | None] = {value: node for node in graph.nodes for value in node.inputs}
    last_reader.update(dict.fromkeys(graph.outputs))

    def fetch(values: Sequence[Value]) -> list[Array]:
        return [value.data if value.constant else arrays[value] for value in values]

    for node in graph.nodes:
        arrays.update(zip(node.outputs, step(node, fetch(node.inputs)), strict=True))
        for value in node.inputs:
            if last_reader[value] is node:
                arrays.pop(value, None)
    return fetch(graph.outputs)
