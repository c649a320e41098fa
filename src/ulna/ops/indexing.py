"""Operations that move elements as a tensor of indices says.

A negative index counts from the end. One that is still out of range stops the run.
"""

import math
from typing import Literal

import numpy as np

from ulna.errors import ModelError, RunError
from ulna.ir import Array, Permuted, Shape, Split, TensorType
from ulna.ops.checks import moved_storage, real_storage, require_axes, require_indices
from ulna.ops.families import Opaque
from ulna.ops.movement import Movement
from ulna.records import record

OUT_OF_RANGE = "an index is out of range"


def _check_range(indices: Array, extents: int | Shape) -> None:
    limits = np.asarray(extents)
    if ((indices < -limits) | (indices >= limits)).any():
        raise RunError(OUT_OF_RANGE)


@record
class Gather(Movement):
    """`x[..., indices, ...]` along `axis`. The first `batch_axes` axes of both operands go together."""

    axis: int
    batch_axes: int = 0

    def data(self, count: int) -> tuple[int, ...]:
        return (0,)

    def _shape(self, x: Shape, indices: Shape) -> Shape:
        return (*x[: self.axis], *indices[self.batch_axes :], *x[self.axis + 1 :])

    def infer(self, *operands: TensorType) -> TensorType:
        x, indices = operands
        require_indices(indices)
        require_axes([self.axis], x.rank)
        batch = self.batch_axes
        if not 0 <= batch <= self.axis or x.shape[:batch] != indices.shape[:batch]:
            raise ModelError(f"{list(x.shape)} and {list(indices.shape)} don't share {batch} batch axes")
        return TensorType(self._shape(x.shape, indices.shape), moved_storage(x))

    def permuted(self, order: Shape, *operands: TensorType) -> Permuted | None:
        keeps_axes = operands[1].rank == 1 and not self.batch_axes
        return Permuted(Gather(order[self.axis])) if keeps_axes else None

    def split(self, axis: int, extent: int, *operands: TensorType) -> Split | None:
        return None

    def reference(self, *operands: Array) -> Array:
        x, indices = operands
        _check_range(indices, x.shape[self.axis])
        y = np.empty(self._shape(x.shape, indices.shape), x.dtype)
        for item in np.ndindex(*x.shape[: self.batch_axes]):
            y[item] = x[item].take(indices[item].astype(np.int64), self.axis - self.batch_axes)
        return y


def _picked_shape(x: TensorType, indices: TensorType) -> Shape:
    require_indices(indices)
    if not indices.rank or not 0 < indices.shape[-1] <= x.rank:
        raise ModelError(f"indices of shape {list(indices.shape)} don't fit a tensor of rank {x.rank}")
    return (*indices.shape[:-1], *x.shape[indices.shape[-1] :])


@record
class GatherND(Opaque, Movement):
    """Each row of `indices` picks a slice of `x` by its leading coordinates."""

    def data(self, count: int) -> tuple[int, ...]:
        return (0,)

    def infer(self, *operands: TensorType) -> TensorType:
        x, indices = operands
        return TensorType(_picked_shape(x, indices), moved_storage(x))

    def reference(self, *operands: Array) -> Array:
        x, indices = operands
        _check_range(indices, x.shape[: indices.shape[-1]])
        return x[tuple(np.moveaxis(indices, -1, 0))]


@record
class ScatterND(Opaque):
    """A copy of `x` in which the slices that `indices` picks are combined with `updates`, in order."""

    combine: Literal["replace", "add", "mul", "max", "min"] = "replace"

    def infer(self, *operands: TensorType) -> TensorType:
        x, indices, updates = operands
        if updates.shape != (expected := _picked_shape(x, indices)):
            raise ModelError(f"updates have shape {list(updates.shape)}, not {list(expected)}")
        return TensorType(x.shape, real_storage(x, updates))

    def reference(self, *operands: Array) -> Array:
        x, indices, updates = operands
        depth, count = indices.shape[-1], math.prod(indices.shape[:-1])
        _check_range(indices, x.shape[:depth])
        y = x.astype(np.result_type(x, updates))
        places = tuple(indices.reshape(count, depth).T)
        updates = updates.reshape(count, *x.shape[depth:])
        if self.combine == "replace":
            y[places] = updates
        else:
            combiners: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum}
            combiners.get(self.combine, np.minimum).at(y, places, updates)
        return y
