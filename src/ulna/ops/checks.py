"""Validation that the shape rules share."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import DTypeLike

from ulna.errors import ModelError
from ulna.ir import Shape, Storage, TensorType, is_float, with_rank


def require(condition: object, problem: str) -> None:
    """`problem` is built even when all is well. Dtypes are slow to format, so busy code raises by itself."""
    if not condition:
        raise ModelError(problem)


def require_axes(axes: Iterable[int], rank: int) -> None:
    axes = list(axes)
    if len(set(axes)) != len(axes) or not all(0 <= axis < rank for axis in axes):
        raise ModelError(f"axes {axes} don't fit a tensor of rank {rank}")


def require_indices(indices: TensorType) -> None:
    if indices.dtype.kind not in "iu" or indices.quantization:
        raise ModelError(f"indices must be plain integers, not {indices.storage}")


def require_size(shape: Iterable[int], dtype: DTypeLike) -> None:
    """Refuse an array that would be past the limits on tensors, before any memory is spent on it."""
    TensorType(tuple(shape), Storage(np.dtype(dtype)))


def broadcast(*shapes: Shape) -> Shape:
    """NumPy's broadcasting rule."""
    result = shapes[0] if shapes else ()
    for shape in shapes[1:]:
        if shape is result or not shape:
            continue
        rank, extents = max(len(result), len(shape)), []
        for n, other in zip(with_rank(result, rank), with_rank(shape, rank), strict=True):
            if n != 1 and other != 1 and n != other:
                raise ModelError(f"shapes {' and '.join(str(list(s)) for s in shapes)} don't broadcast together")
            extents.append(other if n == 1 else n)
        result = tuple(extents)
    return result


def real_storage(*operands: TensorType) -> Storage:
    """The unquantized storage of a result computed from `operands`, which must agree on it."""
    dtypes = {operand.storage.real_dtype for operand in operands}
    if len(dtypes) > 1:
        raise ModelError(f"operands have different types: {', '.join(sorted(map(str, dtypes)))}")
    first = operands[0].storage
    return Storage(dtypes.pop()) if first.quantization else first


def float_storage(*operands: TensorType) -> Storage:
    storage = real_storage(*operands)
    if not is_float(storage.dtype):
        raise ModelError(f"operands must be floating-point or quantized, not {storage.dtype}")
    return storage


def moved_storage(*operands: TensorType) -> Storage:
    """The storage of elements that are only rearranged: the operands' own, if one scale serves them all."""
    storage = operands[0].storage
    if storage.is_per_axis or any(operand.storage != storage for operand in operands[1:]):
        return real_storage(*operands)
    return storage
