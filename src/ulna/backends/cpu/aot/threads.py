"""A library's own threads: the pool of `ulna.native.pool`, started and stopped by emitted code.

C sees only an opaque pointer, so how threads are made is this file's business alone. It points at

    the pool and its mailboxes | the process that started them | a governor for each signature
"""

from ulna.backends.cpu.aot.module import ObjectModule
from ulna.jit.language import Function
from ulna.jit.values import I32, Pointer, Vec
from ulna.native import pool
from ulna.native.executor import MAX_POOL_THREADS
from ulna.native.governor import GOVERNOR_BYTES
from ulna.native.pool import LINE
from ulna.native.system.calls import system_calls

START, STOP = "threads.start", "threads.stop"

_PROCESS = pool.pool_bytes(MAX_POOL_THREADS)
_GOVERNORS = _PROCESS + LINE


def governor_of(threads: Pointer, signature: int) -> Pointer:
    return threads + (_GOVERNORS + signature * GOVERNOR_BYTES)


def count_of(function: Function, threads: Pointer) -> Vec:
    return (threads + pool.THREAD_COUNT).load(function.target.index)


def are_in_this_process(function: Function, threads: Pointer) -> Vec:
    """A forked child has none of its parent's threads, and may find their locks held."""
    return (threads + _PROCESS).load(I32).equals(system_calls(function).process_id())


def emit_start(module: ObjectModule, signatures: int, has_parallel_work: bool) -> None:
    """`threads *start(int count)`. If the system has no threads to spare, there are fewer."""
    function, size = module.private_function(START), _GOVERNORS + signatures * GOVERNOR_BYTES
    wanted = function.index(function.parameter(I32)).at_most(MAX_POOL_THREADS if has_parallel_work else 1)
    with function.when(wanted < 2):
        function.leave(function.null)
    system = system_calls(function)
    threads = system.allocate(size, LINE)
    with function.when(threads.is_null()):
        function.leave(function.null)
    function.run("memset", [threads, function.constant(0, I32), function.index(size)])
    (threads + _PROCESS).store(system.process_id())
    function.run(module.routine(pool.StartWorkers()), [threads, wanted])
    with function.when(count_of(function, threads).equals(1)):
        function.run(STOP, [threads])
        function.leave(function.null)
    function.leave(threads)


def emit_stop(module: ObjectModule) -> None:
    """`void stop(threads)`."""
    function = module.private_function(STOP)
    (threads,) = function.pointers(1)
    with function.when(~threads.is_null()), function.when(are_in_this_process(function, threads)):
        function.run(module.routine(pool.StopWorkers()), [threads])
        pool.destroy_locks(function, threads)
    system_calls(function).free(threads)
    function.leave()
