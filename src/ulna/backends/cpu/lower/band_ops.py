"""The ops with which `passes/band_chain.py` writes a chain of layers as a loop over bands of rows."""

from typing import NamedTuple

from ulna.ir import Graph, TensorType
from ulna.ops import Pads
from ulna.ops.families import Opaque, with_item
from ulna.records import record


class Band(NamedTuple):
    """The part of a whole tensor that each trip of the loop reads or writes. It may reach into the tensor's halo."""

    tensor: int
    """A position among the loop's operands, or among its results."""
    first_row: int = 0
    """In the first trip, of the first strip."""
    first_column: int = 0
    trip_rows: int = 0
    """From one trip to the next. With 0, every trip has all of the tensor."""
    strip_rows: int = 0
    """From one strip to the next. With 0, the batch's axis has the tensor's own images, and not strips."""


@record
class RowBands(Opaque):
    """`body`, for each of `trips` bands. Each of its inputs `reads` a band, and each of its outputs `writes` one."""

    body: Graph
    trips: int
    reads: tuple[Band, ...]
    writes: tuple[Band, ...]
    results: tuple[TensorType, ...]
    halos: tuple[Pads, ...]
    """How far the bands reach past the rows and columns of each operand, and then of each result."""

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return (self.body,)

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return self.results


@record
class LineBuffer(Opaque):
    """A band, below the `kept` rows that came before it. Rows outside the image are zeros, as a window's padding is."""

    kept: int
    place: Band
    """Of the result, in the whole image."""
    height: int
    """Of the whole image."""

    @property
    def pads(self) -> Pads:
        """Where the band lies in the result."""
        return (0, 0), (self.kept, 0), (0, 0), (0, 0)

    def infer(self, *operands: TensorType) -> TensorType:
        (band,) = operands
        return TensorType(with_item(band.shape, 1, self.kept + band.shape[1]), band.storage)
