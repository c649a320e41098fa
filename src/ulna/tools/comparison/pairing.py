"""Which of the candidate's tensors corresponds to which of the reference's, when the two files differ."""

from collections.abc import Mapping
from difflib import SequenceMatcher

from ulna.frontend import ImportedGraph, Key, Layer
from ulna.tools.comparison.tensors import Tensor


def computed_tensors(graph: ImportedGraph) -> dict[Key, Layer]:
    """The tensors that depend on the inputs, each with the layer that writes it."""
    live: set[Key | None] = {port.key for port in graph.inputs}
    writers: dict[Key, Layer] = {}
    for layer in graph.layers:
        if not live.isdisjoint(layer.inputs):
            live.update(layer.outputs)
            writers |= {key: layer for key in layer.outputs if key not in (None, "") and key not in graph.state}
    return writers


class Outline:
    """A run's computed tensors in order, each described by the kind of its layer and its shape."""

    def __init__(self, graph: ImportedGraph, tensors: Mapping[Key, Tensor]) -> None:
        writers = computed_tensors(graph)
        self.keys = list(writers)
        self.descriptions = [(layer.kind, tensors[key].array.shape) for key, layer in writers.items()]
        names = (tensors[key].spec.name for key in writers)
        self.by_name = dict(zip(zip(names, self.descriptions, strict=True), self.keys, strict=True))

    @property
    def has_distinct_names(self) -> bool:
        return len(self.by_name) == len(self.keys)


def counterparts(reference: Outline, candidate: Outline) -> dict[Key, Key]:
    """For each of the candidate's tensors that has one, the reference's.

    The two outlines are aligned as a diff aligns lines. A tensor whose name matches too is paired by that instead.
    """
    if reference.descriptions == candidate.descriptions and reference.keys == candidate.keys:
        return dict(zip(candidate.keys, reference.keys, strict=True))
    matcher = SequenceMatcher(None, reference.descriptions, candidate.descriptions, autojunk=False)
    pairs = {
        candidate.keys[block.b + n]: reference.keys[block.a + n]
        for block in matcher.get_matching_blocks()
        for n in range(block.size)
    }
    if reference.has_distinct_names and candidate.has_distinct_names:
        pairs |= {key: reference.by_name[name] for name, key in candidate.by_name.items() if name in reference.by_name}
    return pairs
