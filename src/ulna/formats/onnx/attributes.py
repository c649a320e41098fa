"""The values of attributes, as Python holds them."""

from collections.abc import Callable, Mapping

import numpy as np

from ulna.errors import UnsupportedError
from ulna.formats.onnx import schema
from ulna.formats.onnx.tensors import TensorReader
from ulna.ir import Array
from ulna.ops.checks import require

FLOAT, INT, STRING, TENSOR, GRAPH, FLOATS, INTS, STRINGS, SPARSE_TENSOR = *range(1, 9), 11


def value_of(attribute: schema.Attribute, tensors: TensorReader, read_body: Callable[[schema.Graph], object]) -> object:
    kind = attribute.type
    if kind == INT:
        return attribute.i
    if kind == FLOAT:
        return attribute.f
    if kind == STRING:
        return attribute.s
    if kind in (INTS, STRINGS):
        return tuple(attribute.ints if kind == INTS else attribute.strings)
    if kind == FLOATS:
        packed = b"".join(attribute.floats)
        return tuple(np.frombuffer(packed, "<f4", len(packed) // 4).tolist())
    if kind == TENSOR:
        return tensors.dense(attribute.t)
    if kind == SPARSE_TENSOR:
        return tensors.sparse(attribute.sparse_tensor)
    if kind == GRAPH and attribute.g:
        return read_body(attribute.g)
    return None  # no operator here takes the other kinds


def constant_value(attributes: Mapping[str, object], outputs: int) -> Array:
    """What a `Constant` node with these attributes holds."""
    require(len(attributes) == outputs == 1, "it must have one value and one output")
    ((name, value),) = attributes.items()
    if isinstance(value, np.ndarray):
        return value
    if (array := np.asarray(value)).dtype.kind in "if" and name.startswith(("value_float", "value_int")):
        return array.astype(np.float32 if name.startswith("value_float") else np.int64)
    raise UnsupportedError(f"a constant given as {name} is not supported")
