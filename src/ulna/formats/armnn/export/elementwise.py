"""Pointwise ops."""

import math
from typing import Any, Unpack

import numpy as np

from ulna import ops
from ulna.formats.armnn.export.exporter import Exporter, held, lacking, per_tensor, rule
from ulna.ir import BOOL, INT32, Node, is_float, with_rank
from ulna.network import Tensor, layers
from ulna.network.assembly import Options
from ulna.network.descriptor import Descriptor
from ulna.network.enums import ActivationFunction
from ulna.network.layers.elementwise import ACTIVATIONS, BINARY, COMPARISONS, LOGICAL, UNARY

_LAYERS: dict[str, Descriptor] = {
    **{name: layers.ElementwiseUnary(operation) for operation, name in UNARY.items()},
    **{name: layers.Activation(function) for function, name in ACTIVATIONS.items() if name not in UNARY.values()},
    **{name: layers.ElementwiseBinary(operation) for operation, name in BINARY.items() if name != "floor_div"},
    **{name: layers.Comparison(operation) for operation, name in COMPARISONS.items()},
    **{name: layers.LogicalBinary(operation) for operation, name in LOGICAL.items()},
    "tanh": layers.Activation(ActivationFunction.TanH, 1, 1),
    "prelu": layers.Prelu(),
}
_WITH_A_NUMBER = {"prelu": ActivationFunction.LeakyReLu, "elu": ActivationFunction.Elu}


def _activation(node: Node) -> layers.Activation | None:
    """The activation that a function of a tensor and one number is."""
    function, number = _WITH_A_NUMBER.get(node.op.name), node.inputs[-1]
    if function is None or not number.constant or number.type.size != 1 or not is_float(number.storage.real_dtype):
        return None
    return layers.Activation(function, float(number.real_data.item()))


def _is_one_quantized_layer(node: Node) -> bool:
    alike = all(per_tensor(x) and x.dtype == node.inputs[0].dtype for x in node.inputs)
    return bool(_activation(node)) or (alike and node.op.name in _LAYERS)


@rule(ops.Map, _is_one_quantized_layer)
def _map(net: Exporter, node: Node, *operands: Tensor, **options: Unpack[Options]) -> Tensor:
    function, x = node.op.name, operands[0]
    if activation := _activation(node):
        return net.layer(activation, x, **options)
    rank = node.output.rank
    operands = tuple(net.shaped(y, with_rank(y.shape, rank)) for y in operands)
    if function in ("and", "or", "not") and x.dtype != BOOL:
        raise lacking(f"bitwise {function}")
    if function in _LAYERS:
        return net.layer(_LAYERS[function], *operands, **options)
    if not is_float(x.dtype):
        raise lacking(f"layer for {function} on {x.dtype}")
    match function:
        case "floor":
            return net.floor(x)
        case "round":
            return net.rounded(x)
        case "floor_div":
            return net.floor(operands[0] / operands[1])
        case "gelu_tanh":
            inner = net.activation(x * x * x * 0.044715 + x, "tanh", 0.5, math.sqrt(2 / math.pi))
            return (inner + 0.5) * x
    raise lacking(f"layer for {function} on {x.dtype}")


@rule(ops.Clamp)
def _clamp(net: Exporter, node: Node, x: Tensor, **options: Unpack[Options]) -> Tensor:
    assert isinstance(node.op, ops.Clamp)
    low, high = node.op.low, node.op.high
    keeps_quantization = x.quantization and x.quantization == options.get("quantization")
    if keeps_quantization and tuple(x.storage.encode([low, high])) == x.storage.bounds:
        return x  # it saturates at those bounds already
    if (low, high) == (0, math.inf):
        return net.relu(x, **options)
    return net.activation(x, "bounded_relu", high, low, **options)


@rule(ops.Convert, None)
def _convert(net: Exporter, node: Node, x: Tensor) -> Tensor:
    """Plain integers wrap, so they are cast. The exporter converts all else."""
    (source,), storage = node.inputs, node.output.storage
    plain = source.dtype.kind in "iu" and not source.quantization and not storage.quantization
    return net.cast(x, storage.dtype, held(storage).quantization) if plain else x


@rule(ops.Reinterpret, None)
def _reinterpret(net: Exporter, node: Node, x: Tensor) -> Tensor:
    storage = held(node.output.storage)
    if x.dtype != storage.dtype:
        raise lacking(f"way to read the bits of {x.dtype} as {storage.dtype}")
    return x if x.storage == storage else net.cast(x, storage.dtype, storage.quantization)


def numbered(x: Tensor, first: int = 0) -> np.ndarray[Any, Any]:
    """The place of each element in the flattened tensor."""
    return np.arange(first, first + math.prod(x.shape), dtype=INT32).reshape(x.shape)


def pick(net: Exporter, parts: list[Tensor], places: Tensor | np.ndarray[Any, Any]) -> Tensor:
    """The elements at `places` among those of `parts`, laid end to end."""
    return net.gather(net.concat([net.shaped(x, [math.prod(x.shape)]) for x in parts], 0), places)


@rule(ops.Select, None)
def _select(net: Exporter, node: Node, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """By gathering, since arithmetic with a mask would spread a NaN from the side that is not chosen."""
    if x.storage != y.storage:
        x, y = net.real(x), net.real(y)
    shape = node.output.shape or (1,)
    if_true, if_false = (np.broadcast_to(p, shape) for p in (numbered(x), numbered(y, math.prod(x.shape))))
    flags = net.shaped(net.cast(condition, INT32), with_rank(condition.shape, len(shape)))
    return pick(net, [x, y], flags * (if_true - if_false) + if_false)
