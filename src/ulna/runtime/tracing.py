"""Translating an imported graph's layers into core ops, in stages where a shape depends on data.

Most models are one stage. When a layer needs to know a tensor's elements or size, the stage ends in a graph break.
It computes only what that tensor depends on; the other nodes traced so far wait for a later stage, where they can
still fuse with their users. So an input that is itself a shape costs an empty stage, and no more.

What a run learns at a break, such as a count of boxes or a sum of durations, becomes a symbol of the next stage. That
stage's plan then serves a range of such values, as the first stage's serves a range of shapes.

A stage also ends at a layer that the runtime drives (`ulna.frontend.driving`). The free extents of its results are
symbols of the next stage, and the functions that its driver calls are traced here like models of their own.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ulna.errors import ModelError, UnsupportedError
from ulna.extents import Symbols, deferred, is_free
from ulna.frontend import ImportedGraph, Key, Layer, Translation
from ulna.frontend.driving import SEQUENCE, Driver, DriverNeeded, Form, Forms, Function, Tensors
from ulna.ir import FLOAT32, UNKNOWN, Array, Graph, Node, Storage, TensorType, Value
from ulna.ir.constant import SMALL
from ulna.ir.evaluation import GraphEvaluator
from ulna.ops import Builder, ValueNeeded, constant
from ulna.ops.folding import FoldingBudget
from ulna.ops.shape_tensors import MAX_ELEMENTS, is_known
from ulna.records import record


@record
class TraceSpec:
    """An imported graph, with the tensors that a run returns: outputs, kept tensors, then the state."""

    imported_graph: ImportedGraph
    results: tuple[tuple[Key, Storage | None], ...]
    """Each is converted to its storage, if it has one."""
    holders: tuple[str, ...] = ()
    """For a driver's function, the layers that it is part of, from the innermost."""


def _can_be_symbols(value: Value, array: Array) -> bool:
    is_number = array.dtype.kind in "iu" or array.dtype == FLOAT32
    return is_number and array.size <= MAX_ELEMENTS and not value.quantization


def _as_integers(array: Array) -> list[int]:
    """A float's bits stand for it."""
    return (array.view(np.int32) if array.dtype == FLOAT32 else array).ravel().tolist()


def _float_with_bits(bits: int) -> float:
    return float(np.int32(bits).view(FLOAT32))


def _in_symbols(builder: Builder, array: Array, learnt: Iterator[int]) -> Value:
    """A symbol is never negative, so it is the magnitude of an integer, and a plan serves one sign."""
    numbers: list[Any] = [-next(learnt) if n < 0 else next(learnt) for n in _as_integers(array)]
    if array.dtype == FLOAT32:
        numbers = [deferred(_float_with_bits, bits) for bits in numbers]
    return builder.shape_tensor(numbers, array.shape, array.dtype)


@record
class DrivenLayer:
    """What a `DriverNeeded` said, with the forms of the operands."""

    name: str
    kind: str
    driver: Driver
    operands: tuple[Value, ...]
    forms: Forms
    finish: Translation | None


@record
class GraphBreak:
    """Where tracing stopped, and what it is waiting to learn."""

    spec: TraceSpec
    layer: int
    waiting: Graph
    """Its inputs are the next stage's arguments, and its outputs the tensors that later layers read."""
    keys: tuple[Key, ...]
    """What those layers call them."""
    elements: tuple[Value, ...]
    sizes: tuple[Value, ...]
    driven: DrivenLayer | None
    """Its results are further arguments of the next stage."""
    repeatable: tuple[Layer, ...]
    """Earlier layers whose results have a size that depends on data, and whose operands later layers still read."""

    def learn(self, arrays: Mapping[Value, Array], driven: Tensors) -> tuple[Hashable, list[int]]:
        """What must match exactly for a plan of the next stage to serve, and the values of that stage's new symbols."""
        forms, results = driven
        exact: list[Hashable] = [forms]
        integers = [array.shape[axis] for form, array in zip(forms, results, strict=True) for axis in _free_axes(form)]
        integers += [arrays[x].shape[axis] for x in self.sizes for axis, n in enumerate(x.shape) if _is_unknown(n)]
        for value in self.elements:
            array = arrays[value]
            exact.append(array.shape)
            if _can_be_symbols(value, array):
                numbers = _as_integers(array)
                exact.append(tuple([n < 0 for n in numbers]))
                integers += map(abs, numbers)
            else:
                exact.append(array.tobytes())
        return tuple(exact), integers


