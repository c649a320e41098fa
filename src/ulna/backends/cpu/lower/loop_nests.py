"""Fitting a loop nest to some views: which axes it loops over, its tile, and its table of items."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from ulna.backends.cpu.kernels.loop_nest import Access, LoopNest
from ulna.backends.cpu.lower.lowering import Arguments, Label, Lowering, cycles_for, table_for
from ulna.backends.cpu.views import Address, View, merge_axes
from ulna.codegen.expression import ExpressionBuilder
from ulna.codegen.formulas import is_slow, vector_cycles
from ulna.extents import deferred_int, example, is_free, surely_at_least, surely_equal
from ulna.ir import Array, DType, Shape
from ulna.records import record

_MAX_NEAR_STRIDE = 7
"""Elements up to this far apart are loaded together and shuffled."""
_ITEM_CYCLES = 6_000
_COPIED_BYTES = 64
"""A narrow expression moves at least this much at a time."""

Style: TypeAlias = Literal["any", "row", "pixels", "exact", "scalar"]
"""What tiles a nest may have:

- `any`: part of a row, several short rows, or a square that is transposed
- `row`: part of one row
- `pixels`: whole rows where they are short, such as a pixel's 24 channels, and otherwise part of one
- `exact`: part of one row, in order and with no overlap
- `scalar`: single elements
"""


class Loops(NamedTuple):
    """A nest's geometry. Each tuple of strides has one for each tensor, in bytes."""

    tensors: tuple[Access, ...]
    height: int
    width: int
    one_tile_wide: bool
    outer: tuple[tuple[int, Shape], ...]
    """The axes outside the kernel's two loops, with their strides."""
    rows: int
    columns: int
    row_bytes: Shape
    column_bytes: Shape


def power_of_two_within(n: int) -> int:
    return 1 << n.bit_length() - 1


def _power_of_two_within_both(n: int, limit: int) -> int:
    return power_of_two_within(min(n, limit))


def power_of_two_tile(extent: int, limit: int) -> int:
    """The largest power of two within both. Along a free extent it follows the shape, through kernel variants."""
    if not is_free(extent):
        return _power_of_two_within_both(int(extent), limit)
    most = power_of_two_within(limit)
    if surely_at_least(extent, most):
        return most
    least = 2 if surely_at_least(extent, 2) else 1
    return deferred_int(_power_of_two_within_both, extent, most, within=(least, most))


def _tile_side(extent: int, limit: int) -> int:
    return power_of_two_tile(extent, limit) if is_free(extent) else min(int(extent), limit)


def _if_fixed(number: int) -> int | None:
    return None if is_free(number) else int(number)


def _access(dtype: DType, strides: tuple[int, int], tile: tuple[int, int], is_output: bool) -> Access:
    """Only the strides that save instructions are fixed in the code."""
    (row, column), (height, width) = map(_if_fixed, strides), map(_if_fixed, tile)
    if height == 1:
        is_near = column is not None and (column == 1 or (abs(column) <= _MAX_NEAR_STRIDE and not is_output))
        return Access(dtype, 0 if row == column == 0 else None, column if is_near and width != 1 else None)
    if None not in (row, column) and (row, column) in ((width, 1), (1, height)):
        return Access(dtype, row, column)
    return Access(dtype, row if row in (0, 1) else None, column if column in (0, 1) else None)


