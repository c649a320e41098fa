"""The table of functions through which emitted code reaches its system.

The triple picks the table while the code is emitted, so each entry becomes a direct call. The same entries serve code
for this process, and objects and libraries for any other system.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from ulna.jit.language import Function
from ulna.jit.values import BOOL, I32, I64, Pointer, Vec
from ulna.native.system.interface import CRASH_SIGNALS, SIGNAL_SET_BYTES

_NANOSECONDS_PER_SECOND = 10**9

# Arm's features, by LLVM's names. Linux: the `getauxval` entry and the bit. macOS: the `sysctl` name.
_AT_HWCAP, _AT_HWCAP2 = 16, 26
AARCH64_HWCAPS = {
    "dotprod": (_AT_HWCAP, 20),
    "fullfp16": (_AT_HWCAP, 10),
    "i8mm": (_AT_HWCAP2, 13),
    "bf16": (_AT_HWCAP2, 14),
    "sme2": (_AT_HWCAP2, 37),
}
ARMV7_HWCAPS = {
    "neon": (_AT_HWCAP, 12),
    "vfp4": (_AT_HWCAP, 16),
    "hwdiv-arm": (_AT_HWCAP, 17),
    "hwdiv": (_AT_HWCAP, 18),
}
_SYSCTLS = {
    "dotprod": "FEAT_DotProd",
    "fullfp16": "FEAT_FP16",
    "i8mm": "FEAT_I8MM",
    "bf16": "FEAT_BF16",
    "sme2": "FEAT_SME2",
}


class SystemCalls(ABC):
    """Each method appends a call to `function`. A mutex and a condition take up to 64 bytes each."""

    CONSTANTS: ClassVar[dict[str, int]]
    """By their names in the system's headers."""

    def __init__(self, function: Function) -> None:
        self.function = function

    def _int(self, value: int) -> Vec:
        return self.function.constant(value, I32)

    def _constant(self, name: str) -> Vec:
        return self._int(self.CONSTANTS[name])

    @abstractmethod
    def start_thread(self, handle: Pointer, routine: Pointer, argument: Pointer) -> Vec:
        """Whether a thread now calls `routine(argument)`. It takes no signals. Its handle is stored at `handle`."""

    @abstractmethod
    def join(self, thread: Pointer) -> None: ...

    @abstractmethod
    def give_way(self) -> None:
        """Let another thread have this CPU, if one is waiting for it."""

    @abstractmethod
    def prepare(self, mutex: Pointer, condition: Pointer) -> None: ...

    @abstractmethod
    def destroy(self, mutex: Pointer, condition: Pointer) -> None: ...

    @abstractmethod
    def lock(self, mutex: Pointer) -> None: ...

    @abstractmethod
    def unlock(self, mutex: Pointer) -> None: ...

    @abstractmethod
    def wait(self, condition: Pointer, mutex: Pointer) -> None: ...

    @abstractmethod
    def wake_all(self, condition: Pointer) -> None: ...

    @abstractmethod
    def now(self) -> Vec:
        """The monotonic clock, in nanoseconds."""

    @abstractmethod
    def process_id(self) -> Vec: ...

    @abstractmethod
    def allocate(self, size: int, alignment: int) -> Pointer:
        """Memory for `free`, or null."""

    @abstractmethod
    def free(self, memory: Pointer) -> None: ...

    @abstractmethod
    def draw_seed(self, seed: Pointer) -> Vec:
        """Whether the 8 bytes at `seed` are now random."""

    def has_arm_feature(self, feature: str) -> Vec:
        """Only the system may ask an Arm CPU. Where Ulna doesn't know how, the answer is no."""
        return self.function.constant(False, BOOL)

    @contextmanager
    def locked(self, mutex: Pointer) -> Iterator[None]:
        self.lock(mutex)
        yield
        self.unlock(mutex)


