"""A subgraph's operators as layers. Resource handles are followed here, so that layers see only variables."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NoReturn, TypeAlias, TypeVar

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.tflite import options as o
from ulna.formats.tflite import schema
from ulna.formats.tflite.attributes import keywords
from ulna.formats.tflite.control import Body, Branch, Composite, Loop
from ulna.formats.tflite.list_writes import with_list_writes
from ulna.formats.tflite.operators import BUILTIN, CUSTOM, Operator, Use
from ulna.formats.tflite.operators.operands import as_declared
from ulna.formats.tflite.refusals import refusal
from ulna.formats.tflite.tensors import Buffers, Tensor, item
from ulna.frontend import CustomOp, Key, Layer, Translation
from ulna.frontend.custom import CustomCall
from ulna.frontend.names import Names
from ulna.ir import Array, Storage, TensorType, Value
from ulna.limits import MAX_NESTING, MAX_NODES
from ulna.ops import Builder, ValueNeeded, constant
from ulna.ops.checks import require

AnyOptions = TypeVar("AnyOptions", bound=o.Options)
Handles: TypeAlias = tuple[Key | None, ...]
"""For each of a list of tensors, the variable that it is a handle to."""
Caller: TypeAlias = Callable[..., Composite | Branch | Loop]
Parts: TypeAlias = tuple[Iterable[Key | None], Iterable[Key], Translation]
"""A layer's inputs, outputs and translation."""