def _tile(rows: int, columns: int, lanes: int, best: int, style: Style, transposes: bool) -> tuple[int, int]:
    """The height and the width."""
    if style == "scalar":
        return 1, 1
    if style == "exact":
        return 1, deferred_int(math.gcd, columns, best, within=(1, best))
    if style == "pixels" and not is_free(columns) and columns <= best:
        return _tile_side(rows, power_of_two_within(best // int(columns))), int(columns)
    is_narrow = not is_free(columns) and columns < lanes
    if style == "any" and (transposes or is_narrow) and rows > 1 and columns > 1:
        width = _tile_side(columns, lanes)
        rows_to_fill_a_tile = power_of_two_within(best // width) if is_narrow else 1
        return _tile_side(rows, max(lanes, rows_to_fill_a_tile)), width
    width = power_of_two_tile(columns, best)
    return _tile_side(rows, best // width) if style == "any" and not is_free(width) else 1, width


@lru_cache(maxsize=256)
def _loops(
    shape: Shape, strides: tuple[Shape, ...], dtypes: tuple[DType, ...], lanes: int, best: int, style: Style
) -> Loops:
    """`lanes` fill a register, and a tile of `best` elements is the fastest."""
    if style != "exact":  # the order is free, so follow the output's
        order = sorted(range(len(shape)), key=lambda axis: -abs(example(strides[0][axis])))
        shape, strides = tuple(shape[i] for i in order), tuple(tuple(own[i] for i in order) for own in strides)
    axes = merge_axes(shape, strides)
    axes = [(1, (0,) * len(strides))] * (2 - len(axes)) + axes
    columns, column_strides = axes.pop()
    crosswise = [i for i, stride in enumerate(column_strides) if _if_fixed(stride) not in (-1, 0, 1)]
    across = [a for a, (_, own) in enumerate(axes) if any(_if_fixed(own[i]) == 1 for i in crosswise)]
    rows, row_strides = axes.pop(across[-1] if across and style == "any" else -1)

    stays_in_place = style == "exact" and _if_fixed(column_strides[0]) == 0
    tile = _tile(rows, columns, lanes, best, "scalar" if stays_in_place else style, bool(across))
    by_tensor = enumerate(zip(dtypes, row_strides, column_strides, strict=True))
    accesses = tuple(_access(dtype, (row, column), tile, i == 0) for i, (dtype, row, column) in by_tensor)

    def in_bytes(elements: Shape) -> Shape:
        return tuple([stride * dtype.itemsize for stride, dtype in zip(elements, dtypes, strict=True)])

    outer, is_one_tile_wide = tuple((n, in_bytes(own)) for n, own in axes), surely_equal(columns, tile[1])
    return Loops(
        accesses, *tile, is_one_tile_wide, outer, rows, columns, in_bytes(row_strides), in_bytes(column_strides)
    )


def _pieces(extent: int, wanted: int, tile: int) -> tuple[int, int]:
    """How many pieces of about `wanted` there are, and their size. The last takes what is left over too."""
    size = max(wanted // tile, 1) * tile
    if size >= extent:  # a step of `size` could lie far beyond the tensor, and past 32 bits
        return 1, extent
    return extent // size, size


def _item_count(outer: int, rows: int, columns: int, height: int, width: int, work: int) -> int:
    return outer * _pieces(rows, work // columns, height)[0] * _pieces(columns, work // height, width)[0]


def _whole_items(outer: Sequence[tuple[int, Sequence[int]]], rows: int, columns: int, tensors: int) -> Array:
    """An item for each outer position: its rows, its columns, and its offset in each tensor."""
    items = np.array([[rows, columns, *[0] * tensors]], np.int32)
    for extent, strides in outer:
        moves = np.arange(extent, dtype=np.int32)[:, None] * np.array([0, 0, *strides], np.int32)
        items = (items[:, None] + moves).reshape(-1, 2 + tensors)
    return items


def _divided_items(loops: Loops, work: int) -> Array:
    """As `_whole_items`, with each position cut into pieces of about `work` elements, for threads to share."""
    rows, columns = loops.rows, loops.columns
    (down, height), (across, width) = (
        _pieces(rows, work // columns, loops.height),
        _pieces(columns, work // loops.height, loops.width),
    )
    pieces = [(down, [height * n for n in loops.row_bytes]), (across, [width * n for n in loops.column_bytes])]
    items = _whole_items([*loops.outer, *pieces], height, width, len(loops.tensors))
    by_piece = items.reshape(-1, down, across, items.shape[1])
    by_piece[:, -1, :, 0], by_piece[:, :, -1, 1] = rows - (down - 1) * height, columns - (across - 1) * width
    return items


def _item_work(elements: int, cycles: int, threads: int) -> int:
    return power_of_two_within(min(elements * _ITEM_CYCLES // max(cycles, 1), elements // (8 * threads)) + 1)


def _items(loops: Loops, elements: int, cycles: int, threads: int) -> tuple[Address, int]:
    """The table of items, and their number."""
    positions = math.prod(extent for extent, _ in loops.outer)
    if threads == 1:
        return table_for(_whole_items, loops.outer, loops.rows, loops.columns, len(loops.tensors)), positions
    work = deferred_int(_item_work, elements, cycles, threads)
    sizes = (positions, loops.rows, loops.columns, loops.height, loops.width, work)
    return table_for(_divided_items, loops, work), deferred_int(_item_count, *sizes)


@record
class Reducing:
    """What turns a nest into a reduction."""

    source: View
    kernel: Callable[..., LoopNest]
    arguments: Arguments
    count: int
    style: Style


def add_loop_nest(
    lowering: Lowering,
    builder: ExpressionBuilder,
    result: int,
    output: View,
    *,
    reducing: Reducing | None = None,
    exact: bool = False,
    jumps_to: Label | None = None,
) -> None:
    """Store the term `result` at each position of `output`; with `exact`, once each and in order."""
    expression = builder.expression(result)
    views = [output, *(lowering.view(value).broadcast(output.shape) for value in builder.operands)]
    views += [reducing.source] if reducing else []
    dtypes = tuple([view.dtype for view in views])
    widest = max((term.dtype.itemsize for term in expression if term.op != "parameter"), default=output.dtype.itemsize)
    lanes = lowering.target.vector_bytes // max(widest, 4)
    cycles = vector_cycles(expression)
    registers = 1 if cycles > 100 else 4 if reducing or output.dtype.itemsize == 1 or is_slow(expression) else 2
    best = max(lanes * registers, _COPIED_BYTES // widest)
    if reducing:  # its terms should fill a register too, however wide the results are
        best = max(best, lowering.target.lanes(reducing.source.dtype))
    reduced = reducing.count if reducing else 0
    elements = math.prod(output.shape)
    all_cycles = cycles_for(elements, (cycles + 1) / lanes) + cycles_for(elements * reduced, 0.7 / lanes)

    loaded = [views[1 + term.detail] for term in expression if term.op == "load" and isinstance(term.detail, int)]
    gathers = any(term.op == "fetch" for term in expression) and any(any(view.strides) for view in loaded)
    style: Style = "exact" if exact else reducing.style if reducing else "row" if gathers else "any"
    loops = _loops(output.shape, tuple([view.strides for view in views]), dtypes, lanes, best, style)
    items, count = _items(loops, elements, all_cycles, lowering.options.threads)

    kernel = (reducing.kernel if reducing else LoopNest)(expression, *loops[:4], lowering.allow_fma)
    arguments: Arguments = {
        "items": items,
        "tensors": [view.address for view in views],
        "row_bytes": loops.row_bytes,
        "column_bytes": loops.column_bytes,
        "parameters": builder.parameters,
        **(reducing.arguments if reducing else {}),
    }
    lowering.add(kernel, count, arguments, all_cycles, ordered=exact, jumps_to=jumps_to)