class _Posix(SystemCalls):
    CLOCK: ClassVar[str]

    def start_thread(self, handle: Pointer, routine: Pointer, argument: Pointer) -> Vec:
        """A thread inherits its creator's signal mask, so the signals are blocked here for a moment."""
        function = self.function
        blocked, previous = function.stack(SIGNAL_SET_BYTES), function.stack(SIGNAL_SET_BYTES)
        function.run("sigfillset", [blocked])
        for name in CRASH_SIGNALS:
            function.run("sigdelset", [blocked, self._constant(name)])
        function.run("pthread_sigmask", [self._constant("SIG_BLOCK"), blocked, previous])
        error = function.call("pthread_create", [handle, function.null, routine, argument], I32)
        function.run("pthread_sigmask", [self._constant("SIG_SETMASK"), previous, function.null])
        return error.equals(0)

    def join(self, thread: Pointer) -> None:
        self.function.run("pthread_join", [thread, self.function.null])

    def give_way(self) -> None:
        self.function.run("sched_yield", [])

    def prepare(self, mutex: Pointer, condition: Pointer) -> None:
        self.function.run("pthread_mutex_init", [mutex, self.function.null])
        self.function.run("pthread_cond_init", [condition, self.function.null])

    def destroy(self, mutex: Pointer, condition: Pointer) -> None:
        self.function.run("pthread_cond_destroy", [condition])
        self.function.run("pthread_mutex_destroy", [mutex])

    def lock(self, mutex: Pointer) -> None:
        self.function.run("pthread_mutex_lock", [mutex])

    def unlock(self, mutex: Pointer) -> None:
        self.function.run("pthread_mutex_unlock", [mutex])

    def wait(self, condition: Pointer, mutex: Pointer) -> None:
        self.function.run("pthread_cond_wait", [condition, mutex])

    def wake_all(self, condition: Pointer) -> None:
        self.function.run("pthread_cond_broadcast", [condition])

    def now(self) -> Vec:
        long = self.function.target.index
        timespec = self.function.stack(2 * long.itemsize)
        self.function.run("clock_gettime", [self._constant(self.CLOCK), timespec])
        seconds, nanoseconds = ((timespec + offset).load(long).cast(I64) for offset in (0, long.itemsize))
        return seconds * _NANOSECONDS_PER_SECOND + nanoseconds

    def process_id(self) -> Vec:
        return self.function.call("getpid", [], I32)

    def allocate(self, size: int, alignment: int) -> Pointer:
        function = self.function
        memory = function.variable(function.null)
        error = function.call("posix_memalign", [memory.slot, function.index(alignment), function.index(size)], I32)
        with function.when(~error.equals(0)):
            memory.set(function.null)
        return memory.get()

    def free(self, memory: Pointer) -> None:
        self.function.run("free", [memory])

    def draw_seed(self, seed: Pointer) -> Vec:
        return self.function.call("getentropy", [seed, self.function.index(8)], I32).equals(0)


class _Linux(_Posix):
    CLOCK = "CLOCK_MONOTONIC"
    CONSTANTS: ClassVar = {
        "CLOCK_MONOTONIC": 1,
        "SIG_BLOCK": 0,
        "SIG_SETMASK": 2,
        "SIGILL": 4,
        "SIGBUS": 7,
        "SIGFPE": 8,
        "SIGSEGV": 11,
    }

    def has_arm_feature(self, feature: str) -> Vec:
        target = self.function.target
        entry, bit = (ARMV7_HWCAPS if target.triple.startswith("armv7") else AARCH64_HWCAPS)[feature]
        capabilities = self.function.call("getauxval", [self.function.index(entry)], target.index)
        return (capabilities >> bit).convert("trunc", BOOL)


class _Android(_Linux):
    """Bionic has had all of these since API level 21, but `getentropy` only since 28."""

    def draw_seed(self, seed: Pointer) -> Vec:
        self.function.run("arc4random_buf", [seed, self.function.index(8)])
        return self.function.constant(True, BOOL)


