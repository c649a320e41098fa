"""The problem that a planning strategy solves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeAlias

from ulna.memory.allocation import ALIGNMENT, aligned


@dataclass(frozen=True, slots=True)
class Block:
    """`size` bytes that are in use from step `first` to step `last`, inclusive."""

    size: int
    first: int
    last: int

    @property
    def aligned_size(self) -> int:
        return aligned(self.size)


@dataclass(frozen=True, slots=True)
class ArenaPlan:
    offsets: tuple[int, ...]
    size: int


Strategy: TypeAlias = Callable[[Sequence[Block]], Sequence[int]]
"""Gives each block an offset, a multiple of `ALIGNMENT`."""


def arena_size(blocks: Sequence[Block], offsets: Sequence[int]) -> int:
    return max((offset + block.aligned_size for block, offset in zip(blocks, offsets, strict=True)), default=0)


def largest_first(blocks: Sequence[Block]) -> list[int]:
    return sorted(range(len(blocks)), key=lambda index: (-blocks[index].size, blocks[index].first))


def centred_offset(size: int, start: int, room: int) -> int:
    """Where `size` bytes lie in the middle of the `room` bytes from `start`."""
    return start + (room - size) // (2 * ALIGNMENT) * ALIGNMENT


def births_and_deaths(blocks: Sequence[Block]) -> list[tuple[int, bool, int]]:
    """In order of time: a step, whether a block comes into use there or is free from there on, and its number."""
    events = [(block.first, True, number) for number, block in enumerate(blocks)]
    events += [(block.last + 1, False, number) for number, block in enumerate(blocks)]
    return sorted(events)


def peak_live(blocks: Sequence[Block]) -> int:
    """The most bytes in use at any one step. No arena can be smaller."""
    changes = [(block.first, block.aligned_size) for block in blocks]
    changes += [(block.last + 1, -block.aligned_size) for block in blocks]
    return max(accumulate(change for _, change in sorted(changes)), default=0)