@record
class Trace:
    """One stage. The last has no `graph_break`, and its graph's outputs are the spec's results."""

    arguments: tuple[Value, ...]
    """What the stage is given. Its graph reads some of them, and later stages may read others."""
    graph: Graph
    graph_break: GraphBreak | None
    returned: tuple[Value, ...] | None = None
    """In a function's last stage, its results. Its graph gives only the computed ones, so no other is copied."""
    origins: tuple[int, ...] | None = None
    """If nothing runs before this stage: where each argument is among the entry point's inputs and state."""

    @property
    def constants(self) -> dict[Value, Array]:
        """Those that go to a driver."""
        driven = self.graph_break and self.graph_break.driven
        handed = driven.operands if driven else self.returned or ()
        return {value: np.require(value.data, requirements=["C", "A"]) for value in handed if value.constant}


def first_stage(spec: TraceSpec, arguments: Sequence[Value], *, unrolls_all: bool = False) -> Trace:
    """`arguments` stand for the imported graph's inputs, then for its state.

    With `unrolls_all` even a long loop is written out, if that keeps the model one graph.
    """
    imported_graph, builder = spec.imported_graph, Builder()
    if unrolls_all:
        builder.budget.max_unrolled_layers = math.inf
    keys = [*(port.key for port in imported_graph.inputs), *imported_graph.state]
    builder.inputs += arguments
    return _trace(spec, 0, builder, {**imported_graph.constants, **dict(zip(keys, arguments, strict=True))})


def function_stage(function: Function, holders: tuple[str, ...], forms: Forms, symbols: Symbols) -> Trace:
    """A function's first stage. The `symbols` are the free extents of the `forms`."""
    spec = TraceSpec(function.imported_graph, tuple((key, None) for key in function.outputs), holders)
    builder, extents = _builder_within_run(), iter(symbols.extents)
    arguments = {key: builder.input(form.type_with(extents)) for key, form in zip(function.inputs, forms, strict=True)}
    return _trace(spec, 0, builder, {**function.imported_graph.constants, **arguments})


def _builder_within_run() -> Builder:
    builder = Builder()
    builder.budget.folding = FoldingBudget(math.inf)  # long work has waited for the run
    return builder


def next_stage(
    graph_break: GraphBreak, arrays: Mapping[Value, Array], driven: Forms, earlier: Symbols, symbols: Symbols
) -> Trace:
    """Go on from `graph_break`. The `symbols` are the `earlier` stage's, followed by those that `learn` gives."""
    waiting = GraphEvaluator(graph_break.waiting, earlier, for_extents=True)(symbols.extents)
    learnt = iter(symbols.extents[len(earlier.extents) :])
    driven_types = [form.type_with(learnt) for form in driven]
    renewed = dict(zip(graph_break.waiting.inputs, waiting.inputs, strict=True))
    shapes = {
        old: tuple([next(learnt) if _is_unknown(n) else n for n in renewed[old].shape]) for old in graph_break.sizes
    }

    builder, arguments = _builder_within_run(), {}
    for old, value in renewed.items():
        arguments[old] = builder.input(TensorType(shapes.get(old, value.shape), value.storage), value.name)
    for old in graph_break.elements:
        array = arrays[old]
        if _can_be_symbols(old, array):
            arguments[old] = _in_symbols(builder, array, learnt)
        else:
            arguments[old] = constant(array.copy(), quantization=old.quantization)

    new = dict(zip(waiting.inputs, arguments.values(), strict=True))
    for node in waiting.nodes:  # traced again, since some will now fold
        builder.layers = node.layers
        results = builder.apply_all(node.op, [new.get(x, x) for x in node.inputs], [y.storage for y in node.outputs])
        new.update(zip(node.outputs, results, strict=True))
    tensors = {key: new.get(value, value) for key, value in zip(graph_break.keys, waiting.outputs, strict=True)}
    spec, start = graph_break.spec, graph_break.layer
    if graph_break.driven:
        _bind_results(builder, spec.imported_graph.layers[start], graph_break.driven, driven_types, tensors)
        start += 1
    return _trace(spec, start, builder, tensors, graph_break.repeatable)