class _MacOS(_Posix):
    CLOCK = "CLOCK_MONOTONIC_RAW"  # CLOCK_MONOTONIC counts whole microseconds here
    CONSTANTS: ClassVar = {
        "CLOCK_MONOTONIC_RAW": 4,
        "SIG_BLOCK": 1,
        "SIG_SETMASK": 3,
        "SIGILL": 4,
        "SIGBUS": 10,
        "SIGFPE": 8,
        "SIGSEGV": 11,
    }

    def has_arm_feature(self, feature: str) -> Vec:
        function, name = self.function, f"sysctl_{feature}"
        function.module.data(name, f"hw.optional.arm.{_SYSCTLS[feature]}\0".encode())
        present, size = function.stack(4), function.stack(8)
        present.store(self._int(0))
        size.store(function.index(4))
        function.run("sysctlbyname", [function.symbol(name), present, size, function.null, function.index(0)])
        return present.load(I32) > 0


KERNEL32_FUNCTIONS = (
    *("CreateThread", "WaitForSingleObject", "CloseHandle", "SwitchToThread", "GetCurrentProcessId"),
    *("InitializeSRWLock", "AcquireSRWLockExclusive", "ReleaseSRWLockExclusive"),
    *("InitializeConditionVariable", "SleepConditionVariableSRW", "WakeAllConditionVariable"),
    *("QueryPerformanceCounter", "QueryPerformanceFrequency"),
)
"""Those that are called below. A Windows library must name the DLL that has each."""


class _Windows(SystemCalls):
    CONSTANTS: ClassVar = {"INFINITE": 0xFFFFFFFF}

    def start_thread(self, handle: Pointer, routine: Pointer, argument: Pointer) -> Vec:
        function = self.function
        usual_stack, no_flags = function.index(0), self._int(0)
        arguments = function.null, usual_stack, routine, argument, no_flags, function.null
        handle.store(thread := function.call_for_pointer("CreateThread", arguments))
        return ~thread.is_null()

    def join(self, thread: Pointer) -> None:
        self.function.run("WaitForSingleObject", [thread, self._constant("INFINITE")])
        self.function.run("CloseHandle", [thread])

    def give_way(self) -> None:
        self.function.run("SwitchToThread", [])

    def prepare(self, mutex: Pointer, condition: Pointer) -> None:
        self.function.run("InitializeSRWLock", [mutex])
        self.function.run("InitializeConditionVariable", [condition])

    def destroy(self, mutex: Pointer, condition: Pointer) -> None:
        """They own nothing here."""

    def lock(self, mutex: Pointer) -> None:
        self.function.run("AcquireSRWLockExclusive", [mutex])

    def unlock(self, mutex: Pointer) -> None:
        self.function.run("ReleaseSRWLockExclusive", [mutex])

    def wait(self, condition: Pointer, mutex: Pointer) -> None:
        no_flags = self._int(0)
        self.function.run("SleepConditionVariableSRW", [condition, mutex, self._constant("INFINITE"), no_flags])

    def wake_all(self, condition: Pointer) -> None:
        self.function.run("WakeAllConditionVariable", [condition])

    def _query(self, name: str) -> Vec:
        self.function.run(name, [result := self.function.stack(I64.itemsize)])
        return result.load(I64)

    def now(self) -> Vec:
        """Whole seconds are converted apart from the rest, so that no product overflows."""
        ticks, rate = self._query("QueryPerformanceCounter"), self._query("QueryPerformanceFrequency")
        return ticks / rate * _NANOSECONDS_PER_SECOND + ticks % rate * _NANOSECONDS_PER_SECOND / rate

    def process_id(self) -> Vec:
        return self.function.call("GetCurrentProcessId", [], I32)

    def allocate(self, size: int, alignment: int) -> Pointer:
        return self.function.call_for_pointer("_aligned_malloc", [*map(self.function.index, (size, alignment))])

    def free(self, memory: Pointer) -> None:
        self.function.run("_aligned_free", [memory])

    def draw_seed(self, seed: Pointer) -> Vec:
        low_error, high_error = (self.function.call("rand_s", [seed + offset], I32) for offset in (0, 4))
        return (low_error | high_error).equals(0)


def system_calls(function: Function) -> SystemCalls:
    triple = function.target.triple
    if "windows" in triple:
        return _Windows(function)
    if "apple" in triple:
        return _MacOS(function)
    return _Android(function) if "android" in triple else _Linux(function)
