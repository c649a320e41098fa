"""A file's tensors: their storage, their shape and the contents of the constant ones."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.tflite import schema
from ulna.formats.tflite.sparse import densify
from ulna.frontend.custom import Declared
from ulna.ir import (
    FLOAT32,
    UNKNOWN,
    Array,
    DType,
    Quantization,
    Storage,
    TensorSpec,
    TensorType,
    Value,
    dtype_named,
    is_float,
)
from ulna.ops import Builder, constant
from ulna.ops.blocks import BLOCK_MULTIPLE, BlockMatrix
from ulna.ops.checks import require
from ulna.ops.sub_byte import Unpack, unpack

T = TypeVar("T")

_PACKED = {"int4": (4, "int8"), "int2": (2, "int8"), "uint4": (4, "uint8")}
"""For types narrower than a byte: their bits, and the type that they are unpacked to."""
_LEAST_SCALE = np.finfo(np.float32).tiny


def item(items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise ModelError(f"the file is damaged: it refers to {what} {index}, and has {len(items)}")
    return items[index]


@cache
def element_type(code: int) -> DType:
    name = schema.TENSOR_TYPES.get(code, f"type {code}")
    if name in ("string", "resource", "variant") or name.startswith(("float8", "type")):
        raise UnsupportedError(f"{name} tensors are not supported; Ulna computes on numbers and booleans")
    return dtype_named(_PACKED[name][1] if name in _PACKED else name)


def _nonzero_scales(scales: Array) -> Array:
    """Converters give a channel whose weights are all zero a scale of zero, or one that underflows."""
    return np.where(scales == 0, _LEAST_SCALE, scales)


def derived_quantization(first: ArrayLike, second: ArrayLike) -> Quantization:
    """That of a vector of sums of products, from the scales of the factors."""
    if np.size(first) != 1:
        raise ModelError("activations must have one scale, not one for each channel")
    with np.errstate(over="ignore"):
        return Quantization(_nonzero_scales(np.multiply(first, second)), 0, 0)


class Buffers:
    """The file's blocks of bytes, as views."""

    def __init__(self, data: bytes, model: schema.Model) -> None:
        self._data, self._buffers = data, model.buffers
        self._expandable = 2**28 + 64 * len(data)

    def __getitem__(self, index: int) -> Array:
        if not index and not self._buffers:
            return np.empty(0, np.uint8)
        buffer = item(self._buffers, index, "buffer")
        return self.inside_or_after(buffer.data, buffer.offset, buffer.size)

    def expand(self, size: int) -> None:
        """Note a constant that needs memory of its own. A small file can't ask for it without end."""
        self._expandable -= size
        if self._expandable < 0:
            raise ModelError("the constants expand past the limit of 256 MiB and 64 times the file's size")

    def inside_or_after(self, inside: Array, offset: int, size: int) -> Array:
        """The bytes `inside` the flatbuffer or, in a large model, those at `offset` in the file, which follow it."""
        if offset <= 1:  # converters write 1 as a placeholder
            return inside
        if offset + size > len(self._data):
            raise ModelError("the file is truncated: its weights run past its end. Copy or convert it again")
        return np.frombuffer(self._data, np.uint8, size, offset)


