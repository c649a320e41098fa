"""What the matrix kernel is asked to compute."""

import math
from collections.abc import Callable

from ulna.backends.cpu.views import View, grid
from ulna.ir import Array
from ulna.jit.targets import Product
from ulna.records import record


@record
class Problem:
    """Matrix products that differ only in where their operands lie."""

    x: View
    """Where each row starts, shaped `[*groups, *rows]`."""
    group_axes: int
    taps: Array
    """The byte offset of each run of a row's elements."""
    run: int
    arrange: Callable[[View], View]
    """From the output's shape to `[*groups, *rows, channels]`."""
    shares: int = 1
    """Into how many equal parts the rows fall, if each must be the same fraction of the step's items."""

    @property
    def groups(self) -> int:
        return math.prod(self.x.shape[: self.group_axes])

    @property
    def rows(self) -> int:
        return math.prod(self.x.shape[self.group_axes :])

    def steps(self, product: Product) -> int:
        """How many steps each run takes."""
        return -(-self.run // product.depth)

    def group_offsets(self, view: View) -> Array:
        return grid(view.shape[: self.group_axes], view.byte_strides[: self.group_axes])

    def row_offsets(self, view: View) -> Array:
        axes = slice(self.group_axes, len(self.x.shape))
        return grid(view.shape[axes], view.byte_strides[axes])
