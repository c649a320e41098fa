"""How Ulna's storages are held in TOSA tensors, and the conversions between them.

TOSA computes on signed integers only. A uint8 tensor is held as int8, with 128 taken from its elements and
from ulna.ir import UINT8
from its zero point.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ulna.backends.tosa.tensor import Tensor, constant, expect
from ulna.ir import BOOL, FLOAT32, INT8, INT32, UINT8, Array, DType, Storage, Value, is_float
from ulna.ops.compose.fixed_point import Multiplier

_HELD = {np.dtype(name) for name in ("bool", "int8", "int16", "int32", "float16", "float32")}


def held_dtype(storage: Storage) -> DType:
    expect(storage.dtype in _HELD or storage.dtype == UINT8, f"TOSA 1.0 has no {storage.dtype} tensors")
    return INT8 if storage.dtype == UINT8 else storage.dtype


def hold(stored: Array) -> Array:
    """Stored elements as TOSA holds them."""
    return np.asarray(stored ^ np.uint8(128)).view(INT8) if stored.dtype == UINT8 else stored


def zero_points(storage: Storage) -> Array:
    """The held elements that stand for 0."""
    stored = storage.quantization.zero_points if storage.quantization else np.zeros(1, np.int64)
    return stored - 128 if storage.dtype == UINT8 else stored


def scale_of(storage: Storage) -> float:
    assert storage.quantization
    return storage.quantization.scale


def in_8_bits(*tensors: Operand | Value) -> bool:
    """Whether all are quantized to 8 bits, each with one scale."""
    storages = (x.storage for x in tensors)
    return all(s.dtype.itemsize == 1 and s.quantization and s.quantization.axis is None for s in storages)


@dataclass(frozen=True)
class Operand:
    """A value of the graph, in each form that a mapping may want."""

    value: Value
    computed: Tensor | None = None

    @property
    def storage(self) -> Storage:
        return self.value.storage

    @property
    def scale(self) -> float:
        return scale_of(self.storage)

    @property
    def zero(self) -> int:
        return int(zero_points(self.storage)[0])

    @property
    def held(self) -> Tensor:
        return self.computed or constant(hold(self.value.data), held_dtype(self.storage))

    @property
    def real(self) -> Tensor:
        """The numbers that the elements stand for, as float32, int32 or booleans."""
        x, quantization = self.held, self.storage.quantization
        dtype = FLOAT32
        if not is_float(self.storage.real_dtype):
            dtype = BOOL if x.dtype == BOOL else INT32
        if self.computed is None:
            return constant(self.value.real_data, dtype)
        x, zeros = x.cast(dtype), zero_points(self.storage)
        if quantization is None:
            return x - zeros[0] if zeros.any() else x
        scales, _ = quantization.broadcastable(x.rank)
        return (x - zeros.reshape(scales.shape) if zeros.any() else x) * scales

    def multiples_of(self, unit: float) -> Tensor:
        """An 8-bit operand as int32 multiples of `unit`, which is at least 2⁻²⁰ of its scale."""
        return rescale(self.held, self.scale / unit, INT32, self.zero)

    def converted(self, storage: Storage) -> Tensor:
        if storage == self.storage:
            return self.held
        if self.computed is None and (storage.quantization or is_float(storage.dtype)):
            return constant(hold(storage.encode(self.value.real_data)), held_dtype(storage))
        if in_8_bits(self) and storage.dtype.itemsize == 1 and storage.quantization:
            return requantize(self.held, self.storage, storage)
        return store(self.real, storage)


def rescale(
    x: Tensor,
    ratio: ArrayLike,
    dtype: DType,
    input_zero: int = 0,
    output_zero: int = 0,
    *,
    input_unsigned: bool = False,
    output_unsigned: bool = False,
) -> Tensor:
    """`round((x - input_zero) * ratio) + output_zero`, saturated. Several ratios go along the last axis."""
    multipliers, exponents = Multiplier.of(np.ravel(ratio))
    shifts = np.where(multipliers, 31 - exponents, 62)  # the shift bounds the input, even under a multiplier of 0
    return x.apply(
        "RESCALE",
        constant(multipliers, INT32),
        constant(shifts, INT8),
        constant([input_zero], x.dtype),
        constant([output_zero], dtype),
        dtype=dtype,
        scale32=True,
        rounding_mode="SINGLE_ROUND",
        per_channel=multipliers.size > 1,
        input_unsigned=input_unsigned,
        output_unsigned=output_unsigned,
    )


_SATURATING_RATIO = 256.0
"""From this ratio up, every integer but 0 saturates 8 bits."""


def narrow(multiples: Tensor, unit: ArrayLike, bound: float, storage: Storage) -> Tensor:
    """int32 multiples of `unit`, none larger than `bound`, rounded into an 8-bit storage."""
    ratio = np.minimum(np.asarray(unit, np.float64) / scale_of(storage), _SATURATING_RATIO)
    if bound * ratio.max() >= 2**28:  # RESCALE is undefined where its product nears 2³¹
        limit = np.minimum(np.ceil(_SATURATING_RATIO / ratio), 2**31 - 1)
        multiples = multiples.minimum(limit).maximum(-limit)
    return rescale(multiples, ratio, INT8, output_zero=int(zero_points(storage)[0]))


def requantize(x: Tensor, source: Storage, target: Storage) -> Tensor:
    """From one 8-bit storage to another."""
    ratio = min(scale_of(source) / scale_of(target), _SATURATING_RATIO)
    before, after = int(zero_points(source)[0]), int(zero_points(target)[0])
    return x if (ratio, before) == (1, after) else rescale(x, ratio, INT8, before, after)


def store(real: Tensor, storage: Storage) -> Tensor:
    """Real numbers in `storage`, by the rules of `Convert`."""
    dtype = held_dtype(storage)
    if dtype == BOOL:
        return real if real.dtype == BOOL else ~real.equals(0)
    if real.dtype == BOOL:
        real = real.cast(INT32)
    if is_float(dtype):
        return real.cast(dtype)
    zero = int(zero_points(storage)[0])
    low, high = Storage(dtype).bounds
    if storage.quantization:
        expect(dtype != INT32, "TOSA can't quantize to 32 bits")
        levels = real.cast(FLOAT32) * min(1 / scale_of(storage), float(np.finfo(FLOAT32).max))
        real = levels.clamp(low - zero, high - zero, nan_mode="IGNORE")
    elif real.dtype == FLOAT32:
        real = real.where(real.equals(real), 0).clamp(low - zero, high - zero)
        real = real.apply("CEIL").where(real < 0, real.apply("FLOOR"))
    return (real.cast(INT32) + zero if zero else real).cast(dtype)
