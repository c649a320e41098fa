"""When each buffer is in use."""

from collections.abc import Hashable, Iterable
from typing import TypeVar

Buffer = TypeVar("Buffer", bound=Hashable)


def lifetimes(steps: Iterable[Iterable[Buffer]]) -> dict[Buffer, tuple[int, int]]:
    """Given the buffers that each step uses: the first and last step of each, in order of first use."""
    spans: dict[Buffer, tuple[int, int]] = {}
    for number, used in enumerate(steps):
        for buffer in used:
            spans[buffer] = spans.get(buffer, (number,))[0], number
    return spans
