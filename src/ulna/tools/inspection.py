"""What a model is made of, and where each layer runs."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from ulna.errors import OptionError, UnsupportedError
from ulna.ir import Graph, TensorSpec
from ulna.runtime import Model
from ulna.runtime.model import loaded


@dataclass(frozen=True)
class TensorReport:
    name: str
    shape: tuple[int | None, ...]
    dtype: str
    scales: list[float]
    zero_points: list[int]
    axis: int | None
    extent_names: tuple[str | None, ...]

    @classmethod
    def of(cls, spec: TensorSpec) -> TensorReport:
        q = spec.quantization
        scales, zero_points, axis = (q.scales.tolist(), q.zero_points.tolist(), q.axis) if q else ([], [], None)
        return cls(spec.name, spec.shape, str(spec.dtype), scales, zero_points, axis, spec.extent_names)


@dataclass
class LayerReport:
    name: str
    kind: str
    output: TensorReport | None = None
    macs: int = 0
    integer_products: bool = False
    backends: list[str] = field(default_factory=list)
    """Empty for a layer that simplification removed."""
    refusals: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Inspection:
    format: str
    inputs: list[TensorReport]
    outputs: list[TensorReport]
    signatures: list[str]
    metadata: dict[str, object]
    operators: dict[str, int]
    layers: list[LayerReport]
    macs: int | None
    memory: dict[str, int]
    """Bytes of weights, arena, code and state."""
    backends: dict[str, str]
    note: str
    """Why some figures are missing, if they are."""


def _add_work(graph: Graph, layers: dict[str, LayerReport]) -> None:
    for node in graph.nodes:
        if not node.layers or not node.outputs or (layer := layers.get(node.layers[0])) is None:
            continue
        y = node.outputs[0]
        layer.output = TensorReport.of(TensorSpec.of(y.name, y))
        layer.macs += sum(inner.macs for inner in node.walk())


def inspect(model: Model) -> Inspection:
    """The figures are for the shapes that the model was loaded for."""
    imported_graph = loaded(model).imported.main
    layers = [LayerReport(layer.name, layer.kind) for layer in imported_graph.layers]
    named = {layer.name: layer for layer in layers}
    memory: dict[str, int] = {}
    macs, note = None, ""
    try:
        for entry in model.placement:
            if (layer := named.get(entry.layer)) and entry.backend not in layer.backends:
                layer.backends.append(entry.backend)
                layer.refusals.update(entry.refusals)
        use, state = model.memory, sum(value.type.nbytes for value in imported_graph.state.values())
        memory = {"weights": use.weight_bytes, "arena": use.arena_bytes, "code": use.code_bytes, "state": state}
        graph = model.graph
        memory["state"] = sum(value.type.nbytes for value in graph.state)  # with what `state=` adds
    except (OptionError, UnsupportedError) as error:
        note = str(error)
    else:
        _add_work(graph.imported, named)
        macs = sum(node.macs for node in graph.imported.walk())
        for node in graph.simplified.walk():
            if node.macs and all(x.dtype.kind in "iu" for x in node.inputs[:2]):
                for name in named.keys() & node.layers:
                    named[name].integer_products = True
    return Inspection(
        model.format,
        list(map(TensorReport.of, model.inputs)),
        list(map(TensorReport.of, model.outputs)),
        list(model.signatures),
        dict(model.metadata),
        dict(Counter(layer.kind for layer in layers).most_common()),
        layers,
        macs,
        memory,
        model.devices,
        note,
    )
