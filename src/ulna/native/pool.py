"""Native worker threads, which never hold the GIL.

Python's threads would queue for the GIL, and take tens of microseconds to wake. These run emitted code, and spin for a
while after each job before they sleep. The pool only gets threads into a function. Dividing the work among them is
the executor's business.

Each worker watches a mailbox of its own, on a cache line of its own:

    EMPTY --the caller posts a call--> POSTED --the worker or the caller takes it--> TAKEN --it returns--> EMPTY

The caller makes call 0 itself, and then takes back each call that is still posted. So it never waits for a worker to
wake, and a wake-up that is missed costs only speed.
"""

import ctypes
import os
import weakref
from collections.abc import Sequence

from ulna.errors import OptionError
from ulna.jit.language import Function, Module
from ulna.jit.targets import Target
from ulna.jit.values import I32, I64, Pointer, Vec
from ulna.memory import allocate
from ulna.native import loader
from ulna.native.steps import WORD
from ulna.native.system import SYSTEM
from ulna.native.system.calls import system_calls
from ulna.records import record

LINE = 128
"""Fields that different threads write lie this far apart: Apple's cache line, and the pair that Intel prefetches."""
_STOP, _BUSY, _SLEEPING, _MUTEX, _CONDITION, _MAILBOXES = (LINE * i for i in range(6))
THREAD_COUNT = _STOP + WORD
"""Where a pool says how many threads it has, the caller's included."""
_STATE, _TASK, _JOB, _POOL, _NUMBER, _HANDLE = (WORD * i for i in range(6))  # a mailbox
_EMPTY, _POSTED, _TAKEN = range(3)

_SPINS_BETWEEN_YIELDS = 256
_SPINS_BEFORE_SLEEP = 8192
"""Some hundreds of microseconds: enough to stay awake between back-to-back runs."""


def pool_bytes(threads: int) -> int:
    return _MAILBOXES + threads * LINE


def _mailbox(pool: Pointer, number: Vec) -> Pointer:
    return pool + _MAILBOXES + number * LINE


def spin(function: Function, count: Vec) -> None:
    """Wait a moment. Now and then give way, in case the thread that we wait for shares this CPU."""
    function.target.pause(function)
    with function.when((count & (_SPINS_BETWEEN_YIELDS - 1)).equals(0)):
        system_calls(function).give_way()


def _serve(function: Function, mailbox: Pointer) -> Vec:
    """Make a mailbox's call, unless another thread takes it first. The result is whether one was posted."""
    state = mailbox + _STATE
    empty, posted, taken = (function.constant(value, I64) for value in (_EMPTY, _POSTED, _TAKEN))
    is_posted = state.atomic_load(I64).equals(posted)  # a plain look first leaves the line shared
    with function.when(is_posted), function.when(state.atomic_replace(posted, taken)):
        task, job = (mailbox + _TASK).load_pointer(), (mailbox + _JOB).load_pointer()
        function.run(task, [job, (mailbox + _NUMBER).load(I32)])
        state.atomic_store(empty)
    return is_posted


@record
class ParallelFor:
    """`void parallel_for(pool, task, job, int count)`, for a count from 2 up to the number of threads."""

    def emit(self, module: Module, name: str) -> None:
        function = module.function(name)
        pool, task, job = function.pointers(3)
        count, zero = function.index(function.parameter(I32)), function.constant(0, I64)
        with function.when((pool + _BUSY).atomic_update("xchg", zero.constant(1)) > 0):  # another run has the workers
            with function.loop(count) as number:
                function.run(task, [job, number.cast(I32)])
            function.leave()

        with function.loop(count, start=1) as number:
            mailbox = _mailbox(pool, number)
            (mailbox + _TASK).store(task)
            (mailbox + _JOB).store(job)
            (mailbox + _STATE).atomic_store(zero.constant(_POSTED))
        with function.when((pool + _SLEEPING).atomic_load(I64) > 0):
            system = system_calls(function)
            with system.locked(pool + _MUTEX):
                (pool + _SLEEPING).atomic_store(zero)
            system.wake_all(pool + _CONDITION)

        function.run(task, [job, zero.cast(I32)])
        with function.loop(count, start=1) as number:
            mailbox, spins = _mailbox(pool, number), function.variable(zero)
            _serve(function, mailbox)
            with function.forever() as stop_if:
                stop_if((mailbox + _STATE).atomic_load(I64).equals(_EMPTY))
                spins.set(spins.get() + 1)
                spin(function, spins.get())
        (pool + _BUSY).atomic_store(zero)
        function.leave()