def _bind_results(
    builder: Builder, layer: Layer, driven: DrivenLayer, types: Sequence[TensorType], tensors: dict[Key, Value]
) -> None:
    """Add the outputs of a driven `layer` to `tensors`. Its driver's results, of these `types`, are new arguments."""
    keys = tuple(("driven", place) for place in range(len(types)))
    tensors.update(zip(keys, map(builder.input, types), strict=True))
    finish = driven.finish or (lambda _, results: list(filter(None, results)))
    replace(layer, inputs=keys, translate=finish).trace(builder, tensors)


def _trace(
    spec: TraceSpec, start: int, builder: Builder, tensors: dict[Key, Value], earlier: Sequence[Layer] = ()
) -> Trace:
    layers, arguments = spec.imported_graph.layers, tuple(builder.inputs)
    any_unsized, repeatable = bool(start), list(earlier)

    def stop(
        index: int, elements: Sequence[Value] = (), sizes: Sequence[Value] = (), driven: DrivenLayer | None = None
    ) -> Trace:
        operands = [value for value in driven.operands if not value.constant] if driven else []
        remaining = layers[index + 1 :] if driven else layers[index:]
        wanted = {key for layer in remaining for key in layer.inputs} | {key for key, _ in spec.results}
        read = {tensors[key] for key in wanted if key in tensors}
        kept = tuple(layer for layer in repeatable if all(key is None or tensors[key] in read for key in layer.inputs))
        wanted.update(key for layer in kept for key in (*layer.inputs, *layer.outputs))
        live = {key: value for key, value in tensors.items() if key in wanted}
        now = Graph((), tuple(builder.nodes), (*elements, *sizes, *operands)).pruned().nodes
        done = {node for node in now if not any(map(is_known, node.outputs))}  # a shape tensor must stay one
        later = Graph((), tuple(node for node in builder.nodes if node not in done), tuple(live.values())).pruned()
        waiting = _closed(later.nodes, later.outputs, (*elements, *sizes))
        crossing = {*waiting.inputs, *operands}
        graph = _closed(now, [value for node in now for value in node.outputs if value in crossing])
        graph_break = GraphBreak(spec, index, waiting, tuple(live), tuple(elements), tuple(sizes), driven, kept)
        return Trace(arguments, _finished(graph, spec), graph_break)

    for index in range(start, len(layers)):
        layer = layers[index]
        if any_unsized and (unsized := _unsized(tensors.get(key) for key in layer.inputs)):
            return stop(index, sizes=unsized)
        if twin := next((other for other in repeatable if _repeats(layer, other, tensors)), None):
            tensors.update(zip(layer.outputs, [tensors[key] for key in twin.outputs], strict=True))
            continue
        try:
            layer.trace(builder, tensors)
        except DriverNeeded as needed:
            forms = tuple(map(Form.of, needed.operands))
            driven = DrivenLayer(layer.name, layer.kind, needed.driver, needed.operands, forms, needed.finish)
            return stop(index, driven=driven)
        except ValueNeeded as needed:
            return stop(index, elements=_deciding_inputs(layer, tensors, needed.value))
        if any(UNKNOWN in tensors[key].shape for key in layer.outputs):
            any_unsized = True
            repeatable.append(layer)

    for key, _ in spec.results:
        if key not in tensors:
            raise ModelError(f"no layer writes the output {spec.imported_graph.tensor_names.get(key, key)!r}")
    if spec.holders:
        returned = tuple(tensors[key] for key, _ in spec.results)
        computed = [value for value in dict.fromkeys(returned) if value.producer and not value.constant]
        return Trace(arguments, _finished(_closed(builder.graph(computed).nodes, computed), spec), None, returned)
    results = [_result(tensors[key], storage) for key, storage in spec.results]
    if unsized := _unsized(value for value, storage in results if value.storage != storage):
        return stop(len(layers), sizes=unsized)
    outputs = []
    for value, storage in results:
        builder.layers = value.producer.layers if value.producer else ()
        outputs.append(builder.convert(value, storage))
    graph = _closed(builder.graph(outputs).nodes, outputs, () if start else arguments)
    return Trace(arguments, _finished(graph, spec), None)


