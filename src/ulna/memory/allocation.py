"""Aligned memory, from NumPy or from a user's allocator."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ulna.errors import OptionError

ALIGNMENT = 64

Allocator: TypeAlias = Callable[[int, int], NDArray[np.uint8]]
"""Called with a size and an alignment. The memory is released when the array is."""


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    """Rounded up to a multiple of `alignment`."""
    return -(-size // alignment) * alignment


def allocate(size: int, alignment: int = ALIGNMENT) -> NDArray[np.uint8]:
    raw = np.empty(size + alignment, np.uint8)
    start = -address_of(raw) % alignment
    return raw[start : start + size]


def address_of(array: NDArray[Any]) -> int:
    return array.ctypes.data


def return_freed_memory() -> None:
    """glibc keeps up to tens of megabytes of freed arrays for reuse, unless it is asked not to."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def checked_allocator(allocator: Callable[[int, int], Any]) -> Allocator:
    """A user's allocator may return any buffer. Native code gets only one that is all it was asked to be."""

    def checked(size: int, alignment: int = ALIGNMENT) -> NDArray[np.uint8]:
        buffer = allocator(size, alignment)
        try:
            memory = np.frombuffer(buffer, np.uint8)
        except (BufferError, TypeError, ValueError) as error:
            raise OptionError(f"the allocator must return a contiguous buffer: {error}") from error
        if memory.size < size or not memory.flags.writeable or (size and address_of(memory) % alignment):
            raise OptionError(f"the allocator must return {size} writable bytes at a multiple of {alignment}")
        return memory[:size]

    return checked