@record
class Worker:
    """`void *worker(mailbox)`: work, spin briefly, sleep."""

    def emit(self, module: Module, name: str) -> None:
        function = module.function(name)
        (mailbox,), zero = function.pointers(1), function.constant(0, I64)
        pool, system = (mailbox + _POOL).load_pointer(), system_calls(function)
        idle = function.variable(zero.constant(_SPINS_BEFORE_SLEEP))  # a new worker sleeps until its first job
        with function.forever() as stop_if:
            stop_if((pool + _STOP).atomic_load(I64) > 0)
            idle.set(_serve(function, mailbox).select(zero, idle.get()) + 1)
            spin(function, idle.get())
            with function.when(idle.get() > _SPINS_BEFORE_SLEEP):
                with system.locked(pool + _MUTEX), function.when((pool + _STOP).atomic_load(I64).equals(0)):
                    (pool + _SLEEPING).atomic_store(zero.constant(1))
                    system.wait(pool + _CONDITION, pool + _MUTEX)
                idle.set(zero)
        function.leave(function.null)


@record
class StartWorkers:
    """`void start(pool, size_t threads)`, for zeroed memory and at least 2 threads.

    If the system has no threads to spare, there are fewer, and the caller of `parallel_for` makes the others' calls.
    """

    def emit(self, module: Module, name: str) -> None:
        worker = f"{name}_worker"
        Worker().emit(module, worker)
        module.functions[worker].exported = False

        function = module.function(name)
        (pool,), wanted = function.pointers(1), function.parameter(module.target.index)
        system, count = system_calls(function), function.variable(function.index(1))
        system.prepare(pool + _MUTEX, pool + _CONDITION)
        with function.loop(wanted, start=1) as number:
            (_mailbox(pool, number) + _POOL).store(pool)
            (_mailbox(pool, number) + _NUMBER).store(number)
        with function.forever() as stop_if:
            mailbox = _mailbox(pool, count.get())
            stop_if(~system.start_thread(mailbox + _HANDLE, function.symbol(worker), mailbox))
            count.set(count.get() + 1)
            stop_if(count.get() >= wanted)
        (pool + THREAD_COUNT).store(count.get())
        function.leave()


@record
class StopWorkers:
    """`void stop(pool)`."""

    def emit(self, module: Module, name: str) -> None:
        function = module.function(name)
        (pool,), system = function.pointers(1), system_calls(function)
        count = (pool + THREAD_COUNT).load(module.target.index)
        with function.when(count > 1):
            with system.locked(pool + _MUTEX):
                (pool + _STOP).atomic_store(function.constant(1, I64))
            system.wake_all(pool + _CONDITION)
            with function.loop(count, start=1) as number:
                system.join((_mailbox(pool, number) + _HANDLE).load_pointer())
        function.leave()


def destroy_locks(function: Function, pool: Pointer) -> None:
    """For a stopped pool that no run can reach any more.

    A library names no symbol versions, so it gets glibc's oldest condition, which holds memory. Code in this process
    gets the newest, and there a run may still reach a pool that is closed.
    """
    system_calls(function).destroy(pool + _MUTEX, pool + _CONDITION)


_Start = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)
_Stop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class _Workers:
    """The threads, and the memory and code that must outlive them."""

    def __init__(self, target: Target, threads: int, cpus: Sequence[int] | None) -> None:
        self.parallel_for, self._start, self._stop = loader.load([ParallelFor(), StartWorkers(), StopWorkers()], target)
        self._words = allocate(pool_bytes(threads), LINE).view(I64)
        self._words[:] = 0
        self.address = self._words.ctypes.data
        self._threads, self._cpus = threads, cpus

    def start(self) -> None:
        self._words[:] = 0
        if self._threads > 1:
            _Start(self._start.address)(self.address, self._threads)
        if not self._cpus:
            return
        for number in range(1, self._words[THREAD_COUNT // WORD]):
            handle = self._words[(_MAILBOXES + number * LINE + _HANDLE) // WORD]
            if not SYSTEM.pin(int(handle), cpu := self._cpus[number % len(self._cpus)]):
                raise OptionError(f"a worker can't be pinned to CPU {cpu}")

    def stop(self) -> None:
        _Stop(self._stop.address)(self.address)


class ThreadPool:
    """`threads - 1` workers. The caller of `parallel_for` is the other thread, and works alone after `close`."""

    def __init__(self, target: Target, threads: int, cpus: Sequence[int] | None = None) -> None:
        self._workers = _Workers(target, threads, cpus)
        self.parallel_for = self._workers.parallel_for.address
        self.address = self._workers.address
        self.close = weakref.finalize(self, self._workers.stop)
        _pools.add(self)
        self._workers.start()


_pools: weakref.WeakSet[ThreadPool] = weakref.WeakSet()


def _restart_pools() -> None:
    """A forked child has none of its parent's threads."""
    for pool in _pools:
        if pool.close.alive:
            pool._workers.start()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_pools)
