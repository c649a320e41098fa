"""The allocator of packed weights."""

import numpy as np

from ulna.memory import SlabAllocator, address_of


def test_arrays_are_aligned_and_apart_whatever_their_sizes():
    allocator, sizes = SlabAllocator(), [0, 1, 100, 5 << 20, 77, 0, 40 << 20, 3, 30 << 20, 20 << 20, 65]
    arrays = [allocator(size, 64) for size in sizes]
    assert [array.size for array in arrays] == sizes
    assert all(address_of(array) % 64 == 0 for array in arrays if array.size)
    assert not any(np.shares_memory(x, y) for i, x in enumerate(arrays) for y in arrays[:i])


def test_large_weights_follow_one_another():
    allocator = SlabAllocator()
    first, second = allocator(5 << 20), allocator(1 << 20)
    assert address_of(second) == address_of(first) + first.size
