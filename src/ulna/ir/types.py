"""Tensor types, and the one meaning of quantization."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ulna.errors import ModelError
from ulna.limits import MAX_MATRIX_BYTES, MAX_RANK, MAX_TENSOR_BYTES

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

UNKNOWN = -1
"""The extent of an axis whose size depends on computed data. Such a tensor ends a plan."""


def dtype_named(name: str) -> DType:
    """One of NumPy's types, or bfloat16, whose package is slow to import."""
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def with_rank(shape: Shape, rank: int) -> Shape:
    """`shape` with the leading extents of 1 that broadcasting gives it."""
    return (1,) * (rank - len(shape)) + shape


def along_axis(extent: int, axis: int, rank: int) -> Shape:
    """The shape in which a vector of `extent` broadcasts along `axis` of a tensor of `rank`."""
    return (extent, *[1] * (rank - 1 - axis % rank))


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or (dtype.kind == "V" and dtype.name == "bfloat16")


def _min_and_max(numbers: Array) -> tuple[Any, Any]:
    """Most often there is one number, which NumPy is slow to reduce."""
    return (numbers.item(),) * 2 if numbers.size == 1 else (numbers.min(), numbers.max())


def are_scales(numbers: Array) -> bool:
    """Whether all are positive and finite."""
    least, greatest = _min_and_max(numbers)
    return bool(0 < least <= greatest < math.inf)


class Quantization:
    """`real = scale * (stored - zero_point)`, for a whole tensor or for each index along `axis`."""

    __slots__ = ("_key", "axis", "scales", "zero_points")

    def __init__(self, scale: ArrayLike, zero_point: ArrayLike = 0, axis: int | None = None) -> None:
        try:
            scales, zero_points = np.asarray(scale, np.float32).ravel(), np.asarray(zero_point, np.int64).ravel()
        except (TypeError, ValueError, OverflowError):
            raise ModelError("a quantization scale must be a number, and a zero point a whole number") from None
        count = max(scales.size, zero_points.size)
        if not count or scales.size not in (1, count) or zero_points.size not in (1, count):
            raise ModelError(f"quantization has {scales.size} scales but {zero_points.size} zero points")
        if count > 1 and axis is None:
            raise ModelError(f"quantization has {count} scales but names no axis")
        if not are_scales(scales):
            bad = scales[~(np.isfinite(scales) & (scales > 0))][0]
            raise ModelError(f"a quantization scale is {bad}; it must be positive and finite")
        self.scales: Array = scales if scales.size == count else scales.repeat(count)
        self.zero_points: Array = zero_points if zero_points.size == count else zero_points.repeat(count)
        self.axis = axis if count > 1 else None
        self._key = (self.scales.tobytes(), self.zero_points.tobytes(), self.axis)

    @property
    def scale(self) -> float:
        """The scale of a per-tensor quantization."""
        return self.scales.item()

    @property
    def zero_point(self) -> int:
        """The zero point of a per-tensor quantization."""
        return self.zero_points.item()

    def along(self, axis: int) -> Quantization:
        """The same numbers for a tensor whose quantized axis has moved."""
        return Quantization(self.scales, self.zero_points, axis)

    def broadcastable(self, rank: int) -> tuple[Array, Array]:
        """Scales and zero points, shaped to broadcast against a tensor of `rank`."""
        shape = [-1 if axis == self.axis else 1 for axis in range(rank)]
        return self.scales.reshape(shape), self.zero_points.reshape(shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Quantization) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        if self.axis is None:
            return f"Quantization(scale={self.scale:.9g}, zero_point={self.zero_point})"
        return f"Quantization({self.scales.size} scales, axis={self.axis})"


