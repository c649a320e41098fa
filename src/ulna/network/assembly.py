"""Putting a network together one layer at a time, with each checked as it is added."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ulna.errors import ModelError
from ulna.frontend.imported import ImportedModel
from ulna.frontend.names import Names
from ulna.ir import FLOAT32, INT32, INT64, DType, Quantization, Shape, Storage, TensorType, Value, dtype_named, is_float
from ulna.network.descriptor import Copying, Descriptor, Slot
from ulna.network.enums import BinaryOperation, UnaryOperation
from ulna.network.layers import BatchMatMul, ElementwiseBinary, ElementwiseUnary
from ulna.network.netlist import Binding, Netlist, Source, Vertex
from ulna.ops.builder import Builder
from ulna.ops.checks import require
from ulna.ops.tracer import ValueNeeded, constant

Scaling: TypeAlias = Quantization | tuple[ArrayLike, ArrayLike] | tuple[ArrayLike, ArrayLike, int]
"""A quantization, or its scale, zero point and, if there are several scales, axis."""

_DTYPES = ("float32", "float16", "bfloat16", "uint8", "int8", "int16", "int32", "int64", "bool")


class Options(TypedDict, total=False):
    """What every layer can be told: its name, and how its output is stored."""

    name: str
    dtype: DTypeLike
    quantization: Scaling


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """An input, a constant or the output of a layer."""

    name: str
    _network: Assembly
    _source: Source
    _value: Value = field(repr=False)

    __array_ufunc__ = None  # so that `array + tensor` comes to `__radd__`

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def quantization(self) -> Quantization | None:
        return self._value.quantization

    @property
    def storage(self) -> Storage:
        return self._value.storage

    @property
    def constant(self) -> Value | None:
        return self._source if isinstance(self._source, Value) else None

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self._value.type})"

    def __add__(self, other: Operand) -> Tensor:
        return self._network.layer(ElementwiseBinary(BinaryOperation.Add), self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return self._network.layer(ElementwiseBinary(BinaryOperation.Sub), self, other)

    def __mul__(self, other: Operand) -> Tensor:
        return self._network.layer(ElementwiseBinary(BinaryOperation.Mul), self, other)

    def __truediv__(self, other: Operand) -> Tensor:
        return self._network.layer(ElementwiseBinary(BinaryOperation.Div), self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return self._network.layer(ElementwiseBinary(BinaryOperation.Sub), other, self)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return self._network.layer(ElementwiseBinary(BinaryOperation.Div), other, self)

    def __matmul__(self, other: Operand) -> Tensor:
        return self._network.layer(BatchMatMul(), self, other)

    def __neg__(self) -> Tensor:
        return self._network.layer(ElementwiseUnary(UnaryOperation.Neg), self)

    __radd__, __rmul__ = __add__, __mul__


Operand: TypeAlias = Tensor | ArrayLike
"""Numbers and arrays become constants, of the type that the layer's other inputs call for."""


def storage_of(dtype: DTypeLike, scaling: Scaling | None) -> Storage:
    """One of Arm NN's data types, in which integers of 8 and 16 bits are always quantized."""
    try:
        dtype = dtype_named(dtype) if isinstance(dtype, str) else np.dtype(dtype)
    except TypeError:
        raise ModelError(f"{dtype!r} is not a data type; choose from {', '.join(_DTYPES)}") from None
    require(dtype.name in _DTYPES, f"a network has no {dtype} tensors; choose from {', '.join(_DTYPES)}")
    narrow = dtype.kind in "iu" and dtype.itemsize < 4
    require(scaling or not narrow, f"a tensor of {dtype} needs quantization=(scale, zero_point)")
    require(isinstance(scaling, Quantization | tuple | None), "give a quantization as (scale, zero_point)")
    return Storage(dtype, Quantization(*scaling) if isinstance(scaling, tuple) else scaling)


