"""The native way in from CPython: check the arrays, make the outputs, drop the GIL and run a step table.

A small model runs in a microsecond, and each line of Python around it would add a twentieth to that. So the entry
also does what a streaming model needs between runs: it passes the state as the last inputs, and keeps the last outputs
as the next state. Two sets of arrays take turns, so a run that fails has written only to the spare one.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from ulna.jit.language import Function, Module
from ulna.jit.values import BOOL, I32, I64, DType, Pointer, Vec
from ulna.native import arenas, cpython, state
from ulna.native.cpython import BYTES, CONTIGUOUS_AND_ALIGNED, DATA, WRITEABLE, item
from ulna.native.executor import PAUSED
from ulna.native.loader import Code
from ulna.native.steps import WORD, Base
from ulna.native.system.calls import system_calls
from ulna.records import record

_NANOSECONDS_BETWEEN_SIGNAL_CHECKS = 20_000_000
_BRIEF_NANOSECONDS = 8_000
"""Handing the GIL to another thread and getting it back would take longer than such a run."""
_SHORT_NANOSECONDS = 200_000
"""Such a run keeps the GIL too, if there is no thread to take it."""

_READABLE = CONTIGUOUS_AND_ALIGNED
_WRITABLE = CONTIGUOUS_AND_ALIGNED | WRITEABLE


class Environment(NamedTuple):
    """What an entry works with. The native code reads each field as a word: an integer or an address."""

    executor: int
    table: int
    kernels: int
    parallel_for: int
    pool: int
    nanoseconds: int
    """A guess at a run's time."""
    free_arenas: int
    """The address of the head of a list of arenas, then its lock."""
    arena_bytes: int
    new_arena: Callable[[int], int]
    """Given the address of an arena that is too small, or 0, it returns that of one that isn't."""
    fail: Callable[[int], object]
    """Raises an error, given `step << 8 | fault`."""
    result_type: type
    cell: state.StateCell | None = None
    array_type: type = np.ndarray
    new_array: int = cpython.new_array_address()
    none: None = None
    true: bool = True


