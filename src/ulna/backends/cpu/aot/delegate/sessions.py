"""What an interpreter's nodes share: the workspace with its state, and the threads.

A session lasts while a node or the delegate refers to it:

    the number of users | the threads, and how many | the workspace | room for outputs that nobody wants
"""

from ulna.backends.cpu.aot import threads
from ulna.backends.cpu.aot.delegate import abi
from ulna.backends.cpu.aot.delegate.messages import Messages
from ulna.backends.cpu.aot.module import EXPLAIN, INIT, ObjectModule
from ulna.jit.language import Function
from ulna.jit.values import I32, I64, Pointer
from ulna.memory import ALIGNMENT
from ulna.native.system.calls import system_calls

JOIN, LEAVE = "session.join", "session.leave"
"""A node's `init` and `free`."""
_RELEASE = "session.release"

# After TFLite's own part of a delegate: the latest interpreter's session, and the option for threads or 0.
LATEST, ASKED_THREADS = abi.Delegate.SIZE, abi.Delegate.SIZE + 8
DELEGATE_BYTES = abi.Delegate.SIZE + 16
# A session.
_USERS, _THREADS, _THREAD_COUNT, _FIXED_THREAD_COUNT, WORKSPACE = 0, 8, 16, 20, ALIGNMENT


def emit_functions(module: ObjectModule) -> None:
    function = module.private_function(_RELEASE)
    (session,), one = function.pointers(1), function.constant(1, I64)
    with function.when(~session.is_null()), function.when((session + _USERS).atomic_update("sub", one).equals(1)):
        function.run(threads.STOP, [(session + _THREADS).load_pointer()])
        system_calls(function).free(session)
    function.leave()

    function = module.private_function(JOIN)
    _, parameters = function.pointers(2)  # a `TfLiteDelegateParams`, which starts with the delegate
    session = (parameters.load_pointer() + LATEST).load_pointer()
    (session + _USERS).atomic_update("add", function.constant(1, I64))
    function.leave(session)

    function = module.private_function(LEAVE)
    _, session = function.pointers(2)
    function.run(_RELEASE, [session])
    function.leave()


def release_latest(function: Function, delegate: Pointer) -> None:
    function.run(_RELEASE, [(delegate + LATEST).load_pointer()])


def start(function: Function, context: Pointer, delegate: Pointer, room: int, messages: Messages) -> None:
    """Make a new session the delegate's latest, with `room` bytes from the start of its workspace."""
    session = system_calls(function).allocate(WORKSPACE + room, ALIGNMENT)
    with function.when(session.is_null()):
        messages.fail(function, context, "there is not enough memory")
    status = function.call(INIT, [session + WORKSPACE], I32)
    with function.when(status > 0):
        system_calls(function).free(session)
        messages.decline(function, context, function.call_for_pointer(EXPLAIN, [status]))
    (session + _USERS).store(function.constant(1, I64))
    (session + _THREADS).store(function.null)
    (session + _THREAD_COUNT).store(function.constant(1, I32))
    (session + _FIXED_THREAD_COUNT).store((delegate + ASKED_THREADS).load(I32))
    release_latest(function, delegate)
    (delegate + LATEST).store(session)


def threads_for_run(function: Function, context: Pointer, session: Pointer) -> Pointer:
    """As many as the option asks for, or else as the interpreter now has."""
    fixed = (session + _FIXED_THREAD_COUNT).load(I32)
    wanted = (fixed > 0).select(fixed, (context + abi.Context.RECOMMENDED_NUM_THREADS).load(I32).at_least(1))
    with function.when(~wanted.equals((session + _THREAD_COUNT).load(I32))):
        function.run(threads.STOP, [(session + _THREADS).load_pointer()])
        (session + _THREADS).store(function.call_for_pointer(threads.START, [wanted]))
        (session + _THREAD_COUNT).store(wanted)
    return (session + _THREADS).load_pointer()
