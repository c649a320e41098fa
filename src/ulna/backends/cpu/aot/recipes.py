"""Recipes: how a fleet makes one target's constants from what its file stores.

Each recipe knows its result twice, as NumPy and as emitted code. The first lets the compiler check that the recipe
gives exactly the constant that the plan asked for. The code writes each element once, with its final value, so
threads that unpack at the same time do no harm.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ulna.backends.cpu.matmul.byte_pairs import LANE_LIMIT, copy_share
from ulna.backends.cpu.matmul.packing import PackedLayout, pack
from ulna.backends.cpu.matmul.tables import block_channels
from ulna.ir import Array, DType
from ulna.jit.language import Function, Module
from ulna.jit.values import I8, I16, I32, U16, U32, Pointer, Vec
from ulna.memory import aligned
from ulna.native.loader import Routine
from ulna.records import record

_PADDING = -1


class Recipe(Protocol):
    """Its routine is `void unpack(result, *arrays, *numbers)`."""

    @property
    def routine(self) -> Routine: ...
    @property
    def arrays(self) -> Sequence[Array]: ...
    @property
    def numbers(self) -> Sequence[int]: ...
    def result(self) -> Array: ...


def _unsigned(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


class _MatrixArguments:
    """A `PackedMatrix` as emitted code reads it: its arrays, and its numbers, which are the next parameters."""

    def __init__(self, function: Function, stored: DType, arrays: Sequence[Pointer]) -> None:
        self._function, self._stored = function, stored
        self._matrix, self._starts, self._lanes, self._places = arrays
        numbers = [function.parameter(function.target.index) for _ in range(5)]
        self.blocks, self.iterations, self.width, self.depth, self._least = numbers

    def column_start(self, block: Vec, column: Vec) -> Vec:
        return self._function.index((self._starts + block * 4).load(I32) + (self._lanes + column * 4).load(I32))

    def weight(self, column_start: Vec, iteration: Vec, step: Vec | int, dtype: DType) -> Vec:
        place = self._function.index((self._places + (iteration * self.depth + step) * 4).load(I32))
        stored = (self._matrix + (column_start + place.at_least(0)) * self._stored.itemsize).load(self._stored)
        if dtype.itemsize == 1:  # outliers are clipped
            weight = (stored.cast(I32) + self._least.cast(I32)).at_least(-128).at_most(127).cast(dtype)
        else:
            weight = stored.cast(dtype) + self._least.cast(dtype)
        return place.equals(_PADDING).select(weight.constant(0), weight)


@record
class PackMatrix:
    stored: DType
    packed: DType

    def emit(self, module: Module, name: str) -> None:
        function = module.function(name)
        cursor = function.variable(*function.pointers(1))
        matrix = _MatrixArguments(function, self.stored, function.pointers(4))
        with (
            function.loop(matrix.blocks) as block,
            function.loop(matrix.iterations) as iteration,
            function.loop(matrix.width) as column,
        ):
            start = matrix.column_start(block, column)
            with function.loop(matrix.depth) as step:
                cursor.get().store(matrix.weight(start, iteration, step, self.packed))
                cursor.set(cursor.get() + self.packed.itemsize)
        function.leave()


class PackedMatrix(NamedTuple):
    """Weights in a microkernel's layout, from a plain matrix that is the same for all targets."""

    matrix: Array
    """`[group, channel, K]`, as unsigned integers."""
    least: int
    """What to add to them. Targets differ in the zero point that they take out, and in nothing else."""
    starts: Array
    """Where each block's first channel starts in the matrix."""
    lanes: Array
    """Where each lane's channel starts, from there."""
    places: Array
    """`[iteration, depth]`: places along K."""
    dtype: DType

    @classmethod
    def of(cls, matrix: Array, layout: PackedLayout) -> "PackedMatrix":
        """From what `pack` was given, before any outliers were clipped."""
        groups, elements, channels = matrix.shape
        weights, least = matrix.astype(I16 if layout.dtype == I8 else layout.dtype).swapaxes(1, 2), 0
        if weights.dtype.kind in "iu" and int(weights.max()) - int(weights.min()) < 256:
            least = int(weights.min())
            weights = (weights - weights.min()).astype(np.uint8)
        blocks = block_channels(groups, channels, layout.valid, layout.order) * elements
        numbered = np.arange(1, elements + 1, dtype=I32).reshape(1, -1, 1)  # `pack` pads with zeros
        places = pack(numbered, layout._replace(dtype=I32, order=(0,), valid=1)).view(I32) - 1
        return cls(
            np.ascontiguousarray(weights).view(_unsigned(weights.dtype)),
            least,
            blocks[:, 0].astype(I32),
            (blocks[0] - blocks[0, 0]).astype(I32),
            places.reshape(-1, layout.depth),
            _unsigned(layout.dtype),
        )

    @property
    def routine(self) -> Routine:
        return PackMatrix(self.matrix.dtype, self.dtype)

    @property
    def arrays(self) -> Sequence[Array]:
        return self.matrix, self.starts, self.lanes, self.places

    @property
    def numbers(self) -> Sequence[int]:
        return len(self.starts), len(self.places), len(self.lanes), self.places.shape[1], self.least

    def result(self) -> Array:
        places, matrix = self.places[:, None], self.matrix.ravel()
        if self.dtype.itemsize == 1:
            weights = (matrix.astype(I16) + self.least).clip(-128, 127).astype(self.dtype)
        else:
            weights = matrix.astype(self.dtype) + np.array(self.least).astype(self.dtype)
        in_block = self.lanes[:, None] + places.clip(0)
        return np.stack([weights[start + in_block] for start in self.starts]) * (places != _PADDING)


