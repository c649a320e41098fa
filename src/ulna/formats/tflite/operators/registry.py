"""The table of operators, and the binding of an operator's inputs to its translation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from inspect import CO_VARARGS
from typing import Any, Generic, TypeAlias, TypeVar

from ulna.errors import ModelError
from ulna.formats.tflite.operators.operands import as_declared
from ulna.formats.tflite.operators.scales import effective_storage
from ulna.formats.tflite.options import Options
from ulna.formats.tflite.tensors import Tensor
from ulna.ir import Array, Storage, TensorType, Value
from ulna.ops import Builder
from ulna.records import record

AnyOptions = TypeVar("AnyOptions", covariant=True)
Function = TypeVar("Function", bound=Callable[..., Value | Sequence[Value]])


@record
class Use(Generic[AnyOptions]):
    """One use of an operator in a file."""

    kind: str
    options: AnyOptions
    outputs: Sequence[Tensor]
    intermediates: Sequence[Tensor] = ()
    updates: int = 0
    """How many variables it writes."""
    state: Sequence[Value] = ()
    """While it is translated, what it kept from the run before: see `Operator.state`."""

    @property
    def storage(self) -> Storage:
        """How the first output is stored."""
        return self.effective(self.outputs[0].storage)

    def effective(self, declared: Storage) -> Storage:
        """What LiteRT's kernel takes a tensor to be. Recurrent ones, which write variables, heed every scale."""
        return declared if self.updates else effective_storage(self.kind, declared, self.outputs[0].storage)


Plain: TypeAlias = Use[Options]
"""The use of an operator that has no options."""
FirstState: TypeAlias = Callable[[Any, Sequence[TensorType]], Sequence[Array]]
"""The first values of an operator's state, from its options and the types that the file gives its inputs."""

ON_HOST = "runs on CpuRef"


@record
class Operator:
    """`function(builder, use, *inputs)` writes the operator as core ops. Its signature says what it takes."""

    function: Callable[..., Value | Sequence[Value]]
    options: type[Options] = Options
    decode: Callable[[bytes], object] | None = None
    """Makes a custom operator's options of its bytes."""
    note: str = ""
    """What the support table says of it."""
    variables: tuple[int, ...] = ()
    """The inputs that last between runs. Their new values follow the outputs in the function's result."""
    state: FirstState | None = None
    """For an operator that keeps tensors which the file doesn't list. Their new values end the function's result."""

    def translate_with_state(
        self, use: Use[Any], kept: int, builder: Builder, inputs: Sequence[Value | None]
    ) -> list[Value]:
        """The last `kept` inputs are its state."""
        state = [x for x in inputs[-kept:] if x]
        return self.translate(replace(use, state=state), builder, inputs[:-kept])

    def translate(self, use: Use[Any], builder: Builder, inputs: Sequence[Value | None]) -> list[Value]:
        operands = [x and as_declared(builder, x, use.effective(x.storage)) for x in self._checked(inputs)]
        result = self.function(builder, use, *operands)
        results = [result] if isinstance(result, Value) else list(result)
        count = len(results) - use.updates - len(use.state)
        if count != len(use.outputs):
            raise ModelError(f"it lists {len(use.outputs)} outputs but has {count}")
        for place, output in enumerate(use.outputs):
            y = as_declared(builder, results[place], use.effective(output.storage))
            results[place] = as_declared(builder, y, output.storage)
        for place, y in zip(self.variables, results[count:], strict=False):
            if (old := inputs[place]) is None or old.type != y.type:
                raise ModelError(f"input {place} can't hold its next value, of type {y.type}")
        return results

    def _checked(self, inputs: Sequence[Value | None]) -> Sequence[Value | None]:
        """The inputs to call the function with. Its code object tells as much as `inspect.signature`, and sooner."""
        code = self.function.__code__
        named = code.co_argcount - 2  # the first two are the builder and the use
        required = named - len(self.function.__defaults__ or ())
        is_variadic = code.co_flags & CO_VARARGS
        if not is_variadic:
            if any(inputs[named:]):
                raise ModelError(f"it has {len(inputs)} inputs but takes at most {named}")
            inputs = inputs[:named]
        # A list of operands has no gaps. Recurrent layers, which have variables, check their optional ones themselves.
        needed = inputs if is_variadic and not self.variables else inputs[:required]
        if len(inputs) < required or not all(needed):
            raise ModelError("an input that it needs is missing")
        return inputs


BUILTIN: dict[str, Operator] = {}
CUSTOM: dict[str, Operator] = {}


def _registrar(table: dict[str, Operator], names: str, **details: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        table.update(dict.fromkeys(names.split(), Operator(function, **details)))
        return function

    return register


def operator(
    names: str,
    options: type[Options] = Options,
    *,
    note: str = "",
    variables: tuple[int, ...] = (),
    state: FirstState | None = None,
) -> Callable[[Function], Function]:
    """Register a function as the translation of the builtin operators in `names`, which spaces separate."""
    return _registrar(BUILTIN, names, options=options, note=note, variables=variables, state=state)


def custom_operator(
    names: str, decode: Callable[[bytes], object], *, note: str = "", state: FirstState | None = None
) -> Callable[[Function], Function]:
    return _registrar(CUSTOM, names, decode=decode, note=note, state=state)