class Assembly:
    """The part of `Network` that knows no particular layer."""

    def __init__(self) -> None:
        self._netlist = Netlist()
        self._names = Names()

    def input(
        self, name: str, shape: Iterable[int], dtype: DTypeLike = np.float32, quantization: Scaling | None = None
    ) -> Tensor:
        """Add an input. A run takes the inputs in the order in which they were added."""
        extents, inputs = tuple(shape), self._netlist.inputs
        if not all(isinstance(n, int | np.integer) and n >= 0 for n in extents):
            raise ModelError(f"input {name!r} needs a shape of whole numbers, not {list(extents)}")
        kind = TensorType(tuple(map(int, extents)), storage_of(dtype, quantization))
        slot = Slot(kind.shape, kind.storage)
        inputs.append(Binding(self._names.take(self._unused(name)), len(inputs), slot))
        return Tensor(name, self, slot, Value(kind))

    def constant(self, array: ArrayLike, quantization: Scaling | None = None) -> Tensor:
        """A copy of `array`, whose elements are as they are stored. Float64 becomes float32."""
        data = _numbers(array)
        storage = storage_of(FLOAT32 if data.dtype == np.float64 else data.dtype, quantization)
        value = constant(data.astype(storage.dtype), quantization=storage.quantization)
        return Tensor("constant", self, value, value)

    def output(self, x: Tensor, name: str | None = None) -> None:
        """Make `x` the next output, by default under its own name."""
        require(isinstance(x, Tensor), f"an output must be one tensor of this network, not {type(x).__name__}")
        require(isinstance(name, str | None), f"a name must be a string, not {name!r:.60}")
        name, outputs = name or x.name, self._netlist.outputs
        require(all(name != other.name for other in outputs), f"there already is an output named {name!r}")
        self._bind(x, name)

    def _bind(self, x: Tensor, name: str) -> None:
        self._netlist.outputs.append(Binding(name, len(self._netlist.outputs), self._operand(x)._source))

    def imported(self) -> ImportedModel:
        """The network as it is now, in the form that a reader gives to a file."""
        require(self._netlist.outputs, "the network has no output; add one with net.output(tensor)")
        return self._netlist.imported("network")

    def layer(self, descriptor: Descriptor, *inputs: Operand | None, **options: Unpack[Options]) -> Tensor:
        """Add a layer of one output by its descriptor. The named methods all come here."""
        (only,) = self.layers(descriptor, *inputs, **options)
        return only

    def layers(self, descriptor: Descriptor, *inputs: Operand | None, **options: Unpack[Options]) -> list[Tensor]:
        """Add a layer by its descriptor, and return all of its outputs."""
        name = self._unused(options["name"]) if options.get("name") else descriptor.kind
        try:
            if unknown := options.keys() - Options.__optional_keys__:
                raise ModelError(f"it has no option {min(unknown)!r}")
            lead = next((x for x in inputs if isinstance(x, Tensor)), None)
            operands = [None if x is None else self._operand(x, lead) for x in inputs]
            b, lead = Builder(), lead or operands[0]
            if lead is None:
                raise ModelError("its input is missing")
            results = descriptor.trace(b, [x._value if x else None for x in operands])
            values = [b.convert(y, _output_storage(descriptor, y, lead, options)) for y in results]
        except ValueNeeded:
            raise ModelError(f"layer {name!r} ({descriptor.kind}): its axes or sizes must be constants") from None
        except ModelError as error:
            raise type(error)(f"layer {name!r} ({descriptor.kind}): {error}") from None
        name, slots = self._names.take(name), tuple(Slot(y.shape, y.storage) for y in values)
        self._netlist.vertices.append(
            Vertex(name, descriptor, tuple(x._source if x else None for x in operands), slots)
        )
        return [Tensor(f"{name}:{i}" if i else name, self, slots[i], value) for i, value in enumerate(values)]

    def _unused(self, name: str) -> str:
        require(isinstance(name, str) and name, f"a name must be a string that is not empty, not {name!r}")
        require(name not in self._names, f"the name {name!r} is taken")
        return name

    def _operand(self, x: Operand, lead: Tensor | None = None) -> Tensor:
        """`x` as a tensor that can be used together with `lead`."""
        if isinstance(x, Tensor):
            require(x._network is self, f"tensor {x.name!r} belongs to another network")
            return x
        data = _numbers(x)
        is_number = not data.ndim
        if lead and is_number:
            data = data.reshape([1] * len(lead.shape))  # older versions of Arm NN broadcast only within a rank
        if lead and data.dtype.kind != "b":
            if is_float(lead.dtype) or (data.dtype.kind == "i" and lead.dtype in (INT32, INT64)):
                data = data.astype(lead.dtype)
            elif lead.quantization and is_number:
                data = data.astype(FLOAT32)
            elif data.dtype == INT64:
                return self._indices(data)
        return self.constant(data)

    def _indices(self, indices: Operand) -> Tensor:
        if isinstance(indices, Tensor):
            return indices
        data = _numbers(indices)
        require(data.dtype.kind in "iu", f"indices must be integers, not {data.dtype}")
        return self.constant(data.astype(INT32 if (data.astype(INT32) == data).all() else INT64))


def _numbers(array: Any) -> np.ndarray[Any, Any]:
    try:
        data = np.asarray(array)
    except ValueError as error:
        raise ModelError(f"a constant must be an array of numbers: {error}") from None
    require(data.dtype.kind in "biu" or is_float(data.dtype), f"expected a tensor or numbers, not {array!r:.60}")
    return data


def _output_storage(descriptor: Descriptor, result: Value, lead: Tensor, options: Options) -> Storage:
    """What was asked for or else, for real numbers, the storage of the first input."""
    if "dtype" in options or "quantization" in options:
        require(not isinstance(descriptor, Copying), "it copies its input as it is; follow it with quantize or cast")
        require("dtype" in options or lead.quantization, "give the dtype that goes with the quantization")
        return storage_of(options.get("dtype", lead.dtype), options.get("quantization"))
    if result.dtype != FLOAT32 or descriptor.types_its_outputs:
        return result.storage
    if lead.quantization and not descriptor.keeps_range:
        raise ModelError("its input is quantized, so give its output's quantization=(scale, zero_point), or a dtype")
    return lead.storage if is_float(lead.storage.real_dtype) else result.storage
