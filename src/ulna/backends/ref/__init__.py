"""CpuRef: every op by its NumPy reference. It is slow, plainly right, and the oracle for other backends."""

import time
from collections.abc import Sequence

import numpy as np

from ulna.backends.contract import Backend, Executable, MemoryUse, Options, StepTiming
from ulna.ir import Array, Graph, Node
from ulna.ops import evaluate, evaluate_node
from ulna.ops.control import max_iterations
from ulna.ops.evaluate import NodeEvaluator


class _Interpreter(Executable):
    def __init__(self, graph: Graph, iteration_limit: int) -> None:
        super().__init__(graph)
        self._iteration_limit = iteration_limit
        # A folded constant is computed again whenever nobody holds it.
        constants = {value.constant for node in graph.walk() for value in node.inputs}
        self._weights = [constant.array() for constant in constants if constant]

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> Sequence[Array]:
        return self._evaluate(inputs, out, evaluate_node)

    def profile(self, inputs: Sequence[Array]) -> tuple[Sequence[Array], list[StepTiming]]:
        steps = []

        def timed(node: Node, arrays: Sequence[Array]) -> list[Array]:
            start = time.perf_counter()
            results = evaluate_node(node, arrays)
            steps.append(StepTiming(node.op.name, node.layers, start, time.perf_counter(), node.macs))
            return results

        return self._evaluate(inputs, None, timed), steps

    def memory_use(self) -> MemoryUse:
        return MemoryUse(weight_bytes=sum(array.nbytes for array in self._weights))

    def _evaluate(self, inputs: Sequence[Array], out: Sequence[Array] | None, step: NodeEvaluator) -> Sequence[Array]:
        token = max_iterations.set(self._iteration_limit)
        try:
            results = evaluate(self.graph, inputs, step)
        finally:
            max_iterations.reset(token)
        if out is None:
            return [np.array(result, order="C") for result in results]
        for buffer, result in zip(out, results, strict=True):
            buffer[...] = result
        return out


class CpuRef(Backend):
    name = "CpuRef"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        options.refuse_unknown(self.name)

    def refusal(self, node: Node) -> str | None:
        return None

    def compile(self, graph: Graph) -> Executable:
        return _Interpreter(graph, self.options.max_iterations)