@record
class PackPairs:
    stored: DType
    depth: int

    def emit(self, module: Module, name: str) -> None:
        function = module.function(name)
        result, *arrays, header = function.pointers(6)
        matrix = _MatrixArguments(function, self.stored, arrays)
        header_bytes = function.parameter(module.target.index)
        function.run("memcpy", [result, header, header_bytes])
        cursor = function.variable(result + header_bytes)
        with function.loop(matrix.blocks) as block, function.loop(matrix.iterations) as iteration:
            copies = (header + (block * matrix.iterations + iteration) * 4).load(I32)
            with function.when(copies > 0), function.loop(function.index(copies)) as copy:
                with function.loop(matrix.width) as column:
                    start = matrix.column_start(block, column)
                    for lane in (0, 2):
                        steps = [4 * instruction + lane + i for instruction in range(self.depth // 4) for i in (0, 1)]
                        weights = [matrix.weight(start, iteration, step, I32) for step in steps]
                        for step, share in zip(steps, _shares(weights, copy.cast(I32)), strict=True):
                            word = matrix.width * (step // 4) + column
                            (cursor.get() + word * 4 + step % 4).store(share.cast(I8))
                cursor.set(cursor.get() + matrix.width * self.depth)
        function.leave()


def _shares(weights: Sequence[Vec], copy: Vec) -> list[Vec]:
    """`byte_pairs.copy_share`, for the weights that meet in one lane."""
    shares = [copy.constant(0)] * len(weights)
    for sign in (1, -1):
        running, reached = copy * -LANE_LIMIT, copy.constant(0)
        for place, weight in enumerate(weights):
            running += (weight * sign).at_least(0)
            before, reached = reached, running.at_least(0).at_most(LANE_LIMIT)
            shares[place] += (reached - before) * sign
    return shares


class PairedMatrix(NamedTuple):
    """Weights for the `BytePairs` microkernel, which splits the large ones among copies of their iteration."""

    plain: PackedMatrix
    header: Array
    """It starts with the number of copies of each block's iterations."""

    @classmethod
    def of(cls, plain: PackedMatrix, packed: Array) -> "PairedMatrix":
        return cls(plain, packed[: aligned(4 * len(plain.starts) * len(plain.places)) // 4])

    @property
    def matrix(self) -> Array:
        return self.plain.matrix

    @property
    def routine(self) -> Routine:
        return PackPairs(self.matrix.dtype, self.plain.places.shape[1])

    @property
    def arrays(self) -> Sequence[Array]:
        return *self.plain.arrays, self.header

    @property
    def numbers(self) -> Sequence[int]:
        return *self.plain.numbers, self.header.nbytes

    def result(self) -> Array:
        weights = self.plain.result().view(I16)
        blocks, iterations, width, _ = weights.shape
        copies = self.header[: blocks * iterations]
        copy_numbers = np.arange(copies.sum()) - (copies.cumsum() - copies).repeat(copies)
        shares = copy_share(weights.reshape(len(copies), width, -1, 2, 2).repeat(copies, axis=0), copy_numbers)
        return np.concatenate([self.header.view(I8), shares.swapaxes(1, 2).astype(I8).ravel()])


@record
class AddUpRows:
    def emit(self, module: Module, name: str) -> None:
        function = module.function(name)
        result, differences, picks = function.pointers(3)
        rows, row_bytes = (function.parameter(module.target.index) for _ in range(2))
        with function.loop(row_bytes, step=4) as column:
            total = function.variable(function.constant(0, U32))
            with function.loop(rows) as row:
                pick = function.index((picks + row * 2).load(U16))
                total.set(total.get() + (differences + pick * row_bytes + column).load(U32))
                (result + row * row_bytes + column).store(total.get())
        function.leave()


class RegularTable(NamedTuple):
    """A table of offsets, in which each row differs from the one before in one of a few ways."""

    differences: Array
    picks: Array

    @classmethod
    def of(cls, table: Array) -> "RegularTable":
        rows = table.reshape(len(table), -1)
        differences, picks = np.unique(np.diff(rows, axis=0, prepend=I32.type(0)), axis=0, return_inverse=True)
        return cls(differences, picks.ravel().astype(U16))

    @property
    def routine(self) -> Routine:
        return AddUpRows()

    @property
    def arrays(self) -> Sequence[Array]:
        return self.differences, self.picks

    @property
    def numbers(self) -> Sequence[int]:
        return len(self.picks), self.differences[0].nbytes

    def result(self) -> Array:
        return self.differences[self.picks].cumsum(0, I32)
