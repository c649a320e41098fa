"""What the definitions of operators do to their operands again and again.

After `DequantizeLinear` a value is still held as integers. To ONNX it is float32, which is its `real_dtype`.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from ulna.errors import ModelError, RunError, UnsupportedError
from ulna.extents import as_integer
from ulna.ir import FLOAT32, INT64, Array, Shape, Storage, TensorType, Value, along_axis, is_float
from ulna.ops import Builder, positive_axis
from ulna.ops.checks import require, require_size

_MAX_LIST = 200_000


def integers(b: Builder, x: Value) -> list[int]:
    """The elements of a shape, or of a list of axes or sizes."""
    if x.storage.real_dtype.kind not in "iu" or x.type.size > _MAX_LIST:
        raise ModelError(f"a short list of integers is needed, not {x.type}")
    return b.extents(x)


def distinct_axes(axes: Iterable[int], rank: int) -> list[int]:
    """Each counted from the front. To name one twice has no meaning."""
    positive = [positive_axis(axis, rank) for axis in axes]
    require(len(set(positive)) == len(positive), f"its axes {positive[:20]} repeat one another")
    return positive


def integer(b: Builder, x: Value) -> int:
    return as_integer(b.extents(_single(x))[0])


def number(b: Builder, x: Value) -> float:
    """In a plain number, so one that follows the shapes or the data gets a plan for each value."""
    return b.known(_single(x)).item()


def _single(x: Value) -> Value:
    if x.type.size != 1:
        raise ModelError(f"one number is needed, not {x.type}")
    return x


def refuse_inputs(**inputs: Value | None) -> None:
    for name, given in inputs.items():
        if given:
            raise UnsupportedError(f"the input {name!r} is not supported")


def plain(b: Builder, x: Value) -> Value:
    """`x` in the type that ONNX says it has."""
    return b.cast(x, FLOAT32) if x.quantization else x


def widened(b: Builder, x: Value) -> Value:
    """`x` in float32, if it is a 16-bit float."""
    return b.cast(x, FLOAT32) if x.dtype.itemsize < 4 and is_float(x.dtype) else x


def like(b: Builder, x: Value, model: Value) -> Value:
    """`x` in the element type of `model`."""
    dtype = model.storage.real_dtype
    return x if x.storage.real_dtype == dtype else b.cast(x, dtype)


def check_size(*extents: int) -> None:
    """Refuse a table of 8-byte numbers that would be past the limit on tensors, before it is made."""
    require_size(extents, INT64)


def indices_along(shape: Shape, axis: int) -> Array:
    """The indices along one axis of `shape`, ready to broadcast."""
    check_size(shape[axis])
    return np.arange(shape[axis], dtype=np.int64).reshape(along_axis(-1, axis, len(shape)))


def positions_along(b: Builder, shape: Shape, axis: int) -> Value:
    """As `indices_along`, for an extent that may be free."""
    check_size(shape[axis])
    return b.reshape(b.arange(shape[axis], INT64), along_axis(shape[axis], axis, len(shape)))


def channels_last(b: Builder, x: Value) -> Value:
    return b.move_axis(x, 1, -1)


def channels_first(b: Builder, x: Value) -> Value:
    return b.move_axis(x, -1, 1)


def per_channel(b: Builder, parameter: Value, x: Value) -> Value:
    """One number for each channel, ready to broadcast against `x[batch, channels, ...]`."""
    return b.reshape(like(b, parameter, x), along_axis(x.shape[1], 1, x.rank))


def on_host(
    b: Builder,
    label: str,
    function: Callable[..., Sequence[Array]],
    operands: Sequence[Value],
    results: Sequence[tuple[Sequence[int], DTypeLike]],
    sizes: Sequence[object] = (),
) -> Sequence[Value]:
    """A NumPy function of the operands and then the `sizes`, which gives results of these shapes and types."""
    types = tuple(TensorType(tuple(shape), Storage(np.dtype(dtype))) for shape, dtype in results)
    dtypes = [kind.dtype for kind in types]

    def checked(*arguments: object) -> list[Array]:
        try:
            with np.errstate(all="ignore"):
                return [np.asarray(y, dtype) for y, dtype in zip(function(*arguments), dtypes, strict=True)]
        except (ArithmeticError, LookupError, ValueError) as error:
            raise RunError(f"{label} can't work on these values: {error}") from None

    return b.host(label, checked, [plain(b, x) for x in operands], types, sizes)
