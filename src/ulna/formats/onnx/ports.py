"""The main graph's inputs and outputs, as the file declares them."""

from collections.abc import Mapping, Sequence

from ulna.errors import UnsupportedError
from ulna.formats.onnx import schema
from ulna.formats.onnx.tensors import SUB_BYTE, code_of, dtype_of
from ulna.frontend import Key, Port
from ulna.ir import FLOAT32, TensorSpec, Value


def map_keys(graph: schema.Graph) -> dict[str, Sequence[int | str]]:
    """The labels of each `ZipMap` whose result is an output."""
    keys: dict[str, Sequence[int | str]] = {}
    for node in graph.nodes:
        if node.op_type == "ZipMap" and node.outputs:
            keys[node.outputs[0]] = next(filter(None, (given.ints or given.strings for given in node.attributes)), [])
        elif keys and node.op_type == "Identity" and node.inputs and node.outputs and node.inputs[0] in keys:
            keys[node.outputs[0]] = keys[node.inputs[0]]
    return {info.name: keys[info.name] for info in graph.outputs if info.name in keys}


def inputs(graph: schema.Graph, constants: Mapping[Key, Value]) -> tuple[Port, ...]:
    return tuple(_port(info, "input") for info in graph.inputs if info.name not in constants)


def outputs(graph: schema.Graph, keys: Mapping[str, Sequence[int | str]]) -> tuple[Port, ...]:
    """A sequence of maps, which has `keys`, is a matrix of its values."""
    inner = {info.name: info for info in graph.value_infos}

    def output(info: schema.ValueInfo) -> Port:
        if info.name in keys:
            return Port(info.name, TensorSpec(info.name, (None, len(keys[info.name])), FLOAT32))
        return _port(info if info.kind.tensor else inner.get(info.name, info), "output")

    return tuple(map(output, graph.outputs))


def optional_inputs(graph: schema.Graph, constants: Mapping[Key, Value]) -> tuple[Port, ...]:
    """The inputs that have initializers. Before IR version 4, every initializer had to be listed as an input."""
    ports = []
    for info in graph.inputs:
        kind, default = info.kind.tensor, constants.get(info.name)
        if default is None or (kind and kind.element_type in SUB_BYTE):
            continue
        is_declared = kind and kind.shape and kind.element_type == code_of(default.dtype)
        ports.append(_port(info, "input") if is_declared else Port(info.name, TensorSpec.of(info.name, default)))
    return tuple(ports)


def _port(info: schema.ValueInfo, role: str) -> Port:
    where, kind = f"{role} {info.name!r}", info.kind.tensor
    for other in ("sequence", "map", "optional", "sparse_tensor"):
        if getattr(info.kind, other) is not None:
            raise UnsupportedError(f"{where} has the type {other}; only dense tensors are supported")
    has_type, declared = bool(kind and kind.element_type), kind.shape if kind else None
    try:
        dtype = dtype_of(kind.element_type) if kind and has_type else FLOAT32
    except UnsupportedError as error:
        raise UnsupportedError(f"{where}: {error}") from None
    dims = declared.dims if declared else ()
    shape = tuple(dim.value if dim.value >= 0 else None for dim in dims)
    names = tuple(dim.dim_param or None for dim in dims)
    spec = TensorSpec(info.name, shape, dtype, extent_names=names, has_rank=declared is not None, has_type=has_type)
    return Port(info.name, spec)
