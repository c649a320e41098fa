"""The calling convention of kernels.

A kernel declares its arguments once, in its `layout`. The lowering passes them by name and the emitter reads them by
name, so only this module knows where each lies. For `{"x": ADDRESS, "strides": [NUMBER] * 2}` the words are

    x's base | x's offset | strides[0] | strides[1] | parameters...

Parameters are the scalars of a fused expression. They come last, and are read by position.
"""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Protocol, TypeAlias

from ulna.jit.language import Module
from ulna.jit.values import I32, DType, Pointer, Vec
from ulna.native.loader import Routine
from ulna.native.steps import JUMP, WORD
from ulna.records import record


class Kind(Enum):
    NUMBER = "an integer as wide as a pointer"
    ADDRESS = "an address"
    SCALAR = "a scalar of the kernel's own type"


NUMBER, ADDRESS, SCALAR = Kind.NUMBER, Kind.ADDRESS, Kind.SCALAR

Layout: TypeAlias = Mapping[str, Kind | Sequence[Kind]]
"""Each argument's name, and its kind or a list of kinds."""


class StepRoutine(Routine, Protocol):
    """A routine that a row of the step table can call."""

    @property
    def layout(self) -> Layout: ...


class Kernel:
    """The start of a kernel's code: its range of items, and its arguments."""

    def __init__(self, module: Module, name: str, layout: Layout, allow_fma: bool = False) -> None:
        self.function = function = module.function(name, allow_fma=allow_fma)
        self._words, self.bases = function.pointers(2)
        self.begin, self.end = function.parameter(module.target.index), function.parameter(module.target.index)
        self._offsets: dict[tuple[str, Kind], list[int]] = {}
        self._numbers: dict[int, Vec] = {}
        self._addresses: dict[int, Pointer] = {}
        self._parameters = 0
        for argument, kinds in layout.items():
            for kind in [kinds] if isinstance(kinds, Kind) else kinds:
                self._offsets.setdefault((argument, kind), []).append(self._parameters)
                self._parameters += 2 * WORD if kind is ADDRESS else WORD

    def _number_at(self, offset: int) -> Vec:
        if offset in self._numbers:
            return self._numbers[offset]
        return (self._words + offset).load(self.function.target.index)

    def _address_at(self, offset: int) -> Pointer:
        if offset in self._addresses:
            return self._addresses[offset]
        base = self.bases + self._number_at(offset) * self.function.target.index.itemsize
        return base.load_pointer() + self._number_at(offset + WORD)

    def load_arguments(self) -> None:
        """Load them all here. Otherwise each is loaded where it is asked for, even if that is inside a loop."""
        for (_, kind), offsets in self._offsets.items():
            if kind is NUMBER:
                self._numbers |= {offset: self._number_at(offset) for offset in offsets}
            elif kind is ADDRESS:
                self._addresses |= {offset: self._address_at(offset) for offset in offsets}

    def numbers(self, name: str) -> list[Vec]:
        return [self._number_at(offset) for offset in self._offsets[name, NUMBER]]

    def addresses(self, name: str) -> list[Pointer]:
        return [self._address_at(offset) for offset in self._offsets[name, ADDRESS]]

    def number(self, name: str) -> Vec:
        (number,) = self.numbers(name)
        return number

    def address(self, name: str) -> Pointer:
        (address,) = self.addresses(name)
        return address

    def scalar(self, name: str, dtype: DType) -> Vec:
        (offset,) = self._offsets[name, SCALAR]
        return (self._words + offset).load(dtype)

    def parameters_from(self, position: int) -> Pointer:
        return self._words + (self._parameters + position * WORD)

    def parameter(self, position: int, dtype: DType) -> Vec:
        return self.parameters_from(position).load(dtype)

    def finish(self, status: int = 0) -> None:
        self.function.leave(self.function.constant(status, I32))


@record
class Jump:
    @property
    def layout(self) -> Layout:
        return {}

    def emit(self, module: Module, name: str) -> None:
        Kernel(module, name, self.layout).finish(JUMP)