class Tensor(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> DType: ...


@cache
def canonical(dtype: DType) -> DType:
    """The one object, among equal dtypes, that an entry accepts."""
    return np.dtype(dtype.name) if dtype.kind in "biuf" else np.dtype(dtype.type)


def _words(values: Sequence[object]) -> bytes:
    return struct.pack(f"{len(values)}Q", *[value if type(value) is int else id(value) for value in values])


def bind(
    entry: Code, environment: Environment, inputs: Sequence[Tensor], outputs: Sequence[Tensor], keep: object
) -> Callable[..., Any]:
    """The entry as a Python function, which holds on to `keep`."""
    tensors, records = [*inputs, *outputs], {}
    held: list[object] = []
    for identity, tensor in {id(tensor): tensor for tensor in tensors}.items():  # a cache's tensors are all alike
        dtype, extents = canonical(tensor.dtype), struct.pack(f"{len(tensor.shape)}q", *tensor.shape)
        records[identity] = _words([dtype, len(tensor.shape), id(extents) + BYTES])
        held += dtype, extents
    counts = _words([len(inputs), len(tensors), len(environment.cell.arrays) if environment.cell else 0])
    listing = b"".join([counts, *map(records.__getitem__, map(id, tensors))])
    return cpython.builtin_function(entry, (_words(environment), listing, environment, held, keep))


class _Bound:
    """What `bind` gave the entry, as emitted code reads it. A tensor's position is among the inputs, then outputs."""

    def __init__(self, function: Function, owner: Pointer) -> None:
        self.function = function
        self._environment, listing = (item(owner, i).load_pointer() + BYTES for i in range(2))
        self.inputs, self.tensors, self.states = ((listing + i * WORD).load(I64) for i in range(3))
        self._records = listing + 3 * WORD
        self.token = item(owner, 1).load_pointer()
        """An object that no other entry has, and that doesn't hold the cell."""

    def pointer(self, name: str) -> Pointer:
        return (self._environment + Environment._fields.index(name) * WORD).load_pointer()

    def number(self, name: str) -> Vec:
        return (self._environment + Environment._fields.index(name) * WORD).load(I64)

    def _record(self, position: Vec) -> tuple[Pointer, Vec, Pointer]:
        """A tensor's dtype, rank and extents."""
        start = self._records + position * (3 * WORD)
        return start.load_pointer(), (start + WORD).load(I64), (start + 2 * WORD).load_pointer()

    def fits(self, array: Pointer, position: Vec, flags: Vec | int) -> Vec:
        """Whether an object is exactly the array that the table expects there, with at least these flags."""
        function, (dtype, rank, extents) = self.function, self._record(position)
        fits = function.variable((array + cpython.TYPE).load_pointer().is_same(self.pointer("array_type")))
        with function.when(fits.get()):
            fits.set(
                (array + cpython.DTYPE).load_pointer().is_same(dtype)
                & ((array + cpython.FLAGS).load(I32) & flags).equals(flags)
                & (array + cpython.RANK).load(I32).cast(I64).equals(rank)
            )
        with function.when(fits.get() & (rank > 0)), function.loop(rank * WORD, step=WORD) as axis:
            extent = ((array + cpython.EXTENTS).load_pointer() + axis).load(I64)
            fits.set(fits.get() & extent.equals((extents + axis).load(I64)))
        return fits.get()

    def new_array(self, position: Vec) -> Pointer:
        function, (dtype, rank, extents) = self.function, self._record(position)
        function.run("Py_IncRef", [dtype])  # the array takes this reference
        strides = data = prototype = function.null
        kind, flags = self.pointer("array_type"), function.constant(0, I32)
        arguments = (kind, dtype, rank.cast(I32), extents, strides, data, flags, prototype)
        return function.call_for_pointer(self.pointer("new_array"), arguments)

    def decline_unless(self, condition: Vec) -> None:
        with self.function.when(~condition):
            self.function.run("Py_IncRef", [self.pointer("none")])
            self.function.leave(self.pointer("none"))

    def fail_if(self, condition: Vec, *owned: Pointer) -> None:
        """Drop what is `owned`, and leave with the exception that is set."""
        with self.function.when(condition):
            for reference in owned:
                self.function.run("Py_DecRef", [reference])
            self.function.leave(self.function.null)


@contextmanager
def _each(function: Function, count: Vec) -> Iterator[Vec]:
    with function.when(count > 0), function.loop(count) as number:
        yield number


def _cell_item(bound: _Bound, position: int) -> Pointer:
    """A borrowed reference."""
    return bound.function.call_for_pointer("PyList_GetItem", [bound.pointer("cell"), bound.function.index(position)])


def _set_cell_item(bound: _Bound, position: int, owned: Pointer) -> None:
    bound.function.call("PyList_SetItem", [bound.pointer("cell"), bound.function.index(position), owned], I32)


@record
class Entry:
    """A `METH_FASTCALL` function of the inputs, or of the inputs and outputs. With a cell, of the inputs but the state.

    It returns `None` if an argument isn't exactly what the table expects. `self` is a tuple that starts with
    the `Environment` as bytes, then the counts of inputs, tensors and states and a record for each tensor as bytes.
    """

    layout: tuple[int, ...] = (cpython.TYPE, cpython.ITEMS, BYTES, DATA)
    """These differ between Pythons, which share one code cache, so they are part of the key."""
    has_gil: bool = cpython.HAS_GIL

    def emit(self, module: Module, name: str) -> None:
        run = self._emit_run(module, f"{name}_run")
        advance = self._emit_advance(module, f"{name}_advance", run)
        function = module.function(name)
        owner, arguments = function.pointers(2)
        given, bound = function.parameter(I64), _Bound(function, owner)
        with function.when(bound.states.equals(0)):
            bound.decline_unless(given.equals(bound.inputs) | given.equals(bound.tensors))
            no_state = [function.null] * 2
            function.leave(function.call_for_pointer(function.symbol(run), [owner, arguments, *no_state, given]))

        bound.decline_unless(given.equals(bound.inputs - bound.states))
        acquire, release = (_cell_item(bound, position) for position in (state.ACQUIRE, state.RELEASE))
        function.run("Py_IncRef", [release])  # a fork replaces the lock
        acquired = function.call_for_pointer("PyObject_CallNoArgs", [acquire])
        bound.fail_if(acquired.is_null(), release)
        function.run("Py_DecRef", [acquired])
        results = function.call_for_pointer(function.symbol(advance), [owner, arguments, given])
        error = [function.stack(WORD) for _ in ("type", "value", "traceback")]
        with function.when(results.is_null()):  # nothing may be called while an exception is set
            function.run("PyErr_Fetch", error)
        function.run("Py_DecRef", [function.call_for_pointer("PyObject_CallNoArgs", [release])])
        function.run("Py_DecRef", [release])
        with function.when(results.is_null()):
            function.run("PyErr_Restore", [part.load_pointer() for part in error])
        function.leave(results)

    def _emit_advance(self, module: Module, name: str, run: str) -> str:
        """`advance(owner, arguments, given)`: a run that replaces the state. The caller holds the lock."""
        function = module.function(name)
        function.exported = False
        owner, arguments = function.pointers(2)
        given, bound = function.parameter(I64), _Bound(function, owner)
        bound.decline_unless(_cell_item(bound, state.IS_OPEN).is_same(bound.pointer("true")))
        is_own = _cell_item(bound, state.MAKER).is_same(bound.token)
        old = _cell_item(bound, state.ARRAYS)
        with function.when(~is_own), function.loop(bound.states) as number:
            bound.decline_unless(bound.fits(item(old, number).load_pointer(), given + number, _READABLE))
        function.run("Py_IncRef", [old])
        new = self._arrays_for_next_state(bound, is_own, old)
        results = function.call_for_pointer(function.symbol(run), [owner, arguments, old, new, given])
        with function.when(results.is_null() | results.is_same(bound.pointer("none"))):
            function.run("Py_DecRef", [old])
            function.run("Py_DecRef", [new])
            function.leave(results)
        is_still_own = is_own & _cell_item(bound, state.MAKER).is_same(bound.token)  # a signal's handler may have run
        _set_cell_item(bound, state.ARRAYS, new)
        with function.when(is_still_own):
            _set_cell_item(bound, state.SPARE, old)
        with function.when(~is_still_own):
            function.run("Py_DecRef", [old])
            for position, kept in {state.SPARE: bound.pointer("none"), state.MAKER: bound.token}.items():
                function.run("Py_IncRef", [kept])
                _set_cell_item(bound, position, kept)
        function.leave(results)
        return name

    def _arrays_for_next_state(self, bound: _Bound, is_own: Vec, old: Pointer) -> Pointer:
        """A new reference to a tuple: the spare one if nobody could see it change, and otherwise a fresh one."""
        function, first = bound.function, bound.tensors - bound.states
        spare, is_free = _cell_item(bound, state.SPARE), function.variable(function.constant(False, BOOL))
        if self.has_gil:  # without one, a count of references is neither in one place nor steady
            is_free.set(is_own & ~spare.is_same(bound.pointer("none")) & cpython.has_one_owner(spare))
            with function.when(is_free.get()), function.loop(bound.states) as number:
                is_free.set(is_free.get() & cpython.has_one_owner(item(spare, number).load_pointer()))
        arrays = function.variable(spare)
        with function.when(is_free.get()):
            function.run("Py_IncRef", [spare])
        with function.when(~is_free.get()):
            arrays.set(function.call_for_pointer("PyTuple_New", [bound.states]))
            bound.fail_if(arrays.get().is_null(), old)
            with function.loop(bound.states) as number:
                item(arrays.get(), number).store(array := bound.new_array(first + number))
                bound.fail_if(array.is_null(), arrays.get(), old)
        return arrays.get()

    def _emit_run(self, module: Module, name: str) -> str:
        """`run(owner, arguments, old_state, new_state, given)`, which gives the results, `None`, or null."""
        function = module.function(name)
        function.exported = False
        owner, arguments, old_state, new_state = function.pointers(4)
        given, bound = function.parameter(I64), _Bound(function, owner)
        bases = Pointer(function, function.assign(f"alloca ptr, {bound.tensors + Base.FIRST_TENSOR}"))
        bases.store(function.null)

        def use(array: Pointer, position: Vec) -> None:
            (bases + (position + Base.FIRST_TENSOR) * WORD).store((array + DATA).load_pointer())

        with _each(function, given) as position:
            array = (arguments + position * WORD).load_pointer()
            flags = (position < bound.inputs).select(*(function.constant(n, I32) for n in (_READABLE, _WRITABLE)))
            bound.decline_unless(bound.fits(array, position, flags))
            use(array, position)
        with _each(function, bound.states) as number:
            use(item(old_state, number).load_pointer(), given + number)
            use(item(new_state, number).load_pointer(), bound.tensors - bound.states + number)

        count = bound.tensors - bound.inputs - bound.states
        results = function.call_for_pointer("PyType_GenericAlloc", [bound.pointer("result_type"), count])
        bound.fail_if(results.is_null())
        with _each(function, count) as number:
            position, result = bound.inputs + number, item(results, number)
            with function.when(position < given):
                result.store((arguments + position * WORD).load_pointer())
                function.run("Py_IncRef", [result.load_pointer()])
            with function.when(position >= given):
                result.store(bound.new_array(position))
                bound.fail_if(result.load_pointer().is_null(), results)
                use(result.load_pointer(), position)

        with self._borrowed_arena(bound, results) as arena:
            (bases + WORD * Base.ARENA).store(arena)
            status, step = self._execute(bound, bases)
        with function.when(status > 0):
            code = function.call_for_pointer("PyLong_FromLongLong", [step << 8 | status.cast(I64)])
            function.call_for_pointer("PyObject_CallOneArg", [bound.pointer("fail"), code])
            function.run("Py_DecRef", [code])
        bound.fail_if(~status.equals(0), results)
        function.leave(results)
        return name

    @contextmanager
    def _guarded(self, function: Function, free_arenas: Pointer) -> Iterator[None]:
        """The GIL guards the list of arenas. A free-threaded Python needs a lock."""
        if not self.has_gil:
            with function.forever() as stop_if:
                stop_if((free_arenas + WORD).atomic_update("xchg", function.constant(1, I64)).equals(0))
                system_calls(function).give_way()
        yield
        if not self.has_gil:
            (free_arenas + WORD).atomic_store(function.constant(0, I64))

    @contextmanager
    def _borrowed_arena(self, bound: _Bound, results: Pointer) -> Iterator[Pointer]:
        function, free_arenas = bound.function, bound.pointer("free_arenas")
        with self._guarded(function, free_arenas):
            taken = function.variable(free_arenas.load_pointer())
            room = function.variable(function.constant(-1, I64))
            with function.when(~taken.get().is_null()):
                free_arenas.store((taken.get() + arenas.NEXT).load_pointer())
                room.set((taken.get() + arenas.SIZE).load(I64))
        with function.when(room.get() < bound.number("arena_bytes")):
            old = function.call_for_pointer("PyLong_FromVoidPtr", [taken.get()])
            bound.fail_if(old.is_null(), results)
            address = function.call_for_pointer("PyObject_CallOneArg", [bound.pointer("new_arena"), old])
            function.run("Py_DecRef", [old])
            bound.fail_if(address.is_null(), results)
            taken.set(function.call_for_pointer("PyLong_AsVoidPtr", [address]))
            function.run("Py_DecRef", [address])
        arena = taken.get()
        yield arena
        with self._guarded(function, free_arenas):
            (arena + arenas.NEXT).store(free_arenas.load_pointer())
            free_arenas.store(arena)

    def _drops_gil(self, bound: _Bound) -> Vec:
        function, nanoseconds = bound.function, bound.number("nanoseconds")
        drops = function.variable(nanoseconds > _BRIEF_NANOSECONDS)
        if self.has_gil:
            with function.when(drops.get() & (nanoseconds <= _SHORT_NANOSECONDS)):
                drops.set(~cpython.is_only_thread(function))
        return drops.get()

    def _execute(self, bound: _Bound, bases: Pointer) -> tuple[Vec, Vec]:
        """The status and the last step. The status is `PAUSED` if a signal's handler raised."""
        function, drops_gil = bound.function, self._drops_gil(bound)
        cursor, budget = function.stack(WORD), function.constant(_NANOSECONDS_BETWEEN_SIGNAL_CHECKS, I64)
        cursor.store(function.index(0))
        status, thread = function.variable(function.constant(0, I32)), function.variable(function.null)
        with function.forever() as stop_if:
            with function.when(drops_gil):
                thread.set(function.call_for_pointer("PyEval_SaveThread", []))
            table, kernels, parallel_for, pool = map(bound.pointer, ("table", "kernels", "parallel_for", "pool"))
            arguments = [table, kernels, bases, cursor, parallel_for, pool]
            status.set(function.call(bound.pointer("executor"), [*arguments, budget], I32))
            with function.when(drops_gil):
                function.run("PyEval_RestoreThread", [thread.get()])
            stop_if(~status.get().equals(PAUSED))
            stop_if(function.call("PyErr_CheckSignals", [], I32) < 0)
        return status.get(), cursor.load(I64)
