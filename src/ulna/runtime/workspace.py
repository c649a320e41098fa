"""What a context owns: its state, its queue, and its working memory for each plan."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from ulna.backends.contract import Executable
from ulna.frontend import Key
from ulna.ir import Array
from ulna.native.state import StateCell
from ulna.runtime.cpus import budget
from ulna.runtime.forking import ForkSafeLock
from ulna.runtime.plan import Plan, Stage
from ulna.runtime.state.room import Room, moved

if TYPE_CHECKING:
    from ulna.runtime.queueing import JobQueue


class Workspace:
    def __init__(self, first: Mapping[Key, Array | None], own_memory: bool, threads: int) -> None:
        """`first` is the state, with `None` where the first run decides the shape. One run uses `threads`."""
        self._places = {key: place for place, key in enumerate(first)}
        self._first: tuple[Any, ...] = tuple(None if array is None else array.copy() for array in first.values())
        self.cell = StateCell(self._first)
        self.has_queue = False
        self.room = None
        self.copies_caches = False
        """Whether a run has written into the old part of a cache, as those of a padded batch do."""
        self.lock = ForkSafeLock(self.cell.guard_with)
        self.closed = False
        self._threads = threads
        self._queue: JobQueue | None = None
        self._queue_lock = ForkSafeLock()
        self._executables: WeakKeyDictionary[Plan, Executable] | None = WeakKeyDictionary() if own_memory else None

    @property
    def state(self) -> tuple[Any, ...]:
        """The arrays are replaced or appended to, never overwritten, so a run that fails leaves the state as it was."""
        return self.cell.arrays

    @state.setter
    def state(self, arrays: tuple[Any, ...]) -> None:
        self.cell.arrays = arrays

    @property
    def room(self) -> Room | None:
        """Which parts of the arrays are in use, if some have room to grow."""
        return self._room

    @room.setter
    def room(self, room: Room | None) -> None:
        self._room = room
        self.cell.set_open(room is None and not self.has_queue)  # native code knows of neither

    @property
    def queue(self) -> JobQueue:
        from ulna.runtime.queueing import JobQueue

        with self._queue_lock.held:
            if self._queue is None:
                self._queue = JobQueue(max(budget() // self._threads, 1), in_order=bool(self._first))
                self.has_queue = True
                self.cell.set_open(False)
            return self._queue

    def places(self, keys: Iterable[Key]) -> tuple[int, ...]:
        """Where in `state` each of these is."""
        return tuple(self._places[key] for key in keys)

    def updated(self, places: Sequence[int], arrays: Sequence[Array]) -> tuple[Any, ...]:
        state = list(self.state)
        for place, array in zip(places, arrays, strict=True):
            state[place] = array
        return tuple(state)

    def update(self, places: Sequence[int], arrays: Sequence[Array]) -> None:
        self.state = self.updated(places, arrays)

    def make_room(self, room: Room) -> None:
        """Move the arrays one at a time, so that there are never two copies of all."""
        self.room = room._replace(axes=())
        for place, shape, axis in zip(room.places, room.shapes, room.axes, strict=True):
            self.update([place], [moved(self.state[place], shape, axis, room.capacity)])
        self.room = room

    def drop_room(self) -> None:
        if room := self.room:
            self.make_room(room._replace(axes=(None,) * len(room.places)))
            self.room = None

    def saved(self) -> tuple[Any, ...]:
        """The state as it is now, in arrays with no room."""
        self.wait_for_turn()
        with self.lock.held:
            shapes = dict(zip(self.room.places, self.room.shapes, strict=True)) if self.room else {}
            return tuple(moved(x, shapes[place]) if place in shapes else x for place, x in enumerate(self.state))

    def wait_for_turn(self) -> None:
        """Whatever touches the state comes after the runs that were submitted before it."""
        if self._queue and self._first:
            self._queue.wait_for_turn()

    def read(self, key: Key) -> Array:
        self.wait_for_turn()
        return self.state[self._places[key]]

    def write(self, key: Key, array: Array) -> None:
        self.wait_for_turn()
        with self.lock.held:
            self.update([self._places[key]], [array])

    def reset(self) -> None:
        self.wait_for_turn()
        with self.lock.held:
            self.state, self.room, self.copies_caches = self._first, None, False

    def executable(self, stage: Stage) -> Executable:
        """The stage's code, with this workspace's working memory."""
        plan, values = stage
        if self._executables is None:
            executable = plan.partition.executable
        elif plan in self._executables:
            executable = self._executables[plan]
        else:
            executable = self._executables[plan] = plan.partition.executable.with_own_memory()
        return executable.for_extents(values) if plan.symbols.has_free else executable

    def close(self) -> None:
        if self._queue:
            self._queue.close()
        self.closed = True
        with self.lock.held:
            self.state, self.room = self._first, None
        if self._executables:
            self._executables.clear()
