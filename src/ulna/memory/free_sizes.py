"""An arena for blocks whose sizes are free extents.

The strategy places the blocks at their sizes in the plan's example. That fixes which block lies below which, and for
any other sizes each block starts where the highest of those below it ends:

    example            other sizes
    [ a  ][ c ]        [ a ]     [ c ]      c = max(end of a, end of b)
    [ b ]              [ b      ]

That would undo the centring by which threads keep their rows in their own caches (`strategies.offset_packing`). So with
several threads, a block that the example centres on another starts no lower than where it is still centred on that one.
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import reduce

from ulna.extents import example, maximum
from ulna.memory.blocks import ArenaPlan, Block, Strategy, births_and_deaths, centred_offset, largest_first
from ulna.memory.planning import plan_arena
from ulna.memory.strategies import MAX_CENTRES


def plan_free_arena(blocks: Sequence[Block], strategy: str | Strategy, keeps_centres: bool) -> ArenaPlan:
    # No block may be empty in the example, or it would have no place in the order.
    examples = [Block(max(example(block.size), 1), block.first, block.last) for block in blocks]
    places = plan_arena(examples, strategy).offsets
    below = _neighbours_below(blocks, places)
    hosts = _hosts(examples, places) if keeps_centres else {}
    offsets, ends = [0] * len(blocks), [0] * len(blocks)
    for number in sorted(largest_first(examples), key=places.__getitem__):  # so a host comes before its guests
        size, floors = blocks[number].aligned_size, [ends[other] for other in below[number]]
        if (host := hosts.get(number)) is not None:
            floors.append(centred_offset(size, offsets[host], blocks[host].aligned_size))
        offsets[number] = _highest(floors)
        ends[number] = offsets[number] + size
    covered = {other for others in below for other in others}
    return ArenaPlan(tuple(offsets), _highest([end for number, end in enumerate(ends) if number not in covered]))


def _highest(ends: Sequence[int]) -> int:
    return reduce(maximum, dict.fromkeys(ends), 0)


def _hosts(blocks: Sequence[Block], places: Sequence[int]) -> dict[int, int]:
    """For each block that is centred on a larger one, that one."""
    hosts: dict[int, int] = {}
    candidates: list[int] = []
    for number in largest_first(blocks):
        size = blocks[number].aligned_size
        for host in candidates:
            if places[number] == centred_offset(size, places[host], blocks[host].aligned_size):
                hosts.setdefault(number, host)
        if number not in hosts and len(candidates) < MAX_CENTRES:
            candidates.append(number)
    return hosts


def _neighbours_below(blocks: Sequence[Block], places: Sequence[int]) -> list[list[int]]:
    """For each block, those that are ever directly below it. Order with the others follows from that."""
    below: list[list[int]] = [[] for _ in blocks]
    live: list[int] = []
    for _, is_born, number in births_and_deaths(blocks):
        rank = bisect_left(live, places[number], key=places.__getitem__)
        if not is_born:
            del live[rank]
            continue
        if rank > 0:
            below[number].append(live[rank - 1])
        if rank < len(live):
            below[live[rank]].append(number)
        live.insert(rank, number)
    return below
