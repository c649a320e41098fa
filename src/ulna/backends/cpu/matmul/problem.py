"""What the matrix kernel is asked to compute."""

import math
import operator
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from ulna.backends.cpu.views import View
from ulna.extents import deferred_int
from ulna.ir import FLOAT32, Array, Node, Shape
from ulna.jit.targets import Mac
from ulna.ops.blocks import BlockMatrix
from ulna.records import record

_LONG_SUM = 1024


@record
class Runs:
    """Where the K elements of a row lie: in runs of `length` neighbours, one at each point of a grid.

    A matrix's row is one run. A 3×3 window over C channels is three runs of 3C, an image row apart.
    """

    length: int
    shape: Shape = ()
    byte_strides: Shape = ()

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def iterations(self, depth: int) -> int:
        """How many K iterations of `depth` elements cover one run. The last may be padded with zero weights."""
        return -(-self.length // depth)


class Outliers(NamedTuple):
    """What some weights lost when they were clipped to signed bytes. `outliers.py` explains."""

    places: Array
    """Along K."""
    excess: Array
    """`[group, place, channel]`."""


class ConstantWeights(NamedTuple):
    matrix: Callable[[], Array]
    """Makes the weights as `[group, K, channel]`. One group may stand for all."""
    cache: Callable[[Hashable, Callable[[], Array]], Array]
    """Given a layout's key and a function that packs it, returns the one copy that all plans share."""
    fits_bytes: bool = False
    """Whether int8 holds them, though the instruction takes wider ones."""
    outliers: Outliers | None = None

    def unclipped(self) -> Array:
        if self.outliers is None:
            return self.matrix()
        matrix = self.matrix().astype(np.int16)
        matrix[:, self.outliers.places] += self.outliers.excess
        return matrix


@record
class Problem:
    """A batch of matrix products, the groups, that differ only in where their operands lie."""

    mac: Mac
    x: View
    """Where each row starts, shaped `[*groups, *rows]`."""
    group_axes: int
    runs: Runs
    weights: ConstantWeights | BlockMatrix | View
    """A view is shaped `[*groups, K, channels]`."""
    channels: int
    """The columns of each group's weights."""
    arrange: Callable[[View], View]
    """From the output's shape to `[*groups, *rows, channels]`."""
    node: Node | None = None
    """The layer, if x and the weights are its own operands."""
    shares: int = 1
    """Into how many equal parts the rows fall, if each must be the same fraction of the step's items."""
    adds_in_order: bool = False
    """Whether the order of addition must not depend on the number of rows."""

    @property
    def group_shape(self) -> Shape:
        return self.x.shape[: self.group_axes]

    @property
    def groups(self) -> int:
        return math.prod(self.group_shape)

    @property
    def row_shape(self) -> Shape:
        return self.x.shape[self.group_axes :]

    @property
    def rows(self) -> int:
        return math.prod(self.row_shape)

    @property
    def has_many_terms(self) -> int:
        """Whether one float32 accumulator would lose too much if it took all of K. Where K is free, so is this."""
        return deferred_int(operator.gt, self.runs.count * self.runs.length, _LONG_SUM, within=(0, 1))

    @property
    def is_long_sum(self) -> int:
        return self.mac == Mac.plain(FLOAT32) and self.has_many_terms

    @property
    def has_constant_weights(self) -> bool:
        return not isinstance(self.weights, View)

    @property
    def has_block_weights(self) -> bool:
        return isinstance(self.weights, BlockMatrix)

    @property
    def has_outliers(self) -> bool:
        return isinstance(self.weights, ConstantWeights) and self.weights.outliers is not None

    @property
    def block_weights(self) -> BlockMatrix:
        assert isinstance(self.weights, BlockMatrix)
        return self.weights

    @property
    def constant_weights(self) -> ConstantWeights:
        assert isinstance(self.weights, ConstantWeights)
        return self.weights

    @property
    def run_time_weights(self) -> View:
        assert isinstance(self.weights, View)
        return self.weights

    def group_strides(self, view: View) -> Shape:
        """In bytes, for x, the weights or an arranged output."""
        return view.byte_strides[: self.group_axes]

    def row_strides(self, view: View) -> Shape:
        """In bytes, for x or an arranged output."""
        return view.byte_strides[self.group_axes : len(self.x.shape)]
