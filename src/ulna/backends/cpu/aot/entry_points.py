"""A model's entry points: the graphs that an object or a library can run."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ulna.backends.contract import Options
from ulna.backends.cpu.aot.streams import stream_addresses
from ulna.backends.cpu.driver import lower
from ulna.backends.cpu.lower.lowering import Lowering, OnPacked
from ulna.backends.cpu.lower.quantized import is_quantized
from ulna.backends.cpu.operators.op_table import refusal
from ulna.backends.cpu.plan import CompiledPlan
from ulna.errors import UnsupportedError
from ulna.frontend import Key
from ulna.ir import Array, Graph, Value
from ulna.jit.targets import Target
from ulna.native.steps import Base


class EntryPoint(NamedTuple):
    """The graph takes the named inputs and then the state, and gives the named outputs and then the state."""

    name: str
    graph: Graph
    input_names: Sequence[str]
    output_names: Sequence[str]
    state: Mapping[Key, Array]
    """Its first values. Entry points that use the same key share that state."""

    @property
    def inputs(self) -> list[tuple[str, Value]]:
        return list(zip(self.input_names, self.graph.inputs, strict=False))

    @property
    def outputs(self) -> list[tuple[str, Value]]:
        return list(zip(self.output_names, self.graph.outputs, strict=False))

    @property
    def unpacked_base(self) -> int:
        """The base, after those of the tensors, of the constants that a fleet unpacks."""
        return Base.FIRST_TENSOR + len(self.graph.inputs) + len(self.graph.outputs)

    def check_compiles(self) -> None:
        for node in self.graph.nodes:
            if reason := refusal(node):
                raise UnsupportedError(f"{node} needs CpuRef, so the model can't be compiled ahead of time: {reason}")

    def plan(
        self, target: Target, options: Options, min_task: int = 0, on_packed: OnPacked | None = None
    ) -> CompiledPlan:
        """Steps are laid out for `options.threads`, though a run may have any number."""
        self.check_compiles()
        lowering = Lowering(target, options, not is_quantized(self.graph), on_packed=on_packed)
        lowering.streams = stream_addresses(self.graph, self.state)
        lower(lowering, self.graph)
        return CompiledPlan(self.graph, lowering.program, options, min_task)
