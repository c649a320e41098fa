"""Running a strategy, and checking its answer before any kernel relies on it."""

from bisect import bisect_left
from collections.abc import Sequence
from operator import index

from ulna.errors import OptionError
from ulna.memory.allocation import ALIGNMENT
from ulna.memory.blocks import ArenaPlan, Block, Strategy, arena_size, births_and_deaths
from ulna.memory.strategies import STRATEGIES


def find_strategy(strategy: str | Strategy) -> Strategy:
    if callable(strategy):
        return strategy
    if not isinstance(strategy, str) or strategy not in STRATEGIES:
        raise OptionError(f"memory_strategy must be a function or one of {list(STRATEGIES)}, not {strategy!r}")
    return STRATEGIES[strategy]


def plan_arena(blocks: Sequence[Block], strategy: str | Strategy = "offset-packing") -> ArenaPlan:
    answer = find_strategy(strategy)(tuple(blocks))
    try:
        offsets = tuple(map(index, answer))
    except TypeError as error:
        raise OptionError(f"the memory strategy must return integer offsets: {error}") from error
    _validate(blocks, offsets)
    return ArenaPlan(offsets, arena_size(blocks, offsets))


def _validate(blocks: Sequence[Block], offsets: Sequence[int]) -> None:
    if len(offsets) != len(blocks):
        raise OptionError(f"the memory strategy gave {len(offsets)} offsets for {len(blocks)} blocks")
    if bad := [offset for offset in offsets if offset < 0 or offset % ALIGNMENT]:
        raise OptionError(
            f"the memory strategy gave the offset {bad[0]}, which is not a multiple of {ALIGNMENT} from 0"
        )
    live: list[tuple[int, int]] = []
    for step, is_born, number in births_and_deaths(blocks):
        if not blocks[number].size:
            continue
        start = offsets[number]
        place = bisect_left(live, (start, number))
        if not is_born:
            del live[place]
            continue
        for other_start, other in live[max(place - 1, 0) : place + 1]:
            if other_start < start + blocks[number].size and start < other_start + blocks[other].size:
                raise OptionError(
                    f"the memory strategy overlaps blocks {other} and {number}, both in use at step {step}"
                )
        live.insert(place, (start, number))
