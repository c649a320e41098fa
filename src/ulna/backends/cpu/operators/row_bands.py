"""A loop over bands of rows, and the line buffers that carry rows from one band to the next."""

import numpy as np

from ulna.backends.cpu.kernels.parts import ClearRows
from ulna.backends.cpu.lower.band_ops import Band, LineBuffer, RowBands
from ulna.backends.cpu.lower.loop_nests import power_of_two_tile
from ulna.backends.cpu.lower.lowering import Arguments, BandLoop, Lowering
from ulna.backends.cpu.lower.movement import copy, lower_into, padded
from ulna.backends.cpu.lower.parts import Moving, each_part
from ulna.backends.cpu.views import View
from ulna.codegen.fusion import Group
from ulna.extents import span, surely_equal
from ulna.ir import Shape, Value
from ulna.ops import Pads
from ulna.ops.window import is_padded


def _with_filled_halo(lowering: Lowering, value: Value, halo: Pads) -> View:
    if not is_padded(halo):
        return lowering.view(value)
    view = lowering.view(value)
    encoding = view.encoding if view.halo else lowering.natural(value)
    return padded(lowering, value, halo, encoding).interior(((0, 0), *halo, (0, 0)))


def _moving(whole: View, band: Band, shape: Shape) -> Moving:
    if surely_equal(band.trip_rows, 0):
        return Moving(whole, 0)
    image, row, column, channel = whole.strides
    strides = image if surely_equal(band.strip_rows, 0) else band.strip_rows * row, row, column, channel
    return Moving(
        whole.strided(shape, strides, band.first_row * row + band.first_column * column), band.trip_rows * row
    )


def row_bands(lowering: Lowering, group: Group, op: RowBands) -> None:
    node, body = group.nodes[0], op.body
    operands = [_with_filled_halo(lowering, x, halo) for x, halo in zip(node.inputs, op.halos, strict=False)]
    results = [lowering.place(y) for y in node.outputs]
    read = [_moving(operands[band.tensor], band, x.shape) for band, x in zip(op.reads, body.inputs, strict=True)]
    written = [_moving(results[band.tensor], band, y.shape) for band, y in zip(op.writes, body.outputs, strict=True)]

    with each_part(lowering, op.trips, [*read, *written]) as parts:
        before_loop = lowering.program.steps[-1]
        inputs, outputs = parts.views[: len(read)], parts.views[len(read) :]
        lowering.bands = loop = BandLoop(parts.number, [])
        lower_into(lowering, body, inputs, outputs)
        lowering.bands = None
        for last_rows, first_rows in loop.kept_rows:
            copy(lowering, last_rows, first_rows)
        before_loop.reserves = [first_rows.buffer for _, first_rows in loop.kept_rows]


def line_buffer(lowering: Lowering, group: Group, op: LineBuffer) -> None:
    (band,), loop, view = group.nodes[0].inputs, lowering.bands, lowering.place(group.output)
    assert loop, "a line buffer is only ever inside a loop over bands"
    images, rows, columns, channels = view.shape
    copy(lowering, band, view.interior(op.pads))
    if op.kept:
        last_rows = lowering.alias(view.slice(1, span(rows - op.kept, rows)), band.storage)
        loop.kept_rows.append((last_rows, view.slice(1, span(op.kept))))

    row_elements = (columns - 1) * view.strides[2] + channels  # the buffer is its own, so gaps may be filled too
    zero = band.quantization.zero_point + view.encoding.shift if band.quantization else 0
    arguments: Arguments = {
        "band": view.address,
        "part": loop.part.address,
        "fill": np.array(zero, view.dtype),
        "rows": rows,
        "row_bytes": view.byte_strides[1],
        "image_bytes": view.byte_strides[0],
        "filled_bytes": row_elements * view.dtype.itemsize,
        "first_row": op.place.first_row,
        "trip_rows": op.place.trip_rows,
        "strip_rows": op.place.strip_rows,
        "height": op.height,
    }
    kernel = ClearRows(view.dtype, power_of_two_tile(row_elements, lowering.target.lanes(view.dtype)))
    lowering.add(kernel, images, arguments, cycles=2 * rows)
