"""The parts of `onnx.proto` that inference needs, by field number."""

from __future__ import annotations

from collections.abc import Sequence

from ulna.formats.onnx.wire import BYTES, FLOAT, INT, PACKED, TEXT, Message, many, one


class Entry(Message):
    key: str = one(1, TEXT, "")
    value: str = one(2, TEXT, "")


class Tensor(Message):
    dims: Sequence[int] = many(1, INT)
    data_type: int = one(2, INT, 0)
    float_data: Sequence[memoryview] = many(4, PACKED)
    int32_data: Sequence[memoryview] = many(5, PACKED)
    int64_data: Sequence[memoryview] = many(7, PACKED)
    name: str = one(8, TEXT, "")
    raw_data: memoryview | None = one(9, BYTES)
    double_data: Sequence[memoryview] = many(10, PACKED)
    uint64_data: Sequence[memoryview] = many(11, PACKED)
    external_data: Sequence[Entry] = many(13, "Entry")
    is_external: int = one(14, INT, 0)


class SparseTensor(Message):
    values: Tensor = one(1, "Tensor", Tensor())
    indices: Tensor = one(2, "Tensor", Tensor())
    dims: Sequence[int] = many(3, INT)


class Dimension(Message):
    value: int = one(1, INT, -1)
    dim_param: str = one(2, TEXT, "")


class Dimensions(Message):
    dims: Sequence[Dimension] = many(1, "Dimension")


class TensorKind(Message):
    element_type: int = one(1, INT, 0)
    shape: Dimensions | None = one(2, "Dimensions")


class Kind(Message):
    is_often_repeated = True
    tensor: TensorKind | None = one(1, "TensorKind")
    sequence: memoryview | None = one(4, BYTES)
    map: memoryview | None = one(5, BYTES)
    sparse_tensor: memoryview | None = one(8, BYTES)
    optional: memoryview | None = one(9, BYTES)


class ValueInfo(Message):
    name: str = one(1, TEXT, "")
    kind: Kind = one(2, "Kind", Kind())


class Attribute(Message):
    is_often_repeated = True
    name: str = one(1, TEXT, "")
    f: float = one(2, FLOAT, 0.0)
    i: int = one(3, INT, 0)
    s: str = one(4, TEXT, "")
    t: Tensor = one(5, "Tensor", Tensor())
    g: Graph | None = one(6, "Graph")
    floats: Sequence[memoryview] = many(7, PACKED)
    ints: Sequence[int] = many(8, INT)
    strings: Sequence[str] = many(9, TEXT)
    type: int = one(20, INT, 0)
    refers_to: str = one(21, TEXT, "")
    sparse_tensor: SparseTensor = one(22, "SparseTensor", SparseTensor())


class Node(Message):
    inputs: Sequence[str] = many(1, TEXT)
    outputs: Sequence[str] = many(2, TEXT)
    name: str = one(3, TEXT, "")
    op_type: str = one(4, TEXT, "")
    attributes: Sequence[Attribute] = many(5, "Attribute")
    domain: str = one(7, TEXT, "")
    overload: str = one(8, TEXT, "")


class Graph(Message):
    nodes: Sequence[Node] = many(1, "Node")
    name: str = one(2, TEXT, "")
    initializers: Sequence[Tensor] = many(5, "Tensor")
    doc_string: str = one(10, TEXT, "")
    inputs: Sequence[ValueInfo] = many(11, "ValueInfo")
    outputs: Sequence[ValueInfo] = many(12, "ValueInfo")
    value_infos: Sequence[ValueInfo] = many(13, "ValueInfo")
    sparse_initializers: Sequence[SparseTensor] = many(15, "SparseTensor")


class Opset(Message):
    domain: str = one(1, TEXT, "")
    version: int = one(2, INT, 0)


class Function(Message):
    name: str = one(1, TEXT, "")
    inputs: Sequence[str] = many(4, TEXT)
    outputs: Sequence[str] = many(5, TEXT)
    nodes: Sequence[Node] = many(7, "Node")
    opsets: Sequence[Opset] = many(9, "Opset")
    domain: str = one(10, TEXT, "")
    defaults: Sequence[Attribute] = many(11, "Attribute")
    overload: str = one(13, TEXT, "")


class Model(Message):
    ir_version: int = one(1, INT, 0)
    producer_name: str = one(2, TEXT, "")
    producer_version: str = one(3, TEXT, "")
    domain: str = one(4, TEXT, "")
    model_version: int = one(5, INT, 0)
    doc_string: str = one(6, TEXT, "")
    graph: Graph | None = one(7, "Graph")
    opsets: Sequence[Opset] = many(8, "Opset")
    metadata: Sequence[Entry] = many(14, "Entry")
    functions: Sequence[Function] = many(25, "Function")
