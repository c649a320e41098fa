"""Memory for many arrays that are made together and live together, as a model's packed weights do."""

import numpy as np
from numpy.typing import NDArray

from ulna.memory.allocation import ALIGNMENT, address_of, allocate

_BYTES_BEFORE_SLABS = 4 * 2**20
_SMALLEST_SLAB, _LARGEST_SLAB = 32 * 2**20, 256 * 2**20


class SlabAllocator:
    """An allocator that, after its first few megabytes, cuts one array after another from large slabs.

    NumPy asks Linux for huge pages only for large arrays. They take far fewer faults to fill, and fewer TLB misses to
    read. What is left of a slab is never touched, so it takes no memory.
    """

    def __init__(self) -> None:
        self._rest, self._total = np.empty(0, np.uint8), 0

    def __call__(self, size: int, alignment: int = ALIGNMENT) -> NDArray[np.uint8]:
        self._total += size
        if self._total <= _BYTES_BEFORE_SLABS:
            return allocate(size, alignment)
        start = -address_of(self._rest) % alignment
        if start + size > self._rest.size:
            slab = min(max(self._total, _SMALLEST_SLAB), _LARGEST_SLAB)
            self._rest, start = allocate(max(size, slab), alignment), 0
        array, self._rest = self._rest[start : start + size], self._rest[start + size :]
        return array
