"""Putting layers in an order in which they can run. Files, and tools that edit them, don't always leave one."""

import heapq
from collections.abc import Hashable, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Protocol, TypeVar

from ulna.errors import ModelError


class _Layer(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def inputs(self) -> Sequence[Hashable]: ...

    @property
    def outputs(self) -> Sequence[Hashable]: ...


AnyLayer = TypeVar("AnyLayer", bound=_Layer)


def topologically_sorted(layers: Sequence[AnyLayer]) -> tuple[AnyLayer, ...]:
    """The given order, except that each layer comes after those whose outputs it reads."""
    writers = {key: place for place, layer in enumerate(layers) for key in layer.outputs}
    needs = {place: [writers[key] for key in layer.inputs if key in writers] for place, layer in enumerate(layers)}
    if all(writer < place for place, earlier in needs.items() for writer in earlier):
        return tuple(layers)
    sorter = TopologicalSorter(needs)
    try:
        sorter.prepare()
    except CycleError as error:
        name = layers[error.args[1][0]].name
        raise ModelError(f"layer {name!r} lies on a cycle: it depends on its own output") from None
    ready: list[int] = []
    order = []
    while sorter.is_active():
        for place in sorter.get_ready():
            heapq.heappush(ready, place)
        first = heapq.heappop(ready)
        sorter.done(first)
        order.append(layers[first])
    return tuple(order)
