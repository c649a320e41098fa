"""Where a run's time goes, and how near each step comes to the machine's peak."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ulna.frontend import ImportedGraph, Key
from ulna.runtime import Model
from ulna.tools.inputs import InputOptions, Inputs, read_inputs
from ulna.tools.inspection import inspect
from ulna.tools.profiling.measurements import Buffer, LayerNode, Measurements, StepReport

if TYPE_CHECKING:
    from ulna.runtime.profiling import Profile

_SECONDS = 0.5
_FEWEST_RUNS, _MOST_RUNS = 3, 200
_QUANTIZES_ITS_INPUT = "gemm_integer_blocks"
"""The kernel that multiplies in 8 bits although its layer is in float32."""


@dataclass(frozen=True)
class ProfileReport(Measurements):
    def html(self, title: str = "Profile") -> str:
        """One page that needs no other file."""
        from ulna.tools.profiling.page import page

        return page(self, title)


def _graph(imported_graph: ImportedGraph, working: Collection[str], macs: Mapping[str, int]) -> list[LayerNode]:
    """The layers that are `working`. Edges skip over the others, which simplification removed."""
    nodes: list[LayerNode] = []
    origins: dict[Key, set[int]] = {}
    for layer in imported_graph.layers:
        sources = {source for key in layer.inputs for source in origins.get(key, ())}
        if layer.name in working:
            nodes.append(LayerNode(layer.name, layer.kind, tuple(sorted(sources)), macs.get(layer.name, 0)))
            sources = {len(nodes) - 1}
        origins.update(dict.fromkeys(layer.outputs, sources))
    return nodes


def timed_runs(model: Model, inputs: Inputs | None, runs: int | None, options: InputOptions | None) -> Profile:
    """The runtime's own profile. Without `runs`, there are as many as fit in half a second."""
    arrays = read_inputs(model, inputs, options).arrays
    model.run(*arrays)
    start = time.perf_counter()
    model.run(*arrays)
    if runs is None:
        runs_that_fit = int(_SECONDS / (time.perf_counter() - start))
        runs = min(max(runs_that_fit, _FEWEST_RUNS), _MOST_RUNS)
    return model.profile(*arrays, runs=runs)


def summarise(model: Model, recorded: Profile) -> ProfileReport:
    summaries, inspection = recorded.steps, inspect(model)
    backends, peak = {step.backend: model.devices[step.backend] for step in summaries}, {}
    if "CpuAcc" in backends:
        from ulna.backends.cpu.peak import peak_macs_per_second

        peak = {kind: rate * model.threads for kind, rate in peak_macs_per_second().items()}
    integer_layers = {layer.name for layer in inspection.layers if layer.integer_products}
    total, steps = sum(step.seconds for step in summaries), []
    for step in summaries:
        of_peak = None
        if step.macs and step.backend == "CpuAcc" and inspection.macs is not None:
            is_integer = step.kernel == _QUANTIZES_ITS_INPUT or not integer_layers.isdisjoint(step.layers)
            of_peak = step.rate / peak["int8" if is_integer else "float32"]
        share = step.seconds / (total or 1)
        steps.append(
            StepReport(step.kernel, step.layers, step.backend, step.seconds, share, step.macs, step.rate, of_peak)
        )
    macs = {layer.name: layer.macs or 0 for layer in inspection.layers}
    graph = _graph(model.imported.main, {layer for step in steps for layer in step.layers}, macs)
    buffers = [Buffer(offset, block.size, block.first, block.last) for block, offset in model.memory.blocks]
    return ProfileReport(
        len(recorded.runs), total, model.threads, backends, peak, steps, graph, inspection.memory, buffers
    )


def profile(
    model: Model, inputs: Inputs | None = None, *, runs: int | None = None, options: InputOptions | None = None
) -> ProfileReport:
    """Time each step of the same plan that `model.run` uses."""
    return summarise(model, timed_runs(model, inputs, runs, options))
