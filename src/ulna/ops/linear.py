"""Sums of products: convolution, transposed convolution and matrix multiplication."""

import math
from collections.abc import Sequence

import numpy as np

from ulna.errors import ModelError
from ulna.ir import Array, Shape, Split, TensorType
from ulna.ops.checks import broadcast, real_storage, require, require_size
from ulna.ops.families import FixedLayout, Windowed, split_first
from ulna.ops.window import Pads, Window
from ulna.records import record


def _result(shape: Shape, x: TensorType, weights: TensorType, bias: Sequence[TensorType]) -> TensorType:
    if bias and bias[0].shape != shape[-1:]:
        raise ModelError(f"a bias of shape {list(bias[0].shape)} doesn't fit {shape[-1]} output channels")
    storage = real_storage(x, weights, *bias)
    if storage.dtype.kind in "bc":
        raise ModelError(f"products of {storage.dtype} are not defined")
    return TensorType(shape, storage)


def _check_filters(x: TensorType, weights: TensorType, window: Window, groups: int) -> None:
    fits = x.rank == weights.rank == len(window.size) + 2 and weights.shape[1:-1] == window.size
    if not fits or groups < 1 or weights.shape[0] % groups or weights.shape[-1] * groups != x.shape[-1]:
        raise ModelError(f"weights {list(weights.shape)} in {groups} group(s) don't fit the input {list(x.shape)}")


def _mix_channels(x: Array, filters: Array, tap: Shape, groups: int) -> Array:
    """`x[..., channels]` times the weights of one tap of the window."""
    weights = np.moveaxis(filters, 0, -2)[tap]
    outputs, depth = weights.shape
    if depth == 1:
        return x.repeat(outputs // groups, axis=-1) * weights[:, 0]
    rows = x.reshape(math.prod(x.shape[:-1]), groups, depth).transpose(1, 0, 2)
    mixed = rows @ weights.reshape(groups, outputs // groups, depth).transpose(0, 2, 1)
    return mixed.transpose(1, 0, 2).reshape(*x.shape[:-1], outputs)


@record
class Conv(Windowed):
    """Operands: `x`, `weights[outputs, *window, channels / groups]` and optionally `bias[outputs]`."""

    window: Window
    groups: int = 1
    is_product = True

    def infer(self, *operands: TensorType) -> TensorType:
        x, weights, *bias = operands
        _check_filters(x, weights, self.window, self.groups)
        return _result((x.shape[0], *self.window.positions(x), weights.shape[0]), x, weights, bias)

    def reference(self, *operands: Array) -> Array:
        x, weights, *bias = operands
        taps = (_mix_channels(seen, weights, tap, self.groups) for tap, seen in self.window.slide(x))
        return np.asarray(sum(taps, bias[0] if bias else 0))

    def macs(self, inputs: Sequence[TensorType], output: TensorType) -> int:
        return output.size * math.prod(inputs[1].shape[1:])


@record
class TransposedConv(Windowed):
    """Each input pixel adds its product with the window to the output. Operands are as for `Conv`.

    The window's pads crop the full result; a negative one extends it with positions that hold only the bias.
    """

    window: Window
    groups: int = 1
    is_product = True

    @property
    def halo(self) -> Pads:
        return ()

    def _full_extents(self, shape: Shape) -> list[int]:
        axes = zip(shape[1:-1], self.window.strides, self.window.spans, strict=True)
        return [(n - 1) * stride + span for n, stride, span in axes]

    def infer(self, *operands: TensorType) -> TensorType:
        x, weights, *bias = operands
        _check_filters(x, weights, self.window, self.groups)
        full = self._full_extents(x.shape)
        extents = [n - sum(pads) for n, pads in zip(full, self.window.pads, strict=True)]
        require(all(n > 0 for n in (*extents, *x.shape[1:-1])), "a transposed convolution's input or output is empty")
        require_size((x.shape[0], *full, weights.shape[0]), x.storage.real_dtype)  # before cropping
        return _result((x.shape[0], *extents, weights.shape[0]), x, weights, bias)

    def reference(self, *operands: Array) -> Array:
        x, weights, *bias = operands
        y = np.zeros((x.shape[0], *self._full_extents(x.shape), len(weights)), np.result_type(x, weights))
        for tap, part in self.window.taps(x.shape[1:-1]):
            y[part] += _mix_channels(x, weights, tap, self.groups)
        pads = ((0, 0), *self.window.pads, (0, 0))
        y = np.pad(y, [(max(-before, 0), max(-after, 0)) for before, after in pads])
        axes = zip(y.shape, pads, strict=True)
        y = y[tuple(slice(max(before, 0), n - max(after, 0)) for n, (before, after) in axes)]
        return y + bias[0] if bias else y

    def macs(self, inputs: Sequence[TensorType], output: TensorType) -> int:
        return math.prod(inputs[0].shape[:-1]) * inputs[1].size


@record
class MatMul(FixedLayout):
    """`x[..., m, k] @ weights[..., k, n]`, optionally plus `bias[n]`. Leading axes broadcast."""

    is_product = True

    def infer(self, *operands: TensorType) -> TensorType:
        x, weights, *bias = operands
        if min(x.rank, weights.rank) < 2 or x.shape[-1] != weights.shape[-2]:
            raise ModelError(f"matrices of shapes {list(x.shape)} and {list(weights.shape)} can't be multiplied")
        batch = broadcast(x.shape[:-2], weights.shape[:-2])
        return _result((*batch, x.shape[-2], weights.shape[-1]), x, weights, bias)

    def split(self, axis: int, extent: int, *operands: TensorType) -> Split | None:
        x, weights, *_ = operands
        only_adds_rows = weights.rank == 2 and axis < x.rank - 1
        return split_first(self, axis, operands) if only_adds_rows else None

    def reference(self, *operands: Array) -> Array:
        x, weights, *bias = operands
        return x @ weights + bias[0] if bias else x @ weights

    def macs(self, inputs: Sequence[TensorType], output: TensorType) -> int:
        return output.size * inputs[0].shape[-1]
