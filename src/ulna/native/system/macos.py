"""macOS 11 and later.

A process with the hardened runtime may run unsigned code only from a mapping with the flag `MAP_JIT`, and may make
only one such mapping. So all code shares one region. On Apple silicon, each thread sees that region as either writable
or executable, and switches between the two by itself. See Apple's "Porting just-in-time compilers to Apple silicon".
"""

import ctypes
import gc
import mmap
import operator
import weakref
from bisect import insort
from functools import cached_property, partial

from ulna.errors import UnsupportedError
from ulna.memory import aligned
from ulna.native.system.interface import NO_MEMORY, NOT_EXECUTABLE, CodeMemory
from ulna.native.system.posix import Posix

MAP_JIT = 0x800
REGION_BYTES = 2**30
"""Only the pages that are written take memory."""


class _Region:
    def __init__(self, libc: ctypes.CDLL) -> None:
        everything = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
        try:
            self._pages = mmap.mmap(-1, REGION_BYTES, flags=mmap.MAP_PRIVATE | MAP_JIT, prot=everything)
        except OSError as error:
            advice = "a hardened program needs the entitlement com.apple.security.cs.allow-jit"
            raise UnsupportedError(f"{NOT_EXECUTABLE}: {error.strerror}; {advice}") from None
        self._libc, self._start = libc, ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
        self._taken: list[tuple[int, int, weakref.ref[_Part]]] = []
        """Each part's first address, its end and the part, in order. A dead part's addresses are free."""

    def take(self, size: int) -> "_Part":
        """The first gap that is large enough, in whole pages."""
        size = aligned(size, mmap.PAGESIZE)
        self._taken = [(first, end, part) for first, end, part in self._taken if part()]
        address = self._start
        for first, end, _ in self._taken:
            if first - address >= size:
                break
            address = end
        if address + size > self._start + REGION_BYTES:
            raise UnsupportedError(f"{NO_MEMORY}: the loaded models have {REGION_BYTES >> 20} MB of it")
        part = _Part(self, address)
        insort(self._taken, (address, address + size, weakref.ref(part)))
        return part

    def write(self, address: int, code: bytes) -> None:
        """While this thread may write, it would crash in any of our code, which a signal's handler or a finalizer can
        call. So the steps are taken from C, with no bytecode and no collection between them."""
        steps = [partial(ctypes.memmove, address, code, len(code))]
        if self._libc.pthread_jit_write_protect_supported_np():
            protect = self._libc.pthread_jit_write_protect_np
            steps = [partial(protect, 0), *steps, partial(protect, 1)]
        was_collecting = gc.isenabled()
        try:
            gc.disable()
            list(map(operator.call, steps))
        finally:
            if was_collecting:
                gc.enable()
        self._libc.sys_icache_invalidate(ctypes.c_void_p(address), ctypes.c_size_t(len(code)))


class _Part:
    def __init__(self, region: _Region, address: int) -> None:
        self._region, self.address = region, address

    def fill(self, code: bytearray) -> None:
        self._region.write(self.address, bytes(code))


class MacOS(Posix):
    """It has no way to pin a thread. Workers get the default quality of service, which prefers performance cores."""

    triple_suffix = "apple-macosx11.0.0"

    def __init__(self) -> None:
        super().__init__(ctypes.CDLL(None))

    @cached_property
    def _region(self) -> _Region:
        return _Region(self.libc)

    def code_memory(self, size: int) -> CodeMemory:
        return self._region.take(size)

    def fast_cpus(self, cpus: tuple[int, ...]) -> tuple[int, ...]:
        """As many as there are performance cores, which are level 0. Before macOS 12, the system doesn't say."""
        count, size = ctypes.c_int(), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
        name, nothing = b"hw.perflevel0.logicalcpu", ctypes.c_size_t(0)
        failed = self.libc.sysctlbyname(name, ctypes.byref(count), ctypes.byref(size), None, nothing)
        return cpus if failed or count.value < 1 else cpus[: count.value]
