"""Lending a snapshot's large tensors, so that each is resident only while something uses it."""

import mmap
import weakref
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from ulna.memory.allocation import address_of
from ulna.memory.snapshots import LARGE_TENSOR_BYTES, Array, HeldFile, Snapshot, snapshot_under


def borrower(array: Array) -> Callable[[], Array] | None:
    """For a large array in a snapshot, a function that returns it, resident only until its last view has gone."""
    if array.nbytes < LARGE_TENSOR_BYTES or not array.flags.c_contiguous:
        return None
    snapshot = snapshot_under(array)
    if isinstance(snapshot, HeldFile):
        return _Reading(snapshot, array)
    return _Loan(snapshot, array) if snapshot and snapshot.can_drop_pages else None


class _Loan:
    """A view of the mapping, whose pages are dropped when the view has gone."""

    def __init__(self, snapshot: Snapshot, array: Array) -> None:
        self._snapshot, self._array = snapshot, array
        self._start = address_of(array) - snapshot.address
        self._lent: Callable[[], Array | None] = lambda: None

    def __call__(self) -> Array:
        array = self._array
        if (base := self._lent()) is None:
            base = self._lend()  # NumPy makes this the base of every view of it, so it dies with the last of them
        return base.view(array.dtype).reshape(array.shape)

    def _lend(self) -> Array:
        base = np.frombuffer(self._snapshot, np.uint8, self._array.nbytes, self._start)
        self._lent = weakref.ref(base, self._page_dropper())
        return base

    def _page_dropper(self) -> Callable[[object], object]:
        """A callback that runs no Python code, in which a Ctrl-C would be raised and then ignored.

        `next(calls, reference)` calls `drop` once. It takes the dead reference as its default, which `drop` can't.
        """
        start = self._start - self._start % mmap.PAGESIZE
        drop = self._snapshot.dropper(start, self._start + self._array.nbytes - start)
        calls: Iterator[None] = iter(drop, None)
        return partial(next, calls)


class _Reading(_Loan):
    """A copy, read from the user's file."""

    _snapshot: HeldFile

    def _lend(self) -> Array:
        base = self._snapshot.copied(self._start, self._array.nbytes)
        self._lent = weakref.ref(base)
        return base
