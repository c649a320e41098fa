"""Turning nodes into layers: names and scopes, bodies, and calls of functions."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.onnx import schema, standard
from ulna.formats.onnx.attributes import constant_value, value_of
from ulna.formats.onnx.body import Body
from ulna.formats.onnx.functions import Functions, domain_named, opset_versions, require_few_nodes
from ulna.formats.onnx.operators import held_sequences, legacy, sequences
from ulna.formats.onnx.operators.operands import plain
from ulna.formats.onnx.operators.registry import NEWEST_OPSET, OLDEST_OPSET, Call, Operator, find
from ulna.formats.onnx.operators.sequences import Recipe
from ulna.formats.onnx.scope import Block, Scope
from ulna.formats.onnx.tensors import SUB_BYTE, TensorReader, dtype_of, type_name
from ulna.frontend import CustomOp, Key, Layer, Translation
from ulna.frontend.custom import CustomCall, Declared
from ulna.ir import UNKNOWN, Storage, Value
from ulna.ir.types import stored_weights
from ulna.limits import MAX_NESTING
from ulna.ops import Builder, constant
from ulna.ops.checks import require

_READERS_OF_NARROW_TYPES = ("DequantizeLinear", "GatherBlockQuantized")


def _trimmed(names: Sequence[str]) -> Sequence[str]:
    """Without the optional tensors that are left out at the end."""
    count = len(names)
    while count and not names[count - 1]:
        count -= 1
    return names[:count]


class GraphReader:
    """Reads the graphs of one model."""

    def __init__(self, model: schema.Model, tensors: TensorReader, custom_ops: Mapping[str, CustomOp]) -> None:
        self._tensors, self._custom_ops = tensors, custom_ops
        self._functions = Functions(model.functions)
        self._opsets = opset_versions(model.opsets)
        self._serials = itertools.count()
        self._nodes = 0
        self._layer_names: set[str] = set()
        self._not_tensors: dict[Key | None, str] = {}
        """What only certain operators may read, each with the reason."""
        self._sequences: dict[Key | None, Recipe] = {}
        self._unsupported: dict[str, str] = {}
        """Operators, each with the first layer that uses it."""

    def main(self, graph: schema.Graph) -> Block:
        """The keys of this graph's tensors are their names."""
        self._nodes = self._functions.inlined_size(graph.nodes)
        scope = Scope(Block(), self._opsets, is_main=True)
        self._graph(graph, scope)
        self._refuse_unsupported()
        return scope.block

    def _refuse_unsupported(self) -> None:
        found, self._unsupported = self._unsupported, {}
        if found:
            listed = ", ".join(f"{kind} (layer {name!r})" for kind, name in itertools.islice(found.items(), 20))
            raise UnsupportedError(f"unsupported operators: {listed}; custom_ops= can supply them in Python")

    def _require_tensors(self, keys: Iterable[Key | None]) -> None:
        for key in keys:
            if key in self._not_tensors:
                raise UnsupportedError(self._not_tensors[key])

    def _held(self, keys: Iterable[Key | None], scope: Scope) -> list[Key | None]:
        """`keys`, for control flow to carry. Each sequence that is only a recipe gets a layer that makes it."""
        held = []
        for key in keys:
            if recipe := self._sequences.get(key):
                key = self._define(scope, "")
                scope.block.layers.append(Layer(recipe.name, "Sequence", recipe.inputs, (key,), recipe.hold))
            held.append(key)
        return held

    def _define(self, scope: Scope, name: str) -> Key:
        require(name not in scope.keys, f"the tensor {name!r} is written twice")
        key = name if name and scope.is_main else (next(self._serials), name)
        if name:
            scope.keys[name] = key
        return key

    def _graph(self, graph: schema.Graph, scope: Scope) -> tuple[list[Key], list[Key]]:
        """The keys of its inputs and outputs. An input that has an initializer is a constant."""
        scope.kinds = {info.name: info.kind.tensor for info in (*graph.value_infos, *graph.outputs)}
        with stored_weights():
            stored = [(tensor, self._tensors.constant(tensor)) for tensor in graph.initializers]
        stored += [(sparse.values, constant(self._tensors.sparse(sparse))) for sparse in graph.sparse_initializers]
        for name, (tensor, value) in {tensor.name: (tensor, value) for tensor, value in stored}.items():
            self._constant(scope, self._define(scope, name), value, tensor.data_type)
        given = set(scope.keys)
        inputs = [self._define(scope, info.name) for info in graph.inputs if info.name not in given]
        self._read_nodes(graph.nodes, scope)
        outputs = [scope.key(info.name) for info in graph.outputs]
        require(None not in outputs, "an output has no name")
        if not scope.is_main:
            outputs = self._held(outputs, scope)
        self._require_tensors(outputs)
        return inputs, outputs

    def _constant(self, scope: Scope, key: Key, value: Value, element_type: int) -> None:
        value.name = str(key)
        scope.block.constants[key] = value
        if element_type in SUB_BYTE:
            readers = " and ".join(_READERS_OF_NARROW_TYPES)
            self._not_tensors[key] = f"{type_name(element_type)} tensors can only be inputs of {readers}"

    def _read_nodes(self, nodes: Sequence[schema.Node], scope: Scope) -> None:
        written = [tuple(self._define(scope, name) for name in _trimmed(node.outputs)) for node in nodes]
        for node, outputs in zip(nodes, written, strict=True):
            name = scope.prefix + (node.name or next(filter(None, node.outputs), node.op_type))
            if name in self._layer_names:
                name = f"{name}#{next(self._serials)}"
            self._layer_names.add(name)
            try:
                if outputs:
                    self._node(node, name, outputs, scope)
            except ModelError as error:
                raise type(error)(f"layer {name!r} ({node.op_type}): {error}") from None

    def _node(self, node: schema.Node, name: str, outputs: tuple[Key, ...], scope: Scope) -> None:
        """Add the node to the scope's block: as a constant, a sequence's recipe, a function's layers, or one layer."""
        domain, inputs = domain_named(node.domain), tuple(map(scope.key, _trimmed(node.inputs)))
        kind, opset = f"{domain}.{node.op_type}" if domain else node.op_type, scope.opsets.get(domain, 0)
        if not domain and not OLDEST_OPSET <= opset <= NEWEST_OPSET:
            supported = f"{OLDEST_OPSET} to {NEWEST_OPSET}"
            raise UnsupportedError(f"opset {opset} is not among {supported}; convert it with onnx.version_converter")
        attributes = self._attributes(node.attributes, scope)
        if not domain and opset < legacy.FIRST_MODERN_OPSET:
            attributes = legacy.modern_attributes(kind, attributes)
        if kind == "Constant":
            element_type = next((attribute.t.data_type for attribute in node.attributes), 0)
            self._constant(scope, outputs[0], constant(constant_value(attributes, len(outputs))), element_type)
            return

        function = self._functions.called_by(node)
        if function or kind in ("Identity", "Loop"):
            inputs = tuple(self._held(inputs, scope))
        reads_sequence = kind in held_sequences.READERS
        source = self._sequences.get(inputs[0]) if reads_sequence and inputs else None
        tensor_inputs = inputs[1:] if source else inputs
        if node.op_type not in _READERS_OF_NARROW_TYPES:
            self._require_tensors(tensor_inputs)

        translate: Translation
        if custom := self._custom_ops.get(kind) or self._custom_ops.get(node.op_type):
            declared = [_declared(scope.kinds.get(y)) for y in node.outputs[: len(outputs)]]
            translate = partial(_on_real_numbers, CustomCall(kind, custom, attributes, declared))
        elif function:
            results = self._function(function, Scope(scope.block, scope.opsets, prefix=f"{name}/"), attributes, inputs)
            self._bind_results(scope.block, name, self._held(results, scope), outputs, node.outputs)
            return
        elif reads_sequence and not source:  # control flow made the sequence, so it exists only in a run
            translate = held_sequences.READERS[kind].bind(inputs, attributes, len(outputs))
        elif (source or kind in sequences.MAKERS) and (operator := find(kind, opset)):
            call = operator.bind(tensor_inputs, attributes, len(outputs))
            translate = self._recipe(name, call, tensor_inputs, source, outputs[0])
            if kind in sequences.MAKERS:
                return  # the layers that read the sequence follow its recipe
            inputs = translate.inputs
        elif operator := find(kind, max(opset, 1)):
            inputs, translate = self._bound(operator, inputs, attributes, len(outputs))
        elif defined := standard.definition(node.op_type, domain, opset):
            translate = standard.Expansion(defined, node, attributes, opset, partial(_standard_body, scope.opsets))
        else:
            self._unsupported.setdefault(kind, name)
            return
        scope.block.layers.append(Layer(name, kind, inputs, outputs, translate))

    def _bound(
        self, operator: Operator, inputs: tuple[Key | None, ...], attributes: Mapping[str, object], outputs: int
    ) -> tuple[tuple[Key | None, ...], Translation]:
        """An ordinary layer's inputs, which end with whatever its bodies capture, and its translation."""
        call = operator.bind(inputs, attributes, outputs)
        if "has_narrow_type" in operator.keywords:
            call = call.with_keywords(has_narrow_type=inputs[0] in self._not_tensors)
        bodies = {name: value for name, value in attributes.items() if isinstance(value, Body)}
        if not bodies:
            return inputs, call
        captured = tuple(dict.fromkeys(key for body in bodies.values() for key in body.captured))
        return (*inputs, *captured), partial(_with_captures, call, bodies, captured)

    def _recipe(
        self, name: str, call: Call, inputs: tuple[Key | None, ...], source: Recipe | None, output: Key
    ) -> Recipe:
        recipe = Recipe(name, call, inputs, source)
        self._nodes += len(recipe.inputs) // 8  # every reader lists them again
        require_few_nodes(self._nodes)
        if call.operator.name in sequences.MAKERS:
            self._sequences[output] = recipe
            self._not_tensors[output] = "a sequence as an output, or where a tensor is needed, is not supported"
        return recipe

    def _function(
        self, function: schema.Function, scope: Scope, attributes: Mapping[str, object], inputs: Sequence[Key | None]
    ) -> list[Key | None]:
        """Add the function's nodes to the scope's block. Returns the keys of its results."""
        require(len(inputs) <= len(function.inputs), f"it has {len(inputs)} inputs but takes {len(function.inputs)}")
        scope.opsets = {**scope.opsets, **opset_versions(function.opsets)}
        scope.attributes = {**self._attributes(function.defaults, scope), **attributes}
        scope.keys.update(itertools.zip_longest(function.inputs, inputs))
        self._read_nodes(function.nodes, scope)
        return [scope.keys.get(name) for name in function.outputs]

    @staticmethod
    def _bind_results(
        block: Block, name: str, results: Sequence[Key | None], outputs: Sequence[Key], names: Sequence[str]
    ) -> None:
        """Add the layer that hands a function's `results` on as the outputs that its node names."""
        pairs = [(result, output) for result, output, wanted in zip(results, outputs, names, strict=False) if wanted]
        sources, targets = tuple(result for result, _ in pairs), tuple(output for _, output in pairs)
        require(len(results) >= len(outputs) and None not in sources, "it lists an output that the function lacks")
        block.layers.append(Layer(name, "Identity", sources, targets, lambda _, values: list(filter(None, values))))

    def function_body(
        self, function: schema.Function, opsets: Mapping[str, int], attributes: Mapping[str, object], node: schema.Node
    ) -> Body:
        """The function by itself, for the inputs and outputs that `node` uses."""
        scope = Scope(Block(), opsets)
        inputs = [place if name else None for place, name in enumerate(_trimmed(node.inputs))]
        results = self._function(function, scope, attributes, inputs)
        self._refuse_unsupported()
        require(results and results[0] is not None, "ONNX defines no such use of it")
        # The first result fills the places of those that nobody wants.
        outputs = [
            result if name else results[0] for result, name in zip(results, _trimmed(node.outputs), strict=False)
        ]
        require(None not in outputs, "it lists an output that these inputs and attributes don't give")
        present = tuple(key for key in inputs if key is not None)
        return Body(present, tuple(outputs), scope.block.ordered(), scope.block.constants)

    def _attributes(self, attributes: Sequence[schema.Attribute], scope: Scope) -> dict[str, object]:
        values = {}
        for attribute in attributes:
            if attribute.name.startswith("__"):  # ONNX keeps these for tools' own notes
                continue
            if not attribute.refers_to:
                values[attribute.name] = value_of(attribute, self._tensors, lambda graph: self._body(graph, scope))
            elif attribute.refers_to in scope.attributes:
                values[attribute.name] = scope.attributes[attribute.refers_to]
        return values

    def _body(self, graph: schema.Graph, outer: Scope) -> Body:
        block = Block(nesting=outer.block.nesting + 1)
        require(block.nesting <= MAX_NESTING, f"control flow is nested past the limit of {MAX_NESTING}")
        scope = Scope(block, outer.opsets, {}, outer, outer.attributes, prefix=outer.prefix)
        inputs, outputs = self._graph(graph, scope)
        own = {None, *inputs, *block.constants, *(key for inner in block.layers for key in inner.outputs)}
        read = (*(key for inner in block.layers for key in inner.inputs), *outputs)
        captured = tuple(dict.fromkeys(key for key in read if key not in own))
        ranks = tuple(len(kind.shape.dims) if (kind := info.kind.tensor) and kind.shape else 0 for info in graph.inputs)
        declared = tuple(_declared(info.kind.tensor) for info in graph.outputs)
        return Body(
            tuple(inputs),
            tuple(outputs),
            block.ordered(),
            block.constants,
            captured,
            ranks,
            declared,
            is_from_file=True,
        )


