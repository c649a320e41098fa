"""Operators that ONNX defines as functions of other operators. Their bodies come from the `onnx` package."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ulna.errors import ModelError, UnsupportedError
from ulna.extents import is_free, pinned
from ulna.formats.onnx import schema, wire
from ulna.formats.onnx.body import Body
from ulna.formats.onnx.tensors import code_of
from ulna.ir import DType, Shape, Value
from ulna.ops import Builder
from ulna.ops.checks import require

_OpSchema: TypeAlias = Any
"""`onnx.defs.OpSchema`, whose type stubs lack its function bodies."""
_Types: TypeAlias = tuple[tuple[DType, tuple[int | None, ...]] | None, ...]

_NEEDS_SEQUENCES_OR_GRAPHS = {"SequenceMap", "FlexAttention"}


def definition(name: str, domain: str, opset: int) -> _OpSchema | None:
    """The operator's schema, if it has a body that can run here."""
    from onnx import defs

    if name in _NEEDS_SEQUENCES_OR_GRAPHS:
        return None
    if not domain and opset > (known := defs.onnx_opset_version()):  # an older body may give other answers
        raise UnsupportedError(f"{name} at opset {opset} needs a newer `onnx` package; this one ends at opset {known}")
    if not defs.has(name, domain):
        return None
    newest: _OpSchema = defs.get_schema(name, domain)
    has_own = 0 < opset < 2**31 and defs.has(name, opset, domain)
    found: _OpSchema = defs.get_schema(name, opset, domain) if has_own else newest
    # The bodies of a few old operators were written only for their later versions.
    return next((s for s in (found, newest) if s.has_function or s.has_context_dependent_function), None)


def _rank_only(shape: Shape) -> tuple[int | None, ...]:
    return (None,) * len(shape)


def _fixed_extents(shape: Shape) -> tuple[int | None, ...]:
    return tuple(None if is_free(n) else int(n) for n in shape)


@dataclass
class Expansion:
    """The translation of one node. A body may depend on the types of the inputs, so it is read when they are known."""

    operator: _OpSchema
    node: schema.Node
    attributes: Mapping[str, object]
    opset: int
    read: Callable[[schema.Function, Mapping[str, object], schema.Node], Body]
    """Reads a function, given its attributes and the node that calls it."""
    _bodies: dict[_Types, Body | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        declared, inputs = self.operator.attributes, self.node.inputs
        if unknown := self.attributes.keys() - declared.keys():
            raise UnsupportedError(f"the attribute {min(unknown)!r} is not supported")
        for name in declared.keys() - self.attributes.keys():
            require(not declared[name].required, f"the attribute {name!r} is missing")
        needed = self.operator.min_input
        require(len(inputs) >= needed and all(inputs[:needed]), "an input that it needs is missing")
        require(len(inputs) <= self.operator.max_input, "it lists too many inputs")
        require(len(self.node.outputs) <= self.operator.max_output, "it lists too many outputs")

    def __call__(self, builder: Builder, inputs: Sequence[Value | None]) -> Sequence[Value]:
        # Most bodies serve every shape. A few need some of the extents, which should not be the free ones.
        for shown in (_rank_only, _fixed_extents, pinned):
            types = tuple((x.storage.real_dtype, shown(x.shape)) if x else None for x in inputs)
            if types not in self._bodies:
                self._bodies[types] = self._body(types)
            if body := self._bodies[types]:
                return body(builder, [x for x in inputs if x])
        raise ModelError("ONNX defines no such use of it: check its attributes and the types of its inputs")

    def _body(self, types: _Types) -> Body | None:
        from onnx import TypeProto, helper

        operator, node = self.operator, self.node
        call = helper.make_node(node.op_type, node.inputs, node.outputs, domain=operator.domain)
        attributes = {}
        try:
            for name, declared in operator.attributes.items():
                if name in self.attributes:
                    value = self.attributes[name]
                    value = float(value) if declared.type.name == "FLOAT" and isinstance(value, int) else value
                    call.attribute.append(helper.make_attribute(name, value, attr_type=int(declared.type)))
                    attributes[name] = value
            if operator.has_function:
                body = operator.get_function_with_opset_version(self._version(operator.function_opset_versions))
            else:
                kinds = [helper.make_tensor_type_proto(code_of(t[0]), t[1]) if t else TypeProto() for t in types]
                body = operator.get_context_dependent_function_with_opset_version(
                    self._version(operator.context_dependent_function_opset_versions),
                    call.SerializeToString(),
                    [kind.SerializeToString() for kind in kinds],
                )
        except Exception as error:  # the binding raises types of its own
            raise ModelError(f"ONNX defines no such use of it: {error}") from None
        function = wire.decode(schema.Function, body)
        if not function.nodes:
            return None
        defaults = (a.default_value.SerializeToString() for a in operator.attributes.values() if a.default_value.name)
        function.defaults = [wire.decode(schema.Attribute, default) for default in defaults]
        return self.read(function, attributes, node)

    def _version(self, written_for: Sequence[int]) -> int:
        return max((version for version in written_for if version <= self.opset), default=min(written_for))
