"""From a graph of core ops to TOSA expressions."""

from collections.abc import Callable, Mapping

from ulna import ops
from ulna.backends.tosa import linear, movement, pointwise, pool, reduction, resize
from ulna.backends.tosa.numbers import Operand, held_dtype, rescale
from ulna.backends.tosa.tensor import Tensor, expect
from ulna.errors import UnsupportedError
from ulna.ir import INT8, UINT8, Graph, Node, Op, Value

MAPPINGS: dict[type[Op], Callable[..., Tensor]] = {
    ops.Map: pointwise.lower_map,
    ops.Clamp: pointwise.lower_clamp,
    ops.Select: pointwise.lower_select,
    ops.Convert: pointwise.lower_convert,
    ops.Reinterpret: pointwise.lower_reinterpret,
    ops.Conv: linear.lower_conv,
    ops.TransposedConv: linear.lower_conv,
    ops.MatMul: linear.lower_matmul,
    ops.Pool: pool.lower_pool,
    ops.Reduce: reduction.lower_reduce,
    ops.ArgReduce: reduction.lower_arg_reduce,
    ops.Softmax: reduction.lower_softmax,
    ops.Standardize: reduction.lower_standardize,
    ops.Resize: resize.lower_resize,
    ops.Gather: movement.lower_gather,
    **dict.fromkeys(
        [ops.Reshape, ops.Transpose, ops.Slice, ops.Broadcast, ops.Concat, ops.Pad], movement.lower_movement
    ),
}
"""Each takes a node and its operands, and returns the result as it is held."""


def placeholder(value: Value) -> Tensor:
    return Tensor(value.shape, held_dtype(value.storage))


def lower_node(node: Node, computed: Mapping[Value, Tensor]) -> Tensor:
    """The node's result, or an `UnsupportedError` that says what TOSA lacks."""
    expect(type(node.op) in MAPPINGS, f"TOSA has no mapping for {node.op.name}")
    expected, quantization = placeholder(node.output), node.output.quantization
    expect(not quantization or quantization.axis is None, "TOSA has no per-axis quantization of results")
    result = MAPPINGS[type(node.op)](node, *(Operand(value, computed.get(value)) for value in node.inputs))
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype), node
    return result


def lower(graph: Graph) -> tuple[list[Tensor], list[Tensor]]:
    """The program's inputs and outputs. Those of type uint8 are int8 tensors with the same bits."""
    inputs, computed, outputs = [], {}, []
    subject: object = None
    try:
        for index, value in enumerate(graph.inputs):
            subject = f"input {index}"
            inputs.append(x := placeholder(value))
            computed[value] = rescale(x, 1, INT8, 0, -128, input_unsigned=True) if value.dtype == UINT8 else x
        for node in graph.nodes:
            subject = node
            result = lower_node(node, computed)  # it refuses a node with several outputs
            computed[node.output] = result
        for index, value in enumerate(graph.outputs):
            subject = f"output {index}"
            y = Operand(value, computed.get(value)).held
            outputs.append(rescale(y, 1, INT8, -128, 0, output_unsigned=True) if value.dtype == UINT8 else y)
    except UnsupportedError as error:
        raise UnsupportedError(f"{subject}: {error}") from None
    return inputs, outputs
