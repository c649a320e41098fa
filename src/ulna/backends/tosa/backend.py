"""The backend that runs graphs in Arm's TOSA reference model."""

import threading
from collections.abc import Sequence

import numpy as np

from ulna.backends.contract import Backend, Executable, MemoryUse, Options
from ulna.backends.tosa.flatbuffer import serialize, tosa_tool
from ulna.backends.tosa.lowering import lower, lower_node, placeholder
from ulna.errors import RunError, UnsupportedError
from ulna.ir import Array, Graph, Node

_one_at_a_time = threading.Lock()  # the reference model keeps its configuration in globals


class TosaExecutable(Executable):
    def __init__(self, graph: Graph, flatbuffer: bytes) -> None:
        super().__init__(graph)
        self.flatbuffer = flatbuffer

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> Sequence[Array]:
        model = tosa_tool("tosa_reference_model")
        with _one_at_a_time:
            results, status = model.run(
                self.flatbuffer, [x.view(np.int8) if x.dtype == np.uint8 else x for x in inputs]
            )
        if status == model.GraphStatus.TOSA_UNPREDICTABLE:
            raise RunError(
                "TOSA leaves the result undefined for these inputs: "
                "an index is out of range, or an integer overflows or is divided by zero"
            )
        if status != model.GraphStatus.TOSA_VALID:
            raise RunError("the TOSA reference model rejects the graph; run it on another backend")
        if out is None:
            out = [np.empty(y.shape, y.dtype) for y in self.graph.outputs]
        for target, result in zip(out, results, strict=True):
            target[...] = result.ravel().view(target.dtype).reshape(target.shape)
        return out

    def memory_use(self) -> MemoryUse:
        return MemoryUse(weight_bytes=len(self.flatbuffer))


class TosaRef(Backend):
    """Shows what a conforming TOSA device would compute. It is not built for speed."""

    name = "TosaRef"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        options.refuse_unknown(self.name)
        tosa_tool("tosa_reference_model")

    @property
    def device(self) -> str:
        return "the TOSA reference model"

    def refusal(self, node: Node) -> str | None:
        try:
            lower_node(node, {value: placeholder(value) for value in node.inputs if not value.constant})
        except UnsupportedError as error:
            return str(error)
        return None

    def compile(self, graph: Graph) -> Executable:
        # Stamped with the library's own version: the model prints a warning on each run of any other.
        return TosaExecutable(graph, serialize(tosa_tool("tosa_serializer").TosaSerializer(), *lower(graph)))