class Source:
    """What a file's subgraphs share."""

    def __init__(self, data: bytes, model: schema.Model, custom_ops: Mapping[str, CustomOp], is_exact: bool) -> None:
        self.model, self.buffers, self.custom_ops = model, Buffers(data, model), custom_ops
        self.is_exact = is_exact
        """Whether quantized operators must give the bits of the reference kernels."""
        self.state: dict[Key, Value] = {}
        """The first value of every variable."""
        self.refusals: dict[str, str] = {}
        """For each operator that is lacking, why."""
        self.layer_names = Names()
        self._subgraphs: dict[tuple[int, Handles], SubgraphReader] = {}
        self._callers: list[int] = []
        self._initializers: set[int] = set()
        self._size = 0

    def subgraph(self, index: int, handles: Handles = ()) -> SubgraphReader:
        """The subgraph, when it is given these handles as inputs."""
        handles = handles if any(handles) else ()
        if (index, handles) not in self._subgraphs:
            require(index not in self._callers, "the file is damaged: a subgraph calls itself")
            require(len(self._callers) <= MAX_NESTING, f"control flow is nested past the limit of {MAX_NESTING}")
            table = item(self.model.subgraphs, index, "subgraph")
            self.count(max(len(table.operators), len(table.tensors) // 8))
            self._callers.append(index)
            try:
                self._subgraphs[index, handles] = SubgraphReader(self, index, table, handles)
            finally:
                self._callers.pop()
        return self._subgraphs[index, handles]

    def count(self, layers: int) -> None:
        """Note work that is worth this many layers."""
        self._size += layers
        require(self._size <= MAX_NODES, f"the model is past the limit of {MAX_NODES:,} layers")

    def initialize(self, index: int) -> None:
        """Fold the subgraph that CALL_ONCE names into the variables' first values."""
        if index in self._initializers:
            return
        body, builder = self.subgraph(index).body, Builder()
        builder.budget.max_unrolled_layers = math.inf
        self._initializers.add(index)
        try:
            values = body.call(builder, [self.state[key] for key in body.state], body.state)
            for key, value in zip(body.state, values[len(body.outputs) :], strict=True):
                if value.constant is None:
                    raise ValueNeeded(value)
                self.state[key] = value
        except ValueNeeded:
            raise UnsupportedError(
                "a variable's first value can't be computed: it needs a loop or long work, or it fails"
            ) from None


class SubgraphReader:
    """A tensor's key is its index. A variable's is a tuple, which is the same in every subgraph."""

    def __init__(self, source: Source, index: int, table: schema.SubGraph, handles: Handles) -> None:
        self.table, self._source, self._index = table, source, index
        self._tensors = [Tensor(tensor, source.buffers, table.tensors) for tensor in table.tensors]
        self._given = set(table.inputs)
        self._handles = {i: key for i, key in zip(table.inputs, handles, strict=False) if key}
        self._constants: dict[Key, Value] = {}
        self._state: dict[Key, None] = {}
        self._variables = {i for i, tensor in enumerate(table.tensors) if tensor.is_variable} - self._given
        self._dequantized: dict[int, Tensor] = {}
        """For each result of dequantizing a constant, that constant."""
        layers = [layer for operator in table.operators if (layer := self._layer(operator))]
        self.output_handles = self._handles_of(table.outputs)
        inputs = tuple(self._without_handles(table.inputs))
        storages = tuple(self.tensor(i).storage for i in inputs)
        outputs = tuple(map(self._read, self._without_handles(table.outputs)))
        is_main = index == 0
        if not is_main and any(layer.kind == "SLICE" for layer in layers):
            plain = {i for op in table.operators if _has_default_options(op) for i in op.outputs[:1]}
            layers = with_list_writes(layers, self._constants, outputs, plain)
        self.body = Body(inputs, outputs, tuple(layers), self._constants, storages, tuple(self._state))
        self.tensor_names: dict[Key, str] = {i: tensor.name for i, tensor in enumerate(self._tensors) if tensor.name}

    def tensor(self, index: int) -> Tensor:
        return item(self._tensors, index, "tensor")

    def key(self, index: int) -> Key:
        return ("variable", self._index, index) if index in self._variables else index

    def _read(self, index: int) -> Key:
        """The key of a tensor that is about to be read, with its first value noted if it has one."""
        key, tensor = self.key(index), self.tensor(index)
        if key != index:
            self._use(key, tensor)
        elif index not in self._given and (tensor.is_constant or 0 in tensor.shape):
            self._constants[key] = tensor.value
        return key

    def _use(self, variable: Key, declared: Tensor) -> None:
        if variable not in self._source.state:
            self._source.state[variable] = declared.zeros()
        self._state[variable] = None

    def _inputs(self, indices: Iterable[int]) -> list[Key | None]:
        return [None if index == -1 else self._read(index) for index in indices]

    def _outputs(self, indices: Iterable[int]) -> list[Key]:
        return [self._read(index) if index in self._variables else index for index in indices]

    def _without_handles(self, indices: Iterable[int]) -> list[int]:
        return [index for index in indices if index not in self._handles]

    def _handles_of(self, indices: Iterable[int]) -> Handles:
        return tuple(self._handles.get(index) for index in indices)

    def _layer(self, operator: schema.Operator) -> Layer | None:
        """`None` if reading the operator does all its work. One that Ulna lacks becomes a layer that raises."""
        source = self._source
        code = item(source.model.operator_codes, operator.opcode_index, "operator code")
        builtin, kind = code.builtin_name, code.operator_name
        known = CUSTOM if builtin == "CUSTOM" else BUILTIN
        # A user's function replaces one of Ulna's custom operators, but never a builtin one.
        is_supplied = kind in source.custom_ops and (builtin == "CUSTOM" or kind not in BUILTIN)
        name = source.layer_names.take(next((self.tensor(i).name for i in operator.outputs[:1]), "") or kind)
        try:
            if builtin in STRUCTURAL:
                parts = STRUCTURAL[builtin](self, operator)
            elif is_supplied:
                parts = self._supplied(operator, kind)
            elif kind in known:
                parts = self._ordinary(operator, kind, known[kind])
            else:
                source.refusals.setdefault(kind, f"layer {name!r}: {refusal(kind)}")
                parts = (), operator.outputs, partial(_refuse, refusal(kind))
        except UnsupportedError as error:
            source.refusals.setdefault(str(error), f"layer {name!r} ({kind}): {error}")
            parts = (), operator.outputs, partial(_refuse, str(error))
        except ModelError as error:
            raise ModelError(f"layer {name!r} ({kind}): {error}") from None
        if parts is None:
            return None
        inputs, outputs, translate = parts
        return Layer(name, kind, tuple(inputs), tuple(outputs), translate)

    def _ordinary(self, table: schema.Operator, kind: str, operator: Operator) -> Parts:
        options = operator.decode(self._custom_options(table)) if operator.decode else _options(table, operator.options)
        require(table.outputs, "it has no outputs")
        variables = [table.inputs[place] for place in operator.variables if place < len(table.inputs)]
        outputs, intermediates = ([*map(self.tensor, indices)] for indices in (table.outputs, table.intermediates))
        if kind == "DEQUANTIZE" and table.inputs and (stored := self.tensor(table.inputs[0])).is_constant:
            self._dequantized[table.outputs[0]] = stored
            self._variables.discard(table.outputs[0])
        for index in self._dequantized.keys() & variables:
            self._promote(index)
        use = Use(kind, options, outputs, intermediates, len(variables))
        if self._source.is_exact:
            from ulna.formats.tflite.exact import exact_form

            operator = exact_form(operator, use, [self.tensor(index) for index in table.inputs if index != -1])
        read, written = self._inputs(table.inputs), self._outputs([*table.outputs, *variables])
        if operator.state and (kept := self._own_state(table, partial(operator.state, options))):
            return [*read, *kept], [*written, *kept], partial(operator.translate_with_state, use, len(kept))
        return read, written, partial(operator.translate, use)

    def _own_state(self, table: schema.Operator, first: Callable[[Sequence[TensorType]], Sequence[Array]]) -> list[Key]:
        """The keys of the variables that only this operator sees."""
        require(table.inputs, "an input that it needs is missing")
        declared = [TensorType(tensor.shape, tensor.storage) for tensor in map(self.tensor, table.inputs)]
        keys: list[Key] = []
        for array in first(declared):
            self._source.buffers.expand(array.nbytes)
            keys.append(key := ("operator", self._index, table.outputs[0], len(keys)))
            self._source.state.setdefault(key, constant(array.copy()))
            self._state[key] = None
        return keys

    def _promote(self, index: int) -> None:
        """An fp16 model's recurrent state is a dequantized constant. LiteRT computes it once, so it is a variable."""
        self._variables.add(index)
        first = Builder().convert(self._dequantized[index].value, self.tensor(index).storage)
        self._source.state.setdefault(self.key(index), first)

    def _supplied(self, table: schema.Operator, kind: str) -> Parts:
        results = [self.tensor(index).declared for index in table.outputs]
        call = CustomCall(kind, self._source.custom_ops[kind], keywords(self._custom_options(table)), results)
        return self._inputs(table.inputs), self._outputs(table.outputs), call

    def _custom_options(self, table: schema.Operator) -> bytes:
        offset, size = table.large_custom_options_offset, table.large_custom_options_size
        return self._source.buffers.inside_or_after(table.custom_options, offset, size).tobytes()

    def _variable(self, table: schema.Operator, inputs: int, outputs: int) -> Key:
        fits = (len(table.inputs), len(table.outputs)) == (inputs, outputs) and table.inputs[0] in self._handles
        require(fits, "it needs a handle from VAR_HANDLE, and one tensor")
        return self._handles[table.inputs[0]]

    def var_handle(self, table: schema.Operator) -> None:
        p = _options(table, o.VarHandleOptions)
        self._handles.update(dict.fromkeys(table.outputs, ("resource", p.container, p.shared_name)))

    def read_variable(self, table: schema.Operator) -> Parts:
        variable, declared = self._variable(table, 1, 1), self.tensor(table.outputs[0])
        self._use(variable, declared)
        return [variable], self._outputs(table.outputs), partial(_read_variable, declared.storage)

    def assign_variable(self, table: schema.Operator) -> Parts:
        variable = self._variable(table, 2, 0)
        self._use(variable, self.tensor(table.inputs[1]))
        return [variable, self._read(table.inputs[1])], [variable], _assign_variable

    def call_once(self, table: schema.Operator) -> None:
        self._source.initialize(_options(table, o.CallOnceOptions).init_subgraph_index)

    def branch(self, table: schema.Operator) -> Parts:
        p = _options(table, o.IfOptions)
        return self._call(Branch, table, table.inputs[1:], p.then_subgraph_index, p.else_subgraph_index)

    def loop(self, table: schema.Operator) -> Parts:
        p = _options(table, o.WhileOptions)
        return self._call(Loop, table, table.inputs, p.cond_subgraph_index, p.body_subgraph_index)

    def composite(self, table: schema.Operator) -> Parts:
        options = table.builtin_options_2
        if options is None or table.builtin_options_2_type != schema.COMPOSITE_OPTIONS:
            raise ModelError("it names no subgraph")
        index = options.viewed_as(schema.StableHLOCompositeOptions).decomposition_subgraph_index
        return self._call(Composite, table, table.inputs, index)

    def _call(self, kind: Caller, table: schema.Operator, arguments: Sequence[int], *indices: int) -> Parts:
        called = [self._source.subgraph(index, self._handles_of(arguments)) for index in indices]
        given = called[-1].output_handles
        expected = self._handles_of(arguments) if kind is Loop else called[0].output_handles
        if any((*expected, *given)) and expected != given:
            raise UnsupportedError("a choice among variables while the model runs is not supported")
        self._handles.update((i, key) for i, key in zip(table.outputs, expected, strict=False) if key)
        state = dict.fromkeys(key for graph in called for key in graph.body.state)
        self._source.count(len(state) // 64)
        self._state.update(state)
        outputs = self._without_handles(table.outputs)
        call = kind(*(graph.body for graph in called), tuple(state), tuple(self.tensor(i).storage for i in outputs))
        return (
            [*self._inputs(self._without_handles(table.inputs)), *state],
            [*self._outputs(outputs), *state],
            call.translate,
        )


STRUCTURAL: dict[str, Callable[[SubgraphReader, schema.Operator], Parts | None]] = {
    "VAR_HANDLE": SubgraphReader.var_handle,
    "READ_VARIABLE": SubgraphReader.read_variable,
    "ASSIGN_VARIABLE": SubgraphReader.assign_variable,
    "CALL_ONCE": SubgraphReader.call_once,
    "IF": SubgraphReader.branch,
    "WHILE": SubgraphReader.loop,
    "STABLEHLO_COMPOSITE": SubgraphReader.composite,
}
"""The operators that concern subgraphs and variables, rather than tensors alone."""


def _options(table: schema.Operator, kind: type[AnyOptions]) -> AnyOptions:
    """As in LiteRT, a table of another operator's type counts as absent."""
    if not kind.tag or table.builtin_options_type != kind.tag or table.builtin_options is None:
        return kind()
    options = table.builtin_options.viewed_as(kind)
    if unknown := options.unknown_slots():
        raise UnsupportedError(f"its {kind.__name__} set field {unknown[0]}, which is not supported")
    return options


def _has_default_options(table: schema.Operator) -> bool:
    joining, adding = _options(table, o.ConcatenationOptions), _options(table, o.AddOptions)
    return not (joining.axis or joining.fused_activation_function or adding.fused_activation_function)


def _refuse(reason: str, b: Builder, inputs: Sequence[Value | None]) -> NoReturn:
    raise UnsupportedError(reason)


def _read_variable(storage: Storage, b: Builder, inputs: Sequence[Value | None]) -> list[Value]:
    return [as_declared(b, value, storage) for value in inputs if value]


def _assign_variable(b: Builder, inputs: Sequence[Value | None]) -> list[Value]:
    old, new = (value for value in inputs if value)
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        raise UnsupportedError(f"a variable can't change its type from {old.type} to {new.type}")
    return [as_declared(b, new, old.storage)]
