"""A mode of CpuAcc in which a kernel that touches a byte it doesn't own crashes, and stale memory is poison.

Every input, output, constant and working buffer gets a mapping of its own, flush against a page that can't be
touched. Runs take turns between the page after the buffer and the page before it.
"""

import copy
import ctypes
import mmap
import sys
import threading

import numpy as np

from ulna.backends.contract import Executable
from ulna.backends.cpu import CpuAcc
from ulna.backends.cpu.executable import CpuExecutable
from ulna.backends.cpu.free_shapes import FreeCpuExecutable
from ulna.backends.cpu.plan import CompiledPlan
from ulna.extents import deferred

_SYSTEM = ctypes.CDLL("kernel32" if sys.platform == "win32" else None)


def _forbid(address):
    page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        page_noaccess = 1
        assert _SYSTEM.VirtualProtect(*page, page_noaccess, ctypes.byref(ctypes.c_ulong()))
    else:
        assert _SYSTEM.mprotect(*page, 0) == 0


def guarded(size, at_end):
    """`size` bytes, against the guard page after them or the one before."""
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for start in (0, mmap.PAGESIZE + room):
        _forbid(pages.ctypes.data + start)
    start = mmap.PAGESIZE + (room - size) * at_end
    return pages[start : start + size]


def guarded_copy(array, at_end):
    fenced = guarded(array.nbytes, at_end).view(array.dtype).reshape(array.shape)
    fenced[...] = array
    return fenced


class _Fenced:
    """A plan in which every buffer is a guarded constant."""

    def __init__(self, backend, graph, symbols, growth, at_end):
        program = backend._lowered(graph, growth=growth).program
        graph, self._caches = (growth.edges(graph), growth.caches) if growth else (graph, ())
        self.at_end, self.working = at_end, {}
        for number, buffer in enumerate(program.buffers()):
            if buffer.constant is not None:
                buffer.constant = deferred(guarded_copy, buffer.constant, at_end)
            elif buffer.in_arena:
                buffer.constant = deferred(self._working_memory, number, buffer.size + buffer.slack)
        plan = CompiledPlan(graph, program, backend.options)
        self.steps = plan.steps
        if symbols is None:
            self._executable = CpuExecutable.of(graph, plan, backend._process, backend._arenas)
        else:
            self._executable = FreeCpuExecutable(graph, plan, symbols, backend._process, backend._arenas)

    def _working_memory(self, number, size):
        self.working[number] = guarded(size, self.at_end)
        return self.working[number]

    def run(self, values, inputs, poison):
        executable = self._executable.with_own_memory().for_extents(values)
        outputs = [guarded_copy(np.empty(x.shape, x.dtype), self.at_end) for x in executable._plan.outputs]
        for memory in (*self.working.values(), *outputs):
            memory.reshape(-1).view(np.uint8)[:] = poison
        copies = [guarded_copy(array, self.at_end) for array in inputs]
        results = executable.run(copies, outputs)
        for cache in self._caches:
            inputs[cache.input][...] = copies[cache.input]
        return results


class Guarded(Executable):
    """Runs twice, with other guards and other poison, and insists on the same bits."""

    def __init__(self, backend, graph, symbols=None, growth=None):
        super().__init__(graph)
        self._twins = [_Fenced(backend, graph, symbols, growth, at_end) for at_end in (False, True)]
        if self._twins[0].steps != self._twins[1].steps:  # the first lowering's guards have narrowed an extent
            self._twins[0] = _Fenced(backend, graph, symbols, growth, at_end=False)
        self._turn, self._values = threading.Lock(), ()

    def for_extents(self, values):
        fitted = copy.copy(self)
        fitted._values = values
        return fitted

    def run(self, inputs, out=None):
        with self._turn:
            twins = zip(self._twins, (0xFF, 0x7B), strict=True)
            first, second = (twin.run(self._values, inputs, poison) for twin, poison in twins)
        for one, other in zip(first, second, strict=True):
            assert one.tobytes() == other.tobytes(), "a result depends on stale memory"
        for destination, result in zip(out or (), first, strict=False):
            destination[...] = result
        return out or [np.array(result) for result in first]


def compile_guarded(backend, graph, symbols=None, growth=None):
    """What takes the place of CpuAcc's `compile` methods in this mode."""
    return Guarded(backend, graph, symbols, growth)


class GuardedCpuAcc(CpuAcc):
    compile = compile_free = compile_growing = compile_guarded
