"""Choosing a layer's block, tile and schedule: what fits the registers, and of that what takes fewest instructions."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

from ulna.backends.cpu.depthwise.block import Block
from ulna.backends.cpu.depthwise.kernel import Schedule
from ulna.backends.cpu.depthwise.tile import Tile, filters, products
from ulna.extents import deferred_int, is_free, minimum
from ulna.jit.targets import Mac, Target
from ulna.jit.targets.portable import SEGMENT
from ulna.memory import ALIGNMENT

_HEIGHTS = (1, 2, 3, 4, 7)
_MAX_PIXELS, _MAX_SUMS, _MAX_PRODUCTS = 14, 64, 700
"""Of a tile, with the last two counted in registers. Larger tiles gain little, and take longer to compile."""
_SLIDING_PIXELS = 8
_NEON_LANES = 8
_TYPICAL_ROWS, _TYPICAL_COLUMNS = 56, 56 * 15
"""What stand for free extents. Most tiles divide them."""
_FREE_PIXELS = (1, 2, 4, 7, 10)
"""The tiles for a free width, beside the longest. Each is a kernel to compile."""


class Layer(NamedTuple):
    """What the choice depends on, besides the output's rows and columns."""

    target: Target
    mac: Mac
    window: tuple[int, int]
    strides: tuple[int, int]
    dilations: tuple[int, int]
    channels: int
    is_dense: bool
    """Whether each pixel's channels run on into the next pixel's, in every tensor."""

    def tile(self, height: int, pixels: int, fused: int = 1) -> Tile:
        steps = (self.strides[0], self.strides[1] * fused)
        return Tile(self.window, self.mac.depth, height, pixels, steps, self.dilations[1])


class Choice(NamedTuple):
    tile: Tile
    block: Block
    schedule: Schedule
    fused: int
    """How many pixels are treated as one, so that few or odd channels still fill the registers."""

    @property
    def columns(self) -> int:
        """Of the output, for each tile."""
        return self.tile.pixels * self.fused * self.block.strips


class _Fit(NamedTuple):
    """How tiles of some height use the registers."""

    schedule: Schedule
    lanes: int
    """The most in a block."""
    pixels: int
    """The most in a tile."""


def _sliding(layer: Layer, height: int) -> _Fit | None:
    """If the inputs of a column of outputs fit. A float's chain of sums would have too long a latency."""
    target, mac = layer.target, layer.mac
    if mac.accumulator.kind == "f":
        return None
    groups = len({product.taps for product in products(layer.tile(height, 1))})
    if not target.multiplies_lanes:
        # The weights are operands in memory, so there is room for three groups. With 32 registers six will fit if the
        # strides are 2, since then few of them are needed again.
        room = 6 if target.registers == 32 and layer.strides == (2, 2) and height == 2 else 3
        if mac.depth == 4 and groups <= room:
            return _Fit(Schedule(slides=True, together=1), target.lanes(mac.x), _SLIDING_PIXELS)
        return None
    # On Neon every load is an instruction. A narrow block leaves room to keep the weights, or to share their loads.
    group_registers = _NEON_LANES * mac.depth * mac.x.itemsize // target.vector_bytes
    input_registers = groups * group_registers
    weight_registers = len(filters(layer.tile(height, mac.depth))) * group_registers
    if input_registers + weight_registers <= target.registers - 8:
        return _Fit(Schedule(slides=True, together=None), _NEON_LANES, _MAX_PIXELS)
    if mac.depth == 4 and input_registers <= target.registers - 14:
        return _Fit(Schedule(slides=True, together=2), _NEON_LANES, _MAX_PIXELS)
    return None


