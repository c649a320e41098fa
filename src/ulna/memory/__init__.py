"""Arena planning and allocation. Nothing here knows what a network is.

A run allocates nothing between layers: its tensors lie at fixed offsets in one arena. `lifetimes` finds when each
buffer is in use, a strategy gives each an offset, and `plan_arena` checks that no two live buffers overlap.
"""

from ulna.memory.allocation import (
    ALIGNMENT,
    Allocator,
    address_of,
    aligned,
    allocate,
    checked_allocator,
    return_freed_memory,
)
from ulna.memory.blocks import ArenaPlan, Block, Strategy, peak_live
from ulna.memory.lifetimes import lifetimes
from ulna.memory.planning import find_strategy, plan_arena
from ulna.memory.slabs import SlabAllocator
from ulna.memory.strategies import STRATEGIES

__all__ = [
    "ALIGNMENT",
    "STRATEGIES",
    "Allocator",
    "ArenaPlan",
    "Block",
    "SlabAllocator",
    "Strategy",
    "address_of",
    "aligned",
    "allocate",
    "checked_allocator",
    "find_strategy",
    "lifetimes",
    "peak_live",
    "plan_arena",
    "return_freed_memory",
]
