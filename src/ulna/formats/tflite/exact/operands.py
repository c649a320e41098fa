"""What the exact translations ask of their operands, and the tables that stand for functions of one."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from ulna.errors import UnsupportedError
from ulna.formats.tflite.operators.operands import ACTIVATION_BOUNDS
from ulna.ir import Array, Storage, Value
from ulna.ops import Builder, constant
from ulna.ops.compose.fixed_point import round_away, zero_point
from ulna.ops.requantize import Lookup

BYTES = "int8 uint8"
NARROW = "int8 uint8 int16"
_CHORDS = 512

Real = TypeVar("Real", float, np.float32)


def no_exact_form(case: str) -> UnsupportedError:
    return UnsupportedError(f"rounding='tflite' has no exact form for {case}")


def require_quantized(types: str, *tensors: Value | Storage) -> None:
    """All must be of the same one of these `types`, each with one scale."""
    storages = [x.storage if isinstance(x, Value) else x for x in tensors]
    first = storages[0].dtype
    are_alike = all(s.dtype == first and s.quantization and not s.is_per_axis for s in storages)
    if not are_alike or first.name not in types.split():
        raise no_exact_form(f"these types: {', '.join(map(_described, storages))}")


def _described(storage: Storage) -> str:
    if storage.is_per_axis:
        return f"per-axis {storage.dtype}"
    return str(storage.dtype) if storage.quantization else f"plain {storage.dtype}"


def scale(x: Value | Storage) -> float:
    assert x.quantization
    return x.quantization.scale


def scale32(x: Value | Storage) -> np.float32:
    """For the kernels that work out their factors in float32. A product of three of these can't overflow."""
    if not 2.0**-40 < scale(x) < 2.0**40:
        raise no_exact_form(f"a scale of {scale(x):.3g}")
    return np.float32(scale(x))


def clamp_levels(storage: Storage, low: float, high: float) -> tuple[int, int]:
    """The levels of `storage` at which a clamp to real bounds stops."""
    with np.errstate(over="ignore"):
        levels = round_away(np.array([low, high], np.float32) / scale(storage))
    least, greatest = np.clip(levels, *storage.level_bounds)
    return int(least), int(greatest)


def activation_levels(storage: Storage, activation: int) -> tuple[int, int]:
    if activation not in ACTIVATION_BOUNDS:
        raise no_exact_form("a fused activation that is not a ReLU")
    return clamp_levels(storage, *ACTIVATION_BOUNDS[activation])


def tabulated(b: Builder, x: Value, storage: Storage, function: Callable[[Array], Array]) -> Value:
    """A table of every result in `storage`. The `function` takes int64 levels and gives levels, which then saturate."""
    low, high = x.storage.level_bounds
    with np.errstate(all="ignore"):
        results = np.clip(np.nan_to_num(function(np.arange(low, high + 1))), *storage.level_bounds)
    entries = (results + zero_point(storage)).astype(storage.dtype)
    if x.dtype.itemsize == storage.dtype.itemsize == 1:
        return b.apply(Lookup(entries.tobytes(), storage), x)
    by_stored = np.roll(entries, x.storage.bounds[0])  # a negative index counts from the end
    return b.gather(constant(by_stored, quantization=storage.quantization), b.cast(b.reinterpret(x, None), np.int32), 0)


def piecewise_linear(function: Callable[[Array], Array], low: Real, high: Real, levels_in_one: Real) -> Array:
    """The int16 levels of a function at 65,536 points from `low` to `high`, computed in the type of those.

    They lie on the chords between knots, each of which is moved so as to halve its chord's error.
    """
    step = (high - low) / _CHORDS
    starts = low + np.arange(_CHORDS + 1, dtype=type(step)) * step
    values, middles = (function(points) * levels_in_one for points in (starts, starts[:-1] + step / 2))
    errors = round_away((values[1:] + round_away(values[:-1])) / 2) - round_away(middles)
    last = round_away(function(np.array([high])) * levels_in_one)
    moved = np.append(round_away(values[:-1]) - round_away(errors / 2), last)
    knots = np.clip(np.nan_to_num(moved, nan=-(2**15)), -(2**15), 2**15 - 1).astype(np.int64)
    place, offset = np.divmod(np.arange(2**16), 2**16 // _CHORDS)
    return (knots[place] + (((knots[place + 1] - knots[place]) * offset + 64) >> 7)).astype(np.int16)
