"""The forms that operators had before opset 7, and the experimental ones that opset 10 withdrew."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from ulna.errors import ModelError
from ulna.extents import span
from ulna.formats.onnx.operators import activations, movement
from ulna.formats.onnx.operators.normalization import mean_variance_normalization
from ulna.formats.onnx.operators.operands import integer, integers, per_channel
from ulna.formats.onnx.operators.registry import Floats, Ints, find, operator
from ulna.formats.onnx.tensors import dtype_of
from ulna.ir import FLOAT32, INT64, Value
from ulna.ops import Builder, constant, positive_axis
from ulna.ops.checks import require
from ulna.ops.compose import rearrange

FIRST_MODERN_OPSET = 7

_HINTS = {"broadcast", "consumed_inputs", "is_test", "output_sequence"}
"""Attributes that change no answer of a valid model in inference."""


def modern_attributes(name: str, attributes: Mapping[str, object]) -> dict[str, object]:
    """Those of a node from before opset 7, as later opsets spell them."""
    modern = {key: value for key, value in attributes.items() if key not in _HINTS}
    if name == "Cast" and isinstance(type_name := modern.get("to"), str):
        modern["to"] = _type_code(type_name)
    elif name == "Concat":
        modern.setdefault("axis", 1)
    elif name == "Pad" and "paddings" in modern:
        modern["pads"] = modern.pop("paddings")
    elif name == "Upsample" and modern.keys() >= {"height_scale", "width_scale"}:
        modern["scales"] = (1.0, 1.0, modern.pop("height_scale"), modern.pop("width_scale"))
    return modern


def _type_code(name: str) -> int:
    from onnx import TensorProto

    try:
        return int(TensorProto.DataType.Value(name.upper()))
    except ValueError:
        raise ModelError(f"{name!r:.40} is no element type") from None


def _aligned(b: Builder, y: Value, x: Value, axis: int) -> Value:
    """`y`, ready to broadcast against the axes of `x` that start at `axis`."""
    after = x.rank - positive_axis(axis, x.rank) - y.rank
    require(after >= 0, f"{list(y.shape)} doesn't fit {list(x.shape)} from axis {axis}")
    return b.reshape(y, (*y.shape, *[1] * after))


def _binary(name: str, b: Builder, x: Value, y: Value, *, axis: int | None = None) -> Value:
    modern = find(name, FIRST_MODERN_OPSET)
    assert modern is not None
    if axis is not None and y.type.size != 1:
        y = _aligned(b, y, x, axis)
    (z,) = modern.bind([x, y], {}, outputs=1)(b, [x, y])
    return z


for _name in ("Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor"):
    operator(_name, until=FIRST_MODERN_OPSET)(partial(_binary, _name))


@operator("PRelu", until=FIRST_MODERN_OPSET)
def prelu(b: Builder, x: Value, slope: Value) -> Value:
    """A vector of slopes has one for each channel."""
    return b.map("prelu", x, _aligned(b, slope, x, 1) if slope.rank == 1 and x.rank > 1 else slope)


@operator("Tile", until=6)
def tile(b: Builder, x: Value, repeats: Value, axis: Value | None = None) -> Value:
    if not axis:  # exporters wrote the later form under this opset too
        return movement.tile(b, x, repeats)
    counts = [1] * x.rank
    counts[positive_axis(integer(b, b.cast(axis, INT64)), x.rank)] = integer(b, b.cast(repeats, INT64))
    return rearrange.tile(b, x, counts)


@operator("MeanVarianceNormalization", until=9, wide=True)
def normalize_images(b: Builder, x: Value, *, across_channels: bool = False, normalize_variance: bool = True) -> Value:
    """Unlike its successor, it takes each image's statistics by themselves."""
    axes = tuple(range(1 if across_channels else 2, x.rank))
    if normalize_variance:
        return mean_variance_normalization(b, x, axes=axes)
    return b.sub(x, b.reduce("mean", x, axes))


# Experimental operators


@operator("Affine", wraps=activations.affine)
def affine(b: Builder, x: Value, **attributes: float) -> Value:
    return activations.affine(b, x, **attributes)


@operator("ParametricSoftplus", wraps=activations.parametric_softplus)
def parametric_softplus(b: Builder, x: Value, **attributes: float) -> Value:
    return activations.parametric_softplus(b, x, **attributes)


@operator("ScaledTanh", wraps=activations.scaled_tanh)
def scaled_tanh(b: Builder, x: Value, **attributes: float) -> Value:
    return activations.scaled_tanh(b, x, **attributes)


@operator("DynamicSlice")
def dynamic_slice(b: Builder, x: Value, starts: Value, ends: Value, axes: Value | None = None) -> Value:
    return movement.slice_axes(b, x, starts, ends, axes)


@operator("ImageScaler", "Scale")
def image_scaler(b: Builder, x: Value, *, bias: Floats = (), scale: float = 1.0) -> Value:
    y = b.mul(x, scale)
    return b.add(y, per_channel(b, constant(bias, FLOAT32), y)) if bias else y


@operator("Crop")
def crop(b: Builder, x: Value, *, border: Ints, scale: Ints = ()) -> Value:
    """`scale` is the height and width to keep, in place of the bottom and right borders."""
    (left, top, right, bottom), (images, channels, height, width) = border, x.shape
    rows, columns = scale or (height - top - bottom, width - left - right)
    fits = min(border) >= 0 and 0 <= rows <= height - top and 0 <= columns <= width - left
    require(fits, "the part to keep doesn't lie within the image")
    return b.crop(x, [span(images), span(channels), span(top, top + rows), span(left, left + columns)])


def _filled_shape(
    b: Builder, x: Value | None, *, extra_shape: Ints = (), input_as_shape: bool = False, shape: Ints = ()
) -> list[int]:
    if not x:
        return list(shape)
    return [*(integers(b, x) if input_as_shape else x.shape), *extra_shape]


@operator("ConstantFill", wraps=_filled_shape)
def constant_fill(b: Builder, x: Value | None = None, *, dtype: int = 1, value: float = 0.0, **shaping: Any) -> Value:
    return b.broadcast(b.cast(constant(value, np.float64), dtype_of(dtype)), _filled_shape(b, x, **shaping))


@operator("GivenTensorFill", wraps=_filled_shape)
def given_tensor_fill(b: Builder, x: Value | None = None, *, values: Floats, **shaping: Any) -> Value:
    return b.reshape(constant(values, FLOAT32), _filled_shape(b, x, **shaping))