class Tensor:
    """A tensor as the file declares it. Only the shapes of inputs, constants and variables bind."""

    def __init__(self, table: schema.Tensor, buffers: Buffers, siblings: Sequence[schema.Tensor] = ()) -> None:
        """The `siblings` are the subgraph's tensors, among which are the scales of one that is quantized in blocks."""
        self._siblings = siblings
        self.table, self.name, self.shape = table, table.name, table.shape
        self.type_name = schema.TENSOR_TYPES.get(table.type, "")
        self._buffers, self._bytes = buffers, buffers[table.buffer]

    @property
    def is_constant(self) -> bool:
        table = self.table
        return bool(self._bytes.size or table.sparsity or table.external_buffer) and not table.is_variable

    @property
    def declared(self) -> Declared:
        """In older files a scalar looks the same as a tensor with no stored shape."""
        shape = tuple(UNKNOWN if n is None else n for n in self.extents)
        return Declared(shape if shape or self.table.has_rank else None, self.storage)

    @property
    def extents(self) -> tuple[int | None, ...]:
        """The shape, with `None` for a free dimension."""
        signature = self.table.shape_signature
        signature = signature if len(signature) == len(self.shape) else self.shape
        pairs = zip(self.shape, signature, strict=True)
        return tuple(None if stored < 0 or declared < 0 else stored for stored, declared in pairs)

    @cached_property
    def storage(self) -> Storage:
        try:
            dtype = element_type(self.table.type)
            if self._blockwise:
                return Storage(FLOAT32)
            return Storage(dtype, self._quantization(dtype))
        except ModelError as error:
            raise type(error)(f"tensor {self.name!r}: {error}") from None

    @property
    def _blockwise(self) -> schema.BlockwiseQuantization | None:
        parameters = self.table.quantization
        if not (parameters and parameters.details_type == schema.BLOCKWISE_QUANTIZATION and self.is_constant):
            return None
        return parameters.details.viewed_as(schema.BlockwiseQuantization) if parameters.details else None

    def _quantization(self, dtype: DType) -> Quantization | None:
        parameters = self.table.quantization
        if parameters is None or dtype.kind not in "iu":
            return None
        if parameters.details_type:
            raise UnsupportedError("custom quantization and blockwise activations are not supported")
        if dtype.itemsize > 2 and self.is_constant:
            return None  # a bias, whose scale is by definition the input's times the weights'
        scales, zero_points = parameters.scale, parameters.zero_point
        if not scales.size or (scales.size == 1 and not scales[0]):
            return None
        if scales.size > 1:
            scales = _nonzero_scales(scales)
        axis = parameters.quantized_dimension if len(self.shape) > 1 else 0
        return Quantization(scales, zero_points if zero_points.size else 0, axis)

    def spec(self, name: str) -> TensorSpec:
        return TensorSpec(name, self.extents, self.storage.dtype, self.storage.quantization)

    def zeros(self) -> Value:
        """What a variable holds before the first run."""
        kind = TensorType(tuple(max(n, 0) for n in self.shape), self.storage)
        zero = 0 if kind.quantization is None else kind.quantization.zero_points[0]
        return self._holding(np.broadcast_to(np.array(zero, kind.dtype), kind.shape))

    @cached_property
    def value(self) -> Value:
        """A constant. Unless it is packed, sparse or misaligned, it is a view of the file."""
        storage = self.storage
        try:
            if self.table.external_buffer:
                raise UnsupportedError("weights in a separate file are not supported; convert with them inside")
            if min(self.shape, default=0) < 0:
                raise ModelError(f"a constant has the shape {list(self.shape)}")
            if blockwise := self._blockwise:
                return self._dequantized(blockwise)
            kind = TensorType(self.shape, storage)
            if sparsity := self.table.sparsity:
                self._buffers.expand(kind.nbytes + 8 * self._bytes.size)
                elements = self._elements(8 * self._bytes.size // self._bits)
                return self._holding(densify(elements, self.shape, sparsity))
            return self._holding(self._elements(kind.size).reshape(self.shape))
        except ModelError as error:
            raise type(error)(f"tensor {self.name!r}: {error}") from None

    def _dequantized(self, blockwise: schema.BlockwiseQuantization) -> Value:
        """Weights in blocks, as a float32 constant in which `BlockMatrix.behind` finds them."""
        b, dtype, size = Builder(), element_type(self.table.type), blockwise.block_size
        if len(self.shape) != 2 or dtype.kind not in "iu" or dtype.itemsize > 1 or self.table.sparsity:
            raise UnsupportedError("blockwise quantization is supported only for dense matrices of up to 8 bits")
        rows, length = self.shape
        if size <= 0 or size % BLOCK_MULTIPLE or length % size:
            raise UnsupportedError(f"blocks of {size} must be a multiple of {BLOCK_MULTIPLE}, and divide {length}")

        def for_each_block(index: int, what: str) -> Value:
            tensor = Tensor(item(self._siblings, index, "tensor"), self._buffers)
            fits = tensor.is_constant and not tensor._blockwise and tensor.value.type.size == rows * length // size
            require(fits, f"its {what} must be {rows * length // size} constants, one for each block")
            return b.reshape(b.reinterpret(tensor.value, None), (rows, length // size))

        scales = for_each_block(blockwise.scales, "scales")
        require(is_float(scales.dtype), f"its scales must be floats, not {scales.dtype}")
        zero_points = None
        if blockwise.zero_points >= 0:
            zero_points = b.cast(for_each_block(blockwise.zero_points, "zero points"), FLOAT32)
        levels = b.apply(Unpack(self._bits, dtype, self.shape), constant(self._stored(rows * length)))
        return BlockMatrix.of(b, levels, scales, zero_points, 1, size).dequantized(b)

    def _holding(self, array: Array) -> Value:
        return constant(array, quantization=self.storage.quantization, name=self.name)

    @property
    def _bits(self) -> int:
        return _PACKED[self.type_name][0] if self.type_name in _PACKED else 8 * element_type(self.table.type).itemsize

    def _stored(self, count: int) -> Array:
        """The bytes of so many elements."""
        size = -(-count * self._bits // 8)
        if self._bytes.size < size:
            raise ModelError(f"{count} elements need {size} bytes, but the file has {self._bytes.size}")
        return self._bytes[:size]

    def _elements(self, count: int) -> Array:
        dtype, bits, stored = self.storage.dtype, self._bits, self._stored(count)
        if bits >= 8 and dtype.kind != "b" and (elements := stored.view(dtype)).flags.aligned:
            return elements
        self._buffers.expand(count * dtype.itemsize)
        if bits < 8:
            return unpack(stored, bits, dtype)[:count]
        return stored != 0 if dtype.kind == "b" else stored.copy().view(dtype)
