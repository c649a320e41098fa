"""An entry point as one graph of fixed shapes, for writing it to a file or compiling it ahead of time."""

from collections.abc import Sequence
from dataclasses import dataclass

from ulna.errors import OptionError, UnsupportedError
from ulna.frontend import Key
from ulna.ir import Graph, TensorSpec, Value, shape_text
from ulna.limits import MAX_RANK
from ulna.ops import constant
from ulna.passes import simplify
from ulna.runtime.planner import Planner
from ulna.runtime.ports import is_declared
from ulna.runtime.tracing import Trace


@dataclass(frozen=True)
class ModelGraph:
    """A model at fixed shapes. Both graphs take `inputs` and then the state, and give `outputs` and then the state."""

    imported: Graph
    simplified: Graph
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    state: tuple[Value, ...]
    """Constants: the state's first values."""
    state_keys: tuple[Key, ...]


def _advice_to_fix(inputs: Sequence[TensorSpec], trace: Trace) -> str:
    """Names the inputs that the trace stopped to learn of, and that are small enough to be settings."""
    assert trace.graph_break
    driven = trace.graph_break.driven
    awaited = {*trace.graph.inputs, *trace.graph_break.elements, *(driven.operands if driven else ())}
    arguments = zip(inputs, trace.arguments, strict=False)
    names = [spec.name for spec, value in arguments if value in awaited and value.type.size <= MAX_RANK]
    if not names:
        return ""
    return (
        f". If input {' or '.join(map(repr, names))} only picks a branch or a size, "
        f"compile with its value: --fix {names[0]}=VALUE, or fixed="
    )


def _first_state(planner: Planner, graph: Graph) -> tuple[Value, ...]:
    """The first values, if `graph` keeps their shapes."""
    own, fed = tuple(planner.imported_graph.state.values()), []
    for back, each in enumerate(planner.feedback, -len(own) - len(planner.feedback)):
        old, new = graph.inputs[back], graph.outputs[back]
        if old.shape != new.shape:
            raise UnsupportedError(f"the model is not one fixed graph: the state {each.spec.name!r} grows")
        fed.append(constant(each.zeros(old.shape), quantization=old.quantization))
    return (*fed, *own)


def model_graph(planner: Planner) -> ModelGraph:
    planner.engine.check_open()
    specs, layers = planner.inputs, planner.imported_graph.layers
    if (shapes := planner.default_shapes()) is None:
        free = [f"{spec.name} {shape_text(spec.shape)}" for spec in specs if None in spec.shape]
        free += [f"{spec.name}, with no rank or type" for spec in specs if not is_declared(spec)]
        raise OptionError(f"the model has free dimensions ({', '.join(free)}); pin them with shapes= or --shape")
    trace = planner.unrolled_trace(shapes)
    if trace.graph_break:
        layer = layers[min(trace.graph_break.layer, len(layers) - 1)]
        problem = f"the model is not one fixed graph: shapes at layer {layer.name!r} depend on data"
        raise UnsupportedError(problem + _advice_to_fix(specs, trace))
    graph = trace.graph
    inputs = tuple(TensorSpec.of(spec.name, value) for spec, value in zip(specs, graph.inputs, strict=False))
    outputs = tuple(map(TensorSpec.of, planner.result_type.names, graph.outputs))
    return ModelGraph(graph, simplify(graph), inputs, outputs, _first_state(planner, graph), tuple(planner.first_state))