def _result(value: Value, storage: Storage | None) -> tuple[Value, Storage]:
    """A result and its storage. One that is only kept or watched has none, and is empty if it is a sequence."""
    if value.storage == SEQUENCE:
        if storage:
            raise UnsupportedError("a sequence as an output is not supported")
        value = constant([], FLOAT32)
    return value, storage or value.storage


def _finished(graph: Graph, spec: TraceSpec) -> Graph:
    """`graph`, once it is known to read only tensors, with its nodes credited to the layers that hold it."""
    if sequences := {value for value in graph.inputs if value.storage == SEQUENCE}:
        reader = next(node for node in graph.nodes if sequences.intersection(node.inputs))
        raise ModelError(f"{reader} takes tensors, but is given a sequence")
    for node in graph.nodes if spec.holders else ():
        node.layers = tuple(dict.fromkeys((*node.layers, *spec.holders)))
    return graph


def _repeats(layer: Layer, earlier: Layer, tensors: Mapping[Key, Value]) -> bool:
    """Exporters write a `NonZero` for each use of a mask, and each would cost a stage."""
    if layer.kind != earlier.kind or layer.translate != earlier.translate or len(layer.outputs) != len(earlier.outputs):
        return False
    return [tensors.get(key) for key in layer.inputs] == [tensors.get(key) for key in earlier.inputs]


def _is_unknown(extent: int) -> bool:
    return not is_free(extent) and extent == UNKNOWN


def _free_axes(form: Form) -> list[int]:
    return [axis for axis, extent in enumerate(form.shape) if extent is None]


def _unsized(values: Iterable[Value | None]) -> list[Value]:
    return list(dict.fromkeys(value for value in values if value and UNKNOWN in value.shape))


def _closed(nodes: Sequence[Node], outputs: Sequence[Value], arguments: Sequence[Value] = ()) -> Graph:
    """The graph whose inputs are `arguments` and whatever else the nodes read from outside."""
    made = {value for node in nodes for value in node.outputs}
    read = [*arguments, *(value for node in nodes for value in node.inputs), *outputs]
    inputs = dict.fromkeys(value for value in read if value.constant is None and value not in made)
    return Graph(tuple(inputs), tuple(nodes), tuple(outputs))


def _deciding_inputs(layer: Layer, tensors: Mapping[Key, Value], needed: Value) -> list[Value]:
    """The inputs of `layer` that must be known for `needed` to be."""
    inputs = dict.fromkeys(tensors[key] for key in layer.inputs if key is not None and not is_known(tensors[key]))
    seen, stack = {needed}, [needed]
    while stack:
        value = stack.pop()
        if value in inputs or is_known(value):
            continue
        if value.producer is None:  # it is inside a branch or a loop, where the trail ends
            if not inputs:
                break
            small = [x for x in inputs if x.storage.real_dtype.kind in "biu" and x.type.size <= SMALL]
            return small or list(inputs)
        stack += [operand for operand in value.producer.inputs if operand not in seen]
        seen.update(value.producer.inputs)
    if deciding := [value for value in inputs if value in seen]:
        return deciding
    raise UnsupportedError(f"layer {layer.name!r} ({layer.kind}): a shape, axis or size changes inside a loop")
