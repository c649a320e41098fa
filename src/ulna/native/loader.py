"""From routines to addresses.

LLVM takes milliseconds for each kernel, and a model has dozens. But a routine is a small frozen description, which
layers, models and processes have in common, so its code is looked for in the cheapest place first:

    routine, target --> in this process?  --no-->  in the disk cache?  --no-->  emit IR, compile, write to the cache
                              |                           |                                   |
                            Code  <-------------------- link  <-------------------------------+

The cache's key is also the function's symbol: a hash of the routine's `repr`, the target and Ulna's own source.
The routines of one call are linked into one image, which is unmapped when the last of their `Code`s has gone.
"""

import hashlib
import os
from collections.abc import Sequence
from typing import Protocol
from weakref import WeakValueDictionary

from ulna.jit.cache import DiskCache
from ulna.jit.fingerprint import fingerprint
from ulna.jit.language import Module
from ulna.jit.lock import LOCK
from ulna.jit.targets import Target
from ulna.native.linker import Image
from ulna.records import record


class Routine(Protocol):
    """A frozen description of a function. Its code depends only on its `repr` and the target."""

    def emit(self, module: Module, name: str) -> None: ...


@record
class Code:
    """A function in memory, which stays there for as long as this object lives."""

    address: int
    size: int
    image: Image


_loaded: WeakValueDictionary[tuple[Routine, Target], Code] = WeakValueDictionary()


def _symbol(routine: Routine, target: Target) -> str:
    description = repr((routine, target.name, target.triple, target.features))
    key = hashlib.sha256(fingerprint() + description.encode()).hexdigest()
    return f"{type(routine).__name__}_{key[:32]}"


def source(routine: Routine, target: Target, name: str = "routine") -> str:
    module = Module(target)
    routine.emit(module, name)
    return str(module)


def _object(routine: Routine, target: Target, symbol: str, disk: DiskCache) -> bytes:
    code = None if os.environ.get("ULNA_DEBUG") else disk.read(symbol)
    if code is None:
        from ulna.jit import compiler  # LLVM is loaded only when there is something to compile

        module = Module(target)
        routine.emit(module, symbol)
        code = compiler.to_object(str(module), target)
        disk.write(symbol, code)
    return code


def load(routines: Sequence[Routine], target: Target) -> list[Code]:
    """Raises `UnsupportedError` if this process can't link the code, or may not run it."""
    with LOCK:
        found = {routine: _loaded.get((routine, target)) for routine in routines}
        codes = {routine: code for routine, code in found.items() if code}
        if symbols := {routine: _symbol(routine, target) for routine in found if routine not in codes}:
            disk = DiskCache()
            objects = {routine: _object(routine, target, symbol, disk) for routine, symbol in symbols.items()}
            image = Image(list(objects.values()))
            for routine, symbol in symbols.items():
                codes[routine] = _loaded[routine, target] = Code(image.addresses[symbol], len(objects[routine]), image)
        return [codes[routine] for routine in routines]
