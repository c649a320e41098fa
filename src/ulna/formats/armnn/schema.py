"""The tables that all layers share, and tensors in both directions."""

import math

import numpy as np

from ulna.errors import ModelError, UnsupportedError
from ulna.formats import flatbuffer as fb
from ulna.formats.armnn.packing import Number, Record, number, vector
from ulna.ir import BOOL, INT32, Array, Quantization, Storage, Value
from ulna.network.descriptor import Slot
from ulna.ops import constant
from ulna.ops.checks import require, require_size

_DTYPES = [np.dtype(code) for code in ("f2", "f4", "u1", "i4", "?", "i2", "u1", "i2", "i1", "i1", "i8")]
"""By their numbers in a file."""
_NUMBERS = {dtype: _DTYPES.index(dtype) for dtype in _DTYPES} | {np.dtype("u1"): 6, np.dtype("i2"): 7}
"""Two early types were replaced by 6 and 7, which are the ones to write."""
_SYMMETRIC_INT8 = 9
MAX_RANK = 5
_WIDTHS = (1, 2, 4, 8)
"""Of the elements in each kind of constant data, whose tags count from 1."""
_UNRANKED, _RANKED, _SCALAR = range(3)


def stored_as(dtype: np.dtype[np.generic], scale: float, offset: int) -> Storage:
    """Arm NN gives every tensor a scale. It means nothing to floats, and wide integers have it as 0 or 1."""
    if dtype.kind not in "iu" or (dtype.itemsize >= 4 and (scale == 0 or (scale, offset) == (1, 0))):
        return Storage(dtype)
    return Storage(dtype, Quantization(scale, offset))


class TensorInfo(fb.Table):
    dimensions = fb.numbers(0, "I")
    data_type = fb.integer(1, "b")
    scale = fb.real(2, 1.0)
    offset = fb.integer(3)
    scales = fb.array(4, "f")
    quantization_dim = fb.integer(5, "I")
    dimensionality = fb.integer(6, "I", _RANKED)
    specificity = fb.numbers(7, "B")

    def slot(self) -> Slot:
        if not 0 <= self.data_type < len(_DTYPES):
            raise UnsupportedError(f"a tensor has data type {self.data_type}, which the format is not known to have")
        dtype = _DTYPES[self.data_type]
        if self.scales.size and dtype.kind in "iu":
            axis = 0 if len(self.dimensions) == 1 else self.quantization_dim  # some biases name their weights' axis
            storage = Storage(dtype, Quantization(self.scales, 0, axis))
        else:
            storage = stored_as(dtype, self.scale, self.offset)
        if self.dimensionality == _UNRANKED:
            return Slot(None, storage)
        known = self.specificity or (True,) * len(self.dimensions)
        require(len(known) == len(self.dimensions), "a tensor's dimensions and their flags differ in number")
        return Slot(tuple(n if given else None for n, given in zip(self.dimensions, known, strict=True)), storage)


class ConstTensor(fb.Table):
    info = fb.table(0, TensorInfo)
    tag = fb.integer(1, "B")
    data = fb.table(2, fb.Table)

    def contents(self) -> tuple[Array, Quantization | None]:
        if not self.info or not self.data or self.tag > len(_WIDTHS):
            raise ModelError("a constant lacks its type or its data")
        slot = self.info.slot()
        shape, dtype = slot.static_shape, slot.storage.dtype
        if shape is None:
            raise ModelError("a constant has no shape")
        require_size(shape, dtype)
        width = _WIDTHS[self.tag - 1] if self.tag else dtype.itemsize  # 20.08 gives QAsymmS8 data no tag
        bits = fb.array(0, f"i{width}").read(self.data)
        if bits.itemsize != dtype.itemsize or bits.size != math.prod(shape):
            raise ModelError(f"a {dtype} constant of shape {list(shape)} holds {bits.size} of {bits.dtype}")
        elements = bits != 0 if dtype == BOOL else np.require(bits, requirements="A").view(dtype)
        return elements.reshape(shape), slot.storage.quantization

    def value(self) -> Value:
        elements, quantization = self.contents()
        return constant(elements, quantization=quantization)


class InputSlot(fb.Table):
    index = fb.integer(0, "I")
    connection = fb.integer(1, "Q", -1)
    """A struct of two u32: the source layer's index, then its output slot's."""
    is_overridden = fb.flag(2)
    overridden = fb.table(3, TensorInfo)


class OutputSlot(fb.Table):
    index = fb.integer(0, "I")
    info = fb.table(1, TensorInfo)


class LayerBase(fb.Table):
    index = fb.integer(0, "I")
    name = fb.text(1)
    inputs = fb.tables(3, InputSlot)
    outputs = fb.tables(4, OutputSlot)


class BindableLayerBase(fb.Table):
    base = fb.table(0, LayerBase)
    binding_id = fb.integer(1)


class AnyLayer(fb.Table):
    tag = fb.integer(0, "B")
    layer = fb.table(1, fb.Table)


class FeatureVersions(fb.Table):
    binding_ids_scheme = fb.integer(0, "I")
    weights_layout_scheme = fb.integer(1, "I")


class SerializedGraph(fb.Table):
    layers = fb.tables(0, AnyLayer)
    input_ids = fb.numbers(1)
    output_ids = fb.numbers(2)
    versions = fb.table(3, FeatureVersions)


def tensor_info(shape: tuple[int | None, ...] | None, storage: Storage, *, symmetric: bool = False) -> Record:
    """`symmetric` asks for QSymmS8 where that can hold the tensor. Scales along an axis always need it."""
    dtype, quantization = storage.dtype, storage.quantization
    if dtype not in _NUMBERS:
        raise UnsupportedError(f"the format has no {dtype} tensors")
    if len(shape or ()) > MAX_RANK:
        raise UnsupportedError(f"Arm NN's tensors have at most {MAX_RANK} axes, and one here is {list(shape or ())}")
    is_narrow_integer = dtype.kind in "iu" and dtype.itemsize < INT32.itemsize
    scale, offset, scales, axis = 1.0 if is_narrow_integer else 0.0, 0, None, None
    if quantization and quantization.axis is not None:
        if quantization.zero_points.any():
            raise UnsupportedError("the format has no zero points for a tensor that is quantized along an axis")
        scale, scales, axis, symmetric = quantization.scales[0], quantization.scales, quantization.axis, True
    elif quantization:
        scale, offset = quantization.scale, quantization.zero_point
    dimensionality = _RANKED if shape else _SCALAR
    return (
        vector([n or 0 for n in shape or ()]),
        Number("b", _SYMMETRIC_INT8 if dtype == np.int8 and symmetric and not offset else _NUMBERS[dtype]),
        Number("f", scale),
        number("i", offset),
        scales,
        None if axis is None else Number("I", axis),
        Number("I", _UNRANKED if shape is None else dimensionality),
        vector([n is not None for n in shape], "B") if shape and None in shape else None,
    )


def const_tensor(elements: Array, storage: Storage, *, symmetric: bool = False) -> Record:
    info = tensor_info(elements.shape, storage, symmetric=symmetric)
    bits = np.ascontiguousarray(elements).reshape(-1).view(f"i{elements.itemsize}")
    return info, Number("B", _WIDTHS.index(elements.itemsize) + 1), (bits,)
