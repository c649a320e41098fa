"""Arithmetic, logic, activations and casts."""

import math
from functools import partial, reduce
from typing import Literal

import numpy as np

from ulna.formats.onnx.operators.operands import like, plain
from ulna.formats.onnx.operators.registry import operator
from ulna.formats.onnx.tensors import dtype_of
from ulna.ir import FLOAT32, DType, Storage, Value, is_float
from ulna.ops import Builder, Reinterpret
from ulna.ops.compose.casting import explicit_cast
from ulna.ops.half_precision import is_half

_UNARY = {
    "Abs": "abs",
    "BitwiseNot": "not",
    "Ceil": "ceil",
    "Cos": "cos",
    "Erf": "erf",
    "Exp": "exp",
    "Floor": "floor",
    "HardSwish": "hard_swish",
    "Log": "log",
    "Neg": "neg",
    "Not": "not",
    "Round": "round",
    "Sigmoid": "sigmoid",
    "Sign": "sign",
    "Sin": "sin",
    "Softplus": "softplus",
    "Sqrt": "sqrt",
    "Tanh": "tanh",
}
_BINARY = {
    "Add": "add",
    "And": "and",
    "BitwiseAnd": "and",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "Div": "div",
    "Equal": "equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Mul": "mul",
    "Or": "or",
    "PRelu": "prelu",
    "Sub": "sub",
    "Xor": "xor",
}
_VARIADIC = {"Max": "max", "Min": "min", "Sum": "add"}


def _unary(function: str, b: Builder, x: Value) -> Value:
    return b.map(function, x)


def _binary(function: str, b: Builder, x: Value, y: Value) -> Value:
    return b.map(function, x, y)


def _variadic(function: str, b: Builder, first: Value, *operands: Value) -> Value:
    return reduce(partial(b.map, function), operands, first)


for _table, _definition in ((_UNARY, _unary), (_BINARY, _binary), (_VARIADIC, _variadic)):
    for _name, _function in _table.items():
        operator(_name)(partial(_definition, _function))


@operator("Mean", wide=True)
def mean(b: Builder, first: Value, *operands: Value) -> Value:
    return b.div(reduce(b.add, operands, first), 1 + len(operands))


@operator("Reciprocal")
def reciprocal(b: Builder, x: Value) -> Value:
    return b.div(1, x)


@operator("Pow")
def power(b: Builder, x: Value, y: Value) -> Value:
    """The result has the base's type, which may not hold the exponent: float16 makes 2049 even."""
    base, exponent = x.storage.real_dtype, y.storage.real_dtype
    if not is_float(base) and not is_float(exponent):
        return b.map("pow", x, like(b, y, x))
    if is_float(base) and (base == exponent or _is_exact_in(base, y)):
        return b.map("pow", x, like(b, y, x))
    wide = np.result_type(FLOAT32, *(kind for kind in (base, exponent) if kind.itemsize > 2))
    return like(b, b.map("pow", b.cast(x, wide), b.cast(y, wide)), x)


def _is_exact_in(dtype: DType, x: Value) -> bool:
    if not x.constant:
        return False
    numbers = x.real_data.astype(np.float64)
    return np.array_equal(Storage(dtype).encode(numbers).astype(np.float64), numbers)


@operator("Mod")
def modulo(b: Builder, x: Value, y: Value, *, fmod: bool = False) -> Value:
    return b.map("rem" if fmod else "floor_mod", x, y)


@operator("BitShift")
def bit_shift(b: Builder, x: Value, y: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Value:
    return b.map(f"shift_{direction.lower()}", x, y)


@operator("Where")
def where(b: Builder, condition: Value, x: Value, y: Value) -> Value:
    return b.select(condition, x, y)


@operator("IsNaN")
def is_nan(b: Builder, x: Value) -> Value:
    return b.map("not_equal", x, x)


@operator("IsInf")
def is_inf(b: Builder, x: Value, *, detect_negative: bool = True, detect_positive: bool = True) -> Value:
    """A 16-bit result is rounded first, since the question is whether it overflows that type."""
    if is_half(x.dtype):
        x = explicit_cast(b, explicit_cast(b, x, x.dtype), FLOAT32)
    is_negative = b.map("equal", x, -math.inf if detect_negative else math.nan)  # nothing equals NaN
    is_positive = b.map("equal", x, math.inf if detect_positive else math.nan)
    return b.map("or", is_negative, is_positive)


# Activations


@operator("Relu")
def relu(b: Builder, x: Value) -> Value:
    return b.clamp(x, 0)


@operator("Clip")
def clip(b: Builder, x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    if all(bound.constant and bound.type.size == 1 for bound in (min, max) if bound):
        low = min.real_data.item() if min else -math.inf
        high = max.real_data.item() if max else math.inf
        if low <= high:
            return b.clamp(x, low, high)
    if min:
        x = b.map("max", x, b.reshape(like(b, min, x), ()))
    if max:
        x = b.map("min", x, b.reshape(like(b, max, x), ()))
    return x


@operator("LeakyRelu", wide=True)
def leaky_relu(b: Builder, x: Value, *, alpha: float = 0.01) -> Value:
    return b.map("prelu", x, alpha)


@operator("Elu", wide=True)
def elu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.map("elu", x, alpha)


@operator("Celu", wide=True)
def celu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    """ONNX's function body gives a scalar an axis."""
    return b.select(b.map("less", x, 0), b.mul(b.map("elu", b.div(x, alpha), 1), alpha), x)


@operator("Shrink", wide=True)
def shrink(b: Builder, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    """For integers ONNX's function body truncates the attributes, where its formula truncates the result."""
    real = x if is_float(x.storage.real_dtype) else b.cast(x, "float64")
    above = b.select(b.map("greater", real, lambd), b.sub(real, bias), 0)
    return like(b, b.select(b.map("less", real, -lambd), b.add(real, bias), above), x)


@operator("HardSigmoid", wide=True)
def hard_sigmoid(b: Builder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return b.clamp(b.add(b.mul(x, alpha), beta), 0, 1)


@operator("Gelu", "com.microsoft.Gelu")
def gelu(b: Builder, x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return b.map("gelu" if approximate == "none" else "gelu_tanh", x)


# Casts. The attributes other than `to` concern 8-bit floats only.


def _cast(b: Builder, x: Value, dtype: DType) -> Value:
    return x if dtype == x.storage.real_dtype else explicit_cast(b, plain(b, x), dtype)


@operator("Cast")
def cast(b: Builder, x: Value, *, to: int, saturate: bool = True, round_mode: str = "up") -> Value:
    return _cast(b, x, dtype_of(to))


@operator("CastLike")
def cast_like(b: Builder, x: Value, target_type: Value, *, saturate: bool = True, round_mode: str = "up") -> Value:
    return _cast(b, plain(b, x), target_type.storage.real_dtype)


@operator("BitCast")
def bit_cast(b: Builder, x: Value, *, to: int) -> Value:
    dtype = dtype_of(to)
    x = b.cast(x, "uint8") if x.dtype.kind == "b" else plain(b, x)
    if dtype.kind == "b" and x.dtype.itemsize == 1:
        return b.cast(x, dtype)
    return b.apply(Reinterpret(Storage(dtype)), x)
