"""Surviving `fork`, after which only the thread that called it exists."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Protocol
from weakref import WeakSet


class Forkable(Protocol):
    def after_fork(self) -> None: ...


_watched: WeakSet[Forkable] = WeakSet()


def watch(item: Forkable) -> None:
    """Have `item.after_fork()` called in each child process, for as long as the item lives."""
    _watched.add(item)


def _after_fork() -> None:
    for item in list(_watched):
        item.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class ForkSafeLock:
    """A re-entrant lock that is free in a child process, whichever thread held it. Use `with lock.held`."""

    def __init__(self, on_new_lock: Callable[[threading.RLock], None] | None = None) -> None:
        """`on_new_lock` is given `held` now, and again in each child."""
        self._on_new_lock = on_new_lock
        self.after_fork()
        watch(self)

    def after_fork(self) -> None:
        self.held = threading.RLock()
        if self._on_new_lock:
            self._on_new_lock(self.held)
