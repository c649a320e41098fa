"""A graph as a list of kernels, and a place in one arena for each tensor between them."""

from dataclasses import dataclass

from ulna.backends.opencl import kernels
from ulna.backends.opencl.kernel import Kernel, Target
from ulna.codegen.formulas import Fault
from ulna.codegen.fusion import Group, fuse
from ulna.errors import UnsupportedError
from ulna.ir import FLOAT16, FLOAT32, DType, Graph, Node, Value
from ulna.memory import Block, Strategy, lifetimes, plan_arena
from ulna.ops import Reshape
from ulna.ops.elementwise import DIVISIONS

MAX_STEPS = 4096
"""A driver can take a tenth of a second to compile a kernel, and can't be interrupted."""


@dataclass(frozen=True)
class Step:
    kernel: Kernel
    group: Group

    def culprit(self, fault: Fault) -> Node:
        """Only an anchor reads indices, and only a pointwise node divides."""
        divisions = (node for node in self.group.epilogue if node.op.name in DIVISIONS)
        return next(divisions) if fault == Fault.DIVISION else self.group.nodes[0]


class Schedule:
    def __init__(self, graph: Graph, target: Target, strategy: str | Strategy) -> None:
        self._target, self._edges = target, {*graph.inputs, *graph.outputs}
        self._views: dict[Value, Value] = {}
        """For each reshaped tensor, the one whose memory it shares."""
        self.steps: list[Step] = []
        for group in fuse(graph, kernels.takes_epilogue):
            if self._is_view(group):
                self._views[group.output] = self._owner(group.nodes[0].inputs[0])
            else:
                job = kernels.Job(group, target, self.held_as)
                self.steps += [Step(kernel, group) for kernel in kernels.generate(job)]
            if len(self.steps) > MAX_STEPS:
                raise UnsupportedError(f"the graph needs more than {MAX_STEPS:,} kernel launches")
        if any(step.kernel.parameter_bytes > target.parameter_bytes for step in self.steps):
            raise UnsupportedError(f"a kernel's arguments take more than the device's {target.parameter_bytes} bytes")
        blocks = self._blocks(graph)
        plan = plan_arena(list(blocks.values()), strategy)
        self.arena_bytes = plan.size
        self.blocks = tuple(zip(blocks.values(), plan.offsets, strict=True))
        self._offsets = dict(zip(blocks, plan.offsets, strict=True))

    @property
    def source(self) -> str:
        preamble = ["#pragma OPENCL EXTENSION cl_khr_fp16 : enable\n"] if self._target.has_half else []
        return "\n".join([*preamble, *dict.fromkeys(step.kernel.source for step in self.steps)])

    def held_as(self, value: Value) -> DType:
        inner = not value.constant and value not in self._edges
        return FLOAT16 if self._target.in_half and inner and value.dtype == FLOAT32 else value.dtype

    def offset(self, value: Value) -> int:
        """In bytes from the start of the arena."""
        return self._offsets[self._owner(value)]

    def _owner(self, value: Value) -> Value:
        return self._views.get(value, value)

    def _is_view(self, group: Group) -> bool:
        x, y = group.nodes[0].inputs[0], group.output
        alike = x.storage == y.storage and self.held_as(x) == self.held_as(y)
        return isinstance(group.nodes[0].op, Reshape) and alike and not x.constant

    def _blocks(self, graph: Graph) -> dict[Value, Block]:
        steps = [graph.inputs, *(step.kernel.arguments for step in self.steps), graph.outputs]
        spans = lifetimes([self._owner(value) for value in used if not value.constant] for used in steps)
        return {x: Block(x.type.size * self.held_as(x).itemsize, *span) for x, span in spans.items()}
