"""Unrolling a short loop that can't be a native one."""

from collections.abc import Iterator
from itertools import count

from ulna.ops.builder import Builder


class TooLong(Exception):
    """Planning the loop's body once will be quicker than planning all of its trips."""


def trips_to_unroll(b: Builder) -> Iterator[int]:
    """0, 1, 2 and so on, until the trips have traced as many layers as a loop may be unrolled to."""
    most = b.budget.subgraph_layers + b.budget.max_unrolled_layers
    for trip in count():
        if b.budget.subgraph_layers > most:
            raise TooLong
        yield trip
