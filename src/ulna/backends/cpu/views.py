"""Where tensors lie: buffers, and strided views of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ulna.codegen.expression import Encoding
from ulna.errors import UnsupportedError
from ulna.extents import is_free, length, minimum, span, surely_equal, surely_same
from ulna.ir import Array, DType, Shape
from ulna.memory import ALIGNMENT
from ulna.ops import Pads
from ulna.records import record

_MAX_BUFFER_BYTES = 2**31 - 64
"""Offsets within a buffer are 32-bit."""


class Cursor(NamedTuple):
    """A base that a loop moves through another buffer."""

    number: int
    through: Buffer


@dataclass(eq=False)
class Buffer:
    """Part of the arena, unless it is a constant, one of the caller's tensors, or wherever a cursor points."""

    size: int
    constant: Array | None = None
    """A table that depends on free extents is a deferred call that makes it."""
    tensor: int | None = None
    """A position among the inputs and then the outputs."""
    cursor: Cursor | None = None
    slack: int = 0
    """Bytes past the end that a kernel reads, and then masks or multiplies by zero."""

    def __post_init__(self) -> None:
        if self.size > _MAX_BUFFER_BYTES:
            raise UnsupportedError("a tensor takes more than 2 GiB in CpuAcc's own layout")

    @property
    def in_arena(self) -> bool:
        return self.cursor.through.in_arena if self.cursor else self.constant is None and self.tensor is None


class Address(NamedTuple):
    buffer: Buffer
    offset: int = 0


def dense_strides(shape: Shape) -> Shape:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


def grid(shape: Sequence[int], strides: Sequence[int]) -> Array:
    """The offset of every position, in row-major order."""
    offsets = np.zeros(1, np.int32)
    for extent, stride in zip(shape, strides, strict=True):
        if extent != 1:
            offsets = (offsets[:, None] + np.arange(extent, dtype=np.int32) * np.int32(stride)).ravel()
    return offsets


@record
class View:
    """`offset` and `strides` count elements."""

    buffer: Buffer
    encoding: Encoding
    shape: Shape
    strides: Shape
    offset: int = 0
    halo: Pads | None = None
    """The padding that surrounds this view in a buffer of its own, and fills the rest of it."""

    @classmethod
    def dense(cls, shape: Shape, encoding: Encoding, buffer: Buffer | None = None) -> View:
        buffer = buffer or Buffer(math.prod(shape) * encoding.dtype.itemsize)
        return cls(buffer, encoding, shape, dense_strides(shape))

    @classmethod
    def staggered(cls, shape: Shape, encoding: Encoding) -> View:
        """Dense, but with a cache line between rows where they would all fall into a few of the cache's sets."""
        itemsize = encoding.dtype.itemsize
        rows = math.prod(shape[:-1])
        if (not is_free(rows) and rows < 16) or is_free(shape[-1]) or shape[-1] * itemsize % 1024:
            return cls.dense(shape, encoding)
        wide = cls.dense((*shape[:-1], shape[-1] + ALIGNMENT // itemsize), encoding)
        return wide.slice(len(shape) - 1, range(shape[-1]))

    @classmethod
    def with_halo(cls, shape: Shape, encoding: Encoding, halo: Pads) -> View:
        """An image's rows share their padding: what lies after one row also lies before the next."""
        padded = [n + sum(pads) for n, pads in zip(shape, halo, strict=True)]
        shared = minimum(*halo[2]) if len(shape) == 4 else 0
        if surely_equal(shared, 0):
            whole = cls.dense(tuple(padded), encoding)
        else:
            images, rows, columns, channels = padded
            row = (columns - shared) * channels
            image = rows * row + shared * channels
            buffer = Buffer(images * image * encoding.dtype.itemsize)
            whole = cls(buffer, encoding, tuple(padded), (image, row, channels, 1))
        return replace(whole.interior(halo), halo=halo)

    def holds_the_same(self, other: View) -> bool:
        """Whether both views are surely the same elements in the same places."""
        if self.buffer is not other.buffer or self.encoding != other.encoding:
            return False
        if not (surely_equal(self.offset, other.offset) and surely_same(self.shape, other.shape)):
            return False
        axes = zip(self.shape, self.strides, other.strides, strict=True)
        return all(surely_equal(mine, theirs) or n == 1 for n, mine, theirs in axes)

    @property
    def dtype(self) -> DType:
        return self.encoding.dtype

    @property
    def address(self) -> Address:
        return Address(self.buffer, self.offset * self.dtype.itemsize)

    @property
    def byte_strides(self) -> Shape:
        itemsize = self.encoding.dtype.itemsize
        return tuple([stride * itemsize for stride in self.strides])

    @property
    def has_dense_channels(self) -> bool:
        return not self.shape or self.shape[-1] == 1 or self.strides[-1] == 1

    @property
    def is_dense(self) -> bool:
        return self.holds_the_same(self.strided(self.shape, dense_strides(self.shape)))

    def strided(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> View:
        return View(self.buffer, self.encoding, tuple(shape), tuple(strides), self.offset + shift)

    def transpose(self, order: Sequence[int]) -> View:
        return self.strided([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def crop(self, ranges: Sequence[range]) -> View:
        pairs = list(zip(ranges, self.strides, strict=True))
        strides = [kept.step * stride if kept.step != 1 and length(kept) > 1 else stride for kept, stride in pairs]
        return self.strided(list(map(length, ranges)), strides, sum(kept.start * stride for kept, stride in pairs))

    def slice(self, axis: int, kept: range) -> View:
        return self.crop([kept if i == axis else span(n) for i, n in enumerate(self.shape)])

    def interior(self, pads: Pads) -> View:
        """Without `pads`; with more around it, where they are negative."""
        return self.crop([span(before, n - after) for n, (before, after) in zip(self.shape, pads, strict=True)])

    def broadcast(self, shape: Shape) -> View:
        if surely_same(shape, self.shape):
            return self
        strides = [0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return self.strided(shape, [0] * (len(shape) - len(strides)) + strides)

    def split(self, axis: int, outer: int) -> View:
        """One axis as two, the first of extent `outer`."""
        inner, stride = self.shape[axis] // outer, self.strides[axis]
        shape = (*self.shape[:axis], outer, inner, *self.shape[axis + 1 :])
        return self.strided(shape, (*self.strides[:axis], inner * stride, stride, *self.strides[axis + 1 :]))

    def reshape(self, shape: Shape) -> View | None:
        """The same elements in row-major order, if strides can describe them."""
        if 0 in shape:
            return View.dense(shape, self.encoding, self.buffer)
        runs = [(n, stride) for n, (stride,) in merge_axes(self.shape, [self.strides])]
        if len(runs) == 1:
            return self.strided(shape, [stride * runs[0][1] for stride in dense_strides(shape)])
        strides, (left, stride) = [], (1, 1)
        for extent in reversed(shape):
            if left == 1 and extent != 1:
                left, stride = runs.pop()
            if not surely_equal(left // extent * extent, left):
                return None
            strides.append(stride)
            left, stride = left // extent, stride * extent
        return self.strided(shape, strides[::-1])


def merge_axes(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[tuple[int, Shape]]:
    """The fewest axes that visit the same elements of some tensors in the same order, each with its strides."""
    axes: list[tuple[int, Shape]] = []
    for extent, steps in zip(shape, zip(*strides, strict=True), strict=True):
        if extent == 1:
            continue
        if axes and all(map(surely_equal, axes[-1][1], [step * extent for step in steps])):
            extent *= axes.pop()[0]
        axes.append((extent, steps))
    return axes
