"""Element types, and the contents of a file's tensors."""

import math
import re
from functools import cache

import numpy as np

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.onnx import schema
from ulna.formats.onnx.external import ExternalData
from ulna.formats.onnx.wire import varints
from ulna.ir import Array, DType, Storage, TensorType, Value, dtype_named
from ulna.ir.constant import SMALL
from ulna.limits import MAX_TENSOR_BYTES
from ulna.ops import Builder, constant
from ulna.ops.checks import require
from ulna.ops.sub_byte import Unpack

_TYPE_NAMES = (
    *("undefined", "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool", "float16"),
    *("float64", "uint32", "uint64", "complex64", "complex128", "bfloat16", "float8e4m3fn", "float8e4m3fnuz"),
    *("float8e5m2", "float8e5m2fnuz", "uint4", "int4", "float4e2m1", "float8e8m0", "uint2", "int2"),
    *("float6e2m3", "float6e3m2"),
)
_SUPPORTED = re.compile(r"bool|bfloat16|(u?int|float)(8|16|32|64)")
SUB_BYTE = {21: (4, "uint8"), 22: (4, "int8"), 25: (2, "uint8"), 26: (2, "int8")}
"""The bits of each packed integer type, and the type that constants of it are widened to."""


def type_name(code: int) -> str:
    return _TYPE_NAMES[code] if 0 <= code < len(_TYPE_NAMES) else f"number {code}"


@cache
def dtype_of(code: int) -> DType:
    """The NumPy type for one of ONNX's `TensorProto.DataType`."""
    if not _SUPPORTED.fullmatch(type_name(code)):
        raise UnsupportedError(f"the element type {type_name(code)} is not supported")
    return dtype_named(type_name(code))


def code_of(dtype: DType) -> int:
    return _TYPE_NAMES.index(dtype.name)


def _checked_size(dims: tuple[int, ...], dtype: DType) -> int:
    if dims and min(dims) < 0:
        raise ModelError(f"its shape {list(dims)} is negative")
    return TensorType(dims, Storage(dtype)).size


class TensorReader:
    """Reads the tensors of one model."""

    def __init__(self, external: ExternalData | None) -> None:
        self._external = external or ExternalData(None)
        self._arrays: dict[schema.Tensor, Array] = {}
        self._bytes_filled_in = 0

    def constant(self, tensor: schema.Tensor) -> Value:
        """Integers that are narrower than a byte stay packed until they are read."""
        if tensor.data_type not in SUB_BYTE:
            return constant(self._stored(tensor))
        bits, widened = SUB_BYTE[tensor.data_type]
        return Builder().apply(Unpack(bits, np.dtype(widened), tuple(tensor.dims)), constant(self._stored(tensor)))

    def dense(self, tensor: schema.Tensor) -> Array:
        return self.constant(tensor).data if tensor.data_type in SUB_BYTE else self._stored(tensor)

    def _stored(self, tensor: schema.Tensor) -> Array:
        if tensor not in self._arrays:
            try:
                self._arrays[tensor] = self._decode(tensor)
            except ModelError as error:
                raise type(error)(f"tensor {tensor.name!r}: {error}") from None
        return self._arrays[tensor]

    def sparse(self, tensor: schema.SparseTensor) -> Array:
        values, indices, dims = self.dense(tensor.values), self.dense(tensor.indices), tuple(tensor.dims)
        size = _checked_size(dims, values.dtype)
        self._bytes_filled_in += size * values.itemsize
        require(self._bytes_filled_in <= MAX_TENSOR_BYTES, "its sparse tensors are together past the limit of 2 GiB")
        array = np.zeros(size, values.dtype)
        try:
            places = np.ravel_multi_index(tuple(np.atleast_2d(indices.T)), dims if indices.ndim == 2 else array.shape)
            array[places] = values
        except (TypeError, ValueError):
            raise ModelError(f"the indices of sparse tensor {tensor.values.name!r} don't fit it") from None
        return array.reshape(dims)

    def _decode(self, tensor: schema.Tensor) -> Array:
        bits, widened = SUB_BYTE.get(tensor.data_type, (0, ""))
        dtype, dims = np.dtype(widened) if bits else dtype_of(tensor.data_type), tuple(tensor.dims)
        size = _checked_size(dims, dtype)
        length = math.ceil(size * bits / 8) if bits else size * dtype.itemsize
        raw = self._bytes(tensor, dtype, length)
        if raw.size != length:
            raise ModelError(f"it holds {raw.size} bytes, where {dtype} {list(dims)} takes {length}")
        if bits:
            return raw
        array = raw != 0 if dtype.kind == "b" else (raw.copy() if size <= SMALL else raw).view(dtype)
        array.flags.writeable = False
        return array.reshape(dims)

    def _bytes(self, tensor: schema.Tensor, dtype: DType, length: int) -> Array:
        if tensor.is_external:
            return self._external.read({entry.key: entry.value for entry in tensor.external_data}, length)
        if tensor.raw_data:
            return np.frombuffer(tensor.raw_data, np.uint8)
        if runs := tensor.float_data or tensor.double_data:
            return np.frombuffer(runs[0] if len(runs) == 1 else b"".join(runs), np.uint8)
        numbers = varints(b"".join(tensor.int32_data or tensor.int64_data or tensor.uint64_data))
        return numbers.astype(f"u{dtype.itemsize}").view(np.uint8)