@dataclass(frozen=True, slots=True)
class Storage:
    """How numbers are held: an element type and, for quantized integers, what they stand for."""

    dtype: DType
    quantization: Quantization | None = None

    def __post_init__(self) -> None:
        if self.quantization is None:
            return
        if self.dtype.kind not in "iu":
            raise ModelError(f"a {self.dtype} tensor can't be quantized")
        (low, high), (least, greatest) = self.bounds, _min_and_max(self.quantization.zero_points)
        if least < low or greatest > high:
            raise ModelError(f"a zero point lies outside the range of {self.dtype}")

    @property
    def real_dtype(self) -> DType:
        """The type of the numbers that the elements stand for."""
        return FLOAT32 if self.quantization else self.dtype

    @property
    def is_per_axis(self) -> bool:
        """Whether it is quantized with a scale for each index along an axis."""
        return self.quantization is not None and self.quantization.axis is not None

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest element of an integer type."""
        bits = 8 * self.dtype.itemsize
        return (0, 2**bits - 1) if self.dtype.kind == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)

    @property
    def level_bounds(self) -> tuple[int, int]:
        """`bounds` less the zero point, of a storage that is quantized per tensor."""
        assert self.quantization
        (low, high), zero_point = self.bounds, self.quantization.zero_point
        return low - zero_point, high - zero_point

    def decode(self, stored: Array) -> Array:
        """The numbers that `stored` stands for: float64, which is exact, if quantized."""
        if self.quantization is None:
            return stored
        scales, zero_points = self.quantization.broadcastable(stored.ndim)
        return np.asarray((stored.astype(np.float64) - zero_points) * scales)

    def encode(self, real: ArrayLike) -> Array:
        """`real` in this storage. Quantizing rounds ties to even, saturates, and takes NaN to the minimum."""
        real = np.asarray(real)
        with np.errstate(all="ignore"):
            if self.quantization is None:
                return real.astype(self.dtype, copy=False)
            scales, zero_points = self.quantization.broadcastable(real.ndim)
            levels = np.rint(real / scales).astype(np.float64) + zero_points
            low, high = self.bounds
            return np.asarray(np.fmin(np.fmax(levels, low), np.nextafter(high + 1.0, 0))).astype(self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype} {self.quantization}" if self.quantization else str(self.dtype)


class TooLarge(ModelError):
    """A tensor is past the limit that holds for all but stored matrices."""


_is_stored = ContextVar("is_stored", default=False)


@contextmanager
def stored_weights() -> Iterator[None]:
    """The tensors that are made inside are weights that a file holds, so a matrix may be larger than other tensors."""
    token = _is_stored.set(True)
    try:
        yield
    finally:
        _is_stored.reset(token)


@dataclass(frozen=True, slots=True)
class TensorType:
    """A static shape and a storage."""

    shape: Shape
    storage: Storage

    def __post_init__(self) -> None:
        shape, quantization = self.shape, self.storage.quantization
        if len(shape) > MAX_RANK:
            raise ModelError(f"a tensor has rank {len(shape)}; the limit is {MAX_RANK}")
        nbytes = self.storage.dtype.itemsize
        for extent in shape:
            if extent < UNKNOWN:
                raise ModelError(f"a tensor has the negative shape {list(shape)}")
            nbytes *= extent or 1
        if nbytes > MAX_TENSOR_BYTES:
            if not _is_stored.get() or len(shape) != 2:
                raise TooLarge(f"a tensor of shape {list(shape)} is past the limit of 2 GiB")
            if nbytes > MAX_MATRIX_BYTES:
                raise ModelError(f"a matrix of shape {list(shape)} is past the limit of 16 GiB")
        if quantization and quantization.axis is not None:
            axis, count = quantization.axis, quantization.scales.size
            if not 0 <= axis < len(shape) or shape[axis] != count:
                raise ModelError(f"{count} scales don't fit axis {axis} of shape {list(shape)}")

    @property
    def dtype(self) -> DType:
        return self.storage.dtype

    @property
    def quantization(self) -> Quantization | None:
        return self.storage.quantization

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.storage.dtype.itemsize

    def __str__(self) -> str:
        return f"{list(self.shape)} {self.storage}"
