"""The CpuAcc backend."""

from collections.abc import Hashable
from functools import cached_property
from weakref import WeakValueDictionary

from ulna.backends.contract import Executable, FreeExtentBackend, Growth, Options, own_faults
from ulna.backends.cpu.driver import lower
from ulna.backends.cpu.executable import CpuExecutable, Process
from ulna.backends.cpu.free_shapes import FreeCpuExecutable
from ulna.backends.cpu.lower.lowering import Lowering
from ulna.backends.cpu.lower.quantized import is_quantized
from ulna.backends.cpu.operators.op_table import refusal
from ulna.backends.cpu.plan import CompiledPlan
from ulna.extents import Symbols
from ulna.ir import Array, Graph, Node
from ulna.native import loader
from ulna.native.arenas import Arenas
from ulna.native.host import host_target

_LARGE_WEIGHT_BYTES = 16 * 2**20


def _shares_weights(graph: Graph, symbols: Symbols) -> bool:
    """Whether a plan packs its weights as the model's other plans do, at some cost in speed.

    A plan that has no free extent left, as for a batch of 1, does so only if it reads each weight once, and so waits
    on memory however they are packed.
    """
    products = [node for node in graph.walk() if node.op.is_product and node.inputs[1].constant]
    is_large = sum(node.inputs[1].type.nbytes for node in products) > _LARGE_WEIGHT_BYTES
    return is_large and (symbols.has_free or all(node.macs <= node.inputs[1].type.size for node in products))


def _layers_that_fail_to_emit(lowering: Lowering) -> list[str]:
    failing = set()
    for kernel in {step.kernel for step in lowering.program.steps}:
        try:
            loader.load([kernel], lowering.target)
        except Exception:
            failing.add(kernel)
    return [layer for step in lowering.program.steps if step.kernel in failing for layer in step.layers]


class CpuAcc(FreeExtentBackend):
    """Its one option, `target`, overrides `ULNA_TARGET`."""

    name = "CpuAcc"
    takes_fused_ops = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        options.refuse_unknown(self.name, ["target"])
        self.target = host_target(str(options.own.get("target") or ""), options.precision)
        self._shared: WeakValueDictionary[Hashable, Array] = WeakValueDictionary()
        self._arenas = Arenas(options.allocator)

    @property
    def device(self) -> str:
        has_effect = self.target.half_mac or self.options.precision == "int8"
        return f"CPU ({self.target.name}{f', {self.options.precision}' if has_effect else ''})"

    def refusal(self, node: Node) -> str | None:
        return refusal(node)

    def compile(self, graph: Graph) -> Executable:
        return self._compile_fixed(graph, self._lowered(graph))

    def compile_free(self, graph: Graph, symbols: Symbols) -> Executable:
        return self._compile_free(graph, symbols, self._lowered(graph, _shares_weights(graph, symbols)))

    def compile_growing(self, graph: Graph, symbols: Symbols, growth: Growth) -> Executable:
        lowering = self._lowered(graph, _shares_weights(graph, symbols), growth)
        return self._compile_free(growth.edges(graph), symbols, lowering)

    def _compile_free(self, graph: Graph, symbols: Symbols, lowering: Lowering) -> Executable:
        if not symbols.has_free:
            return self._compile_fixed(graph, lowering)
        plan = CompiledPlan(graph, lowering.program, self.options)
        return FreeCpuExecutable(graph, plan, symbols, self._process, self._arenas)

    def _compile_fixed(self, graph: Graph, lowering: Lowering) -> Executable:
        plan = CompiledPlan(graph, lowering.program, self.options)
        with own_faults(lambda: _layers_that_fail_to_emit(lowering)):
            return CpuExecutable.of(graph, plan, self._process, self._arenas)

    def _lowered(self, graph: Graph, shares_weights: bool = False, growth: Growth | None = None) -> Lowering:
        lowering = Lowering(self.target, self.options, not is_quantized(graph), self._shared, shares_weights)
        with own_faults(lambda: lowering.layers):
            lower(lowering, graph, growth)
        return lowering

    @cached_property
    def _process(self) -> Process:
        return Process(self.target, self.options)

    def close(self) -> None:
        self._process.close()
