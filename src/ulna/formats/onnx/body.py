"""The bodies of control flow and of ONNX's own functions."""

from collections.abc import Mapping, Sequence
from dataclasses import field, replace

from ulna.frontend import Key, Subgraph
from ulna.frontend.custom import Declared
from ulna.frontend.driving import Function, variables_and_constants
from ulna.ir import Value
from ulna.ops import Builder
from ulna.records import record


@record
class Body(Subgraph):
    captured: tuple[Key, ...] = ()
    """What it reads from the graphs around it."""
    ranks: tuple[int, ...] = ()
    """Those that its inputs declare."""
    declared: tuple[Declared, ...] = ()
    """What the file says of its outputs."""
    is_from_file: bool = False
    """Whether its layers have names that the user knows, for errors to give."""
    outer: Mapping[Key, Value] = field(default_factory=dict)
    """The values of `captured`, while the layer that holds it is translated."""

    @property
    def captures(self) -> dict[Key, Value]:
        return {key: self.outer[key] for key in self.captured}

    def closed(self, outer: Mapping[Key, Value]) -> "Body":
        return replace(self, outer=outer)

    def as_function(self, role: str) -> tuple[Function, list[Value]]:
        """A function of its inputs and then of the variables that it captures, and those variables."""
        outer, constants = variables_and_constants(self.captures)
        function = Function(role, [*self.inputs, *outer], self.outputs, self.layers, {**constants, **self.constants})
        return function, list(outer.values())

    def __call__(self, builder: Builder, arguments: Sequence[Value]) -> list[Value]:
        """The outputs, as real numbers. The nodes are credited to the layer that holds the body too."""
        first = len(builder.nodes)
        tensors = self.trace(builder, arguments, self.outer)
        for node in builder.nodes[first:]:
            own = node.layers[:1] if self.is_from_file else ()
            node.layers = tuple(dict.fromkeys((*own, *builder.layers)))
        return [builder.cast(tensors[key], tensors[key].storage.real_dtype) for key in self.outputs]
