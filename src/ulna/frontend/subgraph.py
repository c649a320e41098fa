"""Graphs inside a layer: the branches and bodies of control flow, and the definitions of composite operators."""

from collections.abc import Mapping, Sequence

from ulna.errors import UnsupportedError
from ulna.frontend.driving import DriverNeeded
from ulna.frontend.imported import Key, Layer
from ulna.ir import UNKNOWN, Value
from ulna.limits import MAX_NODES
from ulna.ops.builder import Builder
from ulna.ops.checks import require
from ulna.ops.tracer import ValueNeeded
from ulna.records import record

_TENSORS_PER_LAYER = 64
"""Binding this many tensors takes about as long as tracing a layer."""


@record
class Subgraph:
    """Layers that are traced anew for each call, and for each iteration of a loop that is unrolled."""

    inputs: tuple[Key, ...]
    outputs: tuple[Key, ...]
    layers: tuple[Layer, ...]
    constants: Mapping[Key, Value]

    def trace(self, builder: Builder, arguments: Sequence[Value], outer: Mapping[Key, Value]) -> dict[Key, Value]:
        """Every tensor after the last layer. `outer` holds those that the layers read from the graphs around them."""
        given, taken = len(arguments), len(self.inputs)
        require(given == taken, f"its subgraph takes {taken} inputs, not {given}")
        tensors = {**outer, **self.constants, **dict(zip(self.inputs, arguments, strict=True))}
        # Nesting and unrolling multiply layers, and those that fold leave no node for the graph's own limit to count.
        builder.budget.subgraph_layers += 1 + len(self.layers) + len(tensors) // _TENSORS_PER_LAYER
        if builder.budget.subgraph_layers > MAX_NODES:
            raise UnsupportedError(f"its subgraphs unroll past the limit of {MAX_NODES:,} layers, or never end")
        for layer in self.layers:
            try:
                layer.trace(builder, tensors)
            except DriverNeeded as needed:  # its results would be taken for those of the layer that holds this graph
                raise ValueNeeded(needed.value) from None
            for key in layer.outputs:
                if UNKNOWN in tensors[key].shape:  # no stage can end inside a layer
                    raise ValueNeeded(tensors[key])
        require(all(key in tensors for key in self.outputs), "nothing writes one of its subgraph's outputs")
        return tensors
