"""What the translations of operators do to their operands and results again and again."""

import math

import numpy as np
from numpy.typing import DTypeLike

from ulna.errors import ModelError, UnsupportedError
from ulna.ir import Storage, Value, is_float
from ulna.ops import Builder, Reinterpret


def as_declared(b: Builder, y: Value, storage: Storage) -> Value:
    """A result in its tensor's storage. Integers that were only moved keep their bits, as they do in LiteRT."""
    return b.reinterpret(y, storage.quantization) if y.dtype == storage.dtype else rounded(b, y, storage)


def rounded(b: Builder, y: Value, storage: Storage) -> Value:
    """The numbers of `y` in `storage`, which must be able to stand for them."""
    if y.storage == storage:
        return y
    if is_float(y.storage.real_dtype) and storage.real_dtype.kind in "iub":
        raise ModelError(f"its result is real, but the {storage.dtype} tensor that holds it has no scale")
    return b.convert(y, storage)


def signed_weights(b: Builder, weights: Value) -> Value:
    """The weights of a layer that computes in floats. Old dynamic-range files call their int8 uint8."""
    if weights.dtype == np.uint8 and weights.quantization and not weights.quantization.zero_points.any():
        return b.apply(Reinterpret(Storage(np.dtype(np.int8), weights.quantization)), weights)
    return weights


def integers(b: Builder, x: Value, count: int | None = None) -> list[int]:
    """The elements of an operand that gives a shape, axes or sizes."""
    if x.dtype.kind not in "iu" or x.quantization:
        raise ModelError(f"a shape, axis or size must be an integer, not {x.storage}")
    if count is not None and x.type.size != count:
        raise ModelError(f"an operand has {x.type.size} elements where {count} are needed")
    if x.type.size > 2**16:
        raise ModelError(f"an operand of {x.type.size} elements can't be a shape or a list of axes")
    return b.extents(x)


def integer(b: Builder, x: Value) -> int:
    return integers(b, x, 1)[0]


def pairs(b: Builder, x: Value) -> list[list[int]]:
    """The rows of an operand that gives two numbers for each axis."""
    if x.shape[1:] != (2,):
        raise ModelError(f"padding has the shape {list(x.shape)}, not two numbers for each axis")
    flat = integers(b, x)
    return [flat[i : i + 2] for i in range(0, len(flat), 2)]


def require_dtype(x: Value, *dtypes: DTypeLike) -> None:
    if x.quantization or x.dtype not in dtypes:
        raise ModelError(f"an operand is {x.storage}; it must be {' or '.join(str(np.dtype(d)) for d in dtypes)}")


def require_rank(x: Value, *ranks: int) -> None:
    if x.rank not in ranks:
        raise ModelError(f"an operand has shape {list(x.shape)}; its rank must be {' or '.join(map(str, ranks))}")


NONE, RELU, RELU_N1_TO_1, RELU6, TANH, SIGN_BIT, SIGMOID = range(7)
"""The codes of fused activations. Only recurrent layers take the last."""
ACTIVATION_BOUNDS = {NONE: (-math.inf, math.inf), RELU: (0, math.inf), RELU_N1_TO_1: (-1, 1), RELU6: (0, 6)}


def activate(b: Builder, x: Value, activation: int) -> Value:
    """Apply a fused activation function."""
    if activation in ACTIVATION_BOUNDS:
        return b.clamp(x, *ACTIVATION_BOUNDS[activation])
    if activation == TANH:
        return b.map("tanh", x)
    name = "SIGN_BIT" if activation == SIGN_BIT else activation
    raise UnsupportedError(f"the fused activation {name} is not supported")
