"""A classifier's outputs as ranked classes."""

from dataclasses import dataclass

import numpy as np

from ulna.ir import Array, TensorSpec, is_float


@dataclass(frozen=True)
class Guess:
    index: int
    label: str | None
    score: float


def _holds_real_numbers(spec: TensorSpec) -> bool:
    return bool(spec.quantization) or is_float(spec.dtype)


def real_values(spec: TensorSpec, array: Array) -> Array:
    """The output in float32. Plain integers stay integers, since they may be classes."""
    return spec.dequantize(array).astype(np.float32) if _holds_real_numbers(spec) else array


def score_rows(spec: TensorSpec, array: Array) -> Array | None:
    """The output as `[batch, classes]` real numbers, if it has one long axis after the batch."""
    shape = (1, *array.shape) if array.ndim == 1 else array.shape
    long_axes = sum(extent != 1 for extent in shape[1:])
    if long_axes != 1 or not array.size or not _holds_real_numbers(spec):
        return None
    return spec.dequantize(array).astype(np.float64).reshape(shape[0], -1)


def ranked(scores: Array, count: int) -> list[int]:
    """The indices of the best scores. Of equal ones, the lower index comes first. A NaN leads, so that it is seen."""
    return np.argsort(np.where(np.isnan(scores), -np.inf, -scores), kind="stable")[:count].tolist()