def _declared(kind: schema.TensorKind | None) -> Declared:
    shape = tuple(max(dim.value, UNKNOWN) for dim in kind.shape.dims) if kind and kind.shape else None
    return Declared(shape, Storage(dtype_of(kind.element_type)) if kind and kind.element_type else None)


def _on_real_numbers(translate: Translation, builder: Builder, inputs: Sequence[Value | None]) -> Sequence[Value]:
    return translate(builder, [x and plain(builder, x) for x in inputs])


def _standard_body(
    opsets: Mapping[str, int], function: schema.Function, attributes: Mapping[str, object], node: schema.Node
) -> Body:
    """ONNX's own functions see neither the model's functions nor the user's operators."""
    return GraphReader(schema.Model(), TensorReader(None), {}).function_body(function, opsets, attributes, node)


def _with_captures(
    call: Call,
    bodies: Mapping[str, Body],
    captured: Sequence[Key],
    builder: Builder,
    inputs: Sequence[Value | None],
) -> Sequence[Value]:
    """Translate a control-flow node. Its layer's inputs are the node's own, then what the bodies capture."""
    count = len(inputs) - len(captured)
    outer = {key: value for key, value in zip(captured, inputs[count:], strict=True) if value}
    closed = {name: body.closed(outer) for name, body in bodies.items()}
    return call.with_keywords(**closed)(builder, inputs[:count])
