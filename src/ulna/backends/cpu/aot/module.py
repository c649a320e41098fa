"""A module that becomes an object file for somebody else's linker."""

from collections.abc import Sequence
from ctypes import Structure
from dataclasses import replace
from typing import TypeAlias

from ulna.jit.language import Function, Module
from ulna.jit.targets import Target
from ulna.jit.values import Pointer, Vec, type_name
from ulna.memory import ALIGNMENT
from ulna.native.errata import to_object_file
from ulna.native.loader import Routine

Word: TypeAlias = int | str
"""A number, or a symbol that stands for its address."""

INIT, RUN, EXPLAIN = "model.init", "model.run", "model.explain"
"""A library's symbols for those of its descriptor's functions that its delegate calls too."""

_BRANCH_PROTECTION = '"branch-target-enforcement" "sign-return-address"="non-leaf" "sign-return-address-key"="a_key"'


def _conventions(target: Target) -> tuple[str, tuple[str, ...]]:
    """The function attributes and module flags that a system expects of an object.

    Under Linux they are for BTI, PAC and GCS, or for CET, whose instructions older CPUs ignore. A linker turns these
    protections off for the whole program if one object lacks the note that the flags make.
    """
    if "windows" in target.triple:  # there, every function must say how its frame is unwound
        return "uwtable", ()
    if "linux" not in target.triple or target.triple.startswith("armv7"):
        return "", ()
    if target.triple.startswith("x86"):
        return "", ("cf-protection-branch", "cf-protection-return")
    return _BRANCH_PROTECTION, ("branch-target-enforcement", "sign-return-address", "guarded-control-stack")


class ObjectModule(Module):
    """Its own symbols have a dot in their names, so they never meet those of C."""

    def __init__(self, target: Target) -> None:
        attributes, self._flags = _conventions(target)
        super().__init__(replace(target, attributes=f"{target.attributes} {attributes}"))
        self.pointer_bytes = target.index.itemsize
        self._literals: dict[bytes, str] = {}
        self._routines: dict[Routine, str] = {}

    def routine(self, routine: Routine) -> str:
        """The symbol of a routine, which is emitted on first use."""
        if routine not in self._routines:
            symbol = self._routines[routine] = f"{type(routine).__name__}.{len(self._routines)}"
            routine.emit(self, symbol)
            self.functions[symbol].exported = False
        return self._routines[routine]

    def literal(self, contents: bytes) -> str:
        """The symbol of read-only bytes. Equal ones are stored once."""
        if contents not in self._literals:
            self._literals[contents] = f"literal.{len(self._literals)}"
            self.data(self._literals[contents], contents)
        return self._literals[contents]

    def string(self, text: str) -> str:
        return self.literal(text.encode(errors="replace") + b"\0")

    def zeros(self, name: str, size: int) -> str:
        """Writable memory, which takes no room in the file."""
        self._globals.append(f"@{name} = internal global [{size} x i8] zeroinitializer, align {ALIGNMENT}")
        return name

    def words(self, words: Sequence[Word], exported_as: str | None = None) -> str:
        """The symbol of a read-only array of words."""
        name, index = exported_as or f"words.{len(self._globals)}", type_name(self.target.index)
        items = (f"ptr @{word}" if isinstance(word, str) else f"ptr inttoptr ({index} {word} to ptr)" for word in words)
        linkage = "" if exported_as else "internal "
        self._globals.append(f"@{name} = {linkage}constant [{len(words)} x ptr] [{', '.join(items)}]")
        return name

    def imported(self, name: str) -> str:
        """Data that another object of the same library defines."""
        self._globals.append(f"@{name} = external hidden constant i8")
        return name

    def compiled(self) -> bytes:
        flags = [f'!{{i32 8, !"{flag}", i32 1}}' for flag in self._flags]
        metadata = [f"!{number} = {flag}" for number, flag in enumerate(flags)]
        listed = f"!llvm.module.flags = !{{{', '.join(f'!{number}' for number in range(len(flags)))}}}"
        return to_object_file("\n".join([str(self), *metadata, listed]), self.target)


def in_field_order(struct: type[Structure], **words: Word) -> list[Word]:
    return [words[field[0]] for field in struct._fields_]


def element(function: Function, array: Pointer, index: Vec | int) -> Pointer:
    """The address of one of an array of words."""
    return array + index * function.target.index.itemsize


def copy_bytes(function: Function, destination: Pointer, source: Pointer, size: int) -> None:
    if size:
        function.run("memcpy", [destination, source, function.index(size)])