def _streaming(layer: Layer, height: int) -> _Fit | None:
    """The sums stay. So do the weights, if that leaves room for enough sums, and only then is a taller tile of use."""
    target, mac, (rows, columns) = layer.target, layer.mac, layer.window
    lanes = target.lanes(mac.x)
    parts, sum_registers = lanes // target.lanes(mac.accumulator), target.registers // 2
    keeps_weights = Schedule(slides=False, together=None)
    if parts == 1:
        # While a row of inputs passes, some rows of the output are open, and some of the window's are yet to be reused.
        open_rows = min(height, -(-rows // layer.strides[0]))
        weight_registers = min((height - 1) * layer.strides[0] + 1, rows) * columns
        pixels = (target.registers - 3 - weight_registers) // open_rows
        if pixels >= 4 and pixels * height >= min(sum_registers, _MAX_PIXELS):
            return _Fit(keeps_weights, lanes, pixels)
    if height > 1:
        return None
    if mac.depth == 2 and target.registers == 16 and columns <= 3:  # a tight fit, but faster than loading them again
        return _Fit(keeps_weights, lanes, 5)
    input_registers = target.registers - sum_registers - 4
    return _Fit(Schedule(slides=False, together=input_registers // parts), lanes, sum_registers // parts)


@lru_cache(maxsize=256)
def _fits(layer: Layer) -> dict[int, _Fit]:
    """For each height. Rows of outputs share inputs only if their windows overlap."""
    overlaps = layer.window[0] > layer.strides[0] and 1 in (layer.strides[0], layer.dilations[0])
    fits = {height: _sliding(layer, height) or _streaming(layer, height) for height in (_HEIGHTS if overlaps else [1])}
    return {height: fit for height, fit in fits.items() if fit}


def _blocks(layer: Layer, lanes: int, columns: int, has_strips: bool) -> Iterator[tuple[int, Block]]:
    """Each way to fill `lanes`, with its number of fused pixels."""
    mac, channels, stride = layer.mac, layer.channels, layer.strides[1]
    most_fused = 1
    if layer.is_dense and stride <= 2 and channels % lanes:
        reach = 2 * lanes if stride == 1 else lanes // channels  # strided pixels must come from two loads
        most_fused = max(min(reach, columns, 4 * lanes // math.gcd(channels, lanes), 8 * lanes // channels), 1)
    narrowest = min(lanes, SEGMENT // mac.x.itemsize)
    for fused in range(1, most_fused + 1):
        valid = min(fused * channels, lanes)
        spacing = (channels, channels * stride) if fused > 1 and stride > 1 else None
        yield fused, Block(mac, max(1 << (valid - 1).bit_length(), narrowest), valid, spacing=spacing)
    if has_strips and mac.depth > 1 and lanes > narrowest and columns > 1:
        yield 1, Block(mac, lanes, min(channels, lanes // 2), strips=2)


def _tile_instructions(layer: Layer, choice: Choice, groups: int) -> float:
    """An estimate, for one block. Each output has `groups` products."""
    target, tile, block = layer.target, choice.tile, choice.block
    (rows, columns), (row_step, column_step) = tile.window, tile.steps
    parts, block_bytes = block.parts(target), block.width // block.strips * block.mac.x.itemsize
    input_rows = (tile.height - 1) * row_step + rows
    if tile.depth == 4:
        input_rows += input_rows % 2  # they are interleaved in pairs
    input_columns = min((tile.pixels - 1) * column_step + (columns - 1) * tile.dilation + 1, tile.pixels * columns)
    each_input = 1 + math.log2(tile.depth) * parts / tile.depth  # a load, and its share of the interleaving
    pieces = block.strips * (1 if target.has_masks else block.valid.bit_count())  # of each load and store
    each_input += 2 * (pieces - 1 + (block.spacing is not None))
    if layer.channels * block.mac.x.itemsize % block_bytes:  # some loads and stores cross the edge of a cache line
        each_input += 0.7 * block_bytes / ALIGNMENT
    each_output = (groups + 3) * parts + pieces  # the products, the epilogue and the stores
    start = 10 + groups * parts
    return start + tile.height * tile.pixels * each_output + input_rows * input_columns * each_input


def tile_rows(rows: int, height: int, dilation: int) -> int:
    """How many tiles cover the rows. A tile's own rows are `dilation` apart, as its windows' rows are."""
    if dilation == 1 or height == 1:
        return -(-rows // height)
    return sum(-(-len(range(phase, rows, dilation)) // height) for phase in range(dilation))


@lru_cache(maxsize=1024)
def _best_length(extent: int, lengths: Sequence[int]) -> int:
    """The length of the tiles that cover `extent` soonest. Starting a tile costs about half as much as a pixel."""
    return min(lengths, key=lambda length: -(-extent // length) * (2 * length + 1))


def _candidates(
    layer: Layer, rows: int, columns: int, tallest: int, has_strips: bool
) -> Iterator[tuple[float, Choice]]:
    """Each with its instructions for an image."""
    groups = len(filters(layer.tile(1, 1)))  # a single output has a filter for each
    any_channels = layer._replace(channels=0, is_dense=False)  # so that layers share the answer
    for height, fit in _fits(any_channels).items():
        if height > max(min(rows // layer.dilations[0], tallest), 1):
            continue
        down = tile_rows(rows, height, layer.dilations[0])
        for fused, block in _blocks(layer, fit.lanes, columns, has_strips):
            outputs = min(_MAX_SUMS, _MAX_PRODUCTS // groups) // block.parts(layer.target)
            span = fused * block.strips
            longest = max(min(fit.pixels, _MAX_PIXELS, outputs // height, columns // span), 1)
            pixels = _best_length(-(-columns // span), range(1, longest + 1))
            choice = Choice(layer.tile(height, pixels, fused), block, fit.schedule, fused)
            count = down * -(-columns // choice.columns) * -(-fused * layer.channels // block.valid)
            yield count * _tile_instructions(layer, choice, groups), choice


@lru_cache(maxsize=256)
def _best(layer: Layer, rows: int, columns: int, tallest: int, has_strips: bool) -> tuple[Choice, float]:
    instructions, choice = min(_candidates(layer, rows, columns, tallest, has_strips), key=itemgetter(0))
    return choice, instructions / (rows * columns)


def choose(layer: Layer, rows: int, columns: int) -> tuple[Choice, float]:
    """The choice, with its instructions for each pixel of the output. Typical sizes stand for free extents."""
    tallest = max(_HEIGHTS)
    if is_free(rows):
        rows, tallest = _TYPICAL_ROWS, 2 if layer.dilations[0] == 1 else 1
    if not is_free(columns):
        return _best(layer, int(rows), int(columns), tallest, has_strips=True)
    choice, instructions = _best(layer, int(rows), _TYPICAL_COLUMNS, tallest, has_strips=False)
    if columns < choice.fused:
        return _best(layer._replace(is_dense=False), int(rows), _TYPICAL_COLUMNS, tallest, has_strips=False)
    return choice, instructions


def _free_pixels(columns: int, fused: int, longest: int) -> int:
    lengths = tuple(n for n in (*_FREE_PIXELS, longest) if n <= min(longest, columns // fused))
    return _best_length(-(-columns // fused), lengths)


def fitted(choice: Choice, rows: int, columns: int) -> Choice:
    """With a tile that follows the shape where extents are free. Being no larger, it needs no other filters."""
    pixels = choice.tile.pixels
    if is_free(columns):
        pixels = deferred_int(_free_pixels, columns, choice.fused, pixels, within=(1, pixels))
    return choice._replace(tile=choice.tile._replace(height=minimum(rows, choice.tile.height), pixels=pixels))
