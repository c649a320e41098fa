"""Builds TFLite files with LiteRT's own schema module.

x = fed(np.ones((1, 4), np.float32))
data = build(Op("ADD", [x, const(1.0)], [result()], "Add", fusedActivationFunction=1))
"""

from dataclasses import dataclass, field

import numpy as np
from ai_edge_litert import schema_py_generated as fb
from ai_edge_litert.tools import flatbuffer_utils


@dataclass(eq=False)
class Tensor:
    """`data` is a constant's contents or, for an input, what a test feeds it. `fields` go straight into the table."""

    dtype: np.dtype
    shape: tuple = ()
    scale: object = None
    zero: object = 0
    axis: int = 0
    data: np.ndarray | None = None
    role: str = "result"
    fields: dict = field(default_factory=dict)

    @property
    def real(self):
        shape = [-1 if axis == self.axis else 1 for axis in range(self.data.ndim)]
        return self.data if self.scale is None else (self.data - np.float64(self.zero)) * np.reshape(self.scale, shape)


def _holding(role, data, scale, zero, axis, fields):
    array = np.asarray(data)
    if not isinstance(data, np.ndarray | np.generic) and array.dtype.kind in "if":
        array = array.astype(np.int32 if array.dtype.kind == "i" or not array.size else np.float32)
    return Tensor(array.dtype, array.shape, scale, zero, axis, array, role, fields)


def fed(data, scale=None, zero=0, **fields):
    """An input. Python numbers become int32 or float32."""
    return _holding("input", data, scale, zero, 0, fields)


def const(data, scale=None, zero=0, axis=0, **fields):
    return _holding("constant", data, scale, zero, axis, fields)


def sparse(matrix, block):
    """A constant matrix with compressed rows, in blocks of 1 × `block`."""
    blocks = matrix.reshape(len(matrix), -1, block)
    kept = blocks.any(-1)
    segments, indices = fb.Int32VectorT([0, *kept.sum(1).cumsum()]), fb.Uint8VectorT(kept.nonzero()[1].tolist())
    levels = [fb.DimensionMetadataT(0, len(matrix)), fb.DimensionMetadataT(1, 0, 1, segments, 3, indices)]
    if block > 1:
        levels.append(fb.DimensionMetadataT(0, block))
    sparsity = fb.SparsityParametersT(list(range(len(levels))), [1] * (block > 1), levels)
    return const(blocks[kept], shape=list(matrix.shape), sparsity=sparsity)


def result(dtype=np.float32, scale=None, zero=0, shape=(), **fields):
    return Tensor(np.dtype(dtype), tuple(shape), scale, zero, fields=fields)


def variable(shape, dtype=np.float32, scale=None, zero=0):
    return result(dtype, scale, zero, shape, isVariable=True)


def like(tensor, shape=(), **fields):
    """A result that is stored as `tensor` is."""
    return result(tensor.dtype, tensor.scale, tensor.zero, shape, **fields)


def handle():
    return result(type=fb.TensorType.RESOURCE)


class Op:
    """`options` names a table without its "Options", or is a custom operator's bytes. A plain input is a constant."""

    def __init__(self, kind, inputs, outputs, options=None, intermediates=(), **fields):
        self.kind, self.outputs, self.intermediates = kind, list(outputs), list(intermediates)
        self.inputs = [x if x is None or isinstance(x, Tensor) else const(x) for x in inputs]
        self.options = getattr(fb, f"{options}OptionsT")(**fields) if isinstance(options, str) else options


class Graph:
    """By default its inputs are the fed tensors, as they first appear, and its outputs are the last operator's."""

    def __init__(self, *ops, inputs=None, outputs=None):
        self.ops = ops
        read = dict.fromkeys(x for op in ops for x in op.inputs if x and x.role == "input")
        self.inputs = list(read) if inputs is None else list(inputs)
        self.outputs = ops[-1].outputs if outputs is None else list(outputs)
        used = [x for op in ops for x in (*op.inputs, *op.outputs, *op.intermediates) if x]
        self.index = {x: i for i, x in enumerate(dict.fromkeys([*self.inputs, *used, *self.outputs]))}

    @property
    def arrays(self):
        return [x.data for x in self.inputs]

    def indices(self, tensors):
        return [self.index[x] if x else -1 for x in tensors]


def _tensor_table(tensor, name, buffers):
    table = fb.TensorT(shape=list(tensor.shape), type=getattr(fb.TensorType, tensor.dtype.name.upper()), name=name)
    if tensor.role == "constant":
        table.buffer = len(buffers)
        buffers.append(fb.BufferT(data=np.frombuffer(tensor.data.tobytes(), np.uint8)))
    if tensor.scale is not None:
        scales = np.float32(tensor.scale).ravel()
        zeros = np.broadcast_to(tensor.zero, scales.shape).astype(np.int64)
        table.quantization = fb.QuantizationParametersT(scale=scales, zeroPoint=zeros, quantizedDimension=tensor.axis)
    vars(table).update(tensor.fields)
    return table


def _operator_table(op, graph, kinds):
    table = fb.OperatorT(kinds.setdefault(op.kind, len(kinds)), graph.indices(op.inputs), graph.indices(op.outputs))
    table.intermediates = graph.indices(op.intermediates)
    if isinstance(op.options, bytes | bytearray):
        table.customOptions = np.frombuffer(op.options, np.uint8)
    elif op.options and (tag := getattr(fb.BuiltinOptions2, type(op.options).__name__[:-1], 0)):
        table.builtinOptions2, table.builtinOptions2Type = op.options, tag
    elif op.options:
        table.builtinOptions = op.options
        table.builtinOptionsType = getattr(fb.BuiltinOptions, type(op.options).__name__[:-1])
    return table


def _code_table(kind):
    code = getattr(fb.BuiltinOperator, kind, fb.BuiltinOperator.CUSTOM)
    name = kind if code == fb.BuiltinOperator.CUSTOM else None
    version = 2 if kind == "BROADCAST_TO" else 1  # LiteRT has no kernel for its first version
    return fb.OperatorCodeT(deprecatedBuiltinCode=min(code, 127), customCode=name, version=version, builtinCode=code)


def model_object(*graphs, signatures=None):
    """`signatures` maps a name to a graph, its inputs by name and its outputs by name."""
    graphs = [Graph(graph) if isinstance(graph, Op) else graph for graph in graphs]
    model, kinds = fb.ModelT(version=3, subgraphs=[], buffers=[fb.BufferT()], signatureDefs=[]), {}
    for graph in graphs:
        tensors = [_tensor_table(tensor, f"t{i}", model.buffers) for tensor, i in graph.index.items()]
        operators = [_operator_table(op, graph, kinds) for op in graph.ops]
        model.subgraphs.append(
            fb.SubGraphT(tensors, graph.indices(graph.inputs), graph.indices(graph.outputs), operators)
        )
    model.operatorCodes = list(map(_code_table, kinds))
    for key, (graph, *ports) in (signatures or {}).items():
        maps = [[fb.TensorMapT(name, graph.index[tensor]) for name, tensor in side.items()] for side in ports]
        model.signatureDefs.append(fb.SignatureDefT(*maps, signatureKey=key, subgraphIndex=graphs.index(graph)))
    return model


def serialize(model):
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def build(*graphs, signatures=None):
    """The bytes of a file. A lone operator stands for a graph of it."""
    return serialize(model_object(*graphs, signatures=signatures))
