"""What a profile holds, for the table and the page to show."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class StepReport:
    """One kernel call. `seconds` is the median over the runs."""

    kernel: str
    layers: tuple[str, ...]
    backend: str
    seconds: float
    share: float
    macs: int
    macs_per_second: float
    peak_share: float | None


@dataclass(frozen=True)
class LayerNode:
    """A layer that does work. `sources` are the places in the list of those that feed it."""

    name: str
    kind: str
    sources: tuple[int, ...]
    macs: int = 0


@dataclass(frozen=True)
class Buffer:
    """A part of the arena, in use from step `first` to step `last`."""

    offset: int
    size: int
    first: int
    last: int


@dataclass(frozen=True)
class StepGroup:
    """The steps of one layer, or of all layers of one kind. `steps` are their places in the list."""

    name: str
    kind: str
    steps: tuple[int, ...]
    layers: tuple[str, ...]
    """With those that were fused in."""
    kernels: tuple[str, ...]
    backends: tuple[str, ...]
    seconds: float
    share: float
    macs: int
    peak_share: float | None


def _group(name: str, kind: str, numbers: Sequence[int], all_steps: Sequence[StepReport]) -> StepGroup:
    steps = [all_steps[number] for number in numbers]
    seconds = sum(step.seconds for step in steps)
    seconds_at_peak = sum(step.seconds * (step.peak_share or 0) for step in steps)
    return StepGroup(
        name,
        kind,
        tuple(numbers),
        tuple(dict.fromkeys(layer for step in steps for layer in step.layers)),
        tuple(dict.fromkeys(step.kernel for step in steps)),
        tuple(dict.fromkeys(step.backend for step in steps)),
        seconds,
        sum(step.share for step in steps),
        sum(step.macs for step in steps),
        seconds_at_peak / seconds if seconds_at_peak else None,
    )


@dataclass(frozen=True)
class Measurements:
    runs: int
    seconds: float
    threads: int
    backends: dict[str, str]
    peak_macs_per_second: dict[str, float]
    steps: list[StepReport]
    graph: list[LayerNode]
    memory: dict[str, int]
    buffers: list[Buffer]

    def _grouped(self, name_of: Callable[[LayerNode], str]) -> list[StepGroup]:
        """A step counts once: for the first of its layers that has products, or else for the first."""
        nodes = {node.name: node for node in self.graph}
        members: dict[tuple[str, str], list[int]] = {}
        for number, step in enumerate(self.steps):
            own = [nodes[layer] for layer in step.layers if layer in nodes]
            outside = LayerNode(step.layers[0] if step.layers else "", "other", ())
            owner = max(own, key=lambda node: node.macs > 0, default=outside)
            members.setdefault((name_of(owner), owner.kind), []).append(number)
        return [_group(name, kind, numbers, self.steps) for (name, kind), numbers in members.items()]

    def by_layer(self) -> list[StepGroup]:
        """In the order in which they start."""
        return self._grouped(lambda node: node.name)

    def by_kind(self) -> list[StepGroup]:
        """The slowest first."""
        return sorted(self._grouped(lambda node: node.kind), key=lambda group: -group.seconds)
