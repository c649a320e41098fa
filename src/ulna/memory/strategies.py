"""The built-in ways to lay blocks out in an arena.

Each block is a rectangle: its lifetime wide and its size high. A strategy slides the rectangles up or down until none
overlap, and the highest edge is the arena's size. Here `c` reuses the addresses of `a`:

    offset
      |       bbbbbbbb
      |   aaaaaa
      |   aaaaaa   cccccc
      |   aaaaaa
      +------------------- step

The best layout is NP-hard to find. Placing the largest blocks first comes close, since small ones fill the gaps.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate

from ulna.memory.blocks import Block, Strategy, arena_size, centred_offset, largest_first, peak_live
from ulna.memory.occupancy import Occupancy

_GOOD_ENOUGH = 1.14
"""Packing stops when the arena is within this factor of the least possible."""
MAX_CENTRES = 12
_MAX_RETRIES = 24
_MAX_RETRIED_BLOCKS = 3000


def one_block_each(blocks: Sequence[Block]) -> list[int]:
    """Nothing is shared, so every tensor outlasts the run."""
    return list(accumulate((block.aligned_size for block in blocks), initial=0))[:-1]


def single_axis_priority_list(blocks: Sequence[Block]) -> list[int]:
    """Largest first, each block joins the first bin that is free for its lifetime. A bin holds one at a time."""
    occupancy, bins, bin_offsets = Occupancy(blocks), [0] * len(blocks), [0]
    for index in largest_first(blocks):
        bins[index] = occupancy.claim(blocks[index], 1)
        if bins[index] == len(bin_offsets) - 1:
            bin_offsets.append(bin_offsets[-1] + blocks[index].aligned_size)
    return [bin_offsets[number] for number in bins]


def offset_packing(blocks: Sequence[Block]) -> list[int]:
    """Largest first, each block is centred on an earlier one's addresses, or else takes the lowest free offset.

    Threads divide every tensor into the same shares of rows. Centred tensors so reuse nearly the same addresses for
    the same share, and each thread's rows stay in its own core's cache.

    Centring can leave gaps. While the arena is too large, all blocks are placed again with two changes: those that
    reached past the target go first, and those that live at the same time as the highest are no longer centred.
    """
    order, target = largest_first(blocks), _GOOD_ENOUGH * peak_live(blocks)
    centred = [True] * len(blocks)
    best = offsets = _place(blocks, order, centred)
    for _ in range(min(_MAX_RETRIES, _MAX_RETRIED_BLOCKS // max(len(blocks), 1))):
        if arena_size(blocks, best) <= target:
            break
        ends = [offset + block.aligned_size for block, offset in zip(blocks, offsets, strict=True)]
        top = blocks[ends.index(max(ends))]
        centred = [was and (b.last < top.first or b.first > top.last) for b, was in zip(blocks, centred, strict=True)]
        fits = [end <= target for end in ends]
        order.sort(key=fits.__getitem__)
        offsets = _place(blocks, order, centred)
        best = min(best, offsets, key=lambda layout: arena_size(blocks, layout))
    return best


def _place(blocks: Sequence[Block], order: Sequence[int], centred: Sequence[bool]) -> list[int]:
    occupancy, offsets = Occupancy(blocks), [0] * len(blocks)
    places: list[tuple[int, int]] = []  # the start and size of each range on which later blocks may be centred
    for index in order:
        size = blocks[index].aligned_size
        middles = [centred_offset(size, start, room) for start, room in places if room >= size]
        offsets[index] = occupancy.claim(blocks[index], size, middles if centred[index] else ())
        if offsets[index] not in middles and len(places) < MAX_CENTRES:
            places.append((offsets[index], size))
    return offsets


STRATEGIES: Mapping[str, Strategy] = {
    "offset-packing": offset_packing,
    "single-axis-priority-list": single_axis_priority_list,
    "one-block-each": one_block_each,
}
