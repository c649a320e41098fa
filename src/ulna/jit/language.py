"""The kernel language: modules, functions, variables and structured control flow, printed as LLVM IR.

The text is written directly. `llvmlite.ir` prints the same text, but builds an object for each instruction first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Generic, TypeVar

from ulna.jit.targets import Target
from ulna.jit.values import DType, Halves, Operand, Pointer, Vec, literal, type_name
from ulna.records import record

T = TypeVar("T", Vec, Pointer)


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.functions: dict[str, Function] = {}
        self.declarations: dict[str, str] = {}
        self._globals: list[str] = []

    def function(self, name: str, *, allow_fma: bool = False) -> Function:
        self.functions[name] = Function(self, name, allow_fma)
        return self.functions[name]

    def private_function(self, name: str) -> Function:
        function = self.function(name)
        function.exported = False
        return function

    def data(self, name: str, contents: bytes) -> None:
        """Read-only bytes, on a cache line's edge."""
        escaped = ("\\" + contents.hex("\\")) if contents else ""
        self._globals.append(f'@{name} = internal constant [{len(contents)} x i8] c"{escaped}", align 64')

    def __str__(self) -> str:
        declarations = [text for name, text in self.declarations.items() if name not in self.functions]
        # Apple's ABI has each function that calls another keep a frame record, which its profilers walk.
        frames = '"frame-pointer"="non-leaf"' if "apple" in self.target.triple else ""
        attributes = f"attributes #0 = {{ nounwind {frames} {self.target.attributes} }}"
        header = f'target triple = "{self.target.triple}"'
        return "\n".join([header, *self._globals, *declarations, *map(str, self.functions.values()), attributes])


@record
class Variable(Generic[T]):
    """A value that changes as a loop goes round. It lives in a register."""

    slot: Pointer
    like: T

    def get(self) -> T:
        return replace(self.like, ref=self.slot.function.assign(f"load {self.like.type}, {self.slot}"))

    def set(self, value: T) -> None:
        assert value.type == self.like.type, f"a variable of {self.like.type} is set to {value.type}"
        self.slot.function.emit(f"store {value}, {self.slot}")


class Function:
    """Code is appended in the order in which it runs. Parameters are declared by asking for them."""

    def __init__(self, module: Module, name: str, allow_fma: bool) -> None:
        self.module = module
        self.target = module.target
        self.name = name
        self.allow_fma = allow_fma
        """Whether a multiplication and an addition may become one fused instruction."""
        self.exported = True
        self.attributes = ""
        self._result = "void"
        self._parameters: list[str] = []
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def __str__(self) -> str:
        linkage = "" if self.exported else "internal "
        header = f"define {linkage}{self._result} @{self.name}({', '.join(self._parameters)}) #0 {self.attributes} {{"
        return "\n".join([header, *self._slots, *self._lines, "unreachable", "}"])

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def emit(self, instruction: str) -> None:
        self._lines.append(instruction)

    def assign(self, instruction: str) -> str:
        self._count += 1
        self._lines.append(f"%v{self._count} = {instruction}")
        return f"%v{self._count}"

    # Values

    def parameter(self, dtype: DType) -> Vec:
        value = Vec(self, dtype, 1, self._fresh("%p"))
        self._parameters.append(str(value))
        return value

    def pointers(self, count: int) -> list[Pointer]:
        """The next `count` parameters, which are pointers."""
        pointers = [Pointer(self, self._fresh("%p")) for _ in range(count)]
        self._parameters += map(str, pointers)
        return pointers

    def constant(self, value: float, dtype: DType) -> Vec:
        return Vec(self, dtype, 1, literal(value, dtype))

    def constants(self, values: Sequence[float], dtype: DType) -> Vec:
        if len(values) == 1:
            return self.constant(values[0], dtype)
        return Vec(self, dtype, len(values), f"<{', '.join(str(self.constant(n, dtype)) for n in values)}>")

    def index(self, value: Vec | int) -> Vec:
        """`value` as an integer as wide as a pointer."""
        return value.cast(self.target.index) if isinstance(value, Vec) else self.constant(value, self.target.index)

    def symbol(self, name: str) -> Pointer:
        """The address of a function or global of this module."""
        return Pointer(self, f"@{name}")

    @property
    def null(self) -> Pointer:
        return Pointer(self, "null")

    def stack(self, size: int, alignment: int = 16) -> Pointer:
        return self._slot(f"[{size} x i8], align {alignment}")

    def _slot(self, kind: str) -> Pointer:
        pointer = Pointer(self, self._fresh("%s"))
        self._slots.append(f"{pointer.ref} = alloca {kind}")
        return pointer

    def variable(self, initial: T) -> Variable[T]:
        variable = Variable(self._slot(initial.type), initial)
        variable.set(initial)
        return variable

    # Calls

    def _call(self, callee: str | Pointer, result: str, operands: Sequence[Operand]) -> str:
        if isinstance(callee, str):
            types = ", ".join(operand.type for operand in operands)
            self.module.declarations.setdefault(callee, f"declare {result} @{callee}({types})")
            callee = self.symbol(callee)
        return f"call {result} {callee.ref}({', '.join(map(str, operands))})"

    def call(self, callee: str | Pointer, operands: Sequence[Operand], dtype: DType, lanes: int = 1) -> Vec:
        return Vec(self, dtype, lanes, self.assign(self._call(callee, type_name(dtype, lanes), operands)))

    def call_for_halves(self, callee: str, operands: Sequence[Halves]) -> Halves:
        return replace(operands[0], ref=self.assign(self._call(callee, operands[0].type, operands)))

    def call_for_pointer(self, callee: str | Pointer, operands: Sequence[Operand]) -> Pointer:
        return Pointer(self, self.assign(self._call(callee, "ptr", operands)))

    def run(self, callee: str | Pointer, operands: Sequence[Operand]) -> None:
        """Call for the effect alone."""
        self.emit(self._call(callee, "void", operands))

    # Control flow

    def _end_block(self, terminator: str, label: str | None = None) -> None:
        self.emit(f"{terminator}\n{label or self._fresh('dead')}:")

    def leave(self, result: Operand | None = None) -> None:
        self._result = result.type if result else "void"
        self._end_block(f"ret {result or 'void'}")

    @contextmanager
    def when(self, condition: Vec) -> Iterator[None]:
        then, after = self._fresh("then"), self._fresh("after")
        self._end_block(f"br {condition}, label %{then}, label %{after}", then)
        yield
        self._end_block(f"br label %{after}", after)

    @contextmanager
    def forever(self) -> Iterator[Callable[[Vec], None]]:
        """A loop, and a function that leaves it if a condition holds."""
        top, after = self._fresh("loop"), self._fresh("after")

        def stop_if(condition: Vec) -> None:
            onward = self._fresh("onward")
            self._end_block(f"br {condition}, label %{after}, label %{onward}", onward)

        self._end_block(f"br label %{top}", top)
        yield stop_if
        self._end_block(f"br label %{top}", after)

    @contextmanager
    def loop(self, stop: Vec | int, *, start: Vec | int = 0, step: Vec | int = 1) -> Iterator[Vec]:
        """Count from `start` while below `stop`. The body runs at least once."""
        if not (isinstance(stop, Vec) or isinstance(start, Vec) or isinstance(step, Vec)) and start + step >= stop:
            yield self.index(start)
            return
        counter = self.variable(self.index(start))
        with self.forever() as stop_if:
            current = counter.get()
            yield current
            following = current + step
            counter.set(following)
            stop_if(following >= stop)
